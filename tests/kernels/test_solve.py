import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import nnls

from cfspark.kernels.arrays import to_kernel_arrays
from cfspark.kernels.basis import compute_balancing_transforms
from cfspark.kernels.objective import Objective
from cfspark.kernels.quantisation import quantise
from cfspark.kernels.solve import DiagonalTerms, WeightedRows, solve_cg, solve_multiplicative, solve_nonnegative
from cfspark.kernels.vector import get_padded_size
from tests import oracles
from tests.support import make_clustered_matrix


def make_solver_inputs(values, rank, objective):
    """Return the rows of `values`, random item factors and zero user factors."""
    user_factors, item_factors = (np.zeros((row_count, get_padded_size(rank)), "f4") for row_count in values.shape)
    item_factors[:, :rank] = np.random.default_rng(0).normal(0, 0.3, (len(item_factors), rank))
    indptr, indices, data = to_kernel_arrays(sparse.csr_array(np.nan_to_num(values)))
    row_reg = np.full(len(values), objective.reg, "f4")
    rows = WeightedRows(indptr, indices, *objective.compute_weights_and_targets(data), row_reg)
    return rows, item_factors, user_factors


@pytest.mark.parametrize("rank", [1, 7, 16, 20, 100])
def test_conjugate_gradients_match_exact_solve(rank):
    values = make_clustered_matrix(20, 150, seed=rank) * np.where(np.arange(150) % 7, 1, -1)
    rows, items, users = make_solver_inputs(values, rank, Objective("implicit", 0.5, alpha=3))
    eigenvalues, rotation = np.linalg.eigh(items.T @ items)
    ones = np.ones(len(eigenvalues))
    diagonals = DiagonalTerms(eigenvalues, ones, eigenvalues / len(items), ones)
    objective_value = solve_cg(rows, quantise(items @ rotation), users, diagonals, max_steps=200)
    expected_users = oracles.solve_users(values, items.astype(float), alpha=3, reg=0.5)
    np.testing.assert_allclose(users @ rotation.T, expected_users, atol=5e-4)
    loss = objective_value + rows.targets.sum() + 0.5 * (items**2).sum()
    assert loss == pytest.approx(oracles.compute_implicit_loss(values, expected_users, items, 3, 0.5), rel=1e-4)


def test_nonnegative_solve_matches_scipy_nnls():
    values = make_clustered_matrix(10, 30)
    rows, items, users = make_solver_inputs(values, 5, Objective("ratings", 0.5))
    solve_nonnegative(rows, quantise(items), users, np.zeros((16, 16)), max_steps=500)
    for ratings, user in zip(values, users, strict=True):
        is_rated = ~np.isnan(ratings)
        design_matrix = np.vstack([items[is_rated, :5], 0.5**0.5 * np.eye(5)])
        expected_user, _ = nnls(design_matrix, np.append(ratings[is_rated], np.zeros(5)))
        np.testing.assert_allclose(user[:5], expected_user, atol=1e-3)


def test_multiplicative_update_matches_lee_seung_formula():
    values = make_clustered_matrix(10, 30)
    rows, items, users = make_solver_inputs(values, 5, Objective("counts", 0.1))
    items = np.abs(items)
    users[:, :5] = 1
    expected_users = users * (np.nan_to_num(values) @ items) / (users @ items.T @ items + 0.1 * users + 1e-30)
    solve_multiplicative(rows, quantise(items), users, items.T @ items, max_steps=1)
    np.testing.assert_allclose(users, expected_users, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("user_matrix_rank", [2, 6])
def test_balancing_preserves_scores_and_minimises_penalty(user_matrix_rank):
    random = np.random.default_rng(0)
    users = 30 * random.normal(size=(50, user_matrix_rank)) @ random.normal(size=(user_matrix_rank, 6))
    items = random.normal(size=(40, 6))
    user_transform, item_transform = compute_balancing_transforms(users.T @ users, items.T @ items)
    balanced_users, balanced_items = users @ user_transform, items @ item_transform
    np.testing.assert_allclose(balanced_users @ balanced_items.T, users @ items.T, atol=1e-6)
    min_penalty = 2 * np.linalg.norm(users @ items.T, "nuc")
    assert (balanced_users**2).sum() + (balanced_items**2).sum() == pytest.approx(min_penalty, rel=0.01)


def test_quantisation_error_is_relative_to_each_row():
    factors = (np.random.default_rng(0).normal(size=(9, 32)) * np.logspace(-6, 6, 9)[:, None]).astype("f4")
    factors[4] = 0
    rounded = factors.copy()
    assert np.array_equal(quantise(rounded).dequantise(), rounded)
    assert (np.abs(rounded - factors).max(axis=1) <= np.abs(factors).max(axis=1) / 60_000).all()
