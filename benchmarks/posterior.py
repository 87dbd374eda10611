"""Does the sampler draw from the posterior that docs/priors.md states? It is set beside blackjax's NUTS.

python benchmarks/posterior.py [--store] [case ...]

`--store` rewrites NUTS's means and standard deviations in tests/stored/nuts.json, which a quick test reads.
"""

import argparse
import json
import sys
from pathlib import Path

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats

from jlrs._engines.sampler import factors

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS))
import posterior_cases as cases  # noqa: E402

jax.config.update("jax_enable_x64", True)
factors.SHAPES = cases.SHAPES


def gamma_factors(logarithms):
    """Their log density, with the shape summed out."""
    shapes = cases.SHAPES[:, None]
    return special.logsumexp(
        jnp.sum(stats.gamma.logpdf(jnp.exp(logarithms), shapes, scale=1 / shapes) + logarithms, 1)
    )


def model(name):
    """A start, the log density, and the function that gives the coefficient and every z."""
    (loss, structure, _), (X, x, seen, y, feature) = cases.CASES[name], cases.data(name)
    rows, cols, symmetric, noisy = (
        np.asarray(X.rows),
        np.asarray(X.cols),
        structure != "rectangular",
        loss == "gaussian",
    )
    measured = np.unique(np.append(rows[seen], cols[seen] if symmetric else rows[seen]))
    standard = (feature - feature[measured].mean()) / feature[measured].std()
    designs = [np.c_[np.ones(X.shape[0]), standard], np.ones((X.shape[1], 1))][: 2 - symmetric]
    unit = np.std(y[seen] - np.polyval(np.polyfit(x[seen], y[seen], 1), x[seen])) if noisy else 1.0
    signs, sparsity = np.array([1, -1 if structure == "indefinite" else 1]), 0.8

    def z_of(p):
        def embedding(side, design):
            slopes = side["slopes"] * jnp.exp(side["variances"] / 2)[:, None]
            return design @ slopes + side["rows"] * jnp.exp(-noisy * side["weights"] / 2)[:, None]

        sides = list(map(embedding, p["sides"], designs))
        scales = (
            unit
            * special.ndtr(p["spreads"]) ** (1 / sparsity)
            * (jnp.abs(p["scales"]) if symmetric else p["scales"])
        )
        left, right, effects = sides[0][rows], sides[-1][cols], 2 * unit * p["effects"]
        z = (
            (left[:, :2] * right[:, :2]) @ (signs * scales)
            + effects[0] * left[:, 2]
            + effects[-1] * right[:, 2]
        )
        return z + p["level"] + p["coefficient"] * x

    def log_density(p):
        normals = [
            p["spreads"],
            p["scales"],
            p["effects"],
            *(side[key] for side in p["sides"] for key in ("rows", "slopes")),
        ]
        total, z = -sum(jnp.sum(each**2) for each in normals) / 2, z_of(p)
        for side in p["sides"]:
            total += jnp.sum(-side["variances"] - 0.01 * jnp.exp(-side["variances"]))
            total += gamma_factors(side["weights"]) + gamma_factors(side["noise"])
        if not noisy:
            return total + jnp.sum(seen * (y * z - jnp.logaddexp(0, z)))
        variances = p["dispersion"] - p["sides"][0]["noise"][rows] - p["sides"][-1]["noise"][cols]
        return total + p["dispersion"] / 2 + jnp.sum(seen * stats.norm.logpdf(y, z, jnp.exp(variances / 2)))

    rng = np.random.default_rng(0)
    sides = [
        {"rows": rng.normal(size=(d, 3)), "slopes": np.zeros((p, 3)), "variances": np.full(p, -4.0)}
        | {"weights": np.zeros(d), "noise": np.zeros(d)}
        for d, p in map(np.shape, designs)
    ]
    start = {
        "sides": sides,
        "spreads": np.zeros(2),
        "scales": np.ones(2),
        "effects": np.full(len(sides), 0.3),
    }
    start |= {"level": 0.0, "coefficient": 0.0} | ({"dispersion": 0.0} if noisy else {})
    return jax.tree.map(jnp.asarray, start), log_density, lambda p: jnp.append(p["coefficient"], z_of(p))


def nuts(name, count):
    (start, log_density, read), keys = model(name), jax.random.split(jax.random.key(0), count + 1)
    warm_up = blackjax.window_adaptation(blackjax.nuts, log_density, target_acceptance_rate=0.9)
    (state, tuned), _ = warm_up.run(keys[0], start, 2000)
    kernel = blackjax.nuts(log_density, **tuned)

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, read(state.position)

    return np.asarray(jax.lax.scan(step, state, keys[1:])[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases.CASES), help=", ".join(cases.CASES))
    parser.add_argument("--store", action="store_true")
    options, path = parser.parse_args(), TESTS / "stored" / "nuts.json"
    for name in options.cases:
        expected, found = nuts(name, 30_000), cases.draws(name, 10_000)
        moments = np.array([expected.mean(0), expected.std(0)])
        gap, ratio = cases.gaps(found, moments)
        print(
            f"{name:11} means differ by {gap:.3f} standard deviations; deviations are {ratio:.3f} times NUTS's; "
            f"the coefficient's is {found[:, 0].std() / moments[1, 0]:.3f} times",
            flush=True,
        )
        if options.store:
            stored = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps(stored | {name: moments.round(3).tolist()}, sort_keys=True) + "\n")
