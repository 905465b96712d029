import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from llvmlite import ir
from numba import njit
from scipy import sparse

from cfspark.kernels import prefilter, topn
from cfspark.kernels.compiler import NUMBA_OPTIONS
from cfspark.kernels.heap import create_heaps, sort_heaps
from cfspark.kernels.prefilter import Int8Prefilter, quantise_int8, supports_int8_prefilter
from cfspark.kernels.topn import update_top_k_dense, update_top_k_sparse
from cfspark.kernels.vector import I32, LANES
from tests import oracles

CROSS_COMPILATION_SCRIPT = """
from numba import njit
from cfspark.kernels import prefilter
assert prefilter.supports_int8_prefilter(64)
kernel = njit(prefilter.SCORE_TILE_SIGNATURE)(prefilter._score_tile.__wrapped__)
print(kernel.inspect_asm(kernel.signatures[0]))
"""


def emit_emulated_vpdpbusd(builder, accumulator, unsigned_words, signed_words):
    """Emit portable LLVM IR with the semantics that Intel documents for VPDPBUSD."""
    byte_vector, wide_vector = ir.VectorType(ir.IntType(8), 4 * LANES), ir.VectorType(I32, 4 * LANES)
    unsigned_values = builder.zext(builder.bitcast(unsigned_words, byte_vector), wide_vector)
    signed_values = builder.sext(builder.bitcast(signed_words, byte_vector), wide_vector)
    products = builder.mul(unsigned_values, signed_values)
    for byte in range(4):
        indices = prefilter.INT32_SUBVECTOR(list(range(byte, 4 * LANES, 4)))
        accumulator = builder.add(accumulator, builder.shuffle_vector(products, products, indices))
    return accumulator


@pytest.fixture(scope="module")
def int8_kernel():
    """The prefilter kernel: the production one with AVX-512 VNNI, otherwise one with that instruction emulated."""
    if supports_int8_prefilter(prefilter.MIN_VECTOR_SIZE):
        return prefilter._score_tile
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(prefilter, "_emit_vpdpbusd", emit_emulated_vpdpbusd)
        return njit(prefilter.SCORE_TILE_SIGNATURE, **NUMBA_OPTIONS)(prefilter._score_tile.__wrapped__)


@pytest.fixture
def prefilter_results(int8_kernel, monkeypatch):
    """Enables the prefilter on any CPU, and records whether each of its calls completed the tile."""
    results = []

    def record_result(*arguments):
        results.append(int8_kernel(*arguments))
        return results[-1]

    monkeypatch.setattr(prefilter, "_score_tile", record_result)
    monkeypatch.setattr(topn, "supports_int8_prefilter", lambda _: True)
    return results


def to_item_lists(top_k):
    return [list(items) for items in np.split(top_k.items, top_k.indptr[1:-1])]


@pytest.mark.parametrize("use_prefilter", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_dense_top_k_matches_oracle_with_ties_and_exclusions(prefilter_results, monkeypatch, seed, use_prefilter):
    monkeypatch.setattr(topn, "supports_int8_prefilter", lambda _: use_prefilter)
    random = np.random.default_rng(seed)
    user_count, item_count, n = random.integers(1, [100, 4000, 40])
    vector_size = random.choice([5, 70])
    # Small integers make scores exact and ties frequent.
    users = random.integers(-3, 4, (user_count, vector_size)).astype("f4")
    items = (random.integers(-2, 3, (item_count, vector_size)) * random.choice([1, 1, 8], (item_count, 1))).astype("f4")
    is_excluded = random.random((user_count, item_count)) < random.choice([0, 0.1, 0.99])
    heaps = create_heaps(user_count, n)
    for item_indices in np.array_split(random.permutation(item_count), 2):
        update_top_k_dense(heaps, users, items[item_indices], item_indices, sparse.csr_array(is_excluded))
    top_k, scores = sort_heaps(heaps), users @ items.T
    assert to_item_lists(top_k) == oracles.select_top_n(scores, ~is_excluded & users.any(axis=1)[:, None], n)
    assert np.array_equal(top_k.scores, scores[top_k.row_indices, top_k.items])


@pytest.mark.parametrize("case", ["normal", "dominant column", "near ties", "tiny values", "NaN item"])
def test_int8_prefilter_has_no_false_negatives(prefilter_results, case):
    random = np.random.default_rng(0)
    users, items = (random.normal(size=(row_count, 100)).astype("f4") for row_count in (topn.BATCH_USERS + 105, 1300))
    if case == "dominant column":
        users[:, 0], items[:, 0] = 3, 40
    elif case == "near ties":
        items = np.tile(items[:100], (13, 1)) + items / 1000
    elif case == "tiny values":
        users, items = users * 1e-12, items * 1e-12
    elif case == "NaN item":
        items[7] = np.nan
    heaps, scores = create_heaps(len(users), 10), np.nan_to_num(users.astype("f8") @ items.T, nan=-np.inf)
    update_top_k_dense(heaps, users, items, np.arange(len(items)), sparse.csr_array(scores.shape))
    top_k = sort_heaps(heaps)
    np.testing.assert_allclose(top_k.scores, scores[top_k.row_indices, top_k.items], rtol=2e-6)
    np.testing.assert_allclose(top_k.scores, -np.sort(-scores)[:, :10].ravel(), rtol=2e-6)
    # A dominant column makes the int8 bounds so loose that tiles fall back to the float product.
    assert (case != "dominant column") in prefilter_results


def test_int8_prefilter_prunes_most_scores_below_threshold(prefilter_results):
    random = np.random.default_rng(0)
    users, items = (random.standard_t(5, (row_count, 100)).astype("f4") for row_count in (50, 300))
    rows, scores = np.arange(1, 50, 3), users.astype("f8") @ items.T
    thresholds = np.sort(scores)[:, -5].astype("f4")
    tile, score_masks = np.zeros((len(rows), 512), "f4"), np.full((len(rows), 8), -1)
    item_filter, int8_users = Int8Prefilter(items), quantise_int8(users)
    assert item_filter.score_tile(tile, score_masks, int8_users, rows, thresholds)
    is_scored = np.unpackbits(score_masks.view("u1"), axis=1, bitorder="little").astype(bool)
    assert np.take_along_axis(is_scored, np.argsort(scores[rows])[:, -5:], 1).all()
    assert not is_scored[:, 300:].any()
    assert is_scored.sum() < 15 * len(rows)
    np.testing.assert_allclose(tile[is_scored], scores[rows][is_scored[:, :300]], rtol=1e-5)
    assert not item_filter.score_tile(tile, score_masks, int8_users, rows, thresholds - 1000)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM targets the host's architecture")
def test_int8_prefilter_compiles_to_vnni_instructions():
    target = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx512f,+avx512vnni"}
    assembly = subprocess.check_output([sys.executable, "-c", CROSS_COMPILATION_SCRIPT], env=os.environ | target)
    assert b"vpdpbusd" in assembly


@pytest.mark.parametrize("seed", range(4))
def test_sparse_top_k_matches_oracle(seed):
    random = np.random.default_rng(seed)
    left, right, excluded = (
        random.integers(1, 4, shape) * (random.random(shape) < 0.1) for shape in ((30, 80), (80, 80), (30, 80))
    )
    heaps, scores = create_heaps(30, 7), left @ right
    update_top_k_sparse(heaps, *map(sparse.csr_array, (left, right, excluded)))
    assert to_item_lists(sort_heaps(heaps)) == oracles.select_top_n(scores, (scores > 0) & (excluded == 0), 7)
