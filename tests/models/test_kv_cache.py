"""The default cache grows in place, and must act as if it were copied for each token."""

import copy
import itertools

import pytest
import torch
import transformers

import qfx
from tests.helpers import assert_near, create_reference, get_tolerance
from tests.language_models import GREEDY_OPTIONS, create_llama


def create_filled_cache(model, ids):
    cache = model(ids[:, :-1]).cache
    model(ids[:, -1:], cache=cache)
    return cache


def assert_steps_match_reference(model, run_steps):
    """`run_steps(model)` yields logits."""
    assert_near(
        *(torch.cat(list(run_steps(module)), 1) for module in (model, create_reference(model))), get_tolerance()
    )


def test_many_tokens_need_one_graph_and_few_copies():
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(300, (1, 200))
    cache, logits, addresses = create_filled_cache(model, ids[:, :6]), [], []
    with torch.compiler.set_stance("fail_on_recompile"):
        for position in range(6, 200):
            logits.append(model(ids[:, position : position + 1], cache=cache).logits)
            addresses.append(cache.layers[1].keys.data_ptr())
    assert_near(torch.cat(logits, 1), create_reference(model)(ids).logits[:, 6:], get_tolerance())
    assert len(list(itertools.groupby(addresses))) <= 4


def get_storage_bytes(tensor):
    return bytes(tensor.untyped_storage().clone())


# Name -> a function that keeps a reference to a cache's memory, and one that gets a tensor from that reference.
REFERENCES = {
    "tensor": (lambda cache: cache.layers[1].values, lambda tensor: tensor),
    "view": (lambda cache: cache.layers[1].values[:, :1], lambda tensor: tensor),
    "detached": (lambda cache: cache.layers[1].keys.detach(), lambda tensor: tensor),
    "layer": (lambda cache: copy.copy(cache.layers[1]), lambda layer: layer.keys),
    "storage": (lambda cache: cache.layers[1].keys.untyped_storage(), lambda storage: torch.empty(0).set_(storage)),
    "array": (lambda cache: cache.layers[1].keys.numpy(), lambda array: array.base),
    "capsule": (lambda cache: cache.layers[1].keys.__dlpack__(), torch.from_dlpack),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_memory_that_the_user_can_reach_is_not_shared_with_later_tokens(mode):
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(300, (1, 6))
    for name, (keep_reference, get_tensor) in REFERENCES.items():
        with mode():
            cache = create_filled_cache(model, ids)
            model(ids[:, :1], cache=cache)
            reference = keep_reference(cache)
            model(ids[:, 1:2], cache=cache)
            addresses = [tensor.data_ptr() for tensor in (cache.layers[1].keys, cache.layers[1].values)]
            assert get_tensor(reference).data_ptr() not in addresses, name


@pytest.mark.parametrize("continued_index", [0, 1])
def test_a_kept_prefix_is_independent_of_its_continuation(continued_index):
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(300, (1, 6))
    caches = [create_filled_cache(model, ids)]
    caches.append(copy_layers(caches[0]))
    request, prefix = caches[continued_index], caches[1 - continued_index]
    expected = [get_storage_bytes(tensor) for layer in prefix.layers for tensor in (layer.keys, layer.values)]
    for position in range(3):
        model(ids[:, position : position + 1], cache=request)
    for layer in request.layers:
        layer.keys.zero_(), layer.values.zero_()
    assert [get_storage_bytes(tensor) for layer in prefix.layers for tensor in (layer.keys, layer.values)] == expected


def test_a_continuation_does_not_hold_cropped_tokens():
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(300, (1, 8))
    with torch.inference_mode():
        cache = create_filled_cache(model, ids)
        cropped_values = cache.layers[1].values[0, 0, -1].numpy().tobytes()
        cache.crop(-3)
        model(ids[:, :1], cache=cache)
    assert cropped_values not in get_storage_bytes(cache.layers[1].values)


@pytest.mark.parametrize("owner", [transformers.DynamicCache, transformers.DynamicLayer])
def test_a_patched_update_takes_effect(owner, monkeypatch):
    model, ids, update = qfx.quantize_compile(create_llama()), torch.randint(300, (1, 8)), owner.update
    create_filled_cache(model, ids)
    monkeypatch.setattr(owner, "update", lambda self, k, v, *args, **kwargs: update(self, k, v * 2, *args, **kwargs))
    assert_steps_match_reference(model, lambda lm: [lm(ids[:, -1:], cache=create_filled_cache(lm, ids)).logits])


def copy_layers(cache):
    cache_copy = copy.copy(cache)
    cache_copy.layers = [copy.copy(layer) for layer in cache.layers]
    return cache_copy


def copy_tensors(cache):
    cache_copy = copy_layers(cache)
    for layer in cache_copy.layers:
        layer.keys, layer.values = copy.copy(layer.keys), copy.copy(layer.values)
    return cache_copy


def copy_and_crop(cache):
    cache_copy = copy_layers(cache)
    cache_copy.crop(-2)
    return cache_copy


@pytest.mark.parametrize("copy_cache", [copy_layers, copy_and_crop, copy_tensors, copy.deepcopy])
def test_two_continuations_of_one_cache(copy_cache):
    ids = torch.randint(300, (1, 6))

    def run_steps(model):
        caches = [create_filled_cache(model, ids)]
        caches.insert(0, copy_cache(caches[0]))
        for token in range(6):
            yield model(torch.tensor([[token]]), cache=caches[token % 2]).logits

    assert_steps_match_reference(qfx.quantize_compile(create_llama()), run_steps)


def test_steps_with_other_grad_modes_and_lengths():
    ids = torch.randint(300, (1, 6))

    def run_steps(model):
        cache = create_filled_cache(model, ids)
        for mode, length in ((torch.inference_mode, 1), (torch.no_grad, 1), (torch.no_grad, 3), (torch.no_grad, 1)):
            with mode():
                logits = model(ids[:, :length], cache=cache).logits
            yield logits

    assert_steps_match_reference(qfx.quantize_compile(create_llama()), run_steps)


def test_beam_search():
    model, ids = qfx.quantize_compile(create_llama()), torch.randint(3, 300, (1, 5))
    keywords = {**GREEDY_OPTIONS, "num_beams": 3, "output_scores": True, "return_dict_in_generate": True}
    scores = [module.generate(ids, **keywords).sequences_scores for module in (model, create_reference(model))]
    assert_near(*scores, get_tolerance())


class CacheEditingBlock(transformers.GradientCheckpointingLayer):
    """Changes its cache layer before it updates it, or needs contiguous keys."""

    def __init__(self, layer_idx, behavior):
        super().__init__()
        self.layer_idx, self.behavior, self.linear = layer_idx, behavior, torch.nn.Linear(8, 8)

    def forward(self, x, cache):
        if x.shape[1] == 1 and self.behavior != "views":
            cache.layers[self.layer_idx].keys = cache.layers[self.layer_idx].keys / 2
        if self.behavior == "breaks":
            torch._dynamo.graph_break()
        return cache.update(self.linear(x)[:, None], x[:, None], self.layer_idx)[0].view(-1, 8).sum(0)[None, None]


@pytest.mark.parametrize("behavior", ["halves", "breaks", "views"])
def test_a_block_that_cannot_use_the_extended_buffer(behavior):
    inputs = [torch.randn(2, length, 8) for length in (3, 1, 1, 1)]

    def run_steps(blocks):
        cache = transformers.DynamicCache()
        return (blocks[0](x, cache) for x in inputs)

    assert_steps_match_reference(qfx.quantize_compile(torch.nn.ModuleList([CacheEditingBlock(0, behavior)])), run_steps)
