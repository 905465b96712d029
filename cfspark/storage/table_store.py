"""The Delta tables and JSON records under a root. Spark starts only when an operation needs it."""

import json
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, reduce
from operator import and_
from typing import Any

lazy import delta
lazy import deltalake
lazy import pyarrow as pa
lazy from pyspark.sql import Column, DataFrame, SparkSession
lazy from pyspark.sql import functions as F

from cfspark.engine.jvm import get_file_system, silence_scala_console
from cfspark.errors import InputError
from cfspark.filesystem import FileSystem, is_local, resolve_location, to_uri
from cfspark.schemas.base import Record
from cfspark.schemas.tables import TABLES, TableSpec
lazy from cfspark.storage.direct_tables import DirectTable

GLOB_CHARACTERS = "*?[]{}\\`"
MAX_CONCURRENT_TABLES = 4


def get_delta_log_version(file_system: FileSystem, table_path: str) -> int | None:
    """Return the latest version of the Delta table at `table_path`, or None if there is no table."""
    stems = (name.removesuffix(".json") for name in file_system.list_directory(f"{table_path}/_delta_log"))
    return max((int(stem) for stem in stems if stem.isdigit()), default=None)


class TableStore:
    """Access to one root. Tables are named as in `TABLES`, and records by their path without `.json`.

    Args:
        location: The root's directory or URI.
        start_spark: Returns the session. It is called at most once.

    Raises:
        InputError: `location` is empty or contains a glob character.
    """

    def __init__(self, location: str, start_spark: Callable[[], SparkSession]) -> None:
        if not location:
            raise InputError("No root is set. Give --root, or `root` in the config.")
        self.location = resolve_location(location)
        if any(character in self.location for character in GLOB_CHARACTERS):
            raise InputError(f"root {self.location} contains one of {GLOB_CHARACTERS}, which Spark reads as a pattern.")
        self._start_spark = start_spark
        self._cached_rows: dict[tuple[str, str | None], tuple[int | None, DataFrame]] = {}  # with the table's version
        # Replaced while a lease is held. It raises if the lease has been lost, and precedes every write.
        self.verify_lease: Callable[[], None] = lambda: None

    @cached_property
    def spark(self) -> SparkSession:
        return self._start_spark()

    @cached_property
    def file_system(self) -> FileSystem:
        return get_file_system(self.location, lambda: self.spark)

    def get_path(self, name: str) -> str:
        """Return the location of the table, directory or file `name`."""
        return f"{self.location}/{name}"

    def list_directory(self, name: str) -> list[str]:
        """Return the sorted names of the records and subdirectories in the directory `name`."""
        return [entry.removesuffix(".json") for entry in self.file_system.list_directory(self.get_path(name))]

    def remove_directory(self, name: str) -> None:
        """Delete the table or directory `name`, if it exists."""
        self.verify_lease()
        self.file_system.remove_path(self.get_path(name))
        self._cached_rows.pop((name, None), None)  # a table that is created again has the same versions

    def read_json(self, name: str) -> Any:
        """Return the record `name` as plain JSON values, or None if it does not exist."""
        text = self.file_system.read_text(self.get_path(f"{name}.json"))
        return None if text is None else json.loads(text)

    def read_record[R: Record](self, name: str, record_type: type[R]) -> R | None:
        """Return the record `name`, or None if it does not exist."""
        values = self.read_json(name)
        return None if values is None else record_type.model_validate(values)

    def write_record(self, name: str, record: Record | Sequence[Record]) -> None:
        """Create or replace the record `name` atomically. A sequence is stored as one JSON array."""
        self.verify_lease()
        if isinstance(record, Record):
            text = record.model_dump_json()
        else:
            text = f"[{','.join(element.model_dump_json() for element in record)}]"
        self.file_system.write_text(self.get_path(f"{name}.json"), text)

    def remove_record(self, name: str) -> None:
        """Delete the record `name`, if it exists."""
        self.remove_directory(f"{name}.json")

    def get_version(self, table: str) -> int | None:
        """Return the latest Delta version of `table`, or None if it does not exist."""
        return get_delta_log_version(self.file_system, self.get_path(table))

    def has_table(self, table: str) -> bool:
        """Return whether `table` has a commit."""
        return self.get_version(table) is not None

    def open_for_update(self, table: str) -> delta.DeltaTable:
        """Return the handle through which `table` is updated, merged into or compacted."""
        self.verify_lease()
        return delta.DeltaTable.forPath(self.spark, to_uri(self.get_path(table)))

    def read_table(self, table: str, release_id: str | None = None) -> DataFrame:
        """Return all rows of `table`, or those of one release without the `release_id` column."""
        version = self.get_version(table)
        if (table, release_id) in self._cached_rows and self._cached_rows[table, release_id][0] == version:
            return self._cached_rows[table, release_id][1]
        is_one_partition = bool(release_id) == TABLES.get(table, TableSpec()).per_release
        if is_one_partition and version is not None and (direct_table := self._open_direct_table(table)):
            self._cached_rows[table, release_id] = version, direct_table.read_rows(self.spark, release_id)
            return self._cached_rows[table, release_id][1]
        rows = self.spark.read.format("delta").load(to_uri(self.get_path(table)))
        return rows.where(rows["release_id"] == release_id).drop("release_id") if release_id else rows

    def append_rows(self, table: str, rows: DataFrame) -> None:
        """Append `rows` to `table`, creating it and any new columns."""
        if self._write_directly(table, None, rows) is None:
            self._write_rows(table, rows, "append")

    def replace_row(self, table: str, expected: Mapping[str, Any] | None, row: pa.Table) -> None:
        """Store the only `row` of `table` in one conditional commit, which the caller must verify.

        Args:
            table: A table with one row.
            expected: Values that the stored row must have, or None if the table must not exist.
            row: The new row.
        """
        self.verify_lease()
        if direct_table := self._open_direct_table(table):
            direct_table.replace_row(expected, row)
        elif expected is None:
            self._write_rows(table, self.spark.createDataFrame(row).coalesce(1), "ignore")
        else:
            condition = reduce(and_, (F.col(name) == value for name, value in expected.items()))
            self.open_for_update(table).update(
                condition, {name: F.lit(row[name][0].as_py()) for name in row.column_names}
            )

    def replace_release_rows(self, table: str, release_id: str, rows: DataFrame, predicate: str = "true") -> int:
        """Write a release's rows over any that a failed attempt left.

        Args:
            table: A table with `per_release` set.
            release_id: The release that the rows belong to.
            rows: The rows, without `release_id`.
            predicate: An SQL condition that all `rows` satisfy. The release's other rows are kept.

        Returns:
            The number of rows written.
        """
        if predicate == "true" and (row_count := self._write_directly(table, release_id, rows)) is not None:
            return row_count
        condition = f"release_id = '{release_id}' AND {predicate}".removesuffix(" AND true")
        commit_id = uuid.uuid4().hex
        options = {"replaceWhere": condition, "partitionBy": "release_id", "userMetadata": commit_id}
        self._write_rows(table, rows.withColumn("release_id", F.lit(release_id)), "overwrite", **options)

        # Querying a changed table costs four Spark jobs for the new snapshot, so use the commit file instead.
        version = self.get_version(table)
        commit_text = self.file_system.read_text(self.get_path(f"{table}/_delta_log/{version:020}.json")) or ""
        actions = [json.loads(line) for line in commit_text.splitlines()]
        commit_info: dict[str, Any] = next((action["commitInfo"] for action in actions if "commitInfo" in action), {})
        if (commit_info.get("operation"), commit_info.get("userMetadata")) != ("WRITE", commit_id):
            return self.read_table(table, release_id).where(predicate).count()
        added_paths = [action["add"]["path"] for action in actions if "add" in action]
        has_plain_layout = all(path.startswith(f"release_id={release_id}/") for path in added_paths)
        if added_paths and has_plain_layout and predicate == "true" and not is_local(self.location):
            uris = [to_uri(self.get_path(f"{table}/{path}")) for path in added_paths]
            self._cached_rows[table, release_id] = version, self.spark.read.schema(rows.schema).parquet(*uris)
        return int(commit_info.get("operationMetrics", {}).get("numOutputRows", 0))

    def lookup_rows(
        self,
        table: str,
        filters: Mapping[str, Sequence[Any]] | None = None,
        limit: int = 2**31 - 1,
        columns: list[str] | None = None,
    ) -> list[dict[str, Any]]:
        """Collect a few rows. On a local root this does not start Spark.

        Args:
            table: The table to read. A missing table has no rows.
            filters: The allowed values of some columns, compared as text.
            limit: The maximum number of rows.
            columns: The columns to return; by default all.
        """
        allowed_values = {column: [str(value) for value in values] for column, values in (filters or {}).items()}
        if not self.has_table(table) or not all(allowed_values.values()):
            return []
        if is_local(self.location):
            return _scan_local_table(self.get_path(table), allowed_values, limit, columns)
        rows = self.read_table(table)
        for column, values in allowed_values.items():
            rows = rows.where(rows[column].cast("string").isin(values))
        return [row.asDict(recursive=True) for row in rows.select(columns or "*").limit(limit).collect()]

    def map_tables[T](self, tables: Iterable[str], action: Callable[[str], T]) -> dict[str, T]:
        """Call `action` on several tables concurrently, because a small Delta operation is mostly serial planning."""
        self.spark  # noqa: B018  (the session must be started by one thread)
        with ThreadPoolExecutor(MAX_CONCURRENT_TABLES) as executor:
            futures = {table: executor.submit(action, table) for table in tables}
        return {table: future.result() for table, future in futures.items()}

    def delete_rows(self, table: str, condition: Column) -> None:
        """Delete the rows that satisfy `condition`. Delta logs the condition, so it must not contain a user id."""
        self.open_for_update(table).delete(condition)

    def purge_ids(self, table: str, ids: DataFrame) -> int:
        """Delete the rows with one of `ids` in a user column, and every unused file. The caller holds the lease.

        Args:
            table: A table with `user_columns`.
            ids: Distinct ids as they are stored, in the string column `id`.

        Returns:
            The number of deleted rows.
        """
        columns = TABLES[table].user_columns
        if direct_table := self._open_direct_table(table):
            row_count = direct_table.delete_ids(ids, columns, self.verify_lease)
        else:  # A merge, because Delta would write the ids of a delete's predicate to its log.
            condition = " OR ".join(f"CAST(target.{column} AS STRING) = ids.id" for column in columns)
            merge = self.open_for_update(table).alias("target").merge(ids.alias("ids"), condition)
            row_count = merge.whenMatchedDelete().execute().collect()[0]["num_deleted_rows"]
        # Under the lease no writer has uncommitted files, so a full vacuum needs no retention, and no old commits.
        self.vacuum_table(table, 0)
        return row_count

    def vacuum_table(self, table: str, retention_hours: int) -> None:
        """Delete the data files that `table` has not referred to for `retention_hours`."""
        self.verify_lease()
        if direct_table := self._open_direct_table(table):
            direct_table.delete_unused_files(retention_hours)
            return
        with silence_scala_console(self.spark):
            self.spark.sql(f"VACUUM delta.`{to_uri(self.get_path(table))}` RETAIN {retention_hours:d} HOURS")

    def _open_direct_table(self, table: str) -> DirectTable | None:
        if not is_local(self.location) or table not in TABLES:
            return None
        direct_table = DirectTable(self.get_path(table), TABLES[table], self.has_table(table))
        return direct_table if direct_table.is_supported else None

    def _write_directly(self, table: str, release_id: str | None, rows: DataFrame) -> int | None:
        """Return the number of rows written, or None if Spark must write them."""
        direct_table = self._open_direct_table(table)
        if not direct_table or not direct_table.accepts_schema(rows.schema):
            return None
        self.verify_lease()
        files = direct_table.write_files(release_id, rows)
        self.verify_lease()
        direct_table.commit_files(release_id, files, rows.schema)
        return sum(file.row_count for file in files)

    def _write_rows(self, table: str, rows: DataFrame, mode: str, **options: Any) -> None:
        self.verify_lease()
        options |= TABLES.get(table, TableSpec()).delta_properties
        rows.write.save(to_uri(self.get_path(table)), "delta", mode, mergeSchema=True, **options)


def _scan_local_table(
    path: str, allowed_values: Mapping[str, Sequence[str]], limit: int, columns: list[str] | None
) -> list[dict[str, Any]]:
    conditions = []
    for column, values in allowed_values.items():
        literals = ", ".join("'" + value.replace("'", "''") + "'" for value in values)
        # A cast of the partition column would prevent partition pruning.
        expression = column if column == "release_id" else f'CAST("{column}" AS VARCHAR)'
        conditions.append(f"{expression} IN ({literals})")
    stream = deltalake.DeltaTable(path).scan(columns, predicate=" AND ".join(conditions) or None)
    rows: list[dict[str, Any]] = []
    for batch in pa.RecordBatchReader.from_stream(stream):
        rows += batch.slice(0, limit - len(rows)).to_pylist()
        if len(rows) == limit:
            break
    return rows
