"""The variational fit with learned priors, on which tables and panels rest."""

from typing import Any

import numpy as np

from jlrs._api import inputs
from jlrs._api.notes import failure
from jlrs._api.result import Fit
from jlrs._data.checks import warn
from jlrs._display.progress import status_line
from jlrs._engines.minimiser.solve import without_padding
from jlrs._engines.variational.limits import FIRST_LIMIT, learn_without_limit, working_memory
from jlrs._engines.variational.schedule import DEFAULT_SWEEPS, learn
from jlrs._jax.memory import require_memory
from jlrs._jax.sharding import outside_any_mesh
from jlrs._jax.tracing import as_array, concrete, eager
from jlrs._jax.types import Numbers
from jlrs._measurements import Entries


@outside_any_mesh
def fit(
    X: Entries,
    y: Numbers,
    rank: int | None,
    tol: float,
    sweeps: int = DEFAULT_SWEEPS,
    progress: bool | None = None,
    **model: Any,
) -> Fit:
    """Of a rectangular matrix with column effects. It has estimates, and no intervals."""
    most = min(FIRST_LIMIT if rank is None else rank, *X.shape)
    given, metadata = inputs.read_problem(
        X, y, most, prior=True, structure="rectangular", effects="columns", **model
    )
    what = f"A fit with a prior, of {given.parameters.size:,} parameters,"
    require_memory(what, working_memory(given), "give a lower rank, or drop empty rows and columns")
    now, controls = eager(given), (as_array(tol, given.dtype), as_array(sweeps, np.int32))
    problem = given.padded() if now else given
    with status_line(progress if now else False) as enter:
        enter("learning the priors")
        learned = (learn_without_limit if rank is None and now else learn)(problem, *controls)
    solution = without_padding(learned.posterior, given)
    for note in failure(solution, metadata) if concrete(solution) else ():
        warn(note)
    return Fit(solution, metadata, None)
