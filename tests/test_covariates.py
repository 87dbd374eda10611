"""Covariates, offsets and new rows in a fit, against least squares."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from grids import long
from hypothesis import given, settings
from hypothesis import strategies as st
from one_table import COVARIATE, LONG, MODEL, SHAPE, TABLE, ends, table_fit

import jlrs
from jlrs._jax.tracing import replace

RNG = np.random.default_rng(1)


@pytest.fixture(scope="module")
def fit():
    return table_fit()


@pytest.mark.parametrize("x64", [True, long(False)], ids=["float64", "float32"])
@settings(max_examples=12)
@given(
    st.sampled_from([pd.DataFrame, pl.from_pandas, pa.table]),
    st.integers(0, 100),
    st.sampled_from(
        [int, "label {}".format, lambda i: pd.Timestamp("2020") + pd.Timedelta(days=i), lambda i: -i / 2]
    ),
    st.sampled_from([0, 10, 2000, -1e7]),
    st.sampled_from([1, 1e-4, 1e5]),
)
def test_container_order_labels_and_units_change_nothing(fit, x64, container, seed, label, shift, scale):
    expected = (
        ends(fit.interval("coef")),
        ends(fit.interval(fit.cells([3, 4], [5, 0]), covariates=[1.0, -1.0])),
    )
    frame = LONG.assign(row=LONG.row.map(label), col=LONG.col.map(label), x=(LONG.x + shift) * scale)
    with jax.enable_x64(x64):
        other = table_fit(container(frame.sample(frac=1, random_state=seed).reset_index(drop=True)))
        cells, at = (
            other.cells([label(3), label(4)], [label(5), label(0)]),
            (np.array([1, -1]) + shift) * scale,
        )
        found = ends(other.interval("coef")) * scale, ends(other.interval(cells, covariates=at))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6 if x64 else 2e-3)


@pytest.mark.parametrize(
    "options", [{"effects": None}, long({"intercept": False, "effects": "rows"})], ids=str
)
def test_a_far_covariate_leaves_the_level_as_least_squares_has_it(options, tmp_path):
    frame = LONG.assign(x=LONG.x + 2000)
    table_fit(frame, rank=0, **options).save(tmp_path / "fit.jlrs")
    found, has_intercept = jlrs.load(tmp_path / "fit.jlrs"), options["effects"] is None
    oracle = smf.ols("value ~ x" if has_intercept else "value ~ 0 + C(row) + x", frame).fit()
    level = found.interval("intercept" if has_intercept else "row_effects", covariance="model")
    np.testing.assert_allclose(ends(level).T, oracle.conf_int()[:-1], rtol=1e-6)
    np.testing.assert_allclose(
        found.intercept if has_intercept else found.row_effects, level.estimate.squeeze()
    )
    np.testing.assert_allclose(found.predict(found.cells(0, 0), covariates=0), oracle.params.iloc[0])
    if not has_intercept:
        own = frame.query("row == 7")
        np.testing.assert_allclose(
            found.new_row(own.col, own.value, covariates=own.x).estimate, found.row_effects[7]
        )


def test_levels_keep_their_coding_in_a_file_and_in_questions(tmp_path):
    frame, oracle = LONG, smf.ols("value ~ kind + x", LONG).fit()
    table_fit(frame, frame[["kind", "x"]], 0, effects=None).save(tmp_path / "fit.jlrs")
    found = jlrs.load(tmp_path / "fit.jlrs")
    table = found.interval("coef", covariance="model").to_frame()
    assert list(table["name"]) == ["kind[north]", "kind[west]", "x"]
    np.testing.assert_allclose(table[["lower", "upper"]], oracle.conf_int()[1:], atol=1e-8)
    west = frame[LONG.kind == "west"][:3]
    for new in (west, pl.DataFrame({"x": west.x.tolist(), "kind": west.kind.tolist()})):
        np.testing.assert_allclose(
            found.predict(found.cells(0, [0, 1, 2]), covariates=new), oracle.fittedvalues[west.index]
        )
    null = pd.Series({"x": 0.5, "kind[west]": 0, "kind[north]": 0})
    np.testing.assert_allclose(
        found.wald_test("coef", null, covariance="model").pvalue,
        oracle.f_test((np.eye(4)[1:], [0, 0, 0.5])).pvalue,
        rtol=1e-6,
    )
    with pytest.raises(ValueError, match="'kind' has the level 'south', which the fit has not seen"):
        found.predict(found.cells(0, 0), covariates={"kind": "south", "x": 0.0})


@pytest.mark.long
def test_a_combination_of_cells_counts_the_intercept_as_often_as_they_do():
    found, A = table_fit(LONG.assign(value=LONG.value + 5, x=LONG.x + 50), offset=2.0), np.zeros((2, *SHAPE))
    A[0, 1, 2], A[0, 3, 4], A[1, 1, 2], A[1, 3, 4] = 1, -1, 1, 1
    contrast = jlrs.Contrast(found.cells([1, 3], [2, 4]), [[1, -1], [1, 1]])
    expected = ends(found.interval(contrast, covariates=[49, 52]))
    np.testing.assert_allclose(ends(found.interval(jlrs.Dense(A), covariates=[-3, 101])), expected, atol=1e-7)


@pytest.mark.parametrize("level", ["east", "west"], ids=["the first level", "a later level"])
def test_a_level_with_only_zeros_is_named_and_the_rest_keep_their_intervals(level):
    frame = LONG.assign(
        value=np.random.default_rng(1).poisson(np.exp(1 + 0.3 * LONG.x)) * (LONG.kind != level)
    )
    with pytest.warns(jlrs.FitWarning, match=r"kind\[west\]' is infinite"):
        found = table_fit(frame, frame[["kind", "x"]], 0, loss="poisson", effects=None)
    oracle = smf.glm("value ~ kind + x", frame[frame.kind != level], family=sm.families.Poisson()).fit()
    coef = found.interval("coef", method="wald")
    assert (
        found.converged
        and np.isinf(coef.stderr[1])
        and found.predict(scale="response")[LONG.kind.values == level].max() < 1e-8
    )
    np.testing.assert_allclose(ends(coef)[:, 2], oracle.conf_int().loc["x"], rtol=1e-5)


@pytest.mark.long
def test_an_empty_row_is_a_typical_one():
    X, y = jlrs.observed(np.where(np.arange(30)[:, None] == 0, np.nan, TABLE + 3.5))
    with pytest.warns(jlrs.FitWarning, match="row 0"):
        found = jlrs.fit(X, y, 2, structure="rectangular", effects="both", ridge=0.5)
    np.testing.assert_allclose(
        found.predict(found.cells(0, np.arange(12))), TABLE[1:].mean(axis=0) + 3.5, atol=1e-6
    )
    none = found.new_row([], [])
    np.testing.assert_allclose(none.estimate, [0, 0, found.row_effects[1:].mean()], atol=1e-9)
    np.testing.assert_allclose(none.stderr, [*[(found.dispersion / 0.5) ** 0.5] * 2, np.inf])

    new = pd.DataFrame(TABLE[:3], index=list("abc")).mask(np.eye(3, 12, dtype=bool))
    many = found.new_row(np.arange(12), new.iloc[:, ::-1])
    np.testing.assert_allclose(
        ends(many)[:, 0], ends(found.new_row(np.arange(1, 12), TABLE[0, 1:])), atol=1e-8
    )
    assert list(many.to_frame()["row"][::3]) == list("abc")


@pytest.mark.long
def test_the_wrong_model_is_named():
    factors, noise = RNG.normal(size=(2, 31, 2)), 0.3 * RNG.normal(size=(31, 31))
    with pytest.warns(jlrs.FitWarning, match='far from symmetric.*"rectangular"'):
        jlrs.fit(*jlrs.observed(factors[0] @ factors[1].T + noise), 2)
    assert jlrs.fit(*jlrs.observed(factors[0] @ factors[0].T + noise * np.arange(31) / 10), 2).converged
    with pytest.warns(jlrs.FitWarning, match="Column 4 varies.*fit_table"):
        fit = table_fit(LONG.assign(value=LONG.value * np.where(LONG.col == 4, 1000, 1)))
    assert np.isinf(fit.interval("coef").stderr).all()


@pytest.mark.long
def test_a_first_level_of_successes_is_named_too():
    frame = LONG.assign(value=(np.random.default_rng(2).random(360) < 0.5) | (LONG.kind == "east"))
    with pytest.warns(jlrs.FitWarning, match="'intercept'.* is infinite"):
        table_fit(frame, frame[["kind", "x"]], 0, loss="logistic", effects=None)


def test_a_term_that_is_left_out_of_a_question_is_refused_by_name(fit):
    cells = fit.cells(0, 0)
    for ask in (
        fit.predict,
        fit.interval,
        fit.prediction_interval,
        fit.wald_test,
        lambda X: fit.draw(X, 5),
        lambda X: fit.interval(jlrs.Contrast(X, [1])),
        lambda _: fit.predict(jlrs.Dense(np.ones((1, *SHAPE)))),
        lambda _: fit.new_row([0, 1, 2], [1.0, 2.0, 3.0]),
        jax.jit(lambda X: fit.predict(X)),
    ):
        with pytest.raises(ValueError, match="has the covariates 'x'.*pass covariates="):
            ask(cells)
    np.testing.assert_allclose(fit.predict(cells, covariates=COVARIATE[0, 0]), fit.predict()[0])
    with_offset = replace(fit._solution.problem.predictor, offset=fit.y)
    other = eqx.tree_at(lambda fit: fit._solution.problem.predictor, fit, with_offset)
    with pytest.raises(ValueError, match="has an offset for each measurement.*pass offset="):
        other.predict(cells, covariates=0)
    np.testing.assert_allclose(
        other.predict(cells, covariates=0, offset=3), fit.predict(cells, covariates=0) + 3
    )


@pytest.mark.long
def test_traced_covariates_are_centred_as_others_are():
    with jax.enable_x64(False):
        (X, y), seconds = jlrs.observed(TABLE), 1.7e9 + np.round(100 * LONG.x.to_numpy())
        line, model = np.polyfit(seconds - 1.7e9, LONG.value, 1), MODEL | {"effects": None}
        fits = jax.vmap(lambda w: jlrs.fit(X, y, 0, covariates=seconds, weights=w, **model))(
            jnp.ones((1, 360))
        )
        np.testing.assert_allclose(
            fits.predict(X, covariates=seconds)[0], np.polyval(line, seconds - 1.7e9), atol=1e-4
        )


def test_traced_covariates_are_coded_as_others_are():
    levels = 1 + (LONG.x > 0)
    found = table_fit(covariates={"level": levels.astype("category")}, rank=0, effects=None)
    for form in (lambda q: q, lambda q: {"level": q}):
        traced = jax.jit(lambda q, form=form: found.predict(covariates=form(q)))(levels.to_numpy())
        np.testing.assert_allclose(traced, LONG.value.groupby(levels).transform("mean"))
