"""Linear algebra that works under `vmap` and `grad`."""
