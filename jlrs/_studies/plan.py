"""Standard errors and sample sizes, before there are data."""

import functools
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jlrs import _status
from jlrs._checks import finite, numbers, require, warn
from jlrs._derivatives import refuse_derivatives, without_derivative
from jlrs._estimator import confidence as intervals
from jlrs._estimator import inputs, queries
from jlrs._estimator.queries import TargetLike
from jlrs._inference.analysis import analyse
from jlrs._inference.factorisation import Spectral
from jlrs._inference.intervals import covariances
from jlrs._inference.targets import Spectrum, Target, workspace
from jlrs._linalg import root
from jlrs._model.likelihood import Likelihood
from jlrs._model.observations import Observations
from jlrs._model.penalty import Ridge
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs._model.solution import Estimate, Solution
from jlrs._studies import designs, information
from jlrs._studies.population import Population, Sampler, population_of
from jlrs._studies.truth import Effects
from jlrs._tracing import compiled, compiled_quickly, replace
from jlrs._types import Flat, Numbers, PerMeasurement, PerTarget, Square
from jlrs.losses import Gaussian, LossLike, _resolve

_AT_ONCE = 4000  # measurements of a named design that are drawn together for an average


@compiled_quickly()
def _at_the_truth(predictor: Predictor, likelihood: Likelihood, x: Flat) -> Solution:
    """A fit that has hit the truth, with a dispersion of 1. Its weights are the measurements' probabilities."""
    z, one, rank = predictor(x), jnp.ones((), x.dtype), predictor.parameters.rank
    likelihood = replace(likelihood, observations=replace(likelihood.observations, y=z))
    problem = Problem(predictor, likelihood, Ridge(0 * one))
    counts, status = problem.count_rows(), jnp.int32(_status.CONVERGED)
    estimate = Estimate(x, z, one, jnp.int32(0), status, jnp.int32(rank), 0 * counts, one * jnp.inf, one)
    return Solution(replace(problem, counts=counts), estimate)


@compiled()
def _sandwich(hessian: Square, score_variance: Square, target: Target, x: Flat) -> PerTarget:
    inverse = Spectral(hessian)
    rows = inverse.square_root()
    inverse = replace(inverse, robust_partner=rows @ score_variance @ rows.T @ rows)
    linear = jax.linearize(lambda at: target(at).reshape(-1, 1), x)[1]
    variances, determined = inverse.covariances(linear, workspace(target))
    return jnp.where(determined.ravel(), variances.ravel(), jnp.inf)


class Plan:
    """How precise a fit will be, to first order, if it has the true rank and no penalty."""

    def __init__(self, population: Population, n: int | None) -> None:
        self._population, self._n = population, n

    @functools.cached_property
    def _moments(self) -> information.Moments:
        mend = "use a likelihood with fixed measurements or with sampling rates, and ask for stderr"
        population = refuse_derivatives(self._population, "this part of a plan", mend)
        return information.moments(population, with_scores=True)

    @functools.cached_property
    def information(self) -> np.ndarray:
        """H*, as in `Study`: for one measurement, in `manifold.horizontal_basis(theta)`."""
        return information.horizontal(self._population, self._moments.hessians)[0]

    @functools.cached_property
    def _score_variance(self) -> np.ndarray:
        hessians, variance, scores = self._moments
        if variance is None or scores is None:
            return float(self._population.dispersion) * hessians[0]
        white = scores @ np.asarray(Spectral(jnp.asarray(variance, self._population.x.dtype)).square_root()).T
        count = len(white) * np.any(white, axis=0).sum()
        # Off by a tenth, and by five standard errors of a mean square.
        if count and abs(np.log(excess := np.sum(white**2) / count)) > max(0.1, 5 * (2 / count) ** 0.5):
            warn(
                f"The plan does not hold: the summed score has {excess:.2g} times the mean square of independent "
                "measurements. The outcomes are dependent, or the loss is biased for them: use simulate."
            )
        return variance

    @functools.cached_property
    def _exact(self) -> bool:
        return self._population.sampler is None and information.known_curvature(self._population)

    @functools.cached_property
    def _solution(self) -> Solution | None:
        """For a design with finitely many measurements. It knows all that they leave undetermined."""
        population = self._population
        if (found := information.support(population)) is None:
            return None
        mass: PerMeasurement = found[1].astype(population.x.dtype)
        loss = population.loss if self._exact and not population.loss._has_noise else Gaussian()
        return _at_the_truth(found[0], Likelihood(loss, Observations(mass, mass)), population.x)

    def _variances(self, target: TargetLike) -> Float[Array, "..."]:
        """For one measurement."""
        population, solution = self._population, self._solution
        parameters, x = population.parameters, population.x
        centring = (
            jnp.ones(parameters.structure.height, bool) if solution is None else solution.problem.centring
        )
        function = queries.function_for(parameters, centring, target, x.dtype)
        shape = intervals.shape_of(function, x)
        if solution is not None:
            found = covariances(solution, analyse(solution, "wald"), function, (-1, 1)).ravel()
            found = jnp.where(
                known := jnp.isfinite(found), population.dispersion * jnp.where(known, found, 0), jnp.inf
            )
        if solution is None or not self._exact:
            hessian, variance = (
                jnp.asarray(a, x.dtype) for a in (self._moments.hessians.mean(0), self._score_variance)
            )
            averaged = _sandwich(hessian, variance, function, x)
            found = averaged if solution is None else jnp.where(known, averaged, jnp.inf)
        if isinstance(function, Spectrum) and jnp.any(function.tied(x)):
            raise ValueError("The truth has tied singular values, whose errors are not normal: use simulate.")
        return found.reshape(shape)

    def stderr(self, target: TargetLike, n: Numbers | None = None) -> Array:
        """The standard deviation of a target's estimate from n measurements; infinite if they cannot determine it.

        The target is as in `Fit.interval`. By default n is the design's; another repeats or thins it evenly.
        """
        if (n := self._n if n is None else n) is None:
            raise ValueError("The design does not fix the number of measurements: pass n.")
        size = finite("n", n, self._population.x.dtype)
        require("n", size, size > 0, "it must be positive")
        variances = self._variances(target)
        return without_derivative(root(variances), jnp.isinf(variances)) / size**0.5

    def sample_size(
        self, target: TargetLike, width: Numbers, level: float = 0.95
    ) -> int | float | np.ndarray:
        """For each value of a target, the least n at which its upper limit less its lower is at most `width`.

        It is infinite for a value that the design cannot determine.
        """
        wanted = np.asarray(finite("width", width), float)
        require("width", wanted, wanted > 0, "it must be positive")
        critical = NormalDist().inv_cdf((1 + float(inputs.confidence(level, float))) / 2)
        sizes = np.maximum(
            np.ceil(np.asarray(self._variances(target), float) * (2 * critical / wanted) ** 2), 1
        )
        sizes = sizes.astype(int) if np.all(sizes < 2**62) else sizes
        if np.any(sizes < (least := 5 * self._population.parameters.size)):
            warn(
                f"Below {least:,} measurements, five for each parameter, a plan promises too much: use simulate."
            )
        return sizes if sizes.ndim else sizes.item()

    def __repr__(self) -> str:
        population, size = self._population, "" if self._n is None else f", {self._n:,} measurements"
        return f"Plan({population.parameters.structure}, {population.loss.name} loss{size})"


def plan(
    theta: Numbers | tuple[Numbers, Numbers],
    design: designs.DesignLike,
    *,
    n: int | None = None,
    loss: LossLike = "gaussian",
    noise: Numbers | None = None,
    structure: str | None = None,
    rank: tuple[int, int] | None = None,
    intercept: float | None = None,
    effects: Effects | None = None,
    covariates: Numbers | None = None,
    coef: Numbers | None = None,
    sampler: Sampler | None = None,
) -> Plan:
    """What a design can tell of a supposed truth. The arguments are those of `simulate`, but n may be left out.

    Where the loss is not the likelihood of the outcomes, it gives the sandwich, for independent measurements.
    For a likelihood, `stderr` has derivatives in the arrays of fixed measurements and in sampling rates.
    """
    loss = _resolve(loss)
    held = jax.tree.leaves((None if covariates is None else numbers("covariates", covariates), loss))
    n = next((len(each) for each in held if np.ndim(each)), None) if n is None else n
    free = n is None and not designs.fixes_n(design)
    population = population_of(
        theta,
        design,
        _AT_ONCE if free else n,
        loss,
        noise,
        structure,
        rank,
        intercept,
        effects,
        covariates,
        coef,
        sampler,
    )
    return Plan(population, None if free else population.n)
