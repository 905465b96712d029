from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from cfspark import Model, factorise, predict

START = datetime(2024, 1, 1, tzinfo=UTC)


def make_ratings(drift_scale):
    """Return ratings over 300 days, and each user's slope. Even items gain `drift_scale` points after day 150."""
    random = np.random.default_rng(0)
    users, items = np.divmod(np.arange(200 * 60), 60)
    days, slopes = random.uniform(0, 300, len(users)), drift_scale * random.normal(0, 0.1, 200)
    offsets = days - np.bincount(users, days)[users] / 60
    values = 5 + random.normal(0, 0.3, len(users)) + random.normal(0, 0.5, 60)[items]
    values += slopes[users] * np.sign(offsets) * np.abs(offsets) ** 0.4 + drift_scale * (items % 2 == 0) * (days > 150)
    times = START + pd.to_timedelta(days.round(3), "D")
    return pd.DataFrame({"user": users, "item": items, "value": values, "time": times.as_unit("us")}), slopes


def test_planted_drift_is_validated_and_recovered(spark):
    ratings, slopes = make_ratings(1)
    model = factorise(spark.createDataFrame(ratings), Model(method="biases"), ratings=True)
    assert model.temporal_record.rmse["with"] < 0.8 * model.temporal_record.rmse["without"]
    drifts = model.temporal_biases.user_drifts.toArrow().sort_by("user")["slope"].to_numpy()
    assert np.corrcoef(drifts, slopes)[0, 1] > 0.98 and np.polyfit(slopes, drifts, 1)[0] == pytest.approx(1, abs=0.2)

    pairs = spark.createDataFrame(ratings[["user", "item"]])

    def predict_mean_gap(**arguments):
        means = predict(model, pairs, **arguments).toPandas().groupby("item")["prediction"].mean()
        return means[::2].mean() - means[1::2].mean()

    early_gap, late_gap = (predict_mean_gap(time=START + timedelta(day)) for day in (50, 295))
    assert late_gap - early_gap == pytest.approx(1, abs=0.3)
    assert predict_mean_gap() == pytest.approx(late_gap, abs=1e-3)
    predictions = predict(model, spark.createDataFrame(ratings), time=START).toPandas()
    assert (predictions["prediction"] - predictions["value"]).std() < 0.35  # each pair's own time applies
    model.unpersist()


def test_ratings_without_drift_get_no_temporal_biases(spark):
    model = factorise(spark.createDataFrame(make_ratings(0)[0]), Model(rank=2), ratings=True)
    assert model.temporal_biases is None and not model.temporal_record.is_used
    model.unpersist()
