"""The result of a study."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jlrs import _status, _tables
from jlrs._estimator.inputs import confidence
from jlrs._inference.results import TestResult
from jlrs._measurements import Entries
from jlrs._studies.experiment import Experiment
from jlrs._studies.information import expected_information
from jlrs._studies.runner import Results
from jlrs._tracing import precise

if TYPE_CHECKING:
    import pandas as pd


def _stats() -> ModuleType:
    import scipy.stats  # slow to import

    return scipy.stats


def _mean(values: np.ndarray) -> np.ndarray:
    """The mean over replicates; NaN if there are none."""
    return values.mean(axis=0, dtype=float) if len(values) else np.full(values.shape[1:], np.nan)


def _error(values: np.ndarray) -> np.ndarray:
    """The Monte Carlo standard error of `_mean`."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.sqrt(_mean((values - _mean(values)) ** 2) / (len(values) - 1))


class Study:
    """Replicates of a fit. Statistics are over those that converged; `counts` says how many did.

    Attributes:
        n: the number of measurements in each replicate.
        errors: (replicates, d'): sqrt(n) times the aligned error, in `manifold.horizontal_basis(theta)`.
        estimates, stderrs: (replicates, targets).
        truth: the true value of each target.
        status, steps, converged, doubtful: one for each replicate; the last as in `Interval`.
    """

    def __init__(self, experiment: Experiment, results: Results) -> None:
        self._experiment, self.n = experiment, experiment.n
        self.errors, self.estimates, self.stderrs = (
            results["errors"],
            results["estimates"],
            results["stderrs"],
        )
        self.status, self.steps = _status.Status(results["status"]), results["steps"]
        self.doubtful, self._freedom = results["doubtful"], results["freedom"]
        self.converged = results["status"] == _status.CONVERGED

    @functools.cached_property
    def truth(self) -> np.ndarray:
        return np.asarray(precise(self._experiment.true_targets)())

    @functools.cached_property
    def _information(self) -> tuple[np.ndarray, np.ndarray]:
        return expected_information(self._experiment)

    @property
    def information(self) -> np.ndarray:
        """H*, (d', d'): the expected Hessian of one measurement's normalised loss at the truth."""
        return self._information[0]

    @property
    def information_error(self) -> np.ndarray:
        """The standard error of each entry of H* where it had to be averaged over draws; else zeros."""
        return self._information[1]

    @property
    def counts(self) -> dict[str, int]:
        """How many replicates ended with each status."""
        return self.status.counts()

    def _deviations(self) -> np.ndarray:
        return self.estimates[self.converged] - self.truth

    def _half_widths(self, level: float) -> np.ndarray:
        freedoms, which = np.unique(self._freedom[self.converged], return_inverse=True)
        quantiles = _stats().t.ppf((1 + confidence(level, float)) / 2, np.maximum(freedoms, 1))
        return self.stderrs[self.converged] * quantiles[which, None]

    def _covered(self, level: float) -> np.ndarray:
        return np.abs(self._deviations()) <= self._half_widths(level)

    def coverage(self, level: float = 0.95) -> np.ndarray:
        """For each target, the share of intervals that hold its true value."""
        return _mean(self._covered(level))

    def coverage_error(self, level: float = 0.95) -> np.ndarray:
        """The Monte Carlo standard error of `coverage`."""
        return _error(self._covered(level))

    def width(self, level: float = 0.95) -> np.ndarray:
        """For each target, the mean width of its intervals."""
        return _mean(2 * self._half_widths(level))

    def width_error(self, level: float = 0.95) -> np.ndarray:
        """The Monte Carlo standard error of `width`."""
        return _error(2 * self._half_widths(level))

    @property
    def bias(self) -> np.ndarray:
        """For each target, the mean error."""
        return _mean(self._deviations())

    @property
    def rmse(self) -> np.ndarray:
        """For each target, the root mean squared error."""
        return np.sqrt(_mean(self._deviations() ** 2))

    @property
    def distance(self) -> float:
        """The root mean squared distance of the fitted factor from the truth."""
        return float(np.sqrt(_mean(np.sum(self.errors[self.converged] ** 2, axis=1)) / self.n))

    def whitened(self) -> np.ndarray:
        """The converged errors times the root of H*: standard normal if the theory holds."""
        values, vectors = np.linalg.eigh(self.information)
        return self.errors[self.converged] @ (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T

    def ellipsoid_coverage(self, level: float = 0.95) -> float:
        """The share of errors inside the ellipsoid to which N(0, inverse of H*) gives that probability."""
        radius = _stats().chi2.ppf(confidence(level, float), self.errors.shape[1])
        return float(_mean(np.sum(self.whitened() ** 2, axis=1) <= radius))

    def _enough(self) -> np.ndarray:
        if self.converged.sum() < (least := max(20, 2 * self.errors.shape[1])):
            raise ValueError(
                f"This test needs {least} converged replicates, and there are {self.converged.sum()}."
            )
        return self.whitened()

    def covariance_test(self) -> TestResult:
        """The likelihood-ratio test, with Bartlett's factor, that the errors' covariance is H*'s inverse."""
        white = self._enough()
        (count, size), S = white.shape, np.atleast_2d(np.cov(white.T))
        effective = count - 1 - (2 * size + 1 - 2 / (size + 1)) / 6
        statistic, df = effective * (np.trace(S) - np.linalg.slogdet(S)[1] - size), size * (size + 1) // 2
        return TestResult(statistic, df, _stats().chi2.sf(statistic, df))

    def normality_test(self) -> TestResult:
        """D'Agostino and Pearson's test of skewness and kurtosis, summed over decorrelated coordinates."""
        white = self._enough()
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(white.T)))
        statistic = np.sum(_stats().normaltest(white @ (vectors / np.sqrt(values)) @ vectors.T).statistic)
        return TestResult(statistic, 2 * len(values), _stats().chi2.sf(statistic, 2 * len(values)))

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """One row for each target."""
        targets = self._experiment.targets
        columns = {
            "truth": self.truth,
            "bias": self.bias,
            "rmse": self.rmse,
            "coverage": self.coverage(level),
            "coverage_error": self.coverage_error(level),
            "width": self.width(level),
            "width_error": self.width_error(level),
            "failed": np.full(len(self.truth), np.sum(~self.converged)),
        }
        index = _tables.Cells(targets.rows, targets.cols, None) if isinstance(targets, Entries) else None
        return _tables.frame(columns, index)

    def summary(self, level: float = 0.95) -> _tables.Report:
        """The counts by status, the checks against theory, and the table of targets."""
        structure, size = self._experiment.parameters.structure, self.errors.shape[1]
        facts = {
            "matrix": str(structure),
            "loss": self._experiment.loss.name,
            "measurements": f"{self.n:,}",
            "replicates": ", ".join(f"{count:,} {name}" for name, count in self.counts.items()),
            "in doubt": f"{np.sum(self.doubtful & self.converged):,}",
            "distance": f"{self.distance:.4g}",
            f"{100 * level:g}% intervals cover": f"{self.coverage(level).mean():.3f} on average",
        }
        if self.converged.sum() >= max(20, 2 * size):
            facts[f"{100 * level:g}% ellipsoid covers"] = f"{self.ellipsoid_coverage(level):.3f}"
            facts["covariance test"] = f"p = {self.covariance_test().pvalue:.3g}"
            facts["normality test"] = f"p = {self.normality_test().pvalue:.3g}"
            if error := np.linalg.norm(self.information_error):
                facts["H*"] = (
                    f"averaged, with a relative error of {error / np.linalg.norm(self.information):.1e}"
                )
        return _tables.Report.of("Replicate study", facts, self.to_frame(level))

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
