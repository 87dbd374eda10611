"""How often a fit to a banded design misses the minimum that a start at the truth leads to."""

import argparse
import warnings

import jax
import numpy as np

import jlrs

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", jlrs.FitWarning)  # a fit that fails counts as a miss
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=60)
parser.add_argument("--rank", type=int, default=2)
parser.add_argument("--seeds", type=int, nargs=2, default=(5000, 5100), metavar=("FIRST", "END"))
options = parser.parse_args()

d, k, seeds = options.size, options.rank, range(*options.seeds)
i, j = np.indices((d, d))
for structure, cells in {"psd": (j >= i) & (j - i <= 12), "rectangular": abs(i - j) <= 8}.items():
    X, misses = jlrs.Entries(*np.nonzero(cells), (d, d)), 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        A, B = rng.normal(size=(2, d, k))
        M, truth = (A @ A.T, A) if structure == "psd" else (A @ B.T, (A, B))
        y = M[cells] + 0.1 * rng.normal(size=len(X))
        fit, best = (jlrs.fit(X, y, k, structure=structure, init=init) for init in (None, truth))
        misses += not (fit.converged and fit.objective <= best.objective * (1 + 1e-6))
    print(f"{structure:12} {misses} of {len(seeds)} missed")
