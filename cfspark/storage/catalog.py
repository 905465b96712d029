"""Views in a Spark catalog that always show the live release."""

from cfspark.filesystem import to_uri
from cfspark.schemas.tables import TABLES
from cfspark.storage.table_store import TableStore


def create_live_views(store: TableStore, schema: str) -> None:
    """Create or replace one view in `schema` for each exported table.

    A view reads the `live` table when it is queried, so a publish or a rollback changes all views at once.

    Args:
        store: A root with a live release.
        schema: A schema name, optionally after a catalog name and a dot. It is created if it does not exist.
    """
    quoted_schema = ".".join("`" + name.replace("`", "``") + "`" for name in schema.split("."))
    live_id = f"(SELECT release_id FROM delta.`{to_uri(store.get_path('live'))}`)"
    store.spark.sql(f"CREATE SCHEMA IF NOT EXISTS {quoted_schema}")
    for table, spec in TABLES.items():
        if spec.exported and store.has_table(table):
            query = f"SELECT * FROM delta.`{to_uri(store.get_path(table))}` WHERE release_id = {live_id}"
            store.spark.sql(f"CREATE OR REPLACE VIEW {quoted_schema}.{table} AS {query}")
