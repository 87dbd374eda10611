"""Containers whose storage is not their values, each beside its plain equivalent."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from one_table import LONG, TABLE, read
from scipy import sparse

import jlrs

close = np.testing.assert_allclose
CODES = pd.Categorical(1 + LONG.unit % 3)
GROUP_MEANS = LONG.value.groupby(CODES, observed=True).mean().to_numpy()


def linear(X, y, **options):
    return jlrs.fit(X, y, 0, structure="rectangular", intercept=True, **options)


def arrow_backed(frame):
    return pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    "column",
    [pa.array(CODES), pd.DataFrame({"k": CODES}).to_xarray().k, arrow_backed(pd.DataFrame({"k": CODES})).k],
    ids=["arrow", "xarray", "arrow in pandas"],
)
def test_a_category_of_any_library_gets_a_coefficient_for_each_level(column, named):
    found = linear(*read(LONG), covariates={"k": column} if named else column)
    close(found.coef, GROUP_MEANS[1:] - GROUP_MEANS[0])


def test_arrow_dictionaries_in_pandas_serve_every_front_end():
    frame = LONG.astype({"row": "category", "col": "category", "kind": "category"})
    frame["on"] = (LONG.row == 0) & (LONG.col > 8)
    (X, y), (plain, expected) = read(arrow_backed(frame)), read(LONG)
    assert X.labels == plain.labels and np.array_equal(X.rows, plain.rows) and np.array_equal(y, expected)
    columns = {"unit": "row", "time": "col", "outcome": "value", "treated": "on", "covariates": ["kind"]}
    close(*(jlrs.fit_panel(f, rank=0, **columns).effect().upper for f in (frame, arrow_backed(frame))))
    gappy = frame[["value", "x", "kind"]].assign(kind=frame.kind.mask(LONG.index < 5))
    filled, expected = (jlrs.fit_table(f, 0).impute().kind for f in (arrow_backed(gappy), gappy))
    assert filled.tolist() == expected.tolist() and filled.dtype == arrow_backed(gappy).kind.dtype


@pytest.mark.parametrize("container", [pa.table, lambda frame: pl.from_arrow(pa.table(frame))])
def test_the_index_that_pandas_stored_is_an_index(container):
    wide = pd.DataFrame(TABLE).iloc[[0, 2, 3, 7]].rename(columns=str)
    X, y = jlrs.observed(container(wide))
    assert tuple(X.labels) == ((0, 2, 3, 7), tuple(wide)) and np.array_equal(y, wide.to_numpy().ravel())
    some = LONG.drop(index=[5, 9])
    close(linear(*read(some), covariates=container(some[["x"]])).coef, np.polyfit(some.x, some.value, 1)[0])
    with pytest.raises(ValueError, match="different orders"):
        linear(*read(some), covariates=container(some[["x"]].sort_values("x")))


@pytest.mark.parametrize("dtype", [">f8", np.longdouble])
def test_any_byte_order_and_precision(dtype):
    close(jlrs.observed(TABLE.astype(dtype))[1], TABLE.ravel())
    frame = pd.DataFrame({name: LONG[name].to_numpy().astype(dtype) for name in ("value", "x")})
    frame["row"], frame["col"] = LONG.row.to_numpy().astype(">i4"), LONG.col
    for covariates in (frame[["x"]], frame.x.to_numpy()):
        close(linear(*read(frame), covariates=covariates).coef, np.polyfit(LONG.x, LONG.value, 1)[0])
    gappy = np.where(np.eye(360, 2), np.nan, LONG[["value", "x"]])
    close(*(jlrs.fit_table(pd.DataFrame(each), 0).impute() for each in (gappy.astype(dtype), gappy)))


def test_lists_keep_their_gaps():
    close(jlrs.observed(list(np.ma.masked_equal([[1, -999], [2, 3.0]], -999)))[1], [1, 2, 3])
    with pytest.raises(ValueError, match=r"groups\[2\] is missing"):
        linear(*read(LONG)).interval("intercept", covariance=jlrs.Cluster(["a", "b", np.nan] * 120))


def test_a_frame_of_one_column_is_that_column():
    X, y = read(LONG)
    close(linear(X, LONG[["value"]], weights=LONG[["w"]]).intercept, np.average(y, weights=LONG.w))
    with pytest.raises(ValueError, match="different orders"):
        linear(X, LONG[["value"]][::-1])


def test_periods_count_in_days_from_their_starts():
    months = pd.period_range("2020-01", periods=12, freq="M")[LONG.col]
    days = (months.start_time - pd.Timestamp("2020")).days
    close(
        linear(*read(LONG), covariates={"month": pd.Series(months)}).coef, np.polyfit(days, LONG.value, 1)[0]
    )


def test_a_mask_is_not_read_as_the_labels_0_and_1():
    for data in (read(LONG), jlrs.observed(TABLE)):
        fit, mask = linear(*data), np.arange(30) > 26
        for ask in (lambda: fit.cells(mask, 0), lambda: fit.row_covariance(mask)):  # noqa: B023
            with pytest.raises(ValueError, match="mask|integer positions"):
                ask()
    assert linear(*read(LONG.assign(col=LONG.col > 5))).cells(0, True).cols == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mirrored_copy_may_differ_by_rounding(dtype):
    C = np.corrcoef(TABLE.T, dtype=dtype)
    assert (C != C.T).any()
    C[0, 1] += 1e-4
    assert len(jlrs.from_sparse(sparse.csr_array(C), absent="missing", symmetric=True)[1]) == 78 + 1


@pytest.mark.parametrize("symmetric", [False, True])
def test_categories_that_were_filtered_out_are_named_before_they_count_as_zeros(symmetric):
    frame = LONG.astype(
        dict.fromkeys(["row", "col"], pd.CategoricalDtype(range(30)) if symmetric else "category")
    )
    jlrs.from_frame(frame, absent="zero", symmetric=symmetric)
    with pytest.warns(jlrs.FitWarning, match="'row' has 10 categories with no line, such as 20"):
        jlrs.from_frame(frame[LONG.row < 20], absent="zero", symmetric=symmetric)


def test_a_start_in_scikit_learns_layout_is_refused():
    with pytest.raises(ValueError, match=r"M = A @ B.T needs \[\(30, 2\), \(12, 2\)\]"):
        jlrs.fit(*read(LONG), 2, structure="rectangular", init=(TABLE[:, :2], TABLE[:2]))
