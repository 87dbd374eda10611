"""Loadings to impute with: a fit's own, and the weak factors that it pruned.

Learned priors keep a factor only if the data prove it, which suits reading the loadings. But in a table of few
columns the unproved ones still predict, and leaving them out biases a regression on the imputed values. So some
steps of EM follow, with every factor under one prior and the loadings as points. A bootstrap gives their error.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._jax.programs import compiled
from jlrs._jax.tracing import replace
from jlrs._jax.types import Count, Key, Scalar, Triangles
from jlrs._linalg.arithmetic import ratio, root, row_dot
from jlrs._linalg.blocks import (
    block_cholesky,
    diagonal_triangles,
    from_triangles,
    inverse_and_log_determinant,
    multiplier,
    outer_triangles,
    sweep_inverse,
    triangles,
)
from jlrs._table.by_column import ByColumn

Grid = Float[Array, "variables rows"]
_LEVEL_PRECISION = 0.1  # of a level about that of the observed values: it only keeps a separated one finite
_SETTLING = 20  # Newton steps for the rows alone; with normal noise the first is exact


class Data(NamedTuple):
    y: Grid
    seen: Grid  # 1 or 0


class Scores(NamedTuple):
    """A normal distribution for each row."""

    means: Float[Array, "rows rank"]
    covariances: Triangles


class Refinement(eqx.Module):
    """`z = offsets + levels + loadings @ scores`, for standard normal scores."""

    offsets: Float[Array, " variables"]
    levels: Float[Array, " variables"]
    loadings: Float[Array, "variables rank"]
    variance: Scalar  # of the loadings' prior
    least_variance: Scalar
    used: Float[Array, " variables"]  # the share of a variable's outcomes that its parameters take up
    loss: ByColumn

    def moments(self, scores: Scores) -> tuple[Grid, Grid]:
        """The mean and the variance of z."""
        twice = triangles(2 - np.eye(self.loadings.shape[1]))
        z = (self.offsets + self.levels)[:, None] + self.loadings @ scores.means.T
        return z, jnp.maximum(twice * outer_triangles(self.loadings) @ scores.covariances.T, 0)

    def _derivatives(self, data: Data, scores: Scores) -> tuple[Grid, Grid]:
        z, variance = self.moments(scores)
        found = self.loss._expected(z.ravel(), variance.ravel(), data.y.ravel())[1:]
        slopes, curvatures = (jnp.where(data.seen > 0, each.reshape(z.shape), 0) for each in found)
        # The quadrature sees no curvature where z is certain.
        sure = self.loss.safe_curvature(z.ravel(), data.y.ravel()).reshape(z.shape) * data.seen
        return slopes, jnp.where(variance > 1e-12, jnp.maximum(curvatures, 0), sure)

    def _clipped(self, steps: Array) -> Array:
        """No longer than 1, unless every loss is a parabola."""
        return steps if self.loss.is_normal else steps / jnp.max(jnp.abs(steps), 1, keepdims=True, initial=1)

    def _row_step(self, data: Data, scores: Scores) -> Scores:
        slopes, curvatures = self._derivatives(data, scores)
        prior = diagonal_triangles(jnp.ones_like(self.loadings[0]))
        covariances = inverse_and_log_determinant(curvatures.T @ outer_triangles(self.loadings) + prior)[0]
        step = multiplier(covariances)(slopes.T @ self.loadings + scores.means)
        return Scores(scores.means - self._clipped(step), covariances)

    def scores(self, data: Data) -> Scores:
        zeros = jnp.zeros((data.y.shape[1], self.loadings.shape[1]))
        count = 1 if self.loss.is_normal else _SETTLING
        return lax.fori_loop(
            0, count, lambda _, now: self._row_step(data, now), Scores(zeros, outer_triangles(zeros))
        )

    def _column_step(self, data: Data, weights: Float[Array, " rows"], scores: Scores) -> "Refinement":
        slopes, curvatures = (each * weights for each in self._derivatives(data, scores))
        features = jnp.pad(scores.means, ((0, 0), (0, 1)), constant_values=1)
        now = jnp.column_stack([self.loadings, self.levels])
        spread = jnp.pad(from_triangles(curvatures @ scores.covariances), ((0, 0), (0, 1), (0, 1)))
        information = from_triangles(curvatures @ outer_triangles(features)) + spread
        prior = jnp.append(
            jnp.full_like(self.loadings[0], 1 / jnp.maximum(self.variance, self.least_variance)),
            _LEVEL_PRECISION,
        )
        covariances = sweep_inverse(information + jnp.diag(prior))
        gradient = slopes @ features + row_dot(spread, now[:, None]) + prior * now
        new = now - self._clipped(row_dot(covariances, gradient[:, None]))
        squares = (new**2 + jnp.diagonal(covariances, axis1=1, axis2=2))[:, :-1]
        counts = data.seen @ weights
        live = (counts > 0)[:, None] & jnp.any(self.loadings != 0, axis=0)
        variance = ratio(jnp.sum(squares, where=live), jnp.sum(live), self.variance)
        shares = jnp.sum(covariances * information, axis=2)
        used = ratio(jnp.sum(shares[:, :-1], 1, where=live) + shares[:, -1], counts)
        return replace(self, levels=new[:, -1], loadings=new[:, :-1], variance=variance, used=used)


def _stepped(
    start: Refinement, data: Data, weights: Float[Array, " rows"], steps: Count
) -> tuple[Refinement, Scores]:
    def step(_: Count, state: tuple[Refinement, Scores]) -> tuple[Refinement, Scores]:
        now = state[0]._column_step(data, weights, scores := state[1])
        z, variance, y, seen = (each.ravel() for each in (*now.moments(scores), *data))
        # To a loss a weight is a precision, and not a number of copies, so its own parameters get none.
        loss = now.loss.with_parameters(z, variance, y, seen).with_noise(
            z, variance, y, (data.seen * weights).ravel()
        )
        now = replace(now, loss=loss)
        return now, now._row_step(data, scores)

    return lax.fori_loop(0, steps, step, (start, start.scores(data)))


class Drawn(NamedTuple):
    """A refinement, and a draw of z under it with the variances of the noise."""

    refinement: Refinement
    z: Grid
    variances: Float[Array, " variables"]


@compiled()
def refine(start: Refinement, data: Data, weights: Float[Array, " rows"], steps: Count, key: Key) -> Drawn:
    """After some steps with the rows so weighted. One program serves the fit and each draw."""
    found, scores = _stepped(start, data, weights, steps)
    normals = jax.random.normal(key, scores.means.shape)
    errors = found.loadings @ row_dot(block_cholesky(from_triangles(scores.covariances)), normals[:, None]).T
    # Akaike's factor: residuals understate a new error by twice the share that the parameters took up.
    optimism = (1 + found.used) / jnp.maximum(1 - found.used, ratio(1.0, data.seen.sum(1), 1.0))
    z = found.moments(scores)[0] + root(optimism)[:, None] * errors
    return Drawn(found, z, optimism * found.loss.variances)


@compiled()
def predict(refinement: Refinement, data: Data) -> tuple[Grid, Grid]:
    """The mean and the variance of z in any rows, each taken by itself."""
    return refinement.moments(refinement.scores(data))
