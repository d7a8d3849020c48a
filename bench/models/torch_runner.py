"""Runs a transformers model in float, or quantized by qfx, torchao or bitsandbytes."""

import torch
import transformers
from torch import nn

import qfx

from .runner import Runner, create_token_ids

WARMUP_TOKEN_COUNT = 4  # enough for Dynamo to mark the sequence length as dynamic


class TorchRunner(Runner):
    def __init__(self, contender, checkpoint, is_decoder, qfx_options):
        self.contender, self.checkpoint, self.is_decoder = contender, checkpoint, is_decoder
        self.qfx_options, self.has_static_cache = qfx_options, False
        torch.set_grad_enabled(False)

    def load_model(self):
        dtype = self.contender.dtype or ("bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32")
        model_class = transformers.AutoModelForCausalLM if self.is_decoder else transformers.AutoModel
        self.model = model_class.from_pretrained(self.checkpoint, dtype=getattr(torch, dtype))
        if self.is_decoder:
            # Greedy and without an EOS token, so that every run has the same length.
            self.model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)

    def quantize_model(self):
        getattr(self, f"_apply_{self.contender.method}")()

    def prepare_workload(self, batch_size, prompt_length, new_token_count):
        if not self.is_decoder:
            return self.encode_tokens(batch_size, prompt_length, 1)
        if self.has_static_cache:  # the last new token is never an input, so it needs no cache entry
            self.model.generation_config.max_cache_len = prompt_length + new_token_count - 1
        self.generate_tokens(batch_size, prompt_length, min(new_token_count, WARMUP_TOKEN_COUNT))

    def generate_tokens(self, batch_size, prompt_length, new_token_count):
        input_ids = torch.from_numpy(create_token_ids(batch_size, prompt_length))
        actual_count = self.model.generate(input_ids, max_new_tokens=new_token_count).shape[1] - prompt_length
        if actual_count != new_token_count:
            raise RuntimeError(f"generate() returned {actual_count} tokens for max_new_tokens={new_token_count}")

    def encode_tokens(self, batch_size, length, call_count):
        input_ids = torch.from_numpy(create_token_ids(batch_size, length))
        for _ in range(call_count):
            self.model(input_ids)

    def count_weight_bytes(self):
        if self.contender.method == "backend":  # its packed copies are not parameters of the model
            return None
        modules = [module for module in self.model.modules() if not isinstance(module, nn.Embedding)]
        return sum(_count_stored_bytes(weight) for module in modules for weight in module.parameters(recurse=False))

    def _apply_float(self):
        pass

    def _apply_torch_compile(self, mode=None):
        # Static shapes give Inductor its fastest code and, with a static cache, its shortest compile time.
        self.model.forward = torch.compile(self.model.forward, dynamic=False, mode=mode)
        if self.is_decoder:
            self.model.generation_config.cache_implementation, self.has_static_cache = "static", True

    def _apply_quantize_compile(self):
        qfx.quantize_compile(self.model, self.contender.format, **self.qfx_options)

    def _apply_quantize(self):
        qfx.quantize(self.model, self.contender.format, **self.qfx_options)

    def _apply_backend(self):
        options = {"format": self.contender.format, **self.qfx_options}
        self.model.forward = torch.compile(self.model.forward, backend="qfx", options=options)

    def _apply_torchao(self):
        """Changes Inductor's global config, as torchao's `quantize_` does too. That affects only this worker."""
        from torchao import quantization

        quantization.quantize_(self.model, getattr(quantization, self.contender.format)())
        # Freezing with max-autotune enables Inductor's own int8 kernels, which are much faster than ATen's at M=1.
        torch._inductor.config.freezing = True
        self._apply_torch_compile("max-autotune")

    def _apply_bitsandbytes(self):
        from bitsandbytes.nn import Linear4bit, Params4bit

        options = {"quant_type": self.contender.format, "compress_statistics": False}
        head = self.model.get_output_embeddings()  # transformers' own integration also leaves it in float
        names = [
            name for name, module in self.model.named_modules() if type(module) is nn.Linear and module is not head
        ]
        for name in names:
            linear = self.model.get_submodule(name)
            replacement = Linear4bit(
                linear.in_features, linear.out_features, compute_dtype=self.model.dtype, device="meta", **options
            )
            replacement.weight = Params4bit(linear.weight.data, module=replacement, **options).to("cpu")
            replacement.bias = linear.bias
            self.model.set_submodule(name, replacement.eval())


def _count_stored_bytes(weight):
    if hasattr(weight, "__tensor_flatten__"):
        return sum(getattr(weight, name).nbytes for name in weight.__tensor_flatten__()[0])
    return weight.nbytes + (weight.quant_state.absmax.nbytes if hasattr(weight, "quant_state") else 0)
