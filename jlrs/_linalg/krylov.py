"""Matrix-free methods: truncated conjugate gradients, and extreme eigenpairs."""

from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jlrs._jax.arrays import with_rows
from jlrs._jax.driver import map_in_batches
from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop, while_loop
from jlrs._jax.types import Count, Flag, Flat, Operator, Scalar
from jlrs._linalg.arithmetic import eps, norm, probe, ratio, root
from jlrs._linalg.lapack import eigh, qr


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
        length = ratio(size, xp.abs(curvature))
        residual = residual - length * image
        z = precondition(residual)
        new = residual @ z
        return x + length * direction, residual, z + new / size * direction, new, ~(curvature > 0), steps + 1

    state: tuple[Array, ...] = (xp.zeros_like(b), b, first, start, xp.array(False), xp.int32(0))
    x, _, _, size, indefinite, steps = while_loop(unfinished, step, state)
    return Solve(x, root(ratio(size, start)), indefinite, steps)


def ritz_pairs(operator: Operator, start: Array, depth: int) -> tuple[Array, Array]:
    """Eigenvalues, largest first, and eigenvectors of a symmetric operator on a block Krylov space.

    `operator` maps (size, block) arrays like `start`. The result is exact when the space would fill up.
    """
    size, block = start.shape
    if size <= max(depth * block, 32):
        values, vectors = eigh(operator(xp.eye(size, dtype=start.dtype)))
        return values[::-1], vectors[:, ::-1]

    def extend(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        basis, projected, new = state

        def orthogonalise(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            new = qr(state[0] - basis.T @ state[1])[0]
            return new, basis @ new, state[2] + 1

        def leaning(state: tuple[Array, Array, Array]) -> Array:
            # A block that the basis nearly spans leaves mostly rounding error, and needs a second pass.
            return (state[2] == 0) | ((state[2] == 1) & (norm(state[1]) > 100 * eps(start)))

        new = while_loop(leaning, orthogonalise, (new, basis @ new, xp.int32(0)))[0]
        basis = with_rows(basis, new.T, j * block)
        new = operator(new)
        return basis, with_rows(projected, (basis @ new).T, j * block), new

    width = depth * block
    empty = (xp.zeros((width, size), start.dtype), xp.zeros((width, width), start.dtype), start)
    basis, projected, _ = fori_loop(depth, extend, empty)
    values, vectors = eigh(xp.tril(projected) + xp.tril(projected, -1).T)
    return values[::-1], basis.T @ vectors[:, ::-1]


def extreme_eigenvalues(
    operator: Operator, size: int, dtype: DTypeLike, exact_up_to: int = 300
) -> tuple[Array, Array]:
    """The least and greatest eigenvalues of a symmetric operator on vectors; by restarted Lanczos if large."""
    if size == 0:
        return xp.array(xp.inf, dtype), xp.array(0, dtype)
    if size <= exact_up_to:
        values = eigh(map_in_batches(operator, xp.eye(size, dtype=dtype), 2**16))[0]
        return values[0], values[-1]
    block = jax.vmap(operator, 1, 1)

    def restart(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        values, vectors = ritz_pairs(block, state[1], 30)
        ends = np.array([-1, 0])
        values, vectors = values[ends], vectors[:, ends]
        residual = norm(block(vectors) - vectors * values)
        return values, vectors, residual > eps(values) ** 0.5 * norm(values), state[3] + 1

    start = (xp.zeros(2, dtype), probe((size, 2), dtype), xp.array(True), xp.int32(0))
    least, greatest = while_loop(lambda state: state[2] & (state[3] < 100), restart, start)[0]
    return least, greatest
