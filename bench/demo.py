"""Streams a chat model's answer after `quantize_compile`, and then compares its speed and error with float."""

import argparse
import copy
import time

import torch
import transformers

import qfx
from qfx.measure import describe_machine, format_metrics_table, measure_language_models

from .common.model_ids import SMOLLM2_135M


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.demo", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue? Answer in three sentences.")
    parser.add_argument("--model", default=SMOLLM2_135M)
    parser.add_argument("--format", default="int8", choices=["int8", "int4"])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    print(f"Loading {options.model} ...", flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    float_model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)

    def generate_tokens(model, **keywords):
        return model.generate(**inputs, do_sample=False, **keywords)

    print(f"Quantizing and compiling. The first run builds kernels, and later runs reuse them.\n\n> {options.prompt}")
    start_time = time.perf_counter()
    model = qfx.quantize_compile(copy.deepcopy(float_model), options.format)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    output_ids = generate_tokens(model, max_new_tokens=128, streamer=streamer)
    print(f"\nAnswered {time.perf_counter() - start_time:.0f} s after loading.\n")
    print(qfx.explain(model, run=lambda: generate_tokens(model, max_new_tokens=2)))

    print(f"\nTiming; {describe_machine()}", flush=True)
    models = {"float32": float_model, "bfloat16": copy.deepcopy(float_model).bfloat16(), f"qfx {options.format}": model}
    last_prompt_position = inputs["input_ids"].shape[1] - 1
    metrics = measure_language_models(models, output_ids[0], round_count=3, start_position=last_prompt_position)
    print(format_metrics_table(metrics))


if __name__ == "__main__":
    main()
