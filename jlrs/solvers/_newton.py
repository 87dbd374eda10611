"""Safeguarded Newton steps on the quotient."""

import functools
from typing import NamedTuple, cast

import equinox as eqx
import jax
from jaxtyping import Array

from jlrs._jax.host import Module, on_host, xp
from jlrs._jax.loops import when, while_loop
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import traced_once
from jlrs._jax.tracing import platform, zeros_of
from jlrs._jax.types import Count, Directions, Flag, Flat, Scalar
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._linalg.lapack import cholesky, cholesky_solve
from jlrs._model.gauge import HorizontalProjection
from jlrs._model.objective import Curvature, Metric, Point, QuotientObjective
from jlrs._model.parameters import Invariances, Parameters
from jlrs._model.preconditioner import HIGHEST_RANK, Preconditioner
from jlrs.solvers._loop import Solver, Step, line_search

_DIRECT_SIZE = 160  # parameters; about where forming the Hessian comes to cost as much as CG does
_CG_STEPS = 200  # a truncated solve still descends, and the next step starts from a better point
_LOOSEST_SOLVE = 0.3  # the relative residual that a step may leave
_FULL_STEP = 0.7  # the length from which the quadratic model counts as having been right


class _Horizontal(Module):
    """A preconditioner among the directions orthogonal to the gauge in the metric of the information's blocks.

    At a high rank nothing is projected, which would cost the rank's sixth power. The gradient is orthogonal to the
    gauge, so CG only drifts along it, and that changes no value.
    """

    inverse: Preconditioner
    projection: HorizontalProjection | None

    def __call__(self, r: Flat) -> Flat:
        return self.inverse(r) if self.projection is None else self.projection(self.inverse(r))


@functools.partial(traced_once, static_argnums=0)
def _horizontal(parameters: Parameters, free: Invariances, x: Flat, metric: Metric) -> _Horizontal:
    return _Horizontal(
        Preconditioner(parameters, x, metric),
        HorizontalProjection(parameters, free, x, metric) if parameters.rank <= HIGHEST_RANK else None,
    )


class _State(NamedTuple):
    damping: Flat  # 1 is Gauss-Newton and 0 is Newton
    caution: Scalar  # how far the loss's curvature is moved toward its safe one
    decrement: Scalar  # the last step's length in the Hessian's metric
    gradient: Scalar  # the last gradient's norm in the preconditioner's
    preconditioner: _Horizontal | None  # kept while steps are short
    stale: Flag
    products: Count  # with the Hessian, in the last step


class _Direction(NamedTuple):
    v: Flat
    damping: Flat  # what it was computed with, or what it should have been
    inexactness: Scalar
    gradient: Scalar
    products: Count


def _more(damping: Flat) -> Array:
    return xp.clip(4 * damping, 0.02, 1)


def _direct(curvature: Curvature, gauge: Directions, x: Flat, g: Flat, state: _State) -> _Direction:
    """Solve by Cholesky, damping until the matrix is positive definite off the gauge directions."""
    first, second = curvature.matrices()
    diagonal = xp.abs(xp.diagonal(first))
    unborn = (x == 0) & (g == 0)  # components that the start has yet to fill stay at zero
    scale = xp.where(unborn & xp.any(second != 0, axis=0), 0, ratio(1.0, root(diagonal)))
    Q = gauge * root(diagonal)
    floor = xp.where(scale > 0, 10 * len(x) ** 0.5 * eps(x), 1).astype(x.dtype)
    first = scale[:, None] * first * scale + Q.T @ sweep_inverse(Q @ Q.T) @ Q + xp.diag(floor)
    second, identity = scale[:, None] * second * scale, xp.eye(len(x), dtype=x.dtype)

    def attempt(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, _, damping = carry
        factor = cholesky(first + xp.where(damping > 1, damping / 4 * identity, (1 - damping) * second))
        # Past 1, the objective is not convex in M and a multiple of the identity is added.
        return factor, damping, xp.where(damping < 1, _more(damping), 2 * damping)

    def failed(carry: tuple[Array, Array, Array]) -> Array:
        return xp.isnan(carry[0][-1, -1]) & (carry[1] < 1e6)

    untried = (xp.full_like(first, xp.nan), xp.zeros_like(state.damping), state.damping)
    factor, damping, _ = while_loop(failed, attempt, untried)
    v = -scale * cholesky_solve(factor, scale * g)
    solved = xp.isfinite(factor[-1, -1])
    return _Direction(
        xp.where(solved, v, 0),
        xp.minimum(damping, 1),
        xp.where(solved, 0, xp.ones_like(damping)),
        state.gradient,
        xp.int32(len(x) // 4),  # forming the Hessian costs about as much
    )


def _iterative(curvature: Curvature, g: Flat, state: _State, goal: Scalar) -> _Direction:
    """Solve by truncated CG."""
    precondition = state.preconditioner
    assert precondition is not None
    size = root(g @ precondition.inverse.blocks(g))
    # Solve as accurately as the last step's progress warrants, and no further than the goal.
    forcing = xp.minimum(ratio(size, state.gradient, 1.0) ** 1.5, _LOOSEST_SOLVE)
    forcing = xp.clip(0.2 * ratio(goal, size), forcing, _LOOSEST_SOLVE)
    solve = conjugate_gradients(curvature.operator(1 - state.damping), -g, precondition, forcing, _CG_STEPS)
    damping = xp.where(solve.indefinite, _more(state.damping), state.damping)
    return _Direction(solve.x, damping, xp.where(solve.indefinite, 1, solve.residual), size, solve.steps)


class Newton(Solver):
    """Riemannian Newton with a line search: the default solver. It has no step size and ignores units.

    The Hessian is damped toward Gauss-Newton wherever it is indefinite or predicts badly, which acts as a
    trust region in the information metric.

    Args:
        direct: True solves each step by Cholesky and False by preconditioned truncated CG. By default
            Cholesky is used up to 160 parameters, except on a CPU with 20 or more dense measurements for each.
    """

    direct: bool | None = eqx.field(static=True, default=None)
    default_steps = 500
    builds_start = True

    @property
    def _portable(self) -> bool:
        return type(self) is Newton

    def init(self, objective: QuotientObjective, point: Point) -> _State:
        one, zero = xp.ones_like(point.value), xp.zeros_like(point.value)
        small = len(point.x) <= _DIRECT_SIZE and objective.fits_in_full
        small = small & (not (objective.well_sampled and platform() == "cpu"))
        if self.direct:
            size = 8 * len(point.x) ** 2 * point.x.dtype.itemsize
            require_memory("The Hessian in full", size, "leave direct out")
        if small if self.direct is None else self.direct:
            return _State(one, one, zero, zero, None, xp.array(True), xp.int32(0))
        arguments = (
            objective.parameters,
            objective.invariances,
            point.x,
            Metric.blank(objective.parameters, point.x.dtype),
        )
        # It is stale, so only a trace needs even its shapes.
        blank = (
            cast(_Horizontal, ()) if on_host() else zeros_of(jax.eval_shape(lambda: _horizontal(*arguments)))
        )
        return _State(one, one, zero, zero, blank, xp.array(True), xp.int32(0))

    def step(self, objective: QuotientObjective, point: Point, state: _State, goal: Scalar) -> Step:
        curvature = objective.curvature(point, state.caution)
        x, g = point.x, curvature.gradient()
        if state.preconditioner is None:
            v, damping, inexactness, size, products = _direct(curvature, objective.gauge(x), x, g, state)
        else:
            current = when(
                state.stale,
                lambda _: _horizontal(objective.parameters, objective.invariances, x, curvature.metric()),
                state.preconditioner,
            )
            state = state._replace(preconditioner=current)
            v, damping, inexactness, size, products = _iterative(curvature, g, state, goal)

        new, length = line_search(lambda t: objective.evaluate(objective.retract(x + t * v)), point, g @ v)
        decrement = root(-g @ v)
        rate = xp.maximum(ratio(decrement, state.decrement, 1.0), inexactness)
        full = length >= _FULL_STEP
        error = decrement * xp.where(full, xp.minimum(2 * rate, 1), 1)
        error = xp.where((decrement == 0) & (inexactness >= 1), xp.inf, error)

        # Gauss-Newton is cheaper and as fast while the residuals are small beside the step.
        eager = full & (damping == state.damping)
        relaxed = xp.where(decrement > 0.5 * point.norms.residual, damping, 0.1 * damping**2)
        following = _State(
            xp.where(eager, relaxed, xp.where(full, damping / 2, _more(damping))),
            xp.where(full & (inexactness < 1), 0.1 * state.caution**2, xp.clip(10 * state.caution, 0.1, 1)),
            decrement,
            size,
            state.preconditioner,
            ~full | (inexactness >= 1) | objective.moved_far(point, new),
            products,
        )
        stuck = (length == 0) & (state.damping == 1) & (state.caution == 1)
        return Step(new, following, error, stuck)

    def _passes(self, state: _State) -> Count:
        return 2 + state.products
