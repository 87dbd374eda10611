"""Hermitian fits in NumPy and SciPy, over the real and imaginary parts of the factor."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from scipy.optimize import least_squares

LETTERS = {
    "I": np.eye(2),
    "X": np.array([[0, 1], [1, 0]]),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.diag([1, -1]),
}


def normal(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def state(rng, d, weights):
    """The factor of a state with these eigenvalues."""
    return np.linalg.qr(normal(rng, d, len(weights)))[0] * np.sqrt(weights)


def pauli_strings(qubits):
    return ["".join(letters) for letters in itertools.product("IXYZ", repeat=qubits)]


def pauli_matrices(strings):
    return np.array(
        [functools.reduce(np.kron, [LETTERS[letter] for letter in each]) for each in strings], complex
    )


def measure(A, M):
    return np.einsum("nij,ij->n", A.conj(), M).real


def parts(values):
    return np.concatenate([np.ravel(values).real, np.ravel(values).imag])


def jacobian(function, x, step=1e-4):
    """By five-point differences."""
    return np.column_stack(
        [
            (8 * (function(x + e) - function(x - e)) - function(x + 2 * e) + function(x - 2 * e))
            / (12 * step)
            for e in step * np.eye(len(x))
        ]
    )


class Reference:
    """The best of several random starts. `z` maps M to the means; with `counts` they are Poisson's."""

    def __init__(self, z, y, d, k, trace=None, counts=False, starts=4, scale=1.0):
        self.shape, self.trace = (2, d, k), trace

        def residuals(x):
            mean = z(self.matrix(x))
            if not counts:
                return mean - y
            deviance = 2 * (mean - y + y * np.log(np.where(y > 0, y, 1) / mean))
            return np.sign(mean - y) * np.sqrt(np.maximum(deviance, 0))

        exact = {"jac": "3-point", "xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-13, "max_nfev": 300}
        points = scale * np.random.default_rng(0).normal(size=(starts, 2 * d * k))
        best = min((least_squares(residuals, x, **exact) for x in points), key=lambda found: found.cost)
        self.x, self.deviance, self.M = best.x, 2 * best.cost, self.matrix(best.x)
        self.df = len(y) - (2 * d * k - k * k - (trace is not None))
        self.J = (
            jacobian(lambda x: z(self.matrix(x)), self.x) / np.sqrt(z(self.M) if counts else 1)[..., None]
        )
        self.residuals, self.inverse = best.fun, np.linalg.pinv(self.J.T @ self.J, 1e-10)
        self.covariance = self.inverse * (1 if counts else self.deviance / self.df)

    def matrix(self, x):
        real, imaginary = x.reshape(self.shape)
        M = (real + 1j * imaginary) @ (real - 1j * imaginary).T
        return M if self.trace is None else self.trace * M / (x @ x)

    def stderr(self, target, covariance=None):
        G = jacobian(lambda x: parts(target(self.matrix(x))), self.x)
        variances = np.sum(G @ (self.covariance if covariance is None else covariance) * G, axis=1)
        real, imaginary = np.sqrt(np.maximum(variances, 0)).reshape(2, *np.shape(target(self.M)))
        return real + 1j * imaginary


def several(M):
    """The purity, whose imaginary part is zero, and two elements."""
    return jnp.stack([jnp.trace(M @ M), M[0, 1], M[2, 2]])
