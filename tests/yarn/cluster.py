"""HDFS and YARN on loopback, and the environment of a machine that submits to them."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import pyspark

from tests.support import SUBMIT_ENVIRONMENT

SPARK_HOME = Path(pyspark.__file__).parent
HADOOP_VERSION = next(SPARK_HOME.glob("jars/hadoop-client-api-*.jar")).stem.rpartition("-")[2]
PACKAGES = (
    f"org.apache.hadoop:hadoop-client-minicluster:{HADOOP_VERSION}",
    "commons-logging:commons-logging:1.4.0",
    "org.bouncycastle:bcpkix-jdk18on:1.87",
    "org.junit.jupiter:junit-jupiter-api:6.1.3",
    "org.mockito:mockito-core:5.25.0",
)
# PySpark has the classes of `hdfs dfs` and `yarn logs`, but not Hadoop's launcher scripts.
CLIENT_CLASSES = {"hdfs": "org.apache.hadoop.fs.FsShell", "yarn": "org.apache.hadoop.yarn.client.cli.LogsCLI"}
# The cluster's spark-defaults.conf. With `local:`, spark-submit does not upload Spark's jars for each application.
SPARK_DEFAULTS = f"""
spark.yarn.jars local:{SPARK_HOME}/jars/*
spark.executor.instances 2
spark.scheduler.minRegisteredResourcesRatio 1
spark.sql.shuffle.partitions 2
spark.ui.enabled false
"""
SHUTDOWN_TIMEOUT_SECONDS = 60


def fetch_cluster_jars():
    """Return the cache directory of PACKAGES and their dependencies, downloading them from Maven Central once."""
    packages = ",".join(PACKAGES)
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cfspark-tests")
    jar_directory = cache_directory / f"yarn-{zlib.crc32(packages.encode()):08x}"
    if not jar_directory.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory) as ivy_directory:
            (empty_script := Path(ivy_directory, "empty.py")).touch()
            options = ["--packages", packages, "--conf", f"spark.jars.ivy={ivy_directory}"]
            options += [
                "--exclude-packages",
                "org.apache.hadoop:hadoop-client-api,org.apache.hadoop:hadoop-client-runtime",
            ]
            environment = os.environ | {"SPARK_HOME": str(SPARK_HOME), "PYSPARK_PYTHON": sys.executable}
            subprocess.run([SPARK_HOME / "bin/spark-submit", *options, empty_script], env=environment, check=True)
            Path(ivy_directory, "jars").rename(jar_directory)
    return jar_directory


@contextmanager
def start_cluster(directory):
    """Run the daemons with their data in `directory`, and yield the environment variables of a client."""
    java_home = Path(os.environ.get("JAVA_HOME") or Path(shutil.which("java")).resolve().parents[1])
    conf_directory, bin_directory, log_path = directory / "conf", directory / "bin", directory / "daemons.log"
    conf_directory.mkdir(parents=True)
    bin_directory.mkdir()
    (conf_directory / "spark-defaults.conf").write_text(SPARK_DEFAULTS)
    java, class_path = str(java_home / "bin/java"), f"{SPARK_HOME}/jars/*:{fetch_cluster_jars()}/*"
    for name, class_name in CLIENT_CLASSES.items():
        client_command = shlex.join([java, "-cp", f"{conf_directory}:{class_path}", class_name])
        (bin_directory / name).write_text(f'#!/bin/sh\nshift\nexec {client_command} "$@"\n')
        (bin_directory / name).chmod(0o755)
    # Containers inherit this environment, which does not lead to the Python installation that runs the tests.
    node_environment = SUBMIT_ENVIRONMENT | {"JAVA_HOME": str(java_home), "PATH": os.defpath}
    command = [java, "--add-opens=java.base/java.lang=ALL-UNNAMED", "-cp", class_path]
    command += [Path(__file__).with_name("LoopbackCluster.java"), directory / "data", conf_directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, cwd=directory, env=node_environment, stderr=log, **pipes) as daemons,
    ):
        try:
            assert "ready\n" in daemons.stdout, log_path.read_text()[-5000:]
            yield node_environment | {
                "PATH": f"{bin_directory}:{Path(sys.executable).parent}:{os.environ['PATH']}",
                "HADOOP_CONF_DIR": str(conf_directory),
                "SPARK_CONF_DIR": str(conf_directory),
                "SPARK_HOME": str(SPARK_HOME),
            }
        finally:
            try:
                daemons.communicate(timeout=SHUTDOWN_TIMEOUT_SECONDS)
            finally:
                daemons.kill()
