"""The accelerated factored gradient descent of Zhou, Cao and Gu."""

from typing import Any

from jaxtyping import Array

from jlrs._checks import whole
from jlrs._model.objective import Objective
from jlrs.manifold import align
from jlrs.solvers._agd import AGD
from jlrs.solvers._projection import project_aligned
from jlrs.solvers._tuning import positive


class AFGD(AGD):
    """`AGD` with its iterates kept in Omega(U0), the factors aligned with the start. Only for "psd".

    Args:
        eta, gamma: as in `AGD`.
        projection_tol, projection_steps: `tol` and `steps` of `project_aligned`.
    """

    projection_tol: Any
    projection_steps: Any

    def __init__(
        self,
        eta: Any = None,
        gamma: Any = None,
        *,
        projection_tol: Any = None,
        projection_steps: int | None = None,
    ) -> None:
        super().__init__(eta, gamma)
        self.projection_tol = positive("projection_tol", projection_tol)
        self.projection_steps = (
            None if projection_steps is None else whole("projection_steps", projection_steps)
        )

    def check(self, objective: Objective) -> None:
        if not objective.layout.structure.orthogonal:
            raise ValueError('AFGD is defined only for structure="psd": use AGD() or the default solver.')

    def confine(self, objective: Objective, x: Array, v: Array, start: Array) -> tuple[Array, Array]:
        layout = objective.layout
        U0 = layout.theta(start)
        V = project_aligned(layout.theta(v), U0, tol=self.projection_tol, steps=self.projection_steps)
        return layout.with_theta(x, align(layout.theta(x), U0)), layout.with_theta(v, V)
