"""Parquet files, grouped by the schema in their footers.

Spark's own inference rejects a file with a UUID column, cannot merge timestamp units, and discards the time zone flag
of nanosecond timestamps.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config.sources import Table
from cfspark.errors import InputError
from cfspark.ingest.containers import HEAD_BYTES, Container, FileGroup
from cfspark.ingest.scan import ELEMENT, Converter, FieldPath, Layout, Scan, build_table_scan
from cfspark.ingest.sidecars import NotDataError

PARQUET_SIGNATURE = b"PAR1"
TRAILER_BYTES = 8  # the footer length and the signature
PHYSICAL_TYPES = {
    "BOOLEAN": T.BooleanType(),
    "INT32": T.IntegerType(),
    "INT64": T.LongType(),
    "INT96": T.TimestampType(),
    "FLOAT": T.FloatType(),
    "DOUBLE": T.DoubleType(),
    "BYTE_ARRAY": T.BinaryType(),
    "FIXED_LEN_BYTE_ARRAY": T.BinaryType(),
}
INTEGER_TYPES = {8: T.ByteType(), 16: T.ShortType(), 32: T.IntegerType(), 64: T.LongType(), 128: T.DecimalType(20, 0)}


@dataclass(frozen=True)
class ParquetLayout(Layout):
    """`schema` omits the columns that cannot be an id, a value or a time. `converters` decode the other types."""

    allows_absent_fields = True

    schema: T.StructType
    converters: tuple[tuple[FieldPath, Converter], ...]

    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        rows = group.create_reader(spark).schema(self.schema).parquet(*group.paths)
        return build_table_scan(rows, converters=dict(self.converters))


def detect_parquet_layout(container: Container) -> ParquetLayout | None:
    """Read the schema of a Parquet file.

    Returns:
        The layout, or None if the file has no rows.

    Raises:
        InputError: If the file has no valid footer.
    """
    size = container.file.size
    tail = container.read_bytes(min(HEAD_BYTES, size), max(size - HEAD_BYTES, 0))
    footer_size = int.from_bytes(tail[-TRAILER_BYTES:-4], "little") + TRAILER_BYTES
    if tail.endswith(PARQUET_SIGNATURE) and len(tail) < footer_size <= size:
        tail = container.read_bytes(footer_size, size - footer_size)
    try:
        metadata = pq.read_metadata(pa.BufferReader(tail))
    except (pa.ArrowException, OSError) as error:
        error_class = InputError if container.first_bytes.startswith(PARQUET_SIGNATURE) else NotDataError
        raise error_class(f"Cannot read {container.file.path} as parquet: {error}") from None
    if not metadata.num_rows:
        return None
    converters: dict[FieldPath, Converter] = {}
    leaves = (metadata.schema.column(index) for index in range(metadata.num_columns))
    schema = _convert_type(pa.struct(metadata.schema.to_arrow_schema()), (), leaves, converters)
    return ParquetLayout(schema if isinstance(schema, T.StructType) else T.StructType(), tuple(converters.items()))


def _convert_type(
    arrow_type: pa.DataType, path: FieldPath, leaves: Iterator[Any], converters: dict[FieldPath, Converter]
) -> T.DataType | None:
    """Take the nesting from `arrow_type` and each primitive type from the next of `leaves`; fill `converters`."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        arrow_type = arrow_type.storage_type
    if pa.types.is_struct(arrow_type):
        types = {field.name: _convert_type(field.type, (*path, field.name), leaves, converters) for field in arrow_type}
        fields = [T.StructField(name, data_type) for name, data_type in types.items() if data_type is not None]
        return T.StructType(fields) if fields else None
    if arrow_type.num_fields:
        element_type = _convert_type(arrow_type.field(0).type, (*path, ELEMENT), leaves, converters)
        return None if element_type is None or pa.types.is_map(arrow_type) else T.ArrayType(element_type)
    leaf = next(leaves)
    match json.loads(leaf.logical_type.to_json()):
        case {"Type": "String" | "Enum" | "JSON"}:
            return T.StringType()
        case {"Type": "Int", "bitWidth": bit_width, "isSigned": is_signed}:
            return INTEGER_TYPES[bit_width if is_signed else 2 * bit_width]
        case {"Type": "Decimal", "precision": precision, "scale": scale} if precision <= 38:
            return T.DecimalType(precision, scale)
        case {"Type": "Date"}:
            return T.DateType()
        case {"Type": "Timestamp", "timeUnit": "nanoseconds", "isAdjustedToUTC": is_utc}:
            converters[path] = _convert_utc_nanoseconds if is_utc else _convert_local_nanoseconds
            return T.LongType()
        case {"Type": "Timestamp", "isAdjustedToUTC": is_utc}:
            return T.TimestampType() if is_utc else T.TimestampNTZType()
        case {"Type": "UUID"}:
            converters[path] = _format_uuid
            return T.BinaryType()
        case {"Type": "None" | "Null"}:
            return PHYSICAL_TYPES[leaf.physical_type]
    return None


def _convert_utc_nanoseconds(nanoseconds: Column) -> Column:
    return F.timestamp_micros((nanoseconds.cast("double") * 1e-3).cast("long"))


def _convert_local_nanoseconds(nanoseconds: Column) -> Column:
    return F.to_utc_timestamp(_convert_utc_nanoseconds(nanoseconds), F.current_timezone())


def _format_uuid(data: Column) -> Column:
    return F.regexp_replace(F.lower(F.hex(data)), "^(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
