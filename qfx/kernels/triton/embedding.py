"""An eager embedding lookup in one launch. The generic path in ATen ops takes about thirty."""

import functools
from dataclasses import replace
from typing import Any

import torch

from ...formats import InnerTensors, WeightSpec
from ...formats.spec import ceil_div
from .autotune import create_random_weight
from .config import GemmConfig
from .decoding import Float32Decoder, WeightReader
from .layout import STRIP_ROWS, TritonLayout
from .runtime import define_kernel, get_launch_context, indent_lines
from .verification import Trial, select_candidate

# A block decodes the whole strip that holds its row, so longer inputs use the ATen ops.
MAX_INDEX_COUNT = 256
_CONFIG = GemmConfig(block_m=1, block_n=STRIP_ROWS, block_k=256)
# Without fused multiply-adds the values equal the reference exactly. `debug` keeps the assertion on the index.
_COMPILE_OPTIONS = {"enable_fp_fusion": False, "debug": True, "sanitize_overflow": False}


def has_embedding_kernel(spec: WeightSpec) -> bool:
    return not spec.leading_padding and not spec.column_order_count and spec.scale_type != "int8"


def launch_embedding(
    indices: torch.Tensor, tensors: InnerTensors, spec: WeightSpec, dtype: torch.dtype
) -> torch.Tensor:
    """Returns the weight's rows for the vector `indices`, or raises `NoValidKernelError`."""
    create_trial = functools.partial(_create_trial, spec, dtype, indices.device)
    description = f"a {dtype} {spec.format_name} embedding with {spec.column_count} columns"
    select_candidate(description, (_emit_body(spec, dtype),), create_trial, indices.device, dtype)
    return _launch_kernel(indices, tensors, spec, dtype)


def _launch_kernel(indices: torch.Tensor, tensors: InnerTensors, spec: WeightSpec, dtype: torch.dtype) -> torch.Tensor:
    output = indices.new_empty((len(indices), spec.column_count), dtype=dtype)
    kernel = _build_kernel(spec.inner_tensor_names, _emit_body(spec, dtype))
    grid = len(indices), ceil_div(spec.column_count, _CONFIG.block_k)
    with get_launch_context(indices.device):
        kernel[grid](indices.long().contiguous(), *tensors.values(), output, spec.row_count, **_COMPILE_OPTIONS)
    return output


def _create_trial(spec: WeightSpec, dtype: torch.dtype, device: torch.device) -> Trial[str]:
    spec, generator = replace(spec, shape=(2 * STRIP_ROWS, spec.column_count)), torch.Generator(device).manual_seed(0)
    tensors, indices = create_random_weight(spec, generator), torch.tensor([0, 9, 31], device=device)
    for name in spec.inner_tensor_names[len(tensors) :]:  # the column scale and offset
        tensors[name] = torch.rand(spec.column_count, device=device, generator=generator) / spec.column_count**0.5
    expected = TritonLayout().decode_rows(spec, tensors, indices, torch.float64)
    return Trial(expected, lambda _: _launch_kernel(indices, tensors, spec, dtype))


@functools.cache
def _build_kernel(tensor_names: tuple[str, ...], body: str) -> Any:
    parameters = ["INDICES", *(f"{name.upper()}0" for name in tensor_names), "Y", "ROW_COUNT"]
    return define_kernel("qfx_embedding", parameters, body, ["ROW_COUNT"])


@functools.cache
def _emit_body(spec: WeightSpec, dtype: torch.dtype) -> str:
    block_k, limits = _CONFIG.block_k, torch.finfo(dtype)
    k_end = ceil_div(spec.column_count, block_k) * block_k
    reader = WeightReader(spec, Float32Decoder(spec.format, torch.float32), _CONFIG, 0, k_end)
    lines = [
        "index = tl.load(INDICES + tl.program_id(0))",
        'tl.device_assert((index >= 0) & (index < ROW_COUNT), "index out of range in an embedding")',
        f"first_strip = tl.minimum(tl.maximum(index, 0), ROW_COUNT - 1) // {STRIP_ROWS}",
        "last_strip = first_strip",
        f"rows = first_strip * {STRIP_ROWS} + tl.arange(0, {STRIP_ROWS})",
        f"k_start = tl.program_id(1) * {block_k}",
        "step: tl.constexpr = 0",
        f"columns = (k_start + tl.arange(0, {block_k}))[None, :]",
        f"column_mask = columns < {spec.column_count}",
        *reader.emit_pointers(),
        *reader.emit_weights(),
    ]
    if row_scales := reader.emit_row_scales():
        lines.append(f"weights *= {row_scales}[:, None]")
    if spec.has_column_affine:
        scale, offset = (f"tl.load(COLUMN_{name}0 + columns, column_mask, 0.0)" for name in ("SCALE", "OFFSET"))
        lines.append(f"weights = weights * {scale} + {offset}")
        if dtype == torch.float16:
            lines.append(f"weights = tl.minimum(tl.maximum(weights, {limits.min}), {limits.max})")
    address = f"Y + (tl.program_id(0) + rows - index)[:, None] * {spec.column_count} + columns"
    return indent_lines([*lines, f"tl.store({address}, weights, (rows == index)[:, None] & column_mask)"])
