"""A state of 10 qubits and rank 2, from 40,000 noisy Pauli expectations, and SciPy's fit of it."""

import numpy as np
import peers
import scipy.linalg
import scipy.sparse.linalg

QUBITS, COUNT, NOISE = 10, 40_000, 0.005


class Tomography:
    """Half the summed squared residuals, over the real and imaginary parts of a factor that is scaled to trace 1.

    All the strings come from one real Walsh-Hadamard transform, in two matrix products.
    """

    def __init__(self):
        rng, d = np.random.default_rng(0), 2**QUBITS
        letters = rng.integers(0, 4, (COUNT, QUBITS))
        self.strings = ["".join(each) for each in np.array([*"IXZY"])[letters]]
        flips, phases = (((letters >> bit) & 1) @ (1 << np.arange(QUBITS)[::-1]) for bit in (0, 1))
        self.places, self.units = phases * d + flips, 1 - (np.sum(letters == 3, axis=1) & 2)
        self.order = np.arange(d)[:, None] * d + (np.arange(d)[:, None] ^ np.arange(d))
        self.hadamard = scipy.linalg.hadamard(2 ** (QUBITS // 2), float)
        self.truth = np.linalg.qr(rng.normal(size=(d, 2)) + 1j * rng.normal(size=(d, 2)))[0] * np.sqrt(
            [0.7, 0.3]
        )
        self.y = self.measure(self.truth.real, self.truth.imag) + NOISE * rng.normal(size=COUNT)

    def _transform(self, table):
        H = self.hadamard
        return H @ (H @ table.reshape(len(H), -1)).reshape(len(H), len(H), -1)

    def measure(self, A, B):
        mixed = np.hstack([A, B]) @ np.hstack([A + B, B - A]).T
        return self.units * self._transform(mixed.take(self.order)).take(self.places)

    def combine(self, w):
        """The product of the summed measurements with a stacked factor."""
        G = self._transform(np.bincount(self.places, self.units * w, self.order.size)).take(self.order)

        def product(theta):
            A, B = np.split(theta.reshape(2 * len(G), -1), 2)
            (a, b), (c, e) = (
                np.split(each, 2, axis=1) for each in (G @ np.hstack([A + B, B - A]), G.T @ np.hstack([A, B]))
            )
            return np.vstack([a + c - e, b + c + e])

        return product

    def value_and_gradient(self, theta):
        unit = theta / (size := np.linalg.norm(theta))
        residual = self.measure(*np.split(unit, 2)) - self.y
        gradient = self.combine(residual)(unit)
        return residual @ residual / 2, (gradient - np.sum(gradient * unit) * unit) / size

    def start(self):
        product, d = self.combine(self.y), 2**QUBITS

        def multiply(v):
            return [1, 1j] @ product(np.append(v.real, v.imag)).reshape(2, d)

        operator = scipy.sparse.linalg.LinearOperator((d, d), multiply, dtype=complex)
        values, vectors = scipy.sparse.linalg.eigsh(operator, 2, which="LA", tol=1e-2, v0=np.ones(d))
        factor = vectors * np.sqrt(values / values.sum())
        return np.vstack([factor.real, factor.imag])


def error(theta, best):
    """In M, between factors that may be complex or stacked."""

    def real_form(factor):
        A, B = (factor.real, factor.imag) if np.iscomplexobj(factor) else np.split(factor, 2)
        return np.block([[A, -B], [B, A]]) / np.linalg.norm(factor)

    return peers.relative_error(real_form(theta), real_form(best))


def minimiser(problem):
    """L-BFGS until the values run out of digits, then steps that use the gradient alone."""
    theta = peers.lbfgs(problem.value_and_gradient, problem.start())
    for _ in range(40):
        theta /= np.linalg.norm(theta)
        theta -= problem.value_and_gradient(theta)[1] / (8 * COUNT / 2**QUBITS * np.sum(theta**2, axis=0))
    return theta


class _Solved(Exception):
    pass


def scipy_fit(problem, best):
    """L-BFGS, stopped at the first point that is within the accuracy of the minimiser."""

    def watched(theta):
        if error(theta, best) <= peers.ACCURACY:
            raise _Solved(theta)
        return problem.value_and_gradient(theta)

    try:
        return peers.lbfgs(watched, problem.start())
    except _Solved as solved:
        return solved.args[0]
