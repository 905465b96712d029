"""Lookups in the tables of an export."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.config.placements import Placements
from cfspark.schemas.tables import get_export_name

type Row = dict[str, Any]


class RankedTable:
    """A table's rows by the id in `key_column`, in rank order."""

    def __init__(self, table: pa.Table, key_column: str) -> None:
        self.table = table = table.sort_by([(key_column, "ascending"), ("rank", "ascending")]).combine_chunks()
        starts = np.flatnonzero(table["rank"].to_numpy() == 1)
        keys = format_ids(table[key_column].take(starts)).to_pylist()
        spans = zip(starts.tolist(), np.diff(starts, append=len(table)).tolist(), strict=True)
        self._spans = dict(zip(keys, spans, strict=True))
        self._rows = table.drop_columns(key_column)

    def __contains__(self, key: str | None) -> bool:
        return key in self._spans

    def find_rows(self, key: str | None, n: int | None) -> list[Row] | None:
        if key not in self._spans:
            return None
        start, count = self._spans[key]
        return self._rows.slice(start, count if n is None else min(count, max(n, 0))).to_pylist()


class UserTables:
    """The per-user tables of an export or a fold-in, which it removes from `tables`. Any of them may be absent."""

    def __init__(self, tables: dict[str, pa.Table], placements: Placements) -> None:
        self._lists = {
            name: RankedTable(tables.pop(get_export_name(placement)), "user")
            for name, placement in placements.items()
            if placement.query_type == "user" and get_export_name(placement) in tables
        }
        self.markets: dict[str | None, str] = {}
        if (rows := tables.pop("user_markets", None)) is not None:
            self.markets = dict(zip(format_ids(rows["user"]).to_pylist(), rows["market"].to_pylist(), strict=True))

    def find_rows(self, name: str, user_id: str | None, n: int | None) -> list[Row] | None:
        """Return None for an unknown user. A user who has a list in any placement is known."""
        rows = self._lists[name].find_rows(user_id, n) if name in self._lists else None
        if rows is None and any(user_id in lists for lists in self._lists.values()):
            return []
        return rows


def format_ids(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return stored `ids` as `normalise_id` spells them. Format 1 could store `13.00`."""
    return pc.replace_substring_regex(ids.cast(pa.string()), r"^(-?\d+)\.0+$", r"\1")


def select_market(rows: pa.Table, market: str | None) -> pa.Table:
    if "market" not in rows.column_names:
        return rows
    return rows.filter(pc.field("market").is_null() if market is None else pc.field("market") == market)


def drop_market(rows: pa.Table) -> pa.Table:
    return rows.select([name for name in rows.column_names if name != "market"])
