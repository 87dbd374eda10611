"""Libraries that a fit to plain arrays never needs. Each is imported on first use, as SciPy does its own."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["nw", "nx", "optax", "pd", "tqdm"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
    import networkx as nx
    import optax
    import pandas as pd
    import tqdm
else:
    nw, nx, optax, pd, tqdm = map(_Deferred, ["narwhals.stable.v2", "networkx", "optax", "pandas", "tqdm"])
