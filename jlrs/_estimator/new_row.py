"""`Fit.new_row`: the outcomes of rows that were not in the fit, lined up with its columns."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs import _frames, _reports
from jlrs._cell_index import Places, found_by_spelling
from jlrs._checks import confidence_level, numbers
from jlrs._coding import Term
from jlrs._derivatives import refuse_derivatives
from jlrs._estimator import inputs, new_measurements, row_scores
from jlrs._estimator.metadata import Metadata
from jlrs._estimator.new_measurements import KnownParts, Selection
from jlrs._frames import Axes
from jlrs._inference import row_posterior
from jlrs._inference.intervals import ends
from jlrs._inference.results import Interval
from jlrs._lines import Lines, axes_of, same_order
from jlrs._measurements import Entries, Labels
from jlrs._model.posterior import Posterior
from jlrs._model.solution import Solution
from jlrs._pairing import Pairing
from jlrs._sharding import host_if_whole
from jlrs._tracing import cast_floats, concrete, on_device, replace
from jlrs._types import AnyArray, Numbers
from jlrs.losses import Binomial, Loss, LossLike, _resolve


@dataclasses.dataclass(frozen=True)
class _InBlock(Pairing):
    """One row of a block of outcomes, whose shape a matrix must have.

    A gap reads its arguments where there is an outcome, at a weight of 0, so that all rows share their programs.
    """

    columns: Pairing  # for an argument that serves every row
    stand_ins: Places

    def positions(self, name: str, length: int, source: object) -> Places | None:
        index = axes_of(source).index
        if index is not None and index.nlevels == 2 and length > self.count:  # a stack of the block
            return super().positions(name, length, source)
        found = self.columns.positions(name, length, source)
        if found is not None:
            return found[self.stand_ins]
        return self.stand_ins if length == self.count else None


class _Row(NamedTuple):
    y: AnyArray
    seen: np.ndarray
    pairing: _InBlock


def _rows(y: Numbers, columns: Pairing) -> Iterator[_Row]:
    """A vector of outcomes is one row. A frame's columns are put in the order of `columns`."""
    import pandas as pd

    block, (index, own), count = numbers("y", y), _frames.axes(y), columns.count
    if block.ndim not in (1, 2) or block.shape[-1] != count:
        raise ValueError(f"y has shape {block.shape}, but there are {count} measurements in each row.")
    if not len(block):
        raise ValueError("y has no rows.")
    X, order = cast(Entries, columns.cells), np.arange(count)
    named = [columns.labels[1][j] for j in np.asarray(X.cols)] if columns.labels else []
    if block.ndim == 1:
        if index is not None and not _frames.is_numbered(index) and concrete(X) and columns.lines is None:
            same_order(cols=Axes(pd.Index(named or np.asarray(X.cols))), y=y)
        block, index, own = block[None], None, None
        order = order if (found := columns.positions("y", count, y)) is None else found
    elif own is not None and own.is_unique and concrete(X):
        wanted = named or np.asarray(X.cols).tolist()
        found = found_by_spelling(own, pd.Index(wanted, tupleize_cols=False))
        if len(set(found) - {-1}) == count:
            order = found
        else:
            columns.positions("y", count, Axes(own))
            if named and not _frames.is_numbered(own) and (found < 0).any():
                raise ValueError(
                    f"y has no column {wanted[np.argmin(found)]!r}: give it the data's labels, or pass an array."
                )
    labels = Labels(() if index is None else tuple(index), tuple(named if own is None else own))
    for i, outcomes in enumerate(block[:, order]):
        seen = ~np.isnan(outcomes) if concrete(outcomes) else np.ones(count, bool)
        at = np.where(seen, np.arange(count), np.argmax(seen))
        cells = Entries(np.full(count, i), order[at], (len(block), count))
        yield _Row(outcomes[at], seen, _InBlock(count, cells, labels, None, columns.sides, columns, at))


def _scores(
    solution: Solution, metadata: Metadata, row: _Row, loss: Loss, terms: KnownParts, weights: Numbers | None
) -> tuple[Array, Array]:
    """Those of one row, and their standard errors."""
    (y, seen, pairing), parameters = row, solution.parameters
    columns = cast(Entries, pairing.columns.cells)
    X = Entries(columns.rows, host_if_whole(columns.cols)[pairing.stand_ins], columns.shape)
    if not seen.any():
        if not isinstance(solution, Posterior):
            return row_scores.of_no_data(solution)
        # Any valid data will do, since they count for nothing.
        y, weights = np.full(len(X), np.asarray(solution.problem.observations.y)[0]), None
        loss = Binomial(y + 1) if isinstance(loss, Binomial) else loss
        terms = KnownParts(np.zeros((len(X), parameters.covariates)) if parameters.covariates else None, 0.0)
        metadata = dataclasses.replace(metadata, terms=tuple(map(Term, metadata.names)))
    loss, weights = inputs.paired_loss(loss, pairing), pairing.paired("weights", weights)
    structure = parameters.structure
    problem = inputs.build_problem(X, y, structure.rank_argument, loss, type(structure), weights=weights)
    problem = cast_floats(problem, solution.problem.dtype)
    if not seen.all():
        problem = problem.with_observations(problem.observations.reweighted(on_device(seen)))
    predictor = new_measurements.predictor(solution, metadata, X, terms, pairing)
    problem = replace(problem, predictor=replace(predictor, origin=solution.problem.predictor.origin))
    solution, problem = refuse_derivatives((solution, problem), "new_row", "fit the row with the rest")
    if isinstance(solution, Posterior):
        return row_posterior.of_data(solution.padded(), problem)
    return row_scores.by_likelihood(solution, metadata, problem, _method(metadata))


def _method(metadata: Metadata) -> str:
    return "posterior" if metadata.penalised else "wald"


def score_row(
    solution: Solution,
    metadata: Metadata,
    cols: Selection,
    y: Numbers,
    level: Numbers,
    loss: LossLike | None,
    terms: KnownParts,
    weights: Numbers | None,
) -> Interval:
    """`Fit.new_row`."""
    parameters, dtype, shape = solution.parameters, solution.problem.dtype, _frames.shape_of(y)
    if parameters.structure.parts > 1:
        raise ValueError("new_row is for real matrices: refit with the new row's entries among the rest.")
    if parameters.rank + parameters.row_effects == 0:
        raise ValueError("The model has rank 0 and no row effects, so a new row has nothing to estimate.")
    places = new_measurements.positions(metadata, 1, cols)
    if len(places) == 0 and shape == (0,):
        places, y = np.zeros(1, int), [np.nan]
    X = Entries(np.zeros(len(places), int), places, parameters.structure.shape)
    labels = metadata.labels and Labels((), metadata.labels[1])  # the row is none of the fit's
    columns = Pairing(len(X), X, labels, Lines.of(cols), metadata.sides._replace(unordered=False))
    if len(shape) == 1:
        same_order(y=y, weights=weights, **terms._asdict())
    own = _resolve(loss or solution.loss)
    found = [_scores(solution, metadata, row, own, terms, weights) for row in _rows(y, columns)]
    names = tuple(f"score {j + 1}" for j in range(parameters.rank)) + ("effect",) * parameters.row_effects
    index: _reports.Index = _reports.Names(names)
    scores, stderr = found[0]
    if len(shape) == 2:
        xp, rows = np if concrete(found) else jnp, _frames.axes(y).index
        scores, stderr = (on_device(xp.stack(each)) for each in zip(*found, strict=True))
        index = _reports.Grid(("row", "name"), (tuple(range(len(found)) if rows is None else rows), names))
    level, df = confidence_level(level, dtype), jnp.full((), jnp.inf, dtype)
    limits = ends(scores, stderr, 1 - level, df)
    return Interval._of((scores, stderr, *limits), level, index, _method(metadata))
