"""One list of a release as table rows. On a local root this does not start Spark."""

from collections.abc import Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

from cfspark.config import build_config
from cfspark.config.placements import MAIN_PLACEMENT, describe_unknown_name, get_placement
from cfspark.errors import InputError
from cfspark.schemas.ids import normalise_id
from cfspark.schemas.models import RecommendRecord
from cfspark.schemas.releases import Release
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

type TextRows = list[tuple[str, ...]]

DEFAULT_ROW_COUNT = 10
MAX_SAMPLE_ROWS = 100
MAX_REASONS = 2
MAX_NAME_LENGTH = 36


class UserSample(NamedTuple):
    """A user's history beside their list, under a header row. An unknown user has the default list."""

    rows: TextRows
    is_known: bool


def build_user_sample(
    store: TableStore, release_id: str, user: str, placement: str | None = None, market: str | None = None
) -> UserSample:
    """Return the history of `user` in a release, and their list in `[lists]` or in the per-user `placement`.

    An unknown user gets the default list of `market`, or of their own market.

    Raises:
        InputError: The release does not have `market`.
    """
    market = _resolve_market(store, release_id, market, user)
    filters: dict[str, list[Any]] = {"release_id": [release_id], "user": [normalise_id(user)]}
    history = sorted(store.lookup_rows("interactions", filters), key=lambda row: -(row["value"] or 0))
    is_main = placement in (None, MAIN_PLACEMENT)
    placement_filter = {} if is_main else {"placement": [placement]}
    entries = store.lookup_rows("recommendations" if is_main else "placement_user_lists", filters | placement_filter)
    entries.sort(key=itemgetter("rank"))
    is_known = bool(history or entries)
    if not is_known:
        table = "popular" if is_main else "placement_default_lists"
        entries = _lookup_market_rows(store, table, {"release_id": [release_id]} | placement_filter, market)
    history = history[: max(DEFAULT_ROW_COUNT, len(entries))]
    reasons = [[reason["item"] for reason in entry.get("because") or []][:MAX_REASONS] for entry in entries]
    items = [row["item"] for row in history + entries] + [item for reason_items in reasons for item in reason_items]
    labels = _get_item_labels(store, release_id, items)

    history_cells = [(labels[row["item"]], f"{row['value'] or 0:.2f}") for row in history]
    list_cells = []
    for entry, reason_items in zip(entries, reasons, strict=True):
        because = ", ".join(labels[item] for item in reason_items)
        source = entry.get("source", "popular")
        list_cells.append((str(entry["rank"]), labels[entry["item"]], f"{entry['score']:.3f}", source, because))
    header = "History", "r", "#", "Recommended", "Score", "Source", "Because" if any(reasons) else ""
    rows = [(left or ("",) * 2) + (right or ("",) * 5) for left, right in zip_longest(history_cells, list_cells)]
    return UserSample([header, *rows], is_known)


def build_item_sample(
    store: TableStore, release_id: str, item: str, limit: int = DEFAULT_ROW_COUNT, market: str | None = None
) -> TextRows:
    """Return the first `limit` neighbours of `item` in a release and a `market`, under a header row.

    Raises:
        InputError: The release's catalogue does not have `item`, or the release does not have `market`.
    """
    filters: dict[str, list[Any]] = {"release_id": [release_id], "item": [normalise_id(item)]}
    item_id = _find_item(store, release_id, item)
    neighbours = _lookup_market_rows(store, "neighbours", filters, _resolve_market(store, release_id, market))[:limit]
    labels = _get_item_labels(store, release_id, [item_id, *(row["neighbour"] for row in neighbours)])
    rows = [
        (str(row["rank"]), labels[row["neighbour"]], f"{row['similarity']:.3f}", str(row["support"]))
        for row in neighbours
    ]
    return [("#", f"Like {labels[item_id]}", "Similarity", "Shared users"), *rows]


def build_placement_sample(
    store: TableStore,
    release: Release,
    name: str,
    key: str | None = None,
    market: str | None = None,
    limit: int = MAX_SAMPLE_ROWS,
) -> TextRows:
    """Return the first `limit` rows of one list of the placement `name`, under a header row.

    Args:
        store: The root.
        release: The release to read.
        name: A placement, or `lists`.
        key: The user, item or group, as the placement's kind requires. None selects the default list, or for an
            audience that of one of its items.
        market: The market of a list that is not a known user's. An audience without it covers all markets.
        limit: The maximum number of rows.

    Raises:
        InputError: The release has no such placement, market, item or group.
    """
    placement = get_placement(build_config(release.config).resolve_placements(), name)
    if placement.query_type == "user":
        return build_user_sample(store, release.id, key or "", name, market).rows[: limit + 1]
    is_user_key = placement.kind == "trending" and not placement.options.by_group
    resolved_market = _resolve_market(store, release.id, market, key if is_user_key else None)
    filters: dict[str, list[Any]] = {"release_id": [release.id], "placement": [name]}
    if placement.kind == "audience":
        return _build_audience_sample(store, release.id, filters | ({"market": [market]} if market else {}), key, limit)
    if placement.query_type == "item" and key is not None:
        item_id = _find_item(store, release.id, key)
        rows = _lookup_market_rows(store, "placement_item_lists", filters | {"item": [item_id]}, resolved_market)
        rows = [row | {"item": row["neighbour"]} for row in rows]
        title = f"{name} for {_get_item_labels(store, release.id, [item_id])[item_id]}"
    else:
        group = None if is_user_key else key
        rows = _lookup_market_rows(store, "placement_default_lists", filters, resolved_market)
        groups = {row["group"] for row in rows} - {None}
        if group is not None and group not in groups:
            raise InputError(describe_unknown_name("list for the group", group, groups))
        rows = [row for row in rows if row["group"] == group]
        title = f"{name} in {group}" if group else name
    labels = _get_item_labels(store, release.id, [row["item"] for row in rows[:limit]])
    cells = [(str(row["rank"]), labels[row["item"]], f"{row['score']:.3g}") for row in rows[:limit]]
    return [("#", title, "Score"), *cells]


def _build_audience_sample(
    store: TableStore, release_id: str, filters: dict[str, list[Any]], item: str | None, limit: int
) -> TextRows:
    if item is None:
        item_ids = [row["item"] for row in store.lookup_rows("placement_audiences", filters, 1)]
    else:
        item_ids = [_find_item(store, release_id, item)]
    rows = store.lookup_rows("placement_audiences", filters | {"item": item_ids, "rank": list(range(1, limit + 1))})
    rows.sort(key=lambda row: (-row["score"], row["rank"]))
    title = " ".join(["Audience", *(f"of {label}" for label in _get_item_labels(store, release_id, item_ids).values())])
    cells = [(str(row["rank"]), str(row["user"]), f"{row['score']:.3g}", row["market"] or "") for row in rows[:limit]]
    return [("#", title, "Score", "Market" if any(row["market"] for row in rows) else ""), *cells]


def _find_item(store: TableStore, release_id: str, item: str) -> Any:
    matches = store.lookup_rows("catalogue", {"release_id": [release_id], "item": [normalise_id(item)]})
    if not matches:
        raise InputError(f"There is no item {item!r} in {release_id}.")
    return matches[0]["item"]


def _resolve_market(store: TableStore, release_id: str, market: str | None, user: str | None = None) -> str | None:
    record = ReleaseStore(store).read_stage_record(release_id, "recommend", RecommendRecord).placements
    markets = record.markets if record else []
    if market is not None and market not in markets:
        raise InputError(describe_unknown_name("market", market, markets))
    if market is not None or record is None or not markets:
        return market
    matches = store.lookup_rows(
        "user_markets", {"release_id": [release_id], "user": [normalise_id(user)] if user else []}
    )
    return matches[0]["market"] if matches else record.default_market


def _lookup_market_rows(
    store: TableStore, table: str, filters: dict[str, list[Any]], market: str | None
) -> list[dict[str, Any]]:
    rows = store.lookup_rows(table, filters | ({"market": [market]} if market else {}))
    return sorted((row for row in rows if row.get("market") == market), key=itemgetter("rank"))


def _get_item_labels(store: TableStore, release_id: str, items: Sequence[Any]) -> dict[Any, str]:
    labels = {item: str(item) for item in items}
    for row in store.lookup_rows("catalogue", {"release_id": [release_id], "item": items}):
        if row["name"]:
            labels[row["item"]] = f"{row['name'][:MAX_NAME_LENGTH]} ({row['item']})"
    return labels
