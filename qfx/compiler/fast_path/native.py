"""Translates Inductor's Python wrapper into one C++ function, if it only allocates buffers and calls C++ kernels.

Such a wrapper has no branches, so it is traced by running it on symbolic sizes and buffers.
"""

import ctypes
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels import build
from ...kernels.cpp.launch import call_kernel
from ...torch_compat.dynamo import empty_strided_cpu, reinterpret_tensor

_MIN_KERNEL_CALLS = 4  # with fewer, the saving does not justify a C++ build
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_CPP_PRELUDE = """#include <cstdint>
#include <cstdlib>
#include <new>
inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }
inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
struct AlignedBuffer {
  void* memory;
  explicit AlignedBuffer(int64_t bytes) : memory(std::malloc(bytes + 64)) { if (!memory) throw std::bad_alloc(); }
  ~AlignedBuffer() { release(); }
  void release() { std::free(memory), memory = nullptr; }
  char* operator+(int64_t offset) const { return (char*)((uintptr_t)memory + 63 & -64) + offset; }
};
template <class... Arguments> void call(int64_t address, Arguments... arguments) {
  reinterpret_cast<void (*)(Arguments...)>(address)(arguments...);
}
"""


def _create_operator(template: str) -> Callable[..., "_Size"]:
    def apply_operator(*operands: Any) -> "_Size":
        if not all(type(operand) in (int, _Size) for operand in operands):
            raise TypeError(f"the operands {operands} are not all integers")
        return _Size(template.format(*operands))

    return apply_operator


def _create_operator_pair(template: str) -> tuple[Callable[..., "_Size"], Callable[..., "_Size"]]:
    """Returns a binary operator and its reflected form."""
    return _create_operator(template), _create_operator(template.format("{1}", "{0}"))


class _Size:
    """A symbolic integer, as an expression that is valid in both Python and C++."""

    def __init__(self, expression: str) -> None:
        self.expression = expression

    def __repr__(self) -> str:
        return self.expression

    def __bool__(self, *operands: Any) -> bool:
        raise TypeError(f"the wrapper branches on {self}")

    __eq__ = __bool__
    __add__, __radd__ = _create_operator_pair("({0} + {1})")
    __sub__, __rsub__ = _create_operator_pair("({0} - {1})")
    __mul__, __rmul__ = _create_operator_pair("({0} * {1})")
    __floordiv__, __rfloordiv__ = _create_operator_pair("floor_div({0}, {1})")
    __mod__, __rmod__ = _create_operator_pair("({0} - {1} * floor_div({0}, {1}))")


@dataclass(eq=False)
class _Buffer:
    name: str
    dtype: torch.dtype
    layout: Any = None  # (size, stride), or None for an input


@dataclass(eq=False)
class _View:
    buffer: _Buffer
    layout: Any = None  # (size, stride), or None for the whole buffer
    offset: Any = 0

    def reinterpret(self, size: Any, stride: Any, offset: Any) -> "_View":
        return _View(self.buffer, (size, stride), self.offset + offset)


def compile_native_wrapper(wrapper: Any, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns a function for which `function(*inputs)` equals `wrapper(list(inputs))`, or None if unsupported."""
    if not all(type(value) is int or (isinstance(value, torch.Tensor) and value.is_cpu) for value in inputs):
        return None
    symbolic_inputs = {
        f"arg{index}": _Size(f"arg{index}") if type(value) is int else _View(_Buffer(f"arg{index}", value.dtype))
        for index, value in enumerate(inputs)
    }
    function = getattr(wrapper, "__func__", wrapper)
    trace = _WrapperTrace(function.__globals__)
    receiver = () if function is wrapper else (None,)
    try:
        outputs = types.FunctionType(function.__code__, trace.globals)(*receiver, list(symbolic_inputs.values()))
    except (AttributeError, NameError, TypeError):  # `trace.globals` define only what can be translated
        return None
    values = [*outputs, *(argument for _, arguments in trace.calls for argument in arguments)]
    if len(trace.calls) < _MIN_KERNEL_CALLS or not all(type(value) in (int, _Size, _View) for value in values):
        return None
    try:
        return _build_function(trace, symbolic_inputs, outputs)
    except build.KernelUnavailableError:
        return None


class _WrapperTrace:
    """`globals` replace the wrapper's own, and record its allocations and kernel calls."""

    def __init__(self, wrapper_globals: dict[str, Any]) -> None:
        self.buffers: list[_Buffer] = []
        self.calls: list[tuple[int, Sequence[Any]]] = []  # index into `kernel_addresses`, and arguments
        self.index_checks: dict[str, str] = {}  # Python expressions that run before the C++, by result name
        self.constants = {
            name: value for name, value in wrapper_globals.items() if name.startswith("qfx_") and type(value) is int
        }
        kernels = {
            name: value
            for name, value in wrapper_globals.items()
            if name.startswith("cpp_") and isinstance(value, types.BuiltinFunctionType)
        }
        self.kernel_addresses = list(map(_get_kernel_address, kernels.values()))
        qfx_ops = types.SimpleNamespace(check_indices=types.SimpleNamespace(default=self._check_indices))
        self.globals = {
            "__builtins__": {"max": _create_operator("max({0}, {1})"), "min": _create_operator("min({0}, {1})")},
            "torch": types.SimpleNamespace(**_DTYPES, ops=types.SimpleNamespace(qfx=qfx_ops)),
            # These assert on inputs, which Dynamo's guards cover, and on outputs of ATen ops, which do not occur.
            **{name: lambda *arguments: None for name in wrapper_globals if name.startswith("assert_")},
            **{name: _Size(name) for name in self.constants},
            "empty_strided_cpu": self._allocate_buffer,
            "reinterpret_tensor": _View.reinterpret,
            **{name: self._create_kernel_stub(index) for index, name in enumerate(kernels)},
        }

    def _allocate_buffer(self, size: Any, stride: Any, dtype: torch.dtype) -> _View:
        self.buffers.append(_Buffer(f"buffer{len(self.buffers)}", dtype, (size, stride)))
        return _View(self.buffers[-1])

    def _check_indices(self, indices: _View, row_count: int) -> _View:
        """Hoists an embedding's bounds check. That is valid for an input that no earlier kernel could have written."""
        if indices.buffer.layout or any(indices.buffer in _get_buffers(arguments) for _, arguments in self.calls):
            raise TypeError("the graph computes the indices of an embedding")
        name = f"indices{len(self.index_checks)}"
        self.index_checks[name] = f"check_indices({_format_python(indices)}, {row_count})"
        return _View(_Buffer(name, indices.buffer.dtype))

    def _create_kernel_stub(self, kernel_index: int) -> Callable[..., None]:
        return lambda *arguments: self.calls.append((kernel_index, arguments))


def _get_kernel_address(binding: Any) -> int:
    """Returns the address of the C function behind `binding`. It stays valid: Python never unloads an extension."""
    return int(ctypes.cast(ctypes.CDLL(binding.__self__.__file__).kernel, ctypes.c_void_p).value or 0)


def _get_buffers(values: Sequence[Any]) -> list[_Buffer]:
    return list(dict.fromkeys(value.buffer for value in values if isinstance(value, _View)))


def _build_function(trace: _WrapperTrace, inputs: dict[str, Any], outputs: Sequence[Any]) -> Callable[..., Any]:
    """Builds the C++ function, and returns a Python function that allocates its outputs and calls it."""
    output_buffers = [buffer for buffer in trace.buffers if buffer in _get_buffers(outputs)]
    cpp_types = {name: "char*" if isinstance(value, _View) else "int64_t" for name, value in inputs.items()}
    cpp_types |= {buffer.name: "char*" for buffer in output_buffers} | {"kernels": "const int64_t*"}
    cpp_types |= dict.fromkeys(trace.constants, "int64_t") | dict.fromkeys(trace.index_checks, "char*")
    signature = ", ".join(f"{cpp_type} {name}" for name, cpp_type in cpp_types.items())
    body = _generate_cpp_body(trace.calls, set(trace.buffers) - set(output_buffers))
    source = f'{_CPP_PRELUDE}extern "C" void kernel({signature}) {{\n{body}}}\n'
    namespace: dict[str, Any] = {
        "native": build.load_cpp_kernel(list(cpp_types.values()), source),
        "call_kernel": call_kernel,
        "kernels": torch.tensor(trace.kernel_addresses, device="cpu"),
        **trace.constants,
        "check_indices": lambda *arguments: call_kernel(torch.ops.qfx.check_indices.default, *arguments),
        "empty": empty_strided_cpu,
        "view": reinterpret_tensor,
        "floor_div": operator.floordiv,
        "torch": types.SimpleNamespace(**_DTYPES),
    }
    lines = [
        f"def call({', '.join(inputs)}):",
        *(f"{name} = {check}" for name, check in trace.index_checks.items()),
        *(f"{out.name} = empty({out.layout[0]}, {out.layout[1]}, {out.dtype})" for out in output_buffers),
        f"call_kernel(native, {', '.join(cpp_types)})",
        f"return ({''.join(f'{_format_python(output)}, ' for output in outputs)})",
    ]
    exec("\n    ".join(lines), namespace)
    return namespace["call"]


def _generate_cpp_body(calls: list[tuple[int, Sequence[Any]]], temporaries: set[_Buffer]) -> str:
    """Returns the kernel calls. Each temporary is allocated before its first use and freed after its last."""
    uses = [[buffer for buffer in _get_buffers(arguments) if buffer in temporaries] for _, arguments in calls]
    last_use = {buffer: call_index for call_index, buffers in enumerate(uses) for buffer in buffers}
    lines, allocated = [], set[_Buffer]()
    for call_index, (kernel_index, arguments) in enumerate(calls):
        new_buffers = [buffer for buffer in uses[call_index] if buffer not in allocated]
        lines += [f"AlignedBuffer {buffer.name}({_format_byte_count(buffer)});" for buffer in new_buffers]
        lines.append(f"call({', '.join([f'kernels[{kernel_index}]', *map(_format_cpp, arguments)])});")
        lines += [f"{buffer.name}.release();" for buffer in uses[call_index] if last_use[buffer] == call_index]
        allocated.update(new_buffers)
    return "".join(f"  {line}\n" for line in lines)


def _format_byte_count(buffer: _Buffer) -> str:
    last_offset = sum((size - 1) * stride for size, stride in zip(*buffer.layout, strict=True))
    return f"max({(last_offset + 1) * buffer.dtype.itemsize}, 0)"


def _format_cpp(value: Any) -> str:
    if isinstance(value, _View):
        return f"{value.buffer.name} + {value.offset * value.buffer.dtype.itemsize}"
    return f"int64_t({value})"


def _format_python(value: Any) -> str:
    if not isinstance(value, _View):
        return repr(value)
    name = value.buffer.name
    return f"view({name}, {value.layout[0]}, {value.layout[1]}, {value.offset})" if value.layout else name
