"""Plots of studies and sweeps."""

import collections
from collections.abc import Sequence

import numpy as np
import scipy

from jlrs._data.checks import one_of, whole
from jlrs._studies.study import Study
from jlrs._studies.sweep import Sweep
from jlrs.plots._axes import Axes, axes, ellipse, legend


def _study_axes(study: Study, ax: Axes | None, **labels: str) -> Axes:
    failed = np.sum(~study.converged)
    return axes(ax, title=f"{len(study.converged):,} replicates, {failed:,} failed", **labels)


def qq(study: Study, ax: Axes | None = None) -> Axes:
    """Quantiles of the whitened errors, pooled over coordinates, against the standard normal's."""
    ax = _study_axes(study, ax, xlabel="standard normal quantile", ylabel="quantile of whitened errors")
    white = study.whitened().ravel()
    normal = np.linspace(-4, 4, 81)
    normal = normal[scipy.special.ndtr(-np.abs(normal)) * len(white) >= 1]
    ax.axline((0, 0), slope=1, color="0.5", linewidth=1)
    ax.plot(normal, np.quantile(white, scipy.special.ndtr(normal)), ".")
    return ax


def coverage(study: Study, ax: Axes | None = None) -> Axes:
    """Coverage against the nominal level: the mean and range over targets, and the joint ellipsoid's."""
    ax = _study_axes(study, ax, xlabel="nominal level", ylabel="coverage")
    levels = np.append(np.linspace(0.5, 0.95, 10), 0.99)
    covered = np.array([study.coverage(level) for level in levels])
    ax.axline((0.5, 0.5), slope=1, color="0.5", linewidth=1)
    ax.fill_between(levels, covered.min(1), covered.max(1), alpha=0.25, label="range over targets")
    ax.plot(levels, covered.mean(1), "o-", label="intervals")
    if np.isfinite(study.information).all():
        ax.plot(levels, [study.ellipsoid_coverage(level) for level in levels], "s--", label="joint ellipsoid")
    legend(ax)
    return ax


def error_ellipses(
    study: Study, ax: Axes | None = None, *, coordinates: tuple[int, int] = (0, 1), level: float = 0.95
) -> Axes:
    """Two coordinates of the errors, with their own ellipse and the one that theory predicts."""
    pair = list(coordinates)
    ax = _study_axes(study, ax, xlabel=f"√n × error, coordinate {pair[0]}", ylabel=f"coordinate {pair[1]}")
    errors = study.errors[study.converged][:, pair]
    theory = study._covariance[np.ix_(pair, pair)]
    ax.plot(*errors[:3000].T, ".", markersize=2, color="0.6")
    ax.plot(*ellipse(np.zeros(2), theory, level), label=f"theory, {100 * level:g}%")
    ax.plot(*ellipse(errors.mean(0), np.cov(errors.T), level), "--", label="observed")
    legend(ax)
    return ax


def error_against_n(studies: Sequence[Study], ax: Axes | None = None) -> Axes:
    """The distance from the truth in studies of different n, beside the theory's sqrt(trace(inv(H*)) / n)."""
    failed = sum(np.sum(~study.converged) for study in studies)
    ax = axes(ax, xlabel="measurements, n", ylabel="root mean squared distance", title=f"{failed:,} failed")
    studies = sorted(studies, key=lambda study: study.n)
    sizes = [study.n for study in studies]
    ax.loglog(sizes, [np.sqrt(np.trace(s._covariance) / s.n) for s in studies], label="theory")
    ax.loglog(sizes, [study.distance for study in studies], "o", label="observed")
    legend(ax)
    return ax


def sweep(
    sweep: Sweep,
    quantity: str = "coverage",
    ax: Axes | None = None,
    *,
    x: str | None = None,
    target: int | None = None,
    level: float = 0.95,
) -> Axes:
    """A statistic along one axis of a sweep, by default the first, with a line for each setting of the others.

    `quantity` is "coverage", "width", "bias" or "rmse": that of one target, by its position, or of all together.
    The bars are two Monte Carlo standard errors long on each side.
    """
    one_of("quantity", quantity, ("coverage", "width", "bias", "rmse"))
    if not sweep.axes:
        raise ValueError("The sweep has no axis to draw along: give one of its arguments as a list.")
    one_of("x", x := x or next(iter(sweep.axes)), sweep.axes)
    count = len(next(iter(sweep.studies.values())).truth)
    if target is not None and whole("target", target, 0) >= count:
        raise ValueError(f"target is {target}, but the sweep has {count} targets.")
    pooled, labels = slice(None) if target is None else slice(target, target + 1), sweep.axes[x]
    numeric, lines = all(isinstance(label, int | float) for label in labels), collections.defaultdict(list)
    for cell, study in sweep.studies.items():
        settings = dict(zip(sweep.axes, cell, strict=True))
        place = settings.pop(x)
        name = ", ".join(f"{axis} = {label}" for axis, label in settings.items())
        lines[name].append(
            (place if numeric else labels.index(place), *study._statistic(quantity, level, pooled))
        )
    ax = axes(ax, xlabel=x, ylabel=quantity)
    for name, points in lines.items():
        places, means, errors = np.transpose(sorted(points))
        ax.errorbar(places, means, 2 * errors, fmt="o-" if numeric else "o", capsize=3, label=name)
    if quantity == "coverage":
        ax.axhline(level, color="0.5", linewidth=1)
    if numeric and places.max() >= 8 * places.min() > 0:
        ax.set_xscale("log")
        ax.set_xticks([], minor=True)
    ax.set_xticks(places, [f"{place:g}" for place in places] if numeric else list(map(str, labels)))
    if len(sweep.axes) > 1:
        legend(ax)
    return ax
