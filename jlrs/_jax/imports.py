"""Libraries that are slow to import, and that a fit to plain arrays never needs. Each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["nw", "optax", "pd", "tqdm"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
    import optax
    import pandas as pd
    import tqdm
else:
    nw, optax, pd, tqdm = map(_Deferred, ["narwhals.stable.v2", "optax", "pandas", "tqdm"])
