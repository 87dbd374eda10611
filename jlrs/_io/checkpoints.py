"""A study's results so far, on disk with the settings that made them."""

import os
import time
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jlrs._io import archive
from jlrs._io.archive import Json
from jlrs._jax.programs import compiled
from jlrs._linalg.arithmetic import probe
from jlrs._studies.experiment import Experiment
from jlrs._studies.runner import Results
from jlrs.solvers import Optax

_SECONDS_APART = 2.0


@compiled()
def _behaviour(experiment: Experiment) -> dict[str, Array]:
    """A few numbers from each setting that may be code, which cannot be compared or stored as it is."""

    def digest(values: Array) -> Array:
        values = jnp.nan_to_num(jnp.ravel(values))
        return jnp.append(values[:16], values @ probe(values.shape, values.dtype) / len(values) ** 0.5)

    population = experiment.population
    key, x = jax.random.key(0), population.x
    anywhere = probe(x.shape, x.dtype)
    z = jnp.linspace(-3, 3, population.n, dtype=x.dtype)
    optimizer = {"optimizer": experiment.solver._trial()} if isinstance(experiment.solver, Optax) else {}
    return optimizer | {
        "design": digest(population.predictor(population.design.draw(key))(anywhere)),
        "covariates": digest(x[:1] * 0 if population.covariates is None else population.covariates),
        "loss": digest(population.loss(z, (jnp.arange(population.n) % 2).astype(x.dtype))),
        "sampler": digest(population.outcomes(key, z)),
        "targets": digest(experiment.targets_at(anywhere)),
    }


def settings_of(experiment: Experiment, replicates: int, ridge: float | str) -> dict[str, Json]:
    """Whatever changes the results, by the name of its argument, as JSON values. The ridge is as it was given."""
    population = experiment.population
    parameters, solver, cluster = experiment.parameters, experiment.solver, experiment.cluster
    embedding, coefficients = (np.asarray(part, float) for part in parameters.split(population.x))
    coefficients = coefficients.tolist()
    return {
        "theta": embedding[:, : parameters.rank].tolist(),
        "intercept": parameters.intercept and coefficients[:1],
        "coef": coefficients[parameters.intercept :],
        "effects": embedding[:, parameters.rank :].ravel().tolist(),
        "dtype": str(population.x.dtype),
        "structure": f"{parameters.structure.name} {parameters.structure.signs}",
        "trace": parameters.structure.trace,
        "n": population.n,
        "noise": float(population.noise),
        "replicates": replicates,
        # Which numbers a built-in loss draws may change with jlrs or with JAX, but their distribution does not.
        "built-in sampler": population.sampler is None and population.loss._built_in and population.loss.name,
        "key": f"{experiment.generator} {np.asarray(experiment.key).tolist()}",
        "method": experiment.method,
        "covariance": zlib.crc32(np.asarray(cluster.codes).tobytes()) if cluster else experiment.covariance,
        "tol": None if experiment.tol is None else float(experiment.tol),
        "ridge": ridge,
        "prior": experiment.prior,
        "fit_rank": None
        if experiment.fit_rank == parameters.structure.rank_argument
        else str(experiment.fit_rank),
        "solver": solver
        and f"{type(solver).__name__} {[np.asarray(v).tolist() for v in jax.tree.leaves(solver)]}",
        **{name: np.asarray(values, float).tolist() for name, values in _behaviour(experiment).items()},
    }


def _same(name: str, a: Json, b: Json) -> bool:
    if not (isinstance(a, list) and isinstance(b, list)):
        return bool(a == b)
    # Computed values may be rounded differently on another device.
    tolerance = 1e-4 if name in ("design", "covariates", "loss", "sampler", "targets", "optimizer") else 1e-11
    return np.shape(a) == np.shape(b) and np.allclose(a, b, 0, tolerance * np.max(np.abs(a), initial=0))


def _migrated(stored: dict[str, Json], current: dict[str, Json]) -> dict[str, Json]:
    """With the settings that earlier files lack.

    They tell samplers apart only by a digest of their draws. Those of counts differ between releases, so there
    the loss's own sampler is taken on trust.
    """
    family = current["built-in sampler"]
    counts = str(family).startswith(("poisson", "negative_binomial"))
    own = family if counts or _same("sampler", stored.get("sampler"), current.get("sampler")) else False
    return {"prior": None, "fit_rank": None, "built-in sampler": own} | stored


class Checkpoint:
    """Reads once, then writes often enough to lose little and seldom enough to cost little."""

    def __init__(self, path: str | os.PathLike[str], settings: dict[str, Json]) -> None:
        self.path, self.settings, self.due = Path(path).expanduser(), settings, 0.0

    def read(self) -> Results:
        """The finished replicates; none if there is no file yet."""
        if not self.path.exists():
            return {}
        header, results = archive.read(self.path, "study")
        stored = _migrated(header["settings"], self.settings)
        if stored["built-in sampler"] and stored["built-in sampler"] == self.settings["built-in sampler"]:
            del stored["sampler"]
        # Where a file has no curves, "model" was the default. Such a study goes on as it began.
        was_default = "bends" not in results and stored["covariance"] == "model"
        if was_default and self.settings["covariance"] == "auto":
            self.settings = self.settings | {"covariance": "model"}
        if changed := [
            name for name, value in stored.items() if not _same(name, value, self.settings.get(name))
        ]:
            raise ValueError(
                f"{self.path} holds a study with a different {', '.join(changed)}. "
                "Nothing was overwritten: repeat its settings to resume it, or choose another out."
            )
        return results

    def write(self, results: Results, done: int, *, now: bool = False) -> None:
        """Store the first `done` replicates, if it is time to."""
        start = time.monotonic()
        if jax.process_index() == 0 and (now or start >= self.due):
            archive.write(
                self.path, "study", {"settings": self.settings}, {k: v[:done] for k, v in results.items()}
            )
            self.due = time.monotonic() + max(_SECONDS_APART, 20 * (time.monotonic() - start))
