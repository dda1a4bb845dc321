import pytest


def thorough(*values):
    """A case that only `make test-all` runs. It is slow, and a quicker case covers the same code."""
    return pytest.param(*values, marks=pytest.mark.thorough)
