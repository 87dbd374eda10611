"""Contrasts and draws, on fits without a prior."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import jlrs
from jlrs._inference import normal_draws

close = np.testing.assert_allclose


@pytest.fixture(scope="module")
def two_way():
    """A table of 5 x 4, with a sixth row that has no data; its fit; and least squares on the same terms."""
    rng, (rows, cols) = np.random.default_rng(0), np.indices((5, 4)).reshape(2, -1)
    y, design = rng.normal(size=20) + rows, np.c_[np.eye(5)[rows], np.eye(4)[cols, 1:]]
    with pytest.warns(jlrs.FitWarning, match="row 5"):
        fit = jlrs.fit(jlrs.Entries(rows, cols, (6, 4)), y, 0, structure="rectangular", effects="both")
    return fit, jlrs.Entries(rows, cols, (6, 4)), design, sm.OLS(y, design).fit()


def test_a_contrast_matches_least_squares(two_way, rng):
    fit, X, design, oracle = two_way
    weights = pd.DataFrame(rng.normal(size=(2, 20)), ["first", "second"])
    found, contrast = fit.interval(jlrs.Contrast(X, weights)), weights.to_numpy() @ design
    close(np.c_[found.lower, found.upper], oracle.t_test(contrast).conf_int(), 1e-7)
    close(fit.wald_test(jlrs.Contrast(X, weights)).pvalue, oracle.f_test(contrast).pvalue, 1e-6)
    assert list(found.to_frame().name) == ["first", "second"]


def test_draws_follow_the_intervals_distribution_and_are_nan_without_one(two_way):
    fit, _, design, oracle = two_way
    cells = jlrs.Entries([0, 0, 5], [0, 1, 1], (6, 4))
    drawn, expected = np.asarray(fit.draw(cells, 20_000, key=3)), oracle.t_test(design[0] - design[1])
    scores = (drawn[:, 0] - drawn[:, 1] - expected.effect) / expected.sd.ravel()
    assert stats.kstest(scores, stats.t(oracle.df_resid).cdf).pvalue > 1e-3 and np.isnan(drawn[:, 2]).all()
    close(scores.var(), stats.t(oracle.df_resid).var(), 0.05)
    assert np.array_equal(drawn, fit.draw(cells, 20_000, key=3), equal_nan=True)
    assert list(np.isinf(fit.interval(jlrs.Contrast(cells, [[1, -1, 0], [1, 0, -1]])).stderr)) == [
        False,
        True,
    ]


def test_few_values_of_a_large_fit_are_drawn_from_their_covariance(two_way, monkeypatch):
    fit, X, design, oracle = two_way
    monkeypatch.setattr(normal_draws, "DIRECT_SIZE", 0)
    expected = design @ oracle.cov_params() @ design.T * stats.t(oracle.df_resid).var()
    close(np.cov(np.asarray(fit.draw(X, 20_000)).T), expected, atol=0.05 * expected.max())


@pytest.mark.parametrize(
    ("cells", "weights", "message"),
    [
        ([0, 1], [1, -1], "cells must be measurements"),
        (jlrs.Entries([0, 1], [0, 1], (2, 2)), [[1], [-1]], "each of the 2 cells"),
        (jlrs.Entries([0, 1], [0, 1], (2, 2)), [1, np.nan], r"weights\[1\] is nan"),
    ],
)
def test_bad_contrasts(cells, weights, message):
    with pytest.raises(ValueError, match=message):
        jlrs.Contrast(cells, weights)
