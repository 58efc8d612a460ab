// AMX in plain loops, after Intel's description of each instruction. It is built for the checks
// alone, which can then run the tile code on any CPU.
#pragma once

constexpr int kLanes = 4;
constexpr int kPanelVectors = 8;  // a panel is two of AMX's registers wide
constexpr int kTileRows = 1;
constexpr int kStreams = 1;

#include "../vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

#include "../float_dots.h"

struct Bf16Dot {
  using Input = std::uint16_t;
  static constexpr int kWeights = 2, kPasses = 1;
};

using Int16Dot = WidenedInt16Dot;

struct Int8Dot : WideSums<Ints> {
  using Input = std::int8_t;
  static constexpr int kWeights = 4, kPasses = 1, kOffset = 0;
  static INLINE Bits unpack(Bits lane, int) { return lane; }
  static NOINLINE Sum add(Sum sum, Bits weights, Bits inputs) {
    for (int bit = 0; bit < 32; bit += 8) {
      sum += (Ints(weights << bit) >> 24) * (Ints(inputs << bit) >> 24);
    }
    return sum;
  }
  static INLINE std::uint32_t start(const Input*, Index) { return 0; }
};

template <int kBits>
using CodeDot = Int8Dot;
template <>
constexpr bool kOnAmx<Int8Dot> = true;
template <>
constexpr bool kOnAmx<Bf16Dot> = true;

struct Amx {
  using Register = Byte[16][64];
  static inline thread_local Register registers[8];
  static inline thread_local int depth = 0;  // the bytes of inputs that a multiply takes

  template <int kDepth = 64>
  static void configure() {
    depth = kDepth;
  }
  static Register& at(int tile) {
    if (!depth) __builtin_trap();  // as the CPU would
    return registers[tile];
  }

  template <int kTile>
  static void zero() {
    __builtin_memset(at(kTile), 0, sizeof(Register));
  }
  template <int kTile>
  static NOINLINE void load(const void* from, Index stride) {
    const int rows = kTile < 6 ? 16 : depth / 4, bytes = kTile < 6 ? depth : 64;
    for (int r = 0; r < rows; ++r)
      __builtin_memcpy(at(kTile)[r], (const Byte*)from + r * stride, bytes);
  }
  template <int kTile>
  static void stream(const void* from, Index stride) {
    load<kTile>(from, stride);
  }
  template <int kTile>
  static NOINLINE void store(void* to, Index stride) {
    for (int r = 0; r < 16; ++r) __builtin_memcpy((Byte*)to + r * stride, at(kTile)[r], 64);
  }
  template <class Dot, int kSums, int kInputs, int kWeights>
  static void add() {
    multiply<Dot::kWeights == 4>(at(kSums), at(kInputs), at(kWeights));
  }

  template <bool kBytes>
  static NOINLINE void multiply(Register& sums, const Register& inputs, const Register& weights) {
    const auto lanes = [](const Byte* from) { return inferry::load<Bits>(from); };
    for (int r = 0; r < 16; ++r) {
      for (int byte = 0; byte < 64; byte += sizeof(Bits)) {
        Ints total = Ints(lanes(sums[r] + byte));
        Floats even{}, odd{};
        for (int step = 0; step < depth / 4; ++step) {
          const Bits w = lanes(weights[step] + byte);
          const Bits x = Bits{} + inferry::load<std::uint32_t>(inputs[r] + 4 * step);
          if constexpr (kBytes) {
            total = Int8Dot::add(total, w, x);
          } else {
            even += Floats(w << 16) * Floats(x << 16);
            odd += Floats(w & 0xffff0000) * Floats(x & 0xffff0000);
          }
        }
        inferry::store(sums[r] + byte, kBytes ? total : Ints(Floats(total) + (even + odd)));
      }
    }
  }
};
template <class Dot>
struct TileUnit : Amx {};
