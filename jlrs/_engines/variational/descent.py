"""Sweeps until the free energy has settled: how long each step is, and when to stop."""

from typing import NamedTuple

import jax.numpy as jnp

from jlrs._engines.variational.free_energy import Evaluated
from jlrs._engines.variational.sweep import Pace, sweep
from jlrs._jax.loops import select
from jlrs._jax.types import Count, Flat, Scalar
from jlrs._model import statuses
from jlrs._model.problem import Problem

_MOMENTUM, _BUILD_UP = 0.5, 3  # after t good sweeps it is t / (t + 3), as Nesterov's, up to this bound
_QUICK = 0.6  # a sweep that shrinks the movement to this share needs no momentum, which would overshoot
_RECOVERY = 1.5  # of the step after a good sweep; a bad one is retried plainly, and then halves it
_SHORTEST_STEP = 1e-9
_NEAR = 0.01  # a movement from which the whole Hessian is used; any sooner, it kills weak components
_PATIENCE = 30  # sweeps in which the free energy falls by no more than the tolerance and its rounding error
_STILL_MOVING = 0.3  # in z; on a separated outcome each Newton step moves by about 1


class Descent(NamedTuple):
    """The sweeps from one start."""

    at: Evaluated
    status: Count
    sweeps: Count
    step: Scalar
    change: Flat  # of the means in the last sweep; zero if that was undone
    movement: Scalar
    streak: Count  # good but slow sweeps in a row
    mark: Scalar  # the free energy when it last changed by more than that
    idle: Count  # sweeps since then

    @classmethod
    def starting(cls, at: Evaluated) -> "Descent":
        """From `at.iterate`, which the first sweep evaluates."""
        zero, none, far = jnp.zeros((), at.z.dtype), jnp.int32(0), jnp.full((), jnp.inf, at.z.dtype)
        return cls(
            at, jnp.int32(statuses.RUNNING), none, zero, jnp.zeros_like(at.iterate.x), far, none, far, none
        )


def advance(problem: Problem, now: Descent, tol: Scalar) -> Descent:
    """One more sweep. It is undone if it raised the free energy."""
    old = now.at
    first = now.sweeps == 0
    has_components = jnp.any(now.at.iterate.live[:, : problem.parameters.rank])
    momentum = (
        jnp.minimum(now.streak / (now.streak + _BUILD_UP), _MOMENTUM).astype(tol.dtype) * has_components
    )
    pace = Pace(now.step, momentum * now.change, jnp.any(now.change != 0), now.movement < _NEAR)
    new, accepted, change, movement = sweep(problem, old, pace)
    at = select(accepted, new, old)

    changed = jnp.abs(at.value - now.mark) > at.expected.rounding + tol
    idle = jnp.where(changed, 0, now.idle + 1)
    # Priors keep the embedding finite, so only the coefficients can run off, and they do so before it is in use.
    moving = (jnp.abs(new.z - old.z) > _STILL_MOVING) & ~jnp.any(old.iterate.live) & ~first
    moving &= (problem.observations.used() > 0) & (not new.expected.loss._has_noise)
    ran_off = jnp.any(moving & problem.with_loss(new.expected.loss).likelihood.saturated(new.z))
    settled = accepted & (movement < tol) & ~jnp.any(moving) & jnp.all(new.iterate.live == old.iterate.live)
    # Rounding error or a kink in the loss can hide the last of the descent, but not a step that promised more.
    stuck = ~first & (now.step < _SHORTEST_STEP)
    settled |= (stuck | (idle >= _PATIENCE)) & (jnp.minimum(movement, now.movement) < 10 * _NEAR)
    status = jnp.select(
        [~jnp.isfinite(at.value), accepted & ran_off, settled, stuck],
        [statuses.NON_FINITE, statuses.DIVERGED, statuses.CONVERGED, statuses.STALLED],
        statuses.RUNNING,
    )
    step = jnp.where(
        accepted, jnp.minimum(now.step * _RECOVERY, 1), jnp.where(pace.accelerated, now.step, now.step / 2)
    )
    return Descent(
        at,
        status.astype(jnp.int32),
        now.sweeps + 1,
        jnp.where(first, 1, step),
        jnp.where(accepted, change, 0),
        jnp.where(accepted, movement, now.movement),
        jnp.where(accepted & ~first & (movement > _QUICK * now.movement), now.streak + 1, 0),
        jnp.where(changed, at.value, now.mark),
        idle,
    )
