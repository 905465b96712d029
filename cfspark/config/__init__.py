"""Every setting, with its default and its limits. The library takes these classes; the CLI reads them from TOML."""

import tomllib
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Self, get_args
from zoneinfo import ZoneInfo

from pydantic import Field, ValidationError, field_validator, model_validator

from cfspark.config.base import ConfigSection, Fraction
from cfspark.config.modelling import Compute, Evaluation, Events, Knn, Lists, Model, Neighbours, Sweep
from cfspark.config.overrides import apply_override, describe_validation_error, flatten_settings
from cfspark.config.placements import Placement, Placements, resolve_placements, validate_placements
from cfspark.config.sources import Friends, Items, Source, Table, Users
from cfspark.config.variants import CONTROL, OVERRIDABLE_SECTIONS, Variant, VariantName
from cfspark.errors import InputError


class Checks(ConfigSection):
    """The thresholds that a release must meet to go live. `--set` changes them for one command only."""

    min_volume: Fraction = 0.25
    """Events and users on the latest day, in total and for each source, as a fraction of that weekday's median."""
    min_users: Fraction = 0.9
    """Users with a list, as a fraction of the live release's."""
    max_growth: float = Field(default=2, ge=1)
    """Users and items with events, as a multiple of the live release's, once that has 1,000 of them."""
    min_overlap: Fraction = 0.2
    """Fraction of the live lists' items that the new lists keep."""
    max_concentration: Fraction = 0.9
    """Fraction of all list slots that may go to the n most recommended items, in a catalogue over 20n items."""


class Tracking(ConfigSection):
    """MLflow."""

    enabled: bool = True
    """Log training runs, evaluations and sweeps."""
    uri: str | None = None
    """By default `MLFLOW_TRACKING_URI`, else SQLite under a local root."""
    experiment: str = "cfspark"
    """The experiment's name."""
    registered_model: str | None = Field(default=None, min_length=1)
    """Register each published release as a version of this model, with the alias `live`."""


class Config(ConfigSection):
    """The top level of the file."""

    root: str = ""
    """Directory or URI of the tables."""
    timezone: str = "UTC"
    """The zone of the run's date, and of times that name none."""
    keep_releases: int = Field(default=7, ge=2)
    """`maintain` keeps this many releases."""
    catalog_schema: str | None = Field(default=None, pattern=r"^\w+(\.\w+)?$")
    """A `schema` or `catalog.schema` in which publishing creates SQL views of the live release."""
    variant_salt: str = "cfspark"
    """Salts the hash that assigns users to variants. Changing it reassigns every user."""
    spark: dict[str, str | bool] = {}
    """Spark properties, used when cfspark starts Spark itself."""
    sources: tuple[Source, ...] = ()
    items: Items | None = None
    users: Users | None = None
    friends: Friends | None = None
    events: Events = Events()
    model: Model = Model()
    neighbours: Neighbours = Neighbours()
    knn: Knn | None = None
    lists: Lists = Lists()
    placements: dict[str, Placement] = {}
    variants: dict[VariantName, Variant] = {}
    checks: Checks = Checks()
    evaluation: Evaluation = Evaluation()
    sweep: Sweep = Sweep()
    tracking: Tracking = Tracking()
    compute: Compute = Compute()

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except KeyError, ValueError:
            raise ValueError("use a zone name such as Europe/Berlin") from None
        return name

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.events.kind != "ratings" and (self.model.method in ("sgd", "biases", "mean") or self.knn):
            raise ValueError('model.method = "sgd", "biases" or "mean", and [knn], need events.kind = "ratings"')
        if self.users and not (self.has_user_markets or self.users.attributes):
            raise ValueError("[users] needs items.markets or users.attributes")
        if self.users and (self.users.market or self.users.default_market) and not self.has_user_markets:
            raise ValueError("users.market and users.default_market need items.markets")
        can_explain = self.model.method == "als" and not self.model.nonnegative and not self.ratings
        validate_placements(self.lists, self.placements, bool(self.items and self.items.group), can_explain)
        return self

    @model_validator(mode="after")
    def _validate_variants(self) -> Self:
        if CONTROL in self.variants:
            raise ValueError(f"variants.{CONTROL} is reserved for the users in no variant")
        if (total_share := sum(variant.share for variant in self.variants.values())) > 0.999:
            raise ValueError(f"the shares of [variants] add up to {total_share:g}, which leaves no control")
        for name in self.variants:
            try:
                variant_config = self.resolve_variant(name)
            except InputError as error:
                raise ValueError(f"variants.{name}: {error}") from None
            if variant_config.ratings != self.ratings:
                raise ValueError(f"variants.{name}.events.kind cannot differ, because it affects how files are loaded")
            for placement_name in self.variants[name].placements:
                placements = (config.resolve_placements().get(placement_name) for config in (self, variant_config))
                if not all(placement and placement.query_type == "user" for placement in placements):
                    raise ValueError(f"variants.{name}.placements.{placement_name} is not a per-user placement")
        return self

    def resolve_placements(self) -> Placements:
        """Return `[lists]` and the named placements, each with its effective settings."""
        return resolve_placements(self.lists, self.placements)

    def resolve_variant(self, name: str) -> Config:
        """Return the settings of the users in the variant `name`."""
        overrides = flatten_settings(self.variants[name].model_dump(include=OVERRIDABLE_SECTIONS))
        return build_config(self.model_dump(exclude_unset=True, exclude={"variants"}), overrides)

    @property
    def ratings(self) -> bool:
        return self.events.kind == "ratings"

    @property
    def has_user_markets(self) -> bool:
        return bool(self.users and self.items and self.items.markets)

    @property
    def has_user_attributes(self) -> bool:
        return bool(self.users and self.users.attributes)

    @property
    def side_tables(self) -> list[Table]:
        """The configured item, user and friend files."""
        return [table for table in (self.items, self.users, self.friends) if table]

    def override(self, overrides: Mapping[str, Any]) -> Config:
        """Return a copy in which the dotted keys of `overrides` are replaced.

        Raises:
            InputError: A key is unknown, or a value is invalid.
        """
        return build_config(self.model_dump(exclude_unset=True), overrides)


def read_config_file(path: str | Path) -> dict[str, Any]:
    """Return the unvalidated settings of a TOML file.

    Raises:
        InputError: The file cannot be read or parsed.
    """
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the config {path}: {error}") from None


def build_config(settings: dict[str, Any], overrides: Mapping[str, Any] = frozendict()) -> Config:
    """Validate nested `settings`, after replacing the dotted keys of `overrides` in a copy.

    Raises:
        InputError: A key is unknown, or a value is invalid.
    """
    settings = deepcopy(settings)
    for key, value in overrides.items():
        try:
            apply_override(settings, key, deepcopy(value))
        except AttributeError, TypeError, IndexError:
            raise InputError(f"Bad setting {key}: there is no such key") from None
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        first_error = error.errors()[0]
        sections = get_section_types()
        if len(location := first_error["loc"]) == 3 and location[0] in sections:  # such as placements.NAME.key
            sections = {f"{location[0]}.{location[1]}": sections[str(location[0])]}
        valid_keys = [f"{name}.{key}".lstrip(".") for name, section in sections.items() for key in section.model_fields]
        raise InputError(describe_validation_error(first_error, valid_keys)) from None


def get_section_types() -> dict[str, type[ConfigSection]]:
    """Return the class of each table in the config file. The top level has the name ""."""
    section_types: dict[str, type[ConfigSection]] = {"": Config}
    for name, field in Config.model_fields.items():
        for candidate in (field.annotation, *get_args(field.annotation)):
            if isinstance(candidate, type) and issubclass(candidate, ConfigSection):
                section_types[name] = candidate
    return section_types
