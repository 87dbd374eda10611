"""The fit with learned priors."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from prior_cases import COUNT, EVERY, MODEL, NONE, SHAPE, fitted, table
from scipy import special, stats

import jlrs
from jlrs._engines.variational.free_energy import cost_at_the_edge

close = np.testing.assert_allclose
ROUNDING = 1e-8  # of a free energy


def error(fit, truth):
    return np.sqrt(np.mean((fit.predict(EVERY, **NONE).reshape(SHAPE) - truth)[:-1] ** 2))


@pytest.mark.long
@pytest.mark.parametrize("spread", [1.0, 0.15])
def test_row_effects_alone_are_a_mixed_model_by_maximum_likelihood(spread, rng):
    X, _, x, _ = table(0)
    rows = np.asarray(X.rows)
    y = 1 + x + spread * rng.normal(size=30)[rows] + 0.5 * rng.normal(size=COUNT)
    fit = jlrs.fit(X, y, 0, covariates=x, **MODEL | {"effects": "rows"})
    oracle = sm.MixedLM(y, sm.add_constant(x), rows).fit(reml=False, method="nm", maxiter=1000)
    close([fit.prior.row_effects**2, fit.prior.noise**2], [oracle.cov_re[0, 0], oracle.scale], 1e-3)
    close(fit.predict(), oracle.fittedvalues, atol=1e-3)
    close(fit.objective, -oracle.llf, 1e-7)
    # Henderson's equations give the errors of the coefficient and of the predictions.
    design = np.c_[np.ones(COUNT), x, np.eye(30)[rows]]
    inverse = np.linalg.inv(
        design.T @ design / oracle.scale + np.diag([0, 0, *[1 / oracle.cov_re[0, 0]] * 30])
    )
    close(fit.interval("coef").stderr, inverse[1, 1] ** 0.5, 1e-3)
    close(fit.interval(X, covariates=x).stderr ** 2, np.sum(design @ inverse * design, axis=1), 2e-3)


@pytest.mark.extended
def test_variances_that_the_data_hardly_reveal_settle_in_few_sweeps():
    for seed in range(4):
        rng, shape = np.random.default_rng(seed), (5000, 5000)
        fit = jlrs.fit(
            jlrs.Entries(*rng.integers(5000, size=(2, 20_000)), shape), rng.normal(size=20_000), 0, **MODEL
        )
        assert fit.converged and fit.steps < 30 and max(fit.prior.row_effects, fit.prior.column_effects) < 0.2


@hypothesis.settings(max_examples=10)
@hypothesis.given(st.integers(0, 1000), st.integers(0, 3), st.sampled_from([1e-4, 0.1, 0.5, 2.0]))
def test_the_free_energy_never_rises(seed, rank, noise):
    fit = fitted(*table(seed, rank, noise)[:3])
    assert fit.converged and fit.history.objective[-1] == fit.objective
    assert np.diff(fit.history.objective).max() < ROUNDING / noise


@hypothesis.settings(max_examples=4)
@hypothesis.given(st.integers(0, 1000), st.sampled_from([1e-6, 30.0, 1e7]))
def test_units_levels_order_and_the_weights_scale_do_not_matter(seed, unit):
    X, y, x, _ = table(seed)
    order, fit = np.random.default_rng(seed).permutation(COUNT), fitted(X, y, x)
    shuffled = jlrs.Entries(X.rows[order], X.cols[order], SHAPE)
    other = fitted(shuffled, unit * (y[order] + 1000), x[order] / unit, weights=np.full(COUNT, 9.0))
    close(other.predict() / unit - 1000, fit.predict()[order], atol=5e-3)
    close(other.prior.noise / unit, 3 * fit.prior.noise, 2e-3)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_it_learns_the_rank_and_the_noise(rank):
    for seed in range(4):
        X, y, x, _ = table(seed, rank, 0.3)
        fit = fitted(X, y, x)
        assert (
            fit.effective_rank
            == rank
            == np.count_nonzero(fit.prior.factor)
            == np.linalg.matrix_rank(fit.matrix())
        )
        assert abs(fit.prior.noise / 0.3 - 1) < 4 / np.sqrt(2 * (COUNT - 50 * (rank + 1)))


def test_a_weak_column_is_found_beside_a_strong_one(rng):
    X, _, x, _ = table(0)
    truth = rng.normal(size=(30, 2)) * [1000, 1] @ rng.normal(size=(2, 20))
    fit = fitted(X, truth[X.rows, X.cols] + 0.1 * rng.normal(size=COUNT), x)
    assert error(fit, truth) < 0.1  # it would be near 1 without that column


@pytest.mark.extended
def test_the_cost_of_a_column_at_the_noise_edge_is_that_of_a_plain_iteration():
    """For a full table at unit noise, only the leading singular value matters."""
    sizes = np.array([30, 20])
    value, means, variances = (1 + 1e-6) * np.sqrt(sizes).sum(), np.full(2, 5.0), np.ones(2)
    for side in [0, 1] * 20_000:
        squares = means**2 + sizes * variances
        variances[side] = 1 / (squares[1 - side] + sizes[side] / squares[side])
        means[side] = variances[side] * value * means[1 - side]
    cost = (sizes @ np.log(squares / sizes / variances) + squares.prod()) / 2 - value * means.prod()
    problem = jlrs.fit(EVERY, np.sin(np.arange(600.0) ** 2), 0, **MODEL)._solution.problem
    close(cost_at_the_edge(problem), cost, 1e-3)


def test_weights_are_precisions_and_zero_leaves_a_measurement_out(rng):
    X, exact, x, truth = table(0, noise=0)
    weights = np.where(X.rows == 3, 0, rng.choice([0.1, 10], COUNT))
    y = np.where(weights > 0, exact + 0.5 * rng.normal(size=COUNT) / np.sqrt(weights + 1e-9), 1e6)
    fit = fitted(X, y, x, weights=weights)
    assert abs(fit.prior.noise / 0.5 - 1) < 0.2 and not fit.factor[3].any() and fit.row_effects[3] == 0


def test_without_a_rank_the_limit_rises_until_it_is_not_filled(rng):
    truth = rng.normal(size=(40, 12)) @ rng.normal(size=(12, 40))
    fit = jlrs.fit(
        *jlrs.observed(truth + 0.1 * rng.normal(size=(40, 40))), prior="auto", structure="rectangular"
    )
    assert fit.converged and fit.effective_rank == 12 and fit.factor.shape == (80, 20)
    assert np.std(fit.matrix() - truth) < 0.1


@pytest.mark.long
def test_the_free_energy_and_the_means_are_those_of_draws_from_an_indefinite_fit(rng):
    """With diagonal entries, an offset and a loss that needs quadrature."""
    theta, (rows, cols) = rng.normal(size=(24, 3)), np.triu_indices(24)
    X, offset = jlrs.Entries(rows, cols, (24, 24)), rng.normal(size=len(rows))
    z = (theta[:, :2] * [1, -1] @ theta[:, :2].T + theta[:, 2:] + theta[:, 2])[rows, cols] + offset
    y, loss = rng.binomial(10, special.expit(z)), jlrs.losses.Binomial(10)
    fit = jlrs.fit(
        X, y, (2, 2), loss=loss, offset=offset, history=True, **MODEL | {"structure": "indefinite"}
    )
    assert fit.converged and list(fit.prior.factor > 0) == [True, False, True, False]
    assert np.diff(fit.history.objective).max() < ROUNDING

    kept = np.array([0, 2, 4])
    means, blocks = (
        np.c_[fit.factor, fit.row_effects][:, kept],
        np.asarray(fit._solution.covariances)[:, kept][:, :, kept],
    )
    variances, count = np.append(fit.prior.factor, fit.prior.row_effects)[kept] ** 2, 10_000
    w = means + np.einsum("iab,nib->nia", np.linalg.cholesky(blocks), rng.normal(size=(count, 24, 3)))
    drawn = (
        (w[:, rows, :2] * w[:, cols, :2]) @ [1, -1]
        + w[:, rows, 2]
        + w[:, cols, 2]
        + offset
        + float(fit.intercept)
    )
    losses = np.sum(10 * np.logaddexp(0, drawn) - y * drawn, axis=1)
    squares = (means**2 + blocks.diagonal(0, 1, 2)) / variances
    divergence = (np.sum(squares - 1 + np.log(variances)) - np.linalg.slogdet(blocks)[1].sum()) / 2
    assert abs(losses.mean() + divergence - fit.objective) < 4 * losses.std() / count**0.5 + 0.2
    assert np.all(np.abs(fit.predict() - drawn.mean(0)) < 5 * drawn.std(0) / count**0.5)
    # z is a product of normals, and the fit takes it as normal.
    close(fit.predict(scale="response"), special.expit(drawn).mean(0), atol=0.01)


@pytest.mark.long
def test_les_miserables_is_predicted_well_and_a_function_does_as_the_built_in_loss():
    X, y = jlrs.datasets.lesmis()
    held, model = np.random.default_rng(0).random(len(y)) < 0.1, MODEL | {"structure": "psd"}
    fit = jlrs.fit(X, y, 10, loss="logistic", weights=1.0 - held, **model)
    assert -stats.bernoulli.logpmf(y, fit.predict(scale="response"))[held].mean() < 0.12
    own = jlrs.fit(X, y, 10, loss=lambda z, y: jnp.logaddexp(0, z) - y * z, weights=1.0 - held, **model)
    close(own.predict(), fit.predict(), atol=1e-5)

    with pytest.raises(ValueError, match="difference of probabilities"):
        fit.interval(jlrs.Contrast(fit.cells("Marius", ["Cosette", "Myriel"]), [1, -1]), scale="response")

    # Two cliques are separated by the factor, which its prior holds; with no links at all, by the intercept.
    cliques = jlrs.fit(X, 1.0 * (X.rows % 2 == X.cols % 2), 10, loss="logistic", weights=1.0 - held, **model)
    assert cliques.converged and cliques.effective_rank == 1
    with pytest.warns(jlrs.FitWarning, match="separates the outcomes"):
        assert jlrs.fit(X, 0 * y, 10, loss="logistic", weights=1.0 - held, **model).status == "diverged"


@pytest.mark.long
def test_the_negative_binomial_learns_its_dispersion(rng):
    X, z, x, truth = table(0, rank=1, noise=0)
    fit = fitted(X, rng.poisson(np.exp(3 + z / 2) * rng.gamma(5, 0.2, COUNT)), x, loss="negative_binomial")
    assert fit.effective_rank == 1 and abs(fit.loss.dispersion / 0.2 - 1) < 4 * np.sqrt(2 / (COUNT - 100))
    assert np.diff(fit.history.objective).max() < 1e3 * ROUNDING and error(fit, 3 + truth / 2) < 0.35


@pytest.mark.extended
def test_a_poisson_prediction_is_the_mean_of_the_rate(rng):
    X, z, x, _ = table(0, rank=0, noise=0)
    fit = jlrs.fit(X, rng.poisson(np.exp(z - 2)), 0, loss="poisson", covariates=x, **MODEL)
    # At the optimum the expected slopes sum to zero, along the intercept and the covariate.
    residuals = fit.predict(scale="response") - fit._solution.problem.observations.y
    assert np.abs(residuals @ np.c_[np.ones(COUNT), x]).max() < 0.5
    assert np.sum(fit.predict(scale="response") - np.exp(fit.predict())) > 10


@pytest.mark.parametrize("size", [5, 20, 500])
def test_hubers_loss_spends_no_column_on_outliers(size, rng):
    X, y, x, truth = table(0)
    spoiled = y + size * (rng.random(COUNT) < 0.05)
    fit = fitted(X, spoiled, x, loss="huber")
    assert fit.converged and fit.effective_rank == 2
    assert error(fit, truth) < min(2 * error(fitted(X, y, x), truth), error(fitted(X, spoiled, x), truth))


@pytest.mark.long
def test_traced_fits_equal_single_ones_and_mark_bad_input():
    X, y, x, _ = table(0)
    ys = np.stack([y, table(0, noise=2.0)[1], np.where(np.arange(COUNT) == 5, np.nan, y)])
    fits = jax.jit(jax.vmap(lambda y: jlrs.fit(X, y, 4, covariates=x, **MODEL)))(ys)
    assert list(fits.status.name) == ["converged", "converged", "bad_input"]
    for member in (0, 1):
        single = fitted(X, ys[member], x)
        close(fits.predict()[member], single.predict(), atol=1e-6)
        close(fits.prior.factor[member], single.prior.factor, atol=1e-6)


@pytest.mark.extended
def test_float32_agrees_with_float64():
    X, y, x, _ = table(0)
    single = fitted(X, np.float32(y), np.float32(x))
    assert single.converged and single.predict().dtype == np.float32
    close(single.predict(), fitted(X, y, x).predict(), atol=5e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": jlrs.RankOne(np.ones((COUNT, 3))), "structure": "psd", "rank": 1}, 'ridge="auto"'),
        ({"prior": "flat"}, "prior must be one of"),
        ({"prior": None, "rank": None}, "Give a rank"),
        ({"ridge": 1.0}, "leave out ridge"),
        ({"ridge": "auto"}, "leave out ridge"),
        ({"solver": jlrs.solvers.FGD()}, "leave out solver"),
        ({"init": "gradient"}, "leave out init"),
        ({"X": jlrs.Entries(np.zeros(COUNT), np.zeros(COUNT), (10**5, 10**5)), "rank": 10**4}, "GB"),
    ],
)
def test_refusals(change, message):
    X, y, *_ = table(0)
    with pytest.raises(ValueError, match=message):
        jlrs.fit(**{"X": X, "y": y, "rank": 2} | MODEL | change)
