"""Fits boosted trees with XGBoost, and converts them to arrays so that serving needs no booster."""

import json
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit
lazy import xgboost

from cfspark.kernels import Array
from cfspark.kernels.trees import TREE_DEPTH
from cfspark.ranking.features import PRIOR_FEATURE
from cfspark.schemas.models import TreeEnsembleRecord

TREE_COUNT = 30
BOOSTER_PARAMS: dict[str, Any] = {
    "objective": "binary:logistic",
    "max_depth": TREE_DEPTH,
    "learning_rate": 0.25,
    "colsample_bytree": 0.6,
    "reg_lambda": 10,
    "min_child_weight": 2,
    "max_bin": 64,
    "nthread": 1,  # keeps the trees independent of the number of cores
}
NODE_COUNT = 2**TREE_DEPTH - 1  # internal nodes of a complete tree


class TrainingRows(NamedTuple):
    """One row per (user, candidate)."""

    feature_names: list[str]
    features: Array  # rows by features
    labels: Array


def fit_trees(rows: TrainingRows, seed: int) -> TreeEnsembleRecord:
    """Fit trees whose sum, with the intercept and the prior feature, is the logit of `rows.labels`."""
    priors = rows.features[:, rows.feature_names.index(PRIOR_FEATURE)]
    intercept = float(logit(np.clip(rows.labels.mean(), 1e-6, 1 - 1e-6)) - priors.mean(dtype=np.float64))
    return convert_booster(fit_booster(rows, priors + intercept, seed), intercept)


def fit_booster(rows: TrainingRows, initial_logits: Array, seed: int) -> xgboost.Booster:
    """Fit a binary classifier to `rows`, starting from `initial_logits`."""
    matrix = xgboost.QuantileDMatrix(
        rows.features,
        rows.labels,
        base_margin=initial_logits,
        feature_names=rows.feature_names,
        max_bin=BOOSTER_PARAMS["max_bin"],
        nthread=BOOSTER_PARAMS["nthread"],
    )
    return xgboost.train(BOOSTER_PARAMS | {"seed": seed % 2**31}, matrix, TREE_COUNT)


def average_ensembles(ensembles: list[TreeEnsembleRecord], weights: list[float]) -> TreeEnsembleRecord:
    """Return one ensemble whose logit is the weighted mean of those of `ensembles`, which have the same features."""
    fractions = np.divide(weights, sum(weights))
    leaf_values = [
        np.multiply(trees.leaf_values, fraction) for trees, fraction in zip(ensembles, fractions, strict=True)
    ]
    return TreeEnsembleRecord(
        feature_names=ensembles[0].feature_names,
        split_features=[nodes for trees in ensembles for nodes in trees.split_features],
        thresholds=[nodes for trees in ensembles for nodes in trees.thresholds],
        leaf_values=np.concatenate(leaf_values).tolist(),
        intercept=float(fractions @ [trees.intercept for trees in ensembles]),
    )


def convert_booster(booster: xgboost.Booster, intercept: float) -> TreeEnsembleRecord:
    """Return the trees of `booster` as complete trees. A leaf above the last level is copied to its descendants."""
    learner = json.loads(booster.save_raw("json"))["learner"]
    split_features, thresholds, leaf_values = [], [], []
    for tree in learner["gradient_booster"]["model"]["trees"]:
        nodes = [0]
        for index in range(NODE_COUNT):
            node = nodes[index]
            is_leaf = tree["left_children"][node] < 0
            nodes += [node, node] if is_leaf else [tree["left_children"][node], tree["right_children"][node]]
        split_features.append([tree["split_indices"][node] for node in nodes[:NODE_COUNT]])
        # XGBoost stores a leaf's value as its split condition.
        thresholds.append([tree["split_conditions"][node] for node in nodes[:NODE_COUNT]])
        leaf_values.append([tree["split_conditions"][node] for node in nodes[NODE_COUNT:]])
    return TreeEnsembleRecord(
        feature_names=learner["feature_names"],
        split_features=split_features,
        thresholds=thresholds,
        leaf_values=leaf_values,
        intercept=intercept,
    )
