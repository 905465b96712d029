"""Writing tables as plain files for readers without Spark.

An export replaces the previous one in four steps, and `export_reader` finds one whole release after any of them:

1. The tables are written to the staging directory.
2. The new manifest, which lists every file, is written there too. This commits the export.
3. The old manifest and the old data files are deleted, and the new files are moved into the table directories.
4. The new manifest is written to the destination, and the staging directory is deleted.

The next export completes steps 3 and 4 of one that was killed.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from pyspark.sql import Column, DataFrame, Observation
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.engine.jvm import get_file_system
from cfspark.errors import InputError
from cfspark.filesystem import FileSystem, escape_glob, resolve_location, to_uri
from cfspark.schemas.export_files import ExportedFile
from cfspark.schemas.exports import Manifest
from cfspark.storage.export_reader import DATA_FILE_PREFIX, MANIFEST_NAME, STAGING_DIRECTORY
from cfspark.storage.lease import lock_directory
from cfspark.storage.table_store import TableStore

LEASE_NAME = "_cfspark_lease"
SPARK_FORMATS = {"parquet": "parquet", "jsonl": "json", "csv": "csv"}
CSV_OPTIONS = {"header": True, "escape": '"', "ignoreLeadingWhiteSpace": False, "ignoreTrailingWhiteSpace": False}
MAX_FILE_ROWS = 5_000_000
MAX_FILE_ROWS_WITH_ARRAYS = 100_000
FORMULA_PREFIXES = "=", "+", "-", "@", "\t", "\r", "'"


def write_export(
    store: TableStore, tables: Mapping[str, DataFrame], destination: str, manifest: Manifest, wait_seconds: float = 0
) -> Manifest:
    """Write `tables` and their manifest, replacing an earlier export of the same type.

    Args:
        store: The root that the tables come from.
        tables: The rows to write, by directory name.
        destination: The export's directory or URI. Files that cfspark did not write there are kept.
        manifest: The manifest, without its file list.
        wait_seconds: How long to wait for another export to the same destination.

    Returns:
        The manifest with its file list.

    Raises:
        InputError: `destination` holds other data, or the executors do not share it with the driver.
        LeaseHeldError: Another run is writing to `destination`.
    """
    directory = resolve_location(destination)
    staging = f"{directory}/{STAGING_DIRECTORY}"
    file_system = get_file_system(directory, lambda: store.spark)
    if directory == store.location or _holds_other_data(file_system, directory, manifest):
        raise InputError(f"{directory} holds other data, which this would replace. Choose another directory.")
    with lock_directory(file_system, directory, [LEASE_NAME], wait_seconds) as verify_lease:
        _install_staged_export(file_system, directory)
        files = store.map_tables(
            tables, lambda name: _write_table(tables[name], f"{staging}/{name}", manifest.file_format, file_system)
        )
        manifest = manifest.copy_with(files=files)
        verify_lease()
        file_system.write_text(f"{staging}/{MANIFEST_NAME}", manifest.model_dump_json())
        _install_staged_export(file_system, directory)
    return manifest


def _holds_other_data(file_system: FileSystem, directory: str, manifest: Manifest) -> bool:
    if text := file_system.read_text(f"{directory}/{MANIFEST_NAME}"):
        try:
            existing: dict[str, Any] = json.loads(text)
            # Each command has its own first table, and only `export` describes a model.
            return existing["tables"][0] != manifest.tables[0] or bool(existing.get("model")) != bool(manifest.model)
        except ValueError, LookupError, TypeError:
            return True
    if file_system.exists(f"{directory}/{STAGING_DIRECTORY}"):
        return False
    return any(file_system.exists(f"{directory}/{name}") for name in manifest.tables)


def _install_staged_export(file_system: FileSystem, directory: str) -> None:
    """Perform steps 3 and 4 if an export is committed, and empty the staging directory. It can be repeated."""
    staging = f"{directory}/{STAGING_DIRECTORY}"
    if text := file_system.read_text(f"{staging}/{MANIFEST_NAME}"):
        files = Manifest.model_validate_json(text).files
        if old_text := file_system.read_text(f"{directory}/{MANIFEST_NAME}"):
            files = {table: [] for table in json.loads(old_text)["tables"]} | files
        file_system.remove_path(f"{directory}/{MANIFEST_NAME}")
        for table, new_files in files.items():
            for name in set(_list_data_files(file_system, f"{directory}/{table}")) - {file.name for file in new_files}:
                file_system.remove_path(f"{directory}/{table}/{name}")
            for name in file_system.list_directory(f"{staging}/{table}"):
                file_system.move_path(f"{staging}/{table}/{name}", f"{directory}/{table}/{name}")
        file_system.write_text(f"{directory}/{MANIFEST_NAME}", text)
    file_system.remove_path(staging)


def _list_data_files(file_system: FileSystem, directory: str) -> list[str]:
    return [name for name in file_system.list_directory(directory) if name.startswith(DATA_FILE_PREFIX)]


def _write_table(rows: DataFrame, location: str, file_format: str, file_system: FileSystem) -> list[ExportedFile]:
    """Write `rows`, and describe the files by reading them back on the executors."""
    spark, uri, spark_format = rows.sparkSession, to_uri(location), SPARK_FORMATS[file_format]
    # A checksum is computed on a whole file in memory.
    has_arrays = any(isinstance(field.dataType, T.ArrayType) for field in rows.schema)
    options: dict[str, Any] = {"maxRecordsPerFile": MAX_FILE_ROWS_WITH_ARRAYS if has_arrays else MAX_FILE_ROWS}
    if file_format == "csv":
        rows = rows.select(*(_format_csv_cell(field).alias(field.name) for field in rows.schema))
        options |= CSV_OPTIONS
    observation = Observation()
    rows.observe(observation, F.count("*").alias("rows")).write.save(uri, spark_format, **options)

    pattern, name = escape_glob(uri), F.col("_metadata.file_name")
    options |= {"ignoreMissingFiles": True, "multiLine": file_format == "csv"}
    counts = spark.read.load(pattern, spark_format, rows.schema, **options).groupBy(name).count().collect()
    row_counts: dict[str, int] = dict(counts)
    # With a path that is local to each machine, Spark commits only the files that the driver sees.
    if sum(row_counts.values()) < observation.get["rows"]:
        raise InputError(f"The executors and the driver do not share {location}. Export to a shared URI.")
    contents = spark.read.load(pattern, "binaryFile").select(name, "length", F.sha2("content", 256)).collect()
    digests = {file_name: (size, sha256) for file_name, size, sha256 in contents}
    files = []
    for file_name in _list_data_files(file_system, location):
        size, sha256 = digests.get(file_name, (0, hashlib.sha256().hexdigest()))  # Spark skips empty files
        files.append(ExportedFile(name=file_name, row_count=row_counts.get(file_name, 0), size=size, sha256=sha256))
    return files


def _format_csv_cell(field: T.StructField) -> Column:
    """Arrays become JSON. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    cell = F.col(field.name)
    if isinstance(field.dataType, T.ArrayType):
        return F.to_json(cell)
    if not isinstance(field.dataType, T.StringType):
        return cell
    needs_escape = F.left(cell, F.lit(1)).isin(*FORMULA_PREFIXES) & ~cell.rlike(r"^-\d+$")
    return F.when(needs_escape, F.concat(F.lit("'"), cell)).otherwise(cell)
