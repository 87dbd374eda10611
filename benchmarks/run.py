"""Time jlrs beside SciPy's L-BFGS on noiseless sensing and completion."""

import time

import jax
import numpy as np
import peers

import jlrs

jax.config.update("jax_enable_x64", True)


def workloads(rng):
    theta, A = rng.normal(size=(100, 3)), rng.normal(size=(3000, 100, 100))
    y = np.einsum("nij,ij->n", A, theta @ theta.T)
    yield "dense sensing", theta, jlrs.Dense(A), y, peers.Sensing(A, y, 3)
    rows, cols = rng.integers(0, 5000, (2, 500_000))
    for kappa in (1, 10):
        theta = rng.normal(size=(5000, 5)) * np.geomspace(1, 1 / kappa, 5)
        y = np.sum(theta[rows] * theta[cols], axis=1)
        X = jlrs.Entries(rows, cols, (5000, 5000))
        yield f"completion, kappa={kappa}", theta, X, y, peers.Completion(rows, cols, y, 5000, 5)


for name, truth, X, y, problem in workloads(np.random.default_rng(0)):
    jlrs.fit(X, y, truth.shape[1])
    for solver in ("jlrs", "scipy"):
        start = time.perf_counter()
        theta = (
            jlrs.fit(X, y, truth.shape[1]).factor if solver == "jlrs" else peers.scipy_fit(problem, truth, 40)
        )
        error = peers.relative_error(theta, truth)
        print(f"{name:24}{solver:8}{time.perf_counter() - start:8.2f} s, error {error:.0e}")
