"""Bastani's statements, on a given problem and on counterexamples."""

from collections.abc import Iterator
from typing import SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Float
from numpy.linalg import norm

from jlrs import manifold
from jlrs._api.fitting import fit
from jlrs._jax.types import Factor, Scalar
from jlrs._measurements import Dense
from jlrs.theory._claim import Claim
from jlrs.theory._constants import (
    Constants,
    curvature_noise,
    measure,
    printed_bounds,
    repaired_bounds,
    theorem7,
)
from jlrs.theory._instance import HostFactor, Instance


def _quotient(p: Instance) -> Iterator[Claim]:
    """The rotations' action, and the horizontal space that it defines."""
    theta, rng = p.theta, np.random.default_rng(0)
    other, U = rng.normal(size=theta.shape), np.linalg.qr(rng.normal(size=(p.k, p.k)))[0]
    moved = norm(theta @ U - theta) - p.sigma[-1] * norm(U - np.eye(p.k))
    yield Claim("Lemma 8, free", "|theta U - theta| - sigma |U - I|", moved, ">=", 0)
    yield Claim("Lemma 8, proper", "|theta U| / |theta|", norm(theta @ U) / norm(theta), "==", 1)

    def change(other: HostFactor, V: np.ndarray) -> float:
        return (np.sum(theta @ U * (other @ V)) - np.sum(theta * other)) / (norm(theta) * norm(other))

    yield Claim(
        "Lemma 8, isometric", "change of a cosine", change(theta, -U), "==", 0, 0, "V = -U", change(other, U)
    )
    # On the quotient, the gradient is that in normal coordinates.
    slopes = jax.grad(lambda c: p.mean_loss(manifold.exp(theta, jnp.tensordot(c, p.basis, 1))))
    norms = norm(slopes(np.zeros(len(p.basis)))), norm(jax.grad(p.mean_loss)(theta))
    yield Claim("Lemma 23", "|gradient|, less its lift's", norms[0] - norms[1], "==", 0)
    units = np.eye(p.k**2).reshape(-1, p.k, p.k)
    image = (theta @ (units - units.transpose(0, 2, 1))).reshape(len(units), -1) / p.sigma[0]
    overlap, size = norm(image @ p.basis.reshape(len(p.basis), -1).T), np.linalg.matrix_rank(image)
    yield Claim("Lemma 25", "overlap with the image of DF", overlap, "==", 0)
    yield Claim("Lemma 25", "dimensions in neither", theta.size - len(p.basis) - size, "==", 0)
    yield Claim("Lemma 25", "dimension of the image", size, "==", p.k * (p.k - 1) // 2)


def _geometry(p: Instance, fitted: HostFactor, H: Float[np.ndarray, "size size"]) -> Iterator[Claim]:
    f, theta, rng = p.mean_loss, p.theta, np.random.default_rng(0)
    Q = np.linalg.qr(rng.normal(size=(p.k, p.k)))[0]
    w, v = np.tensordot(rng.normal(size=(2, len(p.basis))) / len(p.basis) ** 0.5, p.basis, 1)
    rotated = np.tensordot(p.basis @ Q, manifold.log(theta @ Q, fitted @ Q))
    yield Claim(
        "Lemma 5",
        "change of coordinates",
        norm(rotated - np.tensordot(p.basis, manifold.log(theta, fitted))),
        "==",
        0,
    )
    U, _, Vt = np.linalg.svd(theta, full_matrices=False)
    inward = np.outer(U[:, -1], Vt[-1])
    lengths = p.sigma[-1] * np.linspace(0.005, 1.995, 200)
    misses = jax.vmap(lambda t: jnp.linalg.norm(manifold.log(theta, theta - t * inward) + t * inward))(
        lengths
    )
    yield Claim(
        "Lemma 21",
        "length at which log fails",
        np.min(lengths[misses > 1e-6], initial=np.inf),
        ">=",
        p.sigma[-1],
    )
    euclidean = jax.grad(f)(theta)
    yield Claim("Lemma 22", "vertical gradient", norm(manifold.project_vertical(theta, euclidean)), "==", 0)
    least = manifold.hessian_extremes(f, theta)[0]
    yield Claim("Lemma 24", "least eigenvalue, less its lift's", least - np.linalg.eigvalsh(H)[0], "==", 0)

    def vertical_part(at: HostFactor) -> np.floating:
        return norm(
            manifold.project_vertical(at, jax.jvp(jax.grad(f), (jnp.asarray(at),), (jnp.asarray(v),))[1])
        )

    yield Claim("Lemma 26", "vertical part of H[v]", vertical_part(fitted), "==", 0, case="at the estimate")
    remeasured = norm(manifold.project_vertical(theta, manifold.hessian(f, theta, v)))
    yield Claim(
        "Lemma 26, extended",
        "vertical part of H[v]",
        vertical_part(theta),
        "==",
        0,
        0,
        "off a critical point",
        remeasured,
    )

    def carried(t: float) -> Factor:
        there = theta + t * w
        return manifold.transport(
            there, -t * w, manifold.hessian(f, there, manifold.transport(theta, t * w, v))
        )

    step, exact = 1e-5 * p.sigma[-1], manifold.hessian_derivative(f, theta, w, v)
    error = norm((carried(step) - carried(-step)) / (2 * step) - exact) / norm(exact)
    yield Claim("Lemmas 27, 28", "error against differences", error, "==", 0)


def on_problem(p: Instance, delta: float) -> Iterator[Claim]:
    """The probabilistic lemmas may each fail on a share delta / 4 of data sets."""
    f, theta, c = p.mean_loss, p.theta, measure(p)
    printed, repaired = printed_bounds(c, delta), repaired_bounds(c, delta)
    result = fit(p.X, p.y, p.k, loss=p.loss)
    fitted = np.asarray(manifold.align(result.factor, theta))
    error, distance = np.tensordot(p.basis, fitted - theta), norm(fitted - theta)
    g, full = p.slopes[0] @ p.J / p.n, np.asarray(jax.hessian(f)(theta)).reshape(theta.size, -1)
    E = p.basis.reshape(len(p.basis), -1)
    H = E @ full @ E.T
    least = np.linalg.eigvalsh(H)[0]
    K = manifold.hessian_lipschitz(f, theta, min(distance, p.sigma[-1] / 2)).lower
    near = bool(result.converged and distance <= p.sigma[-1] / 2)

    def lemma(number: int, quantity: str, value: SupportsFloat, relation: str = "<=") -> Claim:
        return Claim(f"Lemma {number}", quantity, value, relation, printed[number], repaired.get(number))

    yield Claim(
        "Assumption 2.5",
        "|mean slope| in standard errors",
        abs(c.mu) * p.n**0.5 / max(p.slopes[0].std(), 1e-300),
        "<=",
        scipy.stats.chi2.isf(delta / 4, 1) ** 0.5,
    )
    yield Claim("Assumption 3", "mu_0 lambda_0", c.mu_0 * c.lambda_0, ">=", 1e-12)
    F, C, limit = (
        p.J.T * p.slopes[1] @ p.J,
        p.J.T * p.slopes[0] ** 2 @ p.J,
        scipy.stats.chi2.isf(delta / 4, len(error)),
    )
    sandwich = error @ F @ np.linalg.pinv(C) @ F @ error
    yield Claim(
        "Theorem 6", "squared standardised error", error @ F @ error, "<=", limit, limit, remeasured=sandwich
    )
    versions = [theorem7(c, delta, repaired=flag) for flag in (False, True)]
    met = [bool(p.n >= bounds.sample_size and distance <= bounds.radius) for bounds in versions]
    yield Claim(
        "Theorem 7",
        "distance",
        distance,
        "<=",
        versions[0].error,
        versions[1].error,
        applies=met[0],
        repair_applies=met[1],
    )
    yield Claim("Lemma 9", "|g + H v|", norm(g + H @ error), "<=", K / 2 * distance**2, applies=near)
    yield Claim(
        "Corollary 10",
        "distance",
        distance,
        "<=",
        2 * norm(g) / least,
        applies=near and distance <= least / K,
    )
    yield lemma(11, "|mean of slope X|", norm(np.tensordot(p.slopes[0], p.A, 1)) / p.n)
    yield lemma(12, "|gradient|", norm(g))
    yield lemma(13, "random part of the Hessian", norm(p.J.T * curvature_noise(p) @ p.J / p.n, 2))
    images = p.basis @ theta.T
    images = (images + images.transpose(0, 2, 1)).reshape(len(images), -1)
    yield Claim(
        "Lemma 15, core", "least |dM|^2", np.linalg.eigvalsh(images @ images.T)[0], ">=", 2 * p.sigma[-1] ** 2
    )
    yield lemma(15, "least eigenvalue", least, ">=")
    zeros = np.sum(
        np.abs(np.linalg.eigvalsh(np.reshape(jax.hessian(f)(fitted), full.shape))) < 1e-7 * norm(full, 2)
    )
    yield Claim("Lemma 15, proof", "zero eigenvalues", zeros, "==", p.d - p.k, p.k * (p.k - 1) // 2)
    yield lemma(16, "mean absolute derivative", np.abs(p.slopes).mean(axis=1).max())
    exact = 1 / norm(p.sigma[-2:]) if p.k > 1 else 0
    yield lemma(17, "derivative of the projection", manifold.projection_lipschitz(theta))._replace(
        repaired=exact
    )
    yield lemma(18, "|Hessian|", norm(full, 2))
    third = np.reshape(jax.jacfwd(jax.hessian(f))(theta), (theta.size, -1))
    yield lemma(19, "|third derivative|, unfolded", norm(third, 2))
    yield lemma(20, "K", K)
    yield from _quotient(p)
    yield from _geometry(p, fitted, H)


def _tiny_factor(t: float) -> tuple[Scalar, Constants]:
    """K, and the constants, at t times the identity with X = diag(1, -1) and every residual 1."""
    p = Instance(t * np.eye(2), Dense(np.tile(np.diag([1.0, -1.0]), (10, 1, 1))), -np.ones(10), "gaussian")
    return manifold.hessian_lipschitz(_tiny_loss, p.theta).lower, measure(p)


def _tiny_loss(theta: Factor) -> Scalar:
    return (theta[0] @ theta[0] - theta[1] @ theta[1] + 1) ** 2 / 2


def counterexamples() -> Iterator[Claim]:
    rng = np.random.default_rng(0)
    A, theta = rng.normal(size=(4000, 2, 2)), np.array([[1.0], [0.5]])
    S, skew = A + A.transpose(0, 2, 1), np.array([[0, 1], [-1, 0]]) / 2**0.5
    z = np.tensordot(S, theta @ theta.T)
    y = z + rng.normal(size=len(z))
    squared = measure(Instance(theta, Dense(S), y, lambda z, y: (z - y) ** 2))
    on_skew = np.mean(np.tensordot(S, skew) ** 2)
    yield Claim(
        "Assumption 3.2",
        "mean <X, M>^2",
        on_skew,
        ">=",
        1e-12,
        1e-12,
        "symmetric X, skew M",
        squared.lambda_0,
    )
    halved = measure(Instance(theta, Dense(S), y, "gaussian"))
    ratios = [np.mean(c.information_ratio) for c in (squared, halved)]
    yield Claim(
        "Assumption 4", "score covariance / Hessian", ratios[0], "~", 1, 1, "(z - y)^2, unit noise", ratios[1]
    )

    # With every X all ones and a constant factor, each statistic is a multiple of one normal mean.
    d, delta, case = 12, 0.05, "all-ones X, d = 12"
    c = Constants(d, 1, 100, 1.0, 1.0, sigma_curvature=1.0)
    printed = printed_bounds(c, delta)
    repaired = repaired_bounds(c, delta)
    mean = scipy.stats.norm.isf(delta / 8) / c.n**0.5
    J = norm(2 * np.ones((d, d)) @ np.full(d, d**-0.5))
    for number, size in ((11, norm(np.ones((d, d)))), (12, J), (13, J**2)):
        yield Claim(
            f"Lemma {number}",
            "1 - delta/4 quantile",
            size * mean,
            "<=",
            printed[number],
            repaired[number],
            case,
        )
    yield Claim(
        "Lemma 13, proof", "1 - delta/4 quantile", J**2 * mean, "<=", printed[13] * d**0.5, repaired[13], case
    )

    c, delta = Constants(1, 1, 1, 1.0, 1.0, lambda_0=0.01), 0.001
    sizes = np.ceil([bounds(c, delta)[14] for bounds in (printed_bounds, repaired_bounds)])
    fails = scipy.stats.binom.cdf(np.ceil(sizes * c.lambda_0 / 2) - 1, sizes, c.lambda_0)
    yield Claim(
        "Lemma 14", "failure probability", fails[0], "<=", delta / 4, delta / 4, "d = 1, rare X = 1", fails[1]
    )

    (K, c), case = _tiny_factor(1e-6), "theta = 1e-6 I"
    local = repaired_bounds(c, 0.05)[20]
    yield Claim("Lemma 20", "K", K, "<=", printed_bounds(c, 0.05)[20], local, case)
    yield Claim("Lemma 29", "K at a nearby point", _tiny_factor(0.7e-6)[0], "<=", K, local, case)
