"""Weights and scale mean the same in the bootstrap, predictions, BIC and a study's information as in the fit."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grids import extended
from scipy import stats

import jlrs

close = np.testing.assert_allclose
THETA = np.array([[0.6], [-0.4], [0.3]])


class Gamma(jlrs.losses.Loss):
    """Its curvature, 5 y exp(-z), depends on the outcome, and has expectation 5."""

    likelihood = True

    def __call__(self, z, y):
        return 5 * (z + y * jnp.exp(-z))

    def sample(self, key, z, noise):
        return jnp.exp(z) * jax.random.gamma(key, 5.0, z.shape, z.dtype) / 5


@pytest.mark.extended
@pytest.mark.parametrize("loss", ["poisson", extended(Gamma())], ids=["poisson", "own"])
def test_a_weighted_bootstrap_has_walds_standard_error(loss, rng):
    X, A = oracle.design("dense", rng, 300, (3, 3))
    mean = np.exp(1 + oracle.measure(A, THETA @ THETA.T))
    for weights in (np.full(300, 4.0), rng.choice([0, 0.5, 9], 300)):
        y = rng.poisson(np.maximum(weights, 0.5) * mean) / np.maximum(weights, 0.5) + 1e-3
        fit = jlrs.fit(X, y, 1, loss=loss, weights=weights, offset=1.0)
        wald, bootstrap = (fit.interval(jnp.trace, method=method).stderr for method in ("wald", "bootstrap"))
        close(bootstrap, wald, 4 / np.sqrt(2 * 400))


class KnownNoise(jlrs.losses.Loss):
    """Its own draws already have the precision of their weights."""

    def __call__(self, z, y):
        return (z - y) ** 2 / 2

    def sample(self, key, z, noise):
        return z + noise * jax.random.normal(key, z.shape, z.dtype)


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:The outcomes are overdispersed:jlrs.FitWarning")
@pytest.mark.parametrize("loss", ["poisson", "logistic", KnownNoise()], ids=["poisson", "logistic", "own"])
def test_heavy_weights_on_rare_outcomes_separate_no_row_of_a_bootstrap(loss):
    rows, cols = np.divmod(np.arange(120), 60)
    y = cols < np.array([1, 20])[rows]  # at a weight of 1, a third of the draws of row 0 would be all zeros
    model = {"structure": "rectangular", "effects": "rows", "loss": loss, "weights": 200.4}
    fit = jlrs.fit(jlrs.Entries(rows, cols, (2, 60)), y, 0, **model)
    wald, bootstrap = (fit.interval("row_effects", method=method) for method in ("wald", "bootstrap"))
    close(bootstrap.stderr, wald.stderr, 4 / np.sqrt(2 * 400))
    assert np.all(np.abs(bootstrap.estimate - wald.estimate) < 0.3 * wald.stderr)


@pytest.mark.extended
def test_a_weighted_prediction_is_for_a_mean_of_that_many_counts():
    X = jlrs.Entries(np.zeros(2000, int), np.zeros(2000, int), (1, 1))
    fit, new = jlrs.fit(X, np.full(2000, 20), 0, loss="poisson", intercept=True), X[:1]
    found = fit.prediction_interval(new, weights=4.0)
    close(found.stderr, np.sqrt(20 / 4), 4 / np.sqrt(2 * 4000))
    close(np.ravel([found.lower, found.upper]), np.array(stats.poisson.interval(0.95, 80)) / 4, atol=0.5)
    with pytest.raises(
        ValueError, match="is 0.5, but the logistic loss can only draw an outcome of weight 1"
    ):
        fit.prediction_interval(new, weights=0.5, loss="logistic")


@pytest.mark.extended
def test_a_studys_information_is_an_expectation_over_the_outcomes(rng, monkeypatch):
    fields = ("errors", "estimates", "stderrs", "status", "steps", "freedom", "doubtful")
    monkeypatch.setattr("jlrs._studies.job.Job._collect", lambda *_: dict.fromkeys(fields, np.zeros(1, int)))
    X, A = oracle.design("dense", rng, 2000, (3, 3))
    J = oracle.jacobian(A, THETA) @ np.reshape(jlrs.manifold.horizontal_basis(THETA), (3, 3)).T
    study = jlrs.simulate(THETA, X, loss=Gamma(), replicates=1, key=0)
    assert study.information_error.all()
    assert np.all(np.abs(study.information - 5 * J.T @ J / 2000) < 5 * study.information_error)


@pytest.mark.extended
def test_bic_under_hubers_loss_is_on_the_gaussian_scale(rng):
    X, A = oracle.design("dense", rng, 2000, (3, 3))
    weights = rng.uniform(0.5, 4, 2000)
    y = oracle.measure(A, THETA @ THETA.T) + 0.01 * rng.normal(size=2000) / weights**0.5
    gaussian, huber = (
        jlrs.select_rank(X, y, [1], loss=loss, weights=weights).table.bic[0] for loss in ("gaussian", "huber")
    )
    # For normal noise, the log of the ratio of the two variances has a variance of 2 (pi - 3) / n.
    close(huber, gaussian, atol=4 * 2000 * np.sqrt(2 * (np.pi - 3) / 2000))
