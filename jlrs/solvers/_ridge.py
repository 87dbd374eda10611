"""Choosing the ridge by cross-validation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jlrs._linalg import ratio
from jlrs._model.problem import Problem
from jlrs._model.separation import prepare, touching
from jlrs._tracing import compiled_quickly, replace, when
from jlrs.losses import Loss
from jlrs.solvers._growth import descents
from jlrs.solvers._loop import Run, default_tol
from jlrs.solvers._newton import Newton
from jlrs.solvers._stages import solve_in_stages

_FOLDS = 5
_ENOUGH_HELD_OUT = 50_000
_HALVINGS = 30


def fold_masks(problem: Problem, folds: int, most: int) -> Array:
    """Which measurements each of the first `most` folds holds out, one fold a row."""
    keys = problem.X.shuffle_keys(problem.layout.structure.symmetric)
    return keys % folds == jnp.arange(most, dtype=keys.dtype)[:, None]


class Fold(NamedTuple):
    """A rough fit without some measurements."""

    x: Array
    losses: Array  # of every measurement, in a form that compares fits
    unit: Array  # the residuals' mean square, in the loss's units
    freedom: Array
    loss: Loss  # with its own parameters as fitted


def fit_fold(problem: Problem, held: Array, x: Array, may_grow: ArrayLike = True) -> Fold:
    """Fit from x without the held measurements."""
    training, push = prepare(replace(problem, weights=problem.weigh((~held).astype(x.dtype))))
    tol = jnp.asarray(default_tol(x.dtype), x.dtype)
    start = Run.start(training.evaluate(x))
    run, loss, empty = solve_in_stages(
        training, Newton(), start, tol, jnp.int32(60), slack=2e-3, may_grow=may_grow
    )
    x, z = run.point.x, run.point.z
    losses = problem.weigh(loss.held_out(z, problem.y))
    if problem.layout.effects and problem.layout.cellwise:  # an infinite effect predicts alike in every model
        losses = jnp.where(touching(problem.predictor, push != 0, z.dtype), 0, losses)
    return Fold(
        x,
        losses,
        training.sizes(run.point)[1] ** 2 / len(held),
        training.freedom(x, z, jnp.sum(~empty)),
        loss,
    )


def _largest_useful(problem: Problem, x: Array) -> Array:
    """About the ridge above which the factor is zero, given the linear terms in x."""
    structure, point = problem.layout.structure, problem.evaluate(x)
    signs = sorted(set(structure.signs))
    V = jnp.hstack([descents(problem, point.z, sign, 1)[1] for sign in signs])
    image = structure.join(*problem.X.adjoint(problem.slope(point.z))(*structure.split(V)))
    return jnp.max(ratio(jnp.abs(jnp.sum(V * image, axis=0)), jnp.sum(V * V, axis=0)))


class _Path(NamedTuple):
    xs: Array
    scores: Array  # entry j is the held-out loss at the ridge top / 2**j
    loss: Loss
    top: Array
    j: Array
    more: Array


@compiled_quickly()
def choose_ridge(problem: Problem, columns: ArrayLike = True) -> Array:
    """Halve the ridge, with warm starts, until the held-out loss has risen twice or stopped changing.

    `columns` says which columns of the factor the model may use.
    """
    dtype, n = problem.y.dtype, len(problem.y)
    masks = fold_masks(problem, _FOLDS, min(_FOLDS, -(-_ENOUGH_HELD_OUT * _FOLDS // n)))

    def advance(path: _Path) -> _Path:
        j = path.j
        current = replace(problem, loss=path.loss, ridge=path.top * 0.5 ** j.astype(dtype))

        def fold(pair: tuple[Array, Array]) -> tuple[Array, Array, Array, Loss]:
            fit = fit_fold(current, *pair, may_grow=(j > 0) & columns)
            return fit.x, jnp.sum(jnp.where(pair[0], fit.losses, 0)), fit.unit, fit.loss

        xs, scores, units, losses = lax.map(fold, (masks, path.xs))
        loss = jax.tree.map(lambda leaf: leaf[0], losses)
        top = when(j == 0, lambda _: _largest_useful(replace(current, loss=loss), xs[0]), path.top)
        # The top is only an estimate, so ridges that still leave the factor at zero do not count.
        score, started = jnp.sum(scores), jnp.any(problem.layout.theta(xs) != 0)
        scores = path.scores.at[j].set(jnp.where(started & jnp.isfinite(score), score, jnp.inf))
        flat = jnp.abs(scores[j] - scores[j - 1]) < 0.01 * jnp.mean(units)
        improving = (j < 4) | jnp.all(jnp.isinf(scores)) | ((j < jnp.argmin(scores) + 2) & ~flat)
        return _Path(xs, scores, loss, top, j + 1, improving & (j < _HALVINGS))

    xs = jnp.zeros((len(masks), problem.layout.size), dtype)
    start = _Path(
        xs,
        jnp.full(_HALVINGS + 2, jnp.inf, dtype),
        problem.loss,
        jnp.zeros((), dtype),
        jnp.int32(0),
        jnp.array(True),
    )
    path = lax.while_loop(lambda path: path.more, advance, start)

    best = jnp.argmin(path.scores)
    before, at, after = path.scores[best - 1], path.scores[best], path.scores[best + 1]
    vertex = ratio(before - after, 2 * (before - 2 * at + after))
    return path.top * 0.5 ** (best.astype(dtype) + jnp.where(jnp.isfinite(vertex), vertex, 0))
