import numpy as np
import pyarrow as pa
import pytest

from cfspark import InputError, Model
from cfspark.engine.base import LocalBlockDataset, Message, MessageType
from cfspark.factorisation.als import AlsTrainer
from cfspark.factorisation.defaults import resolve_hyperparameters
from cfspark.factorisation.fitting import fit_factors
from tests import oracles
from tests.support import build_test_blocks, collect_factor_matrix, make_clustered_matrix


@pytest.mark.parametrize("regularisation", [{"reg": 3}, {"reg": 0.1, "nu": 1}, {"reg": 0.5, "nu": 0.5, "offset": 0.2}])
@pytest.mark.parametrize("rank", [3, 20])
def test_loss_and_user_factors_match_dense_oracle(regularisation, rank):
    values = make_clustered_matrix() * np.where(np.random.default_rng(1).random((60, 40)) < 0.05, -1, 1)
    factors, summary = fit_factors(Model(rank=rank, alpha=2, **regularisation), False, build_test_blocks(values, 3))
    users, items = collect_factor_matrix(factors.users), collect_factor_matrix(factors.items)
    expected_loss = oracles.compute_implicit_loss(values, users, items, 2, **regularisation)
    assert summary.loss == pytest.approx(expected_loss, rel=1e-4)
    np.testing.assert_allclose(users, oracles.solve_users(values, items, 2, **regularisation), atol=2e-3)
    np.testing.assert_allclose(summary.item_gram, items.T @ items, atol=1e-3)
    assert summary.losses == sorted(summary.losses, reverse=True)
    assert summary.loss <= summary.losses[-1]


@pytest.mark.parametrize(("nu", "expected_factor"), [(0, 6 / 7), (1, 6 / 8)])
def test_nu_scales_regularisation_by_row_length(nu, expected_factor):
    blocks = build_test_blocks(np.ones((1, 2)))
    item_table = pa.table({"id": [0, 1], "factors": [[1.0], [1.0]]})
    item_factors = LocalBlockDataset([[Message(MessageType.ROWS, 0, item_table)]])
    params = resolve_hyperparameters(Model(rank=1, alpha=2, reg=1, nu=nu), False, blocks.stats)
    factors = AlsTrainer(blocks, params, item_factors, fixed_item_gram=np.array([[2.0]])).export_factors()
    assert collect_factor_matrix(factors.users)[0, 0] == pytest.approx(expected_factor, rel=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (2, 30), (30, 2), (5, 5)])
@pytest.mark.parametrize(("reg", "expected_score"), [(0, 1), (1e-3, 1), (1e6, 0)])
def test_rank_deficient_problem_converges(shape, reg, expected_score):
    settings = Model(rank=20, reg=reg, iterations=30, tolerance=0)
    factors, summary = fit_factors(settings, False, build_test_blocks(np.ones(shape), 2))
    scores = collect_factor_matrix(factors.users) @ collect_factor_matrix(factors.items).T
    np.testing.assert_allclose(scores, expected_score, atol=0.01)
    assert np.isfinite(summary.loss)


def test_tolerance_stops_training_near_converged_loss():
    blocks = build_test_blocks(make_clustered_matrix())
    _, stopped = fit_factors(Model(rank=4, iterations=60), False, blocks)
    _, converged = fit_factors(Model(rank=4, iterations=60, tolerance=0), False, blocks)
    assert len(stopped.losses) < 20
    assert len(converged.losses) == 60
    assert stopped.loss < 1.01 * converged.loss


def test_warm_start_halves_iterations_and_preserves_basis():
    values = make_clustered_matrix(900, 300, density=0.05)
    previous_values = np.where(np.random.default_rng(1).random(values.shape) < 0.02, np.nan, values)
    settings, blocks = Model(rank=16, alpha=3, reg=10, iterations=8, tolerance=0), build_test_blocks(values)
    parent, _ = fit_factors(settings, False, build_test_blocks(previous_values))
    _, cold_summary = fit_factors(settings, False, blocks)
    initial_factors = parent.items.filter_by_type(MessageType.ROWS)
    factors, warm_summary = fit_factors(settings.copy_with(iterations=4), False, blocks, initial_factors)
    assert warm_summary.loss <= cold_summary.loss
    items, parent_items = collect_factor_matrix(factors.items), collect_factor_matrix(parent.items)
    assert np.linalg.norm(items - parent_items) < 0.4 * np.linalg.norm(parent_items)


@pytest.mark.parametrize(("method", "message"), [("nmf", "'nmf' .* minimum is -2"), ("sgd", "'sgd' requires ratings")])
def test_method_that_does_not_support_values_is_rejected(method, message):
    with pytest.raises(InputError, match=message):
        fit_factors(Model(method=method), False, build_test_blocks(np.array([[1.0, -2.0]])))
