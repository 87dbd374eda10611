"""What a GPU needs of the compiled programs, and what can only be seen on one."""

import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jlrs
from jlrs._batching import batch_size


@pytest.mark.parametrize("kind", ["dense", "sparse", "rank_one"])
def test_programs_for_a_gpu_have_full_precision_and_no_callbacks(kind, rng, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    X, _ = oracle.design(kind, rng, 50, (100, 100) if kind == "sparse" else (4, 4))
    program = jax.jit(
        lambda X, y: jlrs.fit(X, y, 2, loss="logistic", intercept=True).interval(jnp.trace).lower
    )
    text = str(program.trace(X, np.zeros(50, np.float32)).jaxpr)
    jax.clear_caches()
    assert not re.search("callback|infeed|outfeed|debug_print", text)
    assert len(re.findall(r"precision=\(Precision.HIGHEST", text)) == text.count("dot_general[") > 20


def test_chunks_follow_the_device():
    def gpu(gigabytes):
        return types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": gigabytes * 2**30})

    sizes = [batch_size(10**6, 200_000, 4, device) for device in (jax.devices("cpu")[0], gpu(8), gpu(80))]
    assert sizes[0] <= 32 < sizes[1] < sizes[2] and sizes[1] * 200_000 * 4 < 8 * 2**30 / 10


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "sparse", "rank_one"])
def test_float32_on_a_gpu_has_float32_accuracy(kind, rng):
    """TF32 products would leave errors near 1e-3."""
    d, n = (128, 4000) if kind == "sparse" else (32, 2048)
    theta, (X, A) = rng.normal(size=(d, 2)), oracle.design(kind, rng, n, (d, d))
    X = jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == np.float64 else a, X)
    fit = jlrs.fit(X, oracle.measure(A, theta @ theta.T).astype(np.float32), 2)
    assert fit.converged and next(iter(fit.factor.devices())).platform == "gpu"
    assert np.linalg.norm(fit.matrix() - theta @ theta.T) < 3e-5 * np.linalg.norm(theta @ theta.T)


@pytest.mark.gpu
def test_a_study_on_a_gpu_covers_in_float32(rng):
    theta = oracle.factor(rng, 10, [1.1, 0.8]).astype(np.float32)
    study = jlrs.simulate(
        theta, "gaussian", n=2000, loss="logistic", replicates=20_000, key=0, progress=False
    )
    assert study.converged.all() and np.all(np.abs(study.coverage() - 0.95) < 0.02)
