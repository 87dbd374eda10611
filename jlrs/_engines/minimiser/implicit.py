"""A solution as a differentiable function of its problem, whatever solver and start found it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jlrs._jax.derivatives import constant, with_derivatives_of, without_derivative, without_derivative_in
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import concrete, replace
from jlrs._jax.types import Flag, Flat, PerMeasurement
from jlrs._linalg.arithmetic import resolution
from jlrs._model.problem import Problem
from jlrs._model.sensitivity import Sensitivity
from jlrs._model.solution import Estimate, Solution
from jlrs.losses import Loss

_MOST_REFITTED = 64  # parameters of the loss, each of which costs a solve
_FIELDS = ("x", "z", "value", "df", "score_ratio")


@compiled()
def _at_zero_weights(weights: PerMeasurement, solution: Solution) -> PerMeasurement:
    """A measurement that would be the first to fix a free direction is fitted exactly, and moves nothing else."""
    problem, x = solution.problem, solution.estimate.x
    free = Sensitivity(problem, x).undetermined(lambda v: problem.predictor.change(x, v))
    return jnp.where(free & (weights == 0), 0, weights)


@compiled()
def _at_zero_ridge(strength: Array, solution: Solution) -> Array:
    """The least ridge would move the estimate by a finite step, along any free direction that shortens it."""
    x, parameters = solution.estimate.x, solution.parameters
    free = Sensitivity(solution.problem, x).undetermined(lambda v: parameters.theta(x) * parameters.theta(v))
    return without_derivative_in(strength, jnp.any(free))


def _as_fitted(given: Problem, solution: Solution) -> Problem:
    """The problem as it was fitted, made of the arrays that were given."""
    fitted, weights = solution.problem, given.observations.weights
    if weights is not None:  # those of separated rows are zero, whatever was given
        weights = jnp.where(fitted.observations.precisions() == weights, weights, 0)
        weights = with_derivatives_of(_at_zero_weights, weights, weights, solution)
    observations = replace(
        given.observations, weights=fitted.observations.weights if weights is None else weights
    )
    penalty = jax.tree.map(
        lambda leaf: with_derivatives_of(_at_zero_ridge, leaf, leaf, solution), given.penalty
    )
    return replace(given.with_observations(observations), penalty=penalty, counts=fitted.counts)


def _refitted(
    problem: Problem, solution: Solution, minimiser: Callable[[Problem], Flat]
) -> tuple[Loss, Flag]:
    """The loss as the fixed point of its `refit`, and whether the fit had reached one."""
    estimate, (given, tree) = solution.estimate, jax.tree.flatten(problem.likelihood.loss)
    refitted = problem.likelihood.refitted(estimate.z, estimate.df, estimate.df)[0]
    own = [i for i, leaf in enumerate(jax.tree.leaves(refitted)) if leaf is not given[i]]
    found, unravel = ravel_pytree({i: jax.tree.leaves(solution.loss)[i] for i in own})
    if len(found) > _MOST_REFITTED:
        raise ValueError(
            f"JAX cannot differentiate a fit whose loss estimates {len(found)} parameters: fix them."
        )

    def loss_at(values: Array) -> Loss:
        return jax.tree.unflatten(tree, [unravel(values).get(i, leaf) for i, leaf in enumerate(given)])

    def step(current: Problem, x: Flat, values: Array) -> Array:
        z = current.predictor(x)
        loss = current.likelihood.refitted(
            z, current.residual_df(x, z, estimate.effective_rank), estimate.df
        )[0]
        return ravel_pytree({i: jax.tree.leaves(loss)[i] for i in own})[0] - values

    def residual(values: Array) -> Array:
        current = problem.with_loss(loss_at(values))
        return step(current, minimiser(current), values)

    def tangent_solve(linear: Callable[[Array], Array], b: Array) -> Array:
        return jnp.linalg.inv(jax.jacfwd(linear)(found)) @ b

    left = step(solution.problem, estimate.x, found)
    settled = jnp.all(jnp.abs(left) <= resolution(found.dtype) ** 0.5 * jnp.abs(found))
    return loss_at(lax.custom_root(residual, found, lambda _, at: at, tangent_solve)), settled


@compiled()
def _following(problem: Problem, solution: Solution) -> tuple[dict[str, Array], Loss]:
    """The estimate's numbers and the loss. They have no derivative unless the fit is a regular minimiser."""
    estimate, parameters, loss = solution.estimate, problem.parameters, problem.likelihood.loss
    minimiser = Sensitivity(solution.problem, estimate.x).minimiser
    # Without a penalty, the least change in the data gives an empty component a direction of its own.
    regular = solution.converged & (
        (estimate.effective_rank == parameters.rank) | ~problem.invariances.factor
    )
    if problem.likelihood.adaptive:
        loss, settled = _refitted(problem, solution, minimiser)
        problem, regular = problem.with_loss(loss), regular & settled
    x = parameters.centred(minimiser(problem), solution.problem.centring)
    x = without_derivative(
        parameters.with_theta(x, parameters.structure.constrain(parameters.theta(x))), ~regular
    )
    point = problem.evaluate(x)
    df = problem.residual_df(x, point.z, estimate.effective_rank)
    if (weights := problem.observations.weights) is not None:  # the count of measurements jumps at a zero
        weights = without_derivative_in(weights, weights == 0)
        problem = problem.with_observations(replace(problem.observations, weights=weights))
    values = (x, point.z, point.value, df, problem.likelihood.score_ratio(point.z, df))
    return dict(zip(_FIELDS, values, strict=True)), loss


def differentiable(given: Problem, solution: Solution) -> Solution:
    """The solution of `constant(given)`, with its derivatives in the arrays of `given`."""
    if concrete(given):
        return solution
    problem, estimate = _as_fitted(given, solution := constant(solution)), solution.estimate
    values = {name: getattr(estimate, name) for name in _FIELDS}
    values, loss = with_derivatives_of(_following, (values, solution.loss), problem, solution)
    moving: Estimate = replace(estimate, **values)
    return Solution(problem.with_loss(loss) if problem.likelihood.adaptive else problem, moving)
