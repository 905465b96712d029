import numpy as np
import pyarrow as pa
import pytest

from cfspark.kernels.arrays import encode_ids, lookup_sorted_indices


@pytest.mark.parametrize("make_id", [int, lambda number: f"{'aZé𝄞'[number % 4]}{number}"])
@pytest.mark.parametrize("seed", range(5))
def test_sorted_lookup_equals_a_dictionary_lookup(make_id, seed):
    random, id_type = np.random.default_rng(seed), pa.infer_type([make_id(0)])
    known, queries = ([make_id(number) for number in random.integers(-30, 30, size)] for size in (10 * seed, 50))
    sorted_ids = encode_ids(pa.chunked_array([known], id_type))[0]
    expected = {value: index for index, value in enumerate(sorted_ids.to_pylist())}
    actual = lookup_sorted_indices(pa.chunked_array([queries[:20], [], queries[20:]], id_type), sorted_ids)
    assert actual.tolist() == [expected.get(value, -1) for value in queries]
