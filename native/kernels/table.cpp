// Compiled once per instruction set, with INFERRY_ISA naming the table that it defines.
//
// All else here has internal linkage and calls no library code. An inline function shared with
// another file could be emitted with this file's instructions, and then run on a CPU without them.
#include <initializer_list>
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
#if defined(INFERRY_AMX_MODEL)
#include "isa/amx_model.h"
#elif defined(INFERRY_PORTABLE)
#include "isa/portable.h"
#elif defined(INFERRY_AMX)
#include "isa/amx.h"
#elif defined(__AVX512VNNI__)
#include "isa/avx512.h"
#elif defined(__AVX2__)
#include "isa/avx2.h"
#else
#include "isa/neon.h"
#endif

#include "functions.h"
#include "hadamard.h"
#include "tile.h"
#include "amx_tile.h"
#include "fixed_point.h"
#include "inputs.h"
#include "outputs.h"
#include "codes.h"
#include "amx_linear.h"
#include "formats/plain.h"
#include "formats/low_bits.h"
#include "formats/blocks.h"
#include "rows.h"
#include "low_rank.h"
#include "pages.h"
#include "softmax.h"
#include "attention.h"
#include "amx_attention.h"
#include "recurrent.h"
#include "draw.h"
// clang-format on

template <class Dot>
constexpr CacheKernels cache_kernels() {
  using P = Pages<Dot>;
  using A = std::conditional_t<kOnAmx<Dot>, AmxAttention<Dot>, VectorAttention<Dot>>;
  return {A::kRowsPerCall, P::head_bytes,   A::scratch_bytes,
          P::write_kv,     P::write_all_kv, A::attend};
}

}  // namespace

namespace tables {
extern const Kernels INFERRY_ISA;
const Kernels INFERRY_ISA = {
    NAME_OF(INFERRY_ISA),
    kPanelWidth,
    {
        Plain<Fp32Dot>::kKernels,
        Plain<Bf16Dot>::kKernels,
        Plain<Int8Dot>::kKernels,
        LowBits<EvenLevels>::kKernels,
        LowBits<NormalLevels>::kKernels,
        Blocks<OwnLevels<4>, 32>::kKernels,
        Blocks<OwnLevels<4>, 16>::kKernels,
        Blocks<TabledLevels, 32>::kKernels,
        Blocks<OwnLevels<5>, 32>::kKernels,
        Blocks<OwnLevels<6>, 16>::kKernels,
        Blocks<OwnLevels<8>, 32>::kKernels,
    },
    {cache_kernels<Fp32Dot>(), cache_kernels<Bf16Dot>(), cache_kernels<ByteCacheDot>()},
    read_row,
    round_to_bfloat16,
    norm,
    rotate,
    multiply,
    add_scaled,
    low_rank,
    soft_cap,
    convolve,
    delta_rule,
    draw,
};
}  // namespace tables
}  // namespace inferry
