"""The model of untreated outcomes: unit and time effects, covariates, factors and persistent noise."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jlrs._panel import factors as low_rank
from jlrs._panel.design import Grid, Mask
from jlrs._panel.factors import Factors, Residuals
from jlrs._panel.least_squares import Covariance, LeastSquares, PerUnit, Prediction
from jlrs._panel.noise import FIRST_GUESS, INDEPENDENT, Noise, trend

_NEARLY_FREE = 100  # a standard deviation, beside the two-way residuals' of 1
_WIDER = 3  # standard deviations of one unit's slope, which is as far as selection could take a group's
_MOST_ROUNDS = 7  # of learning the noise and the factors in turn
_SETTLED = 0.03  # the relative change in the noise's variogram, at every lag


class Sample(NamedTuple):
    """Units, with the cells that a fit or a prediction may use."""

    y: Grid
    covariates: Float[np.ndarray, "units periods coefficients"]
    visible: Mask
    exposure: Float[np.ndarray, "units 2"]
    share: float = (
        1.0  # of the panel. The priors weigh as much less, or a half would be steadier than it should
    )

    @classmethod
    def of(cls, y: Grid, covariates: np.ndarray, visible: Mask, treated: Mask) -> "Sample":
        """Treated units, and the longer treated among them, may have loadings of their own on average.

        Shrinking each unit towards the controls would bias their mean effect by as much as any one unit's,
        while its error falls with their number. So those two averages are shrunk only as one unit's loadings are.
        """
        lengths, exposure = treated.sum(axis=1), np.zeros((len(y), 2))
        if (count := np.count_nonzero(lengths)) > 1:
            own = lengths[lengths > 0]
            exposure[lengths > 0] = np.c_[np.ones(count), own / own.mean() - 1] * (1 - 1 / count) ** 0.5
        return cls(y, covariates, visible, exposure)


@dataclasses.dataclass(frozen=True)
class Model:
    """With a `limit` of None it is plain two-way fixed effects, by ordinary least squares."""

    limit: int | None
    noise: Noise
    factors: Factors
    time_effects: Float[np.ndarray, " periods"]
    # Of the covariates, and then of the exposures times the factors.
    coefficients: Float[np.ndarray, " count"]
    converged: bool = True

    @classmethod
    def two_way(cls, sample: Sample) -> "Model":
        units, periods, count = sample.covariates.shape
        blank = cls(None, INDEPENDENT, np.zeros((periods, 0)), np.zeros(periods), np.zeros(count + 2))
        return blank._regressed(sample, np.ones(units))[0]

    @property
    def covariance(self) -> Covariance:
        return self.noise.covariance(len(self.factors)) + self.factors @ self.factors.T

    @property
    def _paths(self) -> Factors:
        """The factors, and the trend as one more. Its shape has no error, so its mean slopes are hardly shrunk."""
        return np.c_[self.factors, _WIDER * self.noise.slope**0.5 * trend(len(self.factors))]

    def _regressors(self, sample: Sample) -> np.ndarray:
        shifts = sample.exposure[:, None, :, None] * self._paths[:, None, :]
        return np.dstack([sample.covariates, shifts.reshape(*sample.y.shape, -1)])

    def _mean(self, sample: Sample) -> Grid:
        slopes, shifts = np.split(self.coefficients, [sample.covariates.shape[2]])
        loadings = sample.exposure @ shifts.reshape(2, -1)
        return self.time_effects + sample.covariates @ slopes + loadings @ self._paths.T

    def predict(self, sample: Sample, solver: LeastSquares | None = None) -> Prediction:
        mean = self._mean(sample)
        found = (solver or LeastSquares(self.covariance, sample.visible)).krige(sample.y - mean)
        return found._replace(values=mean + found.values)

    def _regressed(self, sample: Sample, weights: PerUnit) -> tuple["Model", Prediction]:
        solver, regressors = LeastSquares(self.covariance, sample.visible), self._regressors(sample)
        priors = sample.share * (np.arange(regressors.shape[2]) >= sample.covariates.shape[2])
        effects, coefficients = solver.regress(sample.y, regressors, weights, priors)
        model = dataclasses.replace(self, time_effects=effects, coefficients=coefficients)
        return model, model.predict(sample, solver)

    def _residuals(self, sample: Sample) -> Residuals:
        expected, precisions, _ = self.predict(sample)
        values = np.where(sample.visible, sample.y, expected) - self._mean(
            sample._replace(exposure=0 * sample.exposure)
        )
        return Residuals(values, sample.visible, precisions)

    def refitted(self, samples: Sequence[Sample], batch: int) -> list[tuple["Model", Prediction]]:
        """To each sample, with the noise's parameters held. The factors and their number start afresh."""
        if self.limit is None:
            return [self._regressed(sample, np.ones(len(sample.y))) for sample in samples]
        problems = list(map(self._residuals, samples))
        found = low_rank.find(problems, self.noise.covariance(len(self.factors)), self.limit, batch)
        return [
            dataclasses.replace(self, factors=factors, converged=converged)._regressed(
                sample, problem.weights
            )
            for sample, problem, (factors, converged) in zip(samples, problems, found, strict=True)
        ]

    def error_on_new_units(self, sample: Sample, batch: int) -> float:
        """The mean squared error of cells, each predicted from its unit's others by a refit to the other half."""
        odd, squares = np.arange(len(sample.y))[:, None] % 2 == 1, []
        for inside in (odd, ~odd):
            ((model, _),) = self.refitted([sample._replace(visible=sample.visible & inside)], batch)
            known = sample.visible & ~inside & (sample.visible & inside).any(axis=0)
            known &= sample.visible.sum(axis=1, keepdims=True) > 1
            squares.append((sample.y - model.predict(sample).values)[known] ** 2)
        return float(np.sum(np.concatenate(squares)) / max(sum(map(len, squares)), 1))

    def _clear_of_factors(self, sample: Sample, limit: int) -> Float[np.ndarray, " coefficients"]:
        """The covariates' coefficients, from what their own leading principal components leave of them.

        Least squares would let a covariate that follows a factor stand in for it, and no later round would see it.
        """
        covariates, seen = sample.covariates, sample.visible[..., None]
        for axis in (1, 0):
            covariates = (
                covariates
                - covariates.sum(axis, keepdims=True, where=seen)
                / np.maximum(seen.sum(axis, keepdims=True), 1)
            ) * seen
        vectors = np.linalg.eigh(np.tensordot(covariates, covariates, ((0, 2), (0, 2))))[1]
        leading = _NEARLY_FREE * vectors[:, ::-1][:, : min(limit, len(vectors) // 3)]
        start = dataclasses.replace(self, factors=leading)._regressed(sample, np.ones(len(seen)))[0]
        return start.coefficients[: covariates.shape[2]]

    def learned(self, sample: Sample, limit: int, batch: int) -> tuple["Model", Prediction]:
        """From the two-way model: the noise, as the simpler account, and then it and the factors in turn."""
        slopes = self._clear_of_factors(sample, limit) if sample.covariates.size else np.zeros(0)
        rest = sample._replace(y=sample.y - sample.covariates @ slopes, covariates=sample.covariates[..., :0])
        model = dataclasses.replace(Model.two_way(rest), limit=limit, noise=FIRST_GUESS)
        weights = np.ones(len(rest.y))
        model = model._with_noise_of(rest, weights)._regressed(rest, weights)[0]
        model = dataclasses.replace(model, coefficients=np.append(slopes, model.coefficients))
        ((model, prediction),) = model.refitted([sample], batch)
        periods = len(model.factors)
        for _ in range(_MOST_ROUNDS):
            before = model.noise.variogram(periods)
            model = model._with_noise_of(sample, prediction.precisions)
            ((model, prediction),) = model.refitted([sample], batch)
            if np.allclose(before, model.noise.variogram(periods), _SETTLED, 0):
                break
        return model, prediction

    def _with_noise_of(self, sample: Sample, weights: PerUnit) -> "Model":
        residuals, common = sample.y - self._mean(sample), self.factors @ self.factors.T
        return dataclasses.replace(self, noise=self.noise.learned(residuals, sample.visible, weights, common))
