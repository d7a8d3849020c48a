"""Compares each backend's eager GEMM kernel with float64 arithmetic."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qfx
from qfx.formats.reference import pack_words
from qfx.kernels.cpp import gemm, instruction_sets, launch
from qfx.kernels.cpp.layout import copy_to_huge_pages
from qfx.kernels.triton.launch import launch_triton_gemm
from tests import arm_emulation
from tests.helpers import (
    DTYPES,
    FORMAT_NAMES,
    KERNEL_BACKENDS,
    STORAGE_CONFIGS,
    assert_all_fused,
    assert_near,
    get_test_device,
    get_tolerance,
    needs_triton,
)


class KernelVariant:
    """Creates and checks linears for one backend, instruction set and `activations` option."""

    def __init__(self, name):
        self.kernel_backend = "triton" if name == "triton" else "cpp"
        self.activations = "exact" if name == "exact" else "auto"
        is_host = name in ("native", "avx2")
        self.rounds_activations = name == "arm" or (
            is_host and bool(instruction_sets.get_host_instruction_set().integer_dots)
        )
        self.device = get_test_device(self.kernel_backend)

    def create_linear(self, values, format, group_size=None, bias=False, double_quant=False):
        layer = nn.Linear(*values.shape[::-1], bias=bias, dtype=values.dtype)
        layer.weight.copy_(values)
        options = {"group_size": group_size, "kernels": self.kernel_backend, "activations": self.activations}
        return qfx.quantize(layer.to(self.device), format, double_quant=double_quant, **options)

    def assert_correct(self, layer, x):
        x = x.to(self.device)
        bias = None if layer.bias is None else layer.bias.double()
        expected = F.linear(x.double(), layer.weight.float().dequantize().double(), bias)
        actual = layer(x)
        assert actual.shape == expected.shape and actual.dtype == x.dtype
        # The bound is relative to the terms' norm, since the terms of a single output may cancel.
        term_norm = (x.double().square() @ layer.weight.dequantize().double().square().T).sum().sqrt()
        bound = get_tolerance(layer.weight.format, x.dtype, self.rounds_activations)
        assert (actual - expected).norm() <= bound * max(term_norm, expected.norm())


OTHER_INSTRUCTION_SETS = {"avx2": instruction_sets.AVX2, "portable": instruction_sets.PORTABLE}


@pytest.fixture(
    params=[
        *("native", "exact", *OTHER_INSTRUCTION_SETS),
        pytest.param("arm", marks=arm_emulation.needs_arm_tools),
        pytest.param("triton", marks=needs_triton),
    ]
)
def kernels(request, monkeypatch):
    if request.param == "avx2" and instruction_sets.get_host_instruction_set().vector_bytes < 64:
        pytest.skip("AVX2 is this CPU's native instruction set, or is unsupported")
    if instruction_set := OTHER_INSTRUCTION_SETS.get(request.param):
        monkeypatch.setattr(gemm, "get_host_instruction_set", lambda: instruction_set)
    if request.param == "arm":
        monkeypatch.setattr(launch, "_load_gemm_kernel", arm_emulation.create_arm_kernel)
    launch._load_gemm_kernel.cache_clear()
    yield KernelVariant(request.param)
    launch._load_gemm_kernel.cache_clear()


@pytest.mark.parametrize(("format", "group_size", "double_quant"), STORAGE_CONFIGS)
def test_random_shapes(kernels, format, group_size, double_quant):
    rng = random.Random(f"{format}{group_size}")
    shapes = [(1, 1, 1), (2, 7, 33), (3, 16, 100), (17, 1, 288), (65, 40, 128)]
    shapes += [(rng.randint(1, 70), rng.randint(1, 90), rng.randint(1, 400)) for _ in range(3)]
    for m, n, k in shapes:
        values = torch.randn(n, k) * 100.0 ** (torch.arange(k) // 32 % 2)
        layer = kernels.create_linear(values, format, group_size, bias=m % 2 == 0, double_quant=double_quant)
        kernels.assert_correct(layer, torch.randn(m, k))
    assert_all_fused(qfx.explain(layer, torch.randn(1, k, device=kernels.device)))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [*itertools.product(["int8", "int4"], DTYPES), *((format, torch.float32) for format in ("nf4", "mxfp4", "fp8"))],
)
def test_no_row_affects_another(kernels, format, dtype):
    layer = kernels.create_linear(torch.randn(48, 512).to(dtype), format, bias=True)
    x = (torch.randn(4, 3, 512) * torch.logspace(-2, 2, 3)[:, None]).to(kernels.device, dtype)
    kernels.assert_correct(layer, x)
    baseline = layer(x)
    for row in range(4):
        assert_near(layer(x[row]), baseline[row], get_tolerance(dtype=dtype, rounds_activations=False))
    x[1, 1, 5], x[2, 0, 500] = torch.nan, torch.inf
    result, is_finite = layer(x), x.isfinite().all(-1)
    assert torch.equal(result[is_finite], baseline[is_finite])
    assert not result[~is_finite].isfinite().any()


def test_inputs_of_any_rank_and_stride(kernels):
    layer, base = kernels.create_linear(torch.randn(7, 100), "int4", bias=True), torch.randn(6, 200)
    inputs = [base[0, :100], base[:0, :100], torch.randn(2, 0, 100), base[:, ::2], base[1:, 3:103]]
    for x in [*inputs, torch.randn(100, 5).T, base[0, :100].expand(2, 3, 100), torch.randn(2, 1, 2, 3, 100)]:
        kernels.assert_correct(layer, x)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_accumulators_are_never_float16(kernels, format):
    layer = kernels.create_linear(torch.full((16, 256), 0.01).half(), format)
    result = layer(torch.full((1, 256), 8.0, device=kernels.device).half())
    torch.testing.assert_close(result, torch.full_like(result, 20.48), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("format", "low", "high"), [("int8", -127, 127), ("int4", 0, 15)])
def test_extreme_codes_equal_integer_arithmetic(kernels, format, low, high):
    levels = torch.tensor([high, low, high])[:, None].repeat(1, 1024)
    levels[:, ::64], levels[:, 1::64] = low, high  # makes every scale 1
    levels[2, 2::2] = low
    x = torch.tensor([[1], [-1]]).repeat(3, 1024) * 127
    result = kernels.create_linear(levels.float(), format)(x.float().to(kernels.device))
    torch.testing.assert_close(result.double().cpu(), (x @ levels.T).double(), rtol=1e-6, atol=0)


def create_linear_from_codes(kernels, format, codes):
    """Returns a linear whose weight has `codes` and scales of 1."""
    layer = kernels.create_linear(torch.zeros(codes.shape), format)
    packed_spec = layer.weight.packing
    unit_scale = 127 if packed_spec.spec.scale_type == "e8m0" else 1
    canonical = layer.weight.unpack_canonical()
    canonical = {
        "codes": pack_words(packed_spec.spec.format, codes.to(kernels.device)),
        "scales": canonical["scales"].fill_(unit_scale),
    }
    layer.weight.data = layer.weight.create_alias(packed_spec.layout.pack(packed_spec.spec, canonical))
    return layer


@pytest.mark.parametrize("format", ["nf4", "fp4", "mxfp4", "fp8"])
def test_every_code_of_a_codebook_in_every_position(kernels, format):
    description = qfx.formats.FORMATS[format]
    valid_codes = torch.tensor([code for code in range(2**description.bits) if code not in description.nan_codes])
    codes = valid_codes[(torch.arange(256)[:, None] + torch.arange(64)) % len(valid_codes)]
    layer, expected = create_linear_from_codes(kernels, format, codes), torch.tensor(description.codebook)[codes].T
    # The integer dot products hold NF4's levels in 8 bits, and fp8's to the nearest 1/32.
    tolerance = {"nf4": 0.004, "fp8": 1 / 64}.get(format, 0) * kernels.rounds_activations
    identity = torch.eye(64, device=kernels.device)
    for actual in (layer(identity), torch.stack([layer(row) for row in identity])):
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-6, atol=tolerance)
        assert not actual.cpu()[expected == 0].any()


@pytest.mark.parametrize("format", ["nf4", "fp4", "mxfp4", "fp8"])
def test_extreme_levels_of_a_codebook_do_not_overflow(kernels, format):
    description = qfx.formats.FORMATS[format]
    extreme_codes = torch.tensor([description.codebook.index(level) for level in description.level_range])
    layer = create_linear_from_codes(kernels, format, extreme_codes.repeat(8)[:, None].expand(16, 1024))
    x = torch.tensor([[1.0], [-1.0]], device=kernels.device).repeat(5, 1024)
    # NF4's largest level is 124 / 124.125 in the integer dot products.
    tolerance = (
        1.1e-3
        if format == "nf4" and kernels.rounds_activations
        else get_tolerance("fp8", rounds_activations=format == "fp8")
    )
    torch.testing.assert_close(layer(x), x @ layer.weight.dequantize().T, rtol=tolerance, atol=0)


@pytest.mark.parametrize(("format", "double_quant"), [("int4", False), ("int4", True), ("mxfp4", False)])
@pytest.mark.parametrize("m", [1, 7])
def test_an_outlier_activation_does_not_reduce_the_precision_of_its_block(kernels, format, double_quant, m):
    values, x = torch.randn(40, 500), torch.randn(m, 500)
    outliers = torch.randint(500, (m, 2))
    layer, small = kernels.create_linear(values, format, double_quant=double_quant), x.scatter(1, outliers, 0)
    x = small.scatter(1, outliers, 100).to(kernels.device)
    weight = layer.weight.dequantize()
    assert (layer(x) - x @ weight.T).norm() <= get_tolerance(format) * (small @ weight.cpu().T).norm()


def test_nothing_is_written_past_the_end(kernels):
    weight = kernels.create_linear(torch.randn(7, 33), "int4").weight
    x, memory = torch.randn(3, 33, device=kernels.device), torch.full((3 * 5 + 64,), 9.0, device=kernels.device)
    launch_gemm = launch_triton_gemm if kernels.kernel_backend == "triton" else launch.launch_cpp_gemm
    launch_gemm(x, weight.inner_tensors, weight.packing, range(1, 6), memory[:15].view(3, 5))
    assert (memory[15:] == 9).all()
    assert_near(memory[:15].view(3, 5), x @ weight.dequantize()[1:6].T, 3 * get_tolerance("int4"))


@pytest.mark.parametrize("format", FORMAT_NAMES)
def test_tiny_and_huge_activations(kernels, format):
    layer = kernels.create_linear(torch.randn(32, 128), format)
    for size in (1e-30, 1e30, 0):
        kernels.assert_correct(layer, torch.randn(3, 128) * size)


@pytest.mark.parametrize("format", ["int8", "int4", "nf4", "fp8"])
def test_the_thread_count_does_not_change_the_result(format):
    kernels, thread_count = KernelVariant("native"), torch.get_num_threads()
    layer, x = kernels.create_linear(torch.randn(100, 9000), format), torch.randn(131, 9000)
    kernels.assert_correct(layer, x)
    expected = layer(x)
    try:
        for count in (1, 7):
            torch.set_num_threads(count)
            assert torch.equal(layer(x), expected)
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_every_row_count_with_random_thread_counts(format):
    kernels, thread_count, rng = KernelVariant("native"), torch.get_num_threads(), random.Random(format)
    layer, x = kernels.create_linear(torch.randn(1100, 700), format), torch.randn(300, 700)
    x[:, 5] *= 50  # every row has a residual
    kernels.assert_correct(layer, x)
    expected = layer(x)
    try:
        for m in [*range(1, 34), *(rng.randint(34, 300) for _ in range(6))]:
            torch.set_num_threads(rng.choice([1, 2, 3, 7, 64]))
            assert_near(layer(x[:m]), expected[:m], get_tolerance(rounds_activations=False))
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.skipif(instruction_sets.get_host_instruction_set().vector_bytes < 64, reason="needs AVX-512 VNNI")
@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize(
    "instruction_set", [instruction_sets.AVX512_VNNI, instruction_sets.AVX512_VNNI_ZEN], ids=lambda value: value.name
)
def test_the_largest_products_with_and_without_winograd(format, instruction_set, monkeypatch):
    monkeypatch.setattr(gemm, "get_host_instruction_set", lambda: instruction_set)
    monkeypatch.setattr(launch, "_load_gemm_kernel", launch._load_gemm_kernel.__wrapped__)
    kernels = KernelVariant("native")
    layer = kernels.create_linear(torch.randn(80, 256).sign(), format)
    for m in (1, 8, 30):
        kernels.assert_correct(layer, torch.randn(m, 256).sign())
        kernels.assert_correct(layer, torch.randn(m, 256).sign() * (torch.rand(m, 256) < 0.05))


def test_concurrent_calls_share_no_scratch():
    kernels = KernelVariant("native")
    cases = [
        (kernels.create_linear(torch.randn(200, 64 * size), "int4"), torch.randn(size**2, 64 * size))
        for size in (1, 3, 9)
    ]
    expected = [layer(x) for layer, x in cases] * 20
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda case: case[0](case[1]), cases * 20), expected))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_input_is_read_exactly(dtype):
    layer = KernelVariant("exact").create_linear(torch.full((1, 1), 127.0), "int8")
    x, weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None], layer.weight
    layer.weight.data = weight.create_alias(
        {**weight.packing.map_tensors_by_name(weight.inner_tensors), "scales": weight.scales / 128}
    )
    out = torch.empty_like(x)
    launch.launch_cpp_gemm(x, layer.weight.inner_tensors, weight.packing, range(1), out)
    torch.testing.assert_close(out, (x.float() * 127 / 128).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_huge_page_copies_keep_their_values_when_adjacent_ones_are_freed():
    rng = random.Random(0)
    sources = [torch.randn(rng.choice([0, 1, 17, 1025, 70_000]), 3).T for _ in range(60)] + [torch.randn(5 << 20)]
    copies = {index: copy_to_huge_pages(source) for index, source in enumerate(sources)}
    for index in rng.sample(range(60), 30):
        del copies[index]
    for index, copy in copies.items():
        assert torch.equal(copy, sources[index]) and copy.is_contiguous() and copy._base is None
        assert copy.untyped_storage().nbytes() == copy.nbytes and copy.data_ptr() % 64 == 0


@pytest.mark.parametrize("kernels", KERNEL_BACKENDS)
def test_rows_past_2_to_the_31_elements(kernels):
    device, rows = get_test_device(kernels), (1 << 19) + 64
    small = qfx.quantize(nn.Linear(4096, 32, device=device), kernels=kernels).weight
    packed_spec = replace(small.packing, spec=replace(small.packing.spec, shape=(rows, 4096)))
    # Pages that are never written use no physical memory.
    tensors = {
        name: torch.empty_like(tensor, device=device)
        for name, tensor in packed_spec.create_empty_tensors(torch.device("meta")).items()
    }
    tensors["codes"] = tensors["codes"].view(-1, *small.codes.shape[1:])
    tensors["scales"] = packed_spec.layout.pack_tensor(packed_spec.spec, "scales", tensors["scales"])
    for name, tensor in tensors.items():
        tail = getattr(small, name).flatten()
        tensor.view(-1)[-len(tail) :] = tail
    weight = qfx.QuantizedTensor.from_inner_tensors(tensors, packed_spec, torch.float32, (rows, 4096), (4096, 1))
    x, ids = torch.randn(2, 4096, device=device), torch.tensor([rows // 32 - 1], device=device)
    expected = x @ small.dequantize().T
    assert_near(x @ weight[-32:].T, expected, get_tolerance())
    assert_near((x @ weight.view(-1, 32, 4096)[ids].mT)[0], expected, get_tolerance())
    assert torch.equal(weight[torch.tensor([rows - 1], device=device)][0], small.dequantize()[-1])
