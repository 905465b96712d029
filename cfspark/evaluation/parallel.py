"""Runs one trial per Spark task, when the data fits in one. Each task builds its blocks once and keeps them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cfspark.config import Config
from cfspark.engine.base import Message, MessageType
from cfspark.engine.partitioning import broadcast_rows
from cfspark.evaluation.evaluator import ModelScores, PreparedSplit, score_recommender
from cfspark.evaluation.metrics import TopNEvaluator
from cfspark.factorisation.blocks import MatrixBlocks, collect_user_matrix
from cfspark.factorisation.local import build_local_blocks, fit_local_factors
from cfspark.factorisation.records import build_factor_record
from cfspark.kernels.arrays import lookup_indices
from cfspark.kernels.similarity import normalise_items
from cfspark.models.neighbours import centre_and_transpose, find_nearest_items, resolve_neighbour_defaults
from cfspark.ranking.recommender import Recommender
from cfspark.ranking.sources import group_neighbours
from cfspark.schemas.base import Record
from cfspark.schemas.experiments import TrialMetrics

MAX_ERROR_LENGTH = 300


class SharedTrialData(NamedTuple):
    """What all trials on a split share besides the interactions. It does not grow with the number of users."""

    evaluator: TopNEvaluator
    tables: dict[str, pa.Table]
    records: dict[str, Record]

    @classmethod
    def from_split(cls, prepared: PreparedSplit) -> SharedTrialData:
        tables = {name: table.toArrow() for name, table in prepared.ranking.tables.items()}
        return cls(prepared.evaluator, tables | {"catalogue": prepared.catalogue}, dict(prepared.ranking.records))


@dataclass(frozen=True)
class LocalTrialData:
    """A split's data in one process. A trial refits only the factors and the neighbours."""

    shared: SharedTrialData
    blocks: MatrixBlocks
    histories: pa.Table  # the test users' interactions

    @classmethod
    def from_interactions(cls, shared: SharedTrialData, interactions: pa.Table) -> LocalTrialData:
        test_users = pa.array(shared.evaluator.history_counts.index.tolist(), interactions["user"].type)
        blocks = build_local_blocks(interactions.select(["user", "item", "value"]).drop_null(), ratings=False)
        return cls(shared, blocks, interactions.filter(pc.is_in(interactions["user"], test_users)))

    def score_model(self, config: Config) -> ModelScores:
        """Fit and score the model of `config`, as `PreparedSplit.score_model` does."""
        factors = fit_local_factors(self.blocks, config.model, ratings=False)
        tables = self.shared.tables | {"item_factors": factors.items}
        if config.lists.blend:
            tables["neighbours"] = self._fit_neighbours(config, factors.items["id"].combine_chunks())
        records = self.shared.records | {"factors": build_factor_record(factors.summary)}
        recommender = Recommender(config.lists.copy_with(n=self.shared.evaluator.k, explain=0), tables, records)
        scores = score_recommender(recommender, self.shared.evaluator, self.histories, factors.users)
        return ModelScores(scores, factors.summary)

    def _fit_neighbours(self, config: Config, item_ids: pa.Array) -> pa.Table:
        settings = resolve_neighbour_defaults(config.neighbours, False)
        matrix = collect_user_matrix(self.blocks)
        items = normalise_items(centre_and_transpose(matrix, settings), settings.centre or "none", matrix.shape[0])
        catalogue = self.shared.tables["catalogue"]
        is_eligible = catalogue["eligible"].to_numpy()[lookup_indices(item_ids, catalogue["item"].combine_chunks())]
        tables = [
            pa.table(
                {
                    "item": item_ids.take(rows[top_k.row_indices]),
                    "neighbour": item_ids.take(top_k.items),
                    "similarity": top_k.scores,
                }
            )
            for rows, top_k, _ in find_nearest_items(items, items, np.arange(len(item_ids)), is_eligible, settings)
        ]
        return group_neighbours(pa.concat_tables(tables))


class ParallelTrialRunner:
    """Holds a copy of the `prepared` split in each of `parallelism` partitions."""

    def __init__(self, prepared: PreparedSplit, parallelism: int) -> None:
        self._interactions = broadcast_rows(prepared.dataset.interactions, MessageType.ROWS, parallelism)
        build = partial(_build_trial_data, SharedTrialData.from_split(prepared))
        self._trial_data = self._interactions.map_partitions(build).persist()

    def run_trials(self, configs: list[Config]) -> list[TrialMetrics]:
        """Run one trial for each of at most `parallelism` configs."""
        settings = [config.model_dump(exclude_unset=True) for config in configs]
        return self._trial_data.map_partitions(partial(_run_partition_trial, settings)).collect()

    def close(self) -> None:
        """Free the cached copies."""
        self._interactions.unpersist()
        self._trial_data.unpersist()


def run_trial(score_model: Callable[[Config], ModelScores], config: Config) -> TrialMetrics:
    """Return the metrics of `config`. An exception is recorded in `error`, so that the other trials continue."""
    start_time = time.perf_counter()
    try:
        result = score_model(config)
    except Exception as error:
        return TrialMetrics(error=f"{type(error).__name__}: {error}".splitlines()[0][:MAX_ERROR_LENGTH])
    return TrialMetrics(
        scores=result.model.scores,
        losses=result.summary.losses,
        resolved_values=result.summary.params.resolved_values,
        seconds=time.perf_counter() - start_time,
    )


def _build_trial_data(shared: SharedTrialData, partition: int, messages: Iterator[Message]) -> Iterator[Message]:
    interactions = pa.concat_tables(message.payload for message in messages)
    yield Message(MessageType.ROWS, partition, LocalTrialData.from_interactions(shared, interactions))


def _run_partition_trial(
    settings: list[dict[str, Any]], partition: int, messages: Iterator[Message]
) -> Iterator[Message]:
    if partition < len(settings):
        config = Config.model_validate(settings[partition])
        yield Message(MessageType.RESULT, partition, run_trial(next(messages).payload.score_model, config))
