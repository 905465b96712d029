"""The cores and memory that are available to this process or to a cluster."""

import math
import os
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

# Dynamic allocation often has no practical upper limit, and the shuffle volume grows with the number of blocks.
MAX_DYNAMIC_CORES = 128


def count_cluster_cores(properties: Mapping[str, str], default_parallelism: int) -> int:
    """Return the number of cores of a cluster that a job should plan for.

    Under dynamic allocation, Spark requests executors only for pending tasks, so a job that is sized to the
    registered executors never receives more.

    Args:
        properties: The Spark configuration.
        default_parallelism: `spark.default.parallelism` if it is set, otherwise the cores of the registered executors.
    """
    is_dynamic = properties.get("spark.dynamicAllocation.enabled", "false").strip().lower() == "true"
    if not is_dynamic or "spark.default.parallelism" in properties:
        return default_parallelism
    max_executors = int(properties.get("spark.dynamicAllocation.maxExecutors", MAX_DYNAMIC_CORES))
    max_cores = max_executors * int(properties.get("spark.executor.cores", 1))
    return max(default_parallelism, min(max_cores, MAX_DYNAMIC_CORES))


def count_process_cores(root: Path = Path("/")) -> int:
    """Return the cores that CPU affinity and cgroup quotas allow. `root` contains `proc` and `sys`."""
    limits = [os.process_cpu_count() or 1]
    for directory in _iterate_cgroup_directories(root, "cpu"):
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            match _read_limits(directory, file_names):
                case [quota, period]:
                    limits.append(math.ceil(quota / period))
    return min(limits)


def get_process_memory_mb(root: Path = Path("/")) -> int:
    """Return the memory that the host, cgroups and `ulimit -v` allow. `root` contains `proc` and `sys`."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if address_space_limit := get_address_space_limit():
        limits.append(address_space_limit)
    for directory in _iterate_cgroup_directories(root, "memory"):
        limits += _read_limits(directory, ["memory.max", "memory.limit_in_bytes"])
    return min(limits) // 2**20


def get_address_space_limit() -> int | None:
    """Return the limit of `ulimit -v` in bytes, or None if there is none."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if soft_limit == resource.RLIM_INFINITY else soft_limit


def _iterate_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield the process's cgroup for `controller` and its ancestors, whose limits also apply, in cgroup v1 and v2."""
    for line in _read_optional_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_limits(directory: Path, file_names: list[str]) -> list[int]:
    """Return the numbers in the files that exist, without the values `max` and `-1`, which mean unlimited."""
    tokens = [token for name in file_names for token in _read_optional_text(directory / name).split()]
    return [int(token) for token in tokens if token.isdigit()]


def _read_optional_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
