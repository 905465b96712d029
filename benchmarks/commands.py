"""Time each command in a new process, including the JVM's start: `python -m benchmarks.commands --help`."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import PROJECT_DIRECTORY, print_header, print_row
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.timing import measure_seconds

ROWS_PER_FILE = 2_500_000


def time_commands(shape, work_directory):
    """Return the seconds of each command on CSV events, of which 0.1% arrive on the second day."""
    table = pq.read_table(write_shape(shape, work_directory))
    directory = work_directory / "commands"
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "events").mkdir(parents=True)
    late_events, user = table[: len(table) // 1000], table["user"][0]
    for index, batch in enumerate(table[len(late_events) :].combine_chunks().to_batches(ROWS_PER_FILE)):
        pyarrow.csv.write_csv(batch, directory / f"events/{index}.csv")
    pyarrow.csv.write_csv(late_events, directory / "late.csv")
    bin_directory, seconds = Path(sys.executable).parent, {}
    environment = os.environ | {"PATH": f"{bin_directory}:{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"}

    def time_command(arguments, label=None, program=("cfspark",)):
        label = label or arguments.split()[0]
        command = [*program, *arguments.split(), "--root", "root"]
        options = {"cwd": directory, "env": environment, "capture_output": True, "check": True}
        seconds[label] = measure_seconds(lambda: subprocess.run(command, **options))
        print(shape, label, f"{seconds[label]:.1f}", file=sys.stderr)

    time_command("init events")
    time_command("run events --date 2024-03-01 --set model.rank=64")
    for arguments in ("status", f"show {user}", "report", "doctor", "export export", "similar similar"):
        time_command(arguments)
    time_command("predict predictions --pairs late.csv")
    shutil.copy(directory / "late.csv", directory / "events")
    time_command("fold-in fold-in --date 2024-03-02")
    jars = subprocess.check_output([bin_directory / "cfspark", "jars"], text=True).strip()
    spark_submit = ("spark-submit", "--jars", jars, "--driver-memory", "7g", PROJECT_DIRECTORY / "jobs/run.py")
    time_command("--date 2024-03-02", "second run, with spark-submit", spark_submit)
    for arguments in ("rollback", "retract events/late.csv", "evaluate", f"erase {user}", "maintain"):
        time_command(arguments)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["small", "square"])
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"), help="directory for inputs and roots")
    options = parser.parse_args()
    results = [time_commands(shape, options.work.resolve()) for shape in options.shapes]
    print_header("Seconds", *options.shapes)
    for label in results[0]:
        print_row(label, *(seconds[label] for seconds in results))


if __name__ == "__main__":
    main()
