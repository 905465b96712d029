"""Every placement kind and rule against brute force, on seeded random catalogues and without Spark."""

from collections import Counter, defaultdict
from datetime import UTC, date, datetime
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cfspark.config import Lists, Model
from cfspark.config.placements import Placement, resolve_placements
from cfspark.factorisation.local import build_local_blocks, fit_local_factors
from cfspark.factorisation.records import build_factor_record
from cfspark.kernels.arrays import to_list_array
from cfspark.pipeline.invariants import ListSample, count_faults
from cfspark.ranking.base import SOURCE_NAMES, ItemIndex
from cfspark.ranking.blocks import BlockRecommender
from cfspark.ranking.exploration import select_pool
from cfspark.schemas.models import PlacementsRecord
from tests.support import make_clustered_matrix, to_pair_table

RANK, ITEM_COUNT, REFERENCE_DAY = 4, 60, 1000
GROUPS, MARKETS = ["Drama", "Horror", "Sci-Fi", "War", "Western"], ["DE", "FR", "GB"]
SEEDS = range(25)


@cache
def fit_factor_record():
    blocks = build_local_blocks(to_pair_table(make_clustered_matrix()), False)
    return build_factor_record(fit_local_factors(blocks, Model(rank=RANK), False).summary)


class Scenario:
    """A random catalogue, model and users, as dense arrays and as the tables of one block."""

    def __init__(self, seed, user_count=25):
        self.random = random = np.random.default_rng(seed)
        self.groups = [set(random.choice(GROUPS, random.integers(3)).tolist()) for _ in range(ITEM_COUNT)]
        self.markets = [set(random.choice(MARKETS[:2], random.integers(2)).tolist()) for _ in range(ITEM_COUNT)]
        self.eligible = random.random(ITEM_COUNT) < 0.9
        self.ages = np.where(random.random(ITEM_COUNT) < 0.1, np.nan, random.uniform(0, 100, ITEM_COUNT))
        self.user_counts = random.permutation(ITEM_COUNT) + 1
        self.exposure = random.integers(4, size=ITEM_COUNT)
        self.item_scores = random.random(ITEM_COUNT)
        self.item_factors = random.normal(size=(ITEM_COUNT, RANK)).astype("f4")
        self.similarities = random.random((ITEM_COUNT,) * 2) * (random.random((ITEM_COUNT,) * 2) < 0.1)
        np.fill_diagonal(self.similarities, 0)
        self.user_factors = random.normal(size=(user_count, RANK)).astype("f4")
        self.user_markets = [[None, *MARKETS][index] for index in random.integers(4, size=user_count)]
        self.seen = random.random((user_count, ITEM_COUNT)) < random.uniform(0.05, 0.7, (user_count, 1))
        self.seen[:, 0] = True
        self.hidden = self.seen & (random.random(self.seen.shape) < 0.7)
        self.event_counts = random.integers(1, 9, self.seen.shape)
        self.idle_days = random.uniform(0, 200, self.seen.shape)

    def draw_rules(self):
        random = self.random
        rules = {
            "groups": random.choice(GROUPS, 3).tolist(),
            "blocked_groups": random.choice(GROUPS, 1).tolist(),
            "blocked": random.choice(ITEM_COUNT, 5).astype(str).tolist(),
            "max_item_age_days": int(random.integers(20, 100)),
            "max_per_group": int(random.integers(1, 4)),
        }
        return {"n": int(random.integers(3, 12))} | {key: rules[key] for key in rules if random.random() < 0.5}

    def build_tables(self, placements):
        users, items = np.nonzero(self.seen)
        times = ((REFERENCE_DAY - self.idle_days[self.seen]) * 86400e6).astype(np.int64)
        counts = self.event_counts[self.seen]
        pairs = {"user": users, "item": items, "value": np.ones(len(users), "f4"), "hidden": self.hidden[self.seen]}
        pairs |= {"event_count": counts, "decayed_count": counts.astype("f4")}
        catalogue = {
            "item": np.arange(ITEM_COUNT),
            "users": self.user_counts,
            "eligible": self.eligible,
            "group": [" | ".join(sorted(groups)) or None for groups in self.groups],
            "markets": ["|".join(markets) or None for markets in self.markets],
            "age_days": pa.array(self.ages, from_pandas=True),
            "exposure": self.exposure,
        }
        user_ids, (sources, targets) = np.arange(len(self.seen)), np.nonzero(self.similarities)
        tables = {
            "catalogue": pa.table(catalogue).take(np.arange(ITEM_COUNT)[::-1]),
            "interactions": pa.table(pairs | {"first_event_time": times, "last_event_time": times}),
            "item_factors": pa.table({"id": catalogue["item"], "factors": to_list_array(self.item_factors)}),
            "user_factors": pa.table({"id": user_ids, "factors": to_list_array(self.user_factors)}),
            "user_markets": pa.table(
                {"user": user_ids, "market": pa.array(self.user_markets, pa.string())}
            ).drop_null(),
            "query_items": pa.table({"item": catalogue["item"]}),
        }
        for name in placements:
            tables[f"item_scores/{name}"] = pa.table({"item": catalogue["item"], "score": self.item_scores})
            neighbours = {"item": sources, "neighbour": targets, "similarity": self.similarities[sources, targets]}
            tables[f"item_neighbours/{name}"] = pa.table(neighbours)
        return tables

    def run_block(self, method_name, options, lists=None, day=date(2024, 3, 1), names=None):
        """Return the rows that a method of `BlockRecommender` yields, by placement."""
        self.placements = resolve_placements(
            Lists(**lists or {}), {name: Placement(**values) for name, values in options.items()}
        )
        reference_time = datetime.fromtimestamp(REFERENCE_DAY * 86400, UTC)
        record = PlacementsRecord(day=day, reference_time=reference_time, markets=MARKETS)
        records = {"factors": fit_factor_record(), "placements": record}
        recommender = BlockRecommender(self.placements, names or list(options), records)
        rows = defaultdict(list)
        for _, table in getattr(recommender, method_name)(self.build_tables(options)):
            for row in table.to_pylist():
                rows[row.get("placement", "lists")].append(row)
        return rows

    def is_in_market(self, item, market):
        return not self.markets[item] or market in self.markets[item]

    def list_allowed_items(self, name, market):
        settings = self.placements[name].settings
        return [
            item
            for item in range(ITEM_COUNT)
            if self.eligible[item]
            and self.is_in_market(item, market)
            and str(item) not in settings.blocked
            and not self.groups[item] & set(settings.blocked_groups)
            and (not settings.groups or self.groups[item] & set(settings.groups))
            and (not settings.max_item_age_days or self.ages[item] <= settings.max_item_age_days)
        ]

    def select_list(self, name, market, scores, excluded=(), only=None):
        """Take the best allowed items under the cap: from `only`, or else from 5n candidates and then by popularity."""
        settings = self.placements[name].settings
        allowed = [item for item in self.list_allowed_items(name, market) if item not in excluded]
        ranked = sorted(allowed, key=lambda item: -scores[item])
        if only is None:
            ranked = ranked[: 5 * settings.n] + sorted(allowed, key=lambda item: -self.user_counts[item])
        selected, counts = [], Counter()
        for item in dict.fromkeys(ranked):
            has_room = all(counts[group] < (settings.max_per_group or np.inf) for group in self.groups[item])
            if has_room and (only is None or item in only):
                selected.append(item)
                counts.update(self.groups[item])
        return selected[: settings.n]

    def select_for_you(self, name, user, excluded=()):
        scores = self.item_factors @ self.user_factors[user]
        return self.select_list(name, self.user_markets[user], scores, {*np.flatnonzero(self.hidden[user]), *excluded})

    def compute_cosines(self, vector):
        return self.item_factors @ vector / np.linalg.norm(self.item_factors, axis=1) / np.linalg.norm(vector)


def get_items(row):
    return [entry["item"] for entry in row["recommendations"]]


@pytest.mark.parametrize("seed", SEEDS)
def test_user_lists_match_brute_force(seed):
    scenario = Scenario(seed)
    options = {
        "second": {"kind": "for_you", "distinct_from": ["lists", "hot"], **scenario.draw_rules()},
        "again": {"kind": "buy_again", "distinct_from": ["hot"], **scenario.draw_rules()},
        "hot": {"kind": "trending", **scenario.draw_rules()},
    }
    lists = scenario.draw_rules() | {"distinct_from": ["again"]}
    rows = scenario.run_block("recommend_for_users", options, lists, names=["lists", "second", "again"])
    actual = {name: {row["user"]: get_items(row) for row in rows[name]} for name in rows}
    for user, market in enumerate(scenario.user_markets):
        hot = scenario.select_list("hot", market, scenario.item_scores, only=range(ITEM_COUNT))
        repeat_scores = (
            scenario.event_counts[user] * 0.5 ** (0.4 * scenario.idle_days[user] / 60) * scenario.item_scores
        )
        again = scenario.select_list("again", market, repeat_scores, hot, np.flatnonzero(scenario.seen[user]))
        main = scenario.select_for_you("lists", user, again)
        expected = {"again": again, "lists": main, "second": scenario.select_for_you("second", user, main + hot)}
        assert {name: lists[user] for name, lists in actual.items()} == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_item_lists_match_brute_force(seed):
    scenario = Scenario(seed)
    options = {
        "similar": {"kind": "similar_items", "distinct_from": ["cart"], **scenario.draw_rules()},
        "cart": {"kind": "bought_together", **scenario.draw_rules()},
    }
    rows = scenario.run_block("recommend_for_items", options)
    expected = {"cart": {}, "similar": {}}
    for item in range(ITEM_COUNT):
        similarities = scenario.similarities[item]
        scores = np.where(similarities > 0, similarities + 2, scenario.compute_cosines(scenario.item_factors[item]))
        for market in (None, *MARKETS):
            if scenario.is_in_market(item, market):
                cart = expected["cart"][market, item] = scenario.select_list("cart", market, scores, [item])
                expected["similar"][market, item] = scenario.select_list("similar", market, scores, [item, *cart])
    assert {name: {(row["market"], row["user"]): get_items(row) for row in rows[name]} for name in rows} == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_trending_and_default_lists_match_brute_force(seed):
    scenario = Scenario(seed)
    options = {
        "hot": {"kind": "trending", **scenario.draw_rules()},
        "genres": {"kind": "trending", "by_group": True, **scenario.draw_rules(), "max_per_group": 0},
        "home": {"kind": "for_you", "distinct_from": ["hot"], "explore": 2, **scenario.draw_rules()},
    }
    rows = scenario.run_block("recommend_defaults", options)
    actual = {(name, row["market"], row["group"]): get_items(row) for name in rows for row in rows[name]}
    expected = {}
    for market in (None, *MARKETS):
        for name, group in [("hot", None), *(("genres", group) for group in (None, *GROUPS))]:
            members = [item for item in range(ITEM_COUNT) if group is None or group in scenario.groups[item]]
            expected[name, market, group] = scenario.select_list(name, market, scenario.item_scores, only=members)
        hot = expected["hot", market, None]
        expected["home", market, None] = scenario.select_list("home", market, scenario.user_counts, hot)
    assert actual == expected


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_audiences_match_brute_force(seed):
    scenario = Scenario(seed, user_count=60)
    chosen = scenario.random.choice(ITEM_COUNT, 12).tolist()
    options = {"campaign": {"kind": "audience", "n": 5, "items": chosen, "blocked_groups": ["War"]}}
    actual = defaultdict(list)
    for row in scenario.run_block("recommend_for_users", options)["campaign"]:
        actual[row["market"], row["item"]].append(row["user"])
    recency = 0.5 ** (np.where(scenario.seen, scenario.idle_days, np.inf).min(axis=1) / 60)
    scores = recency * (scenario.item_factors @ scenario.user_factors.T + 0.01 * np.log1p(scenario.seen.sum(axis=1)))
    expected = {}
    for market in set(scenario.user_markets):
        for item in set(chosen) & set(scenario.list_allowed_items("campaign", market)):
            users = [user for user in np.argsort(-scores[item]) if scenario.user_markets[user] == market]
            expected[market, item] = [user for user in users if not scenario.hidden[user, item]][:5]
    assert actual == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_explored_lists_keep_every_rule(seed):
    scenario = Scenario(seed)
    options = {"home": {"kind": "for_you", "explore": 2, **scenario.draw_rules()}}
    rows = scenario.run_block("recommend_for_users", options)["home"]
    cap = scenario.placements["home"].settings.max_per_group or np.inf
    for row in rows:
        user, items = row["user"], get_items(row)
        plain = scenario.select_for_you("home", user)
        drawn = [entry for entry in row["recommendations"] if SOURCE_NAMES[entry["source"]] == "explore"]
        kept_count = len(items) - len(drawn)
        assert len(set(items)) == len(items) == len(plain) and items[:kept_count] == plain[:kept_count]
        assert len(drawn) <= 2 and all(0 < entry["probability"] <= 1 for entry in drawn)
        assert all(entry["probability"] is None for entry in row["recommendations"][:kept_count])
        allowed = set(scenario.list_allowed_items("home", scenario.user_markets[user]))
        assert set(items[kept_count:]) <= allowed - set(plain) - set(np.flatnonzero(scenario.hidden[user]))
        assert all(
            count <= cap for count in Counter(group for item in items for group in scenario.groups[item]).values()
        )


def test_stored_probability_is_the_frequency_of_the_draw_and_follows_taste():
    scenario = Scenario(0, user_count=4000)
    scenario.user_markets = [None] * 4000
    for values in (scenario.user_factors, scenario.seen, scenario.hidden):
        values[:] = values[0]
    rows = scenario.run_block("recommend_for_users", {"home": {"kind": "for_you", "n": 3, "explore": 1}})["home"]
    draws = pd.DataFrame([row["recommendations"][-1] for row in rows]).groupby("item")["probability"]
    probabilities = draws.mean()
    assert probabilities.sum() == pytest.approx(1, abs=0.005) and len(probabilities) > 5
    assert (abs(draws.size() / 4000 - probabilities) < 4 * np.sqrt(probabilities / 4000)).all()
    cosines = scenario.compute_cosines(scenario.user_factors[0])[probabilities.index]
    assert (np.argsort(cosines) == np.argsort(probabilities.to_numpy())).all()


def test_draws_depend_only_on_the_user_and_the_date():
    def draw_lists(scenario, day):
        rows = scenario.run_block("recommend_for_users", {"home": {"kind": "for_you", "explore": 2}}, day=day)["home"]
        return {row["user"]: get_items(row) for row in rows}

    lists, subset = draw_lists(Scenario(1), date(2024, 3, 1)), Scenario(1)
    subset.seen[:10] = False
    assert draw_lists(subset, date(2024, 3, 1)) == {user: lists[user] for user in range(10, 25)}
    later_lists = draw_lists(Scenario(1), date(2024, 3, 2))
    assert sum(lists[user] != later_lists[user] for user in lists) > 12


def test_pool_holds_the_new_and_the_less_recommended_items():
    scenario = Scenario(2)
    eligible = np.flatnonzero(scenario.eligible).tolist()
    by_exposure = sorted(eligible, key=lambda item: (scenario.exposure[item], scenario.user_counts[item]))
    expected = {*by_exposure[: (len(eligible) + 1) // 2], *(item for item in eligible if scenario.ages[item] <= 14)}
    assert set(select_pool(ItemIndex.from_catalogue(scenario.build_tables({})["catalogue"]), 0)) == expected


@pytest.mark.parametrize("kind", ["for_you", "buy_again"])
@pytest.mark.parametrize("seed", SEEDS[:10])
def test_invariants_accept_correct_lists_and_name_each_fault(seed, kind):
    scenario = Scenario(seed)
    scenario.user_markets = ["DE"] * 25
    rows = scenario.run_block("recommend_for_users", {"row": {"kind": kind, **scenario.draw_rules()}})["row"]
    lists = pd.DataFrame([{"key": row["user"], **entry} for row in rows for entry in row["recommendations"]])
    items = ItemIndex.from_catalogue(scenario.build_tables({})["catalogue"])
    hidden, seen = (
        pd.DataFrame(np.argwhere(mask), columns=["key", "item"]) for mask in (scenario.hidden, scenario.seen)
    )
    context = {"excluded": hidden} if kind == "for_you" else {"candidates": seen}

    def find_faults(lists, **changes):
        sample = ListSample(pd.RangeIndex(25), lists, **context | changes)
        return set(+count_faults(sample, items, scenario.placements["row"].settings, "DE"))

    first_row = lists[:1]
    assert find_faults(lists) == set()
    assert find_faults(lists[1:]) == {"list length"}
    assert find_faults(lists.assign(score=np.nan)) == {"finite"}
    assert find_faults(lists, shown_elsewhere=first_row) == {"repeated items"}
    assert "repeated items" in find_faults(pd.concat([lists, first_row]))
    assert "seen items" in find_faults(lists, excluded=first_row)
    for item in (scenario.markets.index({"FR"}), np.argmin(scenario.eligible), ITEM_COUNT):
        assert "blocked items" in find_faults(pd.concat([lists[1:], first_row.assign(item=item)]))
    assert "blocked items" in find_faults(lists, candidates=lists[1:])
