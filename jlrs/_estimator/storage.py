"""Saving and loading fits. docs/files.md describes the format; it names no class or internal field."""

import datetime
import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from jlrs import _archive, _status, losses
from jlrs._checks import warn
from jlrs._estimator.inputs import build_problem
from jlrs._measurements import Dense, Entries, Labels, Measurements, Packed, RankOne
from jlrs._measurements.labels import plain
from jlrs._model.solution import Estimate, Solution
from jlrs._tracing import cast_floats, concrete, precise, replace
from jlrs.solvers._history import History

Path = str | os.PathLike[str]
_MEASUREMENTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "entries": (Entries, ("rows", "cols")),
    "dense": (Dense, ("A",)),
    "packed": (Packed, ("upper",)),
    "rank_one": (RankOne, ("a", "b")),
}
_LOSSES: dict[str, tuple[type, tuple[str, ...]]] = {
    "gaussian": (losses.Gaussian, ()),
    "logistic": (losses.Logistic, ()),
    "poisson": (losses.Poisson, ()),
    "binomial": (losses.Binomial, ("trials",)),
    "negative_binomial": (losses.NegativeBinomial, ("dispersion",)),
    "huber": (losses.Huber, ("delta",)),
}
_RESULTS = ("z", "value", "steps", "effective_rank", "separated", "freedom", "score_ratio")
_HISTORY = ("objective", "gradient_norm", "metric")


def _encoded(label: Any) -> Any:
    label = plain(label)
    if isinstance(label, tuple):
        return [_encoded(part) for part in label]
    if label is None or isinstance(label, str | int | float):
        return label
    kind = type(label).__name__
    if kind in ("date", "datetime", "Timestamp"):
        return {"type": kind, "value": label.isoformat()}
    if kind == "Period":
        return {"type": kind, "value": str(label), "frequency": label.freqstr}
    raise ValueError(
        f"The label {label!r} is a {kind}, which cannot be saved: use text, numbers, dates or tuples."
    )


def _decoded(label: Any) -> Any:
    if isinstance(label, list):
        return tuple(map(_decoded, label))
    if not isinstance(label, dict):
        return label
    if label["type"] in ("date", "datetime"):
        return getattr(datetime, label["type"]).fromisoformat(label["value"])
    import pandas as pd

    return (
        pd.Period(label["value"], label["frequency"])
        if label["type"] == "Period"
        else pd.Timestamp(label["value"])
    )


def _described(
    thing: Any, kinds: dict[str, tuple[type, tuple[str, ...]]]
) -> tuple[str | None, dict[str, Any]]:
    """The name of a built-in kind and its arrays; None for one of the user's."""
    for name, (kind, fields) in kinds.items():
        if type(thing) is kind:
            return name, {field: getattr(thing, field) for field in fields}
    return None, {}


def save(fit: Any, path: Path) -> None:
    """`Fit.save`."""
    if not concrete(fit) or fit.steps.ndim:
        raise ValueError(
            "Save one fit at a time, outside jit: take fit i with jax.tree.map(lambda a: a[i], fits)."
        )
    if fit.status == "bad_input":
        raise ValueError(f"There is no fit to save: {fit.status.message}.")
    problem, estimate, layout = fit._solution.problem, fit._solution.estimate, fit._layout
    (measurements, X), (loss, parameters) = (
        _described(problem.X, _MEASUREMENTS),
        _described(fit.loss, _LOSSES),
    )
    header = {
        "measurements": measurements,
        "shape": layout.structure.shape,
        "loss": loss,
        "adaptive": getattr(fit.loss, "adaptive", False),
        "structure": layout.structure.name,
        "rank": layout.structure.rank_argument,
        "intercept": layout.intercept,
        "effects": layout.effects_argument,
        "penalised": fit._penalised,
        "status": fit.status.name,
        "labels": fit._labels and _encoded(tuple(fit._labels)),
        "names": fit._names,
    }
    table, coefficients = layout.split(estimate.x)
    arrays = {"table": table, "coefficients": coefficients, **X, **parameters}
    arrays |= {name: getattr(problem, name) for name in ("y", "weights", "ridge", "counts")}
    arrays |= {name: getattr(problem.predictor, name) for name in ("covariates", "offset")}
    arrays |= {name: getattr(estimate, name) for name in _RESULTS}
    arrays |= {f"history_{name}": getattr(fit.history, name, None) for name in _HISTORY}
    _archive.write(path, "fit", header, {name: np.asarray(a) for name, a in arrays.items() if a is not None})


def _rebuilt_measurements(header: dict[str, Any], arrays: dict[str, Any]) -> Measurements:
    kind, fields = _MEASUREMENTS[header["measurements"]]
    if kind is Packed:
        return Packed(arrays["upper"].T, tuple(header["shape"]))
    shape = {"shape": tuple(header["shape"])} if kind is Entries else {}
    return kind(*(arrays.get(field) for field in fields), **shape)


def _rebuilt_loss(header: dict[str, Any], arrays: dict[str, Any]) -> losses.Loss:
    kind, fields = _LOSSES[header["loss"]]
    loss = kind(*(arrays[field] for field in fields))
    return replace(loss, adaptive=True) if header["adaptive"] else loss


def parts(path: Path, loss: Any, X: Measurements | None) -> tuple[Any, ...]:
    """The fields of the `Fit` in a file."""
    header, stored = _archive.read(path, "fit")
    for argument, given, name in (("loss", loss, header["loss"]), ("X", X, header["measurements"])):
        if given is None and name is None:
            raise ValueError(
                f"{path} was fitted with your own {argument}, and code is not stored: pass {argument}=."
            )
    arrays: dict[str, Any] = {name: jnp.asarray(values) for name, values in stored.items()}
    if arrays["y"].dtype != stored["y"].dtype:
        warn(
            f"{path} holds a float64 fit, which is rounded to float32: set jax_enable_x64 to keep its precision."
        )
    problem = build_problem(
        _rebuilt_measurements(header, arrays) if X is None else cast_floats(X, arrays["y"].dtype),
        arrays["y"],
        header["rank"],
        _rebuilt_loss(header, arrays) if loss is None else loss,
        **{name: header[name] for name in ("structure", "intercept", "effects")},
        covariates=arrays.get("covariates"),
        offset=arrays.get("offset"),
        ridge=arrays["ridge"],
    )
    problem = replace(problem, weights=arrays.get("weights"), counts=arrays["counts"])
    x = problem.layout.join(arrays["table"], arrays["coefficients"])
    if loss is not None or X is not None:
        point = precise(problem.evaluate)(x)
        if abs(point.value - arrays["value"]) > 1e4 * point.rounding:
            raise ValueError(
                f"The loss or X given is not the one that {path} was fitted with: the objective differs."
            )
    status = jnp.int32(_status.NAMES.index(header["status"]))
    estimate = Estimate(x=x, status=status, **{name: arrays[name] for name in _RESULTS})
    recorded: list[Any] = [arrays.get(f"history_{name}") for name in _HISTORY]
    history = None if recorded[0] is None else History(*recorded)
    labels = header["labels"] and Labels(*_decoded(header["labels"]))
    return Solution(problem, estimate), labels, tuple(header["names"]), header["penalised"], history
