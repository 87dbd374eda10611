"""H*: the expected Hessian of one measurement's loss at the truth, in horizontal coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._model.problem import Information, Predictor
from jlrs._studies.designs import Fixed
from jlrs._studies.experiment import Experiment
from jlrs._tracing import compiled, precise
from jlrs.losses import Gaussian

_DRAWS = 500_000


def _reduced(experiment: Experiment, predictor: Predictor, w: Array) -> Array:
    full = Information(predictor, experiment.x, w, jnp.zeros((), w.dtype)).matrices()[0]
    directions = jax.vmap(lambda e: experiment.layout.with_theta(jnp.zeros_like(experiment.x), e))(
        experiment.basis
    )
    return directions @ full @ directions.T


@compiled()
def _over_support(experiment: Experiment, X: Predictor, mass: Array) -> Array:
    z = X(experiment.x)
    return _reduced(experiment, X, mass.astype(z.dtype) * experiment.loss.information(z, z))


@compiled()
def _sampled(experiment: Experiment, key: Array) -> Array:
    predictor, y = experiment.draw(key)
    return _reduced(experiment, predictor, experiment.loss.information(predictor(experiment.x), y) / len(y))


def _exact(experiment: Experiment) -> np.ndarray | None:
    loss, structure = experiment.loss, experiment.layout.structure
    if not loss.likelihood:  # its curvature may depend on the outcome
        return None
    per_measurement = any(np.ndim(leaf) for leaf in jax.tree.leaves(loss))
    if (support := experiment.design.support()) is not None:
        X, mass = support
        if per_measurement and not isinstance(experiment.design, Fixed):
            return None
        return np.asarray(_over_support(experiment, experiment.predictor(X), mass))
    if per_measurement:
        return None

    def matrix(theta: Array) -> Array:
        L, R = structure.factors(theta)
        return L @ R.T

    def curvature(z: np.ndarray) -> np.ndarray:
        return np.asarray(loss.information(jnp.asarray(z), jnp.asarray(z)))

    M, tangent = jax.linearize(matrix, experiment.layout.theta(experiment.x))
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
    count, total, squares = max(20, min(_DRAWS // experiment.n, 5000)), 0.0, 0.0
    for key in jax.random.split(jax.random.key(0), count):
        draw = np.asarray(_sampled(experiment, key), float) / variance
        total, squares = total + draw, squares + draw**2
    mean = np.asarray(total) / count
    return mean, np.sqrt(np.maximum(squares / count - mean**2, 0) / (count - 1))
