"""The covariances of single rows, with no solve for each."""

from typing import cast

import jax.numpy as jnp

from jlrs._engines.variational.solution import Variational
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.types import Blocks
from jlrs._linalg.arithmetic import ratio
from jlrs._linalg.blocks import from_triangles, sweep_inverse
from jlrs._measurements import Entries
from jlrs._model.prior import for_each_row


@compiled_quickly()
def row_covariances(posterior: Variational) -> Blocks:
    """An entry tells its row less by as much as it has moved its column."""
    posterior = posterior.with_variance_floor()
    h = posterior.information_weights() / posterior.dispersion
    q, X, structure = posterior.mean_field, cast(Entries, posterior.problem.X), posterior.parameters.structure
    covariances, squares = (structure.split(each) for each in q.packed()[:2])
    leverages = [
        h * X._apply_wide(*pair) for pair in ((squares[0], covariances[1]), (covariances[0], squares[1]))
    ]
    for_rows, for_columns = (
        X.adjoint(h * (1 + q.on_diagonal(X)) * jnp.maximum(1 - each, 0)) for each in leverages
    )
    data = from_triangles(structure.join(for_rows(*squares)[0], for_columns(*squares)[1]))
    variances = for_each_row(q.parameters, posterior.prior.variances)
    live = variances > 0
    prior = ratio(1.0, variances)[:, :, None] * jnp.eye(q.parameters.width, dtype=h.dtype)
    return sweep_inverse(data * (live[:, :, None] & live[:, None, :]) + prior)
