"""Generates call sites: the C++ that calls a GEMM library.

The library holds every loop, and is built once per format. A call site holds only its sizes and an epilogue callback,
and receives the library's address as an argument, so it builds as quickly as a pointwise kernel.
"""

from collections.abc import Sequence

import torch

from ...formats import ROW_ALIGNMENT, WeightSpec

CPP_TYPES = {torch.float32: "float", torch.bfloat16: "at::BFloat16", torch.float16: "at::Half"}
_INPUT_TYPES = {torch.float32: "FLOAT32", torch.bfloat16: "BFLOAT16", torch.float16: "FLOAT16"}
SIZE_NAMES = ("m", "k", "x_stride", "padded_k", "group_size")
EPILOGUE_WIDTH = 8 * ROW_ALIGNMENT  # the most output columns per epilogue call, and the accumulators' row stride

# The include guard is needed because Inductor may put several kernels in one file.
DECLARATIONS = f"""#ifndef QFX_INTERFACE
#define QFX_INTERFACE
#include <cstdint>
namespace qfx {{
constexpr int EPILOGUE_WIDTH = {EPILOGUE_WIDTH};
enum InputType {{ {", ".join(_INPUT_TYPES.values())} }};
// Rows [first_row, first_row + n) of a weight with `row_count` rows, and its inner tensors.
struct WeightSlice {{ const void* tensors[4]; int64_t row_count, first_row, n; }};
// `count` is -1 if the GEMM is not grouped.
struct GroupedGemmOffsets {{ const int64_t* group_offsets; const int64_t* first_rows; int64_t count = -1; }};
// The results for one rectangle of a slice's output. If `is_gated`, `up_accumulators` are the second slice's.
struct EpilogueArguments {{
  float *accumulators, *up_accumulators; int64_t slice_index, m_start, m_end, n_start, n_end;
}};
struct GemmProblem {{
  const void* x; InputType x_type; int64_t {", ".join(SIZE_NAMES)};
  const WeightSlice* slices; int64_t slice_count; bool is_gated; GroupedGemmOffsets groups;
  void (*epilogue)(const void* context, const EpilogueArguments&); const void* context;
}};
template <class F> inline void run_gemm(int64_t library_address, GemmProblem problem, const F& epilogue) {{
  problem.epilogue = [](const void* f, const EpilogueArguments& args) {{ (*static_cast<const F*>(f))(args); }};
  problem.context = &epilogue;
  reinterpret_cast<void (*)(const GemmProblem*)>(library_address)(&problem);
}}
}}
#endif
"""
CALL_SITE_HEADER = f"#include <torch/csrc/inductor/cpp_prefix.h>\n{DECLARATIONS}"

_SWIGLU = f"""
  for (int64_t row = 0; row < m_end - m_start; row++) {{
#if INDUCTOR_USE_VECTOR_TYPES()
    using Vector = at::vec::Vectorized<float>;
    for (int64_t i = row * {EPILOGUE_WIDTH}; i < row * {EPILOGUE_WIDTH} + n_end - n_start; i += Vector::size()) {{
      const Vector gate = Vector::loadu(accumulators + i);
      (gate / (Vector(1.f) + gate.neg().exp()) * Vector::loadu(args.up_accumulators + i)).store(accumulators + i);
    }}
#else
    for (int64_t i = row * {EPILOGUE_WIDTH}; i < row * {EPILOGUE_WIDTH} + n_end - n_start; i++)
      accumulators[i] = accumulators[i] / (1.f + std::exp(-accumulators[i])) * args.up_accumulators[i];
#endif
  }}"""


def get_gemm_sizes(spec: WeightSpec, m: object, x_stride: object) -> tuple[object, ...]:
    """Returns the values of `SIZE_NAMES`."""
    return m, spec.column_count, x_stride, spec.padded_column_count, spec.group_size


def generate_weight_slice(pointers: Sequence[str], row_count: object, first_row: object, n: object) -> str:
    """Returns the initializer of a `qfx::WeightSlice`. The arguments are C++ expressions."""
    return f"{{{{{', '.join(pointers)}}}, {row_count}, {first_row}, {n}}}"


def generate_gemm_call(
    library_address: str,
    x: str,
    dtype: torch.dtype,
    sizes: Sequence[object],
    slices: Sequence[str],
    epilogue: str,
    groups: Sequence[str] = (),
    is_gated: bool = False,
) -> str:
    """Returns statements that run a GEMM. `epilogue` can read `accumulators`, their bounds, and `args`.

    `groups` are the fields of a `qfx::GroupedGemmOffsets`. If `is_gated`, `epilogue` gets the SwiGLU of two `slices`.
    """
    return f"""const qfx::WeightSlice slices[] = {{{", ".join(slices)}}};
qfx::run_gemm({library_address}, {{{x}, qfx::{_INPUT_TYPES[dtype]}, {", ".join(f"int64_t({size})" for size in sizes)},
    slices, {len(slices)}, {str(is_gated).lower()}, {{{", ".join(groups)}}}}},
    [&](const qfx::EpilogueArguments& args) {{
  float* const accumulators = args.accumulators;
  const int64_t m_start = args.m_start, m_end = args.m_end, n_start = args.n_start, n_end = args.n_end;\
{_SWIGLU if is_gated else ""}
{epilogue}
}});"""


def generate_store_epilogue(y: str, n: object, bias: str | None = None) -> str:
    """Returns an epilogue that adds `bias` and stores to `y`, a contiguous matrix with `n` columns."""
    return f"""
  for (int64_t row = m_start; row < m_end; row++) {{
    const float* values = accumulators + (row - m_start) * {EPILOGUE_WIDTH};
    #pragma omp simd
    for (int64_t i = 0; i < n_end - n_start; i++)
      {y}[row * {n} + n_start + i] = values[i]{f" + float({bias}[n_start + i])" if bias else ""};
  }}"""
