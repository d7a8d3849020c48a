import subprocess
import sys

from tests.distributed.scenarios import SCENARIOS
from tests.helpers import ROOT


def test_every_scenario_passes_on_both_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "tests.distributed.scenarios", tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert all((tmp_path / f"{scenario.__name__}-{rank}").exists() for scenario in SCENARIOS for rank in range(2))
