"""Every factorisation method, without Spark."""

import numpy as np
import pytest

from cfspark import InputError, Model
from cfspark.engine.base import MessageType
from cfspark.factorisation.als import AlsTrainer
from cfspark.factorisation.fitting import fit_factors
from tests import oracles
from tests.support import build_test_blocks, collect_factor_matrix, make_clustered_matrix

# Each value is (ratings, settings).
ALTERNATING_METHODS = {
    "implicit": (False, Model(rank=3)),
    "non-negative implicit": (False, Model(rank=3, nonnegative=True)),
    "nmf on counts": (False, Model(rank=3, method="nmf")),
    "biased als": (True, Model(rank=3, reg=1)),
    "unbiased als": (True, Model(rank=3, biases=False, reg=0.03)),
    "nmf on ratings": (True, Model(rank=3, method="nmf", reg=0.03)),
}
METHODS = ALTERNATING_METHODS | {"sgd": (True, Model(rank=3, method="sgd", iterations=60, learning_decay=1, reg=0.02))}
IS_SAME_CLUSTER = np.arange(60)[:, None] % 3 == np.arange(45) % 3
IS_OBSERVED = np.random.default_rng(0).random(IS_SAME_CLUSTER.shape) < 0.6
RATINGS = make_clustered_matrix(20, 15, density=0.35)


def build_cluster_blocks(ratings, num_blocks=1):
    if ratings:
        return build_test_blocks(np.where(IS_OBSERVED, 1.0 + 4 * IS_SAME_CLUSTER, np.nan), num_blocks, False)
    return build_test_blocks(np.where(IS_OBSERVED & IS_SAME_CLUSTER, 1.0, np.nan), num_blocks)


def compute_scores(factors):
    return collect_factor_matrix(factors.users) @ collect_factor_matrix(factors.items).T


@pytest.mark.parametrize("method", METHODS)
def test_top_unobserved_items_are_in_user_cluster(method):
    ratings, settings = METHODS[method]
    factors, _ = fit_factors(settings, ratings, build_cluster_blocks(ratings))
    top_items = np.array(oracles.select_top_n(compute_scores(factors), ~IS_OBSERVED, 2))
    assert np.take_along_axis(IS_SAME_CLUSTER, top_items, 1).mean() > 0.9


@pytest.mark.parametrize("method", ALTERNATING_METHODS)
def test_user_factors_equal_their_fold_in(method):
    ratings, settings = METHODS[method]
    blocks = build_cluster_blocks(ratings)
    factors, summary = fit_factors(settings, ratings, blocks)
    trainer = AlsTrainer(blocks, summary.params, factors.items.filter_by_type(MessageType.ROWS), summary.item_gram)
    users, items = collect_factor_matrix(factors.users), collect_factor_matrix(factors.items)
    np.testing.assert_allclose(collect_factor_matrix(trainer.export_factors().users), users, atol=5e-3)
    assert (min(users.min(), items.min()) >= 0) == summary.params.nonnegative


@pytest.mark.parametrize("method", ALTERNATING_METHODS)
def test_scores_do_not_depend_on_block_count(method):
    ratings, settings = METHODS[method]
    expected_factors, expected_summary = fit_factors(settings, ratings, build_cluster_blocks(ratings))
    factors, summary = fit_factors(settings, ratings, build_cluster_blocks(ratings, 3))
    np.testing.assert_allclose(compute_scores(factors), compute_scores(expected_factors), atol=5e-3)
    assert summary.loss == pytest.approx(expected_summary.loss, rel=2e-3)


def test_mean_and_biases_match_least_squares():
    users, items = np.nonzero(~np.isnan(RATINGS))
    mean, design = np.nanmean(RATINGS), np.hstack([np.eye(20)[users], np.eye(15)[items]])
    biases = np.linalg.solve(design.T @ design + 5 * np.eye(35), design.T @ (RATINGS[users, items] - mean))
    for method, expected_scores in (("mean", mean), ("biases", mean + biases[:20, None] + biases[20:])):
        factors, _ = fit_factors(Model(method=method, tolerance=0), True, build_test_blocks(RATINGS, 2, False))
        np.testing.assert_allclose(compute_scores(factors), expected_scores, atol=2e-3)


def test_biased_loss_matches_dense_formula():
    factors, summary = fit_factors(Model(rank=3, reg=2, bias_reg=5), True, build_test_blocks(RATINGS, 2, False))
    users, items = collect_factor_matrix(factors.users), collect_factor_matrix(factors.items)
    latent_penalty = 2 * ((users[:, :3] ** 2).sum() + (items[:, :3] ** 2).sum())
    bias_penalty = 5 * ((users[:, 3] ** 2).sum() + ((items[:, 4] - np.nanmean(RATINGS)) ** 2).sum())
    squared_error = np.nansum((RATINGS - users @ items.T) ** 2)
    assert summary.loss == pytest.approx(squared_error + latent_penalty + bias_penalty, rel=1e-3)


def test_sgd_stops_early_on_random_ratings():
    blocks = build_test_blocks(make_clustered_matrix(200, 100), 1, False)
    _, summary = fit_factors(Model(method="sgd", reg=0, iterations=50), True, blocks)
    assert 0 < len(summary.losses) < 20


def test_sgd_divergence_names_learning_rate():
    with pytest.raises(InputError, match=r"model.learning_rate \(currently 50\)"):
        fit_factors(Model(method="sgd", learning_rate=50), True, build_test_blocks(RATINGS, 1, False))
