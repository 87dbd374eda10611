"""Nesterov's accelerated gradient descent."""

from typing import NamedTuple

import jax.numpy as jnp

from jlrs._jax.loops import select
from jlrs._jax.types import Flat, Numbers, Scalar
from jlrs._model.objective import Point, QuotientObjective
from jlrs.solvers._loop import Solver, Step
from jlrs.solvers._tuning import Tuning, descend, positive


class Momentum(NamedTuple):
    v: Flat
    start: Flat
    tuning: Tuning


class AGD(Solver):
    """Nesterov's method for strongly convex functions, applied to the factor as it stands.

    Args:
        eta: the step size for the summed objective. By default it is the inverse of the horizontal
            Hessian's largest eigenvalue, with backtracking.
        gamma: the strong convexity. By default it is that Hessian's smallest eigenvalue, and the momentum
            restarts whenever it points uphill.
    """

    eta: Scalar | None
    gamma: Scalar | None

    def __init__(self, eta: Numbers | None = None, gamma: Numbers | None = None) -> None:
        self.eta, self.gamma = positive("eta", eta), positive("gamma", gamma)

    def init(self, objective: QuotientObjective, point: Point) -> Momentum:
        return Momentum(point.x, point.x, Tuning.unmeasured(objective, point))

    def confine(self, objective: QuotientObjective, x: Flat, v: Flat, start: Flat) -> tuple[Flat, Flat]:
        """Where a subclass keeps the two sequences in a set."""
        return x, v

    def step(self, objective: QuotientObjective, point: Point, state: Momentum, goal: Scalar) -> Step:
        tuning = state.tuning.refreshed(objective, point, self.eta, self.gamma)
        alpha = jnp.sqrt(tuning.eta * tuning.gamma)
        ahead = objective.evaluate((alpha * state.v + point.x) / (1 + alpha))
        if self.gamma is None:  # momentum that overshoots into an overflow is dropped
            ahead = select(jnp.isfinite(ahead.value), ahead, point)
        gradient = objective.gradient(ahead)
        new, eta = descend(objective, ahead, gradient, tuning.eta, self.eta is None)
        v = (1 - alpha) * state.v + alpha * ahead.x - alpha / tuning.gamma * gradient
        x, v = self.confine(objective, new.x, v, state.start)
        if self.gamma is None:
            v = jnp.where((gradient @ (new.x - point.x) > 0) | (eta < tuning.eta), x, v)
        following = Momentum(v, state.start, tuning._replace(eta=eta))
        return Step(new._replace(x=x), following, tuning.error(gradient))
