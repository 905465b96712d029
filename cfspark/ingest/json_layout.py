"""JSON Lines, JSON arrays, and documents that are indented or concatenated.

Spark's JSON file reader parses the first value of a line or file and ignores the rest. Files that may hold more are
therefore read as text, split at the boundaries between top-level values, and parsed with `from_json`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config.sources import Table
from cfspark.engine.text import infer_json_schema
from cfspark.errors import InputError
from cfspark.ingest import column_detection
from cfspark.ingest.containers import Container, FileGroup
from cfspark.ingest.partitions import parse_partition_values
from cfspark.ingest.scan import ERROR_COLUMN, FILE_COLUMN, MALFORMED, Layout, Scan, list_fields
from cfspark.ingest.sidecars import SidecarError, has_sidecar_name

JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?(\{\s*["}]|\]\s*$)')
# The start of a record, up to the first character of its first key. It cannot occur inside a string: there the quote
# would end the string, and only whitespace or one of `,:]}` could follow.
RECORD_START = r'(?:\[\s*)?\{\s*"[^\s,:\]}]'
# Nested values are always separated by a comma, so a closing bracket directly before a record is at the top level.
BOUNDARY_PATTERN = re.compile(rf"([}}\]])\s*({RECORD_START})")
POSSIBLE_BOUNDARY_PATTERN = r"[}\]]\s*[{\[]"  # cheaper to match, and may be inside a string
SPLIT_PATTERN = rf"(?<=[}}\]])\s*+(?={RECORD_START})"
BYTE_ORDER_MARKS = {
    b"\xff\xfe\x00\x00": "utf-32le",
    b"\x00\x00\xfe\xff": "utf-32be",
    b"\xff\xfe": "utf-16le",
    b"\xfe\xff": "utf-16be",
}
PADDING = " \t\r\n\ufeff,"
MAX_BUFFERED_ARRAY_BYTES = 1 << 24
MAX_SIDECAR_BYTES = 1 << 24


@dataclass(frozen=True)
class JsonLayout(Layout):
    """Text that is read in chunks, each of which holds whole top-level values.

    Attributes:
        encoding: The charset, with an explicit byte order.
        delimiter: The text between two chunks: a line feed, a match of BOUNDARY_PATTERN, or "" for one chunk per file.
    """

    is_text = True
    allows_absent_fields = True

    encoding: str
    delimiter: str

    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        documents = self._read_documents(spark, group)
        text = F.col("text")
        with _report_schema_errors(group):
            schema = infer_json_schema(documents.select(text))
        _validate_schema(schema, group)
        records = _parse_document(text, schema)
        if BOUNDARY_PATTERN.match(self.delimiter):
            # The last chunk of a file was not followed by the delimiter, so its restored bracket is surplus.
            records = F.coalesce(records, _parse_document(F.left(text, F.length(text) - 1), schema))
        # An unparsable document yields one null record.
        malformed = F.array(F.lit(None).cast(schema))
        rows = documents.select(FILE_COLUMN, F.explode(F.coalesce(records, malformed)).alias("record"))
        error_column = F.when(F.col("record").isNull(), MALFORMED).alias(ERROR_COLUMN)
        fields = list_fields(schema, lambda _: _expand_exponent)
        return Scan(rows.select("record.*", FILE_COLUMN, error_column), fields)

    def _read_documents(self, spark: SparkSession, group: FileGroup) -> DataFrame:
        reader = group.create_reader(spark).option("encoding", self.encoding)
        chunks = reader.text(group.paths, wholetext=not self.delimiter, lineSep=self.delimiter or None)
        text = F.col("value")
        if self.encoding != "utf-8":
            text = F.decode(text.cast("binary"), self.encoding)
        if boundary := BOUNDARY_PATTERN.match(self.delimiter):
            is_first_chunk = text.rlike(rf"\A\ufeff?\s*{RECORD_START}")
            text = F.concat(F.when(is_first_chunk, "").otherwise(boundary[2]), text, F.lit(boundary[1]))
        chunks = chunks.select(F.col("_metadata.file_path").alias(FILE_COLUMN), text.alias("text"))
        text = F.col("text")
        trimmed = F.transform(F.split(text, SPLIT_PATTERN), lambda document: F.btrim(document, F.lit(PADDING)))
        is_one_object = text.startswith("{") & text.endswith("}") & ~text.rlike(POSSIBLE_BOUNDARY_PATTERN)
        documents = F.when(is_one_object, F.array(text)).otherwise(F.array_remove(trimmed, ""))
        return chunks.select(FILE_COLUMN, F.explode(documents).alias("text"))


@dataclass(frozen=True)
class JsonLinesLayout(JsonLayout):
    """UTF-8 lines. If none holds a second value, Spark's file reader applies, which is faster."""

    encoding: str = "utf-8"
    delimiter: str = "\n"

    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        lines = group.create_reader(spark).text(group.paths)
        # That reader would report a wrong encoding as a malformed row.
        if lines.where(F.col("value").rlike(POSSIBLE_BOUNDARY_PATTERN) | ~F.is_valid_utf8("value")).isEmpty():
            return _scan_with_file_reader(spark, group)
        return super().scan_files(spark, table, group)


@dataclass(frozen=True)
class LargeJsonArrayLayout(Layout):
    """One array per file, too large to hold as text. Spark's file reader parses it from a stream."""

    is_text = True
    allows_absent_fields = True

    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        return _scan_with_file_reader(spark, group, multiLine=True, encoding=table.encoding)


def detect_json_layout(container: Container) -> Layout | None:
    """Find how the records of a JSON file are delimited.

    Returns:
        The layout, or None if the file has no records.

    Raises:
        SidecarError: If the file describes an export.
    """
    text = container.head_text.strip()
    if re.fullmatch(r"(\[\s*\]|\{\s*\})?", text):
        return None
    _reject_sidecar(container)
    encoding = _resolve_byte_order(container)
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError:
        # The first value is invalid, or longer than the head.
        spans_lines, has_commas = re.match(r"\[|\{\s*\n", text) is not None, False
    else:
        spans_lines, has_commas = "\n" in text[:end], text[end:].lstrip().startswith(",")
    if not spans_lines and ("\n" in text or container.head.is_complete):
        return JsonLinesLayout() if encoding == "utf-8" and not has_commas else JsonLayout(encoding, "\n")
    if boundary := BOUNDARY_PATTERN.search(text):
        return JsonLayout(encoding, boundary[0])
    if text.startswith("[") and container.file.size > MAX_BUFFERED_ARRAY_BYTES:
        return LargeJsonArrayLayout()
    return JsonLayout(encoding, "" if spans_lines else "\n")


def _resolve_byte_order(container: Container) -> str:
    """Only the first chunk has a byte-order mark, so the charset must state the order."""
    encoding = container.table.encoding.lower()
    if not re.fullmatch(r"utf[-_]?(16|32)", encoding):
        return encoding
    matches = (charset for mark, charset in BYTE_ORDER_MARKS.items() if container.head.data.startswith(mark))
    return next(matches, f"utf-{encoding[-2:]}be")


def _reject_sidecar(container: Container) -> None:
    """A sidecar has a typical name and lacks an id column, or is a single object that lacks all of them."""
    path, head = container.file.path, container.head
    if has_sidecar_name(path) and not head.is_complete:
        head = container.read_head(MAX_SIDECAR_BYTES)
    if not head.is_complete:
        return
    text, documents, offset = container.decode_head(head), [], 0
    while match := re.compile(r"\S").search(text, offset):
        try:
            document, offset = json.JSONDecoder().raw_decode(text, match.start())
        except json.JSONDecodeError:
            return
        documents.append(document)
    names = list(dict.fromkeys([*_iterate_names(documents, ()), *parse_partition_values(path)]))
    matches = column_detection.match_id_roles(container.table, names, use_fallback=True)
    is_single_object = len(documents) == 1 and isinstance(documents[0], dict)
    if (has_sidecar_name(path) and not all(matches)) or (is_single_object and not any(matches)):
        errors = column_detection.resolve_columns(container.table, names, (), path).errors
        raise SidecarError(next(iter(errors.values())))


def _iterate_names(value: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _iterate_names(child, (*path, key))
    elif isinstance(value, list):
        for element in value:
            yield from _iterate_names(element, path)
    else:
        yield ".".join(path)


def _scan_with_file_reader(spark: SparkSession, group: FileGroup, **options: Any) -> Scan:
    reader = group.create_reader(spark)
    with _report_schema_errors(group):
        rows = reader.json(group.paths, primitivesAsString=True, columnNameOfCorruptRecord=ERROR_COLUMN, **options)
    schema = rows.drop(ERROR_COLUMN).schema
    _validate_schema(schema, group)
    is_corrupt = F.col(ERROR_COLUMN).isNotNull() if ERROR_COLUMN in rows.columns else F.lit(False)
    columns = {FILE_COLUMN: F.col("_metadata.file_path"), ERROR_COLUMN: F.when(is_corrupt, MALFORMED)}
    return Scan(rows.withColumns(columns), list_fields(schema, lambda _: None))


@contextmanager
def _report_schema_errors(group: FileGroup) -> Iterator[None]:
    try:
        yield
    except AnalysisException as error:
        raise InputError(f"Cannot read {group.files[0].path} as JSON: {error}") from None


def _validate_schema(schema: T.StructType, group: FileGroup) -> None:
    if not schema.fields:
        raise InputError(f"Cannot read {group.files[0].path} as JSON: it contains no valid object with a field.")


def _parse_document(text: Column, schema: T.StructType) -> Column:
    """Return the records of `text`, or null if it is invalid. Enclosing an object makes text after it an error."""
    array_text = F.when(text.startswith("["), text).otherwise(F.concat(F.lit("["), text, F.lit("]")))
    return F.from_json(array_text, T.ArrayType(schema))


def _expand_exponent(text: Column) -> Column:
    """Undo `from_json`'s rendering of 12345678.0 as 1.2345678E7. A number that may have lost digits gets `E+`."""
    is_scientific = text.contains("E") & text.rlike(r"^-?\d\.\d+E\d\d?$")
    is_exact = F.abs(text.try_cast("double")) < 2**53
    plain = F.regexp_replace(text.try_cast("decimal(38,16)").try_cast("string"), r"\.?0+$", "")
    return F.when(is_scientific, F.when(is_exact, plain).otherwise(F.replace(text, F.lit("E"), F.lit("E+")))).otherwise(
        text
    )
