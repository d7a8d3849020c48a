"""Lowers quantized linears to C++ templates that call a GEMM library.

A linear with one output fuses Inductor's pointwise epilogue. Merged linears, with several outputs, fuse only biases.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir
from torch._inductor.codegen.cpp_gemm_template import gen_2d_view_of_epilogue_buf
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel, parse_expr_with_index_symbols
from torch._inductor.lowering import lowerings
from torch._inductor.utils import Placeholder, parallel_num_threads
from torch._inductor.virtualized import V, ops

from ..formats import ROW_ALIGNMENT
from ..kernels import PackedWeightSpec
from ..kernels.cpp import interface
from ..kernels.cpp.gemm import generate_gemm_library
from ..kernels.cpp.launch import load_gemm_library
from ..kernels.packed_spec import RowSelection, WeightOperands, get_group_tensors
from .regimes import record_regime


def lower_cpp_linear(x: Any, weights: WeightOperands, batch_shape: Sequence[Any]) -> Any:
    """Returns the matmul of `x` [M, K] with one weight, or the SwiGLU of its matmuls with two, as [*batch_shape, N]."""
    layout = _create_output_layout(x, weights[0][2])
    return _unflatten_rows(_EpilogueTemplate(x, weights).create_buffer(layout), batch_shape)


def lower_cpp_merged_linears(
    x: Any, weights: WeightOperands, batch_shape: Sequence[Any], biases: Sequence[Any]
) -> list[Any]:
    """Returns one output for each weight, all computed by one kernel. An entry of `biases` may be None."""
    layouts = [_create_output_layout(x, rows) for _, _, rows in weights]
    buffer = _MultiOutputTemplate(x, weights, biases).create_buffer(layouts[0])
    outputs = [ir.MultiOutput(layout, buffer, [(list, index)]) for index, layout in enumerate(layouts)]
    buffer.layout, buffer.outputs = ir.MultiOutputLayout(device=x.get_device()), outputs
    V.graph.no_fuse_buffer_names.add(buffer.get_name())
    return [_unflatten_rows(output, batch_shape) for output in outputs]


def _create_output_layout(x: Any, rows: RowSelection) -> ir.FixedLayout:
    return ir.FixedLayout(x.get_device(), x.get_dtype(), [x.get_size()[0], len(rows)])


def _unflatten_rows(matrix: Any, batch_shape: Sequence[Any]) -> Any:
    return lowerings[torch.ops.aten.view.default](ir.TensorBox.create(matrix), [*batch_shape, matrix.get_size()[1]])


class _GemmKernel(CppTemplateKernel):
    """A call site. The graph's Python wrapper loads the GEMM library on import, and passes its address to each call."""

    def __init__(self, packed_spec: PackedWeightSpec) -> None:
        super().__init__(str(Placeholder.KERNEL_NAME), parallel_num_threads())
        self.packed_spec, self.library = packed_spec, generate_gemm_library(packed_spec)

    def call_kernel(self, name: str, node: Any) -> None:
        header = V.graph.wrapper_code.header
        if not V.graph.cpp_wrapper and f"{self.library.name} = " not in header.getvalue():
            header.writeline(f"from {load_gemm_library.__module__} import load_gemm_library")
            header.writeline(f"{self.library.name} = load_gemm_library({self.packed_spec.key!r})")
        super().call_kernel(name, node)

    def get_pointer(self, buffer: Any) -> str:
        return f"(&{self.index(buffer, [0] * len(buffer.get_size()))})"


@dataclass
class _GemmTemplate:
    """Implements the methods of `CppTemplate` that Inductor's scheduler calls, without that class's autotuning."""

    x: Any
    weights: WeightOperands

    def get_inputs(self) -> dict[str, Any]:
        """Returns the input buffers by their parameter names in the source."""
        inputs = {"X": self.x}
        inputs.update(zip(("GROUP_OFFSETS", "FIRST_ROWS"), get_group_tensors(self.weights[0][2]), strict=False))
        for index, (buffers, packed_spec, _) in enumerate(self.weights):
            names = [f"{name.upper()}{index}" for name in packed_spec.spec.kernel_tensor_names]
            inputs.update(zip(names, buffers, strict=True))
        return inputs

    def create_buffer(self, layout: ir.FixedLayout) -> Any:
        template: Any = self
        buffer = ir.CppTemplateBuffer(layout, list(self.get_inputs().values()), self.make_kernel_render, template, None)
        m = self.x.get_size()[0]
        record_regime(buffer, f"M = {m}" if str(m).isdigit() else "any number of rows")
        return buffer

    def make_kernel_render(
        self, matmul: Any, flag_template_buffer_has_other_users: bool, epilogue_nodes: list[Any] | None = None
    ) -> tuple[CppTemplateKernel, Callable[[], str]]:
        kernel, has_other_users = _GemmKernel(self.weights[0][1]), flag_template_buffer_has_other_users
        return kernel, lambda: kernel.render(
            self, matmul=matmul, has_other_users=has_other_users, epilogue_nodes=epilogue_nodes or []
        )

    def generate_source(self, kernel: Any, signature: str, epilogue: str, is_gated: bool) -> str:
        slices = []
        for buffers, packed_spec, rows in self.weights:
            pointers, first_row = list(map(kernel.get_pointer, buffers)), rows.start if isinstance(rows, range) else 0
            slices.append(interface.generate_weight_slice(pointers, packed_spec.spec.row_count, first_row, len(rows)))
        _, packed_spec, rows = self.weights[0]
        groups = list(map(kernel.get_pointer, get_group_tensors(rows)))
        groups += [] if isinstance(rows, range) else [f"int64_t({kernel.size(rows.group_offsets, 0)})"]
        x, dtype = kernel.get_pointer(self.x), self.x.get_dtype()
        sizes = interface.get_gemm_sizes(packed_spec.spec, kernel.size(self.x, 0), kernel.stride(self.x, 0))
        if V.graph.cpp_wrapper:  # there is no Python wrapper to load the library, so its source is included
            header, address = interface.CALL_SITE_HEADER + kernel.library.source, f"int64_t(&{kernel.library.name})"
        else:
            header, address = interface.CALL_SITE_HEADER, "library"
            kernel.args.sizevars[kernel.library.name] = address
        body = interface.generate_gemm_call(address, x, dtype, sizes, slices, epilogue, groups, is_gated)
        return f'{header}\nextern "C" {signature}\n{{\n{body}\n}}\n'


@dataclass
class _MultiOutputTemplate(_GemmTemplate):
    biases: Sequence[Any]

    def get_inputs(self) -> dict[str, Any]:
        biases = {f"BIAS{index}": bias for index, bias in enumerate(self.biases) if bias is not None}
        return super().get_inputs() | biases

    def render(self, kernel: Any, matmul: Any, has_other_users: bool, epilogue_nodes: list[Any]) -> str:
        outputs = {f"Y{index}": output for index, output in enumerate(matmul.outputs)}
        signature, epilogue = kernel.def_kernel(self.get_inputs(), outputs), ""
        for index, ((name, output), bias) in enumerate(zip(outputs.items(), self.biases, strict=True)):
            bias_pointer = None if bias is None else kernel.get_pointer(bias)
            store = interface.generate_store_epilogue(name, output.get_size()[1], bias_pointer)
            epilogue += f"\n  if (args.slice_index == {index}){store}"
        return self.generate_source(kernel, signature, epilogue, is_gated=False)


class _EpilogueTemplate(_GemmTemplate):
    def render(self, kernel: Any, matmul: Any, has_other_users: bool, epilogue_nodes: list[Any]) -> str:
        # Loads of `source` in `nodes` are redirected to the accumulators.
        source, output, output_matrix, nodes = matmul, matmul, matmul, list(epilogue_nodes)
        reindexers: list[Any] = []
        if has_other_users:
            source = ir.Buffer(name=f"{matmul.get_name()}_accumulators", layout=matmul.layout)
            nodes, reindexers = [_create_store_node(source, matmul), *epilogue_nodes], [None]
        if epilogue_nodes:
            output = epilogue_nodes[-1]
            output_matrix, reindexers = gen_2d_view_of_epilogue_buf(
                output, matmul, epilogue_nodes, reindexers, [None] * len(epilogue_nodes)
            )
        aliases = {source.get_name(): output.get_name()} if epilogue_nodes else {}
        get_dtype = V.graph.get_dtype  # the graph has no buffer named `source` if `has_other_users`
        with mock.patch.object(
            V.graph, "get_dtype", lambda name: matmul.get_dtype() if name == source.get_name() else get_dtype(name)
        ):
            signature = kernel.def_kernel(self.get_inputs(), {"Y": output}, aliases=aliases)
            epilogue = self._generate_epilogue(kernel, output_matrix, source, nodes, reindexers)
        return self.generate_source(kernel, signature, epilogue, is_gated=len(self.weights) > 1)

    def _generate_epilogue(self, kernel: Any, output: Any, source: Any, nodes: list[Any], reindexers: list[Any]) -> str:
        # If Inductor can prove that the width is a multiple of the vector size, it generates no tail loop.
        rows = self.weights[0][2]
        has_whole_tiles = isinstance(rows, range) and rows.start % ROW_ALIGNMENT == 0 and len(rows) % ROW_ALIGNMENT == 0
        n_end = f"n_start + {ROW_ALIGNMENT} * n_tiles" if has_whole_tiles else "n_end"
        size = parse_expr_with_index_symbols(["m_end - m_start", f"{n_end} - n_start"])
        layout = ir.FixedLayout(output.get_device(), torch.float32, size, [interface.EPILOGUE_WIDTH, 1])
        accumulators = kernel.local_buffers["accumulators"] = ir.Buffer(name="accumulators", layout=layout)
        tile = kernel.slice_nd(output, [("m_start", "m_end"), ("n_start", n_end)])
        store = kernel.store_output(tile, accumulators, source, nodes, ("m_start", "n_start"), reindexers)
        return f"[[maybe_unused]] const int64_t n_tiles = (n_end - n_start) / {ROW_ALIGNMENT};\n{store}"


def _create_store_node(source: Any, matmul: Any) -> ir.ComputedBuffer:
    """Returns an epilogue node that stores the unmodified matmul result, for its users outside the kernel."""
    data = ir.Pointwise(
        device=matmul.get_device(),
        dtype=matmul.get_dtype(),
        ranges=matmul.get_size(),
        inner_fn=lambda index: ops.to_dtype(source.make_loader()(index), matmul.get_dtype()),
    )
    return ir.ComputedBuffer(name=matmul.get_name(), layout=matmul.layout, data=data)
