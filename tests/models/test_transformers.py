"""transformers' features on small quantized models with random weights."""

import copy
import threading

import pytest
import torch
import transformers

import qfx
from bench.common.architectures import ARCHITECTURES
from tests.helpers import assert_all_fused, assert_near, create_reference, get_statuses, get_tolerance, run_python
from tests.language_models import GREEDY_OPTIONS, SMALL_CONFIG, assert_generates_as_reference, create_gpt2, create_llama


def test_generate_needs_four_graphs_for_twelve_sizes():
    model = qfx.quantize_compile(create_llama())
    reference = create_reference(model)
    sizes = [(1, 1), (2, 2), (1, 7), (5, 1), (3, 16), (16, 3), (1, 2), (2, 1), (4, 4), (8, 64), (1, 100), (4, 9)]

    def run():
        for size in sizes:
            assert_generates_as_reference(model, reference, torch.randint(3, 300, size))

    report = qfx.explain(model, run=run)
    assert_all_fused(report)
    assert len(report.graphs) == 4 and all(len(graph.layers) == 21 for graph in report.graphs)


@pytest.mark.parametrize("create_model", [create_llama, create_gpt2])
def test_padded_batch(create_model):
    model = qfx.quantize_compile(create_model(), "int4", activations="exact")
    ids, mask = torch.randint(3, 300, (3, 6)), (torch.arange(6) >= torch.tensor([[0], [2], [5]])).long()

    def run():
        assert_generates_as_reference(model, create_reference(model), ids, attention_mask=mask)

    report = qfx.explain(model, run=run)
    assert_all_fused(report)
    assert len(report.graphs) == 2


def test_hook_that_patches_torch_after_warmup():
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(300, (1, 5))
    reference, patch, silu = create_reference(model), pytest.MonkeyPatch(), []
    for module in (model, reference):
        block = module.model.layers[1]
        block.register_forward_pre_hook(lambda *_: (silu and patch.setattr(torch.nn.functional, "silu", *silu)) or None)
        block.register_forward_hook(lambda *_: patch.undo())
    before = [model(ids).logits for _ in range(2)][-1]
    silu.append(torch.cos)
    assert_near(model(ids).logits, reference(ids).logits, get_tolerance())
    assert not torch.allclose(model(ids).logits, before, atol=1e-3)


def test_generate_without_vector_instructions():
    script = """
        import torch, qfx
        from tests.helpers import create_reference
        from tests.language_models import assert_generates_as_reference, create_llama
        torch.set_grad_enabled(False)
        model, ids = qfx.quantize_compile(create_llama()), torch.randint(3, 300, (1, 5))
        report = qfx.explain(model, run=lambda: assert_generates_as_reference(model, create_reference(model), ids))
        print(all("qfx_int8_portable" in graph.code for graph in report.graphs), len(report.graphs))
    """
    assert run_python(script, ATEN_CPU_CAPABILITY="default").stdout.split() == ["True", "2"]


def test_static_cache():
    model, ids = qfx.quantize_compile(create_gpt2()), torch.randint(3, 300, (1, 5))
    report = qfx.explain(
        model,
        run=lambda: assert_generates_as_reference(model, create_reference(model), ids, cache_implementation="static"),
    )
    assert len(report.graphs) == 2


def test_layers_renumbered_after_compiling():
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(3, 300, (1, 5))
    model.generate(ids, **GREEDY_OPTIONS)
    del model.model.layers[0]
    model.config.num_hidden_layers = 2
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index
    assert_generates_as_reference(model, create_reference(model), ids)


def test_block_that_uses_another_layers_cache_entry():
    class ShiftedCacheLayer(transformers.GradientCheckpointingLayer):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx, self.linear = layer_idx, torch.nn.Linear(8, 8)

        def forward(self, x, cache):
            return cache.update(self.linear(x)[:, None], x[:, None], self.layer_idx + 2)[0].sum(2)

    blocks = qfx.quantize_compile(torch.nn.ModuleList([ShiftedCacheLayer(0), ShiftedCacheLayer(1)]))
    x, results = torch.randn(2, 3, 8), []
    for stack in (blocks, create_reference(blocks)):
        cache = transformers.DynamicCache()
        results.append(torch.stack([block(x, cache) for block in stack for _ in range(2)]))
        assert [layer.get_seq_length() for layer in cache.layers] == [0, 0, 6, 6]
    assert_near(*results, get_tolerance())


def test_encoder_with_hidden_states():
    model = qfx.quantize_compile(
        transformers.BertModel(transformers.BertConfig(**SMALL_CONFIG, intermediate_size=96)).eval()
    )
    inputs = {"input_ids": torch.randint(300, (2, 6)), "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}
    report = qfx.explain(model, **inputs)
    assert_all_fused(report)
    assert len(report.graphs) == 1
    actual, expected = (module(**inputs, output_hidden_states=True) for module in (model, create_reference(model)))
    assert_near(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states), get_tolerance())


def test_backend_matches_quantize():
    model, ids = create_gpt2(), torch.randint(300, (2, 5))
    fast = torch.compile(model, backend="qfx")
    assert_near(fast(ids).logits, create_reference(qfx.quantize(copy.deepcopy(model)))(ids).logits, get_tolerance())
    assert_all_fused(qfx.explain(fast, ids))


def test_save_pretrained_raises_if_only_a_submodule_was_quantized(tmp_path):
    qfx.quantize((model := create_llama()).model)
    with pytest.raises(qfx.QfxError, match=r"qfx\.save"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_streaming_from_another_thread():
    class DigitTokenizer:
        def decode(self, ids):
            return "".join(f"{token} " for token in ids)

    model, ids = qfx.quantize_compile(create_llama()), torch.randint(3, 300, (1, 5))
    streamer = transformers.TextIteratorStreamer(DigitTokenizer(), timeout=600)
    threading.Thread(target=lambda: model.generate(ids, streamer=streamer, **GREEDY_OPTIONS)).start()
    assert "".join(streamer) == DigitTokenizer().decode(model.generate(ids, **GREEDY_OPTIONS)[0].tolist())
    assert_all_fused(qfx.explain(model, ids))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_each_experts_implementation(implementation):
    model, inputs = ARCHITECTURES["mixtral"].build()
    model.set_experts_implementation(implementation)
    assert_generates_as_reference(qfx.quantize_compile(model), create_reference(model), inputs["input_ids"][:1])
    for name, status in get_statuses(qfx.explain(model, inputs["input_ids"][:1])).items():
        assert status == ("float" if name.endswith("gate.weight") else "fused")
