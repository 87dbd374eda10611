"""The problems that jlrs and its peers are timed on."""

import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax_peers
import numpy as np
import peers
import tomography

import jlrs


@dataclasses.dataclass
class Contender:
    """`run` does `count` units of work. `error` takes its result to a relative error in M."""

    run: Callable
    error: Callable
    count: int = 1
    blas: bool = False


@dataclasses.dataclass
class Workload:
    """`bytes` and `flops` are what one unit must cost at least: see docs/speed.md."""

    contenders: dict[str, Contender]
    accuracy: float
    bytes: float = 0
    flops: float = 0
    build_seconds: float = 0


def _numpy_peers(dtype, scipy, pymanopt):
    found = {"scipy": scipy} | ({"pymanopt": pymanopt} if importlib.util.find_spec("pymanopt") else {})
    return found if dtype == np.float64 else {}


def _jax_peers():
    found = {"optax": jax_peers.optax_lbfgs}
    return found | (
        {"optimistix": jax_peers.optimistix_lbfgs} if importlib.util.find_spec("optimistix") else {}
    )


def _timed(build):
    build()
    start = time.perf_counter()
    return jax.block_until_ready(build()), time.perf_counter() - start


def _noiseless(truth, build, y, problem, jax_fit, size, seconds):
    """A fit is timed from built measurements to a factor on the host, its start included."""
    (X, built), error = _timed(build), functools.partial(peers.relative_error, truth=truth)
    accuracy, y = peers.ACCURACY if y.dtype == np.float64 else 1e-4, jnp.asarray(y)
    contenders = {"jlrs": Contender(lambda: np.asarray(jlrs.fit(X, y, truth.shape[1]).factor), error)}
    for name, fit in _numpy_peers(y.dtype, peers.scipy_fit, peers.pymanopt_fit).items():
        contenders[name] = Contender(functools.partial(fit, problem, truth, seconds), error, blas=True)
    limit = int(seconds * (5 if jax.default_backend() == "cpu" else 500))
    for name, minimise in _jax_peers().items():
        contenders[name] = Contender(lambda m=minimise: np.asarray(jax_fit(m, accuracy, limit, X, y)), error)
    return Workload(contenders, accuracy, bytes=size, build_seconds=built)


def sensing(dtype, seconds, built=True):
    rng = np.random.default_rng(0)
    truth, A = rng.normal(size=(100, 3)), rng.normal(size=(3000, 100, 100)).astype(dtype)
    y = np.tensordot(A, truth @ truth.T).astype(dtype)

    def jax_fit(minimise, accuracy, limit, X, y):
        return jax_peers.sensing(minimise, 3, accuracy, limit, X.A, y)

    workload = _noiseless(
        truth, lambda: jlrs.Dense(A), y, peers.Sensing(A, y, 3), jax_fit, A.nbytes / 2, seconds
    )
    if not built:  # jlrs alone starts from the NumPy array
        workload.contenders["jlrs"].run = lambda: np.asarray(jlrs.fit(jlrs.Dense(A), y, 3).factor)
    return workload


def entries(dtype, d=5000, n=500_000, kappa=1.0, noise=0.0):
    """The columns of the true factor are scaled geometrically from 1 to 1 / kappa."""
    rng = np.random.default_rng(0)
    truth, (rows, cols) = (
        rng.normal(size=(d, 5)) * np.geomspace(1, 1 / kappa, 5),
        rng.integers(0, d, (2, n), np.int32),
    )
    y = sum(column[rows] * column[cols] for column in truth.T) + noise * rng.normal(size=n)
    return truth, rows, cols, y.astype(dtype)


def completion(dtype, seconds, kappa):
    truth, rows, cols, y = entries(dtype, kappa=kappa)

    def jax_fit(minimise, accuracy, limit, X, y):
        return jax_peers.completion(minimise, truth.shape, accuracy, limit, X.rows, X.cols, y)

    problem, size = peers.Completion(rows, cols, y, *truth.shape), rows.nbytes + cols.nbytes + y.nbytes
    workload = _noiseless(
        truth, lambda: jlrs.Entries(rows, cols, (5000, 5000)), y, problem, jax_fit, size, seconds
    )
    if kappa > 10:  # no peer solves it, and each would use its whole allowance
        workload.contenders = {"jlrs": workload.contenders["jlrs"]}
    return workload


def study_truth(dtype):
    return (np.linalg.qr(np.random.default_rng(0).normal(size=(10, 2)))[0] * [1.1, 0.8]).astype(dtype)


def study(dtype, seconds, fixed):
    """Each contender draws its own replicates, so their accuracy is checked on one shared data set."""
    rng, truth, gpu = np.random.default_rng(1), study_truth(dtype), jax.default_backend() != "cpu"
    A = rng.normal(size=(2000, 10, 10)).astype(dtype)
    y = (rng.logistic(size=2000) < np.tensordot(A, truth @ truth.T)).astype(dtype)
    problem = peers.Logistic(A.astype(float), y.astype(float), 2)
    best = peers.lbfgs(problem.value_and_gradient, problem.start())

    def error(fit):
        return lambda _: peers.relative_error(fit(), best)

    design, count = jlrs.Dense(A) if fixed else "gaussian", 100_000 if gpu else 1000

    def run():
        return jlrs.simulate(truth, design, n=2000, loss="logistic", replicates=count, key=0, progress=False)

    contenders = {
        "jlrs": Contender(run, error(lambda: jlrs.fit(jlrs.Dense(A), y, 2, loss="logistic").factor), count)
    }
    for name, fit in _numpy_peers(dtype, peers.scipy_replicate, peers.pymanopt_replicate).items():
        loop = functools.partial(peers.study_loop, fit, truth, 2000, A if fixed else None, 100)
        contenders[name] = Contender(loop, error(functools.partial(fit, problem)), 100, blas=True)
    keys, held = jax.random.split(jax.random.key(0), 4096 if gpu else 32), jnp.asarray(A) if fixed else None
    for name, minimise in _jax_peers().items():
        batch = functools.partial(jax_peers.study, minimise, 2000, truth, held, keys)
        single = jax.jit(functools.partial(jax_peers.logistic, minimise, 2))
        contenders[name] = Contender(
            lambda b=batch: jax.device_get(b()), error(lambda s=single: s(A, y)[0]), len(keys)
        )
    accuracy = 1e-5 if dtype == np.float64 else 3e-3
    return Workload(
        contenders, accuracy, bytes=0 if fixed else 2000 * 55 * A.itemsize, flops=2 * 2000 * 20 * (10 + 20)
    )


def state(dtype, seconds):
    problem = tomography.Tomography()
    (X, built), y = _timed(lambda: jlrs.Pauli(problem.strings)), jnp.asarray(problem.y.astype(dtype))
    best = tomography.minimiser(problem)
    error = functools.partial(tomography.error, best=best)
    contenders = {
        "jlrs": Contender(
            lambda: np.asarray(jlrs.fit(X, y, 2, structure="hermitian", trace=1.0).factor), error
        )
    }
    if dtype == np.float64:
        contenders["scipy"] = Contender(lambda: tomography.scipy_fit(problem, best), error, blas=True)
    return Workload(
        contenders,
        peers.ACCURACY if dtype == np.float64 else 1e-3,
        flops=4 * 32 * 2**20,
        build_seconds=built,
    )


WORKLOADS = {
    "fresh": functools.partial(study, fixed=False),
    "fixed": functools.partial(study, fixed=True),
    "sensing": sensing,
    "sensing_unbuilt": functools.partial(sensing, built=False),
    "completion": functools.partial(completion, kappa=1.0),
    "kappa10": functools.partial(completion, kappa=10.0),
    "kappa1e4": functools.partial(completion, kappa=1e4),
    "tomography": state,
}
