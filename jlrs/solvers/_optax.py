"""Any optax optimiser as a solver."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jlrs._jax.imports import optax
from jlrs._jax.types import Scalar
from jlrs._model.objective import Point, QuotientObjective
from jlrs.solvers._loop import Solver, Step
from jlrs.solvers._tuning import Tuning


class Optax(Solver):
    """An optax optimiser, line search included; `optax.lbfgs()` by default.

    Each new optimiser object compiles anew, so make the solver once and reuse it.
    """

    optimizer: "optax.GradientTransformation | None" = eqx.field(static=True, default=None)

    def _transformation(self) -> "optax.GradientTransformationExtraArgs":
        return optax.with_extra_args_support(optax.lbfgs() if self.optimizer is None else self.optimizer)

    def _trial(self) -> Array:
        """Three steps on a fixed quadratic, which tell one optimiser's settings from another's."""

        def value(x: Array) -> Array:
            return x @ (jnp.arange(1, 4) * x)

        transformation, x = self._transformation(), jnp.ones(3)
        state = transformation.init(x)
        for _ in range(3):
            at, grad = jax.value_and_grad(value)(x)
            update, state = transformation.update(grad, state, x, value=at, grad=grad, value_fn=value)
            x += update
        return x - 1

    def init(self, objective: QuotientObjective, point: Point) -> PyTree[Array]:
        state = self._transformation().init(point.x)
        return state, objective.gradient(point), Tuning.unmeasured(objective, point)

    def step(self, objective: QuotientObjective, point: Point, state: PyTree[Array], goal: Scalar) -> Step:

        @jax.custom_jvp
        def value(x: Array) -> Array:
            return objective.evaluate(x).value

        @value.defjvp
        def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            at = objective.evaluate(primals[0])  # the objective's own gradient has the fast kernels
            return at.value, objective.gradient(at) @ tangents[0]

        before, gradient, tuning = state
        update, after = self._transformation().update(
            gradient, before, point.x, value=point.value, grad=gradient, value_fn=value
        )
        after = jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), after, before)
        new = objective.evaluate(point.x + update.astype(point.x.dtype))
        known = optax.tree.get(after, "grad")  # a line search has computed it
        gradient = objective.gradient(new) if known is None else known
        tuning = tuning.refreshed(objective, new, tuning.eta, tuning.gamma)
        stuck = (known is not None) & jnp.all(new.x == point.x)
        return Step(new, (after, gradient, tuning), tuning.error(gradient), stuck)
