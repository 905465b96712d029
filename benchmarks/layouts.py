"""The time to parse each input layout and write its events: `python -m benchmarks.layouts --rows 1000000 10000000`.

The timed span covers listing, layout detection, every pass over the input, and a Parquet write of the events. It omits
the ledger and Delta commits, which do not depend on the layout.
"""

import argparse
import gzip
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import Observation, SparkSession
from pyspark.sql import functions as F

from cfspark.config import Source
from cfspark.engine.session import start_session
from cfspark.ingest.events import ReadRequest, parse_sources
from cfspark.ingest.listing import list_files
from cfspark.storage.session_settings import pin_session_settings

FILE_COUNT = 8
LINES_PER_ORDER = 4
USER_COUNT, ITEM_COUNT = 100_000, 20_000
START_SECONDS, MINUTES_PER_DAY = 1_709_251_200, 1440
WARM_UP_ROW_COUNT = 20_000


@dataclass(frozen=True)
class Events:
    """The rows of one file. Every LINES_PER_ORDER consecutive rows share an order, a user and a time."""

    orders: np.ndarray
    users: np.ndarray
    items: np.ndarray
    quantities: np.ndarray
    minutes: np.ndarray

    def format_times(self, pattern: str = "%Y-%m-%d %H:%M:%S") -> pa.Array:
        times = pa.array(START_SECONDS + 60 * np.arange(28 * MINUTES_PER_DAY), pa.timestamp("s"))
        return pc.strftime(times, pattern).take(self.minutes)

    def to_table(self, **changes: Any) -> pa.Table:
        columns = {"user": self.users, "item": self.items, "quantity": self.quantities, "time": self.format_times()}
        return pa.table({name: column for name, column in (columns | changes).items() if column is not None})


@dataclass(frozen=True)
class BenchmarkLayout:
    """`write_file(events, path)` writes one file, whose path is `name_pattern` formatted with its index."""

    name_pattern: str
    write_file: Callable[[Events, Path], None]
    settings: dict[str, Any] = field(default_factory=dict)


def generate_events(row_count: int, seed: int) -> Events:
    generator, orders = np.random.default_rng(seed), np.arange(row_count) // LINES_PER_ORDER
    order_count = orders[-1] + 1
    return Events(
        orders=orders,
        users=generator.integers(USER_COUNT, size=order_count)[orders],
        items=generator.integers(ITEM_COUNT, size=row_count),
        quantities=generator.integers(1, 5, size=row_count),
        minutes=generator.integers(28 * MINUTES_PER_DAY, size=order_count)[orders],
    )


def write_text(path: Path, header: str, parts: Iterable[Any], compress: bool = False) -> None:
    """Write `header`, then each row's concatenation of `parts`, which are strings or columns."""
    texts = [part if isinstance(part, str) else part.cast(pa.string()).fill_null("") for part in parts]
    rows = pc.binary_join_element_wise(*texts, "").combine_chunks()
    with gzip.open(path, "wb", compresslevel=1) if compress else path.open("wb") as stream:
        stream.write(header.encode())
        stream.write(pc.binary_join(pa.ListArray.from_arrays([0, len(rows)], rows), "")[0].as_buffer())


def write_csv(table: pa.Table, path: Path, separator: str = ",", compress: bool = False) -> None:
    parts = [part for column in table.columns for part in (column, separator)]
    write_text(path, separator.join(table.column_names) + "\n", [*parts[:-1], "\n"], compress)


def write_json(events: Events, path: Path, terminator: str) -> None:
    user, item, quantity, times = events.to_table().columns
    parts = ['{"user":', user, ',"item":', item, ',"quantity":', quantity, ',"time":"', times, '"}' + terminator]
    write_text(path, "", parts)


def write_parquet(events: Events, path: Path, **changes: Any) -> None:
    times = pa.array(START_SECONDS + 60 * events.minutes, pa.timestamp("s")).cast(pa.timestamp("us"))
    pq.write_table(events.to_table(time=times, **changes), path)


def write_typed_ids(events: Events, path: Path) -> None:
    uuids = pa.array([index.to_bytes(16) for index in range(USER_COUNT)], pa.uuid())
    write_parquet(events, path, user=uuids.take(events.users), item=pa.array(events.items).cast(pa.decimal128(38, 10)))


def write_product_arrays(events: Events, path: Path) -> None:
    starts = np.arange(0, len(events.orders), LINES_PER_ORDER)
    products = pa.StructArray.from_arrays([events.items, events.quantities], ["item_id", "quantity"])
    arrays = pa.ListArray.from_arrays(np.append(starts, len(products)), products)
    times = START_SECONDS + 60 * events.minutes[starts]
    pq.write_table(pa.table({"user": events.users[starts], "time": times, "items": arrays}), path)


def write_order_lines(events: Events, path: Path) -> None:
    is_first_line = np.arange(len(events.orders)) % LINES_PER_ORDER == 0
    users, times = (pc.if_else(is_first_line, column, None) for column in (events.users, events.format_times()))
    write_csv(events.to_table(order=events.orders, user=users, time=times), path)


def write_partial_values(events: Events, path: Path) -> None:
    is_view = events.quantities > 1
    types = pa.array(["purchase", "view"]).take(is_view.astype(int))
    write_csv(events.to_table(type=types, quantity=pa.array(events.quantities, mask=is_view)), path)


LAYOUTS = {
    "plain-csv": BenchmarkLayout("{}.csv", lambda events, path: write_csv(events.to_table(), path)),
    "plain-parquet": BenchmarkLayout("{}.parquet", write_parquet),
    "json-lines": BenchmarkLayout("{}.json", lambda events, path: write_json(events, path, "\n")),
    "concatenated-json": BenchmarkLayout("{}", lambda events, path: write_json(events, path, "")),
    "gzip-without-extension": BenchmarkLayout(
        "{}", lambda events, path: write_csv(events.to_table(), path, "::", compress=True)
    ),
    "partition-directories": BenchmarkLayout(
        "dt=2024-03-1{}/part.csv", lambda events, path: write_csv(events.to_table(time=None), path)
    ),
    "day-first-dates": BenchmarkLayout(
        "{}.csv", lambda events, path: write_csv(events.to_table(time=events.format_times("%d/%m/%Y %H:%M")), path)
    ),
    "compact-timestamps": BenchmarkLayout(
        "{}.csv", lambda events, path: write_csv(events.to_table(time=events.format_times("%Y%m%d%H%M")), path)
    ),
    "composite-ids": BenchmarkLayout(
        "{}.csv",
        lambda events, path: write_csv(events.to_table(artist=events.items // 10), path),
        {"item": "artist,item"},
    ),
    "order-lines": BenchmarkLayout("{}.csv", write_order_lines, {"basket": "order"}),
    "values-on-some-types": BenchmarkLayout("{}.csv", write_partial_values),
    "uuid-and-decimal-ids": BenchmarkLayout("{}.parquet", write_typed_ids),
    "product-arrays": BenchmarkLayout("{}.parquet", write_product_arrays),
}


def time_layout(spark: SparkSession, layout: BenchmarkLayout, row_count: int, directory: Path) -> float:
    """Return the seconds to load `row_count` events in `layout`. Raises RuntimeError if any row is lost."""

    def write_file(index: int) -> None:
        path = directory / "input" / layout.name_pattern.format(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        layout.write_file(generate_events((row_count + index) // FILE_COUNT, seed=index), path)

    with ThreadPoolExecutor(2) as executor:
        list(executor.map(write_file, range(FILE_COUNT)))
    source, counts = Source(path=str(directory / "input"), **layout.settings), Observation()
    start_time = time.perf_counter()
    request = ReadRequest(source, list_files(spark, source), {})
    [parsed] = parse_sources(spark, [request], None, "UTC", datetime(2030, 1, 1, tzinfo=UTC))
    events = parsed.rows.where(F.col("reason").isNull()).drop("raw", "reason")
    events.observe(counts, F.count("*").alias("kept")).write.parquet(str(directory / "events"))
    seconds = time.perf_counter() - start_time
    shutil.rmtree(directory)
    if counts.get["kept"] != row_count:
        raise RuntimeError(f"Kept {counts.get['kept']} events, expected row_count = {row_count}.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments = parser.parse_args()
    spark = start_session()
    print("| Layout |", " | ".join(f"{row_count:,} rows (s)" for row_count in arguments.rows), "|")
    print("|---" * (len(arguments.rows) + 1) + "|")
    with pin_session_settings(spark, "UTC"), tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory, "layout")
        time_layout(spark, LAYOUTS["plain-csv"], WARM_UP_ROW_COUNT, directory)
        for name in arguments.layouts:
            times = [time_layout(spark, LAYOUTS[name], row_count, directory) for row_count in arguments.rows]
            print(f"| {name} |", " | ".join(f"{seconds:.1f}" for seconds in times), "|", flush=True)


if __name__ == "__main__":
    main()
