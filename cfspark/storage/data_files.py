"""The tasks that read, write and rewrite the Parquet files of a `DirectTable`."""

import re
import uuid
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cfspark.engine.base import Message, MessageType

MAX_FILE_BYTES = 512 << 20  # of Arrow data
# A file whose rows all belong to one hash block of their first column says so in its name.
BLOCK_PATTERN = re.compile(r"part-block-(\d+)-of-(\d+)-")


class DataFile(NamedTuple):
    path: str  # relative to the table
    row_count: int


class RewrittenFile(NamedTuple):
    old_file: DataFile
    new_files: list[DataFile]


def read_files(partitions: list[list[str]], schema: pa.Schema, index: int, _: Iterator[Message]) -> Iterator[pa.Table]:
    """Yield the rows of the files of partition `index`."""
    return chain.from_iterable(_read_tables(Path(path), schema) for path in partitions[index])


def write_partition(
    table_path: Path,
    directory: str,
    block_count: int | None,
    statistics: list[str],
    index: int,
    tables: Iterator[pa.Table],
) -> Iterator[Message]:
    """Write partition `index`, which is a hash block if `block_count` is set, and yield each `DataFile`."""
    name = f"part-block-{index:05}-of-{block_count:05}-" if block_count else f"part-{index:05}-"
    for file in _write_tables(table_path, Path(directory, name), statistics, tables):
        yield Message(MessageType.RESULT, index, file)


def rewrite_files(
    table_path: Path,
    partitions: list[list[str]],
    schema: pa.Schema,
    statistics: list[str],
    columns: Sequence[str],
    index: int,
    messages: Iterator[Message],
) -> Iterator[Message]:
    """Copy each file of partition `index` in whose `columns` an id of `messages` occurs, without those rows."""
    ids = pa.chunked_array([chunk for message in messages for chunk in message.payload[0].chunks], pa.string())
    id_schema = pa.schema([schema.field(name) for name in columns])

    def match_rows(table: pa.Table) -> pa.ChunkedArray:
        return reduce(pc.or_, (pc.is_in(table[name].cast(pa.string()), ids) for name in columns))

    for path in map(Path, partitions[index]):
        if any(pc.any(match_rows(table)).as_py() for table in _read_tables(table_path / path, id_schema)):
            tables = (table.filter(pc.invert(match_rows(table))) for table in _read_tables(table_path / path, schema))
            block = BLOCK_PATTERN.match(path.name)
            prefix = path.with_name(block[0] if block else "part-")
            new_files = list(_write_tables(table_path, prefix, statistics, filter(len, tables)))
            old_file = DataFile(str(path), pq.read_metadata(table_path / path).num_rows)
            yield Message(MessageType.RESULT, index, RewrittenFile(old_file, new_files))


def _read_tables(path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    """A column that a later write added to the table is null."""
    with pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
        for row_group in range(file.num_row_groups):
            table = file.read_row_group(row_group, schema.names, use_threads=False)
            columns = [
                table[field.name] if field.name in table.column_names else pa.nulls(len(table), field.type)
                for field in schema
            ]
            yield pa.table(columns, schema.names).cast(schema)


def _write_tables(
    table_path: Path, prefix: Path, statistics: list[str], tables: Iterator[pa.Table]
) -> Iterator[DataFile]:
    for first_table in tables:
        path, schema = f"{prefix}{uuid.uuid4()}.parquet", first_table.schema
        (table_path / path).parent.mkdir(parents=True, exist_ok=True)
        options = {
            "use_dictionary": [field.name for field in schema if pa.types.is_string(field.type)],
            "compression": "none" if "factors" in schema.names else "snappy",  # factors do not compress
            "write_statistics": statistics,
            "store_schema": False,
        }
        row_count = byte_count = 0
        with pq.ParquetWriter(table_path / path, schema, **options) as writer:
            for table in chain([first_table], tables):
                writer.write_table(table)
                row_count, byte_count = row_count + len(table), byte_count + table.nbytes
                if byte_count >= MAX_FILE_BYTES:
                    break
        yield DataFile(path, row_count)
