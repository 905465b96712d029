"""The markets of a catalogue and its users, and tables with rows for each market."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cfspark.config.placements import describe_unknown_name
from cfspark.data.dataset import Dataset
from cfspark.errors import InputError

log = logging.getLogger(__name__)

MAX_MARKETS = 300
MAX_REPORTED_MARKETS = 10


def add_markets(dataset: Dataset, user_markets: DataFrame | None, default_market: str | None) -> Dataset:
    """Return `dataset` with `user_markets`, and with the sorted markets that its items or the users name.

    Args:
        dataset: Its catalogue has the column `markets`.
        user_markets: Rows of (user, market).
        default_market: The value of `users.default_market`.

    Raises:
        InputError: There are too many markets, two differ only in case, `default_market` is unknown, or a user's
            market has no item.
    """
    catalogue = dataset.catalogue
    item_markets = _collect_markets(catalogue.select(F.explode(_split_markets())), "items.markets")
    markets_of_users = _collect_markets(user_markets.select("market"), "users.market") if user_markets else set()
    markets = sorted(item_markets | markets_of_users)
    spellings: dict[str, str] = {}
    for market in markets:
        if (other := spellings.setdefault(market.casefold(), market)) != market:
            raise InputError(f"The markets {other!r} and {market!r} differ only in case. Use one spelling.")
    if default_market and default_market not in markets:
        raise InputError(f"users.default_market: {describe_unknown_name('market', default_market, markets)}")
    unlisted_markets = sorted(markets_of_users - item_markets)
    if unlisted_markets and catalogue.where(F.col("eligible") & is_in_market(None)).isEmpty():
        message = describe_unknown_name("item for the market", unlisted_markets[0], item_markets)
        raise InputError(f"users.market: {message}")
    return replace(dataset, user_markets=user_markets, markets=markets)


def warn_of_unmatched_markets(catalogue: DataFrame, user_markets: DataFrame) -> None:
    """Log the markets that only the items or only the users name. They may be correct, or misspelt."""
    item_markets = _collect_markets(catalogue.select(F.explode(_split_markets())), "items.markets")
    markets_of_users = _collect_markets(user_markets.select("market"), "users.market")
    for message, markets in (
        ("No user is in the market %s of items.markets.", item_markets - markets_of_users),
        ("No item names the market %s, whose users get only items without markets.", markets_of_users - item_markets),
    ):
        if markets:
            log.warning(message, ", ".join(map(repr, sorted(markets)[:MAX_REPORTED_MARKETS])))


def is_in_market(market: str | None) -> Column:
    """Return whether a row of a catalogue may be shown in `market`. For None, only items without markets may."""
    is_unrestricted = F.coalesce(F.size(_split_markets()), F.lit(0)) <= 0
    return is_unrestricted if market is None else is_unrestricted | F.array_contains(_split_markets(), market)


def build_for_each_market(
    catalogue: DataFrame, markets: Sequence[str], build_rows: Callable[[DataFrame], DataFrame]
) -> DataFrame:
    """Return lists of items' neighbours, with a `market` column if there are `markets`.

    Args:
        catalogue: All items.
        markets: All markets. The rows of the null market hold only items without markets.
        build_rows: Takes a catalogue in which only one market's items are eligible, and returns rows whose first
            column is an item. Markets with the same items share one call.
    """
    if not markets:
        return build_rows(catalogue)
    market_sets = [row[0] for row in catalogue.select(_split_markets()).distinct().dropna().collect()]
    markets_by_items = defaultdict[tuple[bool, ...], list[str | None]](list)
    for market in (None, *markets):
        markets_by_items[tuple(market in market_set for market_set in market_sets)].append(market)
    parts = []
    for equivalent_markets in markets_by_items.values():
        is_shown = is_in_market(equivalent_markets[0])
        rows = build_rows(catalogue.withColumn("eligible", F.col("eligible") & is_shown))
        shown_items = catalogue.where(is_shown).select(F.col("item").alias(rows.columns[0]))
        market_column = F.explode(F.array(*(F.lit(market).cast("string") for market in equivalent_markets)))
        parts.append(rows.join(shown_items, rows.columns[0], "semi").withColumn("market", market_column))
    return reduce(DataFrame.union, parts)


def _split_markets() -> Column:
    return F.array_remove(F.split(F.trim("markets"), r"\s*\|\s*"), "")


def _collect_markets(values: DataFrame, key: str) -> set[str]:
    markets = {row[0] for row in values.dropna().distinct().limit(MAX_MARKETS + 1).collect()}
    if len(markets) > MAX_MARKETS:
        raise InputError(f"{key} has more than {MAX_MARKETS} distinct values, such as {min(markets)!r}.")
    return markets
