"""Allocation of hash buckets to variants."""

import random

import pytest

from cfspark import Config, InputError
from cfspark.data.assignment import allocate_buckets, build_variant_column, compute_shares


def expand_allocation(allocation):
    return {name: {bucket for bounds in ranges for bucket in range(*bounds)} for name, ranges in allocation.items()}


def test_changing_one_share_moves_only_that_variants_users():
    generator = random.Random(0)
    shares, allocation = {}, {}
    for _ in range(60):
        name, previous = generator.choice("abcd"), expand_allocation(allocation)
        previous_share = shares.get(name, 0)
        shares[name] = generator.randint(1, 2400) / 10_000
        allocation = allocate_buckets(shares, allocation)
        buckets = expand_allocation(allocation)
        assert compute_shares(allocation) == pytest.approx(shares | {"control": 1 - sum(shares.values())})
        assert sum(map(len, buckets.values())) == len(set().union(*buckets.values()))
        assert all(buckets[other] == previous[other] for other in previous.keys() - {name})
        old_buckets = previous.get(name, set())
        assert buckets[name] >= old_buckets if shares[name] >= previous_share else buckets[name] <= old_buckets


def test_users_are_split_by_share_and_by_salt(spark):
    allocation = allocate_buckets({"a": 0.1, "b": 0.3}, {})
    columns = [build_variant_column(allocation, salt).alias(salt) for salt in ("first", "second")]
    variants = spark.range(20_000).toDF("user").select(*columns).toArrow().to_pandas()
    fractions = variants["first"].value_counts(normalize=True).to_dict()
    assert fractions == pytest.approx({"control": 0.6, "a": 0.1, "b": 0.3}, abs=0.01)
    assert (variants["first"] == variants["second"]).mean() == pytest.approx(0.6**2 + 0.1**2 + 0.3**2, abs=0.02)
    assert (
        "".join(name[0] for name in variants["first"][:20]) == "bcbccacccbcbbcbbbccb"
    )  # running experiments depend on these values


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ({"a": {"share": 0.5, "lists": {"nn": 3}}}, "variants.a: Unknown setting lists.nn"),
        ({"a": {"share": 0.5, "checks": {}}}, "Unknown setting variants.a.checks"),
        ({"a": {"share": 0.5}, "b": {"share": 0.5}}, "leaves no control"),
        ({"control": {"share": 0.5}}, "reserved"),
        ({"a'b": {"share": 0.5}}, "a'b"),
    ],
)
def test_invalid_variant_is_named(variants, message):
    with pytest.raises(InputError, match=message):
        Config(variants=variants)


def test_variant_overrides_only_its_own_keys():
    config = Config(events={"weights": {"buy": 5}}, variants={"a": {"share": 0.1, "events": {"weights": {"view": 2}}}})
    assert config.resolve_variant("a").events.weights == {"buy": 5, "view": 2}
