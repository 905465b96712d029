"""The data files of a source, each with a version that changes when the file does."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import SparkSession

from cfspark.config.sources import Table
from cfspark.engine.delta_log import DataFile, DeltaSnapshot
from cfspark.engine.jvm import get_file_system
from cfspark.errors import InputError
from cfspark.filesystem import escape_glob, resolve_location, to_uri

FORMATS_BY_EXTENSION = {"parquet": "parquet", "pq": "parquet", "json": "json", "jsonl": "json", "ndjson": "json"}
NON_DATA_PATTERN = re.compile(
    r"(\.(md|crc|py|pdf|png|toml|tmp|part|filepart|bak|ya?ml|ini|sql|avsc|html|lock|done|ok"
    r"|manifest|metadata|checksum|md5|sha\d*|sig)|/(readme|~\$)[^/]*|/thumbs\.db|_\$folder\$)$",
    re.IGNORECASE,
)
UNSUPPORTED_PATTERN = re.compile(r"\.(zip|xlsx?|ods)$", re.IGNORECASE)
UNSUPPORTED_HINT = "Save a spreadsheet as CSV, and extract an archive or compress each file with gzip."
# The characters that java.net.URI escapes in a path.
URI_ESCAPED_PATTERN = re.compile(r"[^\w!~'()*,;:$&+=/@.\-\u00a1-\U0010ffff]|\s")


@dataclass(frozen=True)
class FileInfo:
    """A data file, or a catalog table.

    Attributes:
        name: The qualified, URL-encoded URI. It equals the `file` column of the file's rows.
        path: The qualified URI without URL encoding, as Hadoop accepts it.
        format: A key of `formats.READERS`, or `auto` if the content must decide.
        size: The size in bytes; 0 for a catalog table.
        version: Changes when the file's rows do.
    """

    name: str
    path: str
    format: str
    size: int
    version: str


def strip_compression_suffix(name: str) -> str:
    """Return `name` without a final `.gz`, `.bz2` or `.zst`."""
    return re.sub(r"\.(gz|bz2|zst)$", "", name, flags=re.IGNORECASE)


def is_delta(spark: SparkSession, table: Table) -> bool:
    """Return whether `table.path` is a Delta table."""
    if table.format or not table.path:
        return table.format == "delta"
    return _path_exists(spark, f"{table.path}/_delta_log")


def list_files(spark: SparkSession, table: Table, today: str = "") -> list[FileInfo]:
    """List the data files of `table`, ordered by name, without opening them.

    Args:
        spark: The session.
        table: The source.
        today: Part of a catalog table's version, because not every catalog exposes changes.

    Raises:
        InputError: If the location does not exist, or contains a spreadsheet or an archive.
    """
    try:
        if table.table:
            version = _compute_digest(today, *sorted(spark.table(table.table).inputFiles()))
            return [FileInfo(table.table, table.table, "table", 0, version)]
        if is_delta(spark, table):
            return list(list_delta_files(open_delta_snapshot(spark, table)))
        return _list_plain_files(spark, table)
    except AnalysisException as error:
        message = f"Cannot open {table.location}: {error.getCondition() or error}."
        if table.table and spark.conf.get("spark.sql.catalogImplementation") != "hive":
            message += ' For a table in a Hive metastore, set "spark.sql.catalogImplementation" = "hive" in [spark].'
        raise InputError(message) from None


def open_delta_snapshot(spark: SparkSession, table: Table) -> DeltaSnapshot:
    """Return the latest snapshot at `table.path`, or raise InputError if there is no Delta table."""
    snapshot = DeltaSnapshot(spark, to_uri(table.location))
    if not snapshot.exists:
        raise InputError(f"Cannot open {table.location}: it is not a Delta table.")
    return snapshot


def list_delta_files(snapshot: DeltaSnapshot) -> dict[FileInfo, DataFile]:
    """Map the description of each data file in `snapshot` to its log entry, ordered by name."""
    table_path, files = snapshot.qualified_path, {}
    for data_file in snapshot.list_data_files():
        path = re.sub("^file:/+", "file:/", unquote(data_file.path))
        if not re.match(r"[a-z][a-z\d+.-]*:/", path):
            path = f"{table_path}/{path}"
        name = URI_ESCAPED_PATTERN.sub(lambda match: quote(match[0]), path)
        version = _compute_digest(data_file.deletion_vector) if data_file.deletion_vector else ""
        files[FileInfo(name, path, "delta", data_file.size, version)] = data_file
    return dict(sorted(files.items(), key=lambda entry: entry[0].name))


def _list_plain_files(spark: SparkSession, table: Table) -> list[FileInfo]:
    uri = to_uri(table.location)
    pattern = escape_glob(uri) if _path_exists(spark, table.location) else uri
    try:
        listing = spark.read.format("binaryFile").load(pattern, recursiveFileLookup=True)
    except IllegalArgumentException as error:
        raise InputError(
            f"Cannot list {table.location}: {error}. Hadoop cannot match a glob in a directory where a name contains "
            "a colon. Set `path` to the directory, or rename that file."
        ) from None
    rows = listing.selectExpr("_metadata.file_path", "path", "length", "unix_millis(modificationTime)").collect()
    names = {row[0] for row in rows}
    files = []
    for name, path, size, modification_time in sorted(rows):
        has_uncompressed_copy = strip_compression_suffix(name) in names and strip_compression_suffix(name) != name
        if size and not has_uncompressed_copy and not NON_DATA_PATTERN.search(path):
            extension = strip_compression_suffix(path).lower().rpartition(".")[2]
            file_format = table.format or FORMATS_BY_EXTENSION.get(extension, "auto")
            files.append(FileInfo(name, path, file_format, size, f"{size}@{modification_time}"))
    files = _drop_converted_files(files)
    if rows and not files and PurePosixPath(rows[0][1]).name == PurePosixPath(uri).name:
        raise InputError(f"{table.path} is empty, or is not a CSV, JSON or Parquet file.")
    return files


def _drop_converted_files(files: list[FileInfo]) -> list[FileInfo]:
    """Drop each spreadsheet or archive that has a data file of the same stem; raise InputError for any other."""
    supported = [file for file in files if not UNSUPPORTED_PATTERN.search(file.path)]
    stems = {_strip_extensions(file.path) for file in supported}
    for file in files:
        if UNSUPPORTED_PATTERN.search(file.path) and _strip_extensions(file.path) not in stems:
            raise InputError(
                f"Cannot read {file.path}. {UNSUPPORTED_HINT} If it holds no data, move it out of the source directory."
            )
    return supported


def _strip_extensions(path: str) -> str:
    return re.sub(r"(\.[A-Za-z][A-Za-z\d]*)+$", "", path)


def _path_exists(spark: SparkSession, path: str) -> bool:
    return get_file_system(path, lambda: spark).exists(resolve_location(path))


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
