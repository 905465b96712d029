"""Installations other than the checkout, and a root on S3. These tests download packages and jars."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import pandas as pd
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake
from pyarrow.fs import FileSelector, FileType, S3FileSystem

from tests.support import PROJECT, SUBMIT_ENVIRONMENT, make_daily_events, make_date, wait_until

pytestmark = pytest.mark.slow

UV = Path(sys.executable).with_name("uv")
# Runs one command for each line of its input, and prints a JSON line with its exit code and its output.
COMMAND_SERVER = """
import io, json, sys
from contextlib import redirect_stderr, redirect_stdout
from cfspark.cli import main
from cfspark.storage import lease

lease.LEASE_SECONDS = 40.0
for line in sys.stdin:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        exit_code = main([*line.split(), "--root", "s3a://bucket/root"])
    print("RESULT", json.dumps([exit_code, output.getvalue()]), flush=True)
"""
# The second create starts and ends while the first one's stream is open, so only the store can reject the first.
RACING_CREATES = """
from pyspark.sql import SparkSession
from cfspark.engine import jvm

file_system, write_stream = jvm.HadoopFileSystem(SparkSession.getActiveSession()), jvm._write_stream

def write_after_rival(stream, text):
    jvm._write_stream = write_stream
    assert file_system.create_exclusive("s3a://bucket/lease", "second")
    write_stream(stream, text)

jvm._write_stream = write_after_rival
print(file_system.create_exclusive("s3a://bucket/lease", "first"), file_system.read_text("s3a://bucket/lease"))
"""


def create_environment(directory, *requirements):
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, directory], check=True)
    subprocess.run([UV, "pip", "install", "-q", "--python", directory / "bin/python", *requirements], check=True)
    return directory / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "-q", "--wheel", "--out-dir", directory, PROJECT], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture
def s3_endpoint(tmp_path):
    bin_directory = create_environment(tmp_path / "moto", "moto[s3]", "flask", "flask-cors")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"

    def create_bucket():
        assert server.poll() is None
        with suppress(OSError), urlopen(Request(f"{endpoint}/bucket", method="PUT")):
            return True

    command = [bin_directory / "moto_server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(create_bucket)
            yield endpoint
        finally:
            server.kill()


@pytest.mark.parametrize(("source", "spark_version"), [("wheel", "4.1"), ("wheel", "4.2"), ("git", "4.3")])
def test_installation_outside_the_checkout_runs(harness, wheel, source, spark_version):
    """CFSPARK_TEST_JAVA_HOME names a JVM for the older Spark versions, such as Java 17."""
    package = wheel if source == "wheel" else f"git+file://{PROJECT}"
    bin_directory = create_environment(harness.directory / "env", package, f"pyspark=={spark_version}.*")
    # Reading a Delta source uses Delta's JVM classes, which may differ between versions.
    write_deltalake(
        harness.events, pd.DataFrame(make_daily_events(make_date(1)), columns=["user", "item", "value", "time"])
    )
    harness.settings |= {"compute.blocks": 2, "tracking.enabled": True}
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYSPARK", "SPARK", "PYTHONPATH"))
    }
    if spark_version != "4.3" and "CFSPARK_TEST_JAVA_HOME" in environment:
        environment["JAVA_HOME"] = environment["CFSPARK_TEST_JAVA_HOME"]
    for arguments in (("run", harness.events), ("erase", "u1"), ("doctor",)):
        command = [bin_directory / "cfspark", *harness.build_arguments(*arguments)]
        result = subprocess.run(command, cwd=harness.directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0 and "warn" not in result.stderr.lower(), result.stderr
    assert len(harness.read_table("recommendations")) == 117


class S3Driver:
    """A Spark driver, in a process group of its own, that runs commands on a root in moto."""

    def __init__(self, directory, endpoint, program=COMMAND_SERVER):
        settings = {
            "endpoint": endpoint,
            "endpoint.region": "us-east-1",
            "path.style.access": "true",
            "access.key": "test",
            "secret.key": "test",
            "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        }
        properties = {f"spark.hadoop.fs.s3a.{key}": value for key, value in settings.items()}
        properties |= {"spark.jars.packages": "org.apache.hadoop:hadoop-aws:3.5.0", "spark.sql.shuffle.partitions": "2"}
        code = f"from cfspark.engine.session import start_session\nstart_session({properties!r})\n{program}"
        environment = os.environ | SUBMIT_ENVIRONMENT | {"AWS_EC2_METADATA_DISABLED": "true"}
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        self.process = subprocess.Popen([sys.executable, "-c", code], cwd=directory, env=environment, **options)

    def start_command(self, command):
        print(command, file=self.process.stdin, flush=True)

    def run_command(self, command, expected_exit_code=0):
        self.start_command(command)
        line = next(line for line in self.process.stdout if line.startswith("RESULT "))
        exit_code, output = json.loads(line.removeprefix("RESULT "))
        assert exit_code == expected_exit_code, output
        return output

    def kill_processes(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()


def test_s3_rejects_the_later_of_two_overlapping_creates(tmp_path, s3_endpoint):
    output, _ = S3Driver(tmp_path, s3_endpoint, RACING_CREATES).process.communicate()
    assert output.splitlines()[-1] == "False second"


def test_root_on_s3_admits_one_writer_and_is_exported_and_erased(harness, s3_endpoint, request):
    s3 = S3FileSystem(access_key="test", secret_key="test", region="us-east-1", endpoint_override=s3_endpoint)

    def list_files(directory):
        selector = FileSelector(f"bucket/{directory}", allow_not_found=True, recursive=True)
        return [info.path for info in s3.get_file_info(selector) if info.type == FileType.File]

    def read_users(directory):
        paths = [path for path in list_files(directory) if path.endswith(".parquet") and "_delta_log" not in path]
        return {
            user for path in paths for user in pq.read_table(path, columns=["user"], filesystem=s3)["user"].to_pylist()
        }

    def start_driver():
        driver = S3Driver(harness.directory, s3_endpoint)
        request.addfinalizer(driver.kill_processes)
        assert "does not exist" in driver.run_command("status", expected_exit_code=2)
        return driver

    harness.write_daily_events(1, 2)
    first, second = start_driver(), start_driver()
    run = f"run {harness.events} --set model.rank=4 --set checks.min_overlap=0 --date"
    first.start_command(f"{run} {make_date(1)}")
    wait_until(lambda: list_files("root/events"))
    assert "Another run is writing" in second.run_command(f"{run} {make_date(1)}", expected_exit_code=1)
    os.killpg(first.process.pid, signal.SIGKILL)
    assert "160 read = 160 kept" in second.run_command(f"{run} {make_date(1)} --wait 120")
    second.run_command(f"{run} {make_date(2)}")

    second.run_command("export s3a://bucket/export")
    users = {f"u{user}" for user in range(40)}
    assert read_users("export/recommendations") == users
    second.run_command("erase u2")
    second.run_command("export s3a://bucket/export")
    for directory in ("root/events", "root/interactions", "root/recommendations", "export/recommendations"):
        assert read_users(directory) == users - {"u2"}
    for command in ("rollback", "maintain"):
        second.run_command(command)
    assert "Recommended" in second.run_command("show u1")
    assert json.loads(second.run_command("status --json"))["date"] == str(make_date(1))
