"""Creates the Spark session: the one that spark-submit provides, or else a local one sized to the process's limits."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from threading import Thread

import pyspark
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from cfspark.engine.resources import count_process_cores, get_address_space_limit, get_process_memory_mb
from cfspark.errors import InputError

type Properties = Mapping[str, str | bool]

log = logging.getLogger(__name__)

STARTUP_NOTICES = (
    b"WARNING: Using incubator modules",
    b"WARNING: package sun.security.action",
    b"Setting default log level",
    b"To adjust logging level",
)
PANDAS_WARNING = "PySpark does not yet fully support pandas"
DAEMON_MODULE = "cfspark.engine.daemon"
# By Spark version. delta-spark 4.5 installs beside these versions, but its jar is built for Spark 4.3 only.
LAST_DELTA_VERSIONS = {"4.1": "4.4.1", "4.2": "4.4.1"}
JAR_PROPERTIES = {"spark.jars", "spark.jars.packages", "spark.driver.extraClassPath"}
MIN_HEAP_MB = 512  # Spark refuses to start with less than 450 MB.
MEGABYTES_PER_UNIT = {"k": 2**-10, "m": 1, "": 1, "g": 2**10, "t": 2**20}
# The defaults of every session that cfspark creates. Explicit properties override them.
DEFAULT_PROPERTIES = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "8",
    "spark.cleaner.referenceTracking.cleanCheckpoints": "true",
    "spark.python.sql.dataFrameDebugging.enabled": "false",  # Recording call sites doubles the Py4J calls.
    "spark.sql.codegen.cache.maxEntries": "1000",  # Delta repeats the same queries for each table.
    "spark.rdd.compress": "false",
    "spark.sql.inMemoryColumnarStorage.compressed": "false",
    "spark.sql.maxConcurrentOutputFileWriters": "2",  # Otherwise Spark sorts a release's rows by their one release_id.
    "spark.shuffle.sort.bypassMergeThreshold": "0",  # The bypass writer writes every byte twice.
    "spark.buffer.pageSize": "4m",  # Otherwise even the smallest task zeroes a 64 MB sort page.
    "spark.buffer.size": "1048576",
    "spark.sql.execution.arrow.maxBytesPerBatch": "4194304",
    # Workers keep freed memory for their next task, which avoids page faults.
    "spark.executorEnv.MALLOC_MMAP_MAX_": "0",
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": "500000000",
}


def start_session(
    properties: Properties | None = None, *, enable_hive: bool = False, record_classes: bool = False
) -> SparkSession:
    """Return the active Spark session, or create one with Delta enabled.

    Args:
        properties: Spark properties of a new local session. Under spark-submit, its configuration applies instead.
        enable_hive: Whether a new session resolves table names through the Hive metastore, unless
            `spark.sql.catalogImplementation` is set.
        record_classes: Whether a new local session writes the class archive, if there is none. See `_archive_classes`.
    Raises: InputError, if a local session finds no Java or no Delta jars, or `spark.driver.memory` is malformed.
    """
    # cfspark exchanges data with Spark as Arrow batches and uses none of PySpark's pandas conversions.
    warnings.filterwarnings("ignore", PANDAS_WARNING, FutureWarning)
    if session := SparkSession.getActiveSession():
        return session
    defaults = dict(DEFAULT_PROPERTIES)
    if enable_hive:
        defaults["spark.sql.catalogImplementation"] = "hive"
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        return _start_local_session({**defaults, **(properties or {})}, record_classes)
    pyspark.SparkContext._ensure_initialized()
    submitted_conf = pyspark.SparkConf()
    builder = SparkSession.builder
    return builder.config(
        map={key: value for key, value in defaults.items() if not submitted_conf.contains(key)}
    ).getOrCreate()


def build_local_properties(overrides: Properties, core_count: int, memory_mb: int) -> dict[str, str | bool]:
    """Return the properties of a local session.

    Args:
        overrides: Explicit properties, which take precedence.
        core_count: The cores that the process may use.
        memory_mb: The memory that the process may use. By default the JVM heap takes a third.
    Raises: InputError, if `spark.driver.memory` in `overrides` is malformed.
    """
    default_heap_mb = max(memory_mb // 3, min(memory_mb // 2, 1024), MIN_HEAP_MB)
    heap_size = str(overrides.get("spark.driver.memory", f"{default_heap_mb}m"))
    return {
        "spark.master": f"local[{core_count}]",
        "spark.app.name": "cfspark",
        "spark.driver.memory": heap_size,
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": _build_java_options(core_count, _parse_heap_mb(heap_size)),
        "spark.python.daemon.module": DAEMON_MODULE if sys.platform == "linux" else "pyspark.daemon",
        "spark.shuffle.file.buffer": "256k",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        # Small hash tables fit in the CPU cache. Adaptive execution coalesces partitions that hold little data.
        "spark.sql.shuffle.partitions": str(min(16 * core_count, 200)),
        "spark.sql.adaptive.advisoryPartitionSizeInBytes": "16m",
        "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
        "spark.shuffle.compress": "false",  # Factors are incompressible, and no data crosses a network.
        "spark.shuffle.checksum.enabled": "false",
        "spark.sql.warehouse.dir": str(Path(tempfile.gettempdir(), "cfspark-warehouse")),
        **overrides,
    }


def get_delta_package() -> str:
    """Return the Maven coordinates of the Delta build that matches the installed pyspark and delta-spark."""
    spark_version = pyspark.__version__.rsplit(".", 1)[0]
    return (
        f"io.delta:delta-spark_{spark_version}_2.13:{LAST_DELTA_VERSIONS.get(spark_version) or version('delta-spark')}"
    )


def get_delta_jars() -> list[Path]:
    """Return the Delta jars in CFSPARK_JARS or the user's cache directory, downloading them if it has none.

    Raises: InputError, if Java is missing, the download fails, or the directory holds another version.
    """
    require_java()
    package = get_delta_package()
    jar_directory = Path(os.environ.get("CFSPARK_JARS") or _get_cache_directory() / package.replace(":", "-"))
    if not any(jar_directory.glob("*.jar")):
        _download_jars(package, jar_directory)
    jars = sorted(jar_directory.glob("*.jar"))
    _, artifact, delta_version = package.split(":")
    if not any(jar.name.endswith(f"{artifact}-{delta_version}.jar") for jar in jars):
        raise InputError(
            f"{jar_directory} (CFSPARK_JARS) does not contain {artifact}-{delta_version}.jar, which the installed "
            "pyspark and delta-spark require. Replace its contents with the files that `cfspark jars` lists."
        )
    return jars


def require_java() -> None:
    """Raise InputError unless JAVA_HOME, or else PATH, provides a java executable."""
    java_home = os.environ.get("JAVA_HOME")
    if java_home and not shutil.which(f"{java_home}/bin/java"):
        raise InputError(f"JAVA_HOME={java_home} does not contain bin/java. Set it to an installation of Java 25.")
    if not java_home and not shutil.which("java"):
        raise InputError("No java command was found on PATH. Install Java 25, or set JAVA_HOME.")


def _get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cfspark")


def _archive_classes(class_path: str, record_classes: bool) -> str:
    """Return the JVM options that map a class data archive, with which Spark starts and plans its first queries sooner.

    The JVM writes the archive when it exits, and again if Java or a jar has changed. It holds only the classes that
    were loaded, so only a complete run should create it. The JVM cannot archive a directory on its class path.
    """
    key = zlib.crc32(f"{pyspark.__file__} {class_path}".encode())
    path = _get_cache_directory() / f"classes-{key:08x}.jsa"
    has_directory = any(name in os.environ for name in ("SPARK_CONF_DIR", "HADOOP_CONF_DIR", "YARN_CONF_DIR"))
    if has_directory or not (path.exists() or (record_classes and os.access(path.parent, os.W_OK))):
        return ""
    return f' -XX:+AutoCreateSharedArchive "-XX:SharedArchiveFile={path}" -Xlog:disable'


def _start_local_session(overrides: Properties, record_classes: bool) -> SparkSession:
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    if get_address_space_limit():
        os.environ.setdefault("MALLOC_ARENA_MAX", "2")  # glibc reserves 64 MB per arena, for up to 8 arenas per core.
    properties = build_local_properties(overrides, count_process_cores(), get_process_memory_mb())
    jars = [str(jar) for jar in get_delta_jars()]
    if properties.keys() & JAR_PROPERTIES or not str(properties["spark.master"]).startswith("local["):
        properties["spark.jars"] = ",".join(filter(None, [*jars, str(properties.get("spark.jars", ""))]))
    else:  # The class archive needs the jars on the JVM's own class path, from which they would not see other jars.
        properties["spark.driver.extraClassPath"] = class_path = os.pathsep.join(jars)
        java_options = properties["spark.driver.extraJavaOptions"]
        properties["spark.driver.extraJavaOptions"] = f"{java_options}{_archive_classes(class_path, record_classes)}"
    _launch_jvm(properties)
    session = SparkSession.builder.config(map=dict(properties)).getOrCreate()
    if properties["spark.python.daemon.module"] == DAEMON_MODULE:
        Thread(target=_start_worker_daemon, args=[session], daemon=True).start()
    return session


def _parse_heap_mb(heap_size: str) -> int:
    size = re.fullmatch(r"(\d+)([kmgt]?)b?", heap_size.strip().lower())
    if not size:
        raise InputError(f"spark.driver.memory must be a size such as 512m or 4g, not {heap_size!r}.")
    return int(int(size[1]) * MEGABYTES_PER_UNIT[size[2]])


def _build_java_options(core_count: int, heap_mb: int) -> str:
    options = [
        "-XX:+UseParallelGC -XX:MetaspaceSize=256m",
        # A small young generation reuses mapped pages; page faults cost more than the additional collections.
        f"-Xmn{min(128 * core_count, heap_mb // 4)}m",
        "-XX:CompressedClassSpaceSize=256m",  # The default reserves 1 GB, which counts against `ulimit -v`.
        # With the default thresholds, the C2 compiler spends a third of the first minute on Spark's planner.
        "-XX:Tier4InvocationThreshold=200000 -XX:Tier4MinInvocationThreshold=20000",
        "-XX:Tier4CompileThreshold=400000 -XX:Tier4BackEdgeThreshold=200000",
        f"-Dlog4j2.configurationFile={Path(__file__).with_name('log4j2.properties').as_uri()}",
    ]
    if sys.platform == "linux":
        options.append("-XX:+UseTransparentHugePages")
    return " ".join(options)


def _launch_jvm(properties: Properties) -> None:
    """Start the JVM with its stderr forwarded through a filter, because no option disables STARTUP_NOTICES."""
    if pyspark.SparkContext._gateway:
        return
    read_descriptor, write_descriptor = os.pipe()
    Thread(target=_forward_stderr, args=[read_descriptor], daemon=True).start()
    conf = pyspark.SparkConf(loadDefaults=False).setAll([(key, str(value)) for key, value in properties.items()])
    try:
        gateway = launch_gateway(conf, {"stderr": write_descriptor})
    finally:
        os.close(write_descriptor)
    pyspark.SparkContext._ensure_initialized(gateway=gateway)


def _forward_stderr(descriptor: int) -> None:
    with open(descriptor, "rb") as lines:
        for line in lines:
            if not line.startswith(STARTUP_NOTICES):
                os.write(2, line)


def _start_worker_daemon(session: SparkSession) -> None:
    """Run an empty job, so that the daemon imports its libraries while Spark plans the first query."""
    with suppress(Exception):  # The session may have stopped, and any other error recurs in the first real job.
        session.sparkContext.range(0, numSlices=1).count()


def _download_jars(package: str, jar_directory: Path) -> None:
    """Resolve `package` with spark-submit, and keep the jars that Spark does not already include."""
    log.info("Downloading %s to %s", package, jar_directory)
    jar_directory.parent.mkdir(parents=True, exist_ok=True)
    spark_home = Path(pyspark.__file__).parent
    environment = os.environ | {"PYSPARK_PYTHON": sys.executable, "SPARK_HOME": str(spark_home)}
    with tempfile.TemporaryDirectory(dir=jar_directory.parent) as ivy_directory:
        empty_script = Path(ivy_directory, "empty.py")
        empty_script.touch()
        options = ["--packages", package, "--conf", f"spark.jars.ivy={ivy_directory}"]
        command = [str(spark_home / "bin/spark-submit"), *options, str(empty_script)]
        if subprocess.run(command, capture_output=True, env=environment).returncode:
            raise InputError(
                f"Cannot download {package} from Maven Central. Run `cfspark jars` on a machine with access, "
                "copy the listed files to a directory on this one, and set CFSPARK_JARS to that directory."
            )
        download_directory = Path(ivy_directory, "jars")
        for jar in download_directory.iterdir():
            if not jar.name.startswith(("io.delta", "io.unitycatalog")):
                jar.unlink()
        if not any(jar_directory.glob("*.jar")):  # A concurrent process may have finished first.
            download_directory.replace(jar_directory)
