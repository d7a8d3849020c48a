import os

import pytest
import torch

from qfx.kernels import build
from qfx.kernels.triton import verification

# Triton reads this when it is imported, which torch has not done yet.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest.register_assert_rewrite("tests.helpers", "tests.checkpoints.common")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield
    # A fallback gives the right result, and would hide a broken kernel from the test.
    failures = verification.rejections + build.failures
    for records in (verification.rejections, build.failures, build._unavailable_sources):
        records.clear()
    assert not failures
