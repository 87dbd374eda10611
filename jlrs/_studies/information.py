"""What one measurement tells of the true parameters: its loss's expected Hessian, and its score's variance."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jlrs._inference.rivals import may_have_rivals
from jlrs._inference.robust import Cluster, Scores
from jlrs._jax.host import xp
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import compiled, portable
from jlrs._jax.tracing import on_device, precise, replace
from jlrs._jax.types import Flat, Key, PerMeasurement, Square
from jlrs._linalg.arithmetic import eps
from jlrs._model import statuses
from jlrs._model.information import Information
from jlrs._model.likelihood import Likelihood
from jlrs._model.observations import Observations
from jlrs._model.penalty import Ridge
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs._model.solution import Estimate, Solution
from jlrs._studies.designs import Fixed
from jlrs._studies.population import Population
from jlrs.losses import Gaussian, Huber

_DRAWS = 500_000  # measurements, which give H* to a few parts in a thousand
_BATCHES = 25  # enough to estimate that error to about 15%
_MOST_DATA_SETS = 200  # in a batch
_REFITS = 8  # of a loss's own parameters, each a step of the secant method


class Moments(NamedTuple):
    """Of one measurement's loss, in the flat parameters. Averages come in batches, and exact values as one."""

    hessians: Float[np.ndarray, "batches size size"]
    score_variance: Float[np.ndarray, "size size"] | None  # None where it is the dispersion times the Hessian
    scores: Float[np.ndarray, "data_sets size"] | None  # the summed score of each data set, over root n


@portable()
def at_the_truth(predictor: Predictor, likelihood: Likelihood, x: Flat) -> Solution:
    """A fit that has hit the truth, with a dispersion of 1. Its weights are the measurements' probabilities."""
    z, one, rank = predictor(x), xp.ones((), x.dtype), predictor.parameters.rank
    likelihood = replace(likelihood, observations=replace(likelihood.observations, y=z))
    problem = Problem(predictor, likelihood, Ridge(0 * one))
    counts, status = problem.count_rows(), xp.int32(statuses.CONVERGED)
    estimate = Estimate(x, z, one, xp.int32(0), status, xp.int32(rank), 0 * counts, one * xp.inf, one)
    return Solution(replace(problem, counts=counts), estimate)


def is_unique(population: Population) -> bool:
    """Whether the design is known to leave no second matrix with the same z, so that no replicate need look."""
    design, size = population.design, population.parameters.size
    if not isinstance(design, Fixed):
        return design.identifies and population.n > size
    ones = on_device(np.ones(len(design.X)), population.x.dtype)
    likelihood = Likelihood(Gaussian(), Observations(ones))
    return not may_have_rivals(at_the_truth(population.predictor(design.X), likelihood, population.x))


def _profiled(population: Population, full: np.ndarray) -> np.ndarray:
    """The horizontal basis in flat parameters, with the linear terms profiled out."""
    parameters, basis = population.parameters, np.asarray(population.basis())
    in_factor = np.asarray(parameters.in_factor(population.x.dtype)) > 0
    basis, directions = basis.reshape(len(basis), -1), np.zeros((len(basis), parameters.size))
    directions[:, in_factor] = basis
    if not in_factor.all():
        rest = np.linalg.pinv(full[np.ix_(~in_factor, ~in_factor)], 1e3 * eps(population.x), hermitian=True)
        directions[:, ~in_factor] = -basis @ full[np.ix_(in_factor, ~in_factor)] @ rest
    return directions


@compiled()
def _over_support(population: Population, X: Predictor, mass: PerMeasurement) -> Square:
    z = X(population.x)
    return Information(X, population.x, mass.astype(z.dtype) * population.loss.information(z, z)).matrix()


@compiled()
def _sampled(population: Population, key: Key, cluster: Cluster | None) -> tuple[Square, Square, Flat]:
    """One data set's means of the Hessians and of the scores' squares, and its summed score over root n."""
    (predictor, y), loss, x = population.draw(key), population.loss, population.x
    z, own = predictor(x), population.sampler is None
    if isinstance(loss, Huber) or (not own and Likelihood(loss, Observations(y)).adaptive):
        count = jnp.asarray(len(y), z.dtype)  # the parameters that a fit would choose
        loss = lax.fori_loop(0, _REFITS, lambda _, loss: loss.refit(z, y, jnp.ones_like(y), count), loss)
    # The loss's `information` is an expectation over its own family, which a sampler replaces.
    curvature, slopes = loss.information(z, y) if own else loss.derivative(z, y, 2), loss.derivative(z, y)
    squares = population.dispersion * curvature if own and loss.likelihood else slopes**2
    hessian, variance = (Information(predictor, x, w / population.n).matrix() for w in (curvature, squares))
    if cluster is not None:
        codes = jnp.repeat(cluster.codes, len(y) // len(cluster.codes))  # for both parts of a complex outcome
        scores = Scores(x, slopes / population.n**0.5, 0 * x, replace(cluster, codes=codes))
        variance = scores.covariance(predictor, jnp.eye(len(x), dtype=x.dtype))
    return hessian, variance, predictor.transpose(x, slopes) / population.n**0.5


def known_curvature(population: Population) -> bool:
    """Whether `information` is the expected curvature whatever outcome it is given."""
    loss, own = population.loss, population.sampler is None
    if not loss.likelihood or (own and loss._built_in):
        return bool(loss.likelihood)
    function = loss.information if own else lambda z, y: loss.derivative(z, y, 2)
    predictor, y = population.draw(jax.random.key(0))
    z = predictor(population.x)
    with np.errstate(invalid="ignore"):  # the exact formulas pass z for y
        return bool(np.allclose(function(z, y), loss.information(z, z), 100 * eps(z), 0))


def drawn_beside_fixed(population: Population) -> bool:
    """Whether measurements are drawn afresh while something else is given for each."""
    by_position = population.covariates is not None or any(map(np.ndim, jax.tree.leaves(population.loss)))
    return by_position and not isinstance(population.design, Fixed)


def _exact(population: Population) -> np.ndarray | None:
    loss, parameters = population.loss, population.parameters
    if not known_curvature(population):
        return None
    if (found := population.support()) is not None and not drawn_beside_fixed(population):
        return np.asarray(_over_support(population, *found), float)
    if parameters.has_linear_terms or drawn_beside_fixed(population):
        return None

    def matrix(x: Flat) -> Array:
        return parameters.structure.matrix(parameters.theta(x))

    def curvature(z: np.ndarray) -> np.ndarray:
        return np.asarray(loss.information(jnp.asarray(z), jnp.asarray(z)))

    size = 3 * parameters.size * math.prod(parameters.structure.shape) * 8
    require_memory("The information of this design", size, "use a smaller matrix")
    M, tangent = jax.linearize(matrix, population.x)
    wide = np.result_type(M.dtype, float)
    B = np.asarray(jax.vmap(tangent)(jnp.eye(parameters.size, dtype=population.x.dtype)), wide)
    return population.design.information(
        B, np.asarray(M, wide), None if loss._built_in and loss.concordance == 0 else curvature
    )


@precise
def moments(population: Population, with_scores: bool = False, cluster: Cluster | None = None) -> Moments:
    """Exact where there is a formula, else averaged over data sets."""
    size = 8 * population.parameters.size**2
    require_memory("The information in full", 4 * size, "use a smaller matrix")
    exact = _exact(population)
    if exact is not None and (population.sampler is None or not with_scores):
        return Moments(exact[None], None, None)
    require_memory("The information of each batch", 2 * _BATCHES * size, "use a smaller matrix")
    count = min(-(-_DRAWS // (_BATCHES * population.n)), _MOST_DATA_SETS)
    hessians, variance, scores = np.zeros((_BATCHES, *[population.parameters.size] * 2)), 0.0, []
    for batch, keys in enumerate(jax.random.split(jax.random.key(0), (_BATCHES, count))):
        for key in keys:
            hessian, squares, score = (np.asarray(each, float) for each in _sampled(population, key, cluster))
            hessians[batch] = hessians[batch] + hessian / count
            variance = variance + squares / (_BATCHES * count)
            scores.append(score)
    return Moments(hessians if exact is None else exact[None], np.asarray(variance), np.array(scores))


def horizontal(population: Population, hessians: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """H* and the standard error of each of its entries, which is zero where H* is exact."""
    directions = _profiled(population, hessians.mean(axis=0))
    means = directions @ hessians @ directions.T
    error = means.std(axis=0, ddof=1) / len(means) ** 0.5 if len(means) > 1 else np.zeros_like(means[0])
    with np.errstate(divide="ignore"):  # without noise the information is infinite
        scale = 1 / np.float64(population.dispersion)
    mean, error = (np.multiply(a, scale, where=a != 0, out=a.copy()) for a in (means.mean(axis=0), error))
    return mean, error


def error_covariance(population: Population, cluster: Cluster | None) -> np.ndarray | None:
    """The sandwich that the errors tend to, in the horizontal basis. None where that is the inverse of H*."""
    if population.sampler is None and population.loss.likelihood:
        return None
    hessians, variance, _ = moments(population, with_scores=True, cluster=cluster)
    if variance is None:
        return None
    directions = _profiled(population, hessian := hessians.mean(axis=0))
    response = np.linalg.pinv(directions @ hessian @ directions.T, hermitian=True) @ directions
    return response @ variance @ response.T
