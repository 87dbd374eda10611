"""The accelerated factored gradient descent of Zhou, Cao and Gu."""

from jlrs._data.checks import whole
from jlrs._jax.types import Flat, Numbers, Scalar
from jlrs._model.objective import QuotientObjective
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

    projection_tol: Scalar | None
    projection_steps: int | None

    def __init__(
        self,
        eta: Numbers | None = None,
        gamma: Numbers | None = None,
        *,
        projection_tol: Numbers | None = None,
        projection_steps: int | None = None,
    ) -> None:
        super().__init__(eta, gamma)
        self.projection_tol = positive("projection_tol", projection_tol)
        self.projection_steps = (
            None if projection_steps is None else whole("projection_steps", projection_steps)
        )

    def check(self, objective: QuotientObjective) -> None:
        if not objective.parameters.structure.orthogonal:
            raise ValueError('AFGD is defined only for structure="psd": use AGD() or the default solver.')

    def confine(self, objective: QuotientObjective, x: Flat, v: Flat, start: Flat) -> tuple[Flat, Flat]:
        parameters = objective.parameters
        if parameters.rank == 0:
            return x, v
        U0 = parameters.theta(start)
        V = project_aligned(parameters.theta(v), U0, tol=self.projection_tol, steps=self.projection_steps)
        return parameters.with_theta(x, align(parameters.theta(x), U0)), parameters.with_theta(v, V)
