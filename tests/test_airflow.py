"""The DAGs, run by Airflow from its own environment."""

import os
import sys
from itertools import batched
from pathlib import Path

import pytest
import tomli_w

from cfspark import Reader
from cfspark.cli.arguments import build_parser
from cfspark.engine.session import get_delta_jars
from tests.airflow_runner import requires_airflow, run_dags
from tests.cluster_manual import run_bash
from tests.support import PROJECT, SUBMIT_ENVIRONMENT

# Records its arguments. The first `train` fails with a retryable error, and any job for 2024-01-01 with bad input.
MOCK_SPARK_SUBMIT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$@" >> submissions.txt
case "$*" in
    *2024-01-01*) exit 2 ;;
    *train.py*) mkdir failed-once && exit 1 ;;
esac
exit 0
"""
# Records its arguments. As on YARN, `publish` reports a refused release, and the first `train` a retryable error.
MOCK_YARN_SUBMIT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$@" >> submissions.txt
case "$*" in
    *publish.py*) status=3 ;;
    *train.py*) mkdir failed-once && status=1 || exit 0 ;;
    *) exit 0 ;;
esac
echo "diagnostics: User application exited with status $status"
echo 'Exception in thread "main" org.apache.spark.SparkException: Application finished with failed status'
exit 1
"""

pytestmark = requires_airflow


def parse_submission(line):
    """Return spark-submit's options as sorted (name, value) pairs, and the job with its arguments."""
    options, job = line.split(" --load-spark-defaults ")
    return sorted(batched(options.split(), 2, strict=True)), job


def test_dags_retry_only_transient_failures_and_require_a_shared_export(tmp_path):
    (mock := tmp_path / "spark-submit").write_text(MOCK_SPARK_SUBMIT)
    mock.chmod(0o755)
    dags = ["cfspark_nightly", "cfspark_weekly_sweep", "cfspark_nightly@2024-03-02", "cfspark_weekly_sweep@2024-01-01"]
    nightly, weekly, staged, manual = run_dags(
        tmp_path, "local-cluster[2,1,1024]", dags, CFSPARK_SPARK_SUBMIT=str(mock)
    )
    assert (nightly["train"], nightly["publish"], nightly["export"]) == (["success", 2], ["success", 1], ["failed", 1])
    assert (weekly, manual) == ({"sweep": ["success", 1]}, {"sweep": ["failed", 1]})
    assert staged["export"][0] == "skipped" and (tmp_path / "submissions.txt").read_text().count("--no-publish") == 1
    for line in (tmp_path / "submissions.txt").read_text().splitlines()[:-1]:
        job, *arguments = line.partition(" --load-spark-defaults ")[2].split()
        options = build_parser().parse_args([Path(job).stem, *arguments])
        assert Path(job).exists() and str(options.date) == "2024-03-02"
        assert options.command == "sweep" or options.wait > 0


def test_dag_submits_to_yarn_as_the_manual_does_and_reads_the_exit_code(tmp_path):
    (mock := tmp_path / "spark-submit").write_text(MOCK_YARN_SUBMIT)
    mock.chmod(0o755)
    variables = {"CFSPARK_SPARK_SUBMIT": str(mock), "CFSPARK_YARN_RUNTIME": "hdfs:///apps/cfspark"}
    (states,) = run_dags(tmp_path, "yarn", ["cfspark_nightly"], CFSPARK_CONFIG=f"{PROJECT}/shop.toml", **variables)
    assert (states["train"], states["publish"]) == (["success", 2], ["failed", 1])

    script = "submit_job ingest --date 2024-03-02 --wait 43200.0"
    assert run_bash(script, tmp_path, {"PATH": f"{tmp_path}:{os.environ['PATH']}"}).returncode == 0
    submissions = (tmp_path / "submissions.txt").read_text().replace(f"{PROJECT}/", "").splitlines()
    dag_submission = submissions[0].replace(" --name cfspark-ingest", "")
    assert parse_submission(dag_submission) == parse_submission(submissions[-1])


@pytest.mark.slow
def test_nightly_dag_publishes_and_exports_through_spark_submit(harness):
    harness.write_daily_events(1, 2)
    directory = harness.directory
    config = {"root": str(harness.root), "sources": [{"path": str(harness.events)}], "model": {"rank": 4}}
    (directory / "config.toml").write_text(tomli_w.dumps(config | {"tracking": {"enabled": False}}))
    # The jobs find Delta only if the cluster's defaults are loaded beside the properties file.
    jars = ",".join(map(str, get_delta_jars()))
    (directory / "spark-defaults.conf").write_text(
        f"spark.jars {jars}\nspark.sql.shuffle.partitions 2\nspark.ui.enabled false"
    )
    (states,) = run_dags(
        directory,
        "local[2]",
        ["cfspark_nightly"],
        CFSPARK_CONFIG=str(directory / "config.toml"),
        CFSPARK_EXPORT=str(directory / "export"),
        CFSPARK_SPARK_SUBMIT=str(Path(sys.executable).with_name("spark-submit")),
        PYSPARK_PYTHON=sys.executable,
        SPARK_CONF_DIR=str(directory),
        **SUBMIT_ENVIRONMENT,
    )
    assert list(states.values()) == [["success", 1]] * 7
    reader = Reader(directory / "export")
    assert [row["item"] for row in reader.recommend("u1")] == harness.read_lists()["u1"]
    assert harness.get_live_release_id().startswith("2024-03-02")
