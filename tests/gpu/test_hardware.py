"""Tests that need a real GPU: CUDA graphs, streams, several devices and large tensors."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import qfx
from qfx.kernels.triton.config import REGIME_ROW_COUNTS
from tests.gpu.common import get_triton_tolerance
from tests.helpers import LinearWrapper, assert_all_fused, assert_near, compile_with, create_reference, needs_gpu

pytestmark = needs_gpu

TOLERANCE = get_triton_tolerance(torch.bfloat16)


def create_layer_and_reference(entry_point=qfx.quantize, k=4096, n=256, device="cuda", **keywords):
    """The default shape has a small N and a large K, so that split-K is a candidate."""
    layer = entry_point(nn.Linear(k, n, device=device, dtype=torch.bfloat16), "int4", **keywords)
    return layer, create_reference(layer)


def create_input(m, k=4096, device="cuda"):
    return torch.randn(m, k, device=device, dtype=torch.bfloat16)


def create_llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=1000)
    return transformers.LlamaForCausalLM(config).to("cuda", torch.float16).eval()


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
def test_a_captured_call_replays_on_new_input(entry_point):
    layer, reference = create_layer_and_reference(entry_point)
    for m in REGIME_ROW_COUNTS:
        x, graph = create_input(m), torch.cuda.CUDAGraph()
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert_near(y, reference(x), TOLERANCE)


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
def test_threads_on_side_streams_repeat_the_serial_result_exactly(entry_point):
    (layer, _), results = create_layer_and_reference(entry_point), {}
    inputs = [create_input(m) for m in (1, 1, 9, 9, 50, 50)]
    expected = [layer(x) for x in inputs]
    torch.cuda.synchronize()

    @torch.no_grad()
    def run_on_side_stream(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = all(torch.equal(y, expected[index]) for y in [layer(inputs[index]) for _ in range(50)])

    threads = [threading.Thread(target=run_on_side_stream, args=(index,)) for index in range(len(inputs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(len(inputs)), True)


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
def test_dependent_launches_wait_for_their_predecessor(entry_point):
    """Buffers are reused along the chain, so a kernel that began early would read or overwrite the wrong one."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(12))).to("cuda", torch.bfloat16)
    x, graph = create_input(1, 2048), torch.cuda.CUDAGraph()
    entry_point(model, "int4")(x)
    with torch.cuda.graph(graph):
        y = model(x)
    for _ in range(50):
        expected = x.normal_()
        for layer in model:
            expected = layer(expected)
            torch.cuda.synchronize()
        graph.replay()
        assert_near(y, expected, 3 * TOLERANCE)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
def test_a_gpu_that_is_not_the_current_one(entry_point):
    layer, reference = create_layer_and_reference(entry_point, device="cuda:1")
    for x in (create_input(m, device="cuda:1") for m in REGIME_ROW_COUNTS):
        assert_near(layer(x), reference(x), TOLERANCE)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize(("m", "k", "n"), [(2**19 + 3, 4096, 64), (2**11 + 3, 512, 2**20), (3, 2048, 2**20 + 16)])
def test_inputs_outputs_and_weights_past_2_to_the_31_elements(entry_point, m, k, n, monkeypatch):
    monkeypatch.setattr("qfx.kernels.triton.config.MAX_DEQUANTIZED_ELEMENTS", 0)
    if torch.cuda.get_device_properties().total_memory < 24 << 30:
        pytest.skip("needs 24 GiB")
    layer, x = entry_point(nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16)), create_input(m, k)
    assert_near(layer(x)[-3:, -64:], F.linear(x[-3:], layer.weight[-64:].dequantize()), TOLERANCE)


def test_an_unaligned_input():
    for entry_point in (qfx.quantize, qfx.quantize_compile):
        layer, reference = create_layer_and_reference(entry_point)
        for x in (create_input(5), create_input(6).flatten()[1 : 5 * 4096 + 1].view(5, 4096)):
            assert_near(layer(x), reference(x), TOLERANCE)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_compile_modes(mode):
    model = LinearWrapper(lambda layer, x: layer(x).relu(), 4096, 256).to("cuda", torch.bfloat16)
    reference = create_reference(qfx.quantize_compile(model, "int4", mode=mode))
    for m in (1, 1, 1, 1, 40, 40, 40, 40):
        x = create_input(m)
        assert_near(model(x), reference(x), TOLERANCE)


@pytest.mark.parametrize("entry_point", ["quantize_compile", "backend"])
def test_a_llama_equals_its_reference(entry_point):
    model, ids = create_llama(), torch.randint(1000, (2, 40), device="cuda")
    reference = create_reference(qfx.quantize(copy.deepcopy(model)))
    compiled = compile_with(entry_point, model)
    assert_near(compiled(ids, use_cache=False).logits, reference(ids).logits, 1e-2)
    layers = qfx.explain(compiled, ids, use_cache=False).layers
    assert {layer.status for layer in layers if len(layer.shape) == 2} == {"fused"}


@pytest.mark.parametrize(("cache", "mode"), [("dynamic", None), ("dynamic", "reduce-overhead"), ("static", None)])
def test_generate(cache, mode):
    model, ids = qfx.quantize_compile(create_llama(), "int4", mode=mode), torch.randint(1000, (1, 9), device="cuda")
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(ids, do_sample=False, cache_implementation=cache, **options)
    expected = create_reference(model)(result.sequences[:, :-1]).logits[:, 8:]
    assert_near(torch.stack(result.logits, 1), expected.float(), 1e-2)
    assert_all_fused(qfx.explain(model, ids))


def test_gradients_reach_the_input():
    layer, reference = create_layer_and_reference(qfx.quantize_compile)
    x = create_input(7).requires_grad_()
    with torch.enable_grad():
        gradients = [torch.autograd.grad(module(x).square().sum(), x)[0] for module in (layer, reference)]
    assert_near(*gradients, 2 * TOLERANCE)
