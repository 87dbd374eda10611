import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

from jlrs import losses

EXACT = {
    "logistic 0": (losses.Logistic(), 0, lambda z: mpmath.log1p(mpmath.exp(z))),
    "logistic 1": (losses.Logistic(), 1, lambda z: mpmath.log1p(mpmath.exp(-z))),
    "binomial": (losses.Binomial(7), 2, lambda z: 7 * mpmath.log1p(mpmath.exp(z)) - 2 * z),
    "poisson": (losses.Poisson(), 3, lambda z: mpmath.exp(z) - 3 * z),
    "gaussian": (losses.Gaussian(), 3, lambda z: (z - 3) ** 2 / 2),
    "huber": (losses.Huber(2.0), 1, lambda z: (z - 1) ** 2 / 2 if abs(z - 1) < 2 else 2 * (abs(z - 1) - 1)),
}


@pytest.mark.parametrize("case", EXACT)
@pytest.mark.parametrize(("dtype", "far", "rtol"), [(np.float64, 700, 1e-12), (np.float32, 80, 1e-5)])
def test_values_and_three_derivatives_match_high_precision(case, dtype, far, rtol):
    loss, y, exact = EXACT[case]
    z = np.array([-far, -40, -2.5, 0, 2.0**-20, 0.25, 40, far], dtype)
    function = lambda z: loss(z, dtype(y))  # noqa: E731
    for order in range(4):
        with mpmath.workdps(far // 2 + 30):
            expected = [float(mpmath.diff(exact, mpmath.mpf(float(v)), order)) for v in z]
        tiny = np.finfo(dtype).tiny
        np.testing.assert_allclose(loss.derivative(jnp.asarray(z), dtype(y), order), expected, rtol, tiny)
        np.testing.assert_allclose(jax.jit(jax.vmap(function))(z), expected, rtol, tiny)
        function = jax.grad(function)


@pytest.mark.parametrize("mean", [0.05, 10.1, 400.0])
def test_poisson_draws_have_the_poisson_distribution(mean):
    draws = np.asarray(losses.Poisson().sample(jax.random.key(0), np.full(40_000, np.log(mean)), 1.0))
    counts = np.arange(draws.max() + 1)
    found = np.cumsum(np.bincount(draws.astype(int))) / len(draws)
    assert np.abs(found - stats.poisson.cdf(counts, mean)).max() < stats.kstwo.isf(1e-3, len(draws))
