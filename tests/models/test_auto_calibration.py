"""`calibration="auto"` and token batches, on small transformers models with random weights."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import qfx
from bench.common.architectures import ARCHITECTURES
from qfx import errors
from qfx.quantization.calibration import context, hessians
from tests.helpers import create_reference, run_python
from tests.models.test_offload import OFFLOADS

pytestmark = pytest.mark.filterwarnings("error::qfx.QfxWarning")

IDS = torch.randint(4, 300, (16, 12), generator=torch.Generator().manual_seed(0))


def create_llama():
    return ARCHITECTURES["llama"].build()[0]


def have_equal_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def get_reasons(model):
    return {layer.reason for layer in qfx.explain(model, IDS).layers if layer.format == "int4"}


def make_low_rank(model):
    """Gives the activations a few dominant directions, which a trained model has and a random one lacks."""
    embedding = model.get_input_embeddings().weight
    embedding.copy_(embedding[:, :6] @ torch.randn(6, embedding.shape[1]) * 4)
    return model


def compute_error(original, model):
    return float((create_reference(model)(IDS).logits - original(IDS).logits).square().sum())


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "mixtral", "gpt_oss", "llama4", "mamba"])
def test_a_language_model_beats_the_data_free_fit_on_its_own_text(name):
    original = make_low_rank(ARCHITECTURES[name].build()[0])
    model = qfx.quantize(copy.deepcopy(original), "int4", skip="lm_head")
    data_free = qfx.quantize(copy.deepcopy(original), "int4", skip="lm_head", calibration=None, example_inputs=IDS)
    assert compute_error(original, model) < 0.7 * compute_error(original, data_free)


def test_the_codes_depend_on_the_model_alone_and_no_state_changes():
    expected, model = qfx.quantize(create_llama(), "int4"), create_llama().train()
    generation_config = model.generation_config
    generation_config.update(
        num_beams=3, do_sample=True, max_new_tokens=2, repetition_penalty=5.0, cache_implementation="static"
    )
    state, attributes = torch.manual_seed(5).get_state(), set(model.__dict__)
    with torch.enable_grad():
        qfx.quantize(model, "int4")
    assert have_equal_weights(model, expected) and get_reasons(model) == {""}
    assert torch.equal(state, torch.get_rng_state()) and model.generation_config is generation_config
    assert all(module.training for module in model.modules())
    replaced = {"save_pretrained", "get_compiled_call", "_validate_generation_mode", "_valid_auto_compile_criteria"}
    replaced |= {"_merge_criteria_processor_list", "__reduce_ex__", "_replicate_for_data_parallel"}
    assert set(model.__dict__) == attributes | replaced


def test_a_wrapped_or_compiled_model_is_calibrated_alike():
    expected = qfx.quantize(create_llama(), "int4")
    assert have_equal_weights(qfx.quantize(nn.ModuleDict({"inner": create_llama()}), "int4"), expected)
    model = create_llama()
    model.forward = torch.compile(model.forward, backend=lambda graph, inputs: pytest.fail("it compiled"))
    assert have_equal_weights(qfx.quantize(model, "int4"), expected)


@pytest.mark.parametrize("name, format", [("llama", "int8"), ("bert", "int4"), ("t5", "int4")])
def test_other_formats_and_models_are_never_run(name, format):
    model, _ = ARCHITECTURES[name].build()
    data_free = qfx.quantize(copy.deepcopy(model), format, calibration=None)
    model.register_forward_pre_hook(lambda *arguments: pytest.fail("it ran"))
    assert have_equal_weights(qfx.quantize(model, format), data_free)


def test_a_large_model_samples_on_int8_copies(monkeypatch):
    monkeypatch.setattr(context, "_MIN_ELEMENTS_FOR_INT8_COPIES", 0)
    original, observed_formats = make_low_rank(create_llama()), []
    model = copy.deepcopy(original)
    hook = model.lm_head.register_forward_pre_hook(lambda head, arguments: observed_formats.append(head.weight.format))
    qfx.quantize(model, "int4")
    hook.remove()
    assert set(observed_formats) == {"int8"}
    assert compute_error(original, model) < 0.7 * compute_error(
        original, qfx.quantize(copy.deepcopy(original), "int4", calibration=None)
    )


def test_a_model_that_cannot_sample_falls_back_with_a_warning():
    def raise_error(*arguments):
        raise ValueError("an image is needed")

    model = create_llama()
    hook = model.model.layers[1].register_forward_hook(raise_error)
    with pytest.warns(qfx.QfxWarning, match="data-free fit.*ValueError: an image is needed"):
        qfx.quantize(model, "int4")
    hook.remove()
    assert have_equal_weights(model, qfx.quantize(create_llama(), "int4", calibration=None))
    (reason,) = get_reasons(model)
    assert reason.startswith("data-free fit: calibrating on its own text failed")


def quantize_on_meta(**keywords):
    model, original = qfx.quantize(create_llama().to("meta"), "int4", **keywords), create_llama()
    model.load_state_dict(original.state_dict(), assign=True)
    model.model.rotary_emb = original.model.rotary_emb
    return model


def quantize_in_backend(**keywords):
    model = create_llama()
    model.model.layers[0].mlp.compile(backend="qfx", options={"format": "int4", **keywords})
    model(IDS)
    return model


@pytest.mark.parametrize("build, cause", [(quantize_on_meta, "meta device"), (quantize_in_backend, "backend")])
def test_a_model_that_cannot_run_warns_once_and_reports_the_reason(build, cause, monkeypatch):
    monkeypatch.setattr(errors, "_emitted_warnings", set())
    assert get_reasons(build(calibration=None)) == {""}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = [build(), build()]
    assert [cause in str(warning.message) for warning in caught if warning.category is qfx.QfxWarning] == [True]
    for (reason,) in map(get_reasons, models):
        assert reason.startswith("data-free fit") and cause in reason


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("keywords", [{}, {"calibration": list(IDS.chunk(2))}, {"bits": 6}], ids=str)
def test_an_offloaded_model_gets_the_same_codes(offload, keywords, tmp_path, monkeypatch):
    monkeypatch.setattr(hessians, "_MAX_CPU_HESSIAN_BYTES", 1)
    model = create_llama()
    OFFLOADS[offload](model, tmp_path)
    actual, expected = (qfx.quantize(source, "int4", **keywords)(IDS).logits for source in (model, create_llama()))
    assert model.lm_head.weight.is_meta and torch.equal(actual, expected)


def test_padding_is_excluded_from_the_hessians():
    mask = (torch.arange(12) < torch.randint(3, 12, (16, 1))).long()
    batches = ({"input_ids": IDS.where(mask.bool(), pad_id), "attention_mask": mask} for pad_id in (0, 99))
    assert have_equal_weights(*(qfx.quantize(create_llama(), "int4", calibration=[batch]) for batch in batches))


@pytest.mark.parametrize("name", ["bert", "t5", "vit", "whisper", "switch"])
@pytest.mark.filterwarnings("ignore::qfx.QfxWarning")
def test_batches_calibrate_any_kind_of_model(name):
    original, inputs = ARCHITECTURES[name].build()
    model, data_free = (
        create_reference(qfx.quantize(copy.deepcopy(original), "int4", calibration=batches))
        for batches in ([inputs], None)
    )
    expected = original(**inputs)[0]
    assert (model(**inputs)[0] - expected).norm() < 0.85 * (data_free(**inputs)[0] - expected).norm()  # on few tokens


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_more_bits_give_less_error(name):
    original, output_errors = make_low_rank(ARCHITECTURES[name].build()[0]), []
    for bits in (5.5, 7):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "qfx stores")  # a model this small has coarse size steps
            model = qfx.quantize(copy.deepcopy(original), bits=bits)
        output_errors.append(compute_error(original, model))
        assert all(weight.grad is None for weight in model.parameters())
    assert output_errors[1] < 0.6 * output_errors[0]


def test_without_data_a_budget_gives_8_bits_to_the_embedding_first():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qfx stores")
        model = qfx.quantize(create_llama(), bits=6.5, calibration=None)
    assert model.lm_head.weight.format == model.model.embed_tokens.weight.format == "int8"


@pytest.mark.parametrize("keywords", [{}, {"bits": 6}], ids=str)
def test_float_weights_are_freed_without_garbage_collection(keywords):
    model = create_llama()
    storage = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    gc.disable()
    try:
        qfx.quantize(model, "int4", **keywords)
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:qfx stores")
@pytest.mark.parametrize(
    "keywords", [{}, {"calibration": list(IDS.chunk(2))}, {"bits": 6.5}], ids=["auto", "ids", "bits"]
)
@pytest.mark.parametrize("start", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_on_a_gpu(name, start, keywords):
    original = make_low_rank(ARCHITECTURES[name].build()[0])
    first, second, data_free = (
        qfx.quantize(copy.deepcopy(original).to(start), "int4", device="cuda", skip="lm_head", **options)
        for options in (keywords, keywords, {"calibration": None})
    )
    assert all(weight.is_cuda for weight in first.parameters()) and have_equal_weights(first, second)
    assert compute_error(original, first.cpu()) < 0.8 * compute_error(original, data_free.cpu())


def test_a_terminal_shows_the_time_left():
    script = """
        import io, sys, qfx
        from bench.common.architectures import ARCHITECTURES
        class Terminal(io.StringIO):
            def isatty(self):
                return True
        model, _ = ARCHITECTURES["llama"].build()
        sys.stderr = Terminal()
        qfx.quantize(model, "int4")
        print(sys.stderr.getvalue())
    """
    lines = run_python(script).stdout.splitlines()
    assert all(
        any(line.startswith(title) and " left" in line for line in lines) for title in ("Sampling", "Calibrating")
    )
