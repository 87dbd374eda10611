"""What a GPU needs of the compiled programs, and what can only be seen on one."""

import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grids import extended

import jlrs
from jlrs._engines.batching import batch_size
from jlrs._jax import memory
from jlrs._linalg import lapack
from jlrs._studies import runner


@pytest.mark.parametrize("kind", ["sparse", extended("dense"), extended("rank_one")])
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


def test_applying_measurements_has_full_precision(rng):
    theta = rng.normal(size=(4, 2))
    kinds = [oracle.design(kind, rng, 50, (4, 4))[0] for kind in ("dense", "entries", "rank_one")]
    for X in (*kinds, jlrs.Pauli(["XI", "ZZ"])):
        text = str(jax.make_jaxpr(X.apply)(theta, theta))
        assert len(re.findall(r"precision=\(Precision.HIGHEST", text)) == text.count("dot_general[") > 0


def test_the_host_has_its_own_memory_and_a_containers_limit(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "some").write_text("1000000000\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / name for name in ("none", "some", "absent")])
    monkeypatch.setattr(memory, "host_memory", memory.host_memory.__wrapped__)
    assert memory.total_memory(jax.devices("cpu")[0]) == 10**9
    monkeypatch.setattr(memory, "total_memory", lambda: 80 * 10**9)
    memory.require_memory("This", 10**10, "do less")
    with pytest.raises(ValueError, match="about 10 GB, and there are 1 GB"):
        memory.require_memory("This", 10**10, "do less", host=True)


@pytest.mark.long
def test_a_fit_stays_on_the_device_of_its_data():
    script = """if True:
        import jax, numpy as np, jlrs
        A, device = np.random.default_rng(0).normal(size=(99, 2, 2)), jax.devices()[1]
        A, y = jax.device_put((A, A[:, 0, 0] + A[:, 0, 1] - A[:, 1, 0]), device)
        for fit in (jlrs.fit(jlrs.Dense(A), y, 1), jlrs.fit(jlrs.Dense(A), np.asarray(y), 1)):
            assert fit.factor.devices() == fit.predict().devices() == {device}
        assert fit.interval(jlrs.Entries([0], [1], (2, 2))).lower.devices() == {device}
    """
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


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
    frame = study.to_frame()
    at_an_edge = (frame.row == frame.col) & (
        frame.truth < 0.75 * frame.width
    )  # within 3 standard errors of zero
    assert study.converged.all() and np.all(np.abs(frame.coverage[~at_an_edge] - 0.95) < 0.02)
    assert frame.coverage.min() > 0.92 or study.doubtful.mean() > 0.5


def test_derivatives_of_the_geometry_have_full_precision(rng):
    theta, V = rng.normal(size=(2, 5, 2)).astype(np.float32)
    for function in (jlrs.manifold.align, jlrs.manifold.distance, jlrs.manifold.log):
        text = str(jax.make_jaxpr(jax.grad(lambda *pair, f=function: jnp.sum(f(*pair)), (0, 1)))(theta, V))
        assert len(re.findall(r"precision=\(Precision.HIGHEST", text)) == text.count("dot_general[") > 4


def test_a_gpus_qr_is_that_of_numpy_and_a_cpu_keeps_its_guard(rng, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    A = rng.normal(size=(3, 6, 3))
    A[1, :, 2], A[2, :, 2] = 0, A[2, :, 0]
    traced = jax.jit(jax.vmap(lapack.qr)).trace(A)
    Q, R = traced.lower().compile()(A)
    np.testing.assert_allclose(Q @ R, A, atol=1e-12)
    np.testing.assert_allclose(np.abs(Q[:2, :, :2]), np.abs(np.linalg.qr(A[:2, :, :2])[0]), atol=1e-12)
    for platform, shape in (("cpu", "3x3"), ("cuda", "3x3x3")):
        text = (
            jax.jit(jax.vmap(lapack.cholesky)).trace(A[:, :3]).lower(lowering_platforms=(platform,)).as_text()
        )
        assert re.search(rf"(potrf|stablehlo.cholesky).*tensor<{shape}xf64>", text)
    jax.clear_caches()


@pytest.mark.extended
def test_a_chunk_shrinks_to_its_budget_and_no_key_depends_on_it(monkeypatch):
    held, measure = [], runner.bytes_held
    monkeypatch.setattr(runner, "bytes_held", lambda program: held.append(measure(program)) or held[-1])
    theta, common = np.array([[1.0], [0.5]]), {"n": 2000, "replicates": 16, "chunk": 16}
    whole = jlrs.simulate(theta, "gaussian", key=0, **common)
    monkeypatch.setattr(runner, "budget", lambda device: held[0] // 3)
    np.testing.assert_allclose(
        jlrs.simulate(theta, "gaussian", key=0, **common).errors, whole.errors, atol=1e-9
    )
    assert len(held) > 2 and held[-1] <= held[0] // 3
    monkeypatch.undo()
    key = jax.random.key(0, impl="rbg")
    together, apart = (jlrs.simulate(theta, "gaussian", key=key, **common | {"chunk": c}) for c in (16, 1))
    np.testing.assert_allclose(together.errors, apart.errors, atol=1e-9)
