"""The lists of all placements for one block of users or items, from named Arrow tables. This module needs no Spark."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.config.placements import MAIN_PLACEMENT, Placements, ResolvedPlacement
from cfspark.data.interactions import convert_interactions
from cfspark.kernels import Array
from cfspark.kernels.arrays import encode_ids, get_column, lookup_indices
from cfspark.ranking.audiences import select_audiences
from cfspark.ranking.base import QueryBatch
from cfspark.ranking.placements import (
    ALL_GROUPS,
    PlacementModel,
    apply_default_exclusions,
    build_default_query,
    build_item_queries,
    get_history_name,
    recommend_placements,
)
from cfspark.ranking.recommender import Recommender, align_vectors
from cfspark.schemas.base import Record
from cfspark.schemas.models import FactorRecord, PlacementsRecord, find_record

type NamedTables = Iterator[tuple[str, pa.Table]]


@dataclass(frozen=True)
class BlockRecommender:
    """Each method takes the model's tables and one block's, and yields parts of the result tables by name.

    Attributes:
        placements: All placements.
        names: The placements to yield.
        records: The model's records.
        max_bytes: Model arrays above this size are memory-mapped.
    """

    placements: Placements
    names: Sequence[str]
    records: Mapping[str, Record]
    max_bytes: float = math.inf

    def recommend_for_users(self, tables: dict[str, pa.Table]) -> NamedTables:
        """Yield `recommendations`, `placement_user_lists` and this block's part of `placement_audiences`.

        The users are those of `interactions`, or without it those of `user_factors`. `user_markets` and the separate
        histories of placements are optional. The block's tables are removed from `tables`.
        """
        record = find_record(self.records, PlacementsRecord)
        id_column = tables["interactions" if "interactions" in tables else "user_factors"][0]
        if not len(id_column):
            return
        ids, user_indices, _ = encode_ids(id_column)
        del id_column
        order, market_rows = _group_by_market(
            ids, tables.pop("user_markets", None), record.default_market if record else None
        )
        if order is not None:
            ids, user_indices = ids.take(order), np.argsort(order).astype(np.int32)[user_indices]
        histories = self._build_histories(tables, ids, user_indices)
        del user_indices

        audience_names = [name for name in self.names if self.placements[name].kind == "audience"]
        list_names = [name for name in self.names if name not in audience_names]
        for market, rows in market_rows.items():
            model = PlacementModel(tables, self.records, market, self.max_bytes)
            build_queries = partial(_select_queries, histories, rows)
            for name, batch in recommend_placements(
                self.placements, list_names, model.build_recommender, build_queries
            ):
                if name == MAIN_PLACEMENT:
                    yield "recommendations", pa.table(batch)
                else:
                    yield "placement_user_lists", _prepend_columns(pa.table(batch), placement=name)
            for placement in (self.placements[name] for name in audience_names):
                recommender = model.build_recommender(placement)
                queries = build_queries(placement, recommender)
                reference_day = record.reference_day if record else 0
                audiences = select_audiences(recommender, placement.options.items, queries, reference_day)
                yield "placement_audiences", _prepend_columns(audiences, placement=placement.name, market=market)

    def recommend_for_items(self, tables: dict[str, pa.Table]) -> NamedTables:
        """Yield `placement_item_lists` for the items of `query_items`, in each market in which they may be shown."""

        def build_queries(market: str | None, _: ResolvedPlacement, recommender: Recommender) -> QueryBatch:
            items = recommender.items
            indices = np.sort(lookup_indices(tables["query_items"][0], items.ids))
            return build_item_queries(items, indices[items.find_market_items(market)[indices]])

        for model in self._iterate_markets(tables):
            batches = recommend_placements(
                self.placements, self.names, model.build_recommender, partial(build_queries, model.market)
            )
            for name, batch in batches:
                yield "placement_item_lists", _prepend_columns(pa.table(batch), placement=name, market=model.market)

    def recommend_defaults(self, tables: dict[str, pa.Table]) -> NamedTables:
        """Yield `placement_default_lists`: each placement's default list and, for `by_group`, each group's list."""
        for model in self._iterate_markets(tables):
            batches = recommend_placements(self.placements, self.names, model.build_recommender, build_default_query)
            for name, batch in batches:
                groups = pa.nulls(len(batch), pa.string())
                if self.placements[name].options.by_group:
                    groups = pc.if_else(pc.equal(batch["user"], ALL_GROUPS), groups, batch["user"])
                lists = pa.table({"group": groups, "recommendations": batch["recommendations"]})
                yield "placement_default_lists", _prepend_columns(lists, placement=name, market=model.market)

    def _iterate_markets(self, tables: Mapping[str, pa.Table]) -> Iterator[PlacementModel]:
        record = find_record(self.records, PlacementsRecord)
        for market in (None, *(record.markets if record else ())):
            yield PlacementModel(tables, self.records, market, self.max_bytes)

    def _build_histories(
        self, tables: dict[str, pa.Table], ids: pa.Array, user_indices: Array
    ) -> dict[str, QueryBatch]:
        """Return the queries of each table of interactions. They share the users' vectors."""
        item_ids = get_column(tables["catalogue"], "item").sort()
        if "interactions" not in tables:
            tables["interactions"] = pa.table({"item": item_ids[:0], "hidden": np.empty(0, bool)})
            user_indices = user_indices[:0]
        histories = {}
        for name in [name for name in tables if name.partition("/")[0] == "interactions"]:
            indices = user_indices if name == "interactions" else lookup_indices(tables[name][0], ids)
            interactions = convert_interactions(tables.pop(name), indices, item_ids)
            histories[name] = QueryBatch.from_interactions(ids, interactions, len(item_ids))
            del interactions
        if "user_factors" not in tables:
            return histories
        user_factors = tables.pop("user_factors")
        record = find_record(self.records, FactorRecord)
        vector_size = len(record.item_gram) if record else len(user_factors["factors"][0])
        vectors = align_vectors(ids, user_factors, vector_size)
        return {name: replace(queries, vectors=vectors) for name, queries in histories.items()}


def _select_queries(
    histories: Mapping[str, QueryBatch], rows: slice, placement: ResolvedPlacement, recommender: Recommender
) -> QueryBatch:
    queries = histories[get_history_name(placement)].select_rows(rows)
    if recommender.strategy.factor_source is None:
        queries = replace(queries, vectors=None)  # so that a list does not depend on the other placements' inputs
    return apply_default_exclusions(placement, queries)


def _group_by_market(
    ids: pa.Array, user_markets: pa.Table | None, default_market: str | None
) -> tuple[Array | None, dict[str | None, slice]]:
    """Return the order that makes each market's users consecutive, unless they are, and each market's range."""
    if user_markets is None:
        return None, {default_market: slice(0, len(ids))}
    markets = get_column(user_markets, "market").take(pc.index_in(ids, get_column(user_markets, 0)))
    encoded = markets.fill_null(pa.scalar(default_market, markets.type)).dictionary_encode("encode")
    codes = encoded.indices.to_numpy()
    offsets = np.append(0, np.cumsum(np.bincount(codes))).tolist()
    ranges = map(slice, offsets[:-1], offsets[1:], strict=True)
    return np.argsort(codes, kind="stable"), dict(zip(encoded.dictionary.to_pylist(), ranges, strict=True))


def _prepend_columns(table: pa.Table, **values: str | None) -> pa.Table:
    for index, (name, value) in enumerate(values.items()):
        table = table.add_column(index, name, pa.repeat(pa.scalar(value, pa.string()), len(table)))
    return table
