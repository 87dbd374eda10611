"""Plots. Each function draws on the given matplotlib axes, or on new ones, and returns them."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import Float

from jlrs._checks import one_of, whole
from jlrs._estimator.minimize import Minimum
from jlrs._estimator.queries import factor_rows
from jlrs._estimator.result import Fit
from jlrs._estimator.selection import RankSelection
from jlrs._studies.study import Study
from jlrs._studies.sweep import Sweep
from jlrs._table.table import Table
from jlrs._types import SupportsArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "convergence",
    "coverage",
    "embedding",
    "error_against_n",
    "error_ellipses",
    "loadings",
    "qq",
    "rank_selection",
    "scores",
    "sweep",
]


def _axes(ax: "Axes | None", **labels: str) -> "Axes":
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ImportError("Plots need matplotlib: pip install matplotlib") from None
        ax = pyplot.subplots(figsize=(5, 4), layout="constrained")[1]
    ax.set(**labels)
    return ax


def _study_axes(study: Study, ax: "Axes | None", **labels: str) -> "Axes":
    failed = np.sum(~study.converged)
    return _axes(ax, title=f"{len(study.converged):,} replicates, {failed:,} failed", **labels)


def _ellipse(
    centre: Float[np.ndarray, "2"], covariance: Float[np.ndarray, "2 2"], level: float
) -> Float[np.ndarray, "2 points"]:
    """The x and y coordinates of the outline that holds `level` of a normal distribution."""
    values, vectors = np.linalg.eigh(covariance)
    angle = np.linspace(0, 2 * np.pi, 100)
    radii = np.sqrt(np.maximum(values, 0) * -2 * np.log1p(-level))
    return centre[:, None] + vectors * radii @ np.array([np.cos(angle), np.sin(angle)])


def _points(
    ax: "Axes", centres: np.ndarray, groups: Sequence[Hashable] | SupportsArray | None, size: float
) -> np.ndarray:
    """Draw them by group, and give the number of each one's colour."""
    given = np.zeros(len(centres), int) if groups is None else np.asarray(groups)
    names, colours = np.unique(given.astype(str) if given.dtype == object else given, return_inverse=True)
    for colour, name in enumerate(names):
        ax.plot(*centres[colours == colour].T, "o", markersize=size, color=f"C{colour}", label=str(name))
    if groups is not None:
        ax.legend()
    return colours


def _name_outermost(ax: "Axes", centres: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    rows = np.argsort(-np.linalg.norm(centres, axis=1))[:count]
    for row in rows:
        ax.annotate(
            str(labels[row]), centres[row], (3, 3), textcoords="offset points", fontsize=8, parse_math=False
        )
    return rows


def qq(study: Study, ax: "Axes | None" = None) -> "Axes":
    """Quantiles of the whitened errors, pooled over coordinates, against the standard normal's."""
    from scipy.special import ndtr

    ax = _study_axes(study, ax, xlabel="standard normal quantile", ylabel="quantile of whitened errors")
    white = study.whitened().ravel()
    normal = np.linspace(-4, 4, 81)
    normal = normal[ndtr(-np.abs(normal)) * len(white) >= 1]
    ax.axline((0, 0), slope=1, color="0.5", linewidth=1)
    ax.plot(normal, np.quantile(white, ndtr(normal)), ".")
    return ax


def coverage(study: Study, ax: "Axes | None" = None) -> "Axes":
    """Coverage against the nominal level: the mean and range over targets, and the joint ellipsoid's."""
    ax = _study_axes(study, ax, xlabel="nominal level", ylabel="coverage")
    levels = np.append(np.linspace(0.5, 0.95, 10), 0.99)
    covered = np.array([study.coverage(level) for level in levels])
    ax.axline((0.5, 0.5), slope=1, color="0.5", linewidth=1)
    ax.fill_between(levels, covered.min(1), covered.max(1), alpha=0.25, label="range over targets")
    ax.plot(levels, covered.mean(1), "o-", label="intervals")
    if np.isfinite(study.information).all():
        ax.plot(levels, [study.ellipsoid_coverage(level) for level in levels], "s--", label="joint ellipsoid")
    ax.legend()
    return ax


def error_ellipses(
    study: Study, ax: "Axes | None" = None, *, coordinates: tuple[int, int] = (0, 1), level: float = 0.95
) -> "Axes":
    """Two coordinates of the errors, with their own ellipse and the one that theory predicts."""
    pair = list(coordinates)
    ax = _study_axes(study, ax, xlabel=f"√n × error, coordinate {pair[0]}", ylabel=f"coordinate {pair[1]}")
    errors = study.errors[study.converged][:, pair]
    theory = study._covariance[np.ix_(pair, pair)]
    ax.plot(*errors[:3000].T, ".", markersize=2, color="0.6")
    ax.plot(*_ellipse(np.zeros(2), theory, level), label=f"theory, {100 * level:g}%")
    ax.plot(*_ellipse(errors.mean(0), np.cov(errors.T), level), "--", label="observed")
    ax.legend()
    return ax


def error_against_n(studies: Sequence[Study], ax: "Axes | None" = None) -> "Axes":
    """The distance from the truth in studies of different n, beside the theory's sqrt(trace(inv(H*)) / n)."""
    failed = sum(np.sum(~study.converged) for study in studies)
    ax = _axes(ax, xlabel="measurements, n", ylabel="root mean squared distance", title=f"{failed:,} failed")
    studies = sorted(studies, key=lambda study: study.n)
    sizes = [study.n for study in studies]
    ax.loglog(sizes, [np.sqrt(np.trace(s._covariance) / s.n) for s in studies], label="theory")
    ax.loglog(sizes, [study.distance for study in studies], "o", label="observed")
    ax.legend()
    return ax


def sweep(
    sweep: Sweep,
    quantity: str = "coverage",
    ax: "Axes | None" = None,
    *,
    x: str | None = None,
    target: int | None = None,
    level: float = 0.95,
) -> "Axes":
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
    ax = _axes(ax, xlabel=x, ylabel=quantity)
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
        ax.legend()
    return ax


def convergence(
    results: Mapping[str, Fit | Minimum], quantity: str = "gradient_norm", ax: "Axes | None" = None
) -> "Axes":
    """The histories of named results of `fit` or `minimize`, on a log scale.

    `quantity` is "gradient_norm", "metric", or "objective" for the gap to the lowest value reached. Results that
    `vmap` has stacked are drawn as their median, in a band from the 10th to the 90th percentile.
    """
    one_of("quantity", quantity, ("gradient_norm", "metric", "objective"))
    curves = {name: getattr(result.history, quantity, None) for name, result in results.items()}
    if any(curve is None for curve in curves.values()):
        raise ValueError(
            f"A result has no {quantity} in its history: fit with history=True, or with a function."
        )
    floors = collections.defaultdict[tuple[int, ...], np.ndarray | float](
        lambda: np.inf if quantity == "objective" else 0.0
    )
    if quantity == "objective":  # each member of a stack has its own data, and so its own least value
        for values in map(np.asarray, curves.values()):
            least = np.fmin.reduce(values, -1, keepdims=True)
            floors[values.shape[:-1]] = np.fmin(floors[values.shape[:-1]], least)
    ax = _axes(
        ax, xlabel="step", ylabel="objective gap" if quantity == "objective" else quantity.replace("_", " ")
    )
    for name, curve in curves.items():
        values = np.asarray(curve) - floors[np.shape(results[name].steps)]
        if (stacked := np.ndim(results[name].steps)) == 0:
            ax.plot(values, label=name)
            continue
        # A member that has stopped stays where it ended.
        steps, values = np.ravel(results[name].steps), values.reshape(-1, *values.shape[stacked:])
        held = np.minimum(np.arange(min(steps.max() + 1, values.shape[1])), steps[:, None])
        bands = np.nanquantile(values[np.arange(len(steps))[:, None], held], [0.1, 0.5, 0.9], axis=0)
        for low, median, high in bands.reshape(3, held.shape[1], -1).transpose(2, 0, 1):
            (line,) = ax.plot(median, label=name)
            ax.fill_between(np.arange(len(low)), low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_yscale("log", nonpositive="mask")
    ax.legend()
    return ax


def rank_selection(selection: RankSelection, ax: "Axes | None" = None) -> "Axes":
    """The held-out loss of each rank from `select_rank`, with its error beside the best, and the BIC."""
    table, ax = (
        selection.table,
        _axes(ax, xlabel="rank", ylabel="held-out loss", title=f"chosen: {selection.rank}"),
    )
    ranks = list(map(str, table["rank"]))
    ax.errorbar(ranks, table.held_out_loss, table.stderr, marker="o", capsize=3)
    other = ax.twinx()
    other.plot(ranks, table.bic, "s--", color="C1")
    other.set_ylabel("BIC", color="C1")
    return ax


def embedding(
    fit: Fit,
    rows: Iterable[Hashable] | None = None,
    cols: Iterable[Hashable] | None = None,
    *,
    coordinates: tuple[int, int] = (0, 1),
    level: float = 0.95,
    groups: Sequence[Hashable] | SupportsArray | None = None,
    names: int = 10,
    ax: "Axes | None" = None,
) -> "Axes":
    """Rows of the factor in two of its columns, with confidence ellipses.

    `rows` and `cols` pick them as in `Fit.row_covariance`; `groups` colours them; the `names` outermost
    ones are labelled. With a prior, `coordinates` count the columns that were kept.
    """
    kept = np.arange(fit.factor.shape[1]) if fit.prior is None else np.flatnonzero(fit.prior.factor)
    if len(kept) <= max(coordinates):
        raise ValueError(f"The factor has {len(kept)} columns, so coordinates={coordinates} cannot be drawn.")
    pair, labels = kept[list(coordinates)], fit.to_frame()["name"].to_numpy()
    ax = _axes(
        ax, xlabel=f"factor {pair[0] + 1}", ylabel=f"factor {pair[1] + 1}", title=f"{100 * level:g}% ellipses"
    )
    ellipses, labels = (
        fit.row_ellipses(rows, cols),
        labels[factor_rows(fit._solution, fit._metadata, rows, cols).selector],
    )
    centres, covariances = (
        np.asarray(ellipses.centres)[:, pair],
        np.asarray(ellipses.covariances)[:, pair][:, :, pair],
    )
    for row, colour in enumerate(_points(ax, centres, groups, 4)):
        if np.isfinite(covariances[row]).all():
            outline = _ellipse(centres[row], covariances[row], level)
            ax.fill(*outline, facecolor="none", edgecolor=f"C{colour}", alpha=0.35, linewidth=0.6)
    _name_outermost(ax, centres, labels, names)
    return ax


def loadings(
    table: Table, rotation: str | None = None, *, level: float = 0.95, ax: "Axes | None" = None
) -> "Axes":
    """A table's loadings as coloured cells, each with its value if its interval excludes zero."""
    found = table.loadings(rotation, level=level)
    if (k := table.effective_rank) == 0:
        raise ValueError("The table has no factor, and so no loadings to draw.")
    values, names, own = np.asarray(found.estimate), found.to_frame()["column"][::k], ax is None
    ax = _axes(
        ax, xlabel="factor", title=f"Loadings, with values where\n{100 * level:g}% intervals exclude 0"
    )
    if own:
        cast("Figure", ax.figure).set_size_inches(max(5, 2 + 0.5 * k), max(3, 1 + 0.22 * len(values)))
    limit = max(np.abs(values).max(), 1)
    ax.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.set_xticks(range(k), map(str, range(1, k + 1)))
    ax.set_yticks(range(len(values)), map(str, names), parse_math=False)
    for row, col in np.argwhere(np.asarray(found.lower) * np.asarray(found.upper) > 0):
        colour = "white" if abs(values[row, col]) > 0.6 * limit else "black"
        ax.text(col, row, f"{values[row, col]:.2f}", ha="center", va="center", fontsize=8, color=colour)
    return ax


def scores(
    table: Table,
    rotation: str | None = None,
    *,
    coordinates: tuple[int, int] = (0, 1),
    level: float = 0.95,
    groups: Sequence[Hashable] | SupportsArray | None = None,
    names: int = 5,
    ax: "Axes | None" = None,
) -> "Axes":
    """A table's rows on two factors. `groups` colours them; the `names` outermost get labels and intervals."""
    if table.effective_rank <= max(coordinates):
        raise ValueError(
            f"coordinates={coordinates} count from 0, and the table's rank is {table.effective_rank}."
        )
    found = table.scores(rotation=rotation, level=level)
    centres, reach = (
        np.asarray(each)[:, coordinates] for each in (found.estimate, found.upper - found.estimate)
    )
    ax = _axes(
        ax,
        xlabel=f"factor {coordinates[0] + 1}",
        ylabel=f"factor {coordinates[1] + 1}",
        title=f"Scores, with {100 * level:g}% intervals",
    )
    _points(ax, centres, groups, min(4, 80 / len(centres) ** 0.5))
    outermost = _name_outermost(
        ax, centres, found.to_frame()["row"].to_numpy()[:: table.effective_rank], names
    )
    (x, y), (across, up) = centres[outermost].T, reach[outermost].T
    ax.errorbar(x, y, up, across, fmt="none", color="0.4", linewidth=0.7)
    return ax
