"""irspack, Faiss and similaripy. Their imports are not timed."""

import time
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import similaripy
from irspack import IALSRecommender

from benchmarks.matrices import (
    ALPHA,
    LIST_LENGTH,
    PEER_ITERATIONS,
    REG_BY_NU,
    SHRINKAGE,
    compute_loss,
    read_matrix,
    read_matrix_and_factors,
    sample_rows,
)
from benchmarks.timing import CORE_COUNT, extrapolate_seconds, measure_seconds


def train_irspack(data_path, rank):
    """Time PEER_ITERATIONS iterations of irspack's iALS."""
    start_time = time.perf_counter()
    matrix = read_matrix(data_path)[0]
    options = {"alpha0": 1, "reg": REG_BY_NU[0], "nu": 0, "loss_type": "ORIGINAL", "n_threads": CORE_COUNT}
    model = IALSRecommender(matrix * ALPHA, rank, **options)
    model.start_learning()
    iteration_seconds = np.median([measure_seconds(model.run_epoch) for _ in range(PEER_ITERATIONS)])
    seconds = time.perf_counter() - start_time
    loss = compute_loss(matrix, model.get_user_embedding(), model.get_item_embedding(), nu=0)
    return {"seconds": seconds, "iteration_seconds": iteration_seconds, "loss": loss}


def search_faiss(data_path, model_path, fraction):
    """Time an exact inner-product search, which does not exclude seen items, from a `fraction` of the users."""
    start_time = time.perf_counter()
    _, user_factors, item_factors = read_matrix_and_factors(data_path, model_path)
    faiss.omp_set_num_threads(1)  # One Python thread per core is faster than Faiss's threading.
    index = faiss.IndexFlatIP(item_factors.shape[1])
    index.add(item_factors)
    setup_seconds = time.perf_counter() - start_time

    def search_sample(sample_fraction):
        batches = np.array_split(sample_rows(len(user_factors), sample_fraction, CORE_COUNT), CORE_COUNT)
        with ThreadPoolExecutor(CORE_COUNT) as pool:
            list(pool.map(lambda rows: index.search(user_factors[rows], LIST_LENGTH), batches))

    return {"seconds": setup_seconds + extrapolate_seconds(search_sample, fraction)}


def run_similaripy(data_path):
    """Time the cosine top-k of every item."""
    item_matrix = read_matrix(data_path)[0].T.tocsr()
    options = {"k": LIST_LENGTH, "shrink": SHRINKAGE, "verbose": False, "num_threads": CORE_COUNT}
    return {"seconds": measure_seconds(lambda: similaripy.cosine(item_matrix, **options))}
