"""Write reference.md from the docstrings: `python docs/reference.py`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jlrs
from jlrs._api.minimize import Minimum
from jlrs._api.selection import RankSelection
from jlrs._inference.certificate import Certificate
from jlrs._inference.results import Ellipses, TestResult
from jlrs._model.prior import Prior
from jlrs._panel.panel import Effect
from jlrs._table.pooling import Pooled
from jlrs.solvers._history import History


def _signature(function: Any) -> str:
    signature = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(signature.replace(parameters=kept, return_annotation=signature.empty))


def _text(thing: Any) -> str:
    """The docstring, with its Args and Attributes as lists."""
    lines = []
    for line in inspect.cleandoc(thing.__doc__ or "").splitlines():
        depth = len(line) - len(line.lstrip())
        lines.append(
            {4: "- ", 8: "  "}.get(depth, "") + line.strip() + "\n" * (line in ("Args:", "Attributes:"))
        )
    return "\n".join(lines)


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        member = getattr(member, "method", member)
        is_property = hasattr(member, "__get__") and not callable(member)
        if not name.startswith("_") and (is_property or inspect.isfunction(member)) and member.__doc__:
            yield f"**`.{name}{'' if is_property else _signature(member)}`** {_text(member)}"


def _entries(module: Any) -> Iterator[str]:
    yield f"## {module.__name__}\n\n{_text(module)}"
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.isclass(thing):
            own = thing.__init__ if name in _CONSTRUCTED else None
            yield f"### `{name}{_signature(own) if own else ''}`\n\n{_text(thing)}"
            yield from () if issubclass(thing, tuple) or name == "Measurements" else _members(thing)
        elif not inspect.ismodule(thing):
            yield f"### `{name}{_signature(thing)}`\n\n{_text(thing)}"


_CONSTRUCTED = {
    "Cluster",
    "Contrast",
    "Dense",
    "Entries",
    "Pauli",
    "RankOne",
    "Binomial",
    "Huber",
    "NegativeBinomial",
}
_CONSTRUCTED |= {"AFGD", "AGD", "FGD", "GradientStart", "Newton", "Optax"}
_CONSTRUCTED |= {"Ordinal", "Imputer", "LowRank"}


def _results() -> Iterator[str]:
    yield "## Other results\n\nFunctions return these; there is no need to import them."
    for kind in (Certificate, Effect, Ellipses, History, Minimum, Pooled, Prior, RankSelection, TestResult):
        fields = ", ".join(f"`{name}`" for name in kind.__annotations__)
        yield f"### `{kind.__name__}`\n\nFields: {fields}.\n\n{_text(kind)}"
        yield from () if issubclass(kind, tuple) else _members(kind)


def page() -> str:
    modules = [
        jlrs,
        jlrs.losses,
        jlrs.solvers,
        jlrs.manifold,
        jlrs.theory,
        jlrs.plots,
        jlrs.sklearn,
        jlrs.datasets,
    ]
    parts = ["# Reference", "`python docs/reference.py` makes this page from the docstrings."]
    return (
        "\n\n".join(parts + [entry for module in modules for entry in _entries(module)] + list(_results()))
        + "\n"
    )


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
