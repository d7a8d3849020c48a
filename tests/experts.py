"""Each form of matmul with a stack of experts. `w` is [E, K, N], x is [T, K] and ids are [T, 2]."""

import torch
import torch.nn.functional as F
from torch import nn

EXPERT_COUNT = 6


def run_expert_loop(w, x, ids):
    output = x.new_zeros(*ids.shape, w.shape[-1])
    for expert in ids.unique():
        token, slot = torch.where(ids == expert)
        output[token, slot] = F.linear(x[token], w[expert].T)
    return output


def run_gathered_bmm(w, x, ids):
    rows = x.repeat_interleave(2, 0)
    return torch.bmm(w.mT[ids.flatten()], rows[:, :, None]).view(*ids.shape, -1)


def run_gathered_einsum(w, x, ids):
    return torch.einsum("tk,takn->tan", x, w[ids])


def run_all_experts(w, x, ids):
    return (x @ w)[ids, torch.arange(len(x), device=x.device)[:, None]]


def wrap_grouped_matmul(grouped_matmul):
    def run_sorted(w, x, ids):
        order = ids.flatten().argsort()
        group_offsets = (ids.flatten()[:, None] <= torch.arange(len(w), device=x.device)).sum(0, dtype=torch.int32)
        return grouped_matmul(x[order // 2], w, group_offsets)[order.argsort()].view(*ids.shape, -1)

    return run_sorted


def run_transformers_fallback(x, w, group_offsets):
    return torch.ops.transformers.grouped_mm_fallback(x, w, group_offsets)


EXPERT_MATMULS = {
    "looped": run_expert_loop,
    "gathered": run_gathered_bmm,
    "einsum": run_gathered_einsum,
    "all_experts": run_all_experts,
    "grouped_mm": wrap_grouped_matmul(lambda x, w, group_offsets: torch._grouped_mm(x, w, group_offsets)),
    "grouped_mm_fallback": wrap_grouped_matmul(run_transformers_fallback),
}


class Experts(nn.Module):
    def __init__(self, matmul, layout="ENK", k=64, n=48):
        super().__init__()
        self.function, self.layout = EXPERT_MATMULS[matmul], layout
        self.stack = nn.Parameter(torch.randn((EXPERT_COUNT, n, k) if layout == "ENK" else (EXPERT_COUNT, k, n)) / 8)

    def forward(self, x, ids):
        return self.function(self.stack.mT if self.layout == "ENK" else self.stack, x, ids)

    def compute_expected(self, x, ids):
        """Returns the output computed in float64, one token at a time, from the dequantized stack."""
        stack = self.stack.dequantize().double()
        stack = stack.mT if self.layout == "ENK" else stack
        rows = [
            torch.stack([row.double() @ stack[e] for e in token_ids]) for row, token_ids in zip(x, ids, strict=True)
        ]
        return torch.stack(rows).to(x.dtype)


def create_tokens(token_count, k=64, dtype=torch.float32):
    """Returns x and the two expert ids of each token. No token is routed to expert 2."""
    expert_ids = torch.tensor([0, 1, 3, 4, 5])
    return torch.randn(token_count, k).to(dtype), expert_ids[torch.rand(token_count, 5).argsort()[:, :2]]
