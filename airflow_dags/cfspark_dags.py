"""The nightly recommender and the weekly sweep. docs/airflow.md explains the CFSPARK_* variables read here."""

import os
import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import DAG, Asset, Connection, CronTriggerTimetable, Param
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

HOME = os.environ.get("CFSPARK_HOME", "/opt/cfspark")
CONFIG = os.environ.get("CFSPARK_CONFIG", f"{HOME}/conf/shop.toml")
EXPORT = os.environ.get("CFSPARK_EXPORT", f"{HOME}/export")
TIMEZONE = os.environ.get("CFSPARK_TIMEZONE", "UTC")
YARN_RUNTIME = os.environ.get("CFSPARK_YARN_RUNTIME", "").rstrip("/")
CONNECTION_ID = "cfspark"
RECOMMENDATIONS = Asset("cfspark_recommendations")

# A run covers the day before it fires. A manual run has no logical date, and may name its day.
RUN_DATE_TEMPLATE = (
    "{{ params.date or ((dag_run.logical_date or dag_run.run_after).astimezone(dag.timezone).date()"
    " - macros.timedelta(1)).isoformat() }}"
)
NON_RETRYABLE_EXIT_CODES = {2: "bad settings or input", 3: "the release was refused"}
# In YARN cluster mode spark-submit exits with 1, and the job's exit code appears only in YARN's diagnostics.
YARN_EXIT_CODE_PATTERN = re.compile(r"User application exited with status (\d+)")
# A backfill ignores max_active_runs, so its tasks queue for the root's lease.
LEASE_WAIT = timedelta(hours=12)


class CfsparkOperator(SparkSubmitOperator):
    """Submits one job, and does not retry a failure that would recur."""

    yarn_exit_code = None

    def execute(self, context):
        self.application_args = list(filter(None, self.application_args))  # an optional flag renders as ""
        try:
            return super().execute(context)
        except Exception as error:
            for exit_code, cause in NON_RETRYABLE_EXIT_CODES.items():
                if exit_code == self.yarn_exit_code or f"Error code is: {exit_code}." in str(error):
                    raise AirflowFailException(f"cfspark stopped: {cause}. The driver's log says why.") from error
            raise

    def _get_hook(self):
        # The hook's exception omits YARN's diagnostics, and it has no public access to spark-submit's output.
        hook = super()._get_hook()
        process_log = hook._process_spark_submit_log
        hook._process_spark_submit_log = lambda lines: process_log(map(self._record_yarn_exit_code, lines))
        return hook

    def _record_yarn_exit_code(self, line):
        if match := YARN_EXIT_CODE_PATTERN.search(line):
            self.yarn_exit_code = int(match[1])
        return line


def prepare_export(context):
    if context["params"]["stage_only"]:
        raise AirflowSkipException("The release is staged, and not live.")
    # The default export directory is local to each machine of a cluster.
    master = Connection.get(CONNECTION_ID).host or "yarn"
    if "CFSPARK_EXPORT" not in os.environ and master.partition("[")[0] != "local":
        raise AirflowFailException(f"With the master {master}, set CFSPARK_EXPORT to a URI that all executors share.")


def build_yarn_options():
    """Return the operator's options for the submission in docs/cluster.md."""
    return {
        "deploy_mode": "cluster",
        "archives": f"{YARN_RUNTIME}/env.tar.gz#env",
        "jars": f"{YARN_RUNTIME}/*.jar",
        "files": CONFIG,
        "conf": {"spark.pyspark.python": "./env/bin/python", "spark.pyspark.driver.python": "./env/bin/python"},
    }


def create_task(command, *arguments, **options):
    config = CONFIG
    if YARN_RUNTIME:
        options |= build_yarn_options()
        config = os.path.basename(CONFIG)  # --files copies it to the driver's working directory
    return CfsparkOperator(
        task_id=command,
        name=f"cfspark-{command}",
        # Without this flag, a properties file replaces the cluster's spark-defaults.conf. The operator has no
        # parameter for it, but passes `application` as the first argument after its own options.
        application="--load-spark-defaults",
        application_args=[f"{HOME}/jobs/{command}.py", "--config", config, "--date", RUN_DATE_TEMPLATE, *arguments],
        conn_id=CONNECTION_ID,
        spark_binary=os.environ.get("CFSPARK_SPARK_SUBMIT", "spark-submit"),
        properties_file=os.environ.get("CFSPARK_PROPERTIES", f"{HOME}/conf/cluster.properties"),
        durable=False,  # a retry submits again, and cfspark resumes by itself
        **options,
    )


def create_writing_task(command, *arguments, **options):
    return create_task(command, "--wait", str(LEASE_WAIT.total_seconds()), *arguments, **options)


def create_dag(dag_id, cron, **params):
    return DAG(
        dag_id,
        schedule=CronTriggerTimetable(cron, timezone=TIMEZONE),
        start_date=datetime(2024, 1, 1, tzinfo=ZoneInfo(TIMEZONE)),
        catchup=False,
        max_active_runs=1,
        params={
            "date": Param(None, type=["null", "string"], format="date", description="The last day of events to use"),
            **params,
        },
        default_args={"retries": 2, "retry_delay": timedelta(minutes=5)},
        tags=["cfspark"],
    )


STAGE_ONLY = Param(False, type="boolean", description="Build and check the release, and do not make it live")

with create_dag("cfspark_nightly", "0 2 * * *", stage_only=STAGE_ONLY) as nightly:
    (
        create_writing_task("ingest")
        >> [create_writing_task("train"), create_writing_task("neighbours")]
        >> create_writing_task("recommend")
        >> create_writing_task("publish", "{{ '--no-publish' if params.stage_only else '' }}")
        >> create_writing_task("export", EXPORT, outlets=[RECOMMENDATIONS], pre_execute=prepare_export)
        >> create_writing_task("maintain")
    )

with create_dag("cfspark_weekly_sweep", "0 12 * * 0") as weekly:
    create_task("sweep")
