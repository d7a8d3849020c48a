"""Models whose weights accelerate offloads to the CPU or to disk."""

import copy

import accelerate
import pytest
import torch

import qfx
from bench.common.architectures import ARCHITECTURES
from tests.helpers import ParameterWrapper, assert_all_fused, assert_near, create_reference, get_tolerance

OFFLOADS = {
    "cpu": lambda model, directory: accelerate.cpu_offload(model, torch.device("cpu")),
    "disk": lambda model, directory: accelerate.disk_offload(model, directory, torch.device("cpu")),
    "device_map": lambda model, directory: accelerate.dispatch_model(model, HALF_ON_DISK, "cpu", offload_dir=directory),
}
HALF_ON_DISK = {
    **dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu"),
    **dict.fromkeys(["model.layers.1", "lm_head"], "disk"),
}


def create_llama_case():
    model, inputs = ARCHITECTURES["llama"].build()
    return model, inputs, create_reference(qfx.quantize(copy.deepcopy(model)))(**inputs).logits


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_an_offloaded_model_is_quantized_and_stays_offloaded(offload, entry_point, tmp_path):
    model, inputs, expected = create_llama_case()
    OFFLOADS[offload](model, tmp_path)
    files = read_files(tmp_path)
    entry_point(model)
    for _ in range(2):
        assert_near(model(**inputs).logits, expected, get_tolerance())
    assert_all_fused(qfx.explain(model, **inputs))
    assert model.lm_head.weight.is_meta and read_files(tmp_path) == files
    assert_near(qfx.dequantize(model)(**inputs).logits, expected, get_tolerance(rounds_activations=False))


@pytest.mark.filterwarnings("ignore::qfx.QfxWarning")
@pytest.mark.parametrize("entry_point", [qfx.quantize, qfx.quantize_compile])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_a_quantized_model_can_be_offloaded(offload, entry_point, tmp_path):
    model, inputs, expected = create_llama_case()
    OFFLOADS[offload](entry_point(model), tmp_path)
    for _ in range(2):
        assert_near(model(**inputs).logits, expected, get_tolerance())
    if offload == "cpu":
        assert_all_fused(qfx.explain(model, **inputs))


def test_from_pretrained_with_a_device_map(tmp_path):
    model, inputs, expected = create_llama_case()
    model.save_pretrained(tmp_path / "saved")
    model = type(model).from_pretrained(tmp_path / "saved", device_map=HALF_ON_DISK, offload_folder=tmp_path / "off")
    assert_near(qfx.quantize_compile(model)(**inputs).logits, expected, get_tolerance())
    assert_all_fused(qfx.explain(model, **inputs))


def test_accelerate_loads_float_weights_into_a_quantized_meta_model(tmp_path):
    original, inputs, expected = create_llama_case()
    original.save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        model = type(original)(original.config).eval()
    accelerate.load_checkpoint_and_dispatch(qfx.quantize(model), str(tmp_path), device_map={"": "cpu"})
    assert_near(model(**inputs).logits, expected, get_tolerance())
    assert_all_fused(qfx.explain(model, **inputs))


def test_a_weight_offloaded_before_the_first_call_stays_float_and_warns():
    model, x = (
        torch.nn.Sequential(*(ParameterWrapper(lambda w, x: x @ w, 512, 512) for _ in range(2))),
        torch.randn(3, 512),
    )
    expected = model(x)
    accelerate.cpu_offload(qfx.quantize_compile(model), torch.device("cpu"))
    with pytest.warns(qfx.QfxWarning, match="it was offloaded before"):
        assert_near(model(x), expected, get_tolerance(rounds_activations=False))
    assert_near(model(x), expected, get_tolerance(rounds_activations=False))


@pytest.mark.parametrize("is_in_block", [False, True])
def test_a_deferred_weight_offloaded_by_an_ancestors_hook_stays_float(is_in_block):
    layers = [ParameterWrapper(lambda w, x: x @ w, 64, 64) for _ in range(2)]
    model, x = torch.nn.Sequential(*layers[: 1 + is_in_block]), torch.randn(3, 64)
    expected = model(x)
    accelerate.cpu_offload(qfx.quantize_compile(model), torch.device("cpu"), preload_module_classes=["Sequential"])
    for _ in range(2):
        assert_near(model(x), expected, get_tolerance(rounds_activations=False))
    assert not isinstance(model[0].weight, qfx.QuantizedTensor)


@pytest.mark.parametrize("owner", ["copy", "wrapper"])
def test_the_offloading_ancestor_may_be_a_copy_or_a_wrapper(owner):
    model, x = torch.nn.Sequential(ParameterWrapper(lambda w, x: x @ w, 64, 64)), torch.randn(3, 64)
    expected = model(x)
    qfx.quantize_compile(model)
    model = copy.deepcopy(model) if owner == "copy" else torch.nn.Sequential(model)
    accelerate.cpu_offload(model, torch.device("cpu"), preload_module_classes=["Sequential"])
    for _ in range(2):
        assert_near(model(x), expected, get_tolerance(rounds_activations=False))
    assert not any(isinstance(weight, qfx.QuantizedTensor) for weight in model.parameters())


def test_an_offloaded_bare_parameter_that_overrides_names_warns():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), ParameterWrapper(lambda w, x: x @ w, 64, 64))
    with pytest.warns(qfx.QfxWarning, match=r"left 1\.weight in float \(it is offloaded"):
        qfx.quantize(accelerate.cpu_offload(model, torch.device("cpu")), overrides={"1.weight": "int4"})
