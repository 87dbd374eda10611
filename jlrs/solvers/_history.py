"""A record of a solver's progress."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._model.objective import Objective, Point
from jlrs._progress import note_step
from jlrs._tracing import as_pytree, concrete, replace


class History(eqx.Module):
    """Values at the start and after each step. Under `jit` or `vmap`, NaN pads them to `max_steps + 1`.

    `metric` holds the user's function of the factor, and is None if none was given.
    """

    objective: Array
    gradient_norm: Array
    metric: Array | None

    def _trimmed(self, steps: Array) -> "History":
        """Without the padding, where the number of steps is known."""
        if not concrete(steps) or steps.ndim:
            return self
        return jax.tree.map(lambda values: values[: int(steps) + 1], self)


class Recorder(eqx.Module):
    """What watches the steps: a history being filled in, a live status line, or both."""

    history: History | None
    metric: Callable[[Array], Array] | None
    live: bool = eqx.field(static=True)

    @classmethod
    def asked_for(
        cls, history: Any, objective: Objective, limit: Array, dtype: Any, live: bool = False
    ) -> "Recorder | None":
        """What the `history` argument of `fit` asks for."""
        if history is False or history is None:
            return cls(None, None, True) if live else None
        if not concrete(limit) or not (history is True or callable(history)):
            raise ValueError(
                "history must be True or a function of the factor, and max_steps must not be traced."
            )

        def blank(*shape: int) -> Array:
            return jnp.full((int(limit) + 1, *shape), jnp.nan, dtype)

        if history is True:
            return cls(History(blank(), blank(), None), None, live)
        theta = jax.ShapeDtypeStruct((objective.layout.structure.height, objective.layout.rank), dtype)
        return cls(
            History(blank(), blank(), blank(*jax.eval_shape(history, theta).shape)), as_pytree(history), live
        )

    def record(self, objective: Objective, point: Point, step: Array) -> "Recorder":
        if self.live:
            jax.debug.callback(note_step, step, point.value)
        if self.history is None:
            return self
        metric = None if self.metric is None else self.metric(objective.layout.theta(point.x))
        row = History(point.value, jnp.linalg.norm(objective.gradient(point)), metric)
        history = jax.tree.map(
            lambda column, value: column.at[step].set(value.astype(column.dtype)), self.history, row
        )
        return replace(self, history=history)
