"""Launches C++ kernels from eager code: the GEMM and the embedding lookup. One build of each serves every shape."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...formats import ROW_ALIGNMENT, Format, SourceExpression
from .. import build
from ..packed_spec import GroupedGemmOffsets, PackedWeightSpec, RowSelection, get_launch_arguments
from . import interface
from .gemm import generate_gemm_library
from .interface import CPP_TYPES, SIZE_NAMES

_GROUP_PARAMETERS = {"group_offsets": "const int64_t*", "first_rows": "const int64_t*", "group_count": "int64_t"}
_EMBEDDING_TENSOR_NAMES = ("codes", "scales", "column_scale", "column_offset")


class _RecordingState(threading.local):
    recorder: Any = None  # the CPU graph that is being captured on this thread


recording_state = _RecordingState()


def call_kernel(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `kernel`, and reports the call to this thread's recorder, if there is one.

    Generated kernels bypass the dispatcher, so every call of one must use this function. `kernel` must read only
    `arguments`, and either write to them or return a sequence of results.
    """
    results = kernel(*arguments)
    if recording_state.recorder is not None:
        recording_state.recorder.add_kernel_call(kernel, arguments, results)
    return results


def launch_cpp_gemm(
    x: torch.Tensor,
    inner_tensors: Sequence[torch.Tensor],
    packed_spec: PackedWeightSpec,
    rows: RowSelection,
    out: torch.Tensor,
) -> None:
    """Writes `x @ weight[rows].T` to `out`. `x` [..., K] and `out` [..., N] must be contiguous."""
    spec, k = packed_spec.spec, packed_spec.spec.column_count
    sizes = (*interface.get_gemm_sizes(spec, x.numel() // k, k), spec.row_count, len(rows))
    torch.get_num_threads()  # initializes OpenMP's thread count on a new thread
    kernel = _load_gemm_kernel(packed_spec.key, x.dtype, isinstance(rows, GroupedGemmOffsets))
    call_kernel(kernel, x, *inner_tensors, out, *sizes, *get_launch_arguments(rows))


def load_gemm_library(key: str) -> int:
    """Loads the GEMM library for a `PackedWeightSpec.key`, and returns its address. Compiled graphs call this too."""
    library = generate_gemm_library(PackedWeightSpec.from_key(key))
    return ctypes.cast(build.load_shared_library(library.source)[library.name], ctypes.c_void_p).value or 0


@functools.cache
def _load_gemm_kernel(key: str, dtype: torch.dtype, is_grouped: bool) -> Callable[..., None]:
    tensor_count = len(PackedWeightSpec.from_key(key).spec.kernel_tensor_names)
    return functools.partial(_load_call_site(tensor_count, dtype, is_grouped), load_gemm_library(key))


@functools.cache
def _load_call_site(tensor_count: int, dtype: torch.dtype, is_grouped: bool) -> Callable[..., None]:
    tensor_names = [f"tensor{index}" for index in range(tensor_count)]
    parameters = {
        "library": "int64_t",
        "x": f"const {CPP_TYPES[dtype]}*",
        **dict.fromkeys(tensor_names, "const char*"),
        "y": f"{CPP_TYPES[dtype]}*",
        **dict.fromkeys((*SIZE_NAMES, "row_count", "n"), "int64_t"),
        **(_GROUP_PARAMETERS if is_grouped else {"first_row": "int64_t"}),
    }
    weight_slice = interface.generate_weight_slice(tensor_names, "row_count", 0 if is_grouped else "first_row", "n")
    epilogue, groups = interface.generate_store_epilogue("y", "n"), list(_GROUP_PARAMETERS) if is_grouped else []
    body = interface.generate_gemm_call("library", "x", dtype, SIZE_NAMES, [weight_slice], epilogue, groups)
    return _load_kernel(interface.CALL_SITE_HEADER, parameters, body)


def has_cpp_embedding_kernel(packed_spec: PackedWeightSpec, dtype: torch.dtype) -> bool:
    """Returns True for the default storage of embeddings: integer levels, per-row scales, an optional column affine.

    Other storage is decoded by about 30 ATen ops, which take 5% of a small model's time per token.
    """
    spec, names = packed_spec.spec, _EMBEDDING_TENSOR_NAMES
    is_supported = spec.inner_tensor_names in (names, names[:2]) and not spec.format.codebook and spec.has_row_scales
    return packed_spec.kernel_backend == "cpp" and packed_spec.has_kernel(dtype) and is_supported


def launch_cpp_embedding(
    indices: torch.Tensor, inner_tensors: Sequence[torch.Tensor], packed_spec: PackedWeightSpec, dtype: torch.dtype
) -> torch.Tensor:
    """Returns `weight[indices]` for int64 `indices`. Raises `IndexError` if one is out of range."""
    spec = packed_spec.spec
    out = indices.new_empty((*indices.shape, spec.column_count), dtype=dtype)
    sizes = indices.numel(), spec.row_count, spec.column_count, spec.padded_column_count // spec.format.codes_per_word
    torch.get_num_threads()  # initializes OpenMP's thread count on a new thread
    kernel = _load_embedding_kernel(spec.format, spec.has_column_affine, dtype)
    try:
        call_kernel(kernel, indices.contiguous(), *inner_tensors, out, *sizes)
    except RuntimeError as error:
        raise IndexError(str(error)) from None
    return out


@functools.cache
def _load_embedding_kernel(format: Format, has_column_affine: bool, dtype: torch.dtype) -> Callable[..., None]:
    parameters = {
        "indices": "const int64_t*",
        "codes": "const int32_t*",
        **dict.fromkeys(_EMBEDDING_TENSOR_NAMES[1 : 4 if has_column_affine else 2], "const float*"),
        "out": f"{CPP_TYPES[dtype]}*",
        **dict.fromkeys(("index_count", "row_count", "k", "words_per_row"), "int64_t"),
    }
    value, max_value = format.dequantize(SourceExpression("float(level)"), "scales[row]", None), torch.finfo(dtype).max
    if has_column_affine:
        value = value * "column_scale[column]" + "column_offset[column]"
        value = f"std::clamp({value}, {-max_value}f, {max_value}f)" if dtype == torch.float16 else value
    levels = (format.extract_code(SourceExpression("word"), position) for position in range(format.codes_per_word))
    body = f"""  for (int64_t i = 0; i < index_count; i++)
    if (indices[i] < 0 || indices[i] >= row_count)
      throw std::runtime_error("index out of range: " + std::to_string(indices[i]) + ", in an embedding of " +
                               std::to_string(row_count) + " rows");
  #pragma omp parallel for if (index_count * k > 1 << 14)
  for (int64_t i = 0; i < index_count; i++) {{
    const int64_t row = indices[i];
    const int32_t* words = codes + row / {ROW_ALIGNMENT} * words_per_row * {ROW_ALIGNMENT} + row % {ROW_ALIGNMENT};
    for (int64_t column = 0; column < k;) {{
      const int32_t word = words[column / {format.codes_per_word} * {ROW_ALIGNMENT}];
      for (const int32_t level : {{{", ".join(levels)}}})
        if (column < k) out[i * k + column] = {value}, column++;
    }}
  }}"""
    return _load_kernel("#include <torch/csrc/inductor/cpp_prefix.h>\n#include <string>", parameters, body)


def _load_kernel(header: str, parameters: dict[str, str], body: str) -> Callable[..., None]:
    """Builds a function with this `body`. `parameters` maps each parameter's name to its C++ type."""
    signature = ", ".join(f"{cpp_type} {name}" for name, cpp_type in parameters.items())
    source = f'{header}\nextern "C" void kernel({signature}) {{\n{body}\n}}\n'
    return build.load_cpp_kernel(list(parameters.values()), source)
