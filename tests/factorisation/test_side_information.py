"""Item attributes and links between users, against dense oracles."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from cfspark import Model
from cfspark.engine.base import MessageType
from cfspark.factorisation.als import AlsTrainer
from cfspark.factorisation.attribute_rows import AttributeScale, choose_attribute_weight
from cfspark.factorisation.blocks import build_blocks
from cfspark.factorisation.fitting import fit_factors
from cfspark.factorisation.links import build_link_blocks
from cfspark.kernels.fold_in import UserSolver
from tests import oracles
from tests.support import (
    build_test_blocks,
    collect_factor_matrix,
    make_clustered_matrix,
    partition_table,
    to_pair_table,
)

LABELS = pa.list_(pa.string())
CONVERGED = {"rank": 4, "reg": 2, "iterations": 80, "tolerance": 0}


def build_links(friends, memberships, num_blocks):
    """`friends` is a symmetric users x users matrix, and `memberships` is users x attributes."""
    (users, others), (members, attributes) = np.nonzero(friends), np.nonzero(memberships)
    tables = [
        pa.table({"user": users, "friend": others}),
        pa.table({"user": members, "attributes": pa.array([[str(label), "", None] for label in attributes], LABELS)}),
    ]
    table = pa.concat_tables(tables * 2, promote_options="default")  # a repeated row counts once
    return build_link_blocks(partition_table(table, num_blocks, MessageType.LINKS), pa.int64())


def make_links(seed, user_count):
    random = np.random.default_rng(seed)
    friends = np.triu(random.random((user_count, user_count)) < 0.06, 1)
    return friends | friends.T, random.random((user_count, 5)) < 0.3


def build_laplacian(friends, memberships, social_reg, attribute_reg):
    """Return L, for which the penalty is trace(X' L X)."""
    averaging = memberships / memberships.sum(axis=0) @ memberships.T
    social_term = np.diag(friends.sum(axis=1)) - friends
    return social_reg * social_term + attribute_reg * (np.diag(memberships.sum(axis=1)) - averaging)


@pytest.mark.parametrize(("seed", "num_blocks"), [(0, 1), (1, 3), (2, 7)])
def test_linked_users_solve_the_dense_coupled_system(seed, num_blocks):
    values, (friends, memberships) = make_clustered_matrix(seed=seed), make_links(seed, 70)
    settings = Model(alpha=2, social_reg=1.5, user_attribute_reg=0.7, **CONVERGED)
    links = build_links(friends, memberships, num_blocks)
    factors, summary = fit_factors(settings, False, build_test_blocks(values, num_blocks), links=links)
    users, items = collect_factor_matrix(factors.users), collect_factor_matrix(factors.items)

    laplacian = build_laplacian(friends[:60, :60], memberships[:60], 1.5, 0.7)
    confidences = 1 + 2 * np.nan_to_num(values)
    matrix = np.kron(laplacian + 2 * np.eye(60), np.eye(4))
    for user in range(60):
        matrix[4 * user : 4 * user + 4, 4 * user : 4 * user + 4] += (items.T * confidences[user]) @ items
    expected_users = np.linalg.solve(matrix, ((confidences * (values > 0)) @ items).ravel()).reshape(60, 4)
    np.testing.assert_allclose(users, expected_users, atol=3e-3)
    np.testing.assert_allclose(items, oracles.solve_users(values.T, users, 2, 2), atol=2e-2)
    expected_loss = oracles.compute_implicit_loss(values, users, items, 2, 2) + np.trace(users.T @ laplacian @ users)
    assert [summary.loss, summary.losses[-1]] == pytest.approx([expected_loss] * 2, rel=1e-4)
    assert max(np.diff(summary.losses)) < 1e-4 * expected_loss

    attribute_means = (memberships[:60] / memberships[:60].sum(axis=0)).T @ users
    weights = np.hstack([1.5 * friends[60:, :60], 0.7 * memberships[60:]])
    weights = weights[weights.any(axis=1)]
    expected_cold_users = weights @ np.vstack([users, attribute_means]) / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(collect_factor_matrix(factors.linked), expected_cold_users, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "ratings"), [({}, False), ({"nonnegative": True}, False), ({"method": "nmf"}, False), ({}, True)]
)
def test_fold_in_with_links_equals_the_trained_vector(settings, ratings):
    values, (friends, memberships) = make_clustered_matrix(), make_links(0, 60)
    friends[0, :] = friends[:, 0] = False
    memberships[0] = [True, True, False, False, False]
    blocks, links = build_test_blocks(values, 2, not ratings), build_links(friends, memberships, 2)
    model = Model(social_reg=1, user_attribute_reg=2, **settings | CONVERGED)
    factors, summary = fit_factors(model, ratings, blocks, links=links)
    users, items, params = collect_factor_matrix(factors.users), collect_factor_matrix(factors.items), summary.params

    trainer = AlsTrainer(blocks, params, factors.items.filter_by_type(MessageType.ROWS), summary.item_gram, links)
    trainer.set_priors(factors.users.filter_by_type(MessageType.ROWS))
    np.testing.assert_allclose(collect_factor_matrix(trainer.export_factors().users), users, atol=2e-2)
    solver = UserSolver(params.objective, summary.item_gram, 40, params.biased, params.nonnegative)
    attribute_means, is_rated = (memberships / memberships.sum(axis=0)).T[:2] @ users, ~np.isnan(values[0])
    vector = solver.solve_user(items[is_rated], values[0, is_rated].astype("f4"), attribute_means)
    np.testing.assert_allclose(vector, users[0], atol=2e-2)


def test_user_with_100_000_friends_gets_their_mean():
    values = make_clustered_matrix(100_000, 6)
    friends = np.arange(100_000)
    hub = np.full_like(friends, -1)
    columns = {"user": np.append(hub, friends), "friend": np.append(friends, hub)}
    table = pa.table(columns | {"attributes": pa.nulls(200_000, LABELS)})
    links = build_link_blocks(partition_table(table, 4, MessageType.LINKS), pa.int64())
    factors, _ = fit_factors(Model(rank=2, iterations=2), False, build_test_blocks(values, 4), links=links)
    expected = collect_factor_matrix(factors.users).mean(axis=0, keepdims=True)
    np.testing.assert_allclose(collect_factor_matrix(factors.linked), expected, rtol=2e-3)


def build_attribute_blocks(values, tags, num_blocks, max_item_count):
    attributes, items = np.nonzero(tags)
    table = pa.table({"attribute": pa.array(attributes).cast("string"), "item": items})
    pairs = to_pair_table(values)
    rows = partition_table(pairs, num_blocks).concat_partitions(
        partition_table(table, num_blocks, MessageType.ATTRIBUTES)
    )
    return build_blocks(rows, pairs.schema.empty_table(), True, AttributeScale(2, max_item_count))


@pytest.mark.parametrize("num_blocks", [1, 3])
def test_attributes_are_rows_of_the_dense_problem(num_blocks):
    values = np.pad(make_clustered_matrix(), ((0, 0), (0, 5)), constant_values=np.nan)
    tags = np.vstack([np.arange(45) % 3 == np.arange(3)[:, None], np.arange(45) < 6])
    unused_tags = [np.ones(45, bool), np.arange(45) == 7]  # of every item, and of one
    blocks = build_attribute_blocks(values, np.vstack([tags, *unused_tags]), num_blocks, 40)
    factors, summary = fit_factors(Model(alpha=2, **CONVERGED), False, blocks)
    users, items = collect_factor_matrix(factors.users), collect_factor_matrix(factors.items)

    extended_values = np.vstack([values, np.where(tags, 2 * tags.sum(axis=1, keepdims=True) ** -0.25, np.nan)])
    all_rows = oracles.solve_users(extended_values, items, 2, 2)
    np.testing.assert_allclose(users, all_rows[:60], atol=2e-3)
    np.testing.assert_allclose(items, oracles.solve_users(extended_values.T, all_rows, 2, 2), atol=1e-2)
    assert summary.loss == pytest.approx(
        oracles.compute_implicit_loss(extended_values, all_rows, items, 2, 2), rel=1e-4
    )
    assert ((users @ items[40:43].T).argmax(axis=1) == (np.arange(60) - 1) % 3).mean() > 0.9
    expected_stats = build_test_blocks(values, num_blocks).stats
    assert replace(blocks.stats, max_block_pair_count=expected_stats.max_block_pair_count) == expected_stats


def test_skewed_attribute_gives_the_result_of_one_block():
    values, tags = make_clustered_matrix(9, 6000, density=0.05), np.arange(6000)[None] > 0
    scores = []
    for num_blocks in (1, 3):
        blocks = build_attribute_blocks(values, tags, num_blocks, 6000)
        factors, _ = fit_factors(Model(rank=3, alpha=2, reg=1, iterations=4), False, blocks)
        scores.append(collect_factor_matrix(factors.users) @ collect_factor_matrix(factors.items).T)
    assert any(len(index.skewed_rows_by_block[0]) for index in blocks.users.block_indexes.collect())
    np.testing.assert_allclose(*scores, atol=5e-3)


@pytest.mark.parametrize("seed", range(10))
def test_only_attributes_that_predict_events_get_a_weight(seed):
    random = np.random.default_rng(seed)
    pairs = to_pair_table(make_clustered_matrix(300, 200, seed, density=0.05))
    clusters = np.arange(200) % 3

    def choose_weight(labels, pairs=pairs):
        return choose_attribute_weight(pairs, pa.table({"attribute": labels, "item": np.arange(200)}))

    assert choose_weight(clusters) > 0.3
    assert choose_weight(clusters, pairs.take(random.permutation(len(pairs)))) == choose_weight(clusters)
    assert choose_weight(random.permutation(clusters)) == choose_weight(0 * clusters) == 0
