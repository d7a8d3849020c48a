"""Each predicate holds inside the real library call that it describes, and nowhere else. All weights are float."""

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
from accelerate.utils import offload_weight, set_module_tensor_to_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.utils import _sync_module_states
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from qfx.torch_compat import call_stack
from qfx.torch_compat.dispatch import TorchDispatchMode

aten = torch.ops.aten


class OpRecorder(TorchDispatchMode):
    """Maps each op that ran while `predicate()` was true to that result."""

    def __init__(self, predicate):
        super().__init__()
        self.predicate, self.results = predicate, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if result := self.predicate():
            self.results[func] = result
        return func(*args, **(kwargs or {}))


class FunctionRecorder(TorchFunctionMode):
    """Collects the torch functions that ran while `predicate()` was true."""

    def __init__(self, predicate):
        super().__init__()
        self.predicate, self.functions = predicate, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.predicate():
            self.functions.add(func)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def mesh():
    """Rank 1 of a two-rank process group whose collectives do nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_predicates_are_false_in_user_code():
    predicates = [value for name, value in vars(call_stack).items() if name.startswith("is_")]
    predicates += [call_stack.get_ddp_broadcast_arguments, call_stack.get_parameter_replaced_by_accelerate]
    assert len(predicates) == 9 and not any(predicate() for predicate in predicates)


def test_to_empty_calls_empty_like():
    layer = nn.Linear(4, 4, device="meta")
    with OpRecorder(call_stack.is_in_module_conversion) as recorder:
        layer.to_empty(device="cpu")
    assert aten.empty_like.default in recorder.results


def test_distribute_tensor_allocates_shards_with_clone_pad_and_empty_like(mesh):
    with OpRecorder(call_stack.is_in_distribute_tensor) as recorder:
        distribute_tensor(torch.ones(4, 5), mesh, [Shard(1)])
    assert {aten.clone.default, aten.constant_pad_nd.default, aten.empty_like.default} <= recorder.results.keys()


def test_fsdp_creates_and_repads_shards_with_new_zeros_and_copy(mesh):
    layer = nn.Linear(4, 5)
    for run_sharding in (lambda: fully_shard(layer, mesh=mesh), layer.double):
        with OpRecorder(call_stack.is_in_fsdp_sharding) as recorder:
            run_sharding()
        assert {aten.new_zeros.default, aten.copy_.default} <= recorder.results.keys()


def test_ddp_synchronization_copies_into_parameters(mesh):
    layer, group = nn.Linear(4, 4), mesh.get_group()
    assert nn.parallel.distributed._sync_module_states is _sync_module_states
    with OpRecorder(call_stack.get_ddp_broadcast_arguments) as recorder:
        _sync_module_states(layer, group, 1 << 20, 1, ())
    assert recorder.results[aten.copy_.default] == {"group": group, "group_src": 1}


def test_accelerate_calls_data_ptr_directly_and_rebuilds_a_parameter_from_its_type():
    replaced, is_accelerate = [], []

    class RecordingParameter(nn.Parameter):
        def __new__(cls, data, requires_grad=False):
            replaced.append(call_stack.get_parameter_replaced_by_accelerate())
            return super().__new__(cls, data, requires_grad)

        def data_ptr(self):
            is_accelerate.append(call_stack.is_direct_caller_finding_ties())
            return 0

    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight = original = RecordingParameter(torch.ones(4, 4))
    original.data_ptr()
    set_module_tensor_to_device(model, "0.weight", "cpu", torch.zeros(4, 4), tied_params_map={})
    assert replaced[0] is None and replaced[1] is original
    assert is_accelerate[:2] == [False, True]


def test_accelerate_offloads_through_view_and_numpy(tmp_path):
    with FunctionRecorder(call_stack.is_in_accelerate_offload) as recorder:
        offload_weight(torch.ones(4, dtype=torch.bfloat16), "weight", tmp_path, {})
    assert {torch.Tensor.view, torch.Tensor.numpy} <= recorder.functions


def test_accelerate_replaces_parameters_while_loading_but_onloading_is_not_loading(tmp_path):
    def is_loading_parameter():
        return call_stack.is_in_accelerate_load() and call_stack.get_parameter_replaced_by_accelerate() is not None

    model = nn.Sequential(nn.Linear(4, 4))
    torch.save(model.state_dict(), tmp_path / "weights.bin")
    with FunctionRecorder(is_loading_parameter) as loading:
        accelerate.load_checkpoint_and_dispatch(model, str(tmp_path / "weights.bin"), device_map={"": "cpu"})
    with FunctionRecorder(is_loading_parameter) as onloading:
        accelerate.cpu_offload(model, torch.device("cpu"))(torch.ones(4))
    assert loading.functions and not onloading.functions


def test_peft_deep_copies_modules_to_save():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with OpRecorder(call_stack.is_in_peft_module_copy) as recorder:
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], modules_to_save=["1"]))
    assert aten.clone.default in recorder.results


def test_calling_modules_are_listed_outermost_first():
    class Leaf(nn.Module):
        def forward(self, x):
            return list(dict.fromkeys(call_stack.get_calling_modules()))

    model = nn.Sequential(Leaf())
    assert model(None) == [model, model[0]]
