"""From a problem to its posterior."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jlrs._engines.minimiser.solve import without_padding
from jlrs._engines.sampler.chain import Job, run
from jlrs._engines.sampler.summary import conclude
from jlrs._jax.memory import has_memory, require_memory
from jlrs._jax.programs import hosted
from jlrs._jax.tracing import as_array, concrete, eager, replace
from jlrs._jax.types import Count, Flag, Key, Scalar
from jlrs._model import statuses
from jlrs._model.features import Table
from jlrs._model.mixing import BATCHES
from jlrs._model.parameters import Parameters
from jlrs._model.posterior import Posterior
from jlrs._model.problem import Problem
from jlrs._model.solution import no_ridge
from jlrs.solvers._history import History, Recorder

TOLERANCE, SWEEPS = 0.15, 10_000
FIRST_LIMIT, _LAST_LIMIT = 10, 40  # of the rank; a sweep at the last costs some 30 times as much
_FEWEST_DRAWS, _MOST_DRAWS, _STORE = 60, 200, 2**22  # between them, as many as hold this many numbers
_RESERVE = 1.3  # draws for each effective one, at the least


def draws_kept(parameters: Parameters) -> int:
    return int(np.clip(_STORE // max(parameters.size, 1) // 20 * 20, _FEWEST_DRAWS, _MOST_DRAWS))


def numbers_held(parameters: Parameters, n: int) -> int:
    """About how many a chain holds: its draws, some copies of the rows' precisions, and a sweep's terms."""
    height, width = parameters.structure.height, parameters.width
    return 2 * draws_kept(parameters) * parameters.size + 4 * height * width**2 + (2 * width + 20) * n


def _memory(problem: Problem) -> int:
    return numbers_held(problem.parameters, len(problem.X)) * problem.dtype.itemsize


@hosted
def _posterior(job: Job) -> tuple[Posterior, History | None, Flag]:
    model, chain, schedule, kept = run(job)
    posterior, filled = conclude(job, model, chain, schedule, kept)
    return posterior, chain.recorder.history if chain.recorder else None, filled


def sample(
    given: Problem,
    features: tuple[Table | None, ...],
    key: Key,
    tol: Scalar | float = TOLERANCE,
    limit: Count | int = SWEEPS,
    open_rank: bool = False,
    recorder: Callable[[Problem], Recorder | None] = lambda _: None,
) -> tuple[Posterior, History | None, bool]:
    """The posterior, its history, and whether strong components plainly fill an open rank's last limit.

    An eager call doubles that limit while they do. A traced one cannot, and does not count as converged.
    """
    what = f"A fit with a prior, of {given.parameters.size:,} parameters,"
    require_memory(what, _memory(given), "give a lower rank, or drop empty rows and columns")
    features = features[: len(given.parameters.structure.sides)]
    now = eager(given, features, key, tol, limit)
    problem = given.padded() if now else given
    seed = jax.random.key_data(key)[-2:]
    while True:
        count = draws_kept(problem.parameters)
        if concrete(limit):  # three blocks must fit in
            count = min(count, max(int(limit) * 2 // 3 // BATCHES, 1) * BATCHES)
        wanted = (np if concrete(tol) else jnp).maximum(tol, (_RESERVE / count) ** 0.5) ** -2
        job = Job(
            problem,
            features,
            seed,
            as_array(wanted, given.dtype),
            as_array(limit, np.int32),
            recorder(problem),
            count,
        )
        posterior, history, filled = _posterior(job)
        if not (open_rank and now and filled and _can_widen(problem)):
            break
        problem = _widened(problem)
    if open_rank and not now:
        status = jnp.where(filled & posterior.converged, statuses.RANK_LIMIT, posterior.estimate.status)
        posterior = replace(posterior, estimate=replace(posterior.estimate, status=status))
    return without_padding(posterior, given), history, open_rank and now and bool(filled)


def _widened(problem: Problem) -> Problem:
    structure = problem.parameters.structure
    return problem.with_structure(structure.with_rank(min(2 * structure.rank, *structure.shape)))


def _can_widen(problem: Problem) -> bool:
    return 2 * problem.parameters.rank <= _LAST_LIMIT and has_memory(_memory(_widened(problem)))


def resample(posterior: Posterior, key: Key, problem: Problem | None = None) -> Posterior:
    """By a fresh chain at the same limit of the rank, on the same problem or on one with other data."""
    problem = replace(problem or posterior.problem, counts=None, penalty=no_ridge(posterior.problem.dtype))
    return sample(problem, tuple(each.given for each in posterior.features), key)[0]
