"""The candidate sources of the placement kinds other than `for_you`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfspark.data.interactions import COUNT_HALF_LIFE_DAYS
from cfspark.kernels import Array
from cfspark.kernels.arrays import build_csr, lookup_indices, to_matrix
from cfspark.kernels.candidates import find_entries
from cfspark.kernels.heap import TopK, create_heaps, sort_heaps
from cfspark.kernels.topn import update_top_k_dense, update_top_k_sparse
from cfspark.ranking.base import ItemIndex, QueryBatch
from cfspark.ranking.spill import allocate_array
from cfspark.schemas.models import FactorRecord

MAX_SHARD_ITEMS = 1 << 15  # item vectors that are converted or searched at once
RECENCY_EXPONENT = 0.4  # the weight of the decayed event count in its geometric mean with the plain count
MAX_INT32 = 2**31 - 1


class UnitFactors:
    """The item factors without their bias columns, scaled to length 1. An item without factors has a zero row."""

    def __init__(self, items: ItemIndex, table: pa.Table, record: FactorRecord, max_bytes: float) -> None:
        self.matrix = allocate_array((len(items), record.rank), np.float32, max_bytes)
        self.has_factors = np.zeros(len(items), bool)
        item_indices = lookup_indices(table["id"], items.ids)
        for batch in table.to_batches(MAX_SHARD_ITEMS):
            indices, item_indices = item_indices[: len(batch)], item_indices[len(batch) :]
            vectors = to_matrix(batch["factors"], len(record.item_gram))[indices >= 0, : record.rank]
            self.matrix[indices[indices >= 0]] = _normalise_rows(vectors)
            self.has_factors[indices[indices >= 0]] = vectors.any(axis=1)

    def compute_query_vectors(self, queries: QueryBatch) -> Array:
        """Return each query's factors, or else the weighted sum of its history's, scaled to length 1."""
        if queries.vectors is None:
            return _normalise_rows(queries.history @ self.matrix)
        return _normalise_rows(queries.vectors[:, : self.matrix.shape[1]])


class HistoryOnlySource:
    """Retrieves every allowed item of a query's history, so that a group cap never exhausts the candidates.

    Args:
        items: The catalogue.
        item_scores: A non-negative factor of each item's score.
        score_entries: Returns the other factor, for each entry of `queries.history`.
        scales: A non-negative multiplier for each item.
    """

    def __init__(
        self, items: ItemIndex, item_scores: Array, score_entries: Callable[[QueryBatch], Array], scales: Array
    ) -> None:
        self._eligible = items.eligible
        self._item_scores = item_scores * scales
        self._score_entries = score_entries

    def retrieve_candidates(self, queries: QueryBatch, n: int) -> TopK:
        indptr, items = queries.history.indptr.astype(np.int64), queries.history.indices.astype(np.int32)
        scores = np.maximum(self._score_entries(queries) * self._item_scores[items], 0).astype(np.float32)
        is_allowed = self._eligible[items] & (find_entries(indptr, items, queries.excluded) < 0)
        indptr = np.append(0, np.cumsum(is_allowed))[indptr]
        items, scores = items[is_allowed], scores[is_allowed]
        # The bits of a non-negative float have its order, so SciPy's sort of each row orders by score, then by item.
        keys = (MAX_INT32 - np.abs(scores).view(np.int32).astype(np.int64)) << 32 | items
        rows = sparse.csr_array((scores, keys, indptr), (len(queries), 2**63 - 1))
        rows.sort_indices()
        return TopK(indptr, (rows.indices & MAX_INT32).astype(np.int32), rows.data)


def score_repeats(reference_day: float, queries: QueryBatch) -> Array:
    """Return the user's factor of the odds of a repeat, for each history entry. Without times, it is the strength."""
    times = queries.times
    if times is None:
        return queries.history.data
    ages = np.maximum(reference_day - times.last_days, 0).astype(np.float32)
    decayed_counts = times.decayed_counts * np.exp2(-ages / COUNT_HALF_LIFE_DAYS)
    scores = decayed_counts**RECENCY_EXPONENT * times.event_counts ** (1 - RECENCY_EXPONENT)
    return np.where(np.isnan(ages), queries.history.data, scores)


class SimilarItemSource:
    """Retrieves the neighbours of a query's items by summed similarity, and after them the nearest items by factors.

    Such an item's score is its cosine times the last neighbour's score, so that the scores of a list fall.

    Args:
        items: The catalogue.
        table: Rows of (item, neighbour, similarity).
        factors: Without them, only neighbours are retrieved.
        scales: A non-negative multiplier for each item.
    """

    def __init__(self, items: ItemIndex, table: pa.Table, factors: UnitFactors | None, scales: Array) -> None:
        rows, columns = (lookup_indices(table[name], items.ids) for name in ("item", "neighbour"))
        is_allowed = (rows >= 0) & np.append(items.eligible, False)[columns]
        rows, columns = rows[is_allowed], columns[is_allowed]
        similarities = table["similarity"].to_numpy()[is_allowed] * scales[columns]
        self._similarities = build_csr(rows, columns, similarities, (len(items), len(items)))
        self._eligible, self._factors, self._scales = items.eligible, factors, scales

    def retrieve_candidates(self, queries: QueryBatch, n: int) -> TopK:
        heaps = create_heaps(len(queries), n)
        update_top_k_sparse(heaps, queries.history, self._similarities, queries.excluded)
        neighbours = sort_heaps(heaps)
        counts = np.diff(neighbours.indptr)
        if self._factors is None or (counts == n).all():
            return neighbours
        vectors = self._factors.compute_query_vectors(replace(queries, vectors=None))
        vectors[counts == n] = 0
        is_neighbour = neighbours._replace(scores=np.ones(len(neighbours.items), bool)).to_csr(len(self._eligible))
        nearest = self._search_factors(self._factors, vectors, queries.excluded + is_neighbour.copy(), n)

        last_scores = np.ones(len(queries), np.float32)
        last_scores[counts > 0] = neighbours.scores[neighbours.indptr[1:][counts > 0] - 1]
        rows = nearest.row_indices
        is_used = np.arange(len(rows)) - nearest.indptr[rows] < n - counts[rows]
        rows = rows[is_used]
        order = np.argsort(np.append(neighbours.row_indices, rows), kind="stable")
        return TopK(
            np.append(0, np.cumsum(counts + np.bincount(rows, minlength=len(queries)))),
            np.append(neighbours.items, nearest.items[is_used])[order],
            np.append(neighbours.scores, np.minimum(nearest.scores[is_used], 1) * last_scores[rows])[order],
        )

    def _search_factors(self, factors: UnitFactors, vectors: Array, excluded: sparse.csr_array, n: int) -> TopK:
        heaps = create_heaps(len(vectors), n)
        items = np.flatnonzero(self._eligible & factors.has_factors) if vectors.any() else np.empty(0, int)
        for start in range(0, len(items), MAX_SHARD_ITEMS):
            shard = items[start : start + MAX_SHARD_ITEMS]
            update_top_k_dense(heaps, vectors, factors.matrix[shard] * self._scales[shard, None], shard, excluded)
        return sort_heaps(heaps)


def _normalise_rows(vectors: Array) -> Array:
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)).astype(np.float32)
