"""Makes lists as production does, and scores them on held-out events beside the baselines."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config, Events, Lists
from cfspark.data.catalogue import build_catalogue
from cfspark.data.dataset import aggregate_pairs, preferences
from cfspark.data.side_information import SideInformation
from cfspark.data.splits import Split, split_events
from cfspark.engine.partitioning import SizeEstimate
from cfspark.errors import InputError
from cfspark.evaluation.metrics import Scores, SystemScores, TopNEvaluator, average_scores
from cfspark.evaluation.placements import TRENDING_WINDOW_DAYS, PlacementEvaluator, count_recent_users
from cfspark.factorisation.fitting import TrainingSummary
from cfspark.inference import build_lists, select_item_columns
from cfspark.models.base import FittedModel
from cfspark.models.demand import compute_item_statistics
from cfspark.models.estimators import FactorEstimator, NeighbourEstimator, get_factors
from cfspark.models.ratings import predict, predict_by_neighbours
from cfspark.ranking.base import ItemIndex
from cfspark.ranking.recommender import Recommender, flatten_lists
from cfspark.ranking.rules import find_allowed_items, validate_rule_names
from cfspark.ranking.strategies import select_strategy_name
from cfspark.schemas.base import Record
from cfspark.schemas.models import RankingRecord, TemporalRecord, find_record, get_record
from cfspark.training import RankingEstimator, build_dataset


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate`.

    Attributes:
        split: A description of the held-out events.
        k: The length of the scored lists.
        scores: By system, then by segment, then by metric.
        ranking: A description of how the model ranked.
        trending_days: The window with which the `trending` baseline scored best.
        resolved_values: The model's hyperparameters by dotted key, including derived defaults.
        placements: By named placement, then by system (`model` and a baseline), then by metric.
    """

    split: str
    k: int
    scores: dict[str, Scores]
    ranking: str | None = None
    trending_days: int | None = None
    resolved_values: dict[str, float] = field(default_factory=dict)
    placements: dict[str, Scores] = field(default_factory=dict)

    def verdict(self) -> str:
        """Return one sentence that compares the model with the other systems."""
        model_scores = self.scores["model"]["all"]
        metric, sign = ("rmse", -1) if "rmse" in model_scores else ("ndcg", 1)
        advantages = {
            name: sign * (model_scores[metric] - scores["all"][metric])
            for name, scores in self.scores.items()
            if name != "model" and metric in scores["all"]
        }
        if winners := [name for name, advantage in advantages.items() if advantage < 0]:
            advice = "Try a sweep, with lists.blend" if "neighbours" in winners else "Try a sweep"
            return f"The model LOSES to {' and '.join(winners)} on {metric.upper()}. {advice}."
        tied = [name for name, advantage in advantages.items() if advantage <= model_scores.get(f"{metric}_error", 0)]
        beaten = " and ".join(name for name in advantages if name not in tied) or "nothing"
        ties = f", and is within the interval of {' and '.join(tied)}" if tied else ""
        return f"The model beats {beaten} on {metric.upper()}{ties}."


class ModelScores(NamedTuple):
    """`factors` scores the same factors without time-aware ranking, where that differs and was requested."""

    model: SystemScores
    summary: TrainingSummary
    factors: SystemScores | None = None
    placements: Mapping[str, Scores] = frozendict()


class PreparedSplit:
    """The cached data of one split, for the `events` settings and the rules of `config`.

    Markets are ignored, and so is `lists.distinct_from`, except where the named placements are scored.

    Raises:
        InputError: If the split leaves no training pair or no test pair.
    """

    def __init__(self, split: Split, config: Config, side: SideInformation) -> None:
        self.split, self.config = split, config
        items = side.items and side.items.drop("markets")
        self.dataset = build_dataset(split.train, config, side._replace(items=items), split.until, with_times=True)
        self._temporal_record: TemporalRecord | None = None  # the first model's validation, which later ones share
        self._cleanups = ExitStack()
        self._cleanups.callback(self.dataset.interactions.unpersist)
        self._cleanups.callback(self.dataset.catalogue.unpersist)

        sample_order = F.xxhash64("user", F.lit(config.evaluation.seed)), F.col("user")
        test_users = split.test.select("user").distinct().orderBy(*sample_order).limit(config.evaluation.users)
        self.test_users = F.broadcast(self._persist(test_users))
        self.histories = self._persist(self.dataset.interactions.join(self.test_users, "user", "semi"))
        self._rule_catalogue = self._add_item_statistics()
        self.catalogue = self._rule_catalogue.toArrow()
        item_index = ItemIndex.from_catalogue(self.catalogue)
        validate_rule_names(item_index, config.resolve_placements())
        test_pairs = _collect_rows(self._select_test_pairs(items))
        if config.lists.groups or config.lists.max_item_age_days:
            allowed_ids = item_index.ids.filter(find_allowed_items(item_index, config.lists))
            test_pairs = test_pairs[test_pairs["item"].isin(allowed_ids.to_pandas())]
        user_counts = self.catalogue.select(["item", "users"]).to_pandas().set_index("item")["users"]
        if test_pairs.empty or not user_counts.sum():
            self.close()
            raise InputError(f"With {split.description}, there is no training or no test pair. Change [evaluation].")
        counts = _collect_rows(preferences(self.histories).groupBy("user").count()).set_index("user")["count"]
        history_counts = counts.reindex(test_pairs["user"].unique(), fill_value=0).sort_index()
        self.evaluator = TopNEvaluator(test_pairs, history_counts, user_counts, config.evaluation.k)

    @cached_property
    def size(self) -> SizeEstimate:
        counts = self.dataset.interactions.select(F.count("*"), F.approx_count_distinct("user")).collect()[0]
        return SizeEstimate(counts[0], counts[1], len(self.catalogue))

    @cached_property
    def ranking(self) -> FittedModel:
        """The result of `RankingEstimator`, which models with other hyperparameters share."""
        if self.dataset.timeline.daily_counts and not self.split.is_temporal:
            record = RankingRecord(
                strategy="factors", reason="the held-out pairs are not later than all training events"
            )
            if self.config.lists.is_time_aware:
                record = RankingEstimator(self.config).check_short_histories(self.dataset, record)
            return FittedModel(records={"ranking": record})
        model = RankingEstimator(self.config).fit(self.dataset, None)
        return FittedModel({name: self._persist(table) for name, table in model.tables.items()}, model.records)

    def score_model(self, config: Config, in_detail: bool = False) -> ModelScores:
        """Fit and score the model of `config`. With `in_detail`, also score its factors alone, and the placements."""
        if config.model.temporal_biases is None and self._temporal_record:
            config = config.override({"model.temporal_biases": self._temporal_record.is_used})
        model = FactorEstimator(config).fit(self.dataset, None) | self.ranking
        self._temporal_record = self._temporal_record or (
            find_record(model.records, TemporalRecord) if config.model.temporal_biases is None else None
        )
        try:
            placements = config.resolve_placements().values() if in_detail else ()
            if config.lists.blend or any(placement.uses_neighbours for placement in placements):
                model |= NeighbourEstimator(config).fit(self.dataset, None)
            scores = self._score_distributed(model, config.lists)
            if config.ratings:
                scores = self._add_rating_errors(scores, config, model)
            factor_scores = None
            if in_detail and select_strategy_name(config.lists, model.records) != "factors":
                factor_scores = self._score_distributed(model, config.lists.copy_with(ranking="factors"))
            placement_scores = {}
            if in_detail and config.placements:
                evaluator = PlacementEvaluator(self.dataset, self.split.test, self.test_users, config, model)
                placement_scores = evaluator.score_placements()
            return ModelScores(scores, get_factors(model).fit, factor_scores, placement_scores)
        finally:
            model.unpersist()

    def evaluate_systems(self, lists: DataFrame | None = None) -> tuple[EvaluationResult, SystemScores]:
        """Return the scores of the configured model, the baselines and any other `lists`, and the model's again."""
        config = self.config
        model_scores = self.score_model(config, in_detail=True)
        systems = {"model": model_scores.model}
        if model_scores.factors:
            systems["factors"] = model_scores.factors
        systems["popularity"] = self._score_locally(self.catalogue, "factors", {})
        trending_days = None
        if self.dataset.timeline.daily_counts:
            trending_days, systems["trending"] = self._score_trending()
        if config.lists.allows_repeats:
            record = RankingRecord(strategy="factors", reference_time=self.dataset.timeline.find_reference_time())
            systems["history"] = self._score_locally(self.catalogue, "history", {"ranking": record})
        neighbours = NeighbourEstimator(config).fit(self.dataset, None)
        systems["neighbours"] = self._score_distributed(neighbours, config.lists.copy_with(blend=1))
        for method in ("mean", "biases") if config.ratings else ():
            baseline_lists = config.lists.copy_with(blend=0, ranking="factors")
            systems[method] = self.score_model(
                config.copy_with(model={"method": method, "temporal_biases": False}, knn=None, lists=baseline_lists)
            ).model
        if lists is not None:
            top_rows = lists.join(self.test_users, "user", "semi").where(F.col("rank").between(1, self.evaluator.k))
            systems["yours"] = self.evaluator.score_lists(_collect_rows(top_rows.select("user", "item", "rank")))
        temporal_values = (
            {"model.temporal_biases": float(self._temporal_record.is_used)} if self._temporal_record else {}
        )
        result = EvaluationResult(
            self.split.description,
            self.evaluator.k,
            {name: system.scores for name, system in systems.items()},
            get_record(self.ranking.records, RankingRecord).describe(),
            trending_days,
            model_scores.summary.params.resolved_values | temporal_values,
            dict(model_scores.placements),
        )
        return result, model_scores.model

    def close(self) -> None:
        """Free the cached data."""
        self._cleanups.close()

    @cached_property
    def _local_histories(self) -> pa.Table:
        return self.histories.toArrow()

    def _add_item_statistics(self) -> DataFrame:
        dataset = self.dataset
        if not self.config.lists.uses_item_statistics:
            return select_item_columns(dataset.catalogue, {})
        statistics = compute_item_statistics(dataset, dataset.timeline.find_reference_time(), None)
        return self._persist(select_item_columns(dataset.catalogue, {"item_statistics": statistics}))

    def _adapt_settings(self, lists: Lists) -> Lists:
        k = self.evaluator.k
        return lists.copy_with(n=k, explain=0, explore=min(lists.explore, k), distinct_from=())

    def _select_test_pairs(self, items: DataFrame | None) -> DataFrame:
        """Return the sampled users' held-out preferences that production's rules allow in a list."""
        pairs = self._aggregate_test_events(self.split.test.join(self.test_users, "user", "semi"))
        if items is not None or self.config.lists.blocked:
            pairs = pairs.join(build_catalogue(pairs, self.config.lists, items).where("eligible"), "item", "semi")
        pairs = pairs.join(self.histories.where("hidden"), ["user", "item"], "anti")
        if self.config.ratings:
            pairs = pairs.where(F.col("value") >= self.dataset.interactions.select(F.avg("value")).scalar())
        return pairs.select("user", "item")

    def _aggregate_test_events(self, events: DataFrame) -> DataFrame:
        settings = Events(kind=self.config.events.kind, weights=self.config.events.weights)
        pairs = preferences(aggregate_pairs(events, settings, Lists(), None, None, with_times=self.config.ratings))
        return pairs.withColumnRenamed("last_event_time", "time")

    def _score_distributed(self, model: FittedModel, lists: Lists) -> SystemScores:
        settings = self._adapt_settings(lists)
        rows = build_lists(model, self._rule_catalogue, self.histories, settings, self.config.compute, self.test_users)
        return self.evaluator.score_lists(_collect_rows(rows.select("user", "item", "rank")))

    def _score_locally(self, catalogue: pa.Table, strategy_name: str, records: Mapping[str, Record]) -> SystemScores:
        settings = self._adapt_settings(self.config.lists)
        recommender = Recommender(settings, {"catalogue": catalogue}, records, strategy_name)
        return score_recommender(recommender, self.evaluator, self._local_histories, None)

    def _score_trending(self) -> tuple[int, SystemScores]:
        """Return the window whose best sellers score highest on the test pairs, and their scores."""
        counts = count_recent_users(self.dataset.interactions, self.dataset)
        counts = counts.reindex(self.evaluator.user_counts.index, fill_value=0)
        scores = {}
        for days in TRENDING_WINDOW_DAYS:
            catalogue = self.catalogue.drop_columns("users").append_column("users", [counts[days].to_numpy()])
            scores[days] = self._score_locally(catalogue, "factors", {})
        return max(scores.items(), key=lambda entry: entry[1].scores["all"]["ndcg"])

    def _add_rating_errors(self, scores: SystemScores, config: Config, model: FittedModel) -> SystemScores:
        test_ratings = self._aggregate_test_events(self.split.test)
        if config.knn:
            training = preferences(self.dataset.interactions)
            predictions = predict_by_neighbours(training, test_ratings, config.knn, config.compute)
        else:
            predictions = predict(get_factors(model), test_ratings)
        error = (F.col("prediction") - F.col("value")).cast("double")
        sums = (
            F.count(error).alias("count"),
            F.sum(error * error).alias("squared"),
            F.sum(F.abs(error)).alias("absolute"),
        )
        # All users outside the sample form one group, whose key is null.
        sampled_users = F.broadcast(self.test_users.withColumn("sampled_user", F.col("user")))
        groups = predictions.join(sampled_users, "user", "left").groupBy("sampled_user").agg(*sums).toArrow()
        count, squared, absolute = (groups[name].to_numpy().sum() for name in ("count", "squared", "absolute"))
        errors = {"rmse": float((squared / count) ** 0.5), "mae": float(absolute / count)}
        by_user = groups.drop_null().to_pandas().set_index("sampled_user")
        user_metrics = scores.user_metrics.join(
            (by_user["squared"] / by_user["count"]).pow(0.5).rename("rmse"), how="outer"
        )
        return SystemScores(scores.scores | {"all": scores.scores["all"] | errors}, user_metrics)

    def _persist(self, frame: DataFrame) -> DataFrame:
        self._cleanups.callback(frame.unpersist)
        return frame.persist()


def score_recommender(
    recommender: Recommender, evaluator: TopNEvaluator, interactions: pa.Table, user_factors: pa.Table | None
) -> SystemScores:
    """Score the lists that `recommender` makes in this process for the users of `evaluator`."""
    user_ids = pa.array(evaluator.history_counts.index.tolist(), interactions["user"].type)
    lists = flatten_lists(recommender.recommend(recommender.read_queries(user_ids, interactions, user_factors)))
    return evaluator.score_lists(lists.select(["user", "item", "rank"]).to_pandas())


def evaluate(
    events: DataFrame,
    config: Config | None = None,
    *,
    items: DataFrame | None = None,
    users: DataFrame | None = None,
    friends: DataFrame | None = None,
    lists: DataFrame | None = None,
    until: datetime | None = None,
) -> EvaluationResult:
    """Score the configured model on held-out events, beside the baselines.

    Args:
        events: Rows of (user, item[, value][, time][, type][, basket]).
        config: The model, its rules, the placements and the split.
        items: Rows of (item[, available][, group][, attributes]).
        users: Rows of (user, attributes).
        friends: Rows of (user, friend).
        lists: Another system's rows of (user, item, rank), made from the training events alone.
        until: Later events are ignored. By default, the current time.

    Raises:
        InputError: If the split leaves no training pair or no test pair.
    """
    config = config or Config()
    results = []
    for split in split_events(events, config.evaluation, until or datetime.now(UTC), config.timezone):
        with closing(PreparedSplit(split, config, SideInformation(items, users, friends))) as prepared:
            results.append(prepared.evaluate_systems(lists)[0])
    scores = {name: average_scores([result.scores[name] for result in results]) for name in results[0].scores}
    placements = {
        name: average_scores([result.placements[name] for result in results if name in result.placements])
        for name in results[0].placements
    }
    return replace(results[0], scores=scores, placements=placements)


def _collect_rows(rows: DataFrame) -> pd.DataFrame:
    return rows.toArrow().to_pandas()
