"""Lowers `qfx::attend` to a C++ template."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config, ir
from torch._inductor.codegen.cpp_template_kernel import CppTemplateKernel
from torch._inductor.lowering import fallback_handler, lowerings, register_lowering
from torch._inductor.utils import Placeholder, parallel_num_threads
from torch._inductor.virtualized import V

from ..kernels.cpp.attention import AttentionKind, generate_attention_source
from ..ops.attention import ATTEND


@register_lowering(ATTEND, type_promotion_kind=None)
def lower_attend(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: float, order: list[int]) -> Any:
    """Returns the attention output, whose axes are in memory in `order`, outermost first."""
    if config.cpu_backend != "cpp":
        return fallback_handler(ATTEND, add_to_fallback_set=False)(query, key, value, mask, is_causal, scale, order)
    inputs = {"Q": _realize_rows(query), "K": _realize_rows(key), "V": _realize_rows(value)}
    *outer_sizes, _ = query.get_size()  # batch, head, query
    if mask is not None:
        mask = ir.TensorBox(ir.ExternKernel.realize_input(mask))
        mask = lowerings[torch.ops.aten.expand.default](mask, [*outer_sizes, key.get_size()[2]])
        inputs["MASK"] = ir.ExternKernel.realize_input(mask)
    has_one_query = V.graph.sizevars.statically_known_equals(outer_sizes[2], 1)
    kind: AttentionKind = "causal" if is_causal else "decode" if has_one_query else "prefill"
    template: Any = _AttentionTemplate(inputs, kind, scale)
    size = [*outer_sizes, value.get_size()[3]]
    stride = ir.FlexibleLayout.fill_ordered(size, order[::-1])
    layout = ir.FixedLayout(query.get_device(), query.get_dtype(), size, stride)
    buffer = ir.CppTemplateBuffer(layout, list(inputs.values()), template.make_kernel_render, template, None)
    V.graph.no_fuse_buffer_names.add(buffer.get_name())
    return ir.TensorBox.create(buffer)


def _realize_rows(tensor: Any) -> Any:
    """Returns `tensor` realized in memory with a contiguous last axis."""
    buffer = ir.ExternKernel.realize_input(tensor)
    ir.as_storage_and_layout(buffer, freeze=True)
    if buffer.get_stride()[3] == 1:
        return buffer
    return ir.ExternKernel.realize_input(ir.ExternKernel.require_contiguous(ir.ExternKernel.copy_input(buffer)))


@dataclass
class _AttentionTemplate:
    """Implements the methods of `CppTemplate` that Inductor's scheduler calls."""

    inputs: dict[str, Any]
    kind: AttentionKind
    scale: float

    def make_kernel_render(self, output: Any, *args: Any, **kwargs: Any) -> tuple[Any, Callable[[], str]]:
        kernel = CppTemplateKernel(str(Placeholder.KERNEL_NAME), parallel_num_threads())
        return kernel, lambda: kernel.render(self, output=output)

    def render(self, kernel: Any, output: Any) -> str:
        signature = kernel.def_kernel(self.inputs, {"Y": output})
        query, key, value, mask = self.inputs["Q"], self.inputs["K"], self.inputs["V"], self.inputs.get("MASK")

        def generate_view(buffer: Any, pointer: str = "") -> str:
            strides = ", ".join(f"int64_t({kernel.stride(buffer, axis)})" for axis in range(3))
            return f"{{{pointer or '&' + kernel.index(buffer, [0] * 4)}, {strides}}}"

        # The pass matched static head counts and dims, but after a view they may still be symbolic expressions here.
        axes = (query, 1), (key, 1), (query, 3), (value, 3)
        sizes = tuple(V.graph.sizevars.guard_int(buffer.get_size()[axis]) for buffer, axis in axes)
        mask_dtype = (query if mask is None else mask).get_dtype()
        header, function_name = generate_attention_source(query.get_dtype(), mask_dtype, sizes, self.kind)
        arguments = (
            *map(generate_view, (query, key, value)),
            "{}" if mask is None else f"{{{generate_view(mask)}, int64_t({kernel.stride(mask, 3)})}}",
            generate_view(output, "Y"),
            f"float({self.scale!r})",
            kernel.size(query, 0),
            kernel.size(query, 2),
            kernel.size(key, 2),
        )
        return f'{header}\nextern "C" {signature}\n{{\n{function_name}({", ".join(arguments)});\n}}\n'
