"""One sweep: a Newton step on all the means at once, then a fixed-point step on the rows' precisions."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from jlrs._engines.variational.expansion import expansion
from jlrs._engines.variational.free_energy import Evaluated, Iterate, evaluate, expect, holds_dispersion
from jlrs._engines.variational.variances import Scoring, score_effects
from jlrs._jax.loops import select
from jlrs._jax.tracing import replace
from jlrs._jax.types import Flag, Flat, Scalar, Triangles
from jlrs._linalg.arithmetic import eps, ratio, root
from jlrs._linalg.blocks import diagonal_triangles, diagonals, multiplier, outer_triangles, sweep_inverse
from jlrs._linalg.krylov import conjugate_gradients
from jlrs._measurements import Entries
from jlrs._model.information import Hessian, Information
from jlrs._model.prior import for_each_row
from jlrs._model.problem import Problem

_CG_ACCURACY, _CG_STEPS = 0.2, 10  # the precisions lag, so a finer solve would be wasted
_DAMPING = 0.7  # of the precisions' step: partners overreact to each other's uncertainty


class Pace(NamedTuple):
    """How boldly to sweep."""

    step: Scalar  # the share of a full step; at 0 the iterate is only evaluated
    momentum: Flat  # what is added to the means' step
    accelerated: Flag  # whether to prune, and to move the effects' variances beyond EM's
    exact: Flag  # whether Newton uses the whole Hessian, and not Gauss-Newton's part alone


class Swept(NamedTuple):
    """Where a sweep led."""

    at: Evaluated
    accepted: Flag  # whether the free energy did not rise
    change: Flat  # of the means, in the new coordinates
    movement: Scalar  # for a full step, in posterior standard deviations


def _newton(problem: Problem, at: Evaluated, pace: Pace) -> tuple[Flat, Scoring, Triangles]:
    """The means' step; the next priors; and what the partners' spread adds to the rows' precisions."""
    parameters, q, (g, h) = problem.parameters, at.mean_field(problem), at.expected.derivatives
    spread = q.partner_sums(cast(Entries, problem.X), h, q.triangles)
    information = Information(problem.predictor, q.x, jnp.maximum(h, 0))
    coefficients = information.border[:, parameters.embedding_size :]
    flat = jnp.zeros(len(coefficients), h.dtype)
    spreads, covariances = multiplier(spread), multiplier(q.triangles)
    hessian = Hessian(information, g, parameters.join(q.signs * spreads(q.features()), flat))
    gradient = hessian.gradient()
    scoring = score_effects(
        problem,
        q,
        at.variances,
        at.iterate.assumed,
        parameters.split(gradient)[0],
        pace.step * pace.accelerated,
    )
    prior = for_each_row(parameters, ratio(1.0, at.variances))
    product = hessian.operator(pace.exact.astype(h.dtype))

    def stiffened(v: Flat) -> Flat:
        means = parameters.split(v)[0]
        return product(v) + parameters.join(q.signs * spreads(q.signs * means) + prior * means, flat)

    def precondition(r: Flat) -> Flat:
        rows, others = parameters.split(r)
        return parameters.join(covariances(rows), known @ others)

    known = sweep_inverse(coefficients)
    found = conjugate_gradients(
        stiffened, -gradient - parameters.join(prior * q.means, flat), precondition, _CG_ACCURACY, _CG_STEPS
    )
    return found.x, scoring, q.signed(spread)


def _proposal(problem: Problem, at: Evaluated, pace: Pace) -> tuple[Iterate, Flat, Scalar]:
    """The next iterate, the change in the means, and how far the effects' variances are from their best."""
    parameters = problem.parameters
    X = cast(Entries, problem.X)
    old = at.iterate
    g, h = at.expected.derivatives
    direction, scoring, precisions = _newton(problem, at, pace)
    prior = ratio(1.0, scoring.variances)
    precisions += for_each_row(parameters, diagonal_triangles(prior))
    share = _DAMPING * pace.step
    means, coefficients = parameters.split(old.x + pace.step * direction + pace.momentum)
    # The step was for EM's priors. Beyond those, a mean must shrink just as its variance does, or the sweep fails.
    beyond = for_each_row(parameters, share * (prior - ratio(1.0, at.variances)))
    means /= 1 + beyond * diagonals(at.covariances)
    q = replace(at.mean_field(problem), x=parameters.join(means, coefficients))
    precisions += q.partner_sums(X, h, outer_triangles(q.features()))
    if parameters.structure.symmetric:
        precisions += problem.row_totals(g * q.on_diagonal(X))[:, None] * diagonal_triangles(q.signs)
    precisions = old.precisions + share * (precisions - old.precisions)
    expand = expansion(problem, q, h, old.live, pace.step, pace.accelerated)
    new = expand(problem, Iterate(q.x, precisions, old.assumed + share * (prior - old.assumed), old.live))
    return new, new.x - expand(problem, old).x, scoring.distance


def _movement(problem: Problem, old: Evaluated, new: Evaluated) -> Scalar:
    """The largest change: in z and its deviation, beside that deviation, or in the loss's parameters."""
    parameters, h = problem.parameters, jnp.abs(old.expected.curvatures)
    unit = h @ old.z_variance + parameters.size - parameters.embedding_size
    shift = jnp.maximum(jnp.abs(new.z - old.z) - 10 * eps(h) * jnp.abs(old.z), 0)
    moves = [root(ratio(h @ each**2, unit)) for each in (shift, root(new.z_variance) - root(old.z_variance))]
    before, after = (jax.tree.leaves((at.expected.dispersion, at.expected.loss)) for at in (old, new))
    moves += [
        jnp.max(ratio(jnp.abs(b - a), jnp.abs(a)), initial=0) for a, b in zip(before, after, strict=True)
    ]
    return jnp.max(jnp.stack(moves)).astype(h.dtype)


def sweep(problem: Problem, at: Evaluated, pace: Pace) -> Swept:
    """Try one step from `at`, and then refit the loss's own parameters."""
    loss, only_evaluate = at.expected.loss, pace.step == 0
    iterate, change, distance = _proposal(problem, at, pace)
    iterate, change = select(only_evaluate, (at.iterate, jnp.zeros_like(change)), (iterate, change))
    held = holds_dispersion(loss)
    new = evaluate(problem, iterate, loss, at.expected.dispersion if held else None)
    accepted = (new.value <= at.value + at.expected.rounding) | only_evaluate
    if held or problem.likelihood.adaptive:
        loss = problem.with_loss(loss).likelihood.refitted_in_expectation(
            new.z, new.z_variance, new.df(problem)
        )
        new = new._replace(expected=expect(problem, loss, new.z, new.z_variance, None))
    movement = jnp.maximum(_movement(problem, at, new) / pace.step, distance)
    return Swept(new, accepted, change, jnp.where(only_evaluate, jnp.inf, movement))
