"""Erasure of users from every table. Erased users are stored only as keyed digests, which keep them out later."""

import hashlib
import os
import secrets
import time
from datetime import UTC, datetime
from functools import reduce
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cfspark.engine.base import MessageType
from cfspark.engine.frames import iterate_payloads, to_dataframe
from cfspark.engine.partitioning import partition_by_id
from cfspark.errors import InputError
from cfspark.schemas.operations import ErasureKey, PurgeRecord
from cfspark.schemas.tables import TABLES
from cfspark.storage.decimal_ids import read_former_suffixes, strip_zero_decimals
from cfspark.storage.small_frames import create_small_frame
from cfspark.storage.table_store import TableStore

KEY_VARIABLE = "CFSPARK_ERASURE_KEY"
REMAINING_DATA = (
    "A keyed digest of each id, permanently, to keep the user out.",
    "Their contribution to other vectors, neighbours, popularity and the ranker, until the existing releases are "
    "dropped, and to the file checksums in ledger/.",
    "The names of source files, in ledger/ and the `file` columns, even if a name contains an id.",
    "An id that an accepted row delivered as its item, because it cannot be distinguished from an item id.",
    "Source files, exports, saved models, reports, backups and object-store versions, until you replace them.",
)


def erase_users(store: TableStore, users: DataFrame) -> dict[str, Any]:
    """Delete users from every table and release, and keep them out of later loads. The caller holds the lease.

    Args:
        store: The root.
        users: Distinct normalised ids, in the string column `user`.

    Returns:
        The receipt: the user counts, the rows removed from each table, and what remains.

    Raises:
        InputError: `users` is empty, or the erasure key is unavailable.
    """
    stored_users = store.read_table("events").select("user").distinct()
    known_users = stored_users.select(strip_zero_decimals(F.col("user")).alias("user"), F.lit(True).alias("is_known"))
    matches = users.join(known_users.distinct(), "user", "left")
    user_count, known_count = matches.select(F.count("*"), F.count("is_known")).collect()[0]
    if not user_count:
        raise InputError("No user id was given. Name the users to erase, or give --file.")
    if not store.has_table("erased"):
        _create_key(store)
    digests = _add_digest(store, users, F.col("user")).select("digest")
    store.remove_record("erasure/purge")
    store.append_rows("erased", digests)
    return {
        "users": user_count,
        "users_without_events": user_count - known_count,
        "rows_removed": _purge_tables(store),
        "finished": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC",
        "remains": REMAINING_DATA,
    }


def finish_pending_erasure(store: TableStore) -> None:
    """Complete an erasure that was interrupted. The caller holds the lease."""
    if store.has_table("erased") and not store.read_record("erasure/purge", PurgeRecord):
        _purge_tables(store)


def mark_erased_rows(store: TableStore, rows: DataFrame, user: Column) -> DataFrame:
    """Return `rows` with the boolean column `erased`, which is true where `user` is the id of an erased user.

    Raises:
        InputError: Users were erased, and the key is unavailable.
    """
    if not store.has_table("erased"):
        return rows.withColumn("erased", F.lit(False))
    marked = rows.withColumn("erased", F.lit(False))
    for suffix in ("", *read_former_suffixes(store)):
        digests = store.read_table("erased").distinct().withColumn("_is_match", F.lit(True))
        joined = _add_digest(store, marked, F.concat(user.cast("string"), F.lit(suffix))).join(
            digests, "digest", "left"
        )
        marked = joined.select(*rows.columns, (F.col("erased") | F.col("_is_match").isNotNull()).alias("erased"))
    return marked


def compute_key_digest(key: str) -> str:
    """Return the stored value by which an erasure key is verified. It must never change."""
    return hashlib.sha256(f"check {key}".encode()).hexdigest()


def _create_key(store: TableStore) -> None:
    environment_key = os.environ.get(KEY_VARIABLE)
    key = environment_key or secrets.token_hex(32)
    record = ErasureKey(key=None if environment_key else key, key_digest=compute_key_digest(key))
    store.file_system.create_exclusive(store.get_path("erasure/key.json"), record.model_dump_json(), private=True)


def _read_key(store: TableStore) -> str:
    record = store.read_record("erasure/key", ErasureKey)
    if not record:
        raise InputError(f"Users were erased from this root, but {store.get_path('erasure/key.json')} is missing.")
    key = record.key or os.environ.get(KEY_VARIABLE, "")
    if compute_key_digest(key) != record.key_digest:
        raise InputError(f"Users were erased from this root with a key that is not in {KEY_VARIABLE}. Set it.")
    return key


def _add_digest(store: TableStore, rows: DataFrame, user: Column) -> DataFrame:
    """The digest must never change. The key is joined as data, because a literal would appear in query plans."""
    key = create_small_frame(store.spark, [[_read_key(store)]], "_key string")
    return rows.crossJoin(key).withColumn("digest", F.sha2(F.concat("_key", user.cast("string")), 256)).drop("_key")


def _purge_tables(store: TableStore) -> dict[str, int]:
    """Delete the erased users' rows and every file that held them. Returns the deleted row count of each table."""
    start_time = time.time()
    store.file_system.make_private(store.get_path("erasure/key.json"))
    store.remove_directory("scratch")
    tables = []
    for table, spec in TABLES.items():
        if spec.user_columns and store.has_table(table):
            tables.append(table)
        elif spec.user_columns:
            store.remove_directory(table)  # the files of a first write that was killed
    # Shuffle files keep the ids while the tables change. A cached DataFrame would be recomputed after each merge.
    messages = partition_by_id(erased_ids := _find_erased_ids(store, tables), MessageType.IDS, 1)
    try:
        erased_ids = to_dataframe(messages, iterate_payloads, erased_ids.schema)
        erased_ids.count()
        row_counts = store.map_tables(tables, lambda table: store.purge_ids(table, erased_ids))
    finally:
        messages.unpersist()
    store.write_record("erasure/purge", PurgeRecord(start_time=start_time, finish_time=time.time()))
    return row_counts


def _find_erased_ids(store: TableStore, tables: list[str]) -> DataFrame:
    """Return the ids of the erased users as `tables` spell them, in the string column `id`."""
    columns = (store.read_table(table).select(name) for table in tables for name in TABLES[table].user_columns)
    ids = reduce(DataFrame.union, (rows.distinct().select(rows[0].cast("string").alias("id")) for rows in columns))
    return mark_erased_rows(store, ids.distinct(), strip_zero_decimals(F.col("id"))).where("erased").select("id")
