"""Normalised discounted cumulative gain with binary relevance."""

import numpy as np

from cfspark.kernels import Array


def compute_ndcg(hits: Array, relevant_counts: Array) -> Array:
    """Return each user's NDCG, from a users by k matrix of `hits` and their positive `relevant_counts`."""
    k = hits.shape[1]
    gains = 1 / np.log2(np.arange(2, k + 2))
    return hits @ gains / np.cumsum(gains)[np.minimum(relevant_counts, k) - 1]
