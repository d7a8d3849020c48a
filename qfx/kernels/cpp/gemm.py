"""Generates a format's GEMM library: one C++ loop nest, specialized for the format and an instruction set.

Shapes are runtime arguments and no torch header is included, so one short build serves many weights. The source is,
in order: types and primitives (`_generate_prelude`), `activations.py`, `microkernels.py`, and the thread scheduler
(`_SCHEDULER`). Call sites use it through `interface.py`.

Axis  Unit      Definition
K     group     the columns that share a weight scale
      subgroup  the part of a group, at most 128 columns, that one microkernel call reads
      block     the part of a subgroup that shares an activation scale
      word      32 bits of codes from one weight row
      lane      the part of a word that the dot product reads as one operand: 8, 16 or 32 bits
      position  the index of a code in its lane
N     slice     the rows of one weight that a GEMM reads
      tile      16 weight rows, interleaved in memory
      step      the tiles that one microkernel call reads
      panel     one step's levels for several subgroups, decoded into L1
M     chunk     the rows of x that a thread converts at once
      pass      the rows of a chunk that one microkernel call reads
M, N  task      one chunk times a range of steps

`LANES` is the number of 32-bit elements in a vector.
"""

import functools
import hashlib
import math
from dataclasses import dataclass

from ...formats import COLUMN_ALIGNMENT, ROW_ALIGNMENT, WeightSpec
from ..packed_spec import PackedWeightSpec
from .activations import generate_activation_source
from .decoding import SCALE_LOADS, create_level_decoder
from .instruction_sets import InstructionSet, get_host_instruction_set
from .interface import DECLARATIONS
from .microkernels import CppGemmConfig, generate_microkernel_source

_MAX_SUBGROUP_SIZE = 128


@dataclass(frozen=True)
class GemmLibrary:
    """C++ `source` that defines `extern "C" void name(const qfx::GemmProblem*)`."""

    name: str
    source: str


def generate_gemm_library(packed_spec: PackedWeightSpec, instruction_set: InstructionSet | None = None) -> GemmLibrary:
    """Returns the library that multiplies weights of `packed_spec`, by default for this CPU."""
    spec, instruction_set = packed_spec.spec, instruction_set or get_host_instruction_set()
    decoder = create_level_decoder(spec.format, instruction_set, packed_spec.activations == "exact")
    # Unlike `spec.has_row_scales`, this also holds for a single group that is wider than the row.
    has_one_scale = spec.groups_per_row == 1 and spec.scale_type == "float32" and not spec.format.has_offset
    # Weights with per-row scales get the same subgroup size for any K, so they share one library.
    subgroup_size = math.gcd(spec.group_size, COLUMN_ALIGNMENT if has_one_scale else _MAX_SUBGROUP_SIZE)
    block_size = math.gcd(subgroup_size, decoder.dot.max_block_size)
    if decoder.can_overflow(block_size):  # avoiding overflow in a longer block would leave activations too few bits
        block_size = math.gcd(block_size, COLUMN_ALIGNMENT)
    shapeless_spec = WeightSpec(spec.format_name, (), (1, subgroup_size), spec.scale_type)
    return _generate_library(CppGemmConfig(shapeless_spec, instruction_set, decoder, block_size, has_one_scale))


@functools.cache
def _generate_library(config: CppGemmConfig) -> GemmLibrary:
    instruction_set = config.instruction_set
    activations = generate_activation_source(config.decoder, config.block_size, instruction_set.vector_bytes // 4)
    body = _generate_prelude(config) + activations + generate_microkernel_source(config) + _SCHEDULER
    # The name has a content hash and serves as an include guard, since Inductor may put several kernels in one file.
    name = f"qfx_{config.spec.format_name}_{instruction_set.name}_{hashlib.sha256(body.encode()).hexdigest()[:8]}"
    source = f"""{DECLARATIONS}
#ifndef {name.upper()}
#define {name.upper()}
#define QFX_INLINE inline __attribute__((always_inline))
#define QFX_NOINLINE __attribute__((noinline))
#ifdef __clang__
#define QFX_SHUFFLE __builtin_shufflevector
#else
#define QFX_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Int32s{{__VA_ARGS__}})
#endif
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <omp.h>
#include <stdexcept>
{instruction_set.header}
namespace {{ namespace {name}_impl {{
using namespace qfx;{body}}} }}
extern "C" void {name}(const qfx::GemmProblem* problem) {{ {name}_impl::run_gemm_tasks(*problem); }}
#endif
"""
    return GemmLibrary(name, source)


def _generate_prelude(config: CppGemmConfig) -> str:
    instruction_set, dot, format, shapes = config.instruction_set, config.decoder.dot, config.spec.format, config.shapes
    vector_bytes, (scale_type, scale_load) = instruction_set.vector_bytes, SCALE_LOADS[config.spec.scale_type]
    return f"""
template <class T, int COUNT> struct VectorOf {{ typedef T type __attribute__((vector_size(COUNT * sizeof(T)))); }};
template <class T, int BYTES = {vector_bytes}> using Vector = typename VectorOf<T, BYTES / sizeof(T)>::type;
using Floats = Vector<float>;
using Int32s = Vector<int32_t>;
using Uint16s = Vector<uint16_t, {vector_bytes // 2}>;
using Codes = Vector<{dot.lane_type}>;
using Sums = {dot.sum_type};
using Activation = {dot.activation_type};
using Levels = {"Codes" if dot.is_integer else "Floats"};
using Scale = {scale_type};
// A tile is TILE_N weight rows, and a vector holds one code word for each of LANES of them.
constexpr int LANES = {vector_bytes // 4}, TILE_N = {ROW_ALIGNMENT}, TILE_VECTORS = TILE_N / LANES, CACHE_LINE = 64;
// A block of BLOCK_K columns shares an activation scale. A subgroup of SUBGROUP_BLOCKS blocks shares a weight scale.
constexpr int BLOCK_K = {config.block_size}, SUBGROUP_BLOCKS = {config.blocks_per_subgroup};
constexpr int CODES_PER_WORD = {format.codes_per_word}, GEMV_ROWS = {shapes.gemv_rows};
constexpr int SMALL_M_ROWS = {shapes.small_m_rows}, SMALL_M_TILES = {shapes.small_m_tiles};
constexpr int LARGE_M_ROWS = {shapes.large_m_rows}, LARGE_M_TILES = {shapes.large_m_tiles};
constexpr bool HAS_OFFSETS = {str(format.has_offset).lower()}, HAS_ROW_SCALES = {str(config.has_row_scales).lower()};
constexpr int PREFETCH_LOCALITY = {0 if instruction_set.uses_non_temporal_prefetch else 3};
constexpr float INVERSE_LEVEL_MULTIPLIER = {1 / config.decoder.multiplier};

template <class V> QFX_INLINE V load_as(const void* data) {{ V v; std::memcpy(&v, data, sizeof v); return v; }}
template <class V> QFX_INLINE void store(void* data, V v) {{ std::memcpy(data, &v, sizeof v); }}
template <class V, class T> QFX_INLINE V splat(T value) {{ return value - V{{}}; }}
// Without this, the compiler may reload `v` at each use, or reassociate a sum until it spills.
template <class V> QFX_INLINE V force_register(V v) {{ {instruction_set.force_register} return v; }}
QFX_INLINE int64_t ceil_div(int64_t dividend, int64_t divisor) {{ return (dividend + divisor - 1) / divisor; }}
QFX_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {{ return {instruction_set.multiply_add}; }}
QFX_INLINE Int32s widen_bytes(const void* bytes) {{
  const int8_t* data = static_cast<const int8_t*>(bytes);
  return {instruction_set.widen_bytes};
}}
QFX_INLINE Int32s widen_halves(const void* data) {{ return {instruction_set.widen_halves}; }}
QFX_INLINE Int32s round_to_int(Floats x) {{ return (Int32s){instruction_set.round_to_int}; }}
QFX_INLINE Floats decode_scales(const Scale* data) {{ return {scale_load}; }}
QFX_INLINE Floats to_floats(Sums sum) {{ return {dot.to_floats}; }}
QFX_INLINE void accumulate(Sums& sum, Levels levels, Levels x) {{
  {dot.accumulate}
  sum = force_register(sum);
}}
QFX_INLINE Levels decode_levels(Codes codes, [[maybe_unused]] Codes packed, [[maybe_unused]] int position) {{
  {config.decoder.body}
}}
"""


# Divides a GEMM into tasks, the same way for every format. A task is a row chunk of x times a range of outputs. Each
# thread converts its own row chunk into its own scratch buffer, so there is one parallel region, with no barrier in it.
_SCHEDULER = """
constexpr int64_t MAX_CHUNK_ROWS = 128 / LARGE_M_ROWS * LARGE_M_ROWS, MAX_CHUNK_BYTES = 2 << 20;
constexpr int64_t MIN_PARALLEL_PRODUCTS = 1 << 16, WORDS_PER_TASK = 1 << 20, OUTPUTS_PER_TASK = 1024;
// The costs of loading and decoding a weight row, and of converting a row of x, in dot products of length K.
constexpr int64_t DECODE_COST = 8, CONVERT_COST = 32;
// If the small-M microkernel has more rows than the large-M one, decoding a weight this often is faster than a panel.
constexpr int MAX_SMALL_M_PASSES = SMALL_M_ROWS > LARGE_M_ROWS ? 3 : 1;

// A thread's scratch memory. It never shrinks, and is bounded by the limits on a row chunk.
class ScratchBuffer {
  char* memory = nullptr;
  int64_t capacity = 0;

 public:
  ~ScratchBuffer() { std::free(memory); }
  char* reserve(int64_t bytes) {
    if (bytes > capacity) {
      std::free(memory);
      memory = static_cast<char*>(std::aligned_alloc(CACHE_LINE, bytes));
      capacity = memory ? bytes : 0;
      if (!memory) throw std::bad_alloc();
    }
    return memory;
  }
};

// Rows [m_start, m_end) of x as activation blocks, and their accumulators, in the thread's scratch buffer.
struct RowChunk {
  int64_t m_start, m_end;
  float *accumulators, *up_accumulators, *row_buffer;
  Activations x;

  RowChunk(const GemmProblem& problem, int64_t row_count) {
    static thread_local ScratchBuffer scratch;
    const auto align = [](int64_t bytes) { return ceil_div(bytes, CACHE_LINE) * CACHE_LINE; };
    const int64_t block_count = row_count * (problem.padded_k / BLOCK_K);
    const int64_t accumulator_bytes = align((row_count * EPILOGUE_WIDTH + TILE_N) * sizeof(float));
    const int64_t row_bytes = align((problem.padded_k + problem.padded_k / BLOCK_K + LANES) * sizeof(float));
    const int64_t block_bytes = align(block_count * sizeof(ActivationBlock));
    const int64_t residual_bytes = HAS_RESIDUALS ? align(block_count / OUTLIER_RATIO * sizeof(ResidualBlock)) : 0;
    char* next = scratch.reserve(2 * accumulator_bytes + row_bytes + block_bytes + residual_bytes);
    accumulators = reinterpret_cast<float*>(next);
    up_accumulators = reinterpret_cast<float*>(next += accumulator_bytes);
    x.blocks = reinterpret_cast<ActivationBlock*>(next += accumulator_bytes);
    x.residuals = reinterpret_cast<ResidualBlock*>(next += block_bytes);
    row_buffer = reinterpret_cast<float*>(next += residual_bytes);
  }
};

// Rows of x that are multiplied by the same weight rows: all of them, or one group of a grouped GEMM.
struct Subproblem {
  int64_t m_start, m_end, row_offset;  // `row_offset` is added to each slice's `first_row`
  bool is_zero;                        // for the rows after the last group
  // The choice of loop affects rounding, so it must not depend on the thread count.
  bool is_small_m() const { return m_end - m_start <= SMALL_M_ROWS * MAX_SMALL_M_PASSES; }
  bool is_gemv() const { return m_end - m_start <= GEMV_ROWS; }
  // A step is the outputs that one microkernel call computes.
  int64_t step_size() const { return (is_gemv() ? 1 : is_small_m() ? SMALL_M_TILES : LARGE_M_TILES) * TILE_N; }
  int64_t first_row(const WeightSlice& slice) const { return slice.first_row + row_offset; }
  int64_t count_steps(const WeightSlice& slice) const {
    return ceil_div(first_row(slice) % TILE_N + slice.n, step_size());
  }
};

// Sets `out` to `chunk` times weight rows [start, end), which are at most EPILOGUE_WIDTH.
inline void compute_accumulators(const GemmProblem& problem, const WeightSlice& slice, const Subproblem& subproblem,
                                 const RowChunk& chunk, int64_t start, int64_t end, float* out) {
  const int64_t row_count = chunk.m_end - chunk.m_start, block_count = problem.padded_k / BLOCK_K;
  const int64_t padded_rows = subproblem.is_small_m() ? row_count : ceil_div(row_count, LARGE_M_ROWS) * LARGE_M_ROWS;
  std::memset(out, 0, padded_rows * EPILOGUE_WIDTH * sizeof(float));
  if (subproblem.is_zero) return;
  for (int64_t row = start; row < end; row += subproblem.step_size(), out += subproblem.step_size()) {
    if (subproblem.is_gemv()) {
      const PackedTiles<1> tile(problem, slice, row, end);
      multiply_small_m<1, GEMV_ROWS>(tile, chunk.x.blocks, row_count, block_count, out);
      finalize_accumulators(tile, chunk.x, row_count, out);
    } else if (subproblem.is_small_m()) {
      const PackedTiles<SMALL_M_TILES> tiles(problem, slice, row, end);
      for (int64_t passes = ceil_div(row_count, SMALL_M_ROWS), m = 0, pass_rows; passes > 0; passes--, m += pass_rows) {
        pass_rows = ceil_div(row_count - m, passes);
        multiply_small_m<GEMV_ROWS + 1, SMALL_M_ROWS>(
            tiles, chunk.x.blocks + m * block_count, pass_rows, block_count, out + m * EPILOGUE_WIDTH);
      }
      finalize_accumulators(tiles, chunk.x, row_count, out);
    } else {
      const PackedTiles<LARGE_M_TILES> tiles(problem, slice, row, end);
      multiply_large_m(tiles, chunk.x.blocks, row_count, block_count, out);
      finalize_accumulators(tiles, chunk.x, row_count, out);
    }
  }
}

// Calls `visit(slice_index, start, end)` with the weight rows of steps [first, last), numbered across all slices.
template <class Visit> QFX_INLINE void for_each_slice_range(
    const GemmProblem& problem, const Subproblem& subproblem, int64_t first, int64_t last, Visit visit) {
  for (int64_t index = 0; index < problem.slice_count - problem.is_gated; index++) {
    const WeightSlice& slice = problem.slices[index];
    const int64_t row = subproblem.first_row(slice), base = row / TILE_N * TILE_N;
    const int64_t step_count = subproblem.count_steps(slice);
    const int64_t end = std::min(base + last * subproblem.step_size(), ceil_div(row + slice.n, TILE_N) * TILE_N);
    if (first < step_count && last > 0) visit(index, base + std::max<int64_t>(first, 0) * subproblem.step_size(), end);
    first -= step_count, last -= step_count;
  }
}

// Converts the chunk's rows of x. For large M, zero-pads them to a multiple of LARGE_M_ROWS.
inline void convert_chunk(const GemmProblem& problem, const Subproblem& subproblem, RowChunk& chunk) {
  convert_rows(problem, chunk.m_start, chunk.m_end, chunk.row_buffer, chunk.x);
  const int64_t row_count = chunk.m_end - chunk.m_start, block_count = problem.padded_k / BLOCK_K;
  if (!subproblem.is_small_m())
    std::memset(chunk.x.blocks + row_count * block_count, 0,
                (LARGE_M_ROWS - 1 - (row_count - 1) % LARGE_M_ROWS) * block_count * sizeof(ActivationBlock));
}

// Runs one task: multiplies `chunk` by steps [first, last), and passes the accumulators to the epilogue.
inline void run_task(
    const GemmProblem& problem, const Subproblem& subproblem, const RowChunk& chunk, int64_t first, int64_t last) {
  for_each_slice_range(problem, subproblem, first, last, [&](int64_t index, int64_t start, int64_t stop) {
    const WeightSlice& slice = problem.slices[index];
    for (const int64_t row = subproblem.first_row(slice); start < stop; start += EPILOGUE_WIDTH) {
      const int64_t end = std::min(stop, start + EPILOGUE_WIDTH), skipped_rows = std::max<int64_t>(row - start, 0);
      for (int slice_offset = 0; slice_offset <= problem.is_gated; slice_offset++)
        compute_accumulators(problem, problem.slices[index + slice_offset], subproblem, chunk, start, end,
                             slice_offset ? chunk.up_accumulators : chunk.accumulators);
      problem.epilogue(problem.context, {chunk.accumulators + skipped_rows, chunk.up_accumulators + skipped_rows, index,
                       chunk.m_start, chunk.m_end, start + skipped_rows - row, std::min(slice.n, end - row)});
    }
  });
}

// Divides a subproblem into `m_splits` row chunks of whole microkernel passes, times `n_splits` ranges of steps.
struct TaskGrid {
  int64_t step_count = 0, pass_rows, pass_count, m_splits = 1, n_splits;

  TaskGrid(const GemmProblem& problem, const Subproblem& subproblem, int64_t thread_count) {
    for (int64_t index = 0; index < problem.slice_count - problem.is_gated; index++)
      step_count += subproblem.count_steps(problem.slices[index]);
    const int64_t m = subproblem.m_end - subproblem.m_start, step_size = subproblem.step_size() << problem.is_gated;
    pass_rows = subproblem.is_small_m() ? m : LARGE_M_ROWS, pass_count = ceil_div(m, pass_rows);
    int64_t concurrent_chunks = 1, best_cost = INT64_MAX;
    if (!subproblem.is_small_m()) {
      const int64_t max_rows = MAX_CHUNK_BYTES / (problem.padded_k / BLOCK_K * sizeof(ActivationBlock));
      const int64_t max_passes = std::max<int64_t>(std::min(max_rows, MAX_CHUNK_ROWS) / pass_rows, 1);
      const int64_t min_chunks = ceil_div(pass_count, max_passes);
      for (int64_t count = 1; count <= std::min(pass_count, thread_count); count++) {  // of concurrent chunks
        const int64_t round_count = ceil_div(min_chunks, count);
        const int64_t task_m = ceil_div(pass_count, round_count * count) * pass_rows;
        const int64_t task_n = ceil_div(step_count, thread_count / count) * step_size;
        const int64_t cost = round_count * (task_m + DECODE_COST) * (task_n + CONVERT_COST);
        if (cost < best_cost)
          best_cost = cost, concurrent_chunks = count, m_splits = std::min(pass_count, round_count * count);
      }
    }
    // A wide range is split into up to 8 tasks per thread, for dynamic load balancing.
    const int64_t threads_per_chunk = thread_count / concurrent_chunks, n = step_count * step_size / threads_per_chunk;
    const int64_t tasks_per_thread =
        subproblem.is_small_m() ? n * problem.padded_k / CODES_PER_WORD / WORDS_PER_TASK : n / OUTPUTS_PER_TASK;
    n_splits = std::min(
        step_count, threads_per_chunk * (thread_count > 1 ? std::clamp<int64_t>(tasks_per_thread, 1, 8) : 1));
  }
  int64_t first_row(int64_t chunk_index) const { return chunk_index * pass_count / m_splits * pass_rows; }
};

// Tasks are numbered across subproblems. A thread starts with `task`, its own index, and then claims the next free one.
inline void run_tasks(const GemmProblem& problem, int64_t task, int64_t thread_count, std::atomic<int64_t>& next_task) {
  const GroupedGemmOffsets& groups = problem.groups;
  for (int64_t g = 0, m_start = 0, first_task = 0; m_start < problem.m; g++) {
    const bool is_ungrouped = g >= groups.count;
    const Subproblem subproblem = {m_start, is_ungrouped ? problem.m : groups.group_offsets[g],
                                   is_ungrouped ? 0 : groups.first_rows[g], g == groups.count};
    if (subproblem.m_end == m_start) continue;
    const TaskGrid grid(problem, subproblem, thread_count);
    const int64_t end_task = first_task + grid.m_splits * grid.n_splits;
    RowChunk chunk(problem, ceil_div(grid.pass_count, grid.m_splits) * grid.pass_rows);
    int64_t converted_index = -1;
    for (; task < end_task; task = thread_count + next_task.fetch_add(1, std::memory_order_relaxed)) {
      const int64_t m_index = (task - first_task) / grid.n_splits, n_index = (task - first_task) % grid.n_splits;
      const int64_t first = n_index * grid.step_count / grid.n_splits;
      const int64_t last = (n_index + 1) * grid.step_count / grid.n_splits;
      if (m_index != converted_index) {
        chunk.m_start = m_start + grid.first_row(m_index);
        chunk.m_end = std::min(subproblem.m_end, m_start + grid.first_row(m_index + 1));
        convert_chunk(problem, subproblem, chunk);
        converted_index = m_index;
      }
      run_task(problem, subproblem, chunk, first, last);
      // If no task is left, skip the atomic, which costs a cache miss.
      if (subproblem.m_end == problem.m && end_task <= thread_count) return;
    }
    m_start = subproblem.m_end, first_task = end_task;
  }
}

inline void check_groups(const GemmProblem& problem) {
  for (int64_t g = 0, start = 0; g < problem.groups.count; start = problem.groups.group_offsets[g++]) {
    const int64_t end = problem.groups.group_offsets[g], first_row = problem.groups.first_rows[g];
    if (end < start || end > problem.m)
      throw std::runtime_error("qfx: group offsets must be non-decreasing and at most the input's row count");
    if (first_row < 0 || first_row > problem.slices->row_count - problem.slices->n)
      throw std::runtime_error("qfx: a group's rows [first_row, first_row + n) are out of range for the weight");
  }
}

inline void run_gemm_tasks(const GemmProblem& problem) {
  int64_t n = 0;
  for (int64_t index = 0; index < problem.slice_count; index++) n += problem.slices[index].n;
  if (problem.m == 0 || n == 0) return;
  check_groups(problem);
  alignas(CACHE_LINE) std::atomic<int64_t> next_task = 0;
  if (problem.m * n * problem.padded_k < MIN_PARALLEL_PRODUCTS || omp_get_max_threads() == 1)
    return run_tasks(problem, 0, 1, next_task);
  std::exception_ptr error;
  #pragma omp parallel
  try {
    run_tasks(problem, omp_get_thread_num(), omp_get_num_threads(), next_task);
  } catch (...) {  // an exception that leaves a parallel region aborts the process
    #pragma omp critical
    error = std::current_exception();
  }
  if (error) std::rethrow_exception(error);
}
"""
