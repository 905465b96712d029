"""Settings of the input files and tables."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from cfspark.config.base import ConfigSection, Fraction
from cfspark.filesystem import resolve_location

DEFAULT_NULL_VALUES = (
    "\\N",
    "NULL",
    "Null",
    "null",
    "(null)",
    "<null>",
    "NaN",
    "nan",
    "NA",
    "<NA>",
    "N/A",
    "n/a",
    "#N/A",
    "None",
    "undefined",
    "(not set)",
)


class Table(ConfigSection):
    path: str | None = None
    """A file, directory, glob or Delta table; a local path or a URI."""
    table: str | None = None
    """A catalog table, instead of `path`."""
    format: Literal["csv", "json", "parquet", "delta"] | None = None
    """By default it is detected from each file's extension and content."""
    separator: str | None = Field(default=None, min_length=1, max_length=8)
    """CSV: by default a comma, tab, semicolon, pipe, `::` or Ctrl-A, whichever splits the header."""
    columns: tuple[str, ...] | None = None
    """CSV: column names for files that have no header."""
    quote: str = Field(default='"', max_length=1)
    """CSV: the quote character, or `""` when quotes are ordinary text."""
    encoding: str = Field(default="utf-8", min_length=1)
    """CSV and JSON: any charset that Java supports, such as `windows-1252` or `utf-16`."""
    null_values: tuple[str, ...] = DEFAULT_NULL_VALUES
    """Case-sensitive strings that denote a missing id. An empty string always does."""

    @field_validator("path")
    @classmethod
    def _resolve_path(cls, path: str | None) -> str | None:
        return path and resolve_location(path)

    @model_validator(mode="after")
    def _validate_location(self) -> Self:
        if bool(self.path) == bool(self.table):
            raise ValueError(f"set either `path` or `table` (path = {self.path!r}, table = {self.table!r})")
        return self

    @property
    def location(self) -> str:
        """The table name or the path, for messages."""
        return self.table or self.path or ""


class Source(Table):
    """One source of events. Columns that are not set are recognised by name; `""` means none."""

    user: str | tuple[str, ...] | None = None
    """Column of user ids, or several columns that form one id. A dot selects a nested field."""
    item: str | tuple[str, ...] | None = None
    """Column of item ids, or several columns that form one id. A path through an array yields a row per element."""
    value: str | None = None
    """Column of counts, quantities or ratings. Without one, each row counts 1."""
    time: str | None = None
    """Column of event times."""
    type: str | None = None
    """Column of event types."""
    event_id: str | None = None
    """Column by which repeated deliveries of an event are dropped. Without one, every row counts."""
    basket: str | None = None
    """Column of order ids. A line without a user, time or type takes them from its order's other lines in the file."""
    event_type: str = "event"
    """The type of rows that have no `type` column."""
    time_format: str | None = None
    """A Spark pattern such as `dd/MM/yyyy HH:mm`. Needed when the order of day and month is ambiguous."""
    decimal_comma: bool = False
    """Values are written like `1.234,5`."""
    max_rejected: Fraction = 0.5
    """A larger fraction of rejected rows indicates a format error and stops the run."""
    keep_overwritten: bool = False
    """Each overwrite of a file, a `part-*` directory or a table holds only new events, so earlier events are kept
    unless it repeats them."""


class Items(Table):
    """The catalogue."""

    id: str | tuple[str, ...] | None = None
    """Column of item ids, or several columns that form one id."""
    name: str | None = None
    """Column of names, for `show` and `report`."""
    available: str | None = None
    """Column of true or false. When set, only items that are listed and true are recommended."""
    group: str | None = None
    """Column of artists or categories, for `lists.max_per_group`."""
    attributes: tuple[str, ...] = ()
    """Columns of tags or categories, which are trained with the events. The `name` column counts by its words."""
    markets: str | None = None
    """Column of the markets in which an item may be shown, such as `GB|DE`. An item without any is shown in all."""
    released: str | None = None
    """Column of release dates, for `max_item_age_days`. By default an item's age runs from its first event."""
    time_format: str | None = None
    """A Spark pattern for `released`. Needed when the order of day and month is ambiguous."""


class Users(Table):
    """The market and the attributes of each user."""

    id: str | tuple[str, ...] | None = None
    """Column of user ids, or several columns that form one id."""
    market: str | None = None
    """Column of markets, for `items.markets`. By default `market`, `country` or `region`."""
    attributes: tuple[str, ...] = ()
    """Columns of tags or categories. A user's vector is pulled towards those of the users who share one."""
    default_market: str | None = None
    """The market of users who are not listed. Without it, they get only items that have no markets."""


class Friends(Table):
    """Friendships. A row links two users in both directions."""

    user: str | tuple[str, ...] | None = None
    """Column of user ids, or several columns that form one id."""
    friend: str | tuple[str, ...] | None = None
    """Column of their friends' ids. By default `friend_id`, `friend` or `friends`, which may be an array."""
