import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grids import extended
from hypothesis import given
from hypothesis import strategies as st

import jlrs
from jlrs import manifold as m
from jlrs.manifold._names import structure_named

close, norm = np.testing.assert_allclose, np.linalg.norm
SHAPES = {"generic": (5, [2, 1.3, 0.7]), "k=1": (4, [1.5]), "k=d": (3, [2, 1, 0.6]), "tied": (5, [1, 1, 1])}


@pytest.mark.parametrize("case", ["generic", "tied", extended("k=1"), extended("k=d")])
@given(seed=st.integers(0, 10**6))
def test_geometry(case, seed):
    rng = np.random.default_rng(seed)
    theta = oracle.factor(rng, *SHAPES[case])
    (d, k), (Z, V) = theta.shape, rng.normal(size=(2, *theta.shape))
    Q, N = np.linalg.qr(rng.normal(size=(k, k)))[0], oracle.horizontal(theta)
    P, E = m.project_horizontal(theta, Z), np.asarray(m.horizontal_basis(theta))
    close(P.ravel(), N @ N.T @ Z.ravel(), atol=1e-12)
    close(P + m.project_vertical(theta, Z), Z)
    close(np.tensordot(E, E, ((1, 2), (1, 2))), np.eye(d * k - k * (k - 1) // 2), atol=1e-12)
    close(m.coordinates(theta, Z), np.tensordot(E, Z), atol=1e-12)
    close(m.from_coordinates(theta, m.coordinates(theta, Z)), P, atol=1e-12)
    close(np.tensordot(E @ Q, m.log(theta @ Q, V)), np.tensordot(E, m.log(theta, V)), atol=1e-9)  # Lemma 5

    w = 0.8 * m.injectivity_radius(theta) * P / norm(P)
    end = m.exp(theta, w)
    close(m.log(theta, end @ Q), w, atol=1e-10)
    close(m.distance(end @ Q, theta), norm(w))
    a = m.project_horizontal(theta, V)
    carried, velocity = m.transport(theta, w, a), m.transport(theta, w, w)
    close([norm(carried), np.sum(carried * velocity)], [norm(a), np.sum(a * w)], atol=1e-9)
    close(m.project_vertical(end, carried), 0, atol=1e-9)
    close(velocity, w, atol=1e-12)


@pytest.mark.parametrize("case", ["generic", "tied", extended("k=1"), extended("k=d")])
def test_derivatives_are_finite_and_match_differences(case, rng):
    theta = oracle.factor(rng, *SHAPES[case])
    Z, V = rng.normal(size=(2, *theta.shape)) / 10

    def everything(at):
        parts = (
            m.project_horizontal(at, Z),
            m.log(at, theta),
            m.transport(at, V, Z, steps=4),
            m.coordinates(at, Z),
        )
        return sum(jnp.sum(jnp.sin(part)) for part in parts)

    slope = (everything(theta + 1e-5 * V) - everything(theta - 1e-5 * V)) / 2e-5
    close(np.sum(jax.grad(everything)(theta) * V), slope, atol=1e-8)
    assert m.distance(theta, theta) == 0
    assert np.isfinite(jax.grad(lambda at: m.distance(at, theta) + m.injectivity_radius(at))(theta)).all()


def test_projection_and_distance_match_pymanopt(rng):
    quotient = pytest.importorskip("pymanopt").manifolds.PSDFixedRank(6, 3)
    theta, V = rng.normal(size=(2, 6, 3))
    close(m.project_horizontal(theta, V), quotient.projection(theta, V), atol=1e-12)
    close(m.distance(theta, V), quotient.dist(theta, V))


def function(A, theta):
    return jnp.sum(jnp.logaddexp(0, jnp.tensordot(A, theta @ theta.T)))


def example(rng, d, singular_values):
    return jax.tree_util.Partial(function, rng.normal(size=(6, d, d))), oracle.factor(rng, d, singular_values)


def test_covariant_derivative_matches_differences_and_needs_its_curvature_terms(rng):
    f, theta = example(rng, 4, [1, 0.6, 0.4])
    w, v = (m.project_horizontal(theta, Z) / 3 for Z in rng.normal(size=(2, 4, 3)))

    def carried(t):
        return m.transport(theta + t * w, -t * w, m.hessian(f, theta + t * w, m.transport(theta, t * w, v)))

    differences = (carried(1e-5) - carried(-1e-5)) / 2e-5
    close(m.hessian_derivative(f, theta, w, v), differences, atol=1e-7)
    third = jax.jvp(lambda at: jax.jvp(jax.grad(f), (at,), (v,))[1], (theta,), (w,))[1]
    assert norm(m.project_horizontal(theta, third) - differences) > 0.1


@pytest.mark.parametrize("d", [4, extended(170)])
def test_hessian_extremes_match_the_dense_hessian(d, rng):
    f, theta = example(rng, d, [1, 0.6])
    N = oracle.horizontal(theta)
    values = np.linalg.eigvalsh(N.T @ jax.hessian(f)(theta).reshape(2 * d, 2 * d) @ N)
    close(m.hessian_extremes(f, theta), values[[0, -1]], 1e-8)
    close(m.gradient(f, theta), jax.grad(f)(theta), atol=1e-10)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
def test_lower_is_within_a_percent_of_brute_force_and_below_upper(seed):
    rng = np.random.default_rng(seed)
    f, theta = example(rng, 3, [1, 0.4])
    E = oracle.horizontal(theta).T.reshape(-1, 3, 2)
    T = np.reshape([[m.hessian_derivative(f, theta, w, v) for v in E] for w in E], (5, 5, 6))
    w = rng.normal(size=(60_000, 5))
    brute = norm(np.tensordot(w / norm(w, axis=1, keepdims=True), T, 1), 2, axis=(1, 2)).max()
    K = m.hessian_lipschitz(f, theta)
    assert brute <= K.lower * (1 + 1e-6) <= 1.01 * brute and K.lower <= K.upper and K.upper_is == "proved"

    ball = m.hessian_lipschitz(f, theta, 0.2)
    assert K.lower < ball.lower <= ball.upper and ball.upper_is == "searched"
    assert m.distance(ball.point, theta) <= 0.2 + 1e-12
    close(norm(m.hessian_derivative(f, ball.point, ball.w, ball.v)), ball.lower, 1e-6)
    assert np.isinf(m.hessian_lipschitz(f, theta, 0.5).upper)


@pytest.mark.parametrize("singular_values", [[2, 1.3, 0.7], [1, 1, 1], [1.5]])
def test_the_supremum_of_lemma_17(singular_values, rng):
    expected = 1 / norm(singular_values[-2:]) if len(singular_values) > 1 else 0
    close(m.projection_lipschitz(oracle.factor(rng, 4, singular_values)), expected, 1e-6)


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_a_large_constant_needs_no_tensor():
    script = """
import jax, jax.numpy as jnp, numpy as np, jlrs
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
theta = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 5)))[0] * [3, 2, 2, 1, 1]
K = jlrs.manifold.hessian_lipschitz(lambda U: jnp.sum((U.T @ U) ** 2) / 2 - jnp.sum((theta.T @ U) ** 2), theta)
print(K.lower, K.upper, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    lower, upper, kilobytes = map(float, subprocess.check_output([sys.executable, "-c", script]).split())
    close(lower, 12 * 3, 1e-3)  # along the top singular pair the function is t^4 / 2
    assert lower < upper and kilobytes < 2e6


def test_certificates(rng):
    theta, X, A, _ = oracle.example(rng)
    z = oracle.measure(A, theta @ theta.T)
    exact, y = jlrs.fit(X, z, 2).certify(), oracle.outcomes("gaussian", rng, z)
    assert exact.locally_optimal and exact.globally_optimal
    J = oracle.jacobian(A, theta) @ oracle.horizontal(theta)
    close(exact.smallest_eigenvalue, np.linalg.eigvalsh(J.T @ J)[0])

    rough = jlrs.fit(X, y, 2, solver=jlrs.solvers.AGD(), tol=1e-7)
    noisy, best = rough.certify(), oracle.minimiser(A, y, "gaussian", theta)
    assert 1e-9 < m.distance(rough.factor, best) <= noisy.distance < 1e-5
    assert not noisy.globally_optimal and "not certified" in repr(noisy)
    assert jlrs.fit(X, y, 2, ridge=60.0).certify().globally_optimal
    unknown = jlrs.fit(X, 1.0 * (z + rng.logistic(size=700) > 0), 2, loss=oracle.own_logistic).certify()
    assert not unknown.locally_optimal and not unknown.globally_optimal


@pytest.mark.parametrize(("name", "rank"), [("psd", 3), ("rectangular", 3), ("indefinite", (2, 1))])
def test_the_vertical_part_is_least_squares_on_the_gauge(name, rank, rng):
    structure = structure_named(name, (6, 6), rank)
    (theta, V), kept = rng.normal(size=(2, structure.height, 3)), np.arange(structure.height)[:, None] > 0
    gauge = np.asarray(structure.gauge(theta)[0])
    amounts = np.linalg.lstsq((gauge * kept).reshape(len(gauge), -1).T, V.ravel())[0]
    found = structure.vertical(theta, theta * kept, V)
    np.testing.assert_allclose(found, np.tensordot(amounts, gauge, 1), atol=1e-10)


def test_a_phase_is_no_distance(rng):
    x = rng.normal(size=(4, 1)) + 1j * rng.normal(size=(4, 1))
    assert abs(jlrs.manifold.distance(x, 1j * x)) < 1e-7 and not np.iscomplexobj(
        jlrs.manifold.distance(x, 1j * x)
    )
