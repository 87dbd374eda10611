"""Which cases of a costly test run by default. `pytest -m long` runs the others."""

import pytest


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def simulation(*values):
    return pytest.param(*values, marks=pytest.mark.simulation)
