"""The values and protocols that a `Recommender` is built from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from cfspark.data.interactions import Interactions, PairTimes
from cfspark.kernels import Array
from cfspark.kernels.arrays import build_csr, encode_ids, get_column, slice_rows
from cfspark.kernels.heap import TopK

# The values of the `source` column. Lists carry an index into this tuple.
SOURCE_NAMES = (
    *("popular", "als", "nmf", "sgd", "biases", "mean", "neighbours", "blend", "ranker", "trending", "history"),
    *("buy_again", "bought_together", "similar_items", "explore"),
)
# The catalogue columns that `ItemIndex` reads. Those after `group` are optional.
ITEM_INDEX_COLUMNS = "item", "users", "eligible", "group", "markets", "age_days", "exposure"


class Labels(NamedTuple):
    """The groups or the markets of the items. `matrix` has an entry for each (item, index in `names`)."""

    names: list[str]
    matrix: sparse.csr_array

    @classmethod
    def from_texts(cls, texts: pa.Array) -> Labels:
        """Parse one text such as `Horror|Thriller`, or null, for each item."""
        label_lists = pc.split_pattern(texts, "|")
        labels = pc.utf8_trim_whitespace(pc.list_flatten(label_lists))
        is_named = pc.not_equal(labels, "")
        names, columns, _ = encode_ids(pa.chunked_array([labels.filter(is_named)]))
        rows = pc.list_parent_indices(label_lists).filter(is_named).to_numpy()
        matrix = sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (len(texts), len(names)))
        return cls(names.to_pylist(), matrix)

    def find_members(self, names: Collection[str]) -> Array:
        """Return, for each item, whether it has one of the labels `names`."""
        return self.matrix @ np.array([name in names for name in self.names], np.float32) > 0


@dataclass(frozen=True)
class ItemIndex:
    """The catalogue in id order. An item is its index here, so the lower id wins a tie."""

    ids: pa.Array
    user_counts: Array
    eligible: Array
    group_labels: Labels
    market_labels: Labels
    age_days: Array | None  # NaN where the age is unknown
    exposure: Array | None  # the item's number of slots in the previous release's lists

    @classmethod
    def from_catalogue(cls, catalogue: pa.Table) -> ItemIndex:
        """Build the index from the `ITEM_INDEX_COLUMNS`."""
        names = [name for name in ITEM_INDEX_COLUMNS if name in catalogue.column_names]
        catalogue = catalogue.select(names).sort_by("item")
        markets = get_column(catalogue, "markets") if "markets" in names else pa.nulls(len(catalogue))
        return cls(
            ids=get_column(catalogue, "item"),
            user_counts=catalogue["users"].to_numpy(),
            eligible=catalogue["eligible"].to_numpy(),
            group_labels=Labels.from_texts(get_column(catalogue, "group").cast(pa.string())),
            market_labels=Labels.from_texts(markets.cast(pa.string())),
            age_days=catalogue["age_days"].to_numpy() if "age_days" in names else None,
            exposure=catalogue["exposure"].to_numpy() if "exposure" in names else None,
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def groups(self) -> sparse.csr_array:
        """Has an entry for each (item, group)."""
        return self.group_labels.matrix

    @cached_property
    def popularity(self) -> Array:
        """Each item's fraction of all training pairs."""
        return self.user_counts / max(self.user_counts.sum(), 1)

    def find_items(self, ids: Collection[str]) -> Array:
        """Return, for each item, whether `ids` has its id as text."""
        if not ids:
            return np.zeros(len(self), bool)
        return pc.is_in(self.ids.cast(pa.string()), pa.array(ids, pa.string())).to_numpy(zero_copy_only=False)

    def find_market_items(self, market: str | None) -> Array:
        """Return, for each item, whether it may be shown in `market`. For None, only items without markets may."""
        is_unrestricted = np.diff(self.market_labels.matrix.indptr) == 0
        return is_unrestricted | self.market_labels.find_members([] if market is None else [market])


@dataclass(frozen=True)
class QueryBatch:
    """The users to recommend for. Matrices are users by items."""

    ids: pa.Array
    history: sparse.csr_array  # the strengths r
    excluded: sparse.csr_array  # items that must not appear in the user's list
    vectors: Array | None = None  # user factors; a zero vector retrieves nothing
    times: PairTimes | None = None  # aligned with `history.data`
    is_default: bool = False  # the one query without events, whose list all unknown users share

    @classmethod
    def from_interactions(
        cls, ids: pa.Array, interactions: Interactions, item_count: int, vectors: Array | None = None
    ) -> QueryBatch:
        """Build the batch of the users `ids`. Pairs with an unknown user or item are dropped."""
        shape = len(ids), item_count
        is_known = (interactions.users >= 0) & (interactions.items >= 0)

        def build_matrix(values: Array, mask: Array) -> sparse.csr_array:
            mask = mask & is_known
            entries = slice(None) if mask.all() else mask
            return build_csr(interactions.users[entries], interactions.items[entries], values[entries], shape)

        excluded = build_matrix(interactions.excluded, interactions.excluded)
        values = interactions.values
        if values is None:
            return cls(ids, sparse.csr_array(shape, dtype=np.float32), excluded, vectors)
        if interactions.times is None:
            return cls(ids, build_matrix(values, ~np.isnan(values)), excluded, vectors)
        history = build_matrix(np.arange(len(values), dtype=np.int32), ~np.isnan(values))
        times = interactions.times.select_pairs(history.data)
        history.data = values[history.data]
        return cls(ids, history, excluded, vectors, times)

    def __len__(self) -> int:
        return len(self.ids)

    def select_rows(self, rows: slice) -> QueryBatch:
        """Return the batch of the consecutive users `rows`, as a view."""
        if (rows.start, rows.stop) == (0, len(self)):
            return self
        entries = slice(self.history.indptr[rows.start], self.history.indptr[rows.stop])
        return QueryBatch(
            self.ids[rows],
            slice_rows(self.history, rows.start, rows.stop),
            slice_rows(self.excluded, rows.start, rows.stop),
            None if self.vectors is None else self.vectors[rows],
            None if self.times is None else self.times.select_pairs(entries),
        )

    def iterate_slices(self, row_count: int) -> Iterator[tuple[slice, QueryBatch]]:
        """Yield consecutive ranges of at most `row_count` users, each with its batch."""
        for start in range(0, len(self), row_count):
            rows = slice(start, min(start + row_count, len(self)))
            yield rows, self.select_rows(rows)

    def add_exclusions(self, excluded: sparse.csr_array) -> QueryBatch:
        """Return a batch that also excludes the entries of the boolean matrix `excluded`."""
        return replace(self, excluded=self.excluded + excluded)


@dataclass(frozen=True)
class Candidates:
    """The union of what the sources retrieved. Row r's distinct items are `items[indptr[r]:indptr[r + 1]]`."""

    indptr: Array
    items: Array
    retrieved: list[TopK]  # by source
    positions: list[Array]  # by source: the index in `items` of each retrieved entry

    def repeat_by_row(self, values: Array) -> Array:
        """Expand the last axis of `values` from one value per row to one per candidate."""
        return np.repeat(values, np.diff(self.indptr), axis=-1)


class CandidateRetriever(Protocol):
    """Proposes items for queries."""

    def retrieve_candidates(self, queries: QueryBatch, n: int) -> TopK:
        """Return each user's best `n` items or fewer, best first. All are eligible, and none is excluded."""


class CandidateSource(CandidateRetriever, Protocol):
    """A retriever that can be combined with others."""

    def score_candidates(self, queries: QueryBatch, candidates: Candidates) -> Array:
        """Return the float32 score of every candidate, whichever source retrieved it."""


@runtime_checkable
class ExplainableSource(Protocol):
    """A source whose score is a sum over the user's history."""

    def compute_contributions(self, history_items: Array, values: Array, target_items: Array) -> Array:
        """Return the terms of the scores, as users by targets by history length.

        Args:
            history_items: Users by history length.
            values: The strengths of `history_items`.
            target_items: Users by targets.
        """


class Ranker(Protocol):
    """Orders the union of the sources' candidates."""

    def compute_features(self, queries: QueryBatch, candidates: Candidates) -> Array:
        """Return a float32 matrix of features by candidates."""

    def predict_scores(self, candidates: Candidates, features: Array) -> Array:
        """Return the float32 score of every candidate."""

    def compute_source_weights(self, retrieved: list[TopK]) -> Array:
        """Return, as sources by users, the weight of each source's terms in an explanation."""
