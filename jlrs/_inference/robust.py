"""The covariance of the score, estimated from the residuals."""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from jlrs._data.columns import categories
from jlrs._data.frames import Axes, axes, cells_of, shape_of
from jlrs._data.layout import Layout
from jlrs._jax.arrays import sums_at
from jlrs._jax.driver import map_in_batches, sum_in_batches
from jlrs._jax.host import xp
from jlrs._jax.imports import pd
from jlrs._jax.programs import needs_jax
from jlrs._jax.sharding import host_if_whole
from jlrs._jax.tracing import Untraced, concrete, on_device, replace
from jlrs._jax.types import (
    AnyArray,
    Directions,
    Flat,
    Key,
    PerMeasurement,
    Positions,
    RowMask,
    Square,
    SupportsArray,
)
from jlrs._linalg.arithmetic import ratio, root
from jlrs._model.information import Information
from jlrs._model.predictor import Predictor
from jlrs._model.solution import Solution


class Cluster(eqx.Module):
    """Cluster-robust covariance: noise may be dependent within a group, and is independent between groups.

    `groups` has one label for each measurement, or for entries the shape of M. Corrected intervals adjust each
    group for its leverage, which matters when there are many parameters; the others use the factor
    G/(G-1) (n-1)/(n-p).
    """

    codes: Positions
    slots: int = eqx.field(static=True)
    _axes: Untraced[Axes] = eqx.field(default=Untraced(), kw_only=True, repr=False)

    def __init__(self, groups: Sequence[str | int] | AnyArray | SupportsArray) -> None:
        if len(shape := shape_of(groups)) not in (1, 2):
            raise ValueError(f"groups must hold one label for each measurement, not shape {shape}.")
        self._axes = Untraced(axes(groups))
        if not concrete(groups):
            traced = xp.asarray(groups)
            self.codes = xp.unique(traced, return_inverse=True, size=traced.size)[1].reshape(shape)
            self.slots = traced.size
            return

        found = categories(groups if len(shape) == 1 else cells_of(groups, *np.indices(shape).reshape(2, -1)))
        codes, used = pd.factorize(np.where(found.codes < 0, np.nan, found.codes))
        if len(used) < 2:
            raise ValueError(
                "groups has one label only: a cluster covariance needs two or more, and better 30."
            )
        self.codes, self.slots = on_device(codes.reshape(shape), xp.int32), len(used)

    def _aligned(self, layout: Layout) -> "Cluster":
        """With one label for each of the measurements."""
        # Counted from 1, so that a gap is 0, as it is in a triangle that was left out.
        codes = layout.aligned("groups", host_if_whole(self.codes) + 1, self._axes.value) - 1
        codes = codes[:, 0] if codes.shape == (layout.count, 1) else codes
        if codes.shape != (layout.count,):
            held = f"{len(codes)} labels" if codes.ndim == 1 else f"shape {codes.shape}"
            raise ValueError(f"groups has {held}, but there are {layout.count} measurements.")
        if not concrete(codes):
            return replace(self, codes=codes)
        if codes.min() < 0:
            raise ValueError(f"groups[{np.argmin(codes)}] is missing: every measurement needs a group.")
        return replace(self, _axes=Untraced()) if np.array_equal(codes, self.codes) else Cluster(codes)

    def _sums(self, values: Array) -> Array:
        return sums_at(self.codes, values, self.slots)

    def _count(self, used: Array) -> Array:
        """The number of groups that have a measurement in use."""
        return xp.sum(self._sums(used) > 0).astype(used.dtype)


@needs_jax
def nested_rows(solution: Solution, cluster: Cluster) -> RowMask | None:
    """For entries, the rows of the embedding whose measurements all lie in one group.

    That group's score for such a row is zero at the estimate, so its residuals say nothing of the row's error.
    """
    problem, structure = solution.problem, solution.problem.parameters.structure
    if (X := problem.X._cells()) is None:
        return None
    height = structure.natural_height
    ends = xp.concatenate([X.rows, X.cols + (height - structure.shape[1])])
    ends = xp.where(xp.tile(problem.observations.used() > 0, 2), ends, -1)
    codes = xp.tile(cluster.codes, 2)
    return xp.tile(
        jax.ops.segment_min(codes, ends, height) == jax.ops.segment_max(codes, ends, height), structure.parts
    )


class Scores(eqx.Module):
    """A linear map whose squared norm at v estimates the variance of `v @ gradient`."""

    x: Flat
    residuals: PerMeasurement  # as one of the functions below has adjusted them
    prior: Flat  # the penalty's share, on each coordinate, which keeps posterior intervals posterior
    cluster: Cluster | None

    def __call__(self, predictor: Predictor, v: Flat) -> Array:
        parts = self.residuals * predictor.change(self.x, v)
        return xp.concatenate([self.cluster._sums(parts) if self.cluster else parts, root(self.prior) * v])

    def sample(self, predictor: Predictor, key: Key) -> Flat:
        """A normal gradient with that variance."""
        for_data, for_prior = jax.random.split(key)
        count, dtype = self.cluster.slots if self.cluster else len(self.residuals), self.x.dtype
        normals = jax.random.normal(for_data, (count,), dtype)
        g = predictor.transpose(
            self.x, self.residuals * (normals[self.cluster.codes] if self.cluster else normals)
        )
        return g + root(self.prior) * jax.random.normal(for_prior, self.x.shape, dtype)

    def covariance(self, predictor: Predictor, rows: Square) -> Square:
        """The estimate in the coordinates that the rows span."""
        if self.cluster:
            images = map_in_batches(functools.partial(self, predictor), rows, predictor.X.workspace())
            return images @ images.T
        meat = Information(predictor, self.x, self.residuals**2, self.prior).matrix()
        return rows @ meat @ rows.T


def by_leverage(solution: Solution, slopes: PerMeasurement, leverage: PerMeasurement) -> PerMeasurement:
    """HC3. A measurement that is fitted exactly shows nothing of its noise, so it gets the model's."""
    modelled = root(solution.estimate.score_ratio * solution.information_weights())
    return ratio(slopes, xp.where(leverage < 0.999, 1 - leverage, 0), modelled)


def by_counts(solution: Solution, cluster: Cluster) -> PerMeasurement:
    """CR1, the usual factor for clusters."""
    used, estimate = solution.problem.observations.used(), solution.estimate
    groups = cluster._count(used)
    factor = ratio(groups * (xp.sum(used) - 1), (groups - 1) * estimate.df, xp.inf)
    return solution.problem.likelihood.slopes(estimate.z) * root(factor)


def by_cluster_leverage(solution: Solution, cluster: Cluster, directions: Directions) -> PerMeasurement:
    """CR3 to first order: each residual with its own cluster's influence on the fit put back."""
    problem, estimate = solution.problem, solution.estimate
    residuals = problem.likelihood.slopes(estimate.z)

    def influence(direction: Array) -> Array:
        change = problem.predictor.change(estimate.x, direction)
        return change * cluster._sums(residuals * change)[cluster.codes]

    return residuals + solution.information_weights() * sum_in_batches(
        influence, directions, problem.X.workspace()
    )
