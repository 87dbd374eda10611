"""Values read off an estimate, with the derivatives that the data determine and NaN for the rest."""

import operator
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._inference.ambiguity import components, sign_free
from jlrs._inference.parts import InParts, joined
from jlrs._inference.targets import LinearTerms, OfMatrix, Target, generic_point
from jlrs._jax.derivatives import constant, implicit, with_derivatives_of, without_derivative, zeros_from
from jlrs._jax.programs import compiled, compiled_quickly
from jlrs._jax.tracing import as_pytree, concrete, precise
from jlrs._jax.types import Factor, Flat, RowMask
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._model.parameters import Parameters
from jlrs._model.sensitivity import Sensitivity
from jlrs._model.solution import Solution
from jlrs.losses import Loss
from jlrs.manifold._structures import Structure

T = TypeVar("T")
_ORDER = 6  # of the series that follows the gauge, and so the highest derivative of the factor that is exact

_NEIGHBOURS = 100  # their mean curvature is within about a tenth of its expectation


@compiled()
def _missing(x: Flat, solution: Solution, target: Target) -> Array:
    at = solution.estimate.x if isinstance(target, CanonicalFactor) else generic_point(solution)
    value, linear = jax.linearize(target, at)
    free = Sensitivity(solution.problem, solution.estimate.x).undetermined(linear)
    if (parts := components(solution)) is not None:
        free |= sign_free(solution, parts, target).reshape(free.shape)
    return without_derivative(zeros_from(x, value), free)


def determined(solution: Solution, target: Target, value: Array) -> Array:
    """The value of a target, or an elementwise function of it, with no derivative where the data leave it free."""
    x = solution.estimate.x
    if concrete(x) or not solution.is_minimiser:
        return value
    return value + with_derivatives_of(_missing, jnp.zeros_like(value), x, *constant((solution, target)))


def _nowhere(x: Flat, tree: T) -> T:
    return jax.tree.map(lambda leaf: without_derivative(zeros_from(x, leaf), True), tree)


def of_the_iterations(x: Flat, tree: T) -> T:
    """Arrays that describe the way to x, and so have no derivative if x has one."""
    if concrete(x):
        return tree
    zeros = jax.tree.map(jnp.zeros_like, tree)
    return jax.tree.map(jnp.add, tree, with_derivatives_of(_nowhere, zeros, x, zeros))


def _kept_canonical(structure: Structure, theta: Factor) -> Factor:
    """A canonical factor, moved along the gauge as it changes so that it stays canonical.

    A rotation must keep its two columns orthogonal, and any other motion must leave the norm least. Where two
    columns tie, no rotation is singled out, and none is added.
    """
    at = constant(theta)
    motions, rotations = structure.gauge(at)
    order = jnp.where(rotations[:, None, None], jnp.arange(structure.rank, dtype=at.dtype), 1)

    def moved(amounts: Array) -> Factor:
        def nest(power: int, total: Factor) -> Factor:
            return theta + jnp.tensordot(amounts, structure.gauge(total)[0], 1) / (_ORDER - power)

        return jax.lax.fori_loop(0, _ORDER, nest, theta)

    def slopes(factor: Factor) -> Array:
        return jnp.sum(structure.gauge(factor)[0] * order * factor, axis=(1, 2))

    # At a canonical factor each motion changes its own condition alone.
    bends = jnp.diagonal(jax.vmap(lambda motion: jax.jvp(slopes, (at,), (motion,))[1])(motions))
    held = jnp.abs(bends) <= eps(at) ** 0.25 * jnp.sum(motions**2, axis=(1, 2))
    amounts = implicit(
        lambda amounts: jnp.where(held, amounts, slopes(moved(amounts))),
        jnp.zeros_like(bends),
        lambda b: b / jnp.where(held, 1, bends),
    )
    return moved(amounts)


class CanonicalFactor(eqx.Module):
    """The factor of an estimate, as a function of the parameters near it."""

    centring: RowMask | None
    parameters: Parameters = eqx.field(static=True)
    isotropic: bool = eqx.field(static=True)

    def __call__(self, x: Flat) -> Factor:
        structure = self.parameters.structure
        theta = structure.constrain(self.parameters.theta(self.parameters.centred(x, self.centring)))
        if self.isotropic and structure.gauge_size(structure.rank):
            theta = _kept_canonical(structure, theta)
        return structure.oriented(theta)


def factor(solution: Solution) -> Factor:
    """`Fit.factor`."""
    problem, x = solution.problem, solution.estimate.x
    theta, natural = problem.parameters.theta(x), problem.parameters.structure.natural
    if concrete(x) or not solution.is_minimiser:
        return natural(theta)
    target = CanonicalFactor(problem.centring, problem.parameters, problem.penalty.isotropic)
    return natural(determined(solution, target, with_derivatives_of(operator.call, theta, target, x)))


def linear_terms(solution: Solution, positions: np.ndarray) -> Array:
    """The coefficients or effects at some positions of the flat parameters."""
    if concrete(values := solution.uncentred[positions]):
        return values
    return determined(
        solution,
        LinearTerms(
            positions, solution.parameters, solution.problem.centring, solution.problem.predictor.origin
        ),
        values,
    )


@precise
def matrix(solution: Solution) -> Array:
    """`Fit.matrix`."""
    parameters = solution.parameters
    if concrete(M := parameters.structure.matrix(parameters.theta(solution.estimate.x))):
        return M
    function = InParts(as_pytree(jnp.asarray)) if jnp.iscomplexobj(M) else as_pytree(jnp.asarray)
    target = OfMatrix(function, parameters, solution.problem.centring)
    return joined(target, determined(solution, target, function(M)))


@compiled_quickly()
def _information_of_neighbours(solution: Solution) -> Array:
    """Each measurement's expected information, for a loss that gives only the observed one.

    The outcomes with the nearest fitted values stand in for draws. That is exact if the curvature is free of y.
    """
    observations, z = solution.problem.observations, solution.estimate.z
    used = observations.used() > 0
    order, count = jnp.argsort(jnp.where(used, z, jnp.inf)), jnp.sum(used)
    first = jnp.clip(jnp.argsort(order) - _NEIGHBOURS // 2, 0, jnp.maximum(count - _NEIGHBOURS, 0))

    def add(step: Array, total: Array) -> Array:
        return total + solution.loss.information(z, observations.y[order[(first + step) % count]])

    return observations.weigh(
        jax.lax.fori_loop(0, _NEIGHBOURS, add, jnp.zeros_like(z)) / _NEIGHBOURS, finite=False
    )


@compiled_quickly()
def residuals(solution: Solution) -> Array:
    """`Fit.residuals`. A residual's scale must not depend on its own outcome, or its mean would not be 0."""
    loss, observations, slopes = solution.loss, solution.problem.observations, solution.slopes()
    if loss._has_noise:
        own = observations.precisions() * solution.noise_at(solution.problem.X)
    elif type(loss).information is Loss.information:
        own = _information_of_neighbours(solution)
    else:
        own = solution.information_weights()
    variances = own * (solution.dispersion if loss.likelihood else observations.mean(ratio(slopes**2, own)))
    values = jnp.where(variances > 0, -ratio(slopes, root(variances)), jnp.nan)
    return joined(solution.problem.predictor, values)


def outcomes(solution: Solution) -> Array:
    """`Fit.y`."""
    return joined(solution.problem.predictor, solution.problem.observations.y)
