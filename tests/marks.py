"""Which cases of a long matrix `make test` runs."""

import pytest


def slow_except(cases, *quick):
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]
