"""`BlockDataset` on a cluster: a JVM RDD of (key, bytes) that Spark shuffles, filters and caches as opaque data.

PySpark's RDD operators would pass every byte through Python again at each step, so this module calls the JVM's
operators directly, through non-public APIs.
"""

import gc
import logging
import os
import sys
import zipimport
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import pyarrow as pa
from pyspark import RDD, Accumulator, AccumulatorParam, StorageLevel, TaskContext
from pyspark.core.rdd import _wrap_function
from pyspark.serializers import NoOpSerializer, Serializer
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType
from threadpoolctl import threadpool_limits

from cfspark.engine.base import Message, MessageType, Task
from cfspark.engine.resources import count_cluster_cores
from cfspark.engine.serialisation import MessageSerializer, decode_message, encode_key

MAX_BATCH_ROWS = 1 << 18  # of a record batch for the JVM


def count_cores(spark: SparkSession) -> int:
    """Return the number of cores to plan for, including those that dynamic allocation can add."""
    context = spark.sparkContext
    if context._jsc.sc().isLocal():
        return context.defaultParallelism
    return count_cluster_cores(dict(context.getConf().getAll()), context.defaultParallelism)


def get_task_counts(spark: SparkSession) -> tuple[int, int]:
    """Return the completed and the total number of tasks of the active stages."""
    tracker = spark.sparkContext.statusTracker()
    stages = [stage for stage in map(tracker.getStageInfo, tracker.getActiveStageIds()) if stage]
    return sum(stage.numCompletedTasks for stage in stages), sum(stage.numTasks for stage in stages)


def set_checkpoint_directory(spark: SparkSession, directory: str) -> None:
    """Set the checkpoint directory, unless the session has one or is local and therefore cannot lose an executor."""
    context = spark.sparkContext
    if not context._jsc.sc().isLocal() and not context.getCheckpointDir():
        context.setCheckpointDir(directory)


def create_stats_accumulator(spark: SparkSession) -> Accumulator[dict[int, Any]]:
    """Return an accumulator of `{partition_index: value}` updates, in which a retried task counts once."""
    return spark.sparkContext.accumulator({}, _DictAccumulatorParam())


def create_empty_dataset(spark: SparkSession, num_partitions: int) -> RddBlockDataset:
    """Return a dataset without messages, which `concat_partitions` accepts as the result of a shuffle."""
    jvm: Any = spark._jvm
    empty_rdd = spark.sparkContext._jsc.emptyRDD().rdd()
    return RddBlockDataset(spark, jvm.PairwiseRDD(empty_rdd).asJavaPairRDD()).shuffle(num_partitions)


def map_arrow_batches(frame: DataFrame, task: Task[pa.RecordBatch]) -> RddBlockDataset:
    """Convert the rows of `frame` to record batches in the JVM, and call `task` with those of each partition."""
    spark = frame.sparkSession
    uses_large_types = spark._jsparkSession.sessionState().conf().arrowUseLargeVarTypes()
    schema = to_arrow_schema(frame.schema, timezone="UTC", prefers_large_types=uses_large_types)

    def run_task(partition_index: int, buffers: Iterator[bytes]) -> Iterable[Message]:
        return task(partition_index, (pa.ipc.read_record_batch(pa.py_buffer(buffer), schema) for buffer in buffers))

    return _map_to_messages(spark, frame._jdf.toArrowBatchRdd(), run_task, NoOpSerializer())


class RddBlockDataset:
    """A lazy `BlockDataset` that wraps a JavaPairRDD of (`encode_key` result, serialised message)."""

    def __init__(self, spark: SparkSession, pair_rdd: Any, shuffle_id: int | None = None) -> None:
        self._spark = spark
        self._jvm: Any = spark._jvm
        self._pair_rdd = pair_rdd
        self._shuffle_id = shuffle_id

    @property
    def num_partitions(self) -> int:
        return self._pair_rdd.getNumPartitions()

    def map_partitions(self, task: Task[Message]) -> RddBlockDataset:
        return _map_to_messages(self._spark, self._get_value_rdd().rdd(), task, MessageSerializer())

    def filter_by_type(self, message_type: MessageType) -> RddBlockDataset:
        min_key, max_key = encode_key(message_type, 0), encode_key(message_type + 1, 0) - 1
        return RddBlockDataset(self._spark, self._pair_rdd.filterByRange(min_key, max_key))

    def shuffle(self, num_partitions: int) -> RddBlockDataset:
        spark_package, rdd = self._jvm.org.apache.spark, self._pair_rdd.rdd()
        key_tag, value_tag = self._pair_rdd.kClassTag(), self._pair_rdd.vClassTag()
        # `partitionBy` would skip the shuffle, because every task preserves its partitioner for `concat_partitions`.
        partitioner = self._jvm.PythonPartitioner(num_partitions, 0)
        shuffled_rdd = spark_package.rdd.ShuffledRDD(rdd, partitioner, key_tag, value_tag, value_tag)
        # Spark sorts Kryo records in serialised form, and then writes each only once.
        shuffled_rdd.setSerializer(spark_package.serializer.KryoSerializer(rdd.conf()))
        shuffle_id = shuffled_rdd.dependencies().head().shuffleId()
        return RddBlockDataset(self._spark, self._jvm.JavaPairRDD(shuffled_rdd, key_tag, value_tag), shuffle_id)

    def run_shuffle(self) -> RddBlockDataset:
        self._pair_rdd.keys().take(1)
        return self

    def concat_partitions(self, *others: RddBlockDataset) -> RddBlockDataset:
        pair_rdd = self._pair_rdd
        for other in others:
            pair_rdd = pair_rdd.union(other._pair_rdd)  # With equal partitioners, `union` zips the partitions.
        return RddBlockDataset(self._spark, pair_rdd)

    def persist(self, checkpoint: bool = False) -> RddBlockDataset:
        context = self._spark.sparkContext
        self._pair_rdd.persist(context._getJavaStorageLevel(StorageLevel.MEMORY_AND_DISK_DESER))
        if checkpoint and context.getCheckpointDir():
            self._pair_rdd.checkpoint()
        return self

    def unpersist(self) -> None:
        context = self._spark.sparkContext._jsc.sc()
        if self._pair_rdd.getStorageLevel().isValid():
            # Unlike `RDD.unpersist`, this keeps the storage level. Each ALS state has two readers, so without it the
            # recovery from a lost executor would take time exponential in the number of iterations.
            context.unpersistRDD(self._pair_rdd.id(), False)
        cleaner = context.cleaner()
        if self._shuffle_id is not None and cleaner.isDefined():
            cleaner.get().doCleanupShuffle(self._shuffle_id, False)

    def collect(self) -> list[Any]:
        frames: RDD[bytes] = RDD(self._get_value_rdd(), self._spark.sparkContext, NoOpSerializer())
        return [decode_message(bytearray(frame)).payload for frame in frames.collect()]

    def convert_to_rows(
        self, task: Callable[[int, Iterator[Message]], Iterable[pa.Table]], schema: StructType
    ) -> DataFrame:
        """Return the tables that `task` yields for each partition as a DataFrame. They must have `schema`."""

        def serialise_batches(partition_index: int, messages: Iterator[Message]) -> Iterator[pa.Buffer]:
            for table in task(partition_index, messages):
                yield from (batch.serialize() for batch in table.to_batches(MAX_BATCH_ROWS))

        # `mapInArrow` would wrap the messages in rows, and would run in a second pool of workers.
        batch_rdd = _create_python_rdd(
            self._spark, self._get_value_rdd().rdd(), serialise_batches, MessageSerializer(), NoOpSerializer()
        )
        session = self._spark._jsparkSession
        jvm_frame = self._jvm.org.apache.spark.sql.api.r.SQLUtils.toDataFrame(
            batch_rdd.asJavaRDD(), session.parseDataType(schema.json()), session
        )
        return DataFrame(jvm_frame, self._spark)

    def _get_value_rdd(self) -> Any:
        return self._jvm.PythonRDD.valueOfPair(self._pair_rdd)


class _DictAccumulatorParam(AccumulatorParam[dict[int, Any]]):
    def zero(self, _: dict[int, Any]) -> dict[int, Any]:
        return {}

    def addInPlace(self, values: dict[int, Any], updates: dict[int, Any]) -> dict[int, Any]:
        values.update(updates)
        return values


def _map_to_messages(spark: SparkSession, rdd: Any, task: Task[Any], deserialiser: Serializer) -> RddBlockDataset:
    jvm: Any = spark._jvm
    python_rdd = _create_python_rdd(spark, rdd, task, deserialiser, MessageSerializer())
    return RddBlockDataset(spark, jvm.PairwiseRDD(python_rdd).asJavaPairRDD())


def _create_python_rdd(
    spark: SparkSession, rdd: Any, task: Callable[..., Any], deserialiser: Serializer, serialiser: Serializer
) -> Any:
    jvm: Any = spark._jvm
    function = _wrap_function(spark.sparkContext, partial(_run_task, task), deserialiser, serialiser)
    preserves_partitioning, is_barrier = True, False
    return jvm.PythonRDD(rdd, function, preserves_partitioning, is_barrier)


def _run_task(task: Callable[[int, Any], Iterable[Any]], partition_index: int, inputs: Iterator[Any]) -> Iterator[Any]:
    _configure_worker()
    yield from task(partition_index, inputs)
    deque(inputs, maxlen=0)  # Spark does not reuse a worker that leaves input unread.
    # For every task, Spark runs the garbage collector and rereads each zip file on sys.path: about 0.1 s in total.
    _freeze_heap(len(sys.modules))
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimport.zipimporter):
            del sys.path_importer_cache[path]


@cache
def _configure_worker() -> None:
    context = TaskContext.get()
    thread_count = context.cpus() if context else 1
    threadpool_limits(thread_count)
    pa.set_cpu_count(thread_count)
    pa.set_memory_pool(pa.system_memory_pool())  # NumPy can then reuse the memory that Arrow frees.
    logging.getLogger(__name__).info("Worker %d uses %d BLAS thread(s)", os.getpid(), thread_count)


@cache
def _freeze_heap(_module_count: int) -> None:
    """Exempt all live objects from garbage collection, once for each number of imported modules."""
    gc.collect()
    gc.freeze()
