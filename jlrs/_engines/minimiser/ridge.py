"""Choosing the ridge by cross-validation, with the model that has no factor among the choices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jlrs._engines.minimiser.cross_validation import Fold, failed, fit_folds, fold_masks
from jlrs._engines.minimiser.growth import descents
from jlrs._engines.minimiser.preparation import prepare
from jlrs._jax.host import xp
from jlrs._jax.loops import while_loop
from jlrs._jax.padding import capacity
from jlrs._jax.programs import compiled_quickly, portable
from jlrs._jax.tracing import as_array, concrete, eager, replace
from jlrs._jax.types import ComponentMask, Count, Flag, Flat, PerMeasurement, Scalar
from jlrs._linalg.arithmetic import ratio
from jlrs._model.observations import Observations
from jlrs._model.penalty import Ridge
from jlrs._model.problem import Problem
from jlrs.losses import Loss

_FOLDS = 5
_ENOUGH_HELD_OUT = 50_000  # measurements; more would hardly move the choice
_HALVINGS = 30  # by then the ridge is 1e-9 of the largest useful one, and as good as none
# A change in the summed held-out loss, over the loss of one measurement, that is not worth another.
_FLAT = 0.01


class RidgeChoice(NamedTuple):
    """The ridge, and how it came about."""

    ridge: Scalar
    components: ComponentMask  # none if no factor is best, and the ridge is then one at which it is zero
    failures: Count  # the folds whose fits failed at the best ridge tried
    folds: int


class _Path(NamedTuple):
    """Position 0 is the model with no factor, and position j the ridge `top / 2**j`."""

    xs: Float[Array, "folds size"]
    loss: Loss
    top: Scalar
    position: Count
    scores: Float[Array, " positions"]  # the summed held-out losses
    errors: Float[Array, " positions"]  # the standard errors of their differences from position 0's
    failures: Int[Array, " positions"]
    null_losses: PerMeasurement
    more: Flag


@portable()
def _largest_useful(problem: Problem, x: Flat) -> Scalar:
    """The ridge from which the factor is zero: the spectral norm of the slopes at x, which has no factor."""
    point, signs = problem.evaluate(x), sorted(set(problem.parameters.structure.signs))
    # A semidefinite model may have no descent at all, and any ridge then leaves it at zero.
    rates = [descents(problem, point, xp.int32(0), sign, 1, xp.array(True))[0][0] for sign in signs]
    top = xp.max(xp.array(rates))
    return xp.where(top > 0, top, 1)


@compiled_quickly()
def _at_position(problem: Problem, path: _Path, components: ComponentMask) -> tuple[Ridge, ComponentMask]:
    return Ridge(path.top * 0.5 ** path.position.astype(problem.dtype)), components & (path.position > 0)


@compiled_quickly()
def _recorded(path: _Path, masks: Bool[Array, "folds n"], folds: Fold, observations: Observations) -> _Path:
    j, held = path.position, jnp.any(masks, axis=0)
    losses = jnp.sum(jnp.where(masks, folds.losses, 0), axis=0)
    null_losses = jnp.where(j == 0, losses, path.null_losses)
    score, error = jnp.sum(losses), jnp.std(losses - null_losses, where=held) * jnp.sqrt(jnp.sum(held))
    scores = path.scores.at[j].set(jnp.where(jnp.isfinite(score), score, jnp.inf))
    best, unit = jnp.argmin(scores), jnp.mean(folds.norms.residual**2) / observations.size()
    flat = jnp.abs(scores[j] - scores[j - 1]) < _FLAT * unit
    # Small ridges are the slowest to fit, so stop at the first rise that is beyond doubt, and else at the second.
    errors = path.errors.at[j].set(error.astype(scores.dtype))
    risen = (j >= best + 2) | (scores[j] - scores[best] > 2 * error)
    more = ((j < 2) | ~(risen | flat)) & (j < _HALVINGS)
    failures = path.failures.at[j].set(jnp.sum(failed(folds.status), dtype=jnp.int32))
    loss = jax.tree.map(lambda leaf: leaf[0], folds.loss)
    return _Path(folds.x, loss, path.top, j + 1, scores, errors, failures, null_losses, more)


@compiled_quickly()
def _chosen(path: _Path, components: ComponentMask) -> tuple[Scalar, ComponentMask, Count]:
    best = jnp.argmin(path.scores)
    before, at, after = path.scores[best - 1], path.scores[best], path.scores[best + 1]
    vertex = ratio(before - after, 2 * (before - 2 * at + after))
    position = best.astype(at.dtype) + jnp.where(jnp.isfinite(vertex), vertex, 0)
    # As in `select_rank`, the simpler model stands unless it is worse by a standard error.
    has_factor = path.scores[0] - at > path.errors[best]
    return (
        path.top * 0.5 ** jnp.where(has_factor, position, -1),
        components & has_factor,
        path.failures[best * has_factor],
    )


def choose_ridge(problem: Problem, components: ComponentMask) -> RidgeChoice:
    """Halve the ridge, with warm starts, until the held-out loss rises or stops changing.

    `components` says which components of the factor the model may use.
    """
    dtype, n, size = problem.dtype, len(problem.observations), problem.parameters.size
    count = min(_FOLDS, -(-_ENOUGH_HELD_OUT * _FOLDS // capacity(n)))
    problem = replace(problem, penalty=Ridge(as_array(0, dtype)))
    if problem.parameters.rank == 0 or (concrete(components) and not np.any(components)):
        return RidgeChoice(as_array(0, dtype), components, as_array(0, np.int32), count)
    masks = fold_masks(problem, _FOLDS, count)

    def filled(*shape: int, value: float = 0, kind: DTypeLike = dtype) -> Array:
        return as_array(np.full(shape, value), kind)

    null = fit_folds(problem, filled(1, n, kind=bool), filled(1, size), filled(len(components), kind=bool))
    x, loss = jax.tree.map(lambda leaf: leaf[0], (null.x, null.loss))
    top = _largest_useful(prepare(problem).applied_to(problem).with_loss(loss), x)

    def advance(path: _Path) -> _Path:
        penalty, allowed = _at_position(problem, path, components)
        folds = fit_folds(replace(problem.with_loss(path.loss), penalty=penalty), masks, path.xs, allowed)
        return _recorded(path, masks, folds, problem.observations)

    start = _Path(
        xs=x + filled(count, 1),
        loss=loss,
        top=top,
        position=filled(kind=np.int32),
        scores=filled(_HALVINGS + 2, value=np.inf),
        errors=filled(_HALVINGS + 2),
        failures=filled(_HALVINGS + 2, kind=np.int32),
        null_losses=filled(n),
        more=filled(value=True, kind=bool),
    )
    path = while_loop(lambda path: path.more, advance, start, eager(problem, components))
    return RidgeChoice(*_chosen(path, components), count)
