"""Bringing slots of the embedding into use: the effects, and then components of the factor."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jlrs._engines.variational.free_energy import Evaluated, Iterate
from jlrs._engines.variational.solution import noise_edge
from jlrs._jax.types import BySide, Count, Embedding, Factor, PerComponent, Scalar
from jlrs._linalg.arithmetic import probe, ratio, root
from jlrs._linalg.blocks import diagonal_triangles, outer_triangles
from jlrs._linalg.krylov import ritz_pairs
from jlrs._model.prior import for_each_row
from jlrs._model.problem import Problem

_KRYLOV_DEPTH = 6  # the sweeps finish the work
_ABOVE_EDGE = 2  # a new component's size over the noise edge's; a smaller one is pruned before it can grow
_SURE = 100  # a new slot's precision over its prior's, so that its partners first take it at its word


def _filled(
    problem: Problem, iterate: Iterate, new: Bool[Array, "sides width"], means: Embedding, variances: BySide
) -> Iterate:
    parameters, prior = problem.parameters, new * ratio(1.0, variances)
    embedding, coefficients = parameters.split(iterate.x)
    kept = iterate.precisions * for_each_row(parameters, outer_triangles(iterate.live))
    return Iterate(
        parameters.join(embedding + means, coefficients),
        kept + for_each_row(parameters, diagonal_triangles(_SURE * prior)),
        jnp.where(new, _SURE * prior, iterate.assumed),
        iterate.live | new,
    )


def with_effects(problem: Problem, at: Evaluated) -> Iterate:
    """The effects, under a prior as wide as the noise: half a Newton step, since rows and columns move at once."""
    parameters = problem.parameters
    k = problem.parameters.rank
    likelihood = problem.with_loss(at.expected.loss).likelihood
    h = likelihood.safe_curvatures(at.z) / at.expected.dispersion
    prior = problem.observations.mean(h)
    guess = -ratio(problem.row_totals(at.expected.slopes), problem.row_totals(h) + prior)
    has = np.array([parameters.row_effects, parameters.column_effects])[: len(at.variances), None]
    new = jnp.asarray(has & (np.arange(parameters.width) >= k))
    means = for_each_row(parameters, new) * guess[:, None] / 2
    return _filled(problem, at.iterate, new, means, jnp.full_like(at.variances, 1 / prior))


def _directions(problem: Problem, at: Evaluated) -> Factor:
    """For each empty component in turn, the next eigenvector of the slopes, scaled by the rows' information."""
    parameters, structure = problem.parameters, problem.parameters.structure
    totals, signs = problem.row_totals(jnp.abs(at.expected.curvatures)), np.array(structure.signs)
    typical = jnp.concatenate(
        [
            jnp.full_like(totals[side], jnp.mean(totals[side], where=totals[side] > 0))
            for side in structure.sides
        ]
    )
    scale = (totals > 0)[:, None] * ratio(1.0, root(totals + typical))[:, None]
    residual = problem.X.adjoint(at.expected.slopes)

    def operator(V: Factor) -> Factor:
        return -scale * structure.join(*residual(*structure.split(scale * V)))

    start = probe((structure.height, min(parameters.rank + 1, structure.height)), problem.dtype)
    vectors = ritz_pairs(operator, start, _KRYLOV_DEPTH)[1]
    turn = jnp.sum(structure.precedes & ~at.iterate.live[0, : parameters.rank], axis=1)
    return scale * vectors[:, jnp.where(signs > 0, turn, -1 - turn)]


def with_components(problem: Problem, at: Evaluated, count: Count) -> Iterate:
    """With up to `count` more components of each sign."""
    parameters, structure, k = problem.parameters, problem.parameters.structure, problem.parameters.rank
    g, h, empty = at.expected.slopes, jnp.abs(at.expected.curvatures), ~at.iterate.live[0, :k]
    measured, V = problem.measured[:, None], _directions(problem, at)
    V = jnp.vstack(
        [
            V[side] * ratio(1.0, root(jnp.mean(V[side] ** 2, 0, where=measured[side])))
            for side in structure.sides
        ]
    )
    V = jnp.clip(V, -3, 3) * (empty & (jnp.sum(structure.precedes & empty, axis=1) < count))

    L, R = structure.factors(V)
    slope = jnp.sum(L * problem.X.adjoint(g)(L, R)[0], axis=0)
    curvature = jnp.sum(L**2 * problem.X.adjoint(h)(L**2, R**2)[0], axis=0)
    sizes: PerComponent = jnp.maximum(ratio(-slope, curvature), _ABOVE_EDGE * root(noise_edge(problem, h)))
    change = problem.X.apply(L * sizes, R)
    losses = problem.with_loss(at.expected.loss).likelihood.losses

    def overshoots(t: Scalar) -> Array:  # as an exponential can, far beyond its quadratic model
        rise = jnp.sum(losses(at.z + t * change) - losses(at.z)) / at.expected.dispersion
        return ~(rise <= t * jnp.abs(g) @ jnp.abs(change) + t**2 * h @ change**2) & (t > 1e-3)

    sizes *= lax.while_loop(overshoots, lambda t: t / 2, jnp.ones((), problem.dtype))
    effects = (0, parameters.width - k)
    new = jnp.broadcast_to(jnp.pad(curvature > 0, effects), at.variances.shape)
    means = jnp.pad(V * root(sizes) * (curvature > 0), ((0, 0), effects))
    return _filled(problem, at.iterate, new, means, jnp.pad(sizes, effects) * jnp.ones_like(at.variances))
