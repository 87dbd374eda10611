"""The `simulate` function."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array

from jlrs import losses
from jlrs._batching import batch_size
from jlrs._checks import random_key, require_memory, warn, whole
from jlrs._estimator import queries
from jlrs._estimator.inputs import covariate_matrix, non_negative
from jlrs._estimator.queries import Named, TargetLike
from jlrs._fitting.variational.limits import FIRST_LIMIT
from jlrs._inference.robust import Cluster
from jlrs._linalg import resolution
from jlrs._measurements import Entries, Measurements
from jlrs._studies import designs
from jlrs._studies.checkpoint import Checkpoint, settings_of
from jlrs._studies.experiment import Experiment
from jlrs._studies.runner import Results, chunks
from jlrs._studies.study import Study
from jlrs._studies.truth import Effects, true_factor, true_parameters
from jlrs._tracing import as_pytree, cast_floats
from jlrs._types import Numbers, Path, Rank, Seed
from jlrs.losses import LossLike
from jlrs.solvers import Solver


def _collect(
    experiment: Experiment,
    replicates: int,
    chunk: int,
    devices: Sequence[jax.Device],
    out: Path | None,
    progress: bool | None,
) -> Results:
    """Run what the checkpoint lacks."""
    from tqdm import tqdm

    checkpoint = None if out is None else Checkpoint(out, settings_of(experiment, replicates))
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
    hidden = progress is False or jax.process_index() > 0
    with tqdm(
        total=replicates, initial=done, unit=" fits", delay=0 if progress else 3, disable=hidden
    ) as bar:
        try:
            for part in chunks(experiment, done, replicates, chunk, devices):
                keep(part, done)
                done += len(part["status"])
                bar.update(len(part["status"]))
                if checkpoint:
                    checkpoint.write(results, done)
        finally:
            if checkpoint and done > resumed:
                checkpoint.write(results, done, now=True)
    return results


def simulate(
    theta: Numbers | tuple[Numbers, Numbers],
    design: designs.DesignLike,
    *,
    n: int | None = None,
    loss: LossLike = "gaussian",
    noise: float = 1.0,
    replicates: int,
    key: Seed,
    targets: TargetLike | None = None,
    method: str = "auto",
    out: Path | None = None,
    covariance: str | Cluster = "model",
    structure: str | None = None,
    rank: tuple[int, int] | None = None,
    intercept: float | None = None,
    effects: Effects | None = None,
    covariates: Numbers | None = None,
    coef: Numbers | None = None,
    sampler: Callable[[Array, Array], Array] | None = None,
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
            or measurements to hold fixed.
        n: the number of measurements, for a design that does not fix it.
        loss: as in `fit`.
        noise: the standard deviation of Gaussian outcomes.
        replicates: how many data sets to draw.
        key: a JAX random key, or an integer seed.
        targets: as in `Fit.interval`; by default the entries, with i <= j if M is symmetric.
        method, covariance: as in `Fit.interval`.
        out: a checkpoint file. The same call resumes from it; one with other settings is refused.
        structure, rank: `structure="indefinite"` with `rank=(p, q)`; the others follow from theta.
        intercept, effects, covariates, coef: true linear terms, which are then estimated too. `effects` is a
            vector for a symmetric matrix, else a pair (rows, columns) of which one may be None.
        sampler: a function `(key, z) -> y` to draw outcomes in place of the loss's own family.
        ridge, prior, solver: as in `fit`.
        fit_rank: the rank that is fitted. By default it is theta's; with a prior it is an upper limit, by
            default 10 or twice theta's.
        tol: as in `fit`, but without a prior by default no finer than 1e-7, far below any statistical error.
        chunk: how many replicates a device runs at once; by default it suits the device.
        devices: where to run; by default every device of every host.
        progress: whether to show a progress bar; by default it appears after three seconds.
    """
    replicates, key = whole("replicates", replicates), random_key(key)
    kind, theta = true_factor(theta, structure, rank)
    resolved, n = designs.resolve(design, n, kind, theta.dtype)
    covariates = covariate_matrix(covariates, n, theta.dtype)
    X = jax.eval_shape(resolved.draw, key)
    parameters, x = true_parameters(kind, theta, X, intercept, effects, covariates, coef)
    count = (
        kind.shape[0] * kind.shape[1]
        if targets is None
        else len(targets)
        if isinstance(targets, Measurements)
        else 1
    )
    size = replicates * (2 * count + theta.size) * theta.dtype.itemsize
    require_memory("The study's results", size, "pass fewer targets or replicates")
    if targets is None:
        cells = np.triu(np.ones(kind.shape, bool)) if kind.symmetric else np.ones(kind.shape, bool)
        rows, cols = np.nonzero(cells)
        targets = Entries(rows, cols, kind.shape)
    if isinstance(targets, Measurements):
        targets = targets.as_target(kind.symmetric)
    if tol is None and prior is None:
        tol = max(resolution(x.dtype), 1e-7)
    fitted = kind if prior is None else kind.with_rank(min(max(FIRST_LIMIT, 2 * kind.rank), *kind.shape))
    fitted = fitted if fit_rank is None else kind.checked(kind.shape, fit_rank)
    experiment = Experiment(
        x=x,
        basis=queries.horizontal_basis(parameters, parameters.theta(x)),
        design=resolved,
        loss=losses._resolve(loss),
        noise=non_negative("noise", noise, x.dtype),
        sampler=sampler and as_pytree(sampler),
        targets=Named(targets) if isinstance(targets, str) else as_pytree(targets),
        key=jax.random.key_data(key),
        solver=solver,
        tol=None if tol is None else non_negative("tol", tol, x.dtype),
        covariates=covariates,
        parameters=parameters,
        n=n,
        generator=str(jax.random.key_impl(key)),
        method=method,
        cluster=covariance if isinstance(covariance, Cluster) else None,
        covariance="cluster" if isinstance(covariance, Cluster) else covariance,
        ridge=ridge if isinstance(ridge, str) else float(ridge),
        prior=prior,
        fit_rank=fitted.rank_argument,
    )
    experiment, devices = cast_floats(experiment, x.dtype), list(devices or jax.devices())
    if chunk is None:
        chunk = batch_size(-(-replicates // len(devices)), experiment.numbers_held(), x.dtype.itemsize)
    chunk = whole("chunk", chunk)
    held = (
        2 * min(chunk, replicates) * experiment.numbers_held() * x.dtype.itemsize
    )  # a draw, and its copy or its bits
    what = f"A replicate of {n:,} measurements" if chunk == 1 else f"A chunk of {chunk:,} replicates"
    require_memory(what, held, "lower n" if chunk == 1 else "lower chunk")
    study = Study(
        experiment, _collect(experiment, replicates, min(chunk, replicates), devices, out, progress)
    )
    if failed := int(np.sum(~study.converged)):
        warn(
            f"{failed} of {replicates} replicates failed and are left out of the statistics: {study.counts}."
        )
    return study
