import copy
import functools

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qfx
from tests.checkpoints.common import (
    INPUT_IDS,
    MixedModel,
    assert_same_tensors,
    build_on_meta,
    create_quantized_model,
    read_file,
)
from tests.helpers import (
    KERNEL_BACKENDS,
    ROOT,
    STORAGE_CONFIGS,
    ParameterWrapper,
    TinyLanguageModel,
    assert_all_fused,
    assert_near,
    assert_unchanged,
    create_reference,
    get_test_device,
    get_tolerance,
    run_python,
    snapshot_parameters,
)

V1_DIRECTORY = ROOT / "tests" / "data" / "checkpoints-v1"
V1_NAMES = ["fp4", "fp8", "int4", "int4-double_quant", "int4s", "int4z", "int8", "mxfp4", "nf4"]
V1_IMPORTED_NAMES = ["ao_nf4_bfloat16", "ao_nf4_float16", "ao_nf4_float32", "bnb_fp4", "int8z", "ordered"]


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
def test_every_format_is_bit_exact(format, group_size, double_quant, tmp_path):
    saved = create_quantized_model(format, group_size=group_size, double_quant=double_quant)
    qfx.save(saved, tmp_path)
    model = qfx.load(build_on_meta(), tmp_path)
    assert_same_tensors(model, saved)
    assert model.head.weight is model.embed.weight and model.experts.stack.format == format
    assert type(model.kept.weight) is nn.Parameter and model.kept.weight.requires_grad
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("reader", KERNEL_BACKENDS)
@pytest.mark.parametrize("writer", KERNEL_BACKENDS)
def test_the_file_is_the_same_for_every_kernel_backend(writer, reader, tmp_path):
    original = create_quantized_model("nf4")
    qfx.save(original, tmp_path / "original")
    qfx.save(
        qfx.quantize(copy.deepcopy(original).to(get_test_device(writer)), "nf4", kernels=writer), tmp_path / "moved"
    )
    files = [load_file(tmp_path / name / "model.safetensors") for name in ("original", "moved")]
    torch.testing.assert_close(*files, rtol=0, atol=0)
    model = qfx.load(build_on_meta(), tmp_path / "moved", kernels=reader, device=get_test_device(reader))
    assert model.up.weight.packing.kernel_backend == reader
    assert_same_tensors(model, original)
    assert torch.equal(model.experts.stack.dequantize().cpu(), original.experts.stack.dequantize())


def test_a_new_process_loads_with_another_kernel_backend(tmp_path):
    expected = {}
    for format in qfx.formats.FORMATS:
        qfx.save(model := create_quantized_model(format), tmp_path / format)
        expected |= {
            f"{format} {name}": tensor.clone() for name, tensor in create_reference(model).state_dict().items()
        }
    save_file(expected, tmp_path / "expected")
    script = """
        import sys, torch, qfx
        sys.modules["transformers"] = None
        from safetensors.torch import load_file
        from tests.checkpoints.common import build_on_meta

        expected = load_file(sys.argv[1] + "/expected")
        for format in qfx.formats.FORMATS:
            model = qfx.load(build_on_meta(), f"{sys.argv[1]}/{format}", kernels="reference")
            assert model.up.weight.format == format and model.head.weight is model.embed.weight
            assert all(torch.equal(value, expected[f"{format} {name}"]) for name, value in model.state_dict().items())
        try:
            qfx.QfxConfig
        except qfx.QfxError as error:
            print(error)
    """
    assert "qfx.QfxConfig needs transformers" in run_python(script, tmp_path).stdout


TARGETS = {
    "float": MixedModel,
    "meta": build_on_meta,
    "empty": lambda: build_on_meta().to_empty(device="cpu"),
    "another format": lambda: qfx.quantize(MixedModel(), "int8", example_inputs=INPUT_IDS),
    "compiled on meta": lambda: qfx.quantize_compile(build_on_meta(), "fp8", disable=True),
    "wrapped": lambda: torch.compile(MixedModel(), backend="eager"),
}


@pytest.mark.parametrize("target", TARGETS)
def test_the_file_decides_what_is_quantized(target, tmp_path):
    qfx.save(saved := create_quantized_model(), tmp_path)
    target_model = TARGETS[target]()
    with torch.inference_mode():
        assert qfx.load(target_model, tmp_path) is target_model
    model = getattr(target_model, "_orig_mod", target_model)
    assert torch.equal(model(INPUT_IDS), saved(INPUT_IDS))
    assert_same_tensors(model, saved)
    assert model.head.weight is model.embed.weight and not model.up.bias.is_inference()
    qfx.quantize(model, "int4")
    assert type(model.kept.weight) is nn.Parameter  # the skip is remembered


def test_no_float_weight_is_built(tmp_path):
    class LargestFloatTensor(torch.utils._python_dispatch.TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if type(out) is torch.Tensor and out.is_floating_point() and not out.is_meta:
                self.size = max(self.size, out.numel())
            return out

    build = functools.partial(nn.Linear, 256, 256)
    qfx.save(qfx.quantize(build(), "int4"), tmp_path)
    with LargestFloatTensor() as largest:
        model = qfx.load(build_on_meta(build), tmp_path)
    assert model.weight.format == "int4" and largest.size == 256 * 256 // 64


@pytest.mark.parametrize("kernels", ["cpp", "reference"])
def test_large_tensors_do_not_stay_mapped_from_the_file(kernels, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))

    qfx.save(saved := qfx.quantize(build(), skip="1"), tmp_path)
    model, path = qfx.load(build_on_meta(build), tmp_path, kernels=kernels), tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_tensors(model, saved)


def test_the_model_keeps_its_dtype_and_its_float_parameters(tmp_path):
    qfx.save(saved := create_quantized_model(dtype=torch.bfloat16), tmp_path)
    model = MixedModel()
    bias = model.up.bias
    qfx.load(model, tmp_path)
    assert model.up.bias is bias
    assert_same_tensors(model, saved.float())


def test_a_compiled_model_uses_newly_loaded_weights(tmp_path):
    qfx.save(saved := qfx.quantize(TinyLanguageModel(), activations="exact"), tmp_path)
    model = qfx.quantize_compile(TinyLanguageModel(), activations="exact")
    model(INPUT_IDS)
    qfx.load(model, tmp_path)
    assert_near(model(INPUT_IDS), create_reference(saved)(INPUT_IDS), get_tolerance(rounds_activations=False))
    assert_all_fused(qfx.explain(model, INPUT_IDS))


def test_a_float_checkpoint_is_quantized_when_loaded_into_a_quantized_model(tmp_path):
    qfx.save(original := TinyLanguageModel(), tmp_path)
    model = qfx.load(qfx.quantize(build_on_meta(TinyLanguageModel), "nf4"), tmp_path)
    assert_same_tensors(model, qfx.quantize(original, "nf4"))


def test_an_offloaded_model_is_saved_whole(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    original = TinyLanguageModel()
    model = accelerate.disk_offload(copy.deepcopy(original), tmp_path / "offload", execution_device="cpu")
    qfx.save(qfx.quantize(model, "int4"), tmp_path / "saved")
    assert_same_tensors(qfx.load(build_on_meta(TinyLanguageModel), tmp_path / "saved"), qfx.quantize(original, "int4"))
    with pytest.raises(qfx.QfxError, match="offloaded"):
        qfx.load(model, tmp_path / "saved")


def test_aliased_buffers_and_extra_state_round_trip(tmp_path):
    class AliasedBuffers(nn.Linear):
        def __init__(self):
            super().__init__(64, 8)
            self.count, base = torch.randint(1 << 20, (1,)), torch.rand(6)
            for name, view in {"a": base[:4], "b": base[2:], "c": base[:1].expand(3), "d": base[:0]}.items():
                self.register_buffer(name, view)

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    qfx.save(saved := qfx.quantize(AliasedBuffers()), tmp_path)
    assert_same_tensors(qfx.load(AliasedBuffers(), tmp_path), saved)


def test_saving_warns_of_a_large_weight_that_no_call_has_reached(tmp_path):
    model = qfx.quantize_compile(ParameterWrapper(torch.matmul, 512, 512))
    with pytest.warns(qfx.QfxWarning, match="left weight in float"):
        qfx.save(model, tmp_path)


def test_invalid_arguments_and_mismatched_models_are_rejected(tmp_path):
    qfx.save(qfx.quantize(TinyLanguageModel(tied=False)), tmp_path)
    (tmp_path / "empty").mkdir()
    model = TinyLanguageModel()
    before = snapshot_parameters(model)
    for call, message in [
        (lambda: qfx.load(model, tmp_path), "differs from embed.weight, but the model ties the two"),
        (lambda: qfx.load(model, tmp_path / "nowhere"), "nowhere does not exist"),
        (lambda: qfx.load(model, tmp_path / "empty"), "holds neither model.safetensors"),
        (lambda: qfx.load(model, None), "folder must be a path"),
        (lambda: qfx.load(tmp_path, model), "model must be a torch.nn.Module"),
        (lambda: qfx.load(model, tmp_path, device="gpu"), "device='gpu'"),
        (lambda: qfx.load(model, tmp_path, device="meta"), "device='meta'"),
        (lambda: qfx.load(model, tmp_path, kernels="fast"), "unknown kernels"),
        (lambda: qfx.load(TinyLanguageModel(3), tmp_path), r"layers\.2\.down\.bias is missing"),
        (lambda: qfx.load(TinyLanguageModel(1), tmp_path), r"layers\.1\.down\.bias is not in the model"),
        (lambda: qfx.save(build_on_meta(), tmp_path / "new"), "steps is empty"),
        (lambda: qfx.save(model, tmp_path / "model.safetensors"), "cannot save to .*model.safetensors"),
    ]:
        with pytest.raises(qfx.QfxError, match=message):
            call()
    assert_unchanged(model, before)
    assert not (tmp_path / "new").exists()


def test_a_meta_buffer_that_no_file_holds_is_named(tmp_path):
    save_file(
        {name: tensor.clone() for name, tensor in MixedModel().state_dict().items()}, tmp_path / "float.safetensors"
    )
    with pytest.raises(qfx.QfxError, match=r"float\.safetensors: phase is missing"):
        qfx.load(build_on_meta(), tmp_path)


def decode_by_specification(tensors, name, entry):
    """Implements the format specification of docs/checkpoints.md in NumPy."""
    spec, inner_tensors = (
        entry["spec"],
        {key.rpartition(".")[2]: tensors[key] for key in tensors if f"{name}.qfx." in key},
    )
    format, data = spec["format_name"], inner_tensors["codes"].numpy().view(numpy.uint8)
    codes = data if format in ("int8", "fp8") else numpy.stack([data & 15, data >> 4], -1).reshape(len(data), -1)
    e2m1 = numpy.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codebooks = {
        "int8": numpy.arange(256).astype(numpy.int8),
        "int4": numpy.arange(16),
        "int4z": numpy.arange(16),
        "int4s": numpy.arange(-8, 8),
        "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy(),
        "nf4": numpy.array(qfx.formats.FORMATS["nf4"].codebook),
    }
    inner_tensors = {key_suffix: values.double().numpy() for key_suffix, values in inner_tensors.items()}
    scales, offsets = inner_tensors["scales"], inner_tensors.get("offsets", 0 * inner_tensors["scales"])
    if spec["scale_type"] == "e8m0":
        scales = numpy.where(scales == 0, 0, 2.0 ** (scales - 127))
    if spec["scale_type"] == "int8":
        scales, offsets = scales * inner_tensors["units"], offsets * 8 * inner_tensors["units"]
    group_size, offsets = spec["block"][1], offsets * scales if format == "int4z" else offsets
    matrix = codebooks.get(format, e2m1)[codes] * scales.repeat(group_size, 1) + offsets.repeat(group_size, 1)
    matrix = matrix[: spec["shape"][0], : spec["shape"][1]] * inner_tensors.get("column_scale", 1)
    matrix = torch.from_numpy(matrix + inner_tensors.get("column_offset", 0)).float().contiguous()
    return matrix.as_strided(entry["shape"], entry["stride"], entry["offset"])


@pytest.mark.parametrize("name", V1_NAMES)
def test_every_release_opens_the_checkpoints_of_version_1(name):
    """These files test backward compatibility, and must never be regenerated."""
    model, (tensors, manifest) = (
        qfx.load(build_on_meta(), V1_DIRECTORY / name),
        read_file(V1_DIRECTORY / name / "model.safetensors"),
    )
    assert model.up.weight.format == name.partition("-")[0]
    assert sorted(manifest["weights"]) == ["embed.weight", "experts.stack", "up.weight"]
    for key, entry in manifest["weights"].items():
        expected = decode_by_specification(tensors, key, entry)
        torch.testing.assert_close(model.get_parameter(key).dequantize(), expected, rtol=1e-6, atol=1e-6)
    assert_near(create_reference(model)(INPUT_IDS[0]), load_file(V1_DIRECTORY / "outputs.safetensors")[name], 1e-5)


def test_every_release_opens_the_formats_that_only_come_from_other_libraries():
    assert set(qfx.formats.description.ALL_FORMATS) <= {*V1_NAMES, *V1_IMPORTED_NAMES}, "keep a file of the new format"
    model = nn.ModuleDict({name: nn.Linear(64, 16, bias=False) for name in V1_IMPORTED_NAMES})
    expected = load_file(V1_DIRECTORY / "imported" / "values.safetensors")
    for name, layer in qfx.load(model, V1_DIRECTORY / "imported").items():
        assert layer.weight.format == ("int4z" if name == "ordered" else name)
        torch.testing.assert_close(layer.weight.dequantize(), expected[name], rtol=3e-7, atol=0)
