"""One pass over a source's parsed rows, which separates and counts its events and its rejected rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.engine.base import BlockDataset, Message, MessageType
from cfspark.engine.frames import iterate_payloads, read_blocks, to_dataframe
from cfspark.ingest.events import select_rejects
from cfspark.ingest.row_index import add_row_hashes, split_by_segment

MAX_TYPE_NAMES = 30
REJECT_COLUMNS = ["file", "reason", "raw"]


@dataclass(frozen=True)
class StagedRows:
    """A source's rows, cached until `cache.unpersist()`.

    Attributes:
        events: The usable rows, with the columns of the `events` table.
        rejects: The others, as `select_rejects` returns them.
        row_hashes: The result of `read_row_hashes(events)`.
        read_count: The number of all rows.
        rejected_counts: The number of rejected rows, by file and reason.
        type_names: Up to MAX_TYPE_NAMES of the events' types.
    """

    events: DataFrame
    rejects: DataFrame
    row_hashes: BlockDataset
    read_count: int
    rejected_counts: Counter[tuple[str, str]]
    type_names: list[str]
    cache: BlockDataset


def stage_rows(rows: DataFrame, load_id: int) -> StagedRows:
    """Read the result of `parsing.parse_events` as the load `load_id`."""
    rows = rows.withColumn("load", F.lit(load_id).cast("long"))
    event_schema, reject_schema = rows.drop("reason", "raw").schema, rows.select(*REJECT_COLUMNS).schema
    cache = read_blocks(add_row_hashes(rows), partial(_split_rows, event_schema.names)).persist()
    results = cache.filter_by_type(MessageType.RESULT).collect()
    return StagedRows(
        events=to_dataframe(cache.filter_by_type(MessageType.ROWS), iterate_payloads, event_schema),
        rejects=select_rejects(to_dataframe(cache.filter_by_type(MessageType.SHARD), iterate_payloads, reject_schema)),
        row_hashes=cache.filter_by_type(MessageType.IDS),
        read_count=sum(read_count for read_count, _, _ in results),
        rejected_counts=sum((counts for _, counts, _ in results), Counter()),
        type_names=sorted({name for _, _, names in results for name in names})[:MAX_TYPE_NAMES],
        cache=cache,
    )


def _split_rows(event_columns: list[str], partition: int, tables: Iterator[pa.Table]) -> Iterator[Message]:
    read_count, rejected_counts, type_names = 0, Counter[tuple[str, str]](), set[str]()
    for table in tables:
        read_count += len(table)
        if table["reason"].null_count < len(table):
            rejects = table.select(REJECT_COLUMNS).filter(table["reason"].is_valid())
            yield Message(MessageType.SHARD, partition, rejects)
            for row in rejects.group_by(["file", "reason"]).aggregate([([], "count_all")]).to_pylist():
                rejected_counts[row["file"], row["reason"]] += row["count_all"]
            table = table.filter(table["reason"].is_null())
        # These columns repeat a few values, which would otherwise fill most of the cache.
        for name in ("file", "type"):
            table = table.set_column(table.column_names.index(name), name, pc.dictionary_encode(table[name]))
        yield from split_by_segment(table)
        yield Message(MessageType.ROWS, partition, table.select(event_columns))
        if len(type_names) < MAX_TYPE_NAMES:
            type_names.update(table["type"].unique()[:MAX_TYPE_NAMES].to_pylist())
    yield Message(MessageType.RESULT, partition, (read_count, rejected_counts, type_names))
