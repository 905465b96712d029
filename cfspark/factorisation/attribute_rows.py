"""Item attributes as additional rows of the interaction matrix.

An attribute is a pseudo-user who has every item with that attribute. An item's vector is then a linear function of
the vectors of its users and of its attributes, so the attributes' share falls as its users accumulate.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.arrays import encode_ids, get_column, lookup_indices
from cfspark.kernels.hashing import hash_ids

FREQUENCY_EXPONENT = -0.25  # An attribute's entries are scaled by this power of its number of items.
MAX_ITEM_FRACTION = 0.9  # An attribute of more items distinguishes none, and would occupy a latent dimension.
MAX_DEFAULT_WEIGHT = 0.8
MIN_RELEVANCE = 0.1
MIN_Z_SCORE = 3


class AttributeScale(NamedTuple):
    """An attribute of n items has the value `value` * n ** FREQUENCY_EXPONENT, if 1 < n <= `max_item_count`."""

    value: float
    max_item_count: float


def build_attribute_entries(attributes: pa.Table, scale: AttributeScale) -> pa.Table:
    """Convert distinct rows of (attribute, item), with all items of each attribute, to (attribute, item, value)."""
    indices = encode_ids(attributes[0])[1]
    item_counts = np.bincount(indices)[indices]
    values = (scale.value * item_counts**FREQUENCY_EXPONENT).astype(np.float32)
    return attributes.append_column("value", [values]).filter((item_counts > 1) & (item_counts <= scale.max_item_count))


def choose_attribute_weight(pairs: pa.Table, attributes: pa.Table) -> float:
    """Return the default of `model.item_attribute_weight`, which is 0 if the attributes do not predict the events.

    The relevance of the attributes is the fraction of the similarity between two items of one user that items of
    different users do not have.

    Args:
        pairs: The (user, item) of a sample of users. Their order has no effect.
        attributes: Distinct rows of (attribute, item) for those items.
    """
    item_ids, items, _ = encode_ids(pairs["item"])
    _, users, _ = encode_ids(pairs["user"])
    features = _build_unit_features(attributes, item_ids)
    # Each user's items in a pseudo-random order of their own.
    pair_hashes = hash_ids(item_ids)[items] * (hash_ids(get_column(pairs, "user")) | np.uint64(1))
    order = np.lexsort([pair_hashes, users])
    is_same_user = np.diff(users[order]) == 0
    left, right = items[order][:-1][is_same_user], items[order][1:][is_same_user]
    same_user, other_user = (
        _compute_similarities(features, left, items) for items in (right, np.roll(right, len(right) // 2))
    )
    if min(len(same_user), len(other_user)) < 2:
        return 0
    excess = same_user.mean() - other_user.mean()
    standard_error = np.sqrt(same_user.var() / len(same_user) + other_user.var() / len(other_user))
    if excess <= max(MIN_Z_SCORE * standard_error, MIN_RELEVANCE * same_user.mean()):
        return 0
    return float(MAX_DEFAULT_WEIGHT * excess / same_user.mean())


def _build_unit_features(attributes: pa.Table, item_ids: pa.Array) -> sparse.csr_array:
    """Return an items x attributes matrix of inverse document frequencies, in which each non-zero row has norm 1."""
    attributes = attributes.filter(pc.is_in(attributes[1], item_ids))
    names, columns, _ = encode_ids(attributes[0])
    rows = lookup_indices(attributes[1], item_ids)
    weights = np.log(len(np.unique(rows)) / np.bincount(columns)[columns])
    weights /= np.sqrt(np.bincount(rows, weights**2) + 1e-30)[rows]
    return sparse.csr_array((weights, (rows, columns)), (len(item_ids), len(names)))


def _compute_similarities(features: sparse.csr_array, left: Array, right: Array) -> Array:
    """Return the cosine of each distinct pair of different items. Repeated pairs would overstate the significance."""
    left, right = np.unique(np.sort([left, right], axis=0)[:, left != right], axis=1)
    return features[left].multiply(features[right]).sum(axis=1)
