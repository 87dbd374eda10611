"""How often Rubin's rules cover a regression's coefficients, with values missing at random.

python benchmarks/rubin.py [replicates]
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import t as student

import jlrs

ROWS, DRAWS, TRUTH = 250, 10, np.array([0.5, -0.3, 0.2])


def covers(rng):
    """The first covariate goes missing with the outcome, and the second with the third."""
    x = rng.normal(size=(ROWS, 3)) + 0.7 * rng.normal(size=(ROWS, 1))
    y = x @ TRUTH + rng.normal(size=ROWS)
    x[:, :2] = np.where(rng.random((ROWS, 2)) < expit(np.column_stack([y, x[:, 2]]) - 1), np.nan, x[:, :2])
    estimates, variances = [], []
    for frame in jlrs.fit_table(pd.DataFrame(np.column_stack([x, y]))).impute(
        draws=DRAWS, key=int(rng.integers(2**31))
    ):
        design = np.column_stack([frame.to_numpy()[:, :3], np.ones(ROWS)])
        found, squares = np.linalg.lstsq(design, y)[:2]
        estimates.append(found[:3])
        variances.append(squares / (ROWS - 4) * np.diag(np.linalg.inv(design.T @ design))[:3])
    within, between = np.mean(variances, axis=0), (1 + 1 / DRAWS) * np.var(estimates, axis=0, ddof=1)
    error, df = np.mean(estimates, axis=0) - TRUTH, (DRAWS - 1) * (1 + within / between) ** 2
    return np.abs(error) <= student.ppf(0.975, df) * np.sqrt(within + between), error


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    covered, bias = np.mean([covers(rng) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1000)], axis=0)
    print(f"covered {covered}, bias {bias.round(4)}")
