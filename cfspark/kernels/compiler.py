"""Compiles kernels on first use. The disk cache is optional, and safe to share between processes and CPU types."""

import logging
import zlib
from collections.abc import Callable
from functools import cache, wraps
from importlib.resources import files
from typing import Any

from llvmlite.binding import get_host_cpu_features
from numba import njit

type Kernel = Callable[..., Any]

NUMBA_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def compile_kernel(function: Kernel, signature: str, variant: object = "") -> Kernel:
    """Compile `function` with Numba, or load it from the disk cache.

    Args:
        function: The Python function to compile.
        signature: Its only Numba signature.
        variant: Distinguishes closures of one function. Each variant has a separate cache file, so workers that
            compile different variants concurrently cannot load each other's code.
    Returns: The compiled function.
    """
    function.__qualname__ = f"{function.__name__}{variant}_{_compute_build_id()}"
    try:
        return njit(signature, cache=True, **NUMBA_OPTIONS)(function)
    except RuntimeError, OSError:
        logging.getLogger(__name__).warning(
            "Numba has no writable cache directory, so every new worker recompiles kernel %s. "
            "Set NUMBA_CACHE_DIR to a writable local directory.",
            function.__name__,
        )
        return njit(signature, **NUMBA_OPTIONS)(function)


def define_kernel(signature: str) -> Callable[[Kernel], Kernel]:
    """Return a decorator that compiles a function for `signature` when the function is first called."""

    def decorate_function(function: Kernel) -> Kernel:
        get_compiled_function = cache(lambda: compile_kernel(function, signature))

        @wraps(function)
        def call_kernel(*arguments: Any) -> Any:
            return get_compiled_function()(*arguments)

        return call_kernel

    return decorate_function


@cache
def _compute_build_id() -> str:
    # Numba detects changes only in the file that defines a kernel, and its cache index races between CPU types.
    sources = sorted(file.read_bytes() for file in files(__package__).iterdir() if file.name.endswith(".py"))
    return f"{zlib.crc32(b''.join(sources) + get_host_cpu_features().flatten().encode()):08x}"
