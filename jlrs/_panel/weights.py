"""Least squares over weights that are positive and sum to 1."""

import numpy as np
import scipy
from jaxtyping import Float

Weights = Float[np.ndarray, " candidates"]
_FEW = 120  # candidates, up to which an active set method is quicker
_MOST_STEPS, _SETTLED = 100, 1e-9


def _projected(values: Weights) -> Weights:
    """The nearest such weights."""
    sums = np.cumsum(np.sort(values)[::-1]) - 1
    return np.maximum(values - np.max(sums / np.arange(1, len(values) + 1)), 0)


def nearest_mixture(
    candidates: Float[np.ndarray, "candidates features"], target: Float[np.ndarray, " features"], ridge: float
) -> Weights:
    """They minimise `|weights @ candidates - target|**2 + ridge * |weights|**2`.

    For many candidates Newton's method runs on the dual, which has a variable for each feature.
    """
    centre = candidates.mean(axis=0)
    A, b = (candidates - centre) / ridge**0.5, (target - centre) / ridge**0.5
    if len(A) <= _FEW:
        # Among weights with any sum, those nearest the origin in this sense are a multiple of the answer.
        system = np.vstack([(A - b).T, np.eye(len(A)), np.ones(len(A))])
        weights = scipy.optimize.nnls(
            system, np.arange(len(system)) == len(system) - 1, maxiter=100 * len(A)
        )[0]
        return weights / weights.sum()

    def at(residual: np.ndarray) -> tuple[float, np.ndarray, Weights]:
        weights = _projected(-A @ residual)
        slope = weights @ A - b - residual
        return residual @ slope + (residual @ residual + weights @ weights) / 2, slope, weights

    value, slope, weights = at(residual := np.zeros_like(b))
    for _ in range(_MOST_STEPS):
        used = A[weights > 0] - A[weights > 0].mean(axis=0)
        step = np.linalg.solve(used.T @ used + np.eye(len(b)), slope)
        if step @ slope <= _SETTLED * abs(value):
            break
        while (found := at(residual + step))[0] < value + step @ slope / 10 and step @ slope > _SETTLED * abs(
            value
        ):
            step = step / 3
        residual, (value, slope, weights) = residual + step, found
    return weights
