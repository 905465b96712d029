"""The text form of a user or item id, or of an attribute, that is given as a Python value."""

import re
from collections.abc import Iterable
from decimal import Decimal
from numbers import Integral, Real

LIST_SEPARATORS = "[|;,]"  # between the labels in one cell; valid in both Python and Java
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+", re.ASCII)
_PADDING = " \t\r\u00a0"


def normalise_id(value: object) -> str | None:
    """Return the text under which ingestion stores the id `value`, or None if `value` is null or NaN.

    Padding is trimmed, a whole number loses its fractional part (`17850.0` is `"17850"`), and bytes become
    hexadecimal digits.
    """
    if value is None:
        return None
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real | Decimal):
        if value != value:
            return None
        if float(value).is_integer():
            return str(int(value))  # type: ignore[arg-type]
    if isinstance(value, bytes):
        return value.hex()
    text = str(value).strip(_PADDING)
    match = _WHOLE_NUMBER.fullmatch(text)
    return match[1] if match else text


def format_attributes(column: str, values: object) -> set[str]:
    """Return the attributes that ingestion stores for the cell `values` of `column`: one value, or several."""
    if isinstance(values, str):
        values = re.split(LIST_SEPARATORS, values)
    labels = map(normalise_id, values if isinstance(values, Iterable) else [values])
    return {f"{column}={label.lower()}" for label in labels if label}
