"""Bad input raises a ValueError that names the argument, the position and the mend."""

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jlrs

X, y = jlrs.Entries([0, 1, 2], [0, 1, 1], (3, 3)), np.array([1.0, 0, 1])
A = np.ones((3, 2, 2))
A[1, 0, 1] = np.nan
THETA = np.array([[1.0], [2], [3]])


def long_frame(row=("a", "b"), value=(1.0, 2.0)):
    return jlrs.from_frame(pd.DataFrame({"row": row, "col": ["c", "d"], "value": value}), absent="missing")


def panel(time):
    frame = pd.DataFrame({"unit": [*"aabb"], "time": time * 2, "y": [1.0, 2, 3, 4], "on": [0, 0, 0, 1]})
    return jlrs.fit_panel(frame, unit="unit", time="time", outcome="y", treated="on")


def sweep(design="gaussian", **options):
    return jlrs.sweep(THETA, design, replicates=2, key=0, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jlrs.fit(X, y[:2], 1), r"y has shape \(2,\), but there are 3 measurements"),
        (lambda: jlrs.fit(X, y, 1, weights=[1, 2]), r"weights has shape \(2,\)"),
        (lambda: jlrs.fit(X, y, 1, weights=[1, -2, 1]), r"weights\[1\] is -2.0"),
        (lambda: jlrs.fit(X, y, 1, init=np.ones((3, 2))), r"init has shape \(3, 2\)"),
        (lambda: jlrs.Entries([0, 1], [0], (3, 3)), "same, non-zero length"),
        (lambda: jlrs.RankOne(np.ones((3, 2)), np.ones((4, 2))), "same number of rows"),
        (lambda: jlrs.Dense(np.eye(3)), r"C\[None\]"),
        (lambda: jlrs.Entries([0], [3], (4, 3)), r"cols\[0\] is 3: the matrix has 3 columns"),
        (lambda: jlrs.Entries([0, 4], [0, 0], (4, 3)), r"rows\[1\] is 4: the matrix has 4 rows"),
        (lambda: jlrs.Entries([-1], [0], (4, 3)), r"rows\[0\] is -1: the matrix has 4 rows"),
        (lambda: jlrs.Entries([0.5], [0], (4, 3)), "whole numbers"),
        (lambda: jlrs.Entries(["1"], ["0"], (4, 3)), "integer positions"),
        (lambda: jlrs.Dense(A), r"A\[1, 0, 1\] is nan"),
        (lambda: jlrs.fit(jlrs.Dense(np.full((3, 2, 2), 1j)), y, 1), "complex"),
        (lambda: jlrs.observed([[1, np.inf]]), r"Y\[0, 1\] is inf"),
        (lambda: jlrs.fit(X, [1, np.nan, np.inf], 1), r"y\[1\] is nan"),
        (lambda: jlrs.fit(X, [1, -1, 1], 1, loss="logistic"), r"y\[1\] is -1.0.*0 or 1"),
        (lambda: jlrs.fit(X, [1, 0, 2], 1, loss="logistic"), r"y\[2\] is 2.0.*0 or 1"),
        (lambda: jlrs.fit(X, [1, 0, -3], 1, loss="poisson"), r"y\[2\] is -3.0.*0 or more"),
        (lambda: jlrs.fit(X, [1, 5, 2], 1, loss=jlrs.losses.Binomial(4)), r"y\[1\] is 5.0.*trials"),
        (lambda: jlrs.fit(X, y, 1, loss=jlrs.losses.Binomial([4, 4])), "3 measurements"),
        (lambda: jlrs.fit(X, y, 1, loss="binomial"), r"Binomial\(trials\)"),
        (lambda: jlrs.fit(X, y, 1, loss="cauchy"), "loss must be one of 'gaussian'"),
        (lambda: jlrs.fit(X, y, 1, loss=lambda z, y: (z - y).sum()), "one value for each"),
        (lambda: jlrs.fit(X, y, 4), "rank is 4.*allows 1 to 3"),
        (lambda: jlrs.fit(X, y, -1), "rank must be a whole number"),
        (lambda: jlrs.fit(X, y, 1.5), "rank must be a whole number"),
        (lambda: jlrs.fit(X, y, 1, ridge=-1), "ridge is -1"),
        (lambda: jlrs.fit(np.eye(3), y, 1), "jlrs.observed"),
        (lambda: jlrs.fit(*jlrs.observed(np.ones((4, 3))), 1), '"rectangular"'),
        (lambda: jlrs.fit(X, y, 1, weights=np.zeros(3)), "weights are all zero"),
        (lambda: jlrs.fit(X, sparse.eye_array(2), 1), "y is a sparse matrix"),
        (lambda: jlrs.fit(X, [[1], [2, 3], [4]], 1), "y must be a rectangular array"),
        (lambda: jlrs.fit(X, y, 1, ridge="best"), 'ridge must be a number or "auto"'),
        (lambda: jlrs.fit(X, y, 1, ridge=[1, 2]), "ridge must be one number"),
        (lambda: jlrs.fit(X, y, 1, solver="newton"), "solver must be a solver"),
        (lambda: jlrs.fit(X, y, 1, init="spectral"), "init must be one of 'gradient'"),
        (lambda: jlrs.fit(X, y, 1, effects="rows"), "share one effect"),
        (lambda: jlrs.fit(X, y, 1, intercept=2.0), "a known constant is an offset"),
        (lambda: jlrs.fit(X, y, 1, loss="ordinal"), r"Ordinal\(levels\)"),
        (lambda: jlrs.fit(jlrs.Pauli(["X", "Y", "Z"]), y, 1), "hermitian"),
        (lambda: jlrs.losses.Gaussian(noise=[1, 2]), "noise must be one number"),
        (lambda: jlrs.losses.Ordinal(3, [0.0]), "thresholds has shape"),
        (lambda: jlrs.objective(X, y, ridge="auto"), "ridge must be a number here"),
        (lambda: jlrs.objective(X, y, rank=1)(np.ones((3, 2))), r"theta must have shape \(3, 1\)"),
        (lambda: jlrs.minimize(np.sum, np.zeros((3, 1))), "not all zero"),
        (lambda: jlrs.minimize(lambda M: M, THETA), "must return one number"),
        (lambda: jlrs.select_rank(X, y, []), "ranks is empty"),
        (lambda: X[np.array([True, False])], "as a mask"),
        (lambda: X[3:], "one or more measurements"),
        (lambda: jlrs.RankOne(np.ones(3)), "one vector a row"),
        (lambda: jlrs.Entries([0], [0], 3), "shape must be"),
        (lambda: jlrs.Entries([0], [0], (2, 2), ["ab"]), "labels must be a pair"),
        (lambda: jlrs.Entries([0], [0], (2, 2), ("abc", "ab")), "3 row labels for 2 rows"),
        (lambda: jlrs.Entries([0], [0], (2, 2), ("ab", "cc")), "column label 'c' is repeated"),
        (lambda: jlrs.Cluster(np.zeros((2, 2, 2))), "one label for each measurement"),
        (lambda: jlrs.Cluster(["a", "a"]), "one label only"),
        (lambda: jlrs.observed([1.0, 2.0]), "Y must be a matrix"),
        (lambda: jlrs.observed([[np.nan]]), "no observed cell"),
        (lambda: jax.jit(jlrs.observed)(np.eye(2)), "Y is traced"),
        (lambda: long_frame(value=[np.nan] * 2), "No pair has a value"),
        (lambda: long_frame(row=["a", None]), "'row' is missing at 1"),
        (lambda: long_frame(row=[[1], [2]]), "'row' cannot serve as labels"),
        (lambda: jlrs.from_sparse(sparse.eye_array(2, 3), absent="zero", symmetric=True), "square matrix"),
        (lambda: jlrs.from_networkx(nx.path_graph(2), absent="zero", weight="w"), "no attribute 'w'"),
        (lambda: jlrs.fit_table(np.ones(3)), "rows and columns"),
        (lambda: panel(["1", "01"]), "spells one time in different ways"),
        (lambda: panel([1, "b"]), "cannot be put in order"),
        (lambda: jlrs.plan(np.ones((3, 2)), "gaussian"), "independent columns"),
        (lambda: jlrs.plan((THETA, THETA), "gaussian", structure="psd"), "theta must be one matrix"),
        (lambda: jlrs.plan(1j * THETA, "gaussian", structure="psd"), "theta is complex"),
        (lambda: jlrs.plan(THETA, "pauli"), "measures a complex matrix"),
        (lambda: jlrs.plan(THETA, "entries", effects=[1, 2]), "it needs 3 values"),
        (lambda: jlrs.plan((THETA, THETA), "entries", effects=[1, 2, 3]), "effects must be a pair"),
        (lambda: jlrs.plan((THETA, THETA), "symmetric_gaussian"), "cannot determine a rectangular"),
        (lambda: jlrs.plan(THETA, np.ones((2, 2))), "as sampling rates"),
        (lambda: jlrs.plan(THETA, lambda key: key), "design must return measurements"),
        (lambda: jlrs.plan(THETA[:2], X), r"design measures a matrix of shape \(3, 3\)"),
        (lambda: jlrs.plan(THETA, X, n=5), "leave n out"),
        (lambda: sweep(n=[]), "n is an empty list"),
        (lambda: sweep(n=np.array([9, 9])), "n holds 9 twice"),
        (lambda: sweep(["gaussian", "entries"], n=9), "design cannot be an axis"),
    ],
)
def test_message(call, message):
    with pytest.raises(ValueError, match=message):
        call()
