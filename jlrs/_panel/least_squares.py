"""Generalised least squares and kriging, for units whose outcomes share one covariance over time.

Each unit has a free level, and a scale of its own. Units that show the same periods share their linear algebra.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from jaxtyping import Float, Int

from jlrs._panel.design import Grid, Mask

Covariance: TypeAlias = Float[np.ndarray, "periods periods"]
PerUnit: TypeAlias = Float[np.ndarray, " units"]
# So many periods of the typical variance are added to a unit's own: for its weight, as for a table's columns; and
# for its error, which must not look smaller than it is.
_PSEUDO_FOR_WEIGHT, _PSEUDO_FOR_ERROR = 4, 1
_LEAST_WEIGHT = 0.04  # or units that never change would draw the typical variance down to zero
_JITTER = 1e-12  # on the normal equations' diagonal, since time effects are free up to a constant


class Pattern(NamedTuple):
    """Units that are visible in exactly the same periods."""

    units: Int[np.ndarray, " members"]
    periods: Int[np.ndarray, " visible"]

    def precision(self, covariance: Covariance) -> tuple[Float[np.ndarray, "visible visible"], float]:
        """The inverse covariance with the level projected out, and the log determinant of the contrasts'."""
        factor, failed = scipy.linalg.lapack.dpotrf(covariance[self.periods][:, self.periods], lower=True)
        if failed:
            raise np.linalg.LinAlgError("The covariance over time is not positive definite.")
        lower = scipy.linalg.lapack.dpotri(factor, lower=True)[0]
        inverse = lower + lower.T - np.diag(lower.diagonal())
        level = inverse.sum(axis=0)
        log_determinant = 2 * np.log(factor.diagonal()).sum() + np.log(level.sum())
        return inverse - np.outer(level, level / level.sum()), log_determinant

    def of(self, values: np.ndarray) -> np.ndarray:
        return values[self.units[:, None], self.periods]


def patterns(visible: Mask) -> Iterator[Pattern]:
    """In the order of their first units. A unit with no visible period is in none."""
    members: dict[bytes, list[int]] = {}
    for unit, key in enumerate(np.packbits(visible, axis=1)):
        members.setdefault(key.tobytes(), []).append(unit)
    for units in members.values():
        if len(periods := np.flatnonzero(visible[units[0]])):
            yield Pattern(np.array(units), periods)


class Prediction(NamedTuple):
    """Each cell, as its unit's other visible ones predict it; and each unit's weight and relative variance."""

    values: Grid
    precisions: PerUnit
    variances: PerUnit


class LeastSquares:
    """For one covariance and one set of visible cells."""

    def __init__(self, covariance: Covariance, visible: Mask) -> None:
        self._covariance = covariance
        self._parts = [(pattern, pattern.precision(covariance)[0]) for pattern in patterns(visible)]

    def normal_equations(
        self, columns: Float[np.ndarray, "units periods columns"], weights: PerUnit
    ) -> tuple[Float[np.ndarray, "periods columns"], Float[np.ndarray, "columns columns"]]:
        """The time effects of each column, and the inner products of what those and the levels leave."""
        periods, count = columns.shape[1:]
        times = np.zeros((periods, periods))
        cross = np.zeros((periods, count))
        inner = np.zeros((count, count))
        for pattern, precision in self._parts:
            own, values = weights[pattern.units], pattern.of(columns)
            pulled = own[:, None, None] * (precision @ values)
            times[pattern.periods[:, None], pattern.periods] += own.sum() * precision
            cross[pattern.periods] += pulled.sum(axis=0)
            inner += np.tensordot(values, pulled, ((0, 1), (0, 1)))
        effects = np.linalg.solve(times + _JITTER * (times.diagonal().max() or 1) * np.eye(periods), cross)
        return effects, inner - cross.T @ effects

    def regress(
        self,
        y: Grid,
        regressors: Float[np.ndarray, "units periods count"],
        weights: PerUnit,
        priors: np.ndarray,
    ) -> tuple[Float[np.ndarray, " periods"], Float[np.ndarray, " count"]]:
        """The time effects, and the coefficients, each with a normal prior of the given precision."""
        effects, inner = self.normal_equations(np.dstack([regressors, y]), weights)
        gram = inner[:-1, :-1] + np.diag(priors + _JITTER * (np.abs(inner.diagonal()[:-1]) + 1))
        coefficients = np.linalg.solve(gram, inner[:-1, -1])
        return effects[:, -1] - effects[:, :-1] @ coefficients, coefficients

    def krige(self, residuals: Grid) -> Prediction:
        """Conditional means. A unit with nothing visible gets NaN."""
        expected, (counts, squares) = np.full_like(residuals, np.nan), np.zeros((2, len(residuals)))
        for pattern, precision in self._parts:
            values = pattern.of(residuals)
            pulled = (values - values.mean(axis=1, keepdims=True)) @ precision
            path = pulled @ self._covariance[pattern.periods]
            path += np.mean(values - path[:, pattern.periods], axis=1, keepdims=True)
            if len(pattern.periods) > 1:
                path[:, pattern.periods] = values - pulled / precision.diagonal()
            expected[pattern.units] = path
            counts[pattern.units] = len(pattern.periods) - 1
            squares[pattern.units] = np.maximum(np.sum(pulled * values, axis=1), 0)
        weights = np.maximum((_PSEUDO_FOR_WEIGHT + counts) / (_PSEUDO_FOR_WEIGHT + squares), _LEAST_WEIGHT)
        return Prediction(expected, weights, (_PSEUDO_FOR_ERROR + squares) / (_PSEUDO_FOR_ERROR + counts))
