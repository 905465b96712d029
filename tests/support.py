"""Seeded synthetic data, conversions, and a harness that drives the command line."""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from deltalake import DeltaTable

from cfspark import cli
from cfspark.engine.base import LocalBlockDataset, MessageType
from cfspark.engine.partitioning import partition_by_first_column
from cfspark.factorisation.blocks import build_blocks

PROJECT = Path(__file__).parents[1]
SUBMIT_ENVIRONMENT = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_SCALA_VERSION": "2.13",
    # These JVMs exit before the optimising compiler would repay its time.
    "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=128m -XX:+UseParallelGC",
}


def make_clustered_matrix(users=60, items=40, seed=0, density=0.2):
    """Return counts with three clusters of users and items, and NaN for no event. No row or column is empty."""
    generator = np.random.default_rng(seed)
    is_same_cluster = np.arange(users)[:, None] % 3 == np.arange(items) % 3
    has_event = generator.random((users, items)) < np.where(is_same_cluster, 2.5, 0.25) * density
    diagonal = np.arange(max(users, items))
    has_event[diagonal % users, diagonal % items] = True
    return np.where(has_event, generator.integers(1, 6, (users, items)), np.nan)


def to_pair_table(values):
    users, items = np.nonzero(~np.isnan(values))
    return pa.table({"user": users, "item": items, "value": values[users, items].astype("f4")})


def to_pair_frame(spark, values):
    return spark.createDataFrame(to_pair_table(values))


def partition_table(table, blocks, message_type=MessageType.ROWS):
    return LocalBlockDataset([partition_by_first_column([table], message_type, blocks)]).shuffle(blocks)


def build_test_blocks(values, blocks=1, implicit=True):
    table = to_pair_table(values)
    return build_blocks(partition_table(table, blocks), table.schema.empty_table(), implicit)


def collect_factor_matrix(factors):
    """Return a DataFrame or a BlockDataset of (id, vector) as a matrix in id order."""
    if hasattr(factors, "toArrow"):
        table = factors.toArrow()
    else:
        table = pa.concat_tables(factors.filter_by_type(MessageType.ROWS).collect())
    return np.array(table.sort_by("id")[1].to_pylist())


def group_lists(rows, key="user", value="item"):
    """Return the `value` column in rank order for each `key`."""
    table = rows if isinstance(rows, pd.DataFrame) else rows.toArrow().to_pandas()
    return table.sort_values("rank").groupby(key)[value].agg(list).to_dict()


def make_daily_events(day, users=40, items=30):
    """Return two purchases for each user, nine in ten of them from the user's cluster."""
    generator = np.random.default_rng(day.toordinal())
    rows = []
    for user in [*range(users)] * 2:
        item = (user + 3 * generator.integers(items // 3) + (generator.random() < 0.1)) % items
        rows.append((f"u{user}", f"i{item}", 1, f"{day} 12:{user % 60:02}:00"))
    return rows


def make_date(day):
    return date(2024, 3, 1) + timedelta(day - 1)


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_spark_submit(
    *arguments, master="local-cluster[2,1,1024]", python=sys.executable, expected_exit_code=0, **variables
):
    """Run the spark-submit beside `python`, and return its standard output."""
    bin_directory = Path(python).parent
    jars = subprocess.check_output([bin_directory / "cfspark", "jars"], text=True).strip()
    options = ["--master", master, "--jars", jars, "--conf", "spark.sql.shuffle.partitions=2"]
    command = [bin_directory / "spark-submit", *options, *arguments]
    environment = os.environ | SUBMIT_ENVIRONMENT
    environment |= {"PATH": f"{bin_directory}:{os.environ['PATH']}", "PYSPARK_PYTHON": str(python), **variables}
    with tempfile.TemporaryDirectory() as directory:
        result = subprocess.run(list(map(str, command)), env=environment, cwd=directory, text=True, capture_output=True)
    assert result.returncode == expected_exit_code, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


class CliHarness:
    """A directory of events and a root. Calling it runs a command in this process, and returns what that printed."""

    def __init__(self, directory, capsys):
        self.directory = directory
        self.events = directory / "events"
        self.root = directory / "root"
        self.settings = {"tracking.enabled": False, "model.rank": 4, "lists.n": 3}
        self._capsys = capsys
        self.events.mkdir(exist_ok=True)

    def __call__(self, command, *arguments, expected_exit_code=0):
        self._capsys.readouterr()
        exit_code = cli.main(self.build_arguments(command, *arguments))
        captured = self._capsys.readouterr()
        assert exit_code == expected_exit_code, captured.err
        return captured.err.strip().splitlines()[-1] if expected_exit_code else captured.out + captured.err

    def write_events(self, name, rows, header="user,item,value,time"):
        (self.events / name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")

    def write_daily_events(self, *days):
        for day in days:
            self.write_events(f"{make_date(day)}.csv", make_daily_events(make_date(day)))

    def build_arguments(self, command, *arguments):
        settings = [part for key, value in self.settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]
        return [command, "--root", str(self.root), *settings, *map(str, arguments)]

    def run_pipeline(self, day, *arguments, command="run", expected_exit_code=0):
        return self(command, self.events, "--date", make_date(day), *arguments, expected_exit_code=expected_exit_code)

    def get_status(self):
        return json.loads(self("status", "--json"))

    def get_live_release_id(self):
        return self.read_table("live")["release_id"][0]

    def read_table(self, name, release_id=None):
        """Read a table with delta-rs. A result table is filtered to `release_id`, by default the live release."""
        rows = pd.DataFrame(pa.table(DeltaTable(self.root / name).scan()).to_pydict())
        if name == "live" or "release_id" not in rows:
            return rows
        return rows[rows["release_id"] == (release_id or self.get_live_release_id())].drop(columns="release_id")

    def read_lists(self):
        return group_lists(self.read_table("recommendations"))
