"""The user file as (user, market, attributes), and the friend file as (user, friend)."""

from collections.abc import Sequence
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config.sources import Friends, Users
from cfspark.errors import InputError
from cfspark.ingest.attributes import (
    build_structure_error,
    get_text,
    list_missing_labels,
    merge_attributes,
    parse_attributes,
    validate_rows,
)
from cfspark.ingest.ids import format_id
from cfspark.ingest.listing import FileInfo
from cfspark.ingest.raw_rows import RawRows, read_raw_rows


def read_users(
    spark: SparkSession, settings: Users, files: Sequence[FileInfo], id_type: T.DataType, needs_markets: bool = True
) -> DataFrame:
    """Read the users' markets and attributes, and log the number of rows that have no usable id.

    Args:
        spark: The session.
        settings: The `users` section.
        files: The files of `settings`.
        id_type: The type of the events' user ids.
        needs_markets: Whether the markets are used. Otherwise `market` is null.

    Returns:
        One row for each user.

    Raises:
        InputError: If the files cannot be read, have no markets or no id of `id_type`, or give a user two markets.
    """
    raw_rows = read_raw_rows(spark, settings if needs_markets else settings.copy_with(market=""), files)
    if not raw_rows:
        raise InputError(f"{settings.location} contains no users.")
    if needs_markets and not any("market" in raw.mapping for raw in raw_rows):
        raise InputError(f"{settings.location} has no users with a market column. Name one with users.market.")
    rows = reduce(DataFrame.union, (_parse_users(raw, settings, id_type) for raw in raw_rows))
    validate_rows(rows, "user", settings.location)
    market_ranges = F.min("market").alias("market"), F.max("market").alias("other_market")
    users = rows.dropna(subset="user").groupBy("user").agg(*market_ranges, merge_attributes().alias("attributes"))
    if conflict := users.where(F.col("market") != F.col("other_market")).first():
        raise InputError(
            f"{settings.location}: user {conflict['user']!r} has two markets, {conflict['market']!r} and "
            f"{conflict['other_market']!r}."
        )
    return users.select("user", "market", "attributes")


def read_friends(spark: SparkSession, settings: Friends, files: Sequence[FileInfo], id_type: T.DataType) -> DataFrame:
    """Read the friendships, and log the number of rows that lack a usable id. The arguments are as for `read_users`.

    Raises:
        InputError: If the files cannot be read, or have no row with two ids of `id_type`.
    """
    raw_rows = read_raw_rows(spark, settings, files)
    if not raw_rows:
        raise InputError(f"{settings.location} contains no friendships.")
    rows = reduce(DataFrame.union, (_parse_friends(raw, settings, id_type) for raw in raw_rows))
    validate_rows(rows, "friend", settings.location)
    return rows.select("user", "friend").dropna()


def _parse_friends(raw: RawRows, settings: Friends, id_type: T.DataType) -> DataFrame:
    user, friend = (format_id(F.col(role), raw.types[role], settings.null_values) for role in ("user", "friend"))
    return raw.rows.select(
        user.try_cast(id_type).alias("user"),
        F.when(user.try_cast(id_type).isNotNull(), friend.try_cast(id_type)).alias("friend"),
        build_structure_error(settings, "friends", user, friend).alias("error"),
    )


def _parse_users(raw: RawRows, settings: Users, id_type: T.DataType) -> DataFrame:
    user, market = format_id(F.col("user_id"), raw.types["user_id"], settings.null_values), get_text(raw, "market")
    return raw.rows.select(
        user.try_cast(id_type).alias("user"),
        F.when(~market.isin(list_missing_labels(settings)), market).alias("market"),
        parse_attributes(raw, settings).alias("attributes"),
        build_structure_error(settings, "users", user, market).alias("error"),
    )
