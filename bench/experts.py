"""Times one token through a mixture-of-experts layer, against the same number of dense linears.

Exits non-zero if an implementation takes more than 1.5 times as long as the dense linears.
"""

import argparse
import itertools
import sys

import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.measure import describe_machine, time_interleaved

EXPERT_COUNT, TOP_K = 64, 2
N, K = 1024, 4096
MAX_TIME_RATIO = 1.5


def apply_linear_loop(weight, x, expert_ids):
    return sum(F.linear(x, weight[expert_id]) for expert_id in expert_ids)


def apply_gathered_bmm(weight, x, expert_ids):
    return torch.bmm(weight[expert_ids], x.expand(TOP_K, K)[:, :, None]).sum(0).T


def apply_grouped_mm(weight, x, expert_ids):
    group_offsets = (expert_ids[:, None] <= torch.arange(EXPERT_COUNT)).sum(0, dtype=torch.int32)
    return torch._grouped_mm(x.repeat(TOP_K, 1), weight.mT, group_offsets).sum(0, keepdim=True)


IMPLEMENTATIONS = {"looped": apply_linear_loop, "gathered": apply_gathered_bmm, "grouped": apply_grouped_mm}


class MoELayer(nn.Module):
    def __init__(self, implementation, expert_weights):
        super().__init__()
        self.implementation, self.expert_weights = implementation, expert_weights

    def forward(self, x, expert_ids):
        return self.implementation(self.expert_weights, x, expert_ids)


class DenseLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(K, N, bias=False, dtype=torch.bfloat16) for _ in range(TOP_K))

    def forward(self, x):
        return sum(expert(x) for expert in self.experts)


def create_contenders(format, quantize, x):
    """Returns the functions to time, by name, and the bytes of weights that one call reads.

    Consecutive calls use different experts, so that their weights are not in the CPU caches.
    """
    selections = list(torch.randperm(EXPERT_COUNT).view(-1, TOP_K))
    float_layer = MoELayer(apply_gathered_bmm, nn.Parameter(torch.randn(EXPERT_COUNT, N, K, dtype=torch.bfloat16)))
    weight = qfx.quantize(float_layer, format, example_inputs=(x, selections[0])).expert_weights
    dense_layers = quantize(nn.ModuleList(DenseLayer() for _ in selections), format)
    for layer in dense_layers:
        layer(x)
    dense_cycle = itertools.cycle(dense_layers)

    def bind_inputs(layer):
        selection_cycle = itertools.cycle(selections)
        return lambda: layer(x, next(selection_cycle))

    functions = {"dense": lambda: next(dense_cycle)(x)}
    for name, implementation in IMPLEMENTATIONS.items():
        functions[name] = bind_inputs(quantize(MoELayer(implementation, weight), format))
    return functions, weight.nbytes * TOP_K // EXPERT_COUNT


@torch.no_grad()
def main():
    argparse.ArgumentParser(prog="python -m bench.experts", description=__doc__).parse_args()
    x, missed_targets = torch.randn(1, K, dtype=torch.bfloat16), []
    print(f"{TOP_K} of {EXPERT_COUNT} experts of {N} x {K}, bfloat16; {describe_machine()}")
    for format, quantize in itertools.product(("int8", "int4"), (qfx.quantize_compile, qfx.quantize)):
        functions, byte_count = create_contenders(format, quantize, x)
        seconds_by_name = time_interleaved(functions, seconds=2, round_count=10)
        title = f"{format} {quantize.__name__}"
        print(f"\n{title:<24}{'ms':>7}{'GB/s':>7}{'/ dense':>9}")
        for name, seconds in seconds_by_name.items():
            ratio = seconds / seconds_by_name["dense"]
            print(f"{name:<24}{seconds * 1e3:7.3f}{byte_count / seconds / 1e9:7.1f}{ratio:9.2f}", flush=True)
            if ratio > MAX_TIME_RATIO:
                missed_targets.append(f"{title} {name} takes {ratio:.2f}x dense; the target is {MAX_TIME_RATIO}x")
    sys.exit("\n".join(missed_targets) or None)


if __name__ == "__main__":
    main()
