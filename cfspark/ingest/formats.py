"""The input formats. To add one, write a function that returns its `Layout` and register it in READERS."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from cfspark.config.sources import Table
from cfspark.engine.jvm import get_file_system
from cfspark.errors import CfsparkError, InputError
from cfspark.ingest.containers import Container, FileGroup
from cfspark.ingest.csv_layout import detect_csv_layout
from cfspark.ingest.json_layout import JSON_START_PATTERN, detect_json_layout
from cfspark.ingest.listing import UNSUPPORTED_HINT, FileInfo, list_delta_files, open_delta_snapshot
from cfspark.ingest.parquet_layout import PARQUET_SIGNATURE, detect_parquet_layout
from cfspark.ingest.partitions import parse_partition_values
from cfspark.ingest.scan import Layout, Scan, build_table_scan
from cfspark.ingest.sidecars import NotDataError, SidecarError, has_sidecar_name

log = logging.getLogger(__name__)

THREAD_COUNT = 8  # hides the latency of object stores
UNSUPPORTED_SIGNATURES = {
    b"PK\x03\x04": f"a zip archive or a spreadsheet. {UNSUPPORTED_HINT}",
    b"\xd0\xcf\x11\xe0": f"a spreadsheet. {UNSUPPORTED_HINT}",
    b"Obj\x01": "an Avro file. Convert it to Parquet, or register it as a catalog table and set `table`.",
    PARQUET_SIGNATURE: "a compressed Parquet file. Decompress it.",
}


@dataclass(frozen=True)
class CatalogTableLayout(Layout):
    is_table = True

    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        return build_table_scan(spark.table(table.location), F.lit(group.files[0].name))


@dataclass(frozen=True)
class DeltaLayout(Layout):
    is_table = True

    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        snapshot = open_delta_snapshot(spark, table)
        data_files = list_delta_files(snapshot)
        for file in group.files:
            if file not in data_files:
                raise CfsparkError(f"A concurrent write to {table.location} changed {file.path}. Retry the command.")
        return build_table_scan(snapshot.read_data_files([data_files[file] for file in group.files]))


# Each function returns the layout of one file, or None if the file has no records.
READERS: dict[str, Callable[[Container], Layout | None]] = {
    "csv": detect_csv_layout,
    "json": detect_json_layout,
    "parquet": detect_parquet_layout,
    "delta": lambda _: DeltaLayout(),
    "table": lambda _: CatalogTableLayout(),
}


@dataclass(frozen=True)
class _GroupKey:
    layout: Layout
    alias_suffix: str | None
    partition_keys: frozenset[str]


def group_files(spark: SparkSession, table: Table, files: Sequence[FileInfo]) -> list[tuple[Layout, FileGroup]]:
    """Detect the layout of each of `files`, and group those that one scan can read.

    Sidecar files are skipped with a warning, and files without records silently.

    Raises:
        InputError: If the layout of a data file cannot be determined.
    """
    file_system = get_file_system(table.path or ".", lambda: spark)
    containers = (Container(spark, table, file, file_system) for file in files)
    layouts: dict[_GroupKey, Layout] = {}
    groups: dict[_GroupKey, list[FileInfo]] = {}
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        keys = executor.map(_detect_group_key, containers, buffersize=4 * THREAD_COUNT)
        for file, key in zip(files, keys, strict=True):
            if key:
                layouts[key] = layouts[key].merge_layout(key.layout) if key in layouts else key.layout
                groups.setdefault(key, []).append(file)
    return [(layouts[key], FileGroup(group, key.alias_suffix)) for key, group in groups.items()]


def _detect_group_key(container: Container) -> _GroupKey | None:
    path = container.file.path
    try:
        layout = READERS[_detect_format(container)](container)
    except NotDataError as error:
        is_source_itself = container.table.location.endswith(path.rpartition("/")[2])
        if is_source_itself or not (isinstance(error, SidecarError) or has_sidecar_name(path)):
            raise
        log.warning("Skipping a sidecar file. %s", error)
        return None
    if layout is None:
        return None
    alias_suffix = container.get_alias_suffix() if layout.is_text else None
    return _GroupKey(layout, alias_suffix, frozenset(() if layout.is_table else parse_partition_values(path)))


def _detect_format(container: Container) -> str:
    if container.file.format != "auto":
        return container.file.format
    if container.first_bytes.startswith(PARQUET_SIGNATURE):
        return "parquet"
    for signature, description in UNSUPPORTED_SIGNATURES.items():
        if container.head.data.startswith(signature):
            raise InputError(f"Cannot read {container.file.path}, which is {description}")
    return "json" if JSON_START_PATTERN.match(container.head_text) else "csv"
