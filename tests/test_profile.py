"""Likelihood-ratio limits, and the targets that need them."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from grids import long
from scipy import optimize, stats

import jlrs

close = np.testing.assert_allclose


def constrained(objective, target, start, rise):
    """The least and greatest values of the target where the objective has risen by at most so much."""

    def excess(value):
        held = {"type": "eq", "fun": lambda x: target(x) - value}
        found = optimize.minimize(objective, start, method="SLSQP", constraints=held, tol=1e-10)
        return found.fun - objective(start) - rise

    def limit(step):
        while excess(target(start) + step) < 0:
            step *= 1.5
        return optimize.brentq(excess, target(start), target(start) + step, xtol=1e-7)

    return limit(-0.1), limit(0.1)


@pytest.mark.parametrize(
    ("loss", "structure", "ridge"), [long("logistic", "psd", 0.0), long("gaussian", "rectangular", 2.0)]
)
def test_limits_are_those_of_a_constrained_fit(loss, structure, ridge, rng):
    theta, A = oracle.factor(rng, 4, [1.5, 1.2]), rng.normal(size=(700, 4, 4)) / 3
    y = oracle.outcomes(loss, rng, oracle.measure(A, theta @ theta.T), 1.0)
    fit = jlrs.fit(jlrs.Dense(A), y, 2, loss=loss, structure=structure, ridge=ridge)

    def matrix(x):
        return x.reshape(-1, 2)[:4] @ x.reshape(-1, 2)[-4:].T

    def objective(x):
        return oracle.LOSSES[loss](oracle.measure(A, matrix(x)), y)[0].sum() + ridge / 2 * x @ x

    def targets(M, np=jnp):
        return np.array([M[0, 1], M[2, 2], np.sum(M**2)])

    found = fit.interval(targets, method="profile", level=0.9)
    quantile = stats.t.ppf(0.95, 700 - 12) if loss == "gaussian" else stats.norm.ppf(0.95)
    start, rise = np.ravel(fit.factor), float(fit.dispersion) * quantile**2 / 2
    expected = [
        constrained(objective, lambda x, j=j: targets(matrix(x), np)[j], start, rise) for j in range(3)
    ]
    close(np.transpose([found.lower, found.upper]), expected, atol=1e-5)
    close(found.estimate, targets(fit.matrix()), 1e-12)
    assert found.upper[2] - found.estimate[2] > 1.05 * (found.estimate[2] - found.lower[2])
    with pytest.raises(ValueError, match="rests on the likelihood"):
        fit.interval(targets, method="profile", covariance="sandwich")


@pytest.mark.long
def test_a_linear_model_has_students_limits_and_an_empty_row_has_none(rng):
    """It has enough parameters for matrix-free steps."""
    rows, cols, c = rng.integers(0, 169, 900), rng.integers(0, 3, 900), rng.normal(size=900)
    y = rng.normal(size=170)[rows] + 0.5 * c + rng.normal(size=900)
    with pytest.warns(jlrs.FitWarning, match="row 169 has 0"):
        fit = jlrs.fit(
            jlrs.Entries(rows, cols, (170, 3)), y, 0, structure="rectangular", effects="rows", covariates=c
        )
    found = fit.interval(
        fit.cells([rows[0], 169], 0), covariates=np.ones(2), method="profile", covariance="model"
    )
    design = np.column_stack([c, rows[:, None] == np.unique(rows)])
    expected = sm.OLS(y, design).fit().t_test(np.r_[1, np.unique(rows) == rows[0]]).conf_int()[0]
    close(np.transpose([found.lower, found.upper]), [expected, [-np.inf, np.inf]], 1e-6)


def small_diagonal(rng):
    theta, A = oracle.factor(rng, 4, [1.5, 1.2]), rng.normal(size=(700, 4, 4))
    theta[0] = 0.01
    return jlrs.Dense(A), oracle.outcomes("gaussian", rng, oracle.measure(A, theta @ theta.T), 1.0)


def test_the_profile_of_a_small_diagonal_entry_stops_at_zero(rng):
    fit = jlrs.fit(*small_diagonal(rng), 2)
    cells = fit.cells([0, 1], [0, 2])
    found = fit.interval(cells, method="profile")
    assert not found.doubtful and 0 <= found.lower[0] < 1e-5 * found.stderr[0] < found.upper[0] < np.inf


@pytest.mark.extended
def test_a_limit_has_a_derivative_in_what_its_target_closes_over(rng):
    fit = jlrs.fit(*small_diagonal(rng), 2)
    value, slope = jax.jvp(
        lambda a: fit.interval(lambda M: a * M[1, 1], method="profile").upper, (2.0,), (1.0,)
    )
    close(slope, value / 2, 1e-5)


@pytest.mark.extended
def test_derivatives_of_the_limits(rng):
    (X, y), dy = small_diagonal(rng), rng.normal(size=700)

    def limits(t):
        found = jlrs.fit(X, y + t * dy, 2).interval(jlrs.Entries([0], [0], (4, 4)), method="profile")
        return jnp.append(found.lower, found.upper)

    before, now, after = (limits(t) for t in (-5e-3, 0.0, 5e-3))
    first, second = jax.jvp(jax.jacrev(limits), (0.0,), (1.0,))
    for found, expected in ((first, (after - before) / 1e-2), (second, (after - 2 * now + before) / 25e-6)):
        close(found, expected, 0, 1e-4 * abs(expected[1]))


def test_a_correction_stays_bounded_beside_a_tie(rng):
    """The expansion gives the top eigenvalue a bias of variance / gap. At a tie it is under a standard error."""
    A, noise = rng.normal(size=(700, 4, 4)), rng.normal(size=700)
    theta = oracle.factor(rng, 4, [1.0005, 1.0])
    noise -= A.reshape(700, -1) @ np.linalg.lstsq(A.reshape(700, -1), noise)[0]
    fit = jlrs.fit(jlrs.Dense(A), oracle.measure(A, theta @ theta.T) + noise, 2)
    found = fit.interval("eigenvalues")
    assert np.all(np.abs(found.estimate - 1) < found.stderr)
