"""Redraw the experiments in the appendix of Zhou, Cao and Gu. Writes appendix.png and appendix.json."""

import argparse
import json
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib import pyplot

import jlrs
from jlrs._api.inputs import read_problem
from jlrs._measurements import Packed
from jlrs.solvers import AFGD, AGD, FGD, Newton, Optax
from jlrs.solvers._tuning import extreme_curvatures

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", jlrs.FitWarning)  # runs stop at a step limit on purpose

SOLVERS = {"FGD": FGD(), "AGD": AGD(), "AFGD": AFGD(), "Newton": Newton()}
RIVALS = {"L-BFGS": Optax(optax.lbfgs(memory_size=10)), "Adam": Optax(optax.adam(1e-3))}
SOLVED = 1e-16  # the squared relative error in M


def squared_error(truth, theta):
    k = truth.shape[1]
    R = jnp.linalg.qr(jnp.hstack([truth, theta]), mode="r")
    target = R[:, :k] @ R[:, :k].T
    return jnp.sum((target - R[:, k:] @ R[:, k:].T) ** 2) / jnp.sum(target**2)


def regression(key, d, k):
    """Gaussian measurements, drawn as their packed symmetric parts to halve the memory."""
    truth, (rows, cols) = jax.random.normal(key, (d, k)), np.triu_indices(d)
    draw = jax.jit(
        lambda key: jax.random.normal(key, (10 * d * k, len(rows))) * np.where(rows == cols, 1, 0.5**0.5)
    )
    return Packed(draw(jax.random.fold_in(key, 1)).T, (d, d)), truth


def completion(key):
    rows, cols = np.asarray(jax.random.randint(key, (2, 500_000), 0, 5000))  # 2% of the entries
    return jlrs.Entries(rows, cols, (5000, 5000)), jax.random.normal(jax.random.fold_in(key, 1), (5000, 5))


def run(X, truth, solver, steps, timed=True):
    """The error and the objective at each step, padded with their last values, and the seconds a step."""
    y, k = X.apply(truth, truth), truth.shape[1]
    options = {
        "solver": solver,
        "init": jlrs.fit(X, y, k, init="gradient", solver=SOLVERS["FGD"], max_steps=0).factor,
    }
    fit = jlrs.fit(X, y, k, **options, max_steps=steps, history=jax.tree_util.Partial(squared_error, truth))
    curves = [np.pad(c, (0, steps + 1 - len(c)), "edge") for c in (fit.history.metric, fit.history.objective)]
    if not timed:
        return *curves, np.nan
    jlrs.fit(X, y, k, **options, max_steps=0)  # compiles the version without a history
    start = time.perf_counter()
    taken = int(jlrs.fit(X, y, k, **options, max_steps=steps).steps)
    return *curves, (time.perf_counter() - start) / taken


def steps_to_solve(error):
    return int(np.argmax(error <= SOLVED)) if error.min() <= SOLVED else None


def slope(objective):
    """The fall of the log objective a step, between 1e-6 and 1e-16 of its first value."""
    steps = np.flatnonzero((objective < 1e-6 * objective[0]) & (objective > 1e-16 * objective[0]))
    return -np.polyfit(steps, np.log(objective[steps]), 1)[0]


@jax.jit
def curvatures(X, theta, y):
    problem = read_problem(X, y, theta.shape[1])[0]
    return extreme_curvatures(problem, problem.evaluate(theta.ravel()))


def compare(title, problems, solvers, steps, axes):
    runs, conditions = {name: [] for name in solvers}, []
    for X, truth in problems:
        least, most = curvatures(X, truth, X.apply(truth, truth))
        conditions.append(float(most / least))
        for name, solver in solvers.items():
            runs[name].append(run(X, truth, solver, steps))
    report = {
        "trials": len(conditions),
        "root of the Hessian's condition": float(np.mean(np.sqrt(conditions))),
    }
    for name, trials in runs.items():
        error = np.exp(np.mean([np.log(trial[0]) for trial in trials], axis=0))
        pace, needed = np.median([trial[2] for trial in trials]), steps_to_solve(error)
        shown = error[: (needed or steps) + 1]
        axes[0].semilogy(shown, label=name)
        axes[1].semilogy(pace * np.arange(len(shown)), shown, label=name)
        report[name] = {"steps": needed, "seconds": needed and needed * pace, "last squared error": error[-1]}
    ratios = [slope(fast[1]) / slope(slow[1]) for fast, slow in zip(runs["AFGD"], runs["FGD"], strict=True)]
    report["slope ratio"] = float(np.mean(ratios))
    for ax, label in zip(axes, ("steps", "seconds"), strict=True):
        ax.set(title=title, xlabel=label, ylabel="squared relative error", ylim=(SOLVED, 3))
    axes[0].legend()
    return report


def sensitivity(X, truth, ax, steps):
    least, most = map(float, curvatures(X, truth, X.apply(truth, truth)))
    etas, gammas = np.geomspace(1 / 4, 2, 7), np.geomspace(1 / 16, 4, 7)

    def needed(solver):
        return steps_to_solve(run(X, truth, solver, steps, timed=False)[0])

    grid = [[needed(AFGD(eta / most, gamma * least)) for eta in etas] for gamma in gammas]
    automatic, image = needed(AFGD()), np.array(grid, float)
    ax.figure.colorbar(
        ax.pcolormesh(np.log2(etas), np.log2(gammas), image), label=f"steps (blank: over {steps})"
    )
    ax.plot(0, 0, "r*", markersize=14, label=f"automatic: {automatic} steps")
    ax.set(title="AFGD's sensitivity", xlabel="log2(η λmax)", ylabel="log2(γ / λmin)")
    ax.legend()
    return {"automatic": automatic, "best": np.nanmin(image), "worst": np.nanmax(image), "grid": grid}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20, help="at d=100, r=3")
    parser.add_argument("--large-trials", type=int, default=20, help="at d=200, r=10, which takes 3.2 GB")
    parser.add_argument("--out", type=Path, default=Path("."))
    options = parser.parse_args()
    figure, axes = pyplot.subplots(2, 4, figsize=(17, 7.5), layout="constrained")
    keys, report = jax.random.split(jax.random.key(0), 100), {"device": jax.devices()[0].device_kind}
    for column, (d, k, trials) in enumerate([(100, 3, options.trials), (200, 10, options.large_trials)]):
        if trials:
            title, problems = f"regression, d={d}, r={k}", (regression(key, d, k) for key in keys[:trials])
            report[title] = compare(title, problems, SOLVERS, 150, axes[:, column])
    X, truth = completion(keys[0])
    report["completion"] = compare("completion, d=5000, r=5", [(X, truth)], SOLVERS | RIVALS, 300, axes[:, 2])
    report["sensitivity"] = sensitivity(X, truth, axes[0, 3], 300)
    for name in ("FGD", "AFGD"):
        objective = run(*regression(keys[0], 100, 3), SOLVERS[name], 150, timed=False)[1]
        axes[1, 3].semilogy(
            objective[objective > objective[-1]], label=f"{name}, slope {slope(objective):.2f}"
        )
    axes[1, 3].set(title="slopes, d=100, r=3", xlabel="steps", ylabel="objective gap")
    axes[1, 3].legend()
    figure.savefig(options.out / "appendix.png", dpi=80)
    (options.out / "appendix.json").write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
