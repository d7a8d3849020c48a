"""Reference results that a contender must match before it is timed."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

_CHUNK_ROW_COUNT = 16384
_ERROR_MULTIPLE = 2


def compute_relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def require_error_below(error, bound):
    if not error < bound:
        raise ArithmeticError(f"relative error={error:.3g} is not below bound={bound:.3g}")


def verify_logits(model, sequences, logits, activations):
    """Compares `logits` [batch, steps, vocabulary], which generated `sequences`, with the dequantized float32 model's.

    A deep model with random weights amplifies rounding errors, so the bound is a multiple of the error of the
    dequantized model itself, run in the model's dtype and with its `activations` quantized per token.
    """
    inputs = {"input_ids": sequences[:, :-1], "logits_to_keep": logits.shape[1], "use_cache": False}
    expected = _build_reference_model(model, torch.float32, None)(**inputs).logits
    rounded = _build_reference_model(model, model.dtype, activations)(**inputs).logits
    error, bound = compute_relative_error(logits, expected), _ERROR_MULTIPLE * compute_relative_error(rounded, expected)
    require_error_below(error, bound)
    return {"error": error, "error_bound": bound}


class _DequantizingLinear(nn.Module):
    """Dequantizes on each call, since the GPU has no memory for a float copy of every contender's model."""

    def __init__(self, weight, activations):
        super().__init__()
        self.dequantize_weight, self.activations = weight.dequantize, activations

    def forward(self, x):
        x = _round_activations(x, self.activations)
        chunks = self.dequantize_weight().split(_CHUNK_ROW_COUNT)
        return torch.cat([F.linear(x, chunk.to(x.dtype)) for chunk in chunks], -1)


class _DequantizingEmbedding(nn.Module):
    def __init__(self, weight, dtype):
        super().__init__()
        self.dequantize_weight, self.dtype = weight.dequantize, dtype

    def forward(self, input_ids):
        return F.embedding(input_ids, self.dequantize_weight()).to(self.dtype)


def _round_activations(x, activations):
    if activations is None:
        return x
    scales = x.float().abs().amax(-1, keepdim=True) / {"int8": 127, "fp8": 448}[activations]
    codes = (x / scales).round() if activations == "int8" else (x / scales).to(torch.float8_e4m3fn).float()
    return (codes * scales).to(x.dtype)


def _build_reference_model(model, dtype, activations):
    """Returns a new, uncompiled Llama that reads the quantized weights of `model`."""
    with torch.device("meta"):
        reference = type(model)(copy.deepcopy(model.config)).eval()
    for name, module in list(reference.named_modules()):
        source = model.get_submodule(name)
        if isinstance(module, nn.Linear):
            reference.set_submodule(name, _DequantizingLinear(source.weight, activations))
        elif isinstance(module, nn.Embedding):
            reference.set_submodule(name, _DequantizingEmbedding(source.weight, dtype))
        else:
            for key, parameter in source.named_parameters(recurse=False):
                setattr(module, key, nn.Parameter(parameter.to(dtype), requires_grad=False))
            for key, buffer in source.named_buffers(recurse=False):
                setattr(module, key, buffer)
    return reference
