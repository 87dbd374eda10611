"""The one loop that every solver runs in. It owns stopping, the step limit, non-finite values and history."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
from jaxtyping import Array, ArrayLike, PyTree

from jlrs._jax.host import xp
from jlrs._jax.loops import select, when, while_loop
from jlrs._jax.types import Count, Flag, Scalar
from jlrs._model import statuses
from jlrs._model.objective import Point, QuotientObjective
from jlrs.solvers._history import Recorder

_EARLIEST_ESCAPE = 8  # steps; a separated z moves by about 1 in each, and saturates at 11 or more
_OVERDUE = 8  # a finite minimiser is expected within this fraction of the step limit
_ARMIJO = 1e-4  # the usual share of the promised decrease that a step must deliver
_LONGEST_STEP = 64  # on an exponential tail this is already beyond saturation
_TRIALS = 40  # each at least halves the step, which ends below the accuracy of any fit


class Step(NamedTuple):
    """What one step of a solver returns.

    `error` estimates the distance from `point` to the minimiser in the information metric, and `stuck` says
    that further steps cannot help.
    """

    point: Point
    state: PyTree[Array]
    error: Scalar
    stuck: ArrayLike = False


class Solver(eqx.Module):
    """Base class of solvers: `init` and `step`. Both are handed an `Objective`, and are traced.

    The loop that runs them owns stopping, the step limit, non-finite values and the history.
    """

    default_steps: ClassVar[int] = 20_000
    builds_start: ClassVar[bool] = False  # whether it runs the spectral start's stages itself

    def check(self, objective: QuotientObjective) -> None:
        """Raise `ValueError` if this solver is not defined for the objective."""

    @abc.abstractmethod
    def init(self, objective: QuotientObjective, point: Point) -> PyTree[Array]:
        """The state to carry from step to step."""

    @abc.abstractmethod
    def step(self, objective: QuotientObjective, point: Point, state: PyTree[Array], goal: Scalar) -> Step:
        """Take one step. The loop stops once the error is below `goal`, so more accuracy is wasted."""

    @property
    def _portable(self) -> bool:
        """Whether NumPy can run the steps."""
        return False

    def _passes(self, state: PyTree[Array]) -> Count | int:
        """About how many passes over the data the step that left this state made."""
        return 2


class Run(NamedTuple):
    """A minimisation so far. `previous` is the point before the last step."""

    point: Point
    previous: Point
    steps: Count
    status: Count
    recorder: Recorder | None

    @classmethod
    def start(cls, point: Point, recorder: Recorder | None = None) -> "Run":
        return cls(point, point, xp.int32(0), xp.int32(statuses.RUNNING), recorder)

    @property
    def gave_up(self) -> Flag:
        """Whether it ran out of steps, or of steps that help."""
        return (self.status == statuses.MAX_STEPS) | (self.status == statuses.STALLED)

    def recorded(self, objective: QuotientObjective) -> "Run":
        return self._replace(
            recorder=self.recorder and self.recorder.record(objective, self.point, self.steps)
        )


class Stopping(NamedTuple):
    """Stop once the error is below `tol` times the size of the data, or when `steps` reaches `limit`.

    A positive `slack` also accepts an error of that fraction of the residuals that remain.
    """

    tol: Scalar
    limit: Count
    slack: ArrayLike = 0.0


class Iteration(NamedTuple):
    """A run with its solver's state, from which it can go on."""

    run: Run
    state: PyTree[Array]


def begin(objective: QuotientObjective, run: Run, limit: Count) -> Run:
    """Set a run going from where it stands."""
    status = xp.where(run.steps < limit, statuses.RUNNING, statuses.MAX_STEPS)
    status = xp.where(xp.isfinite(run.point.value), status, statuses.NON_FINITE).astype(xp.int32)
    return run._replace(status=status).recorded(objective)


def _step(
    objective: QuotientObjective, solver: Solver, iteration: Iteration, stopping: Stopping
) -> Iteration:
    (run, state), (tol, limit, slack) = iteration, stopping
    norms = run.point.norms
    goal = norms.goal(tol) + slack * norms.residual
    point, state, error, stuck = solver.step(objective, run.point, state, goal)
    broken = ~xp.isfinite(point.value) | xp.isnan(error)
    point = select(broken, run.point, point)
    close, overdue = error <= goal, run.steps >= xp.maximum(limit, solver.default_steps) // _OVERDUE

    def inspect(_: tuple[Flag, Flag]) -> tuple[Flag, Flag]:
        # The residuals before the step may have been mostly the error that it removed.
        near = error <= goal + slack * (point.norms.residual - norms.residual)
        converged = close & xp.where(xp.asarray(slack) > 0, near, objective.settled(run.point, point, tol))
        return converged, objective.escaped(run.point, point, tol, overdue & ~converged)

    converged, escaped = when(close | (run.steps >= _EARLIEST_ESCAPE), inspect, (close, close))
    status = xp.select(
        [broken, escaped, converged, xp.asarray(stuck), run.steps + 1 >= limit],
        [statuses.NON_FINITE, statuses.DIVERGED, statuses.CONVERGED, statuses.STALLED, statuses.MAX_STEPS],
        statuses.RUNNING,
    )
    run = Run(point, run.point, run.steps + 1, status.astype(xp.int32), run.recorder)
    return Iteration(run.recorded(objective), state)


def iterate(
    objective: QuotientObjective,
    solver: Solver,
    iteration: Iteration,
    stopping: Stopping,
    budget: Count | None,
) -> tuple[Iteration, Count | None]:
    """Step until the run stops, or has used a budget of passes over the data. Also gives what is left of that."""

    def more(carry: tuple[Iteration, Count | None]) -> Flag:
        return (carry[0].run.status == statuses.RUNNING) & (carry[1] is None or carry[1] > 0)

    def advance(carry: tuple[Iteration, Count | None]) -> tuple[Iteration, Count | None]:
        following, left = _step(objective, solver, carry[0], stopping), carry[1]
        return following, None if left is None else left - solver._passes(following.state)

    return while_loop(more, advance, (iteration, budget))


def in_one_go(objective: QuotientObjective, solver: Solver, run: Run, stopping: Stopping) -> Run:
    """Take a run that has begun to its end."""
    start = Iteration(run, solver.init(objective, run.point))
    return iterate(objective, solver, start, stopping, None)[0].run


def line_search(trial: Callable[[Scalar], Point], start: Point, slope: Scalar) -> tuple[Point, Scalar]:
    """The accepted point and its step length, which is 0 if nothing lowers the objective.

    `trial(t)` is the point at a step of length t from `start`, and `slope` the objective's derivative in t at 0.
    It tries 1, backtracks from a poor or non-finite value, and goes further while the objective falls faster
    than a quadratic with its minimum at 1 would.
    """

    def attempt(state: tuple[Point, Array, Array, Array]) -> tuple[Point, Array, Array, Array]:
        best, taken, t, tries = state
        point = trial(t)
        change = point.value - start.value
        good = xp.isfinite(change) & xp.where(
            taken > 0, point.value < best.value, change <= _ARMIJO * t * slope + start.rounding
        )
        parabola = -slope * t * t / (2 * (change - slope * t))
        shorter = xp.where(xp.isfinite(parabola), xp.clip(parabola, 0.1 * t, 0.5 * t), 0.1 * t)
        further = (t >= 1) & (t < _LONGEST_STEP) & (change < 0.6 * t * slope - start.rounding)
        following = xp.where(good, xp.where(further, 2 * t, 0), xp.where(taken > 0, 0, shorter))
        return select(good, point, best), xp.where(good, t, taken), following, tries + 1

    zero = xp.zeros_like(start.value)
    state = (start, zero, xp.where(slope < 0, 1, zero), xp.int32(0))
    best, taken, _, _ = while_loop(lambda s: (s[2] > 0) & (s[3] < _TRIALS), attempt, state)
    return best, taken
