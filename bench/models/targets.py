"""The speed targets for whole models. bench/README.md lists those that qfx misses."""

from typing import NamedTuple

from ..common.model_ids import DISTILBERT, MINILM, SMOLLM2_360M
from .model_cache import RANDOM_LLAMA_1B
from .startup import DEEPER_MODEL, EMPTY_CACHES, SECOND_PROCESS

ENCODERS = [MINILM, DISTILBERT]
GGUF_TYPE_BY_FORMAT = {"int8": "Q8_0", "int4": "Q4_0"}


class Target(NamedTuple):
    """A limit on the ratio of two measurements or, with no `baseline_key`, on one measurement in seconds."""

    key: tuple  # (model ID, part, contender name)
    baseline_key: tuple | None
    limit: float
    is_upper_bound: bool = False

    def is_measured(self, measurements):
        return self.key in measurements and (not self.baseline_key or self.baseline_key in measurements)

    def evaluate_measurements(self, measurements):
        """Returns whether the target is met, and a description with the measured value."""
        model_id, part, name = self.key
        value, unit, baseline_label = measurements[self.key], " s", ""
        if self.baseline_key:
            value, unit = value / measurements[self.baseline_key], "x"
            baseline_label = " " + next(field for field in self.baseline_key if field not in self.key)
        bound = f"{'at most' if self.is_upper_bound else 'at least'} {self.limit:g}{unit}"
        is_met = value <= self.limit if self.is_upper_bound else value >= self.limit
        return is_met, f"{model_id}, {part}: {name} is {value:.2f}{unit}{baseline_label}; the target is {bound}"


def evaluate_targets(measurements):
    """Returns (is_met, description) for each target that `measurements` covers."""
    targets = [target for target in _generate_targets() if target.is_measured(measurements)]
    return [target.evaluate_measurements(measurements) for target in targets]


def _create_speedup_target(model_id, part, name, baseline_name, min_speedup):
    return Target((model_id, part, name), (model_id, part, baseline_name), min_speedup)


def _generate_targets():
    for format, gguf_type in GGUF_TYPE_BY_FORMAT.items():
        yield _create_speedup_target(SMOLLM2_360M, "decode", format, gguf_type, 0.8)
        yield _create_speedup_target(RANDOM_LLAMA_1B, "decode", format, gguf_type, 1)
        yield _create_speedup_target(SMOLLM2_360M, "decode", f"{format}-eager", "fp32", 3)
        for part in ("decode", "batch", "prefill"):
            yield _create_speedup_target(SMOLLM2_360M, part, f"{format}-backend", format, 0.9)
        for model_id in ENCODERS:
            yield _create_speedup_target(model_id, "encode", f"{format}-backend", format, 0.9)
        empty_caches_key = SMOLLM2_360M, EMPTY_CACHES, format
        yield Target(empty_caches_key, None, 40, is_upper_bound=True)
        yield Target((SMOLLM2_360M, SECOND_PROCESS, format), None, 12, is_upper_bound=True)
        yield Target((SMOLLM2_360M, DEEPER_MODEL, format), empty_caches_key, 2, is_upper_bound=True)
    for part in ("batch", "prefill"):
        yield _create_speedup_target(SMOLLM2_360M, part, "int4", "Q4_0", 2)
    for model_id in ENCODERS:
        yield _create_speedup_target(model_id, "encode", "int8", "fp32-compiled", 1.5)
