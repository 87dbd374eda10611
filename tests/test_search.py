"""Bad local minima and saddles are left behind."""

import jax
import numpy as np
import pytest

import jlrs

close = np.testing.assert_allclose


def band(structure, seed):
    """The data, and the true factor. benchmarks/minima.py counts the misses over more seeds."""
    rng, (i, j) = np.random.default_rng(seed), np.indices((60, 60))
    A, B = rng.normal(size=(2, 60, 2))
    if structure == "psd":
        (rows, cols), M, truth = np.nonzero((j >= i) & (j - i <= 12)), A @ A.T, A
    else:
        (rows, cols), M, truth = np.nonzero(abs(i - j) <= 8), A @ B.T, np.vstack([A, B])
    return jlrs.Entries(rows, cols, (60, 60)), M[rows, cols] + 0.1 * rng.normal(size=len(rows)), truth


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:Not converged:jlrs.FitWarning")
@pytest.mark.parametrize("structure, allowed", [("psd", 0), ("rectangular", 1)])
def test_a_banded_design_reaches_the_minimum_that_the_truth_leads_to(structure, allowed, optimised):
    misses = 0
    for seed in range(1000, 1012):
        X, y, truth = band(structure, seed)
        fit, best = (jlrs.fit(X, y, 2, structure=structure, init=init) for init in (None, truth))
        misses += not (fit.converged and fit.objective <= best.objective * (1 + 1e-6))
    assert misses <= allowed


@pytest.mark.extended
def test_a_seam_is_found_where_outliers_hide_it():
    for seed in range(1000, 1020):
        X, y, truth = band("psd", seed)
        y += 0.1 * np.random.default_rng(seed).standard_t(3, len(y))
        fit, best = (jlrs.fit(X, y, 2, loss=jlrs.losses.Huber(0.2), init=init) for init in (None, truth))
        assert fit.converged and fit.objective <= best.objective * (1 + 1e-6)


@pytest.mark.extended
def test_the_rank_of_a_banded_design_is_not_judged_from_bad_minima():
    for seed in range(1000, 1002):
        assert jlrs.select_rank(*band("rectangular", seed)[:2], range(3), structure="rectangular").rank == 2


@pytest.mark.extended
def test_the_search_runs_under_vmap_and_in_float32():
    X, ys, truths = (
        band("psd", 0)[0],
        *zip(*(band("psd", seed)[1:] for seed in range(1000, 1012)), strict=True),
    )
    fits = jax.vmap(lambda y: jlrs.fit(X, y, 2))(np.array(ys, np.float32))
    assert fits.converged.all()
    for M, truth in zip(fits.matrix(), truths, strict=True):
        assert np.linalg.norm(M - truth @ truth.T) < 0.3 * np.linalg.norm(truth @ truth.T)  # a miss is near 1


@pytest.mark.extended
def test_the_karate_club_ends_at_the_best_minimum_for_its_dispersion(rng):
    X, y = jlrs.datasets.karate(counts=True)
    model = {"structure": "indefinite", "intercept": True, "ridge": 2.0}
    fit = jlrs.fit(X, y, (1, 1), loss="negative_binomial", **model)
    held = jlrs.losses.NegativeBinomial(fit.loss.dispersion)
    others = [jlrs.fit(X, y, (1, 1), loss=held, init=rng.normal(size=(34, 2)), **model) for _ in range(8)]
    assert fit.converged
    close(fit.objective, min(other.objective for other in others), 1e-8)
    close(jlrs.fit(X, y, (1, 1), loss=jlrs.losses.NegativeBinomial(15.738), **model).objective, 104.545, 1e-4)


def test_a_band_is_fitted_where_the_spectral_start_alone_fails():
    for seed in range(1000, 1003):
        X, y, truth = band("psd", seed)
        fit = jlrs.fit(X, y, 2)
        assert fit.converged and np.linalg.norm(fit.matrix() - truth @ truth.T) < 0.3 * np.linalg.norm(
            truth @ truth.T
        )
