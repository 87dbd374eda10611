"""The spectral start: fill empty components of the factor from the leading eigenvectors of the residuals."""

import math

import numpy as np
from jaxtyping import Array, Float

from jlrs._jax.arrays import rough_sums
from jlrs._jax.host import xp
from jlrs._jax.loops import while_loop
from jlrs._jax.types import ComponentMask, Count, Factor, Flag, Scalar
from jlrs._linalg.arithmetic import probe, ratio, root
from jlrs._linalg.blocks import off_span
from jlrs._linalg.krylov import ritz_pairs
from jlrs._model.objective import Point
from jlrs._model.problem import Problem
from jlrs.solvers._loop import line_search

_KRYLOV_DEPTH = 6  # a direction that stands clear of the noise is found to a digit or two
_RESTARTS = 30  # a bound; the rate settles in a few
_SETTLED = 0.003  # a restart that raises the best rate by less than this share of it is the last
_THIN_ROW = 0.1  # of the mean information, added to each row's so that thin rows do not take over either
_CLOSE_TO_BEST = 0.7  # a rate with this share of the best is not hidden by it
_FAR_BELOW_BEST = 0.1  # and one below this share may be no more than its sampling noise
_CLEAR_OF_NOISE = 1.5  # a rate, over the first one that has no component to fill


def descents(
    problem: Problem, point: Point, component: Count, sign: int, count: int, thorough: Flag
) -> tuple[Float[Array, " count+1"], Float[Array, "height count"]]:
    """The rates and directions of steepest descent for an empty component of the given sign, fastest first.

    A quick look scales the rows by their information, so that heavily sampled ones do not take over. That gives
    the better start, but with a penalty it can miss a descent. A `thorough` look is unscaled, leaves out the
    span of the factor, where the rates are known to be zero, and restarts until it has settled.
    """
    parameters, structure, z = problem.parameters, problem.parameters.structure, point.z
    totals = problem.row_totals(problem.likelihood.safe_curvatures(z))
    scale = xp.where(thorough, 1, ratio(1.0, root(totals + _THIN_ROW * xp.mean(totals))))
    scale = xp.where(totals > 0, scale, 0)[:, None]
    prior = problem.empty_component_curvature(point)[:, component, None]
    residual = (problem.single or problem.X).adjoint(problem.likelihood.slopes(z))
    outside = off_span(structure.orbit(parameters.theta(point.x)).T * thorough)

    def operator(V: Factor) -> Factor:
        image = structure.join(*residual(*structure.split(outside(scale * V))))
        return -sign * scale * outside(image) - prior * xp.where(thorough, 1, scale**2) * V

    def restart(state: tuple[Array, Factor, Flag, Count]) -> tuple[Array, Factor, Flag, Count]:
        before, block, _, restarts = state
        rates, vectors = (
            found[..., : block.shape[1]] for found in ritz_pairs(operator, block, _KRYLOV_DEPTH)
        )
        # A rate near zero is judged beside the penalty that it has to overcome.
        rising = rates[0] - before[0] > _SETTLED * xp.maximum(xp.abs(rates[0]), xp.abs(xp.mean(prior)) / 10)
        return rates, vectors, thorough & rising & (restarts < _RESTARTS), restarts + 1

    # Each rate comes once for each part of the factor, and a block that is a whole orbit finds those together.
    start = structure.orbit(probe((structure.height, min(count + 1, structure.natural_height)), z.dtype))
    state = (xp.full(start.shape[1], -xp.inf, z.dtype), start, xp.array(True), xp.int32(0))
    rates, vectors, *_ = while_loop(lambda state: state[2], restart, state)
    # An eigenvector is zero on every connected part of the data but one, and zero rows would stay at a saddle.
    rates = rates[:: structure.parts]
    vectors = vectors[:, :: structure.parts][:, :count]
    small = 0.01 / structure.height**0.5
    vectors = xp.where(xp.abs(vectors) < 1e-3 * small, small * xp.abs(start[:, :count]), vectors)
    return xp.pad(rates, (0, 1))[: count + 1], scale * vectors


def _spiky(V: Factor) -> ComponentMask:
    """Which components rest on a few rows. Sparse sampling makes such eigenvectors out of one strong direction,
    and a component spent on one can end as a spike on an unmeasured entry."""
    share = max(0.1, 6 * math.log(len(V)) / len(V))  # three times a random vector's largest
    return xp.max(V**2, axis=0) > share * xp.sum(V**2, axis=0)


def grow(
    problem: Problem, point: Point, empty: ComponentMask, tol: Scalar, thorough: Flag
) -> tuple[Point, ComponentMask]:
    """Fill those of the `empty` components whose direction stands clear of the noise, and at least the best.

    Returns the new point and which components it filled: none, if no direction lowers the objective.
    """
    parameters, structure, likelihood = problem.parameters, problem.parameters.structure, problem.likelihood
    signs = np.array(structure.signs)
    rates, edges, components = [], [], []
    for sign in sorted(set(structure.signs), reverse=True):
        mine = empty[signs == sign]
        values, vectors = descents(
            problem, point, xp.argmax(empty & (signs == sign)), sign, len(mine), thorough
        )
        turn = xp.maximum(xp.cumsum(mine) - 1, 0)
        rates.append(xp.where(mine, values[turn], 0))
        edges.append(xp.full(len(mine), values[xp.sum(mine)]))
        components.append(vectors[:, turn])
    rate, edge, V = xp.concatenate(rates), xp.concatenate(edges), xp.hstack(components)
    best = xp.max(rate)
    clear = (rate >= _CLOSE_TO_BEST * best) | (
        (rate > _FAR_BELOW_BEST * best) & (rate > _CLEAR_OF_NOISE * edge)
    )
    # At a penalised minimiser, whatever overcomes the penalty is wanted, and no spike can run off.
    clear = (clear & ~xp.any(clear & _spiky(V))) | (thorough & ~xp.asarray(problem.invariances.factor))
    chosen = (rate > 0) & ((rate == best) | clear)
    V = V * root(xp.where(chosen, rate, 0))

    # z is linear in t along theta + sqrt(t) V, since V occupies components that were zero; a constraint aside.
    change = problem.X.apply(*structure.relaxed().factors(V))
    slope, curvature = rough_sums(
        likelihood.slopes(point.z) * change, likelihood.safe_curvatures(point.z) * change**2
    )
    slope = slope + xp.sum(problem.empty_component_curvature(point) * V**2) / 2
    step = ratio(-slope, curvature)
    # What the solver's own error could explain is not worth a component.
    norms = point.norms
    worthwhile = root(-slope * step) > 10 * tol * (norms.signal + norms.residual) + 2 * norms.rounding

    def trial(t: Scalar) -> Point:
        x = parameters.with_theta(point.x, parameters.theta(point.x) + root(t * step) * V)
        return problem.evaluate(x) if structure.constrained else problem.point(x, point.z + t * step * change)

    new, length = line_search(trial, point, xp.where(worthwhile, xp.minimum(slope, 0) * xp.abs(step), 0))
    return new, chosen & (length > 0)
