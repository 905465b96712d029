from dataclasses import replace

import numpy as np
import pytest

from cfspark import InputError, Knn, Model, factorise, predict, predict_by_neighbours
from tests import oracles
from tests.support import collect_factor_matrix, make_clustered_matrix, to_pair_frame

RATINGS = make_clustered_matrix(20, 15, density=0.35)
UNKNOWN_ID = 99


@pytest.fixture(scope="module")
def biased_model(spark):
    return factorise(to_pair_frame(spark, RATINGS), Model(rank=3), ratings=True)


def collect_predictions(spark, model, users):
    """Return the predictions for `users` x items 0 and UNKNOWN_ID, in that order."""
    rows = ", ".join(f"({user}L, {item}L)" for user in users for item in (0, UNKNOWN_ID))
    return [
        row.prediction for row in sorted(predict(model, spark.sql(f"VALUES {rows}").toDF("user", "item")).collect())
    ]


def test_biased_prediction_falls_back_to_known_biases(spark, biased_model):
    user, item = collect_factor_matrix(biased_model.users)[0], collect_factor_matrix(biased_model.items)[0]
    mean = np.nanmean(RATINGS)
    expected = [user @ item, mean + user[3], item[4], mean]
    assert collect_predictions(spark, biased_model, [0, UNKNOWN_ID]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("ratings", "fallback"), [(False, 0), (True, np.nanmean(RATINGS))])
def test_unbiased_prediction_falls_back_to_constant(spark, ratings, fallback):
    model = factorise(to_pair_frame(spark, RATINGS), Model(rank=3, biases=False), ratings=ratings)
    score = collect_factor_matrix(model.users)[0] @ collect_factor_matrix(model.items)[0]
    expected = [score, fallback, fallback, fallback]
    assert collect_predictions(spark, model, [0, UNKNOWN_ID]) == pytest.approx(expected, abs=1e-5)


def test_prediction_is_clipped_to_rating_range_and_propagates_nan(spark, biased_model):
    biases = spark.sql("VALUES (0L, 100f), (1L, -100f), (2L, float('nan')) AS biases(id, bias)")
    model = replace(biased_model, users=biases.selectExpr("id", "array(0f, 0f, 0f, bias, 1f) factors"))
    np.testing.assert_array_equal(collect_predictions(spark, model, range(3)), [5, 5, 1, 1, np.nan, np.nan])


def test_pairs_without_user_column_are_rejected(spark, biased_model):
    pairs = spark.range(1).selectExpr("id customer", "id item")
    with pytest.raises(InputError, match="pairs need a column 'user'"):
        predict(biased_model, pairs)
    with pytest.raises(InputError, match="pairs need a column 'user'"):
        predict_by_neighbours(to_pair_frame(spark, RATINGS), pairs, Knn(between="users"))


@pytest.mark.parametrize(("between", "similarity", "offsets"), [("users", "cosine", False), ("items", "pearson", True)])
def test_neighbourhood_prediction_matches_dense_oracle(spark, between, similarity, offsets):
    settings = Knn(between=between, similarity=similarity, offsets=offsets, k=3, shrinkage=2.5)
    ratings = RATINGS + np.random.default_rng(0).random(RATINGS.shape) / 2  # The noise removes ties.
    values = ratings if between == "items" else ratings.T
    centre = "item" if similarity == "pearson" else "none"
    similarities, _ = oracles.compute_similarities(values, centre, "shared", shrinkage=2.5, min_support=2)
    means = np.nanmean(values, axis=0) if offsets else np.zeros(values.shape[1])
    unrated_pairs = to_pair_frame(spark, np.where(np.isnan(ratings), 0, np.nan))
    predictions = predict_by_neighbours(to_pair_frame(spark, ratings), unrated_pairs, settings).collect()
    assert len(predictions) == np.isnan(ratings).sum()
    for pair in predictions:
        row, column = (pair.user, pair.item) if between == "items" else (pair.item, pair.user)
        is_candidate = ~np.isnan(values[row]) & (similarities[column] > 1e-6)
        (nearest,) = oracles.select_top_n([similarities[column]], [is_candidate], 3)
        expected = means[column] if offsets else np.nanmean(values[row])
        if nearest:
            expected = means[column] + np.average((values[row] - means)[nearest], weights=similarities[column, nearest])
        assert pair.prediction == pytest.approx(np.clip(expected, np.nanmin(ratings), np.nanmax(ratings)), abs=1e-3)
