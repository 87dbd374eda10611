"""Arithmetic whose values and derivatives stay finite, and the accuracy that a dtype allows."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jlrs._jax.derivatives import keeping_rules
from jlrs._jax.host import on_host, xp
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
    positive = bottom > 0
    return xp.where(positive, top / xp.where(positive, bottom, 1), otherwise)


def root(square: Array) -> Array:
    """The square root, zero and with a zero derivative at and below zero. NaN stays NaN."""
    zero = square <= 0
    return xp.where(zero, 0, xp.sqrt(xp.where(zero, 1, square)))


def norm(array: Array) -> Array:
    """The Frobenius norm, with a finite derivative at zero."""
    return root(xp.sum((array * array.conj()).real))


def row_dot(a: Array, b: Array) -> Array:
    """Inner products along a short last axis. Written out, they fuse with the gathers that feed them."""
    if on_host():
        return xp.einsum("...i,...i->...", a, b)
    if a.shape[-1] == 0:
        return xp.sum(a * b, axis=-1)
    total = a[..., 0] * b[..., 0]
    for column in range(1, a.shape[-1]):
        total = total + a[..., column] * b[..., column]
    return total


def scramble(integers: Array) -> Array:
    """A hash of unsigned 32-bit integers."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        integers = (integers ^ (integers >> 16)) * np.uint32(multiplier)
    return integers ^ (integers >> 16)


def probe(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> Array:
    """Standard normal numbers that are the same in every call: a generic direction, not a random one.

    Checkpoints' digests and stored fits' answers rest on these very numbers.
    """
    if math.prod(shape) <= 2**14:  # a constant compiles faster than a generator
        return xp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
    return xp.asarray(jax.random.normal(jax.random.key(seed), shape, np.float32)).astype(dtype)


def conjugate_basis(basis: Square, deviations: Flat, matrix: Square) -> Square:
    """Rows on which the matrix is diagonal, with entries `1 / deviations**2`, or null where a deviation is zero.

    They change with the matrix so as to keep that so. Unlike eigenvectors, they do so smoothly through ties.
    """
    return basis if on_host() else keeping_rules(_conjugate_basis)(basis, deviations, matrix)


@jax.custom_jvp
def _conjugate_basis(basis: Square, deviations: Flat, matrix: Square) -> Square:
    return basis


@_conjugate_basis.defjvp
@precise
def _(primals: tuple[Square, Flat, Square], tangents: tuple[Square, Flat, Square]) -> tuple[Square, Square]:
    basis = conjugate_basis(*primals)
    return basis, -(basis @ tangents[2] @ basis.T * primals[1] ** 2) @ basis / 2
