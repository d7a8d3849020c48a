"""A change to the model takes effect at the next `generate()`, by a new capture or on the fallback path."""

import contextlib
import copy
import functools
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import qfx
from qfx.compiler import library_code
from tests.decode.models import (
    NEW_TOKEN_COUNT,
    assert_matches_reference,
    assert_same_cache,
    assert_same_logits,
    create_float_model,
    create_model,
    create_prompt,
    explain_decode_steps,
    generate_same_tokens,
    generate_with_logits,
)
from tests.helpers import TRITON_DEVICE, create_reference

pytestmark = pytest.mark.usefixtures("eager_blocks")
STEP_COUNT = NEW_TOKEN_COUNT - 1


def assert_matches_fallback_path(model, inputs, **settings):
    output = generate_with_logits(model, inputs, **settings)
    assert_same_logits(output, generate_same_tokens(model, inputs, output, **settings | {"disable_compile": True}))
    return output


def get_mlp(model):
    return model.model.layers[1].mlp


RECAPTURED_CHANGES = {
    "quantized weight": lambda model: setattr(get_mlp(model).up_proj, "weight", get_mlp(model).gate_proj.weight),
    "float weight": lambda model: setattr(model.model.norm, "weight", nn.Parameter(model.model.norm.weight * 2)),
    "weight data": lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight * 2),
    "buffer": lambda model: setattr(model.model.rotary_emb, "inv_freq", model.model.rotary_emb.inv_freq * 3),
    "module": lambda model: setattr(get_mlp(model), "act_fn", nn.Tanh()),
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "attention implementation": lambda model: model.set_attn_implementation("eager"),
}


@pytest.mark.parametrize("change", RECAPTURED_CHANGES)
def test_change_causes_a_new_capture(change, counts):
    model, inputs = create_model(), create_prompt()
    generate_with_logits(model, inputs)
    RECAPTURED_CHANGES[change](model)
    assert_matches_reference(model, inputs)
    assert (counts.captures, counts.replays) == (2, 2 * STEP_COUNT)


def test_weights_that_are_written_in_place_take_effect(counts):
    model, inputs = create_model(), create_prompt()
    generate_with_logits(model, inputs)
    model.load_state_dict(create_model().state_dict())
    model.model.norm.weight.mul_(2)
    assert_matches_reference(model, inputs)
    assert counts.replays == 2 * STEP_COUNT


def test_adapters_are_replayed_and_can_be_switched(counts):
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(create_model(), config), create_prompt()
    model.add_adapter("second", config)
    model.eval()

    @contextlib.contextmanager
    def select_second_adapter():
        model.set_adapter("second")
        yield

    rescale = functools.partial(peft.helpers.rescale_adapter_scale, model, 3.0)
    for context in (contextlib.nullcontext, select_second_adapter, rescale, model.disable_adapter):
        with context():
            assert_matches_fallback_path(model, inputs)
    assert (counts.captures, counts.replays) == (4, 4 * STEP_COUNT)


class StepCounter:
    """Python state that differs at each step of a `generate()` call."""

    count = 0

    def scale(self, tensor):
        self.count = 1 if tensor.shape[-2] > 1 else self.count + 1
        return tensor * self.count


class CountingActivation(nn.Module, StepCounter):
    def forward(self, hidden_states):
        return self.scale(hidden_states)


def add_hook(model, monkeypatch):
    counter = StepCounter()
    return model.lm_head.register_forward_hook(lambda module, args, output: counter.scale(output) * 0 + output * 2)


def add_global_hook(model, monkeypatch):
    def scale_input(module, args):
        return (args[0] * 2,) if module is get_mlp(model) else None

    return nn.modules.module.register_module_forward_pre_hook(scale_input)


def patch_instance(model, monkeypatch):
    get_mlp(model).forward = StepCounter().scale


def patch_class(model, monkeypatch):
    counter, forward = StepCounter(), modeling_llama.LlamaRMSNorm.forward
    patched = functools.wraps(forward)(lambda module, tensor: counter.scale(forward(module, tensor)).tanh())
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", patched)


def patch_function(model, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda tensor: tensor)


def patch_torch_function(model, monkeypatch):
    counter, rsqrt = StepCounter(), torch.rsqrt
    monkeypatch.setattr(torch, "rsqrt", lambda tensor: counter.scale(rsqrt(tensor)))


def patch_tensor_method(model, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pow", lambda tensor, exponent: tensor.abs())


def patch_mask_function(model, monkeypatch):
    def create_window_mask(**arguments):
        mask_function = masking_utils.sliding_window_causal_mask_function(2)
        return masking_utils.sdpa_mask(**arguments | {"mask_function": mask_function, "allow_is_causal_skip": False})

    monkeypatch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "sdpa", create_window_mask)


def patch_cache_method(model, monkeypatch):
    get_mask_sizes = transformers.DynamicLayer.get_mask_sizes
    monkeypatch.setattr(transformers.DynamicLayer, "get_mask_sizes", lambda *arguments: get_mask_sizes(*arguments))


def add_custom_module(model, monkeypatch):
    get_mlp(model).act_fn = CountingActivation().eval()


def enable_training(model, monkeypatch):
    get_mlp(model).train()


def enable_autocast(model, monkeypatch):
    return torch.autocast(TRITON_DEVICE, torch.bfloat16)


def enable_inductor_graphs(model, monkeypatch):
    qfx.quantize_compile(model, mode="reduce-overhead")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_hook, "lm_head has a forward hook"),
        (add_global_hook, "a global forward hook"),
        (patch_instance, "model.layers.1.mlp has a patched forward"),
        (patch_class, "LlamaRMSNorm.forward is not code from"),
        (patch_function, "modeling_llama.rotate_half is not code from"),
        (patch_torch_function, "torch.rsqrt is not code from"),
        (patch_tensor_method, "torch.Tensor.pow is not code from"),
        (patch_mask_function, "ALL_MASK_ATTENTION_FUNCTIONS.sdpa is not code from"),
        (patch_cache_method, "DynamicLayer.get_mask_sizes is not code from"),
        (add_custom_module, "is not code from"),
        (enable_training, "model.layers.1.mlp is in training mode"),
        (enable_autocast, "autocast"),
        (enable_inductor_graphs, "Inductor's CUDA graphs"),
    ],
)
def test_change_selects_the_fallback_path(change, reason, counts, monkeypatch):
    model, inputs = create_model(), create_prompt()
    generate_with_logits(model, inputs)
    with change(model, monkeypatch) or contextlib.nullcontext():
        assert_matches_fallback_path(model, inputs)
        (path,) = explain_decode_steps(model, inputs)
    assert path.startswith("not replayed, because") and reason in path
    assert (counts.captures, counts.replays) == (1, STEP_COUNT)


@pytest.mark.parametrize("change_length", [5, 8])
@pytest.mark.parametrize("change", ["attribute", "weight data", "hook"])
def test_a_change_by_a_callback_takes_effect_at_the_next_step(change, change_length, counts):
    def generate_with_change(model):
        def apply_change(input_ids, scores):
            if input_ids.shape[1] == change_length:
                add_hook(model, None) if change == "hook" else RECAPTURED_CHANGES[change](model)
            return torch.zeros_like(scores)

        return generate_with_logits(model, inputs, logits_processor=[apply_change])

    model, inputs = create_model(), create_prompt()
    reference = create_reference(model)
    assert_same_logits(generate_with_change(model), generate_with_change(reference))
    assert counts.replays == (3 if change_length == 8 else 0 if change == "hook" else STEP_COUNT)


@pytest.mark.parametrize("patch", [patch_class, patch_function, patch_torch_function, patch_mask_function])
def test_a_patch_by_a_callback_takes_effect_at_the_next_step(patch, counts):
    def generate_with_patch(model):
        def apply_patch(input_ids, scores):
            if input_ids.shape[1] == 8:
                patch(model, monkeypatch)
            return torch.zeros_like(scores)

        with pytest.MonkeyPatch.context() as monkeypatch:
            return generate_with_logits(model, inputs, logits_processor=[apply_patch])

    model, inputs = create_model(), create_prompt()
    assert_same_logits(generate_with_patch(model), generate_with_patch(create_reference(model)))
    assert counts.replays == 3


@pytest.mark.parametrize("access", ["read", "write"])
def test_a_callback_can_use_a_cache_layer_that_it_got_before_the_call(access, counts):
    def generate_with_access(model):
        def access_layer(input_ids, scores):
            if input_ids.shape[1] == 8:
                if access == "read":
                    layer.values.mul_(2)
                else:
                    layer.values = torch.ones(values_shape, device=TRITON_DEVICE)
            return torch.zeros_like(scores)

        cache = transformers.DynamicCache(config=model.config)
        layer = cache.layers[1]
        return generate_with_logits(model, inputs, cache=cache, logits_processor=[access_layer])

    model, inputs = create_model(), create_prompt()
    values_shape = len(inputs["input_ids"]), model.config.num_key_value_heads, 8, model.config.head_dim
    assert_same_logits(generate_with_access(model), generate_with_access(create_reference(model)))
    assert counts.replays == 3


def test_a_patched_shallow_copy_runs_its_own_code(counts):
    model, inputs = create_model(), create_prompt()
    duplicate = copy.copy(model)

    @functools.wraps(model.forward)
    def forward(**arguments):
        output = model.forward(**arguments)
        output.logits = -output.logits
        return output

    duplicate.forward = forward
    assert_matches_fallback_path(duplicate, inputs)
    assert counts.replays == 0


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"disable_compile": True}, "disable_compile=True"),
        ({"use_cache": False}, "use_cache=False"),
        ({"output_hidden_states": True}, "output_hidden_states=True"),
        ({"output_attentions": True}, "output_attentions=True"),
        ({"prompt_lookup_num_tokens": 2}, "assisted_generation"),
        ({"num_beams": 2}, "beam_search"),
    ],
)
def test_option_selects_the_fallback_path(settings, reason, counts):
    model, inputs = create_model(), create_prompt()
    actual, expected = (
        module.generate(**inputs, max_new_tokens=4, **settings) for module in (model, create_reference(model))
    )
    assert torch.equal(actual, expected)
    (path,) = explain_decode_steps(model, inputs, **settings)
    assert reason in path
    assert counts.captures == 0


def test_hidden_states_do_not_disable_later_replays(counts):
    model, inputs = create_model(), create_prompt()
    assert len(generate_with_logits(model, inputs, output_hidden_states=True).hidden_states) == NEW_TOKEN_COUNT
    assert_matches_reference(model, inputs)
    assert counts.replays == STEP_COUNT


def test_dynamic_rope_selects_the_fallback_path(counts):
    rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model, inputs = create_model(rope_parameters=rope_parameters, max_position_embeddings=7), create_prompt()
    assert_matches_reference(model, inputs)
    assert "rope_type='dynamic'" in explain_decode_steps(model, inputs)[0]
    assert counts.captures == 0


@pytest.mark.parametrize("owner", [transformers.DynamicCache, transformers.DynamicLayer])
def test_a_patched_cache_update_selects_the_fallback_path(owner, monkeypatch):
    update = owner.update

    @functools.wraps(update)
    def update_with_scaled_values(self, keys, values, *args, **kwargs):
        return update(self, keys, values * 2, *args, **kwargs)

    monkeypatch.setattr(owner, "update", update_with_scaled_values)
    model, inputs = create_model(), create_prompt()
    assert_matches_reference(model, inputs)
    (decode_path,) = explain_decode_steps(model, inputs)
    assert decode_path == f"not replayed, because {owner.__name__}.update is not transformers' own"


def test_a_cache_without_the_models_window_selects_the_fallback_path(counts):
    model = create_model("mistral", sliding_window=4)
    assert_matches_reference(model, create_prompt(), cache=transformers.DynamicCache())
    assert counts.captures == 0


def test_a_static_cache_and_an_uncompiled_model_are_not_captured(counts):
    assert_matches_reference(create_model(), create_prompt(), cache_implementation="static")
    assert_matches_reference(qfx.quantize(create_float_model().to(TRITON_DEVICE), kernels="reference"), create_prompt())
    assert counts.captures == 0


@pytest.fixture
def library_test_modules(monkeypatch):
    """Treats this file's modules as library code."""
    monkeypatch.setattr(library_code, "_LIBRARY_PACKAGES", library_code._LIBRARY_PACKAGES | {"tests"})


class HostReadingActivation(nn.Module):
    def forward(self, hidden_states):
        return hidden_states / hidden_states.abs().max().item()


@pytest.mark.parametrize(("model_type", "changes"), [("llama", {}), ("lfm2", {"full_attn_idxs": [1]})])
def test_a_failed_capture_warns_once_and_gives_the_right_result(model_type, changes, counts, library_test_modules):
    model, inputs = create_model(model_type, **changes), create_prompt()
    model.lm_head = nn.Sequential(HostReadingActivation(), model.lm_head).eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            output, expected = assert_matches_reference(model, inputs, do_sample=True)
            assert_same_cache(output.cache, expected.cache)
    assert ["its capture failed" in str(item.message) for item in caught if item.category is qfx.QfxWarning] == [True]
    assert "its capture failed" in explain_decode_steps(model, inputs)[0]
    assert (counts.captures, counts.replays) == (1, 0)

    model.lm_head = model.lm_head[1]
    assert_matches_reference(model, inputs, do_sample=True)
    assert counts.replays == STEP_COUNT


def test_a_layer_that_a_step_does_not_append_to_is_detected(counts, library_test_modules, monkeypatch):
    """As in Mllama, whose cross-attention layers fill their part of the cache in the prefill."""

    def attend_to_prompt(module, hidden_states, cache, **kwargs):
        if module.layer_idx == 0 or hidden_states.shape[1] > 1:
            return forward(module, hidden_states=hidden_states, cache=cache, **kwargs)
        return hidden_states * cache.layers[1].values.mean(), None

    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", attend_to_prompt)
    assert_matches_reference(create_model(), create_prompt())
    assert (counts.captures, counts.replays) == (1, 0)


def test_python_state_that_a_step_changes_is_detected(counts, library_test_modules):
    model, inputs = create_model(), create_prompt()
    get_mlp(model).act_fn = CountingActivation().eval()
    assert_matches_reference(model, inputs)
    assert "changes the state of the model's modules" in explain_decode_steps(model, inputs)[0]
    assert counts.replays == 0
