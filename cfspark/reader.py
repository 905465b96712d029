"""Serves lists from a Parquet export, in memory and without Spark."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from cfspark.config import Lists
from cfspark.config.placements import (
    MAIN_PLACEMENT,
    Placement,
    ResolvedPlacement,
    describe_unknown_name,
    get_placement,
    resolve_placements,
)
from cfspark.errors import InputError
from cfspark.ranking.base import ItemIndex
from cfspark.schemas.exports import Manifest
from cfspark.schemas.ids import normalise_id
from cfspark.schemas.models import PlacementsRecord
from cfspark.schemas.tables import get_export_name
from cfspark.serving.fold_in import HistoryRecommender
from cfspark.serving.tables import RankedTable, Row, UserTables, drop_market, format_ids, select_market
from cfspark.storage.export_reader import read_export

METHOD_NAMES = {"user": "recommend", "group": "recommend", "item": "similar", "audience": "get_audience"}


class Reader:
    """One release, loaded from an export. An id may be given in its own type or as text.

    Each method takes the name of a `placement`, by default the main lists, and a `market`. The market defaults to
    the user's, then to `users.default_market`; without either, only items without markets are returned. A method
    raises InputError for an unknown placement or market, and for a placement of another kind.

    Args:
        directory: The destination of `cfspark export --format parquet`.
        fold_in: The destination of `cfspark fold-in --format parquet`. Its users' lists replace the export's.

    Raises:
        InputError: If a directory holds no such result, or `fold_in` was made from another release.
    """

    def __init__(self, directory: str | Path, fold_in: str | Path | None = None) -> None:
        self.manifest, self._tables = read_export(directory, skipped_tables=["user_factors", "user_drifts"])
        manifest = Manifest.model_validate(self.manifest)
        options = {name: Placement.model_validate(values) for name, values in manifest.placements.items()}
        self.placements = resolve_placements(Lists.model_validate(manifest.lists), options)
        self._record = manifest.placement_record or PlacementsRecord(day=manifest.day)
        self._user_tables = [UserTables(self._tables, self.placements)]
        if fold_in is not None:
            fold_in_manifest, tables = read_export(fold_in, ["user_factors", "item_factors"], is_fold_in=True)
            if fold_in_manifest["release_id"] != manifest.release_id:
                raise InputError(
                    f"fold_in = {str(fold_in)!r} was made from release {fold_in_manifest['release_id']}, but "
                    f"{directory} holds {manifest.release_id}."
                )
            self._user_tables.insert(0, UserTables(tables, self.placements))
        self._history_recommender = HistoryRecommender(manifest, self._tables, self.placements)
        self._get_lists = cache(self._index_lists)
        self._get_default_rows = cache(self._list_default_rows)
        self._get_unavailable_items = cache(self._list_unavailable_items)
        self._get_lists("neighbours", "item", self._record.default_market)

    def recommend(
        self,
        user: object = None,
        n: int | None = None,
        *,
        placement: str | None = None,
        market: str | None = None,
        group: str | None = None,
        attributes: Mapping[str, object] | None = None,
    ) -> list[Row]:
        """Return the first `n` rows of the user's stored list, or of the default list for an unknown `user`.

        A stored list is that of the user's own market. With `market`, it loses the items that are not in that market.
        For a `trending` placement, `user` only supplies the market, and `group` selects a list of `by_group`.
        An unknown user with `attributes`, as `recommend_from` takes them, gets the list of users like them.
        """
        selected = self._get_placement(placement, "recommend")
        user_id = normalise_id(user)
        user_market = self._resolve_market(market, user_id)
        if selected.kind == "trending" or group is not None:
            return self._find_trending_rows(selected, user_market, group)[:n]
        for tables in self._user_tables:
            if market is None and (rows := tables.find_rows(selected.name, user_id, n)) is not None:
                return rows
            if market is not None and (rows := tables.find_rows(selected.name, user_id, None)) is not None:
                return [row for row in rows if row["item"] not in self._get_unavailable_items(market)][:n]
        if attributes and selected.kind == "for_you":
            length = selected.settings.n if n is None else n
            return self.recommend_from([], length, placement=placement, market=user_market, attributes=attributes)
        return [row | {"source": "popular"} for row in self._get_default_rows(selected.name, user_market)[:n]]

    def similar(
        self, item: object, n: int | None = 10, *, placement: str | None = None, market: str | None = None
    ) -> list[Row]:
        """Return the first `n` neighbours of `item`. An unknown item has none, or a placement's default list."""
        market, item_id = self._resolve_market(market), normalise_id(item)
        if placement is None:
            return self._get_lists("neighbours", "item", market).find_rows(item_id, n) or []
        table_name = get_export_name(self._get_placement(placement, "similar"))
        if (rows := self._get_lists(table_name, "item", market).find_rows(item_id, n)) is not None:
            return rows
        default_rows = self._get_default_rows(placement, market)
        rows = [row for row in default_rows if str(row["item"]) != item_id][:n]
        return [{"neighbour": row["item"], "rank": rank, "score": row["score"]} for rank, row in enumerate(rows, 1)]

    def get_audience(
        self, item: object, n: int | None = None, *, placement: str, market: str | None = None
    ) -> list[Row]:
        """Return the first `n` users of the audience of `item`. Without `market`, those of all markets by score."""
        table_name = get_export_name(self._get_placement(placement, "get_audience"))
        if table_name not in self._tables:
            return []
        rows = self._tables[table_name]
        rows = rows.filter(pc.equal(format_ids(rows["item"]), pa.scalar(normalise_id(item), pa.string())))
        if market is not None:
            rows = select_market(rows, self._resolve_market(market))
        rows = rows.sort_by([("score", "descending"), ("rank", "ascending")]).drop_columns("item")
        return rows[:n].to_pylist()

    def recommend_from(
        self,
        items: object,
        n: int = 10,
        *,
        until: datetime | None = None,
        placement: str | None = None,
        market: str | None = None,
        attributes: Mapping[str, object] | None = None,
    ) -> list[Row]:
        """Return the list that `cfspark fold-in` gives a user with this history.

        For a `bought_together` or `similar_items` placement, `items` are a cart, and their lists are summed.

        Args:
            items: One id; ids, each of which is one event; a mapping from id to count or rating; or events as
                mappings with the keys item[, value][, time][, type]. An event without a time has just happened.
            n: The length of the list.
            until: Later events are ignored, and windows end here. By default, the end of the release's date or of
                the latest event's day, whichever is later.
            placement: The name of a per-user or per-item placement.
            market: The market of the list.
            attributes: The user's value, or values, for columns of `users.attributes`. Unknown values are ignored.

        Raises:
            InputError: If an event is malformed, an attribute names an unknown column, or the model was trained by SGD.
        """
        selected = get_placement(self.placements, placement)
        if selected.query_type not in ("user", "item"):
            self._get_placement(placement, "recommend_from")
        market = self._resolve_market(market)
        if n <= 0:
            return []
        return self._history_recommender.recommend_from(items, attributes or {}, n, until, selected.name, market)

    def _get_placement(self, name: str | None, method_name: str) -> ResolvedPlacement:
        placement = get_placement(self.placements, name)
        if (expected_name := METHOD_NAMES[placement.query_type]) != method_name:
            raise InputError(f"The placement {name!r} has kind {placement.kind}. Read it with `{expected_name}`.")
        return placement

    def _resolve_market(self, market: str | None, user_id: str | None = None) -> str | None:
        if market is not None:
            if market not in self._record.markets:
                raise InputError(describe_unknown_name("market", market, self._record.markets))
            return market
        for tables in self._user_tables:
            if user_id in tables.markets:
                # A fold-in may bring a market that is new, and that therefore has only the items without markets.
                return tables.markets[user_id] if tables.markets[user_id] in self._record.markets else None
        return self._record.default_market

    def _find_trending_rows(self, placement: ResolvedPlacement, market: str | None, group: str | None) -> list[Row]:
        if group is None and placement.options.by_group:
            return [dict(row) for row in self._get_default_rows(placement.name, market)]
        if group is None:
            return (
                drop_market(select_market(self._tables[get_export_name(placement)], market)).sort_by("rank").to_pylist()
            )
        if not placement.options.by_group:
            raise InputError(f"group = {group!r} needs a placement with by_group, which {placement.name!r} is not.")
        rows = self._get_lists(get_export_name(placement), "group", market).find_rows(group, None)
        if rows is None and group not in self._items.group_labels.names:
            raise InputError(describe_unknown_name("group", group, self._items.group_labels.names))
        return rows or []

    @cached_property
    def _items(self) -> ItemIndex:
        return ItemIndex.from_catalogue(self._tables["catalogue"])

    def _index_lists(self, table_name: str, key_column: str, market: str | None) -> RankedTable:
        rows = self._tables[table_name]
        lists = RankedTable(drop_market(select_market(rows, market)), key_column)
        if "market" not in rows.column_names:
            self._tables[table_name] = lists.table  # frees the unsorted copy
        return lists

    def _list_default_rows(self, name: str, market: str | None) -> list[Row]:
        if name == MAIN_PLACEMENT:
            rows = self._tables["popular"]
        else:
            rows = self._tables["placement_default_lists"].filter(pc.field("placement") == name)
        return select_market(rows, market).select(["item", "rank", "score"]).sort_by("rank").to_pylist()

    def _list_unavailable_items(self, market: str) -> set[object]:
        return set(self._items.ids.filter(~self._items.find_market_items(market)).to_pylist())
