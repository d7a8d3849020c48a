"""Epilogues for the C++ and Triton lowering tests. Each takes a linear, x, and a residual with x's shape."""

import torch
import torch.nn.functional as F


def use_output_twice(linear, x, residual):
    y = linear(x)
    return y, y.tanh() + residual


def return_several_outputs(linear, x, residual):
    y = linear(x) + residual
    return y.sigmoid().half(), y * 2, y > 0


def apply_gate(linear, x, residual):
    gate, up = linear(x).chunk(2, -1)
    return F.silu(gate) * up


def apply_rms_norm(linear, x, residual):
    y = linear(x) + residual
    return y, y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6)


def reuse_input_buffer(linear, x, residual):
    hidden = (x * 2).softmax(-1)
    return linear(hidden) + hidden


def add_gathered_residual(linear, x, residual):
    return linear(x) + residual.flatten()[(x.abs() * 3).long().clamp(max=9)]


EPILOGUES = {
    "plain": lambda linear, x, residual: linear(x),
    "read_twice": use_output_twice,
    "several_outputs": return_several_outputs,
    "gated": apply_gate,
    "normalized": apply_rms_norm,
    "input_buffer_reused": reuse_input_buffer,
    "gathered": add_gathered_residual,
    "swiglu": lambda linear, x, residual: F.silu(linear(x)) * linear(residual),
    "chained": lambda linear, x, residual: linear(F.gelu(linear(x))) + x,
    "heads": lambda linear, x, residual: (linear(x) * 2).unflatten(-1, (4, -1)).transpose(1, 2).contiguous(),
    "transposed": lambda linear, x, residual: linear(x).transpose(0, 1) + residual.transpose(0, 1).contiguous(),
    "first_sequence": lambda linear, x, residual: linear(x)[:1] * 2,
    "broadcast": lambda linear, x, residual: linear(x)[None] + torch.stack([residual, -residual]),
    "concatenated": lambda linear, x, residual: torch.cat([linear(x), linear(residual).relu()], -1),
    "by_position": lambda linear, x, residual: (
        linear(x) * torch.arange(x.shape[1], device=x.device)[:, None] / x.shape[0]
    ),
    "strided_input": lambda linear, x, residual: linear(torch.cat([residual, x], -1)[..., 1::2]),
}
