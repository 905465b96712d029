"""The training loop of every alternating factorisation, over any `BlockDataset`.

The driver handles only k x k matrices. A change of basis never rewrites the cached factors: each side has a pending
transform, which the blocks apply when they next dequantise their state.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cfspark.engine.base import BlockDataset, Message, MessageType, Task, sum_partitions
from cfspark.factorisation import half_step
from cfspark.factorisation.blocks import MatrixBlocks, Side
from cfspark.factorisation.defaults import Hyperparameters
from cfspark.factorisation.half_step import BlockStats, HalfStepPlan
from cfspark.factorisation.initialisation import compute_cross_gram, initialise_factors
from cfspark.factorisation.links import LinkBlocks, LinkedVectors, compute_priors
from cfspark.kernels import Array
from cfspark.kernels.basis import compute_balancing_transforms, solve_procrustes
from cfspark.kernels.solve import DiagonalTerms, solve_cg, solve_multiplicative, solve_nonnegative
from cfspark.kernels.vector import get_padded_size

RELAXATION = 1.4  # The over-relaxation of each update, from the second iteration on.
FINAL_MAX_STEPS = 200  # An upper limit; the solvers stop when a row has converged.
CHECKPOINT_INTERVAL = 5  # In iterations.


class FactorBlocks(NamedTuple):
    """Trained factors: ROWS messages with tables of (id, factors), their loss and their Gram matrices.

    `linked` is the output of `links.infer_linked_vectors`, if the users have links.
    """

    users: BlockDataset
    items: BlockDataset
    loss: float
    user_gram: Array
    item_gram: Array
    linked: BlockDataset | None = None


@dataclass
class _SideState:
    """The driver's state of one side. The current factors are those in `output` times `pending_transform`."""

    blocks: Side
    row_count: int
    constant_column: int | None
    stats: BlockStats
    pending_transform: Array
    output: BlockDataset | None = None  # The cached messages of the side's latest half-step.
    priors: LinkedVectors | None = None  # In the basis of `output`.

    def get_factors(self) -> BlockDataset:
        assert self.output is not None
        return self.output.filter_by_type(MessageType.STATE)

    def compute_gram(self) -> Array:
        return self.pending_transform.T @ self.stats.gram @ self.pending_transform

    def compute_weighted_gram(self) -> Array:
        return self.pending_transform.T @ self.stats.weighted_gram @ self.pending_transform

    def compute_link_gram(self) -> Array:
        """Return the matrix whose trace, over the latent columns, is the penalty of the links."""
        assert self.priors is not None
        return self.pending_transform.T @ self.priors.penalty_gram @ self.pending_transform

    def replace_priors(self, priors: LinkedVectors | None) -> None:
        if self.priors:
            self.priors.output.unpersist()
        self.priors = priors

    def append_transform(self, columns: Array, transform: Array) -> None:
        self.pending_transform[:, columns] = self.pending_transform[:, columns] @ transform

    def replace_output(self, output: BlockDataset) -> None:
        """Compute the persisted dataset `output`, and then free its predecessor."""
        self.stats = BlockStats(*sum_partitions(output.filter_by_type(MessageType.RESULT)))
        self.pending_transform = np.eye(len(self.pending_transform))
        if self.output:
            self.output.unpersist()
        self.output = output


class AlsTrainer:
    """Alternates between solving the users and the items. Call `unpersist` when it is no longer needed.

    Args:
        blocks: The training matrix.
        params: The resolved hyperparameters.
        initial_factors: Tables of item (id, factors) for a warm start, in their item blocks.
        fixed_item_gram: For a fold-in, the Gram matrix of the trained model to which `initial_factors` belong. They
            are then used without noise.
        links: The users' friends and attributes.
    """

    def __init__(
        self,
        blocks: MatrixBlocks,
        params: Hyperparameters,
        initial_factors: BlockDataset | None = None,
        fixed_item_gram: Array | None = None,
        links: LinkBlocks | None = None,
    ) -> None:
        self.zero_loss = params.compute_zero_loss(blocks)
        self._params = params
        self._links = links if params.rank else None
        self._initial_factors = initial_factors
        self._iteration_count = 0
        self._padded_size = get_padded_size(params.vector_size)
        self._latent_mask = np.arange(self._padded_size) < params.rank
        self._latent_submatrix = np.ix_(self._latent_mask, self._latent_mask)
        self._users = self._create_state(blocks.users, blocks.stats.user_count, params.rank + 1)
        self._items = self._create_state(blocks.items, blocks.stats.item_count, params.rank)
        inputs = blocks.items.block_indexes
        if initial_factors:
            inputs = inputs.concat_partitions(initial_factors)
        task = partial(initialise_factors, params, blocks.stats, fixed_item_gram is None)
        self._items.replace_output(inputs.map_partitions(task).persist())
        if fixed_item_gram is not None:
            self._items.stats.gram[: params.vector_size, : params.vector_size] = fixed_item_gram

    def run_iteration(self) -> float:
        """Solve the users and then the items, and return the loss."""
        self._iteration_count += 1
        self._run_half_step(self._users, self._items)
        return self._run_half_step(self._items, self._users)

    def set_priors(self, user_factors: BlockDataset) -> None:
        """For a fold-in, pull the users towards the trained `user_factors`, which are in their user blocks."""
        if self._links:
            weights = self._params.get_link_weights(self._params.vector_size)
            self._users.replace_priors(compute_priors(self._links, user_factors, weights))

    def export_factors(self) -> FactorBlocks:
        """Solve the users to convergence, so that each user vector equals its fold-in, and return both sides.

        The returned datasets are persisted, and the caller unpersists them. The loss omits the penalty of the links.
        """
        users, items, vector_size = self._users, self._items, self._params.vector_size
        plan = self._plan_half_step(users, items, FINAL_MAX_STEPS, relaxation=1)
        output_transform = self._compute_output_transform()[:, :vector_size]
        item_shift = np.zeros(vector_size, np.float32)
        item_shift[-1] = self._params.objective.mean
        item_transform = (items.pending_transform @ output_transform).astype(np.float32)
        item_inputs = items.blocks.block_indexes.concat_partitions(items.get_factors())
        item_tables = item_inputs.map_partitions(partial(half_step.export_state, item_transform, item_shift)).persist()
        task = partial(half_step.run_final_half_step, plan, output_transform.astype(np.float32))
        user_tables, shuffles = self._build_half_step(users, items, plan, task)
        # `item_tables` contains no results, but reading it in the same job fills its cache.
        results = user_tables.concat_partitions(item_tables).filter_by_type(MessageType.RESULT)
        objective_value, user_gram = sum_partitions(results)
        for shuffle in shuffles:
            shuffle.unpersist()
        item_gram = output_transform.T @ items.compute_gram() @ output_transform
        return FactorBlocks(user_tables, item_tables, self._compute_loss(objective_value, items), user_gram, item_gram)

    def unpersist(self) -> None:
        """Free the cached state of both sides."""
        for side in (self._users, self._items):
            side.replace_priors(None)
            if side.output:
                side.output.unpersist()

    def _create_state(self, blocks: Side, row_count: int, constant_column: int) -> _SideState:
        gram, weighted_gram = np.zeros((2, self._padded_size, self._padded_size))
        return _SideState(
            blocks=blocks,
            row_count=row_count,
            constant_column=constant_column if self._params.biased else None,
            stats=BlockStats(gram, weighted_gram, 0),
            pending_transform=np.eye(self._padded_size),
        )

    def _run_half_step(self, dst: _SideState, src: _SideState) -> float:
        max_steps = self._params.settings.cg_steps
        if dst.output is None and self._initial_factors:
            max_steps *= 3  # The users start at zero, and inexact users would degrade the warm-started items.
        # Linked users are solved against each other's previous vectors, which over-relaxation can make diverge.
        is_relaxed = self._iteration_count > 1 and not dst.priors
        plan = self._plan_half_step(dst, src, max_steps, RELAXATION if is_relaxed else 1)
        output, shuffles = self._build_half_step(dst, src, plan, partial(half_step.run_half_step, plan))
        dst.replace_output(output)
        for shuffle in shuffles:
            shuffle.unpersist()
        loss = self._compute_loss(dst.stats.objective_value, src)
        if self._links and dst is self._users:
            vectors = dst.blocks.block_indexes.concat_partitions(dst.get_factors())
            dst.replace_priors(compute_priors(self._links, vectors, self._params.get_link_weights(self._padded_size)))
        if self._links:
            loss += self._users.compute_link_gram().diagonal() @ self._latent_mask
        if self._params.rank and not self._params.nonnegative:
            self._balance_sides(dst, src)
        return loss

    def _balance_sides(self, dst: _SideState, src: _SideState) -> None:
        """Change the basis to the one with the lowest penalty. The links' has no minimum unless λ is positive."""
        reg, grams = self._params.objective.reg, []
        if self._links and not reg:
            return
        for side in (dst, src):
            gram = side.compute_weighted_gram() + (side.compute_link_gram() / reg if side.priors else 0)
            grams.append(gram[self._latent_submatrix])
        for side, transform in zip((dst, src), compute_balancing_transforms(*grams), strict=True):
            side.append_transform(self._latent_mask, transform)

    def _build_half_step(
        self, dst: _SideState, src: _SideState, plan: HalfStepPlan, task: Task[Message]
    ) -> tuple[BlockDataset, list[BlockDataset]]:
        """Return the persisted output of `task`, and the shuffles to unpersist once it has been computed."""
        num_blocks = dst.blocks.block_indexes.num_partitions
        checkpoint = self._iteration_count % CHECKPOINT_INTERVAL == 0
        states = [side.get_factors() for side in (src, dst) if side.output]
        remote_factors = []
        if num_blocks > 1:
            senders = src.blocks.block_indexes.concat_partitions(states[0])
            remote_factors = [senders.map_partitions(partial(half_step.send_factors, plan, False)).shuffle(num_blocks)]
        shuffles = list(remote_factors)
        priors = [dst.priors.output.filter_by_type(MessageType.PRIORS)] if dst.priors else []
        if checkpoint:
            # A serialised task includes its lineage back to the nearest shuffle, so this bounds the task size.
            states = [state.shuffle(num_blocks) for state in states]
            priors = [dataset.shuffle(num_blocks) for dataset in priors]
            shuffles += states + priors
        inputs = dst.blocks.block_indexes.concat_partitions(
            src.blocks.block_indexes, *states, *remote_factors, *priors, dst.blocks.in_blocks
        )
        return inputs.map_partitions(task).persist(checkpoint=checkpoint), shuffles

    def _plan_half_step(self, dst: _SideState, src: _SideState, max_steps: int, relaxation: float) -> HalfStepPlan:
        if self._params.nonnegative:
            plan = self._plan_nonnegative_half_step(dst, src, max_steps)
        else:
            plan = self._plan_unconstrained_half_step(dst, src, max_steps, relaxation)
        if not dst.priors:
            return plan
        return replace(plan, prior_transform=(dst.pending_transform * self._latent_mask).astype(np.float32))

    def _plan_unconstrained_half_step(
        self, dst: _SideState, src: _SideState, max_steps: int, relaxation: float
    ) -> HalfStepPlan:
        objective, latent_mask, bias_mask = self._params.objective, self._latent_mask, self._get_bias_mask(dst)
        # In the eigenbasis of the src Gram matrix, the term that all rows share is diagonal.
        _, rotation = np.linalg.eigh(src.compute_gram()[self._latent_submatrix])
        for side in (dst, src):
            side.append_transform(latent_mask, rotation)
        eigenvalues = src.compute_gram().diagonal()
        # Smaller eigenvalues are rounding error.
        eigenvalues = np.maximum(eigenvalues, 1e-6 * eigenvalues[latent_mask].max(initial=0))
        shared_diagonal = objective.bias_reg * bias_mask
        if objective.kind != "ratings":
            shared_diagonal = eigenvalues + shared_diagonal
        diagonals = DiagonalTerms(
            shared_diagonal=shared_diagonal,
            reg_mask=latent_mask,
            mean_squares=eigenvalues / src.row_count,
            trainable_mask=latent_mask if self._params.settings.method == "mean" else latent_mask | bias_mask,
        )
        return HalfStepPlan(
            objective=objective,
            solve_rows=partial(solve_cg, diagonals=diagonals, max_steps=max_steps, relaxation=relaxation),
            padded_size=self._padded_size,
            src_row_count=src.row_count,
            src_transform=src.pending_transform.astype(np.float32),
            dst_transform=dst.pending_transform.astype(np.float32) if dst.output else None,
            initial_vector=None if dst.output else np.zeros(self._padded_size, np.float32),
            constant_column=dst.constant_column,
        )

    def _plan_nonnegative_half_step(self, dst: _SideState, src: _SideState, max_steps: int) -> HalfStepPlan:
        objective = self._params.objective
        shared_matrix = np.zeros_like(src.stats.gram) if objective.kind == "ratings" else src.compute_gram()
        if objective.kind == "counts":
            solve_rows = partial(solve_multiplicative, shared_matrix=shared_matrix, max_steps=2 * max_steps)
        else:
            solve_rows = partial(solve_nonnegative, shared_matrix=shared_matrix, max_steps=4 * max_steps)
        initial_vector = None if dst.output else self._latent_mask.astype(np.float32)
        return HalfStepPlan(objective, solve_rows, self._padded_size, src.row_count, initial_vector=initial_vector)

    def _get_bias_mask(self, side: _SideState) -> Array:
        columns = np.arange(self._padded_size)
        return ~self._latent_mask & (columns < self._params.vector_size) & (columns != side.constant_column)

    def _compute_loss(self, dst_objective_value: float, src: _SideState) -> float:
        objective = self._params.objective
        src_penalty = objective.reg * src.compute_weighted_gram().diagonal() @ self._latent_mask
        src_penalty += objective.bias_reg * src.compute_gram().diagonal() @ self._get_bias_mask(src)
        return float(self.zero_loss + dst_objective_value + src_penalty)

    def _compute_output_transform(self) -> Array:
        """Return the rotation towards the initial factors, which keeps vectors comparable between runs."""
        items, params = self._items, self._params
        if not self._iteration_count:
            return items.pending_transform.T
        transform = np.eye(self._padded_size)
        if self._initial_factors and params.rank and not params.nonnegative:
            inputs = items.blocks.block_indexes.concat_partitions(self._initial_factors, items.get_factors())
            (cross_gram,) = sum_partitions(inputs.map_partitions(partial(compute_cross_gram, params)))
            latent = self._latent_submatrix
            transform[latent] = solve_procrustes((items.pending_transform.T @ cross_gram)[latent])
        return transform
