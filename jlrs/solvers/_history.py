"""A record of a solver's progress."""

import math
from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jlrs._display.progress import note_step
from jlrs._jax.bounds import in_range
from jlrs._jax.memory import require_memory
from jlrs._jax.padding import trim
from jlrs._jax.programs import needs_jax
from jlrs._jax.tracing import as_pytree, concrete, replace
from jlrs._jax.types import Count, Factor, Scalar
from jlrs._linalg.arithmetic import probe
from jlrs._model.objective import Point, QuotientObjective

Watch: TypeAlias = bool | Callable[[Factor], Array]


class History(eqx.Module):
    """Values at the start and after each step. Under `jit` or `vmap`, NaN pads them to `max_steps + 1`.

    `metric` holds the user's function of the factor, and is None if none was given. With learned priors,
    `objective` is the sum of the losses at each sweep's draw, and `gradient_norm` is the Monte Carlo error
    that `tol` bounds, as it was last measured.
    """

    objective: Float[Array, " steps"]
    gradient_norm: Float[Array, " steps"]
    metric: Float[Array, "steps ..."] | None

    def _trimmed(self, steps: Array) -> "History":
        """Without the padding, where the number of steps is known."""
        if not concrete(steps) or steps.ndim:
            return self
        return jax.tree.map(lambda values: trim(values, int(steps) + 1, 0), self)


class Recorder(eqx.Module):
    """What watches the steps: a history being filled in, a live status line, or both."""

    history: History | None
    metric: Callable[[Array], Array] | None
    live: bool = eqx.field(static=True)

    @classmethod
    def asked_for(
        cls,
        history: Watch | None,
        objective: QuotientObjective,
        limit: Count,
        dtype: DTypeLike,
        live: bool = False,
    ) -> "Recorder | None":
        """What the `history` argument of `fit` asks for."""
        if history is False or history is None:
            return cls(None, None, True) if live else None
        if not concrete(limit) or not (history is True or callable(history)):
            raise ValueError(
                "history must be True or a function of the factor, and max_steps must not be traced."
            )

        def blank(*shape: int) -> Array:
            size = 4 * (int(limit) + 1) * math.prod(shape) * np.dtype(dtype).itemsize
            require_memory("The history", size, "lower max_steps")
            return jnp.full((int(limit) + 1, *shape), jnp.nan, dtype)

        if history is True:
            return cls(History(blank(), blank(), None), None, live)
        structure, metric = objective.parameters.structure, as_pytree(history)
        factor = jax.eval_shape(
            structure.natural, jax.ShapeDtypeStruct((structure.height, structure.rank), dtype)
        )
        in_range("history", metric, factor, lambda: probe(factor.shape, dtype).astype(factor.dtype))
        found = jax.eval_shape(history, factor)
        values = blank(*found.shape).astype(jnp.result_type(dtype, 1j) if found.dtype.kind == "c" else dtype)
        return cls(History(blank(), blank(), values), metric, live)

    @needs_jax
    def record(self, objective: QuotientObjective, point: Point, step: Count) -> "Recorder":
        norm = point.value if self.history is None else jnp.linalg.norm(objective.gradient(point))
        structure, theta = objective.parameters.structure, objective.parameters.theta(point.x)
        return self.write(step, point.value, norm, structure.natural(structure.constrain(theta)))

    def write(self, step: Count, value: Scalar, gradient_norm: Scalar, theta: Factor) -> "Recorder":
        if self.live:
            jax.debug.callback(note_step, step, value)
        if self.history is None:
            return self
        row = History(value, gradient_norm, None if self.metric is None else self.metric(theta))
        history = jax.tree.map(
            lambda column, value: column.at[step].set(value.astype(column.dtype)), self.history, row
        )
        return replace(self, history=history)
