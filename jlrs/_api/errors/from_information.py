"""The errors of a minimiser, from the information at it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jlrs._api import inputs, new_measurements, queries
from jlrs._api.errors.interface import Drawn, Errors, Found, Given, Noise, Request, is_robust, kind_of
from jlrs._api.misfit import withholds
from jlrs._data.checks import random_key, whole
from jlrs._engines.minimiser.solve import solve, without_padding
from jlrs._engines.minimiser.stages import Task
from jlrs._inference import bootstrap, edges, intervals, new_row, normal_draws, profile, quantiles
from jlrs._inference.analysis import Analysis, analyse
from jlrs._inference.doubts import Doubt
from jlrs._inference.edges import Curve
from jlrs._inference.factorisation import Spectral
from jlrs._inference.new_row import RowScores
from jlrs._inference.noise import Dispersions, spreads
from jlrs._inference.results import Interval, TestResult
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import HorizontalChange, OfMatrix, Target, is_entries
from jlrs._jax.derivatives import lifted, refuse_derivatives
from jlrs._jax.memory import require_memory
from jlrs._jax.padding import trim
from jlrs._jax.programs import portable
from jlrs._jax.tracing import as_array, concrete, replace
from jlrs._jax.types import Count, Covariances, Key, PerTarget, Positions, Scalar
from jlrs._linalg.arithmetic import ratio, root
from jlrs._measurements.realified import is_paired
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution

_dispersions_at = portable()(Dispersions.at)


class FromInformation(Errors):
    @property
    def analysed(self) -> Solution:
        padded = self.solution.padded()
        return padded.without_penalty() if self.method == "debiased" else padded

    @property
    def _cluster(self) -> Cluster | None:
        if not isinstance(given := self.covariance, Cluster):
            return None
        return (
            replace(given, codes=jnp.repeat(given.codes, 2)) if is_paired(self.solution.problem.X) else given
        )

    def analysis(self) -> tuple[Solution, Analysis]:
        """The solution as the method sees it, and its analysis."""
        analysis = analyse(solution := self.analysed, self.method, self._cluster or self.covariance)
        if withholds(self.solution, kind_of(self.covariance)):
            doubts = analysis.doubts | Doubt.NOISY_ROW.where(True)
            analysis = replace(analysis, scale=jnp.full_like(analysis.scale, jnp.inf), doubts=doubts)
        return solution, analysis

    def _widening(self, function: Target, stderr: PerTarget) -> PerTarget:
        """The default standard errors over the model's, on which a profile and a bootstrap's draws rest."""
        if self.covariance != "auto":
            return jnp.ones_like(stderr)
        model = intervals.stderrs(*dataclasses.replace(self, covariance="model").analysis(), function)[
            : len(stderr)
        ]
        known = jnp.isfinite(stderr) & jnp.isfinite(model) & (model > 0)
        return jnp.where(known, stderr, 1) / jnp.where(known, model, 1)

    def _resampled(
        self, found: intervals.Estimates, function: Target, level: Scalar, request: Request
    ) -> intervals.Estimates:
        # Random draws depend on the length of the data, so refits are to the data as they were given.
        given, key = self.solution, random_key(request.key)
        robust = is_robust(self.covariance) or (self.covariance == "auto" and given.loss.likelihood is False)
        refits = bootstrap.refits(given, bool(robust), self._cluster, key, int(request.replicates))
        widening = 1 if robust else self._widening(function, found.stderr)
        return bootstrap.resampled(found, function, *refits, level, bool(request.simultaneous), widening)

    def _profiled(self, found: intervals.Estimates, function: Target, count: int, df: Scalar) -> Found:
        searched, solution = function, self.solution
        if isinstance(function, OfMatrix):  # the search must not see what the function closes over move
            like = queries.like_matrix(solution.parameters, solution.problem.dtype)
            searched = replace(function, function=lifted(function.function, like))
        widening = self._widening(function, stderr := trim(found.stderr, count))
        critical = quantiles.critical(found.tail, df) * widening
        (lower, upper), lost = profile.limits(solution.padded(), searched, stderr / widening, critical)
        return Found(
            found._replace(doubts=found.doubts | Doubt.LOST_PROFILE.where(lost)), (lower, upper), df, False
        )

    def intervals(self, function: Target, count: int, level: Scalar, request: Request) -> Found:
        method, x, asked = self.method, self.solution.estimate.x, function
        if method == "bootstrap":
            replicates = whole("replicates", request.replicates, 20)
            size = 4 * replicates * (len(x) + count + 1) * x.dtype.itemsize
            require_memory(f"A bootstrap of {replicates:,} refits", size, "use fewer replicates or targets")
        solution, analysis = self.analysis()
        local = is_entries(function) and not request.exact and intervals.is_local(analysis, count)
        # Otherwise each padded target would cost a solve.
        if local or isinstance(analysis.factorisation, Spectral):
            function = new_measurements.padded(function, solution, request.scale)
        found = intervals.estimates(
            solution, analysis, function, level, bool(request.simultaneous), local, as_array(count, np.int32)
        )
        found = self._resampled(found, function, level, request) if method == "bootstrap" else found
        approximate = local or (
            analysis.sampled and (method == "corrected" or kind_of(self.covariance) == "sandwich")
        )
        if method == "profile":
            return self._profiled(found, asked, count, analysis.df)._replace(approximate=approximate)
        limits = edges.limits(found.curve, quantiles.critical(found.tail, analysis.df))
        return Found(found, limits, analysis.df, approximate)

    def test(
        self, function: Target, value: Array, count: int, fixed: Bool[Array, " targets"] | None
    ) -> tuple[TestResult, Count]:
        solution, analysis = self.analysis()
        return intervals.wald_test(solution, analysis, function, value, fixed), analysis.doubts

    def draws(self, function: Target, summary: Interval, curve: Curve, number: int, key: Key) -> Drawn:
        (for_errors, for_scale), stderr = jax.random.split(key), summary.stderr.ravel()
        errors = normal_draws.errors(
            *self.analysis(), function, len(stderr), jax.random.split(for_errors, number)
        )
        curve = Curve(*(each[: len(stderr)] for each in curve))
        bent = curve.at(ratio(normal_draws.student(errors, summary.df, for_scale), curve.stderr))
        return jnp.where(jnp.isfinite(stderr), jnp.where(stderr > 0, bent, summary.estimate.ravel()), jnp.nan)

    def factor_covariance(self, readout: Target, rows: Positions | None) -> tuple[Covariances, Count]:
        mend = "it turns with the factor, so use the intervals of what M determines"
        solution = refuse_derivatives(self.solution, "a factor's covariance", mend)
        solution, analysis = dataclasses.replace(self, solution=solution).analysis()
        target = HorizontalChange(solution, readout)
        if rows is not None and intervals.is_local(analysis, len(rows)):
            result, doubts = intervals.local_row_covariances(solution, analysis, target, rows)
        else:
            result, doubts = intervals.covariances(solution, analysis, target), jnp.int32(0)
        if analysis.nested is not None:
            doubts |= Doubt.ROW_IN_ONE_GROUP.where(jnp.any(analysis.nested))
        return result, analysis.doubts | doubts

    def absorbed(self) -> Bool[Array, " coefficients"]:
        return intervals.absorbed(self.solution)

    def noise(self, new: Predictor, z: PerTarget) -> Noise:
        solution, (padded, analysis) = self.solution, self.analysis()
        shown, uneven, additive = analysis.scale, analysis.dispersions, solution.loss._has_noise
        if uneven is not None and not additive:
            shown = shown * _dispersions_at(uneven, padded, new.X, z)
        known = jnp.isfinite(shown) & (solution.dispersion > 0) & bool(solution.loss.likelihood)
        excess = jnp.where(known, shown, 1) / jnp.where(known, solution.dispersion, 1)
        if uneven is None or not additive:
            return Noise(None if concrete(excess) and np.all(np.asarray(excess) == 1) else excess)
        own, others = (jnp.where(jnp.any(uneven.trend != 0), each, 1) for each in spreads(solution, new.X, z))
        observations = solution.problem.observations
        squares = observations.weigh((observations.y - solution.estimate.z) ** 2)
        level = root(ratio(jnp.sum(squares / own**2), jnp.sum(squares), 1.0))
        return Noise(excess * (level * others) ** 2, level * own)

    def row_scores(self, row: Problem, given: Given) -> RowScores:
        if concrete(weights := row.observations.precisions()) and not np.any(weights):
            return new_row.of_no_data(self.solution)
        return new_row.of_row(self.solution, self.analysis()[1], row)

    def row_cells(self, row: Problem, given: Given, wanted: Predictor) -> tuple[PerTarget, PerTarget]:
        raise ValueError(
            'predict_new needs a fit with prior="auto": otherwise use new_row, or refit with the new rows.'
        )

    def refitted(self, problem: Problem, key: Key) -> Solution:
        solver, tolerance, limit = inputs.controls(None, None, None, problem.dtype)
        padded = (problem := replace(problem, counts=None)).padded()
        return without_padding(solve(padded, solver, Task.of(padded, tolerance, limit))[0], problem)
