"""`fit_table`, and its result."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import overload

import jax
import numpy as np

from jlrs._data.checks import confidence_level, generator, one_of, random_key, warn, whole
from jlrs._data.columns import Values
from jlrs._data.frames import Frame, FrameLike, index_columns
from jlrs._display import reports
from jlrs._inference.doubts import FEWEST, Doubt
from jlrs._inference.results import Interval, interval_of
from jlrs._io import tables
from jlrs._jax.imports import pd
from jlrs._jax.memory import require_memory
from jlrs._jax.tracing import in_float64
from jlrs._jax.types import Key, Path, Seed
from jlrs._model.statuses import Status
from jlrs._table import rotation as rotations
from jlrs._table.choice import Losses, choose
from jlrs._table.columns import Column, Measure, Outcomes, outcomes_of
from jlrs._table.filling import filled
from jlrs._table.model import Model


class Table(reports.Shown):
    """A fitted data frame. Every row has scores on a few factors, and every column loadings on them."""

    def __init__(
        self, frame: Frame, columns: Sequence[Column], carried: Mapping[Hashable, str], model: Model
    ) -> None:
        self._frame, self._columns, self._carried, self._model = frame, columns, carried, model

    @property
    def effective_rank(self) -> int:
        """How many factors the data support."""
        return int(self._model.fit.effective_rank)

    @property
    def status(self) -> Status:
        """Why the sweeps stopped."""
        return self._model.fit.status

    @property
    def converged(self) -> bool:
        """Whether they settled."""
        return bool(self._model.fit.converged)

    @property
    def carried(self) -> dict[Hashable, str]:
        """The columns that are not modelled, each with the reason. Their gaps stay."""
        return dict(self._carried)

    def _with_variables(self) -> Iterator[tuple[Column, slice]]:
        first = 0
        for column in self._columns:
            yield column, slice(first, first := first + len(column.variables))

    def _read(self, frame: FrameLike | None) -> tuple[Frame, dict[Hashable, Values], Outcomes]:
        given = self._frame if frame is None else Frame(frame)
        if not len(given):
            raise ValueError("frame has no rows.")
        values = given.columns()
        if given.is_matrix and len(values) != (count := len(self._columns) + len(self._carried)):
            raise ValueError(f"frame has {len(values)} columns, but the fit has {count}.")
        return given, values, outcomes_of(self._columns, values)

    @overload
    def impute(self, frame: FrameLike | None = None) -> FrameLike: ...

    @overload
    def impute(self, *, draws: int, key: Seed = 0) -> list[FrameLike]: ...

    def impute(
        self, frame: FrameLike | None = None, *, draws: int | None = None, key: Seed = 0
    ) -> FrameLike | list[FrameLike]:
        """The frame with its gaps filled: a number by its mean, and a category by its likeliest level.

        It is the caller's kind of frame, with the same index, labels and observed values. A column of integers
        becomes one of floats if its fills are not whole. With `frame`, new rows are filled without a refit.

        With `draws` it is a list of that many frames, each filled at random, for multiple imputation. They vary
        with the errors of the loadings and the scores as well as with the noise.
        """
        if draws is not None and frame is not None:
            raise ValueError("draws are for the fitted rows: fit the old and the new rows together.")
        return self._filled(frame) if draws is None else self._drawn(whole("draws", draws), key)

    @in_float64
    def _filled(self, frame: FrameLike | None) -> FrameLike:
        given, values, y = self._read(frame)
        (z, variances), fills = self._model.predictions(y), {}
        for column, part in self._with_variables():
            if (gaps := ~values[column.name].seen).any():
                fills[column.name] = column.best(
                    z[part, gaps], variances[part, gaps], self._model.fitted(part.start)
                )
        return filled(given, values, fills)

    @in_float64
    def _drawn(self, count: int, key: Seed) -> list[FrameLike]:
        (given, values, y), model = self._read(None), self._model
        require_memory(
            f"A list of {count:,} imputed frames", 2 * count * y.nbytes, "ask for fewer", host=True
        )

        if thin := [c.name for c in self._columns if values[c.name].seen.sum() < min(FEWEST, len(given))]:
            warn(
                f"Under {FEWEST} values cannot show how a column varies, so the draws of {thin} are too narrow."
            )

        def frame(key: Key) -> FrameLike:
            (z, loss), fills = model.draw(key), {}
            for column, part in self._with_variables():
                if (gaps := ~values[column.name].seen).any():
                    # In the model's own order, so that the frame's changes no draw.
                    rng = generator(key, model.places[part.start])
                    order, back = np.unique(model.row_places[gaps], return_inverse=True)
                    drawn = column.draw(z[part, order], model.fitted(part.start, loss), rng)
                    fills[column.name] = drawn[back]
            return filled(given, values, fills)

        return [frame(jax.random.fold_in(random_key(key), number)) for number in range(count)]

    def _standardised(self, loadings: rotations.Loadings) -> rotations.Loadings:
        """On each variable as it is in the frame, or on the hidden quantity that decides its level."""
        columns = [column for column in self._columns for _ in column.variables]
        signs = np.array([np.sign(column.scale) if isinstance(column, Measure) else 1 for column in columns])
        hidden = np.array([column.hidden_variance or np.nan for column in columns])
        return (
            loadings
            * (signs / np.nan_to_num(np.sqrt(np.sum(loadings**2, axis=-1) + hidden), nan=1))[..., None]
        )

    def _interval(
        self, estimate: np.ndarray, stderr: np.ndarray, level: float, axis: str, names: Sequence[Hashable]
    ) -> Interval:
        level, k = float(confidence_level(level, float)), self.effective_rank
        stderr = stderr if self.converged else np.full_like(stderr, np.inf)
        index = reports.Grid((axis, "factor"), (tuple(names), tuple(range(1, k + 1))))
        doubts = Doubt.FEW_MEASUREMENTS.where(len(self._frame) < 2 * FEWEST * k)
        return interval_of(estimate, stderr, level, index, "posterior", doubts=doubts, approximate=True)

    def _turn(self, rotation: str | None) -> rotations.Turn:
        one_of("rotation", rotation, rotations.ROTATIONS)
        return (
            rotations.turn_for(self._standardised(self._model.loadings()), rotation)
            if self.effective_rank
            else np.eye(0)
        )

    @in_float64
    def loadings(self, rotation: str | None = None, *, level: float = 0.95) -> Interval:
        """How many standard deviations each column moves with one of each factor, of shape (variables, factors).

        Without a rotation the factors are the principal axes. "varimax" turns them so that each has few columns.
        For levels it is the hidden quantity behind them that moves, and for counts the logarithm of their mean.
        Unordered levels have a line each, but for the last: it tells that level from those that follow.
        """
        turn, means = self._turn(rotation), self._model.loadings()
        stderr, estimate = np.zeros_like(means), self._standardised(means) @ turn
        if self.effective_rank:
            covariances = self._model.covariances()
            stderr = rotations.standard_errors(
                means, covariances, len(self._frame), self._standardised, rotation
            )
        return self._interval(
            estimate, stderr, level, "column", [name for column in self._columns for name in column.variables]
        )

    @in_float64
    def scores(
        self, frame: FrameLike | None = None, *, rotation: str | None = None, level: float = 0.95
    ) -> Interval:
        """Each row's place on the factors of `loadings`, of shape (rows, factors); or those of a new `frame`.

        The factors have a variance of 1 over the rows. A row with no values gets 0, give or take that.
        """
        turn, (given, _, y) = self._turn(rotation), self._read(frame)
        means, covariances = self._model.scores(y)
        stderr = np.sqrt(np.sum(turn * (covariances @ turn), axis=1))
        return self._interval(means @ turn, stderr, level, "row", given.index)

    def summary(self) -> reports.Report:
        """What was chosen for each column, and how the fit went."""
        values, lines = self._frame.columns(), {}
        for column, part in self._with_variables():
            fitted = self._model.fitted(part.start, self._model.loss)
            levels = getattr(column, "levels", ())
            loss = "categorical" if len(column.variables) > 1 else fitted.loss.name
            noise = f"{abs(column.scale) * fitted.variance**0.5:.3g}" if isinstance(column, Measure) else ""
            lines[column.name] = (f"{loss}, {len(levels)} levels" if len(levels) > 2 else loss, noise)
        lines |= {name: (f"not modelled: {reason}", "") for name, reason in self._carried.items()}
        table = pd.DataFrame(
            [(name, int(np.sum(~each.seen)), *lines[name]) for name, each in values.items()],
            columns=["column", "gaps", "loss", "noise s.d."],
        )
        facts = {
            "rows": f"{len(self._frame):,}",
            "columns": f"{len(self._columns):,} modelled, {len(self._carried):,} carried through",
            "factors": self.effective_rank,
            "status": f"{self.status.name} after {int(self._model.fit.steps)} sweeps",
        }
        carried = ", ".join(f"{name!r} ({reason})" for name, reason in self._carried.items())
        return reports.Report.of(
            "Fitted table", facts, table, *[f"Carried through unchanged: {carried}."] * bool(carried)
        )

    @in_float64
    def save(self, path: Path) -> None:
        """Write the fit and its frame to one file, which `jlrs.load` reads."""
        tables.save(self._frame, self._columns, self._carried, self._model, path)


@in_float64
def fit_table(
    frame: FrameLike, rank: int | None = None, *, losses: Losses | None = None, progress: bool | None = None
) -> Table:
    """Fit a data frame with gaps, whose columns may differ in type and in scale. There is nothing to tune.

    Each column has its own loss, level, scale and noise. Identifiers, free text, dates and columns that are
    constant or empty are carried through unchanged. It works in float64, and not under `jit` or `vmap`.

    Args:
        frame: a pandas, polars or pyarrow table, or a NumPy matrix with NaN in its gaps.
        rank: the most factors to keep. By default the data decide.
        losses: a loss for some of the columns, by name. Otherwise numbers are "gaussian", booleans "logistic",
            ordered categories "ordinal", and other categories and repeated text "categorical". Any loss of `fit`
            that has a mean serves too, and None leaves a column out. Ordinal numbers may start anywhere.
        progress: as in `fit`.
    """
    given = Frame(frame)
    columns, carried = choose(values := given.columns(), losses, index_columns(given.native))
    limit = None if rank is None else whole("rank", rank, 0)
    return Table(given, columns, carried, Model.of(columns, outcomes_of(columns, values), limit, progress))
