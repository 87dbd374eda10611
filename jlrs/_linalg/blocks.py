"""Many small symmetric matrices. Where speed matters each is packed as its upper triangle, along the last axis."""

import functools
import math
from typing import TypeVar

import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jlrs._jax.arrays import take
from jlrs._jax.fusion import unfused
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import scan
from jlrs._jax.programs import fused, traced_once
from jlrs._jax.types import AnyArray, Operator, Square
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._linalg.lapack import inverse_cholesky

Either = TypeVar("Either", Array, np.ndarray)


def _size_of(triangles: AnyArray) -> int:
    return math.isqrt(2 * triangles.shape[-1])


@functools.cache
def _upper(size: int) -> tuple[Int[np.ndarray, " cells"], Int[np.ndarray, " cells"]]:
    a, b = np.triu_indices(size)
    return a.astype(np.int32), b.astype(np.int32)  # JAX remembers an array's type across `enable_x64`


@functools.cache
def _places(size: int) -> Int[np.ndarray, "size size"]:
    """Where each cell lies in a triangle."""
    a, b = _upper(size)
    places = np.zeros((size, size), np.int32)
    places[a, b] = places[b, a] = np.arange(len(a))
    return places


def triangles(matrices: Either) -> Either:
    """The upper triangle of each matrix."""
    return matrices[..., *_upper(matrices.shape[-1])]


def from_triangles(triangles: Either) -> Either:
    """The symmetric matrices that have these upper triangles."""
    return triangles[..., _places(_size_of(triangles))]


def outer_triangles(rows: Either) -> Either:
    """The triangle of each row's outer product with itself."""
    a, b = _upper(rows.shape[-1])
    return rows[..., a] * rows[..., b]


def diagonal_triangles(rows: AnyArray) -> Array:
    """The triangles of the diagonal matrices that have these diagonals."""
    a, b = _upper(rows.shape[-1])
    return xp.where(a == b, rows[..., a], 0)


def multiplier(triangles: Array) -> Operator:
    """The product of each matrix with its own row of an array."""
    cells, places = triangles.T, _places(_size_of(triangles))  # along the batch, each read is a whole vector

    def products(cells: Array, columns: Array) -> Array:
        return sum(
            (cells[place] * column for place, column in zip(places, columns, strict=True)), 0 * columns
        )

    return lambda rows: unfused(products, cells, rows.T).T


@fused
@traced_once
def _eliminate(triangles: Array) -> tuple[Array, Array]:
    """Generalised inverses by the sweep operator, and its pivots: zero for a coordinate that was dropped."""
    size = _size_of(triangles)
    if size <= 1:
        return ratio(1.0, triangles), xp.maximum(triangles, 0)
    (a, b), places = _upper(size), _places(size)
    # The batch is the last axis, and each column is carried: XLA would work it out again for every cell.
    first = triangles.reshape(-1, len(a)).T
    rounding = eps(first) * xp.abs(first[np.diag(places)])

    def column_of(swept: Array, j: ArrayLike) -> tuple[Array, Array, Array]:
        column = take(swept, take(places, j))
        # Above the pivot stand its coordinate's coefficients on the earlier ones, which magnify their rounding.
        inherited = xp.sum(xp.where((xp.arange(size) < j)[:, None], column * (column * rounding), 0), axis=0)
        pivot = xp.where(column[j] > 100 * rounding[j] + 4 * inherited, column[j], 0)
        column = xp.where((xp.arange(size) == j)[:, None], -1, column)
        return pivot, column, column * ratio(1.0, pivot)

    def sweep(state: tuple[Array, ...], j: Array) -> tuple[tuple[Array, ...], Array]:
        swept, pivot, column, scaled = state
        swept = xp.where(((a == j) | (b == j))[:, None], 0, swept) - scaled[a] * column[b]
        return (swept, *column_of(swept, xp.minimum(j + 1, size - 1))), pivot

    start: tuple[Array, ...] = (first, *column_of(first, 0))
    (swept, *_), pivots = scan(sweep, start, xp.arange(size))
    return -swept.T.reshape(triangles.shape), pivots.T.reshape(*triangles.shape[:-1], size)


def _plain_inverse(matrix: Square) -> Square | None:
    """By LAPACK, which is quicker than a loop in Python. None if its non-zero rows are nearly dependent."""
    scale = ratio(1.0, root(matrix.diagonal()))
    half = inverse_cholesky(scale[:, None] * matrix * scale + xp.diag(scale == 0))
    return (half * scale).T @ (half * scale) if xp.sum(half * half) < eps(half) ** -0.5 else None


def sweep_inverse(matrices: Array) -> Array:
    """Generalised inverses of positive semidefinite matrices: dependent coordinates are dropped."""
    if on_host() and matrices.ndim == 2 and (inverse := _plain_inverse(matrices)) is not None:
        return inverse
    return from_triangles(_eliminate(triangles(matrices))[0])


def block_cholesky(matrices: Array) -> Array:
    """Lower triangular roots of positive semidefinite matrices."""
    size = matrices.shape[-1]
    if size == 0:
        return matrices

    def peel(rest: Array, j: Array) -> tuple[Array, Array]:
        column = rest[..., j] * (xp.arange(size) >= j) * ratio(1.0, root(rest[..., j, j, None]))
        return rest - column[..., :, None] * column[..., None, :], column

    return xp.moveaxis(scan(peel, matrices, xp.arange(size))[1], 0, -1)


def off_span(directions: Array) -> Operator:
    """Projects a vector, or columns, away from a few rows, which may be zero or dependent."""
    overlap = sweep_inverse(directions @ directions.T)
    return lambda v: v - directions.T @ (overlap @ (directions @ v))
