"""The `calibration` part: int4 with the default calibration, on Llama-3.1-8B."""

import torch

import qfx

from .llama import build_llama
from .timing import measure_wall_time


class CalibrationRunner:
    def __init__(self, layer_count, device):
        self._model = build_llama(layer_count, device)

    def measure_calibration(self):
        seconds = measure_wall_time(lambda: qfx.quantize_compile(self._model, "int4"))
        return {"seconds": seconds, "peak_gb": torch.cuda.max_memory_allocated() / 1e9}


def run_calibration_part(pool, options):
    process = pool.start_process("qfx-int4", CalibrationRunner, options.layers, options.device)
    fields = {"kind": "calibration", "layers": options.layers}
    process.call_and_log(
        "measure_calibration", timeout=options.calibration_timeout, fields=fields, is_preparation=False
    )
    process.kill()
