"""The Delta tables under a root. docs/tables.md lists their columns."""

from dataclasses import dataclass
from typing import NamedTuple

from cfspark.config.placements import MAIN_PLACEMENT, ResolvedPlacement


@dataclass(frozen=True)
class TableSpec:
    """How storage, maintenance, erasure and exports treat one table.

    Attributes:
        per_release: The table is partitioned by `release_id`.
        exported: `cfspark export` writes the table.
        optional: A release has the table only if its model or its settings use it.
        user_columns: Columns that may hold a user id. An erasure deletes a row if any of them matches.
        statistics_columns: Columns with Delta file statistics. Never an id column: statistics would keep an erased
            user in the log, and they make large writes about 50% slower.
    """

    per_release: bool = False
    exported: bool = False
    optional: bool = False
    user_columns: tuple[str, ...] = ()
    statistics_columns: tuple[str, ...] = ()

    @property
    def delta_properties(self) -> dict[str, str]:
        if self.statistics_columns:
            return {"delta.dataSkippingStatsColumns": ",".join(self.statistics_columns)}
        return {"delta.dataSkippingNumIndexedCols": "0"}


TABLES = {
    "events": TableSpec(user_columns=("user",), statistics_columns=("load", "time")),
    # The fields of a rejected row may be shifted, so any of them may hold the user id.
    "rejects": TableSpec(user_columns=("user", "item", "value", "time")),
    "erased": TableSpec(),
    "live": TableSpec(),
    "interactions": TableSpec(per_release=True, user_columns=("user",)),
    "recommendations": TableSpec(per_release=True, exported=True, user_columns=("user",)),
    "neighbours": TableSpec(per_release=True, exported=True),
    "popular": TableSpec(per_release=True, exported=True),
    "user_factors": TableSpec(per_release=True, exported=True, user_columns=("id",)),
    "item_factors": TableSpec(per_release=True, exported=True),
    "catalogue": TableSpec(per_release=True, exported=True),
    "trending": TableSpec(per_release=True, exported=True, optional=True),
    "user_markets": TableSpec(per_release=True, exported=True, optional=True, user_columns=("user",)),
    "user_attributes": TableSpec(per_release=True, user_columns=("user",)),
    "friends": TableSpec(per_release=True, user_columns=("user", "friend")),
    "user_attribute_factors": TableSpec(per_release=True, exported=True, optional=True),
    "item_period_biases": TableSpec(per_release=True, exported=True, optional=True),
    "user_drifts": TableSpec(per_release=True, exported=True, optional=True, user_columns=("user",)),
    "item_statistics": TableSpec(per_release=True, exported=True, optional=True),
    # These hold all placements, with a column `placement`. An export splits the lists by placement.
    "placement_user_lists": TableSpec(per_release=True, exported=True, optional=True, user_columns=("user",)),
    "placement_audiences": TableSpec(per_release=True, exported=True, optional=True, user_columns=("user",)),
    "placement_item_lists": TableSpec(per_release=True, exported=True, optional=True),
    "placement_default_lists": TableSpec(per_release=True, exported=True, optional=True),
    "placement_item_scores": TableSpec(per_release=True, exported=True, optional=True),
}


class ListLayout(NamedTuple):
    """Where the lists of one query type are stored, the column that identifies a list, and that of its entries."""

    table: str
    key_column: str
    entry_column: str


LIST_LAYOUTS = {
    "user": ListLayout("placement_user_lists", "user", "item"),
    "item": ListLayout("placement_item_lists", "item", "neighbour"),
    "group": ListLayout("placement_default_lists", "group", "item"),
    "audience": ListLayout("placement_audiences", "item", "user"),
}


def get_list_table(placement: ResolvedPlacement) -> str:
    """Return the table that holds the lists of `placement`."""
    return "recommendations" if placement.name == MAIN_PLACEMENT else LIST_LAYOUTS[placement.query_type].table


def get_export_name(placement: ResolvedPlacement) -> str:
    """Return the directory of an export that holds the lists of `placement`."""
    return "recommendations" if placement.name == MAIN_PLACEMENT else f"placements/{placement.name}"


def get_list_columns(placement: ResolvedPlacement, has_markets: bool) -> list[str]:
    """Return the columns of the lists of `placement` in an export and in the library."""
    layout, settings = LIST_LAYOUTS[placement.query_type], placement.settings
    is_per_user = placement.query_type == "user"
    is_present = {
        "market": has_markets and not is_per_user,
        layout.key_column: placement.kind != "trending" or placement.options.by_group,
        **dict.fromkeys((layout.entry_column, "rank", "score"), True),
        "source": is_per_user or bool(settings.explore),
        "because": bool(settings.explain),
        "probability": bool(settings.explore),
    }
    return [name for name in is_present if is_present[name]]
