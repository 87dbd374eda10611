"""Bootstrap refits, batched as the replicates of a study are."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jlrs import _status
from jlrs._batching import batch_size, numbers_held
from jlrs._inference.analysis import doubt
from jlrs._inference.intervals import Estimates
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import Target
from jlrs._linalg import ratio, root
from jlrs._model.solution import Solution
from jlrs._tracing import compiled, replace
from jlrs.solvers._loop import default_tol
from jlrs.solvers._newton import Newton
from jlrs.solvers._solve import solve


@compiled("robust", "replicates")
def refits(
    solution: Solution, robust: bool, cluster: Cluster | None, key: Array, replicates: int
) -> tuple[Array, Array]:
    """The parameters of each refit, and whether it converged. Each starts afresh from its own data.

    Outcomes are drawn from the fitted model; or, if `robust`, measurements or clusters get random weights.
    """
    problem, x, z = solution.problem, solution.estimate.x, solution.estimate.z
    weights, tol = problem.weigh(jnp.ones_like(z)), jnp.asarray(default_tol(x.dtype), x.dtype)

    def refit(number: Array) -> tuple[Array, Array]:
        own = jax.random.fold_in(key, number)
        if robust:
            multipliers = jax.random.exponential(own, (cluster.slots if cluster else len(z),), z.dtype)
            drawn = replace(
                problem, weights=weights * (multipliers[cluster.codes] if cluster else multipliers)
            )
        else:
            drawn = replace(problem, y=problem.loss.sample(own, z, root(ratio(solution.dispersion, weights))))
        estimate = solve(drawn, Newton(), jnp.zeros_like(x), tol, jnp.int32(Newton.default_steps))[0]
        return estimate.x, estimate.status == _status.CONVERGED

    batch = batch_size(replicates, numbers_held(problem.X, len(x), shared=True), x.dtype.itemsize)
    numbers = jnp.arange(-(-replicates // batch) * batch, dtype=jnp.uint32)
    return jax.tree.map(lambda a: a[:replicates], lax.map(refit, numbers, batch_size=batch))


@compiled("simultaneous")
def resampled(
    wald: Estimates, target: Target, xs: Array, converged: Array, level: Array, simultaneous: bool
) -> Estimates:
    """The estimates less the refits' mean error, with the refits' standard deviation."""
    values = jnp.where(converged[:, None], lax.map(lambda x: target(x).ravel(), xs), jnp.nan)
    mean, stderr = jnp.nanmean(values, axis=0), jnp.nanstd(values, axis=0, ddof=1)
    known, tail = jnp.isfinite(wald.stderr) & jnp.isfinite(stderr), 1 - level
    if simultaneous:
        largest = jnp.max(jnp.where(known, ratio(jnp.abs(values - mean), stderr), 0), axis=1)
        tail = 2 * jax.scipy.special.ndtr(-jnp.nanquantile(largest, level))
    estimate = jnp.where(known, 2 * wald.estimate - mean, wald.estimate)
    return Estimates(
        estimate, jnp.where(known, stderr, jnp.inf), tail, wald.doubts | doubt(4, converged.mean() < 0.95)
    )
