"""Timing helpers. The Python 3.14 peers import this module too."""

import os
import time

CORE_COUNT = os.process_cpu_count()


def measure_seconds(action):
    """Return the wall-clock time of `action()`."""
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def measure_best_seconds(action):
    """Return the shortest wall-clock time of three calls of `action`."""
    return min(measure_seconds(action) for _ in range(3))


def extrapolate_seconds(action, fraction):
    """Estimate the time of `action(1)` linearly from `action(fraction)`. The fixed cost, `action(0)`, counts once."""
    if fraction >= 1:
        return measure_seconds(lambda: action(1))
    cold_fixed_seconds = measure_seconds(lambda: action(0))
    warm_fixed_seconds = measure_seconds(lambda: action(0))
    return cold_fixed_seconds + max(measure_seconds(lambda: action(fraction)) - warm_fixed_seconds, 0) / fraction
