"""Which items a list may hold, which applies before retrieval, and the group cap and fallback, which apply after it."""

import numpy as np

from cfspark.config import Lists
from cfspark.config.placements import Placements, describe_unknown_name
from cfspark.errors import InputError
from cfspark.kernels import Array
from cfspark.kernels.heap import TopK
from cfspark.kernels.topn import RankedLists, apply_cap_and_fallback
from cfspark.ranking.base import ItemIndex, QueryBatch


def find_blocked_items(items: ItemIndex, settings: Lists) -> Array:
    """Return, for each item, whether `blocked` or `blocked_groups` names it."""
    return items.find_items(settings.blocked) | items.group_labels.find_members(settings.blocked_groups)


def has_item_rules(settings: Lists) -> bool:
    """Return whether `find_allowed_items` may leave out an eligible item."""
    return bool(settings.blocked or settings.blocked_groups or settings.groups or settings.max_item_age_days)


def validate_rule_names(items: ItemIndex, placements: Placements) -> None:
    """Raise InputError if one of `placements` names a group, or an item for an audience, that `items` lack."""
    groups = items.group_labels.names
    for placement in placements.values():
        settings = placement.settings
        for key, names in (("groups", settings.groups), ("blocked_groups", settings.blocked_groups)):
            if unknown_names := sorted(set(names) - set(groups)):
                message = describe_unknown_name("group", unknown_names[0], groups)
                raise InputError(f"{placement.config_key}.{key}: {message}")
        known_ids = items.ids.filter(items.find_items(placement.options.items)).to_pylist()
        if unknown_names := sorted(set(placement.options.items) - set(map(str, known_ids))):
            raise InputError(f"{placement.config_key}.items: There is no item {unknown_names[0]!r}.")


def find_allowed_items(items: ItemIndex, settings: Lists) -> Array:
    """Return, for each item, whether it is eligible and passes the rules of `settings`. Markets are not applied.

    Raises:
        InputError: `max_item_age_days` is set, and the catalogue has no ages.
    """
    is_allowed = items.eligible & ~find_blocked_items(items, settings)
    if settings.groups:
        is_allowed &= items.group_labels.find_members(settings.groups)
    if settings.max_item_age_days:
        if items.age_days is None:
            raise InputError(f"max_item_age_days = {settings.max_item_age_days} needs the ages of the items.")
        is_allowed &= np.nan_to_num(items.age_days, nan=np.inf) <= settings.max_item_age_days
    return is_allowed


def apply_rules(ranked: TopK, queries: QueryBatch, fallback: TopK, items: ItemIndex, settings: Lists) -> RankedLists:
    """Cut `ranked` to `lists.n` items under `lists.max_per_group`, and fill short lists from `fallback`."""
    slot_count = min(settings.n, len(items))
    return apply_cap_and_fallback(
        ranked, queries.excluded, fallback, items.groups, settings.max_per_group or 0, slot_count
    )
