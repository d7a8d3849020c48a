"""The attention kernel for one query, and the pass that fuses RoPE and the cache write into it."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import qfx
from qfx.ops.attention import DECODE_ATTENTION
from tests.gpu.common import DEVICE, enable_triton_backend, get_triton_tolerance
from tests.helpers import DTYPES, assert_near, create_reference, needs_triton, run_python
from tools.gpu_emulation.launches import parse_launches

pytestmark = needs_triton


def attend_in_float64(query, keys, values, mask, scale):
    keys, values = (repeat_kv(cache, query.shape[1] // keys.shape[1]).double() for cache in (keys, values))
    scores = (query.double() @ keys.mT * scale).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ values


@pytest.mark.parametrize("seed", range(9))
def test_seeded_shapes_equal_the_reference(seed):
    enable_triton_backend()
    rng, dtype = random.Random(seed), DTYPES[seed % 3]
    batch_size, kv_heads, group_size = rng.randint(1, 3), rng.randint(1, 2), rng.choice([1, 3, 4, 20])
    head_dim, capacity = rng.choice([8, 64, 80, 256]), rng.randint(1, 200)
    position = torch.tensor([rng.randrange(capacity)], device=DEVICE)

    def create_normal(*shape):
        return torch.randn(batch_size, *shape, head_dim, device=DEVICE).to(dtype)

    query, new_key, new_value = create_normal(kv_heads * (group_size + 2), 1).split(
        [kv_heads * group_size, kv_heads, kv_heads], 1
    )
    keys, values, angles = create_normal(kv_heads, capacity), create_normal(kv_heads, capacity), create_normal(1)
    mask = torch.rand(batch_size, 1, 1, capacity, device=DEVICE) < 0.6
    mask[1:2] = False
    rope = (angles.cos()[:, None], angles.sin()[:, None]) if seed < 6 else (None, None)
    rotated = apply_rotary_pos_emb(query, new_key, angles.cos(), angles.sin()) if seed < 6 else (query, new_key)
    expected_cache = keys.index_copy(2, position, rotated[1]), values.index_copy(2, position, new_value)
    expected = attend_in_float64(rotated[0], *expected_cache, mask, 0.1)
    for cache in (keys, values):  # the kernel must not read what the mask hides
        cache.masked_fill_(~mask.mT, torch.nan)
    actual = DECODE_ATTENTION(0.1, query, keys, values, mask, new_key, new_value, position, *rope)
    bound = 2 * get_triton_tolerance(dtype)
    assert_near(actual, expected.to(dtype), bound)
    is_defined = mask.index_fill(3, position, True).mT
    for cache, expected in zip((keys, values), expected_cache, strict=True):
        assert torch.equal(cache.isnan(), ~is_defined.expand_as(cache))
        assert_near(cache.nan_to_num(), expected * is_defined, bound)


class Attention(nn.Module):
    """Four query heads over two KV heads of size 16."""

    def __init__(self, rotate=apply_rotary_pos_emb, read_cache=None):
        super().__init__()
        self.rotate, self.read_cache = rotate, read_cache
        self.projections = nn.ModuleList(nn.Linear(64, n, bias=False) for n in (64, 32, 32))

    def forward(self, x, cos, sin, keys, values, position, mask):
        query, key, value = (linear(x).view(len(x), 1, -1, 16).transpose(1, 2) for linear in self.projections)
        query, key = self.rotate(query, key, cos, sin)
        before = keys.sum() if self.read_cache == "before" else 0
        keys.index_copy_(2, position, key)
        values.index_copy_(2, position, value)
        between = keys.sum() if self.read_cache == "between" else 0
        output = F.scaled_dot_product_attention(query, repeat_kv(keys, 2), repeat_kv(values, 2), mask)
        return output + before + between + keys.sum() * 0.1 if self.read_cache else output


def run_and_list_launches(model, batch_size):
    """Compares three steps' outputs and caches with the reference, and returns the graph's launches."""
    qfx.quantize_compile(model.to(DEVICE), kernels="triton")
    reference, caches = create_reference(model), [torch.randn(batch_size, 2, 70, 16, device=DEVICE) for _ in range(2)]
    expected_caches = [cache.clone() for cache in caches]
    for index in (0, 30, 69):
        x, cos, sin = (torch.randn(batch_size, 1, width, device=DEVICE) for width in (64, 16, 16))
        position = torch.tensor([index], device=DEVICE)
        mask = (torch.arange(70, device=DEVICE) <= position).expand(batch_size, 1, 1, 70).contiguous()
        actual = model(x, cos, sin, *caches, position, mask)
        assert_near(actual, reference(x, cos, sin, *expected_caches, position, mask), 1e-4)
        assert_near(torch.stack(caches), torch.stack(expected_caches), 1e-4)
    (graph,) = qfx.explain(model, x, cos, sin, *caches, position, mask).graphs
    return parse_launches(graph.code)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_rope_and_the_cache_write_are_fused_into_attention(batch_size):
    linear, attention = run_and_list_launches(Attention(), batch_size)
    assert linear.startswith("triton_tem_") and attention == "torch.ops.qfx.decode_attention.default"


def rotate_with_swapped_signs(query, key, cos, sin):
    return [x * cos[:, None] + torch.cat((x[..., 8:], -x[..., :8]), -1) * sin[:, None] for x in (query, key)]


def rotate_only_the_query(query, key, cos, sin):
    return apply_rotary_pos_emb(query, key, cos, sin)[0], key


@pytest.mark.parametrize("rotate", [rotate_with_swapped_signs, rotate_only_the_query])
def test_other_rotations_are_not_fused(rotate):
    assert run_and_list_launches(Attention(rotate), 1)[-1] == "torch.ops.qfx.decode_attention.default"


@pytest.mark.parametrize(("read_point", "op"), [("before", "decode_attention"), ("between", "masked_attention")])
def test_other_cache_readers_see_the_correct_values(read_point, op):
    assert f"torch.ops.qfx.{op}.default" in run_and_list_launches(Attention(read_cache=read_point), 2)


def test_the_kernels_compile_without_spills():
    run_python("""
        import re, torch, triton
        from triton.backends.compiler import GPUTarget
        from qfx.kernels.triton import attention
        from qfx.kernels.triton.runtime import GPUS
        from tools.gpu_emulation.machine_code import disassemble_cubin

        for head_dim in (64, 128, 256):
            problem = attention.AttentionProblem(32, 8, head_dim, 0.1, torch.bfloat16, GPUS["sm_90"], True, True)
            for kernel in attention._build_kernels(problem):
                types = {"MASK": "*i1", "POSITION": "*i64", "PARTIALS": "*fp32"}
                types |= {"CAPACITY": "i32", "SPLIT_COUNT": "i32"}
                signature = {name: "i32" if "STRIDE" in name else types.get(name, "*bf16") for name in kernel.arg_names}
                aligned = [param.num for param in kernel.params if not param.do_not_specialize]
                attributes = {(index,): [["tt.divisibility", 16]] for index in aligned}
                source = triton.compiler.ASTSource(kernel, signature, {}, attributes)
                binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=attention._COMPILE_OPTIONS)
                assert re.findall(r"STACK:(\\d+)", disassemble_cubin(binary.asm["cubin"])) == ["0"], head_dim
    """)
