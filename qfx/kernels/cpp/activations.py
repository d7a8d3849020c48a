"""Generates the C++ that converts rows of x to `ActivationBlock`s.

For an integer dot product, each block is quantized with its own scale: to 8 bits for 4-bit formats, and to 16 bits for
8-bit formats. Most of the 8-bit error comes from the few blocks that contain an outlier, so the rounding error of those
is quantized again, as a `ResidualBlock`, and is multiplied too.
"""

from .decoding import LevelDecoder
from .instruction_sets import UNROLL

_FOR_EACH_VECTOR = f"{UNROLL} for (int i = 0; i < BLOCK_K / LANES; i++)"
_FOR_EACH_BLOCK = '_Pragma("GCC unroll 1") for (int b = 0; b < count; b++)'  # unrolling only slows the build


def generate_activation_source(decoder: LevelDecoder, block_size: int, lane_count: int) -> str:
    even_lanes, odd_lanes = (", ".join(map(str, range(first, 2 * lane_count, 2))) for first in (0, 1))
    lane_masks = ", ".join(str(1 << lane) for lane in range(lane_count))
    compute_correction, compute_initial_sums = _generate_corrections(decoder)
    return f"""
// A block gets a residual if its squared scale exceeds this multiple of the row's mean squared scale.
constexpr int OUTLIER_RATIO = 4;
constexpr bool HAS_RESIDUALS = sizeof(Activation) == 1;

// `prefix_sum` is the sum of x from the start of the block's subgroup to the end of the block, and multiplies the
// weight's offset. `initial_sum` initializes the block's integer dot products.
struct ActivationBlock {{ Activation values[BLOCK_K]; float scale, prefix_sum; int32_t initial_sum; }};
struct ResidualBlock : ActivationBlock {{ int32_t row, block_index, group_index; }};
struct Activations {{ ActivationBlock* blocks; ResidualBlock *residuals, *residuals_end; }};

// Lane i of the result is the reduction of `v[i]`. One shuffle tree for all vectors is far cheaper than one per vector.
template <int COUNT = LANES, class V, class Op> QFX_INLINE V reduce_vectors(const V* v, Op op) {{
  if constexpr (COUNT == 1) return *v;
  else {{
    const V low = reduce_vectors<COUNT / 2>(v, op), high = reduce_vectors<COUNT / 2>(v + COUNT / 2, op);
    return op(QFX_SHUFFLE(low, high, {even_lanes}), QFX_SHUFFLE(low, high, {odd_lanes}));
  }}
}}
// Every lane of the result is the reduction of `v`.
template <class V, class Op> QFX_INLINE V reduce_lanes(V v, Op op) {{
  {UNROLL} for (int width = 1; width < LANES; width *= 2)
    v = op(QFX_SHUFFLE(v, v, {even_lanes}), QFX_SHUFFLE(v, v, {odd_lanes}));
  return v;
}}
constexpr auto maximum = [](auto a, auto b) {{ return a > b ? a : b; }};
constexpr auto add = [](auto a, auto b) {{ return a + b; }};

QFX_INLINE Floats invert_scales(Floats scales) {{ return scales > 1e-37f ? 1.f / scales : Floats{{}}; }}

QFX_INLINE Floats widen_input(InputType type, const void* data) {{
  const Int32s bits = widen_halves(data);
  if (type == BFLOAT16) return (Floats)(bits << 16);
  const Int32s magnitude = bits & 0x7fff, normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const Int32s subnormal = (Int32s)(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return (Floats)((magnitude < 0x400 ? subnormal : normal) | (bits ^ magnitude) << 16);
}}

// Returns row `m` of x as floats, zero-padded to `padded_k`. Copies it to `buffer` unless it is already in that form.
inline const float* load_row(const GemmProblem& problem, int64_t m, float* buffer) {{
  if (problem.x_type == FLOAT32) {{
    const float* row = static_cast<const float*>(problem.x) + m * problem.x_stride;
    if (problem.k == problem.padded_k) return row;
    std::memcpy(buffer, row, problem.k * sizeof(float));
  }} else {{
    const uint16_t* row = static_cast<const uint16_t*>(problem.x) + m * problem.x_stride;
    int64_t i = 0;
    for (; i + LANES <= problem.k; i += LANES) store(buffer + i, widen_input(problem.x_type, row + i));
    if (i < problem.k) {{
      uint16_t tail[LANES] = {{}};
      std::memcpy(tail, row + i, (problem.k - i) * sizeof(uint16_t));
      store(buffer + i, widen_input(problem.x_type, tail));
    }}
  }}
  std::memset(buffer + problem.k, 0, (problem.padded_k - problem.k) * sizeof(float));
  return buffer;
}}

// Converts `count` <= LANES consecutive blocks of `input`, and returns their scales.
template <class Block> QFX_INLINE Floats convert_blocks(const float* input, int count, Block* blocks) {{
  const auto load = [=](int b, int i) {{ return load_as<Floats>(input + b * BLOCK_K + i * LANES); }};
  [[maybe_unused]] {"Int32s" if decoder.dot.is_integer else "Floats"} lane_sums[LANES] = {{}};
  [[maybe_unused]] Int32s corrections[LANES] = {{}};{_generate_scales(decoder, block_size)}
  {_FOR_EACH_BLOCK} {{
    ActivationBlock& block = blocks[b];{_generate_conversion(decoder)}
    if constexpr (HAS_OFFSETS) {{  // summing the quantized values makes the offset cancel as it does for exact ones
      auto sum = v[0];
      {UNROLL} for (int i = 1; i < BLOCK_K / LANES; i++) sum += v[i];
      lane_sums[b] = sum;
    }}{compute_correction}
  }}
  Floats sums = {{}};
  if constexpr (HAS_OFFSETS) sums = __builtin_convertvector(reduce_vectors(lane_sums, add), Floats) * scales;
  {compute_initial_sums}
  {_FOR_EACH_BLOCK} {{
    ActivationBlock& block = blocks[b];
    block.scale = scales[b] * INVERSE_LEVEL_MULTIPLIER;
    if constexpr (HAS_OFFSETS) block.prefix_sum = sums[b];
    {"block.initial_sum = initial_sums[b];" if compute_initial_sums else ""}
  }}
  return scales;
}}

// Collects the rounding errors of outlier blocks, and converts them in batches of LANES.
struct ResidualWriter {{
  ResidualBlock* batch;
  int count = 0;
  alignas(CACHE_LINE) float errors[LANES * BLOCK_K];

  explicit ResidualWriter(ResidualBlock* first) : batch(first) {{}}
  QFX_NOINLINE void flush() {{
    if (count) convert_blocks(errors, count, batch);
    batch += count, count = 0;
  }}

  // `scales` are the block scales of `x`, which is row `m`, zero-padded to whole vectors.
  void add_row(const GemmProblem& problem, const float* x, const float* scales, int32_t m) {{
    const int64_t block_count = problem.padded_k / BLOCK_K;
    Floats max_scale = {{}}, squares = {{}};
    for (int64_t b = 0; b < block_count; b += LANES) max_scale = maximum(max_scale, load_as<Floats>(scales + b));
    max_scale = reduce_lanes(max_scale, maximum);
    const Floats normalizer = invert_scales(max_scale);  // unnormalized squares could overflow
    for (int64_t b = 0; b < block_count; b += LANES) {{
      const Floats normalized = load_as<Floats>(scales + b) * normalizer;
      squares += normalized * normalized;
    }}
    const float threshold =
        std::max(1e-33f, max_scale[0] * __builtin_sqrtf(reduce_lanes(squares, add)[0] * OUTLIER_RATIO / block_count));
    if (!(max_scale[0] > threshold)) return;
    for (int64_t first = 0, capacity = block_count / OUTLIER_RATIO; first < block_count; first += LANES) {{
      const Int32s is_outlier = load_as<Floats>(scales + first) > threshold;
      int32_t mask = reduce_lanes(is_outlier & Int32s{{{lane_masks}}}, add)[0];
      for (; mask && capacity; mask &= mask - 1, capacity--) {{
        const uint32_t b = first + __builtin_ctz(mask);
        batch[count].row = m, batch[count].block_index = b;
        batch[count].group_index = b / uint32_t(problem.group_size / BLOCK_K);
        const Floats scale = splat<Floats>(scales[b]), inverse = invert_scales(scale);
        {_FOR_EACH_VECTOR} {{
          const Floats exact = load_as<Floats>(x + int64_t(b) * BLOCK_K + i * LANES);
          const Floats rounded = __builtin_convertvector(round_to_int(exact * inverse), Floats);
          store(errors + count * BLOCK_K + i * LANES, exact - scale * rounded);
        }}
        if (++count == LANES) flush();
      }}
    }}
  }}
}};

// Converts rows [m_start, m_end) of x into `out`. `buffer` holds one row as floats, followed by its block scales.
QFX_NOINLINE void convert_rows(
    const GemmProblem& problem, int64_t m_start, int64_t m_end, float* buffer, Activations& out) {{
  const int64_t block_count = problem.padded_k / BLOCK_K;
  float* const scales = buffer + problem.padded_k;
  ResidualWriter residuals(out.residuals);
  for (int64_t m = 0; m < m_end - m_start; m++) {{
    const float* x = load_row(problem, m_start + m, buffer);
    ActivationBlock* row = out.blocks + m * block_count;
    for (int64_t first = 0; first < block_count; first += LANES) {{
      const int count = std::min<int64_t>(LANES, block_count - first);
      store(scales + first, convert_blocks(x + first * BLOCK_K, count, row + first));
    }}
    if constexpr (HAS_OFFSETS && SUBGROUP_BLOCKS > 1)
      for (ActivationBlock* subgroup = row; subgroup < row + block_count; subgroup += SUBGROUP_BLOCKS)
        {UNROLL} for (int b = 1; b < SUBGROUP_BLOCKS; b++) subgroup[b].prefix_sum += subgroup[b - 1].prefix_sum;
    if constexpr (HAS_RESIDUALS) residuals.add_row(problem, x, scales, m);
  }}
  if constexpr (HAS_RESIDUALS) residuals.flush();
  out.residuals_end = residuals.batch;
}}
"""


def _generate_scales(decoder: LevelDecoder, block_size: int) -> str:
    """Returns C++ that defines the blocks' `scales` and, for an integer dot product, their `inverses`."""
    if not decoder.dot.is_integer:
        return "\n  const Floats scales = splat<Floats>(1.f);"
    limit = f"{decoder.max_activation}.f"
    limits = f"const Floats limits = splat<Floats>({limit});"
    if decoder.can_overflow(block_size):
        limits = f"""// A block's dot product must fit in an int32 even if every weight has the largest level.
  Floats means[LANES] = {{}};
  {_FOR_EACH_BLOCK} {_FOR_EACH_VECTOR} means[b] += (Floats)load_abs(b, i) * (1.f / BLOCK_K);
  const Floats overflow_limits =
      {2**31 // (block_size * decoder.max_level) - 1}.f * (absmax / reduce_vectors(means, add));
  const Floats limits = overflow_limits < {limit} ? overflow_limits : splat<Floats>({limit});"""
    return f"""
  // Compared as integers, NaN and inf are the largest values, so they propagate to the output through the scale.
  const auto load_abs = [=](int b, int i) {{ return (Int32s)load(b, i) & 0x7fffffff; }};
  Int32s lane_maxima[LANES] = {{}};
  {_FOR_EACH_BLOCK} {{
    Int32s lane_max = load_abs(b, 0);
    {UNROLL} for (int i = 1; i < BLOCK_K / LANES; i++) lane_max = maximum(lane_max, load_abs(b, i));
    lane_maxima[b] = lane_max;
  }}
  const Floats absmax = (Floats)reduce_vectors(lane_maxima, maximum);
  {limits}
  const Floats scales = absmax / limits;
  const Floats inverses = invert_scales(scales);"""


def _generate_conversion(decoder: LevelDecoder) -> str:
    """Returns C++ that fills `block.values`, and defines `v` as those values before narrowing."""
    if not decoder.dot.is_integer:
        return f"""
    Floats v[BLOCK_K / LANES];
    {_FOR_EACH_VECTOR} store(block.values + i * LANES, v[i] = load(b, i));"""
    return f"""
    Int32s v[BLOCK_K / LANES];
    {_FOR_EACH_VECTOR} v[i] = round_to_int(load(b, i) * inverses[b]);
    {UNROLL} for (int i = 0; i < BLOCK_K / LANES; i += {decoder.dot.narrow_vector_count})
      store(block.values + i * LANES, {decoder.dot.narrow_expression});"""


def _generate_corrections(decoder: LevelDecoder) -> tuple[str, str]:
    """Returns C++ that sets `corrections[b]` for one block, and C++ that defines `initial_sums` from all of them.

    An initial sum cancels the term that Winograd's method or `decoder.bias` adds to the block's dot products.
    """
    if decoder.uses_winograd:
        per_block = f"""
    Sums correction = {{}};
    {UNROLL} for (int i = 0; i < BLOCK_K; i += sizeof(Codes) / sizeof(Activation)) {{
      const auto words = load_as<Vector<uint64_t>>(block.values + i);
      accumulate(correction, (Codes)(words >> 32), (Codes)words);
    }}
    corrections[b] = correction;"""
        return per_block, "const Int32s initial_sums = -reduce_vectors(corrections, add);"
    if not decoder.bias:
        return "", ""
    per_block = f"""
    Sums correction = {{}};
    {UNROLL} for (int i = 0; i < BLOCK_K; i += 4)
      accumulate(correction, Codes{{}} + {decoder.bias}, (Codes)splat<Int32s>(load_as<int32_t>(block.values + i)));
    corrections[b] = (Int32s)-correction;"""
    return per_block, f"Int32s initial_sums;\n  {_FOR_EACH_BLOCK} initial_sums[b] = corrections[b][0];"
