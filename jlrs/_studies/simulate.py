"""The `simulate` function."""

from collections.abc import Sequence

import jax
import numpy as np

from jlrs._api.queries import TargetLike
from jlrs._data.checks import warn
from jlrs._inference.robust import Cluster
from jlrs._jax.types import Numbers, Path, Rank, Seed
from jlrs._studies import designs
from jlrs._studies.job import job_for, of_the_job, progress_bar
from jlrs._studies.population import Effects, Sampler
from jlrs._studies.study import Study
from jlrs.losses import LossLike
from jlrs.solvers import Solver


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
    covariance: str | Cluster = "auto",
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
    job = job_for(**of_the_job(locals()))
    with progress_bar(job.replicates, progress) as bar:
        study = job.run(out, bar)
    if failed := int(np.sum(~study.converged)):
        warn(
            f"{failed} of {replicates} replicates failed and are left out of the statistics: {study.counts}."
        )
    return study
