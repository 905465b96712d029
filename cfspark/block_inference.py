"""Sends a model and one block of queries to each task, and returns the tasks' lists as DataFrames."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from cfspark.config import Compute
from cfspark.data.columns import explode_list_type
from cfspark.engine.base import Message, MessageType
from cfspark.engine.frames import convert_schema, get_arrow_schema, inherit_source, iterate_payloads, to_dataframe
from cfspark.engine.partitioning import broadcast_rows, partition_by_id
from cfspark.models.base import FittedModel
from cfspark.ranking.blocks import NamedTables
from cfspark.ranking.recommender import flatten_lists
from cfspark.ranking.spill import concat_tables

MODEL_MEMORY_FRACTION = 1 / 8  # of `compute.memory_mb`; a larger model table is memory-mapped
OUTPUT_TYPES = MessageType.ROWS, MessageType.USERS, MessageType.ITEMS  # they separate the result tables of one task
LIST_COLUMN = "lists"  # an output column of this name becomes one row for each entry


@dataclass(frozen=True)
class _BlockTask:
    """Calls `recommend` with one block's tables. The first column of a message is renamed to its table's name."""

    recommend: Callable[[dict[str, pa.Table]], NamedTables]
    input_schemas: dict[str, pa.Schema]
    output_schemas: dict[str, pa.Schema]
    max_bytes: float

    def __call__(self, block: int, messages: Iterator[Message]) -> Iterator[Message]:
        tables = {name: schema.empty_table() for name, schema in self.input_schemas.items()}
        for (message_type, name), group in groupby(messages, lambda m: (m.type, m.payload.column_names[0])):
            payloads = (message.payload.rename_columns(self.input_schemas[name].names) for message in group)
            is_model = message_type == MessageType.ITEMS
            tables[name] = concat_tables(payloads, self.max_bytes) if is_model else pa.concat_tables(payloads)
        output_types = dict(zip(self.output_schemas, OUTPUT_TYPES, strict=False))
        for name, table in self.recommend(tables) if len(tables["catalogue"]) else ():
            schema = self.output_schemas[name]
            table = table.rename_columns(schema.names).cast(schema)
            if LIST_COLUMN in schema.names and len(table):
                yield Message(output_types[name], block, flatten_lists(table.to_batches()))
            elif len(table):
                yield Message(output_types[name], block, table)


def run_blocks(
    recommend: Callable[[dict[str, pa.Table]], NamedTables],
    model_tables: Mapping[str, DataFrame],
    block_tables: Mapping[str, DataFrame],
    block_count: int,
    output_schemas: Mapping[str, T.StructType],
    compute: Compute,
    unread_names: Sequence[str] = (),
) -> FittedModel:
    """Send each block the `model_tables`, and its part of the `block_tables`. Those in `unread_names` stay empty.

    Returns:
        The tables that `recommend` yields. If there are several, they share a cache, which `unpersist` frees.
    """
    inputs = [
        broadcast_rows(_label_table(name, table), MessageType.ITEMS, block_count)
        for name, table in model_tables.items()
        if name not in unread_names
    ]
    inputs += [
        partition_by_id(_label_table(name, table), MessageType.ROWS, block_count)
        for name, table in block_tables.items()
    ]
    messages = inputs[0].concat_partitions(*inputs[1:])
    task = _BlockTask(
        recommend,
        {name: get_arrow_schema(table) for name, table in {**model_tables, **block_tables}.items()},
        {name: convert_schema(schema) for name, schema in output_schemas.items()},
        get_max_model_bytes(compute),
    )
    schemas = {name: _get_result_schema(schema) for name, schema in output_schemas.items()}
    if len(schemas) == 1:
        ((name, schema),) = schemas.items()
        return FittedModel({name: to_dataframe(messages, partial(_iterate_results, task), schema)})
    outputs = messages.map_partitions(task).persist()
    tables = {
        name: to_dataframe(outputs.filter_by_type(output_type), iterate_payloads, schema)
        for (name, schema), output_type in zip(schemas.items(), OUTPUT_TYPES, strict=False)
    }
    return FittedModel(tables, cleanups=(outputs.unpersist,))


def get_max_model_bytes(compute: Compute) -> float:
    """Return the size above which a task memory-maps a table of the model."""
    return compute.memory_mb * 2**20 * MODEL_MEMORY_FRACTION


def _label_table(name: str, table: DataFrame) -> DataFrame:
    return inherit_source(table.toDF(name, *table.columns[1:]), table, table.columns)


def _iterate_results(task: _BlockTask, messages: Iterator[Message]) -> Iterator[pa.Table]:
    return iterate_payloads(task(0, messages))


def _get_result_schema(schema: T.StructType) -> T.StructType:
    if LIST_COLUMN not in schema.names:
        return schema
    fields = explode_list_type(schema).fields
    return T.StructType(
        [T.StructField("source", T.StringType()) if field.name == "source" else field for field in fields]
    )
