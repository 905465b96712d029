"""Initial item factors. They depend on the seed and on each item's id and entries, never on the number of blocks."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from cfspark.engine.base import Message, MessageType, group_payloads
from cfspark.factorisation.blocks import BlockIndex, MatrixStats
from cfspark.factorisation.defaults import Hyperparameters
from cfspark.factorisation.half_step import SolvedChunk, emit_state
from cfspark.kernels import Array
from cfspark.kernels.arrays import lookup_indices, to_matrix
from cfspark.kernels.hashing import generate_uniform
from cfspark.kernels.quantisation import iterate_row_chunks
from cfspark.kernels.vector import get_padded_size

WARM_START_NOISE = 0.02  # Relative to a vector's norm. It lets directions that collapsed to zero recover.


def initialise_factors(
    params: Hyperparameters, stats: MatrixStats, add_noise: bool, block: int, messages: Iterator[Message]
) -> Iterator[Message]:
    """Create the first state of one item block.

    Args:
        params: Supplies the rank, the seed and the column layout.
        stats: The statistics of the training matrix.
        add_noise: If False, the supplied factors are used unchanged, and other items are zero.
        block: The index of the block.
        messages: Its `BlockIndex`, and any tables of (id, factors) for a warm start.
    Returns: The output of `emit_state`.
    """
    payloads = group_payloads(messages)
    index: BlockIndex = payloads[MessageType.BLOCK_INDEX][0]
    warm_start_tables, rank = payloads[MessageType.ROWS], params.rank
    factors = _load_initial_factors(params, index, warm_start_tables)
    if add_noise and rank:
        for rows in iterate_row_chunks(*factors.shape):
            latent_factors = factors[rows, :rank]
            noise = generate_uniform(index.ids[rows], params.settings.seed, rank)
            noise = (noise if params.nonnegative else 2 * noise - 1) * np.float32((3 / rank) ** 0.5)
            norms = np.linalg.norm(latent_factors, axis=1)
            # Popular items converge to longer vectors, so scaling by popularity saves part of an iteration.
            popularity_norms = np.sqrt((index.entry_counts[rows] + 1) * stats.item_count / stats.pair_count)
            new_item_norms = WARM_START_NOISE if warm_start_tables else popularity_norms
            latent_factors += noise * np.where(norms > 0, WARM_START_NOISE * norms, new_item_norms)[:, None]
    if params.biased:
        factors[:, rank] = 1
    chunks = (SolvedChunk(rows, factors[rows], 0) for rows in iterate_row_chunks(*factors.shape))
    return emit_state(params.objective, stats.user_count, block, index, factors.shape[1], chunks)


def compute_cross_gram(params: Hyperparameters, block: int, messages: Iterator[Message]) -> Iterator[Message]:
    """Yield one block's term of Y'Z, from its `BlockIndex`, its state Y and its warm start tables Z."""
    payloads = group_payloads(messages)
    initial_factors = _load_initial_factors(params, payloads[MessageType.BLOCK_INDEX][0], payloads[MessageType.ROWS])
    cross_gram = np.zeros((initial_factors.shape[1],) * 2)
    for chunk in payloads[MessageType.STATE]:
        factors = chunk.factors.dequantise()
        cross_gram += factors.T @ initial_factors[chunk.first_row : chunk.first_row + len(factors)]
    yield Message(MessageType.RESULT, block, (cross_gram,))


def _load_initial_factors(params: Hyperparameters, index: BlockIndex, tables: list[pa.Table]) -> Array:
    """Return the factors in `tables` in the row order of `index`, without the rating mean. Other rows are zero."""
    factors = np.zeros((len(index.ids), get_padded_size(params.vector_size)), np.float32)
    if tables:
        table = pa.concat_tables(tables)
        rows = lookup_indices(table[0], index.ids)
        is_known = rows >= 0
        factors[rows[is_known], : params.vector_size] = to_matrix(table[1], params.vector_size)[is_known]
        factors[rows[is_known], params.vector_size - 1] -= params.objective.mean
    return factors
