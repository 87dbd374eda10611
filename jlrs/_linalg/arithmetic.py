"""Arithmetic whose values and derivatives stay finite, and the accuracy that a dtype allows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jlrs._jax.derivatives import keeping_rules
from jlrs._jax.tracing import precise
from jlrs._jax.types import AnyArray, Flat, Square


def eps(array: AnyArray) -> float:
    """The rounding unit of an array's dtype."""
    return float(jnp.finfo(array.dtype).eps)


def resolution(dtype: DTypeLike) -> float:
    """The relative accuracy that a fit can be relied on to reach: about 4e-11 in float64 and 2e-5 in float32.

    It leaves a third of the digits for the problem's conditioning.
    """
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def negligible(strengths: Array, largest: Array) -> Array:
    """Which singular values of M are zero to the accuracy of a fit."""
    return strengths <= resolution(strengths.dtype) * largest


def ratio(top: ArrayLike, bottom: Array, otherwise: ArrayLike = 0.0) -> Array:
    """`top / bottom` where the bottom is positive, with finite derivatives everywhere."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), otherwise)


def root(square: Array) -> Array:
    """The square root, zero and with a zero derivative at and below zero. NaN stays NaN."""
    return jnp.where(square <= 0, 0, jnp.sqrt(jnp.where(square <= 0, 1, square)))


def norm(array: Array) -> Array:
    """The Frobenius norm, with a finite derivative at zero."""
    return root(jnp.sum((array * array.conj()).real))


def row_dot(a: Array, b: Array) -> Array:
    """Inner products along a short last axis. Written out, they fuse with the gathers that feed them."""
    if a.shape[-1] == 0:
        return jnp.sum(a * b, axis=-1)
    total = a[..., 0] * b[..., 0]
    for column in range(1, a.shape[-1]):
        total += a[..., column] * b[..., column]
    return total


def probe(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> Array:
    """Standard normal numbers that are the same in every call: a generic direction, not a random one."""
    if np.prod(shape) <= 2**14:  # a constant compiles faster than a generator
        return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
    return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(dtype)


def conjugate_basis(basis: Square, deviations: Flat, matrix: Square) -> Square:
    """Rows on which the matrix is diagonal, with entries `1 / deviations**2`, or null where a deviation is zero.

    They change with the matrix so as to keep that so. Unlike eigenvectors, they do so smoothly through ties.
    """
    return keeping_rules(_conjugate_basis)(basis, deviations, matrix)


@jax.custom_jvp
def _conjugate_basis(basis: Square, deviations: Flat, matrix: Square) -> Square:
    return basis


@_conjugate_basis.defjvp
@precise
def _(primals: tuple[Square, Flat, Square], tangents: tuple[Square, Flat, Square]) -> tuple[Square, Square]:
    basis = conjugate_basis(*primals)
    return basis, -(basis @ tangents[2] @ basis.T * primals[1] ** 2) @ basis / 2
