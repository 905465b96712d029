"""Measure how cost grows, and the cost of a sweep: `python -m benchmarks.scale --help`."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import print_header, print_row, run_contender
from benchmarks.shapes import SHAPES, write_shape

RANK = 64
SWEEP_GRID = {"ranks": [16, 32, 64], "regs": [0.01, 0.03, 0.1, 0.3]}
CLUSTER_PROPERTIES = {
    "spark.master": "local-cluster[2,1,3072]",
    "spark.driver.memory": "1g",
    "spark.executor.memory": "3g",
}


def get_input_path(options, default_shape):
    return write_shape(options.shape or default_shape, options.work)


def train_model(data_path, num_blocks=None, iterations=4, properties=None):
    arguments = {"num_blocks": num_blocks, "iterations": iterations, "properties": properties}
    return run_contender("cfspark_jobs.train_als", data_path=data_path, rank=RANK, nu=0, **arguments)


def reset_root(options):
    """Delete the output of earlier pipeline runs, and return the path of an unused root."""
    shutil.rmtree(options.work / "runs", ignore_errors=True)
    return options.work / "runs/root"


def measure_growth(options):
    print_header("Input", "Blocks", "Seconds", "Python driver, GB", "Largest worker, GB")
    for label, shape, num_blocks, properties in (
        ("10m", "10m", 8, None),
        ("100m", "100m", 8, None),
        ("100m, default block count", "100m", None, None),
        ("wide, 1 GB driver, two executor processes", "wide", None, CLUSTER_PROPERTIES),
    ):
        result = train_model(get_input_path(options, shape), num_blocks, properties=properties)
        memory = f"{result['driver_gb']:.2f}", f"{result['worker_gb']:.2f}"
        print_row(label, result["num_blocks"], result["seconds"], *memory)


def measure_block_counts(options):
    print_header("Blocks", "Seconds per iteration", "Shuffled MB per iteration", "By the formula", "Largest worker, GB")
    data_path = get_input_path(options, "wide")
    table = pq.read_table(data_path)
    row_lengths = np.concatenate([table[side].value_counts().field("counts").to_numpy() for side in ("user", "item")])
    for num_blocks in (2, 8, 32, 128):
        result = train_model(data_path, num_blocks, iterations=2)
        factor_copies = ((num_blocks - 1) * (1 - (1 - 1 / num_blocks) ** row_lengths)).sum()
        shuffled_mb, expected_mb = result["iteration_shuffle_bytes"] / 1e6, factor_copies * (2 * RANK + 4) / 1e6
        print_row(num_blocks, result["iteration_seconds"], shuffled_mb, expected_mb, f"{result['worker_gb']:.2f}")


def measure_skew(options):
    table = pq.read_table(get_input_path(options, "10m"))

    def append_pairs(users, items):
        columns = np.broadcast_arrays(np.asarray(users, "i4"), np.asarray(items, "i4"), np.float32(1))
        return pa.concat_tables([table, pa.table(list(map(np.ascontiguousarray, columns)), schema=table.schema)])

    multiples = [table[side].combine_chunks().dictionary_encode().indices.to_numpy() * 8 for side in ("user", "item")]
    tables = {
        "unmodified": table,
        "one item with every user": append_pairs(table["user"].unique(), -1),
        "one user with every item": append_pairs(-1, table["item"].unique()),
        "ids that are multiples of 8": pa.table([*multiples, table["value"]], schema=table.schema),
    }
    print_header("Input, 8 blocks", "Seconds", "Ratio to unmodified")
    seconds = {}
    for label, skewed_table in tables.items():
        pq.write_table(skewed_table, options.work / "skewed.parquet")
        seconds[label] = train_model(options.work / "skewed.parquet", 8)["seconds"]
        print_row(label, seconds[label], f"{seconds[label] / seconds['unmodified']:.2f}x")


def measure_sweep(options):
    data_path = get_input_path(options, "dense")
    result = run_contender("cfspark_jobs.run_sweep", data_path=data_path, **SWEEP_GRID)
    mllib_seconds = run_contender("spark_peers.run_sweep", data_path=data_path, **SWEEP_GRID)["seconds"]
    print_header(f"12-point grid on {data_path.name}", "MLlib, s", "cfspark, s", "Ratio")
    for label, seconds in (("trials", result["seconds"]), ("with cfspark's final test", result["total_seconds"])):
        print_row(label, mllib_seconds, seconds, f"{mllib_seconds / seconds:.1f}x")


def measure_replay(options):
    data_path = options.data / "online-retail/by-day"
    result = run_contender("pipeline_runs.replay_days", data_path=data_path, root=reset_root(options))
    print_header("Online Retail, last 30 days", "")
    for name, value in result.items():
        print_row(name, value)


SYNTHETIC_PARTS = {
    "growth": measure_growth,
    "block_counts": measure_block_counts,
    "skew": measure_skew,
    "sweep": measure_sweep,
}
PARTS = SYNTHETIC_PARTS | {"replay": measure_replay}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(SYNTHETIC_PARTS))
    parser.add_argument("--shape", choices=SHAPES, help="replaces the synthetic input of every part")
    parser.add_argument("--data", type=Path, help="directory of the public data sets, for `replay`")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"), help="directory for inputs and roots")
    options = parser.parse_args()
    if not options.data and not set(options.parts) <= set(SYNTHETIC_PARTS):
        parser.error("--parts replay requires --data")
    options.work = options.work.resolve()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
