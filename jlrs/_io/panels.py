"""Saving and loading a fitted panel. docs/files.md describes the format."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jlrs._io import archive
from jlrs._io.archive import Json
from jlrs._io.labels import decoded, encoded
from jlrs._jax.types import Path
from jlrs._panel.analysis import Analysis
from jlrs._panel.design import Design, Groups, Trait
from jlrs._panel.effects import Effects
from jlrs._panel.reading import Columns, Data
from jlrs._panel.refits import Errors

_NOISE_OF_VERSION_1 = {
    "shock": "persistent shocks",
    "nugget": "passing shocks",
    "slope": "trends over the panel",
}


def _arrays_of(prefix: str, effects: Effects) -> dict[str, np.ndarray]:
    arrays = {
        "seen": effects.design.seen,
        "treated": effects.design.treated,
        "event_times": effects.groups.event_times,
        "weights": effects.groups.weights,
        "gaps": effects.gaps,
        **effects.errors._asdict(),
    }
    return {f"{prefix}/{name}": values for name, values in arrays.items() if values is not None}


def _effects(prefix: str, arrays: Mapping[str, np.ndarray], traits: Mapping[Hashable, Trait]) -> Effects:
    own = {name.removeprefix(f"{prefix}/"): values for name, values in arrays.items()}
    weights = own.get("weights", np.ones_like(own["gaps"]))
    groups = Groups(Design(own["seen"], own["treated"]), own["event_times"], weights, traits)
    return Effects(groups, own["gaps"], Errors(own["placebos"], own.get("resampled"), own["failed"]))


def _label(value: Hashable) -> Json:
    """A trait's levels are only shown, so one of a kind that cannot be stored becomes text."""
    try:
        return encoded(value)
    except ValueError:
        return str(value)


def save(data: Data, analysis: Analysis, path: Path) -> None:
    """`Panel.save`."""
    header: dict[str, Json] = {
        **{name: encoded(getattr(data, name)) for name in ("columns", "units", "times", "names", "left_out")},
        "traits": [[_label(name), list(map(_label, own.levels))] for name, own in data.traits.items()],
        "noise": analysis.noise,
        "rank": analysis.rank,
        "converged": analysis.converged,
    }
    arrays = {name: getattr(data, name) for name in ("outcomes", "covariates", "steps")}
    arrays |= {
        name: getattr(analysis, name) for name in ("counterfactual", "coefficients", "coefficient_errors")
    }
    arrays |= {f"traits/{j}": own.codes for j, own in enumerate(data.traits.values())}
    arrays |= _arrays_of("effects", analysis.effects)
    arrays |= _arrays_of("held_out", analysis.held_out) if analysis.held_out else {}
    archive.write(path, "panel", header, arrays)


def _migrated(
    header: dict[str, Any], arrays: Mapping[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Version 1 had even steps, no weights or traits, and no errors for its coefficients."""
    old = header["noise"]
    noise = {words: old[name] ** 0.5 for name, words in _NOISE_OF_VERSION_1.items()} | {
        "persistence": old["persistence"]
    }
    absent = {
        "steps": np.arange(len(header["times"])),
        "coefficient_errors": np.outer([np.inf, 1], np.ones_like(arrays["coefficients"])),
    }
    return header | {"noise": noise if old["shock"] else {}, "traits": [], "left_out": []}, absent | dict(
        arrays
    )


def rebuilt(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[Data, Analysis]:
    """The fields of the `Panel` in a file."""
    header, arrays = _migrated(header, arrays) if header["version"] == 1 else (header, arrays)
    traits = {
        decoded(name): Trait(list(map(decoded, levels)), arrays[f"traits/{j}"])
        for j, (name, levels) in enumerate(header["traits"])
    }
    effects = _effects("effects", arrays, traits)
    columns, units, times = (tuple(map(decoded, header[name])) for name in ("columns", "units", "times"))
    events, weights = np.zeros((2, *effects.design.seen.shape))
    events[effects.design.treated], weights[effects.design.treated] = (
        effects.groups.event_times,
        effects.groups.weights,
    )
    data = Data(
        Columns(*columns),
        units,
        times,
        effects.design,
        arrays["steps"],
        events,
        weights,
        traits,
        tuple(header["left_out"]),
        arrays["outcomes"],
        arrays["covariates"],
        tuple(header["names"]),
    )
    return data, Analysis(
        arrays["counterfactual"],
        effects,
        _effects("held_out", arrays, traits) if "held_out/gaps" in arrays else None,
        arrays["coefficients"],
        arrays["coefficient_errors"],
        header["noise"],
        header["rank"],
        header["converged"],
    )
