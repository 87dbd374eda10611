"""Which cases of a costly test run by default. `pytest -m long` runs the others."""

import itertools

import pytest


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def covering(first, second):
    """Every pair. By default each value of the first, longer axis runs once, with those of the second in turn."""
    usual = list(zip(first, itertools.cycle(second)))
    return [pair if pair in usual else long(*pair) for pair in itertools.product(first, second)]


def only(usual, *axes):
    """Every combination, of which the given ones run by default."""
    return [case if case in usual else long(*case) for case in itertools.product(*axes)]
