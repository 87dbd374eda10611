"""Rough fits without some of the measurements, and the losses on those."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float

from jlrs._engines.minimiser.preparation import Preparation, prepare
from jlrs._engines.minimiser.running import run_stages
from jlrs._engines.minimiser.search import best_minimiser
from jlrs._engines.minimiser.stages import Minimised, Task
from jlrs._engines.minimiser.verdict import conclude
from jlrs._jax.driver import map_over
from jlrs._jax.host import xp
from jlrs._jax.programs import compiled, portable
from jlrs._jax.tracing import eager, replace
from jlrs._jax.types import AnyArray, ComponentMask, Count, Flat, MeasurementMask, PerMeasurement, Scalar
from jlrs._linalg.arithmetic import resolution
from jlrs._model import statuses
from jlrs._model.objective import Norms
from jlrs._model.problem import Problem
from jlrs.losses import Loss
from jlrs.solvers._newton import Newton

# A fold is fitted to this fraction of its residuals. That moves the held-out loss by its square, which is far
# below the differences that cross-validation can resolve.
_SLACK = 2e-3
_STEPS = 60  # beyond those that growing the rank takes; a fold that needs more is ill-determined
_STEPS_A_COMPONENT = 10


@compiled("folds", "count")
def fold_masks(problem: Problem, folds: int, count: int) -> Bool[Array, "count n"]:
    """Which measurements each of the first `count` folds holds out."""
    keys = problem.X.shuffle_keys(problem.parameters.structure.symmetric)
    return (keys % folds == xp.arange(count, dtype=keys.dtype)[:, None]) & (problem.observations.used() > 0)


class Fold(NamedTuple):
    """A rough fit without some measurements."""

    x: Flat
    loss: Loss  # with its own parameters as fitted
    losses: PerMeasurement  # of every measurement, in a form that compares fits
    status: Count
    df: Scalar
    noise_variance: Scalar
    norms: Norms


@portable()
def _scored(problem: Problem, preparation: Preparation, minimised: Minimised, task: Task) -> Fold:
    problem, point = problem.with_loss(minimised.loss), minimised.run.point
    training, losses = preparation.applied_to(problem), problem.likelihood.held_out(point.z)
    estimate = conclude(training, minimised, task, preparation.infinite_effects, preparation.valid)
    # An infinite effect predicts alike in every model.
    if problem.parameters.effects and problem.parameters.cellwise:
        losses = xp.where(problem.predictor.touching(estimate.separated != 0, problem.dtype), 0, losses)
    variance = training.likelihood.noise_variance(point.z)
    return Fold(point.x, minimised.loss, losses, estimate.status, estimate.df, variance, point.norms)


def fit_folds(
    problem: Problem,
    masks: Bool[Array, "folds n"],
    starts: Float[Array, "folds size"],
    components: ComponentMask,
    *,
    search: bool = False,
) -> Fold:
    """Fit each fold from its own start, using only the given components of the factor. The results are stacked.

    `search` looks past a suspect minimum. A falling ridge does much the same, and needs none.
    """
    problem = replace(problem, repeated=True)
    steps = _STEPS + _STEPS_A_COMPONENT * problem.parameters.rank
    task = Task.of(problem, resolution(problem.dtype), steps, _SLACK)._replace(components=components)

    def fit(pair: tuple[MeasurementMask, Flat]) -> Fold:
        preparation = prepare(problem, pair[0])
        training = preparation.applied_to(problem)
        if search:
            found = best_minimiser(training, Newton(), pair[1], task, None, given_start=False, restart=False)
        else:
            found = run_stages(training, Newton(), pair[1], task)
        return _scored(problem, preparation, found, task)

    return map_over(fit, (masks, starts), eager(problem, masks, starts, components))


def failed(status: AnyArray) -> AnyArray:
    """Which fits reached no minimiser. One of lower rank than was asked for is still a minimiser."""
    return (status != statuses.CONVERGED) & (status != statuses.COLLAPSED)
