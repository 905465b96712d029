import numpy as np
import pyarrow as pa
import pytest

from cfspark.config import Model
from cfspark.engine.base import LocalBlockDataset, MessageType
from cfspark.engine.partitioning import partition_by_first_column
from cfspark.factorisation.blocks import build_blocks
from cfspark.factorisation.fitting import fit_factors
from cfspark.kernels.arrays import assign_blocks
from cfspark.kernels.hashing import hash_ids
from tests.support import build_test_blocks, collect_factor_matrix, make_clustered_matrix


def compute_scores_and_loss(values, num_blocks, ratings=False, **options):
    settings = Model(rank=5, reg=2, iterations=6, tolerance=0, **options)
    factors, summary = fit_factors(settings, ratings, build_test_blocks(values, num_blocks, not ratings))
    return collect_factor_matrix(factors.users) @ collect_factor_matrix(factors.items).T, summary.loss


def test_layout_matches_example_in_module_docstring():
    id_blocks = assign_blocks(hash_ids(pa.array(range(20))), 2)
    (u0, u1), u2 = np.flatnonzero(id_blocks == 0)[:2], np.flatnonzero(id_blocks == 1)[0]
    a, b, c = u0, u1, u2
    table = pa.table({"user": [u0, u0, u1, u2], "item": [a, c, b, b], "value": np.ones(4, "f4")})
    rows = LocalBlockDataset([partition_by_first_column([table], MessageType.ROWS, 2)]).shuffle(2)
    blocks = build_blocks(rows, table.schema.empty_table(), count_positive_only=True)
    layout = [
        (list(index.src_offsets), list(chunk.indptr), list(chunk.indices), list(map(list, index.out_links)))
        for side in (blocks.users, blocks.items)
        for index, chunk in zip(side.block_indexes.collect(), side.in_blocks.collect(), strict=True)
    ]
    assert layout == [
        ([0, 2, 3], [0, 2, 3], [0, 2, 1], [[0, 1], [0]]),
        ([0, 1, 1], [0, 1], [0], [[0], []]),
        ([0, 2, 3], [0, 1, 3], [0, 1, 2], [[0, 1], [1]]),
        ([0, 1, 1], [0, 1], [0], [[0], []]),
    ]


@pytest.mark.parametrize("num_blocks", [5, 45])
def test_block_count_changes_only_rounding(num_blocks):
    expected_scores, expected_loss = compute_scores_and_loss(make_clustered_matrix(), 1)
    scores, loss = compute_scores_and_loss(make_clustered_matrix(), num_blocks)
    np.testing.assert_allclose(scores, expected_scores, atol=3e-3)
    assert loss == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"ratings": True}, {"method": "nmf"}, {"nonnegative": True}])
def test_split_skewed_rows_give_same_model(monkeypatch, options):
    values = make_clustered_matrix(90, 200, density=0.01)
    values[3], values[:, 7] = 2, 1  # One user with every item, and one item with every user.
    monkeypatch.setattr("cfspark.factorisation.blocks.MIN_SKEWED_ROW_NNZ", 5)
    blocks = build_test_blocks(values, 8)
    for side in (blocks.users, blocks.items):
        assert any(len(rows) for index in side.block_indexes.collect() for rows in index.skewed_rows_by_block)
    expected_scores, expected_loss = compute_scores_and_loss(values, 1, cg_steps=30, **options)
    scores, loss = compute_scores_and_loss(values, 8, cg_steps=30, **options)
    np.testing.assert_allclose(scores, expected_scores, atol=0.02)
    assert loss == pytest.approx(expected_loss, rel=1e-3)


def test_ids_that_are_multiples_of_block_count_are_distributed_evenly():
    values = np.full((4000, 4000), np.nan, "f4")
    values[::8, ::8] = 1
    stats = build_test_blocks(values, 8).stats
    assert stats.max_block_pair_count < 1.5 * stats.pair_count / 8
