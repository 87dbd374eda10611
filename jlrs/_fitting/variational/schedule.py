"""From a problem to its posterior: the coefficients, then the effects, then trials of more columns."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jlrs import _status
from jlrs._driver import in_slices, while_loop
from jlrs._fitting.variational.descent import Descent, advance
from jlrs._fitting.variational.free_energy import Evaluated, Iterate, blank, expect, in_use
from jlrs._fitting.variational.growth import with_columns, with_effects
from jlrs._fitting.verdict import column_signs
from jlrs._model.posterior import Posterior
from jlrs._model.prior import NormalPenalty, for_each_row
from jlrs._model.problem import Problem
from jlrs._model.solution import Estimate
from jlrs._tracing import compiled_quickly, eager, replace, select, when
from jlrs._types import Blocks, BySide, Count, Flag, PerRow, Scalar
from jlrs.losses import Loss
from jlrs.solvers._history import History, Recorder

DEFAULT_TOLERANCE = 1e-3  # posterior standard deviations in a sweep
DEFAULT_SWEEPS = 3000
_TRIAL_TOLERANCE = 0.01  # enough to see which columns live
_TRIAL_SWEEPS = 150  # after which a stage before the last is judged as it stands
_FIRST_SLICE = 2**22  # measurements times sweeps times the width, in a fraction of a second
_COEFFICIENTS, _EFFECTS, _TRIAL, _POLISH, _DONE = range(5)


class Progress(NamedTuple):
    """The descent under way, and the best of those before it."""

    descent: Descent
    best: Evaluated
    stage: Count
    count: Count  # of the columns of each sign that the trial added
    steps: Count
    recorder: Recorder | None

    @property
    def done(self) -> Flag:
        return self.stage == _DONE


@compiled_quickly()
def _prepare(problem: Problem) -> tuple[PerRow, Flag]:
    return problem.count_rows(), jnp.asarray(problem.valid())


@compiled_quickly()
def _begin(problem: Problem, start: Iterate | None, recorder: Recorder | None) -> Progress:
    at = blank(problem) if start is None else blank(problem)._replace(iterate=start)
    stage = jnp.int32(_COEFFICIENTS if start is None else _EFFECTS)
    return Progress(Descent.starting(at), at, stage, jnp.int32(0), jnp.int32(-1), recorder)


def _leads(problem: Problem, progress: Progress) -> Flag:
    """Whether the descent under way has the lowest free energy so far."""
    at, best = progress.descent.at, progress.best
    if problem.likelihood.loss.likelihood is not True and (
        problem.likelihood.adaptive or problem.likelihood.loss.estimates_dispersion
    ):  # its own parameters follow other rules, so free energies compare only with those held alike
        best = best._replace(expected=expect(problem, at.expected.loss, best.z, best.z_variance, at.expected.dispersion))
    return (progress.stage == _COEFFICIENTS) | (progress.stage == _POLISH) | (at.value < best.value)


def _stopped(progress: Progress, limit: Count) -> Flag:
    descent = progress.descent
    overdue = (progress.stage > _COEFFICIENTS) & (progress.stage < _POLISH) & (descent.sweeps >= _TRIAL_SWEEPS)
    return (descent.status != _status.RUNNING) | overdue | (progress.steps >= limit)


@compiled_quickly()
def _descend(problem: Problem, progress: Progress, tol: Scalar, limit: Count, budget: Count) -> tuple[Progress, Flag]:
    """Up to `budget` sweeps of the stage, and whether it has stopped."""
    end = progress.steps + budget
    tol = jnp.where(progress.stage == _POLISH, tol, jnp.maximum(tol, _TRIAL_TOLERANCE))

    def once(progress: Progress) -> Progress:
        progress = progress._replace(descent=advance(problem, progress.descent, tol), steps=progress.steps + 1)
        if progress.recorder is None:
            return progress
        at = select(_leads(problem, progress), progress.descent.at, progress.best)
        theta, movement = problem.parameters.theta(at.iterate.x), progress.descent.movement
        return progress._replace(recorder=progress.recorder.write(progress.steps, at.value, movement, theta))

    progress = lax.while_loop(lambda now: ~_stopped(now, limit) & (now.steps < end), once, progress)
    return progress, _stopped(progress, limit)


@compiled_quickly()
def _next_stage(problem: Problem, progress: Progress, limit: Count) -> Progress:
    """Keep the better of the two, and start what follows.

    The first trial fills every column. A strong column can hide a weak one, so further trials add one, and twice
    as many after each success, until a trial of one fails.
    """
    stage, status, k = progress.stage, progress.descent.status, problem.parameters.rank
    leads = _leads(problem, progress)
    best = select(leads, progress.descent.at, progress.best)
    kept, before = (jnp.sum(at.iterate.live[0, :k]) for at in (best, progress.best))
    tried, grew = stage == _TRIAL, kept > before
    count = jnp.where(tried, jnp.where(grew & (progress.count < k), 2 * progress.count, 1), k)
    finished = (kept == k) | (tried & ~grew & (progress.count == 1))
    following = jnp.where(stage == _COEFFICIENTS, _EFFECTS, jnp.where(finished, _POLISH, _TRIAL))
    failed = (stage == _COEFFICIENTS) & (status != _status.CONVERGED)
    over = failed | (stage == _POLISH) | (progress.steps >= limit)
    following = jnp.where(over, _DONE, following).astype(jnp.int32)

    iterate = best.iterate
    if problem.parameters.effects:
        iterate = select(following == _EFFECTS, with_effects(problem, best), iterate)
    if k:
        iterate = when(following == _TRIAL, lambda _: with_columns(problem, best, count), iterate)
    final = (status != _status.RUNNING) & (failed | (stage == _POLISH))
    status = jnp.where(over, jnp.where(final, status, _status.MAX_STEPS), _status.RUNNING).astype(jnp.int32)
    descent = Descent.starting(best._replace(iterate=iterate))._replace(status=status)
    return progress._replace(descent=descent, best=best, stage=following, count=count.astype(jnp.int32))


@compiled_quickly()
def _conclude(problem: Problem, progress: Progress, valid: Flag) -> tuple[Estimate, Blocks, BySide]:
    """The estimate, the rows' covariances and the priors' variances. A row with no data gets its prior."""
    parameters, at, k = problem.parameters, progress.best, problem.parameters.rank
    embedding, coefficients = parameters.split(at.iterate.x)
    signs = jnp.ones(parameters.width, problem.dtype).at[:k].set(column_signs(embedding[:, :k]))
    unmeasured = for_each_row(parameters, at.variances) * ~problem.measured[:, None]
    covariances = at.covariances * jnp.outer(signs, signs) + unmeasured[:, :, None] * jnp.diag(signs**2)
    likelihood, df = problem.with_loss(at.expected.loss).likelihood, at.df(problem)
    valid &= jnp.all(jnp.isfinite(at.z))  # no sweep accepts such a point, so it came with the input
    estimate = Estimate(
        x=jnp.where(valid, parameters.join(embedding * in_use(problem, at.iterate.live) * signs, coefficients), jnp.nan),
        z=at.z,
        value=at.value,
        steps=progress.steps,
        status=jnp.where(valid, progress.descent.status, _status.BAD_INPUT).astype(jnp.int32),
        effective_rank=jnp.sum(at.iterate.live[0, :k], dtype=jnp.int32),
        separated=jnp.zeros(len(embedding), problem.dtype),
        df=df,
        score_ratio=at.expected.dispersion if likelihood.loss.estimates_dispersion else likelihood.score_ratio(at.z, df),
    )
    return estimate, covariances, at.variances


class Learned(NamedTuple):
    """A posterior, its history, and the iterate from which a fit of higher rank can go on."""

    posterior: Posterior
    history: History | None
    iterate: Iterate


def learn(
    problem: Problem, tol: Scalar, limit: Count, recorder: Recorder | None = None, start: Iterate | None = None
) -> Learned:
    """Minimise the free energy, with as many of the problem's columns as the data support."""
    now, (counts, valid) = eager(problem, tol, limit), _prepare(problem)
    problem = replace(problem, counts=counts)
    descend = functools.partial(_descend, problem)

    def stage(progress: Progress) -> Progress:
        if now:
            first = _FIRST_SLICE // (len(problem.X) * (problem.parameters.width + 1))
            state = (progress, False)
            progress = in_slices(lambda s, budget: descend(s[0], tol, limit, budget), lambda s: s[1], state, first)[0]
        else:
            progress = descend(progress, tol, limit, limit + 1)[0]
        return _next_stage(problem, progress, limit)

    unfinished = (lambda p: int(p.stage) != _DONE) if now else (lambda p: ~p.done)
    progress = while_loop(unfinished, stage, _begin(problem, start, recorder), now)
    estimate, covariances, variances = _conclude(problem, progress, valid)
    loss: Loss = progress.best.expected.loss
    penalty = NormalPenalty(variances, progress.best.expected.dispersion, problem.parameters)
    posterior = Posterior(replace(problem.with_loss(loss), penalty=penalty), estimate, covariances)
    return Learned(posterior, progress.recorder.history if progress.recorder else None, progress.best.iterate)
