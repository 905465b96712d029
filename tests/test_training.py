"""The `Estimator` contract, and when the ranker is fitted, reused or skipped."""

from dataclasses import replace
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyspark.sql import functions as F

from cfspark.data.dataset import Dataset
from cfspark.data.side_information import SideInformation
from cfspark.models.base import FittedModel
from cfspark.models.trending import TrendingEstimator
from cfspark.ranking.strategies import get_time_scale
from cfspark.schemas.tables import TABLES
from cfspark.training import ESTIMATORS, RankingEstimator, build_dataset
from tests.ranking.support import END_TIME, fit_test_model, make_config, make_trending_events

CONFIG = make_config()


@pytest.fixture(scope="module")
def dataset(spark):
    events = spark.createDataFrame(make_trending_events()).coalesce(2).cache()
    return build_dataset(events, CONFIG, SideInformation(), END_TIME + timedelta(4000))


def make_parent(age_days):
    record, trees = fit_test_model()[1]
    validation = record.validation.copy_with(end_time=END_TIME - timedelta(age_days))
    return FittedModel(
        records={"ranking": record.copy_with(validation=validation), "ranker": trees.copy_with(intercept=9)}
    )


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_contract(dataset, name):
    estimator = ESTIMATORS[name](CONFIG)
    model = estimator.fit(dataset, None)
    row_counts = {table: frame.count() for table, frame in model.tables.items()}
    assert row_counts and min(row_counts.values()) > 0
    assert all(TABLES[table].per_release and TABLES[table].exported for table in model.tables)
    for record in model.records.values():
        assert type(record).model_validate_json(record.model_dump_json()) == record
    child = estimator.fit(dataset, model)
    assert {table: frame.count() for table, frame in child.tables.items()} == row_counts
    assert child.records.keys() == model.records.keys()
    (model | child).unpersist()


def test_distributed_trends_match_local_trends(dataset):
    snapshot, ranking = fit_test_model()
    table = TrendingEstimator(get_time_scale(ranking.record)).fit(dataset, None).tables["trending"].toArrow()
    for name in table.column_names:
        assert table[name].to_numpy() == pytest.approx(snapshot.tables["trending"][name].to_numpy(), rel=1e-5)


@pytest.mark.parametrize(
    ("age_days", "settings", "is_reused"),
    [(0, {}, True), (6, {"lists.n": 3}, True), (7, {}, False), (-1, {}, False), (0, {"model.reg": 5}, False)],
)
def test_ranker_is_reused_while_it_is_recent_and_its_settings_hold(dataset, age_days, settings, is_reused):
    records = RankingEstimator(CONFIG.override(settings)).fit(dataset, make_parent(age_days)).records
    assert records["ranking"].reference_time == END_TIME
    assert records["ranking"].reused == (records["ranker"].intercept == 9) == is_reused


@pytest.mark.parametrize(
    ("time", "settings", "reason"),
    [
        ("null", {}, "have no times"),
        ("'2024-01-01'", {}, "fewer than 3 days"),
        ("time", {"lists.blend": 0.5}, "lists.blend is 0.5"),
        ("time", {"lists.ranking": "factors"}, "lists.ranking"),
    ],
)
def test_ranker_is_skipped_with_a_reason(dataset, time, settings, reason):
    dataset = replace(dataset, events=dataset.events.withColumn("time", F.expr(time).cast("timestamp")))
    model = RankingEstimator(CONFIG.override(settings)).fit(dataset, make_parent(0))
    assert not model.tables and list(model.records) == ["ranking"]
    assert model.records["ranking"].strategy == "factors" and reason in model.records["ranking"].describe()


def test_sample_holds_whole_histories_and_no_outlier(spark, dataset):
    events = make_trending_events()
    sampled_user = dataset.sample_events(0.3).first().user
    outlier_events = pa.concat_tables([events.filter(pc.field("user") == sampled_user)] * 100)
    frame = dataset.events.union(spark.createDataFrame(outlier_events))
    sample = Dataset(frame, dataset.interactions, dataset.catalogue, dataset.until).sample_events(0.3).toArrow()
    assert len(sample) == pytest.approx(0.3 * len(events), rel=0.25)
    assert len(sample) == len(events.filter(pc.is_in(events["user"], sample["user"].combine_chunks())))
    assert sampled_user not in sample["user"].to_pylist()
