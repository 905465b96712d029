"""Evaluations and sweeps on a root's events. Results are saved under the root before they are sent to MLflow."""

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.config.overrides import flatten_settings
from cfspark.config.run_date import RunDate
from cfspark.data.side_information import SideInformation, count_ids
from cfspark.engine.jvm import get_file_system
from cfspark.evaluation.evaluator import EvaluationResult, evaluate
from cfspark.evaluation.metrics import ACCURACY_METRICS, EXPOSURE_METRICS, RATING_METRICS, Scores
from cfspark.evaluation.search import SweepResult, sweep
from cfspark.filesystem import resolve_location
from cfspark.ingest.loading import EventSnapshot, preview_events
from cfspark.ingest.pairs import read_pairs
from cfspark.pipeline.side_files import read_side_files, warn_of_unknown_ids
from cfspark.reporting.evaluation import format_sweep, format_trial_params, format_trial_value
from cfspark.reporting.progress import show_progress
from cfspark.schemas.base import compute_digest
from cfspark.schemas.experiments import EvaluationRecord, TrialResult
from cfspark.storage.releases import compute_config_digest, dump_config_without_secrets
from cfspark.storage.table_store import TableStore
from cfspark.tracking import Run, Tracker
lazy from cfspark.reporting.plots import plot_heat_map, plot_loss_curves

log = logging.getLogger(__name__)

SEGMENT_METRICS = "ndcg", "recall"  # logged for the segments other than `all`
MAX_PLOTTED_TRIALS = 24


def run_evaluation(
    store: TableStore, config: Config, run_date: RunDate, tracker: Tracker, lists_path: str | None = None
) -> EvaluationResult:
    """Evaluate `config` on the root's events and any new files, beside the lists in `lists_path`. Write no events."""
    snapshot = preview_events(store, config.sources, config.events, run_date)
    events = snapshot.events
    lists = None
    if lists_path:
        id_types = {name: events.schema[name].dataType for name in ("user", "item")}
        lists = read_pairs(store.spark, lists_path, config.sources, id_types, config.timezone, "rank")
        lists = lists.withColumn("rank", F.col("value").cast("int"))
    with show_progress(store.spark, "evaluate"):
        side = _read_side_files(store, config, events)
        result = evaluate(events, config, **side._asdict(), lists=lists, until=run_date.end_time)
    _save_evaluation(store, run_date, config, result)
    metrics = _flatten_scores(result.scores["model"], result.k)
    for name, scores in result.scores.items():
        if name != "model":
            metrics |= _flatten_scores({"all": scores["all"]}, result.k, f"{name}.")
    run = Run(
        compute_digest([dump_config_without_secrets(config), asdict(result)]),
        f"evaluate {run_date.day}",
        params=_flatten_params(config) | result.resolved_values,
        metrics=metrics,
        tags={"split": result.split, "ranking": result.ranking},
        input_table=_get_input_table(store, snapshot),
    )
    tracker.log_run(run)
    return result


def run_sweep(store: TableStore, config: Config, run_date: RunDate, tracker: Tracker, output: str | None = None) -> str:
    """Run or resume a sweep, write the best trial's config to the root and to `output`, and return a report."""
    snapshot = preview_events(store, config.sources, config.events, run_date)
    settings = config.model_dump(include={"sweep", "evaluation", "knn"})
    past_day = run_date.day if run_date.day < run_date.today else None
    key = compute_digest([compute_config_digest(config), settings, snapshot.digest, past_day])
    input_table = _get_input_table(store, snapshot)
    parent = Run(
        key, f"sweep {run_date.day}", params=flatten_settings(settings), input_table=input_table, status="RUNNING"
    )
    tracker.log_run(parent)
    trials = [TrialResult.model_validate(trial) for trial in store.read_json(f"sweeps/{key}/trials") or []]
    for trial in trials:
        tracker.log_run(_build_trial_run(parent, config, trial))

    def save_trial(trial: TrialResult) -> None:
        trials[:] = [earlier for earlier in trials if not (earlier.params == trial.params and earlier.metrics.error)]
        trials.append(trial)
        store.write_record(f"sweeps/{key}/trials", trials)
        log.info("  %s: %s", format_trial_params(trial), format_trial_value(trial))
        tracker.log_run(_build_trial_run(parent, config, trial))

    try:
        with show_progress(store.spark, f"sweep, resuming after {len(trials)} trials" if trials else "sweep"):
            result = sweep(
                snapshot.events,
                config,
                **_read_side_files(store, config, snapshot.events)._asdict(),
                until=run_date.end_time,
                finished=tuple(trials),
                on_result=save_trial,
            )
    except Exception:
        tracker.log_run(replace(parent, status="FAILED", input_table=None))
        raise

    best_toml = tomli_w.dumps(dump_config_without_secrets(result.config))
    best_path = store.get_path(f"sweeps/{key}/best.toml")
    store.file_system.write_text(best_path, best_toml)
    if output:
        get_file_system(output, lambda: store.spark).write_text(resolve_location(output), best_toml)
    _save_evaluation(store, run_date, result.config, result.confirmed)
    metrics = _flatten_scores(result.confirmed.scores["model"], config.evaluation.k, "test.")
    metrics |= _flatten_scores({"all": result.current["all"]}, config.evaluation.k, "test.current.")
    metrics |= {"test.difference": result.difference.mean, "test.difference_error": result.difference.error}
    tags = {
        "best": format_trial_params(result.best),
        "on_edge": ", ".join(result.params_at_boundary),
        "improves": result.improves,
    }
    write_artifacts = partial(_write_artifacts, result, best_toml)
    tracker.log_run(
        replace(
            parent, status="FINISHED", input_table=None, metrics=metrics, tags=tags, write_artifacts=write_artifacts
        )
    )
    report = format_sweep(result, output or best_path)
    if str(tracker.uri).startswith("sqlite"):
        report += f"\nCompare: mlflow ui --backend-store-uri {tracker.uri}"
    return report


def _read_side_files(store: TableStore, config: Config, events: DataFrame) -> SideInformation:
    side = read_side_files(store, config, events)
    if id_counts := count_ids(side, events):
        log.info("No events: %s", ", ".join(counts.describe_unknown_ids(table) for table, counts in id_counts.items()))
        warn_of_unknown_ids(id_counts)
    return side


def _build_trial_run(parent: Run, config: Config, trial: TrialResult) -> Run:
    metrics = trial.metrics
    status = "KILLED" if trial.pruned else "FINISHED"
    return Run(
        compute_digest([parent.key, trial.params]),
        format_trial_params(trial),
        parent_key=parent.key,
        params=_flatten_params(config.override(trial.params)) | metrics.resolved_values,
        metrics=_flatten_scores(metrics.scores, config.evaluation.k),
        losses=metrics.losses,
        tags={"error": metrics.error} if metrics.error else {},
        input_table=parent.input_table,
        status="FAILED" if metrics.error else status,
        seconds=metrics.seconds,
    )


def _save_evaluation(store: TableStore, run_date: RunDate, config: Config, result: EvaluationResult) -> None:
    """Save `result` where the report of a release with the same settings reads it."""
    record = EvaluationRecord(**asdict(result), day=run_date.day)
    store.write_record(f"evaluations/{compute_config_digest(config)}", record)


def _get_input_table(store: TableStore, snapshot: EventSnapshot) -> tuple[str, int] | None:
    return None if snapshot.table_version is None else (store.get_path("events"), snapshot.table_version)


def _flatten_params(config: Config) -> dict[str, Any]:
    sections = config.model_dump(include={"events", "model", "neighbours", "knn"})
    lists = config.lists.model_dump(include={"ranking", "blend", "popularity_discount", "max_per_group"})
    return flatten_settings(sections | {"lists": lists})


def _flatten_scores(scores: Scores, k: int, prefix: str = "") -> dict[str, float]:
    """Return `scores` under names that MLflow allows. The main metric is first, which is the one that MLflow plots."""
    metrics = {}
    for segment, values in scores.items():
        names = (*RATING_METRICS, *ACCURACY_METRICS, *EXPOSURE_METRICS) if segment == "all" else SEGMENT_METRICS
        segment_prefix = prefix if segment == "all" else f"{prefix}{segment}."
        for name in filter(values.__contains__, names):
            suffix = f"_at_{k}" if name in ACCURACY_METRICS else ""
            metrics[f"{segment_prefix}{name}{suffix}"] = values[name]
    return metrics


def _write_artifacts(result: SweepResult, best_toml: str, directory: Path) -> None:
    trials = [trial for trial in result.results if trial.is_complete]
    cells = pd.DataFrame([trial.metrics.resolved_values | {"value": trial.value} for trial in trials])
    cells = cells.rename(columns={"model.reg": "reg", "model.rank": "rank"})
    plot_heat_map(cells, result.metric, result.metric == "rmse").savefig(directory / "heat_map.png")
    curves = {format_trial_params(trial): trial.metrics.losses for trial in trials[:MAX_PLOTTED_TRIALS]}
    plot_loss_curves(curves).savefig(directory / "convergence.png")
    (directory / "best.toml").write_text(best_toml, "utf-8")
