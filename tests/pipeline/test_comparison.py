"""Changes between two samples of lists, and exposure by group."""

import pandas as pd

from cfspark.pipeline.checks import ReleaseSample
from cfspark.pipeline.comparison import compute_group_exposure, compute_list_changes

CATALOGUE = pd.DataFrame(
    {
        "item": list("abcd"),
        "name": ["Apple", None, "Cocoa", None],
        "group": ["x", "x|y", "y", None],
        "users": [5, 3, 1, 1],
    }
)


def build_sample(**lists):
    rows = pd.DataFrame([(user, item) for user, items in lists.items() for item in items], columns=["user", "item"])
    return ReleaseSample(rows, CATALOGUE, len(lists), "factors")


def test_overlap_is_split_by_activity_and_items_are_ranked_by_change():
    old, new = build_sample(u1="ab", u2="ab", u3="ab", gone="ad"), build_sample(u1="cd", u2="ba", u3="cb", added="cb")
    changes = compute_list_changes("old", old, new, pd.Series(["u1", "added"]))
    assert {name: (overlap.user_count, overlap.fraction) for name, overlap in changes.overlaps.items()} == {
        "active": (1, 0),
        "idle": (2, 0.75),
    }
    assert [(gain.name, gain.old_count, gain.new_count) for gain in changes.gains] == [("Cocoa", 0, 3)]
    assert [(loss.item, loss.old_count, loss.new_count) for loss in changes.losses] == [("a", 4, 1)]


def test_item_with_two_groups_counts_in_both():
    exposure = compute_group_exposure(build_sample(u1="bc", u2="cd"))
    assert [(row.group, row.slot_fraction, row.pair_fraction) for row in exposure] == [
        ("y", 0.75, 0.4),
        ("x", 0.25, 0.8),
    ]
