"""Complete pipeline runs through `cfspark.cli.main`."""

import io
import json
import shutil
import time
from contextlib import redirect_stdout
from datetime import date, timedelta
from pathlib import Path

from pyspark.sql import functions as F

from benchmarks.harness import start_spark
from cfspark.cli import main
from cfspark.reporting.status import STAGE_RECORDS

EXIT_REFUSED = 3
REPLAY_DAYS = 30


def run_command(root, arguments):
    """Run `cfspark run` as the command line does, and return the seconds of its stages."""
    if _run_command(root, "run", *arguments):
        raise RuntimeError("The release was refused.")
    status = _get_status(root)
    return {"stage_seconds": {stage: status[stage]["seconds"] for stage in STAGE_RECORDS}}


def replay_days(data_path, root, day_count=REPLAY_DAYS):
    """Run once for each of the last `day_count` days of a directory of daily files, and compare with a single run."""
    spark = start_spark()
    pending_files, source_directory = sorted(Path(data_path).iterdir()), Path(root, "source")
    source_directory.mkdir(parents=True)
    daily_root, single_root = f"{root}/daily", f"{root}/single"
    last_day, run_seconds, refused_days = date.fromisoformat(pending_files[-1].name[:10]), [], []
    for days_before in reversed(range(day_count)):
        day = last_day - timedelta(days_before)
        while pending_files and pending_files[0].name[:10] <= str(day):
            shutil.copy2(pending_files.pop(0), source_directory)
        start_time = time.perf_counter()
        if _run_command(daily_root, "run", source_directory, "--date", day) == EXIT_REFUSED:
            refused_days.append(str(day))
        run_seconds.append(time.perf_counter() - start_time)
        if day.weekday() == 5:
            _run_command(daily_root, "maintain", "--retain-hours", 0)
    _run_command(single_root, "run", data_path, "--date", last_day)
    daily_status, single_status = _get_status(daily_root), _get_status(single_root)
    daily_pairs, single_pairs = (
        spark.read.load(f"{status['root']}/interactions", "delta")
        .where(F.col("release_id") == status["release_id"])
        .drop("release_id")
        for status in (daily_status, single_status)
    )
    warm_losses, cold_losses = daily_status["train"]["losses"], single_status["train"]["losses"]
    return {
        "run_seconds": [round(seconds, 1) for seconds in run_seconds],
        "refused_days": refused_days,
        "differing_pair_count": daily_pairs.exceptAll(single_pairs).count()
        + single_pairs.exceptAll(daily_pairs).count(),
        "cold_start_iterations": len(cold_losses),
        "warm_start_iterations_to_same_loss": 1 + sum(loss > cold_losses[-1] for loss in warm_losses),
        "last_checks": [check["detail"] for check in daily_status["publish"]["checks"]],
    }


def _run_command(root, *arguments):
    """Return the exit code of a command, which must be 0 or EXIT_REFUSED."""
    exit_code = main([*map(str, arguments), "--root", root])
    if exit_code not in (0, EXIT_REFUSED):
        raise RuntimeError(f"cfspark {arguments[0]} exited with code {exit_code}.")
    return exit_code


def _get_status(root):
    with redirect_stdout(io.StringIO()) as output:
        _run_command(root, "status", "--json")
    return json.loads(output.getvalue())
