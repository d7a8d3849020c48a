"""Other libraries' quantized linears. Each function takes a float module, and returns the module to call."""

import functools
import itertools
import json

import torch
from torch import nn

GROUP_SIZE = 128


class KernelLinear(nn.Module):
    """Calls `kernel(x, **tensors)`. A deep copy has its own tensors and shares the kernel."""

    def __init__(self, kernel, **tensors):
        super().__init__()
        self.kernel = lambda x, tensors: kernel(x, **tensors)
        self.tensors = {name: tensor.detach() for name, tensor in tensors.items()}

    def forward(self, x):
        return self.kernel(x, self.tensors)


def quantize_with_torchao(model):
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    config = Int4WeightOnlyConfig(GROUP_SIZE, set_inductor_config=False, int4_packing_format="tile_packed_to_4d")
    quantize_(model, config)
    return model


def quantize_with_tinygemm(linear):
    """torchao's int4 kernel alone. Uncompiled, torchao's linear would also copy the input."""

    def run_matmul(x, codes, scales):
        return torch.ops.aten._weight_int4pack_mm(x, codes, GROUP_SIZE, scales)

    weight = quantize_with_torchao(linear).weight
    return KernelLinear(run_matmul, codes=weight.qdata, scales=weight.scale_and_zero)


def quantize_with_humming(linear, row_counts, weight_config, tuning_overrides):
    """Uses Humming's own kernel choice for each of `row_counts`, and compiles only those kernels."""
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    weight = linear.weight.detach()
    layer = HummingLayer(*weight.shape, weight_config=dict(weight_config), torch_dtype=weight.dtype).to(weight.device)
    layer.load_from_unquantized(weight)
    layer.transform()
    intervals = [
        [lower, upper, get_heuristics_config(layer.humming_config, shape_m=upper) | tuning_overrides]
        for lower, upper in itertools.pairwise([0, *sorted(set(row_counts))])
    ]
    kernel = functools.partial(humming_forward, layer.humming_config, tuning_config=json.dumps(intervals))
    return KernelLinear(kernel, **layer.state_dict())


def quantize_with_gemlite(linear):
    from gemlite.helper import A16W4_HQQ_INT

    weight = linear.weight.detach()
    groups = weight.float().view(-1, GROUP_SIZE)
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = (high - low) / 15
    codes = ((groups - low) / scales).round().to(torch.uint8).view_as(weight)
    return A16W4_HQQ_INT(weight.device, weight.dtype).from_weights(codes, scales, -low / scales)


def quantize_with_bitsandbytes(linear):
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight = linear.weight.detach()
    layer = Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, quant_type="nf4", device="meta")
    layer.weight = Params4bit(weight.cpu(), quant_type="nf4", compress_statistics=False, module=layer).to(weight.device)
    return layer
