"""From a problem to its posterior: the coefficients, then the effects, then trials of more components."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jlrs._engines.variational.descent import Descent, advance
from jlrs._engines.variational.free_energy import (
    Evaluated,
    Iterate,
    blank,
    cost_at_the_edge,
    expect,
    holds_dispersion,
    in_use,
)
from jlrs._engines.variational.growth import with_components, with_effects
from jlrs._engines.variational.outliers import winsorised
from jlrs._engines.variational.solution import Variational
from jlrs._jax.driver import in_slices
from jlrs._jax.loops import select, when
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import eager, replace
from jlrs._jax.types import Blocks, BySide, Count, Flag, PerRow, Scalar
from jlrs._linalg.blocks import diagonal_triangles, from_triangles, outer_triangles
from jlrs._model import statuses
from jlrs._model.prior import NormalPenalty, for_each_row
from jlrs._model.problem import Problem
from jlrs._model.solution import Estimate
from jlrs.manifold._structures import component_signs

DEFAULT_SWEEPS = 1000
_TRIAL_TOLERANCE = 0.01  # enough to see which components live
_TRIAL_SWEEPS = 150  # after which a stage before the last is judged as it stands
_FIRST_ALLOWANCE = (
    0.5  # of the others'; it must then stand a little clear of the edge, which noise seldom does
)
_FIRST_SLICE = 2**22  # measurements times sweeps times the width, in a fraction of a second
_COEFFICIENTS, _EFFECTS, _TRIAL, _POLISH, _DONE = range(5)


class Path(NamedTuple):
    """Where the sweeps have led since slots were last added."""

    descent: Descent
    steps: Count

    @property
    def at(self) -> Evaluated:
        return self.descent.at

    def restarted(self, iterate: Iterate) -> "Path":
        return Path(Descent.starting(self.at._replace(iterate=iterate)), jnp.int32(-1))


class Progress(NamedTuple):
    """The path under way, and the best of those before it."""

    path: Path
    best: Path
    stage: Count
    added: Count  # by the trial: so many components of each sign


@compiled_quickly()
def _begin(problem: Problem, start: Iterate | None) -> tuple[Progress, PerRow, Flag]:
    """The progress of no sweeps, each row's number of measurements, and whether the input is valid."""
    at = blank(problem)
    path = Path(Descent.starting(at), jnp.int32(0)).restarted(at.iterate if start is None else start)
    stage = jnp.int32(_COEFFICIENTS if start is None else _EFFECTS)
    return Progress(path, path, stage, jnp.int32(0)), problem.count_rows(), jnp.asarray(problem.valid())


@compiled_quickly()
def _descend(
    problem: Problem, progress: Progress, tol: Scalar, limit: Count, budget: Count | np.int32
) -> tuple[Path, Flag]:
    """Up to `budget` sweeps of the stage, and whether it has stopped."""
    path, stage = progress.path, progress.stage
    problem = winsorised(problem, progress.best.at.z, stage >= _TRIAL)
    end, last = path.steps + budget, stage == _POLISH
    tol = jnp.where(last, tol, jnp.maximum(tol, _TRIAL_TOLERANCE))
    limit = jnp.where(last | (stage == _COEFFICIENTS), limit, jnp.minimum(limit, _TRIAL_SWEEPS))

    def stopped(path: Path) -> Flag:
        return (path.descent.status != statuses.RUNNING) | (path.steps >= limit)

    def once(path: Path) -> Path:
        return Path(advance(problem, path.descent, tol), path.steps + 1)

    path = lax.while_loop(lambda path: ~stopped(path) & (path.steps < end), once, path)
    return path, stopped(path)


def _components(problem: Problem, path: Path) -> Count:
    return jnp.sum(path.at.iterate.live[0, : problem.parameters.rank], dtype=jnp.int32)


def _improves(problem: Problem, trial: Path, best: Path) -> Flag:
    """Whether a trial's free energy is the lower, with each component allowed the cost of one at the noise edge.

    Chance alone puts the noise's strongest direction near that edge, so the first component is allowed less.
    """
    loss, values = trial.at.expected.loss, [trial.at.value, best.at.value]
    if loss.likelihood is not True or holds_dispersion(loss):  # compare at the same parameters
        judged = winsorised(problem, best.at.z)
        values = [
            at.divergence + expect(judged, loss, at.z, at.z_variance, trial.at.expected.dispersion).value
            for at in (trial.at, best.at)
        ]
    new, old = (jnp.maximum(_components(problem, path) - (1 - _FIRST_ALLOWANCE), 0) for path in (trial, best))
    return values[0] - values[1] < (new - old) * cost_at_the_edge(problem)


@compiled_quickly()
def _next_stage(problem: Problem, progress: Progress) -> Progress:
    """Keep the better of the two paths, and start what follows.

    The first trial fills every component. A strong component can hide a weak one, so further trials add one, and
    twice as many after each success, until a trial of one fails. A trial that needed an allowance is the last,
    since a component at the noise edge hides nothing. Under a robust loss each adds one, lest a good component
    bring in others that fit outliers.
    """
    path, stage, k = progress.path, progress.stage, problem.parameters.rank
    tried, status = stage == _TRIAL, path.descent.status
    best = select(~tried | _improves(problem, path, progress.best), path, progress.best)
    grew = _components(problem, best) > _components(problem, progress.best)
    count = jnp.where(tried, jnp.where(grew & (progress.added < k), 2 * progress.added, 1), k)
    count = jnp.where(holds_dispersion(problem.likelihood.loss), 1, count)
    finished = (_components(problem, best) == k) | (tried & ~grew & (progress.added == 1))
    finished |= tried & grew & (best.at.value > progress.best.at.value)
    failed = ~tried & ((status == statuses.DIVERGED) | (status == statuses.NON_FINITE))
    stage = jnp.select(
        [failed | (stage == _POLISH), stage == _COEFFICIENTS, finished], [_DONE, _EFFECTS, _POLISH], _TRIAL
    )
    iterate = best.at.iterate
    if problem.parameters.effects:
        iterate = select(stage == _EFFECTS, with_effects(problem, best.at), iterate)
    if k:
        iterate = when(stage == _TRIAL, lambda _: with_components(problem, best.at, count), iterate)
    resumed = best._replace(
        descent=best.descent._replace(status=jnp.int32(statuses.RUNNING), idle=jnp.int32(0))
    )
    if holds_dispersion(problem.likelihood.loss):  # its outcomes are winsorised anew
        resumed = best._replace(descent=Descent.starting(best.at))
    path = select(stage == _POLISH, resumed, best.restarted(iterate))
    return Progress(path, best, stage.astype(jnp.int32), count.astype(jnp.int32))


@compiled_quickly()
def _conclude(problem: Problem, path: Path, valid: Flag) -> tuple[Estimate, Blocks, BySide]:
    """The estimate, the rows' covariances and the priors' variances. A row with no data gets its prior."""
    parameters, at, k = problem.parameters, path.at, problem.parameters.rank
    embedding, coefficients = parameters.split(at.iterate.x)
    signs = jnp.ones(parameters.width, problem.dtype).at[:k].set(component_signs(embedding[:, :k]))
    unmeasured = for_each_row(parameters, at.variances) * ~problem.measured[:, None]
    covariances = from_triangles(at.covariances * outer_triangles(signs) + diagonal_triangles(unmeasured))
    likelihood, df = problem.with_loss(at.expected.loss).likelihood, at.df(problem)
    valid &= jnp.all(jnp.isfinite(at.z))  # no sweep accepts such a point, so it came with the input
    value, learns_noise = at.value, likelihood.loss.estimates_dispersion
    if holds_dispersion(likelihood.loss):  # of the outcomes as they were given
        value = (
            at.divergence
            + expect(problem, likelihood.loss, at.z, at.z_variance, at.expected.dispersion).value
        )
    status = jnp.where(path.descent.status == statuses.RUNNING, statuses.MAX_STEPS, path.descent.status)
    estimate = Estimate(
        x=jnp.where(
            valid,
            parameters.join(embedding * in_use(problem, at.iterate.live) * signs, coefficients),
            jnp.nan,
        ),
        z=at.z,
        value=value,
        steps=path.steps,
        status=jnp.where(valid, status, statuses.BAD_INPUT).astype(jnp.int32),
        effective_rank=_components(problem, path),
        separated=jnp.zeros(len(embedding), problem.dtype),
        df=df,
        score_ratio=at.expected.dispersion if learns_noise else likelihood.score_ratio(at.z, df),
    )
    return estimate, covariances, at.variances


class Learned(NamedTuple):
    """A posterior, and the iterate from which a fit of higher rank can go on."""

    posterior: Variational
    iterate: Iterate


def learn(
    problem: Problem,
    tol: Scalar,
    limit: Count,
    start: Iterate | None = None,
) -> Learned:
    """Minimise the free energy, with as many of the problem's components as the data support."""
    progress, counts, valid = _begin(problem, start)
    problem = replace(problem, counts=counts)

    def descend(state: tuple[Progress, Flag], budget: Count | np.int32) -> tuple[Progress, Flag]:
        path, stopped = _descend(problem, state[0], tol, limit, budget)
        return state[0]._replace(path=path), stopped

    def stage(progress: Progress) -> Progress:
        return _next_stage(problem, descend((progress, valid), limit + 1)[0])

    # In slices, for Ctrl-C. No name is left on an old state, since those are large.
    if eager(problem, tol, limit):
        first = _FIRST_SLICE // (len(problem.X) * (problem.parameters.width + 1))
        while int(progress.stage) != _DONE:
            progress = in_slices(descend, lambda state: state[1], (progress, valid), first)[0]
            progress = _next_stage(problem, progress)
    else:
        progress = lax.while_loop(lambda progress: progress.stage != _DONE, stage, progress)
    best = progress.best
    estimate, covariances, variances = _conclude(problem, best, valid)
    penalty = NormalPenalty(variances, best.at.expected.dispersion, problem.parameters)
    posterior = Variational(
        replace(problem.with_loss(best.at.expected.loss), penalty=penalty), estimate, covariances
    )
    return Learned(posterior, best.at.iterate)
