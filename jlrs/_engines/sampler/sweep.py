"""One sweep of the sampler, and the draw that is kept of its state."""

import numpy as np
from jaxtyping import Array, UInt32

from jlrs._engines.sampler import factors, moves, noise, priors, rows, terms
from jlrs._engines.sampler.model import Model, State, safe_curvatures
from jlrs._engines.sampler.moves import Phase
from jlrs._engines.sampler.variates import TRIES, Variates
from jlrs._jax.host import on_host, xp
from jlrs._jax.loops import when
from jlrs._jax.programs import LARGE
from jlrs._jax.types import Count, PerRow
from jlrs._linalg.arithmetic import ratio
from jlrs._model.features import MOST_BUILT_IN
from jlrs._model.posterior import Draws
from jlrs._model.problem import Problem

_SELDOM = 5  # sweeps


def variates_for(problem: Problem, features: int, seed: UInt32[Array, " 2"], number: Count) -> Variates:
    """As many as a sweep can use, if the user gave so many features."""
    parameters, loss = problem.parameters, problem.likelihood.loss
    height, width, slopes = parameters.structure.height, parameters.width, features + 2 * MOST_BUILT_IN
    gammas = TRIES * (
        height * (problem.likelihood._quadratic + loss.estimates_dispersion) + slopes + 3 * width + 4
    )
    normals = (height + slopes + 1) * width + height * (features > 0) + parameters.covariates + 5
    uniforms = height * (not problem.likelihood._quadratic) + features + 4 * (width + len(factors.SHAPES) + 1)
    return Variates(seed, number, gammas + normals, gammas + uniforms, problem.dtype)


def sweep(model: Model, state: State, phase: Phase, number: Count, variates: Variates) -> State:
    parameters, sides = model.parameters, range(len(state.sides))
    # Among many entries the scales' move is the dearest and matters least, so the host makes it seldom.
    scaling = not (on_host() and len(state.z) >= LARGE and number % _SELDOM != 1)
    if parameters.rank:
        state = when(phase.searching, lambda state: priors.along_principal_axes(model, state), state)
        state = priors.update_spreads(model, state, phase, variates)
    for side in sides if parameters.width else ():
        state = priors.update_gaps(model, priors.update_prior(model, state, side, variates), side, variates)
    for side in sides if parameters.width else ():
        update = rows.update_together if model.symmetric else rows.update_side
        state, z = update(model, state, side, phase, variates)
        if not (scaling and side == sides[-1]):  # that move finds z anew
            state = state._replace(z=z())
    state = (terms.update_scales if scaling else terms.update_level)(model, state, phase, variates)
    if parameters.covariates:
        state = terms.update_coefficients(model, state, phase, variates)
    state = noise.update_noise(model, state, variates)

    def learn(curvatures: Array) -> Array:
        return moves.running_mean(curvatures, safe_curvatures(model.likelihood(state), state.z), phase)

    if state.tuning.curvatures is not None:
        state = state._replace(
            tuning=state.tuning._replace(curvatures=when(phase.tuning, learn, state.tuning.curvatures))
        )
    return model.with_curvatures(state)


def relative_noise(model: Model, state: State) -> PerRow:
    """Each row's noise variance over the mean on its side."""
    found = []
    for measured, own in zip(model.measured, state.sides, strict=True):
        variances = 1 / own.noise.values
        found.append(xp.where(measured > 0, ratio(variances * measured.sum(), measured @ variances), 1))
    return xp.concatenate(found)


def draw_of(model: Model, state: State) -> Draws:
    """In natural units. Effects take over the other side's mean factor, and the level their own constant."""
    parameters, k, signed = model.parameters, model.parameters.rank, model.parameters.structure.signed
    scales = [model.natural_scales(state, side) for side in range(len(state.sides))]
    centres, blocks, slopes, roots = [], [], [], []
    for own, scale, measured, others in zip(
        state.sides, scales, model.measured, model.effects[::-1], strict=True
    ):
        mean = ratio(measured @ own.rows, measured.sum()) * others
        centres.append(xp.concatenate([mean[:k], own.slopes[0, k:]]) * scale)
    unit = np.eye(parameters.width, dtype=state.z.dtype)
    for own, scale, centre, other in zip(state.sides, scales, centres, centres[::-1], strict=True):
        turn = unit + xp.outer(signed(other[:k]) @ unit[:k], unit[k:].sum(0))
        roots.append(root := scale[:, None] * turn)
        blocks.append((own.rows @ root - centre @ turn).astype(np.float32))
        slopes.append(own.slopes @ root - np.eye(len(own.slopes), 1, dtype=unit.dtype) * (centre @ turn))
    level = state.level + signed(centres[0][:k]) @ centres[-1][:k] + (centres[0][k:] + centres[-1][k:]).sum()
    coefficients = model.covariates.whitening @ state.coefficients
    dispersion = state.dispersion
    if state.loss.estimates_dispersion:
        left, right = (1 / state.sides[side].noise.values for side in (0, -1))
        dispersion = (
            dispersion * (left @ model.X._sums(0, model.used, right[:, None])[:, 0]) / model.used.sum()
        )
    return Draws(
        embedding=xp.vstack(blocks),
        level=level - model.covariates.mean @ coefficients,
        coefficients=coefficients,
        slopes=tuple(slopes),
        roots=xp.stack(roots),
        dispersion=dispersion,
        shapes=xp.stack([xp.stack([own.noise.shape, own.weights.shape]) for own in state.sides]),
    )
