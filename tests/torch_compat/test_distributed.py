import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from qfx.torch_compat.distributed import get_default_store, get_local_tensor, is_managed_by_fsdp


@pytest.fixture
def store():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_default_store_writes_to_the_process_group_store(store):
    key_count = store.num_keys()
    get_default_store().set("key", "value")
    assert store.num_keys() == key_count + 1


def test_fully_shard_marks_modules_and_wraps_weights(store):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    weight = model[0].weight
    assert not is_managed_by_fsdp(model[0]) and get_local_tensor(weight) is weight
    expected = weight.clone()
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    shard = get_local_tensor(model[0].weight)
    assert is_managed_by_fsdp(model[0]) and type(shard) is torch.Tensor and torch.equal(shard, expected)
