"""How much memory there is, and refusing what would not fit in it."""

import functools
import os
from pathlib import Path

import jax

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def host_memory() -> int:
    """The machine's, or a container's share of it."""
    own = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**35
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    return min([own, *map(int, filter(str.isdigit, limits))])


def total_memory(device: jax.Device | None = None) -> int:
    return ((device or jax.local_devices()[0]).memory_stats() or {}).get("bytes_limit") or host_memory()


def _available(host: bool) -> int:
    return host_memory() if host else total_memory()


def has_memory(size: float, host: bool = False) -> bool:
    """Whether so many bytes are at most half of the device's memory, or the host's."""
    return size <= _available(host) / 2


def require_memory(what: str, size: float, alternative: str, *, host: bool = False) -> None:
    """Refuse at once something that there is no memory for: on the device, or for NumPy's arrays on the `host`."""
    if not has_memory(size, host):
        needed, there = (f"{each / 1e9:,.0f} GB" for each in (size, _available(host)))
        raise ValueError(f"{what} needs about {needed}, and there are {there}: {alternative}.")
