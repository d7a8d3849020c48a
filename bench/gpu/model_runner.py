"""One contender's Llama, in a worker process."""

import collections
import functools
import gc
import sys

import torch
import transformers

import qfx

from .llama import REHEARSAL_WORKLOADS, WORKLOADS, build_llama
from .model_contenders import MODEL_CONTENDERS
from .reference import verify_logits
from .timing import measure_wall_time

_VERIFIED_TOKEN_COUNT = 8


class ModelRunner:
    def __init__(self, name, layer_count, device, tune_peers):
        torch.set_grad_enabled(False)
        self._contender, self._layer_count, self._device = MODEL_CONTENDERS[name], layer_count, device
        self._workloads = REHEARSAL_WORKLOADS if device == "cpu" else WORKLOADS
        self._model = None
        # Imports the model's code now, concurrently with the other processes. They call `load_model` one at a time.
        _ = transformers.LlamaForCausalLM, transformers.AutoModelForCausalLM
        if tune_peers and not self._contender.is_qfx:
            from torch._inductor import config

            config.coordinate_descent_tuning = True

    def load_model(self):
        model = build_llama(self._layer_count, self._device)
        seconds = measure_wall_time(functools.partial(self._contender.convert, model))
        self._model = model
        return {"convert_seconds": seconds, "reserved_gb": _release_memory()}

    def measure_call(self, workload_name):
        return {"seconds": measure_wall_time(functools.partial(self._generate_tokens, workload_name))}

    def verify_generation(self, workload_name):
        """Raises unless the logits of `generate()` are finite and, for qfx, match the dequantized model's."""
        step_logits = []

        def record_logits(input_ids, scores):
            step_logits.append(scores.clone())
            return scores

        processors = transformers.LogitsProcessorList([record_logits])
        sequences = self._generate_tokens(workload_name, _VERIFIED_TOKEN_COUNT, logits_processor=processors)
        logits = torch.stack(step_logits, 1)
        if not logits.isfinite().all():
            raise ArithmeticError("the logits are not finite")
        metrics = {}
        if self._contender.is_qfx:
            metrics = verify_logits(self._model, sequences, logits, self._contender.activations)
        return {**metrics, "reserved_gb": _release_memory()}

    def measure(self, workload_name):
        """Returns tokens per second: prompt tokens for a prefill, and otherwise new tokens, excluding the prefill."""
        workload, new_token_count = self._workloads[workload_name], self._get_new_token_count(workload_name)
        total_seconds = measure_wall_time(functools.partial(self._generate_tokens, workload_name))
        prefill_seconds = measure_wall_time(functools.partial(self._generate_tokens, workload_name, 1))
        if new_token_count == 1:  # the first call has raised the GPU's clocks
            return workload.batch_size * workload.prompt_length / prefill_seconds
        return workload.batch_size * (new_token_count - 1) / (total_seconds - prefill_seconds)

    def explain_model(self, workload_name):
        """Prints qfx's report, and fails unless every weight ran on a fused kernel."""
        report = qfx.explain(self._model, run=functools.partial(self._generate_tokens, workload_name, 3))
        print(report, file=sys.stderr, flush=True)
        if unfused := [layer for layer in report.layers if layer.status != "fused"]:
            raise RuntimeError(f"{unfused[0].name} is {unfused[0].status}: {unfused[0].reason}")
        return dict(collections.Counter(layer.status for layer in report.layers))

    def _get_new_token_count(self, workload_name, limit=None):
        counts = self._workloads[workload_name].new_token_count, self._contender.max_new_tokens, limit
        return min(count for count in counts if count is not None)

    def _generate_tokens(self, workload_name, max_new_tokens=None, **keywords):
        workload = self._workloads[workload_name]
        new_token_count = self._get_new_token_count(workload_name, max_new_tokens)
        shape, generator = (workload.batch_size, workload.prompt_length), torch.Generator().manual_seed(0)
        input_ids = torch.randint(1, self._model.config.vocab_size, shape, generator=generator).to(self._device)
        sequences = self._model.generate(
            input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=new_token_count, **keywords
        )
        if (actual_count := sequences.shape[1] - workload.prompt_length) != new_token_count:
            raise RuntimeError(f"generate() returned {actual_count} tokens for max_new_tokens={new_token_count}")
        return sequences


def _release_memory():
    """Frees unused GPU memory for the other processes. Returns the gigabytes that this process still reserves."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 1e9
