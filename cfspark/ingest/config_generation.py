"""A first config, inferred from a sample of the events."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import tomli_w
from pyspark.sql import SparkSession

from cfspark.config import Config, Source
from cfspark.data.feedback import is_negative_type
from cfspark.errors import InputError
from cfspark.ingest.column_detection import ID_ROLES, AmbiguousColumnError, match_fallback_id, normalise_name
from cfspark.ingest.csv_layout import MissingHeaderError, Record
from cfspark.ingest.id_validation import is_item_row_key, validate_item_column
from cfspark.ingest.listing import FileInfo, list_files
from cfspark.ingest.profiling import has_rating_column, profile_source
from cfspark.ingest.raw_rows import RawRows, read_raw_rows

MAX_FILE_COUNT, MAX_TYPE_COUNT, MAX_EXAMPLE_LENGTH = 64, 20, 40
BASKET_NAMES = "orderid", "ordernumber", "orderno", "order", "invoiceno", "invoice", "basketid", "transactionid", "name"
TITLE_NAMES = "track", "song"
OPTIONAL_ROLE_COMMENTS = {
    "value": "counts or quantities; without it each row counts 1",
    "time": "ISO 8601, an epoch number or a date such as 25/03/2024",
    "type": "the event type",
    "event_id": "drops repeated deliveries of one event",
    "basket": "the order id, if an order states its user and time on one line only",
}
TEMPLATE = """{root}  # the directory of the tables

[[sources]]
{source}

# Names for `show` and `report`, and which items are in stock.
# [items]
# path = "items.csv"
# available = "in_stock"

[events]
{kind_prefix}kind = "ratings"      # values are star ratings, not counts
# window_days = 365     # train on this many days
# half_life_days = 90   # decay of old events
{weights}
[lists]
n = 10
# exclude = {{ "*" = 30 }}  # exclude only the items seen in the last 30 days
"""


def generate_config(spark: SparkSession, config: Config) -> str:
    """Return a commented TOML config for the first source of `config`, with its columns named.

    Raises:
        InputError: If there is no source, it is empty, or its columns or date order need a setting.
    """
    if not config.sources:
        raise InputError("Give a PATH to the events.")
    files = list_files(spark, config.sources[0])
    files = files[:: math.ceil(len(files) / MAX_FILE_COUNT) or 1]
    source, raw_rows = _infer_source(spark, config.sources[0], files)
    validate_item_column(raw_rows, raw_rows, source.location)
    profile_source(raw_rows, source, {}, values_are_ratings=True)  # raises if the date order is ambiguous
    is_rating = any(has_rating_column(raw) for raw in raw_rows)
    return TEMPLATE.format(
        root=_format_setting("root", config.root),
        source=_format_source(source, raw_rows),
        kind_prefix="" if is_rating else "# ",
        weights=_format_weights(raw_rows),
    )


def guess_column_names(records: Sequence[Record]) -> tuple[str, ...] | None:
    """Name the columns of a file without a header as user, item, then value and time; None if they do not fit."""
    records = [record for record in records if any(record)]
    if len({len(record) for record in records}) != 1 or not 2 <= len(records[0]) <= 4:
        return None
    names = ["user", "item"]
    for values in list(zip(*records, strict=True))[2:]:
        if all(re.fullmatch(r"\d{8,}(\.\d+)?|\d+[-/.]\w+[-/.]\d+.*", value) for value in values):
            names.append("time")
        elif all(re.fullmatch(r"-?\d+(\.\d+)?", value) for value in values):
            names.append("value")
        else:
            return None
    # With two columns, only digits distinguish the first record from an unrecognised header.
    if len(names) == 2 and not all(re.search(r"\d", value) for value in records[0]):
        return None
    return tuple(names) if len(set(names)) == len(names) else None


def _infer_source(spark: SparkSession, source: Source, files: Sequence[FileInfo]) -> tuple[Source, list[RawRows]]:
    """Add one missing setting at a time to `source`, until it reads `files` correctly."""
    try:
        raw_rows = read_raw_rows(spark, source, files, use_fallback=True)
    except MissingHeaderError as error:
        if not (columns := guess_column_names(error.records)):
            raise
        return _infer_source(spark, source.copy_with(columns=columns), files)
    except AmbiguousColumnError as error:
        # A title is unique only within its artist.
        candidates = sorted(error.candidates, key=normalise_name)
        names = [normalise_name(candidate) for candidate in candidates]
        if error.role != "item" or source.item or names not in [["artist", title] for title in TITLE_NAMES]:
            raise
        return _infer_source(spark, source.copy_with(item=tuple(candidates)), files)
    if not raw_rows:
        raise InputError(f"{source.location} is empty.")
    if source.item is None and (item := _find_product_column(raw_rows)):
        return _infer_source(spark, source.copy_with(item=item), files)
    if source.basket is None and (basket := _find_basket_column(spark, source, files, raw_rows[0])):
        return _infer_source(spark, source.copy_with(basket=basket), files)
    return source, raw_rows


def _find_product_column(raw_rows: Sequence[RawRows]) -> str | None:
    """Return another recognised item column if the chosen one is a row key."""
    if not is_item_row_key(raw_rows, raw_rows):
        return None
    raw = next(raw for raw in raw_rows if "item" in raw.mapping)
    matches = match_fallback_id("item", [name for name in raw.column_names if name not in raw.mapping["item"]])
    return matches[0] if len(matches) == 1 else None


def _find_basket_column(spark: SparkSession, source: Source, files: Sequence[FileInfo], raw: RawRows) -> str | None:
    """Return an order id column that supplies a user for some of the rows that have none."""
    if all(raw.sample.get("user", ())):
        return None
    names = {normalise_name(name): name for name in raw.column_names}
    for name in (names[candidate] for candidate in BASKET_NAMES if candidate in names):
        sample = read_raw_rows(spark, source.copy_with(basket=name), files, use_fallback=True)[0].sample
        lines = {
            (basket, user or None) for basket, user in zip(sample["basket"], sample["user"], strict=True) if basket
        }
        user_counts = Counter(basket for basket, user in lines if user)
        if set(user_counts.values()) == {1} and any(user is None and basket in user_counts for basket, user in lines):
            return name
    return None


def _format_setting(key: str, value: str | tuple[str, ...]) -> str:
    if isinstance(value, str):
        return tomli_w.dumps({key: value}).strip()
    return f"{key} = [{', '.join(_format_setting(key, part).removeprefix(f'{key} = ') for part in value)}]"


def _format_source(source: Source, raw_rows: Sequence[RawRows]) -> str:
    lines, roles = [], {role for raw in raw_rows for role in raw.mapping}
    if source.columns:
        lines.append(f"{_format_setting('columns', source.columns)}  # the files have no header; check this order")
    for role in ("user", "item", *OPTIONAL_ROLE_COMMENTS):
        present = [raw for raw in raw_rows if role in raw.mapping]
        if len({raw.mapping[role] for raw in present}) == 1 and (len(present) == len(raw_rows) or role in ID_ROLES):
            names = present[0].mapping[role]
            example = ascii(next(filter(None, present[0].sample[role]), ""))[:MAX_EXAMPLE_LENGTH]
            lines.append(f"{_format_setting(role, names if len(names) > 1 else names[0])}  # such as {example}")
        elif present and getattr(source, role):
            lines.append(_format_setting(role, getattr(source, role)))
        elif not present and getattr(source, role) is None:
            lines.append(f'# {role} = "..."  # {OPTIONAL_ROLE_COMMENTS[role]}')
    other_settings = source.model_dump(exclude_unset=True, exclude_none=True, exclude={"columns", *roles})
    return "\n".join([tomli_w.dumps(other_settings).strip(), *lines])


def _format_weights(raw_rows: Sequence[RawRows]) -> str:
    names = {text.strip().lower() for raw in raw_rows for text in raw.sample.get("type", ()) if text and text.strip()}
    if not names:
        return ""
    lines = ["", "[events.weights]  # increase those that show more intent"]
    for name in sorted(names)[:MAX_TYPE_COUNT]:
        if is_negative_type(name):
            lines.append(f"# {tomli_w.dumps({name: -1}).strip()}  # negative feedback subtracts by default")
        else:
            lines.append(tomli_w.dumps({name: 1}).strip())
    return "\n".join(lines) + "\n"
