"""Chooses the cases of a parametrized test that `make test` runs. `make test-all` runs them all."""

import pytest


def slow(*values, **options):
    """One case that `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def slow_except(cases, *quick):
    """The cases, with all but the quick ones marked as slow. A tuple holds the values of several arguments."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(*case) if isinstance(case, tuple) else slow(case) for case in cases]
