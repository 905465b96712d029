"""`cfspark doctor`: checks of an installation, from the driver to the executors."""

import platform
import sys
import uuid
from collections.abc import Iterator
from importlib.metadata import version

import pyarrow as pa

from cfspark.cli.error_handling import classify_error
from cfspark.engine.jvm import get_delta_version, get_java_version
from cfspark.engine.rdd import count_cores
from cfspark.engine.session import get_delta_package
from cfspark.errors import InputError
from cfspark.kernels.hashing import hash_ids
from cfspark.storage.table_store import TableStore

SUPPORTED_SPARK_VERSIONS = "4.1", "4.2", "4.3"
PROBE_ROW_COUNT = 4


def check_installation(store: TableStore) -> Iterator[tuple[str, str]]:
    """Yield the name of each working component and what was found.

    Raises:
        InputError: At the first component that does not work.
    """
    spark = store.spark
    yield "Driver", f"{_describe_versions()}, in {sys.prefix}"
    yield "Java", get_java_version(spark)
    if spark.version.rpartition(".")[0] not in SUPPORTED_SPARK_VERSIONS:
        raise InputError(f"cfspark supports Spark {', '.join(SUPPORTED_SPARK_VERSIONS)}, not {spark.version}.")
    yield "Spark", f"{spark.version} on {spark.conf.get('spark.master')}, {count_cores(spark)} cores"
    jar_version = get_delta_version(spark)
    if not get_delta_package().endswith(f":{jar_version}"):
        raise InputError(f"Spark has loaded Delta {jar_version}, but this installation needs {get_delta_package()}.")
    yield "Delta", str(jar_version)
    _check_storage(store)
    yield "Storage", f"wrote and read a table under {store.location}"
    try:
        tasks = spark.range(count_cores(spark))
        workers = tasks.mapInArrow(_describe_worker, "versions string, prefix string").collect()
    except Exception as error:
        cause = classify_error(error)
        raise InputError(f"The executors cannot run cfspark: {cause} Ship its environment with --archives.") from None
    # Each node unpacks an archive to another prefix, so one prefix is reported for each set of versions.
    for description, prefix in sorted({worker.versions: worker.prefix for worker in workers}.items()):
        if not description.startswith(f"cfspark {version('cfspark')},"):
            raise InputError(f"The driver has cfspark {version('cfspark')}, but an executor has {description}.")
        yield "Executor", f"{description}, in {prefix}"


def _check_storage(store: TableStore) -> None:
    table = f"doctor-{uuid.uuid4().hex}"
    try:
        store.append_rows(table, store.spark.range(PROBE_ROW_COUNT))
        if store.read_table(table).count() != PROBE_ROW_COUNT:
            raise InputError(f"The executors and the driver do not share {store.location}. Use shared storage.")
    finally:
        store.remove_directory(table)


def _describe_worker(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        hash_ids(batch.column(0).cast(pa.string()))  # compiles a kernel
        yield pa.record_batch({"versions": [_describe_versions()], "prefix": [sys.prefix]})


def _describe_versions() -> str:
    return f"cfspark {version('cfspark')}, Python {platform.python_version()}, Numba {version('numba')}"
