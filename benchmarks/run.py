"""Time jlrs beside SciPy's L-BFGS on noiseless sensing and completion."""

import sys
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


for name, truth, X, y, problem in workloads(np.random.default_rng(0)) if "--studies" not in sys.argv else []:
    jlrs.fit(X, y, truth.shape[1])
    for solver in ("jlrs", "scipy"):
        start = time.perf_counter()
        theta = (
            jlrs.fit(X, y, truth.shape[1]).factor if solver == "jlrs" else peers.scipy_fit(problem, truth, 40)
        )
        error = peers.relative_error(theta, truth)
        print(f"{name:24}{solver:8}{time.perf_counter() - start:8.2f} s, error {error:.0e}")

rng = np.random.default_rng(0)
truth = np.linalg.qr(rng.normal(size=(10, 2)))[0] * [1.1, 0.8]
for name, A in (("study, fresh design", None), ("study, fixed design", rng.normal(size=(2000, 10, 10)))):
    design = "gaussian" if A is None else jlrs.Dense(A)
    for _ in range(2):
        start = time.perf_counter()
        jlrs.simulate(truth, design, n=2000, loss="logistic", replicates=1000, key=0, progress=False)
        middle = time.perf_counter()
    peers.study_loop(peers.scipy_replicate, truth, 2000, A, 500)
    print(
        f"{name:24}jlrs {middle - start:.2f} ms, scipy {2 * (time.perf_counter() - middle):.2f} ms a replicate"
    )
