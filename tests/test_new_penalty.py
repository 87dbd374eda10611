"""A penalty that the core has never seen: a prior variance for each column of the factor, and for the effects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

import jlrs
from jlrs._model.penalty import Penalty


class Priors(Penalty):
    columns: jax.Array
    effects: jax.Array

    def __call__(self, factor, effects):
        return (jnp.sum(self.columns * factor**2) + self.effects * jnp.sum(effects**2)) / 2


@pytest.mark.extended
@pytest.mark.parametrize("direct", [True, False])
def test_the_fit_and_its_posterior_intervals_match_least_squares(direct, rng):
    rows, cols = np.divmod(rng.permutation(12 * 9)[:90], 9)
    precisions = np.tile([0.3, 1.5, 2.0], 21)

    def z(x):
        A, B = np.split(x[:-1].reshape(21, 3), [12])
        return x[-1] + A[rows, 2] + B[cols, 2] + np.sum(A[rows, :2] * B[cols, :2], axis=1)

    y = z(rng.normal(size=64)) + 0.1 * rng.normal(size=90)
    runs = [
        least_squares(
            lambda x: np.append(z(x) - y, precisions**0.5 * x[:-1]),
            start,
            "3-point",
            xtol=1e-14,
            ftol=1e-15,
            gtol=1e-12,
        )
        for start in rng.normal(size=(5, 64))
    ]
    best = min(runs, key=lambda run: run.cost)
    leverages = np.sum(best.jac[:90] @ np.linalg.pinv(best.jac.T @ best.jac, 1e-10) * best.jac[:90], axis=1)

    X, penalty = jlrs.Entries(rows, cols, (12, 9)), Priors(jnp.array([0.3, 1.5]), jnp.array(2.0))
    model = {"structure": "rectangular", "intercept": True, "effects": "both"}
    fit = jlrs.fit(X, y, 2, ridge=penalty, solver=jlrs.solvers.Newton(direct), **model)
    interval = fit.interval(X)
    assert fit.converged and interval.method == "posterior"
    np.testing.assert_allclose(fit.objective, best.cost, 1e-9)
    np.testing.assert_allclose(interval.estimate, z(best.x), atol=1e-5)
    np.testing.assert_allclose(interval.stderr**2, fit.dispersion * leverages, 1e-4)
    np.testing.assert_allclose(fit.interval("row_effects").estimate, best.x[2:36:3], atol=1e-5)
