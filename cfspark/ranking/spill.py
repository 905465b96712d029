"""Arrays and tables that are backed by an anonymous temporary file when they exceed a memory budget."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from cfspark.kernels import Array


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike, max_bytes: float) -> Array:
    """Return an array of zeros, which is memory-mapped if it is larger than `max_bytes`."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= max_bytes:
        return np.zeros(shape, dtype)
    with _create_temporary_file() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def copy_array(array: Array, max_bytes: float) -> Array:
    """Return a copy of `array`, which is memory-mapped if it is larger than `max_bytes`."""
    copy = allocate_array(array.shape, array.dtype, max_bytes)
    copy[:] = array
    return copy


def concat_tables(tables: Iterator[pa.Table], max_bytes: float) -> pa.Table:
    """Concatenate one or more `tables`. The result is memory-mapped if it is larger than `max_bytes`."""
    buffered: list[pa.Table] = []
    byte_count = 0
    for table in tables:
        buffered.append(table)
        byte_count += table.nbytes
        if byte_count > max_bytes:
            break
    else:
        return pa.concat_tables(buffered)
    with _create_temporary_file() as file:
        with pa.ipc.new_stream(file, buffered[0].schema) as writer:
            for table in chain(buffered, tables):
                writer.write_table(table)
        file.flush()
        return pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0))).read_all()


def _create_temporary_file() -> IO[bytes]:
    # Spark sets the variable in its Python workers.
    return tempfile.TemporaryFile(dir=os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None)
