"""What qfx assumes of the dicts behind an `nn.Module`'s attributes."""

import torch
from torch import nn

from qfx.torch_compat import modules


def test_parameter_dict_keeps_tied_and_none_entries_and_is_writable():
    layer = nn.Linear(2, 2, bias=False)
    layer.tied = layer.weight
    parameters = modules.get_parameter_dict(layer)
    assert list(parameters) == ["weight", "bias", "tied"] and parameters["bias"] is None
    parameters["weight"] = replacement = torch.zeros(2, 2)
    assert layer.weight is replacement


def test_buffer_dict_includes_non_persistent_buffers():
    module = nn.Module()
    module.register_buffer("saved", torch.zeros(1))
    module.register_buffer("unsaved", torch.zeros(1), persistent=False)
    assert list(modules.get_buffer_dict(module)) == ["saved", "unsaved"]
    assert modules.get_non_persistent_buffer_names(module) == {"unsaved"}


def test_submodule_dict_keeps_repeated_modules():
    layer = nn.ReLU()
    assert modules.get_submodule_dict(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_load_pre_hooks_are_wrapped_and_removable():
    module, calls = nn.Module(), []

    def record_call(*arguments):
        calls.append(arguments)

    module.register_load_state_dict_pre_hook(record_call)
    hooks = modules.get_load_pre_hooks(module)
    assert [wrapper.hook for wrapper in hooks.values()] == [record_call]
    hooks.clear()
    module.load_state_dict({})
    assert calls == []


def test_compile_wrapper_is_unwrapped():
    layer = nn.Linear(2, 2)
    assert modules.unwrap_compiled_module(torch.compile(layer)) is modules.unwrap_compiled_module(layer) is layer
