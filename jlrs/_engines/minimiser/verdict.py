"""How a fit ended: the last word on the status with which its stages stopped."""

from jlrs._engines.minimiser.stages import Minimised, Task
from jlrs._jax.host import xp
from jlrs._jax.programs import portable
from jlrs._jax.types import Count, Flag, PerRow, Scalar
from jlrs._linalg.arithmetic import eps, ratio, resolution
from jlrs._model import statuses
from jlrs._model.objective import Norms
from jlrs._model.prior import for_each_row, for_each_side
from jlrs._model.problem import Problem
from jlrs._model.solution import Estimate

_STILL_MOVING = 0.3  # in z; on a separated outcome each Newton step moves by about 1
_EXACT = 100  # residuals within this many tolerances of the signal are those of an exact fit


def is_exact(norms: Norms, tol: Scalar) -> Flag:
    """Whether the residuals are no more than the solver and rounding leave."""
    return norms.residual <= _EXACT * xp.maximum(tol, eps(tol)) * norms.signal + 10 * norms.rounding


def _status_of(problem: Problem, minimised: Minimised, task: Task) -> Count:
    """The stages' status, unless the fit ran off, stood on a peak or lost rank."""
    run, unpenalised = minimised.run, problem.invariances.factor
    converged, saturated = run.status == statuses.CONVERGED, problem.likelihood.saturated(run.point.z)
    still_moving = xp.any(
        saturated & (problem.likelihood.motion(run.previous.z, run.point.z) > _STILL_MOVING)
    )
    ran_off = (converged & still_moving) | (run.gave_up & xp.any(saturated) & unpenalised)
    # A lower rank is the right answer if it fits exactly, or if a penalty chose it and left something.
    asked = xp.sum(task.components)
    lost = xp.sum(~minimised.empty) < xp.where(unpenalised, asked, xp.minimum(asked, 1))
    exact = is_exact(run.point.norms, task.tol)
    collapsed, peaked = converged & lost & ~exact, xp.array(False)
    if not problem.likelihood.loss._built_in:
        # Slopes of zero are an exact fit only where the loss is convex.
        curvatures = problem.likelihood.curvatures(run.point.z)
        peaked = (
            converged & exact & (xp.min(curvatures) < -resolution(problem.dtype) * xp.max(xp.abs(curvatures)))
        )
        # Its slope may underflow to zero while a coefficient is still running off.
        sizes = xp.abs(problem.predictor.regressors(problem.dtype)) * problem.observations.used()
        ran_off = ran_off | converged & xp.any((sizes @ ~saturated == 0) & (sizes @ saturated > 0))
    return xp.select(
        [ran_off, peaked, collapsed], [statuses.DIVERGED, statuses.STALLED, statuses.COLLAPSED], run.status
    )


def _typical_effects(problem: Problem, effects: PerRow) -> PerRow:
    """For each row without data, the mean of its side's. Without an intercept that is where the level lies."""
    known, parameters = problem.measured, problem.parameters
    means = ratio(
        for_each_side(parameters, effects * known), for_each_side(parameters, known.astype(effects.dtype))
    )
    return for_each_row(parameters, means) * (
        ~known & problem.invariances.effects & (not parameters.intercept)
    )


@portable()
def conclude(
    problem: Problem, minimised: Minimised, task: Task, infinite_effects: PerRow, valid: Flag
) -> Estimate:
    """The estimate that a minimisation of a prepared problem stands for, with its status."""
    problem, parameters = problem.with_loss(minimised.loss), problem.parameters
    run, rank = minimised.run, xp.sum(~minimised.empty).astype(xp.int32)
    x, z = run.point.x, run.point.z
    df = problem.residual_df(x, z, rank)
    if parameters.effects:
        embedding, coefficients = parameters.split(x)
        effects = embedding[:, -1] + _typical_effects(problem, embedding[:, -1]) + infinite_effects
        x = parameters.join(xp.column_stack([embedding[:, :-1], effects]), coefficients)
    theta = parameters.theta(x)
    valid = valid & xp.all(xp.isfinite(z))  # a solver never accepts such a point, so it came with the input
    return Estimate(
        x=xp.where(valid, parameters.with_theta(x, parameters.structure.oriented(theta)), xp.nan),
        z=z,
        value=run.point.value,
        steps=run.steps,
        status=xp.where(valid, _status_of(problem, minimised, task), statuses.BAD_INPUT).astype(xp.int32),
        effective_rank=rank,
        separated=xp.sign(infinite_effects),
        df=df,
        score_ratio=problem.likelihood.score_ratio(z, df),
    )
