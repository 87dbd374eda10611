"""Keeping a robust loss robust while components are free to grow."""

import jax.numpy as jnp

from jlrs._jax.tracing import replace
from jlrs._jax.types import Flag, PerMeasurement
from jlrs._linalg.arithmetic import ratio, root
from jlrs._model.problem import Problem

_OUTLYING = 8  # median residuals, or 5.4 standard deviations


def winsorised(problem: Problem, z: PerMeasurement, wanted: Flag | bool = True) -> Problem:
    """With outcomes that lie far from z pulled in, if the loss is a robust one with a free scale.

    Such a loss still grows with an outlier, so a component could pay for itself by fitting it. Its slope is
    the same for the nearer outcome, so a fit that leaves outliers alone does not change.
    """
    loss, observations = problem.likelihood.loss, problem.observations
    if not (loss.estimates_dispersion and loss.likelihood is False):
        return problem
    scales = root(observations.precisions())
    typical = jnp.nanmedian(jnp.where(scales > 0, scales * jnp.abs(observations.y - z), jnp.nan))
    bound = jnp.where(wanted, _OUTLYING * typical * ratio(1.0, scales), jnp.inf)
    nearer = jnp.clip(observations.y, z - bound, z + bound)
    alike = loss.derivative(z, nearer) == loss.derivative(z, observations.y)
    return problem.with_observations(replace(observations, y=jnp.where(alike, nearer, observations.y)))
