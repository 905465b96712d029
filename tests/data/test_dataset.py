"""The rules that turn events into interactions."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

from cfspark import Config, Events, InputError, Lists, strengths
from cfspark.data.aggregation import Aggregator, aggregate_events
from cfspark.data.dataset import aggregate_pairs, build_interactions
from cfspark.data.interactions import EventArrays, convert_pair_times, convert_to_days
from cfspark.ranking.training import EventSample
from tests import oracles

END_TIME = datetime(2024, 3, 11, tzinfo=UTC)


def aggregate_rows(rows, exclude=None, **settings):
    """Aggregate one user's rows of (item, value, age in days, type). Return `hidden` if `exclude` is set, else r."""
    items, values, ages, types = zip(*rows, strict=True)
    names, indices = np.unique(items, return_inverse=True)
    users, row_indices = np.zeros(len(rows), int), np.arange(len(rows))
    events = EventArrays(users, indices, np.array(values, float), -np.array(ages, float), row_indices, list(types))
    interactions = aggregate_events(events, Events(**settings), Lists(exclude=exclude or {}), 0)
    results = interactions.excluded if exclude else interactions.values
    return {
        names[item]: None if np.isnan(value) else value for item, value in zip(interactions.items, results, strict=True)
    }


def test_returns_are_netted_before_decay():
    rows = [("a", 1, 50, "buy"), ("a", -1, 1, "buy"), ("b", -1, 1, "buy"), ("c", 3, 10, "buy"), ("c", 1, 1, "return")]
    assert aggregate_rows(rows, scaling="linear", half_life_days=10) == {"a": None, "b": None, "c": 1}


def test_values_are_weighted_then_summed_then_scaled():
    rows = [("a", 1, 1, "play")] * 3 + [("b", 5000, 1, "play"), ("c", 1, 1, "Buy"), ("c", 1, 1, "play")]
    assert aggregate_rows(rows, scaling="linear", weights={"buy": 5}) == {"a": 3, "b": 5000, "c": 6}
    assert aggregate_rows(rows, cap=100) == pytest.approx({"a": math.log(4), "b": math.log(101), "c": math.log(3)})
    assert set(aggregate_rows(rows, scaling="binary").values()) == {1}


def test_strength_decays_and_future_events_are_ignored():
    rows = [("old", 1, 60, "play"), ("future", 1, -1, "play")]
    assert aggregate_rows(rows, scaling="linear", half_life_days=30) == {"old": 0.25}


def test_pair_before_the_window_is_excluded_but_not_trained_on():
    rows = [("old", 1, 400, "buy"), ("new", 1, 1, "buy")]
    assert aggregate_rows(rows, scaling="linear", window_days=30) == {"old": None, "new": 1}
    assert aggregate_rows(rows, {"view": "none"}, window_days=30) == {"old": True, "new": True}


def test_exclusion_depends_on_type_and_age():
    rows = [("a", 1, 1, "play"), ("b", 1, 200, "play"), ("c", 1, 1, "view"), ("d", 1, 900, "buy")]
    assert aggregate_rows(rows, {"play": 30, "view": "none"}) == {"a": True, "b": False, "c": False, "d": True}


def test_latest_rating_counts():
    rows = [("a", 2, 1, "rate"), ("a", 5, 9, "rate"), ("b", 0, 1, "rate")]
    assert aggregate_rows(rows, kind="ratings") == {"a": 2, "b": 0}


RULES = [
    (Events(), {}),
    (Events(weights={"Buy": 3, "skip": 0.5}, cap=6, window_days=40, half_life_days=9), {"view": "none", "*": 20}),
    (Events(scaling="binary", half_life_days=3), {"*": "none", "buy": 30}),
    (Events(kind="ratings", window_days=40), {"buy": 5}),
]
END_DAY = END_TIME.timestamp() / 86400


def make_events(seed, count=1500):
    random = np.random.default_rng(seed)
    microseconds = (int(END_TIME.timestamp()) - random.integers(-6, 140, count) * 43_200) * 10**6
    return pa.table(
        {
            "user": random.integers(20, size=count),
            "item": random.integers(20, size=count),
            "value": random.integers(-1, 5, count).astype(float),
            "time": pa.array(microseconds, pa.timestamp("us", "UTC"), mask=random.random(count) < 0.1),
            "type": random.choice(["buy", "VIEW", "skip", "Return"], count),
            "load": random.integers(2, size=count),
        }
    )


def sort_pairs(table):
    return table.sort_by([("user", "ascending"), ("item", "ascending")])


@pytest.mark.parametrize(("settings", "exclude"), RULES)
def test_aggregation_matches_the_oracle_on_spark_and_in_one_process(spark, settings, exclude):
    events, lists = make_events(0), Lists(exclude=exclude)
    expected = oracles.aggregate_events(events.to_pylist(), settings, exclude, END_DAY, END_DAY - 4)
    frame = aggregate_pairs(spark.createDataFrame(events), settings, lists, END_TIME, END_TIME - timedelta(4), True)
    table = sort_pairs(frame.toArrow())
    columns = [table[name].to_numpy() for name in ("user", "item", "value", "hidden")] + list(convert_pair_times(table))
    local = aggregate_events(EventSample.from_table(events).events, settings, lists, END_DAY, END_DAY - 4)
    for actual in (columns, [*local[:4], *local.times]):
        np.testing.assert_allclose(np.column_stack(actual), expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("settings", "exclude"), RULES)
def test_merging_in_steps_gives_the_full_result(settings, exclude, seed):
    """Rules that are incremental merge their stored states across days. All rules merge within one pass."""
    events, random = make_events(seed), np.random.default_rng(seed)
    events = events.filter(~(convert_to_days(events["time"]) >= END_DAY))
    aggregator = Aggregator(settings, exclude, END_DAY, END_DAY, True)
    expected = sort_pairs(pa.concat_tables(aggregator.aggregate_tables([events], 10**6)))
    states = []
    if aggregator.is_incremental:
        for day in np.sort(random.uniform(END_DAY - 70, END_DAY, 3)):
            is_loaded = ~(convert_to_days(events["time"]) >= day) & (random.random(len(events)) < 0.8)
            earlier_aggregator = replace(aggregator, until_day=day, decay_day=day)
            states = list(earlier_aggregator.aggregate_tables([*states, events.filter(is_loaded)], 10**6))
            events = events.filter(~is_loaded)
    tables = [*states, *map(pa.table, events.to_batches(100))]
    actual = sort_pairs(pa.concat_tables(aggregator.aggregate_tables(tables, 50)))
    assert actual.drop_columns("decayed_count") == expected.drop_columns("decayed_count")
    np.testing.assert_allclose(actual["decayed_count"], expected["decayed_count"], rtol=1e-6)


def test_null_id_is_kept_for_training_to_report(spark):
    events = spark.createDataFrame([(None, "a"), (None, "a"), (0, None)], "user long, item string")
    rows = strengths(events, Events(scaling="linear")).collect()
    assert {row[:3] for row in rows} == {(None, "a", 2), (0, None, 1)}


def test_half_life_of_old_data_runs_up_to_its_last_day(spark):
    rows = [(user, age, END_TIME - timedelta(age)) for user in range(3) for age in (1, 11)]
    events = spark.createDataFrame(rows, "user long, item long, time timestamp")
    config = Config(events={"scaling": "linear", "half_life_days": 1})
    interactions = build_interactions(events, config, END_TIME + timedelta(5000))
    assert {row.item: row.value for row in interactions.collect()} == {1: 2**-1, 11: 2**-11}


def test_strengths_rejects_events_without_a_user_column(spark):
    with pytest.raises(InputError, match="'user'.*customer_id"):
        strengths(spark.range(3).selectExpr("id customer_id", "id item"))
