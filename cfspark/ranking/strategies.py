"""Which sources and which ranker make a list. Add a source to a strategy here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cfspark.config import Lists
from cfspark.config.base import CANDIDATES_PER_SLOT
from cfspark.data.interactions import SECONDS_PER_DAY, TIME_COLUMNS
from cfspark.data.trends import TimeScale, align_trends
from cfspark.kernels import Array
from cfspark.kernels.arrays import lookup_indices
from cfspark.ranking.base import CandidateRetriever, CandidateSource, ItemIndex, Ranker
from cfspark.ranking.features import (
    LIFT_EXPONENT,
    MIN_CANDIDATE_COUNTS,
    FeatureBuilder,
    Features,
    compute_item_features,
)
from cfspark.ranking.placement_sources import HistoryOnlySource, SimilarItemSource, UnitFactors, score_repeats
from cfspark.ranking.rankers import BlendRanker, BoostedTreeRanker
from cfspark.ranking.sources import FactorSource, HistorySource, ItemScoreSource, NeighbourSource
from cfspark.schemas.base import Record
from cfspark.schemas.models import (
    FactorRecord,
    PlacementsRecord,
    RankingRecord,
    TreeEnsembleRecord,
    find_record,
    get_record,
)


class Retrieval(NamedTuple):
    """A source retrieves `count_candidates` items for each user, and at least `min_count`."""

    source: CandidateRetriever
    min_count: int = 1


@dataclass(frozen=True)
class Strategy:
    """How lists are ranked. Without a `ranker` there is at most one retrieval, and its order is final."""

    name: str  # one of `SOURCE_NAMES`
    retrievals: list[Retrieval]
    fallback: ItemScoreSource  # fills short lists
    ranker: Ranker | None = None
    factor_source: FactorSource | None = None
    feature_builder: FeatureBuilder | None = None  # set if the strategy uses the users' event times
    is_history_only: bool = False  # `fallback` fills only the default list


@dataclass(frozen=True)
class ModelInputs:
    """What strategies are built from. See `Recommender` for the fields."""

    settings: Lists
    items: ItemIndex
    tables: Mapping[str, pa.Table]
    records: Mapping[str, Record]
    max_bytes: float

    @cached_property
    def discounts(self) -> Array:
        return (np.maximum(self.items.user_counts, 1) ** -float(self.settings.popularity_discount)).astype(np.float32)

    @cached_property
    def item_features(self) -> Features:
        return compute_item_features(self.items, align_trends(self.tables["trending"], self.items.ids))

    @cached_property
    def unit_factors(self) -> UnitFactors | None:
        record = find_record(self.records, FactorRecord)
        if record is None or "item_factors" not in self.tables:
            return None
        return UnitFactors(self.items, self.tables["item_factors"], record, self.max_bytes)

    def build_factor_source(self, scales: Array) -> FactorSource:
        record = find_record(self.records, FactorRecord)
        return FactorSource(self.items, self.tables["item_factors"], scales, record, self.max_bytes)


def count_candidates(settings: Lists) -> int:
    """Return how many candidates a source must retrieve to fill a list under a blend or a group cap."""
    if 0 < settings.blend < 1 or settings.max_per_group:
        return settings.n * CANDIDATES_PER_SLOT
    return settings.n


def select_strategy_name(settings: Lists, records: Mapping[str, Record]) -> str:
    """Return the key of `STRATEGIES` that `settings` and the fitted `records` call for."""
    ranking = find_record(records, RankingRecord)
    if ranking is None or not settings.is_time_aware:
        return "factors"
    return ranking.strategy


def get_model_table_names(settings: Lists, strategy_name: str) -> list[str]:
    """Return the tables that the strategy and its exploration read besides `catalogue`."""
    if strategy_name == "factors":
        is_used = {"item_factors": settings.blend < 1, "neighbours": settings.blend > 0}
        names = [name for name in is_used if is_used[name]]
    else:
        names = STRATEGY_TABLES[strategy_name]
    if settings.explore and strategy_name != "group_trending" and "item_factors" not in names:
        return [*names, "item_factors"]
    return names


def get_interaction_columns(settings: Lists, strategy_name: str) -> list[str]:
    """Return the columns of `interactions` that the strategy reads besides user, item and hidden."""
    if strategy_name == "factors":
        return ["value"] if settings.blend or settings.explain or settings.explore else []
    if strategy_name in ("trending", "popularity"):
        return ["value"]
    if settings.allows_repeats and strategy_name != "audience":
        return ["value", *TIME_COLUMNS]
    return ["value", "last_event_time"]


def get_time_scale(ranking: RankingRecord) -> TimeScale:
    """Return the time scale of a time-aware `ranking`."""
    assert ranking.reference_time and ranking.window_days
    return TimeScale(ranking.reference_time.timestamp() / SECONDS_PER_DAY, ranking.window_days)


def build_factor_strategy(inputs: ModelInputs) -> Strategy:
    """Rank by factors, by neighbours, or by a blend of both. A model whose table is absent retrieves nothing."""
    blend = inputs.settings.blend
    popularity = ItemScoreSource(inputs.items, inputs.items.popularity)
    retrievals, weights = [], []
    factor_source = None
    if blend < 1 and "item_factors" in inputs.tables:
        factor_source = inputs.build_factor_source(inputs.discounts)
        retrievals.append(Retrieval(factor_source))
        weights.append(1 - blend)
    if blend > 0 and "neighbours" in inputs.tables:
        source = NeighbourSource(inputs.items, inputs.tables["neighbours"], inputs.discounts, inputs.max_bytes)
        retrievals.append(Retrieval(source))
        weights.append(blend)
    if 0 < blend < 1 and retrievals:
        return Strategy("blend", retrievals, popularity, BlendRanker(weights), factor_source)
    if blend == 1:
        return Strategy("neighbours", retrievals, popularity)
    method = factor_source.record.method if factor_source and factor_source.record else "als"
    return Strategy(method, retrievals, popularity, factor_source=factor_source)


def build_trending_strategy(inputs: ModelInputs) -> Strategy:
    """Rank by the item's trend alone."""
    source = ItemScoreSource(inputs.items, inputs.item_features["trend"] * inputs.discounts)
    return Strategy("trending", [Retrieval(source)], source)


def build_popularity_strategy(inputs: ModelInputs) -> Strategy:
    """Retrieve nothing, so that the fallback fills every list with the items that have the most users."""
    return Strategy("popular", [], ItemScoreSource(inputs.items, inputs.items.popularity))


def build_history_strategy(inputs: ModelInputs) -> Strategy:
    """Rank the user's own items by their decayed event counts. Evaluation uses this as a baseline."""
    reference_time = get_record(inputs.records, RankingRecord).reference_time
    reference_day = reference_time.timestamp() / SECONDS_PER_DAY if reference_time else 0
    retrieval = Retrieval(HistorySource(inputs.items, reference_day))
    return Strategy("history", [retrieval], ItemScoreSource(inputs.items, inputs.items.popularity))


def build_ranker_strategy(inputs: ModelInputs) -> Strategy:
    """Rank several sources' candidates by boosted trees. Without trees, the strategy only computes features."""
    items, item_features = inputs.items, inputs.item_features
    scale = get_time_scale(get_record(inputs.records, RankingRecord))
    factor_source = inputs.build_factor_source(inputs.discounts * item_features["lift"] ** LIFT_EXPONENT)
    trending = ItemScoreSource(items, item_features["trend"] * inputs.discounts)
    sources: dict[str, CandidateSource] = {
        "factors": factor_source,
        "trending": trending,
        "popularity": ItemScoreSource(items, items.popularity),
    }
    trees = find_record(inputs.records, TreeEnsembleRecord)
    history_source = None
    if inputs.settings.allows_repeats or (trees and "history" in trees.feature_names):
        sources["history"] = history_source = HistorySource(items, scale.reference_day)
    retrievals = [Retrieval(source, MIN_CANDIDATE_COUNTS[name]) for name, source in sources.items()]
    feature_builder = FeatureBuilder(item_features, factor_source, history_source, scale)
    ranker = None
    if trees:
        source_weights = [float(source is factor_source) for source in sources.values()]
        ranker = BoostedTreeRanker(trees, feature_builder, inputs.discounts, source_weights)
    return Strategy("ranker", retrievals, trending, ranker, factor_source, feature_builder)


def build_buy_again_strategy(inputs: ModelInputs) -> Strategy:
    """Rank only the user's own items, by how often and how recently the user took them, and by the item's demand."""
    item_scores = _align_item_scores(inputs)
    reference_day = get_record(inputs.records, PlacementsRecord).reference_day
    source = HistoryOnlySource(inputs.items, item_scores, partial(score_repeats, reference_day), inputs.discounts)
    fallback = ItemScoreSource(inputs.items, item_scores * inputs.discounts)
    return Strategy("buy_again", [Retrieval(source)], fallback, is_history_only=True)


def build_group_trending_strategy(inputs: ModelInputs) -> Strategy:
    """Rank by demand. A query is a group, or the whole catalogue, with its items as the history."""
    item_scores = _align_item_scores(inputs)
    source = HistoryOnlySource(inputs.items, item_scores, lambda queries: queries.history.data, inputs.discounts)
    fallback = ItemScoreSource(inputs.items, item_scores * inputs.discounts)
    return Strategy("trending", [Retrieval(source)], fallback, is_history_only=True)


def build_item_strategy(name: str, inputs: ModelInputs) -> Strategy:
    """Rank the `item_neighbours` of the query's items, and after them the nearest items by factors."""
    source = SimilarItemSource(inputs.items, inputs.tables["item_neighbours"], inputs.unit_factors, inputs.discounts)
    return Strategy(name, [Retrieval(source)], ItemScoreSource(inputs.items, inputs.items.popularity))


def _align_item_scores(inputs: ModelInputs) -> Array:
    table = inputs.tables["item_scores"]
    rows = lookup_indices(inputs.items.ids, table["item"].combine_chunks())
    return np.append(table["score"].to_numpy(), 0)[rows].astype(np.float32)


STRATEGIES: dict[str, Callable[[ModelInputs], Strategy]] = {
    "factors": build_factor_strategy,
    "trending": build_trending_strategy,
    "popularity": build_popularity_strategy,
    "history": build_history_strategy,
    "ranker": build_ranker_strategy,
    "buy_again": build_buy_again_strategy,
    "group_trending": build_group_trending_strategy,
    "bought_together": partial(build_item_strategy, "bought_together"),
    "similar_items": partial(build_item_strategy, "similar_items"),
    "audience": build_factor_strategy,
}
STRATEGY_TABLES = {
    "trending": ["trending"],
    "popularity": [],
    "history": [],
    "ranker": ["item_factors", "trending"],
    "buy_again": ["item_scores"],
    "group_trending": ["item_scores"],
    "bought_together": ["item_factors", "item_neighbours"],
    "similar_items": ["item_factors", "item_neighbours"],
    "audience": ["item_factors"],
}
