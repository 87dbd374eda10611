"""Linear algebra that works under `vmap`: safe arithmetic, truncated CG and extreme eigenpairs."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jlrs._derivatives import keeping_rules
from jlrs._lapack import eigh, qr
from jlrs._tracing import precise, zeros_of
from jlrs._types import AnyArray, Count, Flag, Flat, Operator, Scalar, Square

S = TypeVar("S")
T = TypeVar("T")
AT_ONCE = 2**22  # numbers that one batch may hold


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


class Solve(NamedTuple):
    """The result of `conjugate_gradients`. `residual` is relative, in the preconditioner's norm."""

    x: Flat
    residual: Scalar
    indefinite: Flag
    steps: Count


def conjugate_gradients(
    operator: Operator, b: Array, precondition: Operator, rtol: ArrayLike, limit: int
) -> Solve:
    """Solve `operator(x) = b`, stopping early at a direction of non-positive curvature.

    Such a direction is added as if its curvature had the other sign, so `b @ x` is always positive.
    """
    first = precondition(b)
    start = b @ first

    def unfinished(state: tuple[Array, ...]) -> Array:
        *_, size, indefinite, steps = state
        # A residual that has grown a thousandfold shows a system with no solution.
        return (size > rtol**2 * start) & (size < 1e6 * start) & ~indefinite & (steps < limit)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, direction, size, _, steps = state
        image = operator(direction)
        curvature = direction @ image
        length = ratio(size, jnp.abs(curvature))
        residual = residual - length * image
        z = precondition(residual)
        new = residual @ z
        return x + length * direction, residual, z + new / size * direction, new, ~(curvature > 0), steps + 1

    state: tuple[Array, ...] = (jnp.zeros_like(b), b, first, start, jnp.array(False), jnp.int32(0))
    x, _, _, size, indefinite, steps = lax.while_loop(unfinished, step, state)
    return Solve(x, root(ratio(size, start)), indefinite, steps)


def ritz_pairs(operator: Operator, start: Array, depth: int) -> tuple[Array, Array]:
    """Eigenvalues, largest first, and eigenvectors of a symmetric operator on a block Krylov space.

    `operator` maps (size, block) arrays like `start`. The result is exact when the space would fill up.
    """
    size, block = start.shape
    if size <= max(depth * block, 32):
        values, vectors = eigh(operator(jnp.eye(size, dtype=start.dtype)))
        return values[::-1], vectors[:, ::-1]

    def extend(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, projected, new = state

        def orthogonalise(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            new = qr(state[0] - basis.T @ state[1])[0]
            return new, basis @ new, state[2] + 1

        def leaning(state: tuple[Array, Array, Array]) -> Array:
            # A block that the basis nearly spans leaves mostly rounding error, and needs a second pass.
            return (state[2] == 0) | ((state[2] == 1) & (norm(state[1]) > 100 * eps(start)))

        new = lax.while_loop(leaning, orthogonalise, (new, basis @ new, jnp.int32(0)))[0]
        basis = lax.dynamic_update_slice_in_dim(basis, new.T, j * block, 0)
        new = operator(new)
        return basis, lax.dynamic_update_slice_in_dim(projected, (basis @ new).T, j * block, 0), new

    width = depth * block
    empty = (jnp.zeros((width, size), start.dtype), jnp.zeros((width, width), start.dtype), start)
    basis, projected, _ = lax.fori_loop(0, depth, extend, empty)
    values, vectors = eigh(jnp.tril(projected) + jnp.tril(projected, -1).T)
    return values[::-1], basis.T @ vectors[:, ::-1]


def map_in_batches(function: Callable[[S], T], inputs: S, cost: int) -> T:
    """`vmap`, in batches small enough that `cost` numbers for each input stay in modest memory."""
    count, batch = len(jax.tree.leaves(inputs)[0]), max(1, AT_ONCE // max(cost, 1))
    if count <= batch:
        return jax.vmap(function)(inputs)
    if batch == 1:
        return lax.map(function, inputs)
    padded = jax.tree.map(lambda a: jnp.concatenate([a, a[: -count % batch]]), inputs)
    return jax.tree.map(lambda a: a[:count], lax.map(function, padded, batch_size=batch))


def sum_in_batches(function: Callable[[S], T], inputs: S, cost: int) -> T:
    """The sum of a function over inputs, batched likewise. It must be zero on an input of zeros."""
    count, batch = len(jax.tree.leaves(inputs)[0]), max(1, AT_ONCE // max(cost, 1))

    def total(some: S) -> T:
        return jax.tree.map(lambda a: a.sum(0), jax.vmap(function)(some))

    if count <= batch:
        return total(inputs)
    padded = jax.tree.map(lambda a: jnp.concatenate([a, jnp.zeros_like(a[: -count % batch])]), inputs)
    batches = jax.tree.map(lambda a: a.reshape(-1, batch, *a.shape[1:]), padded)
    shapes = jax.eval_shape(total, jax.tree.map(lambda a: a[0], batches))
    zero = zeros_of(shapes)
    return lax.scan(lambda sums, some: (jax.tree.map(jnp.add, sums, total(some)), None), zero, batches)[0]


def extreme_eigenvalues(
    operator: Operator, size: int, dtype: DTypeLike, exact_up_to: int = 300
) -> tuple[Array, Array]:
    """The least and greatest eigenvalues of a symmetric operator on vectors; by restarted Lanczos if large."""
    if size == 0:
        return jnp.array(jnp.inf, dtype), jnp.array(0, dtype)
    if size <= exact_up_to:
        values = eigh(map_in_batches(operator, jnp.eye(size, dtype=dtype), 2**16))[0]
        return values[0], values[-1]
    block = jax.vmap(operator, 1, 1)

    def restart(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        values, vectors = ritz_pairs(block, state[1], 30)
        ends = np.array([-1, 0])
        values, vectors = values[ends], vectors[:, ends]
        residual = norm(block(vectors) - vectors * values)
        return values, vectors, residual > eps(values) ** 0.5 * norm(values), state[3] + 1

    start = (jnp.zeros(2, dtype), probe((size, 2), dtype), jnp.array(True), jnp.int32(0))
    least, greatest = lax.while_loop(lambda state: state[2] & (state[3] < 100), restart, start)[0]
    return least, greatest
