import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.tensor.quantized import restore_weight
from qfx.tensor.sharding import slice_weight
from tests.helpers import (
    KERNEL_BACKENDS,
    ROOT,
    STORAGE_CONFIGS,
    TinyLanguageModel,
    assert_near,
    create_reference,
    get_test_device,
    get_tolerance,
)


def create_linear(format="int8", k=64, n=48, **options):
    return qfx.quantize(nn.Linear(k, n), format, **options)


READ_OPS = {
    "transpose": lambda w: w.t() * 2,
    "slice": lambda w: w[3:9, 5:].sum(0),
    "row": lambda w: w[4] + 1,
    "index": lambda w: w[torch.tensor([2, 0])],
    "reshape": lambda w: w.reshape(4, -1).float() + 0,
    "copying_reshape": lambda w: w.t().reshape(-1) + 0,
    "chunk": lambda w: w.chunk(3)[1] + 0,
    "cat": lambda w: torch.cat([w, w]),
    "norm": lambda w: w.norm(),
    "to_int": lambda w: w.to(torch.int32),
    "with_itself": lambda w: w @ w.t(),
    "untransposed": lambda w: torch.ones(2, 48) @ w,
    "list": lambda w: torch.tensor(w.tolist()),
}


@pytest.mark.parametrize("read", READ_OPS.values(), ids=READ_OPS)
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_reading_ops_equal_those_on_the_dequantized_weight(read, grad_mode):
    weight = create_linear("int4").weight
    with grad_mode():
        torch.testing.assert_close(read(weight), read(weight.dequantize()))


def add_to_data(weight):
    weight.data += 0.001


def write_twice_through_a_view(weight):
    view = weight.data[2:9]
    view.add_(1)
    view[:, 3].mul_(3)


def write_to_a_clone_and_assign_it(weight):
    clone = weight.data.clone()
    clone.view(-1)[7] = 3
    clone[1] += 0.001
    weight.data = clone


WRITES = {
    "setitem": lambda w: w.__setitem__(0, 0),
    "masked_setitem": lambda w: w.__setitem__(w > 0, 0.001),
    "copy": lambda w: w.copy_(w + 0.001),
    "data_copy": lambda w: w.data.copy_(w * 1.001),
    "partial_copy": lambda w: w[:4].copy_(torch.ones(4, 64)),
    "quantized_rows_copy": lambda w: w[:4].copy_(w[4:8]),
    "data_assignment": lambda w: setattr(w, "data", w + 0.001),
    "resize": lambda w: setattr(w, "data", torch.ones(3, 3)),
    "data_iadd": add_to_data,
    "transposed": lambda w: w.t()[5:9, 1::2].zero_(),
    "flat_view": lambda w: w.data.view(-1)[5:300:7].zero_(),
    "flatten": lambda w: w.data[2:].flatten().__setitem__(torch.tensor([3, 70]), 5.0),
    "reshape": lambda w: w.reshape(4, -1)[1].add_(w.reshape(4, -1)[2]),
    "chunk": lambda w: w.detach().chunk(3)[1].mul_(3),
    "addmm": lambda w: w.addmm_(torch.ones(48, 1), torch.ones(1, 64), alpha=0.001),
    "out": lambda w: torch.ones(48, 64, out=w),
    "foreach": lambda w: torch._foreach_mul_([w], 3),
    "init": lambda w: nn.init.constant_(w, 0.3),
    "view_twice": write_twice_through_a_view,
    "clone": write_to_a_clone_and_assign_it,
}


def create_weight_holder(is_transposed):
    """Returns a module with a quantized [48, 64] weight `w`, stored as [N, K] or as [K, N]."""
    module = nn.Module()
    module.w = nn.Parameter(torch.randn(48, 64))
    module.forward = lambda x: x @ (module.w if is_transposed else module.w.T)
    return qfx.quantize(module, "int4", example_inputs=torch.randn(2, 48 if is_transposed else 64))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_equals_that_on_the_dequantized_weight(write, is_transposed, grad_mode):
    weight = create_weight_holder(is_transposed).w
    weight.user_tag, expected = "tag", nn.Parameter(weight.dequantize(), requires_grad=False)
    earlier_view, expected_view = weight.detach()[1:].t(), expected.detach()[1:].t()
    with grad_mode():
        write(weight), write(expected)
    assert type(weight) is nn.Parameter and not weight.requires_grad and vars(weight) == {"user_tag": "tag"}
    assert torch.equal(weight, expected) and weight.stride() == expected.stride()
    assert torch.equal(earlier_view, expected_view)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "create_copy",
    [torch.clone, copy.deepcopy, lambda w: w[3].clone(), lambda w: w.t().contiguous(), lambda w: w.t().reshape(-1)],
)
def test_a_write_to_a_copy_leaves_the_weight_quantized(create_copy, is_transposed):
    weight = create_weight_holder(is_transposed).w
    before = weight.dequantize()
    assert torch.equal(create_copy(weight).add_(1), create_copy(before) + 1)
    assert isinstance(weight, qfx.QuantizedTensor) and torch.equal(weight.dequantize(), before)


@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda w: w.view(torch.int32).zero_(), qfx.QfxError),
        (lambda w: setattr(w, "data", torch.ones(48, 64, dtype=torch.int8)), qfx.QfxError),
        (lambda w: torch.ops.aten.add_.Tensor(w, 1), qfx.QfxError),
        (lambda w: w.data.add_(torch.ones(5)), RuntimeError),
    ],
)
def test_a_failed_write_changes_nothing(write, error):
    weight = create_linear().weight
    before = weight.dequantize()
    with pytest.raises(error, match="weight" if error is qfx.QfxError else "size"):
        write(weight)
    assert isinstance(weight, qfx.QuantizedTensor) and torch.equal(weight.dequantize(), before)


@pytest.mark.parametrize(
    ("create_backup", "write"),
    [
        (lambda w: w.data, WRITES["data_assignment"]),
        (lambda w: w.data.clone(), WRITES["data_assignment"]),
        (lambda w: w.detach().clone().half().float().data, WRITES["data_iadd"]),
    ],
)
def test_a_backup_restores_the_weight_after_a_write(create_backup, write):
    weight = create_linear().weight
    expected, backup = weight.dequantize(), create_backup(weight)
    write(weight)
    assert type(backup) is torch.Tensor
    weight.data = backup
    assert torch.equal(weight, expected)


def test_an_optimizer_cannot_train_a_quantized_weight():
    weight = create_linear().weight.requires_grad_()
    weight.grad, optimizer = torch.ones(48, 64), torch.optim.SGD([weight])
    with pytest.raises(qfx.QfxError, match="weight is quantized, and an optimizer"):
        optimizer.step()


def test_a_view_of_replaced_data_does_not_write_to_the_weight():
    layer = create_linear()
    old_data = layer.weight.data
    expected = layer.half().weight.dequantize()
    old_data[0].zero_()
    assert not old_data[0].any() and torch.equal(layer.weight.dequantize(), expected)


def test_a_write_between_forward_and_backward_keeps_the_gradient():
    layer, x = create_linear(), torch.randn(3, 64, requires_grad=True)
    expected = layer.weight.dequantize().sum(0).expand(3, -1)
    with torch.enable_grad():
        loss = layer(x).sum()
        layer.weight.data.add_(1)
        loss.backward()
    torch.testing.assert_close(x.grad, expected)


def test_views_and_writes_create_no_reference_cycle():
    layer = create_linear().cpu()
    gc.disable()
    try:
        codes = weakref.ref(layer.weight.codes)
        layer.weight.data.add_(1)
        assert codes() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("assign", [False, True])
def test_a_written_weight_stays_float_through_a_state_dict(assign):
    source, target, ids = qfx.quantize(TinyLanguageModel()), qfx.quantize(TinyLanguageModel()), torch.tensor([[1, 2]])
    source.layers[0].up.weight.add_(0.001), source.embed.weight.add_(0.001)
    torch.save(source.state_dict(), file := io.BytesIO())
    file.seek(0)
    target.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    assert list(map(type, target.state_dict().values())) == list(map(type, source.state_dict().values()))
    assert torch.equal(target(ids), source(ids))


def test_loading_non_finite_values_raises_and_changes_nothing():
    layer = create_linear()
    before = layer.weight.dequantize()
    with pytest.raises(qfx.QfxError, match="weight"):
        layer.load_state_dict({"weight": torch.full((48, 64), torch.nan)}, strict=False)
    assert torch.equal(layer.weight.dequantize(), before)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("target_format", ["int4", "int8", None])
def test_loading_a_quantized_state_dict_is_exact(target_format, assign):
    source, target = create_linear("int4"), create_linear(target_format) if target_format else nn.Linear(64, 48)
    target.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(target.weight + 0, source.weight.dequantize())
    x = torch.randn(3, 64)
    assert_near(target(x), create_reference(source)(x), get_tolerance("int4"))


def test_loading_float_weights_quantizes_them():
    source, target = nn.Linear(64, 48), create_linear("int4")
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.weight.dequantize(), qfx.quantize(source, "int4").weight.dequantize())


def test_assigning_data_takes_effect():
    a, b, c, x = create_linear("int8"), create_linear("int4"), nn.Linear(64, 48), torch.randn(3, 64)
    a.weight.data, a.bias.data = b.weight.data, b.bias.data
    assert torch.equal(a(x), b(x))
    before = b.weight.dequantize()
    a.weight.data = c.weight.data
    assert torch.equal(b.weight.dequantize(), before)
    assert a.weight.data_ptr() == c.weight.data_ptr() and torch.equal(a(x), F.linear(x, c.weight, a.bias))


def test_a_float_parameter_given_quantized_data_does_not_run_on_stale_values():
    layer = nn.Linear(64, 48)
    with pytest.raises(RuntimeError):
        layer.weight.data = create_linear().weight.data
        layer(torch.randn(2, 64))


@pytest.mark.parametrize(
    "read", [torch.from_dlpack, lambda w: w.numpy(), lambda w: w.data_ptr(), lambda w: w.storage()]
)
def test_raw_memory_access_raises(read):
    with pytest.raises(qfx.QfxError, match="no float memory"):
        read(create_linear().weight)


def test_share_memory_shares_the_codes():
    layer, x = create_linear(), torch.randn(2, 64)
    expected = layer(x)
    assert layer.share_memory().weight.is_shared() and torch.equal(layer(x), expected)


def test_casts_keep_codes_and_tied_weights():
    model = qfx.quantize(TinyLanguageModel(), "int4")
    before = model.layers[0].up.weight.dequantize()
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.float32):
        model.to(dtype)
        assert model(torch.tensor([[1, 2]])).dtype == dtype
        assert model.lm_head.weight is model.embed.weight
    assert torch.equal(model.layers[0].up.weight.dequantize(), before)


def test_moving_to_another_device_repacks():
    weight = create_linear().weight.to("meta")
    assert (weight.packing.kernel_backend, weight.codes.device.type, weight.shape) == ("reference", "meta", (48, 64))


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_tied_weights(copy_model):
    model, ids = qfx.quantize(TinyLanguageModel(), "int4"), torch.tensor([[1, 2, 3]])
    model_copy, expected = copy_model(model), model(ids)
    model.embed.weight.copy_(torch.randn(300, 64))
    assert model_copy.lm_head.weight is model_copy.embed.weight and isinstance(model_copy.embed.weight, nn.Parameter)
    assert torch.equal(model_copy(ids), expected) and not torch.equal(model(ids), expected)


@pytest.mark.parametrize("kernels", KERNEL_BACKENDS)
def test_saved_weights_load_on_another_kernel_backend_with_weights_only(kernels):
    source = qfx.quantize(nn.Linear(100, 20).to(get_test_device(kernels)), "int4", kernels=kernels)
    torch.save(source.state_dict(), file := io.BytesIO())
    file.seek(0)
    target = create_linear("int4", 100, 20)
    target.load_state_dict(torch.load(file, weights_only=True, map_location="cpu"))
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize().cpu())


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
def test_every_storage_config_loads_exactly_into_a_meta_model(format, group_size, double_quant):
    options, original = {"group_size": group_size, "double_quant": double_quant}, nn.Linear(100, 20)
    source = qfx.quantize(copy.deepcopy(original), format, **options)
    torch.save(source.state_dict(), file := io.BytesIO())
    file.seek(0)
    for state in (torch.load(file, weights_only=True), original.state_dict()):
        target = qfx.quantize(nn.Linear(100, 20, device="meta"), format, **options)
        assert target.weight.nbytes == source.weight.nbytes
        target.load_state_dict(state, assign=True)
        assert target.weight.packing == source.weight.packing
        assert torch.equal(target.weight.dequantize(), source.weight.dequantize())


@pytest.mark.parametrize(("format", "scale_type"), [("int8", "int8"), ("mxfp4", "int8"), ("nf4", "e8m0"), ("nf4", "x")])
def test_scale_type_of_another_format_raises(format, scale_type):
    _, (state,) = create_linear(format, group_size=32).weight.__reduce_ex__(2)
    state["spec"].update(scale_type=scale_type)
    state["parts"]["scales"] = state["parts"]["scales"].to(torch.int8 if scale_type == "int8" else torch.uint8)
    if scale_type == "int8":
        state["parts"]["units"] = torch.ones(48, 1)
    with pytest.raises(qfx.QfxError, match="is corrupt"):
        restore_weight(state)


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
def test_a_power_of_two_rescales_the_codes_if_that_is_exact(format, group_size, double_quant):
    weight = create_linear(format, group_size=group_size, double_quant=double_quant).weight
    before = weight.dequantize()
    assert torch.equal(weight.mul_(8).dequantize(), before * 8)
    assert torch.equal(weight.div_(32).dequantize(), before / 4)
    for factor in (3, 2.0**-140, 2.0**150):
        scaled = weight.clone().mul_(factor)
        assert type(scaled) is torch.Tensor
        torch.testing.assert_close(scaled, before / 4 * factor, rtol=0, atol=0, equal_nan=True)
    assert isinstance(weight, qfx.QuantizedTensor) and torch.equal(weight.dequantize(), before / 4)


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
def test_slice_weight_keeps_exact_values(format, group_size, double_quant):
    weight = create_linear(
        format, 300, 40, group_size=group_size, double_quant=double_quant, activations="exact"
    ).weight
    for view in (weight[7:30], weight[:, 150:], weight[3:20, 45:170]):
        shard, x = slice_weight(view, view.shape), torch.randn(3, view.shape[1])
        assert shard.nbytes < weight.nbytes and torch.equal(shard.dequantize(), view.dequantize())
        assert_near(F.linear(x, shard), x @ view.dequantize().T, get_tolerance(rounds_activations=False))


def test_state_version_1_loads():
    saved = torch.load(ROOT / "tests/data/weights-v1.pt", weights_only=True)
    assert [weight.format for weight, _ in saved] == ["int8", "int8", "int4", "int4", "int8"]
    for weight, values in saved:
        assert torch.equal(weight.dequantize(), values)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state.update(version=99), "upgrade qfx"),
        (lambda state: state["spec"].update(shape=(4800, 64)), "is corrupt"),
        (lambda state: state["spec"].update(shape=("48); exit(", 64)), "is corrupt"),
        (lambda state: state["spec"].update(balanced="yes"), "is corrupt"),
        (lambda state: state["parts"].pop("scales"), "is corrupt"),
        (lambda state: state.update(view=((48, 64), (64, 1), 64)), "is corrupt"),
    ],
)
def test_corrupt_state_raises(corrupt, message):
    _, (state,) = create_linear().weight.__reduce_ex__(2)
    corrupt(state)
    with pytest.raises(qfx.QfxError, match=message):
        restore_weight(state)


@pytest.mark.parametrize("quantize_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("run_mode", [torch.enable_grad, torch.inference_mode])
def test_grad_mode_may_differ_between_quantizing_and_running(quantize_mode, run_mode):
    model, ids = TinyLanguageModel(), torch.tensor([[1, 2, 3]])
    with quantize_mode():
        qfx.quantize(model)
    reference = create_reference(model)
    with run_mode():
        assert_near(model(ids), reference(ids), get_tolerance())


def test_gradients_pass_through_to_the_input():
    layer, x = create_linear("int4"), torch.randn(3, 64, requires_grad=True)
    with torch.enable_grad():
        actual, expected = (torch.autograd.grad(module(x).sum(), x)[0] for module in (layer, create_reference(layer)))
    torch.testing.assert_close(actual, expected)


def test_vmap_and_autocast_act_as_on_float_weights():
    layer, x = create_linear(), torch.randn(5, 3, 64)
    reference = create_reference(layer)
    assert_near(torch.vmap(layer)(x), reference(x), get_tolerance())
    with torch.autocast("cpu"):
        assert_near(layer(x), reference(x), get_tolerance(dtype=torch.bfloat16))
    assert layer(x).dtype == torch.float32


def test_invalid_input_errors_name_the_weight():
    model = qfx.quantize(TinyLanguageModel())
    with pytest.raises(qfx.QfxError, match=r"layers.0.up.weight takes inputs of width 64.*\(2, 63\)"):
        model.layers[0](torch.randn(2, 63))
    with pytest.raises(RuntimeError, match="dtype"):
        model.layers[0].up(torch.randn(2, 64).half())
    for index in (-1, 300, 303, 1000):
        with pytest.raises(IndexError, match="300 rows"):
            model(torch.tensor([index]))
    assert F.embedding(torch.tensor(299), model.embed.weight).shape == (64,)
