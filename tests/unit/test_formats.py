"""The formats' reference dequantization, rounding and scale search."""

import json
import random

import pytest
import torch
from torch import nn

import qfx
from qfx.algorithms import quantize_matrix
from qfx.algorithms.matrix import estimate_importance
from qfx.algorithms.rounding import round_to_codes, round_to_levels
from qfx.formats import FORMATS as FORMATS_BY_NAME
from qfx.formats import SECOND_LEVEL_SCALES, SourceExpression, WeightSpec
from qfx.formats.reference import compute_levels, dequantize_codes
from qfx.kernels import PackedWeightSpec
from tests.helpers import DTYPES, FORMATS, KERNEL_BACKENDS, STORAGE_CONFIGS, assert_near, get_test_device, get_tolerance


def quantize_values(values, format="int8", group_size=None, module=nn.Linear, double_quant=False):
    layer = module(*values.shape[:: -1 if module is nn.Linear else 1])
    layer.weight = nn.Parameter(values.clone())
    override = {"format": format, "group_size": group_size, "double_quant": double_quant}
    return qfx.quantize(layer, overrides={"weight": override}).weight


BYTES = torch.arange(256, dtype=torch.uint8)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
# The level of each code. A separate test checks NF4's codebook.
LEVELS = {
    "int8": BYTES.view(torch.int8).tolist(),
    "int4": list(range(16)),
    "int4z": list(range(16)),
    "int4s": list(range(-8, 8)),
    "nf4": FORMATS_BY_NAME["nf4"].codebook,
    "fp4": E2M1,
    "mxfp4": E2M1,
    "fp8": BYTES.view(torch.float8_e4m3fn).float().tolist(),
}


def decode_in_python(weight, group_size):
    """Returns the weight's values, decoded from the documented canonical layout with Python integers."""
    tensors = {name: tensor.tolist() for name, tensor in weight.unpack_canonical().items()}
    levels, bits = LEVELS[weight.format], 8 if "8" in weight.format else 4
    rows = []
    for n in range(weight.shape[0]):
        row = []
        for k in range(weight.shape[1]):
            code = tensors["codes"][n][k * bits // 32] >> (k * bits % 32) & (2**bits - 1)
            group = k // group_size if group_size else 0
            scale, offset = tensors["scales"][n][group], tensors["offsets"][n][group] if "offsets" in tensors else 0
            if weight.format == "mxfp4":
                scale = 2.0 ** (scale - 127)
            if SECOND_LEVEL_SCALES in tensors:
                (row_scale,) = tensors[SECOND_LEVEL_SCALES][n]
                scale, offset = scale * row_scale, offset * 8 * row_scale
            value = (levels[code] + offset) * scale if weight.format == "int4z" else levels[code] * scale + offset
            if "column_scale" in tensors:
                value = value * tensors["column_scale"][k] + tensors["column_offset"][k]
            row.append(value)
        rows.append(row)
    return torch.tensor(rows)


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
@pytest.mark.parametrize(("module", "shape"), [(nn.Linear, (19, 150)), (nn.Embedding, (257, 40))])
def test_dequantize_equals_a_python_loop(format, group_size, double_quant, module, shape):
    weight = quantize_values(torch.randn(shape) + 1, format, group_size, module, double_quant)
    assert (weight.format, SECOND_LEVEL_SCALES in weight.unpack_canonical()) == (format, double_quant)
    torch.testing.assert_close(weight.dequantize(), decode_in_python(weight, group_size))


@pytest.mark.parametrize("format", ["nf4", "fp4", "fp8"])
def test_compute_levels_equals_the_codebook(format):
    levels = torch.tensor(LEVELS[format])
    codes = torch.arange(len(levels), dtype=torch.int32)[~levels.isnan()]
    assert torch.equal(compute_levels(FORMATS_BY_NAME[format], codes), levels[codes])


def test_the_nf4_codebook_equals_torchaos():
    from torchao.quantization import to_nf4

    expected = to_nf4(torch.ones(256, 64), 64, 256).nf4  # to four decimals
    torch.testing.assert_close(torch.tensor(LEVELS["nf4"]), expected, rtol=0, atol=5e-5)


def test_fp8_codes_equal_torchs_cast_of_the_scaled_weights():
    values = torch.randn(16, 640) * torch.logspace(-7, 0, 640)
    tensors = quantize_values(values, "fp8").unpack_canonical()
    codes = tensors["codes"].view(torch.float8_e4m3fn).float()
    assert torch.equal(codes, (values / tensors["scales"]).to(torch.float8_e4m3fn).float())


def test_mxfp4_has_torchaos_bytes_and_no_more_error():
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    values, element = torch.randn(16, 256).bfloat16().float(), torch.float4_e2m1fn_x2  # bfloat16 values often tie
    weight = quantize_values(values, "mxfp4")
    tensors = weight.unpack_canonical()
    actual = to_dtype(tensors["codes"].view(torch.uint8), tensors["scales"], element, 32, torch.float32)
    assert torch.equal(actual, weight.dequantize())
    scales, codes = to_mx(values, element, 32)
    expected = to_dtype(codes, scales, element, 32, torch.float32)
    same_scale = scales.view(torch.uint8) == tensors["scales"]
    assert same_scale.float().mean() > 0.5
    assert torch.equal(actual.view(16, 8, 32)[same_scale], expected.view(16, 8, 32)[same_scale])
    assert (actual - values).norm() < (expected - values).norm()


@pytest.mark.parametrize("kernels", KERNEL_BACKENDS)
@pytest.mark.parametrize(("n", "k"), [(1, 256), (2, 256), (128, 256), (3, 64 * 256 + 37), (17, 100)])
def test_double_quant_handles_any_number_of_groups_per_row(n, k, kernels):
    """Each row has a different magnitude, so reading another row's second-level scale gives a large error."""
    layer, device = nn.Linear(k, n, bias=False), get_test_device(kernels)
    magnitudes = torch.logspace(-3, 3, n)[:, None] * (1 + torch.arange(k) // 64 % 5)
    values = layer.weight.copy_(torch.randn(n, k) * magnitudes).clone()
    qfx.quantize(layer.to(device), "nf4", double_quant=True, kernels=kernels, activations="exact")
    expected, x = decode_in_python(layer.weight, 64), torch.randn(8, k)
    assert layer.weight.unpack_canonical()["scales"].dtype == torch.int8
    torch.testing.assert_close(layer.weight.dequantize().cpu(), expected, rtol=1e-6, atol=0)
    assert ((expected - values).norm(dim=1) < 0.12 * values.norm(dim=1)).all()
    for actual, expected_output in zip(layer(x.to(device)).T, expected @ x.T, strict=True):
        assert_near(actual, expected_output, get_tolerance(rounds_activations=False))


def create_random_values(rng):
    values = (torch.randn(rng.randint(1, 40), rng.randint(1, 300)) + rng.choice([0, 0, 3, -3])).double()
    values[:, -1] *= rng.choice([1, 50])
    return (values * 10.0 ** rng.randint(-30, 30)).float()


@pytest.mark.parametrize("seed", range(40))
def test_every_int8_weight_is_within_half_a_step(seed):
    rng = random.Random(seed)
    values, group_size = create_random_values(rng), rng.choice([None, 32, 128])
    errors, width = (
        (quantize_values(values, "int8", group_size).dequantize() - values).abs(),
        group_size or values.shape[1],
    )
    for group, error in zip(values.split(width, 1), errors.split(width, 1), strict=True):
        # A group's scale is rounded up to bfloat16.
        assert (error.amax(1) <= 0.505 * group.abs().amax(1) / 127).all()


def compute_min_max_error(format, group):
    """Returns the squared errors of the min/max grid, with scale and offset rounded outwards to the storage type."""

    def round_up_mantissa(magnitudes, bits):
        step = (magnitudes.abs().log2().floor() - bits + 1).exp2()
        return ((magnitudes / step).ceil() * step).nan_to_num(0)

    levels = torch.tensor(LEVELS[format]).double().nan_to_num(0)
    if format == "int4z":
        low, high = group.amin(1, keepdim=True).clamp(max=0), group.amax(1, keepdim=True).clamp(min=0)
        scale = round_up_mantissa((high - low) / 15, 8)
        return (group[..., None] - (levels + (low / scale).round()[..., None]) * scale[..., None]).square().amin(-1)
    if format == "int4":
        group = group + round_up_mantissa(-group.amin(1, keepdim=True), 8)
    scale = round_up_mantissa(group.abs().amax(1, keepdim=True) / levels.max(), 1 if format == "mxfp4" else 8)
    return (group[..., None] - levels * scale[..., None]).square().amin(-1)


@pytest.mark.parametrize("seed", range(60))
def test_no_group_has_more_weighted_error_than_under_min_max(seed):
    rng = random.Random(seed)
    format, group_size = rng.choice([(name, size) for name, size in FORMATS if name != "int8" and size])
    values = create_random_values(rng)
    spec, importance = WeightSpec.create(format, values.shape, group_size), 100 ** torch.rand(values.shape[1])
    errors = (decode_matrix(spec, quantize_matrix(spec, values, importance)).double() - values).square()
    for group, error, weights in zip(
        *(tensor.split(group_size, -1) for tensor in (values, errors, importance)), strict=True
    ):
        group, weights = group.double(), weights.double()
        float32_noise = 1e-13 * group.square() @ weights
        assert (error @ weights <= 1.001 * compute_min_max_error(format, group) @ weights + float32_noise).all()


def decode_matrix(spec, tensors):
    return PackedWeightSpec(spec, "reference").layout.decode_matrix(spec, tensors, range(spec.row_count), torch.float32)


@pytest.mark.parametrize(
    ("format", "max_error_ratio"),
    [("int4", 0.85), ("int4z", 0.95), ("int4s", 0.85), ("nf4", 0.85), ("fp4", 0.85), ("mxfp4", 0.97), ("fp8", 0.8)],
)
def test_the_search_beats_min_max_on_normal_weights(format, max_error_ratio):
    values, group_size = torch.randn(64, 256), 32 if format == "mxfp4" else 64
    error = (quantize_values(values, format, group_size).dequantize() - values).square().sum()
    assert error < max_error_ratio * compute_min_max_error(format, values.view(-1, group_size).double()).sum()


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
@pytest.mark.parametrize("size", [2.0**-100, 2.0**110])
def test_tiny_and_huge_weights_quantize_to_the_same_relative_values(format, group_size, double_quant, size):
    values = torch.randn(40, 200)
    unscaled, scaled = (
        quantize_values(values * factor, format, group_size, double_quant=double_quant) for factor in (1, size)
    )
    assert torch.equal(scaled.dequantize() / size, unscaled.dequantize())


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
def test_subnormal_weights_have_bounded_error(format, group_size, double_quant):
    values = torch.randn(40, 200) * torch.logspace(-44, -36, 40)[:, None]
    errors = quantize_values(values, format, group_size, double_quant=double_quant).dequantize() - values
    assert (errors.abs().amax(1) <= values.abs().amax(1) + torch.finfo(torch.float32).tiny).all()


@pytest.mark.parametrize("format", ["int4", "nf4", "fp4", "fp8"])
def test_each_expert_uses_its_own_importance(format):
    values, importance = torch.randn(3 * 48, 128), torch.ones(3, 128)
    importance[0, ::32], importance[1, 1::32], importance[2] = 1000, 1000, 0
    stacked_spec, expert_spec = (WeightSpec.create(format, (rows, 128), 64) for rows in (3 * 48, 48))
    experts = decode_matrix(stacked_spec, quantize_matrix(stacked_spec, values, importance)).split(48)
    for actual, rows, columns in zip(experts, values.split(48), [*importance[:2], None], strict=True):
        assert torch.equal(actual, decode_matrix(expert_spec, quantize_matrix(expert_spec, rows, columns)))
        if columns is not None:
            errors = (actual - rows).square().mean(0)
            assert errors[columns > 1].mean() < errors[columns == 1].mean() / 2


def test_outlier_columns_get_a_high_estimated_importance():
    values = torch.randn(512, 128)
    assert estimate_importance([values]).max() < 3
    values[:, 5] /= 8
    values[:, 70] *= torch.randn(512)
    importance = estimate_importance(values.split(100))
    assert importance.topk(2).indices.tolist() == [5, 70] and importance[70] > 4
    errors = (quantize_values(values, "int4").dequantize() - values).square().mean(0)
    assert errors[5] < errors.mean() / 2


@pytest.mark.parametrize("format", FORMATS_BY_NAME.values(), ids=FORMATS_BY_NAME)
def test_rounding_finds_the_nearest_level(format):
    levels = torch.tensor(LEVELS[format.name]).float()
    levels = levels[levels >= format.level_range[0]].unique()  # drops NaN, and int8's -128
    midpoints = (levels[1:] + levels[:-1]) / 2
    near_midpoints = [torch.nextafter(midpoints, torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    ratios = torch.cat(
        [levels, midpoints, *near_midpoints, torch.randn(5000) * levels.max(), torch.tensor([-1e6, 1e6, -0.0])]
    )
    scale, offset = torch.tensor([-2.0]), torch.zeros(1) if format.has_offset else None
    codes = round_to_codes(format, ratios * scale, scale, offset)
    actual_levels = round_to_levels(format, ratios * scale, scale, offset)
    assert torch.equal(dequantize_codes(format, codes, scale, offset), actual_levels * scale)
    assert not set(codes.tolist()) & set(format.nan_codes)
    min_distance = (ratios.double()[:, None] - levels).abs().amin(1)
    tolerance = 2**-22 * ratios.abs() if format.name == "nf4" else 0  # its boundaries are rounded to float32
    assert ((ratios.double() - actual_levels).abs() <= min_distance + tolerance).all()


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
@pytest.mark.parametrize("module", [nn.Linear, nn.Embedding])
def test_zeros_stay_exact(format, group_size, double_quant, module):
    values = torch.randn(300, 256) + 2
    assert not quantize_values(values * 0, format, group_size, module, double_quant).dequantize().any()
    values[7] = 0
    assert not quantize_values(values, format, group_size, module, double_quant).dequantize()[7].any()
    if group_size:
        values[7], values[9, :group_size] = 1, 0
        assert not quantize_values(values, format, group_size, module, double_quant).dequantize()[9, :group_size].any()


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
@pytest.mark.parametrize("module", [nn.Linear, nn.Embedding])
def test_the_largest_float16_weights_stay_finite(format, group_size, double_quant, module):
    values = (torch.randn(300, 128) * 1e5).clamp(-65504, 65504).half()
    assert quantize_values(values, format, group_size, module, double_quant).dequantize().isfinite().all()


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
@pytest.mark.parametrize("kernel_backend", ["cpp", "triton"])
def test_a_layout_only_permutes(format, group_size, double_quant, kernel_backend):
    weight = quantize_values(torch.randn(37, 200), format, group_size, double_quant=double_quant)
    spec, canonical = weight.packing.spec, weight.unpack_canonical()
    layout = PackedWeightSpec(spec, kernel_backend).layout
    packed = layout.pack(spec, canonical)
    assert [tensor.nbytes for tensor in packed.values()] == [tensor.nbytes for tensor in canonical.values()]
    torch.testing.assert_close(layout.unpack(spec, packed), canonical, rtol=0, atol=0)
    assert torch.equal(layout.decode_matrix(spec, packed, range(spec.row_count), torch.float32), weight.dequantize())


@pytest.mark.parametrize("format", FORMATS_BY_NAME.values(), ids=FORMATS_BY_NAME)
def test_generated_source_equals_the_reference_on_tensors(format):
    words = torch.randint(-(2**31), 2**31, (100,), dtype=torch.int32)
    for position in range(format.codes_per_word):
        source = format.dequantize(format.extract_code(SourceExpression("words"), position), "scale", "offset")
        expected = format.dequantize(format.extract_code(words, position), 3, 5)
        assert torch.equal(eval(source, {"words": words, "scale": 3, "offset": 5}), expected)


def test_the_key_uses_the_stored_field_names():
    packed_spec = PackedWeightSpec(WeightSpec("int4", (8, 100), (1, 64), "bfloat16", True, 3), "cpp")
    assert packed_spec.key == (
        '{"spec":{"format_name":"int4","shape":[8,100],"block":[1,64],"scale_type":"bfloat16","balanced":true,'
        '"lead":3,"orders":0},"family":"cpp","kernels":"auto","activations":"auto"}'
    )
    assert PackedWeightSpec.from_key(packed_spec.key) == packed_spec
    with pytest.raises(TypeError, match="leading_padding"):
        WeightSpec.from_stored(json.loads(packed_spec.key)["spec"] | {"leading_padding": 0})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format", "group_size", "double_quant", "bits"),
    [
        ("int8", None, False, 8.125),
        ("fp8", None, False, 8.125),
        ("int4", None, False, 4.5),
        ("int4", 128, False, 4.25),
        ("int4", None, True, 4.375),
        ("nf4", None, False, 4.25),
        ("fp4", 32, True, 4.375),
        ("mxfp4", None, False, 4.25),
    ],
)
def test_stored_size(dtype, format, group_size, double_quant, bits):
    weight = quantize_values(torch.randn(64, 256).to(dtype), format, group_size, double_quant=double_quant)
    assert (weight.dtype, weight.shape, weight.nbytes) == (dtype, (64, 256), 64 * 256 * bits / 8)


def test_the_column_affine_reduces_an_embeddings_error():
    values = torch.randn(512, 64) + 20 * torch.randn(64)
    error, affine_error = (
        quantize_values(values, module=module).dequantize() - values for module in (nn.Linear, nn.Embedding)
    )
    assert affine_error.norm() < error.norm() / 10
