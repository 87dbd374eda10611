"""How often 95% conformal intervals cover held-out MovieLens ratings. docs/priors.md has the results."""

import warnings

import jax
import numpy as np
from public_data import LOADERS

import jlrs

jax.config.update("jax_enable_x64", True)
warnings.filterwarnings("ignore", "Not converged")
data, lines = LOADERS["movielens"](), []
print("split, and the share covered: of all ratings, and for the tenth of users with the fewest")
for seed in range(10):
    train, held = data.split(seed)
    # Conformal intervals come from their own refit, so few sweeps are spent on this fit.
    fit = jlrs.fit(train.X, train.y, prior="auto", max_steps=0, **train.model)
    found = fit.prediction_interval(held.X, method="conformal", key=seed)
    assert np.isfinite(found.upper).all()
    covered = np.asarray((found.lower <= held.y) & (held.y <= found.upper))
    fewest = np.argsort(np.bincount(train.rows, minlength=data.shape[0]), stable=True)[: data.shape[0] // 10]
    lines.append([covered.mean(), covered[np.isin(held.rows, fewest)].mean()])
    print(seed, np.round(lines[-1], 4), flush=True)
print("mean", np.round(np.mean(lines, axis=0), 4))
