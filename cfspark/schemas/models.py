"""The JSON records of fitted models."""

from collections.abc import Mapping
from datetime import date, datetime, timedelta
from typing import Any, Literal

from cfspark.schemas.base import Record, declare_key
from cfspark.schemas.releases import StageRecord

type Strategy = Literal["ranker", "factors", "trending", "popularity"]

SIDE_COEFFICIENTS = "item_attribute_weight", "social_reg", "user_attribute_reg"  # fields of an objective


class ObjectiveRecord(Record):
    """The fields of `kernels.objective.Objective`."""

    kind: Literal["implicit", "counts", "ratings"] = declare_key("kind")
    reg: float = declare_key("reg")
    alpha: float = declare_key("alpha")
    nu: float = declare_key("nu")
    offset: float = declare_key("offset")
    mean: float = declare_key("mean")
    bias_reg: float = declare_key("bias_reg")
    social_reg: float = declare_key("social_reg", default=0)
    user_attribute_reg: float = declare_key("user_attribute_reg", default=0)
    item_attribute_weight: float = declare_key("item_attribute_weight", default=0)

    @property
    def has_links(self) -> bool:
        """Whether the model was trained with friends or user attributes, and so may have users without events."""
        return bool(self.social_reg or self.user_attribute_reg)


class MatrixStatsRecord(Record):
    """The fields of `factorisation.blocks.MatrixStats`."""

    user_count: int = declare_key("users")
    item_count: int = declare_key("items")
    pair_count: int = declare_key("pairs")
    mean: float = declare_key("mean")
    mean_square: float = declare_key("mean_square")
    positive_count: int = declare_key("positives")
    positive_sum: float = declare_key("positive_sum")
    min_value: float = declare_key("lowest")
    max_value: float = declare_key("highest")
    effective_item_count: float = declare_key("effective_items")
    block_count: int = declare_key("blocks")
    max_block_pair_count: int = declare_key("largest_block")


class HyperparametersRecord(Record):
    """The resolved settings of a factorisation, and the statistics of its matrix."""

    settings: dict[str, Any] = declare_key("settings")  # the keys of `[model]` that were set, and the rank
    objective: ObjectiveRecord = declare_key("objective")
    rank: int = declare_key("rank")
    biased: bool = declare_key("biased")
    stats: MatrixStatsRecord = declare_key("size")

    @property
    def method(self) -> str:
        return self.settings.get("method", "als")

    @property
    def nonnegative(self) -> bool:
        return not self.biased and (self.settings.get("nonnegative", False) or self.method == "nmf")


class FactorRecord(HyperparametersRecord):
    """All that a fold-in or an explanation needs besides the item factors. It is `model` in an export's manifest."""

    item_gram: list[list[float]] = declare_key("item_gram", repr=False)


class TrainingRecord(Record):
    """What a factorisation reports besides its `FactorRecord`."""

    losses: list[float] = declare_key("losses")  # after each iteration
    loss: float = declare_key("loss")  # of the stored factors
    user_gram: list[list[float]] = declare_key("user_gram", repr=False)


class TemporalRecord(Record):
    """The periods of a rating model's temporal biases, which are days since the epoch, and their validation."""

    is_used: bool = declare_key("used")
    first_day: float = declare_key("first_day", default=0)
    last_day: float = declare_key("last_day", default=0)
    rmse: dict[Literal["with", "without"], float] = declare_key("validation_rmse", default={})

    def describe_validation(self) -> str:
        """Return a phrase for a summary."""
        scores = " and ".join(f"{rmse:.4f} {name}" for name, rmse in self.rmse.items())
        return f"{'with' if self.is_used else 'no'} temporal biases" + (
            f" (validation RMSE {scores})" if scores else ""
        )


class GramsRecord(Record):
    """`grams.json`: the Gram matrices of the user and item factors."""

    users: list[list[float]] = declare_key("users", repr=False)
    items: list[list[float]] = declare_key("items", repr=False)


class TreeEnsembleRecord(Record):
    """`ranker.json`: boosted trees of equal depth. Each tree is complete and lists its nodes level by level.

    A candidate goes to the right child if its feature is at least the threshold.
    """

    feature_names: list[str] = declare_key("feature_names")
    split_features: list[list[int]] = declare_key("split_features", repr=False)  # indices into `feature_names`
    thresholds: list[list[float]] = declare_key("thresholds", repr=False)
    leaf_values: list[list[float]] = declare_key("leaf_values", repr=False)
    intercept: float = declare_key("intercept")


class ValidationRecord(Record):
    """How each strategy scored on the latest label window, which the scored ranker was not trained on."""

    ndcg: dict[Strategy, float] = declare_key("ndcg_at_10")
    user_count: int = declare_key("users")
    end_time: datetime = declare_key("end_time")
    settings_digest: str = declare_key("settings_digest")


class RankingRecord(Record):
    """How a model orders its lists. It has a `reason`, or else a `window_days` and a `validation`."""

    strategy: Strategy = declare_key("strategy")
    reason: str | None = declare_key("reason", default=None)  # why no ranker was fitted
    reference_time: datetime | None = declare_key("reference_time", default=None)  # ages run from here
    window_days: int | None = declare_key("window_days", default=None)  # the length of a label window
    validation: ValidationRecord | None = declare_key("validation", default=None)
    reused: bool = declare_key("reused", default=False)  # the trees and the validation come from the parent

    def describe(self) -> str:
        """Return one line for a summary."""
        if self.validation is None:
            return f"{self.strategy}, because {self.reason}"
        scores = ", ".join(f"{strategy} {ndcg:.4f}" for strategy, ndcg in self.validation.ndcg.items())
        window = f"the {self.window_days}-day window before {self.validation.end_time:%Y-%m-%d}"
        origin = " (reused)" if self.reused else ""
        return f"{self.strategy}{origin}; NDCG@10 on {window}: {scores}"


class PlacementsRecord(Record):
    """What placements and rules need besides their tables."""

    day: date = declare_key("date")  # seeds the exploration
    reference_time: datetime | None = declare_key("reference_time", default=None)  # ages run from here
    markets: list[str] = declare_key("markets", default=[])
    default_market: str | None = declare_key("default_market", default=None)

    @property
    def reference_day(self) -> float:
        """`reference_time` in days since the epoch."""
        return self.reference_time.timestamp() / timedelta(1).total_seconds() if self.reference_time else 0


class TrainRecord(HyperparametersRecord, StageRecord):
    """`train.json`. A release of format 1 has no `ranking`."""

    losses: list[float] = declare_key("losses")
    loss: float = declare_key("loss")
    warm_start_id: str | None = declare_key("warm_start_from")
    ranking: RankingRecord | None = declare_key("ranking", default=None)
    temporal: TemporalRecord | None = declare_key("temporal", default=None)


class NeighboursRecord(StageRecord):
    """`neighbours.json`."""

    row_count: int = declare_key("rows")
    settings: dict[str, Any] = declare_key("settings")


class RecommendRecord(StageRecord):
    """`recommend.json`."""

    row_count: int = declare_key("rows")
    strategy: str = declare_key("ranking", default="factors")
    placements: PlacementsRecord | None = declare_key("placements", default=None)  # None in format 1
    placement_names: list[str] = declare_key("placement_names", default=[])
    table_row_counts: dict[str, int] = declare_key("table_rows", default={})  # of each table that the stage wrote


def find_record[T: Record](records: Mapping[str, Record], record_type: type[T]) -> T | None:
    """Return the value of `records` that is a `record_type`, or None."""
    return next((record for record in records.values() if isinstance(record, record_type)), None)


def get_record[T: Record](records: Mapping[str, Record], record_type: type[T]) -> T:
    """Return the value of `records` that is a `record_type`. Raise KeyError if there is none."""
    record = find_record(records, record_type)
    if record is None:
        raise KeyError(f"The records {', '.join(records)} include no {record_type.__name__}.")
    return record
