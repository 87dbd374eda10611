"""Arrays that are split over devices, with a line of data on one device alone.

They are never read on the host, padded or gathered. Programs over them are partitioned by XLA, which needs a mesh
with Auto axes, so users' arrays are put on one for the length of a call.
"""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jlrs._jax.tracing import Untraced, concrete

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


def _split(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and concrete(leaf) and not leaf.is_fully_replicated


def sharded(*trees: object) -> bool:
    """Whether any concrete array is split over devices."""
    return any(map(_split, jax.tree.leaves(trees)))


def host_if_whole(array: T) -> T:
    """As a NumPy array, on which checks compile nothing, unless it is traced or sharded."""
    return cast(T, np.asarray(array)) if concrete(array) and not _split(array) else array


def _mesh_of(leaf: object) -> Mesh | None:
    named = isinstance(leaf, jax.Array) and concrete(leaf) and isinstance(leaf.sharding, NamedSharding)
    return leaf.sharding.mesh if named else None  # type: ignore[attr-defined]


def _auto(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _moved(array: Array, mesh: Mesh) -> Array:
    """The same buffers, on a mesh that differs only in the types of its axes."""
    pieces = [shard.data for shard in array.addressable_shards]
    spec = cast(NamedSharding, array.sharding).spec
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(mesh, spec), pieces)


def _with_auto_axes(array: Array) -> Array:
    mesh = _mesh_of(array)
    return _moved(array, _auto(mesh)) if mesh is not None and mesh.explicit_axes else array


def outside_any_mesh(function: F) -> F:
    """Call it with Auto axes in place of Explicit ones, `jax.set_mesh`'s too, and give results back on those."""

    @functools.wraps(function)
    def wrapped(*args: object, **kwargs: object) -> object:
        meshes = (mesh for mesh in map(_mesh_of, jax.tree.leaves((args, kwargs))) if mesh is not None)
        given = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if (given is None and not jax.sharding.get_abstract_mesh().explicit_axes) or not concrete(
            args, kwargs
        ):
            return function(*args, **kwargs)
        given = jax.sharding.get_mesh() if given is None else given
        args, kwargs = jax.tree.map(
            _with_auto_axes, (args, kwargs), is_leaf=lambda node: type(node) is Untraced
        )
        with jax.set_mesh(None):
            result = function(*args, **kwargs)
        return jax.tree.map(lambda a: _moved(a, given) if _mesh_of(a) == _auto(given) else a, result)

    return cast(F, wrapped)


def by_lines(tree: PyTree[Array]) -> NamedSharding | None:
    """How the first sharded array splits its first axis; None if there is none."""
    if any(not concrete(leaf) and any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves(tree)):
        raise ValueError(
            "The measurements are traced, and split over a mesh with Explicit axes: call this outside jit."
        )
    first = next(filter(_split, jax.tree.leaves(tree)), None)
    if first is None:
        return None
    if not isinstance(first.sharding, NamedSharding) or any(first.sharding.spec[1:]):
        raise ValueError(
            "Measurements must be split along their first axis alone, by a jax.NamedSharding; "
            f"not by {first.sharding}."
        )
    return NamedSharding(first.sharding.mesh, PartitionSpec(first.sharding.spec[0]))


def spread(tree: T, n: int, sharding: NamedSharding) -> T:
    """With every concrete array of n lines split alike."""

    def place(leaf: Array) -> Array:
        return jax.device_put(leaf, sharding) if concrete(leaf) and np.shape(leaf)[:1] == (n,) else leaf

    return jax.tree.map(place, tree)
