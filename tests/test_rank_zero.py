"""The model with no factor, and choosing among models."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from grids import extended

import jlrs

close = np.testing.assert_allclose
ROWS, COLS = np.divmod(np.arange(180), 6)
TABLE, TWO_WAY = (
    jlrs.Entries(ROWS, COLS, (30, 6)),
    {"structure": "rectangular", "intercept": True, "effects": "both"},
)


@pytest.mark.parametrize("loss", ["poisson", extended("gaussian")])
def test_effects_and_covariates_alone_are_a_glm(loss, rng, tmp_path):
    w = rng.normal(size=(180, 2))
    z = 2 + rng.normal(size=30)[ROWS] / 3 + rng.normal(size=6)[COLS] / 3 + w @ [0.2, -0.1]
    y = rng.poisson(np.exp(z)) if loss == "poisson" else z + rng.normal(size=180)
    design = np.column_stack([w, np.eye(30)[ROWS], np.eye(6)[COLS, 1:]])
    glm = sm.GLM(y, design, getattr(sm.families, loss.title())()).fit(tol=1e-12)

    fit = jlrs.fit(TABLE, y, 0, loss=loss, covariates=w, **TWO_WAY)
    plain = {"method": "wald", "covariance": "model"}
    coef, cells = fit.interval("coef", **plain), fit.interval(TABLE, covariates=w, **plain)
    assert (
        fit.converged and fit.effective_rank == 0 and fit.factor.shape == (36, 0) and not fit.matrix().any()
    )
    close([coef.estimate, coef.stderr], [glm.params[:2], glm.bse[:2]], 1e-6)
    close(cells.estimate, design @ glm.params, 1e-7)
    close(cells.stderr**2, np.sum(design @ glm.cov_params() * design, axis=1), 1e-6)
    fit.save(tmp_path / "fit")
    assert jlrs.load(tmp_path / "fit").summary() == fit.summary() and "rank 0" in fit.summary()
    assert list(fit.to_frame().columns) == ["axis", "name", "effect"]
    with pytest.raises(ValueError, match="rank 0, and so no singular_values"):
        fit.interval("singular_values")


@pytest.mark.extended
def test_an_intercept_alone_has_students_interval_under_vmap(rng):
    X, ys = jlrs.RankOne(rng.normal(size=(12, 3))), rng.normal(size=(3, 12))
    lower = jax.vmap(
        lambda y: jlrs.fit(X, y, 0, structure="indefinite", intercept=True).interval("intercept").lower
    )
    close(lower(ys)[:, 0], [sm.OLS(y, np.ones(12)).fit().conf_int()[0, 0] for y in ys], 1e-7)


def test_a_model_with_no_parameters_predicts_its_offset(rng):
    y = rng.normal(size=180)
    fit = jlrs.fit(TABLE, y, 0, structure="rectangular", offset=1.0)
    known = fit.interval(TABLE)
    assert fit.converged and np.all(known.estimate == 1) and not known.stderr.any()
    close(fit.dispersion, np.mean((y - 1) ** 2))
    assert fit.interval(jnp.sum).upper == 0


@pytest.mark.extended
def test_pure_noise_has_rank_zero_and_a_saturated_fit_is_never_chosen():
    for seed in range(2):
        rng = np.random.default_rng(seed)
        noise, M = rng.normal(size=180), rng.normal(size=(30, 2)) @ rng.normal(size=(2, 6))
        for criterion in ("cv", "bic"):
            assert jlrs.select_rank(TABLE, noise, criterion=criterion, structure="rectangular").rank == 0
        with warnings.catch_warnings():  # some folds leave a row with too few entries, which is reported
            warnings.simplefilter("ignore", jlrs.FitWarning)
            choice = jlrs.select_rank(
                TABLE, M.ravel() + 0.3 * noise, criterion="bic", structure="rectangular"
            )
        assert choice.rank == 2 and list(choice.table["rank"]) == list(range(7))


@pytest.mark.extended
def test_failed_fits_are_reported_and_passed_over():
    signs = np.array([1, 1, -1, 1, -1, -1, 1, -1, 1, 1, -1, 1])
    rows, cols = np.triu_indices(12)
    with pytest.warns(jlrs.FitWarning, match=r"failed at rank 1 \(diverged\)"):
        choice = jlrs.select_rank(
            jlrs.Entries(rows, cols, (12, 12)), signs[rows] == signs[cols], [0, 1], loss="logistic"
        )
    assert choice.rank == 0 and list(choice.table.status) == ["converged", "diverged"]


@pytest.mark.long
def test_the_automatic_ridge_ends_at_rank_zero_only_without_signal(rng):
    y = rng.normal(size=30)[ROWS] + rng.normal(size=180)
    null, auto = jlrs.fit(TABLE, y, 0, **TWO_WAY), jlrs.fit(TABLE, y, 2, ridge="auto", **TWO_WAY)
    assert auto.converged and auto.effective_rank == 0
    close(auto.interval(TABLE).stderr, null.interval(TABLE).stderr, 1e-6)
    assert auto.ridge > np.linalg.norm((y - null.predict()).reshape(30, 6), 2)  # so zero is its minimiser
    y += 4 * rng.normal(size=30)[ROWS] * np.array([1, -1, 1, -1, 1, -1])[COLS]
    assert jlrs.fit(TABLE, y, 2, ridge="auto", **TWO_WAY).effective_rank >= 1


@pytest.mark.long
def test_the_automatic_ridge_reports_folds_that_failed(rng, monkeypatch):
    monkeypatch.setattr("jlrs._engines.minimiser.cross_validation._STEPS", -19)  # one step for each fold
    with pytest.warns(jlrs.FitWarning, match="5 of 5 folds did not converge"):
        jlrs.fit(TABLE, rng.normal(size=30)[ROWS] + rng.normal(size=180), 2, ridge="auto", **TWO_WAY)


def test_each_rank_chooses_its_ridge_afresh(rng):
    y = 1000 * (2 * rng.normal(size=30)[ROWS] * rng.normal(size=6)[COLS] + rng.normal(size=180))
    after, alone = (
        jlrs.select_rank(TABLE, y, ranks, ridge="auto", structure="rectangular") for ranks in ([0, 1], [1])
    )
    assert after.rank == 1 and after.table.ridge[0] == 0
    close(after.ridge, alone.ridge)


@pytest.mark.extended
def test_a_model_with_no_parameters_estimates_its_loss(rng):
    y = 100 * rng.normal(size=180)
    fit = jlrs.fit(TABLE, y, 0, structure="rectangular", loss="huber")
    close(fit.loss.delta, 1.345 * np.median(np.abs(y)) / 0.67449, 1e-5)
    assert fit.certify().gradient_norm == 0


def test_a_first_order_solver_fits_rank_zero(rng):
    X, y = jlrs.RankOne(rng.normal(size=(12, 3))), rng.normal(size=12)
    close(jlrs.fit(X, y, 0, intercept=True, solver=jlrs.solvers.AFGD()).intercept, y.mean())
