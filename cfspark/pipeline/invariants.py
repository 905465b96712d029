"""What must hold for every list, checked on samples and independently of the code that makes the lists."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from cfspark.config import Lists
from cfspark.kernels import Array
from cfspark.kernels.arrays import lookup_indices
from cfspark.ranking.base import ItemIndex
from cfspark.ranking.rules import find_allowed_items

FAULT_NAMES = "seen items", "blocked items", "repeated items", "list length"


@dataclass(frozen=True)
class ListSample:
    """Some lists of one placement in one market. The frames have the columns (key, item), and may have other keys.

    Attributes:
        keys: The users, items or groups whose lists are checked.
        rows: Their lists, with the columns `score` and `source`.
        excluded: Items that a key's history excludes.
        shown_elsewhere: The rows of the placements in `distinct_from`.
        candidates: The only items that a key may be given, apart from exploration; None for all.
    """

    keys: pd.Index
    rows: pd.DataFrame
    excluded: pd.DataFrame | None = None
    shown_elsewhere: pd.DataFrame | None = None
    candidates: pd.DataFrame | None = None


def count_faults(sample: ListSample, items: ItemIndex, settings: Lists, market: str | None = None) -> Counter[str]:
    """Return the number of violations for each of `FAULT_NAMES`, and for `finite`.

    A list has a wrong length if it exceeds `n` or a group cap, or is short although an item could be added.
    """
    rows = sample.rows[sample.rows["key"].isin(sample.keys)]
    is_allowed = find_allowed_items(items, settings) & items.find_market_items(market)
    listed, excluded, shown_elsewhere = (
        _to_matrix(frame, sample.keys, items) for frame in (rows, sample.excluded, sample.shown_elsewhere)
    )
    faults = {
        "finite": np.count_nonzero(~np.isfinite(rows["score"].to_numpy(float))),
        "seen items": listed.multiply(excluded).nnz,
        "blocked items": len(rows) - (listed @ is_allowed).sum(),
        "repeated items": listed.sum() - listed.nnz + listed.multiply(shown_elsewhere).nnz,
    }
    lengths = np.bincount(sample.keys.get_indexer(rows["key"]), minlength=len(sample.keys))
    group_counts = listed @ items.groups.sign()
    cap = settings.max_per_group or np.inf
    is_too_long = (lengths > settings.n) | ((group_counts > cap).sum(axis=1) > 0)
    short_rows = np.flatnonzero(lengths < settings.n)
    full_groups, unavailable = (group_counts >= cap)[short_rows], (listed + excluded + shown_elsewhere)[short_rows]
    if sample.candidates is None:
        open_counts = _count_open_items(full_groups, items, is_allowed)
        open_counts -= _count_open_entries(unavailable, full_groups, items, is_allowed)
    else:
        candidates = _to_matrix(sample.candidates, sample.keys, items)
        ranked = _to_matrix(rows[rows["source"] != "explore"], sample.keys, items)
        faults["blocked items"] += ranked.nnz - ranked.multiply(candidates).nnz
        available = candidates[short_rows].sign() > unavailable.sign()
        open_counts = _count_open_entries(available, full_groups, items, is_allowed)
    faults["list length"] = np.count_nonzero(is_too_long) + np.count_nonzero(open_counts)
    return Counter({name: int(count) for name, count in faults.items()})


def _to_matrix(pairs: pd.DataFrame | None, keys: pd.Index, items: ItemIndex) -> sparse.csr_array:
    """Return the number of `pairs` for each key and item."""
    shape = len(keys), len(items)
    if pairs is None or pairs.empty:
        return sparse.csr_array(shape, dtype=np.int32)
    rows = keys.get_indexer(pairs["key"])
    columns = lookup_indices(pa.array(pairs["item"]).cast(items.ids.type), items.ids)
    is_known = (rows >= 0) & (columns >= 0)
    return sparse.csr_array((np.ones(is_known.sum(), np.int32), (rows[is_known], columns[is_known])), shape)


def _count_open_items(full_groups: sparse.csr_array, items: ItemIndex, is_allowed: Array) -> Array:
    """Return, for each row of `full_groups`, the number of allowed items that are in none of its groups."""
    members = items.groups[np.flatnonzero(is_allowed)].T.tocsr()
    counts_by_groups: dict[bytes, int] = {}
    counts = np.empty(full_groups.shape[0], np.int64)
    for row in range(len(counts)):
        groups = full_groups.indices[full_groups.indptr[row] : full_groups.indptr[row + 1]]
        if groups.tobytes() not in counts_by_groups:
            counts_by_groups[groups.tobytes()] = members.shape[1] - len(np.unique(members[groups].indices))
        counts[row] = counts_by_groups[groups.tobytes()]
    return counts


def _count_open_entries(
    entries: sparse.csr_array, full_groups: sparse.csr_array, items: ItemIndex, is_allowed: Array
) -> Array:
    """Like `_count_open_items`, among each row's `entries`."""
    rows, columns = entries.nonzero()
    is_open = is_allowed[columns] & (full_groups[rows].multiply(items.groups[columns]).sum(axis=1) == 0)
    return np.bincount(rows[is_open], minlength=entries.shape[0])
