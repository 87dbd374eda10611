"""Running replicates in chunks, over every device of every host."""

import collections
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jlrs._studies.experiment import Experiment
from jlrs._tracing import precise

Results = dict[str, np.ndarray]
_SPLIT, _WHOLE = PartitionSpec("replicates"), PartitionSpec()


@functools.cache
def _program(mesh: Mesh) -> Callable[..., Any]:
    batch = precise(jax.vmap(Experiment.replicate, (None, 0)))
    sharded = jax.shard_map(batch, mesh=mesh, in_specs=(_WHOLE, _SPLIT), out_specs=_SPLIT, check_vma=False)
    return jax.jit(sharded, out_shardings=NamedSharding(mesh, _WHOLE))


def _place(array: Any, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    host = np.asarray(array)
    return jax.make_array_from_callback(host.shape, NamedSharding(mesh, spec), lambda index: host[index])


def chunks(
    experiment: Experiment, first: int, last: int, chunk: int, devices: Sequence[Any]
) -> Iterator[Results]:
    """The results of replicates `first` to `last - 1`, in order, `chunk` for each device at a time."""
    mesh = Mesh(np.array(devices), ("replicates",), axis_types=(AxisType.Auto,))
    placed, size = jax.tree.map(lambda leaf: _place(leaf, mesh, _WHOLE), experiment), chunk * len(devices)
    x64 = bool(jax.config.read("jax_enable_x64"))

    def run(start: int) -> Results:
        numbers = np.minimum(np.arange(start, start + size, dtype=np.uint32), last - 1)
        with jax.enable_x64(x64):  # the caller's setting may be local to its thread
            results = _program(mesh)(placed, _place(numbers, mesh, _SPLIT))
        return {name: np.asarray(value)[: last - start] for name, value in results.items()}

    if first >= last:
        return
    yield run(first)
    # One small chunk cannot keep a CPU's cores busy, so several run at once. Collectives must keep their order.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = 1 if len(devices) > 1 else cores if devices[0].platform == "cpu" else 2
    pending: collections.deque[Future[Results]] = collections.deque()
    with ThreadPoolExecutor(workers) as pool:
        for start in range(first + size, last, size):
            pending.append(pool.submit(run, start))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
