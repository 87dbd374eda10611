"""How sure a fit is of its factor: covariances of its rows and of its coordinates."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from jlrs._api.errors.choice import errors_for, warn_of
from jlrs._api.new_measurements import Selection, positions
from jlrs._data.checks import confidence_level
from jlrs._data.metadata import Metadata
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import Target
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import concrete
from jlrs._jax.types import Covariances, Positions, Square
from jlrs._measurements.entries import checked_positions
from jlrs._model.parameters import Parameters
from jlrs._model.solution import Solution


def factor_covariance(
    solution: Solution,
    metadata: Metadata,
    readout: Target,
    method: str,
    covariance: str | Cluster,
    rows: Positions | None = None,
) -> Covariances:
    """Of a linear readout of the horizontal change in the parameters. If it picks rows, they are given."""
    result, doubts = errors_for(solution, metadata, method, covariance).factor_covariance(readout, rows)
    warn_of(doubts, solution)
    return result


def coordinate_covariance(
    solution: Solution, metadata: Metadata, method: str, covariance: str | Cluster
) -> Square:
    """`Fit.covariance`."""
    readout = factor_coordinates(solution.parameters, solution.parameters.theta(solution.estimate.x))
    return factor_covariance(solution, metadata, readout, method, covariance)[0]


def radius(solution: Solution, level: float) -> float:
    """Of a row's confidence ellipsoid, in standard errors; a list of them for stacked fits with priors."""
    if (rank := solution.parameters.rank) == 0:
        raise ValueError("The model has rank 0, and so no factor whose rows have ellipses.")
    learned = not solution.is_minimiser and concrete(solution)
    columns = np.maximum(np.asarray(solution.estimate.effective_rank), 1) if learned else rank
    return (scipy.special.chdtri(columns, 1 - float(confidence_level(level, float))) ** 0.5).tolist()


class _Readout(eqx.Module):
    """Rows of the factor, given their positions; or its coordinates, given a basis."""

    selector: Array
    parameters: Parameters = eqx.field(static=True)

    def __call__(self, v: Array) -> Array:
        theta = self.parameters.theta(v)
        return (
            theta[self.selector] if self.selector.ndim == 1 else jnp.tensordot(self.selector, theta, 2)[None]
        )


def factor_rows(
    solution: Solution, metadata: Metadata, rows: Selection | None, cols: Selection | None
) -> _Readout:
    """The factor's rows for the given rows and columns of M, by label; all of them if neither is given."""
    structure = solution.parameters.structure
    if structure.parts > 1:
        raise ValueError("The factor's rows are complex, and have no ellipses: use interval, or covariance.")
    places, chosen = structure.split(jnp.arange(structure.height)), []
    for axis, (name, labels) in enumerate((("rows", rows), ("cols", cols))):
        if labels is not None:
            at = checked_positions(
                name, positions(metadata, axis, labels), ("row", "column")[axis], len(places[axis])
            )
            chosen.append(places[axis][at])
    return _Readout(jnp.concatenate(chosen) if chosen else jnp.arange(structure.height), solution.parameters)


horizontal_basis = compiled("self")(Parameters.horizontal_basis)


def factor_coordinates(parameters: Parameters, theta: Array) -> Target:
    require_memory("The factor's covariance", 4 * theta.size**2 * theta.dtype.itemsize, "use row_covariance")
    return _Readout(horizontal_basis(parameters, theta), parameters)
