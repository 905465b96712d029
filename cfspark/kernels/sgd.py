"""One epoch of Funk's stochastic gradient descent, on factors with the column layout of biased ALS."""

from functools import cache
from typing import NamedTuple

import numpy as np

from cfspark.kernels import Array
from cfspark.kernels.compiler import Kernel, compile_kernel
from cfspark.kernels.vector import compute_dot, load_vector, prefetch_row, store_vector

PREFETCH_DISTANCE = 8  # In ratings.


class Ratings(NamedTuple):
    """Ratings in coordinate format: uint32 user and item indices, and float32 values."""

    users: Array
    items: Array
    values: Array

    def slice_rows(self, start: int, stop: int | None) -> Ratings:
        """Return a view of ratings `start:stop`."""
        return Ratings(self.users[start:stop], self.items[start:stop], self.values[start:stop])


def run_epoch(
    ratings: Ratings, user_factors: Array, item_factors: Array, trainable_masks: Array, learning_rate: float, reg: float
) -> float:
    """Update both factor matrices in place with one gradient step per rating.

    Args:
        ratings: The ratings, in the order of the steps.
        user_factors: A float32 matrix with a padded width.
        item_factors: A float32 matrix of the same width.
        trainable_masks: One float32 row for users and one for items, with 0 in constant columns and 1 elsewhere.
        learning_rate: The step size. With 0, the function only evaluates the error.
        reg: The L2 coefficient.
    Returns: The sum of squared errors, each measured before its step.
    """
    kernel = _compile_epoch_kernel(user_factors.shape[1])
    return kernel(*ratings, user_factors, item_factors, trainable_masks, learning_rate, reg)


@cache
def _compile_epoch_kernel(width: int) -> Kernel:
    def update_factors(
        users: Array,
        items: Array,
        ratings: Array,
        user_factors: Array,
        item_factors: Array,
        trainable_masks: Array,
        learning_rate: float,
        reg: float,
    ) -> float:
        user_rates = learning_rate * load_vector(trainable_masks, 0, width)
        item_rates = learning_rate * load_vector(trainable_masks, 1, width)
        squared_error = 0.0
        for index in range(len(ratings)):
            prefetch_index = min(index + PREFETCH_DISTANCE, len(ratings) - 1)
            prefetch_row(user_factors, users[prefetch_index], width)
            prefetch_row(item_factors, items[prefetch_index], width)
            user = load_vector(user_factors, users[index], width)
            item = load_vector(item_factors, items[index], width)
            error = ratings[index] - compute_dot(user, item)
            store_vector(user_factors, users[index], user + user_rates * (error * item - reg * user))
            store_vector(item_factors, items[index], item + item_rates * (error * user - reg * item))
            squared_error += np.float64(error) ** 2
        return squared_error

    signature = "f8(u4[::1], u4[::1], f4[::1], f4[:, ::1], f4[:, ::1], f4[:, ::1], f4, f4)"
    return compile_kernel(update_factors, signature, width)
