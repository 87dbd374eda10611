"""The summary of a fit."""

import dataclasses

import numpy as np

from jlrs._api.confidence import interval
from jlrs._api.errors.interface import Request
from jlrs._api.notes import advice, warnings_for
from jlrs._data.checks import require_one_fit
from jlrs._data.metadata import Metadata
from jlrs._display import reports
from jlrs._inference.doubts import beyond_chance
from jlrs._jax.imports import pd
from jlrs._jax.programs import portable
from jlrs._jax.sharding import outside_any_mesh
from jlrs._jax.types import Scalar
from jlrs._model.posterior import Posterior
from jlrs._model.solution import Solution
from jlrs._model.statuses import Status
from jlrs.losses import NegativeBinomial, Ordinal


@portable()
def _size(solution: Solution) -> Scalar:
    return solution.problem.observations.size()


def _facts(solution: Solution) -> dict[str, str]:
    problem = solution.problem
    parameters = solution.parameters
    estimate = solution.estimate
    loss = solution.loss
    n = int(_size(solution.padded()))
    steps = f"{int(estimate.steps)} {'sweeps' if isinstance(solution, Posterior) else 'steps'}"
    facts = {
        "matrix": str(parameters.structure),
        "loss": loss.name,
        "measurements": f"{n:,}",
        "free parameters": f"{n - float(estimate.df):,.0f}",
        "ridge": f"{float(problem.penalty.as_ridge()):.4g}",
        "objective": f"{float(estimate.value):.6g}",
        "status": f"{Status(estimate.status).name} after {steps}",
    }
    if loss._has_noise:
        facts["noise s.d." if loss.likelihood else "robust noise scale"] = (
            f"{float(solution.dispersion) ** 0.5:.4g}"
        )
    excess = float(estimate.score_ratio) / float(solution.dispersion or 1)
    if not loss.estimates_dispersion and solution.converged and beyond_chance(excess, float(estimate.df)):
        facts["variance ratio, data to model"] = f"{excess:.3g}"
    if int(estimate.effective_rank) < parameters.rank:
        facts["matrix"] += f" (effective rank {int(estimate.effective_rank)})"
    if isinstance(loss, NegativeBinomial) and loss.dispersion.size == 1:
        facts["dispersion"] = f"{loss.dispersion.item():.4g}"
    if isinstance(loss, Ordinal):
        facts["thresholds"] = ", ".join(f"{value:.4g}" for value in np.asarray(loss.thresholds))
    if parameters.effects:
        facts["effects"] = " and ".join(
            ["rows"] * parameters.row_effects + ["columns"] * parameters.column_effects
        )
    if parameters.rank:
        left = parameters.structure.split(parameters.theta(estimate.x))[0]
        values = np.sum(np.asarray(left) ** 2, axis=0) * parameters.structure.signs
        facts["eigenvalues" if parameters.structure.symmetric else "singular values"] = ", ".join(
            f"{v:.4g}" for v in values
        )
    return _with_priors(solution, facts) if isinstance(solution, Posterior) else facts


def _with_priors(posterior: Posterior, facts: dict[str, str]) -> dict[str, str]:
    """The facts with the rank that was kept and the priors, in place of the ridge and the shrunken spectrum."""
    parameters = posterior.parameters
    prior = posterior.prior.deviations()
    structure = posterior.parameters.structure
    dropped = ("objective", "free parameters", "ridge", "eigenvalues", "singular values")
    facts = {name: value for name, value in facts.items() if name not in dropped}
    kept = np.asarray(prior.factor) > 0
    rank = dataclasses.replace(structure, signs=tuple(np.array(structure.signs)[kept].tolist())).rank_argument
    facts["matrix"] = f"{structure.shape[0]} x {structure.shape[1]}, {structure.name}"
    facts["draws"] = f"{len(posterior.draws)}, worth {float(posterior.effective_draws):.0f} independent ones"
    facts["learned rank"] = f"{rank} of at most {structure.rank_argument}"
    if kept.any():
        facts["s.d. of components"] = ", ".join(
            f"{value:.3g}" for value in np.asarray(prior.factor)[kept] ** 2
        )
    sides = {
        "row ": (parameters.row_effects, prior.row_effects),
        "column ": (parameters.column_effects, prior.column_effects),
    }
    sides = {"": sides["row "]} if structure.symmetric else sides
    return facts | {
        f"s.d. of {side}effects": f"{float(value):.3g}" for side, (has, value) in sides.items() if has
    }


@outside_any_mesh
def overview(solution: Solution) -> reports.Report:
    """The facts of a fit that cost nothing to show."""
    if solution.estimate.steps.ndim:
        counts = Status(solution.estimate.status).counts()
        return reports.Report.of("Low-rank fits", {"matrix": solution.parameters.structure, "status": counts})
    return reports.Report.of(
        "Low-rank fit", _facts(solution), *[f"{advice(solution)}."] * (not solution.converged)
    )


@outside_any_mesh
def summarise(solution: Solution, metadata: Metadata, level: float) -> reports.Report:
    """The facts of a fit, then its coefficients, then its notes."""
    if solution.estimate.steps.ndim:
        return overview(solution)
    parameters, parts = solution.parameters, list["str | pd.DataFrame"]()
    if kinds := ["intercept"] * parameters.intercept + ["coef"] * bool(parameters.covariates):
        found = [interval(solution, metadata, kind, Request(level)) for kind in kinds]
        parts.append(f"Coefficients, with {100 * level:g}% intervals ({found[0].method})")
        parts.append(pd.concat([each.to_frame() for each in found]))
    return reports.Report.of("Low-rank fit", _facts(solution), *parts, *warnings_for(solution, metadata))


def factor_table(solution: Solution, metadata: Metadata) -> "pd.DataFrame":
    """`Fit.to_frame`."""
    require_one_fit(solution.estimate.steps, "A table shows")
    parameters = solution.parameters
    both = list(metadata.labels or map(range, parameters.structure.shape))
    sides = both[:1] if parameters.structure.symmetric else both
    embedding = np.asarray(parameters.structure.natural(parameters.split(solution.uncentred)[0]))
    names = [f"factor {j + 1}" for j in range(parameters.rank)] + ["effect"] * parameters.effects
    front = {
        "axis": np.repeat(["row", "column"][: len(sides)], list(map(len, sides))),
        **reports.Names(tuple(label for side in sides for label in side)).columns(),
    }
    return pd.DataFrame(front | dict(zip(names, embedding.T, strict=True)))
