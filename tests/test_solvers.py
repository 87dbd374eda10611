import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
import scipy.optimize
from grids import extended, long
from hypothesis import given
from hypothesis import strategies as st

import jlrs
from jlrs._api.inputs import read_problem
from jlrs.solvers import AFGD, AGD, FGD, GradientStart, Newton, Optax, project_aligned

close = np.testing.assert_allclose


def assert_in_omega(U, U0):
    product = U0.T @ np.asarray(U)
    close(product, product.T, atol=1e-9)
    assert np.linalg.eigvalsh(product)[0] > -1e-9


def noiseless(rng, singular_values, d=12):
    theta = oracle.factor(rng, d, singular_values)
    A = rng.normal(size=(10 * theta.size, d, d))
    return theta, A, oracle.measure(A, theta @ theta.T)


def test_a_binding_projection_matches_scipy(rng):
    U0, V = oracle.factor(rng, 6, [3, 1.5, 1]), rng.normal(size=(6, 3))
    assert np.linalg.eigvalsh(U0.T @ jlrs.manifold.project_horizontal(U0, V))[0] < -0.1
    # U0'U = CC' for some C, and the rest of U is free.
    candidate = lambda c: V + np.linalg.pinv(U0.T) @ (c.reshape(3, 3) @ c.reshape(3, 3).T - U0.T @ V)  # noqa: E731
    best = scipy.optimize.minimize(
        lambda c: np.sum((candidate(c) - V) ** 2), np.eye(3).ravel(), jac="3-point", tol=1e-12
    )
    close(project_aligned(V, U0), candidate(best.x), atol=1e-7)
    error = lambda **options: np.linalg.norm(project_aligned(V, U0, **options) - candidate(best.x))  # noqa: E731
    assert error(tol=1e-3) < 1e-3 * np.linalg.norm(V)
    assert error(steps=200) < 1e-7 < error(steps=3) < 2**0.5 * (2 / 3) ** 1.5 * np.linalg.norm(V)


@given(st.integers(0, 10**6), st.floats(0, 3))
def test_projection_meets_the_optimality_condition(seed, pull):
    rng = np.random.default_rng(seed)
    U0, other = oracle.factor(rng, 6, rng.uniform(0.5, 2, 3)), rng.normal(size=(6, 3))
    V = pull * U0 + rng.normal(size=(6, 3))
    P = np.asarray(project_aligned(V, U0))
    assert_in_omega(P, U0)
    assert abs(np.sum((V - P) * P)) < 1e-9 and np.sum((V - P) * jlrs.manifold.align(other, U0)) < 1e-9


def afgd_sequences(solver, A, y, U0, steps):
    problem = read_problem(jlrs.Dense(A), y, U0.shape[1])[0]
    point = problem.evaluate(jnp.ravel(U0))
    state, advance = solver.init(problem, point), jax.jit(solver.step.__func__)
    for _ in range(steps):
        yield point.x.reshape(U0.shape), state.v.reshape(U0.shape), float(point.value)
        point, state, *_ = advance(solver, problem, point, state, 0.0)


def spectrum(A, theta):
    J = oracle.jacobian(A, theta) @ oracle.horizontal(theta)
    return np.linalg.eigvalsh(J.T @ J)[[0, -1]]


def test_sequences_stay_in_omega_and_the_lyapunov_function_contracts(rng):
    theta, A, y = noiseless(rng, [3, 1])
    gamma, most = spectrum(A, theta)
    alpha, solver = np.sqrt(gamma / most), AFGD(1 / most, gamma)
    for distance in (1.0, 1e-3):  # from afar the constraint binds; the theorem is local
        U0, values = theta + distance * rng.normal(size=theta.shape), []
        target = jlrs.manifold.align(theta, U0)
        for X, V, value in afgd_sequences(solver, A, y, U0, 60):
            for U in (X, V, (alpha * V + X) / (1 + alpha)):
                assert_in_omega(U, U0)
            values.append(value + gamma / 2 * np.sum((V - target) ** 2))
    assert np.all(np.array(values[1:]) <= (1 - alpha) * np.array(values[:-1]))


@pytest.mark.extended
def test_explicit_parameters_are_honoured_exactly(rng):
    theta, A, y = noiseless(rng, [2, 1], d=4)
    eta, gamma, U0 = 3e-4, 50.0, theta + 0.1 * rng.normal(size=theta.shape)
    gradient = lambda U: ((oracle.measure(A, U @ U.T) - y) @ oracle.jacobian(A, U)).reshape(U.shape)  # noqa: E731
    alpha, plain, X, V = np.sqrt(eta * gamma), U0, U0, U0
    for _ in range(6):
        plain, Y = plain - eta * gradient(plain), (alpha * V + X) / (1 + alpha)
        X, V = Y - eta * gradient(Y), (1 - alpha) * V + alpha * Y - alpha / gamma * gradient(Y)
    for solver, expected in ((FGD(eta), plain), (AGD(eta, gamma), X)):
        with pytest.warns(jlrs.FitWarning, match="step limit"):
            fit = jlrs.fit(jlrs.Dense(A), y, 2, solver=solver, init=U0, max_steps=6)
        close(fit.matrix(), expected @ expected.T, atol=1e-12)
    with pytest.warns(jlrs.FitWarning, match="not finite"):
        jlrs.fit(jlrs.Dense(A), y, 2, solver=FGD(1.0), init=U0)


@pytest.mark.extended
def test_untuned_afgd_beats_fgd_and_is_near_its_tuned_best(rng):
    theta, A, y = noiseless(rng, [5, 2, 1])
    X, (least, most) = jlrs.Dense(A), spectrum(A, theta)

    def steps(solver, max_steps):
        fit = jlrs.fit(X, y, 3, solver=solver, init="gradient", max_steps=max_steps)
        return jnp.where(fit.converged, fit.steps, 10**6)

    etas, gammas = np.meshgrid(np.geomspace(0.5, 2, 7) / most, np.geomspace(0.25, 4, 7) * least)
    grid = jax.vmap(lambda eta, gamma: steps(AFGD(eta, gamma), 600))(etas.ravel(), gammas.ravel())
    untuned, plain = steps(AFGD(), 600), steps(FGD(), 20_000)
    print("steps:", untuned, plain, grid.min())
    assert 3 * untuned <= plain < 10**6 and untuned <= 1.5 * grid.min()


SOLVERS = {
    "cg": Newton(direct=False),
    "fgd": FGD(),
    "agd": AGD(),
    "afgd": AFGD(),
    "lbfgs": Optax(),
    "adam": Optax(optax.adam(optax.exponential_decay(0.05, 100, 0.5))),
}


@pytest.mark.parametrize("solver", ["agd", "afgd", "lbfgs", *map(long, ["cg", "fgd", "adam"])])
def test_every_solver_reaches_the_minimiser(solver, rng):
    loss = {"afgd": "logistic", "fgd": "logistic"}.get(solver, "gaussian")
    truth, X, A, y = oracle.example(rng, loss)
    fit, theta = jlrs.fit(X, y, 2, loss=loss, solver=SOLVERS[solver]), oracle.minimiser(A, y, loss, truth)
    assert fit.converged
    close(fit.matrix(), theta @ theta.T, atol=1e-7)


@pytest.mark.extended
@pytest.mark.parametrize("solver", ["afgd", "lbfgs"])
def test_solvers_run_under_jit_and_vmap(solver, rng):
    truth, X, A, _ = oracle.example(rng)
    ys = np.array([oracle.outcomes("poisson", rng, oracle.measure(A, truth @ truth.T)) for _ in range(2)])
    fits = jax.jit(
        jax.vmap(lambda y: jlrs.fit(X, y, 2, loss="poisson", solver=SOLVERS[solver], init=np.eye(4, 2)))
    )(ys)
    assert np.all(fits.converged)
    for M, y in zip(fits.matrix(), ys, strict=True):
        theta = oracle.minimiser(A, y, "poisson", truth)
        close(M, theta @ theta.T, atol=1e-7)


def test_gradient_start_is_algorithm_3(rng):
    _, A, y = noiseless(rng, [2, 1])
    G = np.tensordot(y, A, 1)
    values, vectors = np.linalg.eigh((G + G.T) / 2 / len(y))
    with pytest.warns(jlrs.FitWarning):
        fit = jlrs.fit(jlrs.Dense(A), y, 2, solver=FGD(), init=GradientStart(len(y)), max_steps=0)
    close(fit.matrix(), vectors[:, -2:] * values[-2:] @ vectors[:, -2:].T, atol=1e-10)


@pytest.mark.parametrize(
    "solver", [None, extended(Newton(direct=False)), extended(AFGD())], ids=["direct", "cg", "afgd"]
)
def test_minimize_finds_probabilistic_pca_and_keeps_a_history(solver, rng):
    spectrum, E = np.array([6, 3, 1.5, 1, 0.5]), np.linalg.qr(rng.normal(size=(5, 5)))[0]

    def likelihood(M):  # not convex in M, and no sum over measurements
        return jnp.linalg.slogdet(M + jnp.eye(5))[1] + jnp.trace(
            jnp.linalg.solve(M + jnp.eye(5), E * spectrum @ E.T)
        )

    start, truth = 3 * rng.normal(size=(5, 2)), E[:, :2] * np.sqrt(spectrum[:2] - 1)
    result = jlrs.minimize(
        likelihood, start, solver=solver, history=lambda U: jlrs.manifold.distance(U, truth)
    )
    history = result.history
    assert result.converged and len(history.metric) == result.steps + 1 and history.metric[-1] < 1e-7
    close(history.objective[0], likelihood(start @ start.T))
    close(history.gradient_norm[0], np.linalg.norm(jax.grad(lambda U: likelihood(U @ U.T))(start)))
    close(jlrs.plots.convergence({"run": result}, "metric").lines[0].get_ydata(), history.metric)
