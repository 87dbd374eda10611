"""Panels: placebo error and coverage on public data, coverage in simulations, and a large panel's cost.

    python benchmarks/panels.py placebos [--csv FILE --onset PERIOD]
    python benchmarks/panels.py coverage --treated 1
    python benchmarks/panels.py large

causaltensor asks for NumPy 1, and runs on 2: `pip install trop && pip install --no-deps causaltensor`.
"""

import argparse
import resource
import time
import warnings

import numpy as np
import pandas as pd
from panel_data import COLUMNS, FACTORS, PUBLIC, long, public, simulated

import jlrs

MOST_UNITS = 60  # evenly spaced among a larger panel's


def peers(Y, onset):
    """Each gives the effect in one unit. TROP is tuned once, by its own placebos over all of the units."""
    import trop
    from causaltensor import cauest

    after, grids = Y.shape[1] - onset, ([0, 1, 3, 9], [0, 0.1, 0.3, 1], [np.inf, 0.1, 1])
    tuned = trop.TROP_cv_cycle(Y, after, *grids, (1, 0.3, np.inf), n_trials=20, n_jobs=1)

    def differences(on):
        gaps = Y[on.any(1)].mean(0) - Y[~on.any(1)].mean(0)
        return gaps[onset:].mean() - gaps[:onset].mean()

    return {
        "SDID": lambda on: float(np.squeeze(cauest.SDID(Y, 1.0 * on))),
        "TROP": lambda on: trop.TROP_TWFE_average(Y, 1.0 * on, np.flatnonzero(on.any(1)), *tuned, after),
        "DiD": differences,
    }


def placebos(Y, onset):
    """With each unit in turn treated from the onset: the RMSEs over synthetic DiD's, and how jlrs's tests fare."""
    Y = Y[np.unique(np.linspace(0, len(Y) - 1, MOST_UNITS).round().astype(int))]
    masks = [np.outer(np.arange(len(Y)) == i, np.arange(Y.shape[1]) >= onset) for i in range(len(Y))]
    panels = [jlrs.fit_panel(long(Y, on), **COLUMNS) for on in masks]
    errors = {"jlrs": [panel.effect(level=0.5).estimate for panel in panels]}
    errors |= {name: [Y.std() * peer(on) for on in masks] for name, peer in peers(Y / Y.std(), onset).items()}
    sizes = {name: np.sqrt(np.mean(np.square(each))) for name, each in errors.items()}
    found = [panel.effect() for panel in panels if len(Y) >= 20]
    return {"units": len(Y), "periods": Y.shape[1], "SDID": sizes["SDID"]} | {
        **{name: size / sizes["SDID"] for name, size in sizes.items() if name != "SDID"},
        "intervals": len(found),
        "covered": sum(each.lower <= 0 <= each.upper for each in found),
        "pretrends": sum(panel.pretrend_test().pvalue <= 0.05 for panel in panels[: len(found)]),
    }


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
            "pretrend": float(panel.pretrend_test().pvalue <= 0.05),
        }
        rows, cols = np.nonzero(on)
        for by, keys in {"time": cols, "event_time": cols - on.argmax(1)[rows], "unit": rows}.items():
            each, truths = panel.effect(by), pd.Series(effects[on]).groupby(keys).mean().to_numpy()
            line[by] = np.mean((each.lower <= truths) & (truths <= each.upper))
        running = panel.effect("event_time", cumulative=True)
        truths = pd.Series(effects[on]).groupby(cols - on.argmax(1)[rows]).mean().cumsum().to_numpy()
        lines.append(line | {"cumulative": np.mean((running.lower <= truths) & (truths <= running.upper))})
        if len(lines) == replicates:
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
    else:
        panels, lines = {name: (Y := public(name), round(2 * Y.shape[1] / 3)) for name in options.panels}, {}
        if options.csv:
            frame = pd.read_csv(options.csv, header=0, names=list(COLUMNS.values())).query("treated == 0")
            panels["own"] = (
                frame.pivot(index="unit", columns="time", values="y").dropna().to_numpy(),
                options.onset,
            )
        for name, panel in panels.items():
            lines[name] = placebos(*panel)
            print(name, {key: float(f"{value:.3g}") for key, value in lines[name].items()}, flush=True)
        table = pd.DataFrame(lines).T
        print("geometric means", np.exp(np.log(table[["jlrs", "TROP", "DiD"]]).mean()).round(3).to_dict())
        print("shares", (table[["covered", "pretrends"]].sum() / table.intervals.sum()).round(3).to_dict())


if __name__ == "__main__":
    main()
