"""The CPU's executor, on the C++ kernels."""

import gc
import weakref

import peft
import pytest
import torch

import qfx
from qfx.compiler.capture.cpu_graph import CpuGraph
from qfx.errors import UnsupportedStepError
from qfx.kernels.build import KernelUnavailableError
from qfx.ops import linear
from tests.decode import models, test_architectures
from tests.decode.models import (
    NEW_TOKEN_COUNT,
    assert_matches_reference,
    assert_same_cache,
    create_float_model,
    create_prompt,
    explain_decode_steps,
)
from tests.decode.test_architectures import DECODERS, create_t5, create_whisper
from tests.decode.test_generation import count_python_calls, get_idle_steps
from tests.helpers import KERNEL_BACKENDS, get_test_device

USES_CPU_GRAPH = True
STEP_COUNT = NEW_TOKEN_COUNT - 1


@pytest.fixture(autouse=True)
def cpp_kernels(monkeypatch):
    monkeypatch.setattr(models, "TRITON_DEVICE", "cpu")
    monkeypatch.setattr(test_architectures, "quantize_model", qfx.quantize_compile)


def create_model(name="llama", **changes):
    model_type, defaults = DECODERS[name]
    return qfx.quantize_compile(create_float_model(model_type, **defaults | changes))


def get_cpu_graph(step):
    return step._replay.__wrapped__.__self__


def count_calls_per_token(model, inputs):
    def generate(token_count):
        return count_python_calls(lambda: model.generate(**inputs, max_new_tokens=token_count))

    generate(3)
    generate(3)  # the first prefill after a capture enters Dynamo to find its graph
    return generate(4) - generate(3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3", "gemma3", "qwen3_moe", "lfm2", "qwen3_5"])
def test_decoder_is_replayed(name, mode, counts, eager_blocks):
    model = create_model(name)
    for inputs in (create_prompt(2, 5, padding_length=1), create_prompt(2, 11, padding_length=7)):
        with mode():
            output, expected = assert_matches_reference(model, inputs)
        assert_same_cache(output.cache, expected.cache)
    assert (counts.captures, counts.replays) == (1, 2 * STEP_COUNT)


def test_whisper_is_replayed(counts, eager_blocks):
    model = create_whisper()
    for _ in range(2):
        assert_matches_reference(model, {"input_features": torch.randn(2, 8, 20)})
    assert (counts.captures, counts.replays) == (1, 2 * STEP_COUNT)


def test_t5_captures_a_second_encoder_length_only_for_a_long_output(counts, eager_blocks):
    model = create_t5()
    assert_matches_reference(model, create_prompt(2, 5, padding_length=2))
    assert_matches_reference(model, create_prompt(2, 6))
    assert (counts.captures, counts.replays) == (1, STEP_COUNT)
    assert_matches_reference(model, create_prompt(2, 6), max_new_tokens=28)
    assert (counts.captures, counts.replays) == (2, STEP_COUNT + 3)


def test_compiled_blocks_are_one_native_call_each_and_skip_unused_slots(counts):
    model, inputs = create_model(num_hidden_layers=3), create_prompt()
    assert_matches_reference(model, inputs)
    assert counts.replays == STEP_COUNT
    (step,) = get_idle_steps(model)

    def poison_last_slot(input_ids, scores):
        for buffer in step._buffers.get_kv_buffers():
            buffer[:, :, -1] = torch.nan
        return scores

    assert_matches_reference(model, inputs, logits_processor=[poison_last_slot])
    call_count = count_calls_per_token(model, inputs)
    del model.model.layers[1:]
    model.config.num_hidden_layers = 1
    assert count_calls_per_token(model, inputs) == call_count
    (shallow_step,) = get_idle_steps(model)
    assert len(get_cpu_graph(step)._calls) - len(get_cpu_graph(shallow_step)._calls) == 2


def test_eager_blocks_make_no_python_call_and_skip_unused_slots(counts, eager_blocks):
    shallow, deep, inputs = create_model(num_hidden_layers=1), create_model(num_hidden_layers=3), create_prompt()
    assert count_calls_per_token(shallow, inputs) == count_calls_per_token(deep, inputs)

    def poison_last_slot(input_ids, scores):
        for buffer in buffers:
            buffer[:, :, -1] = torch.nan
        return scores

    buffers = get_idle_steps(deep)[0]._buffers.get_kv_buffers()
    assert_matches_reference(deep, inputs, logits_processor=[poison_last_slot])
    assert counts.captures == 2


def test_a_compiled_block_with_adapters_is_replayed(counts):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    assert_matches_reference(peft.get_peft_model(create_model(), config), create_prompt())
    assert counts.replays == STEP_COUNT


@pytest.mark.parametrize("kernels", KERNEL_BACKENDS[1:])
def test_other_kernels_give_the_right_result(kernels, eager_blocks):
    if get_test_device(kernels) != "cpu":
        pytest.skip("Triton does not run in the interpreter")
    model = qfx.quantize_compile(create_float_model(num_hidden_layers=1), kernels=kernels)
    assert_matches_reference(model, create_prompt(), max_new_tokens=3)


def test_eager_attention_takes_the_fallback_path(counts, eager_blocks):
    assert "unused part of the cache" in explain_decode_steps(create_model("eager attention"), create_prompt())[0]
    assert counts.captures == 0


def test_a_graph_does_not_keep_the_weights_allocated(eager_blocks):
    model = create_model()
    model.generate(**create_prompt(), max_new_tokens=3)
    step = weakref.ref(get_idle_steps(model)[0])
    model.to("meta")
    gc.collect()
    assert step() is None


def test_experts_without_a_kernel_take_the_fallback_path(counts, eager_blocks, monkeypatch):
    def fail_to_build(*arguments):
        raise KernelUnavailableError

    model, inputs = create_model("qwen3_moe"), create_prompt()
    monkeypatch.setitem(linear._LAUNCHERS, "cpp", fail_to_build)
    monkeypatch.setattr(KernelUnavailableError, "warn", lambda error: None)
    assert_matches_reference(model, inputs)
    assert "on the host" in explain_decode_steps(model, inputs)[0]


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, bool, torch.nonzero, lambda x: x[x > 0]]
)
def test_a_host_read_is_rejected(read):
    source = torch.ones(1)
    with pytest.raises(UnsupportedStepError, match="on the host"):
        CpuGraph([], []).record(lambda: read(source))


def test_constants_views_and_multiple_results_are_replayed():
    def compute(source):
        total = torch.tensor([1.0, 2.0, 3.0])
        total += source
        total.unsqueeze_(0)[:, 1:].mul_(2)
        values, indices = torch.zeros(1, 3).add_(total).sort(descending=True)
        return values + indices

    source, graph = torch.zeros(3), CpuGraph([], [])
    output = graph.record(lambda: compute(source))
    for _ in range(2):
        source.normal_(std=9)
        graph.replay(1)
        assert torch.equal(output, compute(source))
