"""From the `loss` argument to a `Loss`."""

from collections.abc import Callable
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jlrs._data.checks import one_of
from jlrs._jax.derivatives import lifted
from jlrs._jax.tracing import as_pytree
from jlrs.losses._base import Loss
from jlrs.losses._binomial import Binomial, Logistic
from jlrs.losses._counts import NegativeBinomial, Poisson
from jlrs.losses._gaussian import Gaussian, Huber
from jlrs.losses._ordinal import Ordinal


class _Function(Loss):
    """A user's plain function."""

    function: Callable[[Array, Array], Array]

    def __call__(self, z: Array, y: Array) -> Array:
        value = self.function(z, y)
        if jnp.shape(value) != jnp.broadcast_shapes(jnp.shape(z), jnp.shape(y)):
            raise ValueError(
                f"loss must return one value for each measurement, not shape {jnp.shape(value)}."
            )
        return value.astype(jnp.result_type(z))

    def _with_its_arrays(self, z: jax.ShapeDtypeStruct) -> Loss:
        return _Function(lifted(self.function, z, z))

    @property
    def _built_in(self) -> bool:
        return False

    @property
    def name(self) -> str:
        function = self.function
        while hasattr(function, "func"):
            function = function.func
        return getattr(function, "__name__", "custom")


_NAMED: dict[str, Callable[[], Loss]] = {
    "gaussian": Gaussian,
    "logistic": Logistic,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "huber": Huber,
}


LossLike: TypeAlias = str | Loss | type[Loss] | Callable[[Array, Array], Array]


def _resolve(loss: LossLike) -> Loss:
    """The loss that a name, an object or a function stands for."""
    if isinstance(loss, Loss):
        return loss
    if loss in ("binomial", Binomial):
        raise ValueError("The binomial loss needs the numbers of trials: pass jlrs.losses.Binomial(trials).")
    if loss in ("ordinal", Ordinal):
        raise ValueError("The ordinal loss needs the number of levels: pass jlrs.losses.Ordinal(levels).")
    if isinstance(loss, type) and issubclass(loss, Loss):
        return loss()
    if callable(loss):
        return _Function(as_pytree(cast(Callable[[Array, Array], Array], loss)))
    one_of("loss", loss, _NAMED)
    return _NAMED[loss]()
