"""A study that is checked and ready to run, for `simulate` and for each cell of a sweep."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jlrs._api.queries import Named, TargetLike, function_for
from jlrs._data.checks import non_negative, one_of, random_key, whole
from jlrs._engines.batching import batch_size
from jlrs._engines.sampler.sample import FIRST_LIMIT
from jlrs._inference.robust import Cluster
from jlrs._io.checkpoints import Checkpoint, settings_of
from jlrs._jax.imports import tqdm
from jlrs._jax.memory import require_memory
from jlrs._jax.tracing import as_pytree, cast_floats, on_device, replace
from jlrs._jax.types import Path, Rank, Seed
from jlrs._linalg.arithmetic import resolution
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.realified import Realified
from jlrs._model.assembly import for_structure
from jlrs._studies.experiment import Experiment
from jlrs._studies.information import is_unique
from jlrs._studies.population import Population, population_of
from jlrs._studies.runner import Results, chunks
from jlrs._studies.study import LEVEL, Study
from jlrs._studies.sufficient import Rotation
from jlrs.solvers import Solver

_A_COMPILATION = 2**29  # numbers held by replicates, which a CPU works through in about that time


def progress_bar(total: int, progress: bool | None) -> "tqdm.tqdm":
    hidden = progress is False or jax.process_index() > 0
    return tqdm.tqdm(total=total, unit=" fits", delay=0 if progress else 3, disable=hidden)


class Job(NamedTuple):
    """A study that has been checked, and has yet to run."""

    experiment: Experiment
    replicates: int
    chunk: int
    devices: Sequence[jax.Device]
    ridge: float | str  # as it was given
    shared: Experiment | None = None  # what runs in its place: a longer one, of which it is the beginning

    def _collect(self, out: Path | None, bar: "tqdm.tqdm") -> Results:
        """Run what the checkpoint lacks."""
        experiment, replicates = self.experiment, self.replicates
        checkpoint = None if out is None else Checkpoint(out, settings_of(experiment, replicates, self.ridge))
        stored = checkpoint.read() if checkpoint else {}
        done = resumed = len(stored.get("status", ()))
        if checkpoint and jax.process_count() > 1:
            from jax.experimental import multihost_utils

            if np.ptp(multihost_utils.process_allgather(np.int32(done))):
                raise ValueError(
                    f"The hosts see different files at {out}: put out on a file system that they share."
                )
        results: Results = {}
        running = self.shared or experiment
        if checkpoint and checkpoint.settings["covariance"] == "model":
            running = replace(running, covariance="model")

        def keep(part: Results, start: int) -> None:
            for name in stored or part:
                values = part[name]
                if name not in results:
                    results[name] = np.zeros((replicates, *values.shape[1:]), values.dtype)
                results[name][start : start + len(values)] = values

        keep(stored, 0)
        bar.update(done)
        try:
            for part in chunks(running, done, replicates, self.chunk, self.devices):
                keep(part, done)
                done += len(part["status"])
                bar.update(len(part["status"]))
                if checkpoint:
                    checkpoint.write(results, done)
        finally:
            if checkpoint and done > resumed:
                checkpoint.write(results, done, now=True)
        return results

    def run(self, out: Path | None, bar: "tqdm.tqdm") -> Study:
        rerun = functools.partial(_at_level, self._replace(devices=()))  # devices cannot be pickled
        return Study(self.experiment, self._collect(out, bar), rerun)


def _at_level(job: Job, level: float) -> Results:
    """The replicates again, on this host alone: the others may not ask."""
    experiment = replace(job.experiment, level=on_device(level, job.experiment.level.dtype))
    with progress_bar(job.replicates, None) as bar:
        return job._replace(
            experiment=experiment,
            shared=job.shared and replace(job.shared, level=experiment.level),
            devices=jax.local_devices(),
        )._collect(None, bar)


def _targets(population: Population, targets: TargetLike | None, replicates: int) -> TargetLike:
    """In a form that passes through `jit`."""
    kind, x = population.parameters.structure, population.x
    count = (
        math.prod(kind.shape) if targets is None else len(targets) if isinstance(targets, Measurements) else 1
    )
    size = replicates * (2 * count + kind.height * kind.rank) * x.dtype.itemsize
    require_memory("The study's results", size, "pass fewer targets or replicates", host=True)
    if targets is None:
        cells = np.triu(np.ones(kind.shape, bool)) if kind.symmetric else np.ones(kind.shape, bool)
        rows, cols = np.nonzero(cells)
        targets = for_structure(kind, Entries(rows, cols, kind.shape))
        if isinstance(targets, Realified):  # without the diagonal's imaginary parts, which are zero
            free = np.column_stack([rows == rows, rows != cols]).ravel()
            targets = replace(targets[free], paired=False)
    if isinstance(targets, Measurements):
        return for_structure(kind, targets).as_target(kind.symmetric)
    if isinstance(targets, str):
        return Named(targets)
    function_for(population.parameters, None, targets, x)  # a replicate could not refuse it
    return as_pytree(targets)


def job_for(
    *,
    replicates: int,
    key: Seed,
    targets: TargetLike | None,
    method: str,
    covariance: str | Cluster,
    ridge: float | str,
    prior: str | None,
    fit_rank: Rank | None,
    solver: Solver | None,
    tol: float | None,
    chunk: int | None,
    devices: Sequence[jax.Device] | None,
    **truth: Any,
) -> Job:
    """From the arguments of `simulate`, of which the rest are the population's."""
    replicates, key, population = whole("replicates", replicates), random_key(key), population_of(**truth)
    kind, dtype = population.parameters.structure, population.x.dtype
    if tol is None and prior is None:
        tol = max(resolution(dtype), 1e-7)
    fitted = kind if prior is None else kind.with_rank(min(max(FIRST_LIMIT, 2 * kind.rank), *kind.shape))
    fitted = fitted if fit_rank is None else kind.checked(kind.shape, fit_rank)
    if isinstance(covariance, Cluster) and isinstance(design := truth["design"], Measurements):
        covariance = covariance._aligned(design._layout())
    strength = non_negative("ridge", 0 if isinstance(ridge, str) else ridge, dtype)
    one_of("prior", prior, (None, "auto"))
    # The other choices look at each residual.
    by_sums = (
        isinstance(covariance, str)
        and (covariance == "model" or (covariance == "auto" and population.sampler is None))
        and method != "bootstrap"
        and prior is None
        and not isinstance(ridge, str)
    )
    experiment = Experiment(
        population=population,
        targets=_targets(population, targets, replicates),
        basis=population.basis(),
        level=on_device(LEVEL, dtype),
        key=jax.random.key_data(key),
        solver=solver,
        tol=None if tol is None else non_negative("tol", tol, dtype),
        ridge=strength if strength > 0 else None,
        cluster=covariance if isinstance(covariance, Cluster) else None,
        generator=str(jax.random.key_impl(key)),
        method=method,
        covariance="cluster" if isinstance(covariance, Cluster) else covariance,
        static_ridge=ridge if isinstance(ridge, str) else 0.0,
        prior=prior,
        fit_rank=fitted.rank_argument,
        rotation=Rotation.of(population) if by_sums else None,
        unique=fitted == kind and is_unique(population),
    )
    experiment, devices = cast_floats(experiment, dtype), list(devices or jax.devices())
    if chunk is None:
        local = next(device for device in devices if device.process_index == jax.process_index())
        chunk = batch_size(-(-replicates // len(devices)), experiment.numbers_held(), dtype.itemsize, local)
    chunk = min(whole("chunk", chunk), replicates)
    held = 2 * chunk * experiment.numbers_held() * dtype.itemsize  # a draw, and its copy or its bits
    what = (
        f"A replicate of {population.n:,} measurements" if chunk == 1 else f"A chunk of {chunk:,} replicates"
    )
    require_memory(what, held, "lower n" if chunk == 1 else "lower chunk")
    return Job(experiment, replicates, chunk, devices, ridge if isinstance(ridge, str) else float(ridge))


def of_the_job(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Among the arguments of `simulate`, those that `job_for` takes."""
    return {name: value for name, value in arguments.items() if name not in ("out", "progress")}


def sharing_programs(jobs: Sequence[Job]) -> list[Job]:
    """Jobs that differ in n alone. Each runs in a longer one's program, if compiling would cost more."""
    experiment = jobs[0].experiment
    # A user's loss, folds and a bootstrap may look at the length, and so does JAX's older generator.
    by_place = jax.config.jax_threefry_partitionable and experiment.generator == "threefry2x32"  # type: ignore[attr-defined]
    resamples = experiment.method == "bootstrap" or experiment.static_ridge == "auto"
    if resamples or not (by_place and experiment.population.loss._built_in):
        return list(jobs)
    groups: list[list[int]] = []
    numbers = [job.replicates * job.experiment.numbers_held() for job in jobs]
    for i in sorted(range(len(jobs)), key=lambda i: -jobs[i].experiment.population.n):
        if not groups or numbers[groups[-1][0]] - numbers[i] > _A_COMPILATION:
            groups.append([])
        groups[-1].append(i)
    found = list(jobs)
    for group in (group for group in groups if len(group) > 1):
        longest, counts = jobs[group[0]], tuple(jobs[i].experiment.population.n for i in group[::-1])
        for i in group:
            shared = replace(
                longest.experiment,
                count=np.int32(jobs[i].experiment.population.n),
                counts=counts,
                unique=all(jobs[j].experiment.unique for j in group),
            )
            found[i] = jobs[i]._replace(shared=shared, chunk=longest.chunk)
    return found
