import os
import time
from pathlib import Path

import numpy as np
import pytest
from pyspark.sql import functions as F
from threadpoolctl import threadpool_info

from cfspark import Compute, Lists, Model, factorise, predict, recommend
from cfspark.engine.base import Message, MessageType
from cfspark.engine.frames import get_arrow_schema, iterate_payloads, read_blocks, to_dataframe
from cfspark.engine.partitioning import partition_by_id
from cfspark.factorisation import half_step
from tests.support import collect_factor_matrix, make_clustered_matrix, to_pair_frame

TWO_BLOCKS = Compute(blocks=2)
NON_DEFAULT_ARROW_PROPERTIES = {
    "spark.sql.execution.arrow.useLargeVarTypes": "true",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "3",
    "spark.sql.execution.arrow.compression.codec": "zstd",
}


def get_cached_rdd_ids(spark):
    return {info.id() for info in spark.sparkContext._jsc.sc().getRDDStorageInfo()}


def get_stored_data(spark):
    """Return the ids of the cached RDDs and the paths of the shuffle files."""
    shuffle_files = {
        Path(directory, name)
        for directory, _, names in os.walk(spark.conf.get("spark.local.dir"))
        for name in names
        if name.startswith("shuffle_")
    }
    return get_cached_rdd_ids(spark) | shuffle_files


def assert_no_new_stored_data(spark, initial_data, timeout_seconds=10):
    """Spark deletes asynchronously, so this polls."""
    deadline = time.monotonic() + timeout_seconds
    while (leaked_data := get_stored_data(spark) - initial_data) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not leaked_data


def test_workers_limit_blas_threads_to_task_cpus(spark):
    def get_thread_counts(partition_index, _):
        thread_counts = {pool["num_threads"] for pool in threadpool_info()}
        yield Message(MessageType.RESULT, partition_index, (os.environ["OPENBLAS_NUM_THREADS"], thread_counts))

    assert read_blocks(spark.range(2, numPartitions=2), get_thread_counts).collect() == [("8", {1})] * 2


def test_results_do_not_depend_on_arrow_properties(spark):
    def compute_results(session):
        pairs = session.range(40, numPartitions=2).selectExpr("concat('u', id % 13) user", "concat('é', id % 7) item")
        rows = pairs.withColumn("nested", F.array(F.struct("item")))
        messages = partition_by_id(rows, MessageType.ROWS, 2)
        assert {table.schema for table in messages.collect()} == {get_arrow_schema(rows)}
        assert sorted(to_dataframe(messages, iterate_payloads, rows.schema).collect()) == sorted(rows.collect())
        return sorted(predict(factorise(pairs, Model(rank=2, iterations=1)), pairs).collect())

    configured_session = spark.newSession()
    for key, value in NON_DEFAULT_ARROW_PROPERTIES.items():
        configured_session.conf.set(key, value)
    assert compute_results(configured_session) == compute_results(spark)


@pytest.mark.parametrize("iterations", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_cache_does_not_grow_with_iterations(spark, iterations):
    initial_data, cached_counts = get_stored_data(spark), []
    model = factorise(
        to_pair_frame(spark, make_clustered_matrix(8, 6)),
        Model(rank=2, iterations=iterations, tolerance=0),
        compute=TWO_BLOCKS,
        progress=lambda *_: cached_counts.append(len(get_cached_rdd_ids(spark) - initial_data)),
    )
    assert cached_counts == [6] * iterations  # Per side: the block indexes, the in-blocks and the state.
    assert np.isfinite(collect_factor_matrix(model.users)).all()
    model.unpersist()
    assert_no_new_stored_data(spark, initial_data)


@pytest.mark.parametrize("num_blocks", [None, 3])
def test_unpersist_frees_all_data_of_warm_start(spark, num_blocks):
    initial_data, pairs = get_stored_data(spark), to_pair_frame(spark, make_clustered_matrix(8, 6))
    start = spark.range(6).selectExpr("id", "array(1.0, id) factors")
    model = factorise(pairs, Model(iterations=1), start=start, compute=Compute(blocks=num_blocks))
    assert get_stored_data(spark) - initial_data
    model.unpersist()
    assert_no_new_stored_data(spark, initial_data)


def test_losing_all_cached_blocks_recomputes_each_half_step_once(spark, monkeypatch):
    def drop_cached_blocks(iteration, _):
        if iteration == 3:
            for rdd_id in get_cached_rdd_ids(spark) - initial_rdd_ids:
                spark.sparkContext._jsc.sc().unpersistRDD(rdd_id, True)

    def count_half_step(*arguments):
        task_count.add(1)
        return half_step.run_half_step(*arguments)  # The worker's module is not patched.

    pairs, settings = to_pair_frame(spark, make_clustered_matrix()), Model(rank=4, iterations=4, tolerance=0)
    baseline = factorise(pairs, settings, compute=TWO_BLOCKS)
    initial_rdd_ids, task_count = get_cached_rdd_ids(spark), spark.sparkContext.accumulator(0)
    monkeypatch.setattr(half_step, "run_half_step", count_half_step)
    recovered = factorise(pairs, settings, compute=TWO_BLOCKS, progress=drop_cached_blocks)
    assert np.array_equal(collect_factor_matrix(baseline.users), collect_factor_matrix(recovered.users))
    assert task_count.value == 2 * 2 * (4 + 3)  # Blocks x sides x (iterations + recomputed iterations).


def test_user_ids_are_not_collected_to_driver(spark):
    """The ids alone take twice the session's spark.driver.maxResultSize."""
    long_ids = F.repeat(F.sha2(F.col("id").cast("string"), 256), 10)
    pairs = spark.range(25_000).select(long_ids.alias("user"), (F.col("id") % 50).alias("item"))
    model = factorise(pairs, Model(rank=4, iterations=1), compute=TWO_BLOCKS)
    assert recommend(pairs, model, Lists(n=2)).count() == 50_000
    model.unpersist()
