"""Losses: elementwise functions of the linear predictor `z` and the outcome `y`.

Each is a negative log-likelihood up to terms free of `z`, unless it says otherwise. Derivatives come from
autodiff. Any pure function `(z, y)` also serves as a loss; subclass `Loss` to add a mean, a range check or
a sampler.
"""

import abc
import functools
import re
from collections.abc import Callable
from typing import ClassVar, TypeAlias, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jlrs._checks import finite, one_of, require
from jlrs._linalg import eps, ratio, resolution
from jlrs._tracing import as_pytree, replace
from jlrs._types import AnyArray, Numbers

__all__ = ["Binomial", "Gaussian", "Huber", "Logistic", "Loss", "NegativeBinomial", "Poisson"]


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
        return type(self) in (Gaussian, Logistic, Binomial, Poisson, NegativeBinomial, Huber)

    @property
    def _stays_finite(self) -> bool:
        """Whether it is known not to overflow at any z that a fit can reach."""
        return self._built_in and not isinstance(self, Poisson)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> Array:
        """Draw outcomes whose precisions are the weights."""
        return self.sample(key, z, weights**-0.5)

    def _noise_variance(self, z: Array, y: Array, weights: Array) -> Array:
        """Where the dispersion is estimated, the variance of the residuals at a weight of 1."""
        return 2 * _mean_over(weights, weights * self.held_out(z, y))

    def _saturated(self, z: Array, y: Array) -> Array:
        """Where the loss has flattened out on its way to an infimum at infinity.

        Nothing is known of its domain or its scale in z, so this goes by its shape where it is. On such a
        tail `slope * third / second**2` is 1 or more, and at a minimum it is less; `slope**2 / second` is
        about the loss that is still to be gained. Further out the slope underflows.
        """
        slope, second, third = (self.derivative(z, y, order) for order in (1, 2, 3))
        tail = (ratio(slope, second) * ratio(third, second) > 0.9) & (slope**2 < resolution(z.dtype) * second)
        return tail | ((slope == 0) & (z != 0) & (self.derivative(2 * z, y) == 0))


def _mean_over(weights: Array, values: Array) -> Array:
    """The plain mean of the values whose weights are positive."""
    return jnp.mean(values, where=weights > 0)


def _flat_beside_zero(loss: Loss, z: Array, y: Array) -> Array:
    """`Loss._saturated` for the logit and log links, which bend most near z = 0."""
    slope, second = (jnp.abs(loss.derivative(z, y, order)) for order in (1, 2))
    return slope + second < resolution(z.dtype) * loss.derivative(jnp.zeros_like(z), y, 2)


def _proportion(key: Array, z: Array, trials: Array | int, weights: Array) -> Array:
    """The mean of `weights` binomial outcomes."""
    total = trials * weights
    rule = "a weight stands for that many outcomes averaged, so it must make a whole number of trials"
    require("weights", weights, jnp.abs(total - jnp.round(total)) <= 4 * eps(z) * total, rule)
    return jax.random.binomial(key, jnp.round(total), _sigmoid(z)).astype(z.dtype) / weights


@functools.partial(jax.jit, static_argnames="order")  # a fit asks dozens of times, and this traces once
def _derivative(loss: Loss, z: Array, y: Array, order: int) -> Array:
    if order == 0:
        return loss(z, y)
    return jax.jvp(lambda z: _derivative(loss, z, y, order - 1), (z,), (jnp.ones_like(z),))[1]


class Gaussian(Loss):
    """`(z - y)**2 / 2`, with the noise variance estimated from the residuals."""

    estimates_dispersion = True
    concordance: ClassVar[float | None] = 0.0
    likelihood = True

    def __call__(self, z: Array, y: Array) -> Array:
        return 0.5 * (z - y) * (z - y)

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return jnp.ones_like(z)

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        return jnp.zeros_like(z)

    def mean(self, z: Array) -> Array:
        return z

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return z + noise * jax.random.normal(key, z.shape, z.dtype)

    def _saturated(self, z: Array, y: Array) -> Array:
        return jnp.zeros(z.shape, bool)


# Autodiff through the usual softplus gives 1 - sigmoid(z), which is zero beyond z = 37. These rules keep
# every derivative a product of accurate factors.
@jax.custom_jvp
def _bell(z: Array) -> Array:
    tail = jnp.exp(-jnp.abs(z))
    return tail / (1 + tail) ** 2


@jax.custom_jvp
def _sigmoids(z: Array) -> tuple[Array, Array]:
    """Of z and of -z, which share their exponential."""
    tail = jnp.exp(-jnp.abs(z))
    return jnp.where(z > 0, 1, tail) / (1 + tail), jnp.where(z > 0, tail, 1) / (1 + tail)


@jax.custom_jvp
def _softpluses(z: Array) -> tuple[Array, Array]:
    """Of z and of -z."""
    rest = jnp.log1p(jnp.exp(-jnp.abs(z)))
    return jnp.maximum(z, 0) + rest, jnp.maximum(-z, 0) + rest


_softpluses.defjvps(lambda dz, _, z: (_sigmoids(z)[0] * dz, -_sigmoids(z)[1] * dz))
_sigmoids.defjvps(lambda dz, _, z: (_bell(z) * dz, -_bell(z) * dz))
_bell.defjvps(lambda dz, bell, z: -bell * jnp.tanh(z / 2) * dz)


def _sigmoid(z: Array) -> Array:
    return _sigmoids(z)[0]


def _binary(z: Array, successes: ArrayLike, failures: ArrayLike) -> Array:
    up, down = _softpluses(jnp.asarray(z, jnp.result_type(z, 1.0)))
    return successes * down + failures * up


class _Canonical(Loss):
    """A likelihood on its canonical link: its curvature is positive and free of y."""

    concordance = 1.0
    likelihood = True

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return self.derivative(z, y, 2)

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        return self.derivative(z, y, 3)

    def _saturated(self, z: Array, y: Array) -> Array:
        return _flat_beside_zero(self, z, y)


class Logistic(_Canonical):
    """`log(1 + exp(z)) - y z`, for outcomes 0 and 1."""

    outcomes = "0 or 1 (recode -1/+1 as (y + 1) / 2; for counts use jlrs.losses.Binomial(trials))"

    def __call__(self, z: Array, y: Array) -> Array:
        return _binary(z, y, 1 - y)

    def accepts(self, y: AnyArray) -> AnyArray:
        return (y == 0) | (y == 1)

    def mean(self, z: Array) -> Array:
        return _sigmoid(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return jax.random.bernoulli(key, _sigmoid(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> Array:
        return _proportion(key, z, 1, weights)


class Binomial(_Canonical):
    """`trials log(1 + exp(z)) - y z`, for y successes. `trials` is a number, or one for each measurement.

    Its mean is the probability of one success, so that it is defined for new measurements.
    """

    trials: Array
    outcomes = "numbers of successes, from 0 to the number of trials"

    def __init__(self, trials: Numbers) -> None:
        self.trials = finite("trials", trials)
        require("trials", self.trials, self.trials >= 0, "it cannot be negative")

    def __call__(self, z: Array, y: Array) -> Array:
        return _binary(z, y, self.trials - y)

    def accepts(self, y: AnyArray) -> AnyArray:
        return (y >= 0) & (y <= self.trials)

    def mean(self, z: Array) -> Array:
        return _sigmoid(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return jax.random.binomial(key, self.trials, _sigmoid(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> Array:
        return _proportion(key, z, self.trials, weights)


class Poisson(_Canonical):
    """`exp(z) - y z`, for counts."""

    outcomes = "counts, which are 0 or more"

    def __call__(self, z: Array, y: Array) -> Array:
        return jnp.exp(z) - y * z

    def safe_curvature(self, z: Array, y: Array) -> Array:
        # With exp(z) alone, a count far above its mean asks for a step of y / exp(z).
        return jnp.maximum(jnp.exp(z), (jnp.exp(z) + y) / 2)

    def accepts(self, y: AnyArray) -> AnyArray:
        return y >= 0

    def mean(self, z: Array) -> Array:
        return jnp.exp(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        return jax.random.poisson(key, jnp.exp(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> Array:
        return self.sample(key, z + jnp.log(weights), 1.0) / weights


class NegativeBinomial(Loss):
    """Counts with mean `exp(z)` and variance `mean + dispersion * mean**2`.

    Without `dispersion`, a fit estimates it by likelihood, adjusted for the number of parameters;
    `fit.loss.dispersion` is the estimate. Its intervals take the dispersion as known.
    """

    dispersion: Array
    adaptive: bool = eqx.field(static=True)
    outcomes = Poisson.outcomes
    likelihood = True
    concordance = 1.0

    def __init__(self, dispersion: Numbers | None = None) -> None:
        self.adaptive = dispersion is None
        self.dispersion = finite("dispersion", 1.0 if dispersion is None else dispersion)
        require("dispersion", self.dispersion, self.dispersion > 0, "it must be positive")

    def __call__(self, z: Array, y: Array) -> Array:
        return _binary(z + jnp.log(self.dispersion), y, 1 / self.dispersion)

    def information(self, z: Array, y: Array) -> Array:
        return _sigmoid(z + jnp.log(self.dispersion)) / self.dispersion

    def skewness(self, z: Array, y: Array, dispersion: Array) -> Array:
        return self.information(z, y)

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return jnp.maximum(self.derivative(z, y, 2), jnp.abs(self.derivative(z, y)) / 2)

    def accepts(self, y: AnyArray) -> AnyArray:
        return y >= 0

    def held_out(self, z: Array, y: Array) -> Array:
        size = 1 / self.dispersion
        return self(z, y) + jax.lax.lgamma(size) - jax.lax.lgamma(y + size)

    def refit(self, z: Array, y: Array, weights: Array, freedom: Array) -> Loss:
        if not self.adaptive:
            return self
        leverage = 1 - jnp.maximum(freedom, 0) / jnp.sum(weights > 0)

        def adjusted(logarithm: Array) -> Array:  # Cox and Reid's term, with equal leverages
            loss = replace(self, dispersion=jnp.exp(logarithm))
            terms = weights * loss.held_out(z, y) - leverage / 2 * _softpluses(z + logarithm)[0]
            return jnp.sum(jnp.where(weights > 0, terms, 0))

        # One secant step; the fit alternates it with steps in z until neither moves.
        now = jnp.log(self.dispersion)
        slope, ahead = jax.vmap(jax.grad(adjusted))(jnp.stack([now, now + 0.05]))
        step = jnp.clip(ratio(-0.05 * slope, ahead - slope, -jnp.sign(slope)), -1.5, 1.5)
        return replace(self, dispersion=jnp.exp(jnp.clip(now + step, -8, 8)))

    def mean(self, z: Array) -> Array:
        return jnp.exp(z)

    def sample(self, key: Array, z: Array, noise: ArrayLike) -> Array:
        for_rate, for_count = jax.random.split(key)
        rate = jax.random.gamma(for_rate, 1 / self.dispersion, z.shape, z.dtype) * self.dispersion
        return jax.random.poisson(for_count, rate * jnp.exp(z)).astype(z.dtype)

    def _sample_weighted(self, key: Array, z: Array, weights: Array) -> Array:
        total = replace(self, dispersion=self.dispersion / weights)
        return total.sample(key, z + jnp.log(weights), 1.0) / weights

    def _saturated(self, z: Array, y: Array) -> Array:
        return _flat_beside_zero(self, z, y)


class Huber(Gaussian):
    """Half the squared residual up to `delta`, and linear beyond. It is no likelihood.

    Without `delta`, a fit sets it to 1.345 robust standard deviations of its own residuals, so that the
    units of y do not matter; `fit.loss.delta` is the value used.
    """

    delta: Array
    adaptive: bool = eqx.field(static=True)
    likelihood = False
    concordance = None

    def __init__(self, delta: Numbers | None = None) -> None:
        self.adaptive = delta is None
        self.delta = finite("delta", 1.345 if delta is None else delta)
        require("delta", self.delta, self.delta > 0, "it must be positive")

    def __call__(self, z: Array, y: Array) -> Array:
        inside = jnp.abs(z - y) <= self.delta
        near = jnp.where(inside, z - y, 0)
        return jnp.where(inside, 0.5 * near * near, self.delta * (jnp.abs(z - y) - self.delta / 2))

    def safe_curvature(self, z: Array, y: Array) -> Array:
        return jnp.minimum(1, ratio(self.delta, jnp.abs(z - y), 1.0))

    def held_out(self, z: Array, y: Array) -> Array:
        return jnp.abs(z - y) if self.adaptive else self(z, y)

    def refit(self, z: Array, y: Array, weights: Array, freedom: Array) -> Loss:
        if not self.adaptive:
            return self
        size = jnp.where(weights > 0, jnp.abs(z - y), jnp.nan)
        inflation = jnp.sqrt(jnp.sum(weights > 0) / jnp.maximum(freedom, 1))
        deviation = jnp.nanmedian(size) / 0.6744897501960817 * inflation
        # An exact fit of most of the data must not drive delta to zero.
        floor = jnp.maximum(eps(z) ** 0.5 * _mean_over(weights, jnp.abs(y)), jnp.finfo(z.dtype).tiny)
        return replace(self, delta=jnp.maximum(1.345 * deviation, floor).astype(z.dtype))

    def _noise_variance(self, z: Array, y: Array, weights: Array) -> Array:
        # From the absolute residuals, so that outliers count little; normal noise gets its variance.
        return jnp.pi / 2 * _mean_over(weights, jnp.sqrt(weights) * jnp.abs(z - y)) ** 2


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

    @property
    def name(self) -> str:
        return getattr(getattr(self.function, "func", self.function), "__name__", "custom")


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
    if isinstance(loss, type) and issubclass(loss, Loss):
        return loss()
    if callable(loss):
        return _Function(as_pytree(cast(Callable[[Array, Array], Array], loss)))
    one_of("loss", loss, _NAMED)
    return _NAMED[loss]()
