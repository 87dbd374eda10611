"""Rectangular and indefinite matrices, effects and covariates."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import statsmodels.api as sm
from grids import extended, long

import jlrs
from jlrs._jax.tracing import replace

close = np.testing.assert_allclose
CASES = {"psd": ((6, 6), 2), "rectangular": ((6, 5), 2), "indefinite": ((6, 6), (1, 1))}


def truth(structure, rng):
    (rows, columns), _ = CASES[structure]
    A, B = (oracle.factor(rng, size, [2.0, 1.6]) for size in (rows, columns))
    return A, {"psd": A, "rectangular": B, "indefinite": A * [1, -1]}[structure]


def full_jacobian(structure, A, L, R, covariates):
    """Of z, in the factors and then, if there are covariates, the effects, intercept and coefficients."""
    left, right = A @ R, A.transpose(0, 2, 1) @ L
    by_row, by_column = A.sum(2), A.sum(1)
    if structure == "rectangular":
        parts = [left, right, by_row, by_column]
    else:
        parts = [left + right * ([1, -1] if structure == "indefinite" else 1), by_row + by_column]
    parts = parts[: len(parts) // 2] if covariates is None else [*parts, np.ones(len(A)), covariates]
    return np.hstack([part.reshape(len(A), -1) for part in parts])


MODELS = [
    ("entries", "gaussian", False),
    ("entries", "poisson", True),
    ("dense", "logistic", True),
    ("rank_one", "gaussian", False),
]


@pytest.mark.parametrize(
    ("model", "structure"),
    [
        extended(MODELS[0], "psd"),
        (MODELS[1], "rectangular"),
        long(MODELS[2], "indefinite"),
        extended(MODELS[3], "rectangular"),
    ],
    ids=str,
)
def test_errors_match_a_pseudo_inverse_in_any_gauge(model, structure, rng):
    kind, loss, linear = model
    (shape, rank), (L, R), n = CASES[structure], truth(structure, rng), 2500
    X, A = oracle.design(kind, rng, n, shape)
    covariates = rng.normal(size=(n, 2)) if linear else None
    y = oracle.outcomes(
        loss, rng, oracle.measure(A, L @ R.T) + (0.5 + covariates @ [0.3, -0.2] if linear else 0)
    )
    terms = {"intercept": True, "effects": "both", "covariates": covariates} if linear else {}
    fit = jlrs.fit(X, y, rank, loss=loss, structure=structure, **terms)
    L, R = map(np.asarray, fit.factors)
    close(L.T @ L, R.T @ R, atol=1e-9)

    z = oracle.measure(A, L @ R.T + fit.row_effects[:, None] + fit.column_effects) + fit.intercept
    z += covariates @ fit.coef if linear else 0
    close(fit.predict(), z, atol=1e-10)
    J, (_, slope, w, _) = full_jacobian(structure, A, L, R, covariates), oracle.LOSSES[loss](np.asarray(z), y)
    close(J.T @ slope, 0, atol=1e-6)
    V = np.linalg.pinv(J.T * w @ J, 1e-11, hermitian=True)
    V *= np.sum(slope**2) / (n - np.linalg.matrix_rank(J)) if loss == "gaussian" else 1
    expected = np.sqrt(np.einsum("ip,pq,iq->i", J, V, J))
    close(fit.interval(X, covariates=covariates, method="wald").stderr, expected, 1e-6)
    if linear:
        close(fit.interval("coef", method="wald").stderr, np.sqrt(np.diag(V)[-2:]), 1e-6)

    t, theta = 0.7, np.asarray(fit.factor)
    if structure == "rectangular":
        G = rng.normal(size=(2, 2))
        moved = np.vstack([L @ G, R @ np.linalg.inv(G).T])
    elif structure == "psd":
        moved = theta @ [[np.cos(t), np.sin(t)], [-np.sin(t), np.cos(t)]]
    else:
        moved = theta @ [[np.cosh(t), np.sinh(t)], [np.sinh(t), np.cosh(t)]]
    estimate = replace(fit._solution.estimate, x=fit._parameters.with_theta(fit._solution.estimate.x, moved))
    other = replace(fit, _solution=replace(fit._solution, estimate=estimate))
    close(other.interval(X, covariates=covariates, method="wald").stderr, expected, 1e-6)


@pytest.mark.extended
@pytest.mark.parametrize("structure", CASES)
@pytest.mark.parametrize("linear", [False, True])
def test_simulated_intervals_cover(structure, linear, rng):
    (shape, rank), (L, R) = CASES[structure], truth(structure, rng)
    model = {"rank": rank, "structure": structure}
    if linear:
        effects = [rng.normal(size=size) for size in shape]
        model |= {"intercept": 1.0, "covariates": rng.normal(size=(500, 1)), "coef": [0.5]}
        model["effects"] = effects if structure == "rectangular" else effects[0]
    theta = (L, R) if structure == "rectangular" else L
    study = jlrs.simulate(theta, "uneven_entries", n=500, noise=0.2, replicates=600, key=0, **model)
    assert study.converged.all() and 0.93 < study.coverage().mean() < 0.97
    assert abs(study.ellipsoid_coverage() - 0.95) < oracle.band(0.95, 600) + 0.03


@pytest.mark.extended
@pytest.mark.parametrize("solver", [jlrs.solvers.Newton(direct=False), jlrs.solvers.AGD()], ids=["cg", "agd"])
def test_other_solvers_agree_on_a_ridge_fit_with_row_effects(solver, rng):
    X, A = oracle.design("entries", rng, 400, (6, 5))
    L, R = truth("rectangular", rng)
    y = oracle.outcomes("gaussian", rng, oracle.measure(A, L @ R.T + np.arange(6)[:, None]))
    model = {"structure": "rectangular", "effects": "rows", "ridge": 2.0}
    fit = jlrs.fit(X, y, 2, **model)
    close(jlrs.fit(X, y, 2, solver=solver, **model).predict(), fit.predict(), atol=1e-7)
    G, (L, R) = np.tensordot(np.asarray(fit.predict()) - y, A, 1), fit.factors
    close(np.vstack([G @ R + 2 * L, G.T @ L + 2 * R]), 0, atol=1e-7)
    with pytest.raises(ValueError, match='only for structure="psd"'):
        jlrs.fit(X, y, 2, solver=jlrs.solvers.AFGD(), **model)


def test_a_covariate_that_effects_absorb_is_flagged(rng):
    X, A = oracle.design("entries", rng, 2500, (6, 5))
    L, R = truth("rectangular", rng)
    covariates = np.c_[rng.normal(size=2500), np.asarray(X.rows) ** 2]
    y = oracle.outcomes("poisson", rng, oracle.measure(A, L @ R.T))
    with pytest.warns(jlrs.FitWarning, match="can absorb 'x1'"):
        fit = jlrs.fit(
            X,
            y,
            2,
            loss="poisson",
            structure="rectangular",
            intercept=True,
            effects="both",
            covariates=covariates,
        )
    assert list(fit.absorbed) == [False, True] == list(np.isinf(fit.interval("coef").stderr))


def test_negative_binomial_matches_statsmodels_and_a_poisson_summary_shows_the_excess(rng):
    x = rng.normal(size=4000)
    X, y = jlrs.Dense(x[:, None, None]), rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.6 * x)))
    fit = jlrs.fit(X, y, 1, loss="negative_binomial", intercept=True)
    alpha = float(fit.loss.dispersion)
    close(
        alpha, sm.NegativeBinomial(y, sm.add_constant(x)).fit(disp=0).params[2], 3e-3
    )  # adjusted by 2 in 4000
    glm = sm.GLM(y, sm.add_constant(x), sm.families.NegativeBinomial(alpha=alpha)).fit(tol=1e-13)
    interval = fit.interval(jnp.trace, method="wald")
    close([interval.estimate, interval.stderr], [glm.params[1], glm.bse[1]], 1e-6)
    assert "variance ratio, data to model" in jlrs.fit(X, y, 1, loss="poisson", intercept=True).summary()


def test_select_rank_finds_a_planted_rank(rng):
    """The smallest singular value is 2.5 times the noise's spectral edge."""
    rows, cols = np.nonzero(rng.random((16, 14)) < 0.9)
    X, edge, found = jlrs.Entries(rows, cols, (16, 14)), (16**0.5 + 14**0.5) / 0.9**0.5, []
    for _ in range(count := 10):
        M = oracle.factor(rng, 16, [4 * edge, 2.5 * edge]) @ oracle.factor(rng, 14, [1, 1]).T
        selection = jlrs.select_rank(
            X, M[rows, cols] + rng.normal(size=len(rows)), range(1, 5), structure="rectangular"
        )
        found.append([selection.rank, selection.table["rank"][selection.table.bic.idxmin()]])
    print("found by cv and bic:", np.sum(np.array(found) == 2, axis=0))
    assert np.all(np.sum(np.array(found) == 2, axis=0) >= 0.9 * count)
    assert len(jlrs.plots.rank_selection(selection).lines[0].get_ydata()) == 4


@pytest.mark.long
def test_bic_takes_the_smallest_of_ranks_that_a_ridge_makes_one_fit(rng):
    """The other eigenvalues are negative, so further components vanish."""
    rows, cols = np.tile(np.triu_indices(8), 5)
    for _ in range(8):
        M = (factor := oracle.factor(rng, 8, [4, 3])) @ factor.T - 0.3 * np.eye(8)
        y = (M[rows, cols] + 0.1 * rng.normal(size=len(rows))).astype(np.float32)
        choice = jlrs.select_rank(jlrs.Entries(rows, cols, (8, 8)), y, [2, 3, 4], criterion="bic", ridge=0.05)
        assert choice.rank == 2 and np.ptp(choice.table.bic) < 0.1


@pytest.mark.extended
def test_new_row_intervals_cover_and_need_the_columns_own_error(rng):
    A, B, new = oracle.factor(rng, 6, [2.5, 2]), oracle.factor(rng, 8, [2.5, 2]), np.array([2.0, -1.5])
    rows, cols = np.divmod(np.arange(48), 8)

    def one(key):
        noise = 0.03 * jax.random.normal(key, (7, 8))
        fit = jlrs.fit(
            jlrs.Entries(rows, cols, (6, 8)), (A @ B.T + noise[:6]).ravel(), 2, structure="rectangular"
        )
        interval = fit.new_row(np.arange(8), B @ new + noise[6])
        target = new @ jlrs.manifold.align(jnp.eye(2), np.vstack([A, B]).T @ fit.factor)
        return (interval.estimate - target) / interval.stderr, interval.stderr * jnp.linalg.norm(
            fit.factors[1], axis=0
        ) / fit.dispersion**0.5

    scores, inflation = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), 800))
    close(
        np.var(scores, axis=0), 24 / 22, atol=4 * 1.2 * np.sqrt(2 / 800)
    )  # Student's t on 24 degrees of freedom
    assert np.var(scores * inflation, axis=0).max() > 24 / 22 + 4 * 1.2 * np.sqrt(
        2 / 800
    )  # with the columns as known
