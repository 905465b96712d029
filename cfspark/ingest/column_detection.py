"""The column for each role (user, item, value and so on): the configured one, or else one recognised by name."""

import difflib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from cfspark.config.sources import Friends, Items, Source, Table, Users
from cfspark.errors import InputError
from cfspark.ingest.partitions import TIME_KEY

type ColumnSetting = str | tuple[str, ...] | None
type ColumnMapping = dict[str, tuple[str, ...]]


def _add_id_suffix(nouns: str) -> list[str]:
    return [noun + suffix for noun in nouns.split() for suffix in ("id", "")]


_USER_NAMES = _add_id_suffix("user customer listener household visitor member client")
_FALLBACK_USER_NAMES = [
    *["userpseudoid", "distinctid", "anonymousid", "accountid", "shopperid", "buyerid", "reviewerid", "username"],
    *["customeremail", "email"],
]
_ITEM_NAMES = [*_add_id_suffix("item product track song movie game book article artist"), "sku", "stockcode"]
_FALLBACK_ITEM_NAMES = [
    *["lineitemsku", "productsku", "variantsku", "productcode", "itemcode", "variantid", "videoid", "contentid"],
    *["trackuri", "asin", "isbn", "upc", "ean", "itemids", "productids", "trackids", "skus", "items", "products"],
]
DEFAULT_COLUMN_NAMES = {
    "user": _USER_NAMES,
    "item": _ITEM_NAMES,
    "value": ["value", "quantity", "qty", "count", "plays", "playcount", "weight", "rating", "hours"],
    "time": [
        *["time", "timestamp", "ts", "date", "datetime", "eventtime", "createdat", "playedat", "orderedat"],
        *["orderdate", "invoicedate", "transactiontimestamp"],
    ],
    "type": ["type", "eventtype", "event", "action"],
    "event_id": ["eventid"],
    "id": ["id", *_ITEM_NAMES],
    "user_id": ["id", *_USER_NAMES],
    "friend": ["friendid", "friend", "friends", "friendids"],
    "market": ["market", "country", "region"],
    "name": ["name", "title", "description", *(f"{noun}name" for noun in _ITEM_NAMES)],
}
# In order of preference. They apply to an id role that has no default name, and to the other roles only in `init` or
# when the item is in an array or has a fallback name, so that they never change how a simpler file is read.
FALLBACK_COLUMN_NAMES = {
    "user": _FALLBACK_USER_NAMES,
    "item": _FALLBACK_ITEM_NAMES,
    "value": ["lineitemquantity", "itemquantity", "productquantity", "starrating", "stars"],
    "time": ["eventtimestamp", "occurredat", "viewedat", "purchasedat", "ratedat", "eventdate"],
    "type": ["eventname", "interactiontype", "interaction", "feedback"],
    "id": _FALLBACK_ITEM_NAMES,
    "user_id": _FALLBACK_USER_NAMES,
    "friend": ["frienduserid", "followedid", "followeeid", "contactid"],
}
ID_ROLES = "user", "item", "friend", "id", "user_id"  # the last two are the keys of the item file and the user file


class AmbiguousColumnError(InputError):
    """Several columns, `candidates`, match one `role`."""

    def __init__(self, message: str, role: str, candidates: Sequence[str]) -> None:
        super().__init__(message)
        self.role, self.candidates = role, candidates


@dataclass(frozen=True)
class Resolution:
    """The columns of each role that is present, and a message for each required or configured one that is not."""

    mapping: ColumnMapping = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)


def get_configured_columns(table: Table) -> dict[str, ColumnSetting]:
    """Return the setting of each enabled role, id roles first. None means that the column is recognised by name."""
    settings: dict[str, ColumnSetting]
    if isinstance(table, Source):
        settings = {role: getattr(table, role) for role in ("user", "item", "value", "time", "type", "event_id")}
        settings["basket"] = table.basket or ""
    elif isinstance(table, Users):
        settings = {"user_id": table.id, "market": table.market}
    elif isinstance(table, Friends):
        settings = {"user": table.user, "friend": table.friend}
    else:
        assert isinstance(table, Items)
        settings = {"id": table.id, "name": table.name}
        settings |= {role: getattr(table, role) or "" for role in ("available", "group", "markets", "released")}
    if isinstance(table, Items | Users):
        settings |= {f"attribute_{index}": name for index, name in enumerate(table.attributes)}
    return {role: setting or None for role, setting in settings.items() if setting != "" or role in ID_ROLES}


def match_id_roles(table: Table, names: Sequence[str], use_fallback: bool) -> list[bool]:
    """Return, for each id role of `table`, whether `names` has a column for it."""
    results = []
    for role, setting in get_configured_columns(table).items():
        if role not in ID_ROLES:
            break
        if setting:
            results.append(all(_match_configured_name(part, names) for part in _split_setting(role, setting, names)))
        else:
            results.append(bool(_match_default_names(role, names) or use_fallback and match_fallback_id(role, names)))
    return results


def resolve_columns(
    table: Table,
    names: Sequence[str],
    partition_keys: Sequence[str],
    path: str,
    array_names: Collection[str] = (),
    use_fallback: bool = False,
) -> Resolution:
    """Assign a file's columns to the roles of `table`.

    Args:
        table: The settings.
        names: The dotted names of the file's columns.
        partition_keys: The keys of its directories. One is used only for a role that no column of the file matches.
        path: The file, for messages.
        array_names: Those of `names` that are inside an array.
        use_fallback: Whether FALLBACK_COLUMN_NAMES apply to every role.

    Raises:
        InputError: If several columns match one role, or the user and the item are the same column.
    """
    settings, resolution = get_configured_columns(table), Resolution()
    mapping, all_names = resolution.mapping, [*names, *partition_keys]
    # An attribute may also be the name, or the market.
    claimed_names = [setting for role, setting in settings.items() if not role.startswith("attribute_")]
    candidates = [name for name in names if name not in claimed_names]
    candidate_keys = [key for key in partition_keys if key not in names and key not in settings.values()]
    for role, setting in settings.items():
        if setting:
            parts = _split_setting(role, setting, all_names)
            prefixes = ["", *_list_prefixes(role, mapping)] if use_fallback and role not in ID_ROLES else [""]
            matches = [_match_setting(part, prefixes, names, partition_keys) for part in parts]
        elif role in ID_ROLES:
            parts = ("",)
            default_matches = _match_default_names(role, candidates) or _match_default_names(role, candidate_keys)
            matches = [default_matches or match_fallback_id(role, candidates)]
            use_fallback |= role != "user" and not default_matches
        else:
            parts = ("",)
            matches = [_match_optional_role(role, candidates, candidate_keys, mapping, use_fallback)]
        for part, columns in zip(parts, matches, strict=True):
            if len(columns) > 1:
                choices = " or ".join(map(repr, columns))
                message = f"{path}: the {role} could be in {choices}. Choose with {format_option(table, role)}"
                hint = ", which also accepts several columns separated by commas" if role in ID_ROLES else ""
                raise AmbiguousColumnError(f"{message}{hint}.", role, columns)
            if not columns and (part or role in ID_ROLES):
                resolution.errors[role] = f"{path}: {_describe_missing_column(table, role, part, all_names)}"
        if all(matches):
            mapping[role] = tuple(columns[0] for columns in matches)
            use_fallback |= role in ID_ROLES and any(name in array_names for name in mapping[role])
    if "user" in mapping and mapping["user"] == mapping.get("item"):
        raise InputError(f"{path}: the user and the item cannot both be {', '.join(map(repr, mapping['user']))}.")
    return resolution


def normalise_name(name: str) -> str:
    """Return `name` in lower case, without spaces, underscores and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def _split_setting(role: str, setting: str | tuple[str, ...], names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(setting, tuple):
        return setting
    if role not in ID_ROLES or setting in names:
        return (setting,)
    return tuple(part.strip() for part in setting.split(",") if part.strip()) or (setting,)


def _match_setting(
    name: str, prefixes: Sequence[str], names: Sequence[str], partition_keys: Sequence[str]
) -> list[str]:
    for prefix in prefixes:
        if matches := _match_configured_name(prefix + name, names):
            return matches
    return _match_configured_name(name, partition_keys)


def _match_configured_name(configured_name: str, names: Sequence[str]) -> list[str]:
    if configured_name in names:
        return [name for name in names if name == configured_name]
    return [name for name in names if normalise_name(name) == normalise_name(configured_name)]


def _match_default_names(role: str, names: Sequence[str]) -> list[str]:
    matches = [name for name in names if normalise_name(name) in DEFAULT_COLUMN_NAMES[role]]
    # Prefer `id` to `artist`, and `track_id` to `track`: the other column is an attribute or a name.
    plain_ids = [name for name in matches if normalise_name(name) == "id"]
    return plain_ids or [name for name in matches if normalise_name(name).endswith("id")] or matches


def match_fallback_id(role: str, names: Sequence[str]) -> list[str]:
    """Match a fallback name, or any known name at the end of a nested one: `items.sku`, `order.products.id`."""
    spellings = {}
    for name in names:
        *parents, leaf = map(normalise_name, name.split("."))
        spellings[name] = {leaf, parents[-1].removesuffix("s") + leaf} if parents else {leaf}
    for expected in (*DEFAULT_COLUMN_NAMES[role], *FALLBACK_COLUMN_NAMES[role]):
        if matches := [name for name in names if expected in spellings[name]]:
            return matches
    return []


def _match_optional_role(
    role: str, names: Sequence[str], partition_keys: Sequence[str], mapping: ColumnMapping, use_fallback: bool
) -> list[str]:
    has_directory_time = role == "time" and TIME_KEY in partition_keys
    prefixes = _list_prefixes(role, mapping) if use_fallback else [""]
    for prefix in prefixes:
        local_names = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        matches = _match_default_names(role, local_names)
        if use_fallback or has_directory_time:
            for expected in FALLBACK_COLUMN_NAMES.get(role, ()):
                matches = matches or _match_configured_name(expected, local_names)
        if matches:
            return [prefix + name for name in matches]
    return [TIME_KEY] if has_directory_time else _match_default_names(role, partition_keys)


def _list_prefixes(role: str, mapping: ColumnMapping) -> list[str]:
    """List the structs to search, innermost first: those around the item for a value, and around all ids otherwise."""
    id_roles = ["item"] if role == "value" else ID_ROLES
    id_names = [name for id_role in id_roles for name in mapping.get(id_role, ())]
    prefixes = [name[: match.end()] for name in id_names[:1] for match in re.finditer(r"\.", name)]
    return [prefix for prefix in reversed(prefixes) if all(name.startswith(prefix) for name in id_names)] + [""]


def format_option(table: Table, role: str) -> str:
    """Return the command-line option or the config key that sets `role` in `table`."""
    key = "attributes" if role.startswith("attribute_") else role
    if isinstance(table, Users):
        return "users.id" if role == "user_id" else f"users.{key}"
    if isinstance(table, Items | Friends):
        return f"{type(table).__name__.lower()}.{key}"
    return f"--{role}" if role in ("user", "item", "value", "time") else f"sources.{role}"


def _describe_missing_column(table: Table, role: str, configured_name: str, names: Sequence[str]) -> str:
    option, name_list = format_option(table, role), ", ".join(map(repr, names[:30]))
    if not configured_name:
        return f"no column among {name_list} has a recognised name for the {role}. Name one with {option}."
    suggestions = difflib.get_close_matches(configured_name, names, 1)
    hint = f"Did you mean {suggestions[0]!r}?" if suggestions else f"Name one with {option}."
    return f"there is no column {configured_name!r} among {name_list}. {hint}"
