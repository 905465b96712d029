"""The differences between two releases, as table rows and as text."""

import json
from itertools import zip_longest

from cfspark.config import build_config
from cfspark.config.overrides import flatten_settings
from cfspark.reporting.samples import TextRows, build_user_sample
from cfspark.reporting.text import format_table
from cfspark.schemas.models import TrainRecord
from cfspark.schemas.releases import ItemChange, ListChanges, Release
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

SEGMENT_LABELS = {"active": "With new events", "idle": "Without new events"}


def format_diff(store: TableStore, old: Release, new: Release, changes: ListChanges) -> str:
    """Return the output of `cfspark diff`: settings, overlap, items and validation scores."""
    setting_rows = build_setting_rows(old, new)
    tables = [build_overlap_rows(changes), *build_item_change_rows(changes), _build_validation_rows(store, old, new)]
    sections = [
        _format_heading(old, new),
        format_table(setting_rows) if setting_rows[1:] else "The settings are the same.",
        *(format_table(rows) for rows in tables if rows[1:]),
    ]
    return "\n\n".join(sections)


def format_user_diff(store: TableStore, old: Release, new: Release, user: str) -> str:
    """Return the lists of `user` in two releases side by side, with the change in each item's position."""
    old_items, new_items = (_read_list(store, release, user) for release in (old, new))
    rows = [("#", "A", "B", "Change")]
    for position, (old_item, new_item) in enumerate(zip_longest(old_items, new_items, fillvalue="")):
        if new_item in old_items:
            change = f"{old_items.index(new_item) - position:+d}".replace("+0", "")
        else:
            change = "new" if new_item else ""
        rows.append((str(position + 1), old_item, new_item, change))
    return f"{_format_heading(old, new)}\n\n{format_table(rows)}"


def build_setting_rows(old: Release, new: Release) -> TextRows:
    """Return a header, and a row for each setting whose effective value differs."""
    old_values, new_values = (_get_effective_settings(release) for release in (old, new))
    rows = [(key, old_values.get(key, ""), new_values.get(key, "")) for key in sorted(old_values | new_values)]
    return [("Setting", "Before", "After"), *(row for row in rows if row[1] != row[2])]


def build_overlap_rows(changes: ListChanges) -> TextRows:
    """Return a header, and a row for the active and for the idle users."""
    rows = [
        (SEGMENT_LABELS[name], f"{overlap.user_count:,}", f"{overlap.fraction:.0%}")
        for name, overlap in changes.overlaps.items()
    ]
    return [("Sampled users", "Count", "List items kept"), *rows]


def build_item_change_rows(changes: ListChanges) -> list[TextRows]:
    """Return one table of the items that gained the most list slots, and one of those that lost the most."""
    return [
        [(title, "Lists before", "Lists after"), *map(_format_item_change, items)]
        for title, items in (("Gained most", changes.gains), ("Lost most", changes.losses))
    ]


def _format_heading(old: Release, new: Release) -> str:
    return f"A (before)  {old.id}\nB (after)   {new.id}"


def _format_item_change(change: ItemChange) -> tuple[str, ...]:
    label = f"{change.name} ({change.item})" if change.name else change.item
    return label, f"{change.old_count:,}", f"{change.new_count:,}"


def _get_effective_settings(release: Release) -> dict[str, str]:
    settings = build_config(release.config).model_dump(mode="json", exclude_none=True, exclude={"root"})
    settings["sources"] = dict(enumerate(settings["sources"]))
    return {key: json.dumps(value, ensure_ascii=False) for key, value in flatten_settings(settings).items()}


def _build_validation_rows(store: TableStore, old: Release, new: Release) -> TextRows:
    columns = []
    for release in (old, new):
        ranking = ReleaseStore(store).read_stage_record(release.id, "train", TrainRecord).ranking
        column: dict[str, str] = {"in use": ranking.strategy if ranking else "factors"}
        if ranking and ranking.validation:
            column |= {name: f"{ndcg:.4f}" for name, ndcg in ranking.validation.ndcg.items()}
            column["window ends"] = f"{ranking.validation.end_time:%Y-%m-%d}"
        columns.append(column)
    rows = [(key, *(column.get(key, "") for column in columns)) for key in columns[0] | columns[1]]
    return [("Validation NDCG@10", "Before", "After"), *rows]


def _read_list(store: TableStore, release: Release, user: str) -> list[str]:
    header, *rows = build_user_sample(store, release.id, user).rows
    return [label for row in rows if (label := row[header.index("Recommended")])]
