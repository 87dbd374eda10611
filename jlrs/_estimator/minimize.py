"""The `minimize` function."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array

from jlrs._checks import finite, require_memory, warn
from jlrs._estimator.inputs import controls
from jlrs._model.layout import Layout
from jlrs._model.smooth import Smooth
from jlrs._status import Status
from jlrs._tracing import as_pytree, compiled, concrete
from jlrs.manifold._structures import structure_named
from jlrs.solvers._history import History, Recorder
from jlrs.solvers._loop import Run, Solver, iterate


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
        return self.status == Status.CONVERGED


@compiled()
def _run(
    objective: Smooth, solver: Solver, x: Array, tol: Array, limit: Array, recorder: Recorder | None
) -> Run:
    run = iterate(objective, solver, Run.start(objective.evaluate(x), recorder), tol, limit)
    return run._replace(point=run.point._replace(z=None), previous=run.previous._replace(z=None))


def minimize(
    objective: Callable[[Array], Array],
    init: Any,
    *,
    solver: Solver | None = None,
    tol: Any = None,
    max_steps: int | None = None,
    history: bool | Callable[[Array], Array] = False,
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
    smooth = Smooth(as_pytree(objective), Layout(structure_named("psd", (d, d), k)))
    solver, tol, limit = controls(solver, tol, max_steps, dtype)
    run = _run(smooth, solver, theta.ravel(), tol, limit, Recorder.asked_for(history, smooth, limit, dtype))
    status, record = Status(run.status), run.recorder.history if run.recorder else None
    if concrete(status) and status != "converged":
        warn(f"Not converged ({status.name}): {status.message}.")
    return Minimum(
        run.point.x.reshape(d, k), run.point.value, run.steps, status, record and record._trimmed(run.steps)
    )
