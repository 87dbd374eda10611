"""A status is true: `converged` at a minimiser, `collapsed` at no factor, `diverged` at no finite estimate."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grids import extended, long

import jlrs

close = np.testing.assert_allclose
pytestmark = pytest.mark.filterwarnings("ignore:(Not converged|Undetermined):jlrs.FitWarning")


@pytest.mark.parametrize("loss", ["gaussian", "huber"])
def test_whatever_the_step_limit_only_a_minimiser_is_converged(loss):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        theta, A = oracle.factor(rng, 4, [10, 0.5]), rng.normal(size=(700, 4, 4))
        X, y = jlrs.Dense(A), oracle.measure(A, theta @ theta.T) + 0.1 * rng.normal(size=700)
        best = jlrs.fit(X, y, 2, loss=loss, ridge=0.01)
        fits = [jlrs.fit(X, y, 2, loss=loss, ridge=0.01, max_steps=k) for k in range(1, int(best.steps) + 1)]
        assert best.effective_rank == 2 and fits[-1].converged and fits[0].status == "max_steps"
        for fit in fits:
            assert fit.status == "max_steps" or np.allclose(fit.matrix(), best.matrix(), 0, 1e-7)


@pytest.mark.parametrize("structure, rank", [long("rectangular", 2), long("indefinite", (1, 1))])
def test_a_factor_exists_for_every_ridge_below_the_spectral_norm(structure, rank):
    shape = (60, 300) if structure == "rectangular" else (300, 300)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        rates = np.outer(*(np.arange(1, size + 1) ** -0.7 for size in shape)).ravel()
        rows, cols = np.divmod(rng.choice(rates.size, 1800, False, rates / rates.sum()), shape[1])
        y, Y = rng.normal(size=1800), np.zeros(shape)
        Y[rows, cols] = y
        ends = np.linalg.eigvalsh(Y + Y.T)[[0, -1]] if shape[0] == shape[1] else [np.linalg.norm(Y, 2)]
        top = ends[-1] if structure == "psd" else np.max(np.abs(ends))
        for share in (0.7, 0.9, 0.99, 1.01):
            fit = jlrs.fit(jlrs.Entries(rows, cols, shape), y, rank, structure=structure, ridge=share * top)
            assert fit.status == ("converged" if share < 1 else "collapsed")
            assert (fit.objective < y @ y / 2 * (1 - 1e-12)) == (share < 1)


@pytest.mark.parametrize("solver", [None, jlrs.solvers.AGD()])
def test_a_column_of_zeros_in_the_start_is_filled(solver, rng):
    theta, A = oracle.factor(rng, 4, [3, 2]), rng.normal(size=(700, 4, 4))
    y = oracle.measure(A, theta @ theta.T)
    fit = jlrs.fit(jlrs.Dense(A), y, 2, ridge=1e-3, init=theta * [1, 0], solver=solver)
    assert fit.converged
    close(fit.matrix(), theta @ theta.T, atol=1e-4)


@pytest.mark.long
def test_a_loss_that_is_undefined_at_zero_is_never_asked_there(rng):
    offset = 1e-6
    seen, a, theta = [], rng.normal(size=(400, 4)), rng.normal(size=(4, 1))

    def loss(z, y):
        jax.debug.callback(lambda z: seen.append(np.abs(z).min()), z)
        return z - y * jnp.log(z)

    y = rng.poisson(offset + (a @ theta)[:, 0] ** 2)
    fit = jlrs.fit(jlrs.RankOne(a), y, 1, loss=loss, offset=offset, init=theta)
    u = a @ np.asarray(fit.factor)[:, 0]
    assert fit.converged and min(seen) > 0
    close((1 - y / (offset + u**2)) * u @ a, 0, atol=1e-6)


@pytest.mark.long
def test_separation_shows_in_a_loss_of_ones_own():
    signs, (rows, cols) = np.array([1, 1, -1, 1, -1, -1]), np.divmod(np.arange(36), 6)
    X, y = jlrs.Entries(rows, cols, (6, 6)), signs[rows] == signs[cols]

    def probit(z, y):
        return -jax.scipy.special.log_ndtr((2 * y - 1) * z)

    assert jlrs.fit(X, y, 1, loss=probit).status == "diverged"


@pytest.mark.parametrize("large", [extended("effects"), extended("offset")])
def test_float32_finds_a_factor_beside_large_linear_terms(large, rng):
    rows, cols = np.divmod(rng.permutation(3600)[:2000], 60)
    M = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 60))
    terms = 5000 * (rng.normal(size=60)[rows] + rng.normal(size=60)[cols])
    X, y = jlrs.Entries(rows, cols, (60, 60)), M[rows, cols] + terms + 0.3 * rng.normal(size=2000)
    model = {"structure": "rectangular"} | ({"effects": "both"} if large == "effects" else {"offset": terms})
    single, double = (jlrs.fit(X, y.astype(dtype), 2, **model) for dtype in (np.float32, float))
    assert single.converged and single.effective_rank == 2
    close(single.matrix(), double.matrix(), atol=0.03)  # the noise leaves errors of 0.1
    if large == "effects":
        with pytest.warns(jlrs.FitWarning, match="too little of the outcomes for float32"):
            jlrs.fit(X, (y + 300 * terms).astype(np.float32), 2, **model)


def test_a_status_is_found_among_names_and_constants():
    status = jlrs.Status(jnp.int32(0))
    assert status in {"converged"} and status in {jlrs.Status.CONVERGED} and status not in {"collapsed"}
    assert {status: 1}["converged"] == 1


@pytest.mark.long
def test_a_peak_of_the_loss_is_no_minimiser(rng):
    X, A = oracle.design("entries", rng, 300, (8, 8))
    y = 1 + rng.random(300)
    assert jlrs.fit(X, y, 1, loss=lambda z, y: (z * z - y) ** 2).status == "stalled"


@pytest.mark.parametrize(("link", "kind"), [extended("logit", "dummy"), extended("probit", "contrast")])
def test_a_covariate_that_separates_some_outcomes_shows_in_a_loss_of_ones_own(link, kind, rng):
    def loss(z, y):
        return (
            jnp.logaddexp(0, z) - y * z if link == "logit" else -jax.scipy.special.log_ndtr((2 * y - 1) * z)
        )

    X, y, dummy = oracle.design("entries", rng, 300, (8, 8))[0], rng.integers(0, 2, 300), np.arange(300) < 6
    covariate = dummy if kind == "dummy" else ~dummy  # with the intercept, these span the same model
    with pytest.warns(jlrs.FitWarning, match="'x0' is infinite"):
        fit = jlrs.fit(X, y | dummy, 0, loss=loss, intercept=True, covariates=covariate)
    chance = (jax.nn.sigmoid if link == "logit" else jax.scipy.special.ndtr)(fit.predict())
    np.testing.assert_allclose(chance, np.where(dummy, 1, y[~dummy].mean()), atol=1e-6)
    assert np.isinf(fit.interval("coef").stderr).all()
    assert jlrs.fit(
        X, np.where(dummy, np.arange(300) % 2, y), 0, loss=loss, intercept=True, covariates=covariate
    ).converged
