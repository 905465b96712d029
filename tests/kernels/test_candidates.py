"""The candidate kernels against plain Python, on random rows that may be empty."""

import numpy as np
import pytest

from cfspark.kernels.candidates import divide_by_row_maximum, find_entries, merge_rows, rank_within_rows, select_top_k
from cfspark.kernels.heap import TopK

ROW_COUNT, ITEM_COUNT = 40, 12


def make_rows(random):
    rows = [random.permutation(ITEM_COUNT)[: random.integers(ITEM_COUNT)] for _ in range(ROW_COUNT)]
    items = np.concatenate(rows).astype(np.int32)
    scores = random.integers(-3, 4, len(items)).astype(np.float32)
    return TopK(np.cumsum([0, *map(len, rows)]), items, scores)


def split_rows(indptr, values):
    return [row.tolist() for row in np.split(values, indptr[1:-1])]


@pytest.fixture(params=range(3))
def random(request):
    return np.random.default_rng(request.param)


def test_merged_rows_are_the_union_in_order_of_appearance(random):
    sources = [make_rows(random) for _ in range(3)]
    indptr, items, positions = merge_rows(sources, ITEM_COUNT)
    rows = zip(*(split_rows(source.indptr, source.items) for source in sources), strict=True)
    assert split_rows(indptr, items) == [list(dict.fromkeys(first + second + third)) for first, second, third in rows]
    for source, source_positions in zip(sources, positions, strict=True):
        assert items[source_positions].tolist() == source.items.tolist()
        assert (np.searchsorted(indptr, source_positions, "right") - 1).tolist() == source.row_indices.tolist()


def test_entries_are_found_in_their_own_row_only(random):
    candidates, stored = make_rows(random), make_rows(random)
    entries = {pair: index for index, pair in enumerate(zip(stored.row_indices, stored.items, strict=True))}
    expected = [entries.get(pair, -1) for pair in zip(candidates.row_indices, candidates.items, strict=True)]
    assert find_entries(candidates.indptr, candidates.items, stored.to_csr(ITEM_COUNT)).tolist() == expected


def test_top_k_breaks_ties_by_item_and_skips_masked_scores(random):
    indptr, items, scores = make_rows(random)
    scores[scores == 0] = -np.inf
    top_k = select_top_k(indptr, items, scores, 4)
    rows = zip(split_rows(indptr, -scores), split_rows(indptr, items), strict=True)
    expected = [[item for key, item in sorted(zip(*row, strict=True)) if key < np.inf][:4] for row in rows]
    assert split_rows(top_k.indptr, top_k.items) == expected


def test_row_ranks_and_ratios(random):
    indptr, _, values = make_rows(random)
    rows = split_rows(indptr, values)
    ranks = [min(sum(other < value for other in row), 5) for row in rows for value in row]
    assert rank_within_rows(indptr, values, 5).tolist() == ranks
    ratios = [value / max(row) if max(row) > 0 else 0 for row in rows for value in row]
    assert divide_by_row_maximum(indptr, values).tolist() == pytest.approx(ratios)
