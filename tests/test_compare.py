"""Comparing models by their held-out log density."""

import numpy as np
import pytest
from scipy import stats

import jlrs

X = jlrs.Entries(*np.indices((30, 20)).reshape(2, -1), (30, 20))
PLAIN = {"rank": 0, "structure": "rectangular", "intercept": True}


def test_the_scores_are_the_true_log_densities_and_the_true_model_wins(rng):
    y = rng.negative_binomial(2, 0.2, 600)
    found = jlrs.compare(
        {name: jlrs.fit(X, y, loss=name, **PLAIN) for name in ("poisson", "negative_binomial")}
    )
    assert list(found.index) == ["negative_binomial", "poisson"] and found.gap.iloc[0] == 0
    exact = stats.nbinom.logpmf(y, 2, 0.2), stats.poisson.logpmf(y, y.mean())
    np.testing.assert_allclose(found.log_density, np.mean(exact, axis=1), atol=0.06)
    np.testing.assert_allclose(found.stderr.iloc[1], stats.sem(exact[0] - exact[1]), 0.1)


@pytest.mark.long
def test_a_prior_is_compared_with_a_minimiser(rng):
    y = np.outer(rng.normal(size=30), rng.normal(size=20)).ravel() + rng.normal(size=600) / 2
    found = jlrs.compare(
        {"mean": jlrs.fit(X, y, **PLAIN), "prior": jlrs.fit(X, y, **PLAIN | {"rank": 2}, prior="auto")}
    )
    assert found.index[0] == "prior" and found.gap["mean"] > 4 * found.stderr["mean"]
    assert -0.15 < found.log_density["prior"] + stats.norm(scale=0.5).entropy() < 0.05


def test_what_cannot_be_compared_is_refused(rng):
    y = rng.poisson(3, 600)
    fit = jlrs.fit(X, y, loss="poisson", **PLAIN)
    for other, message in (
        (jlrs.fit(X, y[::-1], loss="poisson", **PLAIN), "different outcomes"),
        (jlrs.fit(X, y, **PLAIN), "a density and"),
        (jlrs.fit(X, y, loss="huber", **PLAIN), "no known density"),
        (None, "two or more fits"),
    ):
        with pytest.raises(ValueError, match=message):
            jlrs.compare({"a": fit, "b": other})
