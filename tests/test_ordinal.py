"""The proportional odds model, with its thresholds learned."""

import jax
import numpy as np
import pytest
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jlrs
from jlrs.losses import Ordinal

close = np.testing.assert_allclose
CUTS = np.array([-1.0, 0.2, 2.0])


def test_the_loss_its_mean_its_information_and_its_samples_follow_from_the_chances():
    loss, z = Ordinal(4, CUTS), np.array([-40.0, -1.0, 0.5, 3.0])

    def chances(z):
        return np.diff(expit(CUTS[:, None] - z), axis=0, prepend=0, append=1)

    close(np.exp([-loss(z, np.full(4, y)) for y in range(4)]), chances(z), atol=1e-15)
    close(loss(z[:1], np.array([3])), 42)
    close(loss.mean(z), np.arange(4) @ chances(z), atol=1e-15)
    slopes = (chances(z[1:] + 1e-6) - chances(z[1:] - 1e-6)) / 2e-6
    close(loss.information(z, z)[1:], np.sum(slopes**2 / chances(z[1:]), axis=0), 1e-7)
    drawn = np.asarray(loss.sample(jax.random.key(0), np.full(10_000, 0.5), 1.0), int)
    close(np.bincount(drawn) / 10_000, chances(z)[:, 2], atol=0.02)  # 4 standard errors


def test_rank_zero_matches_statsmodels_in_its_errors_too(rng, tmp_path):
    covariates = rng.normal(1, 1, size=(2000, 2))
    y = np.digitize(covariates @ [2.0, -1.0] + rng.logistic(size=2000), CUTS)
    X = jlrs.Entries(np.zeros(2000), np.zeros(2000), (1, 1))
    fit = jlrs.fit(X, y, 0, loss=Ordinal(4), intercept=True, covariates=covariates)
    model = OrderedModel(y, covariates, distr="logit")
    reference, found = model.fit(method="newton", disp=False), fit.interval("coef", method="wald")
    close(found.estimate, reference.params[:2], 1e-5)
    close(
        fit.loss.thresholds - fit.intercept,
        model.transform_threshold_params(reference.params)[1:-1],
        atol=1e-5,
    )
    close(found.stderr, reference.bse[:2], 0.02)  # the expected information beside the observed
    fit.save(tmp_path / "fit")
    close(jlrs.load(tmp_path / "fit").interval("coef").upper, fit.interval("coef").upper)


@pytest.mark.extended
def test_a_factor_and_its_thresholds_are_learned_with_and_without_priors(rng):
    M, (rows, cols) = (
        rng.normal(size=(30, 1)) @ rng.normal(size=(1, 20)),
        rng.integers(0, [[30], [20]], (2, 6000)),
    )
    X, y = jlrs.Entries(rows, cols, M.shape), np.digitize(M[rows, cols] + rng.logistic(size=6000), CUTS)
    for options in ({}, {"prior": "auto"}):
        fit = jlrs.fit(
            X, y, 1, loss=Ordinal(5), structure="rectangular", **options
        )  # the last level never occurs
        close(fit.loss.thresholds[:3], CUTS, atol=0.16)  # 4 standard errors
        assert fit.loss.thresholds[3] > 8 and np.std(fit.matrix() - M) < 0.25


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="y.1. is 3.0: the ordinal loss takes whole numbers from 0 to 2"):
        jlrs.fit(jlrs.Entries([0, 1], [0, 1], (2, 2)), [1, 3], 1, loss=Ordinal(3))
    with pytest.raises(ValueError, match="below the next"):
        Ordinal(3, [1, 0])
