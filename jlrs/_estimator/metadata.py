"""What a fit knows of its caller's data that no computation depends on."""

import dataclasses

from jlrs._measurements import Labels


@dataclasses.dataclass(frozen=True)
class Metadata:
    """It is kept out of the `Solution`, so that other labels compile nothing."""

    labels: Labels | None
    names: tuple[str, ...]  # of the intercept and the covariates
    penalised: bool  # whether the penalty is, or may be, more than zero
