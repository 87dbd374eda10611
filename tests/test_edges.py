"""Intervals for a value near the edge of its range."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jlrs
from jlrs._inference.edges import Curve

close = np.testing.assert_allclose


@given(st.floats(0.01, 10), st.floats(-2, 2), st.floats(-3, 3), st.floats(0.01, 1))
def test_a_curve_rises_and_its_deviate_inverts_it(stderr, curvature, t, step):
    curve = Curve(jnp.array(1.0), jnp.array(stderr), jnp.array(curvature * stderr))
    assert curve.at(t) < curve.at(t + step)
    close(curve.deviate(curve.at(t)), t, atol=1e-8)


@pytest.fixture(scope="module")
def fit():
    """Rank 1, with a first row 2.5 standard errors from zero."""
    rng, (rows, cols) = np.random.default_rng(0), np.triu_indices(30, 1)
    theta, noise = np.append(0.0, np.ones(29)), rng.normal(size=len(rows)) / 10
    noise[rows == 0] += 2.5 * 0.1 / 29**0.5 - noise[rows == 0].mean()
    return jlrs.fit(jlrs.Entries(rows, cols, (30, 30)), theta[rows] * theta[cols] + noise, 1)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_small_square_reaches_as_far_as_the_square_of_its_root(fit, sign):
    root, error = abs(fit.factor[0, 0]), fit.row_covariance([0])[0, 0, 0] ** 0.5
    found = fit.interval(fit.cells([0], [0]) if sign > 0 else lambda M: -M[0, 0])
    near, far = (found.lower, found.upper) if sign > 0 else (-found.upper, -found.lower)
    close(far, (root + stats.t.ppf(0.975, found.df) * error) ** 2, 0.03)
    assert -0.1 * far < near < (root - 1.96 * error) ** 2 + 0.05 * far and not found.doubtful


@pytest.mark.long
def test_tests_and_draws_agree_with_limits_that_are_not_symmetric(fit):
    cell = fit.cells([0], [0])
    found = fit.interval(cell)
    close([fit.wald_test(cell, end).pvalue for end in (found.lower, found.upper)], 0.05, 1e-5)
    draws = fit.draw(cell, 4000)
    close([np.mean(draws < found.lower), np.mean(draws > found.upper)], 0.025, atol=0.008)


@pytest.mark.long
def test_a_small_diagonal_entry_is_covered(optimised):
    theta = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 2)))[0] * [1.3, 1.1]
    theta[0] *= 0.09 / np.linalg.norm(theta[0])
    study = jlrs.simulate(theta, "gaussian", n=2000, loss="logistic", replicates=600, key=0, progress=False)
    assert study.coverage()[0] >= 0.92 and study.doubtful.mean() < 0.1


@pytest.mark.extended
def test_a_small_squared_distance_is_covered(optimised):
    theta = np.random.default_rng(0).normal(size=(6, 1))
    theta[1] = theta[0] + 0.1

    def distance(M):
        return M[0, 0] + M[1, 1] - 2 * M[0, 1]

    study = jlrs.simulate(theta, "gaussian", n=200, targets=distance, replicates=2000, key=0, progress=False)
    assert study.coverage()[0] >= 0.92
