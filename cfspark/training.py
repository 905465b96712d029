"""Fits all the models that a config calls for."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.config.placements import get_placement
from cfspark.data.catalogue import build_catalogue
from cfspark.data.dataset import Dataset, build_interactions, is_sampled_user, preferences
from cfspark.data.markets import add_markets
from cfspark.data.side_information import SideInformation, has_attributes
from cfspark.errors import InputError
from cfspark.inference import build_default_list
from cfspark.models.base import Estimator, FittedModel
from cfspark.models.estimators import FactorEstimator, NeighbourEstimator, get_factors
from cfspark.models.factor_model import Factors
from cfspark.models.trending import TrendingEstimator
from cfspark.placements import PlacementEstimator, build_placement_tables, select_placement_rows
from cfspark.ranking.short_histories import find_reason_for_popularity
from cfspark.ranking.strategies import get_time_scale
from cfspark.ranking.training import (
    EventSample,
    FittedRanking,
    compute_settings_digest,
    fall_back_to_factors,
    fit_ranking,
)
from cfspark.schemas.base import Record
from cfspark.schemas.models import RankingRecord, TreeEnsembleRecord, find_record, get_record

log = logging.getLogger(__name__)

MAX_SHORT_HISTORY_LENGTH = 3  # the mean number of items per user
MIN_DAY_COUNT = 3  # days with events: two label windows, and history before them


@dataclass(frozen=True)
class RankingEstimator:
    """Selects how lists are ranked. It fits the record `ranking`, and `ranker` and `trending` where they are used.

    The parent's ranker is reused if its settings are the same and it is newer than `lists.ranker_refit_days`.
    """

    config: Config

    def fit(self, dataset: Dataset, parent: FittedModel | None) -> FittedModel:
        ranking = self._select_ranking(dataset, parent)
        # A window's labels may be nearly all from new users, so its validation does not show that the factors work.
        if self.config.lists.is_time_aware and ranking.record.strategy == "factors":
            ranking = FittedRanking(self.check_short_histories(dataset, ranking.record))
        log.info("  ranking by %s", ranking.record.describe())
        records: dict[str, Record] = {"ranking": ranking.record}
        if ranking.trees:
            records["ranker"] = ranking.trees
        model = FittedModel(records=records)
        if ranking.record.strategy in ("factors", "popularity"):
            return model
        return model | TrendingEstimator(get_time_scale(ranking.record)).fit(dataset, parent)

    def check_short_histories(self, dataset: Dataset, record: RankingRecord) -> RankingRecord:
        """Return `record`, or one that ranks by popularity if most users have one item and that scores better."""
        if self.config.ratings:
            return record
        pairs = preferences(dataset.interactions).select("user", "item", "value")
        pair_count, user_count = pairs.select(F.count("*"), F.approx_count_distinct("user")).collect()[0]
        if not 0 < pair_count <= MAX_SHORT_HISTORY_LENGTH * user_count:
            return record
        fraction = self.config.lists.ranker_max_events / pair_count
        sample = pairs.where(is_sampled_user(fraction))
        reason = find_reason_for_popularity(sample.toArrow(), self.config)
        return record.copy_with(strategy="popularity", reason=reason) if reason else record

    def _select_ranking(self, dataset: Dataset, parent: FittedModel | None) -> FittedRanking:
        lists = self.config.lists
        if lists.blend:
            return fall_back_to_factors(f"lists.blend is {lists.blend:g}")
        if lists.ranking == "factors":
            return fall_back_to_factors('lists.ranking is "factors"')
        day_count = len(dataset.timeline.daily_counts)
        if not day_count:
            return fall_back_to_factors("the events have no times")
        reference_time = dataset.timeline.find_reference_time()
        if day_count < MIN_DAY_COUNT:
            return fall_back_to_factors(f"the events fall on fewer than {MIN_DAY_COUNT} days", reference_time)
        return self._reuse_parent(parent, reference_time) or self._fit_sample(dataset, reference_time)

    def _reuse_parent(self, parent: FittedModel | None, reference_time: datetime) -> FittedRanking | None:
        record = find_record(parent.records, RankingRecord) if parent else None
        if parent is None or record is None or record.validation is None:
            return None
        age = reference_time.date() - record.validation.end_time.date()
        is_recent = timedelta() <= age < timedelta(self.config.lists.ranker_refit_days)
        if not is_recent or record.validation.settings_digest != compute_settings_digest(self.config):
            return None
        trees = find_record(parent.records, TreeEnsembleRecord)
        return FittedRanking(record.copy_with(reference_time=reference_time, reused=True), trees)

    def _fit_sample(self, dataset: Dataset, reference_time: datetime) -> FittedRanking:
        fraction = min(self.config.lists.ranker_max_events / dataset.timeline.event_count, 1)
        sample = EventSample.from_table(dataset.sample_events(fraction).toArrow())
        return fit_ranking(sample, self.config, reference_time, dataset.timeline.choose_window_days(fraction))


ESTIMATORS: dict[str, Callable[[Config], Estimator]] = {
    "factors": FactorEstimator,
    "neighbours": NeighbourEstimator,
    "ranking": RankingEstimator,
}


@dataclass(frozen=True)
class Models:
    """The result of `fit_models`. Its tables stay cached until `unpersist()`."""

    config: Config
    dataset: Dataset
    model: FittedModel
    _placement_models: dict[str, FittedModel] = field(default_factory=dict, repr=False)

    @property
    def factors(self) -> Factors:
        return get_factors(self.model)

    @property
    def neighbours(self) -> DataFrame:
        return self.model.tables["neighbours"]

    @property
    def ranking(self) -> RankingRecord:
        """The selected `strategy`, with its `validation` scores or the `reason` why there are none."""
        return get_record(self.model.records, RankingRecord)

    def recommend(self, users: DataFrame | None = None, *, placement: str | None = None) -> DataFrame:
        """Return the lists of `[lists]`, as (user, item, rank, score, source, ...), or those of a placement.

        Args:
            users: Its column `user` selects the users of a per-user placement or an audience. By default, all.
            placement: A name in `config.placements`. The rows have the columns of its kind.

        Raises:
            InputError: There is no such placement, or one of its rules names an unknown group or item.
        """
        placements = self.config.resolve_placements()
        selected = get_placement(placements, placement)
        model = self._fit_placement(selected.name)
        lists = build_placement_tables(model, self.dataset, placements, [selected.name], self.config.compute, users)
        return select_placement_rows(lists.tables, selected, bool(self.dataset.markets))

    def recommend_popular(self, placement: str | None = None) -> DataFrame:
        """Return rows of (item, rank, score[, market]): the default list of `[lists]` or of `placement`.

        Raises:
            InputError: There is no such placement, or it is an audience.
        """
        placements = self.config.resolve_placements()
        selected = get_placement(placements, placement)
        if selected.kind == "audience":
            raise InputError(f"The placement {placement!r} is an audience, which has no default list.")
        model = self._fit_placement(selected.name)
        return build_default_list(model, self.dataset.catalogue, placements, selected.name, self.config.compute)

    def _fit_placement(self, name: str) -> FittedModel:
        if name not in self._placement_models:
            self._placement_models[name] = PlacementEstimator(self.dataset, self.config, self.model).fit([name])
        return self._placement_models[name]

    def unpersist(self) -> None:
        """Free the cached tables."""
        for model in (self.model, *self._placement_models.values()):
            model.unpersist()
        self.dataset.interactions.unpersist()
        self.dataset.catalogue.unpersist()


def fit_models(
    events: DataFrame,
    config: Config | None = None,
    *,
    items: DataFrame | None = None,
    users: DataFrame | None = None,
    friends: DataFrame | None = None,
    until: datetime | None = None,
) -> Models:
    """Fit what a nightly run fits: factors, neighbours and, where the events have times, the ranker.

    Args:
        events: Rows of (user, item[, value][, time][, type][, basket]).
        config: Supplies `events`, `model`, `neighbours`, `lists`, `placements`, `compute` and `timezone`.
        items: Rows of (item[, available][, group][, attributes][, markets][, released]).
        users: Rows of (user[, market][, attributes]). A user without a market gets only items without markets.
        friends: Rows of (user, friend).
        until: Later events are ignored. By default, the current time.

    Raises:
        InputError: If the events have no valid id columns, or no preference, or the markets are inconsistent.
    """
    config = config or Config()
    dataset = build_dataset(events, config, SideInformation(items, users, friends), until or datetime.now(UTC))
    if "markets" in dataset.catalogue.columns:
        users = users if users is not None and "market" in users.columns else None
        if users is not None:
            users = users.select(users["user"].cast(events.schema["user"].dataType), users["market"].cast("string"))
        dataset = add_markets(dataset, users and users.dropna(), config.users.default_market if config.users else None)
    model = FittedModel()
    for create_estimator in ESTIMATORS.values():
        model |= create_estimator(config).fit(dataset, None)
    return Models(config, dataset, model)


def build_dataset(
    events: DataFrame, config: Config, side: SideInformation, until: datetime, with_times: bool = False
) -> Dataset:
    """Return the `Dataset` of `events`, with its interactions and catalogue cached. See `build_interactions`."""
    interactions = build_interactions(events, config, until, with_times).persist()
    catalogue = build_catalogue(interactions, config.lists, side.items).persist()
    users = side.users if has_attributes(side.users) else None
    return Dataset(events, interactions, catalogue, until, config.timezone, user_attributes=users, friends=side.friends)
