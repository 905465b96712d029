"""The `because` column: the history items that contribute most to each recommendation's score."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.arrays import to_struct_list_array
from cfspark.kernels.topn import RankedLists
from cfspark.ranking.base import ExplainableSource

MAX_BATCH_VALUES = 1 << 21  # floats in the intermediate arrays of one batch of users


class Explainer:
    """Selects the largest positive contributions.

    Args:
        item_ids: The catalogue's ids.
        is_blocked: For each item, whether it must not be named.
        max_count: The maximum number of contributions per recommendation.
        vector_size: The length of a factor vector, which sizes the batches.
    """

    def __init__(self, item_ids: pa.Array, is_blocked: Array, max_count: int, vector_size: int) -> None:
        self._item_ids = item_ids
        self._is_blocked = is_blocked
        self._max_count = max_count
        self._vector_size = vector_size

    def explain_lists(
        self, history: sparse.csr_array, lists: RankedLists, sources: list[tuple[ExplainableSource, Array]]
    ) -> pa.Array:
        """Return a list of (item, contribution) for each valid slot of `lists`; it is empty for a fallback item.

        Args:
            history: The users' strengths.
            lists: Their recommendations.
            sources: Each source, with its weight for each user.
        """
        history = history.sorted_indices()
        lengths = np.diff(history.indptr)
        slot_count = lists.items.shape[1]
        # All slots of a user reserve equally many terms, so a user's terms are one range of these flat arrays.
        term_counts = np.minimum(lengths, self._max_count)
        slot_starts = np.append(0, np.cumsum(np.repeat(term_counts, slot_count)))
        top_items = np.zeros(slot_starts[-1], np.int32)
        top_terms = np.zeros(slot_starts[-1], np.float32)
        for users, length in self._iterate_batches(lengths, slot_count):
            entries = history.indptr[users, None] + np.arange(length)
            history_items = history.indices[entries]
            terms = np.zeros((len(users), slot_count, length))
            for source, weights in sources:
                source_terms = source.compute_contributions(history_items, history.data[entries], lists.items[users])
                terms += weights[users, None, None] * source_terms
            is_ranked = np.arange(slot_count) < lists.ranked_counts[users, None]
            terms *= is_ranked[:, :, None] & ~self._is_blocked[history_items][:, None, :]
            order = np.argsort(-terms, axis=2, kind="stable")[:, :, : term_counts[users[0]]]
            positions = slot_starts[users * slot_count, None] + np.arange(order[0].size)
            top_items[positions] = np.take_along_axis(history_items[:, None, :], order, 2).reshape(positions.shape)
            top_terms[positions] = np.take_along_axis(terms, order, 2).reshape(positions.shape)
        is_positive = top_terms > 0
        counts = np.diff(np.append(0, np.cumsum(is_positive))[slot_starts])[lists.valid_mask.ravel()]
        return to_struct_list_array(
            np.append(0, np.cumsum(counts)),
            item=self._item_ids.take(top_items[is_positive]),
            contribution=top_terms[is_positive],
        )

    def _iterate_batches(self, lengths: Array, slot_count: int) -> Iterator[tuple[Array, int]]:
        """Yield users whose histories have equal length, with that length."""
        for length in np.unique(lengths[lengths > 0]):
            users = np.flatnonzero(lengths == length)
            value_count = len(users) * (length + self._vector_size) * (slot_count + self._vector_size)
            for batch in np.array_split(users, min(1 + value_count // MAX_BATCH_VALUES, len(users))):
                yield batch, length
