"""Runs the DAGs with Airflow, from its own environment."""

import json
import os
import subprocess

import pytest

from tests.support import PROJECT

AIRFLOW_BIN = PROJECT / ".venv-airflow/bin"
# Runs each DAG in the arguments, manually and staged if a date follows it, and records [state, attempts] of each task.
RUN_DAGS = """
import json, sys
from datetime import UTC, datetime, timedelta
from airflow.dag_processing.dagbag import DagBag

dags, states = DagBag().dags, []
for argument in sys.argv[1:]:
    dag_id, _, date = argument.partition("@")
    for task in dags[dag_id].tasks:
        task.retry_delay = timedelta(0)
    if date:
        run = dags[dag_id].test(logical_date=None, run_conf={"date": date, "stage_only": True})
    else:
        run = dags[dag_id].test(logical_date=datetime(2024, 3, 3, 2, tzinfo=UTC))
    states.append({task.task_id: [task.state, task.try_number] for task in run.get_task_instances()})
with open("states.json", "w") as file:
    json.dump(states, file)
"""

requires_airflow = pytest.mark.skipif(not AIRFLOW_BIN.exists(), reason="bin/test installs Airflow")


def run_dags(directory, master, dags, **variables):
    environment = os.environ | {
        "AIRFLOW_HOME": str(directory / "airflow"),
        "AIRFLOW__CORE__DAGS_FOLDER": str(PROJECT / "airflow_dags"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        "AIRFLOW_CONN_CFSPARK": json.dumps({"conn_type": "spark", "host": master}),
        "CFSPARK_HOME": str(PROJECT),
        **variables,
    }
    for program, *arguments in (["airflow", "db", "migrate"], ["python", "-c", RUN_DAGS, *dags]):
        subprocess.run([AIRFLOW_BIN / program, *arguments], env=environment, cwd=directory, check=True)
    return json.loads((directory / "states.json").read_text())
