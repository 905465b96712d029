"""Measure the accuracy and the cost of placements: `python -m benchmarks.placements --help`."""

import json
import shutil
import subprocess
import sys
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import tomli_w

from benchmarks.harness import print_header, print_row, run_parts
from benchmarks.shapes import LAST_DAY, write_timed_events
from benchmarks.timing import measure_seconds
from cfspark.cli.demo import get_demo_settings
from cfspark.reporting.status import STAGE_RECORDS

TEST_DAYS = 28
AUDIENCE_ITEM_COUNT, AUDIENCE_SIZE = 20, 1000
ORDER_PERIOD_DAYS = 45  # a user's synthetic events in one such period form one order
LIST_KINDS = "for_you", "buy_again", "trending", "bought_together", "similar_items"
RETAIL_AUDIENCE_ITEMS = "85123A", "22423", "85099B", "47566", "84879", "20725", "22720", "22197", "21212", "22383"


def measure_accuracy(options):
    """Print `cfspark evaluate` for the last 28 days, with one placement of each kind and default settings."""
    placements = {kind: {"kind": kind} for kind in LIST_KINDS}
    if options.dataset == "retail":
        sources = [{"path": str(options.data / "online-retail/by-day"), "basket": "InvoiceNo"}]
        placements["audience"] = {"kind": "audience", "items": RETAIL_AUDIENCE_ITEMS, "n": 100}
    else:
        sources = get_demo_settings()["sources"]
    settings = {"sources": sources, "placements": placements, "evaluation": {"test_days": TEST_DAYS}}
    print(run_command("evaluate", "--config", write_config(options.work, settings)))


def measure_cost(options):
    """Time first runs in new processes, with one named placement and with one of each kind."""
    events = pa.concat_tables(map(pq.read_table, write_timed_events(options.shape, options.work)))
    periods = pc.divide(events["time"].cast(pa.int64()), ORDER_PERIOD_DAYS * 86400 * 10**6)
    path = options.work / f"{options.shape}-orders.parquet"
    pq.write_table(events.append_column("order", periods), path)
    audience_items = [str(item) for item in events["item"].unique()[:AUDIENCE_ITEM_COUNT].to_pylist()]
    del events, periods
    placements = {kind: {"kind": kind} for kind in LIST_KINDS}
    placements["for_you"] |= {"distinct_from": ["lists"]}
    placements["audience"] = {"kind": "audience", "items": audience_items, "n": AUDIENCE_SIZE}

    print_header("Named placements", "Seconds", "Ratio to the previous row", *STAGE_RECORDS)
    previous_seconds = None
    for count in options.counts:
        settings = {
            "sources": [{"path": str(path), "basket": "order"}],
            "placements": dict(list(placements.items())[:count]),
        }
        config_path = write_config(options.work, settings)
        seconds = measure_seconds(partial(run_command, "run", "--config", config_path, "--date", LAST_DAY))
        status = json.loads(run_command("status", "--config", config_path, "--json"))
        ratio = f"{seconds / previous_seconds:.2f}x" if previous_seconds else ""
        print_row(count, seconds, ratio, *(status[stage]["seconds"] for stage in STAGE_RECORDS))
        previous_seconds = seconds


def write_config(directory, settings):
    """Write `settings` with a new root under `directory`, and return the file's path."""
    root, path = directory / "root", directory / "config.toml"
    shutil.rmtree(root, ignore_errors=True)
    path.write_text(tomli_w.dumps({"root": str(root), "tracking": {"enabled": False}} | settings))
    return path


def run_command(*arguments):
    command = [sys.executable, "-m", "cfspark", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def add_arguments(parser):
    parser.add_argument("--dataset", choices=("retail", "journey"), default="retail")
    parser.add_argument("--counts", nargs="+", type=int, choices=range(7), default=[1, 6], help="of placements")


if __name__ == "__main__":
    run_parts(__doc__, {"accuracy": measure_accuracy, "cost": measure_cost}, add_arguments)
