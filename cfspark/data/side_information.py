"""What is known about items and users besides their events, as the rows that training takes."""

from functools import partial, reduce
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.errors import InputError
from cfspark.schemas.releases import IdCounts


class SideInformation(NamedTuple):
    """Optional inputs of training. A table without `attributes` adds nothing to it.

    Attributes:
        items: One row of (item[, attributes]) for each item, where `attributes` is an array of strings.
        users: Rows of (user[, attributes]).
        friends: Rows of (user, friend). Either order denotes the same friendship.
    """

    items: DataFrame | None = None
    users: DataFrame | None = None
    friends: DataFrame | None = None

    @property
    def affects_training(self) -> bool:
        return has_attributes(self.items) or has_attributes(self.users) or self.friends is not None


def has_attributes(rows: DataFrame | None) -> bool:
    """Return whether `rows` is a DataFrame with the column `attributes`."""
    return rows is not None and "attributes" in rows.columns


def explode_attributes(rows: DataFrame, id_column: str, id_type: T.DataType) -> DataFrame:
    """Return (attribute, `id_column`) for each distinct, non-empty element of the `attributes` of `rows`.

    Raises:
        InputError: If a column is missing, or `attributes` is not an array.
    """
    attribute = F.explode(F.array_distinct("attributes")).alias("attribute")
    return select_attributes(rows, id_column, id_type).select(attribute, id_column).where("attribute != ''")


def select_attributes(rows: DataFrame, id_column: str, id_type: T.DataType) -> DataFrame:
    """Return (`id_column`, attributes) for the rows that have both. It raises like `explode_attributes`."""
    _validate_columns(rows, f"{id_column}s", id_column, "attributes")
    if not isinstance(data_type := rows.schema["attributes"].dataType, T.ArrayType):
        raise InputError(f"The `attributes` of the {id_column}s must be an array, not {data_type.simpleString()}.")
    ids = F.col(id_column).try_cast(id_type).alias(id_column)
    return rows.select(ids, F.col("attributes").cast("array<string>")).dropna()


def build_links(side: SideInformation, id_type: T.DataType) -> DataFrame | None:
    """Return the (user, friend, attributes) rows that `factorisation.links` takes, or None if `side` has no links.

    Raises:
        InputError: If a column is missing.
    """
    parts = []
    if side.friends is not None:
        _validate_columns(side.friends, "friends", "user", "friend")
        user, friend = (F.col(name).try_cast(id_type) for name in ("user", "friend"))
        directions = (F.struct(a.alias("user"), b.alias("friend")) for a, b in ((user, friend), (friend, user)))
        parts.append(side.friends.where(user != friend).select(F.inline(F.array(*directions))))
    if side.users is not None and has_attributes(side.users):
        parts.append(select_attributes(side.users, "user", id_type))
    if not parts:
        return None
    links = reduce(partial(DataFrame.unionByName, allowMissingColumns=True), parts)
    columns = {"user": id_type, "friend": id_type, "attributes": T.ArrayType(T.StringType())}
    return links.select(
        *(F.col(name) if name in links.columns else F.lit(None).cast(columns[name]).alias(name) for name in columns)
    )


def count_ids(side: SideInformation, interactions: DataFrame) -> dict[str, IdCounts]:
    """Count the distinct ids of each table of `side`, and those among them that have no interaction."""
    id_columns = {"items": ["item"], "users": ["user"], "friends": ["user", "friend"]}
    counts = {}
    for name, rows in side._asdict().items():
        if rows is not None:
            ids = rows.select(F.explode(F.array(*id_columns[name])).alias("id"), F.lit(False).alias("is_known"))
            known_ids = interactions.select(id_columns[name][0], F.lit(True))
            flags = F.bool_or("is_known").alias("is_known"), F.bool_and("is_known").alias("is_unlisted")
            listed_ids = ids.union(known_ids).groupBy("id").agg(*flags).where("NOT is_unlisted")
            id_count, unknown_count = listed_ids.select(F.count("*"), F.count_if(~F.col("is_known"))).collect()[0]
            counts[name] = IdCounts(id_count=id_count, unknown_count=unknown_count)
    return counts


def _validate_columns(rows: DataFrame, parameter: str, *names: str) -> None:
    for name in names:
        if name not in rows.columns:
            raise InputError(f"The {parameter} need a column {name!r}; they have {', '.join(rows.columns)}.")
