"""Matrix factorisations that are safe under `vmap` on a CPU.

jaxlib splits a batched factorisation over its thread pool and blocks until it ends. When as many run at once
as there are cores, every thread waits and none works. One matrix at a time never uses the pool.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array

from jlrs._jax.derivatives import constant, with_derivatives_of
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import fori_loop, when
from jlrs._jax.tracing import platform

T = TypeVar("T")
_TALL = 1000  # rows, from which the Gram matrix is the quicker way


def _sequential(function: Callable[..., T]) -> Callable[..., T]:
    sequential = jax.custom_batching.sequential_vmap(function)

    def run(*arrays: Array) -> T:
        if on_host():
            return function(*arrays)
        if jax.default_backend() == "cpu":
            return sequential(*arrays)
        return lax.platform_dependent(*arrays, cpu=sequential, default=function)  # a GPU's host has a CPU too

    return run


def one_at_a_time(function: Callable[..., T]) -> Callable[..., T]:
    """Under `vmap` on a CPU, loop over the batch. That also keeps each member's temporaries in the cache.

    Derivatives, which cannot pass backwards through that loop, are batched as usual.
    """

    def run(*arrays: Array) -> T:
        if on_host():
            return function(*arrays)
        return with_derivatives_of(function, _sequential(function)(*constant(arrays)), *arrays)

    return run


def _nan_on_failure(decompose: Callable[[Array], T]) -> Callable[[Array], T]:
    """NumPy raises where JAX gives NaN."""

    def run(A: Array) -> T:
        try:
            return decompose(A)
        except np.linalg.LinAlgError:
            return jax.tree.map(lambda a: a * np.nan, decompose(xp.eye(len(A), A.shape[1], dtype=A.dtype)))

    return _sequential(run)


def _cholesky_solve(factor: Array, b: Array) -> Array:
    return (scipy if on_host() else jax.scipy).linalg.cho_solve((factor, True), b, check_finite=False)


eigh = _nan_on_failure(lambda A: tuple(xp.linalg.eigh(A)))
_householder = _nan_on_failure(lambda A: cast(tuple[Array, Array], tuple(xp.linalg.qr(A))))
svd = _nan_on_failure(lambda A: tuple(xp.linalg.svd(A, full_matrices=False)))
cholesky = _nan_on_failure(
    lambda A: xp.linalg.cholesky(A) if on_host() else lax.linalg.cholesky(A, symmetrize_input=False)
)
cholesky_solve = _sequential(_cholesky_solve)
inverse_cholesky = _nan_on_failure(
    lambda A: (
        xp.linalg.inv(cholesky(A))
        if on_host()
        else lax.linalg.triangular_solve(cholesky(A), xp.eye(len(A), dtype=A.dtype), lower=True)
    )
)


def qr(A: Array) -> tuple[Array, Array]:
    """The thin QR factors. A tall matrix goes through its Gram matrix, unless its columns are dependent.

    Householder's method is several times slower there, and wakes BLAS threads that compete with XLA's. On a GPU
    it takes a batch one matrix at a time, so there every matrix goes this way. A column of zeros stays so.
    """
    if len(A) < _TALL and platform() == "cpu":
        return _householder(A)
    empty = xp.diag(xp.all(A == 0, axis=0)).astype(A.dtype)
    Q = fori_loop(2, lambda _, V: V @ inverse_cholesky(V.T @ V + empty).T, A)
    error = xp.max(xp.abs(Q.T @ Q + empty - xp.eye(A.shape[1], dtype=A.dtype)))
    return when(~(error < 100 * jnp.finfo(A.dtype).eps), lambda _: _householder(A), (Q, Q.T @ A))
