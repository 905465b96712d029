"""Rankers: a weighted sum of the sources' scores, and boosted trees over features."""

import numpy as np
from scipy.special import expit

from cfspark.kernels import Array
from cfspark.kernels.heap import TopK
from cfspark.kernels.trees import sum_trees
from cfspark.ranking.base import Candidates, QueryBatch
from cfspark.ranking.features import PRIOR_FEATURE, FeatureBuilder
from cfspark.schemas.models import TreeEnsembleRecord


class BlendRanker:
    """Sums the retrieval scores with one weight per source, after scaling each source's best score to 1."""

    def __init__(self, weights: list[float]) -> None:
        self._weights = weights

    def compute_features(self, queries: QueryBatch, candidates: Candidates) -> Array:
        features = np.zeros((len(self._weights), len(candidates.items)), np.float32)
        for scores, top_k, positions in zip(features, candidates.retrieved, candidates.positions, strict=True):
            scores[positions] = top_k.scores
        return features

    def predict_scores(self, candidates: Candidates, features: Array) -> Array:
        weights = candidates.repeat_by_row(self.compute_source_weights(candidates.retrieved))
        return (weights * features).sum(axis=0).astype(np.float32)

    def compute_source_weights(self, retrieved: list[TopK]) -> Array:
        weights = np.zeros((len(retrieved), len(retrieved[0].indptr) - 1))
        for source_weights, weight, top_k in zip(weights, self._weights, retrieved, strict=True):
            has_items = np.diff(top_k.indptr) > 0
            best_scores = np.abs(top_k.scores[top_k.indptr[:-1][has_items]]).astype(np.float64)
            source_weights[has_items] = weight / np.maximum(best_scores, 1e-12)
        return weights


class BoostedTreeRanker:
    """Scores a candidate by the logistic function of its prior plus a sum of trees, times the item's discount.

    Args:
        trees: The fitted trees.
        feature_builder: Computes the features that `trees` names.
        discounts: A multiplier for each item.
        source_weights: The weight of each source's terms in an explanation.
    """

    def __init__(
        self, trees: TreeEnsembleRecord, feature_builder: FeatureBuilder, discounts: Array, source_weights: list[float]
    ) -> None:
        self._feature_names = trees.feature_names
        self._feature_builder = feature_builder
        self._discounts = discounts
        self._source_weights = np.array(source_weights)
        self._intercept = np.float32(trees.intercept)
        self._split_features = np.array(trees.split_features, np.uint32)
        self._thresholds = np.array(trees.thresholds, np.float32)
        self._leaf_values = np.array(trees.leaf_values, np.float32)

    def compute_features(self, queries: QueryBatch, candidates: Candidates) -> Array:
        features = self._feature_builder.compute_features(queries, candidates)
        return np.stack([features[name] for name in self._feature_names])

    def predict_scores(self, candidates: Candidates, features: Array) -> Array:
        logits = sum_trees(features, self._split_features, self._thresholds, self._leaf_values)
        logits += features[self._feature_names.index(PRIOR_FEATURE)] + self._intercept
        return expit(logits) * self._discounts.take(candidates.items)

    def compute_source_weights(self, retrieved: list[TopK]) -> Array:
        return np.repeat(self._source_weights[:, None], len(retrieved[0].indptr) - 1, axis=1)
