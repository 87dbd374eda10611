"""Linear measurements of a matrix, each with its own kernels. None of them sees the structure of M."""

from jlrs._measurements.base import Measurements
from jlrs._measurements.dense import Dense, Packed
from jlrs._measurements.entries import Entries
from jlrs._measurements.pauli import Pauli
from jlrs._measurements.rank_one import RankOne

__all__ = ["Dense", "Entries", "Measurements", "Packed", "Pauli", "RankOne"]
