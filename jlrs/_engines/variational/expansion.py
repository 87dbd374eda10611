"""Changes of coordinates that leave the distribution of z alone and suit the priors better, and pruning.

Sweeps move slowly along these directions, since the data pin the rows to each other and only the priors pull.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jlrs._engines.variational.free_energy import Iterate
from jlrs._engines.variational.mean_field import MeanField
from jlrs._engines.variational.variances import bounded, side_sizes
from jlrs._jax.types import Flag, PerMeasurement, Scalar
from jlrs._linalg.arithmetic import ratio
from jlrs._linalg.blocks import congruent, from_triangles, sweep_inverse
from jlrs._linalg.lapack import cholesky
from jlrs._model.parameters import Parameters
from jlrs._model.prior import for_each_row, for_each_side
from jlrs._model.problem import Problem

# Of a component's second moment, the share in its means. At the noise edge it is a half, and beyond it collapses.
_LEAST_SHARE = 0.03


class Expansion(NamedTuple):
    """On each side, a row w of the embedding becomes `(w + shift) @ forward`."""

    shift: Float[Array, "sides width"]
    forward: Float[Array, "sides width width"]
    backward: Float[Array, "sides width width"]  # its inverse, on the slots that stay in use
    live: Bool[Array, "sides width"]

    def __call__(self, problem: Problem, iterate: Iterate) -> Iterate:
        parameters = problem.parameters
        embedding, coefficients = parameters.split(iterate.x)
        means, precisions = [], []
        for side, shift, forward, backward in zip(parameters.structure.sides, *self[:3], strict=True):
            means.append((embedding[side] + shift) @ forward)
            precisions.append(congruent(iterate.precisions[side], backward))
        assumed = jnp.einsum("sab,sb->sa", self.backward**2, iterate.assumed)
        x = parameters.join(jnp.concatenate(means) * problem.measured[:, None], coefficients)
        return Iterate(x, jnp.concatenate(precisions), assumed, self.live)


def _rotation(parameters: Parameters, moments: Array, live: Array) -> tuple[Array, Array, Array]:
    """The maps of the factor that make its second moments diagonal and alike on both sides, their inverses,
    and which components are then in use."""
    k, structure = parameters.rank, parameters.structure
    padded = moments + jnp.diag(~live)
    roots = jnp.stack([cholesky(each).T * live for each in padded])
    small = dataclasses.replace(structure, shape=(k, k))
    canonical, strengths = small.canonical(roots.reshape(-1, k))
    alike = np.equal.outer(structure.signs, structure.signs)
    live = (structure.precedes.sum(1) < jnp.sum(alike & live, axis=1)) & (strengths > 0)
    forward = sweep_inverse(padded) @ roots.mT @ canonical.reshape(-1, k, k) * live
    return forward, structure.signed(structure.signed(forward[::-1]).mT), live


def expansion(
    problem: Problem,
    q: MeanField,
    h: PerMeasurement,
    slots: Bool[Array, "sides width"],
    step: Scalar,
    prune: Flag,
) -> Expansion:
    """The rotation that suits q best, this share of the best translation, and any pruning."""
    parameters = problem.parameters
    k, structure, sizes = parameters.rank, parameters.structure, side_sizes(problem)
    identity = jnp.broadcast_to(
        jnp.eye(parameters.width, dtype=problem.dtype), (len(sizes), *[parameters.width] * 2)
    )
    shift, forward, backward = jnp.zeros(slots.shape, problem.dtype), identity, identity
    if k == 0:
        return Expansion(shift, forward, backward, slots)
    # Sums over each side, plain and by the rows' information: a component that is clear in a few rows must stay.
    information = problem.row_totals(jnp.abs(h))
    member = for_each_row(parameters, jnp.eye(len(sizes), dtype=bool)).T
    weights = jnp.stack([member, member * information])
    spreads, squares = from_triangles(weights @ q.triangles), (weights[:, :, None] * q.means.T) @ q.means
    moments = spreads[0] + squares[0]
    sums = jnp.diagonal(moments, axis1=1, axis2=2)
    variances = bounded(problem, sums / sizes)

    # One side's factor moves by c, and the other side's effects take up the change in z.
    if parameters.effects:
        own, other = ratio(1.0, variances[:, :k]), ratio(1.0, variances[::-1, k:])
        pull = other * structure.signed(moments[::-1, k, :k]) - own * for_each_side(
            parameters, q.means[:, :k]
        )
        c = step * ratio(pull, own * sizes + other * sums[::-1, :k]) * (other > 0)
        undo = structure.signed(c[::-1])
        shift = jnp.hstack([c, jnp.sum(c * undo, axis=1, keepdims=True) / 2])
        forward, backward = forward.at[:, :k, k].set(-undo), backward.at[:, :k, k].set(undo)

    turn, back, live = _rotation(parameters, moments[:, :k, :k], slots[0, :k])
    unsure, sure = (jnp.sum(turn * (each[1, :, :k, :k] @ turn), axis=1) for each in (spreads, squares))
    live &= ~prune | jnp.any(sure > _LEAST_SHARE * (sure + unsure), axis=0)
    forward = forward @ identity.at[:, :k, :k].set(turn * live)
    backward = identity.at[:, :k, :k].set(back * live[:, None]) @ backward
    return Expansion(shift, forward, backward, slots.at[:, :k].set(live))
