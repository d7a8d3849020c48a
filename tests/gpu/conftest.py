import math

import pytest

from qfx.kernels.triton import verification


@pytest.fixture(autouse=True)
def preferred_candidate(monkeypatch):
    """On a GPU, candidates are still verified and timed, but the timings do not change which kernel a test sees."""
    monkeypatch.setattr(verification, "_MIN_SPEEDUP", math.inf)
