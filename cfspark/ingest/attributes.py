"""Parsing and validation that the item, user and friend files share."""

import logging

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config.sources import Items, Table, Users
from cfspark.errors import InputError
from cfspark.ingest.ids import normalise_id
from cfspark.ingest.raw_rows import RawRows
from cfspark.ingest.scan import OPEN_QUOTE
from cfspark.schemas.ids import LIST_SEPARATORS

log = logging.getLogger(__name__)

WORD_SEPARATORS = r"[^\p{L}\p{M}\p{N}]+"


def get_text(raw: RawRows, role: str) -> Column:
    """Return the trimmed text of `role`, or null if it is blank or `raw` lacks it."""
    column = F.col(role) if role in raw.mapping else F.lit(None)
    return F.nullif(F.trim(column.cast("string")), F.lit(""))


def list_missing_labels(settings: Table) -> list[str]:
    """Return the strings that denote a missing market or date. `NA` is a market: Namibia, or North America."""
    return ["", *(value for value in settings.null_values if value != "NA")]


def split_labels(raw: RawRows, role: str, separator_pattern: str) -> Column:
    """Return the array or the delimited text of `role` as an array of trimmed strings, without nulls."""
    if isinstance(raw.types.get(role), T.ArrayType):
        labels = F.col(role).cast("array<string>")
    else:
        labels = F.split(get_text(raw, role), separator_pattern)
    trimmed = F.transform(F.array_compact(labels), lambda label: F.btrim(label, F.lit(" \t\r\n")))
    return F.coalesce(trimmed, F.array())


def parse_attributes(raw: RawRows, settings: Items | Users) -> Column:
    """Return an array of `COLUMN=label` for the lower-case labels of `settings.attributes`. A name has its words."""

    def parse_column(role: str, column_name: str) -> Column:
        is_name = role in raw.mapping and raw.mapping[role] == raw.mapping.get("name")
        labels = split_labels(raw, role, WORD_SEPARATORS if is_name else LIST_SEPARATORS)
        labels = F.array_except(labels, F.lit(list_missing_labels(settings)))
        return F.array_compact(
            F.transform(labels, lambda label: F.concat(F.lit(f"{column_name}="), F.lower(normalise_id(label))))
        )

    columns = (parse_column(f"attribute_{index}", name) for index, name in enumerate(settings.attributes))
    return F.concat(F.array().cast("array<string>"), *columns)


def merge_attributes() -> Column:
    """Aggregate the column `attributes` to its distinct elements."""
    return F.array_distinct(F.flatten(F.collect_list("attributes")))


def build_structure_error(settings: Table, section: str, *texts: Column) -> Column:
    """Return a message for a row that has an unclosed quote, or undecodable bytes in one of `texts`.

    The result is a `when` expression, to which the caller may add cases. `section` is the config key of `settings`.
    """
    quote_message = f'a quote is never closed. If quotes are ordinary text, set {section}.quote = "".'
    encoding_message = f"its text is not valid {settings.encoding}. Set {section}.encoding."
    error = F.when(F.col("parse_error") == OPEN_QUOTE, quote_message)
    return error.when(F.concat_ws("", *texts).contains("\ufffd"), encoding_message)


def validate_rows(rows: DataFrame, id_column: str, location: str) -> None:
    """Raise InputError if one of `rows` has an `error`, or none has an id. Log the number of rows without an id."""
    row_count, id_count, error = rows.select(F.count("*"), F.count(id_column), F.min("error")).collect()[0]
    if error:
        raise InputError(f"{location}: {error}")
    if not id_count:
        id_type = rows.schema[id_column].dataType.simpleString()
        raise InputError(f"{location}: no {id_column} has an id of the events' type, {id_type}.")
    if id_count < row_count:
        log.warning("%s: skipping %d of %d rows, which have no usable id.", location, row_count - id_count, row_count)
