"""`plan.stderr` beside the spread of `simulate`'s estimates, for every built-in loss and design."""

import itertools

import jax
import numpy as np

import jlrs

jax.config.update("jax_enable_x64", True)

N, REPLICATES = 4000, 500
THETA = np.array([[1.0, 0.2], [0.3, -0.9], [-0.5, 0.4]])
FORMS = jlrs.Dense(np.random.default_rng(0).normal(size=(3, 3, 3)))
LOSSES = ("gaussian", "logistic", "poisson", "negative_binomial", "huber", jlrs.losses.Binomial(5))
DESIGNS = ("gaussian", "symmetric_gaussian", "rademacher", "rank_one", "entries", "uneven_entries")

if __name__ == "__main__":
    scores = []
    for key, (loss, design) in enumerate(itertools.product(LOSSES, DESIGNS)):
        # A log link needs a tame z, which the square of a normal vector gives only if M is small.
        theta = THETA * (0.3 if design == "rank_one" else 0.7)
        model = {"theta": theta, "design": design, "loss": loss, "n": N * (1 + 4 * (design == "rank_one"))}
        study = jlrs.simulate(
            **model, replicates=REPLICATES, key=key, targets=FORMS, method="wald", progress=False
        )
        ratios = study.estimates.std(axis=0, ddof=1) / np.asarray(jlrs.plan(**model).stderr(FORMS))
        scores.append(np.log(ratios) * (2 * REPLICATES) ** 0.5)
        print(getattr(loss, "name", loss), design, ratios.round(3), flush=True)
        jax.clear_caches()
    typical, most = np.mean(np.square(scores)) ** 0.5, np.abs(scores).max()
    print(f"in Monte Carlo errors: root mean square {typical:.2f}, most {most:.2f}")
