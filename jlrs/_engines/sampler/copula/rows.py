"""What is drawn for each row, given all that the rows have in common. Gaps in z are integrated out."""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from jlrs._engines.sampler.copula.margins import Vector
from jlrs._engines.sampler.copula.model import Cells, Draw, Grid, Parents, Rows, Scores, shifts
from jlrs._engines.sampler.factored import Factored
from jlrs._linalg.blocks import outer_triangles, triangles

_BATCH = 2**16  # numbers


class RowNumbers:
    """Random numbers for some rows. If they are `shared`, a row's result does not depend on the other rows."""

    def __init__(self, rng: np.random.Generator, shared: bool = False) -> None:
        self.rng, self._shared = rng, shared

    def uniform(self, rows: int, *shape: int) -> np.ndarray:
        return np.broadcast_to(self.rng.random((1 if self._shared else rows, *shape)), (rows, *shape))

    def normal(self, rows: int, *shape: int) -> np.ndarray:
        return np.broadcast_to(
            self.rng.standard_normal((1 if self._shared else rows, *shape)), (rows, *shape)
        )

    def gamma(self, shapes: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        if not self._shared:
            return self.rng.standard_gamma(shapes)
        distinct, places = np.unique(shapes, return_inverse=True)
        return scipy.special.gammaincinv(distinct, self.rng.random())[places]


class Precisions(NamedTuple):
    """Of each row's scores, as the inverse of a Cholesky factor."""

    inverse: Float[np.ndarray, "rank rank rows"]

    @classmethod
    def of(cls, weights: Grid, loadings: Float[np.ndarray, "variables rank"]) -> "Precisions":
        """For rows whose cells have these precisions."""
        prior = triangles(np.eye(loadings.shape[1]))[:, None]
        return cls(np.asarray(Factored.of(outer_triangles(loadings).T @ weights.T + prior).inverse))

    def at(self, rows: Int[np.ndarray, " some"]) -> "Precisions":
        return Precisions(self.inverse.take(rows, 2))

    def whiten(self, pulls: Scores) -> Scores:
        return np.einsum("abn,bn->an", self.inverse, np.ascontiguousarray(pulls.T)).T

    def colour(self, whitened: Scores) -> Scores:
        """It turns whitened pulls into means, and standard normals into errors."""
        return np.einsum("ban,bn->an", self.inverse, np.ascontiguousarray(whitened.T)).T


def of_rows(cells: Cells, draw: Draw) -> Precisions:
    return Precisions.of(cells.patterns, draw.loadings).at(cells.pattern_of)


def _distances(
    seen: Grid, effects: Grid, loadings: Grid, precision: Precisions
) -> Float[np.ndarray, "rows levels"]:
    """The squared Mahalanobis length of each level's effect, in the variables that each row has."""
    (p, k), found = loadings.shape, seen @ effects.T**2
    products = (loadings[:, :, None] * effects.T[:, None]).reshape(p, k * len(effects))
    for first in range(0, len(seen), batch := _BATCH // (products.shape[1] + 1) + 1):
        at = slice(first, first + batch)
        pulls = (seen[at] @ products).reshape(len(seen[at]), k, len(effects))
        whitened = np.ascontiguousarray(precision.inverse[..., at].transpose(2, 0, 1)) @ pulls
        found[at] -= np.einsum("ikl,ikl->il", whitened, whitened)
    return found


def _slack(cells: Cells, draw: Draw, rows: Rows) -> Float[np.ndarray, "2 rows variables"]:
    """The least and the greatest change in z that leaves each tie in its segment. Other cells have no bounds."""
    found = np.full((2, cells.seen.size), [[-np.inf], [np.inf]])
    widths = np.diff(draw.knots.ravel())[cells.starts.take(cells.tied)]
    changes = (np.arange(2)[:, None] - rows.positions.take(cells.tied)) * widths
    changes = changes.clip([[-np.inf], [0]], [[0], [np.inf]])  # against rounding
    found[:, cells.tied] = np.where(cells.unbounded, found[:, cells.tied], changes)
    return found.reshape(2, *cells.seen.shape)


def _update_level(
    cells: Cells,
    draw: Draw,
    parents: Parents,
    rows: Rows,
    c: int,
    given: tuple[Grid, Precisions],
    numbers: RowNumbers,
    carry: bool,
) -> Float[np.ndarray, "gaps levels"]:
    """One grouping's gaps, with the scores integrated out, and their chances. The residuals follow them."""
    (residuals, precision), effects, at = (
        given,
        draw.groupings[c].effects,
        np.flatnonzero(cells.codes[:, c] < 0),
    )
    thresholds, seen, old = numbers.uniform(len(at), 1), cells.seen[at], rows.codes[at, c]
    if not len(at):
        return np.zeros((0, len(effects)))
    logs, sizes = np.zeros((len(at), len(effects))), [len(each.effects) for each in draw.groupings]
    for child, family in enumerate((*own, child) for child, own in enumerate(parents)):
        if c in family:
            levels = [np.arange(sizes[c]) if each == c else rows.codes[at, each, None] for each in family]
            logs += np.log(draw.groupings[child].chances.reshape([sizes[each] for each in family])[*levels])
    fixed = seen
    if carry:
        least, most = (slack := _slack(cells, draw, rows)[:, at]) + effects[old]
        fixed = seen * np.isinf(slack).all(0)
        for j in np.flatnonzero(np.any(fixed < seen, 0)):
            logs[(effects[:, j] < least[:, j, None]) | (effects[:, j] > most[:, j, None])] = -np.inf
    own = precision if len(at) == len(residuals) else precision.at(at)
    rest = residuals[at] + effects[old] * fixed
    pulls = rest - seen * (own.colour(own.whiten(rest @ draw.loadings)) @ draw.loadings.T)
    squares = (
        np.sum(rest * pulls, 1, keepdims=True)
        - 2 * (pulls * fixed) @ effects.T
        + _distances(fixed, effects, draw.loadings, own)
    )
    power = draw.shape + seen.sum(1, keepdims=True) / 2
    chances = scipy.special.softmax(logs - power * np.log(draw.shape + squares / 2), axis=1)
    rows.codes[at, c] = new = np.sum(np.cumsum(chances[:, :-1], axis=1) < thresholds, axis=1)
    residuals[at] = rest - effects[new] * fixed
    if carry:
        widths = np.where(fixed < seen, np.diff(draw.knots.ravel())[cells.starts[at]], np.inf)
        rows.positions[at] += (effects[new] - effects[old]) / widths
    return chances


def update_levels(
    cells: Cells,
    draw: Draw,
    parents: Parents,
    rows: Rows,
    precision: Precisions,
    numbers: RowNumbers,
    carry: bool = False,
) -> tuple[Grid, list[np.ndarray]]:
    """What the effects then leave of z, and the chances of each grouping's gaps.

    A level with large effects and the row's ties hold each other still. With `carry` the ties keep their
    residuals instead of their z, and move with the level.
    """
    residuals = cells.z(draw.knots, rows.positions) - shifts(draw, rows.codes) * cells.seen
    given = residuals, precision
    return residuals, [
        _update_level(cells, draw, parents, rows, c, given, numbers, carry) for c in range(len(parents))
    ]


def explain(residuals: Grid, draw: Draw, precision: Precisions) -> tuple[Scores, Float[np.ndarray, " rows"]]:
    """The whitened means of the scores, and each row's squared Mahalanobis distance."""
    whitened = precision.whiten(residuals @ draw.loadings)
    return whitened, np.maximum(np.einsum("ij,ij->i", residuals, residuals) - np.sum(whitened**2, axis=1), 0)


def update_scores(rows: Rows, whitened: Scores, precision: Precisions, numbers: RowNumbers) -> None:
    normals = numbers.normal(*rows.scores.shape) * rows.weights[:, None] ** -0.5
    rows.scores = precision.colour(whitened + normals)


def _cut_normals(
    cells: Cells,
    draw: Draw,
    ties: Int[np.ndarray, " some"] | slice,
    means: Vector,
    roots: Vector,
    shares: Vector,
) -> Vector:
    """Some ties' positions, from normals cut to their segments. Each is drawn in its nearer tail, which is exact.

    The normals have these means and roots of their precisions, and `shares` are uniform.
    """
    starts, flat = cells.starts.take(cells.tied[ties]), draw.knots.ravel()
    start, width = (flat[starts] - means) * roots, np.diff(flat)[starts] * roots
    lower, upper = (
        np.where(cells.unbounded[0, ties], -np.inf, start),
        np.where(cells.unbounded[1, ties], np.inf, start + width),
    )
    signs = np.where(lower > -upper, -1.0, 1.0)
    below, above = map(scipy.special.ndtr, (lower * signs, upper * signs))
    drawn = signs * scipy.special.ndtri(below + (above - below) * shares)
    return (np.clip(np.where(np.isfinite(drawn), drawn, 0), lower, upper) - start) / width


def update_ties(cells: Cells, draw: Draw, rows: Rows, means: Grid, numbers: RowNumbers) -> None:
    """All at once, given the scores."""
    roots, shares = np.sqrt(rows.weights)[cells.tied // means.shape[1]], numbers.uniform(*means.shape)
    drawn = _cut_normals(cells, draw, slice(None), means.take(cells.tied), roots, shares.take(cells.tied))
    np.put(rows.positions, cells.tied, drawn)


def update_ties_in_turn(
    cells: Cells, draw: Draw, rows: Rows, given: tuple[Grid, Scores, Precisions], numbers: RowNumbers
) -> Scores:
    """With the scores integrated out, since a tie that they nearly determine would hardly move given them.

    `given` are the residuals, the whitened means of the scores and their precisions. It gives the new means.
    """
    (residuals, whitened, precision), z = given, cells.z(draw.knots, rows.positions)
    (places, variables), whitened = np.divmod(cells.tied, z.shape[1]), whitened.T.copy()
    shares, widths = numbers.uniform(*z.shape), np.diff(draw.knots.ravel())
    for j in np.unique(variables):
        at, change = places[ties := np.flatnonzero(variables == j)], np.zeros(len(z))
        loading = draw.loadings[j] @ precision.inverse
        own = 1 - np.einsum("an,an->n", loading, loading)[at]  # its precision, given the rest of its row
        means = z[at, j] - (residuals[:, j] - np.einsum("an,an->n", loading, whitened))[at] / own
        drawn = _cut_normals(cells, draw, ties, means, np.sqrt(own * rows.weights[at]), shares[at, j])
        change[at], rows.positions[at, j] = (
            (drawn - rows.positions[at, j]) * widths[cells.starts[at, j]],
            drawn,
        )
        whitened += loading * change
    return whitened.T
