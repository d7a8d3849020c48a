"""bitsandbytes checkpoints: NF4 and FP4, with or without nested scales, and int8, which Moshi's q8 also uses."""

import contextlib
import functools
import json
import math
from typing import Any

import torch

from ...formats.importing import CanonicalWeight, assemble_flat_blocks, find_codebook_format, view_as_bytes
from ...formats.spec import ceil_div
from ...interop.bitsandbytes import dequantize_scales, repack_int8
from . import base
from .base import Checkpoint, Config, PrefixedTensors, Shape, ThirdPartyWeight, ThirdPartyWeights

_STATE_INFIX = ".quant_state.bitsandbytes__"  # followed by the quantization type


def find_bitsandbytes_weights(checkpoint: Checkpoint, config: Config) -> ThirdPartyWeights:
    quant_types = dict(key.split(_STATE_INFIX, 1) for key in checkpoint if _STATE_INFIX in key)
    weights = {}
    for name in (*quant_types, *(tensors.prefix for tensors in base.find_by_suffix(checkpoint, ".quant_map"))):
        quant_type = quant_types.get(name, str(config.get("bnb_4bit_quant_type", "nf4")))
        if quant_type not in ("nf4", "fp4"):
            raise base.create_unsupported_error(f"bitsandbytes' {quant_type!r:.80}, in {name},", "nf4, fp4 and int8")
        tensors, state_suffix = PrefixedTensors(checkpoint, name), _STATE_INFIX + quant_type
        keys = tensors.get_keys(["", ".absmax", ".quant_map", state_suffix], [".nested_absmax", ".nested_quant_map"])
        reader = functools.partial(_read_4bit_weight, state_suffix=state_suffix)
        # A layer's `weight` is always [N, K], even if the layer replaced a `Conv1D`.
        weights[name] = ThirdPartyWeight(tensors, keys, reader, may_be_transposed=not name.endswith("weight"))
    for tensors in base.find_by_suffix(checkpoint, "SCB", "weight_format"):
        keys = tensors.get_keys(["weight", "SCB"], ["weight_format"])
        weights[f"{tensors.prefix}weight"] = ThirdPartyWeight(tensors, keys, _read_int8_weight)
    return weights


def _read_int8_weight(tensors: PrefixedTensors, shape: Shape) -> CanonicalWeight:
    if "weight_format" in tensors and (layout := tensors.read("weight_format").flatten().tolist()) != [0]:
        variant = f"bitsandbytes' tiled layout {layout!r:.20}, in {tensors.prefix}weight_format,"
        raise base.create_unsupported_error(variant, "the row-major layout, 0")
    return repack_int8(tensors.read("weight", [torch.int8], shape), tensors.read_scales("SCB", shape[:1]))


def _read_4bit_weight(tensors: PrefixedTensors, shape: Shape, state_suffix: str) -> CanonicalWeight:
    state, element_count = _read_quant_state(tensors, state_suffix), math.prod(shape)
    if (math.prod(state["shape"][:-1]), state["shape"][-1]) != shape:
        raise tensors.create_shape_error(state_suffix, state["shape"], shape)
    format_name = find_codebook_format(tensors.read(".quant_map", base.FLOAT_DTYPES, (16,)))
    if format_name is None:
        raise base.create_unsupported_error(f"the codebook in {tensors.prefix}.quant_map", "those of NF4 and FP4")
    codes = view_as_bytes(tensors.read("").flatten())  # stored as `quant_storage`, which may be a float dtype
    if len(codes) != (byte_count := ceil_div(element_count, 2)):
        raise tensors.create_error("", f"has {len(codes)} bytes, but the model needs {byte_count}")
    block_count = ceil_div(element_count, state["blocksize"])
    if "nested_blocksize" in state:
        scales = dequantize_scales(
            tensors.read(".absmax", [torch.uint8], (block_count,)),
            tensors.read_scales(".nested_quant_map", (256,)),
            tensors.read_scales(".nested_absmax", (ceil_div(block_count, state["nested_blocksize"]),)),
            state["nested_blocksize"],
            state["nested_offset"],
        )
    elif ".nested_absmax" in tensors:
        raise tensors.create_error(".nested_absmax", "is stored, but the quant_state has no nested_blocksize")
    else:
        scales = tensors.read_scales(".absmax", (block_count,))
    return assemble_flat_blocks(format_name, shape, codes, scales, state["blocksize"])


def _read_quant_state(tensors: PrefixedTensors, suffix: str) -> dict[str, Any]:
    encoded = tensors.read(suffix, [torch.uint8]).cpu().numpy().tobytes()
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        state = json.loads(encoded)
        sizes = [state["blocksize"], state["shape"][-1], *state["shape"], state.get("nested_blocksize", 1)]
        has_finite_offset = "nested_blocksize" not in state or abs(state["nested_offset"]) < 1e38
        if has_finite_offset and all(map(base.is_valid_size, sizes)):
            return state
    raise tensors.create_error(suffix, "is not the JSON that bitsandbytes writes, with a shape and a blocksize")


def find_moshi_weights(checkpoint: Checkpoint) -> ThirdPartyWeights:
    """Finds int8 weights whose row scales are in `weight_scb`."""
    return {
        tensors.prefix: ThirdPartyWeight(tensors, tensors.get_keys(["", "_scb"]), _read_moshi_weight)
        for tensors in base.find_by_suffix(checkpoint, "_scb")
        if tensors.prefix.endswith("weight")
    }


def _read_moshi_weight(tensors: PrefixedTensors, shape: Shape) -> CanonicalWeight:
    return repack_int8(tensors.read("", [torch.int8], shape), tensors.read_scales("_scb", shape[:1]))
