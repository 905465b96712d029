"""Fits what the placements and their rules need besides the shared models, and builds their tables.

A table that belongs to one placement is named `TABLE/PLACEMENT` in a `FittedModel`.
"""

import logging
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from functools import cached_property
from zoneinfo import ZoneInfo

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Compute, Config, Events
from cfspark.config.base import MAX_LIST_LENGTH
from cfspark.config.placements import (
    MAIN_PLACEMENT,
    Placements,
    ResolvedPlacement,
    describe_unknown_name,
    select_with_dependencies,
)
from cfspark.data.dataset import Dataset, add_default_columns, aggregate_pairs, select_event_types
from cfspark.errors import InputError
from cfspark.inference import (
    add_empty_histories,
    build_default_lists,
    build_item_lists,
    build_user_lists,
    collect_item_index,
)
from cfspark.models.base import FittedModel
from cfspark.models.baskets import BasketWeighting, fit_basket_neighbours, select_basket_lines
from cfspark.models.demand import compute_item_statistics, fit_demand, fit_repeat_factors
from cfspark.ranking.placements import get_history_name
from cfspark.ranking.rules import find_allowed_items, has_item_rules, validate_rule_names
from cfspark.ranking.strategies import count_candidates
from cfspark.schemas.models import FactorRecord, PlacementsRecord, RankingRecord, find_record, get_record
from cfspark.schemas.tables import get_list_columns, get_list_table

log = logging.getLogger(__name__)

# Default half-lives, in label windows. A window holds about the latest tenth of the events.
DEMAND_HALF_LIFE = 0.5
BASKET_HALF_LIFE = 8
TIMED_KINDS = "buy_again", "trending", "bought_together", "audience"


class PlacementEstimator:
    """Fits `item_statistics`, each placement's own tables, and the record `placements`.

    Args:
        dataset: The events and the catalogue.
        config: Supplies the placements.
        model: The shared models. Their `ranking` supplies the time scale, if it has one. Item scores that it
            already has are not fitted again.
        placements: By default, those of `config`.
    """

    def __init__(
        self, dataset: Dataset, config: Config, model: FittedModel, placements: Placements | None = None
    ) -> None:
        self._dataset, self._config, self._model = dataset, config, model
        self._ranking = find_record(model.records, RankingRecord)
        self.placements = placements or config.resolve_placements()

    def fit(self, names: Collection[str], previous_lists: DataFrame | None = None) -> FittedModel:
        """Return the shared models with the inputs of the placements `names`. `unpersist` frees only those inputs.

        Args:
            names: The placements that will be built.
            previous_lists: The previous release's `recommendations`, which tell exploration what is rarely shown.

        Raises:
            InputError: A rule names an unknown group, item or event type, or needs ages that the items do not have.
        """
        dataset, config = self._dataset, self._config
        placements = select_with_dependencies(self.placements, names)
        validate_catalogue(dataset.catalogue, placements)
        _validate_event_types(dataset.events, placements)
        uses_statistics = any(placement.settings.uses_item_statistics for placement in placements.values())
        uses_times = uses_statistics or any(placement.kind in TIMED_KINDS for placement in placements.values())
        record = PlacementsRecord(
            day=(dataset.until - timedelta.resolution).astimezone(ZoneInfo(dataset.timezone)).date(),
            reference_time=self._reference_time if uses_times else None,
            markets=list(dataset.markets),
            default_market=config.users.default_market if config.users else None,
        )
        cached_tables = {}
        if uses_statistics:
            self._validate_ages(placements)
            statistics = compute_item_statistics(dataset, self._reference_time, previous_lists)
            cached_tables["item_statistics"] = statistics.persist()
        for placement in placements.values():
            table_name = f"item_scores/{placement.name}"
            if placement.kind in ("buy_again", "trending") and table_name not in self._model.tables:
                cached_tables[table_name] = self._fit_item_scores(placement).persist()
        tables = {**self._model.tables, **cached_tables}
        tables |= build_separate_histories(dataset.events, config.events, placements, dataset.until, self._ranking)
        if dataset.user_markets is not None:
            tables["user_markets"] = dataset.user_markets
        for placement in placements.values():
            if placement.query_type == "item":
                tables[f"item_neighbours/{placement.name}"] = self._fit_item_neighbours(placement, tables)
        cleanups = tuple(table.unpersist for table in cached_tables.values())
        return FittedModel(tables, {**self._model.records, "placements": record}, cleanups)

    @cached_property
    def _has_times(self) -> bool:
        return bool(self._ranking and self._ranking.reference_time) or bool(self._dataset.timeline.daily_counts)

    @cached_property
    def _reference_time(self) -> datetime:
        return (self._ranking and self._ranking.reference_time) or self._dataset.timeline.find_reference_time()

    @cached_property
    def _window_days(self) -> int:
        if self._ranking and self._ranking.window_days:
            return self._ranking.window_days
        timeline = self._dataset.timeline
        return timeline.choose_window_days(min(self._config.lists.ranker_max_events / max(timeline.event_count, 1), 1))

    def _validate_ages(self, placements: Placements) -> None:
        has_ages = self._has_times or "released" in self._dataset.catalogue.columns
        for placement in placements.values():
            if placement.settings.max_item_age_days and not has_ages:
                raise InputError(f"{placement.config_key}.max_item_age_days needs items.released, or event times.")

    def select_timed_history(self, placement: ResolvedPlacement) -> DataFrame:
        """Return the interactions from the event types of `placement`, with their times if the events have any."""
        dataset, config = self._dataset, self._config
        if config.lists.is_time_aware and not placement.options.event_types:
            return dataset.interactions
        return _build_history(dataset.events, config.events, placement, dataset.until, self._ranking)

    def _fit_item_scores(self, placement: ResolvedPlacement) -> DataFrame:
        interactions = self.select_timed_history(placement)
        if placement.kind == "trending" and not self._has_times:
            log.warning("The events have no times, so %s ranks by all-time popularity.", placement.config_key)
        half_life_days = placement.options.half_life_days or DEMAND_HALF_LIFE * self._window_days
        fit_scores = fit_demand if placement.kind == "trending" else fit_repeat_factors
        return fit_scores(interactions, self._reference_time if self._has_times else None, half_life_days)

    def _fit_item_neighbours(self, placement: ResolvedPlacement, tables: Mapping[str, DataFrame]) -> DataFrame:
        dataset, config, settings = self._dataset, self._config, placement.settings
        k = count_candidates(settings) + sum(self.placements[name].settings.n for name in settings.distinct_from)
        is_reordered = bool(dataset.markets or settings.popularity_discount)
        if placement.kind == "similar_items":
            neighbours = tables["neighbours"]
            if dataset.markets:
                neighbours = neighbours.dropDuplicates(["item", "neighbour"])
            elif not (is_reordered or has_item_rules(settings)):
                neighbours = neighbours.where(F.col("rank") <= k)
            return neighbours.select("item", "neighbour", "similarity")
        k = min(max(k, config.neighbours.k if is_reordered else 0), MAX_LIST_LENGTH)
        half_life_days = placement.options.half_life_days or BASKET_HALF_LIFE * self._window_days
        weighting = BasketWeighting(half_life_days, min(half_life_days, DEMAND_HALF_LIFE * self._window_days))
        return self.fit_baskets(placement, tables, weighting, k)

    def fit_baskets(
        self, placement: ResolvedPlacement, tables: Mapping[str, DataFrame], weighting: BasketWeighting, k: int
    ) -> DataFrame:
        """Return each item's top `k` basket neighbours among the items that the rules of `placement` allow."""
        dataset, config = self._dataset, self._config
        targets = dataset.catalogue.where("eligible")
        if has_item_rules(placement.settings):
            items = collect_item_index(dataset.catalogue, tables)
            allowed_ids = items.ids.filter(find_allowed_items(items, placement.settings))
            targets = targets.sparkSession.createDataFrame(pa.table({"item": allowed_ids}))
        events = select_event_types(dataset.events, config.events, placement.options.event_types)
        lines = select_basket_lines(events, config.events, dataset.until, dataset.timezone)
        return fit_basket_neighbours(lines, self._reference_time, weighting, k, targets, config.compute)


def validate_catalogue(catalogue: DataFrame, placements: Placements) -> None:
    """Raise InputError if one of `placements` names a group or an audience's item that `catalogue` does not have."""
    if any(
        placement.settings.groups or placement.settings.blocked_groups or placement.options.items
        for placement in placements.values()
    ):
        validate_rule_names(collect_item_index(catalogue, {}), placements)


def build_separate_histories(
    events: DataFrame, settings: Events, placements: Placements, until: datetime, ranking: RankingRecord | None
) -> dict[str, DataFrame]:
    """Return the interactions of each of `placements` that cannot use those of `[lists]`, by table name."""
    return {
        get_history_name(placement): _build_history(events, settings, placement, until, ranking)
        for placement in placements.values()
        if placement.has_separate_history
    }


def build_placement_tables(
    model: FittedModel,
    dataset: Dataset,
    placements: Placements,
    names: Collection[str],
    compute: Compute,
    users: DataFrame | None = None,
) -> FittedModel:
    """Return the tables that hold the placements `names`, without the default lists of per-user and per-item ones.

    Args:
        model: The result of `PlacementEstimator.fit` for `names`.
        dataset: Supplies the catalogue and the interactions.
        placements: All placements.
        names: The placements to build.
        compute: The number of blocks and the memory budget.
        users: Its column `user` selects the users. By default, those with interactions or a vector.
    """
    names_by_type = {
        query_type: [name for name in names if placements[name].query_type == query_type]
        for query_type in ("user", "audience", "item", "group")
    }
    result = FittedModel()
    if user_names := names_by_type["user"] + names_by_type["audience"]:
        interactions = dataset.interactions
        if users is None and get_record(model.records, FactorRecord).objective.has_links:
            interactions = add_empty_histories(
                interactions, model.tables["user_factors"].select(F.col("id").alias("user"))
            )
        result = build_user_lists(model, dataset.catalogue, interactions, placements, user_names, compute, users)
    tables = {}
    if names_by_type["item"]:
        lists = build_item_lists(model, dataset.catalogue, placements, names_by_type["item"], compute)
        tables["placement_item_lists"] = lists
    if names_by_type["group"]:
        lists = build_default_lists(model, dataset.catalogue, placements, names_by_type["group"], compute)
        tables["placement_default_lists"] = lists
    return result | FittedModel(tables)


def select_placement_rows(
    tables: Mapping[str, DataFrame], placement: ResolvedPlacement, has_markets: bool
) -> DataFrame:
    """Return the rows of `placement` with the columns of its kind, from the table that holds it among `tables`."""
    rows = tables[get_list_table(placement)]
    if placement.name == MAIN_PLACEMENT:
        return rows if placement.settings.explore else rows.drop("probability")
    rows = rows.where(F.col("placement") == placement.name)
    if placement.kind == "trending":
        rows = rows.where(F.col("group").isNotNull() == placement.options.by_group)
    return rows.select(*get_list_columns(placement, has_markets), *(["variant"] if "variant" in rows.columns else []))


def _validate_event_types(events: DataFrame, placements: Placements) -> None:
    if not any(placement.options.event_types for placement in placements.values()):
        return
    types = add_default_columns(events).select(F.lower("type")).dropna().distinct()
    known_names = {row[0] for row in types.collect()}
    for placement in placements.values():
        for name in placement.options.event_types:
            if name.lower() not in known_names:
                message = describe_unknown_name("event type", name, known_names)
                raise InputError(f"{placement.config_key}.event_types: {message}")


def _build_history(
    events: DataFrame, settings: Events, placement: ResolvedPlacement, until: datetime, ranking: RankingRecord | None
) -> DataFrame:
    decay_time = (ranking and ranking.reference_time) or until
    has_times = "time" in events.columns
    events = select_event_types(events, settings, placement.options.event_types)
    return aggregate_pairs(events, settings, placement.settings, until, decay_time, has_times)
