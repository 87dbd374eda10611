"""How much memory there is, and refusing what would not fit in it."""

import os

import jax


def total_memory(device: jax.Device | None = None) -> int:
    total = ((device or jax.local_devices()[0]).memory_stats() or {}).get("bytes_limit")
    if total is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**35
    return total


def has_memory(size: float) -> bool:
    """Whether so many bytes are at most half of the device's memory."""
    return size <= total_memory() / 2


def require_memory(what: str, size: float, alternative: str) -> None:
    """Refuse at once something that there is no memory for."""
    if not has_memory(size):
        total = total_memory()
        raise ValueError(
            f"{what} needs about {size / 1e9:,.0f} GB, and there are {total / 1e9:,.0f} GB: {alternative}."
        )
