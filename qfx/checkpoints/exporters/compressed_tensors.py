"""`qfx.export_compressed_tensors`: writes integer weights in compressed-tensors' `pack-quantized` format."""

import functools
import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...algorithms import quantize_matrix
from ...errors import QfxError, warn
from ...formats import WeightSpec
from ...formats.importing import CanonicalWeight
from ...formats.reference import pack_words
from ...formats.spec import MIN_FUSED_GROUP_SIZE, ceil_div
from ...interop.accelerate import find_offloaded_weights
from ...interop.transformers import convert_to_checkpoint_layout, get_expert_input_axis, is_transformers_model
from ...interop.vllm import find_experts_name, get_merge_key
from ...kernels.layout import CanonicalLayout
from ...tensor import QuantizedTensor
from ...tensor.in_place import get_axis_order
from ..importers.integer import count_words
from ..key_mapping import trace_rows
from ..replacement import EXPORT_METADATA, replace_checkpoint
from ..save import check_no_third_party_codes, detach_for_saving, has_adapters, write_pretrained
from ..state_dict import StateDictEntry, Tensors, get_state_dict_entries
from .compressed_tensors_config import Scheme, WeightDescription, create_config

_EXACT_FORMATS = ("int8", "int4s", "int4z", "int8z")


def export_model(model: Any, directory: Path, requantize: str | None) -> None:
    if requantize not in (None, "int4s", "int4z"):
        raise QfxError(f"unknown requantize: {requantize!r}; choose from int4s, int4z, or None")
    if not is_transformers_model(model) or has_adapters(model):
        raise QfxError(f"only a transformers model with no adapters can be exported, not this {type(model).__name__}")
    if find_offloaded_weights(model):
        raise QfxError("the model is offloaded; export it before offloading it")
    check_no_third_party_codes(model)
    entries: dict[int, tuple[str, StateDictEntry]] = {}
    for name, entry in get_state_dict_entries(model).items():
        if entry.is_persistent:
            entries.setdefault(id(entry.tensor), (name, entry))  # a tied tensor is written once
    exporter = _Exporter(model, requantize, _choose_group_sizes(dict(entries.values())))
    with torch.no_grad():
        for name, entry in entries.values():
            exporter.add_tensor(name, entry)
    if not exporter.packed_tensors:
        raise QfxError("the model has no linear to export; quantize it to int8, int4s or int4z first")
    plain_tensors = convert_to_checkpoint_layout(model, exporter.plain_tensors)
    tensors = {key: tensor.contiguous() for key, tensor in (exporter.packed_tensors | plain_tensors).items()}
    float_weights = [
        WeightDescription(key, tensor.shape[-1], None)
        for key, tensor in (*model.state_dict().items(), *plain_tensors.items())
        if _is_linear_weight(key, tensor) and key not in exporter.packed_weights
    ]
    config = create_config([*exporter.packed_weights.values(), *float_weights])
    with replace_checkpoint(model, directory) as staging:
        write_pretrained(model, staging, tensors, dict(EXPORT_METADATA), config, {})
    exporter.warn_about_changes()


def _is_linear_weight(key: str, tensor: torch.Tensor) -> bool:
    """Returns whether a server may treat `tensor` as a linear's weight. That includes routers and stacked experts."""
    if tensor.ndim == 2 and key.endswith(".weight"):
        return True
    return tensor.ndim >= 2 and find_experts_name(key) is not None and not key.endswith("bias")


class _Exporter:
    def __init__(self, model: Any, requantize: str | None, group_sizes: Mapping[str, int | None]) -> None:
        self.model, self.requantize, self.group_sizes = model, requantize, group_sizes
        self.plain_tensors: Tensors = {}  # by the model's names
        self.packed_tensors: Tensors = {}  # by the checkpoint's keys
        self.packed_weights: dict[str, WeightDescription] = {}  # under both kinds of name
        self._dequantized_names: list[str] = []
        self._requantization_errors: dict[str, float] = {}

    def add_tensor(self, name: str, entry: StateDictEntry) -> None:
        weight = detach_for_saving(name, entry.tensor)
        if not isinstance(weight, QuantizedTensor):
            self.plain_tensors[name] = weight.to("cpu", copy=weight.untyped_storage().nbytes() != weight.nbytes)
        elif any(ref.usage and ref.usage.is_embedding_or_head for ref in entry.refs):
            self.plain_tensors[name] = weight.dequantize().cpu()
        elif _can_pack(weight, self.group_sizes[name]) and (linears := self._find_linears(name, entry, weight)):
            matrix = self._get_exportable_matrix(name, weight)
            scheme = _get_scheme(matrix, self.group_sizes[name])
            for key in (name, *(f"{module_name}.weight" for module_name in linears)):
                self.packed_weights[key] = WeightDescription(key, weight.shape[-1], scheme)
            for module_name, row_indices in linears.items():
                self.packed_tensors |= _pack_linear(module_name, scheme, matrix, row_indices, weight.dtype)
        else:
            self._dequantized_names.append(name)
            self.plain_tensors[name] = weight.dequantize().cpu()

    def warn_about_changes(self) -> None:
        if names := self._dequantized_names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            warn(
                f"qfx exported {names[0]}{others} in float, with the same values: compressed-tensors packs "
                "only an nn.Linear or an expert that has whole groups, and no column scales or activation order"
            )
        if errors := self._requantization_errors:
            worst = max(errors, key=errors.__getitem__)
            warn(
                f"qfx rounded {len(errors)} int4 weights again, with a relative error of up to {errors[worst]:.1%} "
                f"({worst}); quantize the float model to {self.requantize!r} instead"
            )

    def _find_linears(self, name: str, entry: StateDictEntry, weight: QuantizedTensor) -> Tensors:
        """Returns the row indices of each linear that transformers stores `weight` as, by module name, or else {}."""
        modules = {id(ref.module): ref.module for ref in entry.refs}
        if len(modules) != 1 or get_axis_order(weight) != tuple(range(weight.ndim)):
            return {}
        (module,) = modules.values()
        if not (isinstance(module, nn.Linear) or get_expert_input_axis(module)):
            return {}
        try:
            traced = trace_rows(functools.partial(convert_to_checkpoint_layout, self.model), [name], weight.shape[:-1])
        except (RuntimeError, ValueError, LookupError):  # the converter needs real columns, or other tensors
            return {}
        if traced is None or not all(key.endswith(".weight") and rows.ndim == 1 for key, rows in traced.items()):
            return {}
        return {key.removesuffix(".weight"): rows for key, rows in traced.items()}

    def _get_exportable_matrix(self, name: str, weight: QuantizedTensor) -> CanonicalWeight:
        """Returns `weight` in one of `_EXACT_FORMATS`. int4 has float offsets, and must be requantized."""
        spec = weight.packing.spec
        if weight.format in _EXACT_FORMATS:
            return spec, weight.unpack_canonical()
        if weight.format != "int4":
            raise QfxError(f"{name} is {weight.format}, but only {', '.join(_EXACT_FORMATS)} and int4 can be exported")
        if self.requantize is None:
            raise QfxError(
                f"{name} is int4, whose float offsets compressed-tensors cannot store. Quantize the float model to "
                "'int4s' or 'int4z', which export exactly, or pass one of them as requantize= to round a second time"
            )
        values = weight.float().dequantize().view(spec.shape)
        spec = WeightSpec.create(self.requantize, spec.shape, spec.group_size)
        inner_tensors = quantize_matrix(spec, values, torch.ones_like(values[0]))
        error = CanonicalLayout().decode_matrix(spec, inner_tensors, range(spec.row_count), torch.float32).sub_(values)
        self._requantization_errors[name] = float((error.norm() / values.norm()).nan_to_num())
        return spec, inner_tensors


def _choose_group_sizes(entries: Mapping[str, StateDictEntry]) -> dict[str, int | None]:
    """Returns each quantized weight's exported group size, or None for one scale per row.

    It must divide K, so groups may be subdivided, and repeat their scales. Merged weights are subdivided alike.
    """
    specs = {name: e.tensor.packing.spec for name, e in entries.items() if isinstance(e.tensor, QuantizedTensor)}
    keys = {name: (get_merge_key(name, spec.column_count), spec.group_size) for name, spec in specs.items()}
    sizes: dict[Hashable, int] = {}
    for name, spec in specs.items():
        sizes[keys[name]] = math.gcd(sizes.get(keys[name], spec.group_size), spec.column_count)
    return {name: None if spec.has_row_scales else sizes[keys[name]] for name, spec in specs.items()}


def _can_pack(weight: QuantizedTensor, group_size: int | None) -> bool:
    spec = weight.packing.spec
    is_whole_matrix = weight.shape[-1:] == (spec.column_count,) and weight.numel() == math.prod(spec.shape)
    has_whole_groups = (group_size or math.inf) >= MIN_FUSED_GROUP_SIZE and not spec.leading_padding
    return is_whole_matrix and has_whole_groups and not spec.has_input_transform


def _get_scheme(matrix: CanonicalWeight, group_size: int | None) -> Scheme:
    """Treats constant midpoint zero points, which a symmetric checkpoint is imported with, as symmetric."""
    spec, inner_tensors = matrix
    midpoint = 0 if spec.format.is_signed else 2 ** (spec.format.bits - 1)
    offsets, group_count = inner_tensors.get("offsets"), ceil_div(spec.column_count, spec.group_size)
    is_symmetric = offsets is None or bool((offsets[: spec.row_count, :group_count] == -midpoint).all())
    return Scheme(spec.format.bits, group_size, is_symmetric)


def _pack_linear(
    module_name: str, scheme: Scheme, matrix: CanonicalWeight, row_indices: torch.Tensor, dtype: torch.dtype
) -> Tensors:
    """Returns the checkpoint tensors, with unsigned codes, of the linear whose weight is `matrix[row_indices]`."""
    spec, inner_tensors = matrix
    selected = {name: tensor[row_indices.to(tensor.device)].cpu() for name, tensor in inner_tensors.items()}
    groups = torch.arange(0, spec.column_count, scheme.group_size or spec.column_count, device="cpu") // spec.group_size
    sign_bit = 2 ** (scheme.bits - 1) if spec.format.is_signed else 0
    codes = (selected["codes"].view(torch.uint8) ^ sign_bit).view(torch.int32)
    scales = selected["scales"] * selected["units"] if "units" in selected else selected["scales"]
    tensors = {
        "weight_packed": codes[:, : count_words(spec.column_count, scheme.bits)],
        # A loader dequantizes in the scales' dtype, so that must be at least as wide as the weight's `dtype`.
        "weight_scale": scales[:, groups].to(torch.promote_types(scales.dtype, dtype)),
        "weight_shape": torch.tensor([len(row_indices), spec.column_count], device="cpu"),
    }
    if not scheme.is_symmetric:  # zero points are packed along N
        zero_points = sign_bit - selected["offsets"][:, groups].T.int()
        zero_points = F.pad(zero_points, (0, -len(row_indices) % spec.format.codes_per_word))
        tensors["weight_zero_point"] = pack_words(spec.format, zero_points.flatten()).view(len(groups), -1).T
    return {f"{module_name}.{suffix}": tensor.contiguous() for suffix, tensor in tensors.items()}
