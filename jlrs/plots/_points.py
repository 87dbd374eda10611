"""Scatter plots whose groups can be told apart and whose names do not collide."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias, cast

import numpy as np
from jaxtyping import Float, Int

from jlrs._data.alignment import as_index, find, is_numbered, lacking
from jlrs._data.columns import categories, wrapped
from jlrs._data.frames import line_labels
from jlrs._jax.types import SupportsArray
from jlrs.plots._axes import COLOURS, GREY, Axes, Figure, legend

Points: TypeAlias = Float[np.ndarray, "points 2"]
GroupsLike: TypeAlias = Sequence[Hashable] | Mapping[Hashable, Hashable] | SupportsArray
_MARKERS = "os^Dv"  # their number is prime to that of the colours, so 35 groups differ
_DISTANCES = (4, 12, 22, 34, 50, 70)  # in points, from a marker to its name; all but the first get a line
_ANGLES = np.radians([30, -30, 150, -150, 0, 180, 90, -90, 60, -60, 120, -120])


def by_label(groups: GroupsLike | None, labels: Iterable[Hashable]) -> GroupsLike | None:
    """The points' groups, from a dict or a series that names some of them. Anything else goes by position."""
    wanted, index = as_index(labels), line_labels(groups)
    if index is None:
        return [groups.get(label) for label in wanted] if isinstance(groups, Mapping) else groups
    found = find(index, wanted)
    if is_numbered(index) and (found < 0).any():
        return groups
    if (found < 0).all() or ((found < 0).any() and (not index.is_unique or index.dtype.kind in "iu")):
        raise lacking("groups", "label", index, wanted, found)
    return wrapped(groups).to_pandas().reset_index(drop=True).reindex(found)


def draw_points(
    ax: Axes, centres: Points, groups: GroupsLike | None, size: float, rest: str = "no group"
) -> list[str]:
    """Draw them by group, and give each one's colour. Those without a group are grey, and are called `rest`."""
    if groups is None:
        ax.plot(*centres.T, "o", markersize=size, markeredgewidth=0, color=COLOURS[0])
        return [COLOURS[0]] * len(centres)
    levels, codes, _ = categories(groups)
    if len(codes) != len(centres):
        raise ValueError(f"groups has {len(codes)} values, but there are {len(centres)} points.")
    colours = {code: COLOURS[place % len(COLOURS)] for place, code in enumerate(np.unique(codes[codes >= 0]))}
    for (code, colour), marker in zip((colours | {-1: GREY}).items(), itertools.cycle(_MARKERS)):
        if (codes == code).any():
            name = str(levels[code]) if code >= 0 else rest
            ax.plot(
                *centres[codes == code].T,
                marker,
                markersize=size,
                markeredgewidth=0,
                color=colour,
                label=name,
            )
    legend(ax)
    return [colours.get(code, GREY) for code in codes]


def draw_sides(ax: Axes, sides: Sequence[Points], names: Sequence[str]) -> list[str]:
    """Rows and columns, each with a marker that shrinks with their number. The fewer lie on top."""
    for points, name, marker, colour in zip(sides, names, "o^", COLOURS, strict=False):
        size, layer = float(np.clip(60 / len(points) ** 0.5, 1.5, 6)), 2 + 1 / len(points)
        ax.plot(
            *points.T,
            marker,
            markersize=size,
            markeredgewidth=0,
            color=colour,
            label=name,
            zorder=layer,
            alpha=0.8,
        )
    legend(ax)
    return [COLOURS[0]] * len(sides[0]) + [COLOURS[1]] * len(sides[1])


def outermost(centres: Points, count: int) -> Int[np.ndarray, " count"]:
    """Points that are far from the middle and from each other."""
    distances, chosen = np.linalg.norm(centres - centres.mean(axis=0), axis=1), []
    for _ in range(min(count, len(centres))):
        chosen.append(best := int(np.argmax(distances)))
        distances = np.minimum(distances, np.linalg.norm(centres - centres[best], axis=1))
        distances[best] = -1
    return np.array(chosen, int)


def name_points(ax: Axes, centres: Points, names: dict[int, Hashable]) -> None:
    """Each name goes to the nearest place that is inside the axes, clear of other text, and hides few points."""
    from matplotlib.patheffects import withStroke
    from matplotlib.transforms import Bbox

    figure = cast("Figure", ax.figure)
    figure.draw_without_rendering()  # so that the limits and the layout are final
    pixels, unit, frame = ax.transData.transform(centres), figure.dpi / 72, ax.get_window_extent()
    taken = [box.get_window_extent()] if (box := ax.get_legend()) else []
    halo = [withStroke(linewidth=2, foreground="white")]
    for row, name in names.items():
        text = ax.annotate(
            str(name), centres[row], (0, 0), textcoords="offset points", fontsize=8, parse_math=False
        )
        text.set(ha="center", va="center", path_effects=halo, in_layout=False)
        half, options = np.array(text.get_window_extent().size) / 2 + unit, []
        for distance, angle in itertools.product(_DISTANCES, _ANGLES):
            direction = np.array([np.cos(angle), np.sin(angle)])
            edge = distance * unit * direction
            middle = pixels[row] + edge + half * direction / np.abs(direction).max()
            place = Bbox([middle - half, middle + half])
            clashes = place.count_overlaps(taken) + 2 - frame.count_contains(place.get_points())
            hidden = place.padded(2 * unit).count_contains(pixels)
            options.append(((clashes, distance + 8 * hidden), place, middle - pixels[row], distance))
        _, place, offset, distance = min(options, key=lambda option: option[0])
        text.set_position(tuple(offset / unit))
        taken.append(place)
        if distance > _DISTANCES[0]:
            end = np.clip(pixels[row], place.min, place.max) - pixels[row]
            line = {"arrowstyle": "-", "linewidth": 0.4, "color": "0.3", "shrinkA": 0, "shrinkB": 2}
            ax.annotate("", centres[row], end / unit, textcoords="offset points", arrowprops=line)
