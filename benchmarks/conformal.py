"""How often 95% prediction intervals cover held-out MovieLens ratings. docs/priors.md has the results."""

import jax
import numpy as np
from public_data import LOADERS

import jlrs

jax.config.update("jax_enable_x64", True)
data, lines = LOADERS["movielens"](), []
print(
    "split: conformal, for all and for the tenth of users with the fewest ratings; the same from the model; RMSE"
)
for seed in range(10):
    train, held = data.split(seed)
    fit = jlrs.fit(train.X, train.y, prior="auto", rank=10, **train.model)
    fewest = np.argsort(np.bincount(train.rows, minlength=data.shape[0]), kind="stable")[
        : data.shape[0] // 10
    ]
    lines.append([])
    for method in ("conformal", "posterior"):
        found = fit.prediction_interval(held.X, method=method, key=seed)
        covered = np.asarray((found.lower <= held.y) & (held.y <= found.upper))
        lines[-1] += [covered.mean(), covered[np.isin(held.rows, fewest)].mean()]
    lines[-1].append(np.sqrt(np.mean((np.asarray(found.estimate) - held.y) ** 2)))
    print(seed, np.round(lines[-1], 4), flush=True)
print("mean", np.round(np.mean(lines, axis=0), 4))
