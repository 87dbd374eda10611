"""A table's variables as a fit with learned priors, and what that says of any rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import cast

import jax
import numpy as np
from jaxtyping import Float, Int

from jlrs._api.result import Fit
from jlrs._api.variational import fit
from jlrs._data.checks import generator
from jlrs._engines.variational.cavity import row_covariances
from jlrs._engines.variational.new_rows import kept_components, of_whole_rows
from jlrs._engines.variational.solution import Variational
from jlrs._jax.memory import require_memory
from jlrs._jax.padding import capacity
from jlrs._jax.programs import compiled_quickly
from jlrs._jax.tracing import on_device, replace
from jlrs._jax.types import Key
from jlrs._measurements import Entries
from jlrs._table.by_column import ByColumn
from jlrs._table.columns import Column, Fitted, Outcomes
from jlrs._table.refinement import Data, Refinement, predict, refine
from jlrs.losses import Gaussian, Loss

# A variable's effect is its level plus this, so that the prior which the effects learn is too wide to matter.
_SPREAD = 3.0
# Small tables are padded to one shape, and larger ones to a few, so that another table seldom compiles anew.
_FEWEST_ROWS, _FEWEST_VARIABLES = 256, 8
_TOLERANCE, _SWEEPS = 3e-3, 5000  # a noise that is on its way to zero settles slowly, and matters little
_REFINED_RANK = 20  # unless the fit kept more; a step's cost grows with its cube
_OUTCOMES_A_FACTOR = 5  # that a typical variable must have; with fewer, added factors only fit noise
_BATCH = 256  # rows
_NEW_SIZE = 0.3  # of an added factor, beside the noise
_STEPS, _STEPS_A_DRAW = 50, 20  # of EM; the weakest factors never quite settle, and gain nothing by it
_ROWS_TO_EASE = 10  # for each factor, that add the prior's variance once more in a draw
# Steps to a standard deviation, so that rounding error in other units cannot alter the sweeps.
_GRID = 2.0**16
_slopes = compiled_quickly()(Variational.slopes)


def _cells(shape: tuple[int, int]) -> Entries:
    cols, rows = np.indices(shape[::-1]).reshape(2, -1)
    return Entries(rows, cols, shape)


def _layout(y: Outcomes, losses: Sequence[Loss]) -> tuple[np.ndarray, np.ndarray]:
    """Orders for the variables and the rows that depend on their contents alone, with like losses together."""
    seen, values = ~np.isnan(y), np.nan_to_num(y)
    moments = [
        np.round(np.sum(each, axis=1), 6) for each in (values * np.sum(values**2, axis=0), values**4, seen)
    ]
    kinds = [(not isinstance(loss, Gaussian), str(jax.tree.structure(loss))) for loss in losses]
    variables = np.lexsort((*moments, [sorted(set(kinds)).index(kind) for kind in kinds]))
    return variables, np.lexsort(np.where(seen, y, np.inf)[variables])


def _posterior_of(found: Fit) -> Variational:
    return cast(Variational, found._solution)


def _data_of(found: Fit) -> Data:
    problem = _posterior_of(found).problem
    shape = problem.X.shape[::-1]
    y, weights = problem.observations.y, problem.observations.weights
    return Data(*(on_device(np.reshape(np.asarray(each), shape)) for each in (y, weights)))


def _columns_of(found: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each variable's loadings on scores of unit variance and its effect, and the deviations of the scores."""
    columns, effects, deviations = kept_components(_posterior_of(found))
    return columns * deviations, effects, deviations


def _refined(found: Fit, offsets: np.ndarray, rank: int | None) -> Refinement:
    """From the fit, with more factors along the leading directions of its residuals."""
    loadings, effects, _ = _columns_of(found)
    data = jax.device_get(_data_of(found))
    posterior = _posterior_of(found)
    measured, k = np.any(data.seen, axis=1), loadings.shape[1]
    width = min(len(offsets), max(_REFINED_RANK, k) if rank is None else rank)
    slopes = np.reshape(np.asarray(_slopes(posterior)), data.y.shape)
    sizes = np.sqrt(np.sum(slopes**2, axis=1) / np.maximum(np.sum(data.seen, axis=1), 1)) + ~measured
    directions = np.linalg.eigh(np.cov(slopes / sizes[:, None]))[1][:, ::-1]
    supported = np.median(np.sum(data.seen, axis=1)[measured]) // _OUTCOMES_A_FACTOR
    count = max(int(min(width, measured.sum(), supported)) - k, 0)
    loadings = np.hstack(
        [loadings, _NEW_SIZE * directions[:, :count] * (measured / np.maximum(sizes, 1))[:, None]]
    )
    variance = np.sum(loadings**2) / max(measured.sum() * loadings.shape[1], 1) or 1.0
    loadings = np.pad(loadings, ((0, 0), (0, max(width, 1) - loadings.shape[1])))
    start = Refinement(
        offsets=on_device(offsets),
        levels=on_device((effects - _SPREAD) * measured),
        loadings=on_device(loadings),
        variance=on_device(variance, float),
        least_variance=on_device(0, float),
        used=on_device(0 * offsets),
        loss=cast(ByColumn, found.loss),
    )
    return refine(
        start, _data_of(found), on_device(np.ones(data.y.shape[1])), on_device(_STEPS), jax.random.key(0)
    ).refinement


@dataclasses.dataclass(frozen=True)
class Model:
    """Its methods need `jax_enable_x64`. Its arrays are on the host, where they keep their precision without."""

    fit: Fit
    refinement: Refinement
    places: Int[np.ndarray, " variables"]  # among the columns of the fit's matrix
    row_places: Int[np.ndarray, " rows"]

    @classmethod
    def of(cls, columns: Sequence[Column], y: Outcomes, rank: int | None, progress: bool | None) -> "Model":
        losses, levels = starts(columns, y := np.round(y * _GRID) / _GRID)
        (variables, rows), blank = _layout(y, losses), max(_FEWEST_VARIABLES - len(y), 0)
        shape = (capacity(max(len(rows), _FEWEST_ROWS)), blank + len(y))
        places = blank + np.argsort(variables)
        what = f"A table of {len(rows):,} rows and {len(y):,} variables"
        require_memory(
            what, 8 * shape[0] * (50 * shape[1] + 12 * _REFINED_RANK**2), "fit a sample of the rows"
        )
        grid = np.pad(
            y[variables][:, rows], ((blank, 0), (0, shape[0] - len(rows))), constant_values=np.nan
        ).ravel()
        offsets = np.pad(np.array(levels)[variables], (blank, 0))
        found = fit(
            _cells(shape),
            np.nan_to_num(grid),
            rank,
            _TOLERANCE,
            _SWEEPS,
            progress,
            loss=loss_for(losses, places),
            offset=offsets.repeat(shape[0]) - _SPREAD,
            weights=1.0 * ~np.isnan(grid),
        )
        return cls(
            jax.device_get(found), jax.device_get(_refined(found, offsets, rank)), places, np.argsort(rows)
        )

    @property
    def loss(self) -> ByColumn:
        return cast(ByColumn, self.fit.loss)

    def fitted(self, variable: int, loss: ByColumn | None = None) -> Fitted:
        """What imputes it, unless another loss is given."""
        loss, place = self.refinement.loss if loss is None else loss, self.places[variable]
        return Fitted(loss.of_column(place), float(loss.variances[place]))

    def loadings(self) -> Float[np.ndarray, "variables rank"]:
        """On scores of unit variance."""
        return _columns_of(self.fit)[0][self.places]

    def covariances(self) -> Float[np.ndarray, "variables rank rank"]:
        """Of each variable's loadings; zero if the fit did not converge."""
        posterior = jax.device_put(_posterior_of(self.fit))
        found = posterior.parameters.structure.split(np.asarray(row_covariances(posterior)))[1][self.places]
        scale = _columns_of(self.fit)[2]
        return np.where(posterior.converged, found[:, : len(scale), : len(scale)] * np.outer(scale, scale), 0)

    def _batches(self, y: Outcomes) -> Iterator[Data]:
        """All of one shape, so that a row's result does not depend on the others."""
        grid = np.full((len(self.refinement.levels), -(-y.shape[1] // _BATCH) * _BATCH), np.nan)
        grid[self.places, : y.shape[1]] = y
        for some in np.split(grid, grid.shape[1] // _BATCH, axis=1):
            yield Data(*jax.device_put((np.nan_to_num(some), 1.0 * ~np.isnan(some))))

    def scores(
        self, y: Outcomes
    ) -> tuple[Float[np.ndarray, "rows rank"], Float[np.ndarray, "rows rank rank"]]:
        """Their means and covariances, in rows that are old or new alike."""
        posterior, scale = jax.device_put(_posterior_of(self.fit)), _columns_of(self.fit)[2]
        offsets, kept = self.refinement.offsets - _SPREAD, slice(len(scale))
        found = [of_whole_rows(data.y.T, data.seen.T, offsets, posterior) for data in self._batches(y)]
        means, covariances = (np.concatenate(parts)[: y.shape[1]] for parts in zip(*found, strict=True))
        return means[:, kept] / scale, covariances[:, kept, kept] / np.outer(scale, scale)

    def predictions(self, y: Outcomes) -> tuple[Outcomes, Outcomes]:
        """The mean and the variance of z, likewise."""
        found = np.concatenate([predict(self.refinement, data) for data in self._batches(y)], axis=2)
        z, variances = found[:, self.places, : y.shape[1]]
        return z, variances

    def draw(self, key: Key) -> tuple[Outcomes, ByColumn]:
        """z in the fitted rows, in the order of `row_places`, and the loss that adds its noise."""
        data, (for_weights, for_scores) = _data_of(self.fit), jax.random.split(key)
        weights = generator(for_weights).exponential(size=data.y.shape[1])
        weights /= weights[: len(self.row_places)].mean()
        # Shrinkage helps a fill, but biases a regression on the draws. So it eases as far as the rows can bear.
        factors = max(np.any(self.refinement.loadings, axis=0).sum(), 1)
        looser = np.minimum(
            self.refinement.variance * (1 + len(self.row_places) / (_ROWS_TO_EASE * factors)), 1
        )
        start = jax.device_put(replace(self.refinement, least_variance=looser))
        found = jax.device_get(refine(start, data, on_device(weights), on_device(_STEPS_A_DRAW), for_scores))
        return found.z[self.places], replace(found.refinement.loss, variances=found.variances)


def starts(columns: Sequence[Column], y: Outcomes) -> tuple[tuple[Loss, ...], tuple[float, ...]]:
    """Each variable's loss and level."""
    owners = [column for column in columns for _ in column.variables]
    losses, levels = zip(
        *(column.start(each[~np.isnan(each)]) for column, each in zip(owners, y, strict=True)), strict=True
    )
    return losses, levels


def loss_for(losses: Sequence[Loss], places: np.ndarray) -> ByColumn:
    return ByColumn([Gaussian()] * places.min() + [losses[j] for j in np.argsort(places)])
