"""The factors over time, from a variational fit to residuals that have been made serially independent.

A filter along time leaves a low-rank matrix low-rank. Without it the fit would spend its columns on the
noise's own persistence, and extrapolate them.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
import scipy
from jax import lax
from jaxtyping import Array, Bool, Float

from jlrs._api.variational import fit
from jlrs._engines.batching import batch_size
from jlrs._engines.variational.limits import numbers_held_with_priors
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import on_device
from jlrs._measurements import Entries
from jlrs._panel.design import Grid, Mask
from jlrs._panel.least_squares import Covariance, PerUnit

Factors: TypeAlias = Float[np.ndarray, "periods rank"]
_TOLERANCE = 0.02  # posterior standard deviations in a sweep: far less than refits differ by


class Residuals(NamedTuple):
    """What the effects and covariates leave, with each cell that is not visible at its conditional mean."""

    values: Grid
    visible: Mask
    weights: PerUnit


@compiled("limit")
def _fit_each(
    y: Float[Array, "batch units steps"], weights: Float[Array, "batch units steps"], limit: int
) -> tuple[Float[Array, "batch steps limit"], Bool[Array, " batch"]]:
    shape = y.shape[1], y.shape[2]
    X = Entries(*np.indices(shape).reshape(2, -1), shape)  # type: ignore[call-arg]

    def one(y: Array, weights: Array) -> tuple[Array, Array]:
        found = fit(X, y.ravel(), limit, _TOLERANCE, weights=weights.ravel())
        assert found.prior is not None
        return found.factors[1] * found.prior.factor, found.converged

    return jax.vmap(one)(y, weights) if len(y) > 1 else lax.map(lambda pair: one(*pair), (y, weights))


def batch_for(count: int, shape: tuple[int, ...], limit: int) -> int:
    """How many of so many refits to run at once."""
    return batch_size(count, numbers_held_with_priors(sum(shape), limit + 1, shape[0] * shape[1]), 8)


def find(
    problems: Sequence[Residuals], noise: Covariance, limit: int, batch: int
) -> list[tuple[Factors, bool]]:
    """For each of at most `batch` problems, factors for loadings of variance 1, and whether its fit converged."""
    if limit == 0:
        return [(np.zeros((len(noise), 0)), True)] * len(problems)
    # Differences are free of the unit's level, and this root of their covariance uses only what came before.
    root = np.linalg.cholesky(np.diff(np.diff(noise, axis=0), axis=1))
    y, weights = np.zeros((2, batch, len(problems[0].values), len(root)))
    for j, (values, visible, precisions) in enumerate(problems):
        usable = visible[:, 1:] & np.logical_or.accumulate(visible, axis=1)[:, :-1]
        y[j] = scipy.linalg.solve_triangular(root, np.diff(np.nan_to_num(values)).T, lower=True).T * usable
        y[j], weights[j] = y[j] * precisions[:, None] ** 0.5, usable
    y[len(problems) :], weights[len(problems) :] = y[0], weights[0]
    found, converged = jax.device_get(_fit_each(on_device(y), on_device(weights), limit))
    levels = np.pad(np.cumsum(root @ np.nan_to_num(found), axis=1), ((0, 0), (1, 0), (0, 0)))
    levels -= levels.mean(axis=1, keepdims=True)
    return [(each[:, each.any(axis=0)], bool(ok)) for each, ok in zip(levels, converged, strict=True)][
        : len(problems)
    ]
