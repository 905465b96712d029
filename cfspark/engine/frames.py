"""DataFrames to and from Arrow tables in Python workers.

The JVM converts between rows and Arrow at a few million rows a second, which costs more than most kernels. A DataFrame
that was made from Arrow tables therefore keeps its `TableSource`, and `read_blocks` reads that instead of the rows.
Spark's own transformations return a DataFrame without a source, which is equally correct and slower.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType

from cfspark.engine.base import Message, Task
from cfspark.engine.rdd import RddBlockDataset, create_empty_dataset, map_arrow_batches

TABLE_BYTES = 4 << 20
SOURCE_ATTRIBUTE = "_cfspark_source"

type TableReader = Callable[[int, Iterator[Message]], Iterable[pa.Table]]


@dataclass(frozen=True)
class TableSource:
    """The Arrow tables of a DataFrame.

    Attributes:
        read: Returns the tables of one partition, given its index and its messages.
        num_partitions: The number of partitions.
        messages: The input of `read`, or None if it reads files.
        is_partitioned_by_id: Whether each row is in the partition of the hash of its first column.
    """

    read: TableReader
    num_partitions: int
    messages: RddBlockDataset | None
    is_partitioned_by_id: bool


def get_arrow_schema(frame: DataFrame) -> pa.Schema:
    """Return the schema of the tables that `read_blocks` reads from `frame`, whatever the session's settings."""
    return convert_schema(frame.schema)


def convert_schema(schema: StructType) -> pa.Schema:
    """Return the Arrow schema of `schema`, in which every column is nullable."""
    return pa.schema([field.with_nullable(True) for field in to_arrow_schema(schema, timezone="UTC")])


def get_source(frame: DataFrame) -> TableSource | None:
    """Return the source of `frame`, unless it has none, or is cached and should be read from the cache."""
    return None if frame.is_cached else vars(frame).get(SOURCE_ATTRIBUTE)


def attach_source(frame: DataFrame, source: TableSource) -> DataFrame:
    """Return `frame`, which must have the rows of `source`, with that source."""
    setattr(frame, SOURCE_ATTRIBUTE, source)
    return frame


def read_blocks(frame: DataFrame, task: Task[pa.Table], table_bytes: int = TABLE_BYTES) -> RddBlockDataset:
    """Convert a DataFrame to messages.

    Args:
        frame: The rows to read.
        task: Called with the index and the Arrow tables of each partition. They have `get_arrow_schema(frame)`.
        table_bytes: Smaller tables are merged into tables of at least this size.
    Returns: The messages that `task` yields.
    """
    merge_tables = partial(_merge_tables, get_arrow_schema(frame), table_bytes)
    if not (source := get_source(frame)):
        return map_arrow_batches(frame, lambda index, batches: task(index, merge_tables(map(pa.table, batches))))
    read = source.read
    messages = source.messages or create_empty_dataset(frame.sparkSession, source.num_partitions)
    return messages.map_partitions(lambda index, inputs: task(index, merge_tables(read(index, inputs))))


def to_dataframe(
    messages: RddBlockDataset,
    task: Callable[[Iterator[Message]], Iterable[pa.Table]],
    schema: StructType,
    is_partitioned_by_id: bool = False,
) -> DataFrame:
    """Convert messages to a DataFrame.

    Args:
        messages: The input.
        task: Called with the messages of each partition. The columns of its tables are matched by position.
        schema: The schema of the result, to which the tables are cast.
        is_partitioned_by_id: Whether each row is in the partition of the hash of its first column.
    """
    convert = partial(_cast_table, convert_schema(schema))

    def read_tables(_: int, inputs: Iterator[Message]) -> Iterator[pa.Table]:
        return map(convert, task(inputs))

    source = TableSource(read_tables, messages.num_partitions, messages, is_partitioned_by_id)
    return attach_source(messages.convert_to_rows(read_tables, schema), source)


def iterate_payloads(messages: Iterator[Message]) -> Iterator[pa.Table]:
    """Yield the payloads of `messages`: the task of `to_dataframe` for messages that are tables already."""
    return (message.payload for message in messages)


def inherit_source(
    result: DataFrame, frame: DataFrame, columns: Sequence[str] | None = None, non_null_column: str | None = None
) -> DataFrame:
    """Return `result`, a projection of `frame`, with the same projection of the source of `frame`, if it has one.

    Args:
        result: The projection. Its columns may be renamed and cast.
        frame: Its input.
        columns: The column of `frame` from which each column of `result` comes. By default, that of the same name.
        non_null_column: A column of `frame` whose null rows `result` omits.
    """
    names = list(columns or result.columns)
    if not (source := get_source(frame)) or not set(names) <= set(frame.columns):
        return result
    read, convert = source.read, partial(_cast_table, get_arrow_schema(result))

    def read_tables(index: int, messages: Iterator[Message]) -> Iterator[pa.Table]:
        for table in read(index, messages):
            selected = table.select(names)
            if non_null_column and table[non_null_column].null_count:
                selected = selected.filter(table[non_null_column].is_valid())
            yield convert(selected)

    keeps_ids = names[0] == frame.columns[0] and result.schema[0].dataType == frame.schema[0].dataType
    is_partitioned = source.is_partitioned_by_id and keeps_ids
    return attach_source(result, replace(source, read=read_tables, is_partitioned_by_id=is_partitioned))


def _cast_table(schema: pa.Schema, table: pa.Table) -> pa.Table:
    return table.rename_columns(schema.names).cast(schema)


def _merge_tables(schema: pa.Schema, table_bytes: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the rows of `tables` as non-empty tables with `schema` and a single chunk."""
    pending, byte_count = [], 0
    for table in filter(len, tables):
        pending.append(table)
        byte_count += table.nbytes
        if byte_count >= table_bytes:
            yield pa.concat_tables(pending).combine_chunks().cast(schema)
            pending, byte_count = [], 0
    if pending:
        yield pa.concat_tables(pending).combine_chunks().cast(schema)
