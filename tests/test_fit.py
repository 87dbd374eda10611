"""Estimates and Wald errors against independent computations."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from grids import long

import jlrs
from jlrs._inference import intervals
from jlrs._inference.analysis import analyse
from jlrs._model.predictor import Predictor

close = np.testing.assert_allclose


@pytest.mark.parametrize(
    ("kind", "loss"), [("entries", "gaussian"), ("dense", "logistic"), ("rank_one", "poisson")]
)
def test_estimates_and_wald_errors_match_numpy(kind, loss, rng):
    truth, X, A, y = oracle.example(rng, loss, kind)
    fit, theta = jlrs.fit(X, y, 2, loss=loss), oracle.minimiser(A, y, loss, truth)
    assert fit.converged
    close(fit.matrix(), theta @ theta.T, atol=1e-8)
    C = rng.normal(size=(3, 4, 4))
    interval = fit.interval(jlrs.Dense(C), method="wald", level=0.9)
    close(interval.estimate, oracle.measure(C, theta @ theta.T), atol=1e-7)
    close(interval.stderr, oracle.stderr(C, theta, oracle.covariance(A, y, loss, theta)), 1e-7)
    close(interval.upper - interval.lower, 2 * 1.6448536269514722 * interval.stderr)


@pytest.mark.extended
def test_sparse_entries_by_conjugate_gradients_match_numpy_with_either_inverse(rng):
    truth = rng.normal(size=(90, 2))
    X, A = oracle.design("sparse", rng, 2000, (90, 90))
    y = oracle.outcomes("gaussian", rng, oracle.measure(A, truth @ truth.T))
    fit, theta = jlrs.fit(X, y, 2), oracle.minimiser(A, y, "gaussian", truth)
    close(fit.matrix(), theta @ theta.T, atol=1e-7)
    targets, C = oracle.design("sparse", rng, 6, (90, 90))
    expected = oracle.stderr(C, theta, oracle.covariance(A, y, "gaussian", theta))
    close(fit.interval(targets, method="wald").stderr, expected, 1e-7)
    matrix_free = analyse(fit._solution, "wald", direct=False)
    variances = intervals.covariances(fit._solution, matrix_free, Predictor(targets, fit._parameters), (6, 1))
    close(np.sqrt(variances).ravel(), expected, 1e-7)


def test_functions_of_m_and_factor_covariances_match_numpy(rng):
    _, X, A, y = oracle.example(rng)
    fit = jlrs.fit(X, y, 2)
    theta = np.asarray(fit.factor)
    V, M = oracle.covariance(A, y, "gaussian", theta), theta @ theta.T
    close(fit.interval(jnp.trace, method="wald").stderr, oracle.stderr(np.eye(4)[None], theta, V)[0], 1e-7)
    close(
        fit.interval(lambda M: jnp.sum(M**2), method="wald").stderr,
        oracle.stderr(2 * M[None], theta, V)[0],
        1e-7,
    )
    close(fit.row_covariance(), np.einsum("iaib->iab", V.reshape(4, 2, 4, 2)), atol=1e-11)
    E = np.reshape(jlrs.manifold.horizontal_basis(theta), (7, 8))
    close(fit.covariance(), E @ V @ E.T, atol=1e-11)


@pytest.mark.long
def test_ridge_weights_and_offset_match_numpy(rng):
    truth, X, A, y = oracle.example(rng, "poisson", "dense")
    given = {"ridge": 30.0, "weights": rng.uniform(0.5, 1.5, len(y)), "offset": rng.normal(size=len(y)) / 5}
    y = oracle.outcomes("poisson", rng, oracle.measure(A, truth @ truth.T) + given["offset"])
    fit, theta = jlrs.fit(X, y, 2, loss="poisson", **given), oracle.minimiser(A, y, "poisson", truth, **given)
    close(fit.matrix(), theta @ theta.T, atol=1e-8)
    close(fit.predict(scale="response"), np.exp(oracle.measure(A, theta @ theta.T) + given["offset"]), 1e-7)
    interval = fit.interval(jnp.trace)
    assert interval.method == "posterior"
    V = oracle.covariance(A, y, "poisson", theta, **given)
    close(interval.stderr, oracle.stderr(np.eye(4)[None], theta, V)[0], 1e-7)


def test_fit_matches_pymanopt(rng):
    pymanopt = pytest.importorskip("pymanopt")
    _, X, A, y = oracle.example(rng, "logistic", "dense")
    manifold = pymanopt.manifolds.PSDFixedRank(4, 2)
    wrap, parts = (
        pymanopt.function.numpy(manifold),
        lambda t: oracle.LOSSES["logistic"](oracle.measure(A, t @ t.T), y),
    )
    problem = pymanopt.Problem(
        manifold,
        wrap(lambda t: parts(t)[0].mean()),
        euclidean_gradient=wrap(lambda t: (parts(t)[1] @ oracle.jacobian(A, t)).reshape(4, 2) / len(y)),
    )
    optimizer = pymanopt.optimizers.ConjugateGradient(verbosity=0, min_gradient_norm=1e-9)
    theta = optimizer.run(problem, initial_point=rng.normal(size=(4, 2))).point
    close(jlrs.fit(X, y, 2, loss="logistic").matrix(), theta @ theta.T, atol=1e-6)


@pytest.mark.parametrize("loss", ["gaussian", "poisson", long("logistic"), long("binomial")])
def test_one_by_one_matrix_matches_a_statsmodels_glm(loss, rng):
    x, trials = rng.normal(size=400), rng.integers(1, 9, 400)
    z, families = 0.3 + 0.8 * x, sm.families
    if loss == "binomial":
        y = rng.binomial(trials, 1 / (1 + np.exp(-z)))
        loss, endog, family = jlrs.losses.Binomial(trials), np.c_[y, trials - y], families.Binomial
    else:
        y = endog = oracle.outcomes(loss, rng, z)
        family = {"gaussian": families.Gaussian, "logistic": families.Binomial, "poisson": families.Poisson}[
            loss
        ]
    expected = sm.GLM(endog, sm.add_constant(x), family()).fit(tol=1e-13).conf_int()
    fit = jlrs.fit(jlrs.Dense(x[:, None, None]), y, 1, loss=loss, intercept=True)
    for target, ends in zip(("intercept", jnp.trace), expected, strict=True):
        interval = fit.interval(target, method="wald")
        close(np.ravel([interval.lower, interval.upper]), ends, 1e-6)


def test_a_plain_function_serves_as_a_loss(rng):
    truth, X, A, y = oracle.example(rng, "logistic", "dense")
    fit = jlrs.fit(X, y, 2, loss=oracle.own_logistic)
    theta = oracle.minimiser(A, y, "logistic", truth)
    close(fit.matrix(), theta @ theta.T, atol=1e-8)


def test_huber_resists_outliers_in_any_units(rng):
    truth, X, _, y = oracle.example(rng)
    y[:28] += 1000
    fit, scaled = (jlrs.fit(X, c * y, 2, loss="huber") for c in (1, 1e6))
    assert np.abs(fit.matrix() - truth @ truth.T).max() < 0.1
    close(scaled.matrix(), 1e6 * fit.matrix(), 1e-5)
    assert 0.3 < fit.loss.delta / 1.345 < 0.36
    assert "robust noise scale" in str(fit) and "noise s.d." not in str(fit)


@pytest.mark.extended
@pytest.mark.parametrize("kappa", [1, 1e4])
def test_staged_start_completes_ill_conditioned_matrices(kappa, rng):
    truth = rng.normal(size=(300, 3)) * np.geomspace(1, 1 / kappa, 3)
    rows, cols = rng.integers(0, 300, (2, 12_000))
    M = truth @ truth.T
    fit = jlrs.fit(jlrs.Entries(rows, cols, M.shape), M[rows, cols], 3)
    assert fit.converged and fit.effective_rank == 3
    assert np.linalg.norm(fit.matrix() - M) < 1e-9 * np.linalg.norm(M)


@pytest.mark.extended
def test_sparse_samples_of_ill_conditioned_matrices_leave_no_spike(rng):
    """A column that starts on a few heavy rows lingers for dozens of steps, and may end on one entry."""
    for _ in range(30):
        truth = rng.normal(size=(300, 3)) * np.geomspace(1, 1e-4, 3)
        (rows, cols), M = rng.integers(0, 300, (2, 12_000)), truth @ truth.T
        fit = jlrs.fit(jlrs.Entries(rows, cols, M.shape), M[rows, cols], 3, max_steps=18)
        assert np.linalg.norm(fit.matrix() - M) < 1e-9 * np.linalg.norm(M)


@pytest.mark.extended
def test_phase_retrieval(rng):
    a, x = rng.normal(size=(240, 30)), rng.normal(size=(30, 1))
    assert jlrs.manifold.distance(jlrs.fit(jlrs.RankOne(a), (a @ x)[:, 0] ** 2, 1).factor, x) < 1e-8


@pytest.mark.long
def test_vmapped_problems_equal_the_single_fits_and_compile_once(rng, compilations):
    theta = oracle.factor(rng, 4, [1.5, 1.1])
    A = rng.normal(size=(20, 700, 4, 4)).astype(np.float32)
    y = (np.einsum("rnij,ij->rn", A, theta @ theta.T) + rng.normal(size=(20, 700))).astype(np.float32)

    def one(A, y):
        interval = jlrs.fit(jlrs.Dense(A), y, 2).interval(jnp.trace)
        return interval.estimate, interval.stderr

    with jax.enable_x64(False):
        batched = jax.jit(jax.vmap(one))
        together = np.array(batched(A, y))
        one(A[0], y[0])
        with compilations() as seen:
            batched(A, 2 * y)
            singles = np.array([one(*pair) for pair in zip(A, y, strict=True)]).T
    assert not seen
    assert together.dtype == np.float32 and np.isfinite(together).all()
    close(together, singles, 1e-3)


@pytest.mark.extended
@pytest.mark.parametrize("ridge", [0.0, 2.0])
def test_a_high_rank_has_the_truncated_svd_and_takes_few_steps(ridge, rng):
    """Its Newton steps are not projected off the gauge."""
    Y = rng.normal(size=(40, 12)) * np.geomspace(1, 0.2, 12) @ rng.normal(size=(12, 30)) + 0.1 * rng.normal(
        size=(40, 30)
    )
    start = rng.normal(size=(70, 12))
    fit = jlrs.fit(*jlrs.observed(Y), 12, structure="rectangular", effects="rows", ridge=ridge, init=start)
    U, values, Vt = np.linalg.svd(Y - Y.mean(axis=1, keepdims=True), full_matrices=False)
    np.testing.assert_allclose(
        fit.matrix(), U[:, :12] * np.maximum(values[:12] - ridge, 0) @ Vt[:12], atol=1e-7
    )
    assert fit.converged and fit.steps < 40


@pytest.mark.extended
def test_auto_ridge_is_near_the_best_on_new_data_where_no_ridge_runs_off(rng):
    theta = rng.normal(size=(50, 3)) * 0.9
    rows, cols = np.triu_indices(50, 1)
    X, z = jlrs.Entries(rows, cols, (50, 50)), (theta @ theta.T)[rows, cols] - 2.5
    y = oracle.outcomes("logistic", rng, z)

    def risk(ridge):
        fit = jlrs.fit(X, y, 3, loss="logistic", intercept=True, ridge=ridge)
        return oracle.LOSSES["logistic"](np.asarray(fit.predict(X)), 1 / (1 + np.exp(-z)))[0].mean()

    assert risk("auto") < 1.03 * min(risk(ridge) for ridge in np.geomspace(0.25, 6, 10))
    with pytest.warns(jlrs.FitWarning, match='no finite estimate.*ridge="auto"'):
        fit = jlrs.fit(X, y, 3, loss="logistic", intercept=True)
    assert fit.status == jlrs.Status.DIVERGED and not fit.converged
    assert np.isinf(fit.interval(jnp.trace).stderr)
