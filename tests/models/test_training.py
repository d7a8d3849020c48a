"""Training and merging adapters on a quantized base model."""

import copy
import pickle

import diffusers
import peft
import pytest
import torch
import transformers

import qfx
from bench.common.architectures import ARCHITECTURES
from tests.helpers import assert_all_fused, assert_near, create_reference, get_statuses


def add_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def compute_adapter_gradients(model, ids, saved):
    with torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if "lora_" in name}


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: add_adapters(qfx.quantize(model, "int4", activations="exact")),
        lambda model: add_adapters(qfx.quantize_compile(model, "int4", activations="exact")),
        lambda model: qfx.quantize_compile(add_adapters(model), "int4", activations="exact"),
    ],
    ids=["eager", "adapters_last", "adapters_first"],
)
def test_adapters_get_the_gradients_of_the_reference(prepare):
    model, inputs = ARCHITECTURES["llama"].build()
    model, ids, saved = prepare(model).train(), inputs["input_ids"], []
    expected, actual = (
        compute_adapter_gradients(create_reference(model), ids, []),
        compute_adapter_gradients(model, ids, saved),
    )
    assert len(actual) == 28
    for name, gradient in actual.items():
        assert_near(gradient, expected[name], 1e-4)
    shapes = {frozenset(weight.shape) for weight in model.parameters() if isinstance(weight, qfx.QuantizedTensor)}
    saved_floats = [
        tensor for tensor in saved if tensor.is_floating_point() and not isinstance(tensor, qfx.QuantizedTensor)
    ]
    assert saved_floats and not any(tensor.ndim == 2 and frozenset(tensor.shape) in shapes for tensor in saved_floats)
    for name, status in get_statuses(qfx.explain(model, ids)).items():
        assert status == ("float" if "lora_" in name else "fused")


TARGETS = ["q_proj", "down_proj", "c_attn"]
ADAPTER_CONFIGS = {
    "lora": lambda: peft.LoraConfig(target_modules=TARGETS),
    "dora": lambda: peft.LoraConfig(target_modules=TARGETS, use_dora=True),
    "pissa": lambda: peft.LoraConfig(target_modules=TARGETS, init_lora_weights="pissa"),
    "ia3": lambda: peft.IA3Config(target_modules=TARGETS, feedforward_modules=["down_proj"]),
    "oft": lambda: peft.OFTConfig(target_modules=TARGETS, oft_block_size=16),
    "loha": lambda: peft.LoHaConfig(target_modules=TARGETS),
    "glora": lambda: peft.GloraConfig(target_modules=TARGETS),
    "tied_tokens": lambda: peft.LoraConfig(target_modules=TARGETS, trainable_token_indices=[3, 4]),
}
INPUT_IDS = torch.arange(3, 21).view(2, 9)


def create_tied_model(architecture="llama", entry_point=qfx.quantize):
    torch.manual_seed(0)
    options = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    options |= {"intermediate_size": 128, "initializer_range": 0.1, "tie_word_embeddings": True}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **options))
    return entry_point(model.eval(), "int4", calibration=None, activations="exact")


def add_perturbed_adapters(model, method):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, ADAPTER_CONFIGS[method]()).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.01 * torch.randn_like(weight))
    return model


def find_written_layers(model):
    layers = qfx.explain(model, INPUT_IDS).layers
    return {layer.name for layer in layers if layer.status == "float" and "was written to" in layer.reason}


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(
    ("architecture", "method"),
    [*(("llama", method) for method in ADAPTER_CONFIGS), ("gpt2", "lora"), ("gpt2", "dora"), ("gpt2", "pissa")],
)
def test_merging_gives_the_outputs_of_the_adapted_reference(architecture, method, safe_merge):
    base = create_tied_model(architecture)
    base_logits = base(INPUT_IDS).logits
    expected = add_perturbed_adapters(create_reference(base), method)(INPUT_IDS).logits
    assert (base_logits - expected).norm() > 1e-3 * expected.norm()
    model = add_perturbed_adapters(base, method)
    model.merge_adapter(safe_merge=safe_merge)
    assert_near(model(INPUT_IDS).logits, expected, 1e-4)
    model.unmerge_adapter()
    assert_near(model(INPUT_IDS).logits, expected, 1e-4)
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_near(merged(INPUT_IDS).logits, expected, 1e-4)
    assert merged.config.tie_word_embeddings and merged.lm_head.weight is merged.get_input_embeddings().weight


def test_merging_takes_effect_in_a_warm_compiled_model():
    base = create_tied_model(entry_point=qfx.quantize_compile)
    expected = add_perturbed_adapters(create_reference(create_tied_model()), "dora")(INPUT_IDS).logits
    for _ in range(3):  # the later calls take the fast path
        base(INPUT_IDS, use_cache=False)
    merged = add_perturbed_adapters(base, "dora").merge_and_unload()
    assert_near(merged(INPUT_IDS, use_cache=False).logits, expected, 1e-4)


def test_a_merged_model_is_reported_saved_copied_and_quantized_again(tmp_path):
    merged = add_perturbed_adapters(create_tied_model(), "lora").merge_and_unload()
    expected = merged(INPUT_IDS).logits
    written = {name for name, _ in merged.named_parameters() if name.split(".")[-2] in TARGETS}
    merged.save_pretrained(tmp_path)
    copies = [qfx.from_pretrained(tmp_path), copy.deepcopy(merged), pickle.loads(pickle.dumps(merged))]
    for model in (merged, *copies):
        assert find_written_layers(model) == written
        assert_near(model(INPUT_IDS).logits, expected, 1e-5)
    assert not find_written_layers(qfx.dequantize(copy.deepcopy(merged)))

    layer = merged.model.layers[0].mlp.down_proj
    expected_weight = qfx.quantize(torch.nn.Linear(128, 64, bias=False), "int4")
    expected_weight.load_state_dict({"weight": layer.weight})
    qfx.quantize(merged, "int4", calibration=None)
    assert torch.equal(layer.weight, expected_weight.weight)
    assert_all_fused(qfx.explain(merged, INPUT_IDS))


def test_fusing_a_diffusers_lora_gives_the_adapted_outputs():
    options = {"num_attention_heads": 2, "attention_head_dim": 32, "in_channels": 4, "sample_size": 8, "num_layers": 1}
    model = qfx.quantize(
        diffusers.SD3Transformer2DModel(
            **options, joint_attention_dim=64, caption_projection_dim=64, pooled_projection_dim=64, out_channels=4
        ).eval(),
        "int4",
        activations="exact",
    )
    inputs = torch.randn(1, 4, 8, 8), torch.randn(1, 5, 64), torch.randn(1, 64), torch.tensor([3])
    base_output = model(*inputs).sample
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v", "pos_embed.proj"], init_lora_weights=False))
    expected = create_reference(model)(*inputs).sample
    model.fuse_lora()
    assert_near(model(*inputs).sample, expected, 1e-5)
    model.unfuse_lora()
    model.unload_lora()
    assert_near(model(*inputs).sample, base_output, 1e-5)
    assert (base_output - expected).norm() > 1e-3 * expected.norm()


def test_classifier_head_is_trained_with_the_adapters():
    config = ARCHITECTURES["llama"].build()[0].config
    base = qfx.quantize(transformers.LlamaForSequenceClassification(config))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    head = model.score.modules_to_save["default"].weight
    assert type(head) is torch.nn.Parameter and torch.equal(head, model.score.original_module.weight.dequantize())
    with torch.enable_grad():
        model(torch.tensor([[5, 6, 7]]), labels=torch.tensor([1])).loss.backward()
    assert head.grad.any()


def test_adapter_parameters_without_a_module_stay_float():
    class LoraLinear(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + x @ self.lora_A.T @ self.lora_B.T

    layer = LoraLinear(64, 64)
    layer.lora_A, layer.lora_B = torch.nn.Parameter(torch.randn(4, 64)), torch.nn.Parameter(torch.zeros(64, 4))
    report = qfx.explain(qfx.quantize_compile(layer), torch.randn(3, 64))
    assert get_statuses(report) == {"weight": "fused", "lora_A": "float", "lora_B": "float"}
