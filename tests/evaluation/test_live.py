"""Follow rates of published lists, on a case worked by hand."""

import pytest
from scipy.stats import binomtest

from cfspark.evaluation.live import Period, check_split, estimate_proportion, measure_following


def test_user_counts_once_and_only_for_the_list_that_was_live(spark):
    def build_period(lists, events):
        return Period(
            spark.sql(f"SELECT 'main' list, * FROM VALUES {lists} AS t(variant, user, item)"),
            spark.sql(f"FROM VALUES {events} AS t(user, item)"),
        )

    first = build_period(
        "('control', 1, 10), ('control', 2, 10), ('control', 3, 10), ('b', 4, 10), ('b', 4, 11)",
        "(1, 10), (1, 10), (2, 12), (4, 10), (4, 11), (9, 10)",
    )
    second = build_period("('control', 1, 11), ('control', 2, 12), ('b', 4, 12)", "(1, 11), (2, 10)")
    control, variant = measure_following([first, second])
    assert (control.variant, control.active_count, control.follow_rate.mean, control.followed_items.mean) == (
        "control",
        2,
        0.5,
        1,
    )
    assert (variant.active_count, variant.followed_items.mean, variant.difference.mean, control.difference) == (
        1,
        2,
        0.5,
        None,
    )


def test_interval_width_matches_wilson():
    interval = binomtest(60, 400).proportion_ci(method="wilson")
    assert estimate_proportion(60, 400).error == pytest.approx((interval.high - interval.low) / 2, rel=0.01)


def test_split_check_detects_missing_users():
    shares = {"control": 0.9, "b": 0.1}
    assert check_split({"control": 9020, "b": 980}, shares).passed
    assert not check_split({"control": 9000, "b": 850}, shares).passed
