import itertools

import numpy as np
import pytest
from scipy import sparse

from cfspark.config import Neighbours
from cfspark.kernels.similarity import normalise_items
from cfspark.models.neighbours import centre_and_transpose, find_nearest_items
from tests import oracles
from tests.support import make_clustered_matrix

CENTRES_AND_NORMS = [*itertools.product(["user", "item", "none"], ["full", "shared"]), ("all", "full")]


def find_neighbours(values, **options):
    """Return {(item, neighbour): (similarity, support)} for a users x items array, in rank order."""
    settings = Neighbours(**{"centre": "all", "norms": "full"} | options)
    user_count, item_count = values.shape
    item_matrix = centre_and_transpose(sparse.csr_array(np.nan_to_num(values).astype("f4")), settings)
    items = normalise_items(item_matrix, settings.centre, user_count)
    ((_, top_k, supports),) = find_nearest_items(
        items, items, np.arange(item_count), np.ones(item_count, bool), settings
    )
    pairs = zip(top_k.row_indices, top_k.items, strict=True)
    return dict(zip(pairs, zip(top_k.scores, supports, strict=True), strict=True))


@pytest.mark.parametrize(("centre", "norms"), CENTRES_AND_NORMS)
def test_neighbours_match_dense_oracle(centre, norms):
    values = make_clustered_matrix()
    similarities, supports = oracles.compute_similarities(values, centre, norms, shrinkage=3, min_support=2)
    neighbours = find_neighbours(values, k=6, centre=centre, norms=norms, shrinkage=3, min_support=2)
    for pair, (similarity, support) in neighbours.items():
        assert (similarity, support) == (pytest.approx(similarities[pair], abs=1e-5), supports[pair])
    expected_scores = np.concatenate([np.sort(row[row > 1e-6])[::-1][:6] for row in similarities])
    np.testing.assert_allclose([similarity for similarity, _ in neighbours.values()], expected_scores, atol=1e-5)


@pytest.mark.parametrize(
    ("centre", "expected"),
    [("none", {(0, 1): 0.816, (1, 0): 0.816, (0, 2): 0.408, (2, 0): 0.408}), ("all", {(0, 1): 0.577, (1, 0): 0.577})],
)
def test_similarities_of_binary_purchases(centre, expected):
    purchases = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1], [1, 0, 1]])
    neighbours = find_neighbours(purchases, centre=centre, shrinkage=0, min_support=1)
    assert {pair: similarity for pair, (similarity, _) in neighbours.items()} == pytest.approx(expected, abs=1e-3)


def test_default_support_and_shrinkage_suppress_pair_with_one_shared_user():
    values = np.zeros((521, 5))
    values[520, [0, 1]] = values[:100, 2] = values[20:120, 3] = values[120:520, 4] = 1
    assert set(find_neighbours(values)) == {(2, 3), (3, 2)}
    neighbours = find_neighbours(values, min_support=1)
    assert neighbours[2, 3][0] > 5 * neighbours[0, 1][0] > 0


@pytest.mark.parametrize("value", [0.1, 3.7, np.log(2)])
def test_only_items_with_constant_values_have_zero_variance(value):
    ratings = np.tril(np.full((60, 60), value, "f4"))
    ratings[[10, 59], 0] *= 1.01
    inverse_norms = normalise_items(sparse.csr_array(ratings), "item", 60).inverse_centred_norms
    assert {item: inverse_norms[item] for item in np.flatnonzero(inverse_norms)} == {10: 1, 59: 1}
