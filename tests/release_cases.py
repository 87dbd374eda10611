"""Programs written against the first release, on its public names alone.

`stored/release-1` holds the file that 44579f8 saved for each, and its answers. The data come from NumPy's legacy
generator, whose stream never changes.
"""

import functools
import json
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jlrs
from jlrs import losses, solvers

STORED = Path(__file__).parent / "stored" / "release-1"


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def log_cosh(z, y):
    return jnp.logaddexp(z - y, y - z)


class ScaledGamma(losses.Loss):
    """Gamma outcomes on the log link, whose shape a fit estimates by moments."""

    shape: jax.Array = eqx.field(default=1.0, converter=jnp.asarray)

    def __call__(self, z, y):
        return self.shape * (z + y * jnp.exp(-z))

    def mean(self, z):
        return jnp.exp(z)

    def refit(self, z, y, weights, freedom):
        return ScaledGamma(freedom / jnp.sum(weights * (y * jnp.exp(-z) - 1) ** 2))


class Sketch(jlrs.Measurements):
    """The measurements `a' M a - b' M b`."""

    a: jax.Array
    b: jax.Array
    shape: tuple = eqx.field(static=True)

    def __len__(self):
        return len(self.a)

    def apply(self, L, R):
        return jnp.sum((self.a @ L) * (self.a @ R) - (self.b @ L) * (self.b @ R), axis=1)


class Descent(solvers.Solver):
    """Gradient descent with a fixed step."""

    def init(self, objective, point):
        return ()

    def step(self, objective, point, state, goal):
        gradient = objective.gradient(point)
        return solvers.Step(objective.evaluate(point.x - 1e-3 * gradient), state, jnp.inf, False)


def cells(rng, shape, n):
    rows, cols = np.unravel_index(rng.permutation(shape[0] * shape[1])[:n], shape)
    return jlrs.Entries(rows, cols, shape), rows, cols


def limits(name, interval):
    return {f"{name} {part}": getattr(interval, part) for part in ("estimate", "stderr", "lower", "upper")}


def estimates(fit):
    names = ("factor", "intercept", "coef", "row_effects", "column_effects", "objective", "dispersion")
    return {name: getattr(fit, name) for name in (*names, "effective_rank", "converged")} | {
        "fitted": fit.predict()
    }


# Each case gives the call of `fit`, what `load` needs to be given again, and the questions to ask of the fit.


def dense_psd(rng):
    theta, A = rng.randn(4, 2), rng.randn(83, 4, 4)
    y = np.einsum("nij,ij->n", A, theta @ theta.T) + 0.3 * rng.randn(83)
    targets, groups = jlrs.Entries([0, 1, 3], [0, 2, 1], (4, 4)), jlrs.Cluster(np.arange(83) % 21)

    def ask(fit):
        test, certificate = fit.wald_test(targets, 0.5), fit.certify()
        return {
            **limits("wald", fit.interval(targets, method="wald")),
            **limits("corrected", fit.interval(targets, level=0.9)),
            **limits("simultaneous", fit.interval(targets, simultaneous=True)),
            **limits("sandwich", fit.interval(targets, covariance="sandwich")),
            **limits("cluster", fit.interval(targets, covariance=groups)),
            **limits("trace", fit.interval(jnp.trace)),
            **limits("eigenvalues", fit.interval("eigenvalues")),
            **limits("prediction", fit.prediction_interval(targets)),
            "test": np.array(test),
            "covariance's spectrum": np.linalg.eigvalsh(fit.covariance()),
            "certified": np.array([certificate.locally_optimal, certificate.globally_optimal]),
        }

    return functools.partial(jlrs.fit, jlrs.Dense(A), y, 2, history=True), {}, ask


def entries_with_linear_terms(rng):
    X, rows, cols = cells(rng, (14, 11), 131)
    M, w, weights = rng.randn(14, 2) @ rng.randn(2, 11), rng.randn(131, 2), rng.uniform(0.5, 2, 131)
    offset = rng.randn(131)
    y = M[rows, cols] + rng.randn(14)[rows] + rng.randn(11)[cols] + w @ [1, -2] + 3 + offset
    y += 0.1 * rng.randn(131) / weights**0.5
    model = {"intercept": True, "effects": "both", "covariates": w, "offset": offset, "weights": weights}
    targets, new = jlrs.Entries([0, 5, 13], [10, 2, 7], (14, 11)), {"covariates": w[:3], "offset": offset[:3]}

    def ask(fit):
        row = fit.new_row(np.arange(8), np.arange(8.0) / 3, covariates=w[:8], offset=offset[:8])
        return {
            **limits("entries", fit.interval(targets, **new)),
            **limits("coef", fit.interval("coef")),
            **limits("row effects", fit.interval("row_effects")),
            **limits("singular values", fit.interval("singular_values")),
            **limits("prediction", fit.prediction_interval(targets, weights=weights[:3], **new)),
            **limits("new row", row),
            "row covariance": fit.row_covariance([1, 2], [0]),
            "absorbed": fit.absorbed,
        }

    return functools.partial(jlrs.fit, X, y, 2, structure="rectangular", **model), {}, ask


def logistic_network_with_a_ridge(rng):
    (rows, cols), u, v = np.triu_indices(23, 1), 1.5 * rng.randn(23), 1.5 * rng.randn(23)
    y = rng.binomial(1, sigmoid(u[rows] * u[cols] - v[rows] * v[cols]))
    X, targets = jlrs.Entries(rows, cols, (23, 23)), jlrs.Entries([0, 4], [9, 20], (23, 23))
    model = {"structure": "indefinite", "loss": "logistic", "intercept": True, "ridge": 1.5}

    def ask(fit):
        return limits("posterior", fit.interval(targets, scale="response"))

    return functools.partial(jlrs.fit, X, y, (1, 1), **model), {}, ask


def poisson_rank_one(rng):
    a, b, u, v = rng.randn(157, 3) / 2, rng.randn(157, 4) / 2, rng.randn(3), rng.randn(4)
    y, targets = rng.poisson(np.exp(2 + (a @ u) * (b @ v))), jlrs.RankOne(a[:2], b[:2])

    def ask(fit):
        return {
            **limits("corrected", fit.interval(targets)),
        }

    return (
        functools.partial(
            jlrs.fit, jlrs.RankOne(a, b), y, 1, structure="rectangular", loss="poisson", offset=2.0
        ),
        {},
        ask,
    )


def binomial_with_effects(rng):
    (rows, cols), u, level = np.triu_indices(13), rng.randn(13), rng.randn(13) / 2
    trials = rng.randint(20, 60, len(rows))
    y = rng.binomial(trials, sigmoid(u[rows] * u[cols] + level[rows] + level[cols]))
    X, targets = jlrs.Entries(rows, cols, (13, 13)), jlrs.Entries([0, 4], [9, 12], (13, 13))

    def ask(fit):
        return limits("corrected", fit.interval(targets, scale="response"))

    return functools.partial(jlrs.fit, X, y, 1, loss=losses.Binomial(trials), effects="both"), {}, ask


def negative_binomial(rng):
    (X, rows, cols), u, v = cells(rng, (21, 17), 329), rng.randn(21), rng.randn(17)
    y = rng.poisson(np.exp(3 + u[rows] * v[cols] + rng.randn(21)[rows] / 3) * rng.gamma(8, 1 / 8, 329))
    model = {"structure": "rectangular", "loss": "negative_binomial", "intercept": True, "effects": "rows"}

    def ask(fit):
        return limits("intercept", fit.interval("intercept")) | {"its dispersion": fit.loss.dispersion}

    return functools.partial(jlrs.fit, X, y, 1, **model), {}, ask


def huber(rng):
    a, u = rng.randn(101, 4), rng.randn(4)
    y = (a @ u) ** 2 + 0.2 * rng.standard_t(2, 101)

    def ask(fit):
        return limits("trace", fit.interval(jnp.trace, covariance="sandwich")) | {"delta": fit.loss.delta}

    return functools.partial(jlrs.fit, jlrs.RankOne(a), y, 1, loss="huber"), {}, ask


def own_function_and_measurements(rng):
    a, b, u = rng.randn(71, 3), rng.randn(71, 3), rng.randn(3)
    X, y = Sketch(jnp.asarray(a), jnp.asarray(b), (3, 3)), (a @ u) ** 2 - (b @ u) ** 2 + 0.2 * rng.randn(71)

    def ask(fit):
        return limits("trace", fit.interval(jnp.trace, covariance="sandwich"))

    return functools.partial(jlrs.fit, X, y, 1, loss=log_cosh), {"loss": log_cosh, "X": X}, ask


def own_loss_that_refits(rng):
    (X, rows, cols), u, v = cells(rng, (12, 9), 101), rng.randn(12), rng.randn(9)
    y = np.exp(u[rows] * v[cols]) * rng.gamma(30, 1 / 30, 101)
    fit = functools.partial(jlrs.fit, X, y, 1, structure="rectangular", loss=ScaledGamma())

    def ask(fit):
        return {"shape": fit.loss.shape, "mean": fit.predict(scale="response")}

    return fit, {"loss": ScaledGamma(expected("own_loss_that_refits")["shape"][0])}, ask


def float32(rng):
    (X, rows, cols), theta = cells(rng, (15, 15), 173), rng.randn(15, 2)
    y = ((theta @ theta.T)[rows, cols] + 0.1 * rng.randn(173)).astype(np.float32)

    def ask(fit):
        return limits("entries", fit.interval(jlrs.Entries([0, 4], [9, 12], (15, 15))))

    return functools.partial(jlrs.fit, X, y, 2), {}, ask


def too_large_for_a_matrix(rng):
    (X, rows, cols), u, v = cells(rng, (1490, 12), 9001), 2 + rng.rand(1490), 2 + rng.rand(12)
    y = u[rows] * v[cols] + 0.1 * rng.randn(9001)
    fit = functools.partial(jlrs.fit, X, y, 1, structure="rectangular", ridge=0.01)

    def ask(fit):
        return limits("entries", fit.interval(jlrs.Entries([0, 700], [9, 2], (1490, 12))))

    return fit, None, ask


def unfinished(rng):
    theta, A = rng.randn(3, 1), rng.randn(37, 3, 3)
    y, start = np.einsum("nij,ij->n", A, theta @ theta.T), np.full((3, 1), 0.5)
    return (
        functools.partial(jlrs.fit, jlrs.Dense(A), y, 1, solver=Descent(), init=start, max_steps=4),
        {},
        lambda fit: {},
    )


def collapsed(rng):
    X, _, _ = cells(rng, (15, 15), 173)
    return (
        functools.partial(jlrs.fit, X, rng.randn(173).astype(np.float32), 2, ridge=100.0),
        {},
        lambda fit: {},
    )


def separated(rng):
    rows, cols = np.divmod(np.arange(36), 6)
    signs = np.array([1, 1, -1, 1, -1, -1])
    X, y = jlrs.Entries(rows, cols, (6, 6)), (signs[rows] * signs[cols] > 0) * 1.0
    return functools.partial(jlrs.fit, X, y, 1, loss="logistic"), {}, lambda fit: {}


FITS = {
    case.__name__: case
    for case in (
        dense_psd,
        entries_with_linear_terms,
        logistic_network_with_a_ridge,
        poisson_rank_one,
        binomial_with_effects,
        negative_binomial,
        huber,
        own_function_and_measurements,
        own_loss_that_refits,
        float32,
        too_large_for_a_matrix,
        unfinished,
        collapsed,
        separated,
    )
}


def case(name):
    return FITS[name](np.random.RandomState(len(name)))


def answers(fit, ask):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jlrs.FitWarning)
        found = estimates(fit) | ask(fit)
    return {name: np.asarray(value, float).ravel()[:200] for name, value in found.items()}


def selection():
    rng = np.random.RandomState(0)
    (X, rows, cols), M = cells(rng, (20, 18), 311), rng.randn(20, 2) @ rng.randn(2, 18)
    chosen = jlrs.select_rank(X, M[rows, cols] + 0.1 * rng.randn(311), [1, 2], structure="rectangular")
    columns = ("rank", "parameters", "held_out_loss", "stderr", "bic")
    return {"chosen": np.array([chosen.rank])} | {name: chosen.table[name].to_numpy() for name in columns}


THETA = np.array([[1.0, 0.2], [-0.5, 1.0], [0.3, -0.8], [0.9, 0.4]])
CHECKPOINTS = {
    "symmetric_logistic": (THETA / 2, "symmetric_gaussian", {"n": 1501, "loss": "logistic", "key": 2}),
    "uneven_poisson": (
        (THETA[:, :1], THETA[:3, 1:]),
        "uneven_entries",
        {"n": 203, "loss": "poisson", "intercept": 2.0, "key": 4},
    ),
}


def study(name, **options):
    theta, design, settings = CHECKPOINTS[name]
    return jlrs.simulate(theta, design, replicates=6, chunk=1, progress=False, **settings | options)


def expected(name):
    return {
        key: np.array(values) for key, values in json.loads((STORED / f"{name}.json").read_text()).items()
    }
