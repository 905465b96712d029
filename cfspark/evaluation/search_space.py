"""The keys and values that a sweep varies."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

lazy from optuna import distributions

from cfspark.config import Config, get_section_types
from cfspark.config.base import MAX_RANK
from cfspark.data.side_information import SideInformation, has_attributes
from cfspark.data.timeline import Timeline
from cfspark.errors import InputError

SWEEPABLE_SECTIONS = "events", "model", "neighbours", "knn", "lists"
INEFFECTIVE_KEYS = "lists.n", "lists.explain", "lists.ranker_refit_days", "model.warm_start"
SGD_KEYS = "model.learning_rate", "model.learning_decay", "model.holdout"
RATING_KEYS = "model.biases", "model.bias_reg", "model.temporal_biases"
IMPLICIT_KEYS = "model.alpha", "model.item_attribute_weight", "events.scaling", "events.cap", "events.half_life_days"
HALF_LIFE_FRACTIONS = 1 / 2, 1 / 8  # of the days from the first event to the last
BOUNDARY_TOLERANCE = 0.05

type SearchSpace = dict[str, list[Any]]


def validate_grid(config: Config, side: SideInformation) -> None:
    """Raise InputError if `sweep.grid` has an invalid value, or a key that cannot change a trial's score."""
    grid = config.sweep.grid
    for key, values in grid.items():
        if key.partition(".")[0] not in SWEEPABLE_SECTIONS:
            raise InputError(f"sweep.grid cannot vary {key}. Keys must be under {', '.join(SWEEPABLE_SECTIONS)}.")
        for value in values:
            config.override({key: value})
    kinds = grid.get("events.kind", [config.events.kind])
    has_input = {
        "model.item_attribute_weight": has_attributes(side.items),
        "model.user_attribute_reg": has_attributes(side.users),
        "model.social_reg": side.friends is not None,
    }
    for key in grid:
        if key in INEFFECTIVE_KEYS:
            condition = "in a trial"
        elif not has_input.get(key, True):
            condition = "without the attributes or the friends that it weighs"
        elif key.startswith("neighbours.") and not any(grid.get("lists.blend", [config.lists.blend])):
            condition = "while lists.blend is 0"
        elif key in SGD_KEYS and "sgd" not in grid.get("model.method", [config.model.method]):
            condition = 'unless model.method is "sgd"'
        elif (key in RATING_KEYS and "ratings" not in kinds) or (key in IMPLICIT_KEYS and "implicit" not in kinds):
            condition = f'while events.kind is "{kinds[0]}"'
        else:
            continue
        raise InputError(f"sweep.grid cannot vary {key}: it has no effect {condition}.")


def build_factor_space(config: Config, resolved_values: Mapping[str, float]) -> SearchSpace:
    """Return ranks and values of lambda around the `resolved_values` of `config`."""
    multipliers = (0.5, 0.7, 1, 1.4) if config.ratings else (0.25, 0.5, 1, 2)
    rank = int(resolved_values["model.rank"])
    return {
        "model.rank": [max(rank // 2, 1), rank, min(2 * rank, MAX_RANK)],
        "model.reg": [float(f"{resolved_values['model.reg'] * multiplier:.3g}") for multiplier in multipliers],
    }


def build_half_life_space(config: Config, timeline: Timeline) -> SearchSpace:
    """Return half-lives for the events of `timeline`, or nothing if they have no times or are ratings."""
    if config.ratings or len(timeline.daily_counts) < 2:
        return {}
    if current := config.events.half_life_days:
        return {"events.half_life_days": [current / 3, current, 3 * current]}
    day_count = timeline.count_days()
    half_lives = {max(round(fraction * day_count), 1) for fraction in HALF_LIFE_FRACTIONS}
    return {"events.half_life_days": [None, *sorted(half_lives, reverse=True)]}


def build_distribution(key: str, values: list[Any]) -> distributions.BaseDistribution:
    """Return the range from the minimum to the maximum of numeric `values`, or else a choice among them."""
    if not _is_numeric(values):
        return distributions.CategoricalDistribution(values)
    section, name = key.split(".")[:2]
    is_float = "float" in str(get_section_types()[section].model_fields[name].annotation)
    distribution_type = distributions.FloatDistribution if is_float else distributions.IntDistribution
    return distribution_type(min(values), max(values), log=min(values) > 0)


def is_at_boundary(config: Config, key: str, value: Any, values: list[Any]) -> bool:
    """Return whether `value` is near an end of numeric `values`, and `key` allows values beyond that end."""
    if not _is_numeric(values):
        return False
    for bound, direction in ((min(values), -1), (max(values), 1)):
        if abs(value - bound) <= BOUNDARY_TOLERANCE * abs(bound):
            step = 1 if type(bound) is int and bound > 1 else 1e-6
            with suppress(InputError):
                config.override({key: bound + direction * step})
                return True
    return False


def _is_numeric(values: list[Any]) -> bool:
    return len(values) > 1 and all(type(value) in (int, float) for value in values)
