"""Tables of format version 1, which hold a variational fit and no draws.

Their fills and their loadings are worked out from what they hold, and a chain on their frame gives the rest.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
import scipy
from jaxtyping import Float

from jlrs._data.checks import generator
from jlrs._data.frames import Frame
from jlrs._io import fits
from jlrs._io.labels import decoded
from jlrs._jax.tracing import in_float64
from jlrs._table.choice import numbers
from jlrs._table.columns import Coded, Column, Levels, coded, numbers_of
from jlrs._table.factors import Factors
from jlrs._table.model import Model
from jlrs.losses import Gaussian, Logistic, Loss, Ordinal

ByLine = Float[np.ndarray, "lines rows"]  # an unordered column had a line for each level but the last
Arrays = Mapping[str, np.ndarray]
_NEWTON_STEPS = 20


def _rule(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    return points, weights / weights.sum()


def _lines(old: dict[str, Any], column: Column, y: np.ndarray) -> list[tuple[Hashable, Loss, np.ndarray]]:
    """The name, the kind of loss and the outcomes of each."""
    if not isinstance(column, Levels):
        return [
            (
                column.name,
                fits.rebuilt_loss(old["loss"], old["loss"]),
                (y - old.get("centre", 0)) / old.get("scale", 1),
            )
        ]
    if column.ordered:
        return [(column.name, Ordinal(len(column.levels)) if len(column.levels) > 2 else Logistic(), y)]
    found: list[tuple[Hashable, Loss, np.ndarray]] = []
    for j, level in enumerate(column.levels[:-1]):
        later = column.levels[j + 1 :]
        others = " or ".join(map(str, later)) if len(later) < 3 else f"{len(later)} others"
        found.append(
            (
                f"{column.name}={level}" + f" vs {others}" * (j > 0),
                Logistic(),
                np.where(y >= j, y == j, np.nan),
            )
        )
    return found


def _fitted(losses: Sequence[Loss], arrays: Arrays) -> list[Loss]:
    """Their parameters were stacked over each run of like losses, in the order of the places."""
    places, numbering = arrays["places"], itertools.count()
    found, ordered = [], [Gaussian()] * places.min() + [losses[j] for j in np.argsort(places)]
    for tree, run in itertools.groupby(ordered, jax.tree.structure):
        members = list(run)
        leaves = [arrays[f"refined_parameter_{next(numbering)}"] for _ in jax.tree.leaves(members[0])]
        found += [jax.tree.unflatten(tree, [leaf[i] for leaf in leaves]) for i in range(len(members))]
    return [found[place] for place in places]


def _predicted(losses: Sequence[Loss], y: ByLine, arrays: Arrays) -> tuple[ByLine, ByLine]:
    """The mean and the deviation of z, under the best normal distribution for each row's scores."""
    offsets, levels, loadings, noise = (
        arrays[f"refined_{name}"][arrays["places"]] for name in ("offsets", "levels", "loadings", "variances")
    )
    (nodes, weights), scores = _rule(7), np.zeros((y.shape[1], loadings.shape[1]))
    z, deviations = (offsets + levels)[:, None] + 0 * np.nan_to_num(y), np.full(y.shape, 1e-4)
    for _ in range(_NEWTON_STEPS):
        at, known = z[..., None] + deviations[..., None] * nodes, np.nan_to_num(y)[..., None] + 0 * nodes
        slopes = np.array([loss.derivative(*each) for loss, *each in zip(losses, at, known, strict=True)])
        slopes = np.where(np.isnan(y)[..., None], 0, slopes) / noise[:, None, None]
        curvatures = np.maximum(slopes @ (nodes * weights) / deviations, 0)
        covariances = np.linalg.inv((curvatures.T[:, None] * loadings.T) @ loadings + np.eye(scores.shape[1]))
        step = np.einsum("iab,ib->ia", covariances, (slopes @ weights).T @ loadings + scores)
        scores = scores - step / np.abs(step).max(1, keepdims=True, initial=1)
        z = (offsets + levels)[:, None] + loadings @ scores.T
        deviations = np.sqrt(np.sum(loadings @ covariances * loadings, axis=2).T + 1e-12)
    return z, deviations


def _filled(old: dict[str, Any], loss: Loss, z: ByLine, deviations: ByLine) -> np.ndarray:
    nodes, weights = _rule(31)
    at = z[..., None] + deviations[..., None] * nodes
    if old["kind"] == "measure":
        return old["centre"] + old["scale"] * z[0]
    if old["kind"] == "count":
        return float(getattr(loss, "trials", 1)) * np.asarray(loss.mean(jax.device_put(at[0]))) @ weights
    if old["kind"] == "ordered":
        below = (
            scipy.special.expit(np.asarray(getattr(loss, "thresholds", [0]))[:, None, None] - at) @ weights
        )
        return np.diff(below, axis=0, prepend=0, append=1).argmax(axis=0)
    left = np.cumprod(scipy.special.expit(-at) @ weights, axis=0)
    return np.diff(left, axis=0, prepend=1, append=0).argmin(axis=0)


def _loadings(owners: Sequence[dict[str, Any]], arrays: Arrays, draws: int) -> np.ndarray:
    """The estimate, and then draws with the stored covariances and the error in the scores' own spread."""
    rng, k, rows = np.random.default_rng(0), int(arrays["fit/effective_rank"]), len(arrays["row_places"])
    at, scales = (
        arrays["places"] - len(arrays["refined_levels"]),
        np.sqrt(arrays["fit/prior_variances"][0, :k]),
    )
    means, (values, axes) = (
        arrays["fit/table"][at, :k],
        np.linalg.eigh(arrays["fit/row_covariances"][at, :k, :k]),
    )
    errors = np.einsum(
        "vab,dvb->dva", axes * np.sqrt(np.maximum(values, 0))[:, None], rng.normal(size=(draws, len(at), k))
    )
    means, spread = means * scales, rng.normal(size=(draws, k, k))
    found = np.vstack(
        [means[None], means + errors * scales + means @ (spread + spread.mT) / (8 * rows) ** 0.5]
    )
    hidden = np.sqrt(np.sum(found**2, axis=2, keepdims=True) + np.pi**2 / 3)
    signs, of_levels = np.array([[np.sign(old.get("scale", 1)), "levels" in old] for old in owners]).T[
        ..., None
    ]
    return signs * found / np.where(of_levels, hidden, 1)


@in_float64
def migrated(frame: Frame, header: dict[str, Any], arrays: Arrays) -> tuple[Model, Coded]:
    """Today's model, with the stored loadings; and the stored fills."""
    values, olds, columns = frame.columns(), header["columns"], list[Column]()
    for old in olds:
        name, levels = decoded(old["name"]), cast(tuple[Hashable, ...], decoded(old.get("levels")))
        columns.append(
            Levels(name, levels, old["kind"] == "ordered") if levels else numbers(values[name], None)
        )
    y = coded(columns, values)
    raw = [
        own if isinstance(each, Levels) else numbers_of(values[each.name])
        for each, own in zip(columns, y.T, strict=True)
    ]
    lines = list(map(_lines, olds, columns, raw))
    (names, losses, outcomes), ends = (
        zip(*itertools.chain(*lines), strict=True),
        np.cumsum(list(map(len, lines))),
    )
    (z, deviations), fills = (
        _predicted(fitted := _fitted(losses, arrays), np.array(outcomes), arrays),
        y.copy(),
    )
    for j, (old, first, end) in enumerate(zip(olds, [0, *ends], ends, strict=False)):
        fills[:, j] = np.where(
            np.isnan(y[:, j]), _filled(old, fitted[first], z[first:end], deviations[first:end]), y[:, j]
        )
        if (
            old["kind"] == "unordered" and (each := columns[j]).margin is not None
        ):  # its line was for the first of two
            columns[j], y[:, j], fills[:, j] = (
                cast(Levels, each)._replace(levels=cast(Levels, each).levels[::-1]),
                1 - y[:, j],
                1 - fills[:, j],
            )
    model = Model.of(columns, y, None, None, generator(0), lambda _: None)
    owners = [old for old, own in zip(olds, lines, strict=True) for _ in own]
    loadings, places = (
        _loadings(owners, arrays, len(model.factors.draws)),
        (ends - 1)[[each.margin is not None for each in columns]],
    )
    # A number's loadings were on its own z, to which its noise adds the inverse of its information.
    curvatures = [
        np.mean(np.asarray(fitted[j].information(z[j], np.nan_to_num(outcomes[j])))) for j in places
    ]
    noise = arrays["fitted_variances"][arrays["places"][places]] / curvatures
    units = np.where(
        ["levels" in owners[j] for j in places], 1, np.sqrt(np.sum(loadings[0, places] ** 2, axis=1) + noise)
    )
    factors = Factors(names, loadings[0], loadings[1:], places, np.arange(len(names)), units)
    return dataclasses.replace(model, factors=factors), fills
