"""Ranking metrics for a sample of users, as MLlib's `RankingMetrics` defines them. This module needs no Spark."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from cfspark.kernels import Array
from cfspark.kernels.ndcg import compute_ndcg

ACCURACY_METRICS = "ndcg", "recall", "precision", "map", "mrr", "hit_rate"
RATING_METRICS = "rmse", "mae"
EXPOSURE_METRICS = "coverage", "novelty", "gini"
Z_95 = 1.96

type Scores = dict[str, dict[str, float]]  # by segment, then by metric


class SystemScores(NamedTuple):
    """One system's `scores`, and the values that they average, with a row per user and a column per metric."""

    scores: Scores
    user_metrics: pd.DataFrame


class PairedDifference(NamedTuple):
    """The mean of per-user differences, and the half-width of its 95% interval."""

    mean: float
    error: float


@dataclass(frozen=True)
class TopNEvaluator:
    """Scores lists against held-out pairs."""

    test_pairs: pd.DataFrame  # user, item
    history_counts: pd.Series  # the number of training pairs of each user of `test_pairs`
    user_counts: pd.Series  # the number of training users of each item
    k: int

    def score_lists(self, lists: pd.DataFrame) -> SystemScores:
        """Score rows of (user, item, rank), for all users and for each of the segments light, heavy and cold.

        The segment `cold_items` counts only the test pairs whose item has no training user.
        """
        users = self.history_counts.index
        lists = lists[lists["user"].isin(users) & (lists["rank"] <= self.k)]
        lists = lists.sort_values("rank").drop_duplicates(["user", "item"])
        user_metrics = self._score_users(lists, self.test_pairs)
        counts = self.history_counts.reindex(user_metrics.index)
        median_count = counts[counts > 0].median()
        warm_items = self.user_counts.index[self.user_counts > 0]
        segments = {
            "all": user_metrics,
            "light": user_metrics[(counts > 0) & (counts <= median_count)],
            "heavy": user_metrics[counts > median_count],
            "cold": user_metrics[counts == 0],
            "cold_items": self._score_users(lists, self.test_pairs[~self.test_pairs["item"].isin(warm_items)]),
        }
        scores: Scores = {}
        for segment, metrics in segments.items():
            if len(metrics):
                listed_items = lists["item"][lists["user"].isin(metrics.index)]
                scores[segment] = {"users": len(metrics), **self._compute_exposure_metrics(listed_items)}
                for name in ACCURACY_METRICS:
                    values = metrics[name].to_numpy()
                    scores[segment] |= {name: float(values.mean()), f"{name}_error": _compute_error(values)}
        return SystemScores(scores, user_metrics)

    def _score_users(self, lists: pd.DataFrame, test_pairs: pd.DataFrame) -> pd.DataFrame:
        """Return the `ACCURACY_METRICS` of each user of `test_pairs`."""
        relevant_counts = test_pairs.groupby("user").size()
        matches = lists.merge(test_pairs, on=["user", "item"])
        hits = np.zeros((len(relevant_counts), self.k), bool)
        hits[relevant_counts.index.get_indexer(matches["user"]), matches["rank"].to_numpy(int) - 1] = True
        return pd.DataFrame(compute_accuracy(hits, relevant_counts.to_numpy()), relevant_counts.index)

    def _compute_exposure_metrics(self, listed_items: pd.Series) -> dict[str, float]:
        """Return the fraction of items listed, their mean self-information in bits, and the Gini index of exposure."""
        exposures = listed_items.value_counts().reindex(self.user_counts.index, fill_value=0).to_numpy()
        slot_count, item_count = max(exposures.sum(), 1), len(exposures)
        information = -np.log2(np.maximum(self.user_counts.to_numpy(), 1) / self.user_counts.sum())
        gini = (2 * np.arange(1, item_count + 1) - item_count - 1) @ np.sort(exposures) / (item_count * slot_count)
        novelty = exposures @ information / slot_count
        return {"coverage": float(np.mean(exposures > 0)), "novelty": float(novelty), "gini": float(gini)}


def compute_accuracy(hits: Array, relevant_counts: Array) -> dict[str, Array]:
    """Return each user's `ACCURACY_METRICS`, from a users by k matrix of `hits` and their `relevant_counts`."""
    k = hits.shape[1]
    ranks = np.arange(1, k + 1)
    return {
        "ndcg": compute_ndcg(hits, relevant_counts),
        "recall": hits.sum(axis=1) / relevant_counts,
        "precision": hits.sum(axis=1) / k,
        "map": (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / np.minimum(relevant_counts, k),
        "mrr": (hits / ranks).max(axis=1),
        "hit_rate": hits.any(axis=1).astype(float),
    }


def compute_paired_difference(first: pd.Series, second: pd.Series) -> PairedDifference:
    """Return `first` minus `second`, over the users that both have."""
    differences = (first - second).dropna().to_numpy()
    return PairedDifference(float(differences.mean()) if len(differences) else 0, _compute_error(differences))


def average_scores(folds: list[Scores]) -> Scores:
    """Return the mean of each segment's metrics over `folds`."""
    table = pd.concat(pd.DataFrame(fold).T for fold in folds).groupby(level=0, sort=False).mean()
    return {
        str(segment): {str(name): float(value) for name, value in row.dropna().items()}
        for segment, row in table.iterrows()
    }


def _compute_error(values: Array) -> float:
    return float(Z_95 * values.std(ddof=1) / len(values) ** 0.5) if len(values) > 1 else 1
