"""Small problems for learned priors, in few shapes so that they share compiled programs, and a Gibbs sampler."""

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
    return jlrs.fit(X, y, 4, covariates=x, history=True, **MODEL | options)


def gibbs(X, y, x, prior, sweeps, rng):
    """Draws of the coefficient and of z without it, under the given priors and a flat one on the coefficients."""
    scales, noise = np.asarray(prior.factor)[np.asarray(prior.factor) > 0], float(prior.noise)
    index, design, k = [np.asarray(X.rows), np.asarray(X.cols)], np.c_[np.ones(len(y)), x], len(scales)
    sides = [rng.normal(size=(size, k + 1)) for size in SHAPE]  # the factor, then the effect
    members = [np.eye(size)[at] for size, at in zip(SHAPE, index, strict=True)]
    effects = np.repeat([float(prior.row_effects), float(prior.column_effects)], SHAPE)
    linear, draws = np.c_[design, *members], []

    def normal(precision, pull):
        root = np.linalg.cholesky(precision)
        white = np.linalg.solve(root, pull[..., None]) + rng.normal(size=(*pull.shape, 1))
        return np.linalg.solve(root.swapaxes(-1, -2), white)[..., 0]

    for _ in range(sweeps):
        rest = y - np.sum(sides[0][index[0], :k] * sides[1][index[1], :k], axis=1)
        terms = normal(
            linear.T @ linear / noise**2 + np.diag(np.r_[0, 0, effects**-2]), linear.T @ rest / noise**2
        )
        rest = y - linear @ terms
        for own in (0, 1):
            other = sides[1 - own][index[1 - own], :k] / noise
            squares = np.tensordot(members[own], other[:, :, None] * other[:, None, :], (0, 0))
            sides[own][:, :k] = normal(
                squares + np.diag(scales**-2), members[own].T @ (other * rest[:, None] / noise)
            )
        z = terms[0] + terms[2:32, None] + terms[32:] + sides[0][:, :k] @ sides[1][:, :k].T
        draws.append(np.append(terms[1], z))
    draws = np.array(draws[sweeps // 10 :])
    return draws[:, 0], draws[:, 1:]
