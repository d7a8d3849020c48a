"""Imported weights, compared with what the libraries that wrote them dequantize."""

import io
import json
import random
from collections.abc import Mapping

import pytest
import torch

import qfx
from qfx.checkpoints.importers import find_weights
from qfx.formats.importing import assemble_weight, stack_weights
from qfx.tensor.sharding import slice_weight
from tests.helpers import DTYPES, assert_all_fused, assert_near, get_statuses, get_tolerance, needs_triton
from tests.third_party import (
    CHECKPOINT_NAMES,
    assert_same_values,
    create_imported_weight,
    import_weights,
    load_checkpoint,
    load_reference_weights,
    wrap_in_linear,
)

KERNELS = ["cpp", pytest.param("triton", marks=needs_triton)]
UP_PROJ_PREFIX = "model.layers.0.mlp.up_proj."


def assert_linear_is_correct_and_fused(weight, values, m=3):
    x = torch.randn(m, values.shape[1]).to(weight.dtype)
    layer, expected = wrap_in_linear(weight), (x.double() @ values.double().T).to(weight.dtype)
    rounds = weight.packing.kernel_backend == "cpp"
    assert_near(layer(x.to(weight.device)), expected, get_tolerance(weight.format, weight.dtype, rounds))
    assert_all_fused(qfx.explain(layer, x.to(weight.device)))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_imported_weights_match_the_reference_and_are_fused(name, kernels):
    reference, tested_keys = load_reference_weights(name), set()
    for key, imported in import_weights(*load_checkpoint(name), reference).items():
        weight = create_imported_weight(imported, kernels)
        assert_same_values(weight.dequantize(), reference[key])
        if weight.packing.fusion_key not in tested_keys:
            tested_keys.add(weight.packing.fusion_key)
            assert_linear_is_correct_and_fused(weight, reference[key])


class KeysOnlyCheckpoint(Mapping):
    def __init__(self, keys):
        self.names = list(keys)

    def __getitem__(self, key):
        raise AssertionError(f"{key} was read")

    def __contains__(self, key):  # reads no tensor, as in `CheckpointFiles`
        return key in self.names

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_keys_alone_find_every_quantized_tensor(name):
    tensors, config = load_checkpoint(name)
    weights = find_weights(KeysOnlyCheckpoint(tensors), config)
    assert weights.keys() == load_reference_weights(name).keys()
    keys = [key for weight in weights.values() for key in weight.keys]
    assert len(keys) == len(set(keys))
    for key in tensors.keys() - keys:
        assert key.endswith(("weight", "bias", "sinks")) and tensors[key].dtype in DTYPES


def test_a_float_checkpoint_has_no_third_party_weights():
    keys = ["layer.weight", "layer.scales", "num_blocks", "layer.weight_scale", "gamma_scales", "my_SCB"]
    assert find_weights(KeysOnlyCheckpoint(keys), None) == {}


def create_random_import(format, row_count, column_count, group_size, scale_dtype, has_column_order=False):
    """Returns a canonical weight, and its values as computed by a loop over columns."""
    bits, group_count = 4 if format == "int4z" else 8, -(-column_count // group_size)
    low, high = (0, 16) if bits == 4 else (-128, 128)
    levels, zeros = (
        torch.randint(low, high, (row_count, column_count)),
        torch.randint(low, high, (row_count, group_count)),
    )
    levels[0], levels[-1] = low, high - 1
    # From float16's subnormals up, and of either sign.
    scales = (torch.randn(row_count, group_count) * 0.01 ** (torch.arange(row_count) % 3 + 1)[:, None]).to(scale_dtype)
    zeros = None if format == "int8" else zeros
    order = torch.randperm(column_count) if has_column_order and group_count > 1 else None
    values = torch.empty(row_count, column_count)
    for column in range(column_count):
        shifted = levels[:, column] - (0 if zeros is None else zeros[:, column // group_size])
        values[:, column if order is None else order[column]] = shifted * scales[:, column // group_size].float()
    codes = torch.nn.functional.pad(levels, (0, column_count % 2)) if bits == 4 else levels
    codes = (codes[:, ::2] + 16 * codes[:, 1::2] if bits == 4 else codes).to(torch.uint8)
    return assemble_weight(format, (row_count, column_count), codes, scales, (1, group_size), zeros, order), values


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("format", "scale_dtype", "group_size"),
    [
        ("int4z", torch.float16, 128),
        ("int4z", torch.float32, 32),
        ("int8z", torch.bfloat16, 1024),
        ("int8", torch.float16, 64),
    ],
)
def test_random_shapes_and_column_orders(format, scale_dtype, group_size, kernels):
    rng = random.Random(f"{format}{scale_dtype}")
    for trial in range(4):
        row_count, column_count = rng.randint(3, 50), rng.randint(130, 600)
        imported, values = create_random_import(
            format, row_count, column_count, group_size, scale_dtype, has_column_order=trial % 2
        )
        weight = create_imported_weight(imported, kernels)
        assert torch.equal(weight.dequantize().cpu(), values)
        x = torch.randn(rng.randint(1, 20), column_count)
        errors = wrap_in_linear(weight)(x.to(weight.device)).cpu() - x @ values.T
        expected_norm = x.norm() * values.norm(dim=1) / column_count**0.5  # of each output, so that tiny rows count too
        assert (
            errors.norm(dim=0) <= 2 * get_tolerance(format, rounds_activations=kernels == "cpp") * expected_norm
        ).all()
    assert_linear_is_correct_and_fused(weight, values, m=17)


@pytest.mark.parametrize("kernels", KERNELS)
def test_experts_each_have_their_own_order(kernels):
    matrices = [
        create_random_import("int4z", 24, 96, 32, torch.float16, has_column_order=index != 1) for index in range(3)
    ]
    projections = [matrix for matrix in matrices for _ in range(2)]  # a gate and an up projection
    weight = create_imported_weight(stack_weights([imported for imported, _ in projections]), kernels)
    values = torch.cat([projection_values for _, projection_values in projections])
    assert weight.packing.spec.column_order_count == 3 and torch.equal(weight.dequantize().cpu(), values)
    assert_linear_is_correct_and_fused(weight, values)
    layer, ids, x = wrap_in_linear(weight.view(3, 48, 96)), torch.tensor([2, 0, 2, 1]), torch.randn(4, 5, 96)
    layer.forward = lambda x: torch.bmm(x, layer.weight[ids.to(x.device)].mT)
    expected = torch.bmm(x, values.view(3, 48, 96)[ids].mT)
    assert_near(layer(x.to(weight.device)), expected, get_tolerance("int4z", rounds_activations=kernels == "cpp"))
    assert_all_fused(qfx.explain(layer, x.to(weight.device)))
    halves, x = weight.view(2, 72, 96), x[:2].to(weight.device)  # each spans two orders
    assert_near(torch.bmm(x, halves.mT), torch.bmm(x.cpu(), values.view(2, 72, 96).mT), 1e-5)
    assert torch.equal(slice_weight(weight[24:120], (96, 96)).dequantize().cpu(), values[24:120])


def test_only_weights_in_activation_order_cannot_be_split_along_their_inputs():
    imported, values = create_random_import("int4z", 16, 192, 64, torch.float32)
    assert torch.equal(slice_weight(create_imported_weight(imported)[:, 80:], (16, 112)).dequantize(), values[:, 80:])
    imported, _ = create_random_import("int4z", 16, 192, 64, torch.float32, has_column_order=True)
    with pytest.raises(qfx.QfxError, match="activation order"):
        slice_weight(create_imported_weight(imported)[:, 80:], (16, 112))


@pytest.mark.parametrize("name", ["bnb-fp4", "ct-w8-asym", "fp8", "gptq-v2-act-order"])
def test_an_imported_weight_is_saved_and_overwritten_like_any_other(name):
    reference, file = load_reference_weights(name), io.BytesIO()
    weight = create_imported_weight(import_weights(*load_checkpoint(name), reference)[UP_PROJ_PREFIX + "weight"], "cpp")
    torch.save(weight, file)
    file.seek(0)
    assert torch.equal(torch.load(file).dequantize(), reference[UP_PROJ_PREFIX + "weight"])
    new = torch.randn(weight.shape)
    assert_near(weight.copy_(new).dequantize(), new, {"bnb-fp4": 0.13, "gptq-v2-act-order": 0.1}.get(name, 0.03))


def test_a_saved_order_must_be_a_permutation():
    restore, (state,) = create_imported_weight(
        create_random_import("int4z", 16, 64, 32, torch.float16, True)[0]
    ).__reduce_ex__(2)
    state["parts"]["column_order"][0, 0] = 64
    with pytest.raises(qfx.QfxError, match="do not match"):
        restore(state)


def encode_quant_state(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("row_count", "column_count", "block", "nested_block"),
    [(8, 64, 64, 256), (9, 96, 64, 8), (128, 128, 64, 2), (5, 160, 256, 3), (7, 100, 64, 4), (3, 33, 64, 256)],
)
def test_nested_scales_equal_a_loop_over_blocks(row_count, column_count, block, nested_block):
    element_count = row_count * column_count
    block_count, codebook = (
        -(-element_count // block),
        load_checkpoint("bnb-nf4")[0][UP_PROJ_PREFIX + "weight.quant_map"],
    )
    packed, codes = (torch.randint(256, (size,), dtype=torch.uint8) for size in (-(-element_count // 2), block_count))
    nested_codebook, nested_scales = torch.randn(256), torch.rand(-(-block_count // nested_block))
    state = {
        "shape": [row_count, column_count],
        "blocksize": block,
        "nested_blocksize": nested_block,
        "nested_offset": 0.25,
    }
    tensors = {"w": packed[:, None], "w.absmax": codes, "w.quant_map": codebook, "w.nested_absmax": nested_scales}
    tensors |= {"w.nested_quant_map": nested_codebook, "w.quant_state.bitsandbytes__nf4": encode_quant_state(**state)}
    values = codebook[[half for byte in packed.tolist() for half in divmod(byte, 16)][:element_count]]
    for index, (block_values, code) in enumerate(zip(values.split(block), codes.tolist(), strict=True)):
        block_values *= nested_codebook[code] * nested_scales[index // nested_block] + 0.25
    weight, values = (
        create_imported_weight(find_weights(tensors, None)["w"].read((row_count, column_count)), "cpp"),
        values.view(row_count, -1),
    )
    assert torch.equal(weight.dequantize(), values)
    if column_count % 32 == 0:
        assert_linear_is_correct_and_fused(weight, values)
    else:
        x = torch.randn(2, column_count)
        assert_near(wrap_in_linear(weight)(x), x @ values.T, 1e-5)
        report = qfx.explain(wrap_in_linear(weight), x)
        assert get_statuses(report) == {"weight": "dequantized"} and "groups of" in report.layers[0].reason


def test_gptq_v1_zero_points_of_zero_borrow_across_the_word():
    tensors, config = load_checkpoint("gptq-v2-act-order")
    tensors[UP_PROJ_PREFIX + "qzeros"] &= 0x70F00F00
    expected = create_imported_weight(
        find_weights(tensors, config)[UP_PROJ_PREFIX + "weight"].read((96, 64))
    ).dequantize()
    tensors[UP_PROJ_PREFIX + "qzeros"] -= 0x11111111
    for old in (
        {"bits": 4, "group_size": 32},
        {**config, "quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"},
    ):
        assert torch.equal(
            create_imported_weight(find_weights(tensors, old)[UP_PROJ_PREFIX + "weight"].read((96, 64))).dequantize(),
            expected,
        )


def test_compressed_tensors_activation_order():
    tensors, config = load_checkpoint("ct-w4")
    values, scales = (
        load_reference_weights("ct-w4")[UP_PROJ_PREFIX + "weight"],
        tensors[UP_PROJ_PREFIX + "weight_scale"].float(),
    )
    group_indices = tensors[UP_PROJ_PREFIX + "weight_g_idx"] = (torch.randperm(64) // 32).int()
    levels = (values / scales.repeat_interleave(32, 1)).round()
    weight = create_imported_weight(find_weights(tensors, config)[UP_PROJ_PREFIX + "weight"].read((96, 64)), "cpp")
    assert torch.equal(weight.dequantize(), levels * scales[:, group_indices])


@pytest.mark.parametrize("shape", [(200, 130), (2, 130, 300)])
def test_partial_fp8_blocks_take_their_size_from_the_config(shape):
    *experts, row_count, column_count = shape
    codes, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(*experts, 2, -(-column_count // 128))
    values = (
        codes.float() * scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :row_count, :column_count]
    )
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    weights = find_weights({"w": codes, "w_scale_inv": scales}, config)["w"]
    values = values.flatten(0, -2)
    assert torch.equal(create_imported_weight(weights.read(values.shape)).dequantize(), values)


def create_scheme_config(**changes):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32, **changes}}}}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "aqlm"}, "aqlm"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 3}, "3 bits"),
        ("gptq-v1", {"bits": 2}, "2 bits"),
        ("gptq-v1", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-v1", {"pack_dtype": "int16"}, "int16"),
        ("gptq-v1", {"quant_method": "auto-round", "packing_format": "auto_round", "data_type": "nv_fp"}, "nv_fp"),
        ("fp8", {"fmt": "e5m2"}, "e5m2"),
        ("fp8", {"weight_block_size": [0, 128]}, "weight_block_size"),
        ("ct-w4", {**create_scheme_config(), "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("ct-w4", create_scheme_config(num_bits=3), "3-bit"),
        ("ct-w4", create_scheme_config(strategy="tensor_group"), "tensor_group"),
        ("ct-w4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-w4", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("gptq-v1", None, "qweight.*quantization_config"),
    ],
)
def test_an_unsupported_variant_is_named_in_the_error(name, changes, message):
    tensors, config = load_checkpoint(name)
    with pytest.raises(qfx.QfxError, match=message):
        find_weights(tensors, changes and config | changes)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("bnb-int8", "weight_format", torch.tensor(2, dtype=torch.uint8)),
        ("bnb-nf4", "weight.quant_map", torch.linspace(-1, 1, 16)),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", encode_quant_state(shape=[96, 64], blocksize=0)),
        ("bnb-nf4", "weight.quant_state.bitsandbytes__nf4", encode_quant_state(shape=[64, 96], blocksize=64)),
        ("gptq-v2-act-order", "g_idx", torch.zeros(64, dtype=torch.int32)),
        ("fp8", "weight", torch.full((96, 64), torch.nan).to(torch.float8_e4m3fn)),
        ("ct-mxfp4", "weight_scale", torch.full((96, 2), 255, dtype=torch.uint8)),
        ("awq", "act.scales", torch.ones(96)),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named(name, field, value):
    tensors, config = load_checkpoint(name)
    with pytest.raises(qfx.QfxError, match=UP_PROJ_PREFIX + field):
        import_weights(tensors | {UP_PROJ_PREFIX + field: value}, config, load_reference_weights(name))


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_a_corrupt_tensor_is_named_or_does_not_affect_the_weight(name):
    (tensors, config), reference = load_checkpoint(name), load_reference_weights(name)
    key = max(reference, key=lambda weight_name: reference[weight_name].numel())
    error_count = 0
    for field in find_weights(tensors, config)[key].keys:
        tensor = torch.atleast_1d(tensors[field])
        all_nan = tensor.clone().fill_(torch.nan) if tensor.dtype in DTYPES and field != key else None
        for corrupt in (None, tensor[:-1], tensor[:0], torch.cat([tensor, tensor]), tensor.double(), all_nan):
            changed = {
                other_key: value for other_key, value in (tensors | {field: corrupt}).items() if value is not None
            }
            try:
                weights = find_weights(changed, config)
                # A weight whose only scale is missing looks like a float one, which the loader rejects by its dtype.
                assert key in weights or corrupt is None
                if key in weights:
                    assert_same_values(
                        create_imported_weight(weights[key].read(reference[key].shape)).dequantize(), reference[key]
                    )
            except qfx.QfxError as error:
                assert field in str(error)
                error_count += 1
    assert error_count >= 8


@pytest.mark.parametrize("name", ["awq", "bnb-nf4", "ct-w4-asym", "ct-fp8-block", "fp8", "gptq-v2-act-order"])
def test_a_corrupt_config_gives_a_valid_weight_or_an_error(name):
    (tensors, config), reference, rng = load_checkpoint(name), load_reference_weights(name), random.Random(name)
    for _ in range(60):
        corrupt = container = json.loads(json.dumps(config))
        while isinstance(container[key := rng.choice(list(container))], dict) and container[key] and rng.random() < 0.8:
            container = container[key]
        container[key] = rng.choice([None, -1, 0, 2**70, 1.5, "x", [], [[]], {"a": 1}, True])
        try:
            (spec, _) = import_weights(
                tensors, corrupt, {UP_PROJ_PREFIX + "weight": reference[UP_PROJ_PREFIX + "weight"]}
            )[UP_PROJ_PREFIX + "weight"]
        except qfx.QfxError:
            continue
        assert spec.is_valid and spec.shape == (96, 64)
