"""Plots of fitted tables."""

from collections.abc import Hashable, Sequence
from typing import cast

import numpy as np

from jlrs._data.checks import generator, whole
from jlrs._jax.types import Seed
from jlrs._table.columns import Column, Levels
from jlrs._table.table import Table
from jlrs.plots._axes import COLOURS, GREY, Axes, Figure, axes, legend, panels
from jlrs.plots._points import GroupsLike, by_label, draw_points, name_points, outermost

_MOST_PANELS, _MOST_NAMED = 60, 15


def loadings(
    table: Table, rotation: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """A table's loadings as coloured cells, each with its value if its interval excludes zero."""
    found = table.loadings(rotation, level=level)
    if (k := table.effective_rank) == 0:
        raise ValueError("The table has no factor, and so no loadings to draw.")
    values, names, own = np.asarray(found.estimate), found.to_frame()["column"][::k], ax is None
    ax = axes(ax, xlabel="factor", title=f"Loadings, with values where\n{100 * level:g}% intervals exclude 0")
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
    groups: GroupsLike | None = None,
    names: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """A table's rows on two factors. `groups` colours them; the `names` outermost get labels and intervals."""
    if table.effective_rank <= max(coordinates):
        raise ValueError(
            f"coordinates={coordinates} count from 0, and the table's rank is {table.effective_rank}."
        )
    found = table.scores(rotation=rotation, level=level)
    centres, reach = (
        np.asarray(each)[:, coordinates] for each in (found.estimate, found.upper - found.estimate)
    )
    ax = axes(
        ax,
        xlabel=f"factor {coordinates[0] + 1}",
        ylabel=f"factor {coordinates[1] + 1}",
        title=f"Scores, with {100 * level:g}% intervals",
    )
    named, labels = outermost(centres, names), found.to_frame()["row"].to_numpy()[:: table.effective_rank]
    draw_points(ax, centres, by_label(groups, labels), min(5, 100 / len(centres) ** 0.5))
    (x, y), (across, up) = centres[named].T, reach[named].T
    ax.errorbar(x, y, up, across, fmt="none", color=GREY, linewidth=0.7)
    name_points(ax, centres, {row: labels[row] for row in named})
    return ax


def _compare(ax: Axes, column: Column, observed: np.ndarray, drawn: np.ndarray) -> None:
    """Shares of each value, if there are few; otherwise of each bin."""
    margin, colours = column.margin, (COLOURS[0], COLOURS[1])
    if margin is None or margin.atoms.all():
        values = np.arange(len(column.levels)) if isinstance(column, Levels) else column.margin.low
        names = column.levels if isinstance(column, Levels) else [f"{each:g}" for each in values]
        for y, shift, colour, label in zip(
            (observed, drawn), (-0.2, 0.2), colours, ("observed", "drawn"), strict=True
        ):
            shares = np.mean(y.reshape(-1, 1) == values, axis=0)
            ax.bar(np.arange(len(values)) + shift, shares, 0.4, color=colour, label=label)
        if len(values) <= _MOST_NAMED:
            slant = 40 * (sum(len(str(name)) for name in names) > 20)
            ax.set_xticks(range(len(values)), map(str, names), parse_math=False, rotation=slant)
        return
    both = np.append(observed, np.quantile(drawn, [0.005, 0.995], method="nearest"))
    bins = np.linspace(both.min(), both.max(), 1 + min(int(2 * len(observed) ** (1 / 3)) + 3, 30))
    if margin.whole:  # each bin then holds as many whole numbers as the next
        step = np.ceil(bins[1] - bins[0])
        bins = np.arange(both.min() - 0.5, both.max() + step, step)
    ax.stairs(
        np.histogram(observed, bins)[0] / observed.size,
        bins,
        fill=True,
        color=colours[0],
        alpha=0.45,
        label="observed",
    )
    ax.stairs(np.histogram(drawn, bins)[0] / drawn.size, bins, color=colours[1], linewidth=1.5, label="drawn")


def imputations(
    table: Table, columns: Sequence[Hashable] | None = None, *, draws: int = 20, key: Seed = 0
) -> Figure:
    """The observed values beside the drawn ones, for each variable with gaps or each of `columns`.

    They differ if the gaps depend on other variables. Look for differences that nothing explains.
    """
    model, values = table._model, table._frame.columns()
    gaps = {each.name: j for j, each in enumerate(model.columns) if not values[each.name].seen.all()}
    names = list(gaps) if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if not names or not set(names) <= set(gaps):
        raise ValueError(f"Only variables with gaps can be drawn, and those are {list(gaps)}.")
    if len(names) > _MOST_PANELS:
        raise ValueError(f"{len(names)} variables have gaps: name at most {_MOST_PANELS} of them in columns.")
    drawn = np.array(list(model.drawn(model.y, model.groups, whole("draws", draws), generator(key, 1))))
    figure = panels(len(names))
    for name, ax in zip(names, figure.axes, strict=True):
        y, hidden = model.y[:, gaps[name]], ~values[name].seen
        axes(ax, title=f"{name} ({hidden.sum():,} missing)", ylabel="share")
        _compare(ax, model.columns[gaps[name]], y[~np.isnan(y)], drawn[:, hidden, gaps[name]])
    legend(figure.axes[0])
    return figure
