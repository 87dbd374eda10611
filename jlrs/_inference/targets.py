"""Quantities to estimate, as functions of the flat parameters. `Predictor` is one too."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._linalg import eps, probe, root, sweep_inverse
from jlrs._model.layout import Layout
from jlrs._model.problem import Predictor
from jlrs._model.solution import Solution

Target = Callable[[Array], Array]


class OfMatrix(eqx.Module):
    """A user's function of M, which is centred over the anchor rows if the model has effects."""

    function: Callable[[Array], Array]
    layout: Layout = eqx.field(static=True)
    anchors: Array | None

    def __call__(self, x: Array) -> Array:
        L, R = self.layout.structure.factors(self.layout.theta(self.layout.centred(x, self.anchors)))
        return jnp.asarray(self.function(L @ R.T), x.dtype)


class LinearTerms(eqx.Module):
    """Coefficients or effects, by their positions in the flat parameters."""

    positions: Array
    layout: Layout = eqx.field(static=True)
    anchors: Array | None

    def __call__(self, x: Array) -> Array:
        return self.layout.centred(x, self.anchors)[self.positions]


class HorizontalChange(eqx.Module):
    """A change in the parameters with its gauge motion removed, then put through the linear `readout`."""

    solution: Solution
    readout: Callable[[Array], Array]

    def __call__(self, v: Array) -> Array:
        problem, x = self.solution.problem, self.solution.estimate.x
        layout = problem.layout
        v = jax.jvp(lambda x: layout.centred(x, problem.anchors), (x,), (v,))[1]
        change, gauge = layout.theta(v), layout.structure.gauge(layout.theta(x))[0]
        # Rows that the data leave free must not take part in fixing the gauge of the others.
        anchor = gauge * jnp.asarray(problem.anchors)[:, None]
        amounts = sweep_inverse(jnp.tensordot(anchor, gauge, ((1, 2), (1, 2)))) @ jnp.tensordot(
            anchor, change, 2
        )
        return self.readout(layout.with_theta(v, change - jnp.tensordot(amounts, gauge, 1)))


def workspace(target: Target) -> int:
    """About how many numbers one evaluation of a target holds."""
    if isinstance(target, Predictor):
        return target.X.workspace()
    return (
        target.layout.structure.shape[0] * target.layout.structure.shape[1]
        if isinstance(target, OfMatrix)
        else 0
    )


def generic_point(solution: Solution) -> Array:
    """The estimate with arbitrary values in the rows that were never measured.

    Those rows are zero in the estimate, where a target can depend on them and still have no gradient.
    """
    layout, x = solution.problem.layout, solution.estimate.x
    theta = layout.theta(x)
    filler = probe(theta.shape, x.dtype) * root(jnp.mean(theta**2))
    return layout.with_theta(x, jnp.where(solution.measured[:, None], theta, filler))


class Spectrum(eqx.Module):
    """M's eigenvalues if it is symmetric and `signed`, else its singular values, largest first."""

    signed: bool = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    anchors: Array | None

    def __call__(self, x: Array) -> Array:
        structure, theta = self.layout.structure, self.layout.theta(self.layout.centred(x, self.anchors))
        floor = eps(x) ** 2 * jnp.sum(theta**2) * jnp.eye(structure.rank, dtype=x.dtype)
        left, right = (jnp.linalg.cholesky(side.T @ side + floor) for side in structure.split(theta))
        core = structure.signed(left.T) @ right
        return jnp.linalg.eigvalsh(core)[::-1] if self.signed else jnp.linalg.svd(core, compute_uv=False)
