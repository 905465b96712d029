"""Candidate sources: factors, neighbours, one score per item, and the user's own history."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from cfspark.data.interactions import COUNT_HALF_LIFE_DAYS
from cfspark.kernels import Array
from cfspark.kernels.arrays import build_csr, lookup_indices, to_matrix
from cfspark.kernels.candidates import compute_row_dots, find_entries, select_top_k
from cfspark.kernels.fold_in import UserSolver
from cfspark.kernels.heap import TopK, create_heaps, sort_heaps
from cfspark.kernels.objective import Objective
from cfspark.kernels.topn import apply_cap_and_fallback, update_top_k_dense, update_top_k_sparse
from cfspark.ranking.base import Candidates, ItemIndex, QueryBatch
from cfspark.ranking.spill import allocate_array, copy_array
from cfspark.schemas.models import FactorRecord

FIRST_TILE_SIZE = 2048  # items that a single user's search scores before it first checks the norm bound
NORM_MARGIN = 1.0001  # covers the rounding error of that bound
MAX_BATCH_ROWS = 1 << 14  # of a factor table, converted at once


class FactorSource:
    """Scores an item by its dot product with the user's vector, times the item's scale. The top n is exact.

    Args:
        items: The catalogue.
        table: The columns (id, factors). Items without a row are never retrieved.
        scales: A non-negative multiplier for each item.
        record: The model's record, which `fold_in` and `compute_contributions` need.
        max_bytes: Larger factors are memory-mapped, and searched in shards of this size.
    """

    def __init__(
        self, items: ItemIndex, table: pa.Table, scales: Array, record: FactorRecord | None, max_bytes: float
    ) -> None:
        self.scales = scales.astype(np.float32)
        self.record = record
        if record:
            self.vector_size = len(record.item_gram)
        else:
            self.vector_size = len(table["factors"][0]) if len(table) else 1
        item_indices = lookup_indices(table["id"], items.ids)
        norms = np.full(len(items), -1, np.float32)
        for indices, factors in self._iterate_factors(table, item_indices):
            norms[indices] = np.sqrt(np.einsum("ij,ij->i", factors, factors))
        self.has_factors = norms >= 0
        is_retrievable = items.eligible & self.has_factors
        norm_bounds = np.where(is_retrievable, norms * self.scales, -1)

        # `factors` is sorted by falling norm bound, so that a search can stop early.
        order = np.argsort(-norm_bounds, kind="stable").astype(np.int32)
        self.factor_rows = np.empty_like(order)
        self.factor_rows[order] = np.arange(len(order), dtype=np.int32)
        self.factors = allocate_array((len(items), self.vector_size), np.float32, max_bytes)
        for indices, factors in self._iterate_factors(table, item_indices):
            self.factors[self.factor_rows[indices]] = factors
        self._sorted_items = order[: np.count_nonzero(is_retrievable)]
        self._sorted_scales = self.scales[self._sorted_items]
        self._norm_bounds = norm_bounds[self._sorted_items]
        self._shard_size = int(max(min(max_bytes / (4 * self.vector_size), len(items)), 1))

    @cached_property
    def solver(self) -> UserSolver:
        record = self.record
        assert record is not None
        objective = Objective(**record.objective.model_dump(by_alias=False))
        gram = np.array(record.item_gram)
        return UserSolver(objective, gram, record.stats.item_count, record.biased, record.nonnegative)

    def fold_in(self, history: sparse.csr_array, attribute_vectors: Array | None = None) -> Array:
        """Return a vector for each row of `history`; it is zero without an item that has factors, or an attribute."""
        vectors = np.zeros((history.shape[0], self.vector_size), np.float32)
        for row in range(len(vectors)):
            entries = slice(*history.indptr[row : row + 2])
            items, values = history.indices[entries], history.data[entries]
            is_known = self.has_factors[items]
            if is_known.any() or attribute_vectors is not None:
                item_factors = self.factors[self.factor_rows[items[is_known]]]
                vectors[row] = self.solver.solve_user(item_factors, values[is_known], attribute_vectors)
        return vectors

    def retrieve_candidates(self, queries: QueryBatch, n: int) -> TopK:
        assert queries.vectors is not None
        if len(queries) == 1:
            return self._retrieve_for_one_user(queries.vectors[0], queries.excluded.indices, n)
        heaps = create_heaps(len(queries), n)
        for start in range(0, len(self._sorted_items), self._shard_size):
            shard = slice(start, min(start + self._shard_size, len(self._sorted_items)))
            factors = self.factors[shard] * self._sorted_scales[shard, None]
            update_top_k_dense(heaps, queries.vectors, factors, self._sorted_items[shard], queries.excluded)
        return sort_heaps(heaps)

    def score_candidates(self, queries: QueryBatch, candidates: Candidates) -> Array:
        assert queries.vectors is not None
        return self.compute_dots(queries.vectors, candidates) * self.scales[candidates.items]

    def compute_dots(self, vectors: Array, candidates: Candidates) -> Array:
        """Return the unscaled dot product of each candidate's factors with its user's row of `vectors`."""
        return compute_row_dots(candidates.indptr, self.factor_rows.take(candidates.items), vectors, self.factors)

    def compute_contributions(self, history_items: Array, values: Array, target_items: Array) -> Array:
        history_factors = self.factors[self.factor_rows[history_items]]
        terms = self.solver.compute_contributions(history_factors, values, self.factors[self.factor_rows[target_items]])
        return terms * self.scales[target_items][:, :, None]

    def _iterate_factors(self, table: pa.Table, item_indices: Array) -> Iterator[tuple[Array, Array]]:
        start = 0
        for batch in table.to_batches(MAX_BATCH_ROWS):
            indices = item_indices[start : start + len(batch)]
            start += len(batch)
            yield indices[indices >= 0], to_matrix(batch["factors"], self.vector_size)[indices >= 0]

    def _retrieve_for_one_user(self, vector: Array, excluded_items: Array, n: int) -> TopK:
        """Score growing tiles of items until no later item can enter the top `n`. This copies no factors."""
        excluded_rows = self.factor_rows[excluded_items]
        norm = np.linalg.norm(vector) * NORM_MARGIN
        item_count = len(self._sorted_items) if norm else 0
        scores = np.empty(0, np.float32)
        threshold = -np.inf
        while len(scores) < item_count and norm * self._norm_bounds[len(scores)] >= threshold:
            tile = slice(len(scores), min(max(4 * len(scores), FIRST_TILE_SIZE, n), item_count))
            scores = np.append(scores, self.factors[tile] @ vector * self._sorted_scales[tile])
            scores[excluded_rows[excluded_rows < tile.stop]] = -np.inf
            threshold = np.partition(scores, -n)[-n] if len(scores) >= n else -np.inf
        return select_top_k(np.array([0, len(scores)]), self._sorted_items[: len(scores)], scores, n)


class NeighbourSource:
    """Scores an item by the user's strengths for its neighbours, weighted by similarity.

    An item's weights are divided by the root of 1 plus their sum. Undivided weights would favour popular items,
    and weights that sum to 1 would favour rare items with a single neighbour.

    Args:
        items: The catalogue.
        table: One row per item, with the list columns `neighbours` and `similarities`.
        scales: A non-negative multiplier for each item.
        max_bytes: Larger weights are memory-mapped, and searched in shards of about this size.
    """

    def __init__(self, items: ItemIndex, table: pa.Table, scales: Array, max_bytes: float) -> None:
        scales = (scales * items.eligible).astype(np.float32)
        shard_size = int(max(min(max_bytes / max(table.nbytes, 1), 1) * len(table), 1))
        self._shards = []
        for start in range(0, len(table), shard_size):
            weights = self._build_weights(items, table.slice(start, shard_size), scales)
            if shard_size < len(table):
                weights.data = copy_array(weights.data, 0)
                weights.indices = copy_array(weights.indices, 0)
                weights.indptr = copy_array(weights.indptr, 0)
            self._shards.append(weights)

    def retrieve_candidates(self, queries: QueryBatch, n: int) -> TopK:
        heaps = create_heaps(len(queries), n)
        for weights in self._shards:
            update_top_k_sparse(heaps, queries.history, weights, queries.excluded)
        return sort_heaps(heaps)

    def score_candidates(self, queries: QueryBatch, candidates: Candidates) -> Array:
        scores = np.zeros(len(candidates.items), np.float32)
        for weights in self._shards:
            product = queries.history @ weights
            scores += np.append(product.data, 0)[find_entries(candidates.indptr, candidates.items, product)]
        return scores

    def compute_contributions(self, history_items: Array, values: Array, target_items: Array) -> Array:
        rows, columns = np.broadcast_arrays(history_items[:, None, :], target_items[:, :, None])
        terms = np.zeros(rows.size)
        for weights in self._shards:
            terms += weights[rows.ravel(), columns.ravel()]
        return terms.reshape(rows.shape) * values[:, None, :]

    @staticmethod
    def _build_weights(items: ItemIndex, table: pa.Table, scales: Array) -> sparse.csr_array:
        """Return the matrix of history items by target items."""
        targets = np.repeat(lookup_indices(table["item"], items.ids), pc.list_value_length(table["neighbours"]))
        neighbours = lookup_indices(pc.list_flatten(table["neighbours"]), items.ids)
        is_known = (targets >= 0) & (neighbours >= 0)
        targets = targets[is_known]
        similarities = pc.list_flatten(table["similarities"]).to_numpy()[is_known]
        weights = similarities / np.sqrt(1 + np.bincount(targets, similarities, len(items)))[targets]
        scaled_weights = weights.astype(np.float32) * scales[targets]
        return build_csr(neighbours[is_known], targets, scaled_weights, (len(items), len(items)))


def group_neighbours(neighbours: pa.Table) -> pa.Table:
    """Convert rows of (item, neighbour, similarity) to the table that `NeighbourSource` takes."""
    grouped = neighbours.group_by("item", use_threads=False).aggregate([("neighbour", "list"), ("similarity", "list")])
    return grouped.rename_columns({"neighbour_list": "neighbours", "similarity_list": "similarities"})


class ItemScoreSource:
    """Scores an item equally for all users, such as by its popularity or its trend.

    `ranking` is one row with every eligible item, best first. Popularity breaks ties.
    """

    def __init__(self, items: ItemIndex, scores: Array) -> None:
        self._groups = items.groups
        self._scores = scores.astype(np.float32)
        order = np.lexsort((-items.user_counts, -scores)).astype(np.int32)
        order = order[items.eligible[order]]
        self.ranking = TopK(np.array([0, len(order)]), order, self._scores[order])

    def retrieve_candidates(self, queries: QueryBatch, n: int) -> TopK:
        lists = apply_cap_and_fallback(
            create_empty_top_k(len(queries)), queries.excluded, self.ranking, self._groups, 0, n
        )
        valid_mask = lists.valid_mask
        return TopK(np.append(0, np.cumsum(lists.lengths)), lists.items[valid_mask], lists.scores[valid_mask])

    def score_candidates(self, queries: QueryBatch, candidates: Candidates) -> Array:
        return self._scores.take(candidates.items)


class HistorySource:
    """Scores the user's own items by their number of events, each decayed by its age at `reference_day`."""

    def __init__(self, items: ItemIndex, reference_day: float) -> None:
        self._eligible = items.eligible
        self._reference_day = reference_day

    def retrieve_candidates(self, queries: QueryBatch, n: int) -> TopK:
        indptr = queries.history.indptr.astype(np.int64)
        items = queries.history.indices.astype(np.int32)
        is_allowed = self._eligible[items] & (find_entries(indptr, items, queries.excluded) < 0)
        return select_top_k(indptr, items, np.where(is_allowed, self.score_history(queries), -np.inf), n)

    def score_candidates(self, queries: QueryBatch, candidates: Candidates) -> Array:
        entries = find_entries(candidates.indptr, candidates.items, queries.history)
        return np.append(self.score_history(queries), np.float32(0))[entries]

    def score_history(self, queries: QueryBatch) -> Array:
        """Return the score of each entry of `queries.history`; without event times, it is the strength."""
        if queries.times is None:
            return queries.history.data
        ages = np.maximum(self._reference_day - queries.times.last_days, 0)
        return np.nan_to_num(queries.times.decayed_counts * np.exp2(-ages / COUNT_HALF_LIFE_DAYS)).astype(np.float32)


def create_empty_top_k(row_count: int) -> TopK:
    """Return `row_count` rows without items."""
    return TopK(np.zeros(row_count + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))
