"""Generates the C++ that multiplies `ActivationBlock`s by tiles of the weight: the microkernels, and their K loops.

The number of rows M selects one of three loops. The figures are for AVX-512.

- GEMV, 1 to 3 rows, is memory-bound. It reads one tile at a time, as a single stream.
- Small M, 4 to 24 rows, multiplies up to 8 rows by 2 `PackedTiles`, and decodes them in registers.
- Large M is compute-bound. It decodes 16 KB of levels from 4 tiles into a `Panel`, which stays in L1 for any K, and
  multiplies up to 128 rows by it.
"""

from dataclasses import dataclass
from itertools import product

from ...formats import ROW_ALIGNMENT, SECOND_LEVEL_SCALES, WORD_BITS, SourceExpression, WeightSpec
from ...formats.description import INT8_OFFSET_MULTIPLIER
from .decoding import LevelDecoder
from .instruction_sets import UNROLL, InstructionSet, MicrokernelShapes

_FOR_EACH_VECTOR = f"{UNROLL} for (int v = 0; v < VECTOR_COUNT; v++)"
# With fewer rows, computing the levels' correction term costs more than Winograd's method saves. A panel stores it.
_MIN_WINOGRAD_ROWS = 5


@dataclass(frozen=True)
class CppGemmConfig:
    """Everything that a GEMM library's source depends on.

    K is divided into *subgroups*, the part of a weight's group that one microkernel call reads, and a subgroup into
    *blocks*, the columns that share an activation scale.
    """

    spec: WeightSpec  # has no shape, and its `group_size` is the subgroup size
    instruction_set: InstructionSet
    decoder: LevelDecoder
    block_size: int
    has_row_scales: bool

    @property
    def shapes(self) -> MicrokernelShapes:
        return self.decoder.dot.shapes or self.instruction_set.shapes

    @property
    def blocks_per_subgroup(self) -> int:
        return self.spec.group_size // self.block_size


def generate_microkernel_source(config: CppGemmConfig) -> str:
    shapes, block_count = config.shapes, config.blocks_per_subgroup
    panel_kernel = Microkernel(config, shapes.large_m_rows, shapes.large_m_tiles, block_count, reads_panel=True)
    sources = [_generate_packed_tiles(config), _generate_panel(panel_kernel.winograd_vector_count)]
    sources.append(panel_kernel.generate("accumulate_subgroup"))
    for row_count in range(1, shapes.small_m_rows + 1):
        tile_count = 1 if row_count <= shapes.gemv_rows else shapes.small_m_tiles
        kernel = Microkernel(config, row_count, tile_count, block_count, has_prefetch=True)
        sources.append(kernel.generate("accumulate_subgroup"))
    for tile_count in sorted({1, shapes.small_m_tiles, shapes.large_m_tiles}):
        sources.append(Microkernel(config, 1, tile_count, block_count=1).generate("accumulate_residual"))
    return "".join(sources) + _K_LOOPS


@dataclass(frozen=True)
class Microkernel:
    """A C++ function that adds `row_count` rows of x times `tile_count` tiles, over `block_count` blocks, to `out`.

    Each sum is its own variable, `sum{row}_{vector}`, because GCC keeps an array of that size in memory.

    On a CPU with more adders than multipliers, most vectors use Winograd's inner product (1968), which halves their
    multiplications: `(l0 + x1) * (l1 + x0)` is `l0 * x0 + l1 * x1` plus two correction terms, each of which depends on
    only one operand. In integers it is exact.
    """

    config: CppGemmConfig
    row_count: int
    tile_count: int
    block_count: int
    reads_panel: bool = False
    has_prefetch: bool = False

    @property
    def vector_count(self) -> int:
        return self.tile_count * ROW_ALIGNMENT * 4 // self.config.instruction_set.vector_bytes

    @property
    def winograd_vector_count(self) -> int:
        """The number of vectors, from the first, that use Winograd's method."""
        is_profitable = self.reads_panel or self.row_count >= _MIN_WINOGRAD_ROWS
        return self.vector_count * 3 // 4 if self.config.decoder.uses_winograd and is_profitable else 0

    @property
    def _sum_indices(self) -> list[tuple[int, int]]:
        return list(product(range(self.row_count), range(self.vector_count)))

    def generate(self, name: str) -> str:
        weight_type = "Panel" if self.reads_panel else f"PackedTiles<{self.tile_count}>"
        partials = " ".join(f"Floats partial{r}_{v};" for r, v in self._sum_indices)
        return f"""
QFX_INLINE void {name}(RowCountTag<{self.row_count}>, const {weight_type}& weight,
    const ActivationBlock* x, int64_t x_stride, float* out) {{
  asm volatile("" ::: "memory");  // otherwise GCC keeps `out` across calls in registers that the sums need
  {" ".join(f"const ActivationBlock* const x{r} = x + {r} * x_stride;" for r in range(self.row_count))}
  {"" if self.config.has_row_scales else partials}{"".join(map(self._generate_block, range(self.block_count)))}
}}"""

    def _generate_block(self, block: int) -> str:
        word = f"{block} * BLOCK_WORDS + word"
        declarations = [f"Sums sum{r}_{v} = {self._get_initial_sum(block, r, v)};" for r, v in self._sum_indices]
        if not self.reads_panel:
            declarations += [f"Sums correction{v} = {{}};" for v in range(self.winograd_vector_count)]
        generate_step = self._generate_winograd_step if self.winograd_vector_count else self._generate_step
        return f"""
  {{
    {" ".join(declarations)}
    _Pragma("GCC unroll {4 if self.config.decoder.dot.is_integer else 1}")
    for (int word = 0; word < BLOCK_WORDS; word++) {{
      {f"weight.prefetch({word});" if self.has_prefetch else ""}{generate_step(block, word)}
    }}{"".join(self._generate_scaling(block, r, v) for r, v in self._sum_indices)}
  }}"""

    def _get_initial_sum(self, block: int, row: int, vector: int) -> str:
        initial_sum = f"(Sums)splat<Int32s>(x{row}[{block}].initial_sum)"
        if vector < self.winograd_vector_count:
            return f"{initial_sum} - weight.load_correction({block}, {vector})" if self.reads_panel else initial_sum
        return initial_sum if self.config.decoder.bias else "Sums{}"

    def _generate_step(self, block: int, word: str) -> str:
        """Returns C++ that accumulates the products of one code word."""
        vectors = range(self.vector_count)
        loads = (f"const Levels levels{v} = weight.load_levels({word}, position, {v});" for v in vectors)
        steps = (
            f"accumulate(sum{r}_{v}, levels{v}, load_x(x{r}[{block}], word, position));" for r, v in self._sum_indices
        )
        return f"""
      _Pragma("GCC unroll 8") for (int position = 0; position < CODES_PER_LANE; position++) {{
        {" ".join(loads)}
        {" ".join(steps)}
      }}"""

    def _generate_winograd_step(self, block: int, word: str) -> str:
        """Returns the same for Winograd's method. Names end in `_0` and `_1` for the word's two positions."""
        split, vectors = self.winograd_vector_count, range(self.vector_count)
        statements = [f"Levels levels{v}_{i} = weight.load_levels({word}, {i}, {v});" for v in vectors for i in (0, 1)]
        if not self.reads_panel:
            statements += [f"accumulate(correction{v}, levels{v}_0, levels{v}_1);" for v in vectors[:split]]
        for r in range(self.row_count):
            statements += [f"const Codes x{r}_{i} = load_x(x{r}[{block}], word, {i});" for i in (0, 1)]
            statements += [
                f"accumulate(sum{r}_{v}, levels{v}_0 + x{r}_1, levels{v}_1 + x{r}_0);" for v in vectors[:split]
            ]
            statements += [f"accumulate(sum{r}_{v}, levels{v}_{i}, x{r}_{i});" for i in (0, 1) for v in vectors[split:]]
        return "\n      ".join(statements)

    def _generate_scaling(self, block: int, row: int, vector: int) -> str:
        """Returns C++ that applies a sum's activation scale and, after the last block, its weight scale and offset."""
        correction = f" - correction{vector}" if vector < self.winograd_vector_count and not self.reads_panel else ""
        dot, x_scale = f"to_floats(sum{row}_{vector}{correction})", f"splat<Floats>(x{row}[{block}].scale)"
        partial, out = f"partial{row}_{vector}", f"out + {row} * EPILOGUE_WIDTH + {vector} * LANES"
        if self.config.has_row_scales:
            return f"\n    store({out}, multiply_add({dot}, {x_scale}, load_as<Floats>({out})));"
        source = f"\n    {partial} = {f'multiply_add({dot}, {x_scale}, {partial})' if block else f'{dot} * {x_scale}'};"
        if block + 1 < self.block_count:  # spill the partial sum explicitly, or GCC spills the integer sums instead
            must_spill = (2 * self.row_count + 1) * self.vector_count + 2 > self.config.instruction_set.register_count
            return source + (f' asm volatile("" : "+m"({partial}));' if must_spill else "")
        result = f"multiply_add({partial}, scale{vector}, load_as<Floats>({out}))"
        loads = f" const Floats scale{vector} = weight.load_scale({vector});"
        if self.config.spec.format.has_offset:
            result = f"multiply_add(offset{vector}, splat<Floats>(x{row}[{block}].prefix_sum), {result})"
            loads += f" const Floats offset{vector} = weight.load_offset({vector});"
        return f"{source}{loads if row == 0 else ''} store({out}, {result});"


def _generate_packed_tiles(config: CppGemmConfig) -> str:
    format, names, lane_bits = config.spec.format, config.spec.kernel_tensor_names, config.decoder.dot.lane_bits
    decode_cases = ""
    for position in range(lane_bits // format.bits):
        codes = format.extract_code(SourceExpression("packed"), position, lane_bits)
        decode_cases += f"\n    if (position == {position}) return decode_levels({codes}, packed, position);"
    row_scale_name = "scales" if config.has_row_scales else None
    offset_factor = " * load_scale(v)" if format.has_zero_point else ""
    if SECOND_LEVEL_SCALES in names:
        row_scale_name, offset_factor = SECOND_LEVEL_SCALES, f" * {INT8_OFFSET_MULTIPLIER}"
    row_scales = f"(const float*)slice.tensors[{names.index(row_scale_name)}] + row" if row_scale_name else "nullptr"
    return f"""
// A lane holds CODES_PER_LANE codes. The codes at one position of a word's lanes multiply four bytes of activations.
constexpr int CODES_PER_LANE = {lane_bits // format.bits}, CODES_PER_POSITION = {WORD_BITS // lane_bits};
constexpr int BLOCK_WORDS = BLOCK_K / CODES_PER_WORD, SUBGROUP_WORDS = SUBGROUP_BLOCKS * BLOCK_WORDS * TILE_N;
constexpr bool HAS_FINAL_SCALES = {str(bool(row_scale_name)).lower()};  // per-row scales, or second-level scales

template <int COUNT> struct RowCountTag {{}};  // selects a microkernel's overload

// Broadcasts the four bytes of activations for `position` of `word`.
QFX_INLINE Levels load_x(const ActivationBlock& x, int word, int position) {{
  return (Levels)splat<Int32s>(load_as<int32_t>(x.values + word * CODES_PER_WORD + position * CODES_PER_POSITION));
}}

// A cursor along K over TILES adjacent tiles of weight rows [row, end). If there are fewer, the last one is repeated.
template <int TILES> struct PackedTiles {{
  static constexpr int VECTOR_COUNT = TILES * TILE_VECTORS;
  const int32_t* codes;
  const Scale *scales, *offsets;
  const float* final_scales;
  int64_t code_stride, scale_stride, subgroups_per_group, subgroups_left, prefetch_offset = 0, tiles[TILES];

  QFX_INLINE PackedTiles(const GemmProblem& problem, const WeightSlice& slice, int64_t row, int64_t end) {{
    const int64_t group_count = problem.padded_k / problem.group_size;
    code_stride = problem.padded_k / CODES_PER_WORD * TILE_N, scale_stride = group_count * TILE_N;
    subgroups_left = subgroups_per_group = problem.group_size / (SUBGROUP_BLOCKS * BLOCK_K);
    codes = static_cast<const int32_t*>(slice.tensors[0]) + row / TILE_N * code_stride;
    scales = static_cast<const Scale*>(slice.tensors[1]) + row * group_count;
    offsets = HAS_OFFSETS ? static_cast<const Scale*>(slice.tensors[2]) + row * group_count : nullptr;
    final_scales = {row_scales};
    {UNROLL} for (int t = 0; t < TILES; t++) tiles[t] = std::min<int64_t>(t, (end - row) / TILE_N - 1);
  }}
  QFX_INLINE int64_t get_index(int v, int64_t tile_stride) const {{
    return tiles[v / TILE_VECTORS] * tile_stride + v % TILE_VECTORS * LANES;
  }}
  QFX_INLINE const int32_t* get_words(int word, int v) const {{
    return codes + word * TILE_N + get_index(v, code_stride);
  }}
  QFX_INLINE void prefetch(int word) const {{
    {UNROLL} for (int t = 0; t < TILES; t++)
      __builtin_prefetch(get_words(word, t * TILE_VECTORS) + prefetch_offset, 0, PREFETCH_LOCALITY);
  }}
  QFX_INLINE Levels load_levels(int word, int position, int v) const {{
    const Codes packed = load_as<Codes>(get_words(word, v));{decode_cases}
    __builtin_unreachable();
  }}
  QFX_INLINE Floats load_scale(int v) const {{ return decode_scales(scales + get_index(v, scale_stride)); }}
  QFX_INLINE Floats load_offset(int v) const {{
    return decode_scales(offsets + get_index(v, scale_stride)){offset_factor};
  }}
  QFX_INLINE Floats load_final_scale(int v) const {{ return load_as<Floats>(final_scales + get_index(v, TILE_N)); }}
  QFX_INLINE void advance() {{
    codes += SUBGROUP_WORDS;
    if (!HAS_ROW_SCALES && --subgroups_left == 0)
      subgroups_left = subgroups_per_group, scales += TILE_N, offsets += HAS_OFFSETS * TILE_N;
  }}
}};
"""


def _generate_panel(winograd_vector_count: int) -> str:
    add_correction = f"if (v < {winograd_vector_count}) accumulate(correction, levels[0], levels[1]);"
    return f"""
struct DecodedSubgroup {{
  static constexpr int VECTOR_COUNT = LARGE_M_TILES * TILE_VECTORS;
  Levels levels[SUBGROUP_BLOCKS * BLOCK_WORDS][CODES_PER_LANE][VECTOR_COUNT];
  Floats scales[VECTOR_COUNT], offsets[VECTOR_COUNT];
  Sums corrections[SUBGROUP_BLOCKS][VECTOR_COUNT];
}};
constexpr int PANEL_SUBGROUPS = std::max<int>(1, (16 << 10) / sizeof(DecodedSubgroup::levels));

// Has the load methods of `PackedTiles`, for one subgroup that is already decoded.
struct Panel {{
  const DecodedSubgroup* data;
  QFX_INLINE Levels load_levels(int word, int position, int v) const {{
    return force_register(data->levels[word][position][v]);
  }}
  QFX_INLINE Floats load_scale(int v) const {{ return data->scales[v]; }}
  QFX_INLINE Floats load_offset(int v) const {{ return data->offsets[v]; }}
  QFX_INLINE Sums load_correction(int block, int v) const {{ return data->corrections[block][v]; }}
}};

QFX_INLINE void decode_subgroup(const PackedTiles<LARGE_M_TILES>& weight, DecodedSubgroup& out) {{
  constexpr int VECTOR_COUNT = DecodedSubgroup::VECTOR_COUNT;
  for (int block = 0; block < SUBGROUP_BLOCKS; block++) {_FOR_EACH_VECTOR} {{
    Sums correction = {{}};
    _Pragma("GCC unroll 2") for (int word = block * BLOCK_WORDS; word < (block + 1) * BLOCK_WORDS; word++) {{
      Levels levels[CODES_PER_LANE];
      {UNROLL} for (int i = 0; i < CODES_PER_LANE; i++) levels[i] = weight.load_levels(word, i, v);
      {add_correction if winograd_vector_count else ""}
      {UNROLL} for (int i = 0; i < CODES_PER_LANE; i++) out.levels[word][i][v] = levels[i];
    }}
    if (v < {winograd_vector_count}) out.corrections[block][v] = correction;
  }}
  if constexpr (!HAS_ROW_SCALES) {_FOR_EACH_VECTOR} out.scales[v] = weight.load_scale(v);
  if constexpr (HAS_OFFSETS) {_FOR_EACH_VECTOR} out.offsets[v] = weight.load_offset(v);
}}
"""


_K_LOOPS = f"""
// The prefetch distance in subgroups, which keeps 8 KB in flight over all tiles.
template <int TILES>
constexpr int64_t PREFETCH_DISTANCE = std::max<int>(1, (8 << 10) / (TILES * SUBGROUP_WORDS * sizeof(int32_t)));

// Prefetches the scales and offsets that are `distance` subgroups past the cursor `weight`.
template <int TILES> QFX_INLINE void prefetch_scales(const PackedTiles<TILES>& weight, int64_t distance) {{
  if constexpr (!HAS_ROW_SCALES) {UNROLL} for (int t = 0; t < TILES; t++) {{
    __builtin_prefetch(weight.scales + weight.tiles[t] * weight.scale_stride + distance * TILE_N);
    if constexpr (HAS_OFFSETS)
      __builtin_prefetch(weight.offsets + weight.tiles[t] * weight.scale_stride + distance * TILE_N);
  }}
}}

// Fills the TLB 32 KB ahead. Otherwise a single stream stalls on address translation at each new page.
QFX_INLINE void prefetch_page(const int32_t* codes) {{
  constexpr uintptr_t PAGE_BYTES = 4 << 10;
  __builtin_prefetch((const void*)((uintptr_t(codes) + 8 * PAGE_BYTES) & -PAGE_BYTES), 0, PREFETCH_LOCALITY);
}}

// Returns the offset in memory, in subgroups, from subgroup `index` of a tile to the one that is read `distance` steps
// later. After the tile's `count` subgroups, reading continues TILES tiles further on.
template <int TILES> QFX_INLINE int64_t get_prefetch_offset(int64_t index, int64_t count, int64_t distance) {{
  return index + distance < count ? distance : distance + (TILES - 1) * count;
}}

template <int ROWS, int TILES> QFX_NOINLINE void multiply_packed(
    const PackedTiles<TILES>& tiles, const ActivationBlock* x, int64_t block_count, float* out) {{
  PackedTiles<TILES> weight = tiles;
  const int64_t subgroup_count = block_count / SUBGROUP_BLOCKS;
  const int64_t distance = TILES == 1 ? PREFETCH_DISTANCE<TILES> : std::min(PREFETCH_DISTANCE<TILES>, subgroup_count);
  for (int64_t index = 0; index < subgroup_count; index++, x += SUBGROUP_BLOCKS, weight.advance()) {{
    const int64_t offset = get_prefetch_offset<TILES>(index, subgroup_count, distance);
    weight.prefetch_offset = offset * SUBGROUP_WORDS;
    prefetch_scales(weight, offset);
    if constexpr (TILES == 1) prefetch_page(weight.codes);
    accumulate_subgroup(RowCountTag<ROWS>{{}}, weight, x, block_count, out);
  }}
}}

// Dispatches to `multiply_packed` for a `row_count` from MIN_ROWS to ROWS.
template <int MIN_ROWS, int ROWS, int TILES> inline void multiply_small_m(
    const PackedTiles<TILES>& tiles, const ActivationBlock* x, int64_t row_count, int64_t block_count, float* out) {{
  if (row_count == ROWS) multiply_packed<ROWS>(tiles, x, block_count, out);
  else if constexpr (ROWS > MIN_ROWS) multiply_small_m<MIN_ROWS, ROWS - 1>(tiles, x, row_count, block_count, out);
}}

// `x` and `out` must be padded to a multiple of LARGE_M_ROWS rows.
QFX_NOINLINE void multiply_large_m(const PackedTiles<LARGE_M_TILES>& tiles, const ActivationBlock* x, int64_t row_count,
                                   int64_t block_count, float* out) {{
  PackedTiles<LARGE_M_TILES> weight = tiles;
  DecodedSubgroup panel[PANEL_SUBGROUPS];
  const int64_t subgroup_count = block_count / SUBGROUP_BLOCKS, pass_count = ceil_div(row_count, LARGE_M_ROWS);
  const int64_t distance = std::min<int64_t>(2 * PANEL_SUBGROUPS, subgroup_count);
  const int64_t words_per_pass = ceil_div(PANEL_SUBGROUPS * SUBGROUP_WORDS / TILE_N, pass_count) * TILE_N;
  int64_t prefetched = distance * SUBGROUP_WORDS;
  for (int64_t first = 0; first < subgroup_count; first += PANEL_SUBGROUPS) {{
    const int64_t count = std::min<int64_t>(PANEL_SUBGROUPS, subgroup_count - first);
    for (int64_t i = 0; i < count; i++, weight.advance()) {{
      prefetch_scales(weight, get_prefetch_offset<LARGE_M_TILES>(first + i, subgroup_count, distance));
      decode_subgroup(weight, panel[i]);
    }}
    for (int64_t row = 0; row < row_count; row += LARGE_M_ROWS) {{
      // Prefetches for a later panel are spread over the passes, so that no pass stalls on memory.
      const int64_t end = std::min(prefetched + words_per_pass, (first + count + distance) * SUBGROUP_WORDS);
      for (; prefetched < end; prefetched += TILE_N) {{
        const int32_t* codes =
            tiles.codes + prefetched + (prefetched < weight.code_stride ? 0 : (LARGE_M_TILES - 1) * weight.code_stride);
        {UNROLL} for (int t = 0; t < LARGE_M_TILES; t++) __builtin_prefetch(codes + t * weight.code_stride);
      }}
      for (int64_t i = 0; i < count; i++)
        accumulate_subgroup(RowCountTag<LARGE_M_ROWS>{{}}, Panel{{panel + i}},
            x + row * block_count + (first + i) * SUBGROUP_BLOCKS, block_count, out + row * EPILOGUE_WIDTH);
    }}
  }}
}}

// Runs after the K loop: adds the residual blocks, and applies per-row or second-level scales.
template <int TILES> QFX_NOINLINE void finalize_accumulators(
    const PackedTiles<TILES>& tiles, const Activations& x, int64_t row_count, float* out) {{
  constexpr int VECTOR_COUNT = PackedTiles<TILES>::VECTOR_COUNT;
  if constexpr (HAS_RESIDUALS)
    for (const ResidualBlock* residual = x.residuals; residual < x.residuals_end; residual++) {{
      PackedTiles<TILES> weight = tiles;
      weight.codes += int64_t(residual->block_index) * BLOCK_WORDS * TILE_N;
      weight.scales += int64_t(residual->group_index) * TILE_N;
      weight.offsets += int64_t(residual->group_index) * TILE_N * HAS_OFFSETS;
      accumulate_residual(RowCountTag<1>{{}}, weight, residual, 0, out + residual->row * EPILOGUE_WIDTH);
    }}
  if constexpr (HAS_FINAL_SCALES) {_FOR_EACH_VECTOR} {{
    const Floats scale = tiles.load_final_scale(v);
    for (float* sums = out + v * LANES; sums < out + row_count * EPILOGUE_WIDTH; sums += EPILOGUE_WIDTH)
      store(sums, load_as<Floats>(sums) * scale);
  }}
}}
"""
