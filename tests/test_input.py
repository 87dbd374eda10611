"""Input as people hold it."""

import os
import stat

import jax
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from one_table import COVARIATE, LONG, SHAPE, TABLE, ends, read, table_fit
from scipy import sparse

import jlrs

RNG = np.random.default_rng(1)


@pytest.fixture(scope="module")
def fit():
    return table_fit()


@pytest.mark.parametrize("x64", [True, False], ids=["float64", "float32"])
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


@pytest.mark.parametrize("options", [{"effects": None}, {"intercept": False, "effects": "rows"}], ids=str)
def test_a_far_covariate_leaves_the_level_as_least_squares_has_it(options, tmp_path):
    frame = LONG.assign(x=LONG.x + 2000)
    table_fit(frame, rank=0, **options).save(tmp_path / "fit.jlrs")
    found, has_intercept = jlrs.load(tmp_path / "fit.jlrs"), options["effects"] is None
    oracle = smf.ols("value ~ x" if has_intercept else "value ~ 0 + C(row) + x", frame).fit()
    level = found.interval("intercept" if has_intercept else "row_effects")
    np.testing.assert_allclose(ends(level).T, oracle.conf_int()[:-1], rtol=1e-6)
    np.testing.assert_allclose(
        found.intercept if has_intercept else found.row_effects, level.estimate.squeeze()
    )
    with pytest.warns(jlrs.FitWarning, match="taken as 0"):
        np.testing.assert_allclose(found.predict(found.cells(0, 0)), oracle.params.iloc[0])
    if not has_intercept:
        own = frame.query("row == 7")
        np.testing.assert_allclose(
            found.new_row(own.col, own.value, covariates=own.x).estimate, found.row_effects[7]
        )


@pytest.mark.parametrize(
    "column",
    [
        lambda kind: kind,
        lambda kind: kind.astype(object),
        lambda kind: kind.astype("string[pyarrow]"),
        lambda kind: pd.Categorical(kind.map({"east": 1, "north": 2, "west": 3})),
        lambda kind: pd.Categorical(kind, ["south", "east", "north", "west"], ordered=True),
    ],
)
def test_categories_and_text_get_a_coefficient_for_each_level_but_the_first(column, tmp_path):
    frame, oracle = LONG.assign(kind=column(LONG.kind)), smf.ols("value ~ kind + x", LONG).fit()
    table_fit(frame, frame[["kind", "x"]], 0, effects=None).save(tmp_path / "fit.jlrs")
    found = jlrs.load(tmp_path / "fit.jlrs")
    table = found.interval("coef").to_frame()
    assert list(table["name"]) in (["kind[north]", "kind[west]", "x"], ["kind[2]", "kind[3]", "x"])
    np.testing.assert_allclose(table[["lower", "upper"]], oracle.conf_int()[1:], atol=1e-8)
    west = frame[LONG.kind == "west"][:3]
    for new in (west, pl.DataFrame({"x": west.x.tolist(), "kind": west.kind.tolist()})):
        np.testing.assert_allclose(
            found.predict(found.cells(0, [0, 1, 2]), covariates=new), oracle.fittedvalues[west.index]
        )
    with pytest.raises(ValueError, match="'kind' has the level 'south', which the fit has not seen"):
        found.predict(found.cells(0, 0), covariates={"kind": ["south"], "x": [0.0]})


DAYS = RNG.integers(0, 400, 360)
SPANS = pd.Series(pd.to_timedelta(DAYS, "D"))


@pytest.mark.parametrize(
    "column",
    [
        SPANS,
        SPANS.to_numpy().astype("m8[s]"),
        SPANS + pd.Timestamp("2020"),
        (SPANS + pd.Timestamp("2020", tz="UTC")).dt.tz_convert("Asia/Tokyo"),
        pl.Series((SPANS + pd.Timestamp("2020")).dt.date.tolist()),
        *(
            pd.Series(DAYS).astype(dtype)
            for dtype in ("Int64", "UInt16", "Float32", "int64[pyarrow]", "Sparse[int]", object)
        ),
        pd.Series(DAYS + 0.5).astype(str),
    ],
    ids=lambda column: str(column.dtype),
)
def test_every_kind_of_number_and_time_gives_the_slope_for_a_day(column):
    found = table_fit(covariates=column, rank=0, effects=None)
    np.testing.assert_allclose(found.coef, np.polyfit(DAYS, LONG.value, 1)[0], rtol=1e-7)


def test_gaps_of_every_kind_are_gaps():
    spans = pd.DataFrame({"a": pd.to_timedelta([1, None], "D"), "b": pd.to_timedelta([2, 3], "D")})
    numbers = pd.DataFrame({"a": [1, pd.NA], "b": [2, 3]}, dtype=object)
    for Y in (
        spans,
        spans.to_numpy(),
        pl.from_pandas(spans),
        numbers,
        numbers.to_numpy(),
        numbers.astype("Int8"),
    ):
        np.testing.assert_array_equal(jlrs.observed(Y)[1], [1, 2, 3])
    with pytest.raises(ValueError, match="missing for measurement 4"):
        table_fit(covariates=SPANS.mask(SPANS.index == 4))
    with pytest.raises(ValueError, match="column 'name'"):
        jlrs.observed(pl.DataFrame({"name": ["a", "b"], "x": [1, 2]}))


def test_other_frames_keep_their_labels():
    columns = {"a": [1.0, None], "b": [2.0, 3.0]}
    array = xr.DataArray([[1, 2], [np.nan, 3]], {"row": ["u", "v"], "col": ["a", "b"]}, name="value")
    for X, y in (
        jlrs.observed(pl.DataFrame(columns)),
        jlrs.observed(pa.table(columns)),
        jlrs.observed(array),
        read(array),
    ):
        assert X.labels[1] == ("a", "b") and list(y) == [1, 2, 3]
    assert X.labels[0] == ("u", "v")


def test_a_phase_is_no_distance():
    x = RNG.normal(size=(4, 1)) + 1j * RNG.normal(size=(4, 1))
    assert abs(jlrs.manifold.distance(x, 1j * x)) < 1e-7 and not np.iscomplexobj(
        jlrs.manifold.distance(x, 1j * x)
    )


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


def test_the_wrong_model_is_named():
    factors, noise = RNG.normal(size=(2, 31, 2)), 0.3 * RNG.normal(size=(31, 31))
    with pytest.warns(jlrs.FitWarning, match='far from symmetric.*"rectangular"'):
        jlrs.fit(*jlrs.observed(factors[0] @ factors[1].T + noise), 2)
    assert jlrs.fit(*jlrs.observed(factors[0] @ factors[0].T + noise * np.arange(31) / 10), 2).converged
    with pytest.warns(jlrs.FitWarning, match="Column 4 varies.*fit_table"):
        table_fit(LONG.assign(value=LONG.value * np.where(LONG.col == 4, 1000, 1)))


@pytest.mark.parametrize("other", ["APPLE", "Apple.", " Apple"])
def test_labels_that_are_nearly_alike_stay_apart_with_a_warning(other):
    with pytest.warns(jlrs.FitWarning, match=f"(?=.*'Apple')(?=.*{other!r})"):
        X, _ = read(pd.DataFrame({"row": [0, 0], "col": ["Apple", other], "value": [1, 2]}))
    assert X.shape == (1, 2)


def test_saving_keeps_permissions_and_links(fit, tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    fit.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and stat.S_IMODE(os.stat(tmp_path / "real").st_mode) == 0o600
    assert jlrs.load(tmp_path / "real").objective == fit.objective


def test_a_flipped_bit_in_the_directory_is_refused_or_harmless(fit, tmp_path):
    fit.save(path := tmp_path / "fit.jlrs")
    whole, expected = path.read_bytes(), jlrs._io.archive.read(path, "fit")
    for place in range(whole.index(b"PK\x01\x02"), len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        try:
            found = jlrs._io.archive.read(path, "fit")
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            np.testing.assert_equal(found, expected)


def test_text_as_an_edge_weight_is_named():
    with pytest.raises(ValueError, match=r"edge \('a', 'b'\) has w='3'"):
        jlrs.from_networkx(nx.Graph([("a", "b", {"w": "3"})]), absent="zero", weight="w")


def test_masks_and_categories_keep_their_gaps():
    np.testing.assert_array_equal(
        jlrs.observed(pd.DataFrame({"a": pd.Categorical([5, None]), "b": [1, 2]}))[1], [5, 1, 2]
    )
    with pytest.raises(ValueError, match="missing for measurement 3"):
        table_fit(covariates={"x": np.ma.array(LONG.x, mask=LONG.index == 3)})


def test_a_matrix_of_levels_is_coded_as_a_column_is():
    text = LONG.pivot(index="row", columns="col", values="kind")
    expected = smf.ols("value ~ kind + x", LONG).fit().params[1:]
    for matrix in (
        text,
        text.to_numpy(),
        text.map({"east": 1, "north": 2, "west": 3}.get).astype("category"),
    ):
        found = table_fit(covariates={"kind": matrix, "x": COVARIATE}, rank=0, effects=None)
        np.testing.assert_allclose(found.coef, expected)


def test_a_first_level_of_successes_is_named_too():
    frame = LONG.assign(value=(np.random.default_rng(2).random(360) < 0.5) | (LONG.kind == "east"))
    with pytest.warns(jlrs.FitWarning, match="'intercept'.* is infinite"):
        table_fit(frame, frame[["kind", "x"]], 0, loss="logistic", effects=None)
