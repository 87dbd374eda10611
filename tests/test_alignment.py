"""What carries labels is aligned by them or refused, and the rest goes by position."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from one_table import (
    COVARIATE,
    LONG,
    MODEL,
    SHAPE,
    TABLE,
    WEIGHTS,
    covariates_of,
    ends,
    problem,
    read,
    table_fit,
)
from scipy import sparse

import jlrs
from jlrs._api.inputs import read_problem, start_from
from jlrs._studies.population import population_of

close, equal = np.testing.assert_allclose, np.testing.assert_array_equal
GAPS = np.arange(360).reshape(SHAPE) % 50 == 3
ROWS, COLUMNS = (
    pd.Index([f"{name}{i:02}" for i in range(size)]) for name, size in zip("rc", SHAPE, strict=True)
)
NAMED = LONG.assign(row=ROWS[LONG.row], col=COLUMNS[LONG.col])
INDEXES = {
    "default": LONG.index,
    "filtered": LONG.index * 3 + 7,
    "floats": LONG.index / 7,
    "text": LONG.index.map("line {}".format),
    "dates": pd.date_range("2020", periods=360, tz="Asia/Tokyo"),
    "categories": pd.CategoricalIndex(LONG.index.map(str)),
    "two levels": pd.MultiIndex.from_product([range(40), list("abcdefghi")], names=["day", "slot"]),
    "cells": pd.MultiIndex.from_frame(NAMED[["row", "col"]], names=["who", "what"]),
}


@pytest.fixture(scope="module")
def fit():
    return table_fit(NAMED)


def wide(values):
    rows, columns = values.shape
    return pd.DataFrame(values, ROWS[:rows].rename("who"), COLUMNS[:columns].rename("what"))


def at_cells(X, y, values):
    """The same values as each kind of argument, which must all be read alike."""
    found = problem(X, y, covariates=values, weights=values, offset=values)
    equal(found.observations.weights, found.predictor.offset)
    equal(found.observations.weights, found.predictor.covariates[:, 0])
    return np.asarray(found.predictor.offset)


@settings(max_examples=16)
@given(st.integers(0, 10**6), st.sampled_from(list(INDEXES)))
def test_shuffling_every_labelled_argument_gives_the_same_fit(seed, index):
    rng = np.random.default_rng(seed)
    frame = NAMED.assign(value=NAMED.value.mask(GAPS.ravel())).set_axis(INDEXES[index])
    start = wide(TABLE).iloc[:, :2], wide(TABLE).T.iloc[:, :2]

    def answers(shuffled):
        X, _ = read(shuffled(frame))
        arguments = {"covariates": shuffled(frame[["x"]]), "weights": shuffled(frame.w)}
        found = jlrs.fit(X, shuffled(frame.value), 2, init=tuple(map(shuffled, start)), **arguments, **MODEL)
        some, new = frame[[name in ("r03", "r04") for name in frame.row]].dropna()[:12], frame[24:36]
        cells = found.cells(shuffled(some.row), shuffled(some.col))
        contrast = jlrs.Contrast(cells, shuffled(some.w))
        return (
            found.factor,
            ends(found.interval("coef", covariance=jlrs.Cluster(shuffled(frame.unit)))),
            ends(found.interval(contrast, covariates={"x": shuffled(some.x)})),
            ends(found.new_row(shuffled(new.col), shuffled(new.value), covariates=shuffled(new.x))),
        )

    for found, expected in zip(
        answers(lambda a: a.sample(frac=1, random_state=rng)), answers(lambda a: a), strict=True
    ):
        close(found, expected, atol=1e-7)


@pytest.mark.parametrize("index", INDEXES)
def test_every_argument_follows_the_frames_index(index, rng):
    frame = NAMED.assign(value=LONG.unit.mask(GAPS.ravel()), trials=LONG.unit + 3).set_axis(INDEXES[index])
    given, other = (frame.sample(frac=1, random_state=rng) for _ in "ab")
    (X, y), kept = read(given), given.dropna()
    for source in (other, other.dropna()):
        equal(at_cells(X, y, source.w), kept.w)
        equal(covariates_of(X, y, source[["x", "w"]]), kept[["x", "w"]])
        equal(covariates_of(X, y, {"x": source.x, "w": given.w.to_numpy()}), kept[["x", "w"]])
        equal(problem(X, source[["value"]]).observations.y, y)
        for loss in (jlrs.losses.Binomial, jlrs.losses.NegativeBinomial, jlrs.losses.Huber):
            equal(jax.tree.leaves(problem(X, y, loss=loss(source.trials)).likelihood.loss)[0], kept.trials)
    some = rng.permutation(len(y))[:50]
    equal(at_cells(pickle.loads(pickle.dumps(X))[some], y[some], other.w), kept.w.iloc[some])
    with pytest.raises(ValueError, match="weights is paired by its labels, but it has no line"):
        problem(X, y, weights=other.w.drop(kept.index[5]))


def test_a_covariate_from_the_frame_before_it_was_shuffled_has_its_slope():
    frame = LONG.assign(value=2 * LONG.x)
    close(table_fit(frame.sample(frac=1, random_state=0), frame[["x"]], 0, effects=None).coef, 2)


def test_lines_that_cannot_be_told_apart_or_found_are_refused():
    some, twice = LONG.drop(index=3), pd.concat([LONG, LONG.assign(w=2.0)])
    equal(at_cells(*read(twice), twice.w), twice.w)
    for data, values, message in (
        (some, LONG.w.drop(index=300), "no line 300"),
        (some, some.w.reset_index(drop=True), "no line 359"),
        (LONG[:180], LONG.w[180:], "no line 0"),
        (LONG, LONG.w.set_axis(INDEXES["dates"]), "no line 0"),
        (twice, twice.w[::-1], "more than one line 0"),
    ):
        with pytest.raises(ValueError, match=f"{message}.*NumPy array"):
            problem(*read(data), weights=values)
    short = LONG.assign(value=LONG.value.mask(LONG.index == 7)).drop(index=20)
    with pytest.raises(ValueError, match="absent pairs"):  # one line is left out, and one zero added
        problem(*jlrs.from_frame(short, absent="zero"), weights=short.w)


def test_what_has_no_labels_goes_by_position_and_loses_the_same_lines():
    gappy = LONG.assign(value=LONG.value.mask(GAPS.ravel()), w=LONG.w.mask(LONG.index == 53))
    expected = WEIGHTS[~GAPS]
    for frame in (gappy, pl.from_pandas(gappy), pa.table(gappy), gappy.set_axis(INDEXES["text"])):
        for values in (gappy.w.to_numpy(), list(expected), pl.Series(expected), frame["w"]):
            equal(at_cells(*read(frame), values), expected)
    equal(at_cells(*read(frame), pd.Series(expected)), expected)  # a default index is no label beside names
    equal(at_cells(*read(LONG), LONG.set_index("row").w), LONG.w)


def test_measurements_without_labels_take_those_of_the_outcomes(rng):
    a, b = (pd.DataFrame(rng.normal(size=(360, 3)), INDEXES["text"]) for _ in "ab")
    frame = LONG.set_axis(INDEXES["text"])
    backwards, plain = frame[::-1], jlrs.Entries(LONG.row.to_numpy(), LONG.col.to_numpy(), SHAPE)
    equal(at_cells(plain, frame.value, backwards.w), frame.w)
    equal(jlrs.Entries(frame.row, backwards.col, SHAPE).cols, frame.col)
    equal(jlrs.RankOne(a, b[::-1]).b, b)
    designs = xr.DataArray(rng.normal(size=(360, 2, 2)), {"line": frame.index.to_numpy()}, ["line", "i", "j"])
    for X in (jlrs.Entries(frame.row, frame.col, SHAPE), jlrs.RankOne(a, b), jlrs.Dense(designs)):
        equal(problem(X, backwards.value).observations.y, frame.value)
    for one, other in ((frame.x, backwards.w), (wide(COVARIATE), wide(WEIGHTS)[::-1])):
        with pytest.raises(ValueError, match="neither X nor y has labels"):
            problem(plain, TABLE.ravel(), covariates=one, weights=other)
    with pytest.raises(ValueError, match="neither X nor y has labels"):
        problem(plain, TABLE.ravel(), covariates={"a": frame.x, "b": backwards.w})


def test_positions_in_another_order_are_refused_where_the_data_have_no_labels():
    X, y = jlrs.observed(TABLE)
    equal(at_cells(X, y, wide(WEIGHTS)), WEIGHTS.ravel())
    equal(at_cells(X, y, LONG.set_index(["col", "row"]).w), WEIGHTS.ravel())
    equal(at_cells(X[~GAPS.ravel()], y[~GAPS.ravel()], pd.DataFrame(WEIGHTS).unstack()), WEIGHTS[~GAPS])
    for values in (pd.DataFrame(WEIGHTS)[::-1], pd.DataFrame(WEIGHTS).unstack()):
        with pytest.raises(ValueError, match="the data have no labels"):
            problem(X, y, weights=values)


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        jnp.asarray,
        sparse.csr_array,
        sparse.coo_matrix,
        xr.DataArray,
        pd.DataFrame,
        lambda M: wide(M).iloc[::-1, ::-1],
        lambda M: wide(M).T,
        lambda M: pa.table(wide(M).iloc[::-1, ::-1]),
        lambda M: pl.from_pandas(wide(M).iloc[:, ::-1]),
        lambda M: xr.DataArray(wide(M)).T,
        lambda M: wide(M).stack(),
        lambda M: wide(M).unstack(),
        lambda M: wide(M).unstack().rename_axis([None, None]),
        lambda M: wide(M).mask(GAPS).stack().dropna().sample(frac=1, random_state=0),
        lambda M: wide(M).stack().swaplevel().sort_index(ascending=False),
        lambda M: xr.DataArray(wide(M)).stack(cell=["what", "who"]),
    ],
)
def test_a_matrix_or_a_stack_of_one_is_read_at_the_cells(form):
    X, y = jlrs.observed(wide(TABLE).mask(GAPS))
    equal(at_cells(X, y, form(WEIGHTS)), WEIGHTS[~GAPS])
    equal(covariates_of(X, y, {"x": form(COVARIATE)})[:, 0], COVARIATE[~GAPS])
    if not sparse.issparse(groups := form(LONG.unit.to_numpy().reshape(SHAPE))):
        codes = jlrs.Cluster(groups)._aligned(X._layout()).codes
        equal(pd.factorize(np.asarray(codes))[0], pd.factorize(LONG.unit[~GAPS.ravel()])[0])


def test_the_names_of_axes_tell_a_square_matrix_from_its_transpose():
    Y, w = (xr.DataArray(each[:12], dims=["from", "to"]) for each in (TABLE, WEIGHTS))
    for X, y in (jlrs.observed(Y), jlrs.from_frame(Y.rename("y"), "from", "to", "y", absent="missing")):
        for values in (w.T, w.to_series().swaplevel().sort_index()):
            equal(at_cells(X, y, values), WEIGHTS[:12].ravel())


def test_labels_that_nearly_match_are_refused():
    (X, y), w = jlrs.observed(wide(TABLE)), wide(WEIGHTS)
    for values in (
        w.rename(index={"r03": "R3"}),
        w.rename(index={"r03": "r04"}),
        w.rename(index={"r03": "R3"})[::-1].stack(),
        w.set_axis(range(12), axis=1).unstack(),
    ):
        with pytest.raises(ValueError, match="paired by its labels, but it has (no|more than one) row 'r0"):
            problem(X, y, weights=values)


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
    Y, w = (each[:12] + each[:12].T for each in (TABLE, WEIGHTS))
    X, y = jlrs.from_sparse(sparse.coo_array(np.tril(Y)), absent="missing", symmetric=True)
    X = pickle.loads(pickle.dumps(X))[np.arange(78)]
    equal(at_cells(X, y, half(w)), w[np.tril_indices(12)])
    for values, message in (
        (WEIGHTS[:12], "mirror image"),
        (pd.DataFrame(np.tril(w)).stack(), "listed twice"),
    ):
        with pytest.raises(ValueError, match=message):
            problem(X, y, weights=values)


def test_trials_and_groups_may_have_the_outcomes_gaps():
    frame = LONG.assign(value=1.0, unit=LONG.unit + 1)
    frame[["value", "unit"]] = frame[["value", "unit"]].mask(GAPS.reshape(-1, 1) & np.ones(2, bool))
    matrix = wide(frame.unit.to_numpy().reshape(SHAPE))
    for (X, y), values in ((jlrs.observed(matrix * 0), matrix[::-1]), (read(frame), frame.unit)):
        equal(problem(X, y, loss=jlrs.losses.Binomial(values)).likelihood.loss.trials, frame.unit.dropna())
        assert jlrs.Cluster(values)._aligned(X._layout()).slots == 25
    X, y = read(frame.assign(value=1.0))
    with pytest.raises(ValueError, match=r"\[3\] is nan"):
        problem(X, y, loss=jlrs.losses.Binomial(frame.unit))
    for groups, line in ((frame.unit, 3), (["a", "b", np.nan] * 120, 2)):
        with pytest.raises(ValueError, match=rf"groups\[{line}\] is missing"):
            jlrs.Cluster(groups)._aligned(X._layout())


@pytest.mark.parametrize("index", ["default", "text"])
def test_a_saved_fit_still_aligns_by_its_frames_index_and_its_axes_names(index, tmp_path):
    frame = NAMED.assign(value=NAMED.value.mask(GAPS.ravel())).set_axis(INDEXES[index])
    (found := table_fit(frame)).save(tmp_path / "fit")
    jlrs.load(tmp_path / "fit").save(tmp_path / "fit")
    loaded, expected = (
        jlrs.load(tmp_path / "fit"),
        found.interval("coef", covariance=jlrs.Cluster(frame.dropna().unit.to_numpy())),
    )
    close(ends(loaded.interval("coef", covariance=jlrs.Cluster(frame.unit[::-1]))), ends(expected))
    close(
        loaded.predict(covariates=wide(COVARIATE).rename_axis(index="row", columns="col").T), found.predict()
    )
    with pytest.raises(ValueError, match="groups is paired by its labels, but it has no line"):
        loaded.interval("coef", covariance=jlrs.Cluster(frame.unit[1:]))


def test_a_start_and_a_factor_are_read_by_their_rows_labels():
    A, B = wide(TABLE).iloc[:, :2], wide(WEIGHTS).T.iloc[:, :2]
    (X, y), square = jlrs.observed(wide(TABLE)), jlrs.observed(wide(TABLE)[:12].set_axis(COLUMNS))
    for data, structure, init, expected in (
        ((X, y), "rectangular", (A[::-1], B[::-1]), np.vstack([A, B])),
        ((X, y), "rectangular", pd.concat([B.set_axis(A.columns, axis=1), A]), np.vstack([A, B])),
        (square, "psd", B[::-1], B),
    ):
        found, metadata = read_problem(*data, 2, structure=structure)
        equal(found.parameters.theta(start_from(init, found, metadata.labels)), expected)
    close(jlrs.objective(*square)(B[::-1]), np.sum((B.to_numpy() @ B.to_numpy().T - TABLE[:12]) ** 2) / 2)
    for init, message in ((B.rename({"c03": "x"}), "no row 'c03'"), (TABLE[:2].T[:, :1], "init has shape")):
        with pytest.raises(ValueError, match=message):
            start_from(init, found, metadata.labels)
    with pytest.raises(
        ValueError, match=r"M = A @ B.T needs \[\(30, 2\), \(12, 2\)\]"
    ):  # scikit-learn's layout
        jlrs.fit(X, y, 2, structure="rectangular", init=(TABLE[:, :2], TABLE[:2]))


def test_a_studys_truth_is_read_by_its_labels():
    theta, effects = wide(WEIGHTS).T.iloc[:, :2], wide(TABLE).iloc[0]
    X = read(frame := NAMED[:144].assign(row=COLUMNS[LONG.row[:144]]))[0]

    def truth(order):
        terms = None, order(effects), order(frame[["x", "w"]]), order(pd.Series({"x": 1.0, "w": 2.0}))
        found = population_of(order(theta), X, None, "gaussian", None, None, None, *terms, None, None)
        return np.append(found.x, found.covariates)

    equal(truth(lambda a: a[::-1]), truth(np.asarray))


def test_questions_are_aligned_by_the_rows_or_columns_that_they_name(fit):
    cells, backwards = fit.cells("r00", ["c01", "c02"]), pd.Series({"c02": 1.0, "c01": -1.0})
    close(fit.predict(cells, covariates=backwards), fit.predict(cells, covariates=[-1, 1]))
    equal(jlrs.Contrast(cells, backwards).weights, [-1, 1])
    by_cell = pd.DataFrame([[1.0, -3.0]], columns=pd.MultiIndex.from_tuples([("r00", "c02"), ("r00", "c01")]))
    equal(jlrs.Contrast(cells, by_cell).weights, [[-3, 1]])
    with pytest.raises(ValueError, match="no column 'c02'"):
        jlrs.Contrast(cells, backwards.rename({"c02": "c03"}))
    a, b = wide(COVARIATE).T[:1], wide(COVARIATE)[:1]
    expected = fit.predict(jlrs.RankOne(a.to_numpy(), b.to_numpy()), covariates=0)
    close(fit.predict(jlrs.RankOne(a.iloc[:, ::-1], b.iloc[:, ::-1]), covariates=0), expected)
    A = xr.DataArray(
        a.to_numpy().T * b.to_numpy()[None], {"who": ROWS, "what": COLUMNS}, ["n", "who", "what"]
    )
    close(fit.predict(jlrs.Dense(A[:, ::-1, ::-1]), covariates=0), expected)
    with pytest.raises(ValueError, match="other labels than the fitted data"):
        fit.predict(read(LONG)[0], covariates=0)


def test_new_rows_are_read_by_their_labels_and_need_arguments_only_where_they_have_outcomes(fit):
    y, x, weights = (wide(each[:12]).mask(np.eye(12, dtype=bool)) for each in (TABLE, COVARIATE, WEIGHTS))
    one = ends(
        fit.new_row(
            COLUMNS,
            y.iloc[0].fillna(0).to_numpy(),
            covariates=COVARIATE[0],
            weights=weights.iloc[0].fillna(0).to_numpy(),
        )
    )
    close(
        ends(fit.new_row(COLUMNS, y.iloc[0][::-1], covariates=x.iloc[0], weights=weights.iloc[0][::-1])),
        one,
        atol=1e-8,
    )
    for covariates in (x, x.stack(future_stack=True), {"x": x.iloc[::-1, ::-1]}):
        many = fit.new_row(COLUMNS[::-1], y, covariates=covariates, weights=weights.to_numpy())
        close(ends(many)[:, 0], one, atol=1e-8)
    assert list(many.to_frame().row[::3]) == list(y.index)
    for outcomes, message in (
        (y.rename(columns={"c01": "C1"}), "no column 'c01'"),
        (y.iloc[:, 1:], "12 measurements"),
    ):
        with pytest.raises(ValueError, match=message):
            fit.new_row(COLUMNS, outcomes, covariates=0)


def test_new_rows_find_their_columns_however_a_file_spelled_them():
    found, years = table_fit(LONG.assign(col=2000 + LONG.col)), list(range(2000, 2012))
    expected = found.new_row(years, TABLE[0], covariates=0, weights=WEIGHTS[0]).estimate
    backwards = pd.DataFrame(TABLE[:1], columns=years).iloc[:, ::-1].rename(columns=str)
    for y in (backwards, pl.from_pandas(backwards), backwards.iloc[0]):
        close(np.ravel(found.new_row(years, y, covariates=0, weights=WEIGHTS[0]).estimate), expected)


def test_a_default_index_that_may_only_be_counting_is_refused(rng):
    (X, y), order = read(LONG), rng.permutation(360)
    counted, twice = pd.Series(LONG.w.to_numpy()[order]), pd.concat([LONG[:180], LONG[180:].reset_index()])
    for data in ((X[order], y[order]), read(twice), read(LONG.set_index("unit"))):
        with pytest.raises(ValueError, match="could as well be counting"):
            problem(*data, weights=counted)
    equal(at_cells(X[order], y[order], LONG.w.iloc[order]), counted)
    stored = pl.from_arrow(pa.table(LONG.set_axis(LONG.index * 3 + 7)))
    equal(at_cells(*read(stored), LONG.w), LONG.w)  # polars shows no index, so none was meant


def test_a_range_that_pandas_left_in_an_arrow_table_labels_its_lines():
    X, y = read(pa.table(LONG[::-1]))
    equal(at_cells(X, y, LONG.w.sample(frac=1, random_state=0)), LONG.w[::-1])
    with pytest.raises(ValueError, match="could as well be counting"):
        problem(X, y, weights=LONG.w)


def test_small_whole_numbers_that_may_be_labels_or_lines_are_refused():
    found, columns = table_fit(), list(range(12))[::-1]
    with pytest.raises(ValueError, match="could as well be counting"):
        found.predict(found.cells(0, columns), covariates=pd.Series(COVARIATE[0]))
    with pytest.raises(ValueError, match="paired by its labels"):
        found.new_row(columns, pd.Series(TABLE[0]), covariates=0)


def test_a_series_that_is_named_for_a_side_has_a_value_for_each_row_or_column(tmp_path):
    for frame, rows in ((LONG, pd.RangeIndex(30)), (NAMED, ROWS)):
        by_row = pd.Series(WEIGHTS[:, 0], rows.rename("row"))[::-1]
        equal(at_cells(*read(frame), by_row), WEIGHTS[LONG.row, 0])
        with pytest.raises(ValueError, match="no row"):
            problem(*read(frame), weights=by_row.iloc[1:])
    frame = LONG.rename_axis("row")  # here the name is that of the lines
    table_fit(frame).save(tmp_path / "fit")
    equal(at_cells(*read(frame), frame.w[::-1]), frame.w)
    loaded = jlrs.load(tmp_path / "fit")
    close(loaded.predict(covariates=frame.x[::-1]), loaded.predict())


def test_a_stack_of_other_years_and_a_cube_of_repeats_are_refused():
    table = pd.DataFrame(TABLE, 100 + np.arange(30), 2000 + np.arange(12))
    with pytest.raises(ValueError, match="no column 2000"):
        problem(*jlrs.observed(table), offset=table.set_axis(table.columns + 1, axis=1).stack())
    cube = xr.DataArray(np.dstack([TABLE, WEIGHTS]), dims=["row", "col", "wave"], name="value")
    with pytest.raises(ValueError, match="to_series"):
        problem(*read(cube), covariates=cube)
    equal(covariates_of(*read(cube), cube.to_series())[:, 0], cube.to_numpy().ravel())


def test_a_stacked_start_whose_rows_and_columns_share_labels_is_in_order_or_refused():
    found, metadata = read_problem(*read(LONG), 2, structure="rectangular")
    init = pd.concat([pd.DataFrame(TABLE[:, :2]), pd.DataFrame(WEIGHTS[:2].T)])
    for each in (init, init.reset_index(drop=True)):
        equal(found.parameters.theta(start_from(each, found, metadata.labels)), init)
    with pytest.raises(ValueError, match="repeat"):
        start_from(init[::-1], found, metadata.labels)
