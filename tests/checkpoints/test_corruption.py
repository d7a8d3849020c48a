"""A corrupt checkpoint raises an error that names the file and the key, and leaves the model unchanged."""

import copy
import json
import random
import time

import pytest
import torch
from safetensors.torch import save_file

import qfx
from tests.checkpoints.common import (
    INPUT_IDS,
    MixedModel,
    assert_same_tensors,
    create_quantized_model,
    read_file,
    write_file,
)
from tests.helpers import assert_unchanged, snapshot_parameters


@pytest.fixture
def path(tmp_path):
    qfx.save(create_quantized_model(double_quant=True), tmp_path)
    return tmp_path / "model.safetensors"


def try_load(path):
    """Returns the loaded model, or the error message."""
    model = MixedModel()
    before, buffers = snapshot_parameters(model), copy.deepcopy(dict(model.named_buffers()))
    start = time.process_time()
    try:
        return qfx.load(model, path.parent)
    except qfx.QfxError as error:
        assert time.process_time() - start < 1 and str(path) in str(error)
        assert_unchanged(model, before)
        torch.testing.assert_close(dict(model.named_buffers()), buffers, rtol=0, atol=0)
        return str(error)


def edit_header(path, edit):
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    edit(header := json.loads(data[8 : 8 + length]))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])


def test_truncated_file_is_rejected(path):
    data, keys = path.read_bytes(), read_file(path)[0]
    start = 8 + int.from_bytes(data[:8], "little")
    for length in [0, 7, 8, start - 1, start, len(data) - 1, *random.Random(0).sample(range(len(data)), 20)]:
        path.write_bytes(data[:length])
        message = try_load(path)
        assert "is corrupt" in message
        assert any(f": {key} ends at" in message for key in keys) if length >= start else "header" in message


def test_missing_tensor_or_wrong_shape_or_dtype_is_rejected(path):
    tensors, manifest = read_file(path)
    for key, tensor in tensors.items():
        write_file(path, {name: other for name, other in tensors.items() if name != key}, manifest)
        assert f"{key} is missing" in try_load(path)
        if key not in (*manifest["weights"], *manifest["buffers"]):
            write_file(path, tensors | {key: torch.stack([tensor, tensor])}, manifest)
            assert f"{key} has shape" in try_load(path)
        if ".qfx." in key or key.endswith("bias"):
            write_file(path, tensors | {key: tensor.to(torch.int16)}, manifest)
            assert f"{key} is torch.int16" in try_load(path)


def test_non_finite_scales_are_rejected(path):
    tensors, manifest = read_file(path)
    tensors["up.weight.qfx.units"][3] = torch.nan
    write_file(path, tensors, manifest)
    assert "up.weight.qfx.units holds NaN" in try_load(path)


@pytest.mark.parametrize(
    ("format", "suffix", "byte"), [("mxfp4", "scales", 255), ("fp8", "codes", 127), ("fp8", "codes", 255)]
)
def test_nan_encodings_in_integer_tensors_are_rejected(format, suffix, byte, tmp_path):
    qfx.save(create_quantized_model(format), tmp_path)
    tensors, manifest = read_file(path := tmp_path / "model.safetensors")
    tensors[key := f"up.weight.qfx.{suffix}"].view(torch.uint8)[3, 1] = byte
    write_file(path, tensors, manifest)
    assert f"{key} holds NaN" in try_load(path)


def test_model_shape_mismatch_is_rejected(path):
    with pytest.raises(qfx.QfxError, match=r"model\.safetensors: embed\.weight has shape \(260, 40\).*\(260, 48\)"):
        qfx.load(MixedModel(48), path)


def test_newer_version_or_missing_manifest_is_rejected(path):
    tensors, _ = read_file(path)
    write_file(path, tensors, {"version": 2, "anything": "else"})
    assert "format version 2" in try_load(path) and "upgrade qfx" in try_load(path)
    save_file(tensors, path)
    assert "lost its 'qfx' metadata" in try_load(path)


@pytest.mark.parametrize(
    "header_fields", [{"shape": [2**40, 2**20]}, {"shape": [2**70]}, {"shape": [-1]}, {"data_offsets": [0, 2**60]}]
)
def test_header_with_invalid_sizes_is_rejected(path, header_fields):
    edit_header(path, lambda header: header["up.weight.qfx.codes"].update(header_fields))
    assert "up.weight.qfx.codes" in try_load(path)
    path.write_bytes((2**62).to_bytes(8, "little") + path.read_bytes()[8:])
    assert f"header claims {2**62} bytes" in try_load(path)


REPLACEMENT_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    17,
    64,
    2**31,
    10**30,
    1.5,
    float("nan"),
    "",
    "int8",
    "nf4",
    "e8m0",
    "up.weight",
]
REPLACEMENT_VALUES += ["x" * 10_000, [], [0], [1, 32], [2**40, 2**40], [[1], [2]], ["a", "b"], {}, {"a": 1}]


def iterate_json_items(container):
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iterate_json_items(container[key])


def get_weight_layouts(manifest):
    return {name: (entry["stride"], entry["offset"], entry["spec"]) for name, entry in manifest["weights"].items()}


@pytest.mark.parametrize("seed", range(4))
def test_mutated_manifest_is_rejected_or_loads_valid_weights(path, seed):
    (tensors, original), expected, rng = read_file(path), qfx.load(MixedModel(), path), random.Random(seed)
    error_count = 0
    for _ in range(150):
        manifest = copy.deepcopy(original)
        container, key = rng.choice(list(iterate_json_items(manifest)))
        action = rng.choice(["replace", "replace", "replace", "delete", "rename", "increment"])
        if action == "delete":
            del container[key]
        elif action == "rename" and isinstance(container, dict):
            container[rng.choice(["other", "up.bias", "spec"])] = container.pop(key)
        elif action == "increment" and type(container[key]) is int:
            container[key] += rng.choice([-1, 1])
        else:
            container[key] = copy.deepcopy(rng.choice(REPLACEMENT_VALUES))
        write_file(path, tensors, manifest)
        if isinstance(result := try_load(path), str):
            error_count += 1
            assert len(result) < 1000
        elif get_weight_layouts(manifest) == get_weight_layouts(original):
            assert_same_tensors(result, expected)
        else:  # the manifest is a different valid interpretation of the same tensors
            assert result.up.weight.dequantize().isfinite().all() and result(INPUT_IDS).isfinite().all()
    assert error_count > 120


def test_mutated_header_bytes_are_rejected_or_load(path):
    data, rng = path.read_bytes(), random.Random(0)
    end, error_count = 8 + int.from_bytes(data[:8], "little"), 0
    for _ in range(200):
        index = rng.randrange(end)
        path.write_bytes(data[:index] + bytes([rng.choice(b'0129-"[]{},:x\\\xff')]) + data[index + 1 :])
        error_count += isinstance(try_load(path), str)
    assert error_count > 170


def test_pickled_code_is_not_executed(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    torch.save({"weight": TouchOnUnpickle()}, tmp_path / "model.bin")
    with pytest.raises(qfx.QfxError, match=r"model\.bin"):
        qfx.load(MixedModel(), tmp_path / "model.bin")
    assert not (tmp_path / "touched").exists()
