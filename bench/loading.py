"""Measures the time and peak RSS of loading a Llama with a billion parameters, in new processes. Linux only.

Exits non-zero if loading the int4 checkpoint raises peak RSS by more than 1.25x the file size, or is slower than
loading the bfloat16 checkpoint and reading it once; or if quantizing while loading raises peak RSS by more than the
quantized size plus twice the largest weight.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM

import qfx
from qfx.measure import count_parameter_bytes, describe_machine

from .common.resident_memory import get_peak_rss_bytes, get_rss_bytes, reset_peak_rss

MAX_RSS_TO_FILE_RATIO = 1.25
LLAMA_SIZES = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
TINY_LLAMA_SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
LARGEST_WEIGHT_BYTES = 2 * LLAMA_SIZES["vocab_size"] * LLAMA_SIZES["hidden_size"]


class LoadResult(NamedTuple):
    seconds: float
    peak_rss_increase: int  # in bytes
    model_bytes: int


def write_bfloat16_checkpoint(directory, **sizes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=torch.bfloat16)
    model.save_pretrained(directory / "bfloat16")


def load_and_read_bfloat16(directory):
    """Reads every weight once, because transformers only memory-maps the file."""
    model = AutoModelForCausalLM.from_pretrained(directory / "bfloat16")
    for weight in model.parameters():
        weight.detach().view(torch.int64).sum()
    return model


def load_into_meta_model(directory):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(directory / "int4"))
    return qfx.load(model, directory / "int4")


def load_with_transformers(directory):
    return AutoModelForCausalLM.from_pretrained(directory / "int4")


def load_with_qfx(directory):
    return qfx.from_pretrained(directory / "int4")


def load_and_quantize(format, calibration, directory):
    return qfx.from_pretrained(directory / "bfloat16", format, calibration=calibration)


BASELINE = "bfloat16, read once"
LOADERS = {
    BASELINE: load_and_read_bfloat16,
    "qfx.load": load_into_meta_model,
    "AutoModel.from_pretrained": load_with_transformers,
    "qfx.from_pretrained": load_with_qfx,
}


def measure_loader(loader, directory, *, is_cache_cold=False, should_save=False):
    """Returns the `LoadResult` of `loader(directory)`, with the files evicted from or read into the page cache."""
    transformers.logging.disable_progress_bar()
    loader(directory / "tiny")  # excludes lazy imports from the measurement
    for path in directory.glob("*/*.safetensors"):
        with path.open("rb") as file:
            if is_cache_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not is_cache_cold and file.read(1 << 20):
                pass
    reset_peak_rss()
    initial_rss, start_time = get_rss_bytes(), time.perf_counter()
    model = loader(directory)
    result = LoadResult(
        time.perf_counter() - start_time, get_peak_rss_bytes() - initial_rss, count_parameter_bytes(model)
    )
    if should_save:
        qfx.save(model, directory / "int4")
    return result


def run_in_subprocess(function, *arguments, **keywords):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def run_quantizing_part(directory, should_calibrate):
    """Prints a table, writes the int4 checkpoint, and yields a message for each missed target."""
    print(f"{'Quantizing while loading':<34}{'seconds':>8}{'peak rise, MB':>15}{'limit, MB':>11}")
    for format, calibration in [("int8", None), ("int4", None), *([("int4", "auto")] if should_calibrate else [])]:
        loader, label = functools.partial(load_and_quantize, format, calibration), f"{format}, {calibration=!s}"
        result = run_in_subprocess(measure_loader, loader, directory, should_save=format == "int4")
        seconds, rss_increase, model_bytes = result
        limit = model_bytes + 2 * LARGEST_WEIGHT_BYTES
        print(f"{label:<34}{seconds:8.1f}{rss_increase / 1e6:15.0f}{limit / 1e6:11.0f}", flush=True)
        if rss_increase > limit:
            yield f"{label} raises peak RSS by {rss_increase / 1e6:.0f} MB; the limit is {limit / 1e6:.0f} MB"


def run_loading_part(directory, round_count):
    """Prints a table per page cache state, and yields a message for each missed target."""
    file_bytes = (directory / "int4" / "model.safetensors").stat().st_size
    for cache_state in ("warm", "cold"):
        results, is_cache_cold = {label: [] for label in LOADERS}, cache_state == "cold"
        for _ in range(round_count):
            for label, loader in LOADERS.items():
                results[label].append(run_in_subprocess(measure_loader, loader, directory, is_cache_cold=is_cache_cold))
        heading = f"Loading {file_bytes / 1e6:.0f} MB, {cache_state} page cache"
        print(f"\n{heading:<34}{'seconds':>8}{'peak rise, MB':>15}{'x file':>11}")
        seconds = {label: statistics.median(result.seconds for result in results[label]) for label in LOADERS}
        for label in LOADERS:
            rss_increase = max(result.peak_rss_increase for result in results[label])
            ratio = rss_increase / file_bytes
            print(f"{label:<34}{seconds[label]:8.2f}{rss_increase / 1e6:15.0f}{ratio:11.2f}", flush=True)
            if label != BASELINE and ratio > MAX_RSS_TO_FILE_RATIO:
                yield f"{label} raises peak RSS by {ratio:.2f}x the file size; the limit is {MAX_RSS_TO_FILE_RATIO}x"
            if seconds[label] > seconds[BASELINE]:
                yield f"{label} is slower than bfloat16 with a {cache_state} page cache"


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.loading", description=__doc__)
    add = parser.add_argument
    add("--folder", dest="directory", type=pathlib.Path, help="keeps the 3 GB of checkpoints there for later runs")
    add("--only", choices=["quantizing", "loading"])
    add("--calibrate", action="store_true", help="adds calibration='auto', which takes many minutes")
    add("--rounds", type=int, default=3)
    options, missed_targets = parser.parse_args(), []
    print(describe_machine())
    with tempfile.TemporaryDirectory(dir=".") as temporary_directory:  # /tmp may be a tmpfs
        directory = options.directory or pathlib.Path(temporary_directory)
        if not (directory / "bfloat16").exists():
            write_bfloat16_checkpoint(directory / "tiny", **TINY_LLAMA_SIZES)
            qfx.save(load_and_quantize("int4", None, directory / "tiny"), directory / "tiny" / "int4")
            run_in_subprocess(write_bfloat16_checkpoint, directory, **LLAMA_SIZES, num_hidden_layers=21)
        if options.only != "loading" or not (directory / "int4").exists():
            missed_targets += run_quantizing_part(directory, options.calibrate)
        if options.only != "quantizing":
            missed_targets += run_loading_part(directory, options.rounds)
    sys.exit("\n".join(missed_targets) or None)


if __name__ == "__main__":
    main()
