import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jlrs


def triples(data):
    X, y = data
    rows, columns = X.labels or map(range, X.shape)
    return {
        (rows[i], columns[j], float(v)) for i, j, v in zip(X.rows.tolist(), X.cols.tolist(), y, strict=True)
    }


def test_long_and_wide_frames():
    long = pd.DataFrame({"who": ["b", "a", "a"], "what": [10, 20, 10], "n": [1, None, 3]})
    listed = {("b", 10, 1), ("a", 10, 3)}
    assert triples(jlrs.from_frame(long, "who", "what", "n", absent="missing")) == listed
    assert triples(jlrs.from_frame(long, "who", "what", "n", absent="zero")) == listed | {("b", 20, 0)}
    assert (
        triples(jlrs.observed(long.pivot(index="who", columns="what", values="n").convert_dtypes())) == listed
    )


def test_networks_agree_across_readers():
    graph = nx.Graph([("b", "a"), ("b", "c")])
    both_ways = pd.DataFrame({"row": list("babc"), "col": list("abcb")})
    matrix, names = nx.to_scipy_sparse_array(graph, list("abc")), (list("abc"),) * 2
    for data in (
        jlrs.from_networkx(graph, absent="zero"),
        jlrs.from_frame(both_ways, value=None, absent="zero", symmetric=True),
        jlrs.from_sparse(matrix, absent="zero", symmetric=True, labels=names),
    ):
        assert len(data[1]) == 3
        assert {(min(a, b) + max(a, b), v) for a, b, v in triples(data)} == {("ab", 1), ("bc", 1), ("ac", 0)}
    assert triples(jlrs.from_networkx(nx.MultiDiGraph([(0, 1), (0, 1)]), absent="zero")) == {
        (0, 1, 2),
        (1, 0, 0),
    }


def test_a_stored_zero_is_observed_and_absent_is_required():
    matrix = scipy.sparse.csr_array(([0.0, 2.0], ([0, 1], [1, 1])), shape=(2, 2))
    assert triples(jlrs.from_sparse(matrix, absent="missing")) == {(0, 1, 0), (1, 1, 2)}
    frame = pd.DataFrame({"row": [0], "col": [1], "value": [1]})
    for reader, data in (
        (jlrs.from_sparse, matrix),
        (jlrs.from_networkx, nx.path_graph(3)),
        (jlrs.from_frame, frame),
    ):
        with pytest.raises(ValueError, match='absent="zero" or absent="missing"'):
            reader(data)


def test_fertility_equals_its_source():
    from statsmodels.datasets import fertility

    table, (X, y) = (
        fertility.load_pandas().data.set_index("Country Name").iloc[:, 3:],
        jlrs.datasets.fertility(),
    )
    assert len(y) == table.notna().sum().sum() < X.shape[0] * X.shape[1]
    source = table.loc[list(X.labels.rows), list(map(str, X.labels.columns))].to_numpy()
    np.testing.assert_allclose(y, source[X.rows, X.cols], atol=1e-6)
