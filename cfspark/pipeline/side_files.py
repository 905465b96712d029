"""The item, user and friend files of a config, without the erased users."""

import logging
from collections.abc import Mapping

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.data.columns import get_column_type
from cfspark.data.side_information import SideInformation, has_attributes
from cfspark.ingest.items import read_items
from cfspark.ingest.listing import list_files
from cfspark.ingest.users import read_friends, read_users
from cfspark.schemas.releases import IdCounts
from cfspark.storage.erasure import mark_erased_rows
from cfspark.storage.table_store import TableStore

log = logging.getLogger(__name__)


def read_side_files(store: TableStore, config: Config, events: DataFrame) -> SideInformation:
    """Return the configured files, with ids of the types that `events` have, and only the configured `attributes`."""
    items = None
    if settings := config.items:
        items = read_items(store.spark, settings, list_files(store.spark, settings), get_column_type(events, "item"))
        items = items if settings.attributes else items.drop("attributes")
    return read_user_files(store, config, events)._replace(items=items)


def read_user_files(store: TableStore, config: Config, events: DataFrame) -> SideInformation:
    """Like `read_side_files`, without the items."""
    spark, id_type, users, friends = store.spark, get_column_type(events, "user"), None, None
    if config.users:
        users = read_users(spark, config.users, list_files(spark, config.users), id_type, config.has_user_markets)
        users = _drop_erased_users(store, users if config.users.attributes else users.drop("attributes"), "user")
    if config.friends:
        friends = read_friends(spark, config.friends, list_files(spark, config.friends), id_type)
        friends = _drop_erased_users(store, friends, "user", "friend")
    return SideInformation(None, users, friends)


def select_user_tables(side: SideInformation, config: Config) -> dict[str, DataFrame]:
    """Return those of the tables `user_markets`, `user_attributes` and `friends` that `config` fills."""
    tables = {} if side.friends is None else {"friends": side.friends}
    if side.users is not None and config.has_user_markets:
        tables["user_markets"] = side.users.select("user", "market").dropna()
    if side.users is not None and has_attributes(side.users):
        tables["user_attributes"] = side.users.select("user", "attributes")
    return tables


def warn_of_unknown_ids(id_counts: Mapping[str, IdCounts]) -> None:
    """Log each file in which no id has an event, which indicates a wrong column or another kind of id."""
    for table, counts in id_counts.items():
        if counts.unknown_count == counts.id_count:
            log.warning("%s occur in no event. Check its id columns.", counts.describe_unknown_ids(table))


def _drop_erased_users(store: TableStore, rows: DataFrame, *columns: str) -> DataFrame:
    for column in columns:
        rows = mark_erased_rows(store, rows, F.col(column)).where("NOT erased").drop("erased")
    return rows
