"""Counts of one list's items by group. Item i has the groups `groups[indptr[i]:indptr[i + 1]]`."""

from numba.extending import register_jitable

from cfspark.kernels import Array


@register_jitable
def has_full_group(indptr: Array, groups: Array, counts: Array, item: int, cap: int) -> bool:
    """Return whether a group of `item` has reached `cap`."""
    is_full = False
    for entry in range(indptr[item], indptr[item + 1]):
        is_full |= counts[groups[entry]] >= cap
    return is_full


@register_jitable
def add_to_groups(indptr: Array, groups: Array, counts: Array, item: int, increment: int) -> None:
    """Add `increment` to the count of each group of `item`."""
    for entry in range(indptr[item], indptr[item + 1]):
        counts[groups[entry]] += increment
