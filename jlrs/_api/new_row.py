"""`Fit.new_row` and its kin: the outcomes of rows that were not in the fit, lined up with its columns."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._api import new_measurements
from jlrs._api.confidence import on_response_scale
from jlrs._api.errors.choice import errors_for, warn_of
from jlrs._api.errors.interface import Errors, Given
from jlrs._api.new_measurements import Selection
from jlrs._data import features as reading
from jlrs._data.alignment import Lines, Places, as_index, find, is_numbered, on_axis
from jlrs._data.arguments import KnownParts, read_data
from jlrs._data.checks import confidence_level, numbers, one_of
from jlrs._data.covariates import CovariatesLike
from jlrs._data.frames import axes, is_frame, shape_of
from jlrs._data.labels import Labels, Sides
from jlrs._data.layout import Cells, Layout
from jlrs._data.metadata import Metadata
from jlrs._display import reports
from jlrs._inference.results import Interval, interval_of
from jlrs._jax.derivatives import refuse_derivatives
from jlrs._jax.imports import pd
from jlrs._jax.padding import capacity
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import cast_floats, concrete, on_device, replace
from jlrs._jax.types import AnyArray, Numbers
from jlrs._measurements import Entries
from jlrs._model.assembly import likelihood_of
from jlrs._model.observations import Observations
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs.losses import Gaussian, Loss, LossLike, _resolve


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Block(Layout):
    """Every cell of some new rows. A matrix has the shape of their outcomes, and a vector serves each row."""

    row: Layout

    @property
    def length(self) -> int:
        return self.row.count

    def places(self, name: str, length: int, index: "pd.Index | None") -> Places | None:
        if index is not None and index.nlevels == 2 and length > self.length:  # a stack of the block
            return super().places(name, length, index)
        found = self.row.places(name, length, index)
        if found is None and length != self.length:
            raise ValueError(
                f"{name} has {length} values, but there are {self.length} measurements in each row."
            )
        return np.tile(np.arange(length) if found is None else found, self.count // self.length)


def _block(y: Numbers, row: Layout, names: list[Hashable], labelled: bool) -> tuple[AnyArray, _Block]:
    """The outcomes of one row or of several, with their columns in the order of `names`."""
    block, (index, columns) = numbers("y", y), axes(y)
    if block.ndim not in (1, 2) or block.shape[-1] != row.count or not len(block):
        raise ValueError(f"y has shape {block.shape}, but there are {row.count} measurements in each row.")
    if block.ndim == 1:
        block, order, index, columns = block[None], row.places("y", row.count, index), None, None
    else:
        known = labelled or (columns is not None and set(columns) == set(names))
        order = on_axis("y", "column", columns, names) if known else None
    order, height = np.arange(row.count) if order is None else order, len(block)
    labels = Labels(
        tuple(range(height) if index is None else index), tuple(names if columns is None else columns)
    )
    across = np.arange(row.count) if columns is None else order
    cells = Cells(np.arange(height).repeat(row.count), np.tile(across, height), (height, block.shape[1]))
    labelled |= columns is not None
    return block[:, order], _Block(block.size, None, cells, labels if labelled else None, row.sides, row=row)


def _problem(
    solution: Solution,
    metadata: Metadata,
    X: Entries,
    y: AnyArray,
    weights: AnyArray | None,
    loss: Loss,
    parts: KnownParts,
) -> Problem:
    data = read_data(Layout(len(X)), X, y, weights)
    likelihood = likelihood_of(loss, Observations(data.y, data.weights))
    predictor = new_measurements.predictor_of(solution, metadata, X, parts)
    predictor = replace(predictor, origin=solution.problem.predictor.origin)
    return cast_floats(Problem(predictor, likelihood, solution.problem.penalty), solution.problem.dtype)


class Outcomes(NamedTuple):
    """The arguments that describe new rows' measurements."""

    y: Numbers
    features: CovariatesLike | None = None
    loss: LossLike | None = None
    parts: KnownParts = KnownParts()
    weights: Numbers | None = None


def _features(solution: Solution, metadata: Metadata, new: Outcomes, count: int) -> AnyArray:
    """A line for each new row. Those of one row may be a dict or a series of its features."""
    terms, dtype, given = metadata.features[0], solution.problem.dtype, cast(Any, new.features)
    if given is not None and not terms:
        raise ValueError("The fit had no features for this side of the matrix: leave out features.")
    if given is None:
        return np.full((count, reading.width(terms)), np.nan, dtype)
    single, labels = len(shape_of(new.y)) < 2, axes(new.y).index
    if single and not is_frame(given) and len(shape_of(given)) < 2:
        named = hasattr(given, "items")
        given = {name: [value] for name, value in given.items()} if named else [given]
    labels = None if single or labels is None or is_numbered(labels) else list(labels)
    return reading.read("features", given, labels, count, terms).matrix[:count].astype(dtype)


def _rows(
    solution: Solution, metadata: Metadata, cols: Selection, new: Outcomes
) -> Iterator[tuple[Problem, Given, Callable[[], Predictor]]]:
    """For each new row: its outcomes, its features, and what gives z in all of the columns."""
    (y, _, loss, parts, weights), parameters, shape = new, solution.parameters, shape_of(new.y)
    if parameters.structure.parts > 1:
        raise ValueError("new_row is for real matrices: refit with the new row's entries among the rest.")
    if parameters.rank + parameters.row_effects == 0:
        raise ValueError("The model has rank 0 and no row effects, so a new row has nothing to estimate.")
    places = new_measurements.positions(metadata, 1, cols)
    if len(places) == 0 and shape == (0,):
        places, y, loss, weights = np.zeros(1, int), [np.nan], None, None
        parts = KnownParts(0 if metadata.terms else None, 0)
    X = Entries(np.zeros(len(places), int), places, parameters.structure.shape)
    columns = metadata.labels.columns if metadata.labels else range(X.shape[1])
    labels = Labels((), tuple(columns))  # the row is none of the fit's
    row = Layout(len(X), Lines.of(cols), X._layout().cells, labels, metadata.sides._replace(unordered=False))
    row = row.beside(
        y if len(shape) == 1 else None,
        *(each for each in (weights, *parts.containers()) if len(shape_of(each)) == 1),
    )
    names = [columns[j] for j in np.asarray(X.cols)] if concrete(X) else list[Hashable](range(len(X)))
    block, layout = _block(y, row, names, metadata.labels is not None)
    loss = _resolve(loss or solution.loss)._aligned(layout)
    given = layout.aligned("weights", weights), parts.aligned(metadata.terms, layout)
    given = jax.tree.map(
        lambda values: numbers("An argument", values), given, is_leaf=lambda node: type(node) is list
    )

    seen = ~np.isnan(block) if concrete(block) else np.ones(block.shape, bool)
    size, features = (
        min(capacity(max(int(seen.sum(1).max()), 1)), len(X)),
        _features(solution, metadata, new, len(block)),
    )

    def part(i: int, at: np.ndarray) -> tuple[Entries, Loss, AnyArray | None, KnownParts]:
        own_loss, (own_weights, own_parts) = jax.tree.map(
            lambda values: values[i * len(X) + at] if np.shape(values)[:1] == (block.size,) else values,
            (loss, given),
        )
        return (
            Entries(np.zeros(len(at), int), host_if_whole(X.cols)[at], X.shape),
            own_loss,
            own_weights,
            own_parts,
        )

    def everywhere(i: int) -> Predictor:
        cells, _, _, own_parts = part(i, np.arange(len(X)))
        return cast_floats(
            new_measurements.predictor_of(solution, metadata, cells, own_parts), solution.problem.dtype
        )

    for i, own in enumerate(seen):
        # A gap takes a copy of some measurement at a weight of 0, so that all rows share their programs.
        at = np.pad(np.flatnonzero(own), (0, size - own.sum()), constant_values=np.argmax(own))
        cells, own_loss, own_weights, own_parts = part(i, at)
        if not own.any():
            own_loss, own_weights, own_parts = Gaussian(), None, jax.tree.map(np.zeros_like, own_parts)
        values = block[i][at] if own.any() else np.zeros(size)
        problem = _problem(solution, metadata, cells, values, own_weights, own_loss, own_parts)
        if not seen.all():
            problem = problem.with_observations(
                problem.observations.reweighted(on_device(np.arange(size) < own.sum()))
            )
        problem = refuse_derivatives(problem, "new_row", "fit the row with the rest")
        yield problem, features[i], functools.partial(everywhere, i)


def _errors(solution: Solution, metadata: Metadata) -> Errors:
    solution = refuse_derivatives(solution, "new_row", "fit the row with the rest")
    return errors_for(solution, metadata, "posterior" if metadata.penalised else "wald")


def _row_labels(y: Numbers, count: int) -> tuple[Hashable, ...]:
    return tuple(range(count) if (rows := axes(y).index) is None else rows)


def score_row(
    solution: Solution, metadata: Metadata, cols: Selection, new: Outcomes, level: Numbers
) -> Interval:
    """`Fit.new_row`."""
    parameters, errors, several = solution.parameters, _errors(solution, metadata), len(shape_of(new.y)) == 2
    found = [errors.row_scores(row, given) for row, given, _ in _rows(solution, metadata, cols, new)]
    xp = np if concrete(found) else jnp
    estimate, stderr, doubts = (xp.stack(each) for each in zip(*found, strict=True))
    warn_of(doubts, solution)
    titles = tuple(f"score {j + 1}" for j in range(parameters.rank)) + ("effect",) * parameters.row_effects
    index = (
        reports.Grid(("row", "name"), (_row_labels(new.y, len(found)), titles))
        if several
        else reports.Names(titles)
    )
    estimate, stderr = (on_device(each if several else each[0]) for each in (estimate, stderr))
    level = confidence_level(level, solution.problem.dtype)
    return interval_of(estimate, stderr, level, index, errors.method, doubts=doubts.max())


def score_column(
    solution: Solution, metadata: Metadata, rows: Selection, new: Outcomes, level: Numbers
) -> Interval:
    """`Fit.new_column`."""
    if not solution.parameters.structure.symmetric:
        if not isinstance(solution.problem.X, Entries):
            raise ValueError("new_column is for a fit to entries.")
        labels, sides = (
            metadata.labels and Labels(*tuple(metadata.labels)[::-1]),
            Sides(*metadata.sides[1::-1]),
        )
        solution = solution.transposed()
        metadata = dataclasses.replace(metadata, labels=labels, sides=sides, features=metadata.features[::-1])
    if len(shape := shape_of(new.y)) == 2:
        y, offset, weights = (
            (each.T if hasattr(each, "T") else np.transpose(each)) if shape_of(each) == shape else each
            for each in cast(Any, (new.y, new.parts.offset, new.weights))
        )
        new = new._replace(y=y, weights=weights, parts=new.parts._replace(offset=offset))
    return score_row(solution, metadata, rows, new, level)


def _in_every_column(Y: Numbers, columns: Sequence[Hashable]) -> Numbers:
    """A frame that names only some of the fit's columns has gaps in the rest."""
    index, named = axes(Y)
    if named is None or len(named) == len(columns):
        return Y
    if ((places := find(as_index(columns), named)) < 0).any() or not named.is_unique:
        wrong = named[(places < 0) | named.duplicated()].tolist()[0]
        raise ValueError(f"Y's column {wrong!r} is repeated, or is none of the fit's.")
    block = np.full((shape_of(Y)[0], len(columns)), np.nan)
    block[:, places] = numbers("Y", Y)
    return pd.DataFrame(block, index, as_index(columns))


def predict_new(
    solution: Solution, metadata: Metadata, new: Outcomes, level: Numbers, scale: str
) -> Interval:
    """`Fit.predict_new`."""
    one_of("scale", scale, ("link", "response"))
    if len(shape_of(new.y)) != 2:
        raise ValueError(
            f"Y has shape {shape_of(new.y)}, but it needs a line for each new row, with NaN for a gap."
        )
    errors, width = _errors(solution, metadata), solution.parameters.structure.shape[1]
    columns = metadata.labels.columns if metadata.labels else tuple(range(width))
    rows = _rows(solution, metadata, list(columns), new._replace(y=_in_every_column(new.y, columns)))
    found = [errors.row_cells(row, given, everywhere()) for row, given, everywhere in rows]
    estimate, stderr = (jnp.stack(each) for each in zip(*found, strict=True))
    index = reports.Grid(("row", "col"), (_row_labels(new.y, len(found)), columns))
    z = interval_of(estimate, stderr, confidence_level(level, solution.problem.dtype), index, errors.method)
    return (
        z
        if scale == "link"
        else z._with_values(*on_response_scale(solution.loss, estimate, stderr, z.lower, z.upper))
    )
