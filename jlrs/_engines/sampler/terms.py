"""Moves of the few numbers in which z is linear: the terms' scales and the level, and the coefficients."""

import numpy as np
from jaxtyping import Array, Float

from jlrs._engines.sampler import moves
from jlrs._engines.sampler.factored import Factored, Vectors
from jlrs._engines.sampler.model import Model, State
from jlrs._engines.sampler.moves import PerMember, Phase
from jlrs._engines.sampler.variates import Variates
from jlrs._jax.host import on_host, xp
from jlrs._jax.programs import fused
from jlrs._jax.types import PerMeasurement, Positions
from jlrs._linalg.blocks import triangles

_PIECE = 2048  # entries


def _regress(
    model: Model,
    state: State,
    design: Float[Array, "n m"],
    prior: tuple[Float[Array, "m m"], Float[Array, " m"]],
    moving: Float[Array, " m"],
    step: PerMember,
    phase: Phase,
    variates: Variates,
    floors: Float[Array, " m"] | None = None,
) -> tuple[Float[Array, " m"], PerMember]:
    """A change in the design's `moving` coefficients, whose normal prior has this precision and this gradient.

    One that would fall below its floor is reflected there, about which its prior is symmetric.
    """
    (bend, pull), (before, slopes) = (
        prior,
        model.present(state) if floors is None else model.energies(state, state.z),
    )
    information = (_gram(design, state.curvatures) + bend) * moving * moving[:, None]
    idle = xp.diagonal(information) == 0
    precision = Factored.of(triangles(information + xp.diag(idle))[:, None])

    def reflected(change: Array) -> Array:
        return ~idle * (change if floors is None else xp.where(change < floors, 2 * floors - change, change))

    def slope(changes: Vectors) -> tuple[PerMember, Vectors]:
        moved = reflected(change := ~idle * changes[:, 0])
        after, slopes = model.energies(state, state.z + design @ moved)
        there = (
            xp.where(moved == change, 1, -1).astype(change.dtype) * (slopes @ design) + pull + bend @ change
        )
        rise = (after - before).sum() + (pull + bend @ change / 2) @ change
        return rise[None], (~idle * there)[:, None]

    normals, gradient = (
        (~idle * variates.normal(len(pull)))[:, None],
        (~idle * (slopes @ design + pull))[:, None],
    )
    if model.quadratic and floors is None:
        change = moves.gibbs(precision, gradient, normals, 1.0)
    else:
        change, step = moves.metropolis_newton(precision, gradient, normals, slope, step, phase, variates)
    return reflected(change[:, 0]), step


def _gram(design: Float[Array, "n m"], w: PerMeasurement) -> Float[Array, "m m"]:
    """In pieces that stay in the cache, on the host."""
    pieces = [slice(at, at + _PIECE) for at in range(0, len(w), _PIECE)] if on_host() else [slice(None)]
    return sum((design[at].T * w[at]) @ design[at] for at in pieces)  # type: ignore[return-value]


@fused
def _products(left: Array, right: Array, rows: Positions, cols: Positions) -> Float[Array, "m n"]:
    return xp.take(left.T, rows, 1, mode="clip") * xp.take(right.T, cols, 1, mode="clip")


def _terms(model: Model, state: State) -> Float[Array, "n terms+1"]:
    """Each component's product and any effects of each side, at the entries; then 1 if there is a level."""
    (left, right), k, X = (state.sides[0].rows, state.sides[-1].rows), model.parameters.rank, model.X
    count = len(state.scales) - k
    down, across = (xp.ones((len(each), count + 1), each.dtype) for each in (left, right))
    has = np.array([*[1] * k, *model.effects[:count], model.has_level], left.dtype)
    signed = model.parameters.structure.signed(right[:, :k])
    if model.symmetric:
        found = _products(left[:, :k], signed, X.rows, X.cols).T
        return xp.hstack([found, sum(model.at_entries([left[:, k:]])), xp.full((len(X), 1), has[-1])])
    left = xp.hstack([left, down[:, : 1 + count // 2]]) * has
    return _products(
        left, xp.hstack([signed, across[:, : count // 2], right[:, k:], across[:, :1]]), X.rows, X.cols
    ).T


def update_scales(model: Model, state: State, phase: Phase, variates: Variates) -> State:
    """Given the rows in the prior's units, which frees a small scale far sooner than its own rows would.

    A search leaves the components alone, since one that points nowhere yet would vanish.
    """
    design, k, offset = _terms(model, state), model.parameters.rank, model.problem.predictor.offset
    now, has = (
        xp.append(state.scales, state.level),
        [*model.effects * model.parameters.effects, model.has_level],
    )
    z = design @ now if offset is None else design @ now + offset
    state = state._replace(
        z=z + state.coefficients @ model.covariates.values if model.parameters.covariates else z
    )
    moving = xp.concatenate([xp.full(k, ~phase.searching), xp.asarray(has)]).astype(now.dtype)
    bend, floors = xp.append(1 / state.spreads, 0 * state.level), None
    if model.symmetric and k:  # a component cannot change its sign
        floors = xp.where(np.arange(len(now)) < k, -now, -xp.inf)
    prior = xp.diag(bend), bend * now
    change, step = _regress(model, state, design, prior, moving, state.tuning.scales, phase, variates, floors)
    return state._replace(
        scales=(now + change)[:-1],
        level=(now + change)[-1],
        z=state.z + design @ change,
        tuning=state.tuning._replace(scales=step),
    )


def update_level(model: Model, state: State, phase: Phase, variates: Variates) -> State:
    """That part of `update_scales` alone."""
    if not model.has_level:
        return state
    one, design = xp.ones(1, state.z.dtype), xp.ones((len(state.z), 1), state.z.dtype)
    prior = xp.diag(0 * one), 0 * one
    (change,), _ = _regress(model, state, design, prior, one, state.tuning.scales, phase, variates)
    return state._replace(level=state.level + change, z=state.z + change)


def update_coefficients(model: Model, state: State, phase: Phase, variates: Variates) -> State:
    """The effects give up as much as they would if they were integrated out, so that neither pins the other."""
    design, k, ones = model.covariates.values.T, model.parameters.rank, xp.ones_like(state.coefficients)
    bend, pull, given_up, taken = xp.diag(0 * ones), 0 * ones, [], []
    for side, at in enumerate(model.parameters.structure.sides * model.parameters.effects):
        own, scale = state.sides[side], state.scales[k + side]
        information = model.totals(side, state.curvatures)
        share = scale * information / (own.weights.values + scale**2 * information)
        given_up.append(part := model.covariates.parts[at] * share[:, None])
        taken.append(scale * part)
        weighted, residuals = (
            part.T * own.weights.values,
            own.rows[:, k] - model.prior_means(state, side)[:, k],
        )
        bend, pull = bend + weighted @ part, pull - weighted @ residuals
    design = design - sum(model.at_entries(taken)) if taken else design
    change, step = _regress(
        model, state, design, (bend, pull), ones, state.tuning.coefficients, phase, variates
    )
    for side, part in enumerate(given_up):
        rows = state.sides[side].rows
        state = state.with_side(side, rows=xp.column_stack([rows[:, :k], rows[:, k] - part @ change]))
    tuning = state.tuning._replace(coefficients=step)
    return state._replace(
        coefficients=state.coefficients + change, z=state.z + design @ change, tuning=tuning
    )
