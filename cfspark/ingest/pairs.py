"""Files of (user, item) pairs: those to predict, or another system's ranked lists."""

from collections.abc import Mapping, Sequence
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Source
from cfspark.config.run_date import END_OF_TIME
from cfspark.errors import InputError
from cfspark.ingest.events import validate_session_timezone
from cfspark.ingest.listing import FileInfo, list_files
from cfspark.ingest.parsing import ParseOptions, parse_events
from cfspark.ingest.profiling import detect_date_order
from cfspark.ingest.raw_rows import NO_PRODUCTS, read_raw_rows

INHERITED_SETTINGS = {"user", "item", "encoding", "null_values"}


def read_pairs(
    spark: SparkSession,
    path: str,
    sources: Sequence[Source],
    id_types: Mapping[str, T.DataType],
    timezone: str,
    rank_column: str = "",
    with_times: bool = False,
) -> DataFrame:
    """Read a file of pairs in any layout that an event source may have.

    Args:
        spark: The session.
        path: The file or directory.
        sources: The event sources. The id columns and the encoding of the first are tried before the defaults.
        id_types: The types of `user` and `item` in the result.
        timezone: The session's time zone.
        rank_column: The column to return as `value`. Without one, `value` is 1.
        with_times: Whether to read the time column, if the file has one.

    Returns:
        The columns user, item and value, and `time` if it was read.

    Raises:
        InputError: If the file is empty, cannot be read, or has a row that cannot be used.
    """
    validate_session_timezone(spark, timezone)
    source = Source(path=path, value=rank_column, time=None if with_times else "", type="", event_id="")
    inherited = sources[0].model_dump(include=INHERITED_SETTINGS, exclude_defaults=True) if sources else {}
    if "null_values" in inherited:
        source = source.copy_with(null_values=inherited["null_values"])
    id_columns: dict[str, object] = {role: inherited[role] for role in ("user", "item") if role in inherited}
    if with_times and sources:
        id_columns |= sources[0].model_dump(include={"time", "time_format"}, exclude_defaults=True)
    files = list_files(spark, source)
    # The file may be in the source's encoding, or be UTF-8 output of cfspark itself.
    untimed_columns = {role: name for role, name in id_columns.items() if role in ("user", "item")}
    candidates = [source.copy_with(**id_columns), source.copy_with(**untimed_columns), source]
    if "encoding" in inherited:
        candidates += [candidate.copy_with(encoding=inherited["encoding"]) for candidate in candidates]
    errors = []
    for candidate in dict.fromkeys(candidates):
        try:
            return _parse_pairs(spark, candidate, files, id_types)
        except InputError as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, _InvalidRowError)), errors[-1])


class _InvalidRowError(InputError):
    """The columns were found, but a row cannot be used."""


def _parse_pairs(
    spark: SparkSession, source: Source, files: Sequence[FileInfo], id_types: Mapping[str, T.DataType]
) -> DataFrame:
    raw_rows = read_raw_rows(spark, source, files)
    if not raw_rows:
        raise InputError(f"{source.path} is empty.")
    options = ParseOptions(None if source.time_format else detect_date_order(raw_rows, "time", source))
    frames = (parse_events(raw.rows, source, id_types, END_OF_TIME, options) for raw in raw_rows)
    rows = reduce(DataFrame.union, frames)
    if row := rows.where(F.col("reason") != NO_PRODUCTS).first():
        raise _InvalidRowError(f"{source.path}: {row['reason']} in the row with user {row['raw']['user']!r}.")
    time_columns = ["time"] if any("time" in raw.mapping for raw in raw_rows) else []
    return rows.where(F.col("reason").isNull()).select("user", "item", "value", *time_columns)
