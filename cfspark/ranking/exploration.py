"""The `explore` rule: slots that are drawn from new and rarely recommended items."""

import numpy as np

from cfspark.config import Lists
from cfspark.kernels import Array
from cfspark.kernels.exploration import draw_into_lists
from cfspark.kernels.hashing import generate_uniform
from cfspark.kernels.topn import RankedLists
from cfspark.ranking.base import ItemIndex, QueryBatch
from cfspark.ranking.placement_sources import UnitFactors

POOL_SIZE = 256  # bounds the cost of a draw; it exceeds twice the maximum of `explore`
NEW_ITEM_DAYS = 14
NEW_ITEM_WEIGHT = 10  # relative to other items, in the selection of the pool
MAX_TASTE_SCORE = 3  # in standard deviations, so that no item of the pool has a negligible probability


class Explorer:
    """Draws from a pool that depends on `seed`, with weights that grow with the similarity to the query's taste.

    Args:
        items: The catalogue, with the eligibility of the list.
        settings: Supplies `explore` and `max_per_group`.
        factors: Without them, all items of the pool have equal weight.
        seed: Seeds the pool and, together with a query's id, its draws.
    """

    def __init__(self, items: ItemIndex, settings: Lists, factors: UnitFactors | None, seed: int) -> None:
        self._items, self._settings, self._factors, self._seed = items, settings, factors, seed
        self.pool = select_pool(items, seed)

    def draw_items(self, lists: RankedLists, queries: QueryBatch) -> tuple[RankedLists, Array]:
        """Return `lists` with the drawn items in their last slots, and the probability of each slot's draw."""
        uniforms = generate_uniform(queries.ids, self._seed + 1, self._settings.explore)
        weights, cap = self._compute_weights(queries), self._settings.max_per_group or 0
        return draw_into_lists(lists, self.pool, weights, uniforms, queries.excluded, self._items.groups, cap)

    def _compute_weights(self, queries: QueryBatch) -> Array:
        """Return exp(z), where z is the cosine of the item and the query, standardised over the pool."""
        if self._factors is None or not len(self.pool):
            return np.ones((len(queries), len(self.pool)), np.float32)
        scores = self._factors.compute_query_vectors(queries) @ self._factors.matrix[self.pool].T
        scores -= scores.mean(axis=1, keepdims=True)
        scores /= np.maximum(np.sqrt(np.einsum("ij,ij->i", scores, scores) / len(self.pool)), 1e-6)[:, None]
        return np.exp(np.clip(scores, -MAX_TASTE_SCORE, MAX_TASTE_SCORE, out=scores), out=scores)


def select_pool(items: ItemIndex, seed: int) -> Array:
    """Return a random sample of the eligible items that are new or in the less recommended half.

    Items of equal exposure, such as all those of a first release, are ordered by their number of users.
    """
    eligible = np.flatnonzero(items.eligible)
    uniforms = generate_uniform(items.ids.take(eligible), seed, 1)[:, 0]
    exposure = np.zeros(len(eligible)) if items.exposure is None else items.exposure[eligible]
    is_new = np.zeros(len(eligible), bool) if items.age_days is None else items.age_days[eligible] <= NEW_ITEM_DAYS
    qualifies = is_new.copy()
    qualifies[np.lexsort((items.user_counts[eligible], exposure))[: (len(eligible) + 1) // 2]] = True
    keys = np.where(is_new, uniforms / NEW_ITEM_WEIGHT, uniforms)[qualifies]
    return np.sort(eligible[qualifies][np.argsort(keys, kind="stable")[:POOL_SIZE]]).astype(np.int32)
