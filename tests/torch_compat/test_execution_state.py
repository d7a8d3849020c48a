"""What qfx assumes of mode stacks, the SDPA backend order and compiled modules."""

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

from qfx.quantization.calibration.global_flags import _FLAGS, FlagRecorder
from qfx.torch_compat import execution_state


class CountingDispatchMode(TorchDispatchMode):
    op_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.op_count += 1
        return func(*args, **(kwargs or {}))


class CountingFunctionMode(TorchFunctionMode):
    op_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.op_count += 1
        return func(*args, **(kwargs or {}))


def test_a_pushed_mode_sees_ops_without_setting_global_flags(monkeypatch):
    # torch's flag is process-wide, and stays set if two threads of an earlier test exited their modes out of order.
    monkeypatch.setattr("torch.utils._python_dispatch._is_in_torch_dispatch_mode", False)
    mode = CountingDispatchMode()
    with execution_state.push_thread_dispatch_mode(mode):
        torch.ones(1)
        assert not is_in_torch_dispatch_mode()
    torch.ones(1)
    assert mode.op_count == 1


def test_only_the_given_modes_are_suspended():
    with CountingDispatchMode() as dispatch_mode, CountingFunctionMode() as function_mode:
        with execution_state.suspend_dispatch_mode(dispatch_mode):
            with execution_state.suspend_function_mode(CountingFunctionMode):
                torch.ones(1)
            assert (dispatch_mode.op_count, function_mode.op_count) == (0, 0)
        with execution_state.suspend_dispatch_mode(None), execution_state.suspend_function_mode(int):
            torch.ones(1)
    assert (dispatch_mode.op_count, function_mode.op_count) == (1, 1)


def test_the_sdp_priority_order_is_the_one_that_sdpa_kernel_sets():
    default_order = execution_state.get_sdp_priority_order()
    with sdpa_kernel([SDPBackend.MATH], set_priority=True):
        assert execution_state.get_sdp_priority_order()[0] == int(SDPBackend.MATH)
        execution_state.set_sdp_priority_order(default_order)
        assert execution_state.get_sdp_priority_order() == default_order


def test_every_way_to_compile_a_module_is_bypassed_and_restored():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    class Layer(nn.Module):
        def forward(self, x):
            return x + 1

    class DecoratedLayer(nn.Module):
        @torch.compile(backend=record_graph)
        def forward(self, x):
            return x + 2

    model = nn.Sequential(Layer(), Layer(), torch.compile(Layer(), backend=record_graph), DecoratedLayer())
    model[0].compile(backend=record_graph)
    model[1].forward = torch.compile(model[1].forward, backend=record_graph)
    attributes = [dict(vars(module)) for module in model]
    with execution_state.bypass_torch_compile(model):
        assert model(torch.zeros(())) == 5 and not graphs
    assert [vars(module) for module in model] == attributes
    assert model(torch.zeros(())) == 5 and graphs


def test_backend_flags_are_set_through_builtins_with_known_names():
    original_values = [get_flag() for get_flag, _ in _FLAGS]
    with (
        FlagRecorder() as recorder,
        sdpa_kernel([SDPBackend.MATH], set_priority=True),
        sdpa_kernel([]),
        torch.backends.cudnn.flags(False, True, deterministic=True),
    ):
        torch.backends.mkldnn.enabled = False
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        with recorder.revert_temporarily():
            assert [get_flag() for get_flag, _ in _FLAGS] == original_values
        assert not torch.backends.mkldnn.enabled
    assert [get_flag() for get_flag, _ in _FLAGS] == original_values
