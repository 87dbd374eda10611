"""Critical values: by SciPy where they are concrete, and by quadrature under `jit`."""

import numpy as np
import scipy
from jax.scipy.special import betainc, gammaincc, ndtr, ndtri
from jaxtyping import Array, Float

from jlrs._jax.derivatives import constant, without_derivative_in
from jlrs._jax.driver import map_in_batches
from jlrs._jax.host import xp
from jlrs._jax.loops import fori_loop
from jlrs._jax.programs import compiled, needs_jax, portable
from jlrs._jax.tracing import as_array, concrete
from jlrs._jax.types import Count, PerTarget, Scalar
from jlrs._linalg.arithmetic import eps, probe, ratio

_NORMAL_DRAWS = 8000  # a 95% quantile of the maximum to about 1%
_FEWEST_BEYOND = 40  # draws in the tail, below which its quantile is too noisy to use


def critical(tail: Scalar, residual_df: Scalar) -> Array:
    """The t with `P(|T| > t) = tail` for Student's T. With infinite degrees of freedom it is normal."""
    if concrete(tail, residual_df):
        return as_array(
            -scipy.special.stdtrit(np.maximum(residual_df, 1.0), np.asarray(tail, float) / 2), tail.dtype
        )
    return _critical(tail, residual_df)


@compiled()
def _critical(tail: Scalar, residual_df: Scalar) -> Array:
    z, nu = -ndtri(tail / 2), xp.clip(residual_df, 1, 1000)
    nodes, weights = np.array(np.polynomial.legendre.leggauss(48), tail.dtype)
    end = xp.minimum(xp.pi / 2, (z + 8) / xp.sqrt(nu))

    # With t = sqrt(nu) tan(angle), the density is proportional to cos(angle)^(nu - 1).
    def density(angle: Array) -> Array:
        return xp.abs(xp.cos(angle)) ** (nu - 1)

    def beyond(angle: Array) -> Array:
        return (end - angle) / 2 * (weights @ density(angle + (end - angle) * (nodes + 1) / 2))

    def newton(_: Array, angle: Array) -> Array:
        """The tail is convex, so from below the steps rise to the root."""
        return angle + (beyond(angle) - tail * total) / density(angle)

    total = beyond(xp.zeros_like(z))
    small = xp.sqrt(nu) * xp.tan(fori_loop(20, newton, xp.arctan(z / xp.sqrt(nu))))
    inverse = 1 / residual_df  # whose square, unlike that of infinity, has a derivative
    large = z + z * (z * z + 1) * inverse / 4 + z * (5 * z**4 + 16 * z * z + 3) * inverse**2 / 96
    return xp.where(residual_df < 1000, small, large)


def sidak(tail: Scalar, count: Count | int) -> Array:
    """The tail for each of `count` normal intervals that keeps their joint one, whatever their correlation."""
    return -xp.expm1(xp.log1p(-tail) / count)


@needs_jax
def tail_of_maximum(tail: Scalar, loadings: Float[Array, "draws targets"], count: Count | int) -> Array:
    """The same, exactly but for simulation error, for errors that are `standard normals @ loadings`."""
    unit = loadings * ratio(1.0, xp.linalg.norm(loadings, axis=0))
    draws = probe((_NORMAL_DRAWS, len(unit)), unit.dtype)
    largest = map_in_batches(lambda draw: xp.max(xp.abs(draw @ unit)), draws, unit.shape[1])
    found = xp.clip(2 * ndtr(-xp.quantile(largest, 1 - tail)), sidak(tail, count), tail)
    return xp.where(tail * _NORMAL_DRAWS >= _FEWEST_BEYOND, found, sidak(tail, count))


def p_value(statistic: Array, df: Array, residual_df: Scalar) -> Array:
    """For a Wald statistic: from F(df, residual_df) for `statistic / df`, or in the limit chi-squared."""
    # Only float64 keeps the digits of `betainc` at many degrees of freedom. Box's expansion takes over once the
    # square of its term is below what that function would lose.
    nu = without_derivative_in(xp.minimum(residual_df, 1e12), True)  # `betainc` has none there
    size = nu + df / 2 - 1
    term, scaled = df * (df * df - 4) / (48 * size * size), size * xp.log1p(statistic / nu) / 2
    first, second = gammaincc(df / 2, scaled), gammaincc(df / 2 + 2, scaled)
    expanded = (term**2 + size**-4 < eps(statistic) * nu) & (nu > 10 * df)
    fisher = betainc(constant(xp.where(expanded, 1, nu)) / 2, df / 2, nu / (nu + statistic))
    return xp.where(expanded, first + term * (second - first), fisher)


@portable()
def _ends(estimate: PerTarget, stderr: PerTarget, factor: Scalar) -> tuple[PerTarget, PerTarget]:
    unbounded = xp.isinf(stderr)
    half = xp.where(unbounded, 0, stderr) * factor
    return xp.where(unbounded, -xp.inf, estimate - half), xp.where(unbounded, xp.inf, estimate + half)


def ends(estimate: PerTarget, stderr: PerTarget, tail: Scalar, df: Scalar) -> tuple[PerTarget, PerTarget]:
    """The lower and upper ends: the whole line where the standard error is infinite."""
    return _ends(estimate, stderr, critical(tail, df))
