"""Bad input raises a ValueError that names the argument, the position and the mend."""

import numpy as np
import pytest

import jlrs

X, y = jlrs.Entries([0, 1, 2], [0, 1, 1], (3, 3)), np.array([1.0, 0, 1])
A = np.ones((3, 2, 2))
A[1, 0, 1] = np.nan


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
    ],
)
def test_message(call, message):
    with pytest.raises(ValueError, match=message):
        call()
