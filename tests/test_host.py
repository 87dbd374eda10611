"""An eager call, which NumPy runs, against the same source compiled by JAX."""

import ast
import pathlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grids import extended, long

import jlrs
from jlrs._engines.minimiser import running
from jlrs._inference.analysis import analyse
from jlrs._jax import arrays, driver, host, programs
from jlrs._jax.tracing import cast_floats
from jlrs._linalg import arithmetic, blocks, lapack

close = np.testing.assert_allclose
RECTANGULAR = {"structure": "rectangular"}


@pytest.mark.parametrize(
    ("kind", "dtype", "model", "request_"),
    [
        ("dense", np.float32, {"loss": "logistic", "intercept": True}, {}),
        long("entries", np.float32, RECTANGULAR | {"effects": "both", "ridge": 0.3}, {"simultaneous": True}),
        long("sparse", np.float64, RECTANGULAR, {"covariance": "sandwich"}),
        extended(
            "sparse", np.float32, RECTANGULAR | {"loss": "poisson", "effects": "rows", "offset": 3.0}, {}
        ),
        extended("rank_one", np.float32, {"loss": "huber"}, {"covariance": "sandwich"}),
        extended("dense", np.float64, {"structure": "indefinite", "rank": (2, 0), "ridge": 1.0}, {}),
        extended("entries", np.float64, {"loss": "poisson"}, {"method": "wald"}),
    ],
)
def test_the_host_and_a_program_give_the_same_values_and_dtypes(
    kind, dtype, model, request_, rng, monkeypatch
):
    d, n = (120, 3400) if kind == "sparse" else (6, 900)
    X, A = oracle.design(kind, rng, n, (d, d))
    X = cast_floats(X, dtype)
    theta = oracle.factor(rng, d, np.array([0.6, 0.5]) * d**0.5)
    loss = model.get("loss", "gaussian").replace("huber", "gaussian")
    y = oracle.outcomes(loss, rng, oracle.measure(A, theta @ theta.T) + model.get("offset", 0), 0.1).astype(
        dtype
    )

    def answers():
        fit = jlrs.fit(X, y, **{"rank": 2} | model)
        found = fit.interval(X[:30], **request_)
        return fit._solution.estimate, (found.estimate, found.stderr, found.lower, found.df, found.doubtful)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jlrs._data.checks.warnings.warn", lambda *_, **__: None)
        eager = answers()
        monkeypatch.setattr(programs, "_on_one_cpu", lambda _: False)
        compiled = answers()
    assert eager[0].x.dtype == dtype and jlrs.Status(eager[0].status) == "converged"
    assert eager[0].status == compiled[0].status and abs(int(eager[0].steps) - int(compiled[0].steps)) <= 2
    for ours, theirs in zip(jax.tree.leaves(eager), jax.tree.leaves(compiled), strict=True):
        assert (ours.dtype, ours.shape, type(ours)) == (theirs.dtype, theirs.shape, type(theirs))
        if ours is not eager[0].steps:
            accuracy = 3e-3 if dtype == np.float32 else 1e-7
            close(ours, theirs, accuracy, accuracy)


def test_matrix_free_directions_span_the_covariance_on_average(rng):
    """Their random signs come from a hash."""
    theta, (rows, cols) = rng.normal(size=(800, 2)), rng.integers(0, 800, (2, 40_000))
    X, y = (
        jlrs.Entries(rows, cols, (800, 800)),
        np.sum(theta[rows] * theta[cols], 1) + rng.normal(size=40_000),
    )
    solution = jlrs.fit(X, y, 2)._solution.padded()
    directions = np.asarray(analyse(solution, "wald").directions)
    x = np.asarray(solution.estimate.x).reshape(800, 2)
    changes = [np.sum(v[rows] * x[cols] + x[rows] * v[cols], 1) for v in directions.reshape(-1, 800, 2)]
    # The leverages sum to the 1,599 free parameters; 8 directions give that to sqrt(2 / (8 * 1599)) = 1.3%.
    close(np.sum(np.square(changes)) / solution.dispersion, 1599, 4 * 0.013)


def test_code_for_both_libraries_changes_no_array_in_place():
    """`x += v` is harmless in JAX, and in NumPy changes every array that shares x's memory."""
    found, checked = [], 0
    for path in pathlib.Path(jlrs.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        if any(isinstance(node, ast.ImportFrom) and "xp" in [a.name for a in node.names] for node in nodes):
            found += [f"{path.name}:{node.lineno}" for node in nodes if isinstance(node, ast.AugAssign)]
            checked += 1
    assert checked > 30 and not found


def test_an_interrupted_fit_leaves_the_host(rng, monkeypatch):
    _, X, _, y = oracle.example(rng)

    def interrupt(*_):
        assert host.on_host()
        raise KeyboardInterrupt

    monkeypatch.setattr("jlrs.solvers._newton.line_search", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jlrs.fit(X, y, 2)
    assert not host.on_host() and isinstance(host.xp.zeros(1), jax.Array)


def test_threads_do_not_share_the_host():
    def library():
        return host.xp.zeros

    with ThreadPoolExecutor(1) as pool:
        seen = host.to_host(lambda: (library() is np.zeros, pool.submit(library).result() is jnp.zeros))()
    assert all(seen)


def test_a_large_probe_is_the_same_in_both():
    ours, theirs = (
        run(lambda: arithmetic.probe((200, 100), np.float64, 1))() for run in (host.to_host, jax.jit)
    )
    close(ours, theirs, 1e-6)


def test_generalised_inverses_on_the_host(rng):
    for _ in range(50):
        size, rank = rng.integers(1, 7), rng.integers(1, 9)
        B = (
            rng.normal(size=(size, rank))
            * 10.0 ** rng.integers(-3, 4, (size, 1))
            * (rng.random((size, 1)) < 0.8)
        )
        A = B @ B.T
        inverse, scale = np.asarray(host.to_host(blocks.sweep_inverse)(A)), np.sqrt(np.diag(A)) + 1e-300
        close((A @ inverse @ A - A) / scale / scale[:, None], 0, 0, 1e-6)
        assert round(np.sum(inverse * A)) == np.linalg.matrix_rank(B)


def test_a_failed_factorisation_is_nan_on_the_host_too():
    for decompose, A in ((lapack.cholesky, -np.eye(2)), (lapack.svd, np.full((3, 2), np.nan))):
        assert all(np.isnan(leaf).any() for leaf in jax.tree.leaves(host.to_host(decompose)(A)))


@pytest.mark.parametrize("run", [host.to_host, jax.jit])
def test_the_largest_absolute_value(run):
    values = np.array([[0.0, -3.0, 2.0], [-0.0, 1e-30, -np.inf], [0.0, 1.0, 1.0]], np.float32)
    assert np.array_equal(run(lambda a: arrays.largest(a, 0))(values), [0, 3, np.inf])
    assert np.isnan(run(arrays.largest)(np.array([np.inf, -np.nan])))


def test_batches_follow_an_accelerators_memory_except_under_vmap(monkeypatch):
    monkeypatch.setattr(driver, "platform", lambda: "gpu")
    monkeypatch.setattr(driver, "total_memory", lambda: 80 * 2**30)
    program, loops = jax.jit(lambda x: driver.map_in_batches(jnp.sin, x, 2**22)), []

    def ask(x):
        with driver.filling_the_device(x):
            loops.append("scan" in str(program.trace(x).jaxpr))
        return x

    jax.vmap(ask)(ask(jnp.ones(50))[None])
    assert loops == [False, True]


@pytest.mark.filterwarnings("ignore::jlrs.FitWarning")
@pytest.mark.parametrize(
    ("kind", "model", "request_"),
    [
        ("dense", {"structure": "indefinite", "rank": (1, 1), "offset": 0.1}, {"covariance": "sandwich"}),
        (
            "entries",
            RECTANGULAR | {"effects": "both", "intercept": True, "ridge": 0.3},
            {"method": "debiased"},
        ),
        ("rank_one", {"init": np.eye(5, 2)}, {"covariance": jlrs.Cluster(np.arange(200) % 20)}),
    ],
)
def test_float32_stays_so_in_every_loop(kind, model, request_, rng, monkeypatch):
    X, A = oracle.design(kind, rng, 200, (5, 5))
    y, seen = oracle.outcomes("gaussian", rng, oracle.measure(A, np.diag([2, 1, 0, 0, 0]))), set()

    def watched(more, body, state):
        while more(state):
            state = body(state)
            seen.update(np.result_type(leaf).name for leaf in jax.tree.leaves(state))
        return state

    monkeypatch.setattr("jlrs.solvers._loop.while_loop", watched)
    fit = jlrs.fit(cast_floats(X, np.float32), y.astype(np.float32), **{"rank": 2} | model)
    seen.update(leaf.dtype.name for leaf in jax.tree.leaves((fit, fit.interval(X[:3], **request_))))
    assert "float32" in seen and "float64" not in seen


@pytest.mark.long
def test_a_long_run_starts_again_compiled_and_reaches_the_same_fit(rng, monkeypatch):
    (_, X, _, y), calls, original = oracle.example(rng), [], running._slice
    whole = jlrs.fit(X, y, 2)
    monkeypatch.setattr("jlrs._engines.minimiser.running.HOST_STEPS", 2)
    monkeypatch.setattr(
        running, "_slice", lambda *given: calls.append(1) or original(*given[:-1], np.int32(1))
    )
    again = jlrs.fit(X, y, 2)
    assert again.converged and len(calls) >= again.steps == whole.steps > 2
    close(again.factor, whole.factor, 0, 1e-9)


@pytest.mark.long
def test_a_raised_step_limit_lets_a_slow_fit_converge_on_the_host_too():
    rng = np.random.default_rng(49)
    theta, (rows, cols) = rng.normal(size=(20, 2)), rng.integers(20, size=(2, 900))
    y = 1.0 * (rng.random(900) < 1 / (1 + np.exp(-(theta @ theta.T)[rows, cols])))
    fit = jlrs.fit(jlrs.Entries(rows, cols, (20, 20)), y, 2, loss="logistic", max_steps=8000)
    assert fit.converged and fit.steps > 500 / 8


def test_a_large_array_is_copied_whole_by_several_threads(rng):
    A = rng.normal(size=(6001, 20, 20))[::-1]
    X, kept = jlrs.Dense(A), A.copy()
    A[:] = 0
    assert np.array_equal(X.A, kept)
