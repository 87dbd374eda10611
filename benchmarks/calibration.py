"""The coverage of 95% intervals over losses, designs, structures and sample sizes.

Writes calibration.csv and calibration.png.
"""

import argparse
import itertools
import multiprocessing
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib import pyplot
from scipy import stats

import jlrs

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", jlrs.FitWarning)  # failures are counted in the table

D, LOSSES, DESIGNS = 8, ("gaussian", "logistic", "poisson"), ("gaussian", "entries")
STRUCTURES, RATIOS = ("psd", "rectangular", "indefinite"), (10, 30, 100)
TARGETS = ("entries", "linear form", "trace", "top value")
FORM = np.random.default_rng(1).normal(size=(D, D))


def targets(M):
    """The top value is the largest singular value, which for a symmetric M here is its top eigenvalue."""
    return jnp.append(
        M.ravel(), jnp.array([jnp.sum(FORM * M), jnp.trace(M), jnp.linalg.eigvalsh(M @ M.T)[-1] ** 0.5])
    )


def thrice(M):
    """Wald's intervals come from the same fits: a copy with no derivatives has no correction, and one that is
    linear in M has the plain standard error."""
    fixed = jax.lax.stop_gradient(M)
    return jnp.concatenate([targets(M), *jax.jvp(targets, (fixed,), (M,))])


def cell(loss, design, structure, ratio, replicates):
    """M has singular values in the ratio 3 to 2, scaled so that z has a root mean square of 1."""
    rng = np.random.default_rng(0)
    scale = np.sqrt(np.array([3, 2]) / 13**0.5 * (D if design == "entries" else 1))
    A, B = (np.linalg.qr(rng.normal(size=(D, 2)))[0] * scale for _ in "AB")
    theta, free = ((A, B), 4 * D - 4) if structure == "rectangular" else (A, 2 * D - 1)
    model = {"structure": structure, "rank": (1, 1) if structure == "indefinite" else 2, "loss": loss}
    rows = pd.DataFrame(
        {"loss": loss, "design": design, "structure": structure, "ratio": ratio, "target": TARGETS}
    )
    study = jlrs.simulate(
        theta,
        design,
        n=ratio * free,
        replicates=replicates,
        key=ratio,
        targets=thrice,
        progress=False,
        **model,
    )
    count, good = len(study.truth) // 3, study.converged
    errors = (study.estimates - study.truth)[good, count : 2 * count]
    wald = np.abs(errors) <= stats.norm.ppf(0.975) * study.stderrs[good, 2 * count :]
    for name, coverage in (("wald", wald.mean(axis=0)), ("default", study.coverage()[:count])):
        rows[name] = [coverage[:-3].mean(), *coverage[-3:]]
    jax.clear_caches()
    print(loss, design, structure, ratio, flush=True)
    return rows.assign(in_doubt=study.doubtful[study.converged].mean(), failed=np.sum(~study.converged))


def small_diagonal():
    """A row of norm 0.09 puts its diagonal entry near zero, the edge of its range."""
    theta = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 2)))[0] * [1.3, 1.1]
    theta[0] *= 0.09 / np.linalg.norm(theta[0])
    common = {"n": 2000, "loss": "logistic", "replicates": 4000, "key": 0, "progress": False}
    study = jlrs.simulate(theta, "gaussian", **common)
    print(f"that entry {study.coverage()[0]:.3f}, the least other {study.coverage()[1:].min():.3f},", end=" ")
    print(f"in doubt {study.doubtful.mean():.3f}")
    study = jlrs.simulate(
        theta, "gaussian", **common, targets=jlrs.Entries([0], [0], (10, 10)), method="profile"
    )
    print(f"by profile {study.coverage()[0]:.3f}, in doubt {study.doubtful.mean():.3f}")


def misfit(replicates):
    """The default errors beside the model's, where the likelihood is wrong and where it is right."""
    A, B = np.random.default_rng(0).normal(size=(2, 12, 2)) * 0.75
    common = {"n": 4000, "intercept": 3.0, "replicates": replicates, "key": 0, "progress": False}
    cases = {
        "Poisson loss, Poisson counts": ("poisson", None),
        "Poisson loss, negative binomial counts of shape 1": (
            "poisson",
            lambda key, z: jlrs.losses.NegativeBinomial(1.0).sample(key, z, 1.0),
        ),
        "Gaussian loss, even noise": ("gaussian", lambda key, z: z + jax.random.normal(key, z.shape)),
        "Gaussian loss, noise that grows with z": (
            "gaussian",
            lambda key, z: z + jnp.exp(z - 3) * jax.random.normal(key, z.shape) / 2,
        ),
    }
    for name, (loss, sampler) in cases.items():
        default, model = (
            jlrs.simulate((A, B), "entries", loss=loss, sampler=sampler, covariance=each, **common)
            for each in ("auto", "model")
        )
        covered = [
            f"{each.coverage().mean():.3f} (least {each.coverage().min():.3f})" for each in (default, model)
        ]
        finite = np.isfinite(default.stderrs).all(axis=1)
        width = np.mean(default.stderrs[finite].mean(0) / model.stderrs[finite].mean(0))
        print(
            f"{name}: default {covered[0]}, model {covered[1]}, width {width:.3f}, finite {finite.mean():.3f}"
        )
    cells, rng = jlrs.Entries(*np.indices((20, 10)).reshape(2, -1), (20, 10)), np.random.default_rng(0)
    for name, draw_counts in (
        ("Poisson", lambda: rng.poisson(20, 200)),
        ("shape 1", lambda: rng.geometric(1 / 21, 200) - 1),
    ):
        found = []
        for _ in range(replicates):
            fit = jlrs.fit(cells, draw_counts(), 0, loss="poisson", intercept=True, structure="rectangular")
            intervals = [fit.interval("intercept", covariance=each) for each in ("auto", "model")]
            found.append(
                [[each.lower <= np.log(20) <= each.upper, each.upper - each.lower] for each in intervals]
            )
        (default, width), (model, plain) = np.mean(found, axis=0).reshape(2, 2)
        print(f"200 counts, {name}: default {default:.3f}, model {model:.3f}, width {width / plain:.3f}")


def draw(table, path):
    figure, axes = pyplot.subplots(1, 4, figsize=(13, 3.6), sharey=True, layout="constrained")
    for ax, target in zip(axes, TARGETS, strict=True):
        rows = table[table.target == target].reset_index()
        x = rows.ratio.map(RATIOS.index) + rows.index // 3 / len(rows) * 0.9
        ax.axhspan(0.93, 0.97, color="0.9")
        ax.plot(x - 0.35, rows.wald, "x", label="Wald")
        ax.plot(x + 0.05, rows.default, ".", label="default")
        ax.set(title=target, xlabel="measurements for each parameter", xticks=range(3), xticklabels=RATIOS)
    axes[0].set_ylabel("coverage of 95% intervals")
    axes[0].legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("."))
    parser.add_argument("--processes", type=int, default=1, help="most of the time is compilation")
    parser.add_argument("--small-diagonal", action="store_true", help="run that case instead of the table")
    parser.add_argument("--misfit", action="store_true", help="or those of a wrong likelihood")
    options = parser.parse_args()
    if options.small_diagonal:
        return small_diagonal()
    if options.misfit:
        return misfit(options.replicates)
    cells = [(*c, options.replicates) for c in itertools.product(LOSSES, DESIGNS, STRUCTURES, RATIOS)]
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        table = pd.concat(pool.starmap(cell, cells, chunksize=1))
    table.to_csv(options.out / "calibration.csv", index=False, float_format="%.3f")
    draw(table, options.out / "calibration.png")
    for name in ("wald", "default"):
        good = table[name].round(6).between(0.93, 0.97)
        print(name, "cells within 93% to 97%, by ratio:", good.groupby(table.ratio).mean().round(3).to_dict())
    cells = table.groupby(["loss", "design", "structure", "ratio"])
    covering = cells.first()[cells.default.min().round(6) >= 0.92]
    in_doubt = np.average(covering.in_doubt, weights=options.replicates - covering.failed)
    print(
        f"in the {len(covering)} lines that cover at least 92%, {in_doubt:.1%} of the replicates are in doubt"
    )
    print("the least coverage, by ratio:", table.groupby("ratio").default.min().round(3).to_dict())
    worse = table[(table.default < 0.92) & (table.default < table.wald - 0.03)]
    print("default below 92%, and over 3 points below Wald:", worse.to_string(), sep="\n")


if __name__ == "__main__":
    main()
