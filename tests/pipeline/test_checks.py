"""Each release check fails alone on the fault that it is for."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from cfspark.config import Checks
from cfspark.pipeline import checks
from cfspark.pipeline.checks import ReleaseSample
from cfspark.pipeline.volumes import assess_volumes
from cfspark.schemas.releases import DailyVolume

ITEM_COUNT, LIST_LENGTH = 1000, 3
LATEST_DAY = date(2024, 3, 31)


def make_release(user_count=200, offset=0):
    """User u has item u + 500, and gets the items from u + offset on."""
    users = np.repeat(np.arange(user_count), LIST_LENGTH)
    items = users + offset + np.tile(np.arange(LIST_LENGTH), user_count)
    lists = pd.DataFrame({"user": [f"u{user}" for user in users], "item": [f"i{item}" for item in items]})
    catalogue = pd.DataFrame(
        {"item": [f"i{item}" for item in range(ITEM_COUNT)], "users": 1, "eligible": True, "group": None}
    )
    pairs = pd.DataFrame(
        [(f"u{user}", f"i{user + 500}", True) for user in range(user_count)], columns=["user", "item", "hidden"]
    )
    return ReleaseSample(lists.assign(score=1.0, source="als"), catalogue, 5000, "factors"), pairs


def find_failed_checks(sample, pairs, limits=None, items_known_as_users=()):
    limits = limits or Checks()
    concentration = checks.compute_exposure(sample, LIST_LENGTH).concentration
    results = [
        checks.check_concentration(sample, concentration, 0.1, LIST_LENGTH, limits),
        *checks.compare_releases(sample, pairs, make_release()[0], pd.Series(items_known_as_users), limits),
    ]
    return [result.name for result in results if not result.passed]


def test_normal_release_passes():
    assert find_failed_checks(*make_release(user_count=230, offset=1)) == []


def test_lost_users_fail_user_coverage():
    assert find_failed_checks(*make_release(user_count=170)) == ["user coverage"]


def test_doubled_users_fail_growth():
    sample, pairs = make_release()
    assert find_failed_checks(replace(sample, user_count=11_500), pairs) == ["growth"]


def test_unrelated_lists_fail_overlap_unless_the_ranking_changed():
    sample, pairs = make_release(offset=10)
    assert find_failed_checks(sample, pairs) == ["overlap"]
    assert find_failed_checks(replace(sample, ranking="ranker"), pairs) == []


def test_identical_lists_fail_concentration():
    sample, pairs = make_release()
    sample.lists["item"] = ["i0", "i1", "i2"] * 200
    assert find_failed_checks(sample, pairs, Checks(min_overlap=0)) == ["concentration"]


def test_swapped_columns_fail_swapped_ids():
    sample, pairs = make_release()
    swapped = pd.DataFrame({"user": pairs["item"][:20], "item": pairs["user"][:20], "hidden": False})
    lists = pd.concat([sample.lists, sample.lists[:60].assign(user=np.repeat(swapped["user"].to_numpy(), 3))])
    all_pairs = pd.concat([pairs, swapped], ignore_index=True)
    assert find_failed_checks(replace(sample, lists=lists), all_pairs, items_known_as_users=swapped["item"]) == [
        "swapped ids"
    ]


@pytest.mark.parametrize(("user_count", "item_count"), [(600, 400), (400, 600), (2000, 100)])
def test_new_sequential_ids_are_not_taken_for_swapped(user_count, item_count):
    generator = np.random.default_rng(0)
    pairs = pd.DataFrame(
        {"user": generator.integers(user_count + 30, size=9000), "item": generator.integers(item_count + 30, size=9000)}
    )
    catalogue = pd.DataFrame({"item": range(item_count), "users": 1})
    old = ReleaseSample(pd.DataFrame({"user": range(user_count), "item": 0}), catalogue, user_count, "")
    results = checks.compare_releases(old, pairs, old, pd.Series(range(min(user_count, item_count + 30))), Checks())
    assert {result.name: result.passed for result in results}["swapped ids"]


def make_volumes(*latest_counts, usual=(1000, 300), day_count=60):
    counts = [usual] * (day_count - len(latest_counts)) + list(latest_counts)
    return {
        str(LATEST_DAY - timedelta(age)): DailyVolume(event_count=events, user_count=users)
        for age, (events, users) in enumerate(reversed(counts))
        if events
    }


@pytest.mark.parametrize(
    ("volumes", "expected"),
    [
        ({"": make_volumes((100, 100))}, "100 events on 2024-03-31, usually 1,000"),
        ({"": make_volumes((14_000, 1))}, "1 users on 2024-03-31, usually 300"),
        (
            {"": make_volumes((900, 290)), "/purchases": make_volumes((0, 0), usual=(100, 50))},
            "0 events from /purchases",
        ),
        ({"": make_volumes(*[(0, 0)] * 30)}, "0 events on 2024-03-31, usually 1,000; also too few on 2024-03-25"),
    ],
    ids=["few events", "one user", "one source stops", "no events for a month"],
)
def test_low_volume_fails(volumes, expected):
    assessment = assess_volumes(volumes, LATEST_DAY, LATEST_DAY - timedelta(30), 0.25)
    assert assessment.result.detail.startswith(expected)
    assert not assessment.result.passed and not assessment.is_week_normal


def test_accepted_lower_volume_becomes_the_baseline():
    volumes = {"": make_volumes(*[(100, 30)] * 30)}
    assert assess_volumes(volumes, LATEST_DAY, LATEST_DAY - timedelta(1), 0.25).result.passed


def test_weekly_closing_day_passes_and_no_history_is_skipped():
    volumes = {"": make_volumes(*([(1000, 300)] * 6 + [(0, 0)]) * 8)}
    assert assess_volumes(volumes, LATEST_DAY, LATEST_DAY - timedelta(1), 0.25).result.passed
    assert assess_volumes({}, LATEST_DAY, None, 0.25).result.skipped
