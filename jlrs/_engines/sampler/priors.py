"""Moves that leave every z as it is, and change what the priors are."""

import numpy as np
from jaxtyping import Array

from jlrs._engines.sampler import factors
from jlrs._engines.sampler.model import Model, State
from jlrs._engines.sampler.moves import Phase
from jlrs._engines.sampler.variates import Variates
from jlrs._jax.host import xp
from jlrs._linalg.arithmetic import eps, ratio
from jlrs._linalg.lapack import inverse_cholesky

# Each feature's slopes have an inverse gamma variance. Its scale is small beside a row's own variance of 1.
SLOPE_SHAPE, SLOPE_SCALE = 1.0, 0.01
_SPARSITY = 3.0  # shared among the components, so that a higher limit adds no more spurious variance
_LEAST_SPARSITY, _MOST_SPARSITY = 0.1, 0.8
_ALERT = 0.6  # of the noise edge; from there a component grows toward any of three times the edge's variance


def along_principal_axes(model: Model, state: State) -> State:
    """With orthogonal components, so that the strong ones gather in few slots. It is not reversible.

    None stays far below the noise edge, where it could not find what the falling noise uncovers.
    """
    structure, k = model.parameters.structure, model.parameters.rank
    theta = structure.canonical(model.embedding(state)[:, :k] * xp.concatenate(model.measured)[:, None])[0]
    sizes = [
        xp.sqrt(ratio((theta[at] ** 2).sum(0), own.sum()))
        for at, own in zip(structure.sides, model.measured, strict=True)
    ]
    scales = sizes[0] * sizes[-1]
    lost = scales <= eps(scales) * scales.max()
    for side, (at, own) in enumerate(zip(structure.sides, state.sides, strict=True)):
        rows = xp.where(lost, own.rows[:, :k], ratio(theta[at], sizes[side]))
        state = state.with_side(side, rows=xp.hstack([rows, own.rows[:, k:]]))
    lines = xp.sqrt(model.measured[0].sum() * model.measured[-1].sum())
    edge = xp.sqrt(ratio(lines, (1 + model.symmetric) * state.curvatures.sum()))
    gain = xp.maximum(xp.minimum(_ALERT * edge, model.unit) - scales, 0)
    z = state.z + model.X.apply(
        state.sides[0].rows[:, :k] * gain, structure.signed(state.sides[-1].rows[:, :k])
    )
    return state._replace(scales=xp.append(scales + gain, state.scales[k:]), z=z)


def update_spreads(model: Model, state: State, phase: Phase, variates: Variates) -> State:
    """A component's spread has a power as its prior, so a small scale s has a density of `s**(sparsity - 1)`.

    It ends at the squared unit, which keeps a nearly separated fit from wandering far.
    """
    k, unit = model.parameters.rank, model.unit
    old, squares = state.spreads[:k], state.scales[:k] ** 2
    shape = (1 - min(max(_SPARSITY / k, _LEAST_SPARSITY), _MOST_SPARSITY)) / 2
    gammas = variates.gamma(xp.full(k, shape + 1, old.dtype)) * variates.uniform(k) ** (1 / shape)
    proposed = xp.maximum(squares / 2 / gammas, (eps(old) * unit) ** 2)
    new = xp.where(proposed < unit**2, proposed, xp.minimum(old, unit**2))
    new = xp.where(phase.searching, xp.maximum(unit**2, squares), new)
    return state._replace(spreads=xp.concatenate([new, state.spreads[k:]]))


def _stretches(
    model: Model, state: State, side: int, squares: Array, variates: Variates
) -> tuple[Array, Array]:
    """By how much each slot's rows shrink, and its scale grows. A gamma proposal leaves only the scale's prior."""
    slots, count = model.slots(side), model.measured[side].sum()
    power = (1 + model.symmetric * (slots < model.parameters.rank)).astype(squares.dtype)
    scales, shape = state.scales[slots], xp.maximum((count - power) / 2, 1)
    stretch = xp.sqrt(squares / 2 / variates.gamma(shape))
    gain = (2 * shape - count + power) * xp.log(stretch) - scales**2 / state.spreads[slots] * (
        stretch ** (2 * power) - 1
    ) / 2
    stretch = xp.where((xp.log(variates.uniform(len(gain))) < gain) & (scales != 0), stretch, 1)
    return stretch, stretch**power


def update_prior(model: Model, state: State, side: int, variates: Variates) -> State:
    """One side's scales given its rows in their natural units, its regression, its weights, and the level."""
    own, measured, k = state.sides[side], model.measured[side], model.parameters.rank
    features, weights, dtype = own.features, measured * own.weights.values, own.rows.dtype
    weighted = features.T * weights
    half = inverse_cholesky(weighted @ features + xp.diag(1 / own.variances))
    whitened = half @ (weighted @ own.rows)
    slopes = half.T @ whitened
    # The slopes are integrated out of the scales' move.
    squares = weights @ (own.rows - features @ slopes) ** 2 + (1 / own.variances) @ slopes**2
    stretch, growth = _stretches(model, state, side, squares, variates)
    rows, slopes = own.rows / stretch, half.T @ (whitened / stretch + variates.normal(*whitened.shape))
    scales = state.scales * (1 + (growth - 1) @ np.eye(len(state.scales), dtype=dtype)[model.slots(side)])

    live = (np.arange(rows.shape[1]) < k + model.effects[side]).astype(dtype)
    gammas = variates.gamma(xp.full(len(slopes), SLOPE_SHAPE + live.sum() / 2, dtype))
    residuals, found, level = rows - features @ slopes, own.weights, state.level
    # With another loss, heavy tails would let a row run off to its outliers, or to where its outcomes are sure.
    if k and model.quadratic:
        found = factors.draw(
            live.sum() * measured, residuals**2 @ live * measured, model.evidence[side, 1], variates
        )
    if model.effects[side]:
        total = xp.maximum((weights := found.values * measured).sum(), eps(weights))
        shift = weights @ residuals[:, k] / total + variates.normal() * total**-0.5
        rows = rows - shift * (np.arange(rows.shape[1]) == k).astype(dtype)
        level = level + (1 + model.symmetric) * scales[k + side] * shift
    variances = (SLOPE_SCALE + slopes**2 @ live / 2) / gammas
    state = state.with_side(side, rows=rows, slopes=slopes, variances=variances, weights=found)
    return state._replace(scales=scales, level=level)


def update_gaps(model: Model, state: State, side: int, variates: Variates) -> State:
    """The gaps that rows with data have in one of the user's features, which is standard normal beforehand."""
    own, known, dtype = state.sides[side], model.features[side], state.z.dtype
    if known.given is None or not known.given.shape[1]:
        return state
    chosen = np.arange(len(own.slopes)) == 1 + variates.choice(xp.zeros(known.given.shape[1], dtype))
    slopes, weights = chosen.astype(dtype) @ own.slopes, own.weights.values
    rest = own.rows - (own.features * ~chosen) @ own.slopes
    variances = 1 / (1 + weights * (slopes @ slopes))
    drawn = variances * weights * (rest @ slopes) + xp.sqrt(variances) * variates.normal(len(rest))
    gaps = known.unknown & chosen & (model.measured[side][:, None] > 0)
    return state.with_side(side, features=xp.where(gaps, drawn[:, None], own.features))
