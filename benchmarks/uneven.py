"""Coverage under uneven sampling: 1000 x 1000, rank 2, half the rows seen at 0.05 and half at 0.35.

It sets jlrs's default intervals beside the variance formula of Chen, Fan, Ma and Yan (2019), which assumes
one sampling rate.
"""

import argparse

import jax
import numpy as np

import jlrs

jax.config.update("jax_enable_x64", True)
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replicates", type=int, default=40)
replicates, rng = parser.parse_args().replicates, np.random.default_rng(0)

rows, cols = np.nonzero(rng.random((1000, 1000)) < np.repeat([0.05, 0.35], 500)[:, None])
X, M = jlrs.Entries(rows, cols, (1000, 1000)), rng.normal(size=(1000, 2)) @ rng.normal(size=(2, 1000))
i, j = np.arange(1000), rng.permutation(1000)
covered = {"jlrs": [], "uniform formula": []}
for _ in range(replicates):
    fit = jlrs.fit(X, M[rows, cols] + rng.normal(size=len(rows)), 2, structure="rectangular")
    interval = fit.interval(jlrs.Entries(i, j, M.shape))
    U, V = (np.linalg.qr(side)[0] for side in fit.factors)
    variance = fit.dispersion * M.size / len(rows) * (np.sum(U[i] ** 2, axis=1) + np.sum(V[j] ** 2, axis=1))
    covered["jlrs"].append((interval.lower <= M[i, j]) & (M[i, j] <= interval.upper))
    covered["uniform formula"].append(np.abs(fit.matrix()[i, j] - M[i, j]) <= 1.96 * np.sqrt(variance))
for name, hits in covered.items():
    shares = np.reshape(hits, (replicates, 2, 500)).mean(axis=2)
    (thin, thick), error = shares.mean(axis=0), shares.std(axis=0).max() / replicates**0.5
    print(f"{name:16} thin rows {thin:.3f}, thick rows {thick:.3f}, standard error {error:.3f}")
