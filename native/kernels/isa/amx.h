// AMX, beside AVX-512. The instructions are written out, since GCC 12's intrinsics don't tell it
// that loading the configuration reads memory, nor that storing a tile writes it.
#pragma once

#include "avx512.h"

// AMX multiplies signed bytes, and saves a correction by it. For a few rows VNNI is quicker, and
// comes to the same sums.
struct Int8Dot : VnniDot {
  static constexpr int kOffset = 0;
  static INLINE Bits unpack(Bits lane, int) { return lane ^ 0x80808080; }
};
template <>
constexpr bool kOnAmx<Int8Dot> = true;
template <>
constexpr bool kOnAmx<VnniDot> = true;
template <>
constexpr bool kOnAmx<Bf16Dot> = true;

// Eight registers of 16 rows. A row of sums has 64 bytes.
struct Amx {
  // A multiply then takes kDepth bytes of each row of inputs. Another library on this thread may
  // have set other shapes since the last call.
  template <Byte kDepth = 64>
  static INLINE void configure() {
    constexpr Byte kSteps = kDepth / 4;
    // clang-format off
    alignas(64) static constexpr Byte kWanted[64] = {
        1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,                  // the palette
        64, 0, 64, 0, 64, 0, 64, 0, kDepth, 0, kDepth, 0, 64, 0, 64, 0,  // the bytes in a row
        0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
        16, 16, 16, 16, 16, 16, kSteps, kSteps};                         // the rows
    // clang-format on
    __m512i present;
    asm volatile("sttilecfg %0" : "=m"(present));
    if (_mm512_cmpneq_epi64_mask(present, _mm512_load_si512(kWanted))) {
      asm volatile("ldtilecfg %0" : : "m"(kWanted));
    }
  }

  template <int kTile>
  static INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static INLINE void load(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  // The same for what will not be read again soon, and so should push nothing out of L1.
  template <int kTile>
  static INLINE void stream(const void* from, Index stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static INLINE void store(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  template <class Dot, int kSums, int kInputs, int kWeights>
  static INLINE void add() {
    if constexpr (std::is_same_v<Dot, VnniDot>) {  // whose weights are unsigned
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs),
                   "i"(kWeights));
    } else if constexpr (Dot::kWeights == 4) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs),
                   "i"(kWeights));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs),
                   "i"(kWeights));
    }
  }
};
template <class Dot>
struct TileUnit : Amx {};
