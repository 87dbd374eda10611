"""What every loss provides, with defaults from autodiff."""

import abc
import functools
import re
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jlrs._data.layout import Layout
from jlrs._jax.tracing import replace
from jlrs._jax.types import AnyArray
from jlrs._linalg.arithmetic import ratio, resolution


class Loss(eqx.Module):
    """Base class of losses. Only `__call__` is required.

    Class attributes: `outcomes` words the accepted values of y for error messages; `estimates_dispersion`
    says that the noise variance is a free parameter; `likelihood` is True for a normalised negative
    log-likelihood, False for a loss that is none, and None to have the data checked for it;
    `concordance` is a C with `|third derivative| <= C * second derivative`, which certificates need.
    """

    outcomes: ClassVar[str] = "finite numbers"
    estimates_dispersion: ClassVar[bool] = False
    likelihood: ClassVar[bool | None] = None
    concordance: ClassVar[float | None] = None

    @abc.abstractmethod
    def __call__(self, z: Array, y: Array) -> Array:
        """The loss of each measurement."""

    @property
    def name(self) -> str:
        """The name shown in summaries."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def derivative(self, z: Array, y: Array, order: int = 1) -> Array:
        """The elementwise derivative in z of the given order."""
        return _derivative(self, z, y, order)

    def information(self, z: Array, y: Array) -> Array:
        """The expected second derivative; by default the observed one."""
        return self.derivative(z, y, 2)

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        """What drives the bias: `E[l3] - 2 E[l1 l2] / dispersion`, where lj is the j-th derivative.

        By default observed values stand in for expected ones. The product is left out if the curvature is
        free of y, as it is on a canonical link, since its expectation is then zero.
        """
        first, second, third = (self.derivative(z, y, order) for order in (1, 2, 3))
        other = self.derivative(z, jnp.roll(y, 1), 2)
        canonical = jnp.all(jnp.abs(other - second) <= 1e-5 * jnp.mean(jnp.abs(second)))
        return third - jnp.where(canonical, 0, 2 * ratio(first * second, dispersion))

    def safe_curvature(self, z: Array, y: Array) -> Array:
        """A non-negative curvature for the solver to use far from the optimum."""
        slope, curvature = self.derivative(z, y), self.derivative(z, y, 2)
        typical = jnp.mean(jnp.abs(curvature))
        flat = (curvature <= 0) & (slope != 0)
        return jnp.where(flat, jnp.where(typical > 0, typical, 1), jnp.abs(curvature))

    def accepts(self, y: AnyArray) -> AnyArray:
        """Which outcomes are in range. It may be given NumPy or JAX arrays."""
        return y == y

    def refit(self, z: Array, y: Array, weights: Array, freedom: Array) -> "Loss":
        """This loss with its own parameters estimated, given `freedom` residual degrees of freedom."""
        return self

    def held_out(self, z: Array, y: Array) -> Array:
        """The loss in a form that compares fits with different values of its own parameters."""
        return self(z, y)

    def mean(self, z: Array) -> Array:
        """The expected outcome."""
        raise ValueError(f"The {self.name} loss has no mean: subclass jlrs.losses.Loss and define mean(z).")

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        """Draw outcomes. `noise` is a standard deviation, for families that have a free one."""
        raise ValueError(f"The {self.name} loss cannot draw outcomes: pass sampler=, or define its sample.")

    @property
    def _built_in(self) -> bool:
        """Whether all of the code is known, as it is not for a subclass or a function."""
        return type(self).__module__.startswith(f"{__package__}.")

    def _aligned(self, layout: Layout) -> "Loss":
        """With any built-in parameter that it has for each line or cell taken at the measurements."""
        name = next((name for name in ("trials", "dispersion", "delta") if hasattr(self, name)), None)
        if name is None or (own := getattr(self, "_axes", None)) is None:
            return self
        return replace(self, **{name: layout.aligned(name, getattr(self, name), own.value)})

    @property
    def _has_noise(self) -> bool:
        """Whether an outcome is z plus noise, whose variance is estimated or given."""
        return self.estimates_dispersion

    @property
    def _categorical(self) -> bool:
        """Whether an outcome is one category, so that it cannot vary more than the model says."""
        return False

    @property
    def _dispersion(self) -> ArrayLike:
        """The dispersion, unless it is estimated."""
        return 1.0

    @property
    def _stays_finite(self) -> bool:
        """Whether it is known not to overflow at any z that a fit can reach."""
        return self._built_in

    @property
    def _needs_positive_z(self) -> bool:
        """Whether it is defined only there, as on the identity link of a count."""
        return False

    @property
    def _for_a_start(self) -> "Loss":
        """The loss that finds a first component: another, if this one's slopes at z = 0 show no way."""
        return self

    def _reach(self, z: Array) -> Array | None:
        """How far z can move before the information is quite another; None if nothing limits that."""
        return None

    def _effective_count(self, z: Array) -> Array | float:
        """For how many measurements each can stand, in making an estimate normal."""
        return 1.0

    def _score_weights(self, z: Array) -> Array | float:
        """How much each measurement counts when the slopes' variance is compared with the curvature."""
        return 1.0

    def _beside_an_intercept(self) -> "Loss":
        """This loss, leaving to the intercept any shift of z that its own parameters could make."""
        return self

    def _own_information(self, z: Array, weights: Array) -> tuple[Array, Array] | None:
        """For m parameters that a fit estimates, the (m, n) information that they share with z, and their own.

        None if their errors are uncorrelated with those of z, as a dispersion's are.
        """
        return None

    def _with_its_arrays(self, z: jax.ShapeDtypeStruct) -> "Loss":
        """This loss with every traced array that it uses among its leaves, so that it can be differentiated."""
        return self

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> tuple[Array, Array]:
        """Draw outcomes with precisions as near the weights as the family allows, and give those precisions."""
        y = self.sample(key, z, weights**-0.5)
        heeds_noise = jnp.any(y != self.sample(key, z, jnp.ones_like(weights)))
        return y, jnp.where(heeds_noise, weights, 1)

    def _noise_variance(self, z: Array, y: Array, weights: Array) -> Array:
        """Where the dispersion is estimated, the variance of the residuals at a weight of 1."""
        return 2 * mean_over(weights, weights * self.held_out(z, y))

    def _in_numpy(self, z: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The loss and its slope, where a formula is quicker than calling a small program."""
        return None

    def _for_sampling(self) -> "Loss":
        """The loss that a sampler takes as minus the log likelihood. It has this one's parameters."""
        return self

    def _refit_once(self, z: Array, y: Array, weights: Array, freedom: Array) -> "Loss":
        """`refit`, or one step of it, for a sampler that asks at every sweep."""
        return self.refit(z, y, weights, freedom)

    def _outcome_moments(self, z: Array) -> tuple[Array, Array]:
        """The mean and the variance of an outcome, at a weight and a dispersion of 1."""
        mean, slope = jax.jvp(self.mean, (z,), (jnp.ones_like(z),))
        return mean, ratio(slope**2, self.information(z, mean))

    def _at_an_end(self, y: Array) -> Array:
        """Which outcomes are the least or the greatest possible."""
        return y == 0

    def _saturated(self, z: Array, y: Array) -> Array:
        """Where the loss has flattened out on its way to an infimum at infinity.

        Nothing is known of its domain or its scale in z, so this goes by its shape where it is. On such a
        tail `slope * third / second**2` is 1 or more, and at a minimum it is less; `slope**2 / second` is
        about the loss that is still to be gained. Further out the slope underflows.
        """
        slope, second, third = (self.derivative(z, y, order) for order in (1, 2, 3))
        tail = (ratio(slope, second) * ratio(third, second) > 0.9) & (slope**2 < resolution(z.dtype) * second)
        return tail | ((slope == 0) & (z != 0) & (self.derivative(2 * z, y) == 0))


def mean_over(weights: Array, values: Array) -> Array:
    """The plain mean of the values whose weights are positive."""
    return jnp.mean(values, where=weights > 0)


@functools.partial(jax.jit, static_argnames="order")  # a fit asks dozens of times, and this traces once
def _derivative(loss: Loss, z: Array, y: Array, order: int) -> Array:
    if order == 0:
        return loss(z, y)
    return jax.jvp(lambda z: _derivative(loss, z, y, order - 1), (z,), (jnp.ones_like(z),))[1]
