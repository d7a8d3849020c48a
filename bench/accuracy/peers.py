"""Other libraries' 4-bit quantizers, with a group size of 64. The `peers` extra installs them.

Each function quantizes an [N, K] matrix with its library's own code, and returns the dequantized values and the stored
size in bytes. The model then runs in float32. Its embedding and head stay in float, as those libraries leave them.
"""

import importlib.util

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

GROUP_SIZE = 64


def fake_quantize_with_bitsandbytes(matrix):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(matrix, blocksize=GROUP_SIZE, quant_type="nf4")
    return dequantize_4bit(codes, state), codes.nbytes + state.absmax.nbytes


def fake_quantize_with_torchao(matrix):
    """Rounds as torchao does for `TILE_PACKED_TO_4D` weights."""
    from torchao.quantization.utils import groupwise_affine_dequantize_tensor, groupwise_affine_quantize_tensor

    codes, scales_and_zeros = groupwise_affine_quantize_tensor(matrix.bfloat16(), 4, GROUP_SIZE)
    values = groupwise_affine_dequantize_tensor(codes, scales_and_zeros, 4, GROUP_SIZE)
    return values, matrix.numel() // 2 + scales_and_zeros.nbytes


def fake_quantize_with_hqq(matrix):
    from hqq.core.quantize import Quantizer

    codes, meta = Quantizer.quantize(matrix, nbits=4, group_size=GROUP_SIZE, round_zero=True, axis=1, device="cpu")
    meta |= {"scale": meta["scale"].half(), "zero": meta["zero"].half()}  # as `HQQLinear` stores them
    return Quantizer.dequantize(codes, meta), codes.nbytes + meta["scale"].nbytes + meta["zero"].nbytes


# The first word of each method, in lower case, is the package's import name.
PEERS = {
    "bitsandbytes NF4": fake_quantize_with_bitsandbytes,
    "torchao int4": fake_quantize_with_torchao,
    "HQQ 4-bit": fake_quantize_with_hqq,
}


def is_installed(method):
    return importlib.util.find_spec(method.split()[0].lower()) is not None


@torch.no_grad()
def fake_quantize_model(method, model):
    """Rounds the weights of `model`'s linears in place. Returns each one's stored size in bytes, by `id(weight)`."""
    bytes_by_id = {}
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings():
            matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
            values, bytes_by_id[id(module.weight)] = PEERS[method](matrix.contiguous())
            matrix.copy_(values.view(matrix.shape))
    return bytes_by_id
