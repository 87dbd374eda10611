"""Input that could give a wrong, confident answer with no sign of trouble."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from grids import long
from one_table import LONG, MODEL, TABLE, table_fit

import jlrs

close = np.testing.assert_allclose
_rng = np.random.default_rng(0)
M = np.outer(_rng.normal(size=30) + 2, _rng.normal(size=20) + 2)
Y = M + _rng.normal(size=M.shape) / 10
X, y = jlrs.Entries(*np.indices(M.shape).reshape(2, -1), M.shape), Y.ravel()
SQUARE = jlrs.Entries(*np.indices((6, 6)).reshape(2, -1), (6, 6))
RECTANGULAR = {"structure": "rectangular"}


@pytest.mark.long
@pytest.mark.parametrize("term", ["intercept", "covariate"])
def test_a_large_linear_term_does_not_hide_the_matrix_in_float32(term, rng):
    x = rng.normal(size=600).astype(np.float32)
    large = 1e4 * (x if term == "covariate" else 1)
    fit, plain = (
        jlrs.fit(X, np.float32(y + shift), 1, intercept=True, covariates=x, **RECTANGULAR)
        for shift in (large, 0)
    )
    assert fit.converged
    close(fit.matrix(), plain.matrix(), atol=0.02)  # a fifth of the noise
    close(fit.dispersion, plain.dispersion, 0.01)


@pytest.mark.long
def test_a_level_that_float32_cannot_resolve_is_pointed_out():
    with pytest.warns(jlrs.FitWarning, match="subtract a constant, or set jax_enable_x64"):
        jlrs.fit(X, np.float32(y + 1e5), 1, intercept=True, covariates=np.float32(np.cos(y)), **RECTANGULAR)


@pytest.mark.parametrize("effects", [None, long("both")])
def test_repeats_and_mirror_images_do_not_settle_a_reflection(effects, rng):
    rank, theta = 2 - bool(effects), rng.normal(size=(6, 2))
    table = theta[:, :rank] @ theta[:, :rank].T + rng.normal(size=(6, 6)) / 100
    table[0, 2:] = table[2:, 0] = np.nan
    seen = ~np.isnan(table).ravel()
    fit = jlrs.fit(SQUARE, np.nan_to_num(table).ravel(), rank, effects=effects, weights=seen)
    assert list(np.isinf(fit.interval(fit.cells([0, 0, 1], [1, 5, 5])).stderr)) == [False, True, False]


@pytest.mark.long
def test_a_row_within_one_cluster_gets_no_interval_but_a_coefficient_does(rng):
    x = rng.normal(size=600)
    fit = jlrs.fit(X, y, 1, effects="rows", covariates=x, **RECTANGULAR)
    by_row, across = jlrs.Cluster(X.rows), jlrs.Cluster(np.arange(600) % 31)
    nested, coef, crossed = (
        fit.interval(target, covariance=groups)
        for target, groups in (("row_effects", by_row), ("coef", by_row), ("row_effects", across))
    )
    assert np.isinf(nested.stderr).all() and "within one group" in nested.doubts[0]
    assert 0.002 < coef.stderr[0] < 0.008 and not coef.doubtful  # 0.1 / sqrt(600)
    assert np.isfinite(crossed.stderr).all() and not crossed.doubtful
    with pytest.raises(ValueError, match="30 contrasts cannot be tested with 30 groups"):
        fit.wald_test("row_effects", covariance=by_row)

    # A new row that has every column gets their mean as its effect, whatever the columns' errors are.
    effect = fit.new_row(np.arange(20), Y[0], covariates=np.zeros(20))
    close([effect.estimate[1], effect.stderr[1]], [Y[0].mean(), (fit.dispersion / 20) ** 0.5], 1e-6)


@pytest.fixture(scope="module")
def blocks():
    """Two unconnected blocks, with integer labels."""
    table, seen = pd.DataFrame(Y[:6, :6], range(6, 0, -1)), np.kron(np.eye(2), np.ones((3, 3)))
    return jlrs.fit(*jlrs.observed(table), 2, ridge=1.0, weights=seen, **RECTANGULAR)


def test_a_pruned_singular_value_and_a_new_row_across_parts_get_no_interval(blocks):
    assert np.isinf(blocks.new_row([0, 1, 4], Y[0, :3]).stderr).all()
    assert np.isfinite(blocks.new_row([0, 1, 2], Y[0, :3]).stderr[0])
    pruned = jlrs.fit(SQUARE, Y[:6, :6].ravel(), 2, ridge=1.0, **RECTANGULAR)
    assert list(np.isinf(pruned.interval("singular_values").stderr)) == [False, True]


def test_rows_of_the_factor_are_asked_for_by_label(blocks):
    close(blocks.row_ellipses([6, 1], [0]).centres, blocks.factor[np.array([0, 5, 6])])
    with pytest.raises(ValueError, match="No row has the label 0"):
        blocks.row_covariance([0])


@pytest.mark.long
def test_stacked_fits_answer_for_each_member():
    X, y = jlrs.observed(TABLE)
    model = MODEL | {"effects": "rows", "intercept": False, "covariates": LONG.x}
    fits = jax.vmap(lambda y: jlrs.fit(X, y, 0, **model))(jnp.stack([y, 4 * y]))
    assert fits.absorbed.shape == (2, 1)
    scores = fits.new_row([0, 1], [1.0, 2.0], covariates=[1, 1]).estimate
    close(scores, 1.5 - fits.coef)
    with pytest.raises(ValueError, match="one fit"):
        fits.to_frame()


@pytest.fixture(scope="module")
def named():
    return table_fit(covariates={"age": LONG.x})


CELL = jlrs.Entries([0], [0], (30, 12))
REFUSED = {
    "is row 0 but column 1": lambda _: jlrs.fit(*jlrs.observed(pd.DataFrame(np.eye(2), [*"ab"], [*"ba"])), 1),
    "no column 'age'": lambda fit: fit.predict(CELL, covariates=pd.DataFrame({"Age": [1.0]})),
    "leave them out": lambda fit: fit.interval("coef", offset=5),
    "use jax.numpy": lambda fit: fit.interval(lambda M: np.linalg.norm(M)),
    "must be positive": lambda fit: fit.prediction_interval(CELL, covariates=[0], weights=-1),
    "No row has the label 0.5": lambda fit: fit.row_covariance([0.5]),
    "has no eigenvalues": lambda fit: fit.interval("eigenvalues"),
    "target must be measurements": lambda fit: fit.interval(np.eye(3)),
    "X measures a matrix of shape": lambda fit: fit.predict(SQUARE, covariates=0),
    "covariates has 2 columns": lambda fit: fit.predict(CELL, covariates=[[1, 2]]),
    "value has shape": lambda fit: fit.wald_test("coef", [1, 2]),
    "takes no other covariance": lambda fit: fit.interval("coef", method="profile", covariance="sandwich"),
    "needs a fit with prior": lambda fit: fit.prediction_interval(CELL, covariates=0, method="conformal"),
    "does not exist": lambda fit: fit.save("no such folder/fit.jlrs"),
    "must list the ranks": lambda _: jlrs.select_rank(X, y, 3),
    "not 'max_steps'": lambda _: jlrs.select_rank(X, y, max_steps=3),
    "must be a long table": lambda _: jlrs.from_frame(Y, absent="zero"),
    "must be a SciPy sparse": lambda _: jlrs.from_sparse(Y, absent="zero"),
    "must be a networkx graph": lambda _: jlrs.from_networkx(Y, absent="zero"),
    "more than one column": lambda _: jlrs.from_frame(pd.DataFrame(columns=["row", "row"]), absent="zero"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused(message, named):
    with pytest.raises(ValueError, match=message):
        REFUSED[message](named)
