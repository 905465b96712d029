"""Evaluations and sweeps as text."""

from cfspark.evaluation.evaluator import EvaluationResult
from cfspark.evaluation.metrics import ACCURACY_METRICS, RATING_METRICS
from cfspark.evaluation.search import SweepResult
from cfspark.reporting.text import format_table
from cfspark.schemas.experiments import EvaluationRecord, TrialResult
from cfspark.storage.table_store import TableStore

METRICS_WITH_INTERVAL = "ndcg", "recall"
FORMULAS = (
    "With T test items: precision = hits/k, recall = hits/T, MAP divides by min(T, k), and NDCG's ideal list has "
    "min(T, k) hits. A user without a list scores 0. ± is a 95% interval."
)


def read_saved_evaluation(store: TableStore, config_digest: str) -> tuple[EvaluationResult, str] | None:
    """Return the latest evaluation of the settings with `config_digest`, and its date."""
    record = store.read_record(f"evaluations/{config_digest}", EvaluationRecord)
    if record is None:
        return None
    return EvaluationResult(**record.model_dump(by_alias=False, exclude={"day"})), str(record.day)


def build_evaluation_rows(result: EvaluationResult) -> list[tuple[str, ...]]:
    """Return a header, and one row for each segment and system."""
    rating_metrics = RATING_METRICS if "rmse" in result.scores["model"]["all"] else ()
    accuracy_headers = [f"{name}@{result.k}" for name in ACCURACY_METRICS]
    rows = [("", "Users", "n", *rating_metrics, *accuracy_headers, "coverage", "novelty", "gini")]
    for segment in result.scores["model"]:
        for system, scores in result.scores.items():
            values = scores[segment]
            cells = [_format_metric(values, name) for name in (*rating_metrics, *ACCURACY_METRICS)]
            exposure_cells = f"{values['coverage']:.1%}", f"{values['novelty']:.1f}", f"{values['gini']:.2f}"
            rows.append((system, segment, f"{values['users']:,.0f}", *cells, *exposure_cells))
    return rows


def build_placement_rows(result: EvaluationResult) -> list[tuple[str, ...]]:
    """Return a header, and one row for each named placement and system."""
    metrics = "ndcg", "recall", "precision"
    rows = [
        ("Placement", "", "Lists", *(f"{name}@{result.k}" for name in metrics[:2]), "precision", "hits", "top item")
    ]
    for placement, systems in result.placements.items():
        for system, values in systems.items():
            cells = [_format_metric(values, name) for name in metrics]
            top_item = f"in {values['top_item_share']:.0%} of lists" if "top_item_share" in values else ""
            rows.append((placement, system, f"{values['lists']:,.0f}", *cells, f"{values['hits']:,.0f}", top_item))
    return rows


def format_evaluation(result: EvaluationResult) -> str:
    """Return the split, the table of scores and the verdict."""
    lines = [f"Split: {result.split}"]
    if result.ranking:
        lines.append(f"Ranking: {result.ranking}")
    lines += [format_table(build_evaluation_rows(result)), FORMULAS]
    if result.trending_days:
        lines.append(f"Trending counts users in the last {result.trending_days} day(s), its best window on this test.")
    lines.append(result.verdict())
    if result.placements:
        lines += ["", format_table(build_placement_rows(result))]
    return "\n".join(lines)


def format_sweep(result: SweepResult, config_path: str) -> str:
    """Return the trials, the test scores, and whether to adopt the best config, which is saved at `config_path`."""
    trial_rows = [(format_trial_params(trial), format_trial_value(trial)) for trial in result.results]
    best_lines = [f"Best: {format_trial_params(result.best)}"]
    best_lines += [f"Its {key} is at the edge of the range; extend the range." for key in result.params_at_boundary]
    best_value = result.confirmed.scores["model"]["all"][result.metric]
    current_value = result.current["all"][result.metric]
    comparison = (
        f"Test {result.metric}: best trial {best_value:.4f}, current config {current_value:.4f}, "
        f"paired difference {result.difference.mean:+.4f} ±{result.difference.error:.4f}."
    )
    if result.improves:
        advice = f"The best trial wins. Run it: cfspark run --config {config_path}"
    else:
        advice = f"Keep the current config: the best trial does not beat it. Its settings are in {config_path}"
    sections = [
        format_table([("Trial", f"Validation {result.metric}"), *trial_rows]),
        "\n".join(best_lines),
        f"The best trial on the untouched test split:\n{format_evaluation(result.confirmed)}",
        f"{comparison}\n{advice}",
    ]
    return "\n\n".join(sections)


def format_trial_params(trial: TrialResult) -> str:
    """Return text such as `rank=32 reg=12.5`."""
    values = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in trial.params.items()}
    return " ".join(f"{key.partition('.')[2]}={value}" for key, value in values.items())


def format_trial_value(trial: TrialResult) -> str:
    """Return the trial's validation value, or its error."""
    if trial.value is None:
        return f"failed: {trial.metrics.error}"
    return f"{trial.value:.4f} (pruned)" if trial.pruned else f"{trial.value:.4f}"


def _format_metric(values: dict[str, float], name: str) -> str:
    if name not in values:
        return ""
    if name in METRICS_WITH_INTERVAL and f"{name}_error" in values:
        return f"{values[name]:.4f} ±{values[f'{name}_error']:.4f}"
    return f"{values[name]:.4f}"
