"""MLflow tracking on a background thread. A failure or a timeout is a warning, and never stops a command."""

import logging
import os
import queue
import re
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

lazy from mlflow import MlflowClient
lazy from mlflow.data.delta_dataset_source import DeltaDatasetSource
lazy from mlflow.data.meta_dataset import MetaDataset
lazy from mlflow.entities import DatasetInput, Metric, Param, RunTag

from cfspark.config import Tracking
from cfspark.filesystem import is_local

log = logging.getLogger(__name__)

LOCAL_CLOSE_TIMEOUT_SECONDS = 60
SERVER_CLOSE_TIMEOUT_SECONDS = 8
UPLOAD_TIMEOUT_SECONDS = 300
MAX_KEY_LENGTH = 250
MAX_VALUE_LENGTH = 6000
# Without this tag the UI opens on its GenAI pages.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
MLFLOW_ENV_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}


@dataclass(frozen=True)
class Run:
    """The state of one MLflow run.

    Attributes:
        key: Identifies the run. Logging a key again updates its run, so a resumed sweep adds no duplicates.
        name: The displayed name.
        parent_key: The key of a run that was logged earlier.
        params: Parameters; those that are None are left out.
        metrics: Final values.
        losses: The metric `loss`, by iteration.
        tags: Tags, stored as text.
        input_table: The path and the version of the Delta table that was read.
        write_artifacts: Writes files into the directory that it is given.
        status: An MLflow run status.
        seconds: How long before it is logged the run started.
    """

    key: str
    name: str
    parent_key: str | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    losses: Sequence[float] = ()
    tags: Mapping[str, Any] = field(default_factory=dict)
    input_table: tuple[str, int] | None = None
    write_artifacts: Callable[[Path], None] | None = None
    status: str = "FINISHED"
    seconds: float = 0


def prepare_environment() -> None:
    """Apply `MLFLOW_ENV_DEFAULTS`. Call this before MLflow is imported, which is when it sets up telemetry."""
    for name, value in MLFLOW_ENV_DEFAULTS.items():
        os.environ.setdefault(name, value)


def get_tracking_uri(settings: Tracking, root: str) -> str | None:
    """Return the configured URI, else that of the environment, else a SQLite database under a local `root`."""
    local_uri = f"sqlite:///{root}/mlflow.db" if is_local(root) else None
    return settings.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri


class Tracker:
    """Queues runs for MLflow. `uri` is None if tracking is off.

    Args:
        settings: The `[tracking]` section.
        root: The resolved root, under which the default store is created.
    """

    def __init__(self, settings: Tracking, root: str) -> None:
        self.uri = get_tracking_uri(settings, root) if settings.enabled else None
        self._experiment_name = settings.experiment
        self._root = root
        self._queue: queue.SimpleQueue[Callable[[Any], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_queued_calls, daemon=True)
        self._has_tasks = False
        self._experiment_id: str | None = None
        self._run_ids: dict[str, str] = {}

    def log_run(self, run: Run) -> None:
        """Queue `run` and return at once."""
        self._enqueue_call(lambda client: self._send_run(client, run))

    def submit_task(self, run_key: str, task: Callable[[Any, str], None]) -> None:
        """Queue a call of `task` with an `MlflowClient` and the id of the run that was logged under `run_key`."""
        self._has_tasks = True
        self._enqueue_call(lambda client: task(client, self._run_ids[run_key]))

    def close(self) -> None:
        """Wait a limited time for the queued runs to be sent."""
        if self.uri and self._thread.ident:
            self._queue.put(None)
            timeout = LOCAL_CLOSE_TIMEOUT_SECONDS if self.uri.startswith("sqlite:") else SERVER_CLOSE_TIMEOUT_SECONDS
            self._thread.join(timeout)
            if self._has_tasks and self._run_ids:  # the store has answered, and a model may be large
                timeout += UPLOAD_TIMEOUT_SECONDS
                self._thread.join(UPLOAD_TIMEOUT_SECONDS)
            if self._thread.is_alive():
                log.warning("MLflow did not answer within %g s. The results are saved under the root.", timeout)

    def _enqueue_call(self, call: Callable[[Any], None]) -> None:
        if self.uri:
            self._queue.put(call)
            if not self._thread.ident:
                self._thread.start()

    def _run_queued_calls(self) -> None:
        prepare_environment()
        has_warned = False
        while call := self._queue.get():
            try:
                call(MlflowClient(self.uri))
            except Exception as error:
                if not has_warned:
                    cause = re.sub(r"//[^/@\s]*@", "//", str(error))[:200]  # without the URI's credentials
                    log.warning("MLflow failed (%s). The results are saved under the root.", cause)
                has_warned = True

    def _send_run(self, client: Any, run: Run) -> None:
        if run.key not in self._run_ids:
            experiment_id = self._open_experiment(client)
            matches = client.search_runs([experiment_id], f"tags.`cfspark.key` = '{run.key}'", max_results=1)
            start_time = int((time.time() - run.seconds) * 1000)
            opened = (
                matches[0]
                if matches
                else client.create_run(experiment_id, start_time, {"cfspark.key": run.key}, run.name)
            )
            self._run_ids[run.key] = opened.info.run_id
            if matches and run.parent_key and opened.info.status == run.status:
                return
        try:
            self._log_values(client, self._run_ids[run.key], run)
        finally:
            if run.status != "RUNNING":
                client.set_terminated(self._run_ids[run.key], run.status)

    def _open_experiment(self, client: Any) -> str:
        if not self._experiment_id:
            if experiment := client.get_experiment_by_name(self._experiment_name):
                self._experiment_id = experiment.experiment_id
            else:
                is_under_root = self.uri == f"sqlite:///{self._root}/mlflow.db"
                artifact_uri = Path(self._root, "mlflow-artifacts").as_uri() if is_under_root else None
                self._experiment_id = client.create_experiment(self._experiment_name, artifact_uri, EXPERIMENT_TAGS)
        return str(self._experiment_id)

    def _log_values(self, client: Any, run_id: str, run: Run) -> None:
        tags = {"cfspark.key": run.key, "cfspark.version": version("cfspark"), **run.tags}
        if run.parent_key in self._run_ids:
            tags["mlflow.parentRunId"] = self._run_ids[run.parent_key]
        if run.input_table:
            # Also as tags, because MLflow's data set source drops version 0.
            tags["delta.table"], tags["delta.version"] = run.input_table
        timestamp = int(time.time() * 1000)
        metrics = [Metric(_escape_key(name), value, timestamp, 0) for name, value in run.metrics.items()]
        metrics += [Metric("loss", loss, timestamp, step) for step, loss in enumerate(run.losses, 1)]
        params = [
            Param(_escape_key(name), str(value)[:MAX_VALUE_LENGTH])
            for name, value in run.params.items()
            if value is not None
        ]
        run_tags = [RunTag(_escape_key(name), str(value)[:MAX_VALUE_LENGTH]) for name, value in tags.items()]
        client.log_batch(run_id, metrics, params, run_tags)
        if run.input_table:
            source = DeltaDatasetSource(path=run.input_table[0], delta_table_version=run.input_table[1])
            client.log_inputs(run_id, [DatasetInput(MetaDataset(source, name="events")._to_mlflow_entity())])
        if run.write_artifacts:
            with tempfile.TemporaryDirectory() as directory:
                run.write_artifacts(Path(directory))
                client.log_artifacts(run_id, directory)


def _escape_key(key: str) -> str:
    """Keys contain event types. A character that MLflow refuses becomes `_x` and its code: `add_x2bcart`."""
    return re.sub(r"[^\w. -]", lambda match: f"_x{ord(match[0]):02x}", key)[:MAX_KEY_LENGTH]
