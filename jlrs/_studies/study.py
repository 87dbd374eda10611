"""The result of a study."""

import functools
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
import scipy

from jlrs._data.checks import confidence_level
from jlrs._display import reports
from jlrs._inference import edges, parts
from jlrs._inference.results import TestResult
from jlrs._jax.imports import pd
from jlrs._jax.tracing import as_array, precise
from jlrs._measurements import Entries
from jlrs._measurements.realified import Realified
from jlrs._model import statuses
from jlrs._studies.experiment import Experiment
from jlrs._studies.information import error_covariance, horizontal, moments
from jlrs._studies.runner import Results

LEVEL = 0.95  # that of the limits which a study keeps


def _fewest_to_test(coordinates: int) -> int:
    """How many replicates must converge for the tests against theory."""
    return max(20, 2 * coordinates)


def _mean(values: np.ndarray) -> np.ndarray:
    """The mean over replicates; NaN if there are none."""
    return values.mean(axis=0, dtype=float) if len(values) else np.full(values.shape[1:], np.nan)


def _error(values: np.ndarray) -> np.ndarray:
    """The Monte Carlo standard error of `_mean`."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.sqrt(_mean((values - _mean(values)) ** 2) / (len(values) - 1))


class Study(reports.Shown):
    """Replicates of a fit. Statistics are over those that converged; `counts` says how many did.

    Attributes:
        n: the number of measurements in each replicate.
        errors: (replicates, d'): sqrt(n) times the aligned error, in `manifold.horizontal_basis(theta)`.
        estimates, stderrs: (replicates, targets).
        truth: the true value of each target.
        status, steps, converged, doubtful: one for each replicate; the last as in `Interval`.
    """

    def __init__(self, experiment: Experiment, results: Results, rerun: Callable[[float], Results]) -> None:
        self._experiment, self.n, self._rerun = experiment, experiment.population.n, rerun
        self._by_level = {LEVEL: results} if "lower" in results else None
        self.errors = results["errors"]
        self.estimates = results["estimates"]
        self.stderrs = results["stderrs"]
        self._centres, self._bends = results.get("centres", self.estimates), results.get("bends")
        self.status, self.steps = statuses.Status(results["status"]), results["steps"]
        self.doubtful, self._freedom = results["doubtful"], results["freedom"]
        self.converged = results["status"] == statuses.CONVERGED

    @functools.cached_property
    def truth(self) -> np.ndarray:
        return np.asarray(precise(self._experiment.targets_at)(self._experiment.population.x))

    @functools.cached_property
    def _information(self) -> tuple[np.ndarray, np.ndarray]:
        return horizontal(self._experiment.population, moments(self._experiment.population).hessians)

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

    def limits(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limits, each (replicates, targets).

        A profile's have no formula, so at a level other than 0.95 they take another run of the replicates.
        """
        level = float(confidence_level(level, float))
        if self._by_level is not None:
            if level not in self._by_level:
                self._by_level[level] = self._rerun(level)
            return self._by_level[level]["lower"], self._by_level[level]["upper"]
        freedoms, which = np.unique(self._freedom, return_inverse=True)
        critical = scipy.stats.t.ppf((1 + level) / 2, np.maximum(freedoms, 1))[which, None]
        bends = np.zeros_like(self.stderrs) if self._bends is None else self._bends
        with jax.enable_x64(True):
            lower, upper = edges.limits(
                edges.Curve(*(as_array(each, each.dtype) for each in (self._centres, self.stderrs, bends))),
                critical,
            )
        return np.asarray(lower), np.asarray(upper)

    def _statistic(
        self, name: str, level: float = LEVEL, pooled: slice | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """A statistic and its Monte Carlo standard error: for each target, or over some targets together."""
        if name in ("bias", "rmse"):
            values = self._deviations() ** (2 if name == "rmse" else 1)
        else:
            lower, upper = (each[self.converged] for each in self.limits(level))
            values = upper - lower if name == "width" else (lower <= self.truth) & (self.truth <= upper)
        values = values if pooled is None else values[:, pooled].mean(axis=1)
        mean, error = _mean(values), _error(values)
        if name != "rmse":
            return mean, error
        return np.sqrt(mean), error / (2 * np.sqrt(np.where(mean > 0, mean, 1)))

    @property
    def _doubted(self) -> float:
        return float(_mean(self.doubtful[self.converged]))

    @property
    def _unbounded(self) -> np.ndarray:
        return _mean(np.isinf(self.stderrs[self.converged]))

    def coverage(self, level: float = 0.95) -> np.ndarray:
        """For each target, the share of intervals that hold its true value."""
        return self._statistic("coverage", level)[0]

    def coverage_error(self, level: float = 0.95) -> np.ndarray:
        """The Monte Carlo standard error of `coverage`."""
        return self._statistic("coverage", level)[1]

    def width(self, level: float = 0.95) -> np.ndarray:
        """For each target, the mean width of its intervals."""
        return self._statistic("width", level)[0]

    def width_error(self, level: float = 0.95) -> np.ndarray:
        """The Monte Carlo standard error of `width`."""
        return self._statistic("width", level)[1]

    @property
    def bias(self) -> np.ndarray:
        """For each target, the mean error."""
        return self._statistic("bias")[0]

    @property
    def rmse(self) -> np.ndarray:
        """For each target, the root mean squared error."""
        return self._statistic("rmse")[0]

    @property
    def distance(self) -> float:
        """The root mean squared distance of the fitted factor from the truth."""
        return float(np.sqrt(_mean(np.sum(self.errors[self.converged] ** 2, axis=1)) / self.n))

    @property
    def _regular(self) -> bool:
        H = self.information
        return bool(np.isfinite(H).all() and np.linalg.matrix_rank(H.astype(self.errors.dtype)) == len(H))

    @functools.cached_property
    def _sandwich(self) -> np.ndarray | None:
        return error_covariance(self._experiment.population, self._experiment.cluster)

    @property
    def _covariance(self) -> np.ndarray:
        """Of the errors, in theory."""
        if not np.isfinite(H := self.information).all():
            return np.zeros_like(H)
        return np.linalg.pinv(H) if self._sandwich is None else self._sandwich

    def whitened(self) -> np.ndarray:
        """The converged errors, scaled so as to be standard normal if the theory holds.

        Their covariance in theory is the inverse of H*. For a loss that is not the outcomes' likelihood, it is
        the sandwich.
        """
        if not np.isfinite(self.information).all():
            raise ValueError("Without noise H* is infinite, and the errors have no distribution to check.")
        precision = self.information if self._sandwich is None else np.linalg.pinv(self._sandwich)
        values, vectors = np.linalg.eigh(precision)
        return self.errors[self.converged] @ (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T

    def ellipsoid_coverage(self, level: float = 0.95) -> float:
        """The share of errors inside the ellipsoid to which the theory gives that probability."""
        radius = scipy.stats.chi2.ppf(confidence_level(level, float), self.errors.shape[1])
        return float(_mean(np.sum(self.whitened() ** 2, axis=1) <= radius))

    def _enough(self) -> np.ndarray:
        if not self._regular:
            raise ValueError("This test needs a design that determines the factor, and some noise.")
        if self.converged.sum() < (least := _fewest_to_test(self.errors.shape[1])):
            raise ValueError(
                f"This test needs {least} converged replicates, and there are {self.converged.sum()}."
            )
        return self.whitened()

    def covariance_test(self) -> TestResult:
        """The likelihood-ratio test, with Bartlett's factor, that the errors' covariance is the theory's."""
        white = self._enough()
        (count, size), S = white.shape, np.atleast_2d(np.cov(white.T))
        effective = count - 1 - (2 * size + 1 - 2 / (size + 1)) / 6
        statistic, df = effective * (np.trace(S) - np.linalg.slogdet(S)[1] - size), size * (size + 1) // 2
        return TestResult(statistic, df, scipy.stats.chi2.sf(statistic, df))

    def normality_test(self) -> TestResult:
        """D'Agostino and Pearson's test of skewness and kurtosis, summed over decorrelated coordinates."""
        white = self._enough()
        values, vectors = np.linalg.eigh(np.atleast_2d(np.cov(white.T)))
        statistic = np.sum(scipy.stats.normaltest(white @ (vectors / np.sqrt(values)) @ vectors.T).statistic)
        return TestResult(statistic, 2 * len(values), scipy.stats.chi2.sf(statistic, 2 * len(values)))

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
        is_complex = parts.is_complex(self._experiment.target())
        imaginary = np.arange(len(self.truth)) % 2 == 1 if is_complex else None
        if isinstance(targets, Realified) and isinstance(targets.X, Entries):
            imaginary = np.asarray(targets.X.rows) >= targets.shape[0]
            targets = cast(Entries, targets._cells())
        if imaginary is not None:
            columns = {"part": np.where(imaginary, "imaginary", "real")} | columns
        index = reports.Cells(targets.rows, targets.cols, None) if isinstance(targets, Entries) else None
        return reports.frame(columns, index)

    def summary(self, level: float = 0.95) -> reports.Report:
        """The counts by status, the checks against theory, and the table of targets."""
        structure, size = self._experiment.parameters.structure, self.errors.shape[1]
        facts = {
            "matrix": str(structure),
            "loss": self._experiment.population.loss.name,
            "measurements": f"{self.n:,}",
            "replicates": ", ".join(f"{count:,} {name}" for name, count in self.counts.items()),
            "in doubt": f"{np.sum(self.doubtful & self.converged):,}",
            "distance": f"{self.distance:.4g}",
            f"{100 * level:g}% intervals cover": f"{self.coverage(level).mean():.3f} on average",
        }
        if not self._regular:
            facts["checks against theory"] = "none, as H* is infinite or singular"
        elif not self._experiment.is_plain:
            facts["checks against theory"] = "none; they need the true rank and no penalty"
        elif self.converged.sum() >= _fewest_to_test(size):
            facts[f"{100 * level:g}% ellipsoid covers"] = f"{self.ellipsoid_coverage(level):.3f}"
            facts["covariance test"] = f"p = {self.covariance_test().pvalue:.3g}"
            facts["normality test"] = f"p = {self.normality_test().pvalue:.3g}"
            if error := np.linalg.norm(self.information_error):
                facts["H*"] = (
                    f"averaged, with a relative error of {error / np.linalg.norm(self.information):.1e}"
                )
        return reports.Report.of("Replicate study", facts, self.to_frame(level))
