"""The release checks on lists, as pure functions of samples. See also `invariants` and `volumes`."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cfspark.config import Checks
from cfspark.schemas.releases import CheckResult

PAIR = ["user", "item"]
COMPARISON_CHECKS = "user coverage", "growth", "swapped ids", "overlap"
CONCENTRATION_TOLERANCE = 0.02  # of growth over the live release
MIN_ITEMS_PER_SLOT = 20  # lists from a smaller catalogue are concentrated anyway
MIN_GROWTH_BASE = 1000  # a shop with fewer users or items may well double overnight
MIN_SWAPPED_PAIRS = 10
MAX_SWAPPED_EXCESS = 0.3


@dataclass(frozen=True)
class ReleaseSample:
    """A release, for a fixed sample of its users.

    Attributes:
        lists: (user, item, score, source) of the sampled users.
        catalogue: (item, users, eligible, group) of all items.
        user_count: The number of users that the model was trained on.
        ranking: How the lists were ranked.
    """

    lists: pd.DataFrame
    catalogue: pd.DataFrame
    user_count: int
    ranking: str

    @property
    def eligible_items(self) -> pd.DataFrame:
        return self.catalogue[self.catalogue["eligible"]]

    @property
    def active_items(self) -> pd.Series:
        return self.catalogue["item"][self.catalogue["users"] > 0]


@dataclass(frozen=True)
class Exposure:
    """Fractions of the sampled list slots that the top n items and the fallback hold, and of eligible items shown."""

    concentration: float
    fallback_fraction: float
    coverage: float


def skip_check(name: str, reason: str) -> CheckResult:
    """Return the result of a check that does not apply."""
    return CheckResult(name=name, passed=True, detail=reason, skipped=True)


def compute_exposure(sample: ReleaseSample, list_length: int) -> Exposure:
    """Measure how the list slots are spread over the items."""
    slot_counts = sample.lists["item"].value_counts()
    total = max(len(sample.lists), 1)
    return Exposure(
        concentration=float(slot_counts.head(list_length).sum() / total),
        fallback_fraction=float((sample.lists["source"] == "popular").sum() / total),
        coverage=len(slot_counts) / len(sample.eligible_items),
    )


def check_concentration(
    sample: ReleaseSample, concentration: float, live_concentration: float, list_length: int, limits: Checks
) -> CheckResult:
    """Check that the lists have not collapsed to a few items. Lists that were always concentrated pass."""
    detail = f"the top {list_length} items hold {concentration:.0%} of list slots"
    if len(sample.eligible_items) <= MIN_ITEMS_PER_SLOT * list_length:
        return skip_check("concentration", f"{detail}, in a small catalogue")
    limit = max(limits.max_concentration, live_concentration + CONCENTRATION_TOLERANCE)
    return CheckResult(name="concentration", passed=concentration <= limit, detail=detail)


def compare_releases(
    new: ReleaseSample, pairs: pd.DataFrame, old: ReleaseSample, items_known_as_users: pd.Series, limits: Checks
) -> list[CheckResult]:
    """Run `COMPARISON_CHECKS`.

    Args:
        new: The release to check.
        pairs: (user, item) of its sampled users.
        old: A published release, with the same user sample.
        items_known_as_users: The items of `new` whose id is also that of a user of `old`.
        limits: The thresholds.
    """
    new_lengths, old_lengths = (sample.lists.groupby("user").size() for sample in (new, old))
    coverage = len(new_lengths) / len(old_lengths) if len(old_lengths) else 1
    detail = f"{coverage:.0%} of the earlier release's users"
    results = [
        CheckResult(name="user coverage", passed=coverage >= limits.min_users, detail=detail),
        _check_growth(new, old, limits.max_growth),
        _check_swapped_ids(pairs, old, items_known_as_users),
    ]
    if new.ranking != old.ranking:
        return [*results, skip_check("overlap", f"the ranking changed from {old.ranking} to {new.ranking}")]
    comparable_count = np.minimum(new_lengths, old_lengths).sum()
    overlap = float(len(new.lists.merge(old.lists, on=PAIR)) / comparable_count) if comparable_count else 1
    detail = f"{overlap:.0%} of the earlier lists' items are kept"
    return [*results, CheckResult(name="overlap", passed=overlap >= limits.min_overlap, detail=detail)]


def _check_growth(new: ReleaseSample, old: ReleaseSample, max_growth: float) -> CheckResult:
    counts = {"users": (old.user_count, new.user_count), "items": (len(old.active_items), len(new.active_items))}
    ratios = {unit: after / before for unit, (before, after) in counts.items() if before >= MIN_GROWTH_BASE}
    if not ratios:
        return skip_check("growth", f"the earlier release has fewer than {MIN_GROWTH_BASE:,} users and items")
    detail = ", ".join(f"{ratio:.2f} times the {unit}" for unit, ratio in ratios.items())
    return CheckResult(name="growth", passed=max(ratios.values()) <= max_growth, detail=detail)


def _check_swapped_ids(pairs: pd.DataFrame, old: ReleaseSample, items_known_as_users: pd.Series) -> CheckResult:
    """Look for pairs with a new id whose user is a known item and whose item is a known user.

    Where users and items are both numbered from 1, such pairs also occur by chance. So among the pairs with a new id
    of one side, their frequency must exceed that with which the other side's ids are ambiguous.
    """
    old_items = old.catalogue["item"]
    looks_swapped = {
        "user": pairs["user"].astype(str).isin(old_items.astype(str)),
        "item": pairs["item"].isin(items_known_as_users),
    }
    is_new = {"user": ~pairs["user"].isin(old.lists["user"]), "item": ~pairs["item"].isin(old.active_items)}
    is_suspect = looks_swapped["user"] & looks_swapped["item"]
    is_established = ~is_new["user"] & ~is_new["item"]
    for side, other_side in (("user", "item"), ("item", "user")):
        suspect_count = int((is_suspect & is_new[side]).sum())
        chance = looks_swapped[other_side][is_established].sum() / max(is_established.sum(), 1)
        if suspect_count >= MIN_SWAPPED_PAIRS and suspect_count / is_new[side].sum() - chance > MAX_SWAPPED_EXCESS:
            detail = f"{suspect_count:,} pairs with a new {side} have a known item as user and a known user as item"
            return CheckResult(name="swapped ids", passed=False, detail=detail)
    return CheckResult(name="swapped ids", passed=True, detail="new users are not known items, nor the reverse")
