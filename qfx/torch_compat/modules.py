"""The dicts behind an `nn.Module`'s attributes. They keep tied and `None` entries, and writes to them run no hook."""

from typing import Any

from torch import nn

ConvolutionBase = nn.modules.conv._ConvNd


def get_parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def get_buffer_dict(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def get_submodule_dict(module: nn.Module) -> dict[str, Any]:
    return module._modules


def get_load_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._load_state_dict_pre_hooks


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def unwrap_compiled_module(module: nn.Module) -> nn.Module:
    """Returns the module inside a `torch.compile` wrapper, or `module` if it is not one."""
    return getattr(module, "_orig_mod", module)
