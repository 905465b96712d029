"""Runs each contender in a new process, so that none inherits a warm JVM, a compiled kernel or a heap."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

lazy import psutil

from benchmarks.shapes import SHAPES
lazy from cfspark.engine.session import start_session

PROJECT_DIRECTORY = Path(__file__).parents[1]
PYTHON_3_14_MODULES = ("implicit_peer", "surprise_peer")  # `benchmarks/setup` creates their environment.


def run_contender(name, is_cold=True, **arguments):
    """Call a function of `benchmarks.contenders` in a new process.

    Args:
        name: The function, as `module.function`.
        is_cold: Whether the process compiles its kernels anew and uses one BLAS thread. Otherwise it runs as a user's.
        **arguments: Its keyword arguments, which are passed as JSON. A path becomes a string.
    Returns: The function's result dict, plus `process_seconds`, and the peak resident memory in `total_gb`,
        `driver_gb` and `worker_gb`.
    Raises: RuntimeError, if the process fails.
    """
    python = sys.executable
    if name.startswith(PYTHON_3_14_MODULES):
        python = PROJECT_DIRECTORY / ".venv-peers/bin/python"
    with tempfile.TemporaryDirectory() as directory:
        result_path, log_path = Path(directory, "result.json"), Path(directory, "log")
        command = [python, "-m", "benchmarks.contenders", name, json.dumps(arguments, default=str), result_path]
        environment = os.environ | ({"NUMBA_CACHE_DIR": directory, "OPENBLAS_NUM_THREADS": "1"} if is_cold else {})
        peaks = {"total_gb": 0, "driver_gb": 0, "worker_gb": 0}
        start_time = time.perf_counter()
        with log_path.open("w") as log:
            process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
            while process.poll() is None:
                with suppress(psutil.Error):
                    peaks = {key: max(peaks[key], size / 2**30) for key, size in _sample_memory(process).items()}
                time.sleep(0.25)
        if process.returncode:
            raise RuntimeError(f"{name} exited with code {process.returncode}:\n{log_path.read_text()[-3000:]}")
        return peaks | {"process_seconds": time.perf_counter() - start_time} | json.loads(result_path.read_text())


def run_contender_median(name, **arguments):
    """Call `run_contender` once, or take the median of three runs if the first takes less than 10 s."""
    results = [run_contender(name, **arguments)]
    if results[0]["seconds"] < 10:
        results += [run_contender(name, **arguments) for _ in range(2)]
    return sorted(results, key=lambda result: result["seconds"])[len(results) // 2]


def start_spark(**properties):
    """Return cfspark's local session, with `properties` as overrides."""
    return start_session(properties)


def materialise_frames(*frames):
    """Compute every row of each DataFrame, and discard it."""
    for frame in frames:
        frame.write.format("noop").mode("overwrite").save()


def run_parts(description, parts, add_arguments=lambda parser: None):
    """Parse the command line, and call the function of `parts` that it names with the options."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("part", choices=parts, help=" ".join(f"{name}: {part.__doc__}" for name, part in parts.items()))
    parser.add_argument("data", type=Path, nargs="?", help="directory of the public data sets")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"), help="directory for inputs and roots")
    parser.add_argument("--shape", choices=SHAPES, default="wide", help="the synthetic input")
    add_arguments(parser)
    options = parser.parse_args()
    options.work = options.work.resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    parts[options.part](options)


def print_row(*cells):
    """Print one row of a Markdown table."""
    texts = (f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*column_names):
    """Start a Markdown table."""
    print()
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def _sample_memory(process):
    children = [(child.name(), child.memory_info().rss) for child in process.children(recursive=True)]
    # Other names are skipped: between fork and exec, a command that the JVM starts reports the JVM's memory.
    jvm_sizes = [size for name, size in children if name.startswith("java")]
    worker_sizes = [size for name, size in children if name.startswith("python")]
    driver_size = process.memory_info().rss
    return {
        "total_gb": driver_size + sum(jvm_sizes) + sum(worker_sizes),
        "driver_gb": driver_size,
        "worker_gb": max(worker_sizes, default=0),
    }
