"""Measures how much `quantize_compile` raises the process's peak RSS. Linux only.

Exits non-zero if the increase exceeds twice the size of the largest weight.
"""

import argparse
import sys

import torch
import transformers

import qfx
from qfx.measure import count_parameter_bytes

from .common.resident_memory import get_peak_rss_bytes, get_rss_bytes, reset_peak_rss
from .common.timing import measure_seconds

MAX_RSS_TO_WEIGHT_RATIO = 2


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("--format", default="int8")
    parser.add_argument("--vocabulary", type=int, default=32000, help="sets the size of the largest weight")
    options = parser.parse_args()
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 21, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=options.vocabulary, **sizes))
    float_bytes, largest_weight_bytes = (
        count_parameter_bytes(model),
        max(weight.nbytes for weight in model.parameters()),
    )

    reset_peak_rss()
    initial_rss = get_rss_bytes()
    seconds = measure_seconds(qfx.quantize_compile, model, options.format)
    rss_increase, released_bytes = get_peak_rss_bytes() - initial_rss, initial_rss - get_rss_bytes()
    ratio = rss_increase / largest_weight_bytes
    print(
        f"Quantized {float_bytes / 1e9:.2f} GB to {count_parameter_bytes(model) / 1e9:.2f} GB in {seconds:.1f} s, "
        f"on {torch.get_num_threads()} threads. RSS fell by {released_bytes / 1e9:.2f} GB.\n"
        f"Peak RSS rose by {rss_increase / 1e6:.0f} MB, "
        f"{ratio:.2f}x the largest weight of {largest_weight_bytes / 1e6:.0f} MB."
    )
    sys.exit(f"the target is at most {MAX_RSS_TO_WEIGHT_RATIO}x" if ratio > MAX_RSS_TO_WEIGHT_RATIO else None)


if __name__ == "__main__":
    main()
