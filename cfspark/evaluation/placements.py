"""Scores each placement on held-out events, beside a baseline that follows the same rules."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy import sparse

from cfspark.config import Config, Events
from cfspark.config.placements import Placements, ResolvedPlacement
from cfspark.data.dataset import Dataset, preferences, select_event_types, strengths
from cfspark.evaluation.metrics import Z_95, Scores, compute_accuracy
from cfspark.inference import select_item_columns
from cfspark.kernels import Array
from cfspark.kernels.arrays import encode_ids, lookup_indices
from cfspark.models.base import FittedModel
from cfspark.models.baskets import RAW_PAIR_COUNTS, select_basket_lines
from cfspark.placements import PlacementEstimator, build_placement_tables, select_placement_rows
from cfspark.ranking.base import ItemIndex
from cfspark.ranking.placements import PlacementModel, build_group_queries, get_history_name
from cfspark.ranking.recommender import flatten_lists
from cfspark.ranking.rules import find_allowed_items
from cfspark.ranking.strategies import count_candidates

TRENDING_WINDOW_DAYS = 1, 3, 7, 14, 28, 91
ITEM_BATCH_SIZE = 512  # items whose test pairs are materialised at once
END_OF_TIME = datetime(9000, 1, 1, tzinfo=UTC)


class PlacementEvaluator:
    """Scores the named placements of `config`. Each result has the system `model` and one baseline.

    Args:
        dataset: The training data.
        test_events: All held-out events.
        test_users: The sample of users, in the column `user`. Audiences are scored on all users.
        config: Supplies the placements and `evaluation.k`.
        model: The shared models, fitted to `dataset`.
    """

    def __init__(
        self, dataset: Dataset, test_events: DataFrame, test_users: DataFrame, config: Config, model: FittedModel
    ) -> None:
        self._dataset, self._test_events, self._test_users, self._config = dataset, test_events, test_users, config
        self._k = config.evaluation.k
        self._placements: Placements = {
            name: placement if placement.kind == "audience" else self._shorten_lists(placement)
            for name, placement in config.resolve_placements().items()
        }
        self._estimator = PlacementEstimator(dataset, config, model, self._placements)
        self._model = self._estimator.fit(list(config.placements))
        self._catalogue = select_item_columns(dataset.catalogue, self._model.tables).toArrow()
        self._items = ItemIndex.from_catalogue(self._catalogue)

    def score_placements(self) -> dict[str, Scores]:
        """Return the metrics by placement, then by system. A placement without test pairs is left out."""
        scorers = {
            "user": self._score_user_lists,
            "group": self._score_trending,
            "item": self._score_item_lists,
            "audience": self._score_audience,
        }
        placements = (self._placements[name] for name in self._config.placements)
        try:
            scores = {placement.name: scorers[placement.query_type](placement) for placement in placements}
        finally:
            self._model.unpersist()
        return {name: systems for name, systems in scores.items() if systems["model"]["lists"]}

    def _score_user_lists(self, placement: ResolvedPlacement) -> Scores:
        history_name, users = get_history_name(placement), self._test_users
        history = self._model.tables.get(history_name, self._dataset.interactions).join(users, "user", "semi")
        test_pairs = self._select_test_pairs(placement).join(users, "user", "semi")
        if placement.kind == "for_you" or placement.has_separate_history:
            test_pairs = test_pairs.join(history.where("hidden"), ["user", "item"], "anti")
        if placement.kind == "buy_again":
            test_pairs = test_pairs.join(preferences(history), ["user", "item"], "semi")
            lines = self._select_lines(self._dataset.events, placement, self._config.events, self._dataset.until)
            order_counts = lines.groupBy("user", "item").agg(F.count("*").alias("value"))
            hidden = F.col("hidden") & F.lit(placement.has_separate_history)
            counted_history = preferences(history).select("user", "item", hidden.alias("hidden"))
            baseline_name = "own order counts"
            baseline_tables = {
                f"interactions/{placement.name}": counted_history.join(order_counts, ["user", "item"]),
                f"item_scores/{placement.name}": self._dataset.catalogue.select("item", F.lit(1.0).alias("score")),
            }
            baseline_rows = self._build_baseline(replace(placement, has_separate_history=True), baseline_tables)
        else:
            baseline_name = "popularity"
            baseline_rows = self._build_baseline(placement, {history_name: history})
        pairs = self._collect_allowed_pairs(test_pairs, placement)
        systems = {"model": self._build_lists(placement), baseline_name: baseline_rows}
        return {name: self._score_pairs(rows.toArrow().to_pandas(), pairs) for name, rows in systems.items()}

    def _score_trending(self, placement: ResolvedPlacement) -> Scores:
        """Score the list for all groups. The baseline is the fixed window that scores best on the test pairs."""
        pairs = self._collect_allowed_pairs(
            self._select_test_pairs(placement).join(self._test_users, "user", "semi"), placement
        )
        users = pairs[["user"]].drop_duplicates()

        def score_items(item_scores: pa.Table) -> dict[str, float]:
            tables = {"catalogue": self._catalogue, f"item_scores/{placement.name}": item_scores}
            recommender = PlacementModel(tables, self._model.records).build_recommender(placement)
            rows = flatten_lists(recommender.recommend(build_group_queries(recommender.items, False)))
            return self._score_pairs(users.merge(rows.select(["item", "rank"]).to_pandas(), "cross"), pairs)

        scores = {"model": score_items(self._model.tables[f"item_scores/{placement.name}"].toArrow())}
        if not self._dataset.timeline.daily_counts:
            return scores
        counts = count_recent_users(self._estimator.select_timed_history(placement), self._dataset)
        baselines = {
            f"best window, {days} day(s)": score_items(pa.table({"item": counts.index, "score": counts[days]}))
            for days in TRENDING_WINDOW_DAYS
        }
        best_name = max(baselines, key=lambda name: baselines[name]["ndcg"])
        return scores | {best_name: baselines[best_name]}

    def _score_item_lists(self, placement: ResolvedPlacement) -> Scores:
        """A test pair is two items of one basket or, for `similar_items`, of one user."""
        table_name = f"item_neighbours/{placement.name}"
        lines = self._select_lines(self._test_events, placement, self._test_settings, END_OF_TIME)
        if placement.kind == "bought_together":
            k = count_candidates(placement.settings)
            baseline_name = "pair counts"
            neighbours = self._estimator.fit_baskets(placement, self._model.tables, RAW_PAIR_COUNTS, k)
        else:
            baseline_name, neighbours = "popularity", self._model.tables[table_name].limit(0)
            lines = lines.withColumn("basket", F.col("user"))
        table = lines.select("basket", "item").toArrow()
        basket_ids, rows, _ = encode_ids(table["basket"])
        columns = lookup_indices(table["item"], self._items.ids)
        entries = np.ones(np.count_nonzero(columns >= 0), np.float32), (rows[columns >= 0], columns[columns >= 0])
        baskets = sparse.csr_array(entries, (len(basket_ids), len(self._items)))
        score_rows = partial(self._score_baskets, baskets, find_allowed_items(self._items, placement.settings))
        baseline_rows = self._build_baseline(placement, {table_name: neighbours})
        return {"model": score_rows(self._build_lists(placement)), baseline_name: score_rows(baseline_rows)}

    def _score_audience(self, placement: ResolvedPlacement) -> Scores:
        """Without item factors, an audience is ordered by the users' recent activity."""
        tables = {name: self._model.tables.get(name) for name in ("user_factors", get_history_name(placement))}
        baseline_tables = {name: table for name, table in tables.items() if table is not None}
        baseline_tables["item_factors"] = self._model.tables["item_factors"].limit(0)
        systems = {
            "model": self._build_lists(placement),
            "active users": self._build_baseline(placement, baseline_tables),
        }
        test_pairs = self._select_test_pairs(placement).withColumn("is_hit", F.lit(True))
        scores = {}
        for name, rows in systems.items():
            counts = F.count_distinct("item"), F.count("*"), F.count("is_hit")
            list_count, row_count, hit_count = rows.join(test_pairs, ["user", "item"], "left").agg(*counts).collect()[0]
            scores[name] = {"lists": list_count, "hits": hit_count, "precision": hit_count / max(row_count, 1)}
        return scores

    @property
    def _test_settings(self) -> Events:
        return Events(kind=self._config.events.kind, weights=self._config.events.weights)

    def _shorten_lists(self, placement: ResolvedPlacement) -> ResolvedPlacement:
        changes = {"n": self._k, "explain": 0, "explore": min(placement.settings.explore, self._k)}
        return replace(placement, settings=placement.settings.model_copy(update=changes))

    def _build_lists(self, placement: ResolvedPlacement, model: FittedModel | None = None) -> DataFrame:
        users = self._test_users if placement.query_type == "user" else None
        placements = {**self._placements, placement.name: placement}
        names, compute = [placement.name], self._config.compute
        lists = build_placement_tables(model or self._model, self._dataset, placements, names, compute, users)
        return select_placement_rows(lists.tables, placement, False)

    def _build_baseline(self, placement: ResolvedPlacement, tables: Mapping[str, DataFrame]) -> DataFrame:
        """Return the lists of `placement` from `tables` alone, without exploration and `distinct_from`."""
        settings = placement.settings.model_copy(update={"distinct_from": (), "explore": 0, "ranking": "factors"})
        statistics = {name: rows for name, rows in self._model.tables.items() if name == "item_statistics"}
        model = FittedModel({**tables, **statistics}, self._model.records)
        return self._build_lists(replace(placement, settings=settings), model)

    def _select_test_pairs(self, placement: ResolvedPlacement) -> DataFrame:
        events = select_event_types(self._test_events, self._test_settings, placement.options.event_types)
        pairs = preferences(strengths(events, self._test_settings))
        if self._config.ratings:
            pairs = pairs.where(F.col("value") >= self._dataset.interactions.select(F.avg("value")).scalar())
        return pairs.select("user", "item")

    def _select_lines(
        self, events: DataFrame, placement: ResolvedPlacement, settings: Events, until: datetime
    ) -> DataFrame:
        events = select_event_types(
            events.join(self._test_users, "user", "semi"), settings, placement.options.event_types
        )
        return select_basket_lines(events, settings, until, self._dataset.timezone, "user")

    def _collect_allowed_pairs(self, pairs: DataFrame, placement: ResolvedPlacement) -> pd.DataFrame:
        table = pairs.toArrow()
        is_allowed = np.append(find_allowed_items(self._items, placement.settings), False)
        return table.filter(is_allowed[lookup_indices(table["item"], self._items.ids)]).to_pandas()

    def _score_pairs(self, rows: pd.DataFrame, test_pairs: pd.DataFrame) -> dict[str, float]:
        relevant_counts = test_pairs.groupby("user").size()
        matches = rows.merge(test_pairs, on=["user", "item"])
        hits = np.zeros((len(relevant_counts), self._k), bool)
        hits[relevant_counts.index.get_indexer(matches["user"]), matches["rank"].to_numpy(int) - 1] = True
        return _summarise_hits(hits, relevant_counts.to_numpy())

    def _score_baskets(self, baskets: sparse.csr_array, is_allowed: Array, lists: DataFrame) -> dict[str, float]:
        table = lists.toArrow()
        items, neighbours = (lookup_indices(table[name], self._items.ids) for name in ("item", "neighbour"))
        listed_items = np.full((len(self._items), self._k), len(self._items))  # an extra column has no pairs
        listed_items[items, table["rank"].to_numpy() - 1] = neighbours
        baskets_by_item = baskets.T.tocsr()
        query_items = np.flatnonzero(np.diff(baskets_by_item.indptr))
        hits, relevant_counts = np.zeros(listed_items.shape, bool), np.zeros(len(self._items), int)
        for start in range(0, len(query_items), ITEM_BATCH_SIZE):
            batch = query_items[start : start + ITEM_BATCH_SIZE]
            is_pair = np.pad((baskets_by_item[batch] @ baskets > 0).toarray() & is_allowed, ((0, 0), (0, 1)))
            is_pair[np.arange(len(batch)), batch] = False
            hits[batch], relevant_counts[batch] = np.take_along_axis(is_pair, listed_items[batch], 1), is_pair.sum(1)
        is_scored = relevant_counts > 0
        slot_counts = np.bincount(listed_items[is_scored].ravel(), minlength=len(self._items))[: len(self._items)]
        top_item_share = int(slot_counts.max()) / max(int(is_scored.sum()), 1)
        return _summarise_hits(hits[is_scored], relevant_counts[is_scored]) | {"top_item_share": top_item_share}


def count_recent_users(interactions: DataFrame, dataset: Dataset) -> pd.DataFrame:
    """Return each item's users in each of `TRENDING_WINDOW_DAYS`, plus a fraction that orders ties by all users."""
    reference_time = dataset.timeline.find_reference_time()
    window_counts = [
        F.count_if(F.col("last_event_time") >= F.lit(reference_time - timedelta(days))).alias(str(days))
        for days in TRENDING_WINDOW_DAYS
    ]
    counts = preferences(interactions).groupBy("item").agg(F.count("*").alias("users"), *window_counts)
    frame = counts.toArrow().to_pandas().set_index("item")
    tie_breaks = frame["users"] / (frame["users"].max() + 1)
    return pd.DataFrame({days: frame[str(days)] + tie_breaks for days in TRENDING_WINDOW_DAYS})


def _summarise_hits(hits: Array, relevant_counts: Array) -> dict[str, float]:
    if not len(hits):
        return {"lists": 0, "ndcg": 0}
    metrics = compute_accuracy(hits, relevant_counts)
    error = Z_95 * metrics["ndcg"].std(ddof=1) / len(hits) ** 0.5 if len(hits) > 1 else 1
    means = {name: float(metrics[name].mean()) for name in ("ndcg", "recall", "precision")}
    return {"lists": len(hits), "hits": int(hits.sum()), "ndcg_error": float(error)} | means
