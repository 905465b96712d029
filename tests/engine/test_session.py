import os
import subprocess
import sys

import pytest

from cfspark import InputError
from cfspark.engine.resources import MAX_DYNAMIC_CORES, count_cluster_cores, count_process_cores, get_process_memory_mb
from cfspark.engine.session import build_local_properties

LIMITED_SESSION_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4_000_000 * 1024,) * 2)
from cfspark import Model, factorise, predict
from cfspark.engine.session import start_session
spark = start_session()
pairs = spark.range(20).selectExpr("id % 7 user", "id % 5 item")
print(spark.conf.get("spark.driver.memory"), len(predict(factorise(pairs, Model(rank=2)), pairs).collect()))
"""
HIVE_SCRIPT = """
import sys
from cfspark.engine.session import start_session
print([tuple(row) for row in start_session(enable_hive=True).sql(sys.argv[1]).collect()])
"""
CGROUP_FILES = {
    "v2, limit on a parent": {
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/container/memory.max": "max",
        "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": str(600 << 20),
        "sys/fs/cgroup/pod/cpu.max": "250000 100000",
    },
    "v1, container's cgroup mounted as the root": {
        "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n1:name=systemd:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(600 << 20),
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


def write_files(directory, contents_by_path):
    for path, content in contents_by_path.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(f"{content}\n")


def run_script(directory, script, *arguments):
    """Return the stdout of `script`, which must succeed and write nothing to stderr."""
    process = subprocess.run([sys.executable, "-c", script, *arguments], cwd=directory, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.strip()


@pytest.mark.parametrize("layout", CGROUP_FILES)
def test_cgroup_limits_cores_and_memory(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    write_files(tmp_path, CGROUP_FILES[layout])
    assert (count_process_cores(tmp_path), get_process_memory_mb(tmp_path)) == (3, 600)


def test_unlimited_cgroup_gives_host_resources(tmp_path):
    host_resources = count_process_cores(tmp_path), get_process_memory_mb(tmp_path)
    unlimited_files = {
        "proc/self/cgroup": "4:memory:/\n2:cpu:/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    }
    write_files(tmp_path, unlimited_files)
    assert (count_process_cores(tmp_path), get_process_memory_mb(tmp_path)) == host_resources
    assert host_resources[0] == os.process_cpu_count()


@pytest.mark.parametrize(
    ("overrides", "memory_mb", "heap_size", "young_size"),
    [
        ({}, 32_768, "10922m", "2048m"),
        ({}, 2048, "1024m", "256m"),
        ({}, 1024, "512m", "128m"),
        ({"spark.driver.memory": "1g"}, 32_768, "1g", "256m"),
        ({"spark.driver.memory": "800M"}, 32_768, "800M", "200m"),
    ],
)
def test_young_generation_follows_effective_heap(overrides, memory_mb, heap_size, young_size):
    properties = build_local_properties(overrides, core_count=16, memory_mb=memory_mb)
    assert (properties["spark.master"], properties["spark.driver.memory"]) == ("local[16]", heap_size)
    assert f"-Xmn{young_size}" in properties["spark.driver.extraJavaOptions"].split()


def test_malformed_driver_memory_is_rejected():
    with pytest.raises(InputError, match="spark.driver.memory .* '1.5g'"):
        build_local_properties({"spark.driver.memory": "1.5g"}, core_count=2, memory_mb=4096)


@pytest.mark.parametrize(
    ("properties", "expected_count"),
    [
        ({"spark.dynamicAllocation.maxExecutors": "10", "spark.executor.cores": "4"}, 40),
        ({"spark.dynamicAllocation.maxExecutors": "10"}, 10),
        ({"spark.dynamicAllocation.maxExecutors": "10000"}, MAX_DYNAMIC_CORES),
        ({}, MAX_DYNAMIC_CORES),
        ({"spark.default.parallelism": "2"}, 2),
        ({"spark.dynamicAllocation.enabled": "false", "spark.dynamicAllocation.maxExecutors": "10"}, 2),
    ],
)
def test_dynamic_allocation_plans_for_maximum_cores(properties, expected_count):
    properties = {"spark.dynamicAllocation.enabled": "true"} | properties
    assert count_cluster_cores(properties, default_parallelism=2) == expected_count


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_local_session_runs_under_ulimit_without_warnings(tmp_path):
    assert run_script(tmp_path, LIMITED_SESSION_SCRIPT) == "1302m 20"


@pytest.mark.slow
def test_hive_table_is_visible_to_later_session(tmp_path):
    run_script(tmp_path, HIVE_SCRIPT, f"CREATE TABLE orders USING parquet LOCATION '{tmp_path}/orders' AS SELECT 7 id")
    assert run_script(tmp_path, HIVE_SCRIPT, "SELECT * FROM orders") == "[(7,)]"
