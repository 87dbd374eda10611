"""Likelihood-ratio limits: how far a target can go before the least objective has risen by a given amount."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._inference.spring import SpringObjective
from jlrs._inference.targets import Target
from jlrs._jax.derivatives import constant, keeping_rules, with_derivatives_of, without_derivative
from jlrs._jax.driver import map_over, while_loop
from jlrs._jax.tracing import compiled, compiled_quickly, concrete, eager, replace
from jlrs._jax.types import Count, Flag, Flat, Operator, PerTarget, Scalar
from jlrs._linalg.arithmetic import eps, ratio, resolution, root
from jlrs._model import statuses
from jlrs._model.sensitivity import Sensitivity
from jlrs._model.solution import Solution
from jlrs.solvers._loop import Run, Stopping, begin, iterate
from jlrs.solvers._newton import Newton

_STIFFNESS = 4  # of the spring over the profile's own curvature: enough to hold a concave profile too
_GROWTH = 4  # of the pull from one try to the next, so that each starts near its answer
_FARTHEST = 1e4  # standard errors, beyond which a limit counts as infinite
_TRIES, _STEPS = 40, 60  # a smooth profile takes about three tries of four Newton steps
_SEARCHING, _FOUND, _EDGE, _UNBOUNDED, _LOST = range(5)


class _Side(NamedTuple):
    """One end of one value's interval."""

    position: Count
    unit: Scalar  # the standard error, negative for a lower limit


class _Search(NamedTuple):
    """A pull is the anchor's distance from the estimate, in units. A deviate is the root of twice the rise."""

    x: Flat
    pull: Scalar  # the last, with its deviate and the target's value
    deviate: Scalar
    reading: Scalar
    following: Scalar
    short: Scalar  # the greatest pull that fell short of the limit
    long: Scalar  # the least that passed it
    limit: Scalar  # until it is found, the nearest value that is known to lie beyond it
    tries: Count
    outcome: Count


def _pulled(solution: Solution, target: Target, side: _Side, pull: Scalar) -> SpringObjective:
    fixed, unmoved, unit = constant((solution, target, side.unit))
    anchor = unmoved(fixed.estimate.x).ravel()[side.position] + pull * unit
    return SpringObjective(
        solution.problem, target, side.position, ratio(_STIFFNESS * fixed.dispersion, unit**2), anchor
    )


def _deviate(solution: Solution, x: Flat) -> Scalar:
    """From the change in each loss: that in their sum could be lost in rounding."""
    problem, estimate = solution.problem, solution.estimate
    losses, penalty = problem.likelihood.losses, functools.partial(problem.penalty.value, problem.parameters)
    rise = jnp.sum(losses(problem.predictor(x)) - losses(estimate.z)) + penalty(x) - penalty(estimate.x)
    return root(ratio(2 * rise, solution.dispersion))


@compiled_quickly()
def _start(solution: Solution, target: Target, side: _Side, critical: Scalar) -> _Search:
    x, zero = solution.estimate.x, jnp.zeros_like(critical)
    reading, exact = target(x).ravel()[side.position], side.unit == 0
    outcome = jnp.select([exact, ~jnp.isfinite(side.unit)], [_EDGE, _UNBOUNDED], _SEARCHING).astype(jnp.int32)
    limit = jnp.where(exact, reading, jnp.copysign(jnp.inf, side.unit))
    first = critical * (1 + 1 / _STIFFNESS)  # which is right for a quadratic
    return _Search(x, zero, zero, reading, first, zero, zero + jnp.inf, limit, jnp.int32(0), outcome)


@compiled_quickly()
def _try(solution: Solution, target: Target, side: _Side, critical: Scalar, last: _Search) -> _Search:
    """Minimise at the next pull, and choose the one after it by a guarded secant."""
    pull, accuracy, solver = last.following, eps(last.x) ** (1 / 3), Newton()
    pulled = _pulled(solution, target, side, pull)
    stopping = Stopping(jnp.asarray(resolution(pull.dtype), pull.dtype), jnp.int32(_STEPS))
    start = begin(pulled, solver, Run.start(pulled.evaluate(last.x)), stopping.limit)
    run = iterate(pulled, solver, start, stopping, None)[0].run
    x, solved = run.point.x, run.status == statuses.CONVERGED
    deviate, reading = _deviate(solution, x), pulled.reading(x)

    beyond = solved & (deviate > critical)
    short, long = jnp.where(beyond, last.short, pull), jnp.where(beyond, pull, last.long)
    secant = pull + (critical - deviate) * (pull - last.pull) / (deviate - last.deviate)
    inside = (secant > short) & (secant < jnp.minimum(long, _GROWTH * pull))
    following = jnp.where(inside, secant, jnp.where(jnp.isinf(long), _GROWTH * pull, (short + long) / 2))

    found = solved & (jnp.abs(deviate - critical) <= accuracy)
    free, advance = jnp.isinf(long) & (pull > 2 * last.pull), (reading - last.reading) / side.unit
    edge = solved & free & (jnp.abs(advance) <= accuracy)
    unbounded = free & (deviate < critical) & (advance > _FARTHEST)
    lost = ~solved | (last.tries + 1 >= _TRIES)
    outcome = jnp.select([found, edge, unbounded, lost], [_FOUND, _EDGE, _UNBOUNDED, _LOST], _SEARCHING)
    # The spring's force is the profile's slope, which gives the rest of the way.
    force = pulled.stiffness * (pulled.anchor - reading)
    rest = solution.dispersion * (critical**2 - deviate**2) / (2 * force)
    limit = jnp.where(found, reading + rest, jnp.where(edge | beyond, reading, last.limit))
    return _Search(
        x, pull, deviate, reading, following, short, long, limit, last.tries + 1, outcome.astype(jnp.int32)
    )


@compiled()
def _following(solution: Solution, target: Target, critical: Scalar, sides: _Side, found: _Search) -> Array:
    """The limits as functions of the fit and the level. The pull moves to keep its deviate, except at an edge."""

    def limit(item: tuple[_Side, _Search]) -> Scalar:
        side, search = item
        inner, known = search.outcome == _FOUND, (search.outcome == _FOUND) | (search.outcome == _EDGE)
        pulled = _pulled(solution, target, side._replace(unit=jnp.where(known, side.unit, 0)), search.pull)
        sensitivity, anchor = Sensitivity(pulled, search.x), pulled.anchor

        def minimiser(at: Scalar) -> Flat:
            return sensitivity.minimiser(replace(pulled, anchor=at))

        def excess(at: Scalar) -> Scalar:
            return jnp.where(inner, _deviate(solution, minimiser(at)) - critical, at - anchor)

        def divide(linear: Operator, b: Scalar) -> Scalar:
            return b / linear(jnp.ones_like(b))

        moved = lax.custom_root(excess, anchor, lambda _, at: at, divide)
        return without_derivative(pulled.reading(minimiser(moved)), ~known)

    return lax.map(keeping_rules(limit), (sides, found))


def limits(
    solution: Solution, target: Target, stderr: PerTarget, critical: Scalar
) -> tuple[Float[Array, "2 targets"], Flag]:
    """The lower and upper limits, and whether the search for any was lost, which leaves that one too far out."""
    fixed, unmoved, stderr, cut = constant((solution, target, stderr, critical))
    now, count = eager(fixed, unmoved, stderr, cut), len(stderr)
    sides = _Side(jnp.asarray(np.tile(np.arange(count, dtype=np.int32), 2)), jnp.append(-stderr, stderr))
    moving = not concrete(solution, target, critical)

    def search(side: _Side) -> _Search:
        advance = functools.partial(_try, fixed, unmoved, side, cut)
        found = while_loop(lambda s: s.outcome == _SEARCHING, advance, _start(fixed, unmoved, side, cut), now)
        return found if moving else found._replace(x=found.x[:0])

    found = map_over(search, sides, now)
    ends = jnp.asarray(found.limit)
    if moving:
        ends = with_derivatives_of(_following, ends, solution, target, critical, *constant((sides, found)))
    return ends.reshape(2, count), jnp.any(found.outcome == _LOST)
