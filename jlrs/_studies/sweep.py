"""A grid of studies."""

import collections
import inspect
import itertools
import pathlib
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jlrs._data.checks import warn
from jlrs._display import reports
from jlrs._inference.robust import Cluster
from jlrs._jax.imports import pd
from jlrs._jax.types import Numbers, Path, Seed
from jlrs._measurements import Measurements
from jlrs._studies import designs
from jlrs._studies.job import Job, job_for, of_the_job, progress_bar, sharing_programs
from jlrs._studies.simulate import simulate
from jlrs._studies.study import Study
from jlrs.losses import Loss

AXES = ("n", "noise", "loss", "ridge", "prior", "solver", "method", "covariance", "fit_rank")


def _is_axis(name: str, value: object) -> bool:
    """A pair is one rank of an indefinite matrix. Elsewhere no sequence has another meaning."""
    others = isinstance(value, range | np.ndarray | jax.Array) and np.ndim(value) == 1
    return name in AXES and (
        isinstance(value, list) or others or (isinstance(value, tuple) and name != "fit_rank")
    )


def _label(value: object) -> Hashable:
    """A setting as a frame shows it."""
    if isinstance(value, Cluster):
        return "cluster"
    if isinstance(value, eqx.Module):
        given = [] if getattr(value, "adaptive", False) else jax.tree.leaves(value)
        numbers = ", ".join(f"{leaf:g}" for leaf in given if np.ndim(leaf) == 0)
        return (value.name if isinstance(value, Loss) else type(value).__name__) + f"({numbers})" * bool(
            numbers
        )
    if callable(value):
        return getattr(value, "__name__", "function")
    if isinstance(value, np.generic | jax.Array):
        return value.item()
    return tuple(value) if isinstance(value, list) else value


def _labels(name: str, values: Sequence[object]) -> Iterator[Hashable]:
    if len(values) == 0:
        raise ValueError(f"{name} is an empty list: give it at least one value.")
    seen = collections.Counter[Hashable]()
    for value, label in zip(values, map(_label, values), strict=True):
        seen[label] += 1
        if seen[label] > 1 and not (callable(value) or isinstance(value, eqx.Module)):
            raise ValueError(f"{name} holds {label!r} twice.")
        yield label if seen[label] == 1 else f"{label} #{seen[label]}"


def _file_name(cell: dict[str, Hashable]) -> str:
    """The same whatever the order of the axes, and for 1 as for 1.0."""
    parts = (f"{axis}={cell[axis]}".removesuffix(".0") for axis in AXES if axis in cell)
    return (re.sub(r"[^\w.,=+-]", "_", ",".join(parts)) or "study") + ".jlrs"


class Sweep(reports.Shown):
    """Studies on a grid.

    Attributes:
        axes: for each argument that varies, the labels of its values.
        studies: for each tuple of labels, in the order of `axes`, its `Study`.
    """

    def __init__(self, axes: dict[str, list[Hashable]], studies: dict[tuple[Hashable, ...], Study]) -> None:
        self.axes, self.studies = axes, studies

    def to_frame(self, level: float = 0.95) -> "pd.DataFrame":
        """One line for each cell and target, with the Monte Carlo standard error of each statistic.

        `failed` counts the replicates that are left out, and `doubtful` is the share of the rest that is in doubt.
        `unbounded` is the share whose standard error is infinite; those count as covering.
        """
        parts = []
        for cell, study in self.studies.items():
            part, count = study.to_frame(level), len(study.truth)
            for name in ("bias", "rmse"):
                part.insert(part.columns.get_loc(name) + 1, f"{name}_error", study._statistic(name, level)[1])
            front = {name: [label] * count for name, label in zip(self.axes, cell, strict=True)}
            part = pd.concat([pd.DataFrame(front | {"target": range(count)}), part], axis=1)
            parts.append(
                part.assign(
                    doubtful=study._doubted, unbounded=study._unbounded, replicates=len(study.converged)
                )
            )
        return pd.concat(parts, ignore_index=True)

    def summary(self, level: float = 0.95) -> reports.Report:
        """One line for each cell, with means over the targets."""
        lines = []
        for cell, study in self.studies.items():
            line = dict[str, object](zip(self.axes, map(str, cell), strict=True))
            for name in ("coverage", "width", "rmse"):
                line[name], line[f"{name}_error"] = study._statistic(name, level, slice(None))
            line |= {"failed": np.sum(~study.converged), "doubtful": study._doubted}
            lines.append(line | {"unbounded": study._unbounded.mean()})
        facts = {
            "replicates in a cell": f"{len(study.converged):,}",
            "targets": len(study.truth),
            "level": level,
        }
        return reports.Report.of("Sweep, with means over the targets", facts, pd.DataFrame(lines))


def _rehearse(jobs: dict[str, Job]) -> None:
    """Find now whatever a later cell would refuse, such as a method that does not suit its prior."""
    seen = set()
    for index, (name, job) in enumerate(jobs.items()):
        experiment = job.experiment
        kind = (*experiment.settings(), jax.tree.structure(experiment.population.loss))
        try:
            if index and kind not in seen:
                jax.eval_shape(type(experiment).replicate, experiment, np.uint32(0))
        except ValueError as error:
            raise ValueError(f"In the cell {name}: {error}") from None
        seen.add(kind)


def sweep(
    theta: Numbers | tuple[Numbers, Numbers],
    design: designs.DesignLike,
    *,
    replicates: int,
    key: Seed,
    out: Path | None = None,
    progress: bool | None = None,
    **arguments: Any,
) -> Sweep:
    """Run `simulate` for every combination of some of its arguments.

    A list is an axis of the grid in `n`, `noise`, `loss`, `ridge`, `prior`, `solver`, `method`, `covariance` and
    `fit_rank`, and in no other argument. Every cell has the same key, so cells that differ only in how they
    are fitted see the same data. Those that differ only in numbers, such as n, the noise or a positive ridge,
    share one compiled program.

    `out` is a folder, with a checkpoint for each cell. The same call resumes, and so does one with longer axes.
    """
    if isinstance(design, list) and any(
        isinstance(each, str | Measurements) or callable(each) for each in design
    ):
        raise ValueError(
            f"design cannot be an axis, as only {', '.join(AXES)} can: run a sweep for each design."
        )
    given = inspect.signature(simulate).bind(theta, design, replicates=replicates, key=key, **arguments)
    given.apply_defaults()
    fixed = of_the_job(given.arguments)
    values = {name: list(value) for name, value in arguments.items() if _is_axis(name, value)}
    axes = {name: list(_labels(name, each)) for name, each in values.items()}
    cells, jobs = list(itertools.product(*axes.values())), {}
    for cell, settings in zip(cells, itertools.product(*values.values()), strict=True):
        name = ",".join(f"{axis}={label}" for axis, label in zip(axes, cell, strict=True))
        jobs[name] = job_for(**(fixed | dict(zip(axes, settings, strict=True))))
    _rehearse(jobs)
    alike = collections.defaultdict(list)
    for cell, name in zip(cells, jobs, strict=True):
        alike[tuple(label for axis, label in zip(axes, cell, strict=True) if axis != "n")].append(name)
    for names in alike.values():
        jobs |= zip(names, sharing_programs([jobs[name] for name in names]), strict=True)

    folder = None if out is None else pathlib.Path(out).expanduser()
    if folder is not None:
        if folder.is_file() or not folder.parent.is_dir():
            raise ValueError(
                f"out must be a folder, or a new name in one, for the checkpoints: {folder} is not."
            )
        folder.mkdir(exist_ok=True)
    with progress_bar(len(jobs) * replicates, progress) as bar:
        studies = {}
        for cell, (name, job) in zip(cells, jobs.items(), strict=True):
            bar.set_description(name, refresh=False)
            studies[cell] = job.run(folder and folder / _file_name(dict(zip(axes, cell, strict=True))), bar)
    failed = {name: np.sum(~study.converged) for name, study in zip(jobs, studies.values(), strict=True)}
    if total := sum(failed.values()):
        worst = max(failed, key=failed.__getitem__)
        warn(
            f"{total} replicates failed and are left out of the statistics, {failed[worst]} of them at {worst}."
        )
    return Sweep(axes, studies)
