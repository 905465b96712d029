from decimal import Decimal

import numpy as np
import pytest

from cfspark.schemas.ids import normalise_id


@pytest.mark.parametrize(
    "value", [17850, 17850.0, "17850.0", " 17850.000\t", np.int32(17850), np.float32(17850), Decimal("17850.00")]
)
def test_spellings_of_a_whole_number_are_one_id(value):
    assert normalise_id(value) == "17850"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("007", "007"),
        ("v1.0", "v1.0"),
        (1.5, "1.5"),
        (2**63 - 1, str(2**63 - 1)),
        (b"\x0a", "0a"),
        (None, None),
        (np.nan, None),
    ],
)
def test_other_values_keep_their_text(value, expected):
    assert normalise_id(value) == expected
