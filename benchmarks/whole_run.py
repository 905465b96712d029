"""Time complete runs in new processes, beside a single-machine pipeline: `python -m benchmarks.whole_run --help`."""

import shutil
from datetime import timedelta

from benchmarks.harness import print_header, print_row, run_contender, run_parts
from benchmarks.shapes import LAST_DAY, write_timed_events
from cfspark.reporting.status import STAGE_RECORDS

RANK = 64
RETAIL_COLUMNS = {"user": "CustomerID", "item": "StockCode", "value": "Quantity", "time": "InvoiceDate"}


def compare_synthetic(options):
    """A first run and the next night on --shape, for each of --rankings."""
    history, last_day = write_timed_events(options.shape, options.work)
    table = _ResultTable(options)
    table.time_script(f"FROM '{history}/*.parquet'")
    for ranking in options.rankings:
        source = _reset_directory(options.work / "source")
        for label, day, directory in (("first", LAST_DAY - timedelta(1), history), ("next night", LAST_DAY, last_day)):
            for path in directory.iterdir():
                (source / path.name).hardlink_to(path)
            settings = "--set", f"lists.ranking={ranking}", "--set", f"model.rank={RANK}"
            table.time_run(f"{ranking}, {label}", label == "first", source, "--date", day, *settings)


def compare_retail(options):
    """A first run on Online Retail with default settings."""
    source, table = options.data / "online-retail/by-day", _ResultTable(options)
    columns = ", ".join(f'{name} AS "{role}"' for role, name in RETAIL_COLUMNS.items())
    events = f"read_csv('{source}/*', types={{'StockCode': 'VARCHAR', 'CustomerID': 'DOUBLE'}})"
    table.time_script(f"SELECT {columns} FROM {events} WHERE CustomerID IS NOT NULL")
    flags = [part for role, name in RETAIL_COLUMNS.items() for part in (f"--{role}", name)]
    table.time_run("auto, first", True, source, "--date", "2011-12-09", *flags)


class _ResultTable:
    """Prints one row for each timed process. A ratio is the script's time divided by cfspark's."""

    def __init__(self, options):
        self._options, self._script_seconds = options, None
        print_header("Run", "Seconds", "Ratio", *STAGE_RECORDS, "Python driver, GB", "Largest worker, GB", "In all, GB")

    def time_script(self, events_query):
        if not self._options.no_script:
            root = _reset_directory(self._options.work / "script-root")
            result = run_contender("single_machine.run_job", False, events_query=events_query, root=root, rank=RANK)
            self._script_seconds = result["process_seconds"]
            self._print_result("script", result)

    def time_run(self, label, is_first, *arguments):
        root = _reset_directory(self._options.work / "root") if is_first else self._options.work / "root"
        self._print_result(label, run_contender("pipeline_runs.run_command", False, root=root, arguments=arguments))

    def _print_result(self, label, result):
        seconds = result["process_seconds"]
        ratio = f"{self._script_seconds / seconds:.2f}x" if self._script_seconds else ""
        memory = (f"{result[key]:.2f}" for key in ("driver_gb", "worker_gb", "total_gb"))
        print_row(label, seconds, ratio, *(result["stage_seconds"].get(stage, "") for stage in STAGE_RECORDS), *memory)


def _reset_directory(path):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    return path


def add_arguments(parser):
    parser.add_argument("--rankings", nargs="*", choices=["factors", "auto"], default=["factors", "auto"])
    parser.add_argument("--no-script", action="store_true", help="time only cfspark")
    parser.set_defaults(shape="24m-events")


if __name__ == "__main__":
    run_parts(__doc__, {"synthetic": compare_synthetic, "retail": compare_retail}, add_arguments)
