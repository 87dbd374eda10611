"""The variances of single entries under learned priors, from their own rows and with no solve for each."""

from typing import cast

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jlrs._inference.factorisation import CG_STEPS, Spectral
from jlrs._inference.joint import Joint
from jlrs._jax.driver import map_in_batches, sum_in_batches
from jlrs._jax.tracing import replace
from jlrs._jax.types import Blocks, Directions, Flat, MeasurementMask, PerMeasurement, Scalar
from jlrs._linalg.arithmetic import eps, ratio
from jlrs._linalg.blocks import from_triangles, sweep_inverse, triangles
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._measurements import Entries
from jlrs._model.mean_field import MeanField
from jlrs._model.posterior import Posterior
from jlrs._model.predictor import Predictor
from jlrs._model.prior import for_each_row


def row_covariances(posterior: Posterior, h: PerMeasurement) -> tuple[Blocks, Scalar]:
    """Each row's covariance, where an entry tells its row less by as much as it has moved its column.

    Also the mean of those leverages, on the side where it is less.
    """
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
    return sweep_inverse(data * (live[:, :, None] & live[:, None, :]) + prior), jnp.minimum(
        *map(posterior.problem.observations.mean, leverages)
    )


def _coefficient_directions(joint: Joint, known: Spectral) -> Directions:
    """Independent errors of the coefficients, of unit variance, each with the rows' response to it."""
    parameters, dtype = joint.predictor.parameters, joint.x.dtype
    product, rows = joint.product(joint.share), jnp.arange(parameters.size) < parameters.embedding_size

    def respond(change: Float[Array, " coefficients"]) -> tuple[Flat, Flat]:
        v = jnp.append(jnp.zeros(parameters.embedding_size, dtype), change)
        accuracy = eps(v) ** (1 / 3) / 10
        v -= conjugate_gradients(
            lambda u: rows * product(u), rows * product(v), joint.preconditioner, accuracy, CG_STEPS
        ).x
        return v, product(v)

    directions, images = map_in_batches(respond, known.square_root(), joint.work())
    return Spectral((directions @ images.T + images @ directions.T) / 2).square_root() @ directions


class Cavity(eqx.Module):
    """The rows' distributions given the coefficients, and what the coefficients' own error adds."""

    rows: MeanField
    leverage: Scalar
    known: Spectral | None  # the coefficients' information, were the rows known
    directions: Directions | None

    def __init__(self, posterior: Posterior, joint: Joint) -> None:
        covariances, self.leverage = row_covariances(posterior, joint.w)
        self.rows = replace(posterior.mean_field, triangles=triangles(covariances))
        block = joint.information().border[:, posterior.parameters.embedding_size :]
        self.known = Spectral(block) if len(block) else None
        self.directions = None if self.known is None else _coefficient_directions(joint, self.known)

    def variances(self, target: Predictor) -> tuple[PerMeasurement, MeasurementMask]:
        """Of the target entries' z, and whether each is determined, as it is unless covariates are collinear."""
        variances, x = self.rows.variance(cast(Entries, target.X)), self.rows.x
        if self.known is None or self.directions is None:
            return variances, jnp.ones(len(variances), bool)
        variances += sum_in_batches(lambda v: target.change(x, v) ** 2, self.directions, target.X.workspace())
        regressors = target.regressors(x.dtype)
        determined = self.known.covariances(lambda v: (v @ regressors)[:, None], 0)[1][:, 0]
        return variances, determined | jnp.all(regressors == 0, axis=0)
