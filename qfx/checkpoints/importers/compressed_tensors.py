"""compressed-tensors checkpoints: packed 4-bit and 8-bit integers, plain int8 and FP8, and MXFP4.

The config's `targets` name module classes, which a checkpoint does not record. So each weight's scheme is selected by
the dtypes and shapes of its tensors.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ...errors import QfxError
from ...formats.importing import CanonicalWeight, assemble_weight, view_as_bytes
from ...formats.reference import pack_nibbles
from ...formats.spec import ceil_div
from . import base, config_fields, floating_point, integer
from .base import Checkpoint, Config, PrefixedTensors, Shape, ThirdPartyWeight, ThirdPartyWeights
from .floating_point import FULL_AXIS, MXFP4_BLOCK_SIZE

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip


@dataclass(frozen=True)
class _Scheme:
    is_integer: bool
    bits: int
    block_shape: Shape
    is_symmetric: bool
    has_activation_order: bool


def find_compressed_tensors_weights(checkpoint: Checkpoint, config: Config) -> ThirdPartyWeights:
    groups, sparsity = config.get("config_groups") or {}, config.get("sparsity_config") or {}
    if not isinstance(groups, Mapping) or not all(isinstance(value, Mapping) for value in (sparsity, *groups.values())):
        raise QfxError("compressed-tensors' config_groups and sparsity_config must hold JSON objects")
    if sparsity.get("format", "dense") != "dense":
        raise base.create_unsupported_error(f"compressed-tensors' sparsity {sparsity['format']!r:.80}", "dense weights")
    schemes = [_parse_scheme(group, config.get("format")) for group in groups.values() if group.get("weights")]
    for name, group in groups.items():
        path = f"quantization_config.config_groups.{name:.80}"
        config_fields.check_fields(group, config_fields.COMPRESSED_TENSORS_GROUP_FIELDS, path)
        weight_fields = group.get("weights") or {}
        config_fields.check_fields(weight_fields, config_fields.COMPRESSED_TENSORS_WEIGHT_FIELDS, f"{path}.weights")
    reader, weights = functools.partial(_read_weight, schemes=schemes), {}
    for tensors in base.find_by_suffix(checkpoint, "weight_packed", "weight_scale"):
        codes_suffix = "weight" if "weight" in tensors and "weight_packed" not in tensors else "weight_packed"
        keys = tensors.get_keys([codes_suffix, "weight_scale"], ["weight_shape", "weight_zero_point", "weight_g_idx"])
        keys += base.find_activation_keys(checkpoint, tensors.prefix)
        weights[f"{tensors.prefix}weight"] = ThirdPartyWeight(tensors, keys, reader, may_be_transposed=True)
    return weights


def _parse_scheme(group: Config, default_format: object) -> _Scheme:
    format_name, fields = group.get("format") or default_format, group["weights"]
    if format_name not in _FORMATS:
        raise base.create_unsupported_error(f"compressed-tensors' format {format_name!r:.80}", ", ".join(_FORMATS))
    if not isinstance(fields, Mapping):
        raise QfxError(f"compressed-tensors' weights must be a JSON object, but is {fields!r:.80}")
    code_type, bits, group_size = fields.get("type", "int"), fields.get("num_bits", 8), fields.get("group_size")
    if code_type not in ("int", "float") or bits not in (4, 8):
        variant = f"compressed-tensors' {bits!r:.20}-bit {code_type!r:.20}"
        raise base.create_unsupported_error(variant, "ints and floats of 4 and 8 bits")
    default_strategy = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    strategy = fields.get("strategy") or default_strategy
    if strategy in ("tensor", "channel"):
        block_shape = (FULL_AXIS if strategy == "tensor" else 1, FULL_AXIS)
    elif strategy == "group" and base.is_valid_size(group_size):
        block_shape = (1, group_size)
    elif strategy == "block" and floating_point.is_block_shape(fields.get("block_structure")):
        block_shape = tuple(fields["block_structure"])
    else:
        variant = f"compressed-tensors' strategy {strategy!r:.80}"
        raise base.create_unsupported_error(variant, "tensor, channel, and group or block with a valid size")
    is_symmetric = bool(fields.get("symmetric", True))
    has_activation_order = fields.get("actorder") in ("group", "dynamic", True)
    return _Scheme(code_type == "int", int(bits), block_shape, is_symmetric, has_activation_order)


def _read_weight(tensors: PrefixedTensors, shape: Shape, schemes: list[_Scheme]) -> CanonicalWeight:
    """Narrows `schemes` by the codes' dtype, the codes' shape and the scales' shape, and imports the weight."""
    row_count, column_count = shape
    if "weight_shape" in tensors and (stored := tuple(tensors.read("weight_shape", None, (2,)).tolist())) != shape:
        raise tensors.create_error("weight_shape", f"is {stored}, but the model needs {shape}")
    is_packed = "weight_packed" in tensors
    suffix = "weight_packed" if is_packed else "weight"
    codes = tensors.read(suffix, [torch.int32, torch.uint8] if is_packed else [torch.int8, torch.float8_e4m3fn])
    is_integer, is_mxfp4 = codes.dtype in (torch.int32, torch.int8), codes.dtype == torch.uint8

    def get_codes_shape(scheme: _Scheme) -> Shape:
        return row_count, ceil_div(column_count * scheme.bits, 8 * codes.element_size()) if is_packed else column_count

    bit_widths = (4, 8) if is_integer else (4,) if is_mxfp4 else (8,)
    schemes = [scheme for scheme in schemes if scheme.is_integer == is_integer and scheme.bits in bit_widths]
    if not schemes:
        raise tensors.create_error(suffix, f"is {codes.dtype}, which matches none of the config_groups")
    tensors.check_shape(suffix, codes, *map(get_codes_shape, schemes))
    schemes = [scheme for scheme in schemes if get_codes_shape(scheme) == codes.shape]
    is_symmetric = not is_integer or all(scheme.is_symmetric for scheme in schemes)
    # Old versions store all-zero zero points for symmetric weights.
    if is_symmetric and "weight_zero_point" in tensors and tensors.read("weight_zero_point").float().any():
        raise tensors.create_error("weight_zero_point", "is not zero, but the weight's scheme is symmetric")
    if not is_integer and "weight_g_idx" in tensors and (tensors.read("weight_g_idx").long().diff() < 0).any():
        raise tensors.create_error("weight_g_idx", "permutes float codes, which qfx does not support")
    if is_mxfp4:
        scales_shape = (row_count, ceil_div(column_count, MXFP4_BLOCK_SIZE))
        scales = floating_point.read_e8m0_scales(tensors, "weight_scale", scales_shape)
        return assemble_weight("mxfp4", shape, codes, scales, (1, MXFP4_BLOCK_SIZE))
    block_shapes = [scheme.block_shape for scheme in schemes]
    scales, block_shape = floating_point.read_block_scales(tensors, "weight_scale", shape, block_shapes)
    schemes = [scheme for scheme in schemes if scheme.block_shape == block_shape]
    if not is_integer:
        floating_point.check_fp8_codes(tensors, suffix, codes)
        return assemble_weight("fp8", shape, codes.view(torch.uint8), scales, block_shape)

    bits = max(scheme.bits for scheme in schemes)
    if not is_packed:  # signed, one code per byte
        if bits == 4 and (codes.amin() < -8 or codes.amax() > 7):
            raise tensors.create_error(suffix, "has codes outside [-8, 7], but num_bits is 4")
        codes = codes.view(torch.uint8) + 2 ** (bits - 1)
        codes = pack_nibbles(codes & 15) if bits == 4 else codes
    if all(scheme.has_activation_order for scheme in schemes):
        tensors.require_key("weight_g_idx")
    zero_points = _read_zero_points(tensors, scales, bits, {scheme.is_symmetric for scheme in schemes})
    order = integer.read_column_order(tensors, "weight_g_idx", column_count, block_shape[1])
    return integer.assemble_unsigned(bits, shape, view_as_bytes(codes), scales, block_shape, zero_points, order)


def _read_zero_points(
    tensors: PrefixedTensors, scales: torch.Tensor, bits: int, symmetric_flags: set[bool]
) -> torch.Tensor | None:
    """Returns unsigned zero points. They are packed along N, except in old checkpoints and with per-tensor scales."""
    suffix = "weight_zero_point"
    if True in symmetric_flags and (suffix not in tensors or False not in symmetric_flags):
        return None
    stored = tensors.read(suffix, [torch.int32, torch.int8])
    if stored.dtype == torch.int32:
        tensors.check_shape(suffix, stored, (integer.count_words(len(scales), bits), scales.shape[1]))
        return integer.unpack_codes(stored.T, bits).T[: len(scales)]
    tensors.check_shape(suffix, stored, scales.shape, *([(1,), ()] if scales.numel() == 1 else []))
    return stored.reshape(scales.shape).int() + 2 ** (bits - 1)
