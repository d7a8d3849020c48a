"""A warm call skips Dynamo and Inductor's Python wrapper, and must still detect every change that they would."""

import contextlib
import copy
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

import qfx
from qfx.compiler.block_compiler import BlockCompiler
from qfx.compiler.fast_path.native import compile_native_wrapper
from qfx.compiler.fast_path.replay import Replay
from tests.helpers import LinearWrapper, assert_near, create_reference, get_tolerance, run_python
from tests.language_models import create_llama

GAIN = 1.0


class ScaledBlock(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(64), 0.5
        self.first, self.second, self.third = (nn.Linear(64, 64, bias=False) for _ in range(3))

    def forward(self, x):
        hidden = self.second(F.gelu(self.first(self.norm(x))))
        return x + self.third(hidden) * (self.scale * GAIN) + self.shift


@pytest.fixture
def dynamo_calls(monkeypatch):
    calls, original = [], BlockCompiler.__call__
    monkeypatch.setattr(BlockCompiler, "__call__", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.fixture
def warm_model_and_input(dynamo_calls):
    model, x = nn.Sequential(ScaledBlock(), ScaledBlock(), ScaledBlock()), torch.randn(3, 64)
    for block in model:
        block.second.weight = block.first.weight
    qfx.quantize_compile(model)
    model(x)
    dynamo_calls.clear()
    assert_near(model(x), create_reference(model)(x), get_tolerance())
    assert not dynamo_calls
    return model, x


def test_a_warm_block_is_one_call_into_cpp(warm_model_and_input):
    model, x = warm_model_and_input
    earlier_output, c_calls = model(x), []
    expected_earlier_output = earlier_output.clone()
    for row_count in (2, 70, 3):
        x = torch.randn(row_count, 64)
        sys.setprofile(lambda frame, event, function: event == "c_call" and c_calls.append(function.__name__))
        try:
            result = model(x)
        finally:
            sys.setprofile(None)
        assert_near(result, create_reference(model)(x), get_tolerance())
    assert c_calls.count("kernel") == 9
    assert torch.equal(earlier_output, expected_earlier_output)


def create_quantized_weight(format="int8"):
    return qfx.quantize(nn.Linear(64, 64), format, activations="exact").weight


CHANGES = {
    "attribute": lambda block: setattr(block, "scale", 2.0),
    "hook": lambda block: block.first.register_forward_hook(lambda module, args, output: output * 3),
    "weight": lambda block: setattr(block.third, "weight", create_quantized_weight()),
    "format": lambda block: setattr(block.third.weight, "data", create_quantized_weight("int4")),
    "transposed": lambda block: setattr(block.third.weight, "data", block.third.weight.t()),
    "float weight": lambda block: setattr(block.third, "weight", nn.Parameter(torch.randn(64, 64) / 8)),
    "untied": lambda block: setattr(block.second, "weight", create_quantized_weight()),
    "bias": lambda block: setattr(block.third, "bias", nn.Parameter(torch.ones(64))),
    "module": lambda block: setattr(block, "norm", nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_block_takes_effect(warm_model_and_input, change):
    model, x = warm_model_and_input
    before = model(x)
    CHANGES[change](model[1])
    for _ in range(2):
        assert_near(model(x), create_reference(model)(x), get_tolerance())
    assert not torch.allclose(model(x), before, atol=1e-2)


@pytest.mark.parametrize("name", ["GAIN", "shift"])
def test_state_that_changes_between_two_blocks(warm_model_and_input, monkeypatch, name):
    model, x = warm_model_and_input
    owner, results = sys.modules[__name__] if name == "GAIN" else ScaledBlock, []
    for blocks in (model, create_reference(model)):
        with monkeypatch.context() as patch:
            hidden = blocks[0](x)
            patch.setattr(owner, name, 4.0)
            results.append(blocks[1](hidden))
    assert_near(*results, get_tolerance())


def test_a_patched_torch_function_takes_effect(warm_model_and_input, monkeypatch):
    model, x = warm_model_and_input
    monkeypatch.setattr(F, "gelu", torch.tanh)
    assert_near(model(x), create_reference(model)(x), get_tolerance())


@pytest.fixture
def warm_llama():
    model, ids = qfx.quantize_compile(create_llama()).model, torch.randint(300, (1, 5))
    model(ids, use_cache=False)
    return model, ids


def test_the_blocks_of_a_transformers_model_check_library_guards_once(warm_llama, dynamo_calls):
    model, ids = warm_llama
    with mock.patch.object(Replay, "_is_active_in_dynamo", return_value=True) as full_check:
        for call_count in (1, 2):
            model(ids, use_cache=False)
            assert full_check.call_count == call_count
    assert not dynamo_calls
    assert vars(qfx.dequantize(model)).keys() == vars(create_llama().model).keys()
    assert not model._forward_pre_hooks


def test_a_block_attribute_that_aliased_a_global_is_checked_in_each_block():
    model, ids = qfx.quantize_compile(create_llama()).model, torch.randint(300, (1, 5))
    activation = nn.Tanh()
    for block in model.layers:
        block.mlp.act_fn = activation

    def apply_rotary(query, key, *args):
        return activation(query), key

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", apply_rotary):
        for _ in range(2):
            model(ids, use_cache=False)
        model.layers[1].mlp.act_fn = nn.ReLU()
        assert_near(*(module(ids, use_cache=False)[0] for module in (model, create_reference(model))), get_tolerance())


def double_mlp_output(module, args, output):
    return output * 2 if isinstance(module, modeling_llama.LlamaMLP) else None


def double_mlp_input(module, args):
    return (args[0] * 2,) if isinstance(module, modeling_llama.LlamaMLP) else None


GLOBAL_CHANGES = {
    "hook": lambda: nn.modules.module.register_module_forward_hook(double_mlp_output),
    "pre-hook": lambda: nn.modules.module.register_module_forward_pre_hook(double_mlp_input),
    "rotary function": lambda: mock.patch.object(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    "helper function": lambda: mock.patch.object(modeling_llama, "rotate_half", lambda x: x),
}


@pytest.mark.parametrize("change", GLOBAL_CHANGES)
def test_a_global_change_takes_effect_until_it_is_undone(warm_llama, change):
    model, ids = warm_llama
    reference, before = create_reference(model), model(ids, use_cache=False)[0]
    with GLOBAL_CHANGES[change]():
        changed = model(ids, use_cache=False)[0]
        assert_near(changed, reference(ids, use_cache=False)[0], get_tolerance())
    assert not torch.allclose(changed, before, atol=1e-2)
    assert torch.equal(model(ids, use_cache=False)[0], before)


def test_a_global_backward_hook_runs_after_a_compile_with_gradients():
    model, x, modules = qfx.quantize_compile(ScaledBlock()), torch.randn(3, 64, requires_grad=True), []
    with torch.enable_grad():
        model(x)
        with nn.modules.module.register_module_full_backward_pre_hook(lambda module, _: modules.append(module)):
            model(x).sum().backward()
    assert model.third in modules


def patch_mlp_class():
    return mock.patch.object(modeling_llama.LlamaMLP, "forward", lambda mlp, x: x)


def run_with_custom_loop(model, ids):
    hidden_states = model.embed_tokens(ids)
    position_embeddings = model.rotary_emb(hidden_states, torch.arange(ids.shape[1])[None])
    for _ in range(2):  # the first pass compiles for these arguments
        first_output = model.layers[0](hidden_states, position_embeddings=position_embeddings)
        model.layers[1](first_output, position_embeddings=position_embeddings)
    first_output = model.layers[0](hidden_states, position_embeddings=position_embeddings)
    with patch_mlp_class():
        return model.layers[1](first_output, position_embeddings=position_embeddings)


def run_with_hooks(model, ids):
    patch = patch_mlp_class()
    model.layers[1].register_forward_pre_hook(lambda *_: patch.start() and None)
    model.layers[1].register_forward_hook(lambda *_: patch.stop() or None)
    return model(ids, use_cache=False).last_hidden_state


def run_with_wrapped_forward(model, ids):
    model.layers[1].forward = patch_mlp_class()(functools.partial(model.layers[1].forward))
    return model(ids, use_cache=False).last_hidden_state


class PatchingWrapper(nn.Sequential):
    def forward(self, *args, **kwargs):
        with patch_mlp_class():
            return self[0](*args, **kwargs)


def run_with_wrapper_module(model, ids):
    model.layers[1] = PatchingWrapper(model.layers[1])
    return model(ids, use_cache=False).last_hidden_state


def run_blocks_with_patch(model, arguments):
    """Runs the last two blocks on the recorded `arguments` of a block, and patches a class between them."""
    args, kwargs = arguments
    hidden_states = model.layers[-2](*args, **kwargs)
    with patch_mlp_class():
        return model.layers[-1](hidden_states, *args[1:], **kwargs)


def record_block_arguments(model, ids):
    calls = []
    with model.layers[0].register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(ids, use_cache=False)
    return calls[0]


def run_after_interrupted_pass(model, ids):
    def interrupt(frame, event, argument):
        if event == "call" and frame.f_locals.get("self") is model.layers[-2]:
            raise KeyboardInterrupt

    arguments = record_block_arguments(model, ids)
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            model(ids, use_cache=False)
    finally:
        sys.setprofile(None)
    return run_blocks_with_patch(model, arguments)


def run_after_failed_pass(model, ids):
    arguments = record_block_arguments(model, ids)
    with pytest.raises(IndexError):
        model(ids + 300, use_cache=False)
    return run_blocks_with_patch(model, arguments)


def run_inside_embedding_hook(model, ids):
    arguments, outputs = record_block_arguments(model, ids), []
    model.embed_tokens.register_forward_hook(lambda *_: outputs.append(run_blocks_with_patch(model, arguments)))
    model(ids, use_cache=False)
    return outputs[0]


def run_with_patched_call(model, ids):
    def call_block(block, *args, **kwargs):
        with patch_mlp_class() if block is model.layers[1] else contextlib.nullcontext():
            return nn.Module.__call__(block, *args, **kwargs)

    with mock.patch.object(modeling_llama.LlamaDecoderLayer, "__call__", call_block):
        return model(ids, use_cache=False).last_hidden_state


@pytest.mark.parametrize(
    "run",
    [
        run_with_custom_loop,
        run_with_hooks,
        run_with_wrapped_forward,
        run_with_wrapper_module,
        run_after_interrupted_pass,
        run_after_failed_pass,
        run_inside_embedding_hook,
        run_with_patched_call,
    ],
)
def test_a_library_class_that_is_patched_between_two_blocks(warm_llama, run):
    model, ids = warm_llama
    reference = create_reference(model)
    assert_near(run(model, ids), run(reference, ids), get_tolerance())


def test_the_environment_variable_disables_every_fast_path():
    script = """
        import torch, qfx
        from tests.helpers import Block, assert_near, create_reference, get_tolerance
        from qfx.compiler.backend.entry_point import last_graphs
        torch.set_grad_enabled(False)
        model, x = qfx.quantize_compile(Block()), torch.randn(3, 64)
        for _ in range(2):
            assert_near(model(x), create_reference(model)(x), get_tolerance())
        assert not model.forward.compiler.replays and not last_graphs.executed.compiled_callable.is_direct
    """
    run_python(script, QFX_FAST_PATH="0")


def test_a_dispatch_mode_sees_the_ops(warm_model_and_input):
    model, x = warm_model_and_input
    ops = []

    class OpLogger(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(func)
            return func(*args, **(kwargs or {}))

    with OpLogger():
        model(x)
    assert ops.count(torch.ops.aten.gelu.default) == 3


@pytest.mark.parametrize("name", ["gain", "requires_grad"])
def test_a_changed_weight_attribute_takes_effect(name):
    model = qfx.quantize_compile(
        LinearWrapper(lambda linear, x: linear(x) * (2 if getattr(linear.weight, name) else 1))
    )
    x, results = torch.randn(3, 64), []
    for value in (False, False, True):
        setattr(model.linear.weight, name, value)
        results.append(model(x))
    assert torch.equal(results[1] * 2, results[2])


def test_a_custom_op_with_a_wrong_fake_is_still_caught():
    @torch.library.custom_op("qfx_tests::to_column_major", mutates_args=())
    def to_column_major(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T

    to_column_major.register_fake(lambda x: x.new_empty(x.shape))
    with pytest.raises(AssertionError, match="stride"):
        qfx.quantize_compile(LinearWrapper(lambda linear, x: linear(to_column_major(x))))(torch.randn(3, 64))


def test_dynamo_stance_and_reset_apply_to_a_warm_call(warm_model_and_input, dynamo_calls):
    model, x = warm_model_and_input
    with torch.compiler.set_stance("force_eager"):
        model(x)
    assert len(dynamo_calls) == 3
    model(x)
    torch.compiler.reset()
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        model(x)


def test_gradients_and_another_dtype_after_a_warm_call(warm_model_and_input):
    model, x = warm_model_and_input
    reference = create_reference(model)
    with torch.enable_grad():
        x.requires_grad_()
        gradients = [torch.autograd.grad(module(x).square().sum(), x)[0] for module in (model, reference)]
    assert_near(*gradients, 2 * get_tolerance())
    assert_near(
        copy.deepcopy(model).bfloat16()(x.bfloat16()).float(), reference(x), 2 * get_tolerance(dtype=torch.bfloat16)
    )


def test_aliased_outputs_and_mutated_inputs():
    def accumulate_output(linear, x, total):
        total.add_(linear(x))
        return x[1:], total, linear(x)

    model = qfx.quantize_compile(LinearWrapper(accumulate_output))
    reference, x, total, expected = create_reference(model), torch.randn(3, 64), torch.zeros(3, 64), torch.zeros(3, 64)
    for _ in range(3):
        version = total._version
        view, returned_total, output = model(x, total)
        assert view._base is x and returned_total is total and total._version > version
        assert_near(output, reference(x, expected)[2], get_tolerance())
        assert_near(total, expected, get_tolerance())


def test_an_out_of_range_token_id_raises_after_a_warm_call():
    model = nn.Sequential(nn.Embedding(300, 64), ScaledBlock())
    compiled, ids = torch.compile(model, backend="qfx"), torch.tensor([[1, 2, 299]])
    assert torch.equal(compiled(ids), compiled(ids))
    with pytest.raises(IndexError, match="300"):
        compiled(ids + 1)


@pytest.mark.parametrize("line", ["if size > 2: pass", "if size == 2: pass", "size / 2", "x.sum()", "torch.ops.aten"])
def test_a_wrapper_that_does_more_than_call_kernels_is_not_translated(line):
    namespace = {"torch": torch}
    exec(f"def call(args):\n    x, size = args\n    {line}\n    return (x,)", namespace)
    assert compile_native_wrapper(namespace["call"], [torch.ones(3), 3]) is None
