"""docs/cluster.md and the nightly DAG, in cluster deploy mode on YARN and HDFS."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from cfspark.storage.erasure import compute_key_digest
from tests.airflow_runner import requires_airflow, run_dags
from tests.cluster_manual import create_submit_directory, read_manual_block, run_bash
from tests.support import make_daily_events, make_date
from tests.yarn.cluster import start_cluster

pytestmark = pytest.mark.slow

ERASED_USER = "u7-requests-erasure"  # long enough not to occur in a binary file by chance
ERASURE_KEY = "key-of-the-test"
SCORE_TOLERANCE = 1e-3


class SubmitHost:
    """The machine on which the manual's commands run."""

    def __init__(self, directory, environment):
        self.directory = directory
        self.environment = environment

    def run_script(self, script, expected_exit_code=0):
        result = run_bash(script, self.directory, self.environment)
        if result.returncode != expected_exit_code:
            logs = self.read_logs(result.stdout) if "application_" in result.stdout else ""
            pytest.fail(f"{script} exited with {result.returncode}:\n{result.stdout[-4000:]}\n{logs}")
        return result.stdout

    def run_section(self, heading, **placeholders):
        return self.run_script(read_manual_block(heading, **placeholders))

    def read_logs(self, submit_output):
        """Return the `stdout` logs of the last application in `submit_output`, once YARN has aggregated them."""
        application_id = re.findall(r"application_\d+_\d+", submit_output)[-1]
        script = read_manual_block("Read the output", APPLICATION_ID=application_id)
        for _ in range(10):
            logs = run_bash(script, self.directory, self.environment).stdout
            if "AGGREGATED" in logs and "LogAggregationType: LOCAL" not in logs:
                break
        return logs

    def download_files(self, pattern, directory):
        directory.mkdir()
        self.run_script(f"hdfs dfs -get '{pattern}' {directory}")
        return directory


@pytest.fixture(scope="module")
def submit_host(tmp_path_factory):
    directory = tmp_path_factory.mktemp("submit")
    cluster_directory = tmp_path_factory.mktemp("cluster")
    create_submit_directory(directory)
    with (directory / "conf/cluster.properties").open("a") as file:
        file.write(read_manual_block("Set the erasure key", SECRET=ERASURE_KEY))
    with start_cluster(cluster_directory) as environment:
        configured_host = SubmitHost(directory, environment)
        configured_host.run_section("Install")
        (directory / "env.tar.gz").unlink()
        yield configured_host
    shutil.rmtree(cluster_directory / "data")  # 2 GB


def write_orders(harness, *days):
    for day in map(make_date, days):
        rows = [(ERASED_USER if user == "u7" else user, *fields) for user, *fields in make_daily_events(day)]
        harness.write_events(f"{day}.csv", rows)


def assert_lists_match(actual, expected):
    """Items whose scores are equal within SCORE_TOLERANCE may exchange ranks, or one may replace the last item."""
    by_rank = actual.merge(expected, on=["user", "rank"], validate="1:1")
    assert len(by_rank) == len(actual) == len(expected) > 0
    np.testing.assert_allclose(by_rank["score_x"], by_rank["score_y"], atol=SCORE_TOLERANCE)
    by_item = actual.merge(expected, on=["user", "item"], how="left")
    last_scores = by_item["user"].map(expected.groupby("user")["score"].min())
    np.testing.assert_allclose(by_item["score_x"], by_item["score_y"].fillna(last_scores), atol=SCORE_TOLERANCE)


def find_files_with_text(directory, text):
    """Search the bytes of every file, and the decoded values of Parquet files."""

    def contains_text(path):
        content = path.read_bytes()
        is_parquet = content.startswith(b"PAR1")
        return text.encode() in content or (is_parquet and text in str(pq.ParquetFile(path).read().to_pydict()))

    return [path.relative_to(directory) for path in directory.rglob("*") if path.is_file() and contains_text(path)]


def test_yarn_containers_use_only_the_python_of_the_archive(submit_host):
    logs = submit_host.read_logs(submit_host.run_section("Check the installation"))
    prefixes = dict(re.findall(r"^ok  (Driver|Executor) .*, in (.*)$", logs, re.MULTILINE))
    assert prefixes.keys() == {"Driver", "Executor"}, logs
    assert all(re.search(r"/filecache/\d+/env\.tar\.gz$", prefix) for prefix in prefixes.values())
    assert len(set(re.findall(r"^Container: (\w+)", logs, re.MULTILINE))) == 3
    assert "on yarn, 4 cores" in logs and "The installation works." in logs


def test_yarn_reports_bad_settings_after_one_attempt(submit_host):
    output = submit_host.run_script("submit_job run --set unknown=1", expected_exit_code=1)
    assert "User application exited with status 2" in output and "failed 1 times" in output
    assert "error: Unknown setting unknown" in submit_host.read_logs(output)


def test_yarn_nights_match_a_local_run_and_an_erasure_leaves_no_file(submit_host, harness):
    harness.settings = {"tracking.enabled": False}
    submit_host.run_script("hdfs dfs -mkdir -p /data/orders")
    for night, days in ((4, range(1, 5)), (5, [5])):
        write_orders(harness, *days)
        harness.run_pipeline(night)
        paths = " ".join(f"{harness.events}/{make_date(day)}.csv" for day in days)
        submit_host.run_script(f"hdfs dfs -put {paths} /data/orders")
        submit_host.run_section("Run a night", DATE=make_date(night))
        data_directory = submit_host.download_files("/data/*", harness.directory / f"night-{night}")
        lists = pd.read_parquet(data_directory / "export/recommendations")
        assert_lists_match(lists, harness.read_table("recommendations"))
    locations = {path.parts[0] for path in find_files_with_text(data_directory, ERASED_USER)}
    assert locations == {"orders", "recommender", "export"}

    output = submit_host.run_script(
        f"submit_job export hdfs:///data/export --date {make_date(6)}", expected_exit_code=1
    )
    assert "User application exited with status 3" in output

    (submit_host.directory / "erase.txt").write_text(f"{ERASED_USER}\n")
    submit_host.read_logs(submit_host.run_section("Erase users"))  # waits for the last logs to reach HDFS
    hdfs_directory = submit_host.download_files("/*", harness.directory / "hdfs")
    assert any(hdfs_directory.glob("tmp/logs/**/application_*/*"))
    assert {path.parent for path in find_files_with_text(hdfs_directory, ERASED_USER)} == {Path("data/orders")}
    root = hdfs_directory / "data/recommender"
    tables = {path.parent.name: pa.table(DeltaTable(path.parent).scan()) for path in root.glob("*/_delta_log")}
    assert not [name for name, table in tables.items() if ERASED_USER in str(table.to_pydict())]
    remaining_users = set(lists["user"]) - {ERASED_USER}
    assert set(tables["events"]["user"].to_pylist()) == remaining_users and len(remaining_users) == 39
    assert set(pd.read_parquet(hdfs_directory / "data/export/recommendations")["user"]) == remaining_users
    assert compute_key_digest(ERASURE_KEY) in json.loads((root / "erasure/key.json").read_text()).values()
    assert not find_files_with_text(root, ERASURE_KEY)
    shutil.rmtree(hdfs_directory / "apps")


@requires_airflow
def test_yarn_night_through_the_dag_matches_a_local_run(submit_host, harness):
    harness.settings = {"tracking.enabled": False}
    write_orders(harness, 1, 2)
    harness.run_pipeline(2)
    submit_host.run_script(f"hdfs dfs -mkdir /dag\nhdfs dfs -put {harness.events} /dag/orders")
    (config := harness.directory / "dag.toml").write_text(read_manual_block("Configure").replace("/data/", "/dag/"))
    (states,) = run_dags(
        harness.directory,
        "yarn",
        ["cfspark_nightly"],
        CFSPARK_CONFIG=str(config),
        CFSPARK_EXPORT="hdfs:///dag/export",
        CFSPARK_YARN_RUNTIME="hdfs:///apps/cfspark",
        CFSPARK_SPARK_SUBMIT=str(Path(sys.executable).with_name("spark-submit")),
        **submit_host.environment,
    )
    assert list(states.values()) == [["success", 1]] * 7
    export = submit_host.download_files("/dag/export/*", harness.directory / "export")
    assert_lists_match(pd.read_parquet(export / "recommendations"), harness.read_table("recommendations"))
