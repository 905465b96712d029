"""Settings of the named placements, and their combination with the defaults in `[lists]`."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from cfspark.config.base import (
    MAX_AUDIENCE_SIZE,
    MAX_EXPLORATION_SLOTS,
    MAX_LIST_LENGTH,
    ConfigSection,
    Count,
    Fraction,
    Positive,
)
from cfspark.config.modelling import Lists
from cfspark.errors import InputError

MAIN_PLACEMENT = "lists"  # the name of `[lists]` among the placements
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"  # a name is also a directory of an export
MAX_LISTED_NAMES = 20
COMMON_KEYS = {"kind", "n", "blocked", "blocked_groups", "groups", "max_item_age_days"}
LIST_KEYS = {"max_per_group", "distinct_from", "explore", "popularity_discount"}
NOT_INHERITED_KEYS = {"distinct_from"}
FOR_YOU_INHERITED_KEYS = {"explore", "popularity_discount"}  # other kinds have these only if they set them

type QueryType = Literal["user", "item", "group", "audience"]


class PlacementKind(NamedTuple):
    """What a kind has one list for, and the keys that it accepts besides `COMMON_KEYS`."""

    query_type: QueryType
    keys: set[str]


PLACEMENT_KINDS = {
    "for_you": PlacementKind("user", LIST_KEYS | {"ranking", "blend", "exclude", "explain"}),
    "buy_again": PlacementKind("user", LIST_KEYS | {"event_types", "exclude"}),
    "trending": PlacementKind("group", LIST_KEYS | {"event_types", "half_life_days", "by_group"}),
    "bought_together": PlacementKind("item", LIST_KEYS | {"event_types", "half_life_days"}),
    "similar_items": PlacementKind("item", LIST_KEYS),
    "audience": PlacementKind("audience", {"items", "exclude"}),
}


class Placement(ConfigSection):
    """One named list, in a table `[placements.NAME]`. A key that is not set has the value of `[lists]`."""

    kind: Literal["for_you", "buy_again", "trending", "bought_together", "similar_items", "audience"]
    """What the placement ranks."""
    n: int | None = Field(default=None, ge=1, le=MAX_AUDIENCE_SIZE)
    """Length of each list."""
    blocked: tuple[str, ...] = ()
    """Ids of items to leave out, besides `lists.blocked`."""
    blocked_groups: tuple[str, ...] = ()
    """Groups to leave out, besides `lists.blocked_groups`."""
    groups: tuple[str, ...] | None = None
    """As for `lists`; `[]` allows all groups."""
    max_item_age_days: int | None = Field(default=None, ge=0)
    """As for `lists`; 0 allows any age."""
    max_per_group: int | None = Field(default=None, ge=0)
    """As for `lists`; 0 sets no limit."""
    distinct_from: tuple[str, ...] = ()
    """Names of placements whose items for the same user or item are left out. `lists` names the main lists."""
    explore: int | None = Field(default=None, ge=0, le=MAX_EXPLORATION_SLOTS)
    """As for `lists`, from which only `for_you` inherits it."""
    popularity_discount: Fraction | None = None
    """As for `lists`, from which only `for_you` inherits it."""
    ranking: Literal["auto", "factors"] | None = None
    """`for_you`: as for `lists`. `auto` uses the ranking that was selected for `lists`."""
    blend: Fraction | None = None
    """`for_you`: as for `lists`."""
    explain: int | None = Field(default=None, ge=0, le=MAX_LIST_LENGTH)
    """`for_you`: as for `lists`."""
    exclude: dict[str, Literal["all", "none"] | Count] | None = None
    """`for_you`, `buy_again` and `audience`: as for `lists`. By default `buy_again` excludes nothing."""
    event_types: tuple[str, ...] = ()
    """`buy_again`, `trending` and `bought_together`: count only events of these types."""
    half_life_days: Positive | None = None
    """`trending` and `bought_together`: the age at which an event counts half. By default it follows the data."""
    by_group: bool = False
    """`trending`: make one list for each group."""
    items: tuple[str, ...] = ()
    """`audience`: ids of the items to find users for. Without it, `groups` or `max_item_age_days` selects them."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        keys = self.model_dump(exclude_defaults=True).keys()
        if invalid_keys := keys - COMMON_KEYS - PLACEMENT_KINDS[self.kind].keys:
            raise ValueError(f'kind = "{self.kind}" does not take {", ".join(sorted(invalid_keys))}')
        if self.by_group and (self.max_per_group or self.explore):
            raise ValueError("by_group cannot be combined with max_per_group or explore")
        if self.kind == "audience" and not (self.items or self.groups or self.max_item_age_days):
            raise ValueError('kind = "audience" needs items, groups or max_item_age_days')
        if self.kind != "audience" and (self.n or 0) > MAX_LIST_LENGTH:
            raise ValueError(f"n = {self.n} exceeds {MAX_LIST_LENGTH}")
        return self


@dataclass(frozen=True)
class ResolvedPlacement:
    """A placement's own `options`, and the `settings` that result from applying them to `[lists]`.

    Attributes:
        has_separate_history: The placement cannot use the interactions of `[lists]`, because it sets `exclude` or
            `event_types`, or needs event times that they lack.
    """

    name: str
    options: Placement
    settings: Lists
    has_separate_history: bool = False

    @property
    def kind(self) -> str:
        return self.options.kind

    @property
    def query_type(self) -> QueryType:
        return PLACEMENT_KINDS[self.kind].query_type

    @property
    def uses_neighbours(self) -> bool:
        return bool(self.settings.blend) or self.kind == "similar_items"

    @property
    def config_key(self) -> str:
        """The dotted key of the placement's table, for messages."""
        return self.name if self.name == MAIN_PLACEMENT else f"placements.{self.name}"


type Placements = Mapping[str, ResolvedPlacement]


def resolve_placements(lists: Lists, placements: Mapping[str, Placement] = frozendict()) -> Placements:
    """Return `[lists]`, named `MAIN_PLACEMENT`, and the `placements`. Each follows those that it is distinct from.

    Raises:
        InputError: A name is invalid, `explore` exceeds `n`, or `distinct_from` cannot be satisfied.
    """
    resolved = {MAIN_PLACEMENT: ResolvedPlacement(MAIN_PLACEMENT, Placement(kind="for_you"), lists)}
    for name, options in placements.items():
        if not re.fullmatch(NAME_PATTERN, name) or name.lower() in map(str.lower, resolved):
            raise InputError(
                f"The placement name {name!r} is invalid. Use letters, digits, _ and -, and a name that differs from "
                f"{MAIN_PLACEMENT!r} and from the other names in more than case."
            )
        settings = _apply_options(lists, options)
        default_exclude = {"*": "none"} if options.kind == "buy_again" else lists.exclude
        has_separate_history = settings.exclude != default_exclude
        has_separate_history |= options.kind == "buy_again" and bool(options.event_types)
        has_separate_history |= options.kind in ("buy_again", "audience") and not lists.is_time_aware
        resolved[name] = ResolvedPlacement(name, options, settings, has_separate_history)
    for placement in resolved.values():
        _validate_rules(placement, resolved)
    dependencies = {name: placement.settings.distinct_from for name, placement in resolved.items()}
    try:
        return {name: resolved[name] for name in TopologicalSorter(dependencies).static_order()}
    except CycleError as error:
        raise InputError(f"distinct_from forms a cycle: {' -> '.join(error.args[1])}.") from None


def validate_placements(lists: Lists, placements: Mapping[str, Placement], has_groups: bool, can_explain: bool) -> None:
    """Check `[lists]` and the `placements` against each other and against the other sections.

    Args:
        lists: The `lists` section.
        placements: The `placements` section.
        has_groups: Whether `items.group` is set.
        can_explain: Whether the model is plain implicit ALS.

    Raises:
        InputError: A setting cannot be applied.
    """
    for placement in resolve_placements(lists, placements).values():
        settings = placement.settings
        group_rules = settings.model_dump(include={"max_per_group", "groups", "blocked_groups"})
        for key, value in (group_rules | {"by_group": placement.options.by_group}).items():
            if value and not has_groups:
                raise InputError(f"Bad setting: {placement.config_key}.{key} needs items.group")
        if settings.explain and not can_explain:
            raise InputError(f"Bad setting: {placement.config_key}.explain needs plain implicit ALS")


def get_placement(placements: Placements, name: str | None) -> ResolvedPlacement:
    """Return the placement `name`, or `[lists]` for None. Raise InputError if there is no such placement."""
    name = MAIN_PLACEMENT if name is None else name
    if name not in placements:
        raise InputError(describe_unknown_name("placement", name, placements))
    return placements[name]


def select_with_dependencies(placements: Placements, names: Iterable[str]) -> Placements:
    """Return the placements `names`, and those that they are directly or indirectly distinct from, in order."""
    required_names = set(names)
    for name in reversed(list(placements)):
        if name in required_names:
            required_names.update(placements[name].settings.distinct_from)
    return {name: placement for name, placement in placements.items() if name in required_names}


def describe_unknown_name(noun: str, name: object, known_names: Iterable[str]) -> str:
    """Return the message for a `name` that is not among `known_names`, with a suggestion or the known names."""
    names = sorted(known_names)
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    message = f"There is no {noun} {name!r}."
    if suggestions := difflib.get_close_matches(str(name).lower(), by_lower_case, n=1):
        return f"{message} Did you mean {by_lower_case[suggestions[0]]!r}?"
    return f"{message} Choose from {', '.join(names)}." if 0 < len(names) <= MAX_LISTED_NAMES else message


def _apply_options(lists: Lists, options: Placement) -> Lists:
    inherited_keys = (COMMON_KEYS | PLACEMENT_KINDS[options.kind].keys) - NOT_INHERITED_KEYS
    if options.kind != "for_you":
        inherited_keys -= FOR_YOU_INHERITED_KEYS
    if options.by_group:
        inherited_keys -= {"max_per_group"}
    values: dict[str, Any] = {"exclude": lists.exclude} | {key: value for key, value in lists if key in inherited_keys}
    if options.kind == "buy_again":
        values["exclude"] = {"*": "none"}
    values |= {key: value for key, value in options if key in Lists.model_fields and value is not None}
    values |= {key: values.get(key) or None for key in ("max_per_group", "max_item_age_days")}
    values |= {key: getattr(lists, key) + getattr(options, key) for key in ("blocked", "blocked_groups")}
    return Lists.model_construct(**values)  # an audience may exceed the limit of `Lists.n`


def _validate_rules(placement: ResolvedPlacement, placements: Placements) -> None:
    settings, key = placement.settings, placement.config_key
    if settings.explore > settings.n:
        raise InputError(f"{key}.explore = {settings.explore} exceeds {key}.n = {settings.n}.")
    for name in settings.distinct_from:
        if name not in placements:
            raise InputError(f"{key}.distinct_from: {describe_unknown_name('placement', name, placements)}")
        other = placements[name]
        is_single_list = other.kind == "trending" and not other.options.by_group
        if not is_single_list and other.query_type != placement.query_type:
            raise InputError(
                f"{key}.distinct_from names {name!r}, whose lists are not for the same {placement.query_type}s."
            )
        if other.options.by_group and not placement.options.by_group:
            raise InputError(f"{key}.distinct_from names {name!r}, which has by_group set, but {key} has not.")
