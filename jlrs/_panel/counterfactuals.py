"""What units would have shown in their hidden periods: the model's forecast, mended by similar units and periods.

Units that are hidden alike form a cohort. A mixture of other units matches its mean. What that leaves of each
member is carried forward in two ways, which err differently and are averaged: by the model's conditional mean,
and by the factors with the mixture of single periods that best predicts the other units.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jlrs._panel.design import Grid, Mask
from jlrs._panel.kriging import Covariance, Kriging, PerUnit, precision_of
from jlrs._panel.model import Model, Sample
from jlrs._panel.weights import nearest_mixture

Periods = Bool[np.ndarray, " periods"]
_VOLATILITY = 0.3  # its weight beside the whole path, in matching units
_STEADY = 0.01  # the ridge on the periods' weights, over the conditional mean's squared error
_USUAL = 8  # the squared length of a unit's loadings
_APART = 2  # standard errors of the conditional mean, beyond which the other forecast fades


def _donors(model: Model, hidden: Periods, seen: Periods) -> Grid:
    """The residuals of the units that show half of a cohort's periods of each kind; or else zeros."""
    pools = (
        2 * model.sample.visible[:, at].sum(axis=1) >= at.sum() for at in (~hidden & seen, hidden & seen)
    )
    return found if len(found := model.residuals[np.logical_and(*pools)]) else np.zeros((1, len(hidden)))


def _synthetic(donors: Grid, members: Grid, hidden: Periods) -> Float[np.ndarray, " periods"]:
    """The mixture that is most like the members, in path and in volatility. Its ridge is synthetic DiD's."""
    if np.sum(shown := ~hidden) < 2:
        return donors.mean(axis=0)
    paths = np.vstack([donors, members])[:, shown]
    paths, squares = paths - paths.mean(axis=1, keepdims=True), np.mean(np.diff(paths) ** 2, axis=1)
    spread, count = squares[: len(donors)].mean() + 1e-12, len(donors)
    volatility = np.log(squares + spread / 10)
    scale = _VOLATILITY * np.linalg.norm(paths[:count]) / count**0.5 / (volatility[:count].std() + 0.01)
    features, ridge = (
        np.column_stack([paths, scale * volatility]),
        spread * shown.sum() * (len(members) * hidden.sum()) ** 0.5,
    )
    return nearest_mixture(features[:count], features[count:].mean(axis=0), ridge) @ donors


def _regression(precision: Covariance, hidden: Periods) -> tuple[Float[np.ndarray, "hidden shown"], float]:
    """Of the hidden periods on the rest: the slopes, and the variance of their mean."""
    errors = np.linalg.inv(precision[hidden][:, hidden])
    return -errors @ precision[hidden][:, ~hidden], errors.mean()


class _Carrying(NamedTuple):
    """How one pattern of shown periods is carried forward to the hidden ones."""

    slopes: Float[np.ndarray, "hidden shown"]  # of the conditional mean
    variance: float  # of its mean error
    other: Float[np.ndarray, "hidden shown"]  # the second forecast's slopes, less those
    loadings: Float[
        np.ndarray, "shown shown"
    ]  # the quadratic form of the squared length of a path's loadings


class Forecaster:
    """Loadings are shrunk as for the mean of `averaged` units, since a bias that they share would not average out.

    Those of a cohort that is far out are shrunk less too.
    """

    def __init__(self, model: Model, averaged: int) -> None:
        self.model, self._averaged, self._known = model, averaged, dict[bytes, _Carrying]()
        if model.noise is not None:
            common, (values, axes) = (
                model.factors @ model.factors.T,
                np.linalg.eigh(model.scatter() / len(model.weights)),
            )
            self._systematic, self._covariance = common + model.noise.trend, model.noise.covariance + common
            self._common, self._root = (
                self._systematic - model.noise.trend / averaged,
                axes * np.sqrt(np.maximum(values, 0)),
            )
            self._pooled = self._widened(averaged)

    def _widened(self, times: float) -> Covariance:
        return precision_of(self._covariance + (times - 1) * self._systematic)

    def _carrying(self, hidden: Periods) -> _Carrying:
        if (key := hidden.tobytes()) not in self._known:
            precision, shown = self.model.kriging.precision, ~hidden
            slopes, variance = _regression(precision, hidden)
            own = precision[shown][:, shown] + precision[shown][:, hidden] @ slopes
            paths = self._common[:, shown] @ own
            left = self._root - paths @ self._root[shown]
            periods = nearest_mixture(left[shown], left[hidden].mean(axis=0), _STEADY * variance)
            other = paths[hidden] + periods - periods @ paths[shown] - slopes
            self._known[key] = _Carrying(
                slopes, variance, other, own @ self._systematic[shown][:, shown] @ own.T
            )
        return self._known[key]

    def _cohort(
        self, members: Grid, variances: PerUnit, hidden: Periods, seen: Periods
    ) -> Float[np.ndarray, "members hidden"]:
        carrying, donors, shown = self._carrying(hidden), _donors(self.model, hidden, seen), ~hidden
        rest = (members - (synthetic := _synthetic(donors, members, hidden)))[:, shown]
        change, centre = rest @ carrying.other.T, donors.mean(axis=0)
        deviates = change.mean(axis=1) ** 2 / (carrying.variance * variances)
        paths = (np.vstack([members.mean(axis=0), donors]) - centre)[:, shown]
        sizes = np.einsum("it,it->i", paths @ carrying.loadings, paths)
        # Single periods cannot carry a trend on, and beyond the donors' range no mixture of them does it either.
        share = 0.5 / (1 + deviates / _APART**2) / max(sizes[0] / (sizes[1:].max() + _USUAL), 1)
        # The mixture has matched some of the members' noise, so this part is measured from the donors' mean.
        wider = self._widened(times) if (times := sizes[0] - _USUAL) > self._averaged else self._pooled
        unshrunk = (members - centre)[:, shown] @ (_regression(wider, hidden)[0] - carrying.slopes).T
        return synthetic[hidden] + rest @ carrying.slopes.T + share[:, None] * change + unshrunk

    def predicted(self, sample: Sample, spells: Mask, seen: Mask) -> Grid:
        """In the cells of each unit's spells; the rest are its own. `seen` says which cells have an outcome."""
        residuals, variances = self.model.residuals_of(sample), self.model.variances(sample)
        found = Kriging(self.model.kriging.precision, sample.visible).completed(residuals)
        cohorts = np.unique(np.packbits(spells, axis=1), axis=0, return_inverse=True)[1].ravel()
        for at in (cohorts == cohort for cohort in range(cohorts.max() + 1) if self.model.noise is not None):
            hidden = spells[at.argmax()]
            found[np.ix_(at, hidden)] = self._cohort(found[at], variances[at], hidden, seen[at].any(axis=0))
        return sample.y - residuals + found
