"""Serial NumPy and Numba routines on plain arrays. Spark supplies the parallelism and is never imported here."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
