"""The one loop that every solver runs in. It owns stopping, the step limit, non-finite values and history."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jlrs import _status
from jlrs._model.objective import Objective, Point
from jlrs._tracing import select, when
from jlrs.solvers._history import Recorder


class Step(NamedTuple):
    """What one step of a solver returns.

    `error` estimates the distance from `point` to the minimiser in the information metric, and `stuck` says
    that further steps cannot help.
    """

    point: Point
    state: Any
    error: Array
    stuck: ArrayLike = False


class Solver(eqx.Module):
    """Base class of solvers: `init` and `step`."""

    default_steps: ClassVar[int] = 20_000
    builds_start: ClassVar[bool] = False  # whether it runs the spectral start's stages itself

    def check(self, objective: Objective) -> None:
        """Raise `ValueError` if this solver is not defined for the objective."""

    @abc.abstractmethod
    def init(self, objective: Objective, point: Point) -> Any:
        """The state to carry from step to step."""

    @abc.abstractmethod
    def step(self, objective: Objective, point: Point, state: Any, goal: Array) -> Step:
        """Take one step. The loop stops once the error is below `goal`, so more accuracy is wasted."""


class Run(NamedTuple):
    """A minimisation so far. `previous` is the point before the last step."""

    point: Point
    previous: Point
    steps: Array
    status: Array
    recorder: Recorder | None

    @classmethod
    def start(cls, point: Point, recorder: Recorder | None = None) -> "Run":
        return cls(point, point, jnp.int32(0), jnp.int32(_status.RUNNING), recorder)

    def recorded(self, objective: Objective) -> "Run":
        return self._replace(
            recorder=self.recorder and self.recorder.record(objective, self.point, self.steps)
        )


def default_tol(dtype: Any) -> float:
    """About 4e-11 in float64 and 2e-5 in float32."""
    return float(jnp.finfo(dtype).eps) ** (2 / 3)


def iterate(
    objective: Objective, solver: Solver, run: Run, tol: Array, limit: Array, slack: ArrayLike = 0.0
) -> Run:
    """Step until the error is below `tol` times the size of the data, or until `run.steps` reaches `limit`.

    A positive `slack` also accepts an error of that fraction of the residuals that remain.
    """

    def advance(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        run, state = carry
        signal, residual = objective.sizes(run.point)
        goal = tol * (signal + residual) + slack * residual
        point, state, error, stuck = solver.step(objective, run.point, state, goal)
        broken = ~jnp.isfinite(point.value) | jnp.isnan(error)
        point = select(broken, run.point, point)
        close, overdue = error <= goal, run.steps >= jnp.maximum(limit, solver.default_steps) // 8

        def inspect(_: tuple[Array, Array]) -> tuple[Array, Array]:
            # The residuals before the step may have been mostly the error that it removed.
            near = error <= goal + slack * (objective.sizes(point)[1] - residual)
            converged = close & jnp.where(
                jnp.asarray(slack) > 0, near, objective.settled(run.point, point, tol)
            )
            return converged, objective.escaped(point, overdue & ~converged)

        converged, escaped = when(close | (run.steps >= 8), inspect, (close, close))
        status = jnp.select(
            [broken, escaped, converged, jnp.asarray(stuck), run.steps + 1 >= limit],
            [_status.NON_FINITE, _status.DIVERGED, _status.CONVERGED, _status.STALLED, _status.MAX_STEPS],
            _status.RUNNING,
        )
        return Run(point, run.point, run.steps + 1, status.astype(jnp.int32), run.recorder).recorded(
            objective
        ), state

    status = jnp.where(run.steps < limit, _status.RUNNING, _status.MAX_STEPS)
    run = run._replace(
        status=jnp.where(jnp.isfinite(run.point.value), status, _status.NON_FINITE).astype(jnp.int32)
    )
    carry = (run.recorded(objective), solver.init(objective, run.point))
    return lax.while_loop(lambda carry: carry[0].status == _status.RUNNING, advance, carry)[0]


def line_search(trial: Callable[[Array], Point], start: Point, slope: Array) -> tuple[Point, Array]:
    """The accepted point and its step length, which is 0 if nothing lowers the objective.

    It tries 1, backtracks from a poor or non-finite value, and goes further while the objective falls faster
    than a quadratic with its minimum at 1 would.
    """

    def attempt(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        best, taken, t, tries = state
        point = trial(t)
        change = point.value - start.value
        good = jnp.isfinite(change) & jnp.where(
            taken > 0, point.value < best.value, change <= 1e-4 * t * slope + start.rounding
        )
        parabola = -slope * t * t / (2 * (change - slope * t))
        shorter = jnp.where(jnp.isfinite(parabola), jnp.clip(parabola, 0.1 * t, 0.5 * t), 0.1 * t)
        further = (t >= 1) & (t < 64) & (change < 0.6 * t * slope - start.rounding)
        following = jnp.where(good, jnp.where(further, 2 * t, 0), jnp.where(taken > 0, 0, shorter))
        return select(good, point, best), jnp.where(good, t, taken), following, tries + 1

    zero = jnp.zeros_like(start.value)
    state = (start, zero, jnp.where(slope < 0, 1, zero), jnp.int32(0))
    best, taken, _, _ = lax.while_loop(lambda s: (s[2] > 0) & (s[3] < 40), attempt, state)
    return best, taken
