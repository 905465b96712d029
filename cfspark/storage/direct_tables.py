"""A Delta table on a mounted file system, written and read by the Python workers.

This avoids the JVM's conversion between Arrow and rows, and the Spark jobs of each Delta snapshot. The driver reads and
commits the log with delta-rs. The tables are the same as those that Spark writes on any other file system.
"""

import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable, Schema, write_deltalake
from deltalake.exceptions import CommitFailedError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.engine.base import MessageType
from cfspark.engine.frames import TableSource, attach_source, convert_schema, get_source, read_blocks
from cfspark.engine.partitioning import broadcast_rows
from cfspark.engine.rdd import count_cores
from cfspark.errors import InputError
from cfspark.filesystem import to_uri
from cfspark.schemas.tables import TableSpec
from cfspark.storage.data_files import (
    BLOCK_PATTERN,
    DataFile,
    RewrittenFile,
    read_files,
    rewrite_files,
    write_partition,
)

PARTITION_COLUMN = "release_id"
ROW_GROUP_BYTES = 16 << 20  # of Arrow data
MAX_READER_VERSION, MAX_WRITER_VERSION = 1, 2  # later versions have features that change how files are read


class DirectTable:
    """The table with `spec` at the local `path`, which need not exist. `release_id` is None if it has no releases."""

    def __init__(self, path: str, spec: TableSpec, exists: bool) -> None:
        self._path, self._spec = Path(path), spec
        self._partition_columns = [PARTITION_COLUMN] if spec.per_release else []
        self._table = DeltaTable(self._path) if exists else None
        self._schema = T.StructType.fromJson(json.loads(self._table.schema().to_json())) if self._table else None

    @property
    def is_supported(self) -> bool:
        """Whether the table has only the default features, and the layout with which cfspark creates it."""
        if self._table is None:
            return True
        protocol = self._table.protocol()
        if protocol.min_reader_version > MAX_READER_VERSION or protocol.min_writer_version > MAX_WRITER_VERSION:
            return False
        return self._table.metadata().partition_columns == self._partition_columns

    def accepts_schema(self, schema: T.StructType) -> bool:
        """Return whether rows with `schema` can be written without changing the table's."""
        columns = {(field.name, field.dataType.simpleString()) for field in schema}
        return not self._schema or columns <= {(field.name, field.dataType.simpleString()) for field in self._schema}

    def read_rows(self, spark: SparkSession, release_id: str | None) -> DataFrame:
        """Return the rows of `release_id`, with a `TableSource` that reads their files."""
        assert self._table
        schema = self._get_file_schema()
        paths = sorted(self._table.file_uris(file_pruning_predicate=_build_filters(release_id)))
        if not paths:
            return spark.range(0).select(*(F.lit(None).cast(field.dataType).alias(field.name) for field in schema))
        paths_by_block = _group_by_block(paths)
        partitions = paths_by_block or [[path] for path in paths]
        read = partial(read_files, partitions, convert_schema(schema))
        source = TableSource(read, len(partitions), None, is_partitioned_by_id=bool(paths_by_block))
        return attach_source(spark.read.schema(schema).parquet(*map(to_uri, paths)), source)

    def write_files(self, release_id: str | None, rows: DataFrame) -> list[DataFile]:
        """Write `rows` as data files, which count once they are committed.

        Raises:
            InputError: The executors and the driver do not share the table's directory.
        """
        source, directory = get_source(rows), f"{PARTITION_COLUMN}={release_id}" if release_id else ""
        block_count = source.num_partitions if source and source.is_partitioned_by_id else None
        task = partial(write_partition, self._path, directory, block_count, list(self._spec.statistics_columns))
        files: list[DataFile] = read_blocks(rows, task, ROW_GROUP_BYTES).collect()
        if not all((self._path / file.path).exists() for file in files):
            raise InputError(f"The executors and the driver do not share {self._path}. Use a shared URI as the root.")
        return files

    def commit_files(self, release_id: str | None, files: Sequence[DataFile], schema: T.StructType) -> None:
        """Replace the rows of `release_id`, or without one append, by `files`, which have `schema`, in one commit."""
        actions = [self._build_add_action(file) for file in files]
        if self._table:
            mode, filters = "overwrite" if release_id else "append", _build_filters(release_id)
            self._table.create_write_transaction(
                [*actions], mode, self._table.schema(), self._partition_columns, filters
            )
            return
        fields = [T.StructField(field.name, field.dataType) for field in schema]
        fields += [T.StructField(name, T.StringType()) for name in self._partition_columns]
        create_table_with_add_actions(
            str(self._path),
            Schema.from_json(T.StructType(fields).toNullable().json()),
            actions,
            partition_by=self._partition_columns,
            configuration=self._spec.delta_properties,
        )

    def delete_ids(self, ids: DataFrame, columns: Sequence[str], verify_lease: Callable[[], None]) -> int:
        """Delete the rows in which any of `columns`, as text, is among `ids`, and return their number.

        Only the files with such a row are rewritten, and they keep their hash blocks.
        """
        assert self._table
        paths = [unquote(path) for path in pa.table(self._table.get_add_actions())["path"].to_pylist()]
        task_count = max(min(len(paths), count_cores(ids.sparkSession)), 1)
        partitions = [paths[index::task_count] for index in range(task_count)]
        schema, statistics = convert_schema(self._get_file_schema()), list(self._spec.statistics_columns)
        task = partial(rewrite_files, self._path, partitions, schema, statistics, columns)
        results: list[RewrittenFile] = broadcast_rows(ids, MessageType.IDS, task_count).map_partitions(task).collect()
        actions: list[AddAction | RemoveAction] = []
        for (path, _), new_files in results:
            actions.append(RemoveAction(path, True, int(1000 * time.time())))
            actions += map(self._build_add_action, new_files)
        if actions:
            verify_lease()
            self._table.create_write_transaction(actions, "append", self._table.schema(), self._partition_columns)
        return sum(old_file.row_count - sum(file.row_count for file in new_files) for old_file, new_files in results)

    def delete_unused_files(self, retention_hours: int) -> None:
        """Delete the data files that the table has not referred to for `retention_hours`."""
        assert self._table
        self._table.vacuum(retention_hours, dry_run=False, enforce_retention_duration=False, full=True)
        for directory in self._path.glob(f"{PARTITION_COLUMN}=*"):
            if not any(directory.glob("[!.]*")):  # Hadoop's checksum files are hidden
                shutil.rmtree(directory)

    def replace_row(self, expected: Mapping[str, Any] | None, row: pa.Table) -> None:
        """Replace the only row if it has the `expected` values, or for None create the table unless it exists."""
        with suppress(CommitFailedError):  # another writer has committed since the table was opened
            if expected is None:
                write_deltalake(self._path, row, mode="ignore", configuration=self._spec.delta_properties)
            elif self._table and pa.table(self._table.scan(list(expected))).to_pylist() == [expected]:
                write_deltalake(self._table, row, mode="overwrite")

    def _get_file_schema(self) -> T.StructType:
        assert self._schema
        return T.StructType([field for field in self._schema if field.name not in self._partition_columns])

    def _build_add_action(self, file: DataFile) -> AddAction:
        release_id = Path(file.path).parent.name.removeprefix(f"{PARTITION_COLUMN}=")
        partition_values: dict[str, str | None] = dict.fromkeys(self._partition_columns, release_id)
        size, statistics = (self._path / file.path).stat().st_size, f'{{"numRecords":{file.row_count}}}'
        return AddAction(file.path, size, partition_values, int(1000 * time.time()), True, statistics)


def _build_filters(release_id: str | None) -> list[tuple[str, str, Any]] | None:
    return [(PARTITION_COLUMN, "=", release_id)] if release_id else None


def _group_by_block(paths: Sequence[str]) -> list[list[str]] | None:
    """Return the `paths` of each hash block, or None if some file has no block, as when Spark wrote it."""
    matches = [BLOCK_PATTERN.match(Path(path).name) for path in paths]
    block_counts = {match and int(match[2]) for match in matches}
    if len(block_counts) > 1 or not (block_count := block_counts.pop()):
        return None
    paths_by_block: list[list[str]] = [[] for _ in range(block_count)]
    for path, match in zip(paths, filter(None, matches), strict=True):
        paths_by_block[int(match[1])].append(path)
    return paths_by_block
