"""The implicit library, on Python 3.14. Its import is not timed."""

import time

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse

from benchmarks.matrices import (
    ALPHA,
    LIST_LENGTH,
    PEER_ITERATIONS,
    REG_BY_NU,
    compute_loss,
    read_matrix,
    read_matrix_and_factors,
    sample_rows,
)
from benchmarks.timing import CORE_COUNT, extrapolate_seconds


def train_als(data_path, rank):
    """Time PEER_ITERATIONS iterations."""
    start_time = time.perf_counter()
    matrix = read_matrix(data_path)[0]
    confidences = matrix.copy()
    confidences.data = 1 + ALPHA * matrix.data
    model = AlternatingLeastSquares(
        rank, REG_BY_NU[0], iterations=PEER_ITERATIONS, num_threads=CORE_COUNT, random_state=0
    )
    model.fit(confidences, show_progress=False)
    seconds = time.perf_counter() - start_time
    return {"seconds": seconds, "loss": compute_loss(matrix, model.user_factors, model.item_factors, nu=0)}


def recommend_top_n(data_path, model_path, fraction):
    """Time top-N without seen items, from a `fraction` of the users, with the factors that cfspark saved."""
    start_time = time.perf_counter()
    matrix, user_factors, item_factors = read_matrix_and_factors(data_path, model_path)
    model = AlternatingLeastSquares(item_factors.shape[1], num_threads=CORE_COUNT)
    model.user_factors, model.item_factors = user_factors, item_factors
    setup_seconds = time.perf_counter() - start_time

    def recommend_for_sample(sample_fraction):
        rows = sample_rows(len(user_factors), sample_fraction, CORE_COUNT)
        model.recommend(rows, matrix[rows], LIST_LENGTH)

    return {"seconds": setup_seconds + extrapolate_seconds(recommend_for_sample, fraction)}


def train_default_model(matrix_path, factors_path):
    """Fit the library's default model to a saved SciPy matrix, and save the arrays `users` and `items`."""
    model = AlternatingLeastSquares(random_state=0)
    model.fit(sparse.load_npz(matrix_path), show_progress=False)
    np.savez(factors_path, users=model.user_factors, items=model.item_factors)
    return {}
