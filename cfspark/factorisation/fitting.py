"""Trains factors from matrix blocks. The same code runs on a cluster and inside one task."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cfspark.config import Model
from cfspark.engine.base import BlockDataset, MessageType
from cfspark.factorisation.als import AlsTrainer, FactorBlocks
from cfspark.factorisation.blocks import MatrixBlocks, MatrixStats
from cfspark.factorisation.defaults import Hyperparameters, resolve_hyperparameters
from cfspark.factorisation.links import LinkBlocks, infer_linked_vectors
from cfspark.factorisation.sgd import train_sgd
from cfspark.kernels import Array

type ProgressCallback = Callable[[int, float], None]


@dataclass(frozen=True)
class TrainingSummary:
    """The driver-side part of a trained model. With the item factors, it is all that a fold-in needs.

    Attributes:
        params: The resolved hyperparameters.
        stats: The statistics of the training matrix.
        losses: The loss after each iteration.
        loss: The loss of the stored factors.
        user_gram: X'X of the stored user factors.
        item_gram: Y'Y of the stored item factors.
    """

    params: Hyperparameters
    stats: MatrixStats
    losses: list[float]
    loss: float
    user_gram: Array
    item_gram: Array


def fit_factors(
    settings: Model,
    ratings: bool,
    blocks: MatrixBlocks,
    initial_factors: BlockDataset | None = None,
    progress: ProgressCallback | None = None,
    links: LinkBlocks | None = None,
) -> tuple[FactorBlocks, TrainingSummary]:
    """Train a factor model until it converges or reaches its iteration limit.

    Args:
        settings: The model settings.
        ratings: Whether the values are explicit ratings.
        blocks: The training matrix; SGD requires one block.
        initial_factors: Tables of item (id, factors) for a warm start, in their item blocks. SGD ignores them.
        progress: Called with the number and the loss of each iteration, except for SGD.
        links: The users' friends and attributes. SGD uses them only for users without ratings.
    Returns: The factors of both sides, and the summary.
    Raises: InputError, if `settings.method` does not support the values, or SGD diverges.
    """
    params = resolve_hyperparameters(settings, ratings, blocks.stats, links.stats if links else None)
    if blocks.attribute_totals[0]:
        objective = replace(params.objective, item_attribute_weight=settings.item_attribute_weight or 0)
        params = replace(params, objective=objective)
    if settings.method == "sgd":
        factors, losses = train_sgd(blocks, params)
    else:
        trainer, losses = AlsTrainer(blocks, params, initial_factors, links=links), []
        try:
            while len(losses) < params.iterations and not _has_converged(losses, trainer.zero_loss, settings.tolerance):
                losses.append(trainer.run_iteration())
                if progress:
                    progress(len(losses), losses[-1])
            factors = trainer.export_factors()
        finally:
            trainer.unpersist()
    if links:
        vectors = factors.users.filter_by_type(MessageType.ROWS)
        linked, gram = infer_linked_vectors(links, vectors, params.get_link_weights(params.vector_size))
        penalty = 0 if settings.method == "sgd" else gram.diagonal()[: params.rank].sum()
        factors = factors._replace(loss=factors.loss + float(penalty), linked=linked)
    return factors, TrainingSummary(params, blocks.stats, losses, factors.loss, factors.user_gram, factors.item_gram)


def _has_converged(losses: list[float], zero_loss: float, tolerance: float) -> bool:
    # The tolerance is relative to the total decrease, because on sparse data most of the loss is irreducible.
    return len(losses) > 1 and abs(losses[-2] - losses[-1]) < tolerance * (zero_loss - losses[-1])
