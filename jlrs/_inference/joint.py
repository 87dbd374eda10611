"""The curvature of the free energy in all the means and coefficients at once, whose inverse is their covariance.

Mean field takes the rows as independent, so it misses errors that they share. Those decide a coefficient, or a sum
over many entries.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._inference.factorisation import CG_STEPS, SAMPLE_ACCURACY, Iterative, Spectral, unit_scale
from jlrs._jax.driver import map_in_batches
from jlrs._jax.types import Blocks, Flat, Key, Operator, PerMeasurement, Scalar
from jlrs._linalg.arithmetic import probe, ratio, row_dot
from jlrs._linalg.blocks import block_cholesky, diagonal_triangles, from_triangles, sweep_inverse
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._measurements import Entries
from jlrs._model.information import Hessian
from jlrs._model.objective import Metric
from jlrs._model.posterior import Posterior
from jlrs._model.prior import for_each_row

_DEFINITE = 1e-4  # CG meets any negative curvature before it has solved for a generic vector to this accuracy
_SHARES = np.cos(np.pi * np.array([1, 3, 5]) / 12) ** 2


class Joint(Iterative):
    """The information, the priors and the partners' spread; and the slopes' term, if the sum is definite."""

    slopes: PerMeasurement
    stiffness: Blocks  # of the priors and the partners' spread
    live: Flat  # 1 for a coordinate that is in use
    share: Scalar  # of the term in the slopes

    def __init__(self, posterior: Posterior) -> None:
        problem, parameters, q = posterior.problem, posterior.parameters, posterior.mean_field
        self.predictor, self.x, self.prior, self.scores = problem.predictor, q.x, jnp.zeros_like(q.x), None
        self.slopes, self.w = (
            each / posterior.dispersion for each in (posterior.slopes(), posterior.information_weights())
        )
        variances = for_each_row(parameters, posterior.prior.variances)
        spread = q.partner_sums(cast(Entries, problem.X), self.w, q.triangles)
        self.stiffness = from_triangles(q.signed(spread) + diagonal_triangles(ratio(1.0, variances, 1.0)))
        self.live = parameters.join(
            variances > 0, jnp.ones(parameters.size - parameters.embedding_size, bool)
        ).astype(q.x.dtype)
        coefficients = self.information().border[:, parameters.embedding_size :]
        self.preconditioner = Metric(posterior.covariances, sweep_inverse(coefficients))
        self.scale = 1 / unit_scale(self.preconditioner.diagonal())
        generic = parameters.join(
            parameters.split(probe(q.x.shape, q.x.dtype))[0], jnp.zeros(len(coefficients), q.x.dtype)
        )
        found = conjugate_gradients(
            self.product(1.0), self.live * generic / self.scale, self.preconditioner, _DEFINITE, CG_STEPS
        )
        self.share = (~found.indefinite & (found.residual <= _DEFINITE)).astype(q.x.dtype)

    def product(self, share: Scalar | float) -> Operator:
        information = self.information()
        data = Hessian(information, self.slopes, self.prior).operator(share)
        blocks = Metric(self.stiffness, jnp.zeros((len(information.border),) * 2, self.x.dtype))
        return lambda v: self.live * data(self.live * v) + blocks(v)

    def operator(self, accuracy: float) -> Operator:
        return self.product(self.share)

    def in_full(self) -> Spectral:
        return Spectral(
            map_in_batches(self.product(self.share), jnp.eye(len(self.x), dtype=self.x.dtype), self.work())
        )

    def sample(self, key: Key) -> Flat:
        """Noise can be drawn with the covariance A of all but the term G in the slopes. The inverse root of A + G
        is the mean over angles t of the inverse of `A + cos(t)**2 * G`, times A's root; three angles do."""
        parameters, (for_data, for_rows) = self.predictor.parameters, jax.random.split(key)
        noise = self.predictor.transpose(
            self.x, jnp.sqrt(self.w) * jax.random.normal(for_data, self.w.shape, self.w.dtype)
        )
        rows, coefficients = parameters.split(jax.random.normal(for_rows, self.x.shape, self.x.dtype))
        noise += parameters.join(row_dot(block_cholesky(self.stiffness), rows[:, None, :]), 0 * coefficients)

        def solve(share: Scalar) -> Flat:
            return conjugate_gradients(
                self.product(share), self.live * noise, self.preconditioner, SAMPLE_ACCURACY / 10, CG_STEPS
            ).x

        return jax.lax.map(solve, self.share * _SHARES.astype(self.x.dtype)).mean(0)
