"""What units would have shown in their hidden periods: the model's forecast, mended by similar units and periods.

Units that are hidden alike form a cohort. A mixture of other units matches its mean. What that leaves of each
member is carried forward in two ways, which err differently and are averaged: by the model's conditional mean,
and by the factors with the mixture of single periods that best predicts the other units.
"""

import numpy as np
from jaxtyping import Bool, Float

from jlrs._panel.design import Grid, Mask
from jlrs._panel.kriging import Covariance, Kriging, precision_of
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


def predicted(model: Model, sample: Sample, spells: Mask, seen: Mask, averaged: int) -> Grid:
    """In the cells of each unit's spells; the rest are its own. `seen` says which cells have an outcome.

    Loadings are shrunk as for the mean of `averaged` units, since a bias that they share would not average out.
    Those of a cohort that is far out are shrunk less too.
    """
    residuals = model.residuals_of(sample)
    if model.noise is None:
        return sample.y - residuals + Kriging(model.kriging.precision, sample.visible).completed(residuals)
    common, precision = model.factors @ model.factors.T, model.kriging.precision
    systematic, covariance = common + model.noise.trend, model.noise.covariance + common
    common = systematic - model.noise.trend / averaged
    found, variances = Kriging(precision, sample.visible).completed(residuals), model.variances(sample)
    values, axes = np.linalg.eigh(model.scatter() / len(model.weights))
    root = axes * np.sqrt(np.maximum(values, 0))
    cohorts = np.unique(np.packbits(spells, axis=1), axis=0, return_inverse=True)[1].ravel()
    for members in (cohorts == cohort for cohort in range(cohorts.max() + 1)):
        shown = ~(hidden := spells[members.argmax()])
        donors, (slopes, variance) = (
            _donors(model, hidden, seen[members].any(axis=0)),
            _regression(precision, hidden),
        )
        rest = (found[members] - (synthetic := _synthetic(donors, found[members], hidden)))[:, shown]
        own = precision[shown][:, shown] + precision[shown][:, hidden] @ slopes
        paths = common[:, shown] @ own
        left = root - paths @ root[shown]
        periods = nearest_mixture(left[shown], left[hidden].mean(axis=0), _STEADY * variance)
        change = rest @ (paths[hidden] + periods - periods @ paths[shown] - slopes).T
        deviates = change.mean(axis=1, keepdims=True) ** 2 / (variance * variances[members, None])
        # The mixture has matched some of the members' noise, so this part is measured from the donors' mean.
        apart, others = ((each - donors.mean(axis=0))[:, shown] for each in (found[members], donors))
        pulls = np.vstack([apart.mean(axis=0), others]) @ own
        size, *sizes = np.sum(pulls @ systematic[shown][:, shown] * pulls, axis=1)
        # Single periods cannot carry a trend on, and beyond the donors' range no mixture of them does it either.
        share = 0.5 / (1 + deviates / _APART**2) / max(size / (max(sizes) + _USUAL), 1)
        wider = precision_of(covariance + (max(averaged, size - _USUAL) - 1) * systematic)
        unshrunk = apart @ (_regression(wider, hidden)[0] - slopes).T
        found[np.ix_(members, hidden)] = synthetic[hidden] + rest @ slopes.T + share * change + unshrunk
    return sample.y - residuals + found
