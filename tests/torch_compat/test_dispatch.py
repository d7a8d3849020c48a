import torch
from torch.autograd import forward_ad

from qfx.torch_compat import dispatch

aten = torch.ops.aten


def test_composite_ops_are_recognized():
    assert dispatch.is_composite(aten.linear.default) and not dispatch.is_composite(aten.mm.default)


def test_mutated_arguments_include_lists_and_keywords():
    assert dispatch.get_mutated_arguments(aten._foreach_add_.List, (["a", "b"], ["c", "d"]), {}) == ["a", "b"]
    assert dispatch.get_mutated_arguments(aten.mm.out, ("a", "b"), {"out": "c"}) == ["c"]
    assert dispatch.get_mutated_arguments(aten.mm.default, ("a", "b"), {}) == []


def test_modes_transforms_and_forward_ad_intercept_ops():
    results = []

    def record_interception(x):
        results.append(dispatch.are_ops_intercepted())
        return x + 1

    torch.vmap(record_interception)(torch.ones(2))
    for context in (dispatch.FakeTensorMode(), forward_ad.dual_level()):
        with context:
            record_interception(torch.ones(2))
    record_interception(torch.ones(2))
    assert results == [True, True, True, False]


def test_disabling_modes_hides_ops_from_them():
    with dispatch.FakeTensorMode():
        assert dispatch.count_dispatch_modes() == 1 and dispatch.is_fake(torch.ones(2))
        with dispatch.disable_dispatch_modes():
            assert dispatch.count_dispatch_modes() == 0 and not dispatch.is_fake(torch.ones(2))


def test_autocast_state():
    with torch.autocast("cpu"):
        assert dispatch.is_any_autocast_enabled()
        with dispatch.disable_autocast():
            assert not dispatch.is_any_autocast_enabled()
