"""The statements of Zhou, Cao and Gu, on noiseless least squares with a given design and on counterexamples."""

import warnings
from collections.abc import Iterator
from typing import SupportsFloat, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.linalg import norm

from jlrs import manifold
from jlrs._api.minimize import minimize
from jlrs._data.checks import FitWarning
from jlrs._jax.types import Scalar
from jlrs.solvers import AFGD, FGD, Solver, project_aligned
from jlrs.theory._claim import Claim
from jlrs.theory._instance import HostFactor, Instance

_C = 1 / 84000
_SAMPLES = 300
_ITERATES = 200

_Matrix: TypeAlias = Float[np.ndarray, "d d"]


def _loss(Q: Float[Array, "d*d d*d"], target: Float[Array, "d d"], M: Float[Array, "d d"]) -> Scalar:
    error = (M - target).ravel()
    return error @ Q @ error / 2


class _Quadratic:
    """Half a quadratic form in `U U' - target`, with a minimiser `best` and constants mu and L."""

    def __init__(
        self, best: HostFactor, target: _Matrix, Q: Float[np.ndarray, "d*d d*d"], mu: float, L: float
    ) -> None:
        self.best, self.target, self.Q, self.mu, self.L = best, target, Q, mu, L
        self.top, self.low = np.linalg.svd(best, compute_uv=False)[[0, -1]]
        self.pull, self.nu = norm(self.outer(best), 2), max(0, -np.linalg.eigvalsh(self.outer(best))[0])
        self.modulus = mu * self.low**6 / (200 * self.top**4)
        self.loss = jax.tree_util.Partial(_loss, Q, target)

    def value(self, U: HostFactor) -> float:
        return self.loss(U @ U.T)

    def outer(self, U: HostFactor) -> _Matrix:
        return (self.Q @ (U @ U.T - self.target).ravel()).reshape(self.target.shape)

    def gradient(self, U: HostFactor) -> HostFactor:
        return 2 * self.outer(U) @ U

    def bregman(self, U: HostFactor, V: HostFactor) -> float:
        return self.value(U) - self.value(V) - np.sum(self.gradient(V) * (U - V))

    def pairs(self, radius: float) -> list[tuple[HostFactor, HostFactor]]:
        """Random pairs within the radius of the minimiser, aligned with a third such point."""
        rng, pairs = np.random.default_rng(0), []
        for steps in rng.normal(size=(_SAMPLES, 3, *self.best.shape)):
            U, V, U0 = (self.best + radius * rng.uniform(0.5, 1) * step / norm(step) for step in steps)
            pairs.append((_align(U, U0), _align(V, U0)))
        return pairs

    def descend(self, solver: Solver, start: HostFactor, steps: int) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            run = minimize(self.loss, start, solver=solver, max_steps=steps, tol=0, history=True)
        assert run.history is not None
        return np.asarray(run.history.objective)


def _align(V: HostFactor, U: HostFactor) -> HostFactor:
    return np.asarray(manifold.align(V, U))


def _distance(U: HostFactor, V: HostFactor) -> np.floating:
    return norm(_align(U, V) - V)


def _curvature_claims(q: _Quadratic, case: str, along: HostFactor | None = None) -> Iterator[Claim]:
    """The claims that need the loss's gradient at the minimiser to be semidefinite, and do not say so."""

    def pairs(radius: float) -> list[tuple[HostFactor, HostFactor]]:
        return q.pairs(radius) if along is None else [(q.best + radius / 2 * along, q.best)]

    tight = pairs(q.mu * q.low**7 / (4200 * q.L * q.top**6 + 1000 * q.top**4 * q.pull) + 1e-12)
    least = min(q.bregman(U, V) / norm(U - V) ** 2 for U, V in tight)
    yield Claim(
        "Lemma A.1", "half the convexity", least, ">=", q.modulus / 2, 0.9 * (q.mu * q.low**2 - q.nu), case
    )
    near, factor = pairs(q.low**3 / (500 * q.top**2)), (21 * q.L * q.top**2 + 5 * q.pull) / q.low

    def allowance(U: HostFactor, V: HostFactor) -> np.floating:
        return factor * _distance(V, q.best) * norm(U - V) ** 2

    def second(U: HostFactor, V: HostFactor) -> np.floating:
        return abs(np.sum(2 * q.outer(V) * ((U - V) @ (U - V).T)))

    least = min((q.bregman(U, V) + allowance(U, V)) / (norm(V, -2) * _distance(U, V)) ** 2 for U, V in near)
    yield Claim(
        "Lemma B.2", "growth / (sigma D)^2", least, ">=", 0.4 * q.mu, 0.4 * q.mu - q.nu / q.low**2, case
    )
    least = min((q.value(U) - q.value(q.best)) / _distance(U, q.best) ** 2 for U, _ in near)
    yield Claim(
        "Lemma B.5", "gap / D^2", least, ">=", 0.4 * q.mu * q.low**2, 0.4 * q.mu * q.low**2 - q.nu, case
    )
    excess = max((second(U, V) - allowance(U, V)) / norm(U - V) ** 2 for U, V in near)
    yield Claim("Lemma C.3", "excess / |U - V|^2", excess, "<=", 0, case=case)
    excess = max(second(U, V) / norm(U - V) ** 2 - 2.08 * norm(q.gradient(V), 2) / q.low for U, V in near)
    yield Claim("Lemma D.1", "excess / |U - V|^2", excess, "<=", 0, case=case)


def on_problem(p: Instance) -> Iterator[Claim]:
    """Each measured value is the worst over random points within the lemma's radius."""
    table = p.S.reshape(p.n, -1) / 2
    q = _Quadratic(p.theta, p.theta @ p.theta.T, table.T @ table / p.n, *p.design_spectrum)
    for claim in (
        *_curvature_claims(q, ""),
        *_local_claims(q),
        *_iterate_claims(q, "", np.tensordot(np.random.default_rng(0).normal(size=len(p.basis)), p.basis, 1)),
        _theorem(q, np.linalg.eigvalsh(p.J.T @ p.J / p.n)),
    ):
        convex = bool(q.mu > 1e-10 * q.L)
        yield claim._replace(case="this design, no noise", applies=convex, repair_applies=convex)


def _local_claims(q: _Quadratic) -> Iterator[Claim]:
    pairs, best, smooth = q.pairs(0.1 * q.low**2 / q.top), q.best, q.L * q.top**2
    change = max(max(abs(norm(U, 2) / q.top - 1), abs(norm(U, -2) / q.low - 1)) for U, _ in pairs)
    yield Claim("Lemma A.4", "change of singular values", change, "<=", 0.1)
    yield Claim(
        "Lemma A.4, (A.3)",
        "change of sigma(U'V)",
        max(abs(norm(U.T @ V, -2) / q.low**2 - 1) for U, V in pairs),
        "<=",
        0.3,
        0.21,
    )
    yield Claim(
        "Lemma B.1",
        "|U - V| / D",
        max(norm(U - V) / _distance(U, V) for U, V in pairs),
        "<=",
        5 * (q.top / q.low) ** 2,
    )
    yield Claim(
        "Lemma B.3",
        "distance from Omega",
        max(norm(project_aligned(_align(U, V), V) - _align(U, V)) for U, V in pairs),
        "==",
        0,
    )
    gamma, eta = _C * q.mu * q.low**6 / q.top**4, 1 / (12 * smooth)
    yield Claim("Lemma B.4", "gamma", gamma, "<=", q.modulus)
    stepped = [(V, V - eta * q.gradient(V)) for _, V in pairs]
    least = min((q.value(V) - q.value(W)) / (eta * norm(q.gradient(V)) ** 2) for V, W in stepped)
    yield Claim("Lemma B.6", "decrease / (eta |g|^2)", least, ">=", 0.5)
    yield Claim(
        "Lemma B.6",
        "growth of the distance",
        max(_distance(W, best) / _distance(V, best) for V, W in stepped),
        "<=",
        2,
    )
    yield Claim(
        "Lemma B.7",
        "gap / (L s^2 D^2)",
        max(q.value(U) / _distance(U, best) ** 2 for U, _ in pairs) / smooth,
        "<=",
        3,
        2.205,
    )
    yield Claim(
        "Lemma B.8",
        "|g| / (L s^2 D)",
        max(norm(q.gradient(U)) / _distance(U, best) for U, _ in pairs) / smooth,
        "<=",
        10,
        4.62,
    )
    squares, identity = [(best.T @ U, best.T @ V) for U, V in pairs], np.eye(best.shape[1])
    most = max(
        norm(_align(identity, A) - _align(identity, B)) * norm(A, -2) / norm(A - B) for A, B in squares
    )
    yield Claim("Lemma C.1", "change of the polar factor", most, "<=", 2)
    least = min((norm(U @ U.T - V @ V.T) / (norm(V, -2) * _distance(U, V))) ** 2 for U, V in pairs)
    yield Claim("Lemma C.2", "|dM|^2 / (sigma D)^2", least, ">=", 0.8, 2 * (2**0.5 - 1))
    most = max(
        2
        * q.bregman(U, V)
        / norm(U - V) ** 2
        / (2 * norm(q.outer(V), 2) + q.L * (norm(U, 2) + norm(V, 2)) ** 2)
        for U, V in pairs
    )
    yield Claim("Lemma C.4", "smoothness / its bound", most, "<=", 1)


def _theorem(q: _Quadratic, spectrum: np.ndarray) -> Claim:
    """Theorem 4.2 with the Hessian's own eigenvalues as parameters: the paper's would need millions of steps."""
    eta, gamma, start = 1 / spectrum[-1], max(spectrum[0], 1e-12), q.pairs(1e-3 * q.low)[0][0]
    gaps = q.descend(AFGD(eta, gamma), start, 15)
    bounds = (gaps[0] + gamma / 2 * _distance(start, q.best) ** 2) * (1 - np.sqrt(eta * gamma)) ** np.arange(
        len(gaps)
    )
    return Claim("Theorem 4.2", "gap / its bound", np.max(gaps / bounds), "<=", 1)


def _iterate_claims(
    q: _Quadratic, case: str, along: HostFactor, repair: float | None = None
) -> Iterator[Claim]:
    """Lemmas A.2 and B.9 over the first steps of Algorithm 1, with exact projections and the printed parameters.

    The iterates are held as differences from the minimiser, which their rounding would otherwise hide. So close to
    the start, Omega is its horizontal space. `repair` is another gamma.
    """
    smooth, pull = q.L * q.top**2 + q.pull, q.outer(q.best)
    radius, eta = max(_C * q.mu * q.low**7 / (smooth * q.top**4), 1e-30), _C / smooth
    printed = max(_C * q.mu * q.low**6 / q.top**4, 1e-30)
    # As far out as Lemma B.4 allows.
    start = radius * (printed / (2 * q.pull + 8 * q.L * q.top**2)) ** 0.5 * along / norm(along)
    basis = np.asarray(manifold.horizontal_basis(q.best + start))

    def confined(step: HostFactor) -> HostFactor:
        return np.tensordot(np.tensordot(basis, step), basis, 1)

    def gap_and_gradient(D: HostFactor) -> tuple[float, HostFactor]:
        change = D @ q.best.T + q.best @ D.T + D @ D.T
        image = (q.Q @ change.ravel()).reshape(change.shape)
        return np.sum(pull @ D * D) + np.sum(image * change) / 2, 2 * (pull @ D + image @ (q.best + D))

    def steps(gamma: float) -> Iterator[tuple[SupportsFloat, ...]]:
        alpha, X, V = (eta * gamma) ** 0.5, start, start
        for _ in range(_ITERATES):
            Y, before = (alpha * V + X) / (1 + alpha), gap_and_gradient(X)[0] + gamma / 2 * norm(V) ** 2
            g = gap_and_gradient(Y)[1]
            free = (1 - alpha) * V + alpha * Y - alpha / gamma * g
            bound = gamma / 2 * ((1 - alpha) * norm(V) ** 2 + alpha * norm(Y) ** 2) + eta / 2 * norm(g) ** 2
            bound -= alpha * np.sum(g * (Y + (1 - alpha) * (V - Y)))
            X, V = start + confined(Y - eta * g - start), start + confined(free - start)
            fall = 1 - (gap_and_gradient(X)[0] + gamma / 2 * norm(V) ** 2) / before
            yield norm(Y), norm(V), norm(X), fall / alpha, gamma / 2 * norm(free) ** 2 / bound

    *distances, falls, ratios = np.transpose(list(steps(printed)))
    for number, (name, most, found) in enumerate(zip("YVX", (1.1, 1, 1), distances, strict=True), 1):
        yield Claim(
            f"Lemma A.2.{number}", f"D({name}, U*) / C_R", found.max() / radius, "<=", most, case=case
        )
    again = None if repair is None else min(float(step[3]) for step in steps(repair))
    yield Claim(
        "Lemma A.2.4", "fall of Phi / alpha", falls.min(), ">=", 1, None if repair is None else 1, case, again
    )
    yield Claim("Lemma B.9", "left side / right side", ratios.max(), "<=", 1, case=case)


def _flat_example(b: float) -> _Quadratic:
    """E(b): the distance from diag(1, b) at rank 1."""
    return _Quadratic(np.array([[1.0], [0.0]]), np.diag([1, b]), np.eye(4), 1.0, 1.0)


def _gap_over_bound(curvature: float, eta: float, gamma: float, steps: int) -> float:
    """AFGD along one eigenvector of the Hessian, where its steps are a linear map of (X, V)."""
    alpha = (eta * gamma) ** 0.5
    Y = np.array([1, alpha]) / (1 + alpha)
    step = np.array([(1 - eta * curvature) * Y, [0, 1 - alpha] + alpha * (1 - curvature / gamma) * Y])
    X = np.linalg.matrix_power(step, steps)[0].sum()
    return float(curvature * X**2 / ((curvature + gamma) * (1 - alpha) ** steps))


def counterexamples() -> Iterator[Claim]:
    across = np.array([[0.0], [1.0]])
    yield from _curvature_claims(_flat_example(0.999), "E(0.999)", across)
    yield from (
        claim for claim in _curvature_claims(_flat_example(0.9), "E(0.9)", across) if "B." in claim.statement
    )
    q = _flat_example(1 - 1e-6)
    curvature = float(manifold.hessian_extremes(lambda U: q.loss(U @ U.T), q.best)[0])
    printed, repaired = (
        _gap_over_bound(curvature, _C / (1 + q.pull), gamma, 600_000) for gamma in (_C, curvature)
    )
    yield Claim("Theorem 4.2", "gap / its bound", printed, "<=", 1, 1, "E(1 - 1e-6)", repaired)
    yield from _iterate_claims(q, "E(1 - 1e-6)", across, curvature / 2)  # a modulus round U* too

    indefinite = np.diag([1.0, -1.0])
    A, D, Bt = np.linalg.svd(indefinite)
    by_svd, by_eigh = A * np.maximum(D, 0) @ Bt, project_aligned(indefinite, np.eye(2), steps=1)
    least = [np.linalg.eigvalsh(result)[0] for result in (by_svd, by_eigh)]
    yield Claim("Lemma A.3", "least eigenvalue", least[0], ">=", 0, 0, "diag(1, -1)", least[1])
    U0, kappa, T = np.diag([2.0, 1.0]), 2, 10
    error, rate = norm(project_aligned(U0, U0, steps=T) - U0), (1 - 1 / kappa) ** T
    bounds = 2 * kappa * rate * norm(U0), (2 * rate) ** 0.5 * norm(U0)
    yield Claim("Theorem 4.6, (A.6), (A.7)", "error of ACCPROJ", error, "<=", *bounds, "diag(2, 1), T = 10")

    best = np.eye(3, 2) * [5, 1]
    q = _Quadratic(best, best @ best.T, np.eye(9), 1.0, 1.0)
    gamma, most = map(float, manifold.hessian_extremes(lambda U: q.loss(U @ U.T), best))
    runs = [q.descend(solver, q.pairs(1e-2)[0][0], 100) for solver in (AFGD(1 / most, gamma), FGD(1 / most))]
    fast, slow = (np.log(run[50] / run[100]) for run in runs)
    yield Claim(
        "Slope ratio", "AFGD / FGD", fast / slow, "~", (q.L / q.mu) ** 0.5, (most / gamma) ** 0.5, "kappa = 5"
    )
