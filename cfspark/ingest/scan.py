"""The interface between a file layout and the rest of parsing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config.sources import Table
from cfspark.ingest.containers import FileGroup

FILE_COLUMN, ERROR_COLUMN = "_cfspark_file", "_cfspark_error"
MALFORMED, OPEN_QUOTE = "malformed row", "unclosed quote"
ELEMENT = None  # the path step from an array to its elements

type FieldPath = tuple[str | None, ...]
type Converter = Callable[[Column], Column]


@dataclass(frozen=True)
class Field:
    """A leaf of a schema: its path from the row, and a function that decodes its stored value, if it needs one."""

    path: FieldPath
    convert: Converter | None = None


@dataclass(frozen=True)
class Scan:
    """The records of files that share a layout.

    Attributes:
        rows: A row for each record, with FILE_COLUMN and ERROR_COLUMN (null, MALFORMED or OPEN_QUOTE).
        fields: The leaves of `rows`, by the dotted names that settings use.
        sample: Each field's values in some of the records, if layout detection has already read them.
    """

    rows: DataFrame
    fields: Mapping[str, Field]
    sample: Mapping[str, Sequence[str]] | None = None


class Layout(ABC):
    """The options with which a file is read. Files with equal layouts are read in one scan."""

    is_text: ClassVar[bool] = False
    """Whether Spark decompresses the file according to its name."""
    is_table: ClassVar[bool] = False
    """Whether the scan supplies its own partition columns."""
    allows_absent_fields: ClassVar[bool] = False
    """Whether a file may omit a field that other files of its source have."""

    @abstractmethod
    def scan_files(self, spark: SparkSession, table: Table, group: FileGroup) -> Scan:
        """Return the records of `group`."""

    def merge_layout(self, other: Self) -> Self:
        """Combine the per-file details of `other`, an equal layout, with those of this one."""
        return self


def build_table_scan(
    rows: DataFrame, file: Column | None = None, converters: Mapping[FieldPath, Converter] | None = None
) -> Scan:
    """Return the scan of typed `rows`, none of which is malformed.

    Args:
        rows: The records.
        file: The value of FILE_COLUMN; by default the path of each row's file.
        converters: The converter for each path that needs one.
    """
    file = F.col("_metadata.file_path") if file is None else file
    columns = {FILE_COLUMN: file, ERROR_COLUMN: F.lit(None).cast("string")}
    return Scan(rows.withColumns(columns), list_fields(rows.schema, (converters or {}).get))


def list_fields(schema: T.StructType, get_converter: Callable[[FieldPath], Converter | None]) -> dict[str, Field]:
    """Return the leaves of `schema` by dotted name. `get_converter` supplies the converter for a path."""
    return {
        ".".join(step for step in path if step is not ELEMENT): Field(path, get_converter(path))
        for path in _iterate_paths(schema, ())
    }


def _iterate_paths(data_type: T.DataType, path: FieldPath) -> Iterator[FieldPath]:
    if isinstance(data_type, T.StructType):
        for field in data_type:
            yield from _iterate_paths(field.dataType, (*path, field.name))
    elif isinstance(data_type, T.ArrayType):
        yield from _iterate_paths(data_type.elementType, (*path, ELEMENT))
    else:
        yield path
