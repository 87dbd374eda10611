"""The `simulate` function."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jlrs._batching import batch_size
from jlrs._checks import random_key, require_memory, warn, whole
from jlrs._estimator.complex_input import for_structure
from jlrs._estimator.inputs import non_negative
from jlrs._estimator.queries import Named, TargetLike
from jlrs._fitting.variational.limits import FIRST_LIMIT
from jlrs._inference.robust import Cluster
from jlrs._linalg import resolution
from jlrs._measurements import Entries, Measurements
from jlrs._measurements.realified import Realified
from jlrs._studies import designs
from jlrs._studies.checkpoint import Checkpoint, settings_of
from jlrs._studies.experiment import Experiment
from jlrs._studies.population import Population, Sampler, population_of
from jlrs._studies.runner import Results, chunks
from jlrs._studies.study import LEVEL, Study
from jlrs._studies.truth import Effects
from jlrs._tracing import as_pytree, cast_floats, on_device, replace
from jlrs._types import Numbers, Path, Rank, Seed
from jlrs.losses import LossLike
from jlrs.solvers import Solver

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(total: int, progress: bool | None) -> "tqdm":
    from tqdm import tqdm

    hidden = progress is False or jax.process_index() > 0
    return tqdm(total=total, unit=" fits", delay=0 if progress else 3, disable=hidden)


class Job(NamedTuple):
    """A study that has been checked, and has yet to run."""

    experiment: Experiment
    replicates: int
    chunk: int
    devices: Sequence[jax.Device]
    ridge: float | str  # as it was given

    def _collect(self, out: Path | None, bar: "tqdm") -> Results:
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

        def keep(part: Results, start: int) -> None:
            for name, values in part.items():
                if name not in results:
                    results[name] = np.zeros((replicates, *values.shape[1:]), values.dtype)
                results[name][start : start + len(values)] = values

        keep(stored, 0)
        bar.update(done)
        try:
            for part in chunks(experiment, done, replicates, self.chunk, self.devices):
                keep(part, done)
                done += len(part["status"])
                bar.update(len(part["status"]))
                if checkpoint:
                    checkpoint.write(results, done)
        finally:
            if checkpoint and done > resumed:
                checkpoint.write(results, done, now=True)
        return results

    def run(self, out: Path | None, bar: "tqdm") -> Study:
        rerun = functools.partial(_at_level, self._replace(devices=()))  # devices cannot be pickled
        return Study(self.experiment, self._collect(out, bar), rerun)


def _at_level(job: Job, level: float) -> Results:
    """The replicates again, on this host alone: the others may not ask."""
    experiment = replace(job.experiment, level=on_device(level, job.experiment.level.dtype))
    with progress_bar(job.replicates, None) as bar:
        return job._replace(experiment=experiment, devices=jax.local_devices())._collect(None, bar)


def _targets(population: Population, targets: TargetLike | None, replicates: int) -> TargetLike:
    """In a form that passes through `jit`."""
    kind, x = population.parameters.structure, population.x
    count = (
        math.prod(kind.shape) if targets is None else len(targets) if isinstance(targets, Measurements) else 1
    )
    size = replicates * (2 * count + kind.height * kind.rank) * x.dtype.itemsize
    require_memory("The study's results", size, "pass fewer targets or replicates")
    if targets is None:
        cells = np.triu(np.ones(kind.shape, bool)) if kind.symmetric else np.ones(kind.shape, bool)
        rows, cols = np.nonzero(cells)
        targets = for_structure(kind, Entries(rows, cols, kind.shape))
        if isinstance(targets, Realified):  # without the diagonal's imaginary parts, which are zero
            free = np.column_stack([rows == rows, rows != cols]).ravel()
            targets = replace(targets[free], paired=False)
    if isinstance(targets, Measurements):
        return for_structure(kind, targets).as_target(kind.symmetric)
    return Named(targets) if isinstance(targets, str) else as_pytree(targets)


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
    strength = non_negative("ridge", 0 if isinstance(ridge, str) else ridge, dtype)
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
        fixed_ridge=ridge if isinstance(ridge, str) else 0.0,
        prior=prior,
        fit_rank=fitted.rank_argument,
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


def simulate(
    theta: Numbers | tuple[Numbers, Numbers],
    design: designs.DesignLike,
    *,
    n: int | None = None,
    loss: LossLike = "gaussian",
    noise: float | None = None,
    replicates: int,
    key: Seed,
    targets: TargetLike | None = None,
    method: str = "auto",
    out: Path | None = None,
    covariance: str | Cluster = "model",
    structure: str | None = None,
    rank: tuple[int, int] | None = None,
    trace: float | None = None,
    intercept: float | None = None,
    effects: Effects | None = None,
    covariates: Numbers | None = None,
    coef: Numbers | None = None,
    sampler: Sampler | None = None,
    ridge: float | str = 0.0,
    prior: str | None = None,
    fit_rank: Rank | None = None,
    solver: Solver | None = None,
    tol: float | None = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Study:
    """Draw data from a known truth many times, and fit each draw from its own spectral start.

    Replicate i depends on the key and on i alone, whatever the chunks, devices and hosts.

    Args:
        theta: the true factor, of shape (d, k), or a pair (A, B) for a rectangular matrix. Its dtype is the
            study's. Unless it is a plain "psd" factor, it is first balanced and centred as a fit's would be.
        design: "gaussian", "symmetric_gaussian", "rademacher", "entries", "uneven_entries", "rank_one" or a
            matrix of sampling rates for entries, each drawn afresh; a function from a key to measurements;
            or measurements to hold fixed. For a Hermitian matrix they are complex, and "pauli" takes the place of
            "symmetric_gaussian".
        n: the number of measurements, for a design that does not fix it.
        loss: as in `fit`.
        noise: the standard deviation of Gaussian outcomes: 1 by default, unless the loss has its own.
        replicates: how many data sets to draw.
        key: a JAX random key, or an integer seed.
        targets: as in `Fit.interval`; by default the entries, with i <= j if M is symmetric. The real and
            the imaginary part of a complex value count as two targets, in that order.
        method, covariance: as in `Fit.interval`.
        out: a checkpoint file. The same call resumes from it; one with other settings is refused.
        structure, rank: `structure="indefinite"` with `rank=(p, q)`; the others follow from theta.
        trace: as in `fit`; theta's matrix must have it.
        intercept, effects, covariates, coef: true linear terms, which are then estimated too. `effects` is a
            vector for a symmetric matrix, else a pair (rows, columns) of which one may be None.
        sampler: a function `(key, z) -> y` to draw outcomes in place of the loss's own family.
        ridge, prior, solver: as in `fit`.
        fit_rank: the rank that is fitted. By default it is theta's; with a prior it is an upper limit, by
            default 10 or twice theta's.
        tol: as in `fit`, but without a prior by default no finer than 1e-7. Replicates whose noise is so
            small that this matters are in doubt.
        chunk: the most replicates that a device runs at once; by default it suits the device.
        devices: where to run; by default every device of every host.
        progress: whether to show a progress bar; by default it appears after three seconds.
    """
    job = job_for(**{name: value for name, value in locals().items() if name not in ("out", "progress")})
    with progress_bar(job.replicates, progress) as bar:
        study = job.run(out, bar)
    if failed := int(np.sum(~study.converged)):
        warn(
            f"{failed} of {replicates} replicates failed and are left out of the statistics: {study.counts}."
        )
    return study
