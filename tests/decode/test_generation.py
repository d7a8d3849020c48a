"""`generate()`'s options, and the lifetime of the buffers."""

import concurrent.futures
import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
import transformers

import qfx
from qfx.integrations.transformers.decode import buffers
from qfx.integrations.transformers.decode import step as step_module
from tests.decode.models import (
    NEW_TOKEN_COUNT,
    assert_matches_reference,
    assert_same_cache,
    assert_same_logits,
    create_model,
    create_prompt,
    generate_same_tokens,
    generate_with_logits,
)
from tests.helpers import TRITON_DEVICE, create_reference

pytestmark = pytest.mark.usefixtures("eager_blocks")
CACHE_TYPES = {
    "full": ("llama", {}),
    "sliding": ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
    "hybrid": ("lfm2", {"full_attn_idxs": [1]}),
}


@pytest.fixture(params=CACHE_TYPES)
def model(request):
    model_type, changes = CACHE_TYPES[request.param]
    return create_model(model_type, **changes)


@pytest.fixture
def small_capacities(monkeypatch):
    monkeypatch.setattr(buffers, "_MIN_CAPACITY", 4)
    monkeypatch.setattr("qfx.integrations.transformers.decode.session._MIN_FREE_SLOTS", 1)


def get_idle_steps(model):
    return step_module._pools[model].idle_steps


class StopAtLength(transformers.StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores):
        return input_ids.new_full((len(input_ids),), input_ids.shape[1] >= self.length, dtype=torch.bool)


class TokenCollector:
    def __init__(self):
        self.chunks = []

    def put(self, tokens):
        self.chunks.append(tokens.view(len(tokens), -1))

    def end(self):
        self.tokens = torch.cat(self.chunks, 1)


@pytest.mark.parametrize(
    ("token_count", "expected"), [(1, 256), (256, 256), (257, 512), (4096, 4096), (4097, 5120), (33000, 40960)]
)
def test_capacity_is_rounded_up(token_count, expected):
    assert buffers.choose_capacity(token_count) == expected


def test_capacity_grows_with_the_length_and_is_reused(model, counts, small_capacities):
    inputs = create_prompt(2, 2, padding_length=1)
    for _ in range(2):
        output, expected = assert_matches_reference(model, inputs, max_new_tokens=16)
        assert_same_cache(output.cache, expected.cache)
    assert [step.key.capacity for step in get_idle_steps(model)] == [4, 8, 16, 32]
    assert (counts.captures, counts.replays) == (4, 30)


def test_capacity_does_not_depend_on_a_large_max_length():
    model = create_model()
    model.generate(**create_prompt(), max_new_tokens=100_000, stopping_criteria=[StopAtLength(8)])
    assert [step.key.capacity for step in get_idle_steps(model)] == [256]


@pytest.mark.parametrize("stop_length", [6, 7, 12])
def test_early_stop_returns_the_right_cache_and_streams_every_token(model, stop_length):
    inputs, streamer = create_prompt(2, 4, padding_length=1), TokenCollector()
    settings = {"max_new_tokens": 20, "stopping_criteria": [StopAtLength(stop_length)], "streamer": streamer}
    output, expected = assert_matches_reference(model, inputs, **settings)
    assert output.sequences.shape[1] == stop_length
    assert torch.equal(streamer.tokens, output.sequences.cpu())
    assert_same_cache(output.cache, expected.cache)


def test_sampling_draws_the_same_tokens_as_the_fallback_path(counts):
    model, inputs, sequences = create_model(), create_prompt(2), []
    for disable_compile in (False, False, True):
        torch.manual_seed(1)
        settings = {"do_sample": True, "top_k": 5, "num_return_sequences": 2, "disable_compile": disable_compile}
        sequences.append(model.generate(**inputs, max_new_tokens=4, **settings).tolist())
    assert sequences[0] == sequences[1] == sequences[2]
    assert counts.replays == 6


def test_a_users_cache_continues_a_conversation_and_owns_its_memory(model, counts):
    reference, inputs = create_reference(model), create_prompt()
    cache, expected_cache = (transformers.DynamicCache(config=model.config) for _ in range(2))
    for _ in range(2):
        output = generate_with_logits(model, inputs, cache=cache)
        assert_same_logits(output, generate_same_tokens(reference, inputs, output, cache=expected_cache))
        model.generate(**create_prompt(), max_new_tokens=3)  # overwrites the buffers
        assert_same_cache(cache, expected_cache)
        inputs = {"input_ids": torch.cat((output.sequences, create_prompt()["input_ids"]), 1)}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert counts.captures == 1
    assert counts.replays == 2 * (NEW_TOKEN_COUNT - 1 + 2)


def test_a_cache_that_is_read_between_steps_is_current(counts):
    model, cache, lengths = create_model(), transformers.DynamicCache(), []

    def read_cache(input_ids, scores):
        if input_ids.shape[1] >= 7:
            lengths.append(cache.layers[1].keys.shape[2])
        return scores

    assert_matches_reference(model, create_prompt(), cache=cache, logits_processor=[read_cache])
    assert lengths == [7, 8, 9, 10]
    assert counts.replays == 2


def test_an_interrupted_call_leaves_the_users_cache_current(model):
    inputs, reference = create_prompt(), create_reference(model)

    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 9:
            raise KeyboardInterrupt
        return scores

    caches, tracebacks = [transformers.DynamicCache(config=model.config) for _ in range(2)], []
    for generating_model, cache in zip((model, reference), caches, strict=True):
        with pytest.raises(KeyboardInterrupt) as traceback:  # keeps the generation loop's frame alive
            generating_model.generate(**inputs, max_new_tokens=9, cache=cache, logits_processor=[interrupt])
        tracebacks.append(traceback)
    assert_matches_reference(model, create_prompt(), reference)
    assert caches[0].get_seq_length() == 9
    for layer, expected in zip(caches[0].layers, caches[1].layers, strict=True):
        if isinstance(layer, transformers.DynamicLayer):
            # The deferred stop check makes a sliding layer keep one more token.
            torch.testing.assert_close(layer.keys[:, :, -5:], expected.keys[:, :, -5:], rtol=0.02, atol=0.02)


def test_nan_from_an_earlier_request_has_no_effect(model, counts):
    model.generate(**create_prompt(length=20), max_new_tokens=3)
    for tensor in get_idle_steps(model)[0]._buffers.get_tensors():
        tensor.fill_(float("nan") if tensor.is_floating_point() else 99)
    assert_matches_reference(model, create_prompt(length=2))
    assert counts.captures == 1


@pytest.mark.parametrize(
    "settings",
    [{"prefill_chunk_size": 2}, {"repetition_penalty": 1.3}, {"guidance_scale": 2.0}, {"tokenizer": object()}],
)
def test_option_is_replayed(settings, counts):
    assert_matches_reference(create_model(), create_prompt(), **settings)
    assert counts.replays == NEW_TOKEN_COUNT - 1


def test_inputs_embeds_are_replayed(counts):
    model, inputs = create_model(), {"inputs_embeds": torch.randn(1, 5, 64, device=TRITON_DEVICE)}
    assert_matches_reference(model, inputs)
    assert counts.replays == NEW_TOKEN_COUNT - 1


def test_inference_mode_and_no_grad_alternate(counts):
    model = create_model()
    reference = create_reference(model)
    for mode in (torch.inference_mode, torch.no_grad) * 2:
        with mode():
            assert_matches_reference(model, create_prompt(), reference)
    assert counts.captures == 2


def test_threads_generate_concurrently(counts):
    model = create_model()
    reference, prompts = create_reference(model), [create_prompt(1 + index % 3, 4 + index) for index in range(9)]
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(lambda inputs: generate_with_logits(model, inputs, do_sample=True), prompts))
    for inputs, output in zip(prompts, outputs, strict=True):
        assert_same_logits(output, generate_same_tokens(reference, inputs, output))
    assert counts.replays == len(prompts) * (NEW_TOKEN_COUNT - 1)


def count_python_calls(function):
    events = []
    gc.disable()  # a collection runs weak references' callbacks
    sys.setprofile(lambda frame, event, _: events.append(event == "call" and "/tests/" not in frame.f_code.co_filename))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return sum(events)


@pytest.mark.parametrize("return_dict_in_generate", [False, True])
def test_python_calls_per_token_do_not_grow_with_depth(return_dict_in_generate):
    def count_calls_per_token(depth):
        model, inputs = create_model(num_hidden_layers=depth), create_prompt()

        def generate(token_count):
            model.generate(**inputs, max_new_tokens=token_count, return_dict_in_generate=return_dict_in_generate)

        generate(3)
        generate(3)
        get_idle_steps(model)[0]._replay = abs  # the recording executor's own calls do grow with depth
        return count_python_calls(lambda: generate(4)) - count_python_calls(lambda: generate(3))

    assert count_calls_per_token(1) == count_calls_per_token(4) < 400


def test_a_capture_that_runs_out_of_memory_frees_idle_buffers_and_retries(counts, monkeypatch):
    model = create_model()
    model.generate(**create_prompt(2), max_new_tokens=2)
    executor_class = type(get_idle_steps(model)[0].key.executor)
    capture = executor_class.capture

    def capture_if_memory_is_free(executor, *arguments):
        if get_idle_steps(model):
            raise torch.OutOfMemoryError
        return capture(executor, *arguments)

    monkeypatch.setattr(executor_class, "capture", capture_if_memory_is_free)
    assert_matches_reference(model, create_prompt())
    assert counts.replays == NEW_TOKEN_COUNT


def test_idle_buffers_are_bounded(monkeypatch):
    monkeypatch.setattr(step_module, "MAX_IDLE_STEPS", 3)
    model = create_model(num_hidden_layers=1)
    for batch_size in range(1, 5):
        model.generate(**create_prompt(batch_size), max_new_tokens=2)
    steps = get_idle_steps(model)
    assert len(steps) == 3
    monkeypatch.setattr(type(steps[0].key.executor), "max_idle_bytes", steps[-1].byte_count)
    model.generate(**create_prompt(4), max_new_tokens=2)
    assert get_idle_steps(model) == steps[-1:]


@pytest.mark.parametrize("action", ["delete", "dequantize", "move"])
def test_buffers_are_freed_with_the_weights(action, monkeypatch):
    model = create_model()
    model.generate(**create_prompt(), max_new_tokens=3)
    (step,) = get_idle_steps(model)
    step._replay = None  # the recording executor refers to the weights, which a CUDA graph does not
    step = weakref.ref(step)
    if action == "delete":
        del model
    elif action == "dequantize":
        qfx.dequantize(model)
    else:
        model.to("meta")
    gc.collect()
    assert step() is None


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_has_its_own_buffers(duplicate, counts):
    model, inputs = create_model(), create_prompt()
    attribute_names = set(vars(model))
    model.generate(**inputs, max_new_tokens=2)
    assert set(vars(model)) == attribute_names and not model._forward_pre_hooks
    assert_matches_reference(duplicate(model), inputs, create_reference(model))
    assert (counts.captures, counts.replays) == (2, NEW_TOKEN_COUNT)
