"""What qfx assumes of how optimizers and DDP are constructed, and where they keep their parameters."""

import copy
import gc
import inspect
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from qfx.torch_compat.optimizers import get_trained_parameter_ids
from tests.helpers import run_python


@pytest.mark.parametrize("copy_optimizer", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_optimizer_is_tracked_while_it_is_alive(copy_optimizer):
    optimizer = copy_optimizer(torch.optim.AdamW([nn.Parameter(torch.ones(2))]))
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    parameters = [group["params"][0] for group in optimizer.param_groups]
    assert set(map(id, parameters)) <= get_trained_parameter_ids()
    del optimizer
    gc.collect()
    assert get_trained_parameter_ids().isdisjoint(map(id, parameters))


def test_ddp_is_tracked():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        duplicate = copy.deepcopy(wrapper)
        assert {id(wrapper.module.weight), id(duplicate.module.weight)} <= get_trained_parameter_ids()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_optimizer_that_predates_the_import_is_tracked(is_frozen):
    script = """
        import gc, sys, torch
        layer = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(layer.parameters())
        if sys.argv[1] == "True":
            gc.freeze()
        from qfx.torch_compat.optimizers import get_trained_parameter_ids
        print(id(layer.weight) in get_trained_parameter_ids(), gc.get_freeze_count() > 10_000)
    """
    assert run_python(script, str(is_frozen)).stdout.split() == ["True", str(is_frozen)]


def test_the_wrapped_constructor_keeps_its_signature():
    assert list(inspect.signature(torch.optim.Optimizer).parameters) == ["params", "defaults"]
