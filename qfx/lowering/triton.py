"""Instantiates the Triton kernels as `TritonTemplate`s. Inductor writes the epilogue at `store_output`.

`x` is a realized matrix whose rows are the flattened `batch_shape`, and `weights` holds realized buffers.
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch._inductor import config as inductor_config
from torch._inductor import ir
from torch._inductor.lowering import lowerings
from torch._inductor.select_algorithm import SymbolicGridFn, TritonTemplate
from torch._inductor.virtualized import V

from ..kernels.packed_spec import GroupedGemmOffsets, PackedWeightSpec, WeightOperands, get_group_tensors
from ..kernels.triton import autotune, gemm, w8a8
from ..kernels.triton.config import (
    MAX_SPLIT_K_ROWS,
    GemmConfig,
    GemmProblem,
    RmsNorm,
    WeightSlice,
    is_tf32_enabled,
    list_candidates,
)
from ..kernels.triton.layout import STRIP_ROWS
from ..kernels.triton.runtime import get_gpu, indent_lines
from ..passes.decode_attention import is_read_only_by_attention
from .regimes import record_regime

aten = torch.ops.aten

_templates: dict[str, TritonTemplate] = {}


def lower_triton_linear(
    x: Any,
    weights: WeightOperands,
    batch_shape: Sequence[Any],
    is_gated: bool = False,
    norm: RmsNorm | None = None,
    gamma: Any = None,
) -> list[Any]:
    """Returns one output per weight, or the single output `silu(gate) * up` if `is_gated` and the kernel can apply it.

    `norm` is applied to x with the weight `gamma`. Raises `NoValidKernelError` if no kernel passes verification.
    """
    rows, m, dtype, device = weights[0][2], x.get_size()[0], x.get_dtype(), x.get_device()
    guard = V.graph.sizevars.guard_or_false
    if len(weights) > 1 and guard(m > MAX_SPLIT_K_ROWS):
        # Launch overhead is negligible at this size, and a separate GEMM can fuse its own epilogue.
        return [output for weight in weights for output in lower_triton_linear(x, [weight], batch_shape)]
    is_grouped, uses_tf32 = isinstance(rows, GroupedGemmOffsets), is_tf32_enabled(dtype, device)
    problem = GemmProblem(_get_weight_slices(weights), dtype, get_gpu(device), is_grouped, is_gated, uses_tf32, norm)
    inputs = {"X": x} | _name_weight_buffers(problem, weights, gamma)
    m_per_group = m / rows.group_offsets.get_size()[0] if isinstance(rows, GroupedGemmOffsets) else m
    candidates = list_candidates(problem, m_per_group, guard, all(map(_is_aligned, inputs.values())))
    if (config := autotune.select_gemm_config(problem, candidates, device)) is None:
        return [_lower_dequantized_matmul(problem, inputs, batch_shape)]
    if (inductor_config.max_autotune or inductor_config.max_autotune_gemm) and device.type == "cuda" and not is_grouped:
        config = autotune.tune_gemm_config(problem, config, V.graph.sizevars.optimization_hint(m), device)
    if config.split_k > 1:  # the gate is not linear, so it cannot be applied to partial sums
        problem = replace(problem, is_gated=False)
    inputs |= zip(("GROUP_OFFSETS", "FIRST_ROWS"), get_group_tensors(rows), strict=False)
    return _split_output(_lower_fused_matmul(problem, config, inputs, batch_shape), problem)


def _lower_fused_matmul(problem: GemmProblem, config: GemmConfig, inputs: dict[str, Any], batch_shape: Any) -> Any:
    body, options = gemm.emit_gemm_body(problem, config), problem.gpu.launch_options
    output = _create_gemm_node(problem, config, inputs, body, batch_shape, options)
    regime = f"tiles of {config.block_m} x {config.block_n}" + (", K split between warps" if config.is_gemv else "")
    record_regime(output, f"{regime}, K split between {config.split_k} blocks" if config.split_k > 1 else regime)
    if config.split_k == 1:
        return output
    # Pointwise adds, unlike a reduction, fuse into whichever kernel reads the result.
    total = functools.reduce(lowerings[aten.add.Tensor], lowerings[aten.unbind.int](output, 0))
    rounded = lowerings[torch.ops.prims.convert_element_type.default](total, problem.dtype)
    return lowerings[aten.view.default](rounded, [*batch_shape, problem.n])


def _lower_dequantized_matmul(problem: GemmProblem, inputs: dict[str, Any], batch_shape: Sequence[Any]) -> Any:
    x, config = inputs["X"], gemm.DEQUANTIZE_CONFIG
    body = gemm.emit_dequantize_body(problem) + _emit_store(("out_n", "out_k"), config.block_n, config.block_k)
    layout = ir.FixedLayout(x.get_device(), problem.dtype, [problem.n, problem.spec.column_count])
    weight = _create_weight_node(problem, inputs, body, layout)
    record_regime(weight, "dequantized for torch.mm")
    output = lowerings[aten.mm.default](ir.TensorBox(x), lowerings[aten.permute.default](weight, [1, 0]))
    return lowerings[aten.view.default](output, [*batch_shape, problem.n])


def lower_triton_w8a8(
    x: Any,
    weights: WeightOperands,
    batch_shape: Sequence[Any],
    x_scales: Any,
    dtype: torch.dtype,
    config: GemmConfig,
    is_gated: bool,
) -> list[Any]:
    """Returns outputs as `lower_triton_linear` does, for x in 8-bit codes. The FX pass has verified `config`."""
    problem = GemmProblem(_get_weight_slices(weights), dtype, get_gpu(x.get_device()), is_gated=is_gated)
    inputs = {"X": x, "X_SCALES": x_scales} | _name_weight_buffers(problem, weights)
    output = _create_gemm_node(problem, config, inputs, w8a8.emit_w8a8_gemm_body(problem, config), batch_shape, {})
    record_regime(output, f"{problem.spec.format_name} tensor cores, tiles of {config.block_m} x {config.block_n}")
    return _split_output(output, problem)


def lower_triton_requantize(packed_spec: PackedWeightSpec, dtype: torch.dtype, buffers: Sequence[Any]) -> Any:
    """Returns the weight's codes in the activations' format. `buffers` are x, the inner tensors and the row scales."""
    target, config = w8a8.get_operand_spec(packed_spec.spec, packed_spec.activations), gemm.DEQUANTIZE_CONFIG
    device, shape = buffers[0].get_device(), [target.padded_row_count // STRIP_ROWS, target.padded_column_count * 4]
    problem = GemmProblem((WeightSlice(packed_spec.spec, target.padded_row_count, 0),), dtype, get_gpu(device))
    inputs = dict(zip(["X", *problem.weight_parameters, "SCALES1"], buffers, strict=True))
    store = _emit_store(("out_strip", "out_word"), config.block_n // STRIP_ROWS, config.block_k * 4)
    body = w8a8.emit_requantize_body(problem, target) + store
    codes = _create_weight_node(problem, inputs, body, ir.FixedLayout(device, torch.int32, shape))
    record_regime(codes, f"requantized for {target.format_name} tensor cores")
    return codes


def _get_weight_slices(weights: WeightOperands) -> tuple[WeightSlice, ...]:
    return tuple(WeightSlice(packed.spec, len(rows), getattr(rows, "start", None)) for _, packed, rows in weights)


def _name_weight_buffers(problem: GemmProblem, weights: WeightOperands, gamma: Any = None) -> dict[str, Any]:
    buffers = [buffer for inner_tensors, _, _ in weights for buffer in inner_tensors]
    return dict(zip(problem.weight_parameters, [*buffers, gamma] if problem.norm else buffers, strict=True))


def _is_aligned(buffer: Any) -> bool:
    """Returns whether Inductor guarantees that the address of `buffer` is a multiple of 16 bytes."""
    offset_bytes = buffer.get_layout().offset * buffer.get_dtype().itemsize
    is_offset_aligned = V.graph.sizevars.statically_known_multiple_of(sympy.sympify(offset_bytes), 16)
    is_interpreted = buffer.get_device().type == "cpu"  # Inductor tracks alignment only on GPUs
    return is_offset_aligned and (is_interpreted or buffer.get_name() not in V.graph.unaligned_buffers)


def _split_output(output: Any, problem: GemmProblem) -> list[Any]:
    """Returns each weight slice's columns of `output`."""
    ends = list(itertools.accumulate(weight.row_count for weight in problem.output_slices))
    if len(ends) == 1:
        return [output]
    views = [lowerings[aten.slice.Tensor](output, -1, *span) for span in itertools.pairwise([0, *ends])]
    if is_read_only_by_attention(V.graph.current_node):  # its kernel takes strides
        return views
    # The graph expects contiguous, unaliased outputs. Inductor elides the copy if the consumer is pointwise.
    return [lowerings[aten.clone.default](view) for view in views]


def _create_gemm_node(
    problem: GemmProblem, config: GemmConfig, inputs: dict[str, Any], body: str, batch_shape: Any, options: Any
) -> Any:
    """Returns the output of a kernel whose `body` has the interface of `emit_gemm_body`."""
    m, device = inputs["X"].get_size()[0], inputs["X"].get_device()
    header, group_count = ['M = {{size("X", 0)}}', 'X_STRIDE = {{stride("X", 0)}}'], sympy.S.Zero
    if problem.is_grouped:
        header.append('GROUP_COUNT = {{size("GROUP_OFFSETS", 0)}}')
        group_count = inputs["FIRST_ROWS"].get_size()[0]
    if config.split_k > 1:
        layout, indices = ir.FixedLayout(device, torch.float32, [config.split_k, m, problem.n]), ["out_split", "out_m"]
    else:  # the output keeps its rank, or its epilogue would not fuse
        layout = ir.FixedLayout(device, problem.dtype, [*batch_shape, problem.n])
        indices = [f"out_{axis}" for axis in range(len(batch_shape))]
        body += f"\n{_emit_batch_indices(len(batch_shape))}"
    body = f"{indent_lines(header)}\n{body}{_emit_store((*indices, 'out_n'), config.block_m, config.block_n)}"
    get_grid = functools.partial(gemm.get_gemm_grid, config, problem.count_n_blocks(config.block_n))
    return _instantiate_template("linear", inputs, body, layout, config, get_grid, [m, group_count], options)


def _create_weight_node(problem: GemmProblem, inputs: dict[str, Any], body: str, layout: Any) -> Any:
    """Returns the output of a kernel whose `body` extends `emit_dequantize_body`.

    `inputs` includes X, unread, so that Inductor cannot schedule every temporary weight at the start of the graph.
    """
    grid, sizes = gemm.get_dequantize_grid(problem), [sympy.S.Zero] * 2
    return _instantiate_template("dequantize", inputs, body, layout, gemm.DEQUANTIZE_CONFIG, lambda *_: grid, sizes, {})


def _emit_store(indices: tuple[str, ...], *block_shape: int) -> str:
    """Returns the line that stores `result` under the mask `in_bounds`."""
    return f'\n    {{{{store_output({indices}, "result", "in_bounds", val_shape={tuple(map(str, block_shape))})}}}}'


def _emit_batch_indices(rank: int) -> str:
    """Unflattens `out_m` into `out_0`, `out_1` and so on."""
    lines = ["flat_index = out_m"]
    for axis in range(rank - 1, 0, -1):
        size = f"({{{{size(None, {axis})}}}})"
        lines += [f"out_{axis} = flat_index % {size}", f"flat_index = flat_index // {size}"]
    return indent_lines([*lines, "out_0 = flat_index"])


def _instantiate_template(
    prefix: str,
    inputs: dict[str, Any],
    body: str,
    layout: Any,
    config: GemmConfig,
    get_grid: Callable[..., Any],
    sizes: list[Any],
    options: dict[str, bool],
) -> Any:
    """Returns the output node. Templates are cached by `body` and `config`, which must determine `get_grid`."""
    source = f"\n{{{{def_kernel({', '.join(map(repr, inputs))})}}}}\n{body}\n"
    name = f"qfx_{prefix}_{hashlib.sha256(f'{source}{config}'.encode()).hexdigest()[:12]}"
    if name not in _templates:
        grid = SymbolicGridFn(lambda m, group_count, meta, *, cdiv: get_grid(m, group_count, cdiv))
        _templates[name] = TritonTemplate(name=name, grid=grid, source=source)
    arguments = {"input_nodes": tuple(inputs.values()), "layout": layout, "call_sizes": sizes, "triton_meta": options}
    return _templates[name].generate(**arguments, **config.launch_options, TILE_M=config.block_m).output_node()
