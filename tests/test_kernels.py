"""Measurements' kernels and the objective's derivatives, against explicit matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jlrs
from jlrs._estimator.inputs import build_problem
from jlrs._linalg import sweep_inverse

close = np.testing.assert_allclose


@pytest.mark.parametrize("kind", oracle.KINDS)
@pytest.mark.parametrize("loss", oracle.LOSSES)
def test_three_derivatives_match_the_closed_forms(kind, loss, rng):
    d, n = (12, 30) if kind == "sparse" else (5, 40)
    X, A = oracle.design(kind, rng, n, (d, d))
    theta, v, w = rng.normal(size=(3, d, 2)) / 2
    y = oracle.outcomes(loss, rng, np.zeros(n))
    problem = build_problem(X, y, 2, loss=loss)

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


def test_large_skewed_entries_match_numpy_whether_indexed_on_the_host_or_traced(rng):
    shape, n = (700, 900), 40_000
    rows, cols = np.minimum(rng.zipf(1.3, n), 650), rng.integers(0, 900, n)
    L, R, w = rng.normal(size=(700, 3)), rng.normal(size=(900, 3)), rng.normal(size=n)
    G = np.zeros(shape)
    np.add.at(G, (rows, cols), w)
    kernels = jax.jit(lambda X: (X.apply(L, R), *X.adjoint(jnp.asarray(w))(L, R)))
    traced = jax.jit(lambda rows, cols: kernels(jlrs.Entries(rows, cols, shape).kernel(False)))
    for found in (kernels(jlrs.Entries(rows, cols, shape)), traced(rows, cols)):
        for value, expected in zip(found, ((L @ R.T)[rows, cols], G @ R, G.T @ L), strict=True):
            close(value, expected, atol=1e-9)


def test_the_rough_dense_product_has_single_precision_in_any_units(rng):
    A, w = 1e30 * rng.normal(size=(1000, 48, 48)), 1e-60 * rng.random(1000)
    L, R, dL, dR = rng.normal(size=(4, 48, 2))
    G = np.tensordot(w * oracle.measure(A, dL @ R.T + L @ dR.T), A, 1)
    left, right = jax.jit(lambda X: X.rough().curvature(jnp.asarray(w), L, R)(dL, dR))(jlrs.Dense(A))
    close(left, G @ R, atol=1e-5 * np.abs(G).max())
    close(right, G.T @ L, atol=1e-5 * np.abs(G).max())


@pytest.mark.parametrize("kind", ["entries", "rank_one"])
def test_no_square_matrix_is_formed(kind, rng):
    d = 30_011
    X = (
        jlrs.RankOne(rng.normal(size=(9, d)))
        if kind == "rank_one"
        else jlrs.Entries(range(9), range(9), (d, d))
    )
    target = jlrs.Entries([0], [1], (d, d))
    program = jax.jit(lambda X, y: jlrs.fit(X, y, 2, intercept=True).interval(target).stderr).lower(
        X, np.ones(9)
    )
    assert f"{d}x2x" in program.as_text()
    assert f"{d}x{d}x" not in program.as_text()
    assert str(d * d) not in program.as_text()


@given(st.integers(0, 10**6), st.integers(0, 4))
def test_sweep_gives_a_generalised_inverse(seed, rank):
    rng = np.random.default_rng(seed)
    B = np.linalg.qr(rng.normal(size=(4, 4)))[0][:, :rank]
    scale = 10.0 ** rng.uniform(-6, 6, 4)
    inverse = jax.jit(sweep_inverse)(scale[:, None] * (B @ B.T) * scale) * scale[:, None] * scale
    close(B @ B.T @ inverse @ B @ B.T, B @ B.T, atol=1e-8)
