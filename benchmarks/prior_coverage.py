"""How often the intervals of `prior="auto"` cover, in simulations. docs/priors.md has the results.

python benchmarks/prior_coverage.py [--replicates 400] [--scale 1] [--fixed] [case ...]

The truth is redrawn in each replicate, unless `--fixed` holds it and scores the debiased intervals entry by entry.
"""

import argparse
import functools
import time
import warnings
from typing import NamedTuple

import jax
import numpy as np

import jlrs

jax.config.update("jax_enable_x64", True)
warnings.filterwarnings("ignore", "These results may not be reliable")
COEFFICIENT = 0.5
KEYED = 20  # replicates that are fitted again with another key


class Case(NamedTuple):
    loss: str
    shape: tuple[int, ...]  # one number for a network
    observed: float
    intercept: float
    strengths: tuple[float, ...]  # each column's standard deviation in z, over the noise edge's
    free: float = 1 / 8  # the deviation of the covariate's part that is neither a row's nor a column's


CASES = {
    "strong": Case("gaussian", (100, 60), 0.3, 0.0, (6, 5, 4)),
    "mixed": Case("gaussian", (100, 60), 0.3, 0.0, (4, 1.4, 0.7)),
    "weak": Case("gaussian", (100, 60), 0.3, 0.0, (0.9, 0.7, 0.5)),
    "logistic": Case("logistic", (100, 60), 0.5, 0.0, (3.5, 2.5)),
    "network": Case("logistic", (80,), 1.0, -2.9, (2.5, 2)),
    "poisson": Case("poisson", (60, 40), 1.0, -1.3, (3, 2)),
    "absorbed": Case("gaussian", (100, 60), 0.3, 0.0, (6, 5, 4), 0.01),
    "none": Case("gaussian", (100, 60), 0.3, 0.0, ()),
}
CURVATURE = {"gaussian": np.ones_like, "logistic": lambda z: 1 / (2 + 2 * np.cosh(z)), "poisson": np.exp}


def every_cell(shape):
    return np.triu_indices(shape[0], 1) if len(shape) == 1 else np.indices(shape).reshape(2, -1)


def draw_truth(rng, case, shape):
    """z and a covariate for every cell. The covariate is mostly the row's, so that the effects compete with it."""
    rows, cols = every_cell(shape)
    effects = [0.5 * rng.normal(size=size) for size in shape]
    factors = [rng.normal(size=(size, len(case.strengths))) for size in shape]
    own = rng.normal(size=shape[0])
    across = own[cols] * (len(shape) == 1 or case.free < 0.1)
    covariate = (own[rows] + across) / 2 + case.free * rng.normal(size=len(rows))
    z = case.intercept + COEFFICIENT * covariate + effects[0][rows] + effects[-1][cols]
    information = case.observed * CURVATURE[case.loss](z).sum() * (3 - len(shape))
    edge = ((shape[0] * shape[-1]) ** 0.5 / information) ** 0.5
    return z + (factors[0][rows] * factors[-1][cols]) @ np.array(case.strengths) * edge, covariate


def draw_cells(rng, case, shape):
    """A fixed number of distinct cells. The rows' rates follow a power law."""
    rows, _ = every_cell(shape)
    rates = (1 + rng.permutation(shape[0]))[rows] ** -0.6
    return np.sort(
        rng.choice(len(rows), round(case.observed * len(rows)), replace=False, p=rates / rates.sum())
    )


def run(case, shape, replicates, fixed):
    rng, (rows, cols), size = np.random.default_rng(0), every_cell(shape), (shape[0], shape[-1])
    everywhere, loss = jlrs.Entries(rows, cols, size), jlrs.losses._resolve(case.loss)
    model = {
        "loss": loss,
        "structure": "psd" if len(shape) == 1 else "rectangular",
        "intercept": True,
        "effects": "both",
    }
    lines, hits, moves = [], [], []
    for number in range(replicates):
        if number == 0 or not fixed:
            (z, covariate), seen = draw_truth(rng, case, shape), draw_cells(rng, case, shape)
        y = np.asarray(loss.sample(jax.random.key(number), z[seen], 1.0))
        X = jlrs.Entries(rows[seen], cols[seen], size)
        refit = functools.partial(jlrs.fit, X, y, 8, prior="auto", covariates=covariate[seen], **model)
        fit = refit(key=number)
        found = fit.interval(everywhere, covariates=covariate, method="debiased" if fixed else "auto")
        if number < KEYED and not fixed:
            other = refit(key=replicates + number).interval(everywhere, covariates=covariate)
            gaps = np.array([found.lower - other.lower, found.upper - other.upper]) / (
                found.upper - found.lower
            )
            moves.append(np.nanmean(gaps**2))
        hits.append(covered := np.asarray((found.lower <= z) & (z <= found.upper)))
        # Where every cell is seen, a row is thin by its expected information.
        amount = np.ones(len(seen)) if case.observed < 1 else CURVATURE[case.loss](z[seen])
        totals = sum(np.bincount(side[seen], amount, shape[0]) for side in (rows, cols)[: 3 - len(shape)])
        thin = np.argsort(totals, kind="stable")[: shape[0] // 10]
        in_thin = np.isin(rows, thin) | (np.isin(cols, thin) & (len(shape) == 1))
        coefficient = fit.interval("coef")
        lines.append(
            {
                "converged": fit.converged,
                "sweeps": fit.steps,
                "rank": fit.effective_rank,
                "rmse": np.sqrt(np.mean((np.asarray(found.estimate) - z) ** 2)),
                "entries": covered.mean(),
                "thin rows": covered[in_thin].mean(),
                "largest tenth": covered[
                    np.abs(z - z.mean()) > np.quantile(np.abs(z - z.mean()), 0.9)
                ].mean(),
                "coefficient": (coefficient.lower[0] <= COEFFICIENT) & (coefficient.upper[0] >= COEFFICIENT),
                "finite": np.isfinite(found.stderr).mean(),
                "zeros": np.mean(y == 0),
            }
        )
    means = {name: np.mean([line[name] for line in lines]) for name in lines[0]}
    return means | (
        {"entries that reach 90%": np.mean(np.mean(hits, 0) >= 0.9)}
        if fixed
        else {"two keys": np.mean(moves) ** 0.5}
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the numbers of rows and columns")
    parser.add_argument("--fixed", action="store_true")
    options = parser.parse_args()
    for name in options.cases:
        start, case = time.perf_counter(), CASES[name]
        shape = tuple(round(options.scale * size) for size in case.shape)
        figures = run(case, shape, options.replicates, options.fixed)
        print(
            name,
            shape,
            *(f"{key} {value:.3f};" for key, value in figures.items()),
            f"{time.perf_counter() - start:.0f} s",
            flush=True,
        )
