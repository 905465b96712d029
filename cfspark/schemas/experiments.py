"""The JSON records of evaluations and sweeps."""

import datetime
from typing import Any

from cfspark.schemas.base import Record, declare_key


class EvaluationRecord(Record):
    """`evaluations/DIGEST.json`: the fields of an `EvaluationResult`, and the date of its run."""

    split: str = declare_key("split")
    k: int = declare_key("k")
    scores: dict[str, dict[str, dict[str, float]]] = declare_key("scores")
    ranking: str | None = declare_key("ranking", default=None)
    trending_days: int | None = declare_key("trending_days", default=None)
    resolved_values: dict[str, int | float] = declare_key("derived", default={})
    placements: dict[str, dict[str, dict[str, float]]] = declare_key("placements", default={})
    day: datetime.date = declare_key("date")


class TrialMetrics(Record):
    """What one trial measured, or the `error` with which it failed."""

    scores: dict[str, dict[str, float]] = declare_key("scores", default={})  # by segment, then by metric
    losses: list[float] = declare_key("losses", default=[])
    resolved_values: dict[str, int | float] = declare_key("derived", default={})  # hyperparameters by dotted key
    seconds: float = declare_key("seconds", default=0)
    error: str | None = declare_key("error", default=None)


class TrialResult(Record):
    """One entry of `sweeps/DIGEST/trials.json`."""

    params: dict[str, Any] = declare_key("point")  # by dotted key
    metrics: TrialMetrics = declare_key("outcome")
    value: float | None = declare_key("value")  # of the sweep's metric; None if the trial failed
    pruned: bool = declare_key("pruned", default=False)
    intermediate_value: float | None = declare_key("glimpse", default=None)  # on which pruning was decided

    @property
    def is_complete(self) -> bool:
        return self.value is not None and not self.pruned
