"""Matrix factorisations that are safe under `vmap` on a CPU.

jaxlib splits a batched factorisation over its thread pool and blocks until it ends. When as many run at once
as there are cores, every thread waits and none works. One matrix at a time never uses the pool.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap` on a CPU, loop over the batch. That also keeps each member's temporaries in the cache."""
    sequential = jax.custom_batching.sequential_vmap(function)
    return lambda *arrays: (sequential if jax.default_backend() == "cpu" else function)(*arrays)


eigh = one_at_a_time(lambda A: tuple(jnp.linalg.eigh(A)))
qr = one_at_a_time(lambda A: tuple(jnp.linalg.qr(A)))
svd = one_at_a_time(lambda A: tuple(jnp.linalg.svd(A, full_matrices=False)))
cholesky = one_at_a_time(lambda A: lax.linalg.cholesky(A, symmetrize_input=False))
cholesky_solve = one_at_a_time(lambda factor, b: jax.scipy.linalg.cho_solve((factor, True), b))
