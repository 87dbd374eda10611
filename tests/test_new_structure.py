"""A structure that the core has never seen: semidefinite with a trace of 1, which is not affine in the factor."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from scipy.optimize import least_squares

import jlrs
from jlrs.manifold._structures import Psd

close = np.testing.assert_allclose


class UnitTrace(Psd):
    name = "unit_trace"
    orthogonal = False

    def constrain(self, theta):
        return theta / jnp.linalg.norm(theta)

    def relaxed(self):
        return Psd(self.shape, self.signs)

    def gauge_size(self, rank):
        return super().gauge_size(rank) + 1

    def gauge(self, theta):
        rotations, keep_norm = super().gauge(theta)
        return jnp.concatenate([rotations, theta[None]]), np.append(keep_norm, False)


def matrix(x):
    return x.reshape(4, 2) @ x.reshape(4, 2).T / (x @ x)


@pytest.mark.extended
@pytest.mark.parametrize("direct", [True, False])
def test_the_fit_its_errors_and_its_bias_match_least_squares(direct, rng):
    A, C = rng.normal(size=(80, 4, 4)), rng.normal(size=(3, 4, 4))
    y = oracle.measure(A, matrix(oracle.factor(rng, 4, [1.0, 0.8]).ravel())) + 0.1 * rng.normal(size=80)
    best = least_squares(
        lambda x: oracle.measure(A, matrix(x)) - y,
        rng.normal(size=8),
        "3-point",
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-13,
    )
    inverse, variance = np.linalg.pinv(best.jac.T @ best.jac, 1e-8), 2 * best.cost / (80 - 6)

    def measured(B):  # the gradient, and the mean second-order change
        function = lambda x: jnp.tensordot(B, matrix(x))  # noqa: E731
        return jax.jacobian(function)(best.x), np.tensordot(
            jax.hessian(function)(best.x), variance * inverse
        ) / 2

    (J, bend), (G, own) = measured(A), measured(C)
    bias = own - G @ inverse @ J.T @ bend  # Box's formula

    fit = jlrs.fit(jlrs.Dense(A), y, 2, structure=UnitTrace, solver=jlrs.solvers.Newton(direct))
    interval = fit.interval(jlrs.Dense(C))
    assert fit.converged and fit.steps < 10
    close(fit.matrix(), matrix(best.x), atol=1e-7)
    close(interval.stderr**2, variance * np.sum(G @ inverse * G, axis=1), 1e-5)
    close(interval.estimate, oracle.measure(C, matrix(best.x)) - bias, atol=1e-7)
