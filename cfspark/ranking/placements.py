"""One `Recommender` for each placement, run in an order that satisfies `distinct_from`. This module needs no Spark."""

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfspark.config.placements import Placements, ResolvedPlacement, select_with_dependencies
from cfspark.data.interactions import Interactions
from cfspark.kernels.arrays import lookup_indices
from cfspark.ranking.base import ItemIndex, QueryBatch
from cfspark.ranking.recommender import Recommender
from cfspark.ranking.strategies import get_model_table_names, select_strategy_name
from cfspark.schemas.base import Record
from cfspark.schemas.models import PlacementsRecord, find_record

PER_PLACEMENT_TABLES = "item_scores", "item_neighbours"  # a placement's table is named `TABLE/PLACEMENT`
# A variant's users see the control's trending lists, so `distinct_from` must compute those from this table.
CONTROL_CATALOGUE = "control_catalogue"
ALL_GROUPS = ""  # the id of the query whose history is the whole catalogue

type QueryBuilder = Callable[[ResolvedPlacement, Recommender], QueryBatch]
type RecommenderBuilder = Callable[[ResolvedPlacement], Recommender]


def select_placement_strategy(placement: ResolvedPlacement, records: Mapping[str, Record]) -> str:
    """Return the key of `STRATEGIES` with which `placement` is ranked."""
    if placement.kind == "for_you":
        return select_strategy_name(placement.settings, records)
    return "group_trending" if placement.kind == "trending" else placement.kind


def get_placement_tables(placement: ResolvedPlacement, records: Mapping[str, Record]) -> dict[str, str]:
    """Return the model's name for each table that the `Recommender` of `placement` reads."""
    names = ["catalogue", *get_model_table_names(placement.settings, select_placement_strategy(placement, records))]
    return {name: f"{name}/{placement.name}" if name in PER_PLACEMENT_TABLES else name for name in names}


def get_history_name(placement: ResolvedPlacement) -> str:
    """Return the name of the table of interactions from which the queries of `placement` are built."""
    return f"interactions/{placement.name}" if placement.has_separate_history else "interactions"


@dataclass(frozen=True)
class PlacementModel:
    """The tables and records that all placements share, for one market. See `Recommender` for the fields."""

    tables: Mapping[str, pa.Table]
    records: Mapping[str, Record]
    market: str | None = None
    max_bytes: float = math.inf

    def build_recommender(self, placement: ResolvedPlacement) -> Recommender:
        """Return the recommender of `placement`. Its exploration is seeded by the date and the placement's name."""
        names = get_placement_tables(placement, self.records)
        tables = {name: self.tables[key] for name, key in names.items() if key in self.tables}
        if placement.kind == "trending" and CONTROL_CATALOGUE in self.tables:
            tables["catalogue"] = self.tables[CONTROL_CATALOGUE]
        record = find_record(self.records, PlacementsRecord)
        seed = zlib.crc32(f"{record.day if record else ''} {placement.name}".encode())
        strategy_name = select_placement_strategy(placement, self.records)
        return Recommender(
            placement.settings, tables, self.records, strategy_name, self.max_bytes, market=self.market, seed=seed
        )


def recommend_placements(
    placements: Placements, names: Collection[str], build_recommender: RecommenderBuilder, build_queries: QueryBuilder
) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Yield each batch of `Recommender.recommend` for the placements `names`, with the placement's name.

    Args:
        placements: All placements. Those that `names` are distinct from are computed too.
        names: The placements to yield.
        build_recommender: Returns a placement's recommender.
        build_queries: Returns a placement's queries, which must have the same ids for all placements. It is not
            called for `trending`, whose queries are its groups.
    """
    placements = select_with_dependencies(placements, names)
    dependencies = {name for placement in placements.values() for name in placement.settings.distinct_from}
    listed_items: dict[str, sparse.csr_array] = {}
    for name, placement in placements.items():
        recommender = build_recommender(placement)
        if placement.kind == "trending":
            queries = build_group_queries(recommender.items, placement.options.by_group)
        else:
            queries = build_queries(placement, recommender)
        for other_name in placement.settings.distinct_from if len(queries) else ():
            excluded = listed_items[other_name]
            if excluded.shape[0] != len(queries):  # one trending list, which applies to every query
                excluded = excluded[np.zeros(len(queries), int)]
            queries = queries.add_exclusions(excluded)
        matrices = []
        for batch in recommender.recommend(queries):
            if name in dependencies:
                matrices.append(_to_item_matrix(batch, recommender.items))
            if name in names:
                yield name, batch
        if matrices:
            listed_items[name] = sparse.vstack(matrices, "csr")
        del recommender, queries  # frees the copy of the item factors before the next one is made


def build_group_queries(items: ItemIndex, by_group: bool) -> QueryBatch:
    """Return the query `ALL_GROUPS` and, with `by_group`, one for each group. A query's history is its items."""
    ids, history = [ALL_GROUPS], sparse.csr_array(np.ones((1, len(items)), np.float32))
    if by_group:
        ids += items.group_labels.names
        history = sparse.vstack([history, items.groups.T.sign()], "csr")
    return QueryBatch(pa.array(ids), history, sparse.csr_array(history.shape, dtype=bool))


def build_item_queries(items: ItemIndex, item_indices: Iterable[int]) -> QueryBatch:
    """Return one query for each of `item_indices`. Its id is the item's, and its history is that item."""
    indices = np.fromiter(item_indices, np.int32)
    ones = np.ones(len(indices), np.float32)
    interactions = Interactions(np.arange(len(indices), dtype=np.int32), indices, ones, ones > 0, None)
    return QueryBatch.from_interactions(items.ids.take(indices), interactions, len(items))


def build_default_query(_: ResolvedPlacement, recommender: Recommender) -> QueryBatch:
    """Return the query whose list an unknown user or item gets."""
    return recommender.build_empty_query()


def apply_default_exclusions(placement: ResolvedPlacement, queries: QueryBatch) -> QueryBatch:
    """Return the `queries` of `[lists]` as `placement` takes them: `buy_again` does not apply `lists.exclude`."""
    if placement.kind != "buy_again" or placement.has_separate_history:
        return queries
    return replace(queries, excluded=sparse.csr_array(queries.excluded.shape, dtype=bool))


def _to_item_matrix(batch: pa.RecordBatch, items: ItemIndex) -> sparse.csr_array:
    lists = batch["recommendations"]
    indices = lookup_indices(lists.values.field("item"), items.ids)
    entries = np.ones(len(indices), bool), indices.copy(), lists.offsets.to_numpy().copy()
    return sparse.csr_array(entries, (len(batch), len(items)))
