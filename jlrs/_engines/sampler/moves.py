"""Markov moves that leave `exp(-energy)` as it is, given a precision that does not depend on the point moved."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from jaxtyping import Array, Float

from jlrs._engines.sampler.factored import Factored, Vectors
from jlrs._engines.sampler.variates import Variates
from jlrs._jax.host import xp
from jlrs._jax.loops import while_loop
from jlrs._jax.types import Flag, Scalar

PerMember: TypeAlias = Float[Array, " batch"]
Slope: TypeAlias = Callable[
    [Vectors], tuple[PerMember, Vectors]
]  # of a change: the energy's rise and gradient

_NEWTON_ACCEPTANCE, _HAMILTONIAN_ACCEPTANCE = 0.6, 0.8
_SHORTEST = 1e-3
_MEMORY = 0.1  # the weight of the newest sweep in a running mean
# A time of pi / 2 suits a normal point, but masses often overstate the curvature.
_SEARCH_TRAJECTORY, _TRAJECTORY = 1.5, 4.0
_MOST_LEAPS = 64


class Phase(NamedTuple):
    """The warm-up first searches, with moves that need not be reversible, and then only tunes."""

    searching: Flag
    tuning: Flag


def running_mean(mean: Array, newest: Array, phase: Phase) -> Array:
    """Over the warm-up. A search moves too fast for any but the newest to count."""
    return xp.where(phase.searching, newest, mean + _MEMORY * (newest - mean))


def gibbs(precision: Factored, gradient: Vectors, normals: Vectors, relaxation: float) -> Vectors:
    """The change for a quadratic energy. A relaxation between 1 and 2 overshoots the mean, as Adler's does."""
    shake = (relaxation * (2 - relaxation)) ** 0.5 * normals
    return precision.colour(shake - relaxation * precision.whiten(gradient))


def _decide(
    rise: Array, momentum: Array, step: Array, aim: float, phase: Phase, variates: Variates
) -> tuple[Array, Array]:
    """Which proposals are accepted, and the step tuned toward the aim."""
    chance = xp.fmax(xp.exp(xp.minimum(-rise - momentum, 0)), 0)  # NaN is refused
    chance = xp.where(phase.searching & (rise < 0), 1, chance)
    rate = xp.where(phase.searching, 0.6, 0.2 * phase.tuning).astype(step.dtype)
    return variates.uniform(*chance.shape) < chance, xp.clip(
        step * xp.exp(rate * (chance - aim)), _SHORTEST, 1
    )


def metropolis_newton(
    precision: Factored,
    gradient: Vectors,
    normals: Vectors,
    slope: Slope,
    step: PerMember,
    phase: Phase,
    variates: Variates,
) -> tuple[Vectors, PerMember]:
    """The change and the next step. Each member proposes a share of its Newton step, with noise to match."""
    spread = xp.sqrt(step * (2 - step))
    whitened = spread * normals - step * precision.whiten(gradient)
    rise, there = slope(change := precision.colour(whitened))
    back = (step * precision.whiten(there) - whitened) / spread
    momentum = xp.sum(back**2 - normals**2, axis=0) / 2
    accepted, step = _decide(rise, momentum, step, _NEWTON_ACCEPTANCE, phase, variates)
    return xp.where(accepted, change, 0), step


def hamiltonian(
    precision: Factored,
    gradient: Vectors,
    normals: Vectors,
    slope: Slope,
    step: Scalar,
    phase: Phase,
    variates: Variates,
) -> tuple[Vectors, Scalar]:
    """The same for members that depend on each other, and so move together. The precisions are their masses."""
    length = step * (0.5 + 0.5 * variates.uniform())

    def leap(state: tuple[Array, ...]) -> tuple[Array, ...]:
        change, momentum, force, _, left = state
        momentum = momentum - length / 2 * force
        rise, there = slope(change := change + length * precision.colour(momentum))
        force = precision.whiten(there)
        return change, momentum - length / 2 * force, force, rise, left - 1

    duration = xp.where(phase.searching, _SEARCH_TRAJECTORY, _TRAJECTORY)
    leaps = xp.minimum(xp.ceil(duration / step), _MOST_LEAPS).astype(xp.int32)
    start: tuple[Array, ...] = (
        xp.zeros_like(gradient),
        normals,
        precision.whiten(gradient),
        xp.zeros_like(step),
        leaps,
    )
    change, momentum, _, rise, _ = while_loop(lambda state: state[-1] > 0, leap, start)
    gain = xp.sum(momentum**2 - normals**2) / 2
    accepted, step = _decide(rise, gain, step, _HAMILTONIAN_ACCEPTANCE, phase, variates)
    return xp.where(accepted, change, 0), step
