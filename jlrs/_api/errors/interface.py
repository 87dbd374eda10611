"""What can be asked about a fit's errors, whichever engine made it."""

import abc
import dataclasses
from typing import NamedTuple, TypeAlias

from jaxtyping import Array, Bool, Float

from jlrs._data.arguments import KnownParts
from jlrs._inference.edges import Curve
from jlrs._inference.intervals import Estimates
from jlrs._inference.new_row import RowScores
from jlrs._inference.results import Interval, TestResult
from jlrs._inference.robust import Cluster
from jlrs._inference.targets import Target
from jlrs._jax.types import (
    Count,
    Covariances,
    Key,
    Numbers,
    PerMeasurement,
    PerTarget,
    Positions,
    Scalar,
    Seed,
)
from jlrs._model.predictor import Predictor
from jlrs._model.problem import Problem
from jlrs._model.solution import Solution

Drawn: TypeAlias = Float[Array, "draws targets"]
Given: TypeAlias = Float[Array, " given"]  # a new row's own features


class Request(NamedTuple):
    """The arguments of `Fit.interval`."""

    level: Numbers
    method: str = "auto"
    covariance: str | Cluster = "auto"
    scale: str = "link"
    simultaneous: bool = False
    exact: bool = False
    replicates: int = 400
    key: Seed = 0
    terms: KnownParts = KnownParts()


class Found(NamedTuple):
    """Flat, and with any padding."""

    estimates: Estimates
    limits: tuple[PerTarget, PerTarget]
    df: Scalar
    approximate: bool


class Noise(NamedTuple):
    """How new outcomes' noise departs from the loss's. Each is None if it is plainly 1."""

    excess: PerTarget | None = None  # a new outcome's variance over the model's
    spreads: PerMeasurement | None = None  # of additive noise in the data, on the scale of that excess's root


def kind_of(covariance: str | Cluster) -> str:
    return "cluster" if isinstance(covariance, Cluster) else covariance


def is_robust(covariance: str | Cluster) -> bool:
    return kind_of(covariance) in ("sandwich", "cluster")


@dataclasses.dataclass(frozen=True)
class Errors(abc.ABC):
    """By one method and one covariance, which suit the solution."""

    solution: Solution
    method: str
    covariance: str | Cluster

    @property
    def analysed(self) -> Solution:
        """The solution that targets are functions of."""
        return self.solution.padded()

    @abc.abstractmethod
    def intervals(self, function: Target, count: int, level: Scalar, request: Request) -> Found: ...

    @abc.abstractmethod
    def test(
        self, function: Target, value: Array, count: int, fixed: Bool[Array, " targets"] | None
    ) -> tuple[TestResult, Count]:
        """Wald's, and its doubts."""

    @abc.abstractmethod
    def draws(self, function: Target, summary: Interval, curve: Curve, number: int, key: Key) -> Drawn:
        """Joint draws of a target that has these intervals. A value without a finite one is NaN."""

    @abc.abstractmethod
    def factor_covariance(self, readout: Target, rows: Positions | None) -> tuple[Covariances, Count]:
        """Of a linear readout of the factor's change, with its doubts. If it picks rows, they are given."""

    @abc.abstractmethod
    def absorbed(self) -> Bool[Array, " coefficients"]:
        """Which coefficients' variances are far above what they would be if the factors and effects were known."""

    @abc.abstractmethod
    def noise(self, new: Predictor, z: PerTarget) -> Noise: ...

    @abc.abstractmethod
    def row_scores(self, row: Problem, given: Given) -> RowScores:
        """From a problem whose entries all lie in one new row."""

    @abc.abstractmethod
    def row_cells(self, row: Problem, given: Given, wanted: Predictor) -> tuple[PerTarget, PerTarget]:
        """The estimates and the standard errors of z, at entries of that row."""

    @abc.abstractmethod
    def refitted(self, problem: Problem, key: Key) -> Solution:
        """A fresh fit to this solution's problem with other data."""
