"""The entry points for parsing event sources and validating their rejected rows."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import reduce
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Source
from cfspark.errors import InputError
from cfspark.ingest import parsing
from cfspark.ingest.id_validation import infer_id_type, validate_item_column
from cfspark.ingest.ids import normalise_id
from cfspark.ingest.listing import FileInfo
from cfspark.ingest.profiling import build_parse_options, profile_source
from cfspark.ingest.raw_rows import NO_PRODUCTS, RawRows, format_mapping, list_known_columns, read_raw_rows
from cfspark.ingest.scan import MALFORMED, OPEN_QUOTE

log = logging.getLogger(__name__)

# These reasons indicate a wrong setting or export, so a few rows are enough to stop the run.
ERROR_HINTS = {
    OPEN_QUOTE: 'If quotes are ordinary text, set sources.quote = "".',
    parsing.BAD_ENCODING: 'Set sources.encoding, for example to "windows-1252".',
    parsing.ROUNDED_ID: "Export the ids as text or as integers.",
    parsing.ID_TYPE_MISMATCH: "Earlier events fixed the id type; load these into a new root, or convert them.",
    parsing.COMMA_IN_VALUE: (
        "If it is a decimal comma, set sources.decimal_comma = true; if it separates thousands, export without it."
    ),
    parsing.UNKNOWN_TIME_FORMAT: (
        "Export these dates in the same format as the source's other dates, or set sources.time_format, for example "
        'to "dd/MM/yyyy HH:mm" or "M/d/yyyy".'
    ),
}
OTHER_HINTS = {
    parsing.IMPOSSIBLE_TIME: "Check sources.time. If it holds a spreadsheet's serial dates, export them as ISO 8601.",
    parsing.NO_USER: "Check sources.user. If an order names its user on one line only, set sources.basket.",
}
MAX_REJECT_FIELD_LENGTH = 200
MAX_GUEST_FRACTION, MIN_ROWS_FOR_GUEST_CHECK = 0.95, 21


@dataclass(frozen=True)
class ReadRequest:
    """The files of one source that are to be read.

    Attributes:
        source: The settings.
        files: The files.
        detected: `ParsedSource.detected` of this source's previous load; empty for the first.
        values_are_ratings: Whether `events.kind` is `ratings`. Then no value has a default, and none marks its row as
            negative feedback.
    """

    source: Source
    files: Sequence[FileInfo]
    detected: Mapping[str, str]
    values_are_ratings: bool = False


@dataclass(frozen=True)
class ParsedSource:
    """The result of one ReadRequest.

    Attributes:
        rows: The rows, as `parsing.parse_events` returns them, or None if no file has records.
        has_times: Whether some file has a time column.
        has_event_ids: Whether some file has an event id column.
        detected: The properties of the source to remember for its next load.
    """

    rows: DataFrame | None
    has_times: bool
    has_event_ids: bool
    detected: dict[str, str]


def parse_sources(
    spark: SparkSession,
    requests: Sequence[ReadRequest],
    id_types: Mapping[str, T.DataType] | None,
    timezone: str,
    latest_time: datetime,
) -> list[ParsedSource]:
    """Parse the files of each request, and log the columns that were chosen.

    Args:
        spark: A session under `pin_session_settings`, which must last until the rows have been written.
        requests: The files to read.
        id_types: The types of `user` and `item` in the root, or None if the root has no events.
        timezone: The zone of times that state none. It must be the session's time zone.
        latest_time: A later event is rejected.

    Returns:
        One result for each request.

    Raises:
        InputError: If a file cannot be read, or its columns or its date order cannot be determined.
    """
    validate_session_timezone(spark, timezone)
    raw_sources = [read_raw_rows(spark, request.source, request.files, request.detected) for request in requests]
    if id_types is None:
        all_raw_rows = [raw for raw_rows in raw_sources for raw in raw_rows]
        for request, raw_rows in zip(requests, raw_sources, strict=True):
            validate_item_column(raw_rows, all_raw_rows, request.source.location)
        id_types = {role: infer_id_type(all_raw_rows, role) for role in ("user", "item")}
    return [
        _parse_source(request, raw_rows, id_types, latest_time)
        for request, raw_rows in zip(requests, raw_sources, strict=True)
    ]


def validate_session_timezone(spark: SparkSession, timezone: str) -> None:
    """Raise ValueError unless `timezone` is the session's time zone, which Spark's casts apply."""
    session_timezone = spark.conf.get("spark.sql.session.timeZone")
    if session_timezone != timezone:
        raise ValueError(f"timezone is {timezone!r}, but spark.sql.session.timeZone is {session_timezone!r}.")


def select_rejects(rows: DataFrame) -> DataFrame:
    """Return (file, reason, user, item, value, time), as text, for the rejected members of `ParsedSource.rows`.

    Any field of a malformed row may hold another user's id. Only its user is kept, by which it can be erased.
    """
    is_well_formed = ~F.col("reason").isin(MALFORMED, OPEN_QUOTE)
    user = F.when(F.col("reason") != parsing.NO_USER, normalise_id(F.col("raw.user")))
    fields = [
        F.when(is_well_formed, F.left(F.col(f"raw.{name}"), F.lit(MAX_REJECT_FIELD_LENGTH))).alias(name)
        for name in ("item", "value", "time")
    ]
    rejects = rows.where(F.col("reason").isNotNull())
    return rejects.select("file", "reason", F.left(user, F.lit(parsing.MAX_ID_LENGTH)).alias("user"), *fields)


def validate_rejects(rejects: DataFrame, read_count: int, counts_by_reason: Mapping[str, int], source: Source) -> None:
    """Raise InputError, with an example row, if the rejected rows of a load indicate a format error.

    Args:
        rejects: The result of `select_rejects`.
        read_count: The number of rows read, including the rejected ones.
        counts_by_reason: The number of rejected rows for each reason.
        source: Supplies `max_rejected`.
    """
    if reason := find_format_error(read_count, counts_by_reason, source.max_rejected):
        example = rejects.where(F.col("reason") == reason).limit(1).collect()[0]
        fields = ", ".join(f"{name} {example[name]!r}" for name in parsing.RAW_FIELDS if example[name] is not None)
        hint = (OTHER_HINTS | ERROR_HINTS).get(reason, "Check the column settings, `time_format` and `separator`.")
        counts = f"{counts_by_reason[reason]:,} of {read_count:,} rows"
        raise InputError(f"{unquote(example['file'])}: {reason} in {counts} ({fields}). {hint}")


def find_format_error(read_count: int, counts_by_reason: Mapping[str, int], max_rejected: float) -> str | None:
    """Return the reject reason whose count indicates a wrong setting rather than some bad rows, if there is one."""
    row_count = read_count - counts_by_reason.get(NO_PRODUCTS, 0)
    for reason in ERROR_HINTS:
        # One unclosed quote consumes many rows, so none is tolerated.
        tolerated_row_count = 0 if reason == OPEN_QUOTE else max(row_count / 1000, min(row_count / 20, 2))
        if counts_by_reason.get(reason, 0) > tolerated_row_count:
            return reason
    # Guest checkouts are common, so rows without a user are an error only if nearly all rows have none.
    guest_count = counts_by_reason.get(parsing.NO_USER, 0)
    if guest_count > max(max_rejected, MAX_GUEST_FRACTION) * row_count and row_count >= MIN_ROWS_FOR_GUEST_CHECK:
        return parsing.NO_USER
    benign_reasons = parsing.ERASED, parsing.NO_USER, NO_PRODUCTS
    error_counts = {reason: count for reason, count in counts_by_reason.items() if reason not in benign_reasons}
    error_count, kept_count = sum(error_counts.values()), read_count - sum(counts_by_reason.values())
    if error_count > max_rejected * (kept_count + error_count):
        return max(error_counts, key=lambda reason: error_counts[reason])
    return None


def _parse_source(
    request: ReadRequest, raw_rows: Sequence[RawRows], id_types: Mapping[str, T.DataType], latest_time: datetime
) -> ParsedSource:
    source = request.source
    for description in dict.fromkeys(format_mapping(raw.mapping) for raw in raw_rows):
        log.info("Reading %s with %s", source.location, description)
    detected = profile_source(raw_rows, source, request.detected, request.values_are_ratings)
    detected |= list_known_columns(source, raw_rows)
    # Building the parsing expressions takes hundreds of JVM calls, so layouts with equal schemas share them.
    groups = defaultdict(list)
    for raw in raw_rows:
        rows = raw.rows
        if request.values_are_ratings and "value" not in raw.mapping and "value_column" in detected:
            rows = rows.withColumn("value", F.lit(None).cast("string"))  # an absent rating is not a rating of 1
        groups[tuple(rows.dtypes), build_parse_options(raw, detected, request.values_are_ratings)].append(rows)
    frames = [
        parsing.parse_events(reduce(DataFrame.union, group), source, id_types, latest_time, options)
        for (_, options), group in groups.items()
    ]
    roles = {role for raw in raw_rows for role in raw.mapping}
    return ParsedSource(
        reduce(DataFrame.union, frames) if frames else None, "time" in roles, "event_id" in roles, detected
    )
