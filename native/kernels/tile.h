// The inner loop of vector instructions: a few rows of inputs times one panel, with the sums held
// in registers.
//
// A panel is kPanelWidth outputs wide. Each of its steps holds one 32-bit lane per output, with
// that output's weights for the next one, two or four inputs. The inputs are broadcast, so there
// are no horizontal sums, and a row's arithmetic is the same in a tile of any height.
#pragma once

constexpr Index kPanelWidth = kPanelVectors * kLanes;
constexpr Index kStepBytes = 4 * kPanelWidth;
constexpr Index kLineBytes = 64;

// A row's products with one panel.
using Products = Floats[kPanelVectors];

template <class Dot, int kRows>
struct Tile {
  typename Dot::Sum sums[kRows][kPanelVectors] = {};

  // The step's weights are lanes(0) to lanes(kPanelVectors).
  template <class Lanes>
  INLINE void add_lanes(const Byte* inputs, Index stride, Index step, Lanes lanes) {
    UNROLL for (int pass = 0; pass < Dot::kPasses; ++pass) {
      Bits weights[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) { weights[v] = Dot::unpack(lanes(v), pass); }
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

  template <int kLocality = 3>  // 2 leaves L1 alone
  INLINE void fetch(Index offset) const {
    __builtin_prefetch(next + offset, 0, kLocality);
    if (kStepBytes > kLineBytes) __builtin_prefetch(next + offset + kLineBytes, 0, kLocality);
  }
  INLINE void step() { fetch(0), next += bytes_per_step; }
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

// Stores floats as the inputs of a dot of 16 or 32 bits.
INLINE void store_inputs(float* to, Floats x) { store(to, x); }
INLINE void store_inputs(std::uint16_t* to, Floats x) { store(to, to_bfloat16(x)); }
INLINE void store_inputs(std::int16_t* to, Floats x) {
  store(to, convert<std::int16_t>(round_to_ints(x)));
}

// The type that such a dot keeps a weight in.
template <class Dot>
using Weight = std::conditional_t<Dot::kPasses == 2, std::uint16_t, typename Dot::Input>;

// Writes read(0) to read(count) down one output's lanes of a panel: lane_of(step).
template <class Dot, class Read, class LaneOf>
INLINE void store_column(Read read, Index count, LaneOf lane_of) {
  for (Index i = 0; i < count; i += kLanes) {
    Weight<Dot> weights[kLanes];
    store_inputs(weights, read(i));
    UNROLL for (int j = 0; j < kLanes; j += Dot::kWeights) {
      store(lane_of((i + j) / Dot::kWeights), load<std::uint32_t>(weights + j));
    }
  }
}
