"""The start that `solvers.GradientStart` asks for."""

import jax.numpy as jnp

from jlrs._linalg import probe, ratio, ritz_pairs, root
from jlrs._model.problem import Problem
from jlrs._tracing import compiled
from jlrs._types import Flat
from jlrs.solvers._gradient_start import GradientStart


@compiled()
def gradient_start(problem: Problem, start: GradientStart) -> Flat:
    """The flat parameters of that start."""
    parameters, x = problem.parameters, jnp.zeros(problem.parameters.size, problem.dtype)
    if not parameters.structure.orthogonal:
        raise ValueError('The gradient start is defined only for structure="psd": leave init out.')
    if parameters.rank == 0:
        return x
    z, k = problem.predictor(x), parameters.rank
    gradient = problem.X.adjoint(problem.likelihood.slopes(z))
    block = probe((parameters.structure.height, k + 1), x.dtype)
    values, vectors = ritz_pairs(lambda V: -jnp.add(*gradient(V, V)) / 2, block, 30)
    values = jnp.maximum(values[:k], 1e-3 * jnp.max(jnp.abs(values)))
    U, smoothness = vectors[:, :k] * root(values), start.smoothness
    if smoothness is None:
        smoothness = ratio(
            problem.likelihood.safe_curvatures(z) @ problem.X.apply(U, U) ** 2, values @ values
        )
    return parameters.with_theta(x, (U * ratio(1.0, root(smoothness))).astype(x.dtype))
