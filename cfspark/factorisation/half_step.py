"""The tasks of one half-step: each block of the side being solved (dst) receives the factors of the fixed side (src)
that it needs, solves its rows, and emits them as its new state.

Only the state is cached. The copies that other blocks need are written directly to the shuffle.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfspark.engine.base import Message, MessageType
from cfspark.factorisation.blocks import BlockIndex, InBlockChunk
from cfspark.factorisation.links import Priors, align_priors
from cfspark.kernels import Array
from cfspark.kernels.arrays import to_list_array
from cfspark.kernels.basis import decompose_gram
from cfspark.kernels.objective import Objective
from cfspark.kernels.quantisation import QuantisedFactors, allocate_quantised, iterate_row_chunks, quantise
from cfspark.kernels.solve import WeightedRows
from cfspark.kernels.vector import allocate_aligned


class _ThreadState(threading.local):
    """Holds the buffer that the half-steps of one thread reuse."""

    src_table_buffer: Array | None = None


_thread_state = _ThreadState()


class FactorChunk(NamedTuple):
    """Consecutive factors of the state of `source_block`, or of one of its out-link lists."""

    source_block: int
    first_row: int
    factors: QuantisedFactors


class PartialNormalEquations(NamedTuple):
    """The contribution of `source_block` to the normal equations of the receiver's skewed rows."""

    source_block: int
    equations: Array  # For each row, a k x k matrix with its right-hand side appended as row k.


class SolvedChunk(NamedTuple):
    """The new factors of consecutive rows, and the sum of their objective values."""

    rows: slice
    factors: Array
    objective_value: float


class BlockStats(NamedTuple):
    """The Gram matrices and the loss term of one block, or their sums over one side."""

    gram: Array
    weighted_gram: Array  # Each row is weighted by `Objective.compute_reg_scale`.
    objective_value: float


@dataclass(frozen=True)
class HalfStepPlan:
    """The inputs that all tasks of a half-step share. None is larger than k x k.

    Attributes:
        objective: The loss function.
        solve_rows: A solver of `kernels.solve` with its remaining arguments bound.
        padded_size: The width of a factor in memory.
        src_row_count: The total number of src rows.
        src_transform: Maps the src state to the basis of the solve; None is the identity.
        dst_transform: The same for the dst state.
        initial_vector: The initial value of every dst row if that side has no state yet, otherwise None.
        constant_column: The column that is 1 in every dst row, if there is one.
        prior_transform: Maps the sums of any `Priors` to the latent columns of the basis of the solve.
    """

    objective: Objective
    solve_rows: Callable[[WeightedRows, QuantisedFactors, Array], float]
    padded_size: int
    src_row_count: int
    src_transform: Array | None = None
    dst_transform: Array | None = None
    initial_vector: Array | None = None
    constant_column: int | None = None
    prior_transform: Array | None = None


def run_half_step(plan: HalfStepPlan, block: int, messages: Iterator[Message]) -> Iterator[Message]:
    """Solve one dst block.

    Args:
        plan: The shared inputs.
        block: The index of the block.
        messages: In this order: the dst `BlockIndex`; the `BlockIndex` and the state of the src block with the same
            index; the dst state, if any; the output of `send_factors`; any `Priors`; the dst `InBlockChunk`s.
    Returns: The output of `emit_state`.
    """
    index: BlockIndex = next(messages).payload
    chunks = _BlockSolver(plan, index).solve_chunks(block, messages)
    return emit_state(plan.objective, plan.src_row_count, block, index, plan.padded_size, chunks)


def run_final_half_step(
    plan: HalfStepPlan, output_transform: Array, block: int, messages: Iterator[Message]
) -> Iterator[Message]:
    """Solve one dst block from the same `messages` as `run_half_step`, without quantising the result.

    Yields: Tables of (id, factors @ `output_transform`), then a RESULT of their objective value and Gram matrix.
    """
    index: BlockIndex = next(messages).payload
    objective_value, gram = 0.0, np.zeros((output_transform.shape[1],) * 2)
    for chunk in _BlockSolver(plan, index).solve_chunks(block, messages):
        factors = chunk.factors @ output_transform
        objective_value += chunk.objective_value
        gram += factors.T @ factors
        yield build_factor_table(block, index, chunk.rows.start, factors)
    _thread_state.src_table_buffer = None
    yield Message(MessageType.RESULT, block, (objective_value, gram))


def export_state(output_transform: Array, shift: Array, block: int, messages: Iterator[Message]) -> Iterator[Message]:
    """Convert a `BlockIndex` followed by its state to tables of (id, factors @ `output_transform` + `shift`)."""
    index: BlockIndex = next(messages).payload
    for message in messages:
        chunk: FactorChunk = message.payload
        yield build_factor_table(block, index, chunk.first_row, chunk.factors.dequantise() @ output_transform + shift)


def build_factor_table(block: int, index: BlockIndex, first_row: int, factors: Array) -> Message:
    """Return a ROWS message with the table (id, factors) of the rows from `first_row` on that have an id."""
    factors = factors[: max(len(index.ids) - first_row, 0)]
    ids = index.ids.take(np.arange(first_row, first_row + len(factors)))
    return Message(MessageType.ROWS, block, pa.table({"id": ids, "factors": to_list_array(factors)}))


def emit_state(
    objective: Objective,
    src_row_count: int,
    block: int,
    index: BlockIndex,
    padded_size: int,
    chunks: Iterable[SolvedChunk],
) -> Iterator[Message]:
    """Yield each of `chunks` as a quantised STATE message, and then a RESULT with their `BlockStats`."""
    reg_scales = objective.compute_reg_scale(index.entry_counts, src_row_count)
    objective_value = 0.0
    gram, weighted_gram = np.zeros((2, padded_size, padded_size))
    for rows, factors, chunk_objective_value in chunks:
        objective_value += chunk_objective_value
        yield Message(MessageType.STATE, block, FactorChunk(block, rows.start, quantise(factors)))
        gram += factors.T @ factors
        if objective.nu:
            factors *= np.sqrt(reg_scales[rows, None])
            weighted_gram += factors.T @ factors
    yield Message(MessageType.RESULT, block, BlockStats(gram, weighted_gram if objective.nu else gram, objective_value))


def send_factors(plan: HalfStepPlan, is_local: bool, block: int, messages: Iterator[Message]) -> Iterator[Message]:
    """Yield the FACTORS messages that dst blocks need from one src block.

    Args:
        plan: The shared inputs.
        is_local: If True, only the messages for the dst block with the same index; otherwise all others. That block
            computes its messages itself, because transforming the state twice costs less than shuffling them.
        block: The index of the src block.
        messages: Its `BlockIndex` and its state. Any further messages are left unread.
    """
    index: BlockIndex = next(messages).payload
    state = _read_state(index.row_count, plan.padded_size, plan.src_transform, messages)
    for dst_block, (out_links, skewed_entries) in enumerate(
        zip(index.out_links, index.remote_skewed_entries, strict=True)
    ):
        if (dst_block == block) != is_local:
            continue
        for rows in iterate_row_chunks(len(out_links), plan.padded_size):
            chunk = FactorChunk(block, rows.start, state.take_rows(out_links[rows]))
            yield Message(MessageType.FACTORS, dst_block, chunk)
        if skewed_entries.shape[0]:
            equations = _compute_normal_equations(plan.objective, skewed_entries, state)
            yield Message(MessageType.FACTORS, dst_block, PartialNormalEquations(block, equations))


def _read_state(
    row_count: int, padded_size: int, transform: Array | None, messages: Iterator[Message]
) -> QuantisedFactors:
    state = allocate_quantised(row_count, padded_size)
    remaining_count = row_count
    while remaining_count:
        chunk: FactorChunk = next(messages).payload
        state.set_rows(chunk.first_row, chunk.factors.apply_transform(transform))
        remaining_count -= len(chunk.factors.scales)
    return state


def _compute_normal_equations(objective: Objective, entries: sparse.csr_array, state: QuantisedFactors) -> Array:
    padded_size = state.values.shape[1]
    equations = np.zeros((entries.shape[0], padded_size + 1, padded_size))
    for row_equations, (start, stop) in zip(equations, pairwise(entries.indptr), strict=True):
        columns = entries.indices[start:stop]
        weights, targets = objective.compute_weights_and_targets(entries.data[start:stop])
        for chunk in iterate_row_chunks(len(columns), padded_size):
            factors = state.take_rows(columns[chunk]).dequantise()
            row_equations[-1] += targets[chunk] @ factors
            factors *= np.sqrt(weights[chunk, None])
            row_equations[:-1] += factors.T @ factors
    return equations


def _allocate_src_table(row_count: int, padded_size: int) -> QuantisedFactors:
    """Return uninitialised storage in a reused buffer; the page faults of a new one cost as much as a solve."""
    size = row_count * padded_size
    if _thread_state.src_table_buffer is None or _thread_state.src_table_buffer.size < size:
        _thread_state.src_table_buffer = None
        # The spare capacity for a larger block takes no physical memory until it is written.
        _thread_state.src_table_buffer = allocate_aligned(row_count + row_count // 2, padded_size, np.int16).ravel()
    values = _thread_state.src_table_buffer[:size].reshape(row_count, padded_size)
    return QuantisedFactors(values, np.empty(row_count, np.float32))


class _BlockSolver:
    """Solves the rows of one dst block.

    The normal equations of a skewed row are appended to the src table as k + 1 synthetic factors: k whose Gram matrix
    is the equations' matrix, and the right-hand side. The solvers then treat it as a regular row.
    """

    def __init__(self, plan: HalfStepPlan, index: BlockIndex) -> None:
        self._plan = plan
        self._index = index
        self._skewed_rows = np.unique(np.concatenate(index.skewed_rows_by_block))
        self._synthetic_offset = index.src_offsets[-1]
        synthetic_count = len(self._skewed_rows) * (plan.padded_size + 1)
        self._src_table = _allocate_src_table(self._synthetic_offset + synthetic_count, plan.padded_size)
        self._partial_equations: list[PartialNormalEquations] = []
        self._priors: list[Priors] = []

    def solve_chunks(self, block: int, messages: Iterator[Message]) -> Iterator[SolvedChunk]:
        plan, objective = self._plan, self._plan.objective
        row_reg = objective.compute_reg_scale(self._index.entry_counts, plan.src_row_count) * np.float32(objective.reg)
        self._receive_factors(send_factors(plan, True, block, messages))
        state = _read_state(len(row_reg) if plan.initial_vector is None else 0, plan.padded_size, None, messages)
        chunks = self._receive_factors(messages)
        self._store_synthetic_factors()
        priors = None
        if self._priors:
            priors = align_priors(self._index.ids, len(row_reg), self._priors[0].sums.values.shape[1], self._priors)
            self._priors.clear()
        for chunk in chunks:
            row_count = len(chunk.indptr) - 1
            rows = slice(chunk.first_row, chunk.first_row + row_count)
            if plan.initial_vector is None:
                factors = state.take_rows(rows).dequantise()
            else:
                factors = np.tile(plan.initial_vector, (row_count, 1))
            if plan.dst_transform is not None:
                factors = factors @ plan.dst_transform
            if plan.constant_column is not None:
                factors[:, plan.constant_column] = 1
            weights, targets = objective.compute_weights_and_targets(chunk.data)
            entries = WeightedRows(chunk.indptr, chunk.indices, weights, targets, row_reg[rows])
            entries = self._insert_synthetic_entries(entries, rows)
            if priors:
                yield SolvedChunk(rows, factors, self._solve_with_priors(entries, priors, rows, factors))
            else:
                yield SolvedChunk(rows, factors, plan.solve_rows(entries, self._src_table, factors))

    def _solve_with_priors(self, entries: WeightedRows, priors: Priors, rows: slice, factors: Array) -> float:
        """The result omits the priors' terms, because the penalty is computed once all users have been solved."""
        transform, weights = self._plan.prior_transform, priors.weights[rows]
        assert transform is not None
        sums = priors.sums.take_rows(rows).dequantise()
        sums = sums @ transform[: sums.shape[1]]
        entries = entries._replace(row_reg=entries.row_reg + weights, linear_terms=sums)
        objective_value = self._plan.solve_rows(entries, self._src_table, factors)
        latent_factors = factors[:, : np.count_nonzero(transform.any(axis=0))]
        squared_norms = np.einsum("ij,ij->i", latent_factors, latent_factors)
        return objective_value - float(weights @ squared_norms) + 2 * float(np.vdot(factors, sums))

    def _receive_factors(self, messages: Iterator[Message]) -> Iterable[InBlockChunk]:
        """Store the leading FACTORS and PRIORS messages, and return the `InBlockChunk`s that follow them."""
        payloads = (message.payload for message in messages)
        for payload in payloads:
            if isinstance(payload, InBlockChunk):
                return chain([payload], payloads)
            if isinstance(payload, PartialNormalEquations):
                self._partial_equations.append(payload)
            elif isinstance(payload, Priors):
                self._priors.append(payload)
            else:
                first_row = self._index.src_offsets[payload.source_block] + payload.first_row
                self._src_table.set_rows(first_row, payload.factors)
        return []

    def _store_synthetic_factors(self) -> None:
        padded_size = self._plan.padded_size
        equations = np.zeros((len(self._skewed_rows), padded_size + 1, padded_size))
        for source_block, partial_sums in sorted(self._partial_equations, key=lambda payload: payload.source_block):
            equations[np.searchsorted(self._skewed_rows, self._index.skewed_rows_by_block[source_block])] += (
                partial_sums
            )
        for position, row_equations in enumerate(equations):
            factors = np.vstack([decompose_gram(row_equations[:-1]), row_equations[-1]]).astype(np.float32, order="C")
            self._src_table.set_rows(self._synthetic_offset + position * len(factors), quantise(factors))

    def _insert_synthetic_entries(self, entries: WeightedRows, rows: slice) -> WeightedRows:
        start, stop = np.searchsorted(self._skewed_rows, [rows.start, rows.stop])
        if start == stop:
            return entries
        entries_per_row = self._plan.padded_size + 1
        skewed_rows = self._skewed_rows[start:stop] - rows.start
        positions = np.repeat(entries.indptr[skewed_rows + 1], entries_per_row)
        synthetic_indices = self._synthetic_offset + np.arange(start * entries_per_row, stop * entries_per_row)
        is_right_hand_side = np.tile(np.arange(entries_per_row) == entries_per_row - 1, len(skewed_rows))
        return WeightedRows(
            indptr=entries.indptr + entries_per_row * np.searchsorted(skewed_rows, np.arange(len(entries.indptr))),
            indices=np.insert(entries.indices, positions, synthetic_indices),
            weights=np.insert(entries.weights, positions, ~is_right_hand_side),
            targets=np.insert(entries.targets, positions, is_right_hand_side),
            row_reg=entries.row_reg,
        )
