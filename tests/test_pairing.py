"""Arguments that have a value for each measurement, however they are laid out."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import xarray as xr
from one_table import COVARIATE, LONG, MODEL, SHAPE, TABLE, WEIGHTS, ends, read, table_fit
from scipy import sparse

import jlrs

GAPS = np.arange(360).reshape(SHAPE) % 50 == 3


@pytest.fixture(scope="module")
def fit():
    return table_fit()


def wide(values):
    rows, columns = values.shape
    return pd.DataFrame(
        values, pd.RangeIndex(rows, name="who").map("r{}".format), pd.RangeIndex(columns, name="what")
    )


def slope(X, y, covariates, **options):
    return jlrs.fit(X, y, 0, structure="rectangular", intercept=True, covariates=covariates, **options).coef


def test_lines_in_another_order_are_refused(fit, tmp_path):
    shuffled = LONG.sort_values("x")
    fit.save(tmp_path / "fit.jlrs")
    for ask in (
        lambda: fit.interval("coef", covariance=jlrs.Cluster(shuffled.unit)),
        lambda: jlrs.load(tmp_path / "fit.jlrs").wald_test("coef", covariance=jlrs.Cluster(shuffled.unit)),
        lambda: table_fit(covariates=shuffled[["x"]]),
        lambda: table_fit(weights=shuffled.w),
        lambda: table_fit(loss=jlrs.losses.Binomial(shuffled.unit)),
        lambda: jlrs.fit(jlrs.Entries(LONG.row, LONG.col, SHAPE), shuffled.value, 2, **MODEL),
        lambda: fit.predict(fit.cells(LONG.row, LONG.col), covariates=shuffled.x),
    ):
        with pytest.raises(ValueError, match="different orders"):
            ask()
    with pytest.warns(jlrs.FitWarning, match="different orders"):  # an index from 0 may only have been reset
        table_fit(shuffled, shuffled.x.reset_index(drop=True))


def test_other_lines_of_the_frame_are_refused():
    gappy = LONG.assign(value=LONG.value.mask(LONG.index == 7))
    with pytest.raises(ValueError, match="different lines"):
        table_fit(gappy, gappy[["x"]].drop(index=300))
    with pytest.raises(ValueError, match="different lines"):  # one line is left out, and one zero added
        jlrs.fit(
            *jlrs.from_frame(short := gappy.drop(index=20), absent="zero"), 0, covariates=short.x, **MODEL
        )
    with pytest.raises(ValueError, match="different orders"):
        jlrs.fit(*jlrs.observed(TABLE), 0, covariates={"a": LONG.x, "b": LONG.w[::-1]}, **MODEL)


def test_lines_that_another_filter_or_split_left_are_pointed_out():
    X, y = read(some := LONG.drop(index=3))
    with pytest.raises(ValueError, match="different lines"):
        slope(X, y, LONG.x.drop(index=300))
    for first in (LONG[:180], LONG[::2]):
        with pytest.warns(jlrs.FitWarning, match="different lines"):
            slope(*read(first), LONG.x.drop(index=first.index))
    # An index that was reset, or that became columns, says nothing.
    expected, dated = np.polyfit(some.x, some.value, 1)[0], some.set_axis(pd.date_range("2020", periods=359))
    np.testing.assert_allclose(slope(X, y, some.x.reset_index(drop=True)), expected)
    np.testing.assert_allclose(slope(*read(dated.reset_index()), dated.x), expected)
    np.testing.assert_allclose(slope(X, y, some.set_index("row").x), expected)


def test_new_rows_find_their_columns_however_a_file_spelled_them():
    found, years = table_fit(LONG.assign(col=2000 + LONG.col)), list(range(2000, 2012))
    y, zeros = pd.DataFrame(TABLE[:1], columns=years), {"covariates": np.zeros(12)}
    backwards, expected = y.iloc[:, ::-1].rename(columns=str), found.new_row(years, y, **zeros).estimate
    for frame in (backwards, pl.from_pandas(backwards)):
        np.testing.assert_allclose(found.new_row(years, frame, **zeros).estimate, expected)
    with pytest.raises(ValueError, match="different orders"):
        found.new_row(years, backwards.iloc[0], **zeros)
    with pytest.raises(ValueError, match="no column 2000"):
        found.new_row(years, backwards.add_prefix("y"), **zeros)


def test_new_rows_read_every_frame_by_its_labels():
    found = table_fit(LONG.assign(col=LONG.col.map("c{}".format)))
    y, weights = (
        pd.DataFrame(each[:2, :5], columns=["c0", "c1", "c2", "c3", "c4"]) for each in (TABLE, WEIGHTS)
    )

    def scores(cols, weights):
        return found.new_row(cols, y, weights=weights, covariates=np.zeros(5)).estimate

    np.testing.assert_allclose(scores(y.columns[::-1], weights), scores(y.columns, weights.to_numpy()))
    with pytest.raises(ValueError, match="different columns"):
        scores(["c5", "c1", "c2", "c3", "c4"], weights)
    np.testing.assert_allclose(scores(y.columns, weights[::-1]), scores(y.columns, weights))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_what_comes_from_the_same_frame_loses_the_same_lines(container):
    gappy = LONG.assign(value=LONG.value.mask(LONG.index % 50 == 3), x=LONG.x.mask(LONG.index == 53))

    def answer(frame):
        found = table_fit(frame, weights=frame["w"], offset=frame["w"].to_numpy())
        return ends(found.interval("coef", covariance=jlrs.Cluster(frame["unit"])))

    np.testing.assert_allclose(answer(container(gappy)), answer(gappy.dropna()))


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        jnp.asarray,
        sparse.csr_array,
        sparse.coo_matrix,
        lambda M: pd.DataFrame(M).iloc[::-1, ::-1],
        xr.DataArray,
    ],
)
def test_arguments_in_the_matrixs_shape_are_read_at_the_cells(form):
    some = LONG[LONG.index % 50 != 3]
    expected = table_fit(some, weights=some.w, offset=some.w)
    found = table_fit(some, form(COVARIATE), weights=form(WEIGHTS), offset=form(WEIGHTS))
    np.testing.assert_allclose(found.predict(), expected.predict(), atol=1e-9)
    at = found.predict(found.cells(2, [1, 7]), covariates={"x0": form(COVARIATE)}, offset=form(WEIGHTS))
    np.testing.assert_allclose(at, expected.predict()[np.array([24, 30])], atol=1e-9)


@pytest.mark.parametrize(
    "form",
    [
        lambda M: wide(M).stack(),
        lambda M: wide(M).unstack(),
        lambda M: wide(M).unstack().rename_axis([None, None]),
        lambda M: wide(M).mask(GAPS).stack().dropna().sample(frac=1, random_state=0),
        lambda M: wide(M).stack().swaplevel().sort_index(ascending=False),
        lambda M: xr.DataArray(wide(M)).stack(cell=["what", "who"]),
        lambda M: xr.DataArray(wide(M)).T,
        lambda M: wide(M).T,
    ],
)
def test_values_that_name_their_cells_are_read_there(form):
    X, y = jlrs.observed(wide(TABLE).mask(GAPS))
    groups = LONG.unit.to_numpy().reshape(SHAPE)
    oracle = sm.WLS(TABLE[~GAPS], sm.add_constant(COVARIATE[~GAPS]), WEIGHTS[~GAPS])
    oracle = oracle.fit(cov_type="cluster", cov_kwds={"groups": groups[~GAPS]})
    found = jlrs.fit(X, y, 0, covariates=form(COVARIATE), weights=form(WEIGHTS), **MODEL | {"effects": None})
    coef = found.interval("coef", method="wald", covariance=jlrs.Cluster(form(groups)))
    np.testing.assert_allclose(
        [coef.estimate[0], coef.stderr[0]], [oracle.params[1], oracle.bse[1]], rtol=1e-6
    )


def test_the_names_of_axes_tell_a_square_matrix_from_its_transpose(tmp_path):
    Y, x = (xr.DataArray(each[:12], dims=["from", "to"]) for each in (TABLE, COVARIATE))
    expected = np.polyfit(COVARIATE[:12].ravel(), TABLE[:12].ravel(), 1)
    for X, y in (jlrs.observed(Y), jlrs.from_frame(Y.rename("y"), "from", "to", "y", absent="missing")):
        np.testing.assert_allclose(slope(X, y, x.to_series().swaplevel().sort_index()), expected[0])
        jlrs.fit(X, y, 0, covariates=x.T, **MODEL | {"effects": None}).save(tmp_path / "fit.jlrs")
        found = jlrs.load(tmp_path / "fit.jlrs")
        np.testing.assert_allclose(
            found.predict(found.cells(0, 1), covariates=x.T), np.polyval(expected, COVARIATE[0, 1])
        )


def test_other_indexes_in_another_order_are_refused(fit):
    data, repeated = LONG.to_xarray(), pd.concat([LONG, LONG]).set_index(["row", "col"])
    named = table_fit(LONG.assign(col=LONG.col.map("c{}".format)))
    cells, backwards = named.cells(0, ["c1", "c2"]), pd.Series({"c2": 1.0, "c1": -1.0})
    for ask in (
        lambda: jlrs.fit(*read(data), 0, weights=data.w[::-1], **MODEL),
        lambda: jlrs.fit(*read(repeated.reset_index()), 0, weights=repeated.w[::-1], **MODEL),
        lambda: named.predict(cells, covariates=backwards),
        lambda: named.new_row(["c1", "c2"], backwards),
        lambda: jlrs.Contrast(cells, backwards),
    ):
        with pytest.raises(ValueError, match="different orders"):
            ask()
    by_cell = pd.DataFrame([[1.0, -3.0]], columns=pd.MultiIndex.from_tuples([(0, "c2"), (0, "c1")]))
    np.testing.assert_array_equal(jlrs.Contrast(cells, by_cell).weights, [[-3, 1]])


@pytest.mark.parametrize(
    "half",
    [
        np.tril,
        np.triu,
        lambda M: sparse.csr_array(np.tril(M)),
        lambda M: np.where(np.tri(12), M, np.nan),
        np.array,
    ],
)
def test_either_triangle_serves_pairs_without_an_order(half):
    Y, x = (each[:12] + each[:12].T for each in (TABLE, COVARIATE))
    X, y = jlrs.from_sparse(sparse.coo_array(np.tril(Y)), absent="missing", symmetric=True)
    lower = np.tril_indices(12)
    np.testing.assert_allclose(slope(X, y, half(x)), np.polyfit(x[lower], Y[lower], 1)[0])
    with pytest.raises(ValueError, match="mirror image"):
        slope(X, y, COVARIATE[:12])


def test_trials_and_groups_may_have_the_outcomes_gaps():
    trials = np.random.default_rng(0).integers(3, 9, SHAPE)
    y = np.random.default_rng(1).binomial(trials, 1 / (1 + np.exp(-COVARIATE)))
    counts = np.column_stack([y[~GAPS], (trials - y)[~GAPS]])
    oracle = sm.GLM(counts, sm.add_constant(COVARIATE[~GAPS]), sm.families.Binomial()).fit()
    frame = LONG.assign(value=y.ravel(), trials=trials.ravel())
    frame[["value", "trials", "unit"]] = frame[["value", "trials", "unit"]].mask(
        GAPS.reshape(-1, 1) & np.ones(3, bool)
    )
    for data, given in (
        (jlrs.observed(wide(y).mask(GAPS)), wide(trials).mask(GAPS).iloc[::-1]),
        (read(frame), frame.trials),
    ):
        np.testing.assert_allclose(
            slope(*data, COVARIATE, loss=jlrs.losses.Binomial(given)), oracle.params[1]
        )
    found = table_fit(frame)
    np.testing.assert_allclose(
        *(
            found.interval("coef", covariance=jlrs.Cluster(g)).stderr
            for g in (frame.unit, frame.unit.dropna())
        )
    )
    with pytest.raises(ValueError, match=r"\[3\] is nan"):
        table_fit(LONG.assign(value=y.ravel()), loss=jlrs.losses.Binomial(frame.trials))
    with pytest.raises(ValueError, match=r"groups\[3\] is missing"):
        table_fit().interval("coef", covariance=jlrs.Cluster(frame.unit))


def test_new_rows_need_their_arguments_only_where_they_have_outcomes(fit):
    y, x, weights = (wide(each[:3]).mask(np.eye(3, 12, dtype=bool)) for each in (TABLE, COVARIATE, WEIGHTS))
    one = ends(
        fit.new_row(np.arange(1, 12), TABLE[0, 1:], covariates=COVARIATE[0, 1:], weights=WEIGHTS[0, 1:])
    )
    many = fit.new_row(y.columns, y, covariates={"x": x.iloc[::-1, ::-1]}, weights=weights.to_numpy())
    np.testing.assert_allclose(ends(many)[:, 0], one, atol=1e-8)
    gappy = fit.new_row(y.columns, y.iloc[0], covariates=x.iloc[0], weights=weights.iloc[0])
    np.testing.assert_allclose(ends(gappy), one, atol=1e-8)


def test_a_hermitian_pair_is_conjugated_with_its_order():
    H = np.array([[1, 2 - 1j], [2 + 1j, 3]])
    for matrix in (sparse.coo_array(H), sparse.coo_array(np.tril(H))):
        X, y = jlrs.from_sparse(matrix, absent="missing", symmetric=True)
        assert len(y) == 3 and np.array_equal(y, H[X.rows, X.cols])


def test_unlabelled_measurements_keep_their_order():
    frame = LONG.sample(frac=1, random_state=0).set_index(["row", "col"])
    rows, cols = (pd.factorize(frame.index.get_level_values(level))[0] for level in (0, 1))
    expected = np.polyfit(LONG.x, LONG.value, 1)[0]
    with pytest.warns(jlrs.FitWarning, match="same positions in different orders"):
        np.testing.assert_allclose(
            slope(jlrs.Entries(rows, cols, SHAPE), frame.value, frame.x.to_numpy()), expected
        )
    X = jlrs.Entries(LONG.row.to_numpy(), LONG.col.to_numpy(), SHAPE)
    np.testing.assert_allclose(slope(X, LONG.set_index(["col", "row"]).value, LONG.x.to_numpy()), expected)
    with pytest.warns(jlrs.FitWarning, match="paired by position"):
        found = slope(*jlrs.observed(TABLE[::-1]), pd.DataFrame(COVARIATE)[::-1])
    np.testing.assert_allclose(found, expected)


def test_labels_that_nearly_match_are_refused():
    X, y = jlrs.observed(wide(TABLE).rename(columns="c{}".format))
    x = wide(COVARIATE).rename(columns="c{}".format)
    found = jlrs.fit(X, y, 2, covariates=x, **MODEL)
    for ask in (
        lambda: slope(X, y, wide(COVARIATE).unstack()),
        lambda: slope(X, y, x.rename(index={"r3": "R3"})[::-1].stack()),
        lambda: jlrs.Contrast(
            found.cells("r0", ["c0", "c1", "c2"]), pd.Series([1, -1, 0], ["c1", "c0", "c3"])
        ),
        lambda: found.new_row(x.columns, x[:2].iloc[:, ::-1].rename(columns={"c1": "C1"})),
        lambda: jlrs.Entries(LONG.row, LONG.col[::-1], SHAPE),
    ):
        with pytest.raises(ValueError, match="paired by position"):
            ask()


def test_what_pairs_mean_survives_a_split_and_a_pickle():
    Y, x = (each[:12] + each[:12].T for each in (TABLE, COVARIATE))
    X, y = jlrs.from_sparse(sparse.coo_array(np.tril(Y)), absent="missing", symmetric=True)
    np.testing.assert_allclose(
        slope(pickle.loads(pickle.dumps(X))[np.arange(78)], y, np.tril(x)), slope(X, y, x)
    )
    with pytest.raises(ValueError, match="mirror image"):
        slope(X, y, x, weights=1 - np.eye(12, k=1))
    with pytest.raises(ValueError, match="listed twice"):
        slope(X, y, pd.DataFrame(np.tril(x)).stack())


def test_a_null_value_goes_by_name():
    found = table_fit(covariates=LONG[["x", "w"]], rank=0, effects=None)
    oracle = sm.OLS(LONG.value, sm.add_constant(LONG[["x", "w"]])).fit().f_test("x = 0.5, w = 0")
    np.testing.assert_allclose(
        found.wald_test("coef", pd.Series({"w": 0, "x": 0.5})).pvalue, oracle.pvalue, rtol=1e-6
    )


def test_traced_covariates_are_coded_and_centred_as_others_are():
    with jax.enable_x64(False):
        (X, y), seconds = jlrs.observed(TABLE), 1.7e9 + np.round(100 * LONG.x.to_numpy())
        line = np.polyfit(seconds - 1.7e9, LONG.value, 1)
        model = MODEL | {"effects": None}
        fits = jax.vmap(lambda w: jlrs.fit(X, y, 0, covariates=seconds, weights=w, **model))(
            jnp.ones((1, 360))
        )
        np.testing.assert_allclose(
            fits.predict(X, covariates=seconds)[0], np.polyval(line, seconds - 1.7e9), atol=1e-4
        )
    levels = 1 + (LONG.x > 0)
    found = table_fit(covariates={"level": levels.astype("category")}, rank=0, effects=None)
    for form in (lambda q: q, lambda q: {"level": q}):
        traced = jax.jit(lambda q, form=form: found.predict(covariates=form(q)))(levels.to_numpy())
        np.testing.assert_allclose(traced, LONG.value.groupby(levels).transform("mean"))


def test_a_block_of_new_rows_may_be_square_or_have_stacked_arguments(fit):
    y, x = wide(TABLE[:12]), wide(COVARIATE[:12])
    expected = fit.new_row(np.arange(12), TABLE[11], covariates=COVARIATE[11]).estimate
    for given in (x, x.stack()):
        np.testing.assert_allclose(fit.new_row(y.columns, y, covariates=given).estimate[11], expected)
