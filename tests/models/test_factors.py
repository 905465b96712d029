import numpy as np
import pytest
from pyspark.sql import functions as F

from cfspark import Compute, InputError, Model, factorise, fold_in_items, fold_in_users, recommend
from cfspark.engine.partitioning import SizeEstimate
from cfspark.factorisation.fitting import fit_factors
from cfspark.models.block_fitting import choose_training_blocks
from tests import oracles
from tests.support import build_test_blocks, collect_factor_matrix, group_lists, make_clustered_matrix, to_pair_frame

VALUES = make_clustered_matrix()
OBJECTIVE = {"alpha": 2, "reg": 0.3, "nu": 0.5, "offset": 0.1}


@pytest.fixture(scope="module")
def implicit_model(spark):
    return factorise(to_pair_frame(spark, VALUES), Model(rank=6, **OBJECTIVE))


@pytest.mark.parametrize(("ratings", "method", "num_blocks"), [(False, "als", 3), (True, "als", 2), (True, "sgd", 1)])
def test_spark_training_on_shuffled_rows_equals_local_training(spark, ratings, method, num_blocks):
    settings = Model(method=method, rank=4, iterations=2, tolerance=0)
    pairs = to_pair_frame(spark, VALUES).coalesce(1).sortWithinPartitions(F.rand(1)).repartition(3)
    model = factorise(pairs, settings, ratings=ratings, compute=Compute(blocks=num_blocks))
    expected_factors, expected_summary = fit_factors(
        settings, ratings, build_test_blocks(VALUES, num_blocks, not ratings)
    )
    assert np.array_equal(collect_factor_matrix(model.users), collect_factor_matrix(expected_factors.users))
    assert np.array_equal(collect_factor_matrix(model.items), collect_factor_matrix(expected_factors.items))
    assert model.fit.losses == expected_summary.losses


@pytest.mark.parametrize(
    ("users", "id_type"), [([1, 4294967297, -5, 2**63 - 1], "bigint"), (["u-Aa", "u-BB", "007", "7"], "string")]
)
def test_ids_stay_distinct_and_keep_their_type(spark, users, id_type):
    rows = list(zip(users, "abcd", strict=True))
    pairs = spark.createDataFrame(rows, f"user {id_type}, item string")
    lists = recommend(pairs, factorise(pairs, Model(rank=2, iterations=1), compute=Compute(blocks=2)))
    assert dict(lists.dtypes)["user"] == id_type
    assert {user: set(items) for user, items in group_lists(lists).items()} == {
        user: set("abcd") - {item} for user, item in rows
    }


@pytest.mark.parametrize("num_blocks", [None, 2])
def test_user_fold_in_matches_exact_solve(spark, implicit_model, num_blocks):
    new_values = make_clustered_matrix(5, 40, seed=9)
    new_values[:, 20:] = np.nan
    users = fold_in_users(implicit_model, to_pair_frame(spark, new_values), Compute(blocks=num_blocks))
    expected_users = oracles.solve_users(new_values, collect_factor_matrix(implicit_model.items), **OBJECTIVE)
    np.testing.assert_allclose(collect_factor_matrix(users), expected_users, atol=1e-3)


def test_item_fold_in_matches_exact_solve(spark, implicit_model):
    items = fold_in_items(implicit_model, to_pair_frame(spark, VALUES[:, :4]))
    expected_items = oracles.solve_users(VALUES[:, :4].T, collect_factor_matrix(implicit_model.users), **OBJECTIVE)
    np.testing.assert_allclose(collect_factor_matrix(items), expected_items, atol=1e-3)


def test_biased_item_fold_in_matches_ridge_regression(spark):
    model = factorise(to_pair_frame(spark, VALUES), Model(rank=2, reg=1, bias_reg=5), ratings=True)
    users, is_rated, mean = collect_factor_matrix(model.users), ~np.isnan(VALUES[:, 0]), np.nanmean(VALUES)
    design, targets = users[is_rated][:, [0, 1, 3]], VALUES[is_rated, 0] - mean - users[is_rated, 2]
    *latent_factors, bias = np.linalg.solve(design.T @ design + np.diag([1, 1, 5]), design.T @ targets)
    items = fold_in_items(model, to_pair_frame(spark, VALUES[:, :1]))
    np.testing.assert_allclose(collect_factor_matrix(items), [[*latent_factors, 1, mean + bias]], atol=2e-3)


def test_fold_in_rejects_sgd_model(spark):
    pairs = to_pair_frame(spark, VALUES)
    with pytest.raises(InputError, match="SGD"):
        fold_in_users(factorise(pairs, Model(method="sgd", rank=2, iterations=1), ratings=True), pairs)


@pytest.mark.parametrize("fold_in", [fold_in_users, fold_in_items])
def test_fold_in_rejects_missing_user_column(spark, implicit_model, fold_in):
    with pytest.raises(InputError, match="need a column 'user'"):
        fold_in(implicit_model, spark.range(1).selectExpr("id customer", "id item"))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT 1 user, 1 item LIMIT 0", "no interactions"),
        ("SELECT 1 user, int(null) item", "'item' .* null id"),
        ("SELECT 1 user, 1 item, double('nan') value", "'value' .* NaN"),
        ("SELECT 1.5d user, 1 item", "integers or strings, but column 'user' .* double"),
        ("SELECT 1 person, 1 item", "need a column 'user'"),
    ],
)
def test_invalid_interactions_are_rejected(spark, query, message):
    with pytest.raises(InputError, match=message):
        factorise(spark.sql(query))


def test_input_error_in_single_task_reaches_driver(spark):
    with pytest.raises(InputError, match="minimum is -1"):
        factorise(spark.sql("SELECT 1 user, 1 item, -1 value"), Model(method="nmf"))


@pytest.mark.parametrize(
    ("method", "compute", "pair_count", "expected_count"),
    [
        ("als", Compute(), 10**6, 1),
        ("als", Compute(blocks=3), 10**6, 3),
        ("als", Compute(memory_mb=1024), 10**7, 4),
        ("als", Compute(memory_mb=100), 10**7, 8),
        ("sgd", Compute(blocks=3), 10**6, 1),
    ],
)
def test_block_count_follows_size_and_memory_budget(method, compute, pair_count, expected_count):
    size = SizeEstimate(pair_count, user_count=10**5, item_count=10**4)
    assert choose_training_blocks(Model(method=method, rank=64), compute, 4, size) == expected_count


def test_sgd_rejects_matrix_above_memory_budget():
    with pytest.raises(InputError, match=r"compute.memory_mb \(currently 1\)"):
        choose_training_blocks(Model(method="sgd"), Compute(memory_mb=1), 4, SizeEstimate(10**6, 10**5, 10**4))
