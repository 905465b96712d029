"""Arguments, settings and exit codes, without Spark."""

import subprocess
import sys
from datetime import date

import pytest

from cfspark import InputError, Model, cli
from cfspark.cli.arguments import build_parser
from cfspark.cli.error_handling import classify_error
from cfspark.cli.invocation import open_invocation
from cfspark.schemas.releases import CheckResult, PublishRecord, Release
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore
from tests.support import PROJECT


def resolve_arguments(*arguments):
    with open_invocation(build_parser().parse_args(map(str, arguments))) as invocation:
        return invocation


def write_release(root, day, list_length, passed):
    releases = ReleaseStore(TableStore(str(root), None))
    fields = {"is_complete_day": True, "config_digest": "", "load_ids": [], "parent_id": None}
    release = Release(id=f"r{day}", day=date(2024, 3, day), config={"lists": {"n": list_length}}, **fields)
    releases.write_stage_record(release.id, "release", release)
    metrics = dict.fromkeys(("concentration", "coverage", "fallback_fraction", "seconds"), 0)
    checks = [CheckResult(name="overlap", passed=passed, detail="")]
    releases.write_stage_record(
        release.id, "publish", PublishRecord(checks=checks, override_reason=None, is_backfill=False, **metrics)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "lists.nn=3"], "Unknown setting lists.nn. Did you mean lists.n?"),
        (["--set", "model.rank=5000"], "model.rank = 5000"),
        (["--set", "model"], "KEY=VALUE"),
        (["--date", "yesterday"], "--date: expected YYYY-MM-DD, not 'yesterday'"),
        (["--date", "2999-01-01"], "more than a year ahead"),
        (["--config", "missing.toml"], "Cannot read the config missing.toml"),
        (["orders.csv", "--config", PROJECT / "conf/shop.toml"], "has several [[sources]]"),
    ],
)
def test_bad_argument_gives_one_line_and_exit_code_2(tmp_path, capsys, arguments, message):
    assert cli.main(["run", "--root", str(tmp_path), *map(str, arguments)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_invalid_library_setting_raises_input_error():
    with pytest.raises(InputError, match="rank = 0"):
        Model(rank=0)


def test_check_override_applies_to_one_command(tmp_path):
    invocation = resolve_arguments("run", "--root", tmp_path, "--set", "checks.min_overlap=0", "--set", "lists.n=4")
    assert (invocation.config.checks.min_overlap, invocation.config.lists.n) == (0, 4)
    assert (invocation.default_config.checks.min_overlap, invocation.default_config.lists.n) == (0.2, 4)


def test_settings_of_a_refused_release_apply_only_to_publishing_it(tmp_path):
    write_release(tmp_path, day=1, list_length=4, passed=True)
    write_release(tmp_path, day=2, list_length=5, passed=False)
    assert resolve_arguments("run", "--root", tmp_path).config.lists.n == 4
    invocation = resolve_arguments("publish", "--root", tmp_path)
    assert (invocation.config.lists.n, invocation.run_date.day) == (5, date(2024, 3, 2))


@pytest.mark.parametrize(
    ("error", "exit_code", "message"),
    [
        (
            RuntimeError("An error\n: java.io.IOException: timeout\n\tat A.b(A.java:1)"),
            1,
            "java.io.IOException: timeout (",
        ),
        (RuntimeError("An error\nCaused by: java.io.IOException: not a gzip file"), 2, "not a gzip file"),
        (PermissionError("denied"), 2, "denied"),
    ],
)
def test_errors_are_classified(error, exit_code, message):
    classified = classify_error(error)
    assert classified.exit_code == exit_code and message in str(classified)


def test_closed_pipe_is_no_error():
    with subprocess.Popen(
        [sys.executable, "-m", "cfspark", "jars"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.wait(), b"Error" in process.stderr.read()) == (0, False)


def test_reading_commands_do_not_import_spark(tmp_path):
    code = (
        f"import sys, cfspark.cli as cli; cli.main(['status', '--root', '{tmp_path}']); print('pyspark' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
