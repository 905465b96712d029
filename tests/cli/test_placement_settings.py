"""How placements inherit from `[lists]`, and which settings are rejected."""

import pytest

from cfspark import InputError
from cfspark.config import build_config

ITEMS = {"path": "items.csv", "group": "genre"}


def resolve_placements(placements, **sections):
    return build_config({"items": ITEMS, "placements": placements} | sections).resolve_placements()


def test_placements_inherit_the_rules_of_lists():
    lists = {
        "n": 7,
        "max_per_group": 2,
        "explore": 1,
        "blocked": ["a"],
        "groups": ["Drama"],
        "distinct_from": ["again"],
    }
    options = {
        "home": {"kind": "for_you", "blocked": ["b"], "max_per_group": 0, "groups": []},
        "again": {"kind": "buy_again"},
        "genres": {"kind": "trending", "by_group": True},
    }
    placements = resolve_placements(options, lists=lists)
    home, again, genres = (placements[name].settings for name in options)
    assert (home.n, home.explore, home.blocked, home.max_per_group, home.groups) == (7, 1, ("a", "b"), None, ())
    assert (again.explore, again.max_per_group, again.groups, again.exclude) == (0, 2, ("Drama",), {"*": "none"})
    assert genres.max_per_group is None and not home.distinct_from
    assert list(placements).index("again") < list(placements).index("lists")


@pytest.mark.parametrize(
    ("placements", "expected"),
    [
        ({"row": {"kind": "by_again"}}, "placements.row.kind = 'by_again'"),
        ({"row": {"kind": "for_you", "group": ["a"]}}, "Did you mean placements.row.groups"),
        ({"row": {"kind": "for_you", "by_group": True}}, "does not take by_group"),
        ({"row": {"kind": "audience"}}, "needs items"),
        ({"row": {"kind": "for_you", "n": 2, "explore": 3}}, "placements.row.explore = 3 exceeds"),
        ({"row": {"kind": "for_you", "distinct_from": ["list"]}}, "no placement 'list'. Did you mean 'lists'"),
        ({"row": {"kind": "for_you", "distinct_from": ["row"]}}, "cycle: row -> row"),
        ({"row": {"kind": "similar_items", "distinct_from": ["lists"]}}, "not for the same items"),
        ({"../row": {"kind": "for_you"}}, "name '../row' is invalid"),
        ({"Lists": {"kind": "for_you"}}, "name 'Lists' is invalid"),
    ],
)
def test_invalid_placement_is_named(placements, expected):
    with pytest.raises(InputError, match=expected):
        resolve_placements(placements)


def test_group_rule_needs_a_group_column():
    with pytest.raises(InputError, match="placements.row.groups needs items.group"):
        resolve_placements({"row": {"kind": "for_you", "groups": ["Drama"]}}, items={"path": "items.csv"})
