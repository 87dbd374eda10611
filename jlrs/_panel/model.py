"""The model of untreated outcomes: unit and time effects, covariates, factors and persistent noise."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jlrs._panel.design import Grid, Mask
from jlrs._panel.kriging import Covariance, Kriging, PerUnit, Stack, precision_of
from jlrs._panel.noise import Noise

Factors = Float[np.ndarray, "periods rank"]  # for loadings of variance 1

# So many periods are added to a unit's own: of the typical variance for its weight, and of the mean variance for
# its error, which must not look smaller than it is.
_PSEUDO_FOR_WEIGHT, _PSEUDO_FOR_ERROR = 4, 1
_LEAST_WEIGHT = 0.04  # or units that never change would draw the typical variance down to zero
_MARGIN = 1.2  # over the edge, which is blurred in a small panel
_WEAKEST = 2  # times the noise; in a large panel, less may be the error in the noise's own shape
_FEWEST_DF = 0.5
_NEARLY_FREE = 100  # a standard deviation, beside the two-way residuals' of 1
_NOISE_ALONE, _HELD, _LEARNING = 40, 60, 80  # steps
_MOST_STEPS, _SETTLED = 10, 0.05  # of a refit; the change in its factors, over the noise


class Sample(NamedTuple):
    """Units, each with some cells that a fit or a prediction may use."""

    y: Grid
    covariates: Stack
    visible: Mask

    def of(self, units: np.ndarray) -> "Sample":
        return Sample(*(each[units] for each in self))


def _spikes(scatter: Covariance, units: int, noise: Covariance, limit: int) -> Factors:
    """The components that pass Marchenko and Pastur's edge, each shrunk for the error in its direction."""
    values, axes = np.linalg.eigh(noise)
    roots, axes, ratio = (
        np.sqrt(np.maximum(values[1:], 1e-13 * values[-1])),
        axes[:, 1:],
        (len(noise) - 1) / units,
    )
    found, directions = np.linalg.eigh((axes / roots).T @ scatter @ (axes / roots) / units)
    kept = np.flatnonzero(found > max(_MARGIN * (1 + ratio**0.5) ** 2, _WEAKEST))[::-1][
        : min(limit, units - 1, len(noise) - 2)
    ]
    half = (found[kept] - 1 - ratio) / 2
    signals = half + np.sqrt(np.maximum(half**2 - ratio, 0))
    return axes * roots @ directions[:, kept] * np.sqrt(np.maximum(signals**2 - ratio, 0) / (signals + ratio))


@dataclasses.dataclass(frozen=True)
class Model:
    """Without noise it is plain two-way fixed effects, by ordinary least squares."""

    sample: Sample
    noise: Noise | None
    limit: int  # of the rank
    factors: Factors
    weights: PerUnit  # the precision of each unit, which makes its outcomes a Student's t
    kriging: Kriging
    time_effects: Float[np.ndarray, " periods"]
    coefficients: Float[np.ndarray, " count"]
    residuals: Grid  # from those two, completed
    equations: Float[np.ndarray, "units count+1 count+1"]  # each unit's part, with the outcome last

    @classmethod
    def given(
        cls, sample: Sample, noise: Noise | None, limit: int, factors: Factors, weights: PerUnit
    ) -> "Model":
        covariance = (np.eye(len(factors)) if noise is None else noise.covariance) + factors @ factors.T
        kriging = Kriging(precision_of(covariance), sample.visible)
        effects, rest = kriging.regress_on_time(np.dstack([sample.covariates, sample.y]), weights)
        gram = (equations := kriging.inner(rest, weights)).sum(axis=0)
        mixture = np.append(-np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1])[0], 1)
        return cls(
            sample,
            noise,
            limit,
            factors,
            weights,
            kriging,
            effects @ mixture,
            -mixture[:-1],
            rest @ mixture,
            equations,
        )

    @classmethod
    def two_way(cls, sample: Sample) -> "Model":
        return cls.given(sample, None, 0, np.zeros((sample.y.shape[1], 0)), np.ones(len(sample.y)))

    def residuals_of(self, sample: Sample) -> Grid:
        return sample.y - self.time_effects - sample.covariates @ self.coefficients

    def _squares(self, completed: Grid) -> PerUnit:
        centred = completed - completed.mean(axis=1, keepdims=True)
        return np.maximum(np.sum(centred @ self.kriging.precision * centred, axis=1), 0)

    @functools.cached_property
    def _mean_square(self) -> float:
        return (
            self._squares(self.residuals).sum() / max(np.sum(self.sample.visible) - len(self.weights), 1)
            or 1.0
        )

    def variances(self, sample: Sample) -> PerUnit:
        """Of these units, over a typical one's."""
        squares = self._squares(
            Kriging(self.kriging.precision, sample.visible).completed(self.residuals_of(sample))
        )
        return (_PSEUDO_FOR_ERROR * self._mean_square + squares) / (
            _PSEUDO_FOR_ERROR + sample.visible.sum(axis=1) - 1
        )

    def scatter(self) -> Covariance:
        """The weighted sum of the residuals' outer products, in expectation over the hidden cells."""
        centred = self.residuals - self.residuals.mean(axis=1, keepdims=True)
        return centred.T * self.weights @ centred + self.kriging.uncertainty(np.ones(len(centred)))

    def _step(self, noise: Noise, limit: int) -> "Model":
        """Of EM."""
        freedom, units = self.sample.visible.sum(axis=1) - 1, len(self.weights) - 1
        weights = (_PSEUDO_FOR_WEIGHT + freedom) / (_PSEUDO_FOR_WEIGHT + self._squares(self.residuals))
        factors = _spikes(self.scatter(), max(units, 1), noise.covariance, limit)
        return Model.given(self.sample, noise, limit, factors, np.maximum(weights, _LEAST_WEIGHT))

    def _clear_of_factors(self) -> Float[np.ndarray, " count"]:
        """The coefficients, from what the covariates' own leading components leave of them.

        Least squares would let a covariate that follows a factor stand in for it, and no later step would see it.
        """
        rest = self.kriging.regress_on_time(self.sample.covariates, self.weights)[1]
        rest = rest - rest.mean(axis=1, keepdims=True)
        axes = np.linalg.eigh(np.tensordot(rest, rest, ((0, 2), (0, 2))))[1][:, ::-1]
        leading = _NEARLY_FREE * axes[:, : min(len(axes) // 3, 5)]
        return Model.given(self.sample, None, 0, leading, self.weights).coefficients

    def learned(self, noise: Noise, limit: int) -> "Model":
        """From the two-way model: the noise alone, as the simpler account; it and the factors; and then all."""
        (y, covariates, visible), units = self.sample, len(self.weights)
        slopes = self._clear_of_factors() if covariates.size else self.coefficients
        model = Model.given(
            Sample(y - covariates @ slopes, covariates[..., :0], visible),
            noise,
            0,
            self.factors,
            self.weights,
        )
        for step in range(_LEARNING):
            scores = model.residuals @ model.kriging.precision
            information = model.kriging.information(np.full(units, 1 - 1 / units))
            noise = noise.improved(scores.T * model.weights @ scores, information)
            model = dataclasses.replace(model, sample=self.sample) if step == _HELD else model
            model = model._step(noise, limit * (step >= _NOISE_ALONE))
        return model

    def refitted(self, sample: Sample, units: np.ndarray) -> "Model":
        """To some of its units, with the noise held. The factors start afresh, from those with no hidden cell."""
        if self.noise is None:
            return Model.two_way(sample)
        weights, whole = self.weights[units], np.asarray(sample.visible.all(axis=1))
        rest = self.residuals_of(sample.of(whole))
        rest = rest - weights[whole] @ rest / max(weights[whole].sum(), 1e-300)
        factors = _spikes(
            rest.T * weights[whole] @ rest, max(whole.sum() - 1, 1), self.noise.covariance, self.limit
        )
        model, scale = (
            Model.given(sample, self.noise, self.limit, factors, weights),
            self.noise.variances.sum(),
        )
        for _ in range(_MOST_STEPS):
            model, before = model._step(self.noise, self.limit), model.residuals
            if np.sum((model.residuals - before)[~sample.visible] ** 2) <= _SETTLED**2 * scale * np.sum(
                ~sample.visible
            ):
                break
        return model

    def coefficient_errors(self) -> Float[np.ndarray, "2 count"]:
        """By the jackknife over units, with the rest held; and their degrees of freedom.

        Those count the units that carry the information. A coefficient that rests on one has no finite error.
        """
        grams, pulls = self.equations[:, :-1, :-1], self.equations[:, :-1, -1]
        rest, shares = grams.sum(axis=0) - grams, np.diagonal(grams, 0, 1, 2) / np.diagonal(grams.sum(axis=0))
        changes = (np.linalg.pinv(rest, 1e-10, True) @ (pulls - grams @ self.coefficients)[..., None])[..., 0]
        df = 1 / np.sum(shares**2, axis=0) - 1
        return np.stack(
            [np.where(df < _FEWEST_DF, np.inf, np.linalg.norm(changes, axis=0)), np.maximum(df, _FEWEST_DF)]
        )
