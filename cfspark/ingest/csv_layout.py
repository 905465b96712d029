"""Delimited text: detection of the separator and the header, and the scan."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from cfspark.config.sources import Table
from cfspark.errors import InputError
from cfspark.ingest import column_detection
from cfspark.ingest.containers import Container, FileGroup
from cfspark.ingest.partitions import parse_partition_values
from cfspark.ingest.scan import ERROR_COLUMN, FILE_COLUMN, MALFORMED, OPEN_QUOTE, Field, Layout, Scan
from cfspark.ingest.sidecars import NotDataError

SEPARATORS = ",", "\t", ";", "|", "::", "\x01"
MAX_TITLE_LINES = 30
MAX_HEADER_BYTES = 1 << 20
MAX_SAMPLE_ROWS, MIN_SAMPLE_ROWS_PER_FILE = 5000, 2
UNIT_SEPARATOR = "\x1f"

type Record = tuple[str, ...]


class MissingHeaderError(NotDataError):
    """No line names the id columns. `records` holds the first lines, split by the most plausible separator."""

    def __init__(self, message: str, records: Sequence[Record]) -> None:
        super().__init__(message)
        self.records = records


@dataclass(unsafe_hash=True)
class CsvLayout(Layout):
    """`skipped_records` holds the header and the titles above it; `sample` holds some records below it."""

    is_text = True

    separator: str
    header: Record
    line_separator: str  # a carriage return before a line feed is trimmed as padding
    skipped_records: set[Record] = field(compare=False)
    sample: list[Record] = field(compare=False)

    def merge_layout(self, other: Self) -> Self:
        self.skipped_records |= other.skipped_records
        self.sample += other.sample[: max(MAX_SAMPLE_ROWS - len(self.sample), MIN_SAMPLE_ROWS_PER_FILE)]
        return self

    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        # The extra column receives the surplus field of a record that has too many.
        columns = [f"c{index}" for index in range(len(self.header) + 1)]
        rows = group.create_reader(spark).csv(
            group.paths,
            ", ".join(f"{column} string" for column in columns),
            sep=self.separator.replace("\\", "\\\\"),
            quote=table.quote,
            escape=table.quote,
            encoding=table.encoding,
            multiLine=True,
            lineSep=self.line_separator,
            ignoreLeadingWhiteSpace=True,
            ignoreTrailingWhiteSpace=True,
            maxColumns=len(columns) + 20480,
        )
        # The expressions over all columns are SQL text, which keeps their trees shallow for any column count.
        joined = F.array_join(F.expr(f"array({', '.join(columns)})"), UNIT_SEPARATOR, "")
        has_line_feed = F.expr(" OR ".join(f"contains({column}, char(10))" for column in columns))
        # Spark evaluates a repeated operand of AND for every row, but a branch of CASE only when it is taken.
        has_open_quote = F.when(has_line_feed, joined.rlike(self._build_open_quote_pattern()))
        error = F.when(has_open_quote, OPEN_QUOTE)
        error = error.when(F.col(columns[-1]).isNotNull(), MALFORMED)
        rows = rows.where(~self._match_skipped_records(joined))
        rows = rows.select("*", F.col("_metadata.file_path").alias(FILE_COLUMN), error.alias(ERROR_COLUMN))
        indices = {name: self.header.index(name) for name in self.header}
        records = [record for record in self.sample if record not in self.skipped_records]
        sample = {name: [record[index] for record in records] for name, index in indices.items()}
        return Scan(rows, {name: Field((columns[index],)) for name, index in indices.items()}, sample)

    def _match_skipped_records(self, joined: Column) -> Column:
        """Match blank records, titles and headers. The first column decides for nearly every row."""
        records = self.skipped_records | {("",)}
        first_fields = {record[0] for record in records if record}
        texts = {UNIT_SEPARATOR.join(record[: len(self.header) + 1]).rstrip(UNIT_SEPARATOR) for record in records}
        trimmed = F.regexp_replace(joined, f" *{UNIT_SEPARATOR} *", UNIT_SEPARATOR)
        trimmed = F.trim(F.rtrim(trimmed, F.lit(UNIT_SEPARATOR)))
        is_candidate = F.trim(F.coalesce("c0", F.lit(""))).isin(sorted(first_fields))
        return F.when(is_candidate, trimmed.isin(sorted(texts))).otherwise(False)

    def _build_open_quote_pattern(self) -> str:
        """Match a field that contains two whole records, which means that its opening quote was ordinary text."""
        separator = "".join(f"\\x{{{ord(character):x}}}" for character in self.separator)
        cell = f"(?:(?!{separator})[^\\n{UNIT_SEPARATOR}])*+"
        return f"(?:\\n(?:{cell}{separator}){{{len(self.header) - 1}}}+{cell}(?=[\\n{UNIT_SEPARATOR}]|$)){{2}}"


def detect_csv_layout(container: Container) -> CsvLayout | None:
    """Find the separator and the header of a delimited text file.

    Returns:
        The layout, or None if the file is blank.

    Raises:
        InputError: If no line names the id columns, or no separator yields the configured `columns`.
    """
    if not container.head_text.strip():
        return None
    try:
        return _find_layout(container, container.head_text, container.head.is_complete)
    except InputError:
        if container.head.is_complete:
            raise
    head = container.read_head(MAX_HEADER_BYTES)
    return _find_layout(container, container.decode_head(head), head.is_complete)


def _find_layout(container: Container, text: str, is_complete: bool) -> CsvLayout:
    table, path = container.table, container.file.path
    lines = re.split(r"\r\n|\r|\n", text)
    if not is_complete:
        lines.pop()
    if not any(lines):
        raise InputError(f"{path}: the first line exceeds the limit of {MAX_HEADER_BYTES:,} bytes for a CSV header.")
    separators = [table.separator] if table.separator else SEPARATORS
    records = {separator: _split_lines(lines[:MAX_TITLE_LINES], separator, table.quote) for separator in separators}
    if table.columns:
        separator, skipped_count = _choose_separator(records, len(table.columns), path), 0
        skipped_records = [table.columns]
    else:
        separator, skipped_count = _find_header(table, records, path)
        skipped_records = records[separator][:skipped_count]
    header = skipped_records[-1]
    sample_records = _split_lines(lines[:MAX_SAMPLE_ROWS], separator, table.quote)[skipped_count:]
    sample = [record for record in sample_records if len(record) == len(header) and any(record)]
    return CsvLayout(separator, header, "\n" if "\n" in text else "\r", set(skipped_records), sample)


def _split_lines(lines: Iterable[str], separator: str, quote: str) -> list[Record]:
    # Python's reader accepts a single-character delimiter only.
    lines = (line.replace(separator, UNIT_SEPARATOR) for line in lines)
    reader = csv.reader(lines, delimiter=UNIT_SEPARATOR, skipinitialspace=True, quotechar=quote or None)
    records = []
    with suppress(csv.Error):  # an oversized field ends the sample
        for record in reader:
            records.append(tuple(value.replace(UNIT_SEPARATOR, separator).strip() for value in record))
    return records


def _choose_separator(records: dict[str, list[Record]], column_count: int, path: str) -> str:
    """Return the separator that splits the most records into `column_count` fields."""
    counts = {separator: sum(len(record) == column_count for record in split) for separator, split in records.items()}
    best_count = max(counts.values())
    candidates = [separator for separator, count in counts.items() if count == best_count]
    if not best_count or len(candidates) > 1:
        raise NotDataError(f"{path}: cannot determine what separates its {column_count} `columns`. Set `separator`.")
    return candidates[0]


def _find_header(table: Table, records: dict[str, list[Record]], path: str) -> tuple[str, int]:
    """Return the separator, and the number of records up to and including the first that names the id columns."""
    partition_keys = list(parse_partition_values(path))
    for use_fallback in False, True:
        for index in range(MAX_TITLE_LINES):
            for separator, split in records.items():
                if index >= len(split) or not any(split[index]):
                    continue
                if all(column_detection.match_id_roles(table, [*split[index], *partition_keys], use_fallback)):
                    return separator, index + 1
    best_split = max(records.values(), key=lambda split: sum(map(len, split)))
    resolution = column_detection.resolve_columns(table, max(best_split, key=len, default=()), partition_keys, path)
    message = next(iter(resolution.errors.values()), f"{path}: no header in its first {MAX_TITLE_LINES} lines.")
    raise MissingHeaderError(f"{message} If the file has no header, set `columns`.", best_split)
