"""Factored gradient descent."""

from jlrs._jax.types import Numbers, Scalar
from jlrs._model.objective import Point, QuotientObjective
from jlrs.solvers._loop import Solver, Step
from jlrs.solvers._tuning import Tuning, descend, positive


class FGD(Solver):
    """Gradient descent on the factor.

    Args:
        eta: the step size for the summed objective. By default it is the inverse of the horizontal
            Hessian's largest eigenvalue, with backtracking.
    """

    eta: Scalar | None

    def __init__(self, eta: Numbers | None = None) -> None:
        self.eta = positive("eta", eta)

    def init(self, objective: QuotientObjective, point: Point) -> Tuning:
        return Tuning.unmeasured(objective, point)

    def step(self, objective: QuotientObjective, point: Point, state: Tuning, goal: Scalar) -> Step:
        tuning, gradient = state.refreshed(objective, point, self.eta, state.gamma), objective.gradient(point)
        new, eta = descend(objective, point, gradient, tuning.eta, self.eta is None)
        return Step(new, tuning._replace(eta=eta), tuning.error(gradient))
