"""Cases of a test that do not run by default. pyproject.toml describes the two markers."""

import pytest


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)
