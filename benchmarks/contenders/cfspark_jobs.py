"""cfspark's library functions, from Parquet files of raw ids to materialised results. Their imports are timed too."""

import pickle
import time
from pathlib import Path

import numpy as np

import cfspark
from benchmarks.harness import materialise_frames, start_spark
from benchmarks.matrices import ALPHA, LIST_LENGTH, PEER_ITERATIONS, REG_BY_NU, SHRINKAGE
from benchmarks.timing import measure_seconds


def build_model_settings(rank, nu, iterations):
    """Return the settings that give the loss of `matrices.compute_loss`."""
    return cfspark.Model(
        rank=rank, alpha=ALPHA, reg=REG_BY_NU[nu], nu=nu, iterations=iterations, tolerance=0, biases=False
    )


def train_als(data_path, rank, nu, iterations, num_blocks=None, model_path=None, implicit=True, properties=None):
    """Time `factorise`, and then save the model in MLlib's layout if `model_path` is set."""
    startup_seconds = measure_seconds(lambda: start_spark(**(properties or {})))
    spark, start_time, samples = start_spark(), time.perf_counter(), []
    model = cfspark.factorise(
        spark.read.parquet(data_path),
        build_model_settings(rank, nu, iterations),
        ratings=not implicit,
        compute=cfspark.Compute(blocks=num_blocks),
        progress=lambda *_: samples.append((time.perf_counter(), _count_shuffled_bytes(spark))),
    )
    materialise_frames(model.users, model.items)
    result = {
        "seconds": time.perf_counter() - start_time,
        "startup_seconds": startup_seconds,
        "num_blocks": model.fit.stats.block_count,
    }
    if len(samples) > 1:
        result["iteration_seconds"], result["iteration_shuffle_bytes"] = np.median(np.diff(samples, axis=0), axis=0)
    if model_path:
        for side, factors in (("user", model.users), ("item", model.items)):
            factors.toDF("id", "features").write.parquet(f"{model_path}/{side}Factors", mode="overwrite")
        Path(model_path, "summary.pickle").write_bytes(pickle.dumps(model.fit))
    return result


def recommend_top_n(data_path, model_path, rank):
    """Time `recommend` with the model that `train_als` saved. Like MLlib's session, this one first fits one rating."""
    spark = start_spark()
    cfspark.factorise(spark.sql("SELECT 0 user, 0 item"), cfspark.Model(rank=rank, iterations=0), ratings=True)
    users, items = (
        spark.read.parquet(f"{model_path}/{side}Factors").toDF("id", "factors") for side in ("user", "item")
    )
    materialise_frames(users, items)
    model = cfspark.Factors(users, items, pickle.loads(Path(model_path, "summary.pickle").read_bytes()))
    start_time = time.perf_counter()
    materialise_frames(cfspark.recommend(spark.read.parquet(data_path), model, cfspark.Lists(n=LIST_LENGTH)))
    return {"seconds": time.perf_counter() - start_time}


def find_neighbours(data_path):
    """Time `item_neighbours` with plain cosine similarity."""
    spark, start_time = start_spark(), time.perf_counter()
    settings = cfspark.Neighbours(k=LIST_LENGTH, centre="none", shrinkage=SHRINKAGE, min_support=1)
    materialise_frames(cfspark.item_neighbours(spark.read.parquet(data_path), settings))
    return {"seconds": time.perf_counter() - start_time}


def run_sweep(data_path, ranks, regs):
    """Time the split and the trials of a grid search. `total_seconds` adds the final test of the best trial."""
    spark, trial_end_times = start_spark(), []
    config = cfspark.Config(
        model={"alpha": ALPHA, "nu": 1, "iterations": PEER_ITERATIONS, "tolerance": 0},
        events={"scaling": "linear"},
        sweep={"grid": {"model.rank": ranks, "model.reg": regs}},
    )
    start_time = time.perf_counter()
    cfspark.sweep(
        spark.read.parquet(data_path), config, on_result=lambda _: trial_end_times.append(time.perf_counter())
    )
    return {"seconds": trial_end_times[-1] - start_time, "total_seconds": time.perf_counter() - start_time}


def _count_shuffled_bytes(spark):
    executors = spark._jsc.sc().statusStore().executorList(True)
    return sum(executors.apply(index).totalShuffleWrite() for index in range(executors.size()))
