"""Times `quantize`, and how its duration grows with model depth. Exits non-zero if a target is missed."""

import argparse
import copy
import sys

import torch
import transformers

import qfx
from qfx.measure import describe_machine

from .common.model_ids import SMOLLM2_135M
from .common.timing import measure_seconds

MAX_SECONDS = {"int8": 3, "int4": 30}  # for SMOLLM2_135M on two cores
LAYER_COUNTS = SHALLOW_LAYER_COUNT, DEEP_LAYER_COUNT = 3, 30
MAX_TIME_RATIO = 12  # of the deep model to the shallow one


def time_quantization(float_model, format):
    return measure_seconds(qfx.quantize, copy.deepcopy(float_model), format)


def build_llama(layer_count):
    """Returns a random Llama with a small vocabulary, so that its blocks take nearly all of the time."""
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "vocab_size": 1024}
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=layer_count))


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.fitting", description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_135M)
    model_id, missed_targets = parser.parse_args().model, []
    float_model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    print(f"{model_id}; {describe_machine()}")
    for format, max_seconds in MAX_SECONDS.items():
        seconds = time_quantization(float_model, format)
        print(f"{format}: {seconds:.1f} s", flush=True)
        if model_id == SMOLLM2_135M and seconds > max_seconds:
            missed_targets.append(f"{format} must take at most {max_seconds} s")
    shallow_seconds, deep_seconds = (time_quantization(build_llama(count), "int4") for count in LAYER_COUNTS)
    print(
        f"int4, {SHALLOW_LAYER_COUNT} and {DEEP_LAYER_COUNT} random layers: "
        f"{shallow_seconds:.1f} s and {deep_seconds:.1f} s, a ratio of {deep_seconds / shallow_seconds:.1f}"
    )
    if deep_seconds > MAX_TIME_RATIO * shallow_seconds:
        missed_targets.append(f"the deep model must take at most {MAX_TIME_RATIO} times as long as the shallow one")
    sys.exit("\n".join(missed_targets) or None)


if __name__ == "__main__":
    main()
