"""Quantities to estimate, as functions of the flat parameters. `Predictor` is one too."""

from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jlrs._inference.contrast import Combination
from jlrs._jax.derivatives import Linear
from jlrs._jax.host import on_host, xp
from jlrs._jax.types import AnyArray, Flag, Flat, Operator, RowMask
from jlrs._linalg.arithmetic import eps, probe, root
from jlrs._linalg.blocks import sweep_inverse
from jlrs._measurements import Entries
from jlrs._model.parameters import Parameters
from jlrs._model.preconditioner import HIGHEST_RANK
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution
from jlrs.manifold._geometry import adjoint
from jlrs.manifold._names import STRUCTURES

Target: TypeAlias = Callable[[Flat], Array]


class OfMatrix(eqx.Module):
    """A user's function of M, which is centred over the given rows if the model has effects."""

    function: Callable[[Array], Array]
    parameters: Parameters = eqx.field(static=True)
    centring: RowMask | None
    valid: Flag | None = None  # whether its indices are in range, if they could not be refused

    def matrix(self, x: Flat) -> Array:
        return self.parameters.structure.matrix(
            self.parameters.theta(self.parameters.centred(x, self.centring))
        )

    def __call__(self, x: Flat) -> Array:
        return xp.asarray(self.function(self.matrix(x)), x.dtype)


class LinearTerms(eqx.Module):
    """Coefficients or effects, by their positions in the flat parameters."""

    positions: AnyArray
    parameters: Parameters = eqx.field(static=True)
    centring: RowMask | None
    origin: Array | None = None  # of the covariates

    def __call__(self, x: Flat) -> Array:
        return self.parameters.uncentred(self.parameters.centred(x, self.centring), self.origin)[
            self.positions
        ]


class HorizontalChange(eqx.Module):
    """A change in the parameters with its gauge motion removed, then put through the linear `readout`."""

    solution: Solution
    readout: Callable[[Array], Array]

    def __call__(self, v: Flat) -> Array:
        problem, x = self.solution.problem, self.solution.estimate.x
        parameters = problem.parameters
        v = jax.jvp(lambda x: parameters.centred(x, problem.centring), (x,), (v,))[1]
        structure, theta, change = parameters.structure, parameters.theta(x), parameters.theta(v)
        # Rows that the data leave free must not take part in fixing the gauge of the others.
        anchors = xp.asarray(problem.anchors)[:, None]
        # Too many directions to form.
        if structure.rank > HIGHEST_RANK and type(structure) in STRUCTURES.values():
            motion = structure.vertical(theta, theta * anchors, change)
        else:
            anchor = (gauge := structure.gauge(theta)[0]) * anchors
            inverse = sweep_inverse(xp.tensordot(anchor, gauge, ((1, 2), (1, 2))))
            motion = xp.tensordot(inverse @ xp.tensordot(anchor, change, 2), gauge, 1)
        # A penalty that tells the components apart has fixed the gauge already.
        return self.readout(parameters.with_theta(v, change - motion * problem.invariances.rotations))


def linearised(target: Target, x: Flat, shape: tuple[int, ...] = (-1,)) -> Operator:
    """The target's derivative at x, with its values in the given shape."""
    if on_host() and isinstance(target, Predictor):
        return Linear(lambda v: target.change(x, v).reshape(shape), lambda c: target.transpose(x, c.ravel()))
    return jax.linearize(lambda x: target(x).reshape(shape), x)[1]


def is_entries(target: Target) -> bool:
    return isinstance(target, Predictor) and isinstance(target.X, Entries)


def workspace(target: Target) -> int:
    """About how many numbers one evaluation of a target holds."""
    if isinstance(target, Combination):
        return workspace(target.predictor)
    if isinstance(target, Predictor):
        return target.X.workspace()
    return (
        target.parameters.structure.shape[0] * target.parameters.structure.shape[1]
        if isinstance(target, OfMatrix)
        else 0
    )


def generic_point(solution: Solution) -> Flat:
    """The estimate with arbitrary values in the rows that were never measured.

    Those rows are zero in the estimate, where a target can depend on them and still have no gradient.
    """
    parameters, x = solution.problem.parameters, solution.estimate.x
    theta = parameters.theta(x)
    filler = probe(theta.shape, x.dtype) * root(xp.sum(theta**2) / max(theta.size, 1))
    return parameters.with_theta(x, xp.where(solution.problem.measured[:, None], theta, filler))


class Spectrum(eqx.Module):
    """M's eigenvalues if it is symmetric and `signed`, else its singular values, largest first."""

    signed: bool = eqx.field(static=True)
    parameters: Parameters = eqx.field(static=True)
    centring: RowMask | None

    def __call__(self, x: Flat) -> Array:
        structure = self.parameters.structure
        theta = self.parameters.theta(self.parameters.centred(x, self.centring))
        least = xp.maximum(eps(x) ** 2 * xp.sum(theta**2), jnp.finfo(x.dtype).tiny)
        floor = least * xp.eye(structure.rank, dtype=x.dtype)
        sides = structure.split(structure.natural(structure.constrain(theta)))
        left, right = (xp.linalg.cholesky(adjoint(side) @ side + floor) for side in sides)
        core = structure.signed(adjoint(left)) @ right
        return xp.linalg.eigvalsh(core)[::-1] if self.signed else xp.linalg.svd(core, compute_uv=False)

    def tied(self, x: Flat) -> Bool[Array, " rank"]:
        """Which values equal another, to the accuracy of a fit. They have no derivative."""
        values = self(x)
        return xp.sum(xp.abs(values[:, None] - values) <= eps(x) ** 0.5 * xp.abs(values), axis=0) > 1
