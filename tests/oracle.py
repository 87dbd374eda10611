"""Independent NumPy versions of the model, from its closed forms."""

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize
from scipy.special import expit

import jlrs

# The loss and its first three derivatives.
LOSSES = {
    "gaussian": lambda z, y: ((z - y) ** 2 / 2, z - y, np.ones_like(z), np.zeros_like(z)),
    "logistic": lambda z, y: (
        np.logaddexp(0, z) - y * z,
        expit(z) - y,
        expit(z) * expit(-z),
        expit(z) * expit(-z) * (1 - 2 * expit(z)),
    ),
    "poisson": lambda z, y: (np.exp(z) - y * z, np.exp(z) - y, np.exp(z), np.exp(z)),
}
KINDS = ("dense", "entries", "sparse", "rank_one")


def design(kind, rng, n, shape):
    """Measurements, and the same as explicit matrices. "sparse" is entries too few to run as a mask."""
    if kind == "dense":
        A = rng.normal(size=(n, *shape)) / 2
        return jlrs.Dense(A), A
    if kind == "rank_one":
        a, b = rng.normal(size=(n, shape[0])) / 1.5, rng.normal(size=(n, shape[1])) / 1.5
        return jlrs.RankOne(a, b), a[:, :, None] * b[:, None, :]
    rows, cols = rng.integers(0, shape[0], n), rng.integers(0, shape[1], n)
    assert (4 * n < shape[0] * shape[1]) == (kind == "sparse")
    A = np.zeros((n, *shape), np.float32)
    A[np.arange(n), rows, cols] = 1
    return jlrs.Entries(rows, cols, shape), A


def factor(rng, d, singular_values):
    return np.linalg.qr(rng.normal(size=(d, len(singular_values))))[0] * singular_values


def measure(A, M):
    return np.einsum("nij,ij->n", A, M)


def outcomes(loss, rng, z, noise=0.3):
    if loss == "gaussian":
        return z + noise * rng.normal(size=len(z))
    return (
        (rng.random(len(z)) < expit(z)).astype(float) if loss == "logistic" else rng.poisson(np.exp(z)) * 1.0
    )


def jacobian(A, theta):
    return (np.einsum("nij,jk->nik", A, theta) + np.einsum("nji,jk->nik", A, theta)).reshape(len(A), -1)


def horizontal(theta):
    """An orthonormal basis, one flattened direction a column, of {Z: theta'Z symmetric}."""
    d, k = theta.shape
    units = np.eye(d * k).reshape(-1, d, k)
    return scipy.linalg.null_space(np.array([(theta.T @ Z - Z.T @ theta).ravel() for Z in units]).T)


def minimiser(A, y, loss, start, ridge=0.0, weights=1.0, offset=0.0):
    """BFGS, polished by Fisher scoring."""

    def parts(x):
        theta = x.reshape(start.shape)
        value, slope, curvature, _ = LOSSES[loss](measure(A, theta @ theta.T) + offset, y)
        J = jacobian(A, theta)
        return (
            np.sum(weights * value) + ridge / 2 * x @ x,
            J.T @ (weights * slope) + ridge * x,
            J,
            weights * curvature,
        )

    x = scipy.optimize.minimize(lambda x: parts(x)[:2], start.ravel(), jac=True, method="L-BFGS-B").x
    for _ in range(200):
        _, gradient, J, w = parts(x)
        step = np.linalg.pinv(J.T * w @ J + ridge * np.eye(len(x)), 1e-10, hermitian=True) @ gradient
        x = x - step
        if np.linalg.norm(step) < 1e-10:
            return x.reshape(start.shape)
    raise AssertionError("the oracle did not converge")


def covariance(A, y, loss, theta, ridge=0.0, weights=1.0, offset=0.0):
    """The covariance of the flattened factor, from the information on the horizontal space."""
    E, z = horizontal(theta), measure(A, theta @ theta.T) + offset
    J = jacobian(A, theta) @ E
    dispersion = np.sum(weights * (z - y) ** 2) / (len(y) - E.shape[1]) if loss == "gaussian" else 1
    information = J.T * (weights * LOSSES[loss](z, y)[2]) @ J + ridge * np.eye(E.shape[1])
    return dispersion * E @ np.linalg.inv(information) @ E.T


def stderr(C, theta, V):
    """Standard errors of the linear forms <C_i, M>."""
    G = jacobian(C, theta)
    return np.sqrt(np.einsum("ip,pq,iq->i", G, V, G))


def band(p, count, sigmas=4):
    """The Monte Carlo tolerance of a frequency."""
    return sigmas * np.sqrt(p * (1 - p) / count)


def example(rng, loss="gaussian", kind="dense", values=(1.5, 1.1), n=700, noise=0.3):
    """The truth, X, its matrices and y. Tests share their compiled programs by keeping to this size."""
    theta = factor(rng, 4, list(values))
    X, A = design(kind, rng, n, (4, 4))
    return theta, X, A, outcomes(loss, rng, measure(A, theta @ theta.T), noise)


def own_logistic(z, y):
    return jnp.logaddexp(0, z) - y * z
