"""Migration of format 1 roots, which stored whole decimals as ids like `13.0000000000` instead of `13`."""

from pyspark.sql import Column
from pyspark.sql import functions as F

from cfspark.schemas.operations import FormerIdSuffixes
from cfspark.storage.table_store import TableStore

WHOLE_DECIMAL = r"^(-?\d+)(\.0+)$"
RECORD_NAME = "erasure/former_id_suffixes"


def migrate_decimal_ids(store: TableStore) -> None:
    """Rewrite such ids in `events`, and record their suffixes, since earlier erasures hashed the old spelling.

    It can be repeated. The caller holds the lease.
    """
    events = store.read_table("events")
    columns = [name for name, data_type in events.select("user", "item").dtypes if data_type == "string"]
    if not columns:
        return
    suffix_rows = events.select(*(F.regexp_extract(name, WHOLE_DECIMAL, 2).alias(name) for name in columns))
    rows = suffix_rows.distinct().collect()
    if any(suffix for row in rows for suffix in row):
        suffixes = {row["user"] for row in rows if "user" in columns} - {""} | set(read_former_suffixes(store))
        store.write_record(RECORD_NAME, FormerIdSuffixes(suffixes=sorted(suffixes)))
        store.open_for_update("events").update(set={name: strip_zero_decimals(F.col(name)) for name in columns})


def read_former_suffixes(store: TableStore) -> list[str]:
    """Return the suffixes that `migrate_decimal_ids` removed from user ids."""
    record = store.read_record(RECORD_NAME, FormerIdSuffixes)
    return record.suffixes if record else []


def strip_zero_decimals(ids: Column) -> Column:
    """Return stored `ids` as text in today's spelling."""
    return F.regexp_replace(ids.cast("string"), WHOLE_DECIMAL, "$1")
