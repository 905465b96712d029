"""The distributed path. tests/ranking checks the order of lists under each setting without Spark."""

from datetime import UTC, datetime

import numpy as np
import pytest
from pyspark.sql import functions as F

import cfspark as cf
from tests.ranking.support import select_top_items
from tests.support import collect_factor_matrix, group_lists, make_clustered_matrix, to_pair_frame

VALUES = make_clustered_matrix()
UNSEEN = np.isnan(VALUES)
USER_COUNTS = (~UNSEEN).sum(axis=0)


@pytest.fixture(scope="module")
def pairs(spark):
    return to_pair_frame(spark, VALUES).cache()


@pytest.fixture(scope="module")
def model(pairs):
    return cf.factorise(pairs, cf.Model(rank=5))


@pytest.fixture(scope="module")
def scores(model):
    return collect_factor_matrix(model.users) @ collect_factor_matrix(model.items).T


def test_lists_match_dense_oracle_with_a_model_above_the_memory_budget(spark, pairs, model, scores):
    items = spark.range(36).select(F.col("id").alias("item"), (F.col("id") > 1).alias("available"))
    allowed = UNSEEN & np.isin(np.arange(40), [2, *range(5, 36)])
    model = cf.Factors(model.users, model.items.repartition(4), model.fit)
    settings, compute = cf.Lists(n=7, blocked=("3", "4")), cf.Compute(blocks=3, memory_mb=0.001)
    rows = cf.recommend(pairs, model, settings, items=items, compute=compute).toPandas()
    assert list(rows.columns) == ["user", "item", "rank", "score", "source"]
    assert group_lists(rows) == dict(enumerate(select_top_items(scores, allowed, 7)))
    np.testing.assert_allclose(rows["score"], scores[rows["user"], rows["item"]], atol=1e-5)


def test_users_without_a_preference_get_the_popular_list(spark, pairs, model):
    best, *rest = select_top_items(USER_COUNTS[None], [USER_COUNTS > 0], 4)[0]
    returned = spark.createDataFrame([(100, best, None)], pairs.schema)
    users = spark.createDataFrame([0, 100, 200], "long").toDF("user")
    rows = cf.recommend(pairs.union(returned), model, cf.Lists(n=3), users=users).toPandas()
    assert group_lists(rows, value="source") == {0: ["als"] * 3, 100: ["popular"] * 3, 200: ["popular"] * 3}
    assert group_lists(rows[rows["user"] > 0]) == {100: rest, 200: [best, *rest[:2]]}


def test_recommend_applies_a_uniform_exclusion_rule(pairs, model, scores):
    lists = group_lists(cf.recommend(pairs, model, cf.Lists(n=4, exclude={"*": "none"})))
    assert lists == dict(enumerate(select_top_items(scores, np.ones_like(UNSEEN), 4)))


def test_recommend_rejects_an_exclusion_rule_that_strengths_did_not_apply(pairs, model):
    settings = cf.Lists(exclude={"view": "none", "buy": 30})
    for interactions in (pairs, cf.strengths(pairs)):
        with pytest.raises(cf.InputError, match=r"lists.exclude = .*strengths"):
            cf.recommend(interactions, model, settings)
    interactions = cf.strengths(pairs, lists=settings, until=datetime(2030, 1, 1, tzinfo=UTC))
    assert cf.recommend(interactions, model, settings).count() == 600


def test_similar_vectors_are_nearest_by_cosine(model):
    vectors = collect_factor_matrix(model.users)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = select_top_items(vectors @ vectors.T, ~np.eye(60, dtype=bool), 4)
    assert group_lists(cf.similar(model.users, 4), "id", "neighbour") == dict(enumerate(expected))


def test_cold_item_is_nearest_to_items_with_its_attributes(spark, model):
    rows = [(item, [f"taste {item % 3}"]) for item in range(43)] + [(50, ["unknown"]), (51, [])]
    cold_factors = cf.cold_item_factors(model, spark.createDataFrame(rows, "item long, attributes array<string>"))
    nearest = group_lists(cf.similar(cold_factors, 5, among=model.items), "id", "neighbour")
    assert {item: {other % 3 for other in others} for item, others in nearest.items()} == {40: {1}, 41: {2}, 42: {0}}
