"""Generates C++ attention kernels. Next to quantized linears, ATen's would take up to a quarter of a model's time.

Both kernels use an online softmax over chunks of keys, and read grouped-query heads without repeating them.
"""

from typing import Literal

import torch

from .interface import CPP_TYPES

# One query per head, or (in float32 only) any number of queries, without or with a causal mask.
type AttentionKind = Literal["decode", "prefill", "causal"]


def generate_attention_source(
    dtype: torch.dtype, mask_dtype: torch.dtype, sizes: tuple[int, ...], kind: AttentionKind
) -> tuple[str, str]:
    """Returns a C++ header and the qualified name of the `attend` function that it defines."""
    head_count, key_head_count, head_dim, value_dim = sizes
    namespace = "_".join(map(str, ("qfx_attention", kind, dtype, mask_dtype, *sizes))).replace("torch.", "")
    header = f"""#include <torch/csrc/inductor/cpp_prefix.h>
#ifndef {namespace.upper()}
#define {namespace.upper()}
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <memory>
namespace {{ namespace {namespace} {{
using Element = {CPP_TYPES[dtype]};
using MaskElement = {CPP_TYPES[mask_dtype]};
using Vector = at::vec::Vectorized<float>;
constexpr int HEAD_COUNT = {head_count}, HEADS_PER_KEY_HEAD = {head_count // key_head_count}, LANES = Vector::size();
constexpr int HEAD_DIM = {head_dim}, VALUE_DIM = {value_dim};
constexpr bool IS_CAUSAL = {str(kind == "causal").lower()};
constexpr float NEG_INF = -std::numeric_limits<float>::infinity();

// [batch, head, position, dim]. The last axis is contiguous, and the others may be broadcast.
template <class T> struct View {{
  T* data;
  int64_t batch_stride, head_stride, row_stride;
  T* row(int64_t b, int64_t h, int64_t p) const {{ return data + b * batch_stride + h * head_stride + p * row_stride; }}
}};
using Input = View<const Element>;
struct Mask : View<const MaskElement> {{ int64_t key_stride; }};  // added to the scores, unless `data` is null
{_DECODE_KERNEL if kind == "decode" else _PREFILL_KERNEL}}} }}
#endif
"""
    return header, f"{namespace}::attend"


# ATen's kernel is tuned for many queries. With one, its setup takes longer than a small block's linears.
_DECODE_KERNEL = """
// Chunks have a fixed size, so the result depends on neither the thread count nor the batch size.
constexpr int CHUNK_SIZE = 128, MIN_PARALLEL_KEYS = 64;
// One head's softmax over one chunk of keys, before normalization.
struct PartialSoftmax { float output[VALUE_DIM], max_score, denominator; };

template <int SIZE, class T> inline const float* to_floats(const T* row, float* buffer) {
  if constexpr (std::is_same_v<T, float>) return row;
  else return at::vec::convert(row, buffer, SIZE), buffer;
}

template <class T> inline void prefetch(const T* row, int size) {
  for (int i = 0; i < size; i += 64 / sizeof(T)) __builtin_prefetch(row + i);
}

// Attends to keys [start, start + count) for the HEADS_PER_KEY_HEAD heads from `head`, which share keys and values.
void attend_to_chunk(const Input& q, const Input& k, const Input& v, const Mask& mask, float scale, int64_t b,
                     int64_t head, int64_t start, int count, PartialSoftmax* partials) {
  alignas(64) float queries[HEADS_PER_KEY_HEAD][HEAD_DIM], scores[HEADS_PER_KEY_HEAD][CHUNK_SIZE],
      buffer[std::max(HEAD_DIM, VALUE_DIM)];
  const Element* keys = k.row(b, head / HEADS_PER_KEY_HEAD, start);
  const Element* values = v.row(b, head / HEADS_PER_KEY_HEAD, start);
  for (int p = 0; p < std::min(count, 8); p++) prefetch(keys + p * k.row_stride, HEAD_DIM);
  for (int h = 0; h < HEADS_PER_KEY_HEAD; h++)
    for (int i = 0; i < HEAD_DIM; i++) queries[h][i] = float(q.row(b, head + h, 0)[i]) * scale;
  for (int p = 0; p < count; p++) {
    prefetch(keys + (p + 8) * k.row_stride, HEAD_DIM), prefetch(values + p * v.row_stride, VALUE_DIM);
    const float* key = to_floats<HEAD_DIM>(keys + p * k.row_stride, buffer);
    for (int h = 0; h < HEADS_PER_KEY_HEAD; h++) {
      Vector products(0.f);
      for (int i = 0; i < HEAD_DIM; i += LANES) {
        const int n = std::min<int>(Vector::size(), HEAD_DIM - i);
        products = at::vec::fmadd(Vector::loadu(queries[h] + i, n), Vector::loadu(key + i, n), products);
      }
      scores[h][p] = at::vec::vec_reduce_all<float>(std::plus<Vector>(), products);
      if (mask.data) scores[h][p] += float(mask.row(b, head + h, 0)[(start + p) * mask.key_stride]);
    }
  }
  const int padded_count = (count + LANES - 1) / LANES * LANES;
  for (int h = 0; h < HEADS_PER_KEY_HEAD; h++) {
    std::fill(scores[h] + count, scores[h] + padded_count, NEG_INF);
    Vector maxima(NEG_INF), sums(0.f);
    for (int p = 0; p < padded_count; p += LANES) maxima = at::vec::maximum(maxima, Vector::loadu(scores[h] + p));
    const float max = at::vec::vec_reduce_all<float>([](Vector a, Vector b) { return at::vec::maximum(a, b); }, maxima);
    for (int p = 0; p < padded_count; p += LANES) {
      const Vector weight = (Vector::loadu(scores[h] + p) - Vector(max == NEG_INF ? 0.f : max)).exp();
      weight.store(scores[h] + p), sums = sums + weight;
    }
    partials[h].max_score = max, partials[h].denominator = at::vec::vec_reduce_all<float>(std::plus<Vector>(), sums);
  }
  constexpr int VECTOR_COUNT = (VALUE_DIM + LANES - 1) / LANES;
  const auto count_lanes = [](int i) { return std::min<int>(Vector::size(), VALUE_DIM - i * LANES); };
  for (int h = 0; h < HEADS_PER_KEY_HEAD; h++) {
    Vector sums[VECTOR_COUNT];
    std::fill_n(sums, VECTOR_COUNT, Vector(0.f));
    for (int p = 0; p < count; p++) {
      const float* value = to_floats<VALUE_DIM>(values + p * v.row_stride, buffer);
      _Pragma("GCC unroll 32") for (int i = 0; i < VECTOR_COUNT; i++)
        sums[i] = at::vec::fmadd(Vector(scores[h][p]), Vector::loadu(value + i * LANES, count_lanes(i)), sums[i]);
    }
    _Pragma("GCC unroll 32") for (int i = 0; i < VECTOR_COUNT; i++)
      sums[i].store(partials[h].output + i * LANES, count_lanes(i));
  }
}

// Merges one head's partials, with stride HEADS_PER_KEY_HEAD. If every key is masked the result is zero, as in ATen.
void merge_chunks(const PartialSoftmax* partials, int64_t chunk_count, Element* out) {
  float max_score = NEG_INF, denominator = 0, output[VALUE_DIM] = {};
  for (int64_t c = 0; c < chunk_count; c++) max_score = std::max(max_score, partials[c * HEADS_PER_KEY_HEAD].max_score);
  for (int64_t c = 0; c < chunk_count; c++) {
    const PartialSoftmax& partial = partials[c * HEADS_PER_KEY_HEAD];
    const float rescale = partial.max_score == max_score ? 1.f : std::exp(partial.max_score - max_score);
    denominator += rescale * partial.denominator;
    #pragma omp simd
    for (int i = 0; i < VALUE_DIM; i++) output[i] += rescale * partial.output[i];
  }
  const float inverse = denominator == 0 ? 0.f : 1 / denominator;
  #pragma omp simd
  for (int i = 0; i < VALUE_DIM; i++) out[i] = output[i] * inverse;
}

// Excludes trailing keys that are masked for every head, such as a preallocated cache's free slots.
int64_t count_used_keys(const Mask& mask, int64_t batch_size, int64_t key_count) {
  if (!mask.data) return key_count;
  int64_t count = 1;
  for (int64_t b = 0; b < batch_size; b++)
    for (int64_t head = 0; head < (mask.head_stride ? HEAD_COUNT : 1); head++)
      for (int64_t p = key_count; p > count; p--)
        if (float(mask.row(b, head, 0)[(p - 1) * mask.key_stride]) != NEG_INF) count = p;
  return std::min(count, key_count);
}

void attend(const Input q, const Input k, const Input v, const Mask mask, const View<Element> out, float scale,
            int64_t batch_size, int64_t /* query_count */, int64_t key_count) {
  key_count = count_used_keys(mask, batch_size, key_count);
  // A group is the query heads of one batch entry that share a key head.
  const int64_t chunk_count = (key_count + CHUNK_SIZE - 1) / CHUNK_SIZE;
  const int64_t group_count = batch_size * (HEAD_COUNT / HEADS_PER_KEY_HEAD);
  const std::unique_ptr<PartialSoftmax[]> partials(new PartialSoftmax[group_count * chunk_count * HEADS_PER_KEY_HEAD]);
  const auto merge_group = [&](int64_t group) {
    for (int64_t h = 0, head = group * HEADS_PER_KEY_HEAD; h < HEADS_PER_KEY_HEAD; h++, head++)
      merge_chunks(&partials[group * chunk_count * HEADS_PER_KEY_HEAD + h], chunk_count,
                   out.row(head / HEAD_COUNT, head % HEAD_COUNT, 0));
  };
  #pragma omp parallel if (group_count * key_count >= MIN_PARALLEL_KEYS)
  {
    #pragma omp for nowait
    for (int64_t task = 0; task < group_count * chunk_count; task++) {
      const int64_t head = task / chunk_count * HEADS_PER_KEY_HEAD, start = task % chunk_count * CHUNK_SIZE;
      attend_to_chunk(q, k, v, mask, scale, head / HEAD_COUNT, head % HEAD_COUNT, start,
                      std::min<int64_t>(CHUNK_SIZE, key_count - start), &partials[task * HEADS_PER_KEY_HEAD]);
      if (chunk_count == 1) merge_group(task);
    }
    if (chunk_count != 1) {
      #pragma omp barrier
      #pragma omp for nowait
      for (int64_t group = 0; group < group_count; group++) merge_group(group);
    }
  }
}
"""

# Each vector lane is one query, so the softmax needs no horizontal reduction, and keys and values need no repacking.
_PREFILL_KERNEL = """
#define QFX_UNROLL _Pragma("GCC unroll 16")
constexpr int MAX_VECTORS = LANES == 16 ? 4 : 2, BLOCK_QUERIES = MAX_VECTORS * LANES;
constexpr int CHUNK_SIZE = 96, MICROKERNEL_ROWS = 6;
constexpr int MIN_SCORES = 1024;  // for a parallel region
using QueryVector = float[BLOCK_QUERIES];

inline void transpose(const float* src, int64_t src_stride, float* dst, int64_t dst_stride, int rows, int columns) {
  for (int r = 0; r < rows; r += LANES)
    for (int c = 0; c < columns; c += LANES) {
      const float* src_tile = src + r * src_stride + c;
      float* dst_tile = dst + c * dst_stride + r;
      if (r + LANES <= rows && c + LANES <= columns)
        at::vec::transpose_mxn<float, LANES, LANES>(src_tile, src_stride, dst_tile, dst_stride);
      else
        at::vec::transpose_mxn<float>(
            src_tile, src_stride, dst_tile, dst_stride, std::min(LANES, rows - r), std::min(LANES, columns - c));
    }
}

// out[r] = out[r] * beta + sum(a[r * m_stride + i * k_stride] * b[i] for i < k), for r < m and V vectors of queries.
// A null `beta` is zero.
template <int V, int R = MICROKERNEL_ROWS> void multiply(
    const float* a, int64_t m_stride, int64_t k_stride, const QueryVector* b, int m, int k, QueryVector* out,
    const float* beta) {
  for (; m >= R; m -= R, a += R * m_stride, out += R) {
    Vector sums[R][V];
    QFX_UNROLL for (int r = 0; r < R; r++) QFX_UNROLL for (int v = 0; v < V; v++)
      sums[r][v] = beta ? Vector::loadu(out[r] + v * LANES) * Vector::loadu(beta + v * LANES) : Vector(0.f);
    int i = 0;
    do {
      Vector b_row[V];
      QFX_UNROLL for (int v = 0; v < V; v++) b_row[v] = Vector::loadu(b[i] + v * LANES);
      QFX_UNROLL for (int r = 0; r < R; r++) QFX_UNROLL for (int v = 0; v < V; v++)
        sums[r][v] = at::vec::fmadd(Vector(a[r * m_stride + i * k_stride]), b_row[v], sums[r][v]);
    } while (++i < k);
    QFX_UNROLL for (int r = 0; r < R; r++) QFX_UNROLL for (int v = 0; v < V; v++) sums[r][v].store(out[r] + v * LANES);
  }
  if constexpr (R > 1) multiply<V, R == MICROKERNEL_ROWS ? 4 : R / 2>(a, m_stride, k_stride, b, m, k, out, beta);
}

// Copies the mask for keys [start, start + count) and `query_count` queries into `bias`, transposed.
inline void load_mask(
    const float* rows, const Mask& mask, int query_count, int64_t start, int count, QueryVector* bias) {
  if (mask.key_stride == 1) return transpose(rows + start, mask.row_stride, bias[0], BLOCK_QUERIES, query_count, count);
  for (int p = 0; p < count; p++)
    for (int i = 0; i < query_count; i++) bias[p][i] = rows[i * mask.row_stride + (start + p) * mask.key_stride];
}

// Computes one head's output for queries [first, first + query_count), which fit in V vectors.
template <int V> void attend_block(
    const Input& q, const Input& k, const Input& v, const Mask& mask, const View<float>& out, float scale, int64_t b,
    int64_t head, int64_t first, int query_count, int64_t key_count) {
  alignas(64) QueryVector queries[HEAD_DIM], outputs[VALUE_DIM], scores[CHUNK_SIZE], bias[CHUNK_SIZE], maxima,
      denominators = {}, rescales;
  if (query_count < V * LANES) {  // zero the unused lanes, since subnormals in them would be slow
    std::fill_n(queries[0], HEAD_DIM * BLOCK_QUERIES, 0.f);
    if (mask.data) std::fill_n(bias[0], std::min<int64_t>(CHUNK_SIZE, key_count) * BLOCK_QUERIES, 0.f);
  }
  transpose(q.row(b, head, first), q.row_stride, queries[0], BLOCK_QUERIES, query_count, HEAD_DIM);
  std::fill_n(maxima, BLOCK_QUERIES, NEG_INF);
  if (IS_CAUSAL) key_count = std::min(key_count, first + query_count);
  for (int64_t start = 0; start < key_count; start += CHUNK_SIZE) {
    const int count = std::min<int64_t>(CHUNK_SIZE, key_count - start);
    multiply<V>(k.row(b, head / HEADS_PER_KEY_HEAD, start), k.row_stride, 1, queries, count, HEAD_DIM, scores, nullptr);
    if (mask.data) load_mask(mask.row(b, head, first), mask, query_count, start, count, bias);
    for (int lane = 0; lane < V * LANES; lane += LANES) {
      const Vector old_max = Vector::loadu(maxima + lane), lanes = Vector::arange(0.f, 1.f);
      Vector max = old_max;
      for (int p = 0; p < count; p++) {
        Vector score = Vector::loadu(scores[p] + lane) * Vector(scale);
        if (mask.data) score = score + Vector::loadu(bias[p] + lane);
        const int64_t masked = start + p - first - lane;  // the number of lanes whose query precedes this key
        if (IS_CAUSAL && masked > 0) score = Vector::blendv(score, Vector(NEG_INF), lanes < Vector(float(masked)));
        score.store(scores[p] + lane), max = at::vec::maximum(max, score);
      }
      const Vector shift = Vector::blendv(max, Vector(0.f), max == Vector(NEG_INF));
      const Vector rescale = (old_max - shift).exp_u20();
      // `exp_u20` does not propagate NaN, so `shift - shift` adds it back.
      Vector denominator = Vector::loadu(denominators + lane) * rescale + (shift - shift);
      for (int p = 0; p < count; p++) {
        const Vector weight = (Vector::loadu(scores[p] + lane) - shift).exp_u20();
        weight.store(scores[p] + lane), denominator = denominator + weight;
      }
      max.store(maxima + lane), denominator.store(denominators + lane), rescale.store(rescales + lane);
    }
    const float* values = v.row(b, head / HEADS_PER_KEY_HEAD, start);
    multiply<V>(values, 1, v.row_stride, scores, VALUE_DIM, count, outputs, start ? rescales : nullptr);
  }
  for (int lane = 0; lane < V * LANES; lane += LANES) {
    const Vector denominator = Vector::loadu(denominators + lane), inverse = Vector(1.f) / denominator;
    for (int i = 0; i < VALUE_DIM; i++)  // if every key is masked the result is zero, as in ATen
      Vector::blendv(Vector::loadu(outputs[i] + lane) * inverse, Vector(0.f), denominator == Vector(0.f))
          .store(outputs[i] + lane);
  }
  transpose(outputs[0], BLOCK_QUERIES, out.row(b, head, first), out.row_stride, VALUE_DIM, query_count);
}

void attend(const Input q, const Input k, const Input v, const Mask mask, const View<float> out, float scale,
            int64_t batch_size, int64_t query_count, int64_t key_count) {
  const int64_t block_count = (query_count + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
  #pragma omp parallel for schedule(dynamic) if (batch_size * HEAD_COUNT * query_count * key_count >= MIN_SCORES)
  for (int64_t task = 0; task < batch_size * HEAD_COUNT * block_count; task++) {
    // Later blocks are scheduled first, since they have the most keys under a causal mask.
    const int64_t head = task / block_count, first = (block_count - 1 - task % block_count) * BLOCK_QUERIES;
    const int count = std::min<int64_t>(BLOCK_QUERIES, query_count - first);
    auto kernel = count > LANES ? attend_block<2> : attend_block<1>;
    if (count > 2 * LANES) kernel = attend_block<MAX_VECTORS>;
    kernel(q, k, v, mask, out, scale, head / HEAD_COUNT, head % HEAD_COUNT, first, count, key_count);
  }
}
"""
