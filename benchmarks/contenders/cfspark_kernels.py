"""cfspark's kernels without Spark, on one thread per core. Compilation is not timed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq

from benchmarks.contenders.cfspark_jobs import build_model_settings
from benchmarks.matrices import ALPHA, LIST_LENGTH, REG_BY_NU, SHRINKAGE, read_matrix
from benchmarks.timing import CORE_COUNT, measure_seconds
from cfspark import Neighbours
from cfspark.engine.base import LocalBlockDataset, Message, MessageType
from cfspark.factorisation.als import AlsTrainer
from cfspark.factorisation.blocks import build_blocks
from cfspark.factorisation.defaults import resolve_hyperparameters
from cfspark.kernels.arrays import to_kernel_arrays
from cfspark.kernels.objective import Objective
from cfspark.kernels.quantisation import QuantisedFactors, quantise
from cfspark.kernels.similarity import normalise_items
from cfspark.kernels.solve import DiagonalTerms, WeightedRows, solve_cg
from cfspark.kernels.vector import allocate_aligned, get_padded_size
from cfspark.models.neighbours import find_nearest_items

MAX_ITERATIONS = 30
CHUNK_ROWS = 1024


def build_local_blocks(table, implicit):
    """Return the matrix blocks of a (user, item, value) table, as a single-task training run builds them."""
    return build_blocks(
        LocalBlockDataset([[Message(MessageType.ROWS, 0, table)]]), table.schema.empty_table(), implicit
    )


def count_iterations(data_path, rank, nu, target_losses, implicit=True):
    """Return, untimed, the number of iterations after which cfspark reaches each of `target_losses`."""
    blocks = build_local_blocks(pq.read_table(data_path), implicit)
    trainer = AlsTrainer(blocks, resolve_hyperparameters(build_model_settings(rank, nu, 0), not implicit, blocks.stats))
    losses = [np.inf]
    while losses[-1] > min(target_losses) and len(losses) <= MAX_ITERATIONS:
        trainer.run_iteration()
        losses.append(trainer.export_factors().loss)
    return {"iterations": [min(sum(loss > target for loss in losses), MAX_ITERATIONS) for target in target_losses]}


def run_als_iteration(data_path, rank):
    """Time one iteration, including the Gram matrices, the changes of basis and the quantisation."""
    matrix, pool = read_matrix(data_path)[0], ThreadPoolExecutor(CORE_COUNT)
    users, items = _Side(matrix, rank), _Side(matrix.T.tocsr(), rank)

    def run_iteration():
        _run_half_step(pool, users, items)
        _run_half_step(pool, items, users)

    run_iteration()
    return {"seconds": np.median([measure_seconds(run_iteration) for _ in range(3)])}


def find_neighbours(data_path):
    """Time the cosine top-k of every item."""
    item_matrix = read_matrix(data_path)[0].T.tocsr()
    settings = Neighbours(k=LIST_LENGTH, shrinkage=SHRINKAGE, min_support=1)

    def run_kernel(matrix):
        item_count, user_count = matrix.shape
        items, allowed_mask = normalise_items(matrix, "none", user_count), np.ones(item_count, bool)
        stripes = [np.arange(first_row, item_count, CORE_COUNT) for first_row in range(CORE_COUNT)]
        with ThreadPoolExecutor(CORE_COUNT) as pool:
            list(pool.map(lambda rows: list(find_nearest_items(items, items, rows, allowed_mask, settings)), stripes))

    run_kernel(item_matrix[:10])
    return {"seconds": measure_seconds(lambda: run_kernel(item_matrix))}


class _Side:
    def __init__(self, matrix, rank):
        row_count, padded_size = matrix.shape[0], get_padded_size(rank)
        factors = allocate_aligned(row_count, padded_size)
        factors[:, :rank] = np.random.default_rng(0).normal(0, 0.1, (row_count, rank))
        self.state = quantise(factors)
        self.gram = factors.T @ factors
        self.src_table = QuantisedFactors(allocate_aligned(row_count, padded_size, np.int16), np.zeros(row_count, "f4"))
        self.row_slices = [slice(start, start + CHUNK_ROWS) for start in range(0, row_count, CHUNK_ROWS)]
        self.chunks = []
        for rows in self.row_slices:
            indptr, indices, data = to_kernel_arrays(matrix[rows])
            weights, targets = Objective("implicit", REG_BY_NU[0], ALPHA).compute_weights_and_targets(data)
            row_reg = np.full(len(indptr) - 1, REG_BY_NU[0], "f4")
            self.chunks.append(WeightedRows(indptr, indices, weights, targets, row_reg))


def _run_half_step(pool, dst, src):
    eigenvalues, rotation = np.linalg.eigh(src.gram)
    ones = np.ones(len(eigenvalues))
    diagonals = DiagonalTerms(eigenvalues, ones, eigenvalues / len(src.state.scales), ones)

    def rotate_chunk(rows):
        src.src_table.set_rows(rows.start, src.state.take_rows(rows).apply_transform(rotation))

    def solve_chunk(rows, entries):
        factors = dst.state.take_rows(rows).dequantise() @ rotation
        solve_cg(entries, src.src_table, factors, diagonals, max_steps=3)
        dst.state.set_rows(rows.start, quantise(factors))
        return factors.T @ factors

    list(pool.map(rotate_chunk, src.row_slices))
    dst.gram = sum(pool.map(solve_chunk, dst.row_slices, dst.chunks))
