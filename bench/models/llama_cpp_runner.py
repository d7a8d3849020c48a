"""Runs llama.cpp through its batch API. A decode step's only computation in Python is an argmax."""

import logging
import math

import gguf
import llama_cpp
import numpy as np
from numpy.ctypeslib import as_array

from ..common.timing import measure_seconds
from .runner import Runner, create_token_ids

TRIAL_COUNT, TRIAL_TOKEN_COUNT = 2, 12  # for each flash attention setting
CACHE_LENGTH_MULTIPLE = 256  # llama.cpp rounds each sequence's KV cache up to a multiple of this

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
llama_cpp.llama_backend_init()


class InferenceContext:
    """A `llama_context`, with its KV cache and input batches, for prompts of one shape."""

    def __init__(self, model, thread_count, batch_size, prompt_length, new_token_count, use_flash_attention):
        cache_length = math.ceil((prompt_length + new_token_count) / CACHE_LENGTH_MULTIPLE) * CACHE_LENGTH_MULTIPLE
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_threads = parameters.n_threads_batch = thread_count
        parameters.n_seq_max, parameters.n_ctx = batch_size, batch_size * cache_length
        parameters.n_batch = max(parameters.n_batch, batch_size * prompt_length)
        parameters.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED if use_flash_attention else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._handle = llama_cpp.llama_init_from_model(model, parameters)
        if not self._handle:
            raise RuntimeError(f"llama_init_from_model failed for n_ctx={parameters.n_ctx}")
        self._vocabulary_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._prompt_batch, self._step_batch = _Batch(batch_size, prompt_length), _Batch(batch_size, 1)

    def generate_tokens(self, token_ids, new_token_count):
        """Returns the greedy continuation of `token_ids`, and the logits of its last token."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._handle), False)
        logits = self._compute_logits(self._prompt_batch, token_ids, 0)
        new_tokens = [logits.argmax(1, keepdims=True)]
        for position in range(token_ids.shape[1], token_ids.shape[1] + new_token_count - 1):
            logits = self._compute_logits(self._step_batch, new_tokens[-1], position)
            new_tokens.append(logits.argmax(1, keepdims=True))
        return np.hstack(new_tokens), logits

    def _compute_logits(self, batch, token_ids, start_position):
        batch.tokens[:], batch.positions[:] = token_ids, batch.offsets + start_position
        if status := llama_cpp.llama_decode(self._handle, batch.handle):
            raise RuntimeError(f"llama_decode returned {status}")
        return as_array(llama_cpp.llama_get_logits(self._handle), (len(token_ids), self._vocabulary_size))

    def close(self):
        llama_cpp.llama_batch_free(self._prompt_batch.handle)
        llama_cpp.llama_batch_free(self._step_batch.handle)
        llama_cpp.llama_free(self._handle)


class _Batch:
    """A `llama_batch` with one sequence per row, which requests logits only for each sequence's last token."""

    def __init__(self, batch_size, length):
        self.handle = handle = llama_cpp.llama_batch_init(batch_size * length, 0, 1)
        handle.n_tokens = batch_size * length
        for index in range(batch_size * length):
            row, column = divmod(index, length)
            handle.n_seq_id[index], handle.seq_id[index][0], handle.logits[index] = 1, row, column == length - 1
        self.tokens = as_array(handle.token, (batch_size, length))
        self.positions = as_array(handle.pos, (batch_size, length))
        self.offsets = np.arange(length)


class LlamaCppRunner(Runner):
    def __init__(self, path, thread_count):
        self.path, self.thread_count, self._context = path, thread_count, None

    def load_model(self):
        parameters = llama_cpp.llama_model_default_params()
        parameters.use_extra_bufts = True  # repacks the weights for this CPU
        self.model = llama_cpp.llama_model_load_from_file(bytes(self.path), parameters)
        if not self.model:
            raise RuntimeError(f"llama_model_load_from_file failed for {self.path}")

    def quantize_model(self):
        """Does nothing, since the GGUF file is already quantized."""

    def prepare_workload(self, batch_size, prompt_length, new_token_count):
        """Times the workload with flash attention on and off, and keeps the faster context."""
        if self._context:
            self._context.close()
        arguments = self.model, self.thread_count, batch_size, prompt_length, new_token_count
        contexts = [InferenceContext(*arguments, use_flash_attention=is_enabled) for is_enabled in (True, False)]
        trial = create_token_ids(batch_size, prompt_length), min(new_token_count, TRIAL_TOKEN_COUNT)
        seconds = [
            [measure_seconds(context.generate_tokens, *trial) for context in contexts] for _ in range(TRIAL_COUNT)
        ]
        self._context = contexts.pop(np.min(seconds, 0).argmin())
        contexts[0].close()

    def generate_tokens(self, batch_size, prompt_length, new_token_count):
        self._context = self._context or InferenceContext(
            self.model, self.thread_count, batch_size, prompt_length, new_token_count, use_flash_attention=True
        )
        self._context.generate_tokens(create_token_ids(batch_size, prompt_length), new_token_count)

    def count_weight_bytes(self):
        sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(self.path).tensors}
        return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)
