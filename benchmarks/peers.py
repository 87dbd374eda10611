"""The fits that jlrs is compared with, on hand-written NumPy derivatives and a spectral start."""

import time

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from scipy.special import expit

ACCURACY = 1e-8


def relative_error(theta, truth):
    """|theta theta' - truth truth'| / |truth truth'|, without forming either and without cancellation."""
    k = truth.shape[1]
    R = np.linalg.qr(np.hstack([truth, np.asarray(theta, float)]), mode="r")
    target = R[:, :k] @ R[:, :k].T
    return np.linalg.norm(target - R[:, k:] @ R[:, k:].T) / np.linalg.norm(target)


class Sensing:
    """Half the mean squared residual of dense measurements."""

    def __init__(self, A, y, k):
        self.table, self.y, self.shape = A.reshape(len(A), -1), y, (A.shape[1], k)

    def measure(self, L, R):
        return self.table @ (L @ R.T).ravel()

    def combine(self, w):
        G = (w @ self.table).reshape(self.shape[0], -1) / len(w)
        return G + G.T

    def start(self):
        values, vectors = np.linalg.eigh(self.combine(self.y) / 2)
        return vectors[:, -self.shape[1] :] * np.sqrt(np.abs(values[-self.shape[1] :]))

    def value_and_gradient(self, theta):
        residual = self.measure(theta, theta) - self.y
        return residual @ residual / (2 * len(residual)), self.combine(residual) @ theta

    def hessian(self, theta):
        G = self.combine(self.measure(theta, theta) - self.y)
        return lambda v: (
            self.combine(self.measure(np.hstack([v, theta]), np.hstack([theta, v]))) @ theta + G @ v
        )


class Completion(Sensing):
    """The same for entries, sorted by row and held as a CSR pattern."""

    def __init__(self, rows, cols, y, d, k):
        order = np.argsort(rows, kind="stable")
        self.rows, self.cols, self.y, self.shape = rows[order], cols[order], y[order], (d, k)
        self.edges = np.searchsorted(self.rows, np.arange(d + 1))

    def measure(self, L, R):
        return np.einsum("nk,nk->n", L.take(self.rows, axis=0), R.take(self.cols, axis=0))

    def combine(self, w):
        d = self.shape[0]
        G = scipy.sparse.csr_array((w / len(w), self.cols, self.edges), shape=(d, d))

        def product(V):
            return G @ V + G.T @ V

        return scipy.sparse.linalg.LinearOperator((d, d), matvec=product, matmat=product, dtype=float)

    def start(self):
        d, k = self.shape
        values, vectors = scipy.sparse.linalg.eigsh(
            self.combine(self.y), k, which="LA", tol=1e-2, v0=np.ones(d)
        )
        return vectors * np.sqrt(np.abs(values) * d * d / 2)


class _Stop(Exception):
    pass


def _until_solved(problem, truth, seconds, minimise):
    """Run a minimiser and stop it at the first point within ACCURACY of the truth: the ideal stopping rule."""
    deadline, near = time.perf_counter() + seconds, (10 * ACCURACY) ** 2 * np.mean(problem.y**2)
    latest = [problem.start()]

    def watched(theta):
        latest[0] = theta
        value, gradient = problem.value_and_gradient(theta)
        if time.perf_counter() > deadline or (value < near and relative_error(theta, truth) <= ACCURACY):
            raise _Stop
        return value, gradient

    try:
        return minimise(watched, latest[0])
    except _Stop:
        return latest[0]


def lbfgs(value_and_gradient, start, gtol=0.0):
    def flat(x):
        value, gradient = value_and_gradient(x.reshape(start.shape))
        return value, gradient.ravel()

    options = {"ftol": 0, "gtol": gtol, "maxiter": 10**6, "maxfun": 10**6}
    return scipy.optimize.minimize(
        flat, start.ravel(), jac=True, method="L-BFGS-B", options=options
    ).x.reshape(start.shape)


def trust_regions(value_and_gradient, hessian, start, gtol=0.0):
    import pymanopt

    manifold, cache = pymanopt.manifolds.PSDFixedRank(*start.shape), {}

    def at(function, theta):  # pymanopt asks for the value, the gradient and each product separately
        if function not in cache or cache[function][0] is not theta:
            cache[function] = theta, function(theta)
        return cache[function][1]

    wrap = pymanopt.function.numpy(manifold)
    problem = pymanopt.Problem(
        manifold,
        wrap(lambda theta: at(value_and_gradient, theta)[0]),
        euclidean_gradient=wrap(lambda theta: at(value_and_gradient, theta)[1]),
        euclidean_hessian=wrap(lambda theta, v: at(hessian, theta)(v)),
    )
    optimizer = pymanopt.optimizers.TrustRegions(verbosity=0, min_gradient_norm=gtol)
    return optimizer.run(problem, initial_point=start, Delta_bar=float(np.linalg.norm(start))).point


def scipy_fit(problem, truth, seconds):
    return _until_solved(problem, truth, seconds, lbfgs)


def pymanopt_fit(problem, truth, seconds):
    return _until_solved(problem, truth, seconds, lambda f, start: trust_regions(f, problem.hessian, start))


class Logistic(Sensing):
    """The mean logistic loss of dense measurements."""

    def start(self):
        values, vectors = np.linalg.eigh(self.combine(4 * self.y - 2) / 2)
        return vectors[:, -self.shape[1] :] * np.sqrt(np.abs(values[-self.shape[1] :]))

    def value_and_gradient(self, theta):
        z = self.measure(theta, theta)
        return np.mean(np.logaddexp(0, z) - self.y * z), self.combine(expit(z) - self.y) @ theta

    def hessian(self, theta):
        mean = expit(self.measure(theta, theta))
        G, w = self.combine(mean - self.y), mean * (1 - mean)
        return lambda v: (
            self.combine(w * self.measure(np.hstack([v, theta]), np.hstack([theta, v]))) @ theta + G @ v
        )

    def covariance(self, theta):
        d, k = self.shape
        units = np.eye(d * k).reshape(-1, d, k) @ theta.T
        J = self.table @ (units + units.transpose(0, 2, 1)).reshape(d * k, -1).T
        mean = expit(self.measure(theta, theta))
        return np.linalg.pinv(J.T * (mean * (1 - mean)) @ J, 1e-10, hermitian=True)


STUDY_GRADIENT = 1e-7


def scipy_replicate(problem):
    return lbfgs(problem.value_and_gradient, problem.start(), STUDY_GRADIENT)


def pymanopt_replicate(problem):
    return trust_regions(problem.value_and_gradient, problem.hessian, problem.start(), STUDY_GRADIENT)


def study_loop(minimise, truth, n, fixed, replicates):
    """Draw, fit and invert the information, one replicate at a time. Returns the fitted factors."""
    rng, (d, k), factors = np.random.default_rng(0), truth.shape, []
    for _ in range(replicates):
        A = rng.standard_normal((n, d, d)) if fixed is None else fixed
        y = rng.random(n) < expit(A.reshape(n, -1) @ (truth @ truth.T).ravel())
        problem = Logistic(A, y.astype(float), k)
        factors.append(minimise(problem))
        problem.covariance(factors[-1])
    return factors
