"""Small problems for learned priors."""

import numpy as np

import jlrs

SHAPE, COUNT = (30, 20), 380
MODEL = {"structure": "rectangular", "intercept": True, "effects": "both", "prior": "auto"}
EVERY = jlrs.Entries(*np.indices(SHAPE).reshape(2, -1), SHAPE)
NONE = {"covariates": np.zeros(len(EVERY))}


def table(seed, rank=2, noise=0.5):
    """X, y, a covariate whose coefficient is 1, and the rest of z for every cell. The last row has no data."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(30, rank)) @ rng.normal(size=(rank, 20))
    truth += 2 + rng.normal(size=(30, 1)) + 0.7 * rng.normal(size=20)
    rows, cols = np.divmod(np.sort(rng.permutation(29 * 20)[:COUNT]), 20)
    x = rng.normal(size=30)[rows] + rng.normal(size=COUNT) / 5
    return jlrs.Entries(rows, cols, SHAPE), truth[rows, cols] + x + noise * rng.normal(size=COUNT), x, truth


def fitted(X, y, x, **options):
    return jlrs.fit(X, y, 4, covariates=x, **MODEL | options)
