"""Names for the arrays that recur, with their shapes.

`n` counts measurements; `rows` and `columns` are those of M; `height` is the number of rows of the stacked factor;
`width` is its rank plus one if there are effects; `size` is the length of the flat parameters.
"""

import os
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, Shaped

Scalar: TypeAlias = Float[Array, ""]
Count: TypeAlias = Int[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Key: TypeAlias = PRNGKeyArray

Flat: TypeAlias = Float[Array, "size"]
Square: TypeAlias = Float[Array, "size size"]
Directions: TypeAlias = Float[Array, "directions size"]
Factor: TypeAlias = Float[Array, "height rank"]
Embedding: TypeAlias = Float[Array, "height width"]
Triangles: TypeAlias = Float[Array, "height triangle"]  # symmetric blocks, packed
BySide: TypeAlias = Float[Array, "sides width"]  # a symmetric matrix has one side, and a rectangular one two
Coefficients: TypeAlias = Float[Array, "coefficients"]
Left: TypeAlias = Float[Array, "rows k"]
Right: TypeAlias = Float[Array, "columns k"]
Pair: TypeAlias = tuple[Left, Right]

Products: TypeAlias = Callable[[Left, Right], Pair]
PerMeasurement: TypeAlias = Float[Array, "n"]
MeasurementMask: TypeAlias = Bool[Array, "n"]
Positions: TypeAlias = Int[Array, "n"]
PerRow: TypeAlias = Float[Array, "height"]
RowMask: TypeAlias = Bool[Array, "height"]
PerComponent: TypeAlias = Float[Array, "rank"]
ComponentMask: TypeAlias = Bool[Array, "rank"]
PerTarget: TypeAlias = Float[Array, "targets"]
Covariances: TypeAlias = Float[Array, "groups m m"]
Determined: TypeAlias = Bool[Array, "groups m"]

Operator: TypeAlias = Callable[[Array], Array]
AnyArray: TypeAlias = Shaped[Array, "..."] | Shaped[np.ndarray, "..."]  # on a device or on the host


class SupportsArray(Protocol):
    """Whatever NumPy can read, such as a pandas object."""

    def __array__(self) -> np.ndarray: ...


# What users may pass.
Numbers: TypeAlias = ArrayLike | SupportsArray | Sequence["Numbers"]
Rank: TypeAlias = int | tuple[int, int]
Seed: TypeAlias = int | Array
Path: TypeAlias = str | os.PathLike[str]
