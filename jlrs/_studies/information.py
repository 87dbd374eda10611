"""H*: the expected Hessian of one measurement's loss at the truth, in horizontal coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._linalg import eps
from jlrs._model.problem import Information, Predictor
from jlrs._studies.designs import Fixed
from jlrs._studies.experiment import Experiment
from jlrs._tracing import compiled, precise
from jlrs.losses import Gaussian

_DRAWS = 500_000
_BATCHES = 25


def _full(experiment: Experiment, predictor: Predictor, w: Array) -> Array:
    return Information(predictor, experiment.x, w, jnp.zeros((), w.dtype)).matrices()[0]


def _directions(experiment: Experiment, full: np.ndarray) -> np.ndarray:
    """The horizontal basis in flat parameters, with the linear terms profiled out."""
    layout = experiment.layout
    in_factor = np.asarray(layout.penalised(jnp.ones_like(experiment.x))) > 0
    basis, directions = (
        np.reshape(experiment.basis, (len(experiment.basis), -1)),
        np.zeros((len(experiment.basis), layout.size)),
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
    predictor, y = experiment.draw(key)
    return _full(experiment, predictor, experiment.loss.information(predictor(experiment.x), y) / len(y))


def _exact(experiment: Experiment) -> np.ndarray | None:
    loss, structure = experiment.loss, experiment.layout.structure
    if not loss.likelihood:  # its curvature may depend on the outcome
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
    if per_measurement or experiment.layout.size > experiment.basis[0].size:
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
    keys = jax.random.split(jax.random.key(0), (_BATCHES, min(-(-_DRAWS // (_BATCHES * experiment.n)), 200)))
    means = np.array(
        [np.mean([_sampled(experiment, key) for key in batch], axis=0, dtype=float) for batch in keys]
    )
    directions = _directions(experiment, means.mean(axis=0))
    means = directions @ means @ directions.T / variance
    return means.mean(axis=0), means.std(axis=0, ddof=1) / _BATCHES**0.5
