"""Intervals cover. Each band is over 4 Monte Carlo standard errors wide on either side of 95%."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jlrs

pytestmark = pytest.mark.extended


def test_the_default_covers_the_trace_where_wald_does_not(rng, optimised):
    theta = oracle.factor(rng, 20, [1.3, 1.1])
    default, wald = (
        jlrs.simulate(
            theta, "gaussian", n=600, loss="logistic", replicates=r, key=0, targets=jnp.trace, method=method
        )
        for method, r in (("auto", 2000), ("wald", 200))
    )
    print(default.coverage(), wald.coverage(), default.counts, default.doubtful.mean())
    assert 0.925 <= default.coverage()[0] <= 0.975 and wald.coverage()[0] < 0.8
    assert np.ptp(default.limits(), axis=0)[:200].mean() <= 1.15 * wald.width()[0]


GROUPS = np.arange(600) // 6
NOISES = {
    "unequal": lambda key, z: z + 0.2 * jnp.abs(z) ** 1.5 * jax.random.normal(key, z.shape),
    "clustered": lambda key, z: z + 0.3 * jax.random.normal(key, (100,))[GROUPS],
    "heavy": lambda key, z: z + 0.3 * jax.random.t(key, 2, z.shape),
}


@pytest.mark.parametrize("noise", NOISES)
def test_robust_intervals_cover(noise, rng):
    theta, A = oracle.factor(rng, 4, [1.2, 1.0]), rng.normal(size=(600, 4, 4))
    X = jlrs.Dense(A / 2 + A[GROUPS] if noise == "clustered" else A)
    covariance = jlrs.Cluster(GROUPS) if noise == "clustered" else "sandwich"
    common = {"sampler": NOISES[noise], "key": 0, "targets": jnp.trace}
    loss = "huber" if noise == "heavy" else "gaussian"
    robust = jlrs.simulate(theta, X, replicates=2000, covariance=covariance, loss=loss, **common)
    print(noise, robust.coverage())
    assert 0.93 <= robust.coverage()[0] <= 0.97
    if noise != "heavy":
        model = jlrs.simulate(theta, X, replicates=400, covariance="model", **common).coverage()[0]
        print(model)
        assert model < 0.95 - oracle.band(0.95, 400)


def test_simultaneous_intervals_hold_together(rng, optimised):
    theta = oracle.factor(rng, 4, [1.2, 1.0])
    (X, A), M = oracle.design("dense", rng, 700, (4, 4)), theta @ theta.T
    rows, cols = np.triu_indices(4)

    def covers(y):
        interval = jlrs.fit(X, y, 2).interval(jlrs.Entries(rows, cols, (4, 4)), simultaneous=True)
        return jnp.all((interval.lower <= M[rows, cols]) & (M[rows, cols] <= interval.upper))

    ys = oracle.measure(A, M) + rng.normal(size=(2000, 700)) / 2
    share = jax.jit(lambda ys: jax.lax.map(covers, ys, batch_size=50))(ys).mean()
    print(share)
    assert 0.93 <= share <= 0.97
