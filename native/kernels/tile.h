// The one inner loop: a few rows of inputs times one panel, with the sums held in registers.
//
// A panel is kPanelWidth outputs wide. Each of its steps holds one 32-bit lane per output, with
// that output's weights for the next one, two or four inputs. The inputs are broadcast, so there
// are no horizontal sums, and a row's arithmetic is the same in a tile of any height.
#pragma once

constexpr Index kPanelWidth = kPanelVectors * kLanes;
constexpr Index kStepBytes = 4 * kPanelWidth;
constexpr Index kLineBytes = 64;

template <class Dot, int kRows>
struct Tile {
  typename Dot::Sum sums[kRows][kPanelVectors] = {};

  INLINE void add_step(const Byte* inputs, Index stride, const Byte* panel, Index step) {
    UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass) {
      Bits weights[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        weights[v] = Dot::unpack(load<Bits>(panel + step * kStepBytes + v * sizeof(Bits)), pass);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Byte* input = inputs + r * stride + 4 * (step * Dot::kPasses + pass);
        const Bits broadcast = Bits{} + load<std::uint32_t>(input);
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = Dot::add(sums[r][v], weights[v], broadcast);
        }
      }
    }
  }
};

// Calls body(row, vector) for each sum of a tile.
template <int kRows, class Body>
INLINE void for_each_sum(Body&& body) {
  UNROLL for (int r = 0; r < kRows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) body(r, v);
  }
}

// Fetches memory that will be needed soon, a little at each step of a tile, so that the wait for it
// overlaps the arithmetic.
struct Prefetcher {
  const Byte* next;
  Index bytes_per_step;  // at most kStepBytes

  INLINE void step() {
    __builtin_prefetch(next);
    if constexpr (kStepBytes > kLineBytes) __builtin_prefetch(next + kLineBytes);
    next += bytes_per_step;
  }
};

template <int kRows = kTileRows, class Body>
INLINE void with_height(Index rows, Body&& body) {
  if (rows == kRows) body(std::integral_constant<int, kRows>{});
  else if constexpr (kRows > 1) with_height<kRows - 1>(rows, body);
}

// Cuts rows into tiles of nearly equal height, and calls body(first_row, height) for each, with the
// height as a compile-time constant.
template <class Body>
INLINE void for_each_tile(Range rows, Body&& body) {
  Index row = rows.begin;
  for (Index left = ceil_div(rows.end - row, kTileRows); left > 0; --left) {
    const Index height = rows.end - row == left * kTileRows ? kTileRows : (rows.end - row) / left;
    with_height(height, [&](auto constant) { body(row, constant); });
    row += height;
  }
}

// Stores floats as the inputs of a floating-point dot.
INLINE void store_inputs(float* to, Floats x) { store(to, x); }
INLINE void store_inputs(std::uint16_t* to, Floats x) { store(to, to_bfloat16(x)); }

// The type that a floating-point dot keeps a weight in.
template <class Dot>
using Weight = std::conditional_t<Dot::kWeights == 1, float, std::uint16_t>;

// Writes `count` floats down one output's lanes of a floating-point panel, and zeros after them up
// to a whole vector.
template <class Dot>
INLINE void store_column(Byte* column, const float* values, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    Weight<Dot> weights[kLanes];
    store_inputs(weights, load_some(values + i, count - i));
    UNROLL for (int j = 0; j < kLanes; j += Dot::kWeights) {
      store(column + (i + j) / Dot::kWeights * kStepBytes, load<std::uint32_t>(weights + j));
    }
  }
}
