"""Hyperparameter search: trials on a validation split, then the best and the current config on a test split."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pyspark.sql import DataFrame
lazy import optuna

from cfspark.config import Config
from cfspark.data.dataset import build_timeline
from cfspark.data.side_information import SideInformation
from cfspark.data.splits import Split, split_events
from cfspark.engine.rdd import count_cores
from cfspark.errors import InputError
from cfspark.evaluation.evaluator import EvaluationResult, PreparedSplit
from cfspark.evaluation.metrics import PairedDifference, Scores, compute_paired_difference
from cfspark.evaluation.parallel import ParallelTrialRunner, run_trial
from cfspark.evaluation.search_space import (
    SearchSpace,
    build_distribution,
    build_factor_space,
    build_half_life_space,
    is_at_boundary,
    validate_grid,
)
from cfspark.factorisation.defaults import get_max_rank
from cfspark.models.block_fitting import estimate_task_bytes
from cfspark.schemas.experiments import TrialMetrics, TrialResult

PRUNING_ITERATIONS = 3  # after which Optuna may prune a trial
DATA_LIST_KEYS = {"exclude", "blocked", "ranker_max_events"}  # the keys of `[lists]` that a `PreparedSplit` fixes


@dataclass(frozen=True)
class SweepResult:
    """The result of `sweep`.

    Attributes:
        metric: The metric that was optimised.
        results: All trials.
        best: The trial with the best validation value.
        config: The current config with the settings of `best`.
        params_at_boundary: The keys whose best value is at an end of its range.
        confirmed: The scores of `config` and the baselines on the test split.
        current: The scores of the current config on the test split.
        difference: The per-user metric of `config` minus that of the current config.
    """

    metric: str
    results: list[TrialResult]
    best: TrialResult
    config: Config
    params_at_boundary: list[str]
    confirmed: EvaluationResult
    current: Scores
    difference: PairedDifference

    @property
    def improves(self) -> bool:
        """Whether `config` beats the current config by more than the 95% interval of their difference."""
        return _get_sign(self.metric) * self.difference.mean > self.difference.error


def sweep(
    events: DataFrame,
    config: Config | None = None,
    *,
    items: DataFrame | None = None,
    users: DataFrame | None = None,
    friends: DataFrame | None = None,
    until: datetime | None = None,
    finished: Sequence[TrialResult] = (),
    on_result: Callable[[TrialResult], None] = lambda _: None,
) -> SweepResult:
    """Search the settings of `config.sweep`, and compare the best with `config` on a test split.

    Args:
        events: Rows of (user, item[, value][, time][, type]).
        config: The current config, with the search space and the split.
        items: Rows of (item[, available][, group][, attributes]).
        users: Rows of (user, attributes).
        friends: Rows of (user, friend).
        until: Later events are ignored. By default, the current time.
        finished: Results of an interrupted sweep, which are not repeated.
        on_result: Called with each new result.

    Raises:
        InputError: If the grid is invalid, or every trial fails.
    """
    config = config or Config()
    side = SideInformation(items, users, friends)
    validate_grid(config, side)
    # With folds, the other folds' test pairs are the first fold's training pairs, so only the first is untouched.
    test_split = split_events(events, config.evaluation, until or datetime.now(UTC), config.timezone)[0]
    validation_settings = config.evaluation.copy_with(cutoff=None)
    validation_split = split_events(test_split.train, validation_settings, test_split.until, config.timezone, salt=1)[0]
    with closing(_Search(validation_split, config, side, list(finished), on_result)) as search:
        space = config.sweep.grid or search.build_default_space()
        if config.sweep.trials:
            search.run_tpe_search(space, config.sweep.trials)
        else:
            search.run_grid_search(space)
    completed = [result for result in search.results if result.is_complete]
    if not completed:
        raise InputError(f"Every trial failed. The first error: {search.results[0].metrics.error}")
    best = max(completed, key=lambda result: _get_sign(search.metric) * (result.value or 0))

    best_config = config.override(best.params)
    if not best_config.ratings and best_config.model.alpha is None:
        # Lambda was tuned for this alpha, which more data would otherwise change.
        best_config = best_config.override({"model.alpha": float(f"{best.metrics.resolved_values['model.alpha']:.3g}")})
    with closing(PreparedSplit(test_split, best_config, side)) as prepared:
        confirmed, best_scores = prepared.evaluate_systems()
    with closing(PreparedSplit(test_split, config, side)) as prepared:
        current_scores = prepared.score_model(config).model
    return SweepResult(
        search.metric,
        search.results,
        best,
        best_config,
        [key for key, values in space.items() if is_at_boundary(config, key, best.params[key], values)],
        confirmed,
        current_scores.scores,
        compute_paired_difference(best_scores.user_metrics[search.metric], current_scores.user_metrics[search.metric]),
    )


class _Search:
    """Runs trials on `split`, and appends them to `results`."""

    def __init__(
        self,
        split: Split,
        config: Config,
        side: SideInformation,
        results: list[TrialResult],
        on_result: Callable[[TrialResult], None],
    ) -> None:
        self.results = results
        self.metric = "rmse" if config.ratings else config.sweep.metric
        self._split, self._config, self._side, self._on_result = split, config, side, on_result
        self._parallelism = count_cores(split.train.sparkSession)
        self._resources = ExitStack()
        self._prepared: PreparedSplit | None = None
        self._runner: ParallelTrialRunner | None = None

    def build_default_space(self) -> SearchSpace:
        config = self._config
        if config.knn:
            return {"knn.k": [20, 40, 80], "knn.shrinkage": [25, 100, 400]}
        half_lives = build_half_life_space(
            config, build_timeline(self._split.train, self._split.until, config.timezone)
        )
        if config.model.method == "nmf" and not config.ratings:
            return {"model.rank": [8, 16, 32, 64]} | half_lives
        (untrained,) = self._run_trials([{"model.iterations": 0}])
        if untrained.error:
            raise InputError(untrained.error)
        return build_factor_space(config, untrained.resolved_values) | half_lives

    def run_grid_search(self, space: SearchSpace) -> None:
        grid = [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]
        succeeded = [result.params for result in self.results if not result.metrics.error]
        pending = [params for params in grid if params not in succeeded]
        self.results[:] = [result for result in self.results if result.params not in pending]
        # Trials in one batch should share their prepared data and take about equally long.
        pending.sort(key=lambda params: (self._get_data_key(params), self._config.override(params).model.rank or 0))
        for _, group in itertools.groupby(pending, self._get_data_key):
            for batch in itertools.batched(group, self._parallelism, strict=False):
                for params, metrics in zip(batch, self._run_trials(batch), strict=True):
                    self._add_result(TrialResult(params=params, metrics=metrics, value=self._get_value(metrics)))

    def run_tpe_search(self, space: SearchSpace, trial_count: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(
            direction="maximize" if _get_sign(self.metric) > 0 else "minimize",
            sampler=optuna.samplers.TPESampler(seed=len(self.results), n_startup_trials=5, constant_liar=True),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
        )
        distributions = {key: build_distribution(key, values) for key, values in space.items()}
        for result in self.results:
            reported = {} if result.intermediate_value is None else {PRUNING_ITERATIONS: result.intermediate_value}
            finished_trial = optuna.trial.create_trial(
                state=_get_trial_state(result),
                value=result.value,
                params=result.params,
                distributions=distributions,
                intermediate_values=reported,
            )
            study.add_trial(finished_trial)
        while len(self.results) < trial_count:
            trials = [study.ask(distributions) for _ in range(min(self._parallelism, trial_count - len(self.results)))]
            early_metrics = self._run_trials(
                trial.params | {"model.iterations": PRUNING_ITERATIONS} for trial in trials
            )
            for trial, metrics in zip(trials, early_metrics, strict=True):
                if (value := self._get_value(metrics)) is not None:
                    trial.report(value, PRUNING_ITERATIONS)
            unpruned_trials = [trial for trial in trials if not trial.should_prune()]
            full_metrics = iter(self._run_trials(trial.params for trial in unpruned_trials))
            for trial, early in zip(trials, early_metrics, strict=True):
                metrics = next(full_metrics) if trial in unpruned_trials else early
                result = TrialResult(
                    params=trial.params,
                    metrics=metrics,
                    value=self._get_value(metrics),
                    pruned=trial not in unpruned_trials,
                    intermediate_value=self._get_value(early),
                )
                study.tell(trial, result.value if result.is_complete else None, _get_trial_state(result))
                self._add_result(result)

    def close(self) -> None:
        self._resources.close()

    def _add_result(self, result: TrialResult) -> None:
        self.results.append(result)
        self._on_result(result)

    def _get_value(self, metrics: TrialMetrics) -> float | None:
        return None if metrics.error else metrics.scores["all"][self.metric]

    def _build_data_config(self, params: dict[str, Any]) -> Config:
        """Return the config of the trial's `PreparedSplit`. Trials that differ only in their model share its ranker."""
        config = self._config.override(params)
        lists = config.lists.model_dump(include=DATA_LIST_KEYS)
        lists["ranking"] = "auto" if config.lists.is_time_aware else "factors"
        return self._config.copy_with(events=config.events, lists=lists)

    def _get_data_key(self, params: dict[str, Any]) -> str:
        return json.dumps(self._build_data_config(params).model_dump(include={"events", "lists"}), sort_keys=True)

    def _run_trials(self, trials: Iterable[dict[str, Any]]) -> list[TrialMetrics]:
        metrics = []
        for data_config, group in itertools.groupby(trials, self._build_data_config):
            configs = [self._config.override(params) for params in group]
            if self._prepared is None or self._prepared.config != data_config:
                self._resources.close()
                self._runner = None
                self._prepared = self._resources.enter_context(
                    closing(PreparedSplit(self._split, data_config, self._side))
                )
            if all(_fits_in_one_task(self._prepared, config) for config in configs):
                if self._runner is None:
                    runner = ParallelTrialRunner(self._prepared, self._parallelism)
                    self._runner = self._resources.enter_context(closing(runner))
                metrics += self._runner.run_trials(configs)
            else:
                metrics += [run_trial(self._prepared.score_model, config) for config in configs]
        return metrics


def _fits_in_one_task(prepared: PreparedSplit, config: Config) -> bool:
    if config.ratings or config.compute.blocks or prepared.dataset.side_information.affects_training:
        return False
    task_bytes = estimate_task_bytes(prepared.size, get_max_rank(config.model, prepared.size.pair_count), 1)
    return 2 * task_bytes <= config.compute.memory_mb * 2**20


def _get_sign(metric: str) -> int:
    return -1 if metric == "rmse" else 1


def _get_trial_state(result: TrialResult) -> optuna.trial.TrialState:
    if result.value is None:
        return optuna.trial.TrialState.FAIL
    return optuna.trial.TrialState.PRUNED if result.pruned else optuna.trial.TrialState.COMPLETE
