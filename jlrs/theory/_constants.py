"""The constants of Bastani's Assumptions 2 to 4, and the bounds of Theorem 7."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jlrs._data.checks import confidence_level
from jlrs._jax.types import Numbers
from jlrs._measurements import Measurements
from jlrs.losses import LossLike
from jlrs.theory._instance import Instance


@dataclasses.dataclass(frozen=True)
class Constants:
    """The assumptions' constants. Means over the sample stand in for expectations.

    Attributes:
        d, k, n: the sizes.
        sigma_min, sigma_max: the extreme singular values of the true factor.
        x_max: the largest entry of any measurement matrix.
        k_loss: the Lipschitz constant of the loss's first two derivatives near the truth.
        sigma_noise: the largest subgaussian scale of the first three derivatives at the truth.
        sigma_curvature: that of the second derivative's random part, which is 0 on a canonical link.
        mu: the mean first derivative, which Assumption 2 takes to be 0.
        mu_max, mu_0: the largest second or third derivative, and the smallest second derivative.
        lambda_0: the least mean of `<X, M>^2` over symmetric M of unit norm.
        information_ratio: the extreme eigenvalues of the score's covariance relative to the Hessian,
            which Assumption 4 takes to be 1.
        derivative_bounds: the mean absolute first three derivatives, at their worst within sigma_min / 2.
    """

    d: int
    k: int
    n: int
    sigma_min: float
    sigma_max: float
    x_max: float = 1.0
    k_loss: float = 1.0
    sigma_noise: float = 1.0
    sigma_curvature: float = 0.0
    mu: float = 0.0
    mu_max: float = 1.0
    mu_0: float = 1.0
    lambda_0: float = 1.0
    information_ratio: tuple[float, ...] = (1.0, 1.0)
    derivative_bounds: tuple[float, ...] = (1.0, 1.0, 0.0)

    def as_printed(self) -> "Constants":
        """With the paper's conventions that upper constants are at least 1 and lower ones at most 1."""
        return dataclasses.replace(
            self,
            mu_0=min(self.mu_0, 1),
            lambda_0=min(self.lambda_0, 1),
            x_max=max(self.x_max, 1),
            sigma_noise=max(self.sigma_noise, 1),
            sigma_max=max(self.sigma_max, 1),
            mu_max=max(self.mu_max, 1),
            k_loss=max(self.k_loss, 1),
        )


class Bounds(NamedTuple):
    """With `sample_size` measurements or more, a minimiser within `radius` of the truth is within `error`."""

    sample_size: float
    radius: float
    error: float


def _subgaussian(values: Float[np.ndarray, " n"]) -> float:
    """The least s with `mean(exp(t (values - mean))) <= exp(s^2 t^2 / 2)` on a grid of t."""
    if (spread := values.std()) <= 1e-12 * np.abs(values).max():
        return 0.0
    t = np.outer([-1, 1], np.geomspace(0.01, 10, 20)).reshape(-1, 1)
    logs = np.logaddexp.reduce(t * (values - values.mean()) / spread, axis=1) - np.log(len(values))
    return float(spread * np.sqrt(np.max(2 * logs / t[:, 0] ** 2)))


def curvature_noise(p: Instance) -> Float[np.ndarray, " n"]:
    """The part of the second derivative that is random given the measurement."""
    expected = (
        np.asarray(p.loss.information(jnp.asarray(p.z), p.y)) if p.loss.likelihood else p.slopes[1].mean()
    )
    return p.slopes[1] - expected


def measure(p: Instance) -> Constants:
    first, second, third = p.slopes
    reach = np.linalg.norm(p.S / 2, axis=(1, 2)) * (p.sigma[0] * p.sigma[-1] + p.sigma[-1] ** 2 / 4)
    nearby = p.z + np.linspace(-1, 1, 41)[:, None] * reach
    worst = [np.abs(p.derivative(nearby, order)).max(axis=0) for order in (1, 2, 3)]
    ratios = np.linalg.eigvals(np.linalg.pinv(p.J.T * second @ p.J) @ (p.J.T * first**2 @ p.J)).real
    return Constants(
        p.d,
        p.k,
        p.n,
        sigma_min=float(p.sigma[-1]),
        sigma_max=float(p.sigma[0]),
        x_max=float(np.abs(p.A).max()),
        k_loss=float(np.max(worst[1:])),
        sigma_noise=max(map(_subgaussian, p.slopes)),
        sigma_curvature=_subgaussian(curvature_noise(p)),
        mu=float(first.mean()),
        mu_max=float(np.abs([second, third]).max()),
        mu_0=float((second - curvature_noise(p)).min()),
        lambda_0=float(p.design_spectrum[0]),
        information_ratio=(float(ratios.min()), float(ratios.max())),
        derivative_bounds=tuple(float(values.mean()) for values in worst),
    )


def constants(theta: Numbers, X: Measurements, y: Numbers, *, loss: LossLike = "gaussian") -> Constants:
    """Measure the constants on data (X, y) whose true factor is theta. d can be at most 40."""
    with jax.enable_x64(True):
        return measure(Instance(theta, X, y, loss))


def printed_bounds(c: Constants, delta: float) -> dict[int, float]:
    """The right-hand side of each of Bastani's lemmas, by its number."""
    c, d, k, n = c.as_printed(), c.d, c.k, c.n
    noise = c.mu_max + (3 + math.sqrt(72 * math.log(12 / delta) / n)) * c.sigma_noise
    mean = c.sigma_noise * c.x_max * math.sqrt(8 * d * k * math.log(8 * d * k / delta) / n)
    fourth = (c.x_max * c.sigma_max) ** 2 * c.sigma_noise
    third = 160 * c.x_max**4 * c.sigma_max**5 * d**4 * k**2.5
    return {
        11: mean,
        12: 2 * k**0.5 * c.sigma_max * mean,
        13: fourth * math.sqrt(128 * d * k**3 * math.log(8 * (d * k) ** 2 / delta) / n),
        14: _over(4 * (d * k) ** 2 * c.x_max**4 * math.log(4 * (d * k) ** 2 / delta), c.lambda_0),
        15: c.mu_0 * c.lambda_0 * c.sigma_min**2
        - fourth * math.sqrt(160 * d**2 * k**6 * math.log(6 * (d * k) ** 2 / delta) / n),
        16: noise,
        17: 3 / c.sigma_min,
        18: 48 * c.x_max**3 * c.sigma_max**4 * d**3 * k**2 * (c.k_loss + noise),
        19: third * (c.k_loss + noise),
        20: third * (c.k_loss + c.mu_max + 15 * c.sigma_noise),
    }


def repaired_bounds(c: Constants, delta: float) -> dict[int, float]:
    """The same, repaired. The bounds for Lemmas 19 and 20 hold within sigma_min / 2 of the truth."""
    d, k, n, b = c.d, c.k, c.n, 2 * c.d * c.x_max
    mean = d * c.x_max * c.sigma_noise * math.sqrt(2 * math.log(8 * d**2 / delta) / n)
    random = (
        k * (b * c.sigma_max) ** 2 * c.sigma_curvature * math.sqrt(2 * math.log(8 * (d * k) ** 2 / delta) / n)
    )
    (c1, c2, c3), tau = c.derivative_bounds, c.sigma_max + c.sigma_min / 2
    third = c3 * (b * tau) ** 3 + 3 * c2 * b**2 * tau
    return {
        11: mean,
        12: 2 * c.sigma_max * mean,
        13: random,
        14: _over(8 * (d * c.x_max) ** 2 * math.log(4 * (d * k - k * (k - 1) / 2) / delta), c.lambda_0),
        15: c.mu_0 * c.lambda_0 * c.sigma_min**2 - 2 * mean - random,
        18: c2 * (b * tau) ** 2 + c1 * b,
        19: third,
        20: third + c1 * b * tau / (c.sigma_min / 2) ** 2,
    }


def _over(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0 else math.inf


def theorem7(constants: Constants, delta: float = 0.05, *, repaired: bool = False) -> Bounds:
    """Theorem 7 at `constants.n` measurements, with probability 1 - delta, as printed or as repaired.

    The repaired sample size is where the bound on the Hessian's least eigenvalue turns positive, and the
    design condition holds. Both versions are far too pessimistic to plan a study by.
    """
    confidence_level(delta, np.float64)
    if repaired:
        c, bounds = constants, repaired_bounds(constants, delta)
        ideal, least = c.mu_0 * c.lambda_0 * c.sigma_min**2, bounds[15]
        size = max(bounds[14], c.n * _over(ideal - least, ideal) ** 2)
        return Bounds(size, min(c.sigma_min / 2, max(least, 0) / bounds[20]), _over(2 * bounds[12], least))
    c, bounds = constants.as_printed(), printed_bounds(constants, delta)
    ideal, scale = c.mu_0 * c.lambda_0 * c.sigma_min**2, (c.x_max * c.sigma_max) ** 4 * c.sigma_noise**2
    size = _over(640 * c.d**2 * c.k**6 * scale * math.log(12 * (c.d * c.k) ** 2 / delta), ideal)
    return Bounds(
        size, min(c.sigma_min, ideal * c.sigma_min / (2 * bounds[20])), _over(4 * bounds[12], ideal)
    )
