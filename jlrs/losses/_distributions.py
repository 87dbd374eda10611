"""The distribution of an outcome under each built-in likelihood, on the host."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy

from jlrs.losses._base import Loss
from jlrs.losses._binomial import Binomial, Logistic
from jlrs.losses._counts import NegativeBinomial, Poisson
from jlrs.losses._ordinal import Ordinal


class Distribution(NamedTuple):
    log_density: Callable[[np.ndarray], np.ndarray]
    below: Callable[[np.ndarray], np.ndarray]  # the chance of a lesser outcome


def _counts(family: "scipy.stats.rv_discrete", weights: np.ndarray) -> Distribution:
    """An outcome of weight w is the mean of w counts."""
    return Distribution(
        lambda y: family.logpmf(np.round(y * weights)), lambda y: family.cdf(np.round(y * weights) - 1)
    )


def outcome_distribution(
    loss: Loss, z: np.ndarray, weights: np.ndarray, variance: np.ndarray | float
) -> Distribution:
    """At z. `variance` is that of additive noise at a weight of 1."""
    stats, chance = scipy.stats, scipy.special.expit
    if not (loss._built_in and loss.likelihood):
        raise ValueError(
            f"The {loss.name} loss is no built-in likelihood, so its outcomes have no known density."
        )
    if isinstance(loss, Poisson):
        return _counts(
            stats.poisson(weights * np.maximum(np.asarray(loss.mean(jnp.asarray(z)), np.float64), 0)), weights
        )
    if isinstance(loss, NegativeBinomial):
        dispersion = np.asarray(loss.dispersion, float)
        return _counts(stats.nbinom(weights / dispersion, chance(-z - np.log(dispersion))), weights)
    if isinstance(loss, Logistic | Binomial):
        trials = np.round(weights * np.asarray(getattr(loss, "trials", 1)))
        return _counts(stats.binom(trials, chance(z)), weights)
    if isinstance(loss, Ordinal):
        cuts = np.append(-np.inf, np.asarray(loss.thresholds, float))
        return Distribution(
            lambda y: -np.asarray(loss(*map(jnp.asarray, (z, y))), np.float64),
            lambda y: chance(cuts[y.astype(int)] - z),
        )
    normal = stats.norm(z, np.sqrt(variance / weights))
    return Distribution(normal.logpdf, normal.cdf)
