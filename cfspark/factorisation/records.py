"""A `TrainingSummary` to and from its stored records."""

from dataclasses import asdict

import numpy as np

from cfspark.config import Model
from cfspark.factorisation.blocks import MatrixStats
from cfspark.factorisation.defaults import Hyperparameters
from cfspark.factorisation.fitting import TrainingSummary
from cfspark.kernels.objective import Objective
from cfspark.schemas.models import FactorRecord, MatrixStatsRecord, ObjectiveRecord, TrainingRecord


def build_factor_record(summary: TrainingSummary) -> FactorRecord:
    """Return the record with which a `Recommender` uses the factors of `summary`."""
    params = summary.params
    return FactorRecord(
        settings=params.settings.model_dump(exclude_unset=True),
        objective=ObjectiveRecord(**asdict(params.objective)),
        rank=params.rank,
        biased=params.biased,
        stats=MatrixStatsRecord(**asdict(summary.stats)),
        item_gram=summary.item_gram.tolist(),
    )


def build_training_record(summary: TrainingSummary) -> TrainingRecord:
    """Return the fields of `summary` that `build_factor_record` omits."""
    return TrainingRecord(losses=summary.losses, loss=summary.loss, user_gram=summary.user_gram.tolist())


def restore_summary(record: FactorRecord, training: TrainingRecord) -> TrainingSummary:
    """Return the summary from which `record` and `training` were built."""
    objective = Objective(**record.objective.model_dump(by_alias=False))
    params = Hyperparameters(Model(**record.settings), objective, record.rank, record.biased)
    stats = MatrixStats(**record.stats.model_dump(by_alias=False))
    user_gram, item_gram = np.array(training.user_gram), np.array(record.item_gram)
    return TrainingSummary(params, stats, training.losses, training.loss, user_gram, item_gram)
