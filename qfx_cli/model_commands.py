"""The subcommands that take a MODEL: `quantize`, `generate`, `explain` and `bench`."""

import collections
import contextlib
import json
import math
import os
import sys
from argparse import Namespace
from typing import Any

import torch
import transformers
from rich.console import Console

from qfx import QuantizedTensor, explain, measure, save
from qfx.checkpoints.atomic import write_atomically
from qfx.errors import QfxError, escape_control_characters
from qfx.interop.language_models import get_token_limits, is_causal_language_model

from .checkpoint import Checkpoint
from .model_files import copy_files, find_other_files
from .parser import require_empty_directory
from .sample_inputs import SAMPLE_TEXT, create_inputs
from .terminal import print_message, show_step, show_timer

_COMPILING_STEP_COUNT = 3  # the prefill and the first decode steps
_EXPLAIN_TOKEN_COUNT = 24


def run_quantize(arguments: Namespace) -> None:
    checkpoint, output_directory = Checkpoint(arguments.model, vars(arguments)), arguments.output
    with show_timer("Finding the model's other files"):
        other_files = find_other_files(checkpoint, vars(arguments).get("revision"))
    tokenizer, model = checkpoint.load_tokenizer(), checkpoint.load_model()
    with show_step(f"Writing {output_directory}"), write_atomically(output_directory) as staging_directory:
        require_empty_directory(output_directory)  # another process may have written to it since parsing
        save(model, staging_directory)
        saved_names = os.listdir(staging_directory)
        if tokenizer is not None:  # adds a tokenizer.json if the model has none; the model's own files replace the rest
            tokenizer.save_pretrained(staging_directory)
        copy_files({name: path for name, path in other_files.items() if name not in saved_names}, staging_directory)
    nbytes, element_count = measure.count_parameter_bytes(model), sum(weight.numel() for weight in model.parameters())
    float_nbytes = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    print(
        f"Wrote {output_directory}: {nbytes / 1e6:,.1f} MB of weights at {8 * nbytes / element_count:.2f} bits each, "
        f"against {float_nbytes / 1e6:,.1f} MB in {str(model.dtype).removeprefix('torch.')}"
    )


class _BufferedStreamer(transformers.TextStreamer):
    """Buffers text until compilation ends and then closes `timer`, so that the two do not share a terminal line."""

    def __init__(self, tokenizer: Any, timer: contextlib.ExitStack) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.timer, self.buffer, self.step_count = timer, "", 0

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.buffer += escape_control_characters(text, allowed="\n\t") if sys.stdout.isatty() else text
        self.step_count += 1
        if stream_end or self.step_count >= _COMPILING_STEP_COUNT:
            self.timer.close()
            print(self.buffer, end="\n" if stream_end else "", flush=True)
            self.buffer = ""


def run_generate(arguments: Namespace) -> None:
    checkpoint = Checkpoint(arguments.model, vars(arguments))
    if (tokenizer := checkpoint.load_tokenizer()) is None:
        raise QfxError(f"{checkpoint.name} has no tokenizer; add one with tokenizer.save_pretrained")
    if tokenizer.chat_template and not arguments.raw:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt")
    input_ids, model = inputs["input_ids"].to(checkpoint.device), checkpoint.load_model()
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise QfxError(f"{checkpoint.name} is a {type(model).__name__}, which does not generate text from text")
    prompt_length, max_length = input_ids.shape[1], get_token_limits(model)[1]
    if prompt_length >= max_length:
        raise QfxError(f"PROMPT has {prompt_length} tokens, which fills {checkpoint.name}'s context of {max_length}")

    max_new_tokens = min(arguments.max_new_tokens, max_length - prompt_length)
    if max_new_tokens < arguments.max_new_tokens:
        print_message("warning", f"the context length of {checkpoint.name} allows only {max_new_tokens} new tokens")
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": 1, "do_sample": False}
    if arguments.temperature:
        options |= {"do_sample": True, "temperature": arguments.temperature}
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    with contextlib.ExitStack() as timer:
        timer.enter_context(show_step("Building kernels, which later runs reuse"))
        streamer = _BufferedStreamer(tokenizer, timer)
        model.generate(input_ids, attention_mask=torch.ones_like(input_ids), streamer=streamer, **options)


def run_explain(arguments: Namespace) -> None:
    checkpoint = Checkpoint(arguments.model, vars(arguments))
    tokenizer, model = checkpoint.load_tokenizer(), checkpoint.load_model()
    inputs = create_inputs(model, tokenizer, SAMPLE_TEXT, _EXPLAIN_TOKEN_COUNT)
    with show_step("Compiling and running"):
        if is_causal_language_model(model):  # prefill and decode have different graphs and kernels, so run both
            mask = torch.ones_like(inputs["input_ids"])
            options = {"min_new_tokens": 2, "max_new_tokens": 2, "do_sample": False, "num_beams": 1}
            report = explain(model, run=lambda: model.generate(**inputs, attention_mask=mask, **options))
        else:
            report = explain(model, run=lambda: model(**inputs))
    if arguments.html:
        report.to_html(arguments.html)
    if sys.stdout.isatty() and not arguments.json:
        Console().print(report)
    else:
        print(report.to_json() if arguments.json else report)


def run_bench(arguments: Namespace) -> None:
    checkpoint = Checkpoint(arguments.model, vars(arguments))
    baseline = checkpoint if arguments.against is None else _open_baseline(checkpoint, arguments)
    tokenizer = checkpoint.load_tokenizer() or baseline.load_tokenizer()
    if arguments.text and tokenizer is None:
        raise QfxError(f"--text needs a tokenizer, and {checkpoint.name} has none")
    model = checkpoint.load_model()
    inputs = create_inputs(model, tokenizer, arguments.text or SAMPLE_TEXT, arguments.tokens)
    if is_causal_language_model(model) and inputs["input_ids"].numel() < 2:
        raise QfxError("--text and --tokens leave fewer than 2 tokens to measure on")
    baseline_label = str(model.dtype).removeprefix("torch.")
    if baseline.is_quantized():
        baseline_label += ", dequantized"
        message = f"{checkpoint.name} is already quantized, so only the kernels' error is measured; see --against"
        print_message("warning", message)
    models = {baseline_label: baseline.load_float_model(model), f"qfx {_describe_formats(model)}": model}
    with show_step("Compiling and measuring"):
        if is_causal_language_model(model):
            metrics = measure.measure_language_models(models, inputs["input_ids"][0], arguments.rounds)
        else:
            metrics = measure.measure_forward_passes(models, inputs, arguments.rounds)

    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
    header = {"model": checkpoint.name, "device": device, "machine": measure.describe_machine(), "input": "noise"}
    if "input_ids" in inputs:
        token_kind = "random tokens" if tokenizer is None else "tokens of text"
        header["input"] = f"{inputs['input_ids'].numel()} {token_kind}"
    if arguments.json:
        results = {  # JSON cannot represent NaN or infinity
            label: {key: value if value is None or math.isfinite(value) else None for key, value in row.items()}
            for label, row in metrics.items()
        }
        print(json.dumps(header | {"results": results}, indent=2))
    else:
        print("{model} on {device} ({machine})\nInput: {input}\n".format(**header))
        print(measure.format_metrics_table(metrics))


def _open_baseline(checkpoint: Checkpoint, arguments: Namespace) -> Checkpoint:
    """Opens the checkpoint that --against names. --revision applies only to MODEL."""
    options = {key: value for key, value in vars(arguments).items() if key != "revision"}
    baseline = Checkpoint(arguments.against, options)
    if baseline.is_quantized():
        raise QfxError(f"--against takes a float model, but {baseline.name} is quantized")
    if _get_architecture(baseline.config) != _get_architecture(checkpoint.config):
        raise QfxError(f"--against: {baseline.name} and {checkpoint.name} have different architectures")
    return baseline


def _get_architecture(config: Any) -> list[Any]:
    size_names = ("vocab_size", "hidden_size", "num_hidden_layers")
    return [config.model_type, *(getattr(config.get_text_config(), name, None) for name in size_names)]


def _describe_formats(model: Any) -> str:
    """Returns the model's formats by descending element count, such as "int4+int8"."""
    element_counts: collections.Counter[str] = collections.Counter()
    for weight in model.parameters():
        if isinstance(weight, QuantizedTensor):
            element_counts[weight.format] += weight.numel()
    return "+".join(name for name, _ in element_counts.most_common()) or "float"


COMMANDS = {"quantize": run_quantize, "generate": run_generate, "explain": run_explain, "bench": run_bench}
