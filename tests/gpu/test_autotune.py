"""The config search of `mode="max-autotune"`, with mocked timings."""

import math

import pytest
import torch

from qfx.formats import WeightSpec
from qfx.kernels.triton import autotune, verification
from qfx.kernels.triton.autotune import tune_gemm_config
from qfx.kernels.triton.config import GemmProblem, WeightSlice, choose_dot_config
from qfx.kernels.triton.runtime import GPUS
from tests.gpu.common import DEVICE, enable_triton_backend
from tests.helpers import needs_triton

pytestmark = needs_triton


@pytest.mark.parametrize("is_gated", [False, True])
def test_search_finds_and_caches_the_fastest_config_that_compiles(is_gated, monkeypatch, tmp_path):
    enable_triton_backend()
    weight_slice = WeightSlice(WeightSpec.create("int4", (20, 1100), 64, double_quant=True), 20, 0)
    problem = GemmProblem((weight_slice, weight_slice), torch.float16, GPUS["sm_90"], is_gated=is_gated)
    initial, launched_configs, create_launcher = choose_dot_config(problem, 1, bool), [], autotune.create_launcher

    def record_config(problem, config, *arguments):
        launched_configs.append(config)
        if config.block_n == 128:
            raise RuntimeError("out of resources")
        return create_launcher(problem, config, *arguments)

    def measure_seconds(workload):
        config = launched_configs[-1]
        return config.split_k + abs(math.log2(config.block_k / 128))

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune, "create_launcher", record_config)
    monkeypatch.setattr(verification, "measure_seconds", measure_seconds)
    state, best = torch.get_rng_state(), tune_gemm_config(problem, initial, 1, DEVICE)
    assert (initial.split_k, initial.block_k, best.split_k, best.block_k, best.block_n) == (4, 256, 1, 128, 64)
    assert torch.equal(state, torch.get_rng_state())
    launched_configs.clear()
    assert tune_gemm_config(problem, initial, 9, DEVICE) == best and not launched_configs
