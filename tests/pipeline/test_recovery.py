"""Runs that are interrupted, killed, or started beside another."""

import math
import os
import signal
import subprocess
import sys

import pytest

from cfspark import cli
from cfspark.storage.table_store import TableStore
from tests.support import SUBMIT_ENVIRONMENT, make_date, wait_until


def count_events(harness):
    return round(harness.read_table("interactions")["value"].map(math.expm1).sum())


def start_process(harness, *arguments):
    command = [sys.executable, "-m", "cfspark", *harness.build_arguments(*arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    return subprocess.Popen(command, env=os.environ | SUBMIT_ENVIRONMENT, **options)


def test_second_process_is_refused_and_a_killed_run_resumes(harness):
    harness.write_daily_events(1)
    arguments = "run", harness.events, "--date", make_date(1)
    with start_process(harness, *arguments) as first:
        try:
            wait_until(lambda: any(harness.root.glob("events/_delta_log/*.json")) or first.poll() is not None)
            os.killpg(first.pid, signal.SIGSTOP)  # keeps the lease for as long as the second process needs
            with start_process(harness, *arguments) as second:
                (message,) = second.communicate()[1].splitlines()
        finally:
            os.killpg(first.pid, signal.SIGKILL)
        log_lines = first.communicate()[1].splitlines()
    assert second.returncode == 1 and f"Another run is writing to {harness.root}: process {first.pid}" in message
    assert not [line for line in log_lines if "warn" in line.lower() and "JAVA_TOOL_OPTIONS" not in line]
    harness.run_pipeline(1)
    assert count_events(harness) == 80 and len(harness.read_lists()) == 40


@pytest.mark.integration
def test_failure_after_any_write_publishes_nothing_and_resumes(harness, monkeypatch):
    harness.write_daily_events(1)
    harness.run_pipeline(1)
    previous_id, failed_writes = harness.get_live_release_id(), []

    def fail_once(write):
        def write_and_fail(store, target, *arguments, **options):
            result = write(store, target, *arguments, **options)
            name = write.__name__, "ledger" if target.startswith("ledger") else target.rpartition("/")[2]
            if name not in failed_writes:
                failed_writes.append(name)
                raise OSError("injected failure")
            return result

        return write_and_fail

    for method in ("append_rows", "replace_release_rows", "write_record"):
        monkeypatch.setattr(TableStore, method, fail_once(getattr(TableStore, method)))
    harness.write_daily_events(2)
    failure_count = 0
    while cli.main(harness.build_arguments("run", harness.events, "--date", make_date(2))):
        failure_count += 1
        assert failure_count <= len(failed_writes), "the run failed without an injected failure"
        assert harness.get_live_release_id() == previous_id and len(harness.read_table("recommendations")) == 120
    assert {"events", "ledger", "recommendations", "publish"} < {name for _, name in failed_writes}
    assert harness.get_live_release_id() != previous_id and harness.get_status()["load"]["kept"] == 80
    assert count_events(harness) == 160 and len(harness.read_table("recommendations")) == 120


@pytest.mark.integration
def test_train_and_neighbours_run_in_parallel_processes(harness):
    harness.write_daily_events(1)
    harness.run_pipeline(1, command="ingest")
    with start_process(harness, "train") as train, start_process(harness, "neighbours") as neighbours:
        errors = [process.communicate()[1] for process in (train, neighbours)]
    assert (train.returncode, neighbours.returncode) == (0, 0), errors
    output = harness("publish")
    assert "train ..." not in output and "neighbours ..." not in output and len(harness.read_lists()) == 40
