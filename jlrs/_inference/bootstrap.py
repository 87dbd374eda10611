"""Bootstrap refits, batched as the replicates of a study are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, UInt32

from jlrs._engines.batching import batch_size, numbers_held
from jlrs._engines.minimiser.solve import solve
from jlrs._engines.minimiser.stages import Task
from jlrs._inference.doubts import MOST_FAILURES, Doubt
from jlrs._inference.intervals import Estimates
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import Target
from jlrs._jax.driver import map_over
from jlrs._jax.programs import compiled
from jlrs._jax.tracing import as_array, eager, replace
from jlrs._jax.types import Count, Flag, Flat, Key
from jlrs._linalg.arithmetic import ratio, resolution
from jlrs._model.solution import Solution
from jlrs.solvers._newton import Newton


@compiled("robust")
def _batch(
    solution: Solution, robust: bool, cluster: Cluster | None, key: Key, numbers: UInt32[Array, " batch"]
) -> tuple[Float[Array, "batch size"], Bool[Array, " batch"]]:
    problem, z = solution.problem, solution.estimate.z
    task = Task.of(problem, resolution(z.dtype), Newton.default_steps)

    def refit(number: Count) -> tuple[Flat, Flag]:
        own = jax.random.fold_in(key, number)
        if robust:
            multipliers = jax.random.exponential(own, (cluster.slots if cluster else len(z),), z.dtype)
            drawn = problem.with_observations(
                problem.observations.reweighted(multipliers[cluster.codes] if cluster else multipliers)
            )
        else:
            drawn = replace(problem, likelihood=problem.likelihood.resampled(own, z, solution.dispersion))
        # Where the data chose to have no factor, so do the refits.
        components = task.components & (solution.estimate.effective_rank > 0)
        refitted = solve(drawn, Newton(), task._replace(components=components), restart=False)[0]
        return refitted.estimate.x, refitted.converged

    return jax.vmap(refit)(numbers) if len(numbers) > 1 else lax.map(refit, numbers)


def refits(
    solution: Solution, robust: bool, cluster: Cluster | None, key: Key, replicates: int
) -> tuple[Float[Array, "replicates size"], Bool[Array, " replicates"]]:
    """The parameters of each refit, and whether it converged. Each starts afresh from its own data.

    Outcomes are drawn from the fitted model; or, if `robust`, measurements or clusters get random weights.
    """
    x = solution.estimate.x
    batch = batch_size(replicates, numbers_held(solution.problem.X, len(x), shared=True), x.dtype.itemsize)
    numbers = np.arange(-(-replicates // batch) * batch, dtype=np.uint32).reshape(-1, batch)
    run = functools.partial(_batch, solution, robust, cluster, key)
    found = map_over(run, as_array(numbers, np.uint32), eager(solution, cluster, key))
    return jax.tree.map(lambda a: a.reshape(numbers.size, *a.shape[2:])[:replicates], found)


@compiled("simultaneous")
def resampled(
    wald: Estimates,
    target: Target,
    xs: Array,
    converged: Array,
    level: Array,
    simultaneous: bool,
    widening: ArrayLike,
) -> Estimates:
    """The estimates less the refits' mean error, with the refits' standard deviation.

    The data vary `widening` times as much as the refits' do, and a second-order bias goes by its square.
    """
    values = jnp.where(converged[:, None], lax.map(lambda x: target(x).ravel(), xs), jnp.nan)
    mean, stderr = jnp.nanmean(values, axis=0), jnp.nanstd(values, axis=0, ddof=1)
    known, tail = jnp.isfinite(wald.stderr) & jnp.isfinite(stderr), 1 - level
    if simultaneous:
        largest = jnp.max(jnp.where(known, ratio(jnp.abs(values - mean), stderr), 0), axis=1)
        tail = 2 * jax.scipy.special.ndtr(-jnp.nanquantile(largest, level))
    # What chance may have put in the mean is not magnified beyond the standard error's own widening.
    bias, chance = mean - wald.estimate, 3 * stderr / jnp.sqrt(jnp.sum(converged))
    bias = widening * bias + (widening**2 - widening) * (bias - jnp.clip(bias, -chance, chance))
    estimate = jnp.where(known, wald.estimate - bias, wald.estimate)
    return Estimates(
        estimate,
        jnp.where(known, widening * stderr, jnp.inf),
        tail,
        wald.doubts | Doubt.FAILED_REFITS.where(converged.mean() < 1 - MOST_FAILURES),
    )
