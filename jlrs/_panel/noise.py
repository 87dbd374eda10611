"""A unit's own noise over time: an autoregression, an independent part, and a trend with a random slope."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from jlrs._panel.design import Grid, Mask
from jlrs._panel.least_squares import Covariance, PerUnit, patterns

_MOST_PERSISTENCE = 0.995  # beyond it a few hundred periods cannot tell the process from a random walk
# Limits on a variance, beside the two-way residuals', which is 1: their ratio keeps Cholesky's method safe.
_VARIANCES = (1e-9, 1e3)
_MOST_PATTERNS = 60  # of visible periods, and so at least as many units, which is plenty for four parameters


def trend(periods: int) -> Float[np.ndarray, " periods"]:
    """A straight line that rises by 1 over the panel."""
    return np.linspace(-0.5, 0.5, periods)


class Noise(NamedTuple):
    """The persistence of shocks from one period to the next, and the variances of the three parts."""

    persistence: float
    shock: float
    nugget: float
    slope: float

    def covariance(self, periods: int) -> Covariance:
        return self._with_derivatives(periods)[0]

    def variogram(self, periods: int) -> Float[np.ndarray, " lags"]:
        """Half the variance of a change over each lag, without the trend."""
        by_lag = self._replace(slope=0.0).covariance(periods)[0]
        return by_lag[0] - by_lag[1:]

    def _with_derivatives(self, periods: int) -> Float[np.ndarray, "5 periods periods"]:
        """In the persistence and the logarithms of the variances."""
        (rho, shock, nugget, slope), lags, line = self, np.arange(periods), trend(periods)
        lasting, passing = shock * rho**lags / (1 - rho**2), nugget * (lags == 0)
        change = (shock * lags * rho ** np.maximum(lags - 1, 0) + 2 * rho * lasting) / (1 - rho**2)
        parts = [
            *np.stack([change, lasting, passing])[:, np.abs(lags[:, None] - lags)],
            slope * np.outer(line, line),
        ]
        return np.stack([sum(parts[1:]), *parts])

    def learned(self, residuals: Grid, visible: Mask, weights: PerUnit, common: Covariance) -> "Noise":
        """By restricted maximum likelihood, from here, beside the covariance that the factors give."""
        chosen = sorted(patterns(visible), key=lambda each: -len(each.units))[:_MOST_PATTERNS]
        scatters = []
        for pattern in chosen:
            values = pattern.of(residuals)
            values = values - values.mean(axis=1, keepdims=True)
            scatters.append(values.T * weights[pattern.units] @ values)
        size = sum(len(pattern.units) * len(pattern.periods) for pattern in chosen)

        def deviance(x: np.ndarray) -> tuple[float, np.ndarray]:
            own, *slopes = Noise(x[0], *np.exp(x[1:]))._with_derivatives(len(common))
            value, score, covariance = 0.0, np.zeros_like(own), own + common
            for pattern, scatter in zip(chosen, scatters, strict=True):
                precision, log_determinant = pattern.precision(covariance)
                value += len(pattern.units) * log_determinant + np.sum(precision * scatter)
                change = len(pattern.units) * precision - precision @ scatter @ precision
                score[pattern.periods[:, None], pattern.periods] += change
            return value / size, np.tensordot(slopes, score) / size

        # A variance that starts near zero could not grow again, since its logarithm has no slope there.
        variances = np.maximum(self[1:], max(self.shock, self.nugget) / np.array([20, 20, 1]))
        bounds = [(0, _MOST_PERSISTENCE), *[np.log(_VARIANCES)] * 3]
        start = [self.persistence, *np.log(variances)]
        found = scipy.optimize.minimize(deviance, start, jac=True, bounds=bounds).x
        return Noise(*map(float, (found[0], *np.exp(found[1:]))))


INDEPENDENT = Noise(0.0, 0.0, 1.0, 0.0)
FIRST_GUESS = Noise(0.5, 0.1, 0.1, 3.0)
