"""A unit's own noise over time: a sum of shocks that pass, fade or last, of slopes that drift, and of a trend."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jlrs._panel.kriging import Covariance

_FADING, _DRIFTING = (0.5, 0.85), (0.5, 0.85)  # the share that is left after a typical step
_KINDS = (
    "passing shocks",
    *["fading shocks"] * len(_FADING),
    "lasting shocks",
    *["drifting slopes"] * len(_DRIFTING),
    "straight trends",
)
_BOLD = 0.9  # the power of a step; 0.5 is sure to raise the likelihood, and twice as slow
_LEAST = 1e-9  # of a part's variance, beside the two-way residuals' of 1


def _semivariograms(lags: Covariance) -> Float[np.ndarray, "parts periods periods"]:
    """Half the variance of a change over each lag. A drifting slope is the integral of fading shocks."""
    parts = [1.0 * (lags > 0), *(1 - share**lags for share in _FADING), lags]
    return np.array(
        parts + [np.expm1(lags * np.log(share)) - lags * np.log(share) for share in _DRIFTING] + [lags**2]
    )


class Noise(NamedTuple):
    """Each part's covariance is centred, and gives a change over a typical step a variance of 1."""

    parts: Float[np.ndarray, "parts periods periods"]
    variances: Float[np.ndarray, " parts"]

    @classmethod
    def at(cls, times: Float[np.ndarray, " periods"]) -> "Noise":
        """A first guess."""
        lags = np.abs(times[:, None] - times) / np.median(np.diff(times))
        parts = -_semivariograms(lags) / (2 * _semivariograms(np.ones((1, 1))))
        for axis in (1, 2):
            parts = parts - parts.mean(axis, keepdims=True)
        return cls(parts, len(times) / len(parts) / np.trace(parts, 0, 1, 2))

    @property
    def covariance(self) -> Covariance:
        return np.tensordot(self.variances, self.parts, 1)

    @property
    def trend(self) -> Covariance:
        """The part that is a straight line, which is a factor of known shape."""
        return self.variances[-1] * self.parts[-1]

    def improved(self, scatter: Covariance, information: Covariance) -> "Noise":
        """By a step up the restricted likelihood, from the squared scores and their expectation."""
        found, expected = (
            np.maximum(np.tensordot(self.parts, each), 1e-300) for each in (scatter, information)
        )
        return self._replace(variances=np.maximum(self.variances * (found / expected) ** _BOLD, _LEAST))

    def deviations(self, scale: float) -> dict[str, float]:
        """Of each kind's change over a typical step."""
        return {kind: scale * float(self.variances @ np.equal(_KINDS, kind)) ** 0.5 for kind in _KINDS}
