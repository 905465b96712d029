"""The `audience` kind: each chosen item's most likely users, within one block of users."""

import numpy as np
import pyarrow as pa

from cfspark.data.interactions import COUNT_HALF_LIFE_DAYS
from cfspark.kernels import Array
from cfspark.kernels.heap import create_heaps, sort_heaps
from cfspark.kernels.topn import update_top_k_dense
from cfspark.ranking.base import QueryBatch
from cfspark.ranking.recommender import Recommender

ACTIVITY_WEIGHT = 0.01  # of the user's log activity, which alone orders the users for an item without factors
MAX_SHARD_USERS = 1 << 16


def select_audiences(
    recommender: Recommender, item_ids: tuple[str, ...], queries: QueryBatch, reference_day: float
) -> pa.Table:
    """Return (item, user, score) for the top `n` users of each chosen item. The lower user index wins a tie.

    A score is the dot product of the user's and the item's factors, plus a small term for the length of the user's
    history. It halves with each `COUNT_HALF_LIFE_DAYS` since the user's last event.

    Args:
        recommender: Supplies `n`, the item factors, and the eligible items.
        item_ids: The chosen items, as text. Without any, all eligible items are chosen.
        queries: The users. A user is not in the audience of an item that they exclude.
        reference_day: Ages run from here.
    """
    items, source = recommender.items, recommender.strategy.factor_source
    assert source is not None and queries.vectors is not None
    chosen = np.flatnonzero(items.eligible & items.find_items(item_ids) if item_ids else items.eligible)
    item_vectors = np.column_stack([source.factors[source.factor_rows[chosen]], np.ones(len(chosen), np.float32)])
    excluded = queries.excluded[:, chosen].T.tocsr()
    heaps = create_heaps(len(chosen), min(recommender.settings.n, len(queries)))
    for rows, batch in queries.iterate_slices(MAX_SHARD_USERS):
        lengths = np.diff(batch.history.indptr)
        vectors = np.column_stack([queries.vectors[rows], ACTIVITY_WEIGHT * np.log1p(lengths, dtype=np.float32)])
        vectors *= _compute_recency(batch, reference_day)[:, None]
        if (users := np.flatnonzero(lengths)).size:
            update_top_k_dense(heaps, item_vectors, vectors[users], users + rows.start, excluded)
    top_k = sort_heaps(heaps)
    item_column = items.ids.take(chosen[top_k.row_indices])
    return pa.table({"item": item_column, "user": queries.ids.take(top_k.items), "score": top_k.scores})


def _compute_recency(queries: QueryBatch, reference_day: float) -> Array:
    last_days = np.full(len(queries), np.nan)
    has_history = np.diff(queries.history.indptr) > 0
    if queries.times is not None:
        last_days[has_history] = np.fmax.reduceat(queries.times.last_days, queries.history.indptr[:-1][has_history])
    return np.exp2(-np.fmax(reference_day - last_days, 0) / COUNT_HALF_LIFE_DAYS).astype(np.float32)
