"""Time and peak memory of learned priors on a 100,000 x 100,000 matrix of rank 5, with 10 million entries."""

import resource
import time

import jax
import numpy as np

import jlrs

jax.config.update("jax_enable_x64", True)
SIZE, ENTRIES, RANK = 100_000, 10_000_000, 5
rng = np.random.default_rng(0)
left, right = rng.normal(size=(2, SIZE, RANK))


def cells(count):
    rows, cols = rng.integers(SIZE, size=(2, count), dtype=np.int32)
    return jlrs.Entries(rows, cols, (SIZE, SIZE)), sum(left[rows, j] * right[cols, j] for j in range(RANK))


(X, z), (targets, truth) = cells(ENTRIES), cells(1000)
start = time.perf_counter()
fit = jlrs.fit(
    X,
    z + rng.normal(size=ENTRIES),
    RANK,
    prior="auto",
    structure="rectangular",
    intercept=True,
    effects="both",
)
print(f"{fit.status.name} at rank {fit.effective_rank} in {time.perf_counter() - start:.0f} s", flush=True)
start, found = time.perf_counter(), fit.interval(targets)
covered = np.mean((found.lower <= truth) & (truth <= found.upper))
print(f"1,000 intervals in {time.perf_counter() - start:.0f} s cover {covered:.3f}")
print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
