"""The `minimize` function."""

import functools
from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
from jaxtyping import Array

from jlrs._api.inputs import controls
from jlrs._data.checks import finite, warn
from jlrs._inference.readout import of_the_iterations
from jlrs._jax.bounds import in_range
from jlrs._jax.derivatives import (
    HIDDEN,
    constant,
    lifted,
    refuse_derivatives,
    with_derivatives_of,
    without_derivative,
)
from jlrs._jax.driver import in_slices
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import as_pytree, concrete, eager
from jlrs._jax.types import Count, Flag, Flat, Numbers, Scalar
from jlrs._model import statuses
from jlrs._model.parameters import Parameters
from jlrs._model.sensitivity import Sensitivity
from jlrs._model.smooth import Smooth
from jlrs._model.statuses import Status
from jlrs.manifold._names import structure_named
from jlrs.solvers._history import History, Recorder, Watch
from jlrs.solvers._loop import Iteration, Run, Solver, Stopping, begin, iterate

_FIRST_SLICE = 32  # evaluations of a function whose speed is unknown


class Minimum(eqx.Module):
    """The result of `minimize`. The factor is the solver's last iterate, not rotated afterwards."""

    factor: Array
    objective: Array
    steps: Array
    status: Status
    history: History | None

    @property
    def converged(self) -> Array:
        """Whether the tolerance was met."""
        return cast(Flag, self.status == Status.CONVERGED)


@compiled()
def _begin(objective: Smooth, solver: Solver, x: Flat, limit: Count, recorder: Recorder | None) -> Iteration:
    run = begin(objective, Run.start(objective.evaluate(x), recorder), limit)
    return Iteration(run, solver.init(objective, run.point))


@compiled()  # always optimised, since the size of its arguments says nothing of the function's cost
def _slice(
    objective: Smooth, solver: Solver, stopping: Stopping, iteration: Iteration, budget: Count | None
) -> Iteration:
    return iterate(objective, solver, iteration, stopping, budget)[0]


def _run(objective: Smooth, solver: Solver, x: Flat, stopping: Stopping, recorder: Recorder | None) -> Run:
    start = _begin(objective, solver, x, stopping.limit, recorder)
    advance = functools.partial(_slice, objective, solver, stopping)
    if not eager(objective, start, stopping):
        return advance(start, None).run
    return in_slices(advance, lambda now: int(now.run.status) != statuses.RUNNING, start, _FIRST_SLICE).run


@compiled()
def _following(objective: Smooth, x: Flat, status: Count) -> tuple[Flat, Scalar]:
    """The minimiser and the least value, as functions of the objective."""
    # A column that is fading out has next to no curvature of its own, so all are measured by their mean.
    sensitivity = Sensitivity(objective, x, share=1.0)
    x = without_derivative(sensitivity.minimiser(objective), status != statuses.CONVERGED)
    free = sensitivity.undetermined(lambda v: v, residuals=True)
    return without_derivative(x, free), objective.evaluate(x).value


def minimize(
    objective: Callable[[Array], Array],
    init: Numbers,
    *,
    solver: Solver | None = None,
    tol: Numbers | None = None,
    max_steps: int | None = None,
    history: Watch = False,
) -> Minimum:
    """Minimise a smooth function of `M = theta @ theta.T`, starting from the (d, k) factor `init`.

    The other arguments are as in `fit`. Each new function object compiles anew; to change only its data,
    pass `jax.tree_util.Partial(function, data)`. The result has derivatives in whatever arrays the function uses.
    That of the factor is horizontal.
    """
    theta = finite("init", init)
    if theta.ndim != 2 or (concrete(theta) and not theta.any()):
        raise ValueError(f"init must be a (d, k) factor that is not all zero; it has shape {theta.shape}.")
    (d, k), dtype = theta.shape, theta.dtype
    require_memory("A function of M", 8 * d * d * dtype.itemsize, "use fit, which never forms M")
    if (shape := jax.eval_shape(objective, jax.ShapeDtypeStruct((d, d), dtype)).shape) != ():
        raise ValueError(f"objective must return one number, not shape {shape}.")
    in_range("objective", as_pytree(objective), jax.ShapeDtypeStruct((d, d), dtype), lambda: theta @ theta.T)
    function = lifted(objective, jax.ShapeDtypeStruct((d, d), dtype))
    asked = Smooth(function, Parameters(structure_named("psd", (d, d), k)))
    smooth, theta, (solver, tol, limit) = constant((asked, theta, controls(solver, tol, max_steps, dtype)))
    run = _run(
        smooth, solver, theta.ravel(), Stopping(tol, limit), Recorder.asked_for(history, smooth, limit, dtype)
    )
    status, record = Status(run.status), run.recorder.history if run.recorder else None
    if concrete(status) and status != "converged":
        warn(f"Not converged ({status.name}): {status.message}.")
    x, value = refuse_derivatives((run.point.x, run.point.value), *HIDDEN)
    x, value = with_derivatives_of(_following, (x, value), asked, x, run.status)
    record = record and of_the_iterations(x, record._trimmed(run.steps))
    return Minimum(x.reshape(d, k), value, run.steps, status, record)
