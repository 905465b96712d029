"""Tables that workers write directly are ordinary Delta tables, whichever side reads or changes them."""

import os
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from pyspark.sql import functions as F

from cfspark.data.columns import select_pairs
from cfspark.data.dataset import preferences
from cfspark.engine.base import MessageType
from cfspark.engine.frames import get_source, iterate_payloads, to_dataframe
from cfspark.engine.partitioning import partition_by_id
from cfspark.schemas.tables import TABLES
from cfspark.storage import direct_tables
from cfspark.storage.session_settings import pin_session_settings
from cfspark.storage.table_store import TableStore


@pytest.fixture
def table_store(spark, tmp_path):
    return TableStore(str(tmp_path / "a root, 100%20é"), lambda: spark)


@pytest.fixture
def pair_rows(spark):
    pairs = spark.range(60).selectExpr(
        "concat('u', id % 17) user", "id item", "nullif(id % 5, 0) / 2 value", "array(id) nested", "timestamp(id) time"
    )
    return to_dataframe(partition_by_id(pairs, MessageType.ROWS, 4), iterate_payloads, pairs.schema, True)


def read_through_delta(table_store, release_id):
    return sorted(
        table_store.read_table("interactions").where(F.col("release_id") == release_id).drop("release_id").collect()
    )


def collect_blocks(frame, num_blocks):
    def tag_rows(block, messages):
        for message in messages:
            yield message._replace(payload=[(block, *row.values()) for row in message.payload.to_pylist()])

    tables = partition_by_id(frame, MessageType.ROWS, num_blocks).map_partitions(tag_rows).collect()
    return sorted(row for table in tables for row in table)


def test_spark_and_workers_read_the_same_rows_after_writes_by_both(table_store, pair_rows):
    expected = sorted(pair_rows.collect())
    assert table_store.replace_release_rows("interactions", "a", pair_rows.limit(3)) == 3
    assert table_store.replace_release_rows("interactions", "a", pair_rows) == 60
    assert (
        read_through_delta(table_store, "a")
        == sorted(table_store.read_table("interactions", "a").collect())
        == expected
    )

    table_store.replace_release_rows(
        "interactions", "b", pair_rows.withColumn("extra", F.lit(1))
    )  # Spark adds the column
    table_store.replace_release_rows("interactions", "c", pair_rows.limit(0))
    assert table_store.read_table("interactions", "c").collect() == read_through_delta(table_store, "c") == []
    for release_id, num_blocks in (("a", 2), ("a", 3), ("b", 2)):
        pairs = select_pairs(preferences(table_store.read_table("interactions", release_id)), "extra", "time")
        assert get_source(pairs).is_partitioned_by_id == (release_id == "a")
        assert collect_blocks(pairs, num_blocks) == collect_blocks(pairs.select("*"), num_blocks)

    table_store.delete_rows("interactions", F.col("item") == 7)
    assert table_store.read_table("interactions", "a").count() == 59


def test_table_with_deletion_vectors_is_left_to_spark(pair_rows, tmp_path):
    table_store = TableStore(str(tmp_path), lambda: pair_rows.sparkSession)
    table_store.replace_release_rows("interactions", "a", pair_rows)
    table = f"delta.`{tmp_path}/interactions`"
    pair_rows.sparkSession.sql(f"ALTER TABLE {table} SET TBLPROPERTIES (delta.enableDeletionVectors = true)")
    assert not direct_tables.DirectTable(f"{tmp_path}/interactions", TABLES["interactions"], True).is_supported
    assert get_source(table_store.read_table("interactions", "a")) is None


@pytest.mark.parametrize("is_direct", [True, pytest.param(False, marks=pytest.mark.integration)])
def test_purge_deletes_the_rows_and_files_of_ids(spark, table_store, pair_rows, monkeypatch, is_direct):
    table_store.replace_release_rows("interactions", "a", pair_rows)
    table_store.replace_release_rows("interactions", "b", pair_rows.withColumn("extra", F.lit(1)))  # written by Spark
    table_store.replace_release_rows("interactions", "c", pair_rows.where("user = 'u3'"))
    table_store.replace_release_rows(
        "friends", "a", pair_rows.selectExpr("item % 7 user", "nullif(item % 3, 0) friend")
    )
    if not is_direct:
        monkeypatch.setattr(direct_tables.DirectTable, "is_supported", False)
    ids = spark.createDataFrame([["u3"], ["u4"], ["1"], ["02"]], "id string")
    expected = sorted(row for row in table_store.read_table("interactions").collect() if row.user not in ("u3", "u4"))

    with pin_session_settings(spark, "UTC"):
        assert table_store.purge_ids("interactions", ids) == 8 + 8 + 4
        assert table_store.purge_ids("friends", ids) == sum(item % 7 == 1 or item % 3 == 1 for item in range(60))
    assert sorted(table_store.read_table("interactions").collect()) == expected
    paths = Path(table_store.get_path("interactions")).glob("release_id=*/*.parquet")
    assert sum(pq.read_metadata(path).num_rows for path in paths) == len(expected)
    if is_direct:
        pairs = table_store.read_table("interactions", "a").select("*"), table_store.read_table("interactions", "a")
        assert get_source(pairs[1]).is_partitioned_by_id and collect_blocks(pairs[0], 2) == collect_blocks(pairs[1], 2)


def test_vacuum_counts_retention_from_the_removal_of_a_file(table_store, pair_rows):
    table_path = Path(table_store.get_path("interactions"))

    def list_files():
        return set(table_path.glob("release_id=*/*.parquet"))

    table_store.replace_release_rows("interactions", "kept", pair_rows)
    live_files = list_files()
    table_store.replace_release_rows("interactions", "dropped", pair_rows)
    old_orphan, new_orphan = (table_path / f"release_id=kept/{name}.parquet" for name in ("old", "new"))
    old_orphan.touch()
    for path in list_files():
        os.utime(path, (time.time() - 30 * 86400,) * 2)
    new_orphan.touch()
    table_store.replace_release_rows("interactions", "dropped", pair_rows.limit(0))
    DeltaTable(table_path).create_checkpoint()
    all_files = list_files()

    table_store.vacuum_table("interactions", 24)
    assert list_files() == all_files - {old_orphan}
    table_store.vacuum_table("interactions", 0)
    assert list_files() == live_files and not (table_path / "release_id=dropped").exists()
    assert read_through_delta(table_store, "kept") == sorted(pair_rows.collect())
