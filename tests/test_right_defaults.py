"""Targets that would be misread, numbers that float32 would lose, and the reference of a study's checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grids import long
from scipy import stats

import jlrs
from jlrs._inference.quantiles import p_value
from jlrs.losses import Binomial, NegativeBinomial, Poisson

close = np.testing.assert_allclose


@pytest.fixture(scope="module")
def fit():
    rng, (rows, cols) = np.random.default_rng(0), np.indices((9, 9)).reshape(2, -1)
    theta = rng.normal(size=(9, 2))
    return jlrs.fit(jlrs.Entries(rows, cols, (9, 9)), (theta @ theta.T).ravel() + rng.normal(size=81) / 20, 2)


@pytest.mark.parametrize(
    "target",
    [
        lambda M: M[9, 0],
        lambda M: M[0, -10],
        lambda M: M[jnp.array([0, 9]), 0],
        lambda M: jnp.linalg.eigvalsh(M)[9],
        lambda M: M[jnp.argmax(jnp.diag(M)) + 9, 0],
        jax.jit(lambda M: M[9]),
    ],
)
def test_an_index_out_of_range_is_refused(fit, target):
    for question in (fit.interval, fit.wald_test, lambda target: fit.draw(target, 10)):
        with pytest.raises(ValueError, match="index out of range"):
            question(target)


def test_functions_that_drop_indices_on_purpose_are_not_refused(fit):
    def target(M):
        positive = jnp.sort(M[0])[jnp.sum(M[0] > 0) - 1]
        return jnp.array(
            [M[jnp.triu_indices(9, 1)].mean(), M.at[9, 0].get(mode="clip"), positive, jnp.median(M)]
        )

    close(fit.interval(target, method="wald").estimate, target(fit.matrix()), 1e-8)


def test_an_index_out_of_range_is_refused_in_a_study_and_an_objective():
    with pytest.raises(ValueError, match="index out of range"):
        jlrs.simulate(np.ones((3, 1)), "gaussian", n=50, replicates=2, key=0, targets=lambda M: M[3, 0])
    with pytest.raises(ValueError, match="index out of range"):
        jlrs.minimize(lambda M: (M[3, 0] - 1) ** 2, np.ones((3, 1)))
    with pytest.raises(ValueError, match="index out of range"):
        jlrs.fit(*jlrs.observed(np.eye(3)), 1, history=lambda theta: theta[3, 0])


@pytest.mark.long
def test_a_traced_index_out_of_range_gets_no_interval(fit):
    found = jax.vmap(lambda i: fit.interval(lambda M: M[i, 0]))(jnp.array([8, 9]))
    close(found.stderr, [fit.interval(fit.cells([8], [0])).stderr[0], np.inf])


def test_a_complex_target_of_a_real_fit_keeps_both_parts(fit):
    found, parts = fit.interval(lambda M: M[0, 1] + 1j * M[1, 2]), fit.interval(fit.cells([0, 1], [1, 2]))
    for name in ("estimate", "stderr", "lower", "upper"):
        close(getattr(found, name), getattr(parts, name) @ np.array([1, 1j]), 1e-6)


def test_complex_weights_or_measurements_lose_no_part_on_a_real_fit(fit):
    A, cells = np.zeros((1, 9, 9), complex), fit.cells([0, 1], [1, 2])
    A[0, 0, 1], A[0, 1, 2] = 1, 1j
    for ask in (
        lambda: fit.interval(jlrs.Contrast(cells, [1, 1j])),
        lambda: fit.interval(jlrs.Dense(A)),
        lambda: fit.wald_test(cells, np.array([1, 1j])),
    ):
        with pytest.raises(ValueError, match="complex|real"):
            ask()


@pytest.mark.parametrize("loss", [NegativeBinomial(), long(Poisson()), long(Binomial(10**8))], ids=type)
def test_large_counts_are_not_taken_for_separation_in_float32(loss, rng):
    (A, B), (rows, cols) = rng.normal(size=(2, 60, 2)) / 2, rng.integers(0, 60, (2, 2000))
    mean = 1e7 * np.exp(np.sum(A[rows] * B[cols], 1) / 2)
    y = rng.negative_binomial(50, 50 / (50 + mean))
    X, model = jlrs.Entries(rows, cols, (60, 60)), {"structure": "rectangular", "intercept": True}
    single, double = (jlrs.fit(X, y.astype(kind), 2, loss=loss, **model) for kind in (np.float32, float))
    assert single.converged and single.factor.dtype == np.float32
    close(single.matrix(), double.matrix(), atol=0.01)


@pytest.mark.parametrize("dtype, accuracy", [(np.float32, 2e-4), (np.float64, 1e-8)])
def test_p_values_keep_their_digits_at_any_degrees_of_freedom(dtype, accuracy):
    df, residual, tail = np.meshgrid([1, 2, 5, 40, 1000], [3, 30, 300, 3e3, 9e4, 1e7], [0.5, 0.09, 0.001])
    statistic = df * stats.f.isf(tail, df, residual)
    close(jax.jit(p_value)(*map(dtype, (statistic, df, residual))), tail, 20 * accuracy, accuracy / 10)
    close(p_value(*map(dtype, (2.89, 1, np.inf))), stats.chi2.sf(2.89, 1), accuracy)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_counts_are_drawn_with_the_right_moments(dtype):
    means, draws = np.array([5, 900, 1100, 3e6, 1e8]), 40_000
    cases = [
        (Poisson(), np.log(means), means),
        (Binomial(10**9), np.log(means / (1e9 - means)), means * (1 - means / 1e9)),
        (NegativeBinomial(1e-9), np.log(means), means + 1e-9 * means**2),
    ]
    for loss, z, variances in cases[:2] if dtype is np.float32 else cases:
        y = np.asarray(loss.sample(jax.random.key(0), jnp.tile(dtype(z), (draws, 1)), 1.0), float)
        close(y.var(0), variances, 4 * (2.2 / draws) ** 0.5)
        assert np.all(abs(y.mean(0) - means) < 4 * (variances / draws) ** 0.5 + 2e-6 * means)
        close(stats.skew(y)[:3], means[:3] ** -0.5, atol=4 * (8 / draws) ** 0.5)


def _heavy(key, z):
    return z + jax.random.t(key, 3, z.shape)


def _wide(key, z):
    return z + 3 * jax.random.normal(key, z.shape)


@pytest.mark.parametrize(
    "options",
    [long({"loss": "huber", "sampler": _heavy}), long({"loss": lambda z, y: (z - y) ** 2, "sampler": _wide})],
)
def test_a_study_of_a_loss_that_is_no_likelihood_is_checked_against_the_sandwich(options):
    study = jlrs.simulate(np.full((3, 1), 2.0), "gaussian", n=1000, replicates=300, key=0, **options)
    close(study.whitened().var(0), 1, atol=4 * (2 / 300) ** 0.5)
    assert study.covariance_test().pvalue > 0.001 and study.coverage().mean() > 0.92
