"""Work that is shared, between sizes and between calls, never changes a result."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grids import long
from hypothesis import given
from hypothesis import strategies as st

import jlrs
from jlrs._inference import analysis
from jlrs._jax.padding import capacity
from jlrs._model.predictor import Predictor

close = np.testing.assert_allclose


@given(st.integers(1, 10**9))
def test_a_capacity_is_its_own_and_wastes_little(count):
    room = capacity(count)
    assert count <= room == capacity(room) <= max(count * 17 / 16, min(count * 3 / 2, count + 255))


@pytest.mark.parametrize("kind", [long("sparse"), long("dense")])
def test_a_slightly_different_size_compiles_nothing(kind, rng, compilations):
    d = 4 if kind == "dense" else 70
    theta = rng.normal(size=(d, 1))

    def work(n):
        X, A = oracle.design(kind, rng, n, (d, d))
        w, y = rng.normal(size=n), oracle.measure(A, theta @ theta.T) + 0.1 * rng.normal(size=n)
        fit = jlrs.fit(X, y, 1, covariates=w, weights=np.ones(n))
        found = fit.interval(X, covariates=w), fit.prediction_interval(X, covariates=w)
        assert fit.predict().shape == found[0].lower.shape == found[1].lower.shape == (n,)

    work(900)
    with compilations() as seen:
        work(911), work(1024)
    assert not seen


@pytest.mark.long
def test_padding_changes_no_result(rng, monkeypatch):
    d, n = 52, 601
    (X, A), theta, trials = (
        oracle.design("sparse", rng, n, (d, d)),
        rng.normal(size=(d, 1)) / 2,
        rng.integers(50, 99, n),
    )
    y = rng.binomial(trials, 1 / (1 + np.exp(-oracle.measure(A, theta @ theta.T))))
    targets, groups = jlrs.Entries([0, 1, 2, 0, 1], [1, 2, 2, 0, 1], (d, d)), jlrs.Cluster(np.arange(n) % 30)

    def results():
        fit = jlrs.fit(X, y, 1, loss=jlrs.losses.Binomial(trials), intercept=True, ridge=0.1)
        found = fit.interval(targets, covariance=groups, simultaneous=True, scale="response")
        return len(fit._solution.padded().estimate.z), (
            fit.objective,
            fit.predict(),
            fit.loss.trials,
            found.lower,
        )

    padded = results()
    monkeypatch.setattr(Predictor, "padded", lambda _: None)
    plain = results()
    assert padded[0] > plain[0] == n
    for a, b in zip(padded[1], plain[1], strict=True):
        close(a, b, 1e-8, 1e-10)


@pytest.mark.long
def test_an_eager_fit_has_the_shapes_of_a_compiled_one(rng):
    X, A = oracle.design("entries", rng, 301, (4, 4))
    y, model = rng.poisson(3, 301), {"loss": "poisson", "effects": "both"}
    for options in ({"intercept": True}, model):
        fits = jlrs.fit(X, y, 0, **options), jax.jit(lambda y, o=options: jlrs.fit(X, y, 0, **o))(y)
        close(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *fits).predict())


def test_a_fit_factorises_its_information_once_and_a_new_size_compiles_nothing(
    rng, monkeypatch, compilations
):
    def ask(n):
        fit = jlrs.fit(*oracle.example(rng, n=n)[1::2], 2)
        return (
            fit.summary(),
            fit.interval(jnp.trace),
            fit.interval(jnp.trace, method="wald"),
            fit.row_covariance(),
        )

    made, original = set(), analysis.factorise
    ask(700)
    monkeypatch.setattr(
        analysis, "factorise", lambda *given: made.add(id(found := original(*given))) or found
    )
    with compilations() as seen:
        ask(633)
    assert len(made) == 1 and not seen


def test_a_change_to_the_measurements_acts(rng):
    A, theta, w = rng.normal(size=(700, 4, 4)), rng.normal(size=(4, 2)), rng.normal(size=700)
    X, y = jlrs.Dense(A), oracle.measure(A, theta @ theta.T)
    close(jlrs.fit(X, y, 2).matrix(), theta @ theta.T, atol=1e-8)
    close(jlrs.fit(eqx.tree_at(lambda X: X.A, X, 2 * X.A), y, 2).matrix(), theta @ theta.T / 2, atol=1e-8)
    gradient = jax.grad(lambda X: w @ X.kernel(True).apply(theta, theta))(X)
    close(gradient.A, w[:, None, None] * (theta @ theta.T), atol=1e-12)


@pytest.mark.parametrize("traced", [False, True])
def test_a_change_to_sparse_entries_acts(traced, rng):
    rows, other, cols = rng.integers(0, 60, (3, 300))
    X = eqx.tree_at(lambda X: X.rows, jlrs.Entries(rows, cols, (60, 60)), jnp.asarray(other, jnp.int32))
    w, G, ones = rng.normal(size=300), np.zeros((60, 60)), jnp.ones((60, 1))
    np.add.at(G, (other, cols), w)

    def row_sums(X):
        return X.kernel(False).adjoint(jnp.asarray(w))(ones, ones)[0][:, 0]

    close((jax.jit(row_sums) if traced else row_sums)(X), G.sum(1), atol=1e-12)
