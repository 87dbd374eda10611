"""The public objective, and a solver that is written on public names alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from grids import extended

import jlrs
from jlrs import solvers

close = np.testing.assert_allclose


@pytest.mark.parametrize(
    ("kind", "loss"),
    [("dense", "poisson"), extended("entries", "logistic"), extended("rank_one", "gaussian")],
)
def test_value_derivatives_and_minibatches(kind, loss, rng):
    (X, A), (theta, v) = oracle.design(kind, rng, 30, (4, 4)), rng.normal(size=(2, 4, 2)) / 2
    weights, offset = rng.random((2, 30))
    y = oracle.outcomes(loss, rng, z := oracle.measure(A, theta @ theta.T) + offset)
    f = jlrs.objective(X, y, loss=loss, weights=weights, offset=offset, ridge=0.7)
    l0, l1, l2, l3 = weights * np.array(oracle.LOSSES[loss](z, y))
    z1, z2 = oracle.jacobian(A, theta) @ v.ravel(), 2 * oracle.measure(A, v @ v.T)
    penalty = 0.35 * np.sum(theta**2)
    expected = [
        l0.sum() + penalty,
        l1 @ z1 + 0.7 * np.sum(theta * v),
        l2 @ z1**2 + l1 @ z2 + 0.7 * np.sum(v**2),
        l3 @ z1**3 + 3 * l2 @ (z1 * z2),
    ]

    def along(t):
        return f(theta + t * v)

    for value in expected:
        close(along(0.0), value, 1e-10)
        along = jax.grad(along)
    batches = rng.permutation(30).reshape(5, 6)
    found = jax.jit(lambda f: jax.vmap(lambda batch: f(theta, batch=batch))(batches))(f)
    close(found, 5 * l0[batches].sum(axis=1) + penalty, 1e-10)
    close(X[batches[0]].apply(theta, theta), (z - offset)[batches[0]], 1e-10)
    with pytest.raises(ValueError, match=r"batch\[1\] is 30"):
        f(theta, batch=[0, 30])
    assert np.isnan(jax.jit(f)(theta, jnp.array([0, 30])))


def test_it_goes_into_optax_and_the_manifold(rng):
    (X, A), theta = oracle.design("dense", rng, 60, (4, 4)), oracle.factor(rng, 4, [1.5, 1.0])
    y = oracle.outcomes("gaussian", rng, oracle.measure(A, theta @ theta.T))
    f, best, optimiser = jlrs.objective(X, y), oracle.minimiser(A, y, "gaussian", theta), optax.sgd(5e-3, 0.8)

    def step(_, carry):
        updates, state = optimiser.update(jax.grad(f)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    start = rng.normal(size=(4, 2)) / 2
    found = jax.lax.fori_loop(0, 2000, step, (start, optimiser.init(start)))[0]
    assert jlrs.manifold.distance(found, best) < 1e-7
    values = np.linalg.eigvalsh(np.reshape(jax.hessian(f)(best), (8, 8)))
    close(jlrs.manifold.hessian_extremes(f, best), values[[1, -1]], 1e-6)
    B = rng.normal(size=(4, 2))
    pair = jlrs.objective(X, y, structure="rectangular")((theta, B))
    close(pair, np.sum((oracle.measure(A, theta @ B.T) - y) ** 2) / 2)


class TruncatedNewton(solvers.Solver):
    def init(self, objective, point):
        return ()

    def step(self, objective, point, state, goal):
        g, hessian = objective.gradient(point), objective.hessian(point, gauss_newton=True)
        v = jax.scipy.sparse.linalg.cg(hessian, -g, M=objective.preconditioner(point), tol=0.1, maxiter=4)[0]
        v = objective.horizontal(point, v)
        new, length = solvers.line_search(lambda t: objective.evaluate(point.x + t * v), point, g @ v)
        return solvers.Step(new, state, objective.error(new, goal), length == 0)


@pytest.mark.extended
def test_a_users_own_solver_and_a_known_noise(rng, tmp_path):
    (X, A), theta = oracle.design("dense", rng, 60, (4, 4)), oracle.factor(rng, 4, [1.5, 1.0])
    y = oracle.outcomes("gaussian", rng, oracle.measure(A, theta @ theta.T))
    fit = jlrs.fit(X, y, 2, loss=jlrs.losses.Gaussian(noise=0.4), solver=TruncatedNewton())
    best = oracle.minimiser(A, y, "gaussian", theta)
    assert fit.converged and jlrs.manifold.distance(fit.factor, best) < 1e-7
    fit.save(tmp_path / "fit")
    found = jlrs.load(tmp_path / "fit").interval(jlrs.Dense(A[:2]))
    J = oracle.jacobian(A, best)
    close(found.stderr, 0.4 * oracle.stderr(A[:2], best, np.linalg.pinv(J.T @ J, 1e-10)), 1e-6)
    close(found.upper - found.estimate, 1.959964 * found.stderr, 1e-6)
    understated = jlrs.fit(X, y, 2, loss=jlrs.losses.Gaussian(noise=0.05), solver=TruncatedNewton())
    close(
        understated.interval(jlrs.Dense(A[:2])).stderr,
        jlrs.fit(X, y, 2).interval(jlrs.Dense(A[:2])).stderr,
        1e-3,
    )
