"""The same tests for `pyspark.ml.recommendation` and `cfspark.ml`."""

import math

import numpy as np
import pytest
from pyspark.errors import PySparkException
from pyspark.ml import Pipeline, PipelineModel, recommendation
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from cfspark import ml
from tests import oracles
from tests.support import collect_factor_matrix, make_clustered_matrix, to_pair_frame

VALUES = make_clustered_matrix(30, 20, density=0.3)
COLUMNS = {"userCol": "person", "itemCol": "film", "ratingCol": "stars"}


@pytest.fixture(
    scope="module",
    params=[pytest.param(recommendation, id="mllib", marks=pytest.mark.slow), pytest.param(ml, id="cfspark")],
)
def library(request):
    return request.param


@pytest.fixture(scope="module")
def ratings(spark):
    return to_pair_frame(spark, VALUES).selectExpr("int(user) person", "int(item) film", "value stars").cache()


@pytest.fixture(scope="module")
def estimator(spark, library):
    return library.ALS(rank=3, maxIter=2, seed=1, **COLUMNS).setNumBlocks(2)


@pytest.fixture(scope="module")
def model(estimator, ratings):
    return estimator.fit(ratings)


def collect_factors(model):
    return collect_factor_matrix(model.userFactors), collect_factor_matrix(model.itemFactors)


def test_defaults_and_members_match_mllib(spark):
    expected_defaults, defaults = (
        {param.name: value for param, value in library.ALS().extractParamMap().items() if param.name != "seed"}
        for library in (recommendation, ml)
    )
    assert defaults == expected_defaults
    for mllib_class, instance in ((recommendation.ALS, ml.ALS()), (recommendation.ALSModel, ml.ALSModel())):
        assert {member for member in dir(mllib_class) if not member.startswith("_")} <= set(dir(instance))


def test_model_has_uid_and_params_of_estimator(estimator, model):
    assert model.uid == estimator.uid
    assert model.getUserCol() == "person"
    assert all(param.parent == model.uid for param in model.extractParamMap())


def test_transform_applies_cold_start_strategy(spark, model):
    pairs = spark.createDataFrame([(1, 2, "known"), (99, 2, "cold")], "person int, film int, label string")
    rows = model.transform(pairs)
    assert rows.dtypes == [*pairs.dtypes, ("prediction", "float")]
    predictions = {row.label: row.prediction for row in rows.collect()}
    users, items = collect_factors(model)
    assert predictions["known"] == pytest.approx(users[1] @ items[2], abs=1e-5)
    assert math.isnan(predictions["cold"])
    assert [row.label for row in model.copy().setColdStartStrategy("drop").transform(pairs).collect()] == ["known"]


def test_recommend_methods_match_dense_oracle(spark, model):
    assert model.rank == 3
    assert model.userFactors.dtypes == [("id", "int"), ("features", "array<float>")]
    users, items = collect_factors(model)
    subset = spark.createDataFrame([(1, 1), (1, 1), (99, 99)], "person int, film int")
    for lists, query_column, entry_column, scores, query_ids in (
        (model.recommendForAllUsers(3), "person", "film", users @ items.T, range(30)),
        (model.recommendForAllItems(3), "film", "person", items @ users.T, range(20)),
        (model.recommendForUserSubset(subset, 3), "person", "film", users @ items.T, [1]),
        (model.recommendForItemSubset(subset, 3), "film", "person", items @ users.T, [1]),
    ):
        list_type = f"array<struct<{entry_column}:int,rating:float>>"
        assert lists.dtypes == [(query_column, "int"), ("recommendations", list_type)]
        expected_lists = oracles.select_top_n(scores, np.ones_like(scores), 3)
        actual = [(query_id, [entry[0] for entry in entries]) for query_id, entries in sorted(lists.collect())]
        assert actual == [(query_id, expected_lists[query_id]) for query_id in query_ids]


def test_implicit_fit_reaches_mllib_loss_and_mllib_save_loads(spark, tmp_path):
    values = VALUES * np.where(np.arange(20) % 6 == np.arange(30)[:, None] % 7, -1, 1)
    params = {"rank": 5, "alpha": 3, "implicitPrefs": True, "ratingCol": "value", "seed": 1}
    mllib_model, model = (
        library.ALS(**params).setNumBlocks(1).fit(to_pair_frame(spark, values)) for library in (recommendation, ml)
    )
    mllib_model.save(str(tmp_path / "model"))
    loaded_model = ml.ALSModel.load(str(tmp_path / "model"))
    assert (loaded_model.rank, loaded_model.uid) == (5, mllib_model.uid)
    mllib_loss, loss = (
        oracles.compute_implicit_loss(values, *collect_factors(fitted_model), alpha=3, reg=0.1, nu=1)
        for fitted_model in (loaded_model, model)
    )
    assert loss <= mllib_loss < 1.05 * loss


def test_nonnegative_fit_has_no_negative_factors(library, ratings):
    estimator = library.ALS(rank=3, maxIter=5, nonnegative=True, seed=1, **COLUMNS).setNumBlocks(1)
    users, items = collect_factors(estimator.fit(ratings))
    assert min(users.min(), items.min()) >= 0
    assert np.nanmean((VALUES - users @ items.T) ** 2) < np.nanvar(VALUES)


def test_pipeline_save_and_load_preserve_predictions(library, ratings, tmp_path):
    estimator = library.ALS(rank=2, maxIter=1, seed=1, **COLUMNS).setNumBlocks(1).setPredictionCol("estimate")
    Pipeline(stages=[estimator]).save(str(tmp_path / "pipeline"))
    pipeline_model = Pipeline.load(str(tmp_path / "pipeline")).fit(ratings)
    pipeline_model.write().overwrite().save(str(tmp_path / "model"))
    loaded_model = PipelineModel.load(str(tmp_path / "model"))
    assert (loaded_model.stages[0].rank, loaded_model.stages[0].getPredictionCol()) == (2, "estimate")
    assert sorted(loaded_model.transform(ratings).collect()) == sorted(pipeline_model.transform(ratings).collect())


def test_cross_validator_prefers_moderate_regularisation(library, ratings):
    estimator = library.ALS(rank=2, maxIter=2, nonnegative=True, seed=1, coldStartStrategy="drop", **COLUMNS)
    validator = CrossValidator(
        estimator=estimator.setNumBlocks(1),
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.regParam, [0.3, 100]).build(),
        evaluator=RegressionEvaluator(labelCol="stars"),
        numFolds=2,
        parallelism=2,
        seed=1,  # MLlib's default seeds differ between processes.
    )
    moderate_rmse, excessive_rmse = validator.fit(ratings).avgMetrics
    assert moderate_rmse < excessive_rmse


def test_string_and_64_bit_ids_are_preserved(ratings):
    pairs = ratings.selectExpr("concat('u', person) person", "film + 5000000000 film", "stars")
    lists = ml.ALS(rank=2, implicitPrefs=True, **COLUMNS).fit(pairs).recommendForAllUsers(1).collect()
    assert {row.person for row in lists} == {f"u{user}" for user in range(30)}
    assert all(row.recommendations[0].film >= 5_000_000_000 for row in lists)


def test_fractional_id_is_rejected_with_its_value(spark):
    model = ml.ALSModel(*[spark.sql("SELECT 1 id, array(1f) features")] * 2, rank=1)
    with pytest.raises(PySparkException, match="Column user contains 1.5"):
        model.transform(spark.sql("SELECT 1.5d user, 1d item")).collect()
