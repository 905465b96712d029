"""The tracker against a real MLflow store, and against a server that never answers."""

import logging
import socket

import pytest

from cfspark import tracking
from cfspark.config import Tracking
from cfspark.tracking import Run, Tracker


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(
        logging.getLogger("cfspark.tracking"), "warning", lambda text, *values: messages.append(text % values)
    )
    return messages


def test_invalid_key_is_escaped_and_a_failed_run_does_not_drop_later_ones(tmp_path, warnings):
    def fail_to_write(directory):
        raise OSError("disk full")

    tracker = Tracker(Tracking(), str(tmp_path))
    tracker.log_run(Run("a", "first", params={"events.weights.add+cart": 2}, write_artifacts=fail_to_write))
    tracker.log_run(Run("b", "second", metrics={"users": 3}, losses=[2, 1], input_table=("/events", 0)))
    tracker.close()
    from mlflow import MlflowClient

    client = MlflowClient(tracker.uri)
    runs = {
        run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("cfspark").experiment_id])
    }
    assert {run.info.status for run in runs.values()} == {"FINISHED"}
    assert runs["first"].data.params == {"events.weights.add_x2bcart": "2"}
    assert (runs["second"].data.metrics, runs["second"].data.tags["delta.version"]) == ({"users": 3, "loss": 1}, "0")
    assert warnings == ["MLflow failed (disk full). The results are saved under the root."]


def test_silent_server_costs_only_the_close_timeout(tmp_path, warnings, monkeypatch):
    monkeypatch.setattr(tracking, "SERVER_CLOSE_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        tracker = Tracker(Tracking(uri=f"http://127.0.0.1:{server.getsockname()[1]}"), str(tmp_path))
        tracker.log_run(Run("a", "first"))
        with server.accept()[0] as connection:
            assert connection.recv(4) == b"GET "
            tracker.close()
            assert warnings == ["MLflow did not answer within 0.1 s. The results are saved under the root."]
