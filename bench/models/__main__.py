"""Times whole models on the CPU through each qfx interface, against float, torchao, bitsandbytes and llama.cpp.

Prints Markdown tables, and exits non-zero if a contender fails or a measurement misses its target.
The extras `peers` and `llama` install the peers.

parts:
  decode, batch    tokens/s of the 64 greedy steps after the prompt, at batch sizes 1 and 8
  prefill          generate() of one token after a prompt of 256
  memory           each process's peak RSS during startup and during decoding (Linux only)
  large            decode, with random weights in Llama-3.2-1B's shape
  encode, latency  encoders at 32 x 128 tokens, and at 1 x 16
  startup          seconds to the first result, with empty caches and in a second process
  depth            the same with empty caches, for four times the layers
"""

import argparse
import contextlib
import os
import pathlib
import sys

from qfx.measure import describe_machine

from ..common.model_ids import SMOLLM2_360M
from .contenders import CONTENDERS, SELECTORS, find_missing_packages, resolve_selectors
from .model_cache import RANDOM_LLAMA_1B, get_cache_directory
from .report import Report
from .startup import measure_startup
from .targets import ENCODERS, evaluate_targets
from .throughput import ContenderPool, Workload

DECODER_PARTS = ["memory", "decode", "batch", "prefill"]
ENCODER_WORKLOADS = {"encode": Workload(32, 128, 1), "latency": Workload(1, 16, 50)}
PARTS = [*DECODER_PARTS, "large", *ENCODER_WORKLOADS, "startup", "depth"]

# By scenario: the contenders that a target needs, and the other peers that compile in under a few minutes.
DEFAULT_CONTENDERS = {
    "decoder": [
        "fp32",
        "bf16",
        "bitsandbytes",
        "llama.cpp",
        "int8",
        "int4",
        "int8-eager",
        "int4-eager",
        "int8-backend",
    ],
    "large": ["llama.cpp", "int8", "int4"],
    "encoder": ["fp32", "bf16", "fp32-compiled", "bitsandbytes", "int8", "int4", "int8-backend"],
    "startup": ["int8", "int4"],
    "depth": ["int8"],
}


def parse_positive_integer(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m bench.models",
        description=__doc__,
        epilog=f"Converted and random-weight models are cached in {get_cache_directory()}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART")
    add(
        "--contenders",
        nargs="+",
        choices=SELECTORS,
        metavar="NAME",
        help="any of %(choices)s. The default omits torchao, int4-backend and, on decoders, fp32-compiled",
    )
    add("--model", default=SMOLLM2_360M, help=f"a decoder's Hub ID or directory, or {RANDOM_LLAMA_1B}")
    add("--encoders", nargs="+", default=ENCODERS, metavar="MODEL")
    add("--context", type=parse_positive_integer, default=8, help="the prompt length for decoding, in tokens")
    add("--rounds", type=parse_positive_integer, default=5, help="samples per contender; the median is reported")
    add("--chart", type=pathlib.Path, metavar="SVG", help="writes a bar chart of the throughputs")
    options = parser.parse_args()
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: the directory {options.chart.parent} does not exist")
    return options


def select_contenders(options, scenario):
    """Returns the names of the requested contenders that can run `scenario`, a key of `DEFAULT_CONTENDERS`."""
    names = []
    for name in resolve_selectors(options.contenders or DEFAULT_CONTENDERS[scenario]):
        if CONTENDERS[name].family == "llama.cpp" and scenario == "encoder":
            continue
        if missing_packages := find_missing_packages(name):
            print(f"\nSkipping {CONTENDERS[name].label}: missing {' and '.join(missing_packages)}.")
        else:
            names.append(name)
    return names


def run_parts(options, report):
    parts, prompt_length = set(options.parts), options.context

    @contextlib.contextmanager
    def open_pool(model_id, scenario):
        with contextlib.closing(ContenderPool(model_id, scenario != "encoder", options.rounds, report)) as pool:
            pool.start_workers(select_contenders(options, scenario))
            yield pool

    if parts & {*DECODER_PARTS}:
        with open_pool(options.model, "decoder") as pool:
            if "memory" in parts:
                pool.measure_memory(prompt_length)
            if "decode" in parts:
                pool.measure_decode("decode", 1, prompt_length)
            if "batch" in parts:
                pool.measure_decode("batch", 8, prompt_length)
            if "prefill" in parts:
                pool.measure_prefill(256)
    if "large" in parts:
        with open_pool(RANDOM_LLAMA_1B, "large") as pool:
            pool.measure_decode("decode", 1, prompt_length)
    if workloads := {part: workload for part, workload in ENCODER_WORKLOADS.items() if part in parts}:
        for model_id in options.encoders:
            with open_pool(model_id, "encoder") as pool:
                for part, workload in workloads.items():
                    pool.measure_encoder(part, workload)
    startup_names = select_contenders(options, "startup") if "startup" in parts else []
    depth_names = select_contenders(options, "depth") if "depth" in parts else []
    measure_startup(options.model, prompt_length, startup_names, depth_names, report)


def main():
    options, report = parse_options(), Report()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    print(describe_machine(), flush=True)
    run_parts(options, report)
    if options.chart:
        options.chart.write_text(report.render_chart(describe_machine()))
    results = evaluate_targets(report.measurements)
    print("", *(f"Met: {description}" for is_met, description in results if is_met), sep="\n", flush=True)
    missed_targets = [f"Missed: {description}" for is_met, description in results if not is_met]
    sys.exit("\n".join([*report.failures, *missed_targets]) or None)


if __name__ == "__main__":
    main()
