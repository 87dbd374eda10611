"""Clocks, memory gauges and the machine's limits."""

import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np


def timed(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def median_time(run, rounds=3):
    run()
    return float(np.median([timed(run)[0] for _ in range(rounds)]))


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_peak(run):
    """The bytes that the process held at its peak during a run, and the run's result. It needs Linux.

    On a GPU it is the device's peak so far, since that gauge cannot be reset.
    """
    if jax.default_backend() != "cpu":
        result = run()
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"], result
    if not Path("/proc/self/clear_refs").exists():
        return None, run()
    Path("/proc/self/clear_refs").write_text("5")
    result = run()
    return _resident("VmHWM"), result


def limits(dtype):
    """Bytes a second in a large matrix-vector product, and operations a second in a large matrix product."""
    size = 1 if jax.default_backend() == "cpu" else 4
    wide, square = jnp.ones((4000 * size, 8000 * size), dtype), jnp.ones((2000 * size, 2000 * size), dtype)
    product, vector = jax.jit(jnp.matmul), jnp.ones(wide.shape[1], dtype)
    return {
        "bytes a second": wide.nbytes / median_time(lambda: product(wide, vector), 5),
        "operations a second": 2 * len(square) ** 3 / median_time(lambda: product(square, square)),
    }
