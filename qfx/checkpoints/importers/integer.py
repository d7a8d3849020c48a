"""GPTQ, AWQ and AutoRound: unsigned 4-bit or 8-bit codes in int32 words, with a scale and zero point for each group.

`scales` is [K / G, N]. With 4 bits, `qzeros` is [K / G, N / 8], and `qweight` is [K / 8, N] in GPTQ and [K, N / 8] in
AWQ. GPTQ's `g_idx` holds the group of each input. AutoRound writes either layout.
"""

import functools

import torch

from ...errors import QfxError
from ...formats.importing import CanonicalWeight, assemble_weight, view_as_bytes
from ...formats.reference import pack_nibbles, unpack_nibbles
from ...formats.spec import ceil_div
from . import base, config_fields
from .base import Checkpoint, Config, PrefixedTensors, Shape, ThirdPartyWeight, ThirdPartyWeights

_REQUIRED_SUFFIXES = ("qweight", "qzeros", "scales")
_GPTQ_BITS = (4, 8)
_AUTO_ROUND_FORMATS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}


def find_gptq_weights(checkpoint: Checkpoint, config: Config) -> ThirdPartyWeights:
    version = "marlin" if config.get("is_marlin_format") else _get_layout_name(config, "gptq")
    if version not in ("gptq", "gptq_v2"):
        raise base.create_unsupported_error(f"GPTQ's checkpoint_format {version!r:.80}", "gptq and gptq_v2")
    if config.get("bits") not in _GPTQ_BITS:
        raise base.create_unsupported_error(f"GPTQ with {config.get('bits')!r:.20} bits", "4 and 8 bits")
    _check_code_types(config)
    reader = functools.partial(_read_gptq_weight, config=config, is_v1=version == "gptq")
    return {
        f"{tensors.prefix}weight": ThirdPartyWeight(tensors, tensors.get_keys(_REQUIRED_SUFFIXES, ["g_idx"]), reader)
        for tensors in base.find_by_suffix(checkpoint, "qweight", "qzeros")
    }


def _get_layout_name(config: Config, default: str) -> str:
    """Returns the layout, for which libraries use three field names. They disagree on which has priority."""
    values = {field: config[field] for field in ("checkpoint_format", "format", "version") if config.get(field)}
    names = {str(getattr(value, "value", value)).lower() for value in values.values()}
    if len(names) > 1:
        raise QfxError(f"quantization_config names several layouts: {values!r:.200}")
    return names.pop() if names else default


def _check_code_types(config: Config) -> None:
    if config.get("pack_dtype", "int32") != "int32":
        raise base.create_unsupported_error(f"pack_dtype {config['pack_dtype']!r:.80}", "int32")
    config_fields.check_integer_data_type(config)


def _read_gptq_weight(tensors: PrefixedTensors, shape: Shape, config: Config, is_v1: bool) -> CanonicalWeight:
    row_count, column_count = shape
    # A layer's bit width may differ from the config's, which only breaks ties.
    bits_by_shape = {(count_words(column_count, bits), row_count): bits for bits in (*_GPTQ_BITS, int(config["bits"]))}
    words = tensors.read("qweight", [torch.int32], *bits_by_shape)
    bits = bits_by_shape[len(words), row_count]
    scales, zero_words, group_size = _read_group_parameters(tensors, shape, bits, config.get("group_size"))
    if is_v1:  # v1 stores zero_point - 1, subtracted from whole words, so a zero point of 0 borrows from the next
        zero_words = zero_words + (0x11111111 if bits == 4 else 0x01010101)
    zero_points = unpack_codes(zero_words, bits)[:, :row_count].T
    if config.get("sym") and bool((zero_points == 2 ** (bits - 1) + (1 if is_v1 else -1)).all()):
        stored, declared = ("gptq_v2", "gptq") if is_v1 else ("gptq", "gptq_v2")
        problem = f"holds the symmetric zero points of {stored}, but the config's checkpoint_format is {declared}"
        raise tensors.create_error("qzeros", problem)
    if config.get("desc_act") and group_size < column_count and not config.get("static_groups"):
        tensors.require_key("g_idx")
    order = read_column_order(tensors, "g_idx", column_count, group_size)
    is_symmetric = bits == 8 and config.get("sym", True) and bool((zero_points == 128).all())
    codes = view_as_bytes(words.T)
    return assemble_unsigned(bits, shape, codes, scales, (1, group_size), None if is_symmetric else zero_points, order)


def find_awq_weights(checkpoint: Checkpoint, config: Config) -> ThirdPartyWeights:
    version = _get_layout_name(config, "gemm")
    if version != "gemm" or config.get("backend") == "llm-awq":
        raise base.create_unsupported_error(f"AWQ's {'llm-awq' if version == 'gemm' else version!r:.80} layout", "gemm")
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        raise base.create_unsupported_error(f"AWQ with {bits!r:.20} bits", "4 bits")
    _check_code_types(config)
    for tensors in base.find_by_suffix(checkpoint, "scales"):
        if "qweight" not in tensors and "qzeros" not in tensors:
            raise base.create_unsupported_error(f"AWQ's activation scale {tensors.prefix}scales", "only weight scales")
    reader = functools.partial(_read_awq_weight, config_group_size=config.get("group_size", config.get("q_group_size")))
    return {
        f"{tensors.prefix}weight": ThirdPartyWeight(tensors, tensors.get_keys(_REQUIRED_SUFFIXES), reader)
        for tensors in base.find_by_suffix(checkpoint, "qweight", "qzeros")
    }


def _read_awq_weight(tensors: PrefixedTensors, shape: Shape, config_group_size: object) -> CanonicalWeight:
    row_count, column_count = shape

    def unpack_outputs(words: torch.Tensor) -> torch.Tensor:
        """Converts [X, N / 8] to [N, X]. A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7."""
        return unpack_codes(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1)[:, :row_count].T

    words = tensors.read("qweight", [torch.int32], (column_count, count_words(row_count, 4)))
    scales, zero_words, group_size = _read_group_parameters(tensors, shape, 4, config_group_size)
    codes = pack_nibbles(unpack_outputs(words))
    return assemble_unsigned(4, shape, codes, scales, (1, group_size), unpack_outputs(zero_words))


def find_auto_round_weights(checkpoint: Checkpoint, config: Config) -> ThirdPartyWeights:
    if (packing_format := str(config.get("packing_format"))) not in _AUTO_ROUND_FORMATS:
        variant = f"AutoRound's packing_format {packing_format!r:.80}"
        raise base.create_unsupported_error(variant, ", ".join(_AUTO_ROUND_FORMATS))
    if _AUTO_ROUND_FORMATS[packing_format] == "awq":
        return find_awq_weights(checkpoint, config)
    layout_fields = {"checkpoint_format": _AUTO_ROUND_FORMATS[packing_format], "format": None, "version": None}
    return find_gptq_weights(checkpoint, {**config, **layout_fields})


def _read_group_parameters(
    tensors: PrefixedTensors, shape: Shape, bits: int, config_group_size: object
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Returns `scales` as [N, K / G], the packed `qzeros`, and G, which may differ from `config_group_size`."""
    row_count, column_count = shape
    scales, zero_words = tensors.read_scales("scales"), tensors.read("qzeros", [torch.int32])
    group_count = len(scales) if scales.ndim else 1
    tensors.check_shape("scales", scales, (group_count, row_count))
    group_size = column_count // max(group_count, 1)
    if (
        base.is_valid_size(config_group_size)
        and ceil_div(column_count, config_group_size) == group_count
        and ("g_idx" in tensors or base.is_valid_tiling(column_count, config_group_size))
    ):
        group_size = config_group_size
    elif group_size * group_count != column_count or (group_count > 1 and group_size.bit_count() > 1):
        problem = f"has {group_count} groups for {column_count} inputs, but group_size is {config_group_size!r:.20}"
        raise tensors.create_error("scales", problem)
    if zero_words.shape != (expected := (group_count, count_words(row_count, bits))):
        others = f"{tensors.prefix}qweight and {tensors.prefix}scales"
        raise tensors.create_error("qzeros", f"has shape {tuple(zero_words.shape)}, but {others} need {expected}")
    return scales.T, zero_words, group_size


def unpack_codes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Converts int32 [..., W] to uint8 [..., W * 32 / bits], low bits first."""
    return unpack_nibbles(view_as_bytes(words)) if bits == 4 else view_as_bytes(words)


def count_words(code_count: int, bits: int) -> int:
    return ceil_div(code_count * bits, 32)


def read_column_order(tensors: PrefixedTensors, suffix: str, column_count: int, group_size: int) -> torch.Tensor | None:
    """Returns the permutation that sorts columns by the group indices in `suffix`, or None if they are sorted."""
    if suffix not in tensors:
        return None
    group_indices = tensors.read(suffix, (torch.int32, torch.int64), (column_count,)).long()
    if (group_indices == -1).all():  # compressed-tensors' initial value
        return None
    expected = torch.arange(column_count, device=group_indices.device) // group_size
    sorted_indices, order = group_indices.sort(stable=True)
    if not torch.equal(sorted_indices, expected):
        raise tensors.create_error(suffix, f"does not assign {group_size} inputs to each group")
    return None if torch.equal(group_indices, expected) else order


def assemble_unsigned(
    bits: int,
    shape: Shape,
    codes: torch.Tensor,
    scales: torch.Tensor,
    block_shape: Shape,
    zero_points: torch.Tensor | None,
    column_order: torch.Tensor | None = None,
) -> CanonicalWeight:
    """Returns the weight `(code - zero_point) * scale` from each row's bytes. The default zero point is 2^(bits-1)."""
    codes = codes[:, : ceil_div(shape[1] * bits, 8)]
    if column_order is not None:
        codes = pack_nibbles(unpack_nibbles(codes)[:, column_order]) if bits == 4 else codes[:, column_order]
    if bits == 4:
        zero_points = torch.full_like(scales, 8) if zero_points is None else zero_points
        return assemble_weight("int4z", shape, codes, scales, block_shape, zero_points, column_order)
    if zero_points is None:
        return assemble_weight("int8", shape, codes ^ 128, scales, block_shape, None, column_order)
    return assemble_weight("int8z", shape, codes ^ 128, scales, block_shape, zero_points.int() - 128, column_order)
