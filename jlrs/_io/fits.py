"""Saving and loading fits. docs/files.md describes the format; it names no class or internal field."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs import losses
from jlrs._data.alignment import Lines, Places, is_numbered, refusal
from jlrs._data.arguments import read_data
from jlrs._data.checks import require_one_fit, warn
from jlrs._data.covariates import Term
from jlrs._data.labels import Labels, Sides
from jlrs._data.layout import Layout
from jlrs._data.metadata import Metadata
from jlrs._io import posteriors
from jlrs._io.archive import Json
from jlrs._io.labels import decoded, encoded
from jlrs._jax.imports import pd
from jlrs._jax.sharding import outside_any_mesh
from jlrs._jax.tracing import cast_floats, on_device, precise, replace
from jlrs._jax.types import AnyArray, Path
from jlrs._measurements import Dense, Entries, Measurements, Packed, Pauli, RankOne
from jlrs._measurements.realified import Realified
from jlrs._measurements.sharded_entries import ShardedEntries
from jlrs._model import statuses
from jlrs._model.assembly import assemble, for_structure
from jlrs._model.penalty import Ridge
from jlrs._model.posterior import Posterior
from jlrs._model.prior import NormalPenalty
from jlrs._model.solution import Estimate, Solution
from jlrs._model.statuses import Status
from jlrs.losses import LossLike
from jlrs.losses._gaussian import GaussianWithNoise
from jlrs.losses._identity import IdentityPoisson
from jlrs.manifold._names import STRUCTURES, structure_named
from jlrs.solvers._history import History

_MEASUREMENTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "entries": (Entries, ("rows", "cols")),
    "dense": (Dense, ("A",)),
    "packed": (Packed, ("upper",)),
    "rank_one": (RankOne, ("a", "b")),
    "pauli": (Pauli, ("_flips", "_phases")),
}
_LOSSES: dict[str, tuple[type, tuple[str, ...]]] = {
    "gaussian": (losses.Gaussian, ()),
    "gaussian_with_noise": (GaussianWithNoise, ("noise",)),
    "logistic": (losses.Logistic, ()),
    "poisson": (losses.Poisson, ()),
    "identity_poisson": (IdentityPoisson, ()),
    "binomial": (losses.Binomial, ("trials",)),
    "negative_binomial": (losses.NegativeBinomial, ("dispersion",)),
    "ordinal": (losses.Ordinal, ("levels", "thresholds")),
    "huber": (losses.Huber, ("delta",)),
}
_RESULTS = {name: name for name in ("z", "value", "steps", "effective_rank", "separated", "score_ratio")}
_RESULTS["freedom"] = "df"  # from the name in a file to the field of `Estimate`
_HISTORY = ("objective", "gradient_norm", "metric")


def _digests(index: "pd.Index") -> "pd.Index":
    return pd.Index(pd.util.hash_pandas_object(index, index=False).to_numpy())


class _StoredLines(Lines):
    """A file holds a digest of each line's label, whatever its type, and an argument is aligned by its own."""

    are_names = True  # digests do not show it

    def comparable(self, index: "pd.Index") -> "pd.Index":
        return _digests(index)

    def lacking(self, name: str, given: "pd.Index", found: Places) -> ValueError:
        return refusal(name, f"it has no line, or several, for measurement {np.argmin(found)}")


def _lines_header(lines: Lines) -> Json:
    numbered, name = lines.index is not None and is_numbered(lines.index), getattr(lines.index, "name", None)
    return {"total": lines.total, "numbered": numbered, "hidden": lines.hidden, "name": name and str(name)}


def _stored_lines(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Lines:
    total, kept, name = header["total"], arrays.get("lines_kept"), header.get("name")
    if header["numbered"] or "lines_labels" not in arrays:
        return Lines(total, pd.RangeIndex(total, name=name) if header["numbered"] else None, kept)
    return _StoredLines(total, pd.Index(arrays["lines_labels"], name=name), kept, header.get("hidden", False))


def _described(
    thing: object, kinds: dict[str, tuple[type, tuple[str, ...]]]
) -> tuple[str | None, dict[str, Array | None]]:
    """The name of a built-in kind and its arrays; None for one of the user's."""
    for name, (kind, fields) in kinds.items():
        if type(thing) is kind:
            return name, {field.lstrip("_"): getattr(thing, field) for field in fields}
    return None, {}


def describe_loss(loss: losses.Loss) -> tuple[str | None, dict[str, Array | None]]:
    return _described(loss, _LOSSES)


@outside_any_mesh
def contents(
    solution: Solution, metadata: Metadata, history: History | None
) -> tuple[dict[str, Json], dict[str, np.ndarray]]:
    """The header and the arrays of a fit's file."""
    require_one_fit(solution.estimate.steps, "Save")
    status = Status(solution.estimate.status)
    if status == "bad_input":
        raise ValueError(f"There is no fit to save: {status.message}.")
    problem, estimate, parameters = solution.problem, solution.estimate, solution.parameters
    if (
        not isinstance(problem.penalty, Ridge | NormalPenalty)
        or type(parameters.structure) not in STRUCTURES.values()
    ):
        raise ValueError(
            "A file can hold a ridge, learned priors and the built-in structures only, since code is not stored."
        )
    lines, real = metadata.lines, problem.X.plain() if isinstance(problem.X, ShardedEntries) else problem.X
    real = real.X if isinstance(real, Realified) else real
    (measurements, X), (loss, of_loss) = _described(real, _MEASUREMENTS), describe_loss(solution.loss)
    header: dict[str, Json] = {
        "measurements": measurements,
        "shape": parameters.structure.shape,
        "loss": loss,
        "adaptive": getattr(solution.loss, "adaptive", False),
        "structure": parameters.structure.name,
        "rank": parameters.structure.rank_argument,
        "trace": parameters.structure.trace,
        "intercept": parameters.intercept,
        "effects": parameters.effects_argument,
        "prior": None if solution.is_minimiser else "auto",
        "penalised": metadata.penalised,
        "status": str(status.name),
        "labels": encoded(tuple(metadata.labels)) if metadata.labels else None,
        "names": ("intercept",) * parameters.intercept + metadata.names,
        "terms": [encoded(dataclasses.astuple(term)) for term in metadata.terms],
        "infinite": metadata.infinite,
        "lines": None if lines is None else _lines_header(lines),
        "sides": metadata.sides,
        "features": [[encoded(dataclasses.astuple(term)) for term in side] for side in metadata.features],
    }
    embedding, coefficients = parameters.split(estimate.x)
    arrays: dict[str, AnyArray | None] = {"table": embedding, "coefficients": coefficients, **X, **of_loss}
    arrays |= {"y": problem.observations.y, "weights": problem.observations.weights}
    arrays |= {"counts": problem.counts}
    if isinstance(solution, Posterior):
        arrays |= posteriors.arrays_of(solution)
    if isinstance(problem.penalty, NormalPenalty):
        arrays |= {"prior_variances": problem.penalty.variances}
    else:
        arrays |= {"ridge": problem.penalty.as_ridge()}
    arrays |= {name: getattr(problem.predictor, name) for name in ("covariates", "offset", "origin")}
    if lines is not None:
        digests = lines.index if lines.index is None or type(lines) is _StoredLines else _digests(lines.index)
        arrays |= {"lines_kept": lines.kept, "lines_labels": digests}
    arrays |= {name: getattr(estimate, field) for name, field in _RESULTS.items()}
    arrays |= {f"history_{name}": getattr(history, name, None) for name in _HISTORY}
    return header, {name: np.asarray(a) for name, a in arrays.items() if a is not None}


def _rebuilt_measurements(header: dict[str, Any], arrays: dict[str, Array], parts: int) -> Measurements:
    (kind, fields), shape = _MEASUREMENTS[header["measurements"]], tuple(header["shape"])
    X: Measurements
    if kind is Packed:
        X = Packed(arrays["upper"].T, shape)
    elif kind is Pauli:
        X = Pauli._of_masks(arrays["flips"], arrays["phases"], shape)
    elif kind is Entries:
        X = Entries(arrays["rows"], arrays["cols"], (parts * shape[0], parts * shape[1]))
    else:
        X = kind(*(arrays.get(field) for field in fields))
    return X if parts == 1 else Realified(X, shape, paired=kind is Entries)


def rebuilt_loss(header: dict[str, Any], arrays: dict[str, Array]) -> losses.Loss:
    kind, fields = _LOSSES[header["loss"]]
    loss = kind(*(arrays.get(field) for field in fields))
    return replace(loss, adaptive=True) if header["adaptive"] else loss


def _migrated(header: dict[str, Any]) -> dict[str, Any]:
    """The header in today's version. The arrays of version 1 are those of a fit without a prior."""
    terms = [[name] for name in header["names"][header["intercept"] :]]
    absent = {"prior": None, "trace": None, "terms": terms, "infinite": [], "lines": None, "sides": []}
    return absent | {"features": [[], []]} | header


@precise
def _matches(solution: Solution) -> bool:
    """Whether the solution's loss and measurements give the value that was stored."""
    point = solution.problem.evaluate(solution.estimate.x)
    return not abs(point.value - solution.estimate.value) > 1e4 * point.rounding


def rebuilt_estimate(
    header: dict[str, Any],
    stored: dict[str, np.ndarray],
    path: Path,
    loss: LossLike | None,
    X: Measurements | None,
) -> tuple[Solution, Metadata, History | None]:
    """What every fit's file holds."""
    header = _migrated(header)
    for argument, given, name in (("loss", loss, header["loss"]), ("X", X, header["measurements"])):
        if given is None and name is None:
            raise ValueError(
                f"{path} was fitted with your own {argument}, and code is not stored: pass {argument}=."
            )
    arrays: dict[str, Array] = {
        name: jnp.asarray(values) for name, values in stored.items() if not name.startswith("lines_")
    }
    if arrays["y"].dtype != stored["y"].dtype:
        warn(
            f"{path} holds a float64 fit, which is rounded to float32: set jax_enable_x64 to keep its precision."
        )
    structure = structure_named(header["structure"], tuple(header["shape"]), header["rank"], header["trace"])
    dtype = arrays["y"].dtype
    measured = (
        _rebuilt_measurements(header, arrays, structure.parts)
        if X is None
        else for_structure(structure, cast_floats(X, dtype))
    )
    data = read_data(
        Layout(len(measured)), measured, arrays["y"], None, arrays.get("offset"), arrays.get("covariates")
    )
    if "weights" in arrays:  # all may be zero, where every row was separated
        data = data._replace(weights=jnp.broadcast_to(arrays["weights"], arrays["y"].shape))
    own = rebuilt_loss(header, arrays) if loss is None else losses._resolve(loss)
    ridge = Ridge(arrays["ridge"] if "ridge" in arrays else on_device(0, dtype))
    problem = assemble(measured, data, structure, own, ridge, header["intercept"], header["effects"])
    predictor = replace(problem.predictor, origin=arrays.get("origin"))
    problem = replace(problem, predictor=predictor, counts=arrays["counts"])
    x = problem.parameters.join(arrays["table"], arrays["coefficients"])
    status = jnp.int32(statuses.NAMES.index(header["status"]))
    estimate = Estimate(x=x, status=status, **{field: arrays[name] for name, field in _RESULTS.items()})
    history = None
    if "history_objective" in arrays:
        history = History(
            arrays["history_objective"], arrays["history_gradient_norm"], arrays.get("history_metric")
        )
    labels = header["labels"] and Labels(*(tuple(map(decoded, side)) for side in header["labels"]))
    lines = header["lines"] and _stored_lines(header["lines"], stored)
    terms, *features = (
        tuple(Term(*map(decoded, term)) for term in each)  # type: ignore[arg-type]
        for each in (header["terms"], *header["features"])
    )
    metadata = Metadata(
        labels,
        terms,
        header["penalised"],
        tuple(header["infinite"]),
        lines,
        Sides(*header["sides"]),
        tuple(features),
    )
    solution = Solution(problem, estimate)
    # A free energy, which is what a file with the rows' covariances holds, cannot be checked.
    if (loss is not None or X is not None) and "row_covariances" not in arrays and not _matches(solution):
        raise ValueError(
            f"The loss or X given is not the one that {path} was fitted with: the objective differs."
        )
    return solution, metadata, history


def rebuilt(
    header: dict[str, Any],
    stored: dict[str, np.ndarray],
    path: Path,
    loss: LossLike | None,
    X: Measurements | None,
) -> tuple[Solution, Metadata, History | None]:
    """The fields of the `Fit` in a file."""
    solution, metadata, history = rebuilt_estimate(header, stored, path, loss, X)
    return posteriors.rebuilt(solution, stored) if header.get("prior") else solution, metadata, history
