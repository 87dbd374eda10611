"""What a fit's file holds of a posterior, beyond its estimate."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._engines.sampler.sample import sample
from jlrs._jax.tracing import replace
from jlrs._model.features import Features
from jlrs._model.posterior import Draws, Posterior
from jlrs._model.prior import NormalPenalty
from jlrs._model.solution import Solution

_OF_THE_FIT = {
    "noise": "row_noise",
    "diagonal": "diagonal",
    "free": "free",
    "effective_draws": "effective_draws",
}
_OF_A_DRAW = ("embedding", "level", "coefficients", "roots", "dispersion", "shapes")
_OF_FEATURES = ("given", "values", "unknown", "centre", "scale", "partners")
_SIDES = ("row", "column")


def arrays_of(posterior: Posterior) -> dict[str, Array | None]:
    arrays = {name: getattr(posterior, field) for field, name in _OF_THE_FIT.items()}
    arrays |= {f"draws_{name}": getattr(posterior.draws, name) for name in _OF_A_DRAW}
    for side, features, slopes in zip(_SIDES, posterior.features, posterior.draws.slopes, strict=False):
        arrays |= {f"{side}_features_{name}": getattr(features, name) for name in _OF_FEATURES}
        arrays[f"draws_{side}_slopes"] = slopes
    return arrays


def rebuilt(solution: Solution, stored: dict[str, np.ndarray]) -> Posterior:
    """Version 2 held means and no draws. Its estimate stays, and a new chain gives the errors about it."""
    arrays: dict[str, Any] = {
        name: jnp.asarray(values) for name, values in stored.items() if not name.startswith("lines_")
    }
    parameters, sides = solution.parameters, _SIDES[: len(solution.parameters.structure.sides)]
    penalty = NormalPenalty(arrays["prior_variances"], solution.dispersion, parameters)
    kept: dict[str, Any] = {
        "problem": replace(solution.problem, penalty=penalty),
        "estimate": solution.estimate,
        "proven": penalty.variances[0, : parameters.rank] > 0,
    }
    if "draws_level" not in arrays:
        drawn = sample(replace(solution.problem, counts=None), (None,) * len(sides), jax.random.key(0))[0]
        variances = jnp.diagonal(arrays["row_covariances"], axis1=1, axis2=2)[:, : parameters.rank]
        diagonal = jnp.sum(parameters.structure.signed(variances), axis=1) * parameters.structure.symmetric
        return replace(drawn, diagonal=diagonal, **kept)
    slopes = tuple(arrays[f"draws_{side}_slopes"] for side in sides)
    draws = Draws(slopes=slopes, **{name: arrays[f"draws_{name}"] for name in _OF_A_DRAW})
    features = tuple(
        Features(*(arrays.get(f"{side}_features_{name}", cast(Any, None)) for name in _OF_FEATURES))
        for side in sides
    )
    rest = {field: arrays[name] for field, name in _OF_THE_FIT.items()}
    return Posterior(draws=draws, features=features, **kept, **rest)
