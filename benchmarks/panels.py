"""Panels: placebo error and coverage on public data, coverage in simulations, and a large panel's cost.

    python benchmarks/panels.py placebos [--csv FILE --onset PERIOD]
    python benchmarks/panels.py coverage --treated 1
    python benchmarks/panels.py large

causaltensor asks for NumPy 1, and runs on 2: `pip install cvxpy && pip install --no-deps causaltensor`.
"""

import argparse
import functools
import resource
import time
import warnings

import numpy as np
import pandas as pd
from panel_data import COLUMNS, FACTORS, PUBLIC, long, public, simulated

import jlrs


@functools.cache
def peers():
    """Each gives the effect in the treated cells of a matrix."""
    from causaltensor import cauest

    def differences(Y, on):
        gaps, after = Y[on.any(1)].mean(0) - Y[~on.any(1)].mean(0), on.any(0)
        return gaps[after].mean() - gaps[~after].mean()

    return {
        "DiD": differences,
        "SDID": lambda Y, on: cauest.SDID(Y, 1.0 * on),
        "MC-NNM": lambda Y, on: cauest.MC_NNM_with_cross_validation(Y, 1.0 - on)[3],
        "DC-PR": lambda Y, on: cauest.DC_PR_auto_rank(Y, 1.0 * on)[1],
    }


def placebos(Y, onset):
    """The RMSE, and how many 95% intervals cover 0, with each unit in turn treated from the onset.

    A peer's interval is normal, with the root mean square of its errors for the other units as the standard error.
    """
    masks = [np.outer(np.arange(len(Y)) == i, np.arange(Y.shape[1]) >= onset) for i in range(len(Y))]
    found = [jlrs.fit_panel(long(Y, on), **COLUMNS).effect() for on in masks]
    line = {"jlrs": (np.array([f.estimate for f in found]), sum(f.lower <= 0 <= f.upper for f in found))}
    for name, estimate in peers().items():
        errors = Y.std() * np.array([float(np.squeeze(estimate(Y / Y.std(), on))) for on in masks])
        others = (np.sum(errors**2) - errors**2) / (len(Y) - 1)
        line[name] = errors, np.sum(errors**2 <= 1.96**2 * others)
    cells = [f"{name} {np.sqrt(np.mean(errors**2)):.3g} ({count})" for name, (errors, count) in line.items()]
    return f"{Y.shape[0]} x {Y.shape[1]}: {', '.join(cells)}; doubted {sum(f.doubtful for f in found)}"


def coverage(treated, replicates, refits):
    """The kinds of factor take turns."""
    lines = []
    for replicate in range(replicates):
        factors = FACTORS[replicate % len(FACTORS)]
        Y, on, effects = simulated(np.random.default_rng([treated, replicate]), treated, factors)
        panel = jlrs.fit_panel(long(Y, on), **COLUMNS, refits=refits)
        overall, truth = panel.effect(), effects[on].mean()
        line = {"factors": factors, "error": float(overall.estimate - truth), "stderr": float(overall.stderr)}
        line |= {
            "covered": float(overall.lower <= truth <= overall.upper),
            "doubted": float(overall.doubtful),
        }
        rows, cols = np.nonzero(on)
        for by, keys in {"time": cols, "event_time": cols - on.argmax(1)[rows], "unit": rows}.items():
            each, truths = panel.effect(by), pd.Series(effects[on]).groupby(keys).mean().to_numpy()
            line[by] = np.mean((each.lower <= truths) & (truths <= each.upper))
        lines.append(line)
        if len(lines) % 100 == 0 or len(lines) == replicates:
            table = pd.DataFrame(lines)
            table = pd.concat([table, table.assign(factors="all")]).groupby("factors")
            print(
                len(lines),
                table.mean().assign(sd=table.error.std()).round(3).to_string(),
                sep="\n",
                flush=True,
            )


def large(treated):
    Y, on, effects = simulated(np.random.default_rng(0), treated, units=2000, periods=100)
    start = time.perf_counter()
    print(jlrs.fit_panel(long(Y, on), **COLUMNS, progress=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"true effect {effects[on].mean():.4g}; {time.perf_counter() - start:.0f} s, {peak:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["placebos", "coverage", "large"])
    parser.add_argument("--panels", nargs="+", default=list(PUBLIC), choices=list(PUBLIC))
    parser.add_argument(
        "--csv", help="a panel of your own: unit, time, outcome, treated. Treated units are dropped"
    )
    parser.add_argument("--onset", type=int, help="how many of its periods come before the placebo")
    parser.add_argument("--treated", type=int, default=20)
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--refits", type=int, default=200)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.part == "coverage":
        coverage(options.treated, options.replicates, options.refits)
    elif options.part == "large":
        large(options.treated)
    elif options.csv:
        frame = pd.read_csv(options.csv, header=0, names=list(COLUMNS.values())).query("treated == 0")
        print(
            placebos(frame.pivot(index="unit", columns="time", values="y").dropna().to_numpy(), options.onset)
        )
    else:
        for name in options.panels:
            Y = public(name)
            print(name, placebos(Y, round(2 * Y.shape[1] / 3)), flush=True)


if __name__ == "__main__":
    main()
