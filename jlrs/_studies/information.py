"""H*: the expected Hessian of one measurement's loss at the truth, in horizontal coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._linalg import eps
from jlrs._model.information import Information
from jlrs._model.predictor import Predictor
from jlrs._studies.designs import Fixed
from jlrs._studies.experiment import Experiment
from jlrs._tracing import compiled, precise
from jlrs.losses import Gaussian, Huber

_DRAWS = 500_000  # measurements, which give H* to a few parts in a thousand
_BATCHES = 25  # enough to estimate that error to about 15%


def _full(experiment: Experiment, predictor: Predictor, w: Array) -> Array:
    return Information(predictor, experiment.x, w).matrix()


def _directions(experiment: Experiment, full: np.ndarray) -> np.ndarray:
    """The horizontal basis in flat parameters, with the linear terms profiled out."""
    parameters = experiment.parameters
    in_factor = np.asarray(parameters.in_factor(experiment.x.dtype)) > 0
    basis, directions = (
        np.reshape(experiment.basis, (len(experiment.basis), -1)),
        np.zeros((len(experiment.basis), parameters.size)),
    )
    directions[:, in_factor] = basis
    if not in_factor.all():
        rest = np.linalg.pinv(full[np.ix_(~in_factor, ~in_factor)], 1e3 * eps(experiment.x), hermitian=True)
        directions[:, ~in_factor] = -basis @ full[np.ix_(in_factor, ~in_factor)] @ rest
    return directions


@compiled()
def _over_support(experiment: Experiment, X: Predictor, mass: Array) -> Array:
    z = X(experiment.x)
    return _full(experiment, X, mass.astype(z.dtype) * experiment.loss.information(z, z))


@compiled()
def _sampled(experiment: Experiment, key: Array) -> Array:
    (predictor, y), loss = experiment.draw(key), experiment.loss
    z = predictor(experiment.x)
    if isinstance(loss, Huber):  # the threshold that a fit would choose
        loss = loss.refit(z, y, jnp.ones_like(y), jnp.asarray(len(y), z.dtype))
    # The loss's `information` is an expectation over its own family, which a sampler replaces.
    curvature = loss.information(z, y) if experiment.sampler is None else loss.derivative(z, y, 2)
    return _full(experiment, predictor, curvature / len(y))


def _known_curvature(experiment: Experiment) -> bool:
    """Whether `information` is the expected curvature whatever outcome it is given."""
    loss = experiment.loss
    if not loss.likelihood:
        return False
    function = loss.information if experiment.sampler is None else lambda z, y: loss.derivative(z, y, 2)
    predictor, y = experiment.draw(jax.random.key(0))
    z = predictor(experiment.x)
    with np.errstate(invalid="ignore"):  # the exact formulas pass z for y
        return bool(np.allclose(function(z, y), loss.information(z, z), 100 * eps(z), 0))


def _exact(experiment: Experiment) -> np.ndarray | None:
    loss, structure = experiment.loss, experiment.parameters.structure
    if not _known_curvature(experiment):
        return None
    per_measurement = any(np.ndim(leaf) for leaf in jax.tree.leaves(loss))
    if (support := experiment.design.support()) is not None:
        X, mass = support
        if (per_measurement or experiment.covariates is not None) and not isinstance(
            experiment.design, Fixed
        ):
            return None
        full = np.asarray(_over_support(experiment, experiment.predictor(X), mass), float)
        directions = _directions(experiment, full)
        return directions @ full @ directions.T
    if per_measurement or experiment.parameters.size > experiment.basis[0].size:
        return None

    def matrix(theta: Array) -> Array:
        L, R = structure.factors(theta)
        return L @ R.T

    def curvature(z: np.ndarray) -> np.ndarray:
        return np.asarray(loss.information(jnp.asarray(z), jnp.asarray(z)))

    M, tangent = jax.linearize(matrix, experiment.parameters.theta(experiment.x))
    B = np.asarray(jax.vmap(tangent)(experiment.basis), float)
    return experiment.design.information(
        B, np.asarray(M, float), None if type(loss) is Gaussian else curvature
    )


@precise
def expected_information(experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """H* and the standard error of each of its entries, which is zero where H* is exact."""
    variance = float(experiment.noise) ** 2 if experiment.loss.estimates_dispersion else 1.0
    if (exact := _exact(experiment)) is not None:
        return exact / variance, np.zeros_like(exact)
    keys = jax.random.split(jax.random.key(0), (_BATCHES, min(-(-_DRAWS // (_BATCHES * experiment.n)), 200)))
    means = np.array(
        [np.mean([_sampled(experiment, key) for key in batch], axis=0, dtype=float) for batch in keys]
    )
    directions = _directions(experiment, means.mean(axis=0))
    means = directions @ means @ directions.T / variance
    return means.mean(axis=0), means.std(axis=0, ddof=1) / _BATCHES**0.5
