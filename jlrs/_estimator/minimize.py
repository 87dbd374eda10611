"""The `minimize` function."""

import functools
from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
from jaxtyping import Array

from jlrs import _status
from jlrs._checks import finite, require_memory, warn
from jlrs._driver import in_slices
from jlrs._estimator.inputs import controls
from jlrs._model.parameters import Parameters
from jlrs._model.smooth import Smooth
from jlrs._status import Status
from jlrs._tracing import as_pytree, compiled, concrete, eager
from jlrs._types import Count, Flag, Flat, Numbers
from jlrs.manifold._structures import structure_named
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
    return begin(objective, solver, Run.start(objective.evaluate(x), recorder), limit)


@compiled()
def _slice(
    objective: Smooth, solver: Solver, stopping: Stopping, iteration: Iteration, budget: Count | None
) -> Iteration:
    return iterate(objective, solver, iteration, stopping, budget)[0]


def _run(objective: Smooth, solver: Solver, x: Flat, stopping: Stopping, recorder: Recorder | None) -> Run:
    start, advance = (
        _begin(objective, solver, x, stopping.limit, recorder),
        functools.partial(_slice, objective, solver, stopping),
    )
    if not eager(objective, start, stopping):
        return advance(start, None).run
    return in_slices(advance, lambda now: int(now.run.status) != _status.RUNNING, start, _FIRST_SLICE).run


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
    pass `jax.tree_util.Partial(function, data)`.
    """
    theta = finite("init", init)
    if theta.ndim != 2 or (concrete(theta) and not theta.any()):
        raise ValueError(f"init must be a (d, k) factor that is not all zero; it has shape {theta.shape}.")
    (d, k), dtype = theta.shape, theta.dtype
    require_memory("A function of M", 8 * d * d * dtype.itemsize, "use fit, which never forms M")
    if (shape := jax.eval_shape(objective, jax.ShapeDtypeStruct((d, d), dtype)).shape) != ():
        raise ValueError(f"objective must return one number, not shape {shape}.")
    smooth = Smooth(as_pytree(objective), Parameters(structure_named("psd", (d, d), k)))
    solver, tol, limit = controls(solver, tol, max_steps, dtype)
    run = _run(
        smooth, solver, theta.ravel(), Stopping(tol, limit), Recorder.asked_for(history, smooth, limit, dtype)
    )
    status, record = Status(run.status), run.recorder.history if run.recorder else None
    if concrete(status) and status != "converged":
        warn(f"Not converged ({status.name}): {status.message}.")
    return Minimum(
        run.point.x.reshape(d, k), run.point.value, run.steps, status, record and record._trimmed(run.steps)
    )
