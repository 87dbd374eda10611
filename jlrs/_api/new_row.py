"""`Fit.new_row`: the outcomes of rows that were not in the fit, lined up with its columns."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._api import new_measurements
from jlrs._api.confidence import warn_of
from jlrs._api.new_measurements import Selection
from jlrs._data.alignment import Lines, Places, on_axis
from jlrs._data.arguments import KnownParts, read_data
from jlrs._data.checks import confidence_level, numbers
from jlrs._data.frames import axes, shape_of
from jlrs._data.labels import Labels
from jlrs._data.layout import Cells, Layout
from jlrs._data.metadata import Metadata
from jlrs._display import reports
from jlrs._inference import new_row
from jlrs._inference.results import Interval, interval_of
from jlrs._jax.derivatives import refuse_derivatives
from jlrs._jax.imports import pd
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import cast_floats, concrete, on_device, replace
from jlrs._jax.types import AnyArray, Numbers
from jlrs._measurements import Entries
from jlrs._model.assembly import likelihood_of
from jlrs._model.observations import Observations
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution
from jlrs.losses import Loss, LossLike, _resolve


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


def score_row(
    solution: Solution,
    metadata: Metadata,
    cols: Selection,
    y: Numbers,
    level: Numbers,
    loss: LossLike | None,
    parts: KnownParts,
    weights: Numbers | None,
) -> Interval:
    """`Fit.new_row`."""
    parameters, dtype, shape = solution.parameters, solution.problem.dtype, shape_of(y)
    if parameters.structure.parts > 1:
        raise ValueError("new_row is for real matrices: refit with the new row's entries among the rest.")
    if parameters.rank + parameters.row_effects == 0:
        raise ValueError("The model has rank 0 and no row effects, so a new row has nothing to estimate.")
    places = new_measurements.positions(metadata, 1, cols)
    if len(places) == 0 and shape == (0,):
        places, y, loss, parts, weights = np.zeros(1, int), [np.nan], None, KnownParts(), None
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

    def scores(i: int) -> new_row.RowScores:
        """A gap takes a copy of some measurement at a weight of 0, so that all rows share their programs."""
        seen = ~np.isnan(block[i]) if concrete(block) else np.ones(len(X), bool)
        if not seen.any():
            return new_row.of_no_data(solution)
        at = np.where(seen, np.arange(len(X)), np.argmax(seen))
        own_loss, (own_weights, own_parts) = jax.tree.map(
            lambda values: values[i * len(X) + at] if np.shape(values)[:1] == (block.size,) else values,
            (loss, given),
        )
        own = Entries(X.rows, host_if_whole(X.cols)[at], X.shape)
        problem = _problem(solution, metadata, own, block[i][at], own_weights, own_loss, own_parts)
        if not seen.all():
            problem = problem.with_observations(problem.observations.reweighted(on_device(seen)))
        return new_row.of_row(
            *refuse_derivatives((solution, problem), "new_row", "fit the row with the rest"),
            metadata.penalised,
        )

    found = [scores(i) for i in range(len(block))]
    xp = np if concrete(found) else jnp
    estimate, stderr, doubts = (xp.stack(each) for each in zip(*found, strict=True))
    warn_of(doubts, solution)
    titles = tuple(f"score {j + 1}" for j in range(parameters.rank)) + ("effect",) * parameters.row_effects
    index: reports.Index = reports.Names(titles)
    if len(shape) == 2:
        rows = axes(y).index
        index = reports.Grid(("row", "name"), (tuple(range(len(found)) if rows is None else rows), titles))
    estimate, stderr = (on_device(each if len(shape) == 2 else each[0]) for each in (estimate, stderr))
    method = "posterior" if metadata.penalised else "wald"
    return interval_of(estimate, stderr, confidence_level(level, dtype), index, method, doubts=doubts.max())
