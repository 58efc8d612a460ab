// Compiled once per instruction set, with INFERRY_ISA naming the table that it defines.
//
// All else here has internal linkage and calls no library code. An inline function shared with
// another file could be emitted with this file's instructions, and then run on a CPU without them.
#include <type_traits>
#include <utility>

#include "../kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define QUOTE(name) #name
#define NAME_OF(name) QUOTE(name)

namespace inferry {
namespace {

// clang-format off
#if defined(INFERRY_PORTABLE)
#include "isa/portable.h"
#elif defined(__AVX512VNNI__)
#include "isa/avx512.h"
#elif defined(__AVX2__)
#include "isa/avx2.h"
#else
#include "isa/neon.h"
#endif

#include "functions.h"
#include "tile.h"
#include "fixed_point.h"
#include "weights.h"
#include "linear.h"
#include "pages.h"
#include "attention.h"
#include "rows.h"
#include "draw.h"
// clang-format on

template <class WeightDot, class CacheDot>
constexpr PrecisionKernels precision_kernels() {
  using W = PackedPanel<WeightDot>;
  using L = LinearKernels<WeightDot>;
  using P = Pages<CacheDot>;
  using A = AttentionKernel<CacheDot>;
  return {W::matrix_bytes, L::prepared_bytes, W::pack,     L::prepare,      L::linear,
          P::head_bytes,   A::scratch_bytes,  P::remember, P::remember_all, A::attend};
}

}  // namespace

namespace tables {
extern const Kernels INFERRY_ISA;
const Kernels INFERRY_ISA = {
    NAME_OF(INFERRY_ISA),
    kPanelWidth,
    {precision_kernels<Fp32Dot, Fp32Dot>(), precision_kernels<Bf16Dot, Bf16Dot>(),
     precision_kernels<Int8Dot, Bf16Dot>()},
    read_row,
    round_to_bfloat16,
    norm,
    rotate,
    draw,
};
}  // namespace tables
}  // namespace inferry
