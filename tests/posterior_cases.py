"""Small fits whose priors matter, on which the sampler is set beside NUTS. benchmarks/posterior.py runs that."""

import numpy as np

import jlrs

CASES = {
    "gaussian": ("gaussian", "rectangular", 2),
    "logistic": ("logistic", "rectangular", 2),
    "network": ("logistic", "psd", 2),
    "indefinite": ("gaussian", "indefinite", (1, 1)),
}
SHAPES = np.array(
    [2.0, 4.0, 8.0]
)  # of the gamma factors; the larger ones make a funnel that NUTS cannot enter


def data(name):
    """Every cell with its covariate, which of them are seen, their outcomes, and a feature of the rows."""
    (loss, structure, _), rng = CASES[name], np.random.default_rng(0)
    shape = (14, 10) if structure == "rectangular" else (16, 16)
    rows, cols = np.indices(shape).reshape(2, -1) if structure == "rectangular" else np.triu_indices(16)
    left = rng.normal(size=(shape[0], 2))
    right = rng.normal(size=(shape[1], 2)) if structure == "rectangular" else left
    x, seen = left[rows, 1] + rng.normal(size=len(rows)) / 2, (rng.random(len(rows)) < 0.8) & (rows != 0)
    z = 1.2 * left[rows, 0] * right[cols, 0] + (left[rows, 1] + right[cols, 1] + x) / 2
    y = z + rng.normal(size=len(z)) if loss == "gaussian" else 1.0 * (z > rng.logistic(size=len(z)))
    return jlrs.Entries(rows, cols, shape), x, seen, y, left[:, 0] + rng.normal(size=shape[0])


def draws(name, count, key=0):
    """Of the coefficient and then of every cell's z, from the sampler."""
    (loss, structure, rank), (X, x, seen, y, feature) = CASES[name], data(name)
    model = {"loss": loss, "structure": structure, "intercept": True, "effects": "both", "prior": "auto"}
    fit = jlrs.fit(X, y, rank, covariates=x, weights=1.0 * seen, row_features=feature, key=key, **model)
    return np.hstack([fit.draw("coef", count), fit.draw(X, count, covariates=x)])


def gaps(found, expected):
    """The means' root mean square gap in standard deviations, and the deviations' mean ratio."""
    mean, deviation = np.asarray(expected)
    return np.sqrt(np.mean(((found.mean(0) - mean) / deviation) ** 2)), np.mean(found.std(0) / deviation)
