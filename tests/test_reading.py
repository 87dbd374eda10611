"""Containers and files as people hold them, each beside its plain equivalent. Nothing here is fitted."""

import datetime
import decimal
import io

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
import xarray as xr
from one_table import COVARIATE, LONG, TABLE, covariates_of, problem, read
from scipy import sparse

import jlrs
from jlrs._api.inputs import read_problem
from jlrs._data.frames import Frame, index_columns
from jlrs._panel import reading
from jlrs._table.choice import choose
from jlrs._table.filling import filled

close, equal = np.testing.assert_allclose, np.testing.assert_array_equal
CODES = pd.Categorical(1 + LONG.unit % 3)
DAYS = np.random.default_rng(1).integers(0, 400, 360)
SPANS = pd.Series(pd.to_timedelta(DAYS, "D"))


def triples(data):
    X, y = data
    rows, columns = X.labels or map(range, X.shape)
    return sorted(
        (rows[i], columns[j], float(v)) for i, j, v in zip(X.rows.tolist(), X.cols.tolist(), y, strict=True)
    )


def arrow_backed(frame):
    return pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype)


def test_long_and_wide_frames():
    long = pd.DataFrame({"who": ["b", "a", "a"], "what": [10, 20, 10], "n": [1, None, 3]})
    listed = [("a", 10, 3), ("b", 10, 1)]
    assert triples(jlrs.from_frame(long, "who", "what", "n", absent="missing")) == listed
    assert triples(jlrs.from_frame(long, "who", "what", "n", absent="zero")) == [*listed, ("b", 20, 0)]
    assert (
        triples(jlrs.observed(long.pivot(index="who", columns="what", values="n").convert_dtypes())) == listed
    )


def test_other_frames_keep_their_labels():
    columns = {"a": [1.0, None], "b": [2.0, 3.0]}
    array = xr.DataArray([[1, 2], [np.nan, 3]], {"row": ["u", "v"], "col": ["a", "b"]}, name="value")
    for X, y in (*map(jlrs.observed, (pl.DataFrame(columns), pa.table(columns), array)), read(array)):
        assert X.labels[1] == ("a", "b") and list(y) == [1, 2, 3]
    assert X.labels[0] == ("u", "v")


def test_networks_agree_across_readers():
    graph = nx.Graph([("b", "a"), ("b", "c")])
    both_ways = pd.DataFrame({"row": list("babc"), "col": list("abcb")})
    matrix, names = nx.to_scipy_sparse_array(graph, list("abc")), (list("abc"),) * 2
    for data in (
        jlrs.from_networkx(graph, absent="zero"),
        jlrs.from_frame(both_ways, value=None, absent="zero", symmetric=True),
        jlrs.from_sparse(matrix, absent="zero", symmetric=True, labels=names),
    ):
        assert sorted((min(a, b) + max(a, b), v) for a, b, v in triples(data)) == [
            ("ab", 1),
            ("ac", 0),
            ("bc", 1),
        ]
    assert triples(jlrs.from_networkx(nx.MultiDiGraph([(0, 1), (0, 1)]), absent="zero")) == [
        (0, 1, 2),
        (1, 0, 0),
    ]
    with pytest.raises(ValueError, match=r"edge \('a', 'b'\) has w='3'"):
        jlrs.from_networkx(nx.Graph([("a", "b", {"w": "3"})]), absent="zero", weight="w")


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_log_of_clicks_gives_each_cell_one_measurement(symmetric, rng):
    clicks, clicked = pd.DataFrame(rng.integers(0, 9, (70, 2)), columns=["row", "col"]), np.zeros((9, 9))
    clicked[clicks.row, clicks.col] = 1
    clicked = np.maximum(clicked, clicked.T)[np.triu_indices(9)] if symmetric else clicked
    for absent, count in (("zero", clicked.size), ("missing", clicked.sum())):
        _, y = jlrs.from_frame(clicks, value=None, absent=absent, symmetric=symmetric, diagonal=True)
        assert (len(y), y.sum()) == (count, clicked.sum())
    assert len(read(clicks.assign(value=1))[1]) == 70
    with pytest.raises(ValueError, match=r"pair \(\d, \d\) has more than one value.*sum or average"):
        jlrs.from_frame(clicks.assign(value=1), absent="zero", symmetric=symmetric)


def test_a_stored_zero_is_observed_and_absent_is_required():
    matrix = sparse.csr_array(([0.0, 2.0], ([0, 1], [1, 1])), shape=(2, 2))
    assert triples(jlrs.from_sparse(matrix, absent="missing")) == [(0, 1, 0), (1, 1, 2)]
    for reader, data in (
        (jlrs.from_sparse, matrix),
        (jlrs.from_networkx, nx.path_graph(3)),
        (jlrs.from_frame, LONG),
    ):
        with pytest.raises(ValueError, match='absent="zero" or absent="missing"'):
            reader(data)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "lil", "dok", "bsr", "dia"])
def test_padding_is_never_data(layout, kind):
    M = np.kron(np.eye(2), [[1.0, 0], [2, 3]]) + np.eye(4, k=3)
    matrix = getattr(sparse, f"{layout}_{kind}")(M, **{"blocksize": (2, 2)} if layout == "bsr" else {})
    X, y = jlrs.from_sparse(matrix, absent="zero")
    assert len(y) == 16 and np.array_equal(y, M[X.rows, X.cols])
    if layout in ("bsr", "dia"):
        with pytest.raises(ValueError, match="pads with zeros.*eliminate_zeros"):
            jlrs.from_sparse(matrix, absent="missing")
    else:
        assert sorted(jlrs.from_sparse(matrix, absent="missing")[1]) == sorted(M[M != 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mirrored_copy_may_differ_by_rounding(dtype):
    C = np.corrcoef(TABLE.T, dtype=dtype)
    assert (C != C.T).any()
    C[0, 1] += 1e-4
    assert len(jlrs.from_sparse(sparse.csr_array(C), absent="missing", symmetric=True)[1]) == 78 + 1


def test_a_hermitian_pair_is_conjugated_with_its_order():
    H = np.array([[1, 2 - 1j], [2 + 1j, 3]])
    for matrix in (sparse.coo_array(H), sparse.coo_array(np.tril(H))):
        X, y = jlrs.from_sparse(matrix, absent="missing", symmetric=True)
        assert len(y) == 3 and np.array_equal(y, H[X.rows, X.cols])


@pytest.mark.parametrize("symmetric", [False, True])
def test_categories_that_were_filtered_out_are_named_before_they_count_as_zeros(symmetric):
    frame = LONG[LONG.row >= LONG.col]
    frame = frame.astype(
        dict.fromkeys(["row", "col"], pd.CategoricalDtype(range(30)) if symmetric else "category")
    )
    jlrs.from_frame(frame, absent="zero", symmetric=symmetric)
    with pytest.warns(jlrs.FitWarning, match="'row' has 10 categories with no line, such as 20"):
        jlrs.from_frame(frame[frame.row.astype(int) < 20], absent="zero", symmetric=symmetric)


def through_csv(reader):
    return lambda frame: reader(io.BytesIO(frame.rename_axis(None).to_csv().encode()))


STORING = {
    "arrow": pa.table,
    "arrow, named": lambda frame: pa.table(frame.rename_axis("id")),
    "polars": lambda frame: pl.from_arrow(pa.table(frame)),
    "CSV by pandas": through_csv(pd.read_csv),
    "CSV by polars": through_csv(pl.read_csv),
    "CSV by arrow": through_csv(pyarrow.csv.read_csv),
}


@pytest.mark.parametrize("stored", STORING.values(), ids=STORING)
def test_the_index_that_pandas_stored_is_no_data(stored):
    wide = pd.DataFrame(TABLE).iloc[[0, 2, 3, 7]].rename(columns=str)
    X, y = jlrs.observed(stored(wide))
    assert tuple(X.labels) == ((0, 2, 3, 7), tuple(wide))
    close(y, wide.to_numpy().ravel())
    close(problem(X, y, offset=stored(wide[::-1])).predictor.offset, y)
    modelled, carried = choose(Frame(stored(wide)).columns(), None, index_columns(stored(wide)), None)
    assert (
        len(modelled) == 12
        and list(carried.values()) == ["an index"]
        and Frame(stored(wide)).index == (0, 2, 3, 7)
    )
    some = LONG.drop(index=[5, 9]).sample(frac=1, random_state=0)
    close(covariates_of(*read(stored(some)), stored(some[["x"]]))[:, 0], some.x)


def test_an_index_in_arrow_aligns_and_may_have_levels_or_be_a_range():
    some = LONG.drop(index=[5, 9])
    equal(covariates_of(*read(some), pa.table(some[["x"]].sort_values("x")))[:, 0], some.x)
    equal(covariates_of(*read(some), pa.table(some.set_index(["col", "row"])[["x"]][::-1]))[:, 0], some.x)
    assert triples(read(pa.table(some.set_index(["row", "col"])))) == triples(read(some))
    years = pd.DataFrame(TABLE[:3], pd.RangeIndex(2000, 2003, name="year")).rename(columns=str)
    assert jlrs.observed(pa.table(years))[0].labels.rows == (2000, 2001, 2002)


TICKS = pl.Series([10**13, 10**13 + 1, 10**13])
LABELS = {
    "polars times": TICKS.cast(pl.Datetime("ns")),
    "polars times in a zone": TICKS.cast(pl.Datetime("ns", "Asia/Tokyo")),
    "polars durations": TICKS.cast(pl.Duration("ns")),
    "polars times of day": TICKS.cast(pl.Time),
    "arrow times": pa.array(TICKS.to_list(), pa.timestamp("ns", "UTC")),
    "arrow times of day": pa.array(TICKS.to_list(), pa.time64("ns")),
    "64 bits": pl.Series([2**64 - 2, 2**64 - 1, 2**64 - 2], dtype=pl.UInt64),
    "128 bits": pl.Series([2**100, 2**100 + 1, 2**100], dtype=pl.Int128),
    "string views": pa.array(list("aba"), pa.string_view()),
    "binary views": pa.array([b"a", b"b", b"a"], pa.binary_view()),
    "a dictionary of views": pa.DictionaryArray.from_arrays(
        [0, 1, 0], pa.array(list("ab"), pa.string_view())
    ),
    "runs": pa.RunEndEncodedArray.from_arrays([1, 2, 3], list("aba")),
    "decimals": pa.array([decimal.Decimal(text) for text in ("0.1", "0.10000000000000000001", "0.1")]),
    "dates": pl.Series([datetime.date(1500, 1, day) for day in (1, 2, 1)]),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_labels_of_every_type_stay_apart_and_are_found_again(labels):
    frame = (pl.DataFrame if isinstance(labels, pl.Series) else pa.table)(
        {"row": labels, "col": [0, 0, 1], "value": [1, 2, 3]}
    )
    X, _ = read(frame)
    assert X.shape == (2, 2) and X.rows.tolist() == [0, 1, 0] == X.labels.positions(0, frame["row"]).tolist()


def test_dates_stay_dates_and_a_mask_is_no_label():
    days = pd.date_range("2020", periods=3).values.astype("M8[ns]")
    labels = jlrs.Entries([0], [0], (3, 2), (days, [0, 1])).labels
    assert labels.rows[1] == pd.Timestamp("2020-01-02") and list(labels.positions(0, days[::-1])) == [2, 1, 0]
    with pytest.raises(ValueError, match="mask"):
        labels.positions(1, np.array([True, False]))
    assert read(LONG.assign(col=LONG.col > 5))[0].labels.positions(1, [True]) == 1


@pytest.mark.parametrize("other", ["APPLE", "Apple.", " Apple"])
def test_labels_that_are_nearly_alike_stay_apart_with_a_warning(other):
    with pytest.warns(jlrs.FitWarning, match=f"(?=.*'Apple')(?=.*{other!r})"):
        X, _ = read(pd.DataFrame({"row": [0, 0], "col": ["Apple", other], "value": [1, 2]}))
    assert X.shape == (1, 2)


@pytest.mark.parametrize(
    "column",
    [
        SPANS,
        SPANS.to_numpy().astype("m8[s]"),
        SPANS + pd.Timestamp(0),
        (SPANS + pd.Timestamp(0, tz="UTC")).dt.tz_convert("Asia/Tokyo"),
        (SPANS + pd.Timestamp(0)).dt.to_period("D"),
        pl.Series((SPANS + pd.Timestamp(0)).dt.date.tolist()),
        pl.Series(SPANS + pd.Timestamp(0)),
        *(
            pd.Series(DAYS).astype(dtype)
            for dtype in ("Int64", "UInt16", "Float32", "int64[pyarrow]", "Sparse[int]", object)
        ),
        *(pl.Series(DAYS).cast(dtype) for dtype in (pl.Int128, pl.Decimal(9, 2))),
        pa.array(DAYS.astype(np.float16)),
        *(pd.Series(DAYS.astype(dtype)) for dtype in (">f8", ">i4", np.longdouble)),
        DAYS.astype(">f8"),
    ],
    ids=lambda column: str(getattr(column, "dtype", "float16")),
)
def test_every_kind_of_number_and_time_counts_in_days(column):
    for covariates in (column, {"days": column}):
        equal(covariates_of(*read(LONG), covariates)[:, 0], DAYS)
    equal(problem(read(LONG)[0], column).observations.y, DAYS)


def test_wide_integers_and_any_byte_order_serve_as_a_matrix_or_as_labels():
    equal(jlrs.observed(pl.DataFrame({"a": [1, None], "b": [2, 3]}).cast(pl.Int128))[1], [1, 2, 3])
    for dtype in (">f8", np.longdouble):
        equal(jlrs.observed(TABLE.astype(dtype))[1], TABLE.ravel())
        equal(Frame(pd.DataFrame(TABLE.astype(dtype))).columns()[0].values, TABLE[:, 0])
    assert triples(read(LONG.assign(row=LONG.row.to_numpy().astype(">i4")))) == triples(read(LONG))


def test_gaps_of_every_kind_are_gaps():
    spans = pd.DataFrame({"a": pd.to_timedelta([1, None], "D"), "b": pd.to_timedelta([2, 3], "D")})
    numbers = pd.DataFrame({"a": [1, pd.NA], "b": [2, 3]}, dtype=object)
    for Y in (
        *(
            spans,
            spans.to_numpy(),
            pl.from_pandas(spans),
            numbers,
            numbers.to_numpy(),
            numbers.astype("Int8"),
        ),
        numbers.astype({"a": "category"}),
        list(np.ma.masked_equal([[1, 2], [-999, 3.0]], -999)),
    ):
        equal(jlrs.observed(Y)[1], [1, 2, 3])
    for column in (SPANS.mask(SPANS.index == 4), {"x": np.ma.array(LONG.x, mask=LONG.index == 4)}):
        with pytest.raises(ValueError, match="missing for measurement 4"):
            covariates_of(*read(LONG), column)
    with pytest.raises(ValueError, match="column 'name'"):
        jlrs.observed(pl.DataFrame({"name": ["a", "b"], "x": [1, 2]}))


@pytest.mark.parametrize(
    "column",
    [
        CODES,
        pd.Series(CODES).astype(str),
        pd.Series(CODES).astype("string[pyarrow]"),
        pd.Categorical(CODES, [0, 1, 2, 3], ordered=True),
        pa.array(CODES),
        pa.array(CODES.astype(str).tolist(), pa.string_view()),
        pl.Series(CODES.astype(str).tolist(), dtype=pl.Enum(list("123"))),
        pd.DataFrame({"k": CODES}).to_xarray().k,
        arrow_backed(pd.DataFrame({"k": CODES})).k,
        LONG.assign(k=CODES.astype(str)).pivot(index="row", columns="col", values="k"),
        LONG.assign(k=CODES.astype(str)).pivot(index="row", columns="col", values="k").to_numpy(),
        pd.DataFrame(np.reshape(np.asarray(CODES), COVARIATE.shape)).astype("category"),
    ],
)
def test_categories_and_text_get_a_coefficient_for_each_level_but_the_first(column):
    for covariates in (column, {"k": column}):
        found, metadata = read_problem(*read(LONG), 0, structure="rectangular", covariates=covariates)
        equal(found.predictor.covariates, np.asarray(CODES)[:, None] == [2, 3])
    assert metadata.names == ("k[2]", "k[3]")


def test_text_that_spells_quantities_is_read_as_numbers():
    equal(covariates_of(*read(LONG), pd.Series(DAYS + 0.5).astype(str))[:, 0], DAYS + 0.5)
    with pytest.warns(jlrs.FitWarning, match="is text, read as numbers"):
        equal(covariates_of(*read(LONG), DAYS.astype(str))[:, 0], DAYS)
    mixed = covariates_of(*read(LONG), LONG[["kind", "x"]].to_numpy())
    equal(mixed, np.c_[LONG.kind == "north", LONG.kind == "west", LONG.x])
    equal(covariates_of(*read(LONG), LONG[["kind", "x"]].to_records(index=False)), mixed)
    for column, message in (
        (np.where(np.equal(DAYS, DAYS[0]), "?", DAYS.astype(str)), r"mostly numbers, but has '\?'"),
        (["a"] * 360, "fewer than two levels"),
        (LONG.index.map("line {}".format), "as identifiers do"),
        (LONG.x * 1j, "complex"),
        (LONG.x.to_numpy()[1:], "one row for each of 360"),
    ):
        with pytest.raises(ValueError, match=message):
            covariates_of(*read(LONG), {"k": column})


def arrow_views(frame):
    table = pa.table(frame.astype({"kind": object}))
    return table.set_column(table.column_names.index("kind"), "kind", table["kind"].cast(pa.string_view()))


@pytest.mark.parametrize(
    "form",
    [
        arrow_backed,
        arrow_views,
        lambda frame: pl.from_pandas(frame).cast({"row": pl.Int128, "unit": pl.Int128}),
    ],
)
def test_foreign_types_serve_panels_and_tables(form):
    frame = LONG.astype({"kind": "category"}).assign(on=(LONG.row == 0) & (LONG.col > 8))
    found, expected = (
        reading.read(f, reading.Columns("row", "col", "value", "on"), "kind", None)
        for f in (form(frame), frame)
    )
    assert found.units == expected.units and found.names == expected.names
    equal([found.outcomes, *found.covariates.T.mT], [expected.outcomes, *expected.covariates.T.mT])
    gappy = frame.assign(
        kind=frame.kind.mask(LONG.index == 0), unit=frame.unit.astype("Int64").mask(LONG.index == 0)
    )
    table = Frame(form(gappy))
    result = filled(table, table.columns(), {"kind": np.array(["west"], object), "unit": np.array([7.0])})
    assert Frame(result).wrapped().schema == table.wrapped().schema
    assert [Frame(result).columns()[name].values[0] for name in ("kind", "unit")] == ["west", 7]


def test_fertility_equals_its_source():
    from statsmodels.datasets import fertility

    table, (X, y) = (
        fertility.load_pandas().data.set_index("Country Name").iloc[:, 3:],
        jlrs.datasets.fertility(),
    )
    assert len(y) == table.notna().sum().sum() < X.shape[0] * X.shape[1]
    close(
        y,
        table.loc[list(X.labels.rows), list(map(str, X.labels.columns))].to_numpy()[X.rows, X.cols],
        atol=1e-6,
    )
