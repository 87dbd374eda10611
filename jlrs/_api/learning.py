"""`fit(prior="auto")`, once the problem is built."""

from jlrs._api import inputs
from jlrs._display.progress import status_line
from jlrs._engines.minimiser.solve import without_padding
from jlrs._engines.variational.limits import FIRST_LIMIT, fills_its_limit, learn_without_limit, working_memory
from jlrs._engines.variational.schedule import DEFAULT_SWEEPS, DEFAULT_TOLERANCE, learn
from jlrs._inference.copies import without_copies
from jlrs._jax.memory import require_memory
from jlrs._jax.tracing import eager, replace
from jlrs._jax.types import Numbers
from jlrs._measurements import Entries
from jlrs._model.posterior import Posterior
from jlrs._model.problem import Problem
from jlrs.solvers._history import History, Recorder, Watch
from jlrs.solvers._loop import Solver


def check(problem: Problem, ridge: inputs.RidgeLike, solver: Solver | None, init: inputs.Init | None) -> None:
    """Refuse what has no meaning with learned priors."""
    structure, loss = problem.parameters.structure, problem.likelihood.loss
    if structure.parts > 1 or structure.constrained:
        raise ValueError(
            f'prior="auto" is not for structure="{structure.name}": give a rank, or use select_rank.'
        )
    if not isinstance(problem.X, Entries):
        raise ValueError(
            'prior="auto" needs X to be jlrs.Entries. For other measurements give a rank, and ridge="auto".'
        )
    if loss._needs_positive_z:
        raise ValueError(
            f"Under normal priors z can be negative, which the {loss.name} loss forbids: give a rank."
        )
    others = {"ridge": inputs.may_penalise(ridge), "solver": solver is not None, "init": init is not None}
    for name, given in others.items():
        if given:
            raise ValueError(
                f'prior="auto" has its own shrinkage, steps and start: leave out {name}, or the prior.'
            )


def fit(
    given: Problem,
    open_ended: bool,
    tol: Numbers | None,
    max_steps: int | None,
    history: Watch,
    progress: bool | None,
) -> tuple[Posterior, History | None, list[str]]:
    """The posterior, its history and any note on the rank. If `open_ended`, the problem's rank is no limit."""
    given = without_copies(given)
    if open_ended:
        structure = given.parameters.structure
        given = given.with_structure(structure.with_rank(min(FIRST_LIMIT, *structure.shape)))
    _, tolerance, limit = inputs.controls(
        None,
        DEFAULT_TOLERANCE if tol is None else tol,
        DEFAULT_SWEEPS if max_steps is None else max_steps,
        given.dtype,
    )
    what = f"A fit with a prior, of {given.parameters.size:,} parameters,"
    require_memory(what, working_memory(given), "give a lower rank, or drop empty rows and columns")
    now = eager(given, tolerance, limit)
    problem, notes = given.padded() if now else given, []

    def recorder(problem: Problem) -> Recorder | None:
        return Recorder.asked_for(history, problem, limit, problem.dtype, live=bool(progress) and now)

    with status_line(progress if now else False) as enter:
        enter("learning the priors")
        if open_ended and now:
            learned = learn_without_limit(problem, tolerance, limit, recorder)
            if fills_its_limit(learned.posterior):
                notes.append(
                    f"The fit filled all {learned.posterior.parameters.rank} components that it tried, "
                    "so the data may support more: give a higher rank as the limit."
                )
        else:
            learned = learn(problem, tolerance, limit, recorder(problem))
    return without_padding(learned.posterior, given), learned.history, notes


def refit(problem: Problem) -> Posterior:
    """A fresh fit to a posterior's problem, whose data have changed."""
    return fit(replace(problem, counts=None), False, None, None, False, None)[0]
