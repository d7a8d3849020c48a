"""Each way to keep a tensor's memory reachable changes a reference count."""

import copy
import types

import pytest
import torch

from qfx.torch_compat.references import is_sole_owner

REFERENCE_FACTORIES = [
    lambda tensor: tensor,
    lambda tensor: tensor[1:],
    copy.copy,
    torch.Tensor.detach,
    torch.Tensor.numpy,
    torch.Tensor.untyped_storage,
    torch.Tensor.__dlpack__,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("create_reference", REFERENCE_FACTORIES)
def test_another_reference_is_detected(create_reference, mode):
    with mode():
        owner = types.SimpleNamespace(tensor=torch.ones(3))
        assert is_sole_owner(owner, "tensor")
        owner.reference = create_reference(owner.tensor)
    assert not is_sole_owner(owner, "tensor")


def test_a_tensor_that_autograd_saved_is_detected():
    owner = types.SimpleNamespace(tensor=torch.ones(3))
    with torch.enable_grad():
        owner.product = torch.ones(3, requires_grad=True) * owner.tensor
    assert not is_sole_owner(owner, "tensor")
