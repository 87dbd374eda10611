"""Likelihood-ratio limits: how far a target can go before the least objective has risen by a given amount.

A spring pulls one value of the target toward an anchor. The minimiser then also minimises the problem among the
parameters that give the target the same value. So moving the anchor traces the profile, with no constraint.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jlrs._inference.targets import Target
from jlrs._jax.derivatives import constant, keeping_rules, with_derivatives_of, without_derivative
from jlrs._jax.driver import map_over
from jlrs._jax.loops import while_loop
from jlrs._jax.programs import compiled, compiled_quickly
from jlrs._jax.tracing import concrete, eager, replace
from jlrs._jax.types import Count, Flag, Flat, Operator, PerTarget, Scalar, Square
from jlrs._linalg.arithmetic import eps, ratio, resolution, root
from jlrs._model import statuses
from jlrs._model.objective import ROUNDINGS, Curvature, Metric, Point, QuotientObjective
from jlrs._model.parameters import Invariances, Parameters
from jlrs._model.problem import Problem
from jlrs._model.sensitivity import Sensitivity
from jlrs._model.solution import Solution
from jlrs.solvers._loop import Run, Stopping, begin, in_one_go
from jlrs.solvers._newton import Newton

_STIFFNESS = 4  # of the spring over the profile's own curvature: enough to hold a concave profile too
_GROWTH = 4  # of the pull from one try to the next, so that each starts near its answer
_FARTHEST = 1e4  # standard errors, beyond which a limit counts as infinite
_TRIES, _STEPS = 40, 60  # a smooth profile takes about three tries of four Newton steps
_SEARCHING, _FOUND, _EDGE, _UNBOUNDED, _LOST = range(5)


class _Anchored(QuotientObjective):
    """`problem(x) + stiffness / 2 * (target(x)[index] - anchor)**2`."""

    problem: Problem
    target: Callable[[Flat], Array]
    index: Count
    stiffness: Scalar
    anchor: Scalar

    @property
    def parameters(self) -> Parameters:
        return self.problem.parameters

    @property
    def invariances(self) -> Invariances:
        return self.problem.invariances

    @property
    def fits_in_full(self) -> bool:
        return self.problem.fits_in_full

    def reading(self, x: Flat) -> Scalar:
        """The value of the target that is anchored."""
        return self.target(x).ravel()[self.index]

    def _spring(self, x: Flat) -> Scalar:
        return self.stiffness / 2 * (self.reading(x) - self.anchor) ** 2

    def evaluate(self, x: Flat) -> Point:
        point, reading = self.problem.evaluate(x), self.reading(x)
        force = self.stiffness * (reading - self.anchor)
        rounding = ROUNDINGS * eps(x) * jnp.abs(force) * (jnp.abs(reading) + jnp.abs(self.anchor))
        return point._replace(
            value=point.value + force * (reading - self.anchor) / 2, rounding=point.rounding + rounding
        )

    def gradient(self, point: Point) -> Flat:
        return self.problem.gradient(point) + jax.grad(self._spring)(point.x)

    def curvature(self, point: Point, caution: ArrayLike = 0.0) -> Curvature:
        return _WithSpring(
            self.problem.curvature(point, caution), *jax.linearize(jax.grad(self._spring), point.x)
        )

    def retract(self, x: Flat) -> Flat:
        return self.problem.retract(x)

    def moved_far(self, before: Point, after: Point) -> Flag:
        return self.problem.moved_far(before, after)


class _WithSpring(Curvature):
    """All of the spring's curvature is in the first part: near the edge of a target's range it is the larger."""

    def __init__(self, rest: Curvature, force: Flat, spring: Operator) -> None:
        self.rest, self.force, self.spring = rest, force, spring

    def gradient(self) -> Flat:
        return self.rest.gradient() + self.force

    def operator(self, share: ArrayLike) -> Operator:
        rest = self.rest.operator(share)
        return lambda v: rest(v) + self.spring(v)

    def matrices(self) -> tuple[Square, Square]:
        first, second = self.rest.matrices()
        return first + jax.vmap(self.spring)(jnp.eye(len(first), dtype=first.dtype)), second

    def metric(self) -> Metric:
        return self.rest.metric()


class _Side(NamedTuple):
    """One end of one value's interval."""

    position: Count
    unit: Scalar  # the standard error, negative for a lower limit
    critical: Scalar  # the deviate at the limit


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


def _anchored(solution: Solution, target: Target, side: _Side, pull: Scalar) -> _Anchored:
    fixed, unmoved, unit = constant((solution, target, side.unit))
    anchor = unmoved(fixed.estimate.x).ravel()[side.position] + pull * unit
    return _Anchored(
        solution.problem, target, side.position, ratio(_STIFFNESS * fixed.dispersion, unit**2), anchor
    )


def _deviate(solution: Solution, x: Flat) -> Scalar:
    """From the change in each loss: that in their sum could be lost in rounding."""
    problem, estimate = solution.problem, solution.estimate
    losses, penalty = problem.likelihood.losses, functools.partial(problem.penalty.value, problem.parameters)
    rise = jnp.sum(losses(problem.predictor(x)) - losses(estimate.z)) + penalty(x) - penalty(estimate.x)
    return root(ratio(2 * rise, solution.dispersion))


@compiled_quickly()
def _start(solution: Solution, target: Target, side: _Side) -> _Search:
    x, zero = solution.estimate.x, jnp.zeros_like(side.critical)
    reading, exact = target(x).ravel()[side.position], side.unit == 0
    outcome = jnp.select([exact, ~jnp.isfinite(side.unit)], [_EDGE, _UNBOUNDED], _SEARCHING).astype(jnp.int32)
    limit = jnp.where(exact, reading, jnp.copysign(jnp.inf, side.unit))
    first = side.critical * (1 + 1 / _STIFFNESS)  # which is right for a quadratic
    return _Search(x, zero, zero, reading, first, zero, zero + jnp.inf, limit, jnp.int32(0), outcome)


@compiled_quickly()
def _try(solution: Solution, target: Target, side: _Side, last: _Search) -> _Search:
    """Minimise at the next pull, and choose the one after it by a guarded secant."""
    pull, accuracy, solver = last.following, eps(last.x) ** (1 / 3), Newton()
    anchored, critical = _anchored(solution, target, side, pull), side.critical
    stopping = Stopping(jnp.asarray(resolution(pull.dtype), pull.dtype), jnp.int32(_STEPS))
    start = begin(anchored, Run.start(anchored.evaluate(last.x)), stopping.limit)
    run = in_one_go(anchored, solver, start, stopping)
    x, solved = run.point.x, run.status == statuses.CONVERGED
    deviate, reading = _deviate(solution, x), anchored.reading(x)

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
    force = anchored.stiffness * (anchored.anchor - reading)
    rest = solution.dispersion * (critical**2 - deviate**2) / (2 * force)
    limit = jnp.where(found, reading + rest, jnp.where(edge | beyond, reading, last.limit))
    return _Search(
        x, pull, deviate, reading, following, short, long, limit, last.tries + 1, outcome.astype(jnp.int32)
    )


@compiled()
def _following(solution: Solution, target: Target, sides: _Side, found: _Search) -> Array:
    """The limits as functions of the fit and the level. The pull moves to keep its deviate, except at an edge."""

    def limit(item: tuple[_Side, _Search]) -> Scalar:
        side, search = item
        inner, known = search.outcome == _FOUND, (search.outcome == _FOUND) | (search.outcome == _EDGE)
        anchored = _anchored(
            solution, target, side._replace(unit=jnp.where(known, side.unit, 0)), search.pull
        )
        sensitivity, anchor = Sensitivity(anchored, search.x), anchored.anchor

        def minimiser(at: Scalar) -> Flat:
            return sensitivity.minimiser(replace(anchored, anchor=at))

        def excess(at: Scalar) -> Scalar:
            return jnp.where(inner, _deviate(solution, minimiser(at)) - side.critical, at - anchor)

        def divide(linear: Operator, b: Scalar) -> Scalar:
            return b / linear(jnp.ones_like(b))

        moved = lax.custom_root(excess, anchor, lambda _, at: at, divide)
        return without_derivative(anchored.reading(minimiser(moved)), ~known)

    return lax.map(keeping_rules(limit), (sides, found))


def limits(
    solution: Solution, target: Target, stderr: PerTarget, critical: PerTarget
) -> tuple[Float[Array, "2 targets"], Flag]:
    """The lower and upper limits, and whether the search for any was lost, which leaves that one too far out."""
    fixed, unmoved, stderr, cut = constant((solution, target, stderr, critical))
    now, count = eager(fixed, unmoved, stderr, cut), len(stderr)
    positions = jnp.asarray(np.tile(np.arange(count, dtype=np.int32), 2))
    sides = _Side(positions, jnp.append(-stderr, stderr), jnp.tile(cut, 2))
    moving = not concrete(solution, target, critical)

    def search(side: _Side) -> _Search:
        advance = functools.partial(_try, fixed, unmoved, side)
        found = while_loop(lambda s: s.outcome == _SEARCHING, advance, _start(fixed, unmoved, side), now)
        return found if moving else found._replace(x=found.x[:0])

    found = map_over(search, sides, now)
    ends = jnp.asarray(found.limit)
    if moving:
        sides = sides._replace(critical=jnp.tile(critical, 2))
        ends = with_derivatives_of(_following, ends, solution, target, sides, constant(found))
    return ends.reshape(2, count), jnp.any(found.outcome == _LOST)
