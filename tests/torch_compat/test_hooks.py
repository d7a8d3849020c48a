"""Hooks and modes that torch's public functions install are visible to qfx."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from qfx.torch_compat import hooks


def test_module_hooks_are_found():
    module = nn.Identity()
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    assert [list(hook_dict.values()) for hook_dict in hooks.get_forward_hook_dicts(module)] == [[min], [max]]
    state_attributes = [value for name, value in vars(module).items() if name not in hooks.HOOK_ATTRIBUTES]
    assert state_attributes == [True, {}, {}, {}]


def test_global_hooks_are_found():
    with nn.modules.module.register_module_forward_pre_hook(min), nn.modules.module.register_module_forward_hook(max):
        assert [list(hook_dict.values()) for hook_dict in hooks.GLOBAL_FORWARD_HOOK_DICTS] == [[min], [max]]
    assert not any(hooks.GLOBAL_FORWARD_HOOK_DICTS)


def test_global_backward_hooks_are_found():
    with nn.modules.module.register_module_full_backward_pre_hook(min):
        assert any(hooks.GLOBAL_HOOK_DICTS)
    assert not any(hooks.GLOBAL_HOOK_DICTS)


def test_a_call_looks_up_the_call_method_on_the_instance():
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    vars(module)[hooks.CALL_METHOD_NAME] = lambda x: getattr(nn.Module, hooks.CALL_METHOD_NAME)(module, x) * 2
    assert module(1) == 4


def test_patched_operators_are_found(monkeypatch):
    for owner in (torch, torch.Tensor):
        assert "matmul" not in hooks.get_python_operators(owner)
        monkeypatch.setattr(owner, "matmul", lambda *args: None)
        assert "matmul" in hooks.get_python_operators(owner)


def test_a_compiled_module_is_detected():
    module = nn.Identity()
    assert not hooks.has_compiled_call(module)
    module.compile()
    assert hooks.has_compiled_call(module)


def test_the_default_device_is_not_a_function_mode():
    with torch.device("meta"):
        assert not hooks.has_function_mode()
    with torch.overrides.BaseTorchFunctionMode():
        assert hooks.has_function_mode()


def test_activation_checkpointing_is_detected():
    assert not hooks.has_saved_tensors_hooks()
    with torch.enable_grad():
        assert checkpoint(hooks.has_saved_tensors_hooks, use_reentrant=False)
