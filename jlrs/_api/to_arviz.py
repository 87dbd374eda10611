"""`Fit.to_arviz`."""

import importlib
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jlrs._api import queries
from jlrs._api.errors.choice import errors_for
from jlrs._api.errors.from_draws import FromDraws
from jlrs._data.arguments import KnownParts
from jlrs._data.checks import random_key, require_one_fit, whole
from jlrs._data.metadata import Metadata
from jlrs._inference import credible
from jlrs._jax.sharding import outside_any_mesh
from jlrs._jax.types import Seed
from jlrs._model.posterior import Posterior
from jlrs._model.solution import Solution


@outside_any_mesh
def to_arviz(solution: Solution, metadata: Metadata, chains: int, key: Seed) -> Any:
    require_one_fit(solution.estimate.steps, "ArviZ takes")
    if not isinstance(errors := errors_for(solution, metadata), FromDraws):
        raise ValueError('to_arviz needs a fit with prior="auto", since no other has a chain.')
    try:
        arviz = importlib.import_module("arviz")
    except ImportError:
        raise ImportError('to_arviz needs ArviZ: pip install "jlrs[arviz]".') from None
    parameters = solution.parameters
    rows, columns = metadata.labels or map(range, parameters.structure.shape)
    axes = {
        "intercept": ("", [0] * parameters.intercept),
        "coef": ("covariate", metadata.names),
        "row_effects": ("row", rows if parameters.row_effects else ()),
        "column_effects": (
            "col",
            columns if parameters.column_effects and not parameters.structure.symmetric else (),
        ),
        "singular_values": ("component", range(1, parameters.rank + 1)),
    }
    axes = {name: axis for name, axis in axes.items() if len(axis[1])}
    targets = {name: queries.target(solution, metadata, name, KnownParts())[0] for name in axes}

    def read(posterior: Posterior) -> dict[str, Array]:
        found = {
            name: credible.values(posterior, credible.Question(target)) for name, target in targets.items()
        }
        found |= {"intercept": found["intercept"][:, 0]} if parameters.intercept else {}
        return found | (
            {"dispersion": posterior.draws.dispersion} if solution.loss.estimates_dispersion else {}
        )

    draws = jax.device_get(errors.in_chains(read, whole("chains", chains), random_key(key)))
    options = {
        "coords": {axis: np.fromiter(labels, object) for axis, labels in axes.values() if axis},
        "dims": {name: [axis] for name, (axis, _) in axes.items() if axis},
    }
    # ArviZ 1 takes its groups in one dict.
    return arviz.from_dict(draws if arviz.__version__.startswith("0.") else {"posterior": draws}, **options)
