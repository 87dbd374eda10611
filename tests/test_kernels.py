"""Measurements' kernels and the objective's derivatives, against explicit matrices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jlrs
from jlrs._api.inputs import read_problem
from jlrs._linalg.blocks import sweep_inverse
from jlrs._linalg.lapack import qr
from jlrs._measurements.single_precision import SinglePrecision
from jlrs._model.preconditioner import Preconditioner

close = np.testing.assert_allclose


@pytest.mark.parametrize(("kind", "loss"), list(zip(oracle.KINDS, [*oracle.LOSSES, "logistic"], strict=True)))
def test_three_derivatives_match_the_closed_forms(kind, loss, rng):
    d, n = (12, 30) if kind == "sparse" else (5, 40)
    X, A = oracle.design(kind, rng, n, (d, d))
    theta, v, w = rng.normal(size=(3, d, 2)) / 2
    y = oracle.outcomes(loss, rng, np.zeros(n))
    problem = read_problem(X, y, 2, loss=loss)[0]

    S = A + A.transpose(0, 2, 1)
    J, (_, l1, l2, l3) = S @ theta, oracle.LOSSES[loss](oracle.measure(A, theta @ theta.T), y)
    av, aw = np.sum(J * v, (1, 2)), np.sum(J * w, (1, 2))
    total = lambda weights, B: np.tensordot(weights, B, 1).ravel()  # noqa: E731
    hessian = total(l2 * av, J) + total(l1, S @ v)
    third = (
        total(l3 * aw * av + l2 * np.sum(S @ w * v, (1, 2)), J)
        + total(l2 * aw, S @ v)
        + total(l2 * av, S @ w)
    )

    @jax.jit
    def derivatives(problem, x, v, w):
        gradient = jax.grad(lambda x: problem.evaluate(x).value)
        product = lambda x: jax.jvp(gradient, (x,), (v,))[1]  # noqa: E731
        point = problem.evaluate(x)
        curvature = problem.curvature(point)
        return (
            [gradient(x), problem.gradient(point)],
            [product(x), curvature.operator(1.0)(v), sum(curvature.matrices()) @ v],
            [jax.jvp(product, (x,), (w,))[1]],
        )

    found = derivatives(problem, theta.ravel(), v.ravel(), w.ravel())
    for versions, expected in zip(found, (total(l1, J), hessian, third), strict=True):
        for version in versions:
            close(version, expected, atol=1e-10)


@pytest.mark.parametrize("shape", [(700, 900), (300, 1500)])
def test_large_skewed_entries_match_numpy_whether_indexed_on_the_host_or_traced(shape, rng):
    n = 40_000
    rows, cols = np.minimum(rng.zipf(1.3, n), shape[0] - 50), rng.integers(0, shape[1], n)
    (L, dL), (R, dR) = (rng.normal(size=(2, size, 3)) for size in shape)

    def products(w):
        G = np.zeros(shape)
        np.add.at(G, (rows, cols), w)
        return G @ R, G.T @ L

    kernels = jax.jit(lambda X, w: (X.apply(L, R), *X.adjoint(w)(L, R), *X.curvature(w, L, R)(dL, dR)))
    traced = jax.jit(lambda rows, cols, w: kernels(jlrs.Entries(rows, cols, shape).kernel(False), w))
    for w in (rng.normal(size=n), np.full(n, 0.7)):
        wanted = (L @ R.T)[rows, cols], *products(w), *products(w * (dL @ R.T + L @ dR.T)[rows, cols])
        for found in (kernels(jlrs.Entries(rows, cols, shape), w), traced(rows, cols, w)):
            for value, expected in zip(found, wanted, strict=True):
                close(value, expected, atol=1e-9)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_sparse_products_can_be_batched_and_differentiated(platform, rng, monkeypatch):
    monkeypatch.setattr("jlrs._linalg.sparse.platform", lambda: platform)
    d, n = 43 + (platform == "gpu"), 101  # a shape of its own, so that it is traced anew
    (rows, cols), w, B = (
        rng.integers(0, d - 2, (2, 3, n)),
        rng.normal(size=(3, n)),
        rng.normal(size=(3, d, 2)),
    )
    G = np.zeros((3, d, d))
    np.add.at(G, (np.arange(3)[:, None], rows, cols), w)

    def product(rows, cols, w, B):
        return jlrs.Entries(rows, cols, (d, d)).adjoint(w)(B, B)[0]

    first = functools.partial(product, rows[0], cols[0])
    close(jax.jit(jax.vmap(product))(rows, cols, w, B), G @ B, atol=1e-12)
    close(jax.jit(jax.vmap(first, (None, 0)))(w[0], B), G[0] @ B, atol=1e-12)
    in_w, in_B = jax.jit(jax.grad(lambda w, A: jnp.sum(B[1] * first(w, A)), (0, 1)))(w[0], B[0])
    close(in_w, (B[1] @ B[0].T)[rows[0], cols[0]], atol=1e-12)
    close(in_B, G[0].T @ B[1], atol=1e-12)


@pytest.mark.parametrize("kind", ["dense", "packed", "entries"])
def test_rough_products_have_single_precision_in_any_units(kind, rng):
    d, n = (400, 33_000) if kind == "entries" else (48, 2000)
    if kind == "entries":
        rows, cols = rng.integers(0, d, (2, n))
        X, measure = jlrs.Entries(rows, cols, (d, d)), lambda M: M[rows, cols]
        combine = lambda w: np.bincount(rows * d + cols, w, d * d).reshape(d, d)  # noqa: E731
    else:
        A = 1e30 * rng.normal(size=(n, d, d))
        A += A.transpose(0, 2, 1) * (kind == "packed")
        X, measure = jlrs.Dense(A).kernel(kind == "packed"), lambda M: oracle.measure(A, M)
        combine = lambda w: np.tensordot(w, A, 1)  # noqa: E731
    w, (L, R, dL, dR) = 1e-60 * rng.random(n), rng.normal(size=(4, d, 2))
    L, R, dL, dR = L * [1e50, 1], R * [1e-50, 1], dL * [1e50, 1], dR * [1e-50, 1]

    @jax.jit
    def kernels(X, w):
        rough = SinglePrecision.of(X, w.dtype)
        batched = jax.vmap(lambda w: rough.curvature(w, L, R)(dL, dR))(jnp.stack([0 * w, w]))
        return rough.adjoint(w)(L, R), rough.curvature(w, L, R)(dL, dR), [side[1] for side in batched]

    matrices = combine(w), *[combine(w * measure(dL @ R.T + L @ dR.T))] * 2
    for found, G in zip(kernels(X, w), matrices, strict=True):
        for value, expected in zip(found, (G @ R, G.T @ L), strict=True):
            assert np.all(np.abs(value - expected) < 1e-5 * np.abs(expected).max(axis=0))


def test_a_table_beyond_the_cache_can_be_differentiated_and_transposed(rng):
    A, theta, w = rng.normal(size=(2000, 48, 48)), rng.normal(size=(48, 2)), rng.normal(size=2000)
    gradient = jax.jit(jax.grad(lambda X, t: w @ X.kernel(True).apply(t, t), (0, 1)))(jlrs.Dense(A), theta)
    close(gradient[1], np.tensordot(w, A + A.transpose(0, 2, 1), 1) @ theta, atol=1e-9)
    close(gradient[0].A[:, 0, 0], w * (theta[0] @ theta[0]), atol=1e-12)


@pytest.mark.parametrize("weakest", [1, 1e-6, 1e-13, 0])
def test_tall_qr_is_orthonormal_and_exact_however_dependent_the_columns(weakest, rng):
    A = rng.normal(size=(1200, 3)) * [1, 1, weakest] @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    Q, R = jax.jit(qr)(A)
    close(Q.T @ Q, np.eye(3), atol=1e-13)
    close(Q @ R, A, atol=1e-13)


@pytest.mark.parametrize("structure, rank", [("psd", 2), ("rectangular", 2), ("indefinite", (1, 1))])
def test_the_preconditioner_is_positive_and_exact_along_the_factor(structure, rank, rng):
    rows, cols = np.nonzero((rng.random((9, 9)) < 0.8) & ~np.eye(9, dtype=bool))
    weights = rng.random(len(rows))
    problem = read_problem(
        jlrs.Entries(rows, cols, (9, 9)), rows, rank, structure=structure, weights=weights
    )[0]
    x = rng.normal(size=problem.parameters.size)

    @jax.jit
    def matrices(problem, x):
        curvature = problem.curvature(problem.evaluate(x))
        inverse = Preconditioner(problem.parameters, x, curvature.metric())
        return jax.vmap(inverse)(jnp.eye(len(x))), curvature.matrices()[0]

    P, H = matrices(problem, x)
    close(P, P.T, atol=1e-12)
    assert np.linalg.eigvalsh(P)[0] > 0
    close(P @ H @ x, x, atol=1e-10)


@pytest.mark.extended
def test_rank_one_measurements_form_no_square_matrix(rng):
    d = 30_011
    X, target = jlrs.RankOne(rng.normal(size=(9, d))), jlrs.Entries([0], [1], (d, d))
    program = jax.jit(lambda X, y: jlrs.fit(X, y, 2, intercept=True).interval(target).stderr)
    text = program.lower(X, np.ones(9)).as_text()
    assert f"{d}x2x" in text and f"{d}x{d}x" not in text and str(d * d) not in text


@given(st.integers(0, 10**6), st.integers(0, 4))
@example(3732, 3)  # the first three coordinates are nearly dependent
def test_sweep_gives_a_generalised_inverse(seed, rank):
    rng = np.random.default_rng(seed)
    B = np.linalg.qr(rng.normal(size=(4, 4)))[0][:, :rank]
    scale = 10.0 ** rng.uniform(-6, 6, 4)
    inverse = jax.jit(sweep_inverse)(scale[:, None] * (B @ B.T) * scale) * scale[:, None] * scale
    close(B @ B.T @ inverse @ B @ B.T, B @ B.T, atol=1e-8)


def test_sweep_never_inverts_a_pivot_of_rounding_error(rng):
    B = np.linalg.qr(rng.normal(size=(2000, 4, 4)))[0][..., :3]
    close((A := B @ B.mT) @ jax.jit(sweep_inverse)(A) @ A, A, atol=1e-4)
