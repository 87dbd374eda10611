"""The structures that can be named and saved."""

from jlrs._data.checks import one_of
from jlrs._jax.types import Numbers, Rank
from jlrs.manifold._hermitian import Hermitian
from jlrs.manifold._structures import Indefinite, Psd, Rectangular, Structure

STRUCTURES: dict[str, type[Structure]] = {
    kind.name: kind for kind in (Psd, Rectangular, Indefinite, Hermitian)
}


def structure_named(
    name: str | type[Structure], shape: tuple[int, int], rank: Rank, trace: Numbers | None = None
) -> Structure:
    """The structure that `fit` was asked for."""
    if not (isinstance(name, type) and issubclass(name, Structure)):
        one_of("structure", name, STRUCTURES)
        name = STRUCTURES[name]
    structure = name.checked(shape, rank)
    return structure if trace is None else structure.with_trace(trace)
