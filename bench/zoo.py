"""Quantizes small models of many architectures, and prints each one's error and the fraction of its weights fused.

The reference is the float model with the dequantized weights. Exits non-zero if an architecture raises or exceeds the
error limit, or if too few architectures are fused.
"""

import argparse
import copy
import dataclasses
import math
import sys
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qfx

from .common.architectures import ARCHITECTURES

MAX_ERROR = {"int8": 2e-3, "int4": 5e-2}
MIN_FUSED_FRACTION = 0.99  # of an architecture's weight bytes
MIN_FUSED_ARCHITECTURE_FRACTION = 0.95
ROUTER_REASON = "routes tokens"

# The indices of each op's matmul operands. torch's attention fast paths contain several matmuls in one op.
_MATMUL_OPERAND_INDICES = {
    "aten::mm": (0, 1),
    "aten::bmm": (0, 1),
    "aten::mv": (0,),
    "aten::addmm": (1, 2),
    "aten::baddbmm": (1, 2),
    "aten::addmv": (1,),
    "aten::_grouped_mm": (0, 1),
    "transformers::grouped_mm_fallback": (0, 1),
    "aten::_native_multi_head_attention": (5, 7),
    "aten::_transformer_encoder_layer_fwd": (3, 5, 14, 16),
}
_COPY_OPS = {"aten::_to_copy", "aten::clone", "aten::gather", "aten::index", "aten::index_select"}


@dataclasses.dataclass(frozen=True)
class Measurement:
    name: str
    kind: str
    error: float  # the maximum relative L2 error over all outputs of two calls
    fused_fraction: float  # of the float bytes of matmul weights, excluding routers
    unfused_reasons: dict[str, str]  # by weight name
    seconds: float


class MatmulWeightFinder(TorchDispatchMode):
    """Records the parameters that are matmul operands. It tracks views by their storage, and follows copies."""

    def __init__(self, model):
        super().__init__()
        self.weight_names = set()
        self._name_by_storage = {
            weight.untyped_storage(): name for name, weight in model.named_parameters() if weight.ndim >= 2
        }

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        op_name = op._schema.name
        if op_name in _COPY_OPS and (name := self._get_weight_name(args[0])):
            self._name_by_storage[result.untyped_storage()] = name
        is_linear = op_name == "aten::convolution" and is_linear_convolution(*args)
        indices = (1,) if is_linear else _MATMUL_OPERAND_INDICES.get(op_name, ())
        self.weight_names.update(filter(None, (self._get_weight_name(args[index]) for index in indices)))
        return result

    def _get_weight_name(self, tensor):
        return self._name_by_storage.get(tensor.untyped_storage())


def is_linear_convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    """Returns whether `aten::convolution` with these arguments has non-overlapping windows."""
    kernel_size = list(weight.shape[2:])
    strides = list(stride) * (len(kernel_size) // len(stride))
    return groups == 1 and (math.prod(kernel_size) == 1 or strides == kernel_size)


@torch.no_grad()
def find_matmul_weights(float_model, inputs):
    """Returns the size in bytes of each parameter that is a matmul operand, by name. It does not use qfx."""
    model = copy.deepcopy(float_model)  # some models modify their weights in the first call, which qfx must handle
    with MatmulWeightFinder(model) as finder:
        model(**inputs)
    return {name: weight.nbytes for name, weight in model.named_parameters() if name in finder.weight_names}


def get_float_tensors(output):
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def compute_relative_error(actual, expected):
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return math.inf
    if torch.equal(actual, expected):
        return 0.0
    error = float((actual.double() - expected.double()).norm() / expected.double().norm())
    return math.inf if math.isnan(error) else error  # `max` and `error > limit` would both ignore a NaN


def compute_max_error(actual, expected):
    pairs = zip(get_float_tensors(actual), get_float_tensors(expected), strict=True)
    return max(compute_relative_error(*pair) for pair in pairs)


def summarize_fusion(bytes_by_name, report):
    """Returns the fused fraction of the weights' bytes, and the reason for each unfused weight."""
    layers = {name: layer for layer in report.layers for name in (layer.name, *layer.tied)}
    total_bytes, unfused_reasons = 0, {}
    for name, byte_count in bytes_by_name.items():
        layer = layers.get(name)
        if layer is not None and ROUTER_REASON in layer.reason:
            continue
        total_bytes += byte_count
        if layer is None:
            unfused_reasons[name] = "qfx.explain does not list it"
        elif layer.status != "fused":
            unfused_reasons[name] = layer.reason
    return 1 - sum(bytes_by_name[name] for name in unfused_reasons) / total_bytes, unfused_reasons


def measure_architecture(name, format="int8", is_eager=False):
    torch.compiler.reset()
    start_time = time.perf_counter()
    model, inputs = ARCHITECTURES[name].build()
    bytes_by_name = find_matmul_weights(model, inputs)
    # int4's kernels round activations to 8 bits, which can route a token to a different expert.
    activations = "exact" if format == "int4" else "auto"
    if is_eager:
        model = qfx.quantize(model, format, activations=activations, example_inputs=inputs)
    else:
        model = qfx.quantize_compile(model, format, activations=activations)
    with torch.no_grad():
        first_output = model(**inputs)
        reference = qfx.dequantize(copy.deepcopy(model))  # after the first call, which quantizes bare parameters
        expected = reference(**inputs)
        error = max(compute_max_error(first_output, expected), compute_max_error(model(**inputs), expected))
    fused_fraction, unfused_reasons = summarize_fusion(bytes_by_name, qfx.explain(model, **inputs))
    seconds = time.perf_counter() - start_time
    return Measurement(name, ARCHITECTURES[name].kind, error, fused_fraction, unfused_reasons, seconds)


def measure_architectures(names, format, is_eager):
    """Prints a table. Returns the measurements of the architectures that did not raise."""
    print(f"{'architecture':<16}{'kind':<17}{'error':>8}{'fused':>9}{'seconds':>9}")
    results = []
    for name in names:
        label = f"{name:<16}{ARCHITECTURES[name].kind:<17}"
        try:
            result = measure_architecture(name, format, is_eager)
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            print(f"{label}failed: {type(error).__name__}: {first_line}", flush=True)
            continue
        results.append(result)
        row = f"{label}{result.error:8.1e}{result.fused_fraction:9.1%}{result.seconds:9.1f}"
        reasons = [f"    {weight_name}: {reason}" for weight_name, reason in result.unfused_reasons.items()]
        print(row, *reasons, sep="\n", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"all by default: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--format", choices=MAX_ERROR, default="int8")
    parser.add_argument("--eager", action="store_true", help="quantizes without compiling")
    options = parser.parse_args()
    names, max_error = list(dict.fromkeys(options.names or ARCHITECTURES)), MAX_ERROR[options.format]
    if unknown_names := [name for name in names if name not in ARCHITECTURES]:
        parser.error(f"unknown architectures: {', '.join(unknown_names)}; choose from {', '.join(ARCHITECTURES)}")

    results = measure_architectures(names, options.format, options.eager)
    failed_names = sorted(set(names) - {result.name for result in results})
    inaccurate_names = [result.name for result in results if result.error > max_error]
    fused_count = sum(result.fused_fraction >= MIN_FUSED_FRACTION for result in results)
    print(
        f"\n{len(results)} of {len(names)} ran, {len(results) - len(inaccurate_names)} are within {max_error:.0e} of "
        f"the reference, and {fused_count} ({fused_count / len(names):.1%}) are at least {MIN_FUSED_FRACTION:.0%} fused"
    )
    missed_targets = []
    if failed_names:
        missed_targets.append(f"raised: {', '.join(failed_names)}")
    if inaccurate_names:
        missed_targets.append(f"relative error above {max_error:.0e}: {', '.join(inaccurate_names)}")
    if fused_count / len(names) < MIN_FUSED_ARCHITECTURE_FRACTION:
        missed_targets.append(
            f"{MIN_FUSED_ARCHITECTURE_FRACTION:.0%} of the architectures must be {MIN_FUSED_FRACTION:.0%} fused"
        )
    sys.exit("\n".join(missed_targets) or None)


if __name__ == "__main__":
    main()
