"""Running replicates in chunks, over every device of every host."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike

from jlrs._engines.batching import budget
from jlrs._jax.memory import require_memory
from jlrs._jax.programs import CPU_OPTIONS
from jlrs._jax.tracing import cores, platform, precise, zeros_of
from jlrs._studies.experiment import Experiment

Results = dict[str, np.ndarray]
_CALL_REPLICATES, _CALL_NUMBERS = 128, 2**23  # the most that one call on a CPU works through
# Each call keeps to one core when several run at once, and uses the widest vectors that the core has.
_ONE_CORE: dict[str, int | str] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
}
_MARGIN = 0.9  # of the budget, since some memory does not shrink with the chunk
_SPLIT, _WHOLE = PartitionSpec("replicates"), PartitionSpec()


def _chunk(experiment: Experiment, numbers: jax.Array) -> dict[str, jax.Array]:
    if len(numbers) == 1:  # without `vmap`, whose loops copy their state and run every branch
        return jax.tree.map(lambda a: a[None], experiment.replicate(numbers[0]))
    if "rbg" in experiment.generator:  # under `vmap` it would draw for every member from the first one's key
        return jax.lax.map(experiment.replicate, numbers)
    return jax.vmap(experiment.replicate)(numbers)


@precise
def _rounds(experiment: Experiment, numbers: jax.Array, last: jax.Array) -> dict[str, jax.Array]:
    """One chunk after another, in one call: a CPU pays dearly to touch each call's fresh memory."""
    run = jax.jit(_chunk)
    if len(numbers) == 1:
        return run(experiment, jnp.minimum(numbers[0], last - 1))
    blank = zeros_of(jax.eval_shape(run, experiment, numbers[0]))

    def one(chunk: jax.Array) -> dict[str, jax.Array]:
        return jax.lax.cond(
            chunk[0] < last, lambda: run(experiment, jnp.minimum(chunk, last - 1)), lambda: blank
        )

    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), jax.lax.map(one, numbers))


@functools.cache
def _program(mesh: Mesh, one_core: bool) -> jax.stages.Wrapped:
    sharded = jax.shard_map(
        _rounds, mesh=mesh, in_specs=(_WHOLE, _SPLIT, _WHOLE), out_specs=_SPLIT, check_vma=False
    )
    options = (
        CPU_OPTIONS | (_ONE_CORE if one_core else {}) if mesh.devices.flat[0].platform == "cpu" else None
    )
    return jax.jit(sharded, out_shardings=NamedSharding(mesh, _WHOLE), compiler_options=options)


def _place(array: ArrayLike, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    host = np.asarray(array)
    return jax.make_array_from_callback(host.shape, NamedSharding(mesh, spec), lambda index: host[index])


def bytes_held(program: jax.stages.Compiled) -> int:
    """On each device, by the compiler's own count."""
    memory = program.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0


def _least_over_hosts(number: int) -> int:
    """Hosts may have different devices, and must compile the same program."""
    from jax.experimental import multihost_utils

    return int(np.min(multihost_utils.process_allgather(np.int32(number))))


def chunks(
    experiment: Experiment, first: int, last: int, chunk: int, devices: Sequence[jax.Device]
) -> Iterator[Results]:
    """The results of replicates `first` to `last - 1`, in order, `chunk` for each device at a time.

    Fewer go at a time if the compiled program would exceed its budget, as many targets or a bootstrap can make it.
    """
    mesh = Mesh(np.array(devices), ("replicates",), axis_types=(AxisType.Auto,))
    # One small chunk cannot keep a CPU's cores busy, so several run at once. Collectives must keep their order.
    cpu = devices[0].platform == "cpu"
    workers = 1 if len(devices) > 1 else cores() if cpu else 2
    most = min(_CALL_REPLICATES, _CALL_NUMBERS // experiment.numbers_held())
    placed, end = jax.tree.map(lambda leaf: _place(leaf, mesh, _WHOLE), (experiment, np.uint32(last)))
    local = next(device for device in devices if device.process_index == jax.process_index())

    def compile_for(chunk: int, most: int) -> tuple[jax.stages.Compiled, int]:
        size = chunk * (max(most // chunk, 1) if cpu else 1) * len(devices)
        numbers = jax.ShapeDtypeStruct(
            (size // chunk, chunk), np.uint32, sharding=NamedSharding(mesh, _SPLIT)
        )
        with jax.default_device(local) if local.platform != platform() else contextlib.nullcontext():
            return _program(mesh, cpu and len(devices) == 1 and most > 1).lower(
                placed, numbers, end
            ).compile(), size

    if first >= last:
        return
    room = budget(local) * 2 // max(workers, 2)
    if any(device.process_index != local.process_index for device in devices):
        chunk, room = _least_over_hosts(chunk), _least_over_hosts(room >> 20) << 20
    program, size = compile_for(chunk, most)
    while (held := bytes_held(program)) > room and size > len(devices):
        chunk, most = (max(int(_MARGIN * count * room / held), 1) for count in (chunk, most))
        program, size = compile_for(chunk, most)
    require_memory("One replicate", held, "use fewer targets, or a lower n")
    x64 = bool(jax.config.read("jax_enable_x64"))

    def run(start: int) -> Results:
        numbers = np.arange(start, start + size, dtype=np.uint32).reshape(-1, chunk)
        with jax.enable_x64(x64):  # the caller's setting may be local to its thread
            results = program(placed, _place(numbers, mesh, _SPLIT), end)
        return {name: np.asarray(value)[: last - start] for name, value in results.items()}

    pending: collections.deque[Future[Results]] = collections.deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for start in range(first, last, size):
            pending.append(pool.submit(run, start))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:  # after Ctrl-C, wait only for the calls that are running
        pool.shutdown(cancel_futures=True)
