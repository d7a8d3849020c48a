"""The vector operations of each instruction set, as C++ fragments.

All other generated C++ uses GCC's and Clang's vector extensions. `Floats` is one register of float, `Int32s` one of
int32, and `Codes` one of `DotProduct.lane_type`. A *tile* is 16 consecutive weight rows (see `CppLayout`).
"""

import os
from dataclasses import dataclass, replace

import torch

UNROLL = '_Pragma("GCC unroll 16")'


@dataclass(frozen=True)
class MicrokernelShapes:
    """The largest microkernels whose sums fit in registers, in rows of x and tiles of the weight."""

    small_m_rows: int
    small_m_tiles: int
    large_m_rows: int
    large_m_tiles: int

    @property
    def gemv_rows(self) -> int:
        """Up to this M, the GEMM is memory-bound, and is fastest reading one tile at a time as a single stream."""
        return max(1, self.small_m_rows // 2 - 1)


@dataclass(frozen=True)
class DotProduct:
    """An instruction sequence that multiplies levels by activations. The `str` fields are C++."""

    lane_bits: int  # the width of a level and of an activation in `accumulate`
    activation_type: str
    lane_type: str  # the type of a level
    sum_type: str  # the type of a vector of running sums
    accumulate: str  # a statement that adds the products of the vectors `levels` and `x` to `sum`
    to_floats: str  # converts `sum` to `Floats`
    max_block_size: int  # the number of columns that may share an activation scale and a running sum
    narrow_expression: str = ""  # converts `v[i]` and later vectors to activations, each word's even columns first
    narrow_vector_count: int = 1  # the number of vectors that `narrow_expression` reads
    code_bits: int = 0  # the `Format.bits` that an integer dot product supports
    max_level: int = 0  # in magnitude
    shapes: MicrokernelShapes | None = None  # overrides the instruction set's
    is_unsigned: bool = False  # if so, a bias makes negative levels positive

    @property
    def is_integer(self) -> bool:
        return bool(self.narrow_expression)


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bytes: int
    register_count: int
    shapes: MicrokernelShapes
    multiply_add: str
    round_to_int: str = "{}"  # converts the `Floats` named `x`
    supports_winograd: bool = False  # integer additions issue in parallel with multiplications at full rate
    uses_non_temporal_prefetch: bool = False
    header: str = ""
    force_register: str = ""  # a statement that forces `v` into a register
    widen_bytes: str = "Int32s{data[0], data[1], data[2], data[3]}"  # from int8
    widen_halves: str = "__builtin_convertvector(load_as<Uint16s>(data), Int32s)"  # from uint16
    # Bodies of `decode_levels(codes, packed, position)`, where `codes` are the fields of `packed` at `position`. The
    # first two index a 16-entry `codebook`, and the third is a `str.format` template for 8-bit floats.
    look_up_floats: str = "return Floats{" + ", ".join(f"codebook[codes[{lane}]]" for lane in range(4)) + "};"
    look_up_bytes: str = ""
    decode_minifloat: str = ""
    integer_dots: tuple[DotProduct, ...] = ()  # the fastest first


FLOAT_DOT = DotProduct(
    lane_bits=32,
    activation_type="float",
    lane_type="int32_t",
    sum_type="Vector<float>",
    accumulate="sum = multiply_add(levels, x, sum);",
    to_floats="sum",
    max_block_size=128,
)

# For every CPU without an entry below. It keeps activations in float32.
PORTABLE = InstructionSet(
    "portable", vector_bytes=16, register_count=16, shapes=MicrokernelShapes(2, 1, 2, 1), multiply_add="a * b + c"
)

# Inline assembly, because with the intrinsic GCC 12 keeps two copies of a loop-carried sum, and spills.
_VNNI_ACCUMULATE = 'asm volatile("{} %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(x));'
_EVEN_INT8_FIRST = "_mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15)"
_EVEN_INT16_FIRST = "_mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15))"

# Eight steps of two products of 16 * 127 fit in an int16. With biased levels, only intermediate sums can wrap.
_AVX2_INT8 = DotProduct(
    code_bits=4,
    max_level=16,
    is_unsigned=True,
    lane_bits=8,
    activation_type="int8_t",
    lane_type="uint8_t",
    sum_type="Vector<uint16_t>",
    accumulate="sum += (Sums)_mm256_maddubs_epi16((__m256i)levels, (__m256i)x);",
    to_floats="_mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)))",
    max_block_size=32,
    narrow_expression=f"""_mm256_shuffle_epi8(
        _mm256_permutevar8x32_epi32(
            _mm256_packs_epi16(_mm256_packs_epi32((__m256i)v[i], (__m256i)v[i + 1]),
                               _mm256_packs_epi32((__m256i)v[i + 2], (__m256i)v[i + 3])),
            _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)),
        _mm256_broadcastsi128_si256({_EVEN_INT8_FIRST}))""",
    narrow_vector_count=4,
)
# A bias would make levels this large saturate `maddubs`, so their signs are moved to the activations.
_AVX2_FULL_RANGE_INT8 = replace(
    _AVX2_INT8,
    max_level=127,
    is_unsigned=False,
    sum_type="Vector<int32_t>",
    accumulate="sum += (Sums)_mm256_madd_epi16(_mm256_set1_epi16(1), _mm256_maddubs_epi16("
    "_mm256_abs_epi8((__m256i)levels), _mm256_sign_epi8((__m256i)x, (__m256i)levels)));",
    to_floats="_mm256_cvtepi32_ps((__m256i)sum)",
)
_AVX2_INT16 = DotProduct(
    code_bits=8,
    max_level=2**14,
    lane_bits=16,
    activation_type="int16_t",
    lane_type="int16_t",
    sum_type="Vector<int32_t>",
    accumulate="sum += (Sums)_mm256_madd_epi16((__m256i)levels, (__m256i)x);",
    to_floats="_mm256_cvtepi32_ps((__m256i)sum)",
    max_block_size=128,
    narrow_expression=f"""_mm256_shuffle_epi8(
        _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)v[i], (__m256i)v[i + 1]), 0xd8),
        {_EVEN_INT16_FIRST})""",
    narrow_vector_count=2,
)

AVX2 = InstructionSet(
    "avx2",
    vector_bytes=32,
    register_count=16,
    shapes=MicrokernelShapes(4, 1, 4, 1),
    round_to_int="_mm256_cvtps_epi32(x)",
    widen_halves="(Int32s)_mm256_cvtepu16_epi32(load_as<__m128i>(data))",
    multiply_add="_mm256_fmadd_ps(a, b, c)",
    header="#include <immintrin.h>",
    force_register='asm("" : "+x"(v));',
    widen_bytes="(Int32s)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)data))",
    look_up_floats="""return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load_as<Floats>(codebook), (__m256i)codes),
      _mm256_permutevar8x32_ps(load_as<Floats>(codebook + 8), (__m256i)codes), (Floats)(codes << 28));""",
    look_up_bytes="return (Codes)_mm256_shuffle_epi8((__m256i)codebook, (__m256i)codes);",
    # Fields are extracted from whole bytes, so both positions share that work. The high byte of 2^e is the low byte
    # of 2^(e - 8), and a negative shuffle index gives zero.
    decode_minifloat="""const auto broadcast = [](__m128i bytes) {{ return _mm256_broadcastsi128_si256(bytes); }};
  const __m256i magnitudes =
      _mm256_shuffle_epi8(broadcast(_mm_setr_epi8({significand_bytes})), (__m256i)(packed & 0x7f7f));
  const Codes significands = (Codes)_mm256_sign_epi8(magnitudes, (__m256i)packed);
  const Codes repeat = (Codes)broadcast(_mm_setr_epi8(0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 12, 12, 14, 14));
  const Codes index = (Codes)_mm256_shuffle_epi8(
      (__m256i)(packed >> {mantissa_bits} & 0xf0f), (__m256i)(position ? repeat + 0x101 : repeat));
  return (Codes)_mm256_mulhrs_epi16((__m256i)(position ? significands & -256 : significands << 8),
      _mm256_shuffle_epi8(broadcast(_mm_setr_epi8({power_bytes})), (__m256i)(index - 0x800)));""",
    integer_dots=(_AVX2_INT8, _AVX2_FULL_RANGE_INT8, _AVX2_INT16),
)


def _generate_avx512_narrow(codes_per_word: int) -> str:
    """Returns C++ that narrows two vectors to int16. `packs` interleaves them, so a permutation follows."""
    columns = sorted(range(32), key=lambda column: (column // codes_per_word, column % 2))  # even columns first
    order = ", ".join(str(column % 16 // 4 * 8 + column // 16 * 4 + column % 4) for column in columns)
    packed = "_mm512_packs_epi32((__m512i)v[i], (__m512i)v[i + 1])"
    return f"_mm512_permutexvar_epi16(((__m512i)Vector<int16_t>{{{order}}}), {packed})"


AVX512_VNNI = InstructionSet(
    "avx512_vnni",
    vector_bytes=64,
    register_count=32,
    shapes=MicrokernelShapes(8, 2, 4, 4),
    round_to_int="_mm512_cvtps_epi32(x)",
    widen_halves="(Int32s)_mm512_cvtepu16_epi32(load_as<__m256i>(data))",
    multiply_add="_mm512_fmadd_ps(a, b, c)",
    header="#include <immintrin.h>",
    force_register='asm("" : "+v"(v));',
    widen_bytes="(Int32s)_mm512_cvtepi8_epi32(load_as<__m128i>(data))",
    look_up_floats="return _mm512_permutexvar_ps((__m512i)codes, load_as<Floats>(codebook));",
    look_up_bytes="return (Codes)_mm512_shuffle_epi8((__m512i)codebook, (__m512i)codes);",
    decode_minifloat="""constexpr Codes significands = {{{significands}}}, powers = {{{powers}}};
  return (Codes)_mm512_mulhrs_epi16(_mm512_permutexvar_epi16((__m512i)codes, (__m512i)significands),
      _mm512_permutexvar_epi16((__m512i)(codes >> {mantissa_bits}), (__m512i)powers));""",
    integer_dots=(
        replace(
            _AVX2_INT8,
            max_level=127,
            sum_type="Vector<int32_t>",
            shapes=MicrokernelShapes(8, 2, 3, 4),  # each integer sum also needs a float register
            accumulate=_VNNI_ACCUMULATE.format("vpdpbusd"),
            to_floats="_mm512_cvtepi32_ps((__m512i)sum)",
            narrow_expression=f"_mm512_cvtsepi16_epi8({_generate_avx512_narrow(8)})",
            narrow_vector_count=2,
        ),
        replace(
            _AVX2_INT16,
            accumulate=_VNNI_ACCUMULATE.format("vpdpwssd"),
            to_floats="_mm512_cvtepi32_ps((__m512i)sum)",
            narrow_expression=_generate_avx512_narrow(4),
            narrow_vector_count=2,
        ),
    ),
)
# On AMD, non-temporal prefetches cost the weights no speed, and keep the Python interpreter's data in cache.
AVX512_VNNI_ZEN = replace(AVX512_VNNI, name="avx512_vnni_zen", supports_winograd=True, uses_non_temporal_prefetch=True)

# Inductor's flags may lack dotprod, as on Graviton 3: `-march=armv8-a+sve+bf16`. The GNU assembler then rejects `sdot`,
# and a target pragma would stop GCC from inlining libstdc++. So for GCC, the instruction is encoded from its operands.
_NEON_HEADER = rf"""#include <arm_neon.h>
#ifdef __clang__
#define QFX_SDOT ".arch_extension dotprod\nsdot %0.4s, %1.16b, %2.16b"
#else
asm(".irp index, {",".join(map(str, range(32)))}\n.set .Lqfx_v\\index, \\index\n.endr");
#define QFX_SDOT ".inst 0x4e809400 | .Lqfx_%0 | (.Lqfx_%1 << 5) | (.Lqfx_%2 << 16)"
#endif"""
_NEON_SHUFFLE = "vqtbl1q_u8((uint8x16_t){}, uint8x16_t{{{}}})"
_NEON_LOW_HALVES = "vuzp1q_s16((int16x8_t)v[i + {}], (int16x8_t)v[i + {}])"

# Tested by cross-compiling and running under QEMU (tests/arm_emulation.py). Its speed has not been measured.
NEON_DOT = InstructionSet(
    "neon_dot",
    vector_bytes=16,
    register_count=32,
    shapes=MicrokernelShapes(4, 1, 4, 1),
    multiply_add="vfmaq_f32(c, a, b)",
    round_to_int="vcvtnq_s32_f32(x)",
    header=_NEON_HEADER,
    widen_bytes="vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load_as<int32_t>(data)))))",
    widen_halves="(Int32s)vmovl_u16(load_as<uint16x4_t>(data))",
    look_up_bytes="return vqtbl1q_u8(codebook, codes);",
    decode_minifloat="""alignas(64) static constexpr int16_t powers[] = {{{powers}}};
  const Codes index = (codes >> {mantissa_bits}) * 0x202 + 0x100;
  const Codes significand = (codes << (14 - {mantissa_bits}) & 0x3fff) | 0x4000;
  return vqrdmulhq_s16(significand, (int16x8_t)vqtbl4q_u8(load_as<uint8x16x4_t>(powers), (uint8x16_t)index));""",
    integer_dots=(
        DotProduct(
            code_bits=4,
            max_level=127,
            lane_bits=8,
            activation_type="int8_t",
            lane_type="uint8_t",
            sum_type="Vector<int32_t>",
            accumulate='asm(QFX_SDOT : "+w"(sum) : "w"(levels), "w"(x));',
            to_floats="vcvtq_f32_s32(sum)",
            max_block_size=32,
            narrow_expression=_NEON_SHUFFLE.format(
                f"vuzp1q_s8((int8x16_t){_NEON_LOW_HALVES.format(0, 1)}, (int8x16_t){_NEON_LOW_HALVES.format(2, 3)})",
                "0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15",
            ),
            narrow_vector_count=4,
        ),
        DotProduct(
            code_bits=8,
            max_level=2**14,
            lane_bits=16,
            activation_type="int16_t",
            lane_type="int16_t",
            sum_type="int32x4x2_t",  # an output's two products have separate sums until the block ends
            shapes=MicrokernelShapes(2, 1, 2, 1),
            accumulate="sum = {{vmlal_s16(sum.val[0], vget_low_s16(levels), vget_low_s16(x)),"
            " vmlal_high_s16(sum.val[1], levels, x)}};",
            to_floats="vcvtq_f32_s32(vpaddq_s32(sum.val[0], sum.val[1]))",
            max_block_size=128,
            narrow_expression=_NEON_SHUFFLE.format(
                _NEON_LOW_HALVES.format(0, 1), "0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15"
            ),
            narrow_vector_count=2,
        ),
    ),
)


def get_host_instruction_set() -> InstructionSet:
    """Returns the set that matches ATen's, so `ATEN_CPU_CAPABILITY=default` selects the portable kernels."""
    capability, has_feature = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities().get
    if capability == "AVX512" and has_feature("avx512_vnni"):
        return AVX512_VNNI_ZEN if has_feature("sse4a") else AVX512_VNNI  # only AMD has SSE4a
    if capability in ("AVX2", "AVX512"):
        return AVX2
    # On Arm, ATen reports NEON as "default", so only the environment variable distinguishes it from portable.
    return NEON_DOT if has_feature("dot") and os.environ.get("ATEN_CPU_CAPABILITY") != "default" else PORTABLE
