"""New rows, given everything else."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from jaxtyping import Array, Float

from jlrs._engines.sampler import moves
from jlrs._engines.sampler.factored import Factored, Vectors
from jlrs._engines.sampler.model import Model, Side, State
from jlrs._engines.sampler.moves import PerMember, Phase
from jlrs._engines.sampler.variates import Variates
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import when
from jlrs._jax.programs import LARGE
from jlrs._jax.types import PerMeasurement, Triangles
from jlrs._linalg.blocks import diagonal_triangles, outer_triangles

Moved: TypeAlias = tuple[State, Callable[[], PerMeasurement]]  # with its old z, and what gives the new one

_RELAXATION = 1.3
_BEST_KNOWN = 2e4  # a precision over the prior's


def _partners(model: Model, rows: Float[Array, "others width"]) -> Float[Array, "others width"]:
    """The slope of an entry's z in one side's row, before the scales, from the other side's."""
    is_effect = np.arange(rows.shape[1]) >= model.parameters.rank
    signs = np.ones(len(is_effect), rows.dtype)
    signs[~is_effect] = model.parameters.structure.signs
    return xp.where(is_effect, 1, rows * signs)


def _precision(information: Triangles, own: Side) -> Factored:
    """Of the rows, with their prior's."""
    prior = diagonal_triangles(xp.ones(own.rows.shape[1], information.dtype))[:, None]
    return Factored.of(prior * own.weights.values.astype(information.dtype) + information.T)


def _information(model: Model, state: State, side: int, partners: Array) -> Triangles:
    """The host sums in float64, or a large one in float32 if that does not lose the prior beside it."""
    for dtype in ([np.float32] * (len(state.z) >= LARGE) + [np.float64]) if on_host() else [partners.dtype]:
        found = model.X._sums(side, state.curvatures.astype(dtype), outer_triangles(partners.astype(dtype)))
        if on_host() and found.max() < _BEST_KNOWN:
            break
    return found


def _moved(model: Model, state: State, side: int, means: Array, change: Vectors, normals: Vectors) -> Array:
    """A row with no data is drawn from its prior afresh, so the priors can be updated without it.

    Its unknown features add what they explain of other rows.
    """
    own = state.sides[side]
    unknown = model.features[side].unknown.astype(means.dtype) @ own.slopes**2
    fresh = means + normals.T * xp.sqrt(1 / own.weights.values[:, None] + unknown)
    return xp.where(model.measured[side][:, None] > 0, own.rows + change.T, fresh)


def update_side(model: Model, state: State, side: int, phase: Phase, variates: Variates) -> Moved:
    """In a rectangular matrix, one side's rows are independent given the other's."""
    own, X, means = state.sides[side], model.X, model.prior_means(state, side)
    partners = _partners(model, state.sides[1 - side].rows) * state.scales[model.slots(side)]
    precision = _precision(_information(model, state, side, partners), own)
    pull = own.weights.values * (own.rows - means).T
    before, slopes = model.present(state)
    gradient, normals, steps = (
        X._sums(side, slopes, partners).T + pull,
        variates.normal(*pull.shape),
        own.steps,
    )

    def z_after(change: Vectors) -> PerMeasurement:
        return state.z + X.apply(*((partners, change.T) if side else (change.T, partners)))

    def slope(change: Vectors) -> tuple[PerMember, Vectors]:
        (after, slopes), tug = model.energies(state, z_after(change)), own.weights.values * change
        rise = model.totals(side, after - before) + (change * (pull + tug / 2)).sum(0)
        return rise, X._sums(side, slopes, partners).T + pull + tug

    if model.quadratic:
        change = moves.gibbs(precision, gradient, normals, _RELAXATION)
    else:
        change, steps = moves.metropolis_newton(precision, gradient, normals, slope, steps, phase, variates)
    moved = state.with_side(side, rows=_moved(model, state, side, means, change, normals), steps=steps)
    return moved, lambda: z_after(change)


def update_together(model: Model, state: State, side: int, phase: Phase, variates: Variates) -> Moved:
    """In a symmetric matrix every row is another's partner, so all follow one Hamiltonian path."""
    (own,), X, means, k = state.sides, model.X, model.prior_means(state, 0), model.parameters.rank
    scales, pull = state.scales, own.weights.values * (own.rows - means).T

    def learn(masses: Array) -> Array:
        w = (1 + (X.rows == X.cols).astype(pull.dtype)) * state.dispersion * state.curvatures
        return moves.running_mean(
            masses, model.sums(0, w, outer_triangles(_partners(model, own.rows))), phase
        )

    masses = when(phase.tuning, learn, xp.asarray(state.tuning.masses))
    precision = _precision(masses * (outer_triangles(scales) / state.dispersion), own)

    def entries(rows: Array, partners: Array) -> PerMeasurement:
        """The partner's own effect is one more product."""
        return X.apply(xp.hstack([rows, partners[:, k:]]), xp.hstack([partners, rows[:, k:]]))

    partners, (before, slopes) = _partners(model, own.rows) * scales, model.energies(state, state.z)
    rest, gradient = state.z - entries(own.rows, partners), model.sums(0, slopes, partners).T + pull

    def slope(change: Vectors) -> tuple[PerMember, Vectors]:
        partners, tug = _partners(model, rows := own.rows + change.T) * scales, own.weights.values * change
        after, slopes = model.energies(state, rest + entries(rows, partners))
        return (after - before).sum() + (change * (pull + tug / 2)).sum(), model.sums(
            0, slopes, partners
        ).T + pull + tug

    normals = variates.normal(*pull.shape)
    change, step = moves.hamiltonian(precision, gradient, normals, slope, own.steps, phase, variates)
    moved = state.with_side(
        side, rows=(rows := _moved(model, state, side, means, change, normals)), steps=step
    )
    moved = moved._replace(tuning=state.tuning._replace(masses=masses))
    return moved, lambda: rest + entries(rows, _partners(model, rows) * scales)
