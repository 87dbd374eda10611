"""Saving and loading a fitted panel. docs/files.md describes the format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jlrs._io import archive
from jlrs._io.archive import Json
from jlrs._io.labels import decoded, encoded
from jlrs._jax.types import Path
from jlrs._panel.analysis import Analysis
from jlrs._panel.design import Design
from jlrs._panel.effects import Effects
from jlrs._panel.noise import Noise
from jlrs._panel.reading import Columns, Data
from jlrs._panel.refits import Errors


def _arrays_of(prefix: str, effects: Effects) -> dict[str, np.ndarray]:
    arrays = {
        "seen": effects.design.seen,
        "treated": effects.design.treated,
        "event_times": effects.event_times,
        "gaps": effects.gaps,
        **effects.errors._asdict(),
    }
    return {f"{prefix}/{name}": values for name, values in arrays.items() if values is not None}


def _effects(prefix: str, arrays: Mapping[str, np.ndarray]) -> Effects:
    own = {name.removeprefix(f"{prefix}/"): values for name, values in arrays.items()}
    errors = Errors(own["placebos"], own.get("resampled"), own["failed"])
    return Effects(Design(own["seen"], own["treated"]), own["event_times"], own["gaps"], errors)


def save(data: Data, analysis: Analysis, path: Path) -> None:
    """`Panel.save`."""
    header: dict[str, Json] = {
        **{name: encoded(getattr(data, name)) for name in ("columns", "units", "times", "names")},
        "noise": analysis.noise._asdict(),
        "rank": analysis.rank,
        "converged": analysis.converged,
    }
    arrays = {
        "outcomes": data.outcomes,
        "covariates": data.covariates,
        **_arrays_of("effects", analysis.effects),
    }
    arrays |= {"counterfactual": analysis.counterfactual, "coefficients": analysis.coefficients}
    arrays |= _arrays_of("held_out", analysis.held_out) if analysis.held_out else {}
    archive.write(path, "panel", header, arrays)


def rebuilt(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> tuple[Data, Analysis]:
    """The fields of the `Panel` in a file."""
    effects = _effects("effects", arrays)
    columns, units, times = (tuple(map(decoded, header[name])) for name in ("columns", "units", "times"))
    events = np.zeros(effects.design.seen.shape, int)
    events[effects.design.treated] = effects.event_times
    outcomes, covariates, names = arrays["outcomes"], arrays["covariates"], tuple(header["names"])
    data = Data(Columns(*columns), units, times, effects.design, events, outcomes, covariates, names)
    return data, Analysis(
        arrays["counterfactual"],
        effects,
        _effects("held_out", arrays) if "held_out/gaps" in arrays else None,
        arrays["coefficients"],
        Noise(**header["noise"]),
        header["rank"],
        header["converged"],
    )
