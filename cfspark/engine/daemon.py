"""The Python worker daemon of the local session. It preloads the libraries, so that a forked worker starts at once.

With Spark's default daemon, each worker compiles PySpark from a zip file of sources and imports the libraries again.
"""

import gc
import sys
from importlib import import_module

PRELOADED_MODULES = ("pandas", "pyspark.worker", "cfspark.factorisation.half_step")


def run_daemon() -> None:
    """Import PRELOADED_MODULES, initialise Numba, and serve Spark's requests for workers."""
    # Use the installed PySpark, which has bytecode. This must precede the first import of PySpark.
    sys.path[:] = [path for path in sys.path if not path.endswith((".zip", ".jar")) or "pyspark" not in path]

    daemon = import_module("pyspark.daemon")
    for name in PRELOADED_MODULES:
        import_module(name)
    quantisation = import_module("cfspark.kernels.quantisation")
    factors = import_module("numpy").zeros((1, 1), "float32")
    quantisation.quantise(factors).dequantise()  # The first kernel call of a process initialises the compiler.
    gc.freeze()
    daemon.manager()


if __name__ == "__main__":
    run_daemon()
