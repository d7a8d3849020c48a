"""The model's side of a checkpoint: its tensors by name, and the module attributes that hold them."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from ..errors import QfxError
from ..interop.distributed import get_local_tensor
from ..quantization.discovery.roles import ParameterRef, iterate_weights, remove_compile_prefix
from ..torch_compat import modules
from ..torch_compat.distributed import is_managed_by_fsdp

type Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class StateDictEntry:
    tensor: torch.Tensor
    refs: list[ParameterRef]  # several for a tied tensor, and none for extra state
    is_persistent: bool = True

    @property
    def input_axes(self) -> tuple[int, ...]:
        """The axes that a matmul reduces over. The default, if no module's type shows them, is the last axis."""
        known_axes = (ref.usage.input_axes for ref in self.refs if ref.usage and ref.usage.input_axes)
        return next(known_axes, tuple(range(self.tensor.ndim))[-1:])

    def get_matrix_stride(self, input_axes: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the strides that view a row-major [N, K] matrix as this tensor, if `input_axes` span K."""
        axis_order = [*(axis for axis in range(self.tensor.ndim) if axis not in input_axes), *input_axes]
        return torch.empty_permuted(self.tensor.shape, axis_order, device="meta").stride()

    @property
    def matrix_shape(self) -> tuple[int, int]:
        column_count = math.prod(self.tensor.shape[axis] for axis in self.input_axes)
        return self.tensor.numel() // max(column_count, 1), column_count


def unwrap_model(model: nn.Module) -> nn.Module:
    """Removes the wrappers of `torch.compile`, DDP and `DataParallel`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    inner = modules.unwrap_compiled_module(model)  # may come from a forwarded attribute, as in a `PeftModel`
    return unwrap_model(inner) if inner in model.children() else model


def get_state_dict_entries(model: nn.Module) -> dict[str, StateDictEntry]:
    """Returns the `state_dict`, followed by the non-persistent buffers. A tied tensor has an entry for each name."""
    usages = {(id(ref.module), ref.attribute): ref.usage for _, ref in iterate_weights(model)}
    refs_by_id: dict[int, list[ParameterRef]] = {}
    non_persistent = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in {**modules.get_parameter_dict(module), **modules.get_buffer_dict(module)}.items():
            if tensor is None:
                continue
            name = remove_compile_prefix(f"{path}.{attribute}".removeprefix("."))
            if nn.parameter.is_lazy(tensor):
                raise QfxError(f"{name} is lazy, and has no shape until the model has run")
            if get_local_tensor(tensor) is not tensor or is_managed_by_fsdp(module):
                raise QfxError(f"{name} is sharded; save and load a model before sharding it")
            refs = refs_by_id.setdefault(id(tensor), [])
            refs.append(ParameterRef(name, module, attribute, usages.get((id(module), attribute))))
            if attribute in modules.get_non_persistent_buffer_names(module):
                non_persistent[name] = StateDictEntry(tensor, refs, is_persistent=False)
    entries = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor):
            raise QfxError(f"{name} is a {type(tensor).__name__}, but a checkpoint holds only tensors")
        entries[remove_compile_prefix(name)] = StateDictEntry(tensor, refs_by_id.get(id(tensor), []))
    return entries | {name: entry for name, entry in non_persistent.items() if name not in entries}
