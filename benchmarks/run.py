"""Time jlrs, with its defaults, beside its peers on the same data. Writes speed-DEVICE-DTYPE.json and .png."""

import argparse
import contextlib
import importlib.util
import json
import os
from pathlib import Path

for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # these would hold the peers' BLAS back
    os.environ.pop(variable, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
from measure import limits, timed, with_peak
from scaling import EXTRAS
from workloads import WORKLOADS

_SLOW = 8  # seconds, above which a contender runs once


def threadpool_limits(*arguments):
    import threadpoolctl  # only the NumPy peers need it, and they run in float64 alone

    return threadpoolctl.threadpool_limits(*arguments)


def _warm(contender):
    """Compile, or find the best number of BLAS threads. Returns the run to time and the first run's facts."""

    def with_threads(threads):
        def run():
            with threadpool_limits(threads, "blas") if contender.blas else contextlib.nullcontext():
                return contender.run()

        return run

    run = with_threads(1)
    peak, (first, result) = with_peak(lambda: timed(run))
    if contender.blas and first < _SLOW and timed(with_threads(None))[0] < first:
        run = with_threads(None)
    return run, {"first": first, "error": float(contender.error(result)), "peak bytes": peak}


def compare(workload, rounds, machine):
    warmed = {name: _warm(contender) for name, contender in workload.contenders.items()}
    times = {name: [] for name in warmed}
    for _ in range(rounds):  # interleaved, so that the machine's drift hits all alike
        for name, (run, facts) in warmed.items():
            if times[name] and times[name][0] > _SLOW:
                continue
            once = workload.contenders[name].blas and facts["first"] > _SLOW
            times[name].append(facts["first"] if once else timed(run)[0])
    rows = {}
    for name, (_, facts) in warmed.items():
        contender, seconds = workload.contenders[name], np.array(times[name])
        compilation = 0 if contender.blas else max(facts.pop("first") - np.median(seconds), 0)
        low, median, high = np.percentile(seconds / contender.count, [0, 50, 100])
        solved = facts["error"] <= workload.accuracy
        rows[name] = facts | {
            "median": median,
            "low": low,
            "high": high,
            "compilation": compilation,
            "solved": solved,
        }
    floor = max(workload.bytes / machine["bytes a second"], workload.flops / machine["operations a second"])
    report = {
        "contenders": rows,
        "build": workload.build_seconds,
        "over the limit": rows["jlrs"]["median"] / floor,
    }
    if others := [row for name, row in rows.items() if name != "jlrs"]:
        # If no peer solved it, the longest that one tried stands in, and the true ratio is larger.
        best = min(
            [row["median"] for row in others if row["solved"]] or [max(row["median"] for row in others)]
        )
        report["ratio"] = best / rows["jlrs"]["median"]
    return report


def draw(reports, title, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(
        1, len(reports), figsize=(2.6 * len(reports), 3), squeeze=False, layout="constrained"
    )
    for ax, (name, report) in zip(axes[0], reports.items(), strict=True):
        for place, (contender, row) in enumerate(report["contenders"].items()):
            spread = [[row["median"] - row["low"]], [row["high"] - row["median"]]]
            style = {
                "color": "C1" if contender == "jlrs" else "0.6",
                "hatch": None if row["solved"] else "//",
            }
            ax.bar(place, row["median"], yerr=spread, log=True, **style)
        lowest = min(row["low"] for row in report["contenders"].values())
        ax.set_xticks(range(len(report["contenders"])), report["contenders"], rotation=45, ha="right")
        ax.set(title=f"{name}: {report['ratio']:.1f}x", ylim=(lowest / 3, None))
    figure.supylabel("seconds")
    figure.suptitle(f"{title}; hatched bars did not reach the accuracy")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("float64", "float32"), default="float64")
    parser.add_argument(
        "--quick", action="store_true", help="3 rounds, 10 s for a peer, and only the comparisons"
    )
    parser.add_argument("--only", nargs="+", choices=[*WORKLOADS, *EXTRAS])
    parser.add_argument("--out", type=Path, default=Path("."))
    options = parser.parse_args()
    dtype, device = np.dtype(options.dtype).type, jax.devices()[0]
    jax.config.update("jax_enable_x64", dtype == np.float64)
    jax.config.update("jax_default_matmul_precision", "highest")  # for the peers, as jlrs asks for it
    extras = [] if options.quick else list(EXTRAS)

    machine = {"device": device.device_kind, "cores": os.cpu_count(), "jax": jax.__version__} | limits(dtype)
    report, stem = {"machine": machine}, options.out / f"speed-{device.platform}-{options.dtype}"
    for name in options.only or [*WORKLOADS, *extras]:
        if name in WORKLOADS:
            workload = WORKLOADS[name](dtype, 10 if options.quick else 40)
            report[name] = compare(workload, 3 if options.quick else 5, machine)
            rows = report[name]["contenders"].items()
            times = ", ".join(
                f"{who} {row['median']:.3g} s{'' if row['solved'] else ' (unsolved)'}" for who, row in rows
            )
            print(f"{name}: {times}; ratio {report[name].get('ratio', np.nan):.2f}", flush=True)
        else:
            report[name] = EXTRAS[name](dtype)
            print(f"{name}: {report[name]}", flush=True)
        stem.with_suffix(".json").write_text(json.dumps(report, indent=1) + "\n")
    compared = {name: row for name, row in report.items() if "ratio" in row}
    if compared and importlib.util.find_spec("matplotlib"):
        draw(compared, f"{device.device_kind}, {options.dtype}", stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
