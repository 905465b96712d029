"""Prediction with complete binary trees of depth 3. It has no branches, so it vectorises across candidates."""

import numpy as np

from cfspark.kernels import Array
from cfspark.kernels.compiler import define_kernel

TREE_DEPTH = 3
TILE_SIZE = 256  # candidates whose features stay in the L1 cache while all trees are applied


def sum_trees(features: Array, split_features: Array, thresholds: Array, leaf_values: Array) -> Array:
    """Return each candidate's sum of leaf values.

    Args:
        features: Features by candidates, float32, without NaN.
        split_features: Trees by 7 internal nodes in level order: the feature that each node tests.
        thresholds: Trees by 7: a feature at or above the threshold selects the right child.
        leaf_values: Trees by 8.
    """
    sums = np.empty(features.shape[1], np.float32)
    _sum_trees(features, split_features, thresholds, leaf_values, sums)
    return sums


@define_kernel("void(f4[:, ::1], u4[:, ::1], f4[:, ::1], f4[:, ::1], f4[::1])")
def _sum_trees(features: Array, split_features: Array, thresholds: Array, leaf_values: Array, sums: Array) -> None:
    tile = np.zeros((len(features), TILE_SIZE), np.float32)
    tile_sums = np.empty(TILE_SIZE, np.float32)
    for start in range(0, len(sums), TILE_SIZE):
        count = min(TILE_SIZE, len(sums) - start)
        for feature in range(len(features)):
            for index in range(count):
                tile[feature, index] = features[feature, np.uint64(start + index)]
        tile_sums[:] = 0
        for tree in range(len(thresholds)):
            f0, f1, f2, f3 = (
                split_features[tree, 0],
                split_features[tree, 1],
                split_features[tree, 2],
                split_features[tree, 3],
            )
            f4, f5, f6 = split_features[tree, 4], split_features[tree, 5], split_features[tree, 6]
            t0, t1, t2, t3 = thresholds[tree, 0], thresholds[tree, 1], thresholds[tree, 2], thresholds[tree, 3]
            t4, t5, t6 = thresholds[tree, 4], thresholds[tree, 5], thresholds[tree, 6]
            v0, v1, v2, v3 = leaf_values[tree, 0], leaf_values[tree, 1], leaf_values[tree, 2], leaf_values[tree, 3]
            v4, v5, v6, v7 = leaf_values[tree, 4], leaf_values[tree, 5], leaf_values[tree, 6], leaf_values[tree, 7]
            for index in range(TILE_SIZE):
                node3 = v1 if tile[f3, index] >= t3 else v0
                node4 = v3 if tile[f4, index] >= t4 else v2
                node5 = v5 if tile[f5, index] >= t5 else v4
                node6 = v7 if tile[f6, index] >= t6 else v6
                node1 = node4 if tile[f1, index] >= t1 else node3
                node2 = node6 if tile[f2, index] >= t2 else node5
                tile_sums[index] += node2 if tile[f0, index] >= t0 else node1
        for index in range(count):
            sums[start + index] = tile_sums[index]
