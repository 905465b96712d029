"""FunkSVD: rating factors by stochastic gradient descent. The algorithm is sequential, so it uses one block."""

import numpy as np

from cfspark.engine.base import LocalBlockDataset
from cfspark.errors import InputError
from cfspark.factorisation.als import FactorBlocks
from cfspark.factorisation.blocks import BlockIndex, MatrixBlocks, collect_user_matrix
from cfspark.factorisation.defaults import Hyperparameters
from cfspark.factorisation.half_step import build_factor_table
from cfspark.kernels import Array
from cfspark.kernels.hashing import generate_uniform
from cfspark.kernels.sgd import Ratings, run_epoch
from cfspark.kernels.vector import allocate_aligned, get_padded_size

N_ITER_NO_CHANGE = 3  # Training stops after this many epochs without a lower validation error.
MIN_VALIDATION_SIZE = 100  # The error on fewer ratings is too noisy to select an epoch.


def train_sgd(blocks: MatrixBlocks, params: Hyperparameters) -> tuple[FactorBlocks, list[float]]:
    """Select the epoch count on a validation sample, then train rating factors on all ratings.

    Args:
        blocks: The rating matrix, in exactly one block.
        params: Supplies the rank, the learning rate, the validation fraction and the maximum epoch count.
    Returns: The factors, and the training loss of each epoch.
    Raises: InputError, if the loss is not finite.
    """
    settings = params.settings
    (user_index,), (item_index,) = blocks.users.block_indexes.collect(), blocks.items.block_indexes.collect()
    ratings = _shuffle_ratings(blocks, params)
    trainable_masks = np.zeros((2, get_padded_size(params.vector_size)), np.float32)
    trainable_masks[:, : params.vector_size] = 1
    if params.biased:
        trainable_masks[0, params.rank + 1] = trainable_masks[1, params.rank] = 0

    def run_epochs(max_epochs: int, validation_size: int) -> tuple[Array, Array, list[float]]:
        """Return both factor matrices and each epoch's validation loss, or its training loss without validation."""
        users = _initialise_factors(user_index, params, settings.seed, trainable_masks[0])
        items = _initialise_factors(item_index, params, settings.seed + 1, trainable_masks[1])
        validation, training = ratings.slice_rows(0, validation_size), ratings.slice_rows(validation_size, None)
        losses: list[float] = []
        for epoch in range(max_epochs):
            learning_rate = settings.learning_rate * settings.learning_decay**epoch
            loss = run_epoch(training, users, items, trainable_masks, learning_rate, params.objective.reg)
            if validation_size:
                loss = run_epoch(validation, users, items, trainable_masks, learning_rate=0, reg=0)
            if not np.isfinite(loss):
                raise InputError(
                    f"The SGD loss is {loss} in epoch {epoch + 1}. "
                    f"Reduce model.learning_rate (currently {settings.learning_rate:g})."
                )
            losses.append(loss)
            if validation_size and epoch - np.argmin(losses) >= N_ITER_NO_CHANGE:
                break
        return users, items, losses

    epoch_count, validation_size = params.iterations, int(settings.holdout * len(ratings.values))
    if validation_size >= MIN_VALIDATION_SIZE and epoch_count:
        epoch_count = int(np.argmin(run_epochs(epoch_count, validation_size)[2])) + 1
    users, items, losses = run_epochs(epoch_count, validation_size=0)
    loss = run_epoch(ratings, users, items, trainable_masks, learning_rate=0, reg=0)
    users, items = users[:, : params.vector_size], items[:, : params.vector_size]
    items[:, -1] += params.objective.mean
    user_tables = LocalBlockDataset([[build_factor_table(0, user_index, 0, users)]])
    item_tables = LocalBlockDataset([[build_factor_table(0, item_index, 0, items)]])
    return FactorBlocks(user_tables, item_tables, loss, users.T @ users, items.T @ items), losses


def _shuffle_ratings(blocks: MatrixBlocks, params: Hyperparameters) -> Ratings:
    """Return the ratings, minus their mean, in a seeded random order."""
    matrix = collect_user_matrix(blocks)
    order = np.random.default_rng(params.settings.seed % 2**64).permutation(matrix.nnz)
    return Ratings(
        users=np.repeat(np.arange(matrix.shape[0], dtype=np.uint32), np.diff(matrix.indptr))[order],
        items=matrix.indices.astype(np.uint32)[order],
        values=matrix.data[order] - np.float32(params.objective.mean),
    )


def _initialise_factors(index: BlockIndex, params: Hyperparameters, seed: int, trainable_mask: Array) -> Array:
    factors = allocate_aligned(len(index.ids), len(trainable_mask))
    factors[:, : params.rank] = (generate_uniform(index.ids, seed, params.rank) - 0.5) * 0.1
    factors[:, : params.vector_size] += 1 - trainable_mask[: params.vector_size]
    return factors
