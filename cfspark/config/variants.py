"""Settings of A/B variants."""

from typing import Annotated, Any

from pydantic import Field, StringConstraints

from cfspark.config.base import ConfigSection

CONTROL = "control"  # the users in no variant
OVERRIDABLE_SECTIONS = {"events", "model", "lists", "placements"}

VariantName = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]


class Variant(ConfigSection):
    """An A/B variant. The users in no variant form `control`."""

    share: float = Field(gt=0, lt=1)
    """Fraction of users, in steps of 0.0001. Raising it only adds users, who come from `control`."""
    events: dict[str, Any] = {}
    """Keys of `[events]` to override."""
    model: dict[str, Any] = {}
    """Keys of `[model]` to override."""
    lists: dict[str, Any] = {}
    """Keys of `[lists]` to override."""
    placements: dict[str, Any] = {}
    """Keys of per-user placements to override, by placement name."""
