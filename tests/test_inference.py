"""Corrections, robust covariances and the rest of the toolkit, against independent computations."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.stats
import statsmodels.api as sm
from grids import extended

import jlrs
from jlrs._inference import intervals, quantiles
from jlrs._inference.analysis import analyse
from jlrs._model.predictor import Predictor

close = np.testing.assert_allclose


@pytest.mark.parametrize(
    ("loss", "kind"), [("gaussian", "entries"), ("logistic", "dense"), ("poisson", "rank_one")]
)
def test_the_correction_matches_its_closed_form(loss, kind, rng):
    _, X, A, y = oracle.example(rng, loss, kind)
    fit, C = jlrs.fit(X, y, 2, loss=loss), rng.normal(size=(3, 4, 4))
    theta = np.asarray(fit.factor)
    V, J = oracle.covariance(A, y, loss, theta), oracle.jacobian(A, theta)
    _, _, second, third = oracle.LOSSES[loss](oracle.measure(A, theta @ theta.T), y)
    T, h = np.einsum("iaja->ij", V.reshape(4, 2, 4, 2)), np.sum(J @ V * J, axis=1)
    b = -np.linalg.pinv(J.T * second @ J, 1e-10) @ J.T @ (third * h + 2 * second * oracle.measure(A, T)) / 2
    expected = oracle.measure(C, theta @ theta.T - T) - oracle.jacobian(C, theta) @ b
    interval = fit.interval(jlrs.Dense(C))
    assert interval.method == "corrected" and not interval.approximate and not interval.doubtful
    close(interval.estimate, expected, atol=1e-10)
    close(fit.interval(lambda M: jnp.tensordot(C, M)).estimate, expected, atol=1e-10)
    quantile = scipy.stats.t.ppf(0.975, len(y) - 7 if loss == "gaussian" else np.inf)
    close(interval.upper - interval.estimate, quantile * oracle.stderr(C, theta, V), 1e-7)
    if loss == "logistic":
        own = jlrs.fit(X, y, 2, loss=oracle.own_logistic).interval(jlrs.Dense(C))
        close(own.estimate, expected, atol=1e-9)
        assert not own.doubtful


@pytest.mark.extended
def test_the_correction_of_a_likelihood_on_another_link(rng):
    """For exponential outcomes with a log link, the mean's logarithm has a bias of -1 / 2n."""
    X, y = jlrs.Dense(np.ones((4000, 1, 1))), rng.exponential(5, 4000)
    fit = jlrs.fit(X, y, 1, loss=lambda z, y: z + y * jnp.exp(-z))
    close(fit.interval(jnp.trace).estimate - np.log(y.mean()), 1 / 8000, 0.25)


@pytest.mark.parametrize("freedom", [1, 2, 5, 30, 999, 1001, np.inf])
def test_students_quantiles(freedom):
    for tail in (0.5, 0.05, 1e-6):
        for critical in (quantiles.critical, jax.jit(quantiles.critical)):
            close(critical(np.float64(tail), np.float64(freedom)), scipy.stats.t.isf(tail / 2, freedom), 1e-6)


@pytest.mark.parametrize("loss", ["gaussian", extended("poisson")])
def test_robust_errors_match_statsmodels(loss, rng):
    x, groups = rng.normal(size=400), rng.integers(0, 25, 400)
    y, design = oracle.outcomes(loss, rng, 0.3 + 0.8 * x), sm.add_constant(x)
    fit = jlrs.fit(jlrs.Dense(x[:, None, None]), y, 1, loss=loss, intercept=True)
    model = sm.OLS(y, design) if loss == "gaussian" else sm.GLM(y, design, sm.families.Poisson())
    options = {} if loss == "gaussian" else {"tol": 1e-13}
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": groups}, **options)
    interval = fit.interval(jnp.trace, covariance=jlrs.Cluster([f"g{g}" for g in groups]), method="wald")
    close(interval.stderr, clustered.bse[1], 1e-7)
    _, slope, w, _ = oracle.LOSSES[loss](np.asarray(fit.predict()), y)
    bread = np.linalg.inv(design.T * w @ design)
    adjusted = slope + (w[:, None] * (design @ bread @ design.T) * (groups[:, None] == groups)) @ slope
    corrected = fit.interval(jnp.trace, covariance=jlrs.Cluster(groups))
    close(corrected.stderr, np.linalg.norm(np.bincount(groups, adjusted * (design @ bread[1]))), 1e-7)
    assert corrected.df == 24
    if loss == "gaussian":
        close(fit.interval(jnp.trace, covariance="sandwich").stderr, model.fit(cov_type="HC3").bse[1], 1e-7)


@pytest.mark.long
def test_matrix_free_inference_agrees_with_direct(rng):
    _, X, _, y = oracle.example(rng, "poisson", "rank_one")
    fit, cluster = jlrs.fit(X, y, 2, loss="poisson"), jlrs.Cluster(np.arange(700) // 4)
    target = Predictor(jlrs.Dense(rng.normal(size=(3, 4, 4))), fit._parameters)

    def both(method):
        analyses = (analyse(fit._solution, method, cluster, direct) for direct in (True, False))
        return [
            intervals.estimates(fit._solution, analysis, target, 0.95, False, False) for analysis in analyses
        ]

    exact, iterative = both("wald")
    close(iterative.stderr, exact.stderr, 1e-5)
    exact, sampled = both("corrected")  # its bias and leverages come from random solves
    assert np.all(np.abs(sampled.estimate - exact.estimate) < 0.05 * exact.stderr)


def test_tests_spectra_scales_and_ellipses(rng):
    _, X, A, y = oracle.example(rng, "gaussian")
    fit, C = jlrs.fit(X, y, 2), rng.normal(size=(3, 4, 4))
    theta, M = np.asarray(fit.factor), np.asarray(fit.matrix())
    V, G = oracle.covariance(A, y, "gaussian", theta), oracle.jacobian(C, theta)
    shift = np.array([0.02, -0.03, 0.01])
    statistic = shift @ np.linalg.solve(G @ V @ G.T, shift)
    redundant = jlrs.Dense(np.concatenate([C, C[:1] + C[1:2]]))
    value = oracle.measure(np.asarray(redundant.A), M) + np.append(shift, -0.01)
    close(
        fit.wald_test(redundant, value, method="wald"),
        [statistic, 3, scipy.stats.chi2.sf(statistic, 3)],
        1e-6,
    )
    small = fit.wald_test(jlrs.Dense(C), value[:3])
    close(small.pvalue, scipy.stats.f.sf(small.statistic / 3, 3, 693), 1e-6)

    values, vectors = np.linalg.eigh(M)
    expected = oracle.stderr(np.einsum("ia,ja->aij", vectors, vectors)[:1:-1], theta, V)
    for name in ("eigenvalues", "singular_values"):
        interval = fit.interval(name, method="wald")
        close([interval.estimate, interval.stderr], [values[:1:-1], expected], 1e-7)
    close(
        fit.interval("eigenvalues").estimate[0], fit.interval(lambda M: jnp.linalg.eigvalsh(M)[-1]).estimate
    )

    close(fit.row_ellipses().radius ** 2, -2 * np.log(0.05))
    assert len(jlrs.plots.embedding(fit, groups=list("aabb")).patches) == 4
    link, new = fit.interval(X), fit.prediction_interval(X, weights=4.0)
    close(
        new.upper - new.estimate, scipy.stats.t.ppf(0.975, 693) * np.sqrt(link.stderr**2 + fit.dispersion / 4)
    )


def test_count_predictions_and_the_response_scale(rng):
    _, X, _, y = oracle.example(rng, "poisson", "entries", n=20_000)
    fit, cells = jlrs.fit(X, y, 2, loss="poisson"), jlrs.Entries([0, 1, 2], [0, 3, 2], (4, 4))
    link, response, new = (
        fit.interval(cells),
        fit.interval(cells, scale="response"),
        fit.prediction_interval(cells),
    )
    close([response.lower, response.upper], np.exp([link.lower, link.upper]))
    close([new.lower, new.upper], scipy.stats.poisson.ppf([[0.025], [0.975]], response.estimate), atol=1)
    assert np.all(
        np.diff(scipy.stats.poisson.cdf([new.lower - 1, new.upper], response.estimate), axis=0) > 0.94
    )


@pytest.mark.parametrize("covariance", ["model", extended("sandwich")])
def test_the_bootstrap_agrees_with_the_analytic_errors(covariance, rng):
    _, X, _, y = oracle.example(rng, "gaussian")
    fit = jlrs.fit(X, y, 2)
    drawn, analytic = (
        fit.interval(jnp.diag, method=m, covariance=covariance) for m in ("bootstrap", "corrected")
    )
    close(drawn.stderr, analytic.stderr, 4 / np.sqrt(2 * 400))
    assert np.all(np.abs(drawn.estimate - analytic.estimate) < 4 * analytic.stderr / np.sqrt(400))


@pytest.mark.parametrize(
    ("rank", "n", "loss", "reason"),
    [
        extended(3, 700, "gaussian", "rank is too high"),
        (2, 20, "gaussian", "too few measurements"),
        (2, 700, "huber", "leave out covariance"),
        extended(2, 700, lambda z, y: (z - y) ** 2, "leave out covariance"),
    ],
)
def test_the_diagnostic_warns(rank, n, loss, reason, rng):
    _, X, _, y = oracle.example(rng)
    with pytest.warns(jlrs.FitWarning, match=reason):
        assert (
            jlrs.fit(
                X,
                y,
                rank,
                loss=loss,
                weights=np.arange(700) < n,
                structure="rectangular" if rank == 3 else "psd",
            )
            .interval(jnp.trace, covariance="auto" if loss == "gaussian" else "model")
            .doubtful
        )


@pytest.mark.extended
def test_many_entries_of_a_large_fit_are_approximated_within_a_percent(rng):
    A, B = rng.normal(size=(2, 450, 2))
    rows, cols = np.nonzero(rng.random((450, 450)) < 0.2 * (np.arange(450) > 0)[:, None])
    rows, cols = np.append(rows, 0), np.append(cols, 0)
    y = (A @ B.T)[rows, cols] + rng.normal(size=len(rows)) / 2
    with pytest.warns(jlrs.FitWarning, match="row 0 has 1 observation and needs 2"):
        fit = jlrs.fit(jlrs.Entries(rows, cols, (450, 450)), y, 2, structure="rectangular")
    targets = jlrs.Entries(np.arange(40), np.arange(40) + 7, (450, 450))
    quick, exact = fit.interval(targets), fit.interval(targets, method="wald", exact=True)
    assert quick.approximate and not exact.approximate and np.isinf(quick.stderr[0])
    close(quick.stderr, exact.stderr, 0.01)
    assert np.abs(quick.stderr[1:] / exact.stderr[1:] - 1).max() > 1e-5  # it did not fall back
    close(fit.row_covariance(np.arange(1, 40))[:3], fit.row_covariance([1, 2, 3]), atol=3e-5)
