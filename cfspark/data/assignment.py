"""Assignment of users to A/B variants.

A salted hash puts each user in one of `BUCKET_COUNT` buckets, and each variant owns some buckets. A release inherits
its parent's allocation, so changing one variant's share moves users only between that variant and the control.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby, islice
from operator import or_
from zlib import crc32

from pyspark.sql import Column
from pyspark.sql import functions as F

from cfspark.config.variants import CONTROL

type BucketRanges = Sequence[tuple[int, int]]  # half-open, in the order in which the variant acquired them

BUCKET_COUNT = 10_000


def allocate_buckets(
    shares: Mapping[str, float], previous: Mapping[str, BucketRanges]
) -> dict[str, list[tuple[int, int]]]:
    """Give each variant its share of the buckets, keeping as many of its `previous` ones as possible."""
    counts = {name: max(round(share * BUCKET_COUNT), 1) for name, share in sorted(shares.items())}
    buckets = {name: _expand_ranges(previous.get(name, ()))[:count] for name, count in counts.items()}
    for name, count in counts.items():
        allocated = {bucket for owned in buckets.values() for bucket in owned}
        # The start depends on the name, so that successive experiments do not all get the same users.
        candidates = ((crc32(name.encode()) + offset) % BUCKET_COUNT for offset in range(BUCKET_COUNT))
        buckets[name] += islice(
            (bucket for bucket in candidates if bucket not in allocated), count - len(buckets[name])
        )
    return {name: _compress_ranges(owned) for name, owned in buckets.items()}


def compute_shares(allocation: Mapping[str, BucketRanges]) -> dict[str, float]:
    """Return the fraction of the buckets that the control and each variant have."""
    counts = {name: len(_expand_ranges(ranges)) for name, ranges in allocation.items()}
    counts = {CONTROL: BUCKET_COUNT - sum(counts.values())} | counts
    return {name: count / BUCKET_COUNT for name, count in counts.items()}


def build_variant_column(allocation: Mapping[str, BucketRanges], salt: str) -> Column:
    """Return the variant name of the column `user`. The hash must never change."""
    bucket = F.pmod(F.xxhash64(F.lit(salt), F.col("user").cast("string")), F.lit(BUCKET_COUNT))
    variant = F.lit(CONTROL)
    for name, ranges in allocation.items():
        is_member = reduce(or_, (bucket.between(start, stop - 1) for start, stop in ranges), F.lit(False))
        variant = F.when(is_member, name).otherwise(variant)
    return variant


def _expand_ranges(ranges: BucketRanges) -> list[int]:
    return [bucket for start, stop in ranges for bucket in range(start, stop)]


def _compress_ranges(buckets: Sequence[int]) -> list[tuple[int, int]]:
    runs = (list(run) for _, run in groupby(enumerate(buckets), lambda pair: pair[1] - pair[0]))
    return [(run[0][1], run[-1][1] + 1) for run in runs]
