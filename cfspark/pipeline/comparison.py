"""How the lists of two releases differ, and how list slots are spread over item groups."""

import numpy as np
import pandas as pd

from cfspark.pipeline.checks import PAIR, ReleaseSample
from cfspark.pipeline.sampling import ReleaseSampler
from cfspark.schemas.releases import GroupExposure, ItemChange, ListChanges, Release, SegmentOverlap

MAX_CHANGED_ITEMS = 10
MAX_GROUPS = 15


def compare_lists(sampler: ReleaseSampler, old: Release, new: Release) -> ListChanges:
    """Compare the sampled users' lists in two finished releases."""
    samples = sampler.sample_release(old), sampler.sample_release(new)
    return compute_list_changes(old.id, *samples, sampler.find_active_users(old, new))


def compute_list_changes(old_id: str, old: ReleaseSample, new: ReleaseSample, active_users: pd.Series) -> ListChanges:
    """Return the overlap for the users who have a list in both samples, and the items whose exposure changed most.

    Args:
        old_id: The id of the release that `old` comes from.
        old: The sample to compare with.
        new: The same users in the other release.
        active_users: The users with events between the two.
    """
    slot_counts = np.minimum(*(sample.lists.groupby("user").size() for sample in (old, new))).dropna()
    kept_counts = new.lists.merge(old.lists, on=PAIR).groupby("user").size().reindex(slot_counts.index, fill_value=0)
    is_active = slot_counts.index.isin(active_users)
    overlaps = {
        segment: SegmentOverlap(user_count=int(mask.sum()), fraction=kept_counts[mask].sum() / slot_counts[mask].sum())
        for segment, mask in (("active", is_active), ("idle", ~is_active))
        if mask.any()
    }
    counts = pd.DataFrame({"old": old.lists["item"].value_counts(), "new": new.lists["item"].value_counts()}).fillna(0)
    differences = (counts["new"] - counts["old"]).sort_index()
    names = pd.concat([new.catalogue, old.catalogue]).dropna(subset="name").groupby("item")["name"].first()

    def describe_items(items: pd.Index) -> list[ItemChange]:
        return [
            ItemChange(
                item=str(item), name=names.get(item), old_count=counts["old"][item], new_count=counts["new"][item]
            )
            for item in items
        ]

    return ListChanges(
        old_release_id=old_id,
        overlaps=overlaps,
        gains=describe_items(differences[differences > 0].nlargest(MAX_CHANGED_ITEMS).index),
        losses=describe_items(differences[differences < 0].nsmallest(MAX_CHANGED_ITEMS).index),
    )


def compute_group_exposure(sample: ReleaseSample) -> list[GroupExposure]:
    """Return the groups with the most list slots or pairs. An item with several groups counts in each."""
    items = sample.catalogue.assign(slots=sample.catalogue["item"].map(sample.lists["item"].value_counts()).fillna(0))
    totals = items[["slots", "users"]].sum().clip(lower=1)
    grouped = items.dropna(subset="group")
    if grouped.empty:
        return []
    grouped = grouped.assign(group=grouped["group"].str.split("|")).explode("group")
    fractions = grouped.groupby("group")[["slots", "users"]].sum() / totals
    fractions = fractions.loc[fractions.max(axis=1).nlargest(MAX_GROUPS).index].sort_values("slots", ascending=False)
    return [
        GroupExposure(group=group, slot_fraction=slots, pair_fraction=pairs)
        for group, slots, pairs in fractions.itertuples()
    ]
