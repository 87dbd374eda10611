"""What a first call compiles, so that it cannot grow unseen. benchmarks/waiting.py has the times."""

import re

import jax
import numpy as np
import pytest
from jax._src import compiler

import jlrs

# Programs, and the HLO instructions that JAX hands to XLA in them. Each bound is a little above the count.
BOUNDS = {"fit": (3, 200), "entries": (26, 1100), "study": (8, 7700)}


def fit(rng):
    theta, A = rng.normal(size=(10, 2)), rng.normal(size=(500, 10, 10))
    found = jlrs.fit(jlrs.Dense(A), np.tensordot(A, theta @ theta.T) + rng.normal(size=500), 2)
    found.interval(jlrs.Entries([0], [1], (10, 10)))


def entries(rng):
    theta, (rows, cols) = rng.normal(size=(800, 2)), rng.integers(0, 800, (2, 40_000))
    y = np.sum(theta[rows] * theta[cols], 1) + rng.normal(size=len(rows))
    jlrs.fit(jlrs.Entries(rows, cols, (800, 800)), y, 2).interval(
        jlrs.Entries(np.arange(50), np.arange(50) + 1, (800, 800))
    )


def study(rng):
    jlrs.simulate(rng.normal(size=(10, 2)) / 3, "gaussian", n=2000, loss="logistic", replicates=2, key=0)


@pytest.mark.long
@pytest.mark.parametrize("call", [fit, entries, study])
def test_a_first_call_compiles_no_more_than_it_did(call, rng, monkeypatch):
    sizes, original = [], compiler.compile_or_get_cached

    def counting(backend, module, *arguments, **options):
        sizes.append(len(re.findall(r"^ +%\S+ = ", str(module), re.M)))
        return original(backend, module, *arguments, **options)

    monkeypatch.setattr(compiler, "compile_or_get_cached", counting)
    jax.clear_caches()
    call(rng)
    programs, instructions = BOUNDS[call.__name__]
    assert 0 < len(sizes) <= programs and 0 < sum(sizes) <= instructions, (len(sizes), sum(sizes))
