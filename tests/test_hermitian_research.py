"""Geometry, derivatives, plans, studies and files for complex matrices."""

import complex_oracle as oracle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from complex_oracle import normal, several
from grids import extended
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import polar

import jlrs
from jlrs import manifold

close = np.testing.assert_allclose
STRINGS = oracle.pauli_strings(2)[1:] * 4
PAULI = jlrs.Pauli(STRINGS)


def inner(a, b):
    return np.vdot(a, b).real


@given(st.integers(0, 2**32))
def test_alignment_projection_and_coordinates_respect_the_unitary_group(seed):
    rng = np.random.default_rng(seed)
    (theta, V, Z), Q = normal(rng, 3, 5, 2), np.linalg.qr(normal(rng, 2, 2))[0]
    close(manifold.align(V, theta), V @ polar(V.conj().T @ theta)[0], atol=1e-10)
    assert (
        manifold.distance(theta, theta @ Q) < 1e-12 and manifold.distance(theta.real, 1j * theta.real) < 1e-12
    )
    H, basis = np.asarray(manifold.project_horizontal(theta, Z)), np.asarray(manifold.horizontal_basis(theta))
    close(theta.conj().T @ H, H.conj().T @ theta, atol=1e-10)
    assert abs(inner(H, Z - H)) < 1e-10 and basis.shape == (2 * 10 - 4, 5, 2)
    coordinates = manifold.coordinates(theta, Z)
    close(coordinates, [inner(each, Z) for each in basis], atol=1e-10)
    close(manifold.from_coordinates(theta, coordinates), H, atol=1e-10)


@pytest.mark.extended
def test_derivatives_on_the_quotient_match_differences_and_bound_the_lipschitz_constant(rng):
    f, theta = jlrs.objective(PAULI, rng.normal(size=60), structure="hermitian"), normal(rng, 4, 2)
    w, v, u = (np.asarray(manifold.project_horizontal(theta, Z)) for Z in normal(rng, 3, 4, 2))

    def rate(function, step=1e-4):
        return (function(step) - function(-step)) / (2 * step)

    def transported_hessian(t):
        moved = [manifold.transport(theta, t * w, each, 8) for each in (u, v)]
        return inner(moved[0], manifold.hessian(f, theta + t * w, moved[1]))

    close(inner(manifold.gradient(f, theta), w), rate(lambda t: f(theta + t * w)), 1e-6)
    close(inner(u, manifold.hessian_derivative(f, theta, w, v)), rate(transported_hessian), 1e-6)
    other = normal(rng, 4, 2)
    gradient = np.conj(jax.grad(lambda at: jnp.vdot(u, manifold.align(at, theta)).real)(other))
    close(inner(gradient, w), rate(lambda t: inner(u, manifold.align(other + t * w, theta))), 1e-6)

    basis = np.asarray(manifold.horizontal_basis(theta))
    values = np.linalg.eigvalsh([[inner(a, manifold.hessian(f, theta, b)) for a in basis] for b in basis])
    close(manifold.hessian_extremes(f, theta), values[[0, -1]], 1e-8)
    bounds = manifold.hessian_lipschitz(f, theta)
    close(np.linalg.norm(manifold.hessian_derivative(f, theta, bounds.w, bounds.v)), bounds.lower, 1e-4)
    tried = (
        np.linalg.norm(manifold.hessian_derivative(f, theta, w, v)) / np.linalg.norm(w) / np.linalg.norm(v)
    )
    assert tried <= bounds.lower <= bounds.upper < 4 * bounds.lower


@pytest.mark.extended
def test_derivatives_through_a_fit_match_differences(rng):
    theta, A = oracle.state(rng, 3, [0.7, 0.3]), normal(rng, 40, 3, 3)
    y, dA, dy = (
        oracle.measure(A, theta @ theta.conj().T) + 0.05 * rng.normal(size=40),
        normal(rng, 40, 3, 3),
        rng.normal(size=40),
    )

    def results(t):
        fit = jlrs.fit(jlrs.Dense(A + t * dA), y + t * dy, 2, structure="hermitian", trace=1.0)
        found = fit.interval(lambda M: M[0, :2], method="wald")
        values = jnp.concatenate([fit.factor.ravel(), fit.matrix().ravel(), found.upper])
        return jnp.append(values.real, values.imag)

    close(jax.jacrev(results)(0.0), (results(1e-5) - results(-1e-5)) / 2e-5, atol=1e-6)


def information_of(z, theta):
    """The Gram matrix of the measurements' changes along the horizontal basis."""
    J = np.array(
        [z(E @ theta.conj().T + theta @ E.conj().T) for E in np.asarray(manifold.horizontal_basis(theta))]
    )
    return (J @ J.conj().T).real / J.shape[1]


def test_plans_match_the_information_of_every_design(rng):
    theta, many = oracle.state(rng, 4, [0.7, 0.3]), 200_000
    A, a = normal(rng, many, 4, 4), normal(rng, many, 4) / 2**0.5
    for design, z, tolerance in [
        ("pauli", lambda M: oracle.measure(oracle.pauli_matrices(STRINGS), M), 1e-12),
        ("entries", np.ravel, 1e-12),
        ("gaussian", lambda M: oracle.measure(A, M), 0.04),  # 4 standard errors of the largest
        ("rank_one", lambda M: np.einsum("ni,ij,nj->n", a.conj(), M, a), 0.04),
    ]:
        close(jlrs.plan(theta, design).information, information_of(z, theta), atol=tolerance)


@pytest.mark.extended
def test_a_plan_gives_the_errors_of_a_fit_at_the_truth(rng):
    theta, target = oracle.state(rng, 4, [0.7, 0.3]), lambda M: M[0, :2]
    y, loss = PAULI.apply(theta, theta.conj()), jlrs.losses.Gaussian(noise=0.02)
    found = jlrs.fit(PAULI, y, 2, loss=loss, structure="hermitian", trace=1.0).interval(target, method="wald")
    plan = jlrs.plan(theta, PAULI, loss=loss, trace=1.0)
    close(plan.stderr(target), found.stderr, 1e-7)
    widths = np.maximum((found.upper - found.lower).real, (found.upper - found.lower).imag)
    close(plan.sample_size(target, widths / 10), 6000, atol=1)


@pytest.mark.extended
def test_a_study_covers_a_fidelity_and_the_purity_and_resumes(rng, tmp_path, optimised):
    theta, psi = oracle.state(rng, 8, [0.7, 0.3]), oracle.state(rng, 8, [1.0])[:, 0]
    psi = (psi + theta[:, 0]) / np.linalg.norm(psi + theta[:, 0])
    settings = {"noise": 0.03, "trace": 1.0, "replicates": 2000, "key": 0, "out": tmp_path / "study"}
    targets = lambda M: jnp.stack([psi.conj() @ M @ psi, jnp.trace(M @ M), M[0, 1]])  # noqa: E731
    X = jlrs.Pauli(oracle.pauli_strings(3)[1:] * 4)
    study = jlrs.simulate(theta, X, targets=targets, **settings)
    close(study.coverage(), [0.95, 1, 0.95, 1, 0.95, 0.95], atol=0.02)  # 4 standard errors
    assert study.to_frame().part.tolist() == ["real", "imaginary"] * 3
    assert abs(study.ellipsoid_coverage() - 0.95) < 0.02
    close(jlrs.simulate(theta, X, targets=targets, **settings).estimates, study.estimates)
    with pytest.raises(ValueError, match="trace"):
        jlrs.simulate(theta, X, targets=targets, **settings | {"trace": None})


@pytest.mark.extended
def test_a_study_of_complex64_entries_has_each_free_part_as_a_target(rng):
    theta = oracle.state(rng, 3, [1.0]).astype(np.complex64)
    study = jlrs.simulate(theta, "entries", n=100, noise=0.05, replicates=400, key=0)
    frame, M = study.to_frame(), theta @ theta.conj().T
    close(
        frame.truth,
        np.where(frame.part == "real", M.real[frame.row, frame.col], M.imag[frame.row, frame.col]),
        atol=1e-6,
    )
    assert len(frame) == 9 and study.estimates.dtype == np.float32
    close([*study.coverage(), study.ellipsoid_coverage()], 0.95, atol=0.044)  # 4 standard errors


@pytest.mark.parametrize("kind", ["pauli", "entries", extended("counts")])
def test_a_saved_fit_is_the_same(kind, rng, tmp_path):
    theta, (rows, cols) = oracle.state(rng, 4, [0.7, 0.3]), rng.integers(0, 4, (2, 60))
    X, options = {
        "pauli": (PAULI, {"trace": 1.0}),
        "entries": (jlrs.Entries(rows, cols, (4, 4)), {"offset": np.zeros(60)}),
        "counts": (jlrs.RankOne(10 * normal(rng, 48, 4)), {"loss": jlrs.losses.Poisson(link="identity")}),
    }[kind]
    z = X.apply(theta, theta.conj())
    fit = jlrs.fit(
        X,
        rng.poisson(z) if kind == "counts" else z + 0.02 * rng.normal(size=60),
        2,
        structure="hermitian",
        **options,
    )
    fit.save(tmp_path / "fit")
    loaded = jlrs.load(tmp_path / "fit")
    assert loaded.summary() == fit.summary()
    close(loaded.predict(), fit.predict(), atol=1e-12)
    close(
        loaded.interval(several, method="wald").upper, fit.interval(several, method="wald").upper, atol=1e-12
    )
    close(jlrs.load(tmp_path / "fit", X=X).factor, fit.factor)
