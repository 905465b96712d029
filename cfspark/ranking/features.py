"""The features of the boosted ranker. Training and serving both compute them here."""

import numpy as np
from scipy import sparse

from cfspark.data.trends import MAX_AGE_DAYS, TREND_HALF_LIVES, TimeScale, compute_shares
from cfspark.kernels import Array
from cfspark.kernels.candidates import divide_by_row_maximum, find_entries, rank_within_rows
from cfspark.ranking.base import Candidates, ItemIndex, QueryBatch
from cfspark.ranking.sources import FactorSource, HistorySource

MIN_CANDIDATE_COUNTS = {"factors": 32, "trending": 16, "popularity": 16, "history": 40}  # by source
LIFT_EXPONENT = 0.4  # the ranker's factor source multiplies scores by this power of the item's lift
RECENT_ITEM_COUNT = 13  # history items in the recent vector
RECENT_HALF_LIFE = 2  # of their weights, in history items
LIFT_SMOOTHING = 1e-7
# The trees correct this linear score. It also orders candidates that fall in the same leaves.
PRIOR_FEATURE = "prior"
PRIOR_WEIGHTS = {"factors_trend_ratio": 0.6, "factors_recent_ratio": 0.6, "history_ratio": 1.8}

type Features = dict[str, Array]


def compute_item_features(items: ItemIndex, trends: Features) -> Features:
    """Return one value per item for each feature. `trends` are the aligned columns of the `trending` table."""
    features = {name: compute_shares(trends[name]) for name in (*TREND_HALF_LIVES, "adoption")}
    smoothed_popularity = items.popularity + LIFT_SMOOTHING
    features |= {
        "popularity": items.popularity,
        "lift": (features["trend"] + LIFT_SMOOTHING) / smoothed_popularity,
        "lift_slow": (features["trend_slow"] + LIFT_SMOOTHING) / smoothed_popularity,
        "repeat_rate": trends["repeat_users"] / (items.user_counts + 1),
        "item_age": trends["age_days"],
        "item_idle": trends["idle_days"],
    }
    return {name: values.astype(np.float32) for name, values in features.items()}


class FeatureBuilder:
    """Computes score, item, user and pair features for candidates.

    Args:
        item_features: The result of `compute_item_features`.
        factor_source: Supplies the item factors.
        history_source: Scores the user's own items, or None if `lists.exclude` excludes them all.
        scale: The origin of ages.
    """

    def __init__(
        self,
        item_features: Features,
        factor_source: FactorSource,
        history_source: HistorySource | None,
        scale: TimeScale,
    ) -> None:
        self._item_features = item_features
        self._factor_source = factor_source
        self._history_source = history_source
        self._scale = scale
        self._trend_boosts = np.sqrt(item_features["lift"])
        self._log_popularity = np.log(item_features["popularity"] + LIFT_SMOOTHING)
        self._inverse_gram = factor_source.solver.invert_shared_matrix()

    def compute_features(self, queries: QueryBatch, candidates: Candidates) -> Features:
        """Return one float32 value per candidate for each feature."""
        assert queries.times is not None
        ages = self._scale.compute_ages(queries.times.last_days)
        features = self._compute_score_features(queries, candidates, ages)
        items = candidates.items.astype(np.intp)
        features |= {name: values.take(items) for name, values in self._item_features.items()}
        user_features = self._compute_user_features(queries, ages)
        features |= {name: candidates.repeat_by_row(values) for name, values in user_features.items()}
        if self._history_source:
            features |= self._compute_pair_features(queries, candidates, self._history_source.score_history(queries))
        prior = np.zeros(len(items), np.float32)
        for name, weight in PRIOR_WEIGHTS.items():
            if name in features:
                prior += weight * np.maximum(features[name], 0)
        return features | {PRIOR_FEATURE: prior}

    def _compute_score_features(self, queries: QueryBatch, candidates: Candidates, ages: Array) -> Features:
        assert queries.vectors is not None
        factor_scores = self._factor_source.compute_dots(queries.vectors, candidates)
        scores = {
            "factors": factor_scores,
            "factors_trend": np.maximum(factor_scores, 0) * self._trend_boosts.take(candidates.items),
            "factors_recent": self._factor_source.compute_dots(self._compute_recent_vectors(queries, ages), candidates),
        }
        ratios = {f"{name}_ratio": divide_by_row_maximum(candidates.indptr, values) for name, values in scores.items()}
        return scores | ratios

    def _compute_recent_vectors(self, queries: QueryBatch, ages: Array) -> Array:
        """Approximate a fold-in of each user's latest items, with one normal matrix for all users."""
        history, source = queries.history, self._factor_source
        ranks = rank_within_rows(history.indptr.astype(np.int64), ages, RECENT_ITEM_COUNT)
        weights = np.where(ranks < RECENT_ITEM_COUNT, np.exp2(-ranks / RECENT_HALF_LIFE), 0)
        recent = sparse.csr_array((weights, source.factor_rows[history.indices], history.indptr.copy()), history.shape)
        recent.eliminate_zeros()
        return recent @ source.factors @ self._inverse_gram

    def _compute_user_features(self, queries: QueryBatch, ages: Array) -> Features:
        lengths = np.diff(queries.history.indptr)
        has_history = lengths > 0
        starts = queries.history.indptr[:-1][has_history]
        idle_days = np.full(len(queries), MAX_AGE_DAYS, np.float32)
        idle_days[has_history] = np.maximum(np.minimum.reduceat(ages, starts), 0)
        mean_log_popularity = np.zeros(len(queries), np.float32)
        log_popularity = self._log_popularity[queries.history.indices]
        mean_log_popularity[has_history] = np.add.reduceat(log_popularity, starts, dtype=float) / lengths[has_history]
        return {
            "history_length": lengths.astype(np.float32),
            "user_idle": idle_days,
            "mean_log_popularity": mean_log_popularity,
        }

    def _compute_pair_features(self, queries: QueryBatch, candidates: Candidates, history_scores: Array) -> Features:
        times = queries.times
        assert times is not None
        last_ages = np.maximum(self._scale.compute_ages(times.last_days), 0)
        first_ages = np.maximum(self._scale.compute_ages(times.first_days), 0)
        mean_intervals = (first_ages - last_ages) / np.maximum(times.event_counts - 1, 1)
        # Each feature of the history's entries, with its value for an item outside the history.
        columns = {
            "history": (history_scores, 0),
            "pair_strength": (queries.history.data, 0),
            "pair_count": (times.event_counts, 0),
            "pair_age": (first_ages, 0),
            "pair_idle": (last_ages, 2 * MAX_AGE_DAYS),
            "pair_overdue": (last_ages / (mean_intervals + 1), 2 * MAX_AGE_DAYS),
        }
        entries = find_entries(candidates.indptr, candidates.items, queries.history)
        features = {name: np.append(values, np.float32(absent))[entries] for name, (values, absent) in columns.items()}
        return features | {"history_ratio": divide_by_row_maximum(candidates.indptr, features["history"])}
