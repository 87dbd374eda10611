"""The start of Bhojanapalli, Kyrillidis and Sanghavi, which Zhou, Cao and Gu print as Algorithm 3."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._linalg import probe, ratio, ritz_pairs, root
from jlrs._model.problem import Problem
from jlrs._tracing import compiled
from jlrs.solvers._tuning import positive


class GradientStart(eqx.Module):
    """An `init` for "psd": one projected gradient step from M = 0. `init="gradient"` is the default one.

    Eigenvalues that are not positive are raised to a thousandth of the largest, to keep the rank.

    Args:
        smoothness: L, for the summed loss as a function of M; the step is 1 / L. By default it is the
            loss's curvature along the step.
    """

    smoothness: Any

    def __init__(self, smoothness: Any = None) -> None:
        self.smoothness = positive("smoothness", smoothness)


@compiled()
def gradient_start(problem: Problem, start: GradientStart) -> Array:
    """The flat parameters of that start."""
    layout, x = problem.layout, jnp.zeros(problem.layout.size, problem.y.dtype)
    if not layout.structure.orthogonal:
        raise ValueError('The gradient start is defined only for structure="psd": leave init out.')
    z, k = problem.predictor(x), layout.rank
    gradient = problem.X.adjoint(problem.slope(z))
    block = probe((layout.structure.height, k + 1), x.dtype)
    values, vectors = ritz_pairs(lambda V: -jnp.add(*gradient(V, V)) / 2, block, 30)
    values = jnp.maximum(values[:k], 1e-3 * jnp.max(jnp.abs(values)))
    U, smoothness = vectors[:, :k] * root(values), start.smoothness
    if smoothness is None:
        smoothness = ratio(problem.safe_curvature(z) @ problem.X.apply(U, U) ** 2, values @ values)
    return layout.with_theta(x, (U * ratio(1.0, root(smoothness))).astype(x.dtype))
