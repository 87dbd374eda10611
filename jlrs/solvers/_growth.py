"""The spectral start: fill empty columns of the factor from the leading eigenvectors of the residuals."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._linalg import probe, ratio, ritz_pairs, root
from jlrs._model.objective import Point
from jlrs._model.problem import Problem
from jlrs.solvers._loop import line_search

_KRYLOV_DEPTH = 6


def descents(problem: Problem, z: Array, sign: int, count: int) -> tuple[Array, Array]:
    """The rates and directions of steepest descent for a new column of the given sign, fastest first.

    Rows are scaled by how much information they have, so that heavily sampled ones do not take over.
    """
    structure = problem.layout.structure
    totals = problem.row_totals(problem.safe_curvature(z))
    scale = jnp.where(totals > 0, ratio(1.0, root(totals + 0.1 * jnp.mean(totals))), 0)[:, None]
    residual = (problem.rough or problem.X).adjoint(problem.slope(z))

    def operator(V: Array) -> Array:
        V = scale * V
        return -scale * (sign * structure.join(*residual(*structure.split(V))) + problem.ridge * V)

    start = probe((structure.height, count + 1), z.dtype)
    rates, vectors = ritz_pairs(operator, start, _KRYLOV_DEPTH)
    # An eigenvector is zero on every connected part of the data but one, and zero rows would stay at a saddle.
    vectors, small = vectors[:, :count], 0.01 / structure.height**0.5
    vectors = jnp.where(jnp.abs(vectors) < 1e-3 * small, small * jnp.abs(start[:, :count]), vectors)
    return jnp.append(rates, 0)[: count + 1], scale * vectors


def _spiky(V: Array) -> Array:
    """Which columns rest on a few rows. Sparse sampling makes such eigenvectors out of one strong direction,
    and a column spent on one can end as a spike on an unmeasured entry."""
    share = max(0.1, 6 * np.log(len(V)) / len(V))  # three times a random vector's largest
    return jnp.max(V**2, axis=0) > share * jnp.sum(V**2, axis=0)


def grow(problem: Problem, point: Point, empty: Array, tol: Array) -> tuple[Point, Array]:
    """Fill those of the `empty` columns whose direction stands clear of the noise, and at least the best.

    Returns the new point and which columns it filled: none, if no direction lowers the objective.
    """
    layout, structure = problem.layout, problem.layout.structure
    signs = np.array(structure.signs)
    rates, edges, columns = [], [], []
    for sign in sorted(set(structure.signs), reverse=True):
        mine = empty[signs == sign]
        values, vectors = descents(problem, point.z, sign, len(mine))
        turn = jnp.maximum(jnp.cumsum(mine) - 1, 0)
        rates.append(jnp.where(mine, values[turn], 0))
        edges.append(jnp.full(len(mine), values[jnp.sum(mine)]))
        columns.append(vectors[:, turn])
    rate, edge = jnp.concatenate(rates), jnp.concatenate(edges)
    best = jnp.max(rate)
    V, clear = jnp.hstack(columns), (rate >= 0.7 * best) | ((rate > 0.1 * best) & (rate > 1.5 * edge))
    chosen = (rate > 0) & ((rate == best) | (clear & ~jnp.any(clear & _spiky(V))))
    V *= root(jnp.where(chosen, rate, 0))

    # z is linear in t along theta + sqrt(t) V, since V occupies columns that were zero.
    change = problem.X.apply(*structure.factors(V))
    slope = problem.slope(point.z) @ change + problem.ridge / 2 * jnp.sum(V**2)
    curvature = problem.safe_curvature(point.z) @ change**2
    step = ratio(-slope, curvature)
    worthwhile = root(-slope * step) > 10 * tol * sum(problem.sizes(point))

    def trial(t: Array) -> Point:
        x = layout.with_theta(point.x, layout.theta(point.x) + root(t * step) * V)
        return problem.point(x, point.z + t * step * change)

    new, length = line_search(trial, point, jnp.where(worthwhile, jnp.minimum(slope, 0) * jnp.abs(step), 0))
    return new, chosen & (length > 0)
