// Linear layers: packing weights, preparing inputs, and their product.
//
//   a panel:         its steps (see tile.h), then a scale and a bias for each output
//   a prepared row:  the inputs, then a RowHeader, then in int8 a GroupHeader for each group
//
// In int8, weights and inputs first pass through a Hadamard transform, which flattens their
// outliers. Then weights are scaled per output, and inputs per group of kGroup.
#pragma once

constexpr Index kGroup = 4 * kBlock;
constexpr Index kLookahead = PF_AHEAD;  // how far ahead a lone tile prefetches its own panel

struct RowHeader {
  float shift;  // input . center, which every output gets back
};
struct GroupHeader {
  float scale;
  std::int32_t excess;  // what the dot's kOffset adds to each sum
};

template <class Dot>
struct LinearKernels {
  using Input = typename Dot::Input;
  static constexpr bool kQuantized = Dot::kWeights == 4;

  static Index steps(Index inputs) { return round_up(inputs, kBlock) / Dot::kWeights; }
  static Index input_bytes(Index inputs) { return round_up(inputs, kBlock) * sizeof(Input); }
  static Index panel_bytes(Index inputs) { return (steps(inputs) + 2) * kStepBytes; }

  static Index prepared_bytes(Index inputs) {
    const Index headers = sizeof(RowHeader) + ceil_div(inputs, kGroup) * sizeof(GroupHeader);
    // An odd number of lines keeps the rows of a tile in different sets of the cache.
    return (ceil_div(input_bytes(inputs) + headers, kLineBytes) | 1) * kLineBytes;
  }

  static float inverse_scale(float largest) { return largest > 1e-30f ? 127 / largest : 0; }

  static void pack(const Matrix& matrix, Index slot, float* row, float bias) {
    const Index padded = round_up(matrix.inputs, kBlock);
    Byte* column = matrix.data + slot / kPanelWidth * matrix.panel_bytes + slot % kPanelWidth * 4;
    if (matrix.center) {
      for (Index i = 0; i < matrix.inputs; ++i) {
        row[i] = (row[i] - matrix.center[i]) / matrix.spread[i];
      }
    }
    float scale = 1;
    if constexpr (kQuantized) {
      const float largest = flatten_outliers(row, padded);
      scale = largest / (127 * kBlock);
      const float factor = inverse_scale(largest);
      Bits shifts;
      for (int i = 0; i < kLanes; ++i) shifts[i] = Dot::kShifts[i % 4];
      for (Index i = 0; i < padded; i += kLanes) {
        Bits lanes = (Bits(round_to_ints(load(row + i) * factor) + Dot::kOffset) & 0xff) << shifts;
        lanes |= Bits(exchange<1>(Floats(lanes)));
        lanes |= Bits(exchange<2>(Floats(lanes)));
        UNROLL for (int j = 0; j < kLanes; j += 4) {
          store<std::uint32_t>(column + (i + j) / 4 * kStepBytes, lanes[j]);
        }
      }
    } else {
      store_column<Dot>(column, row, padded);
    }
    store(column + steps(matrix.inputs) * kStepBytes, scale);
    store(column + (steps(matrix.inputs) + 1) * kStepBytes, bias);
  }

  static INLINE GroupHeader quantize(float* values, Index count, Input* out) {
    const float largest = flatten_outliers(values, count);
    const float factor = inverse_scale(largest);
    Floats total{};
    for (Index i = 0; i < count; i += kLanes) {
      const Ints rounded = round_to_ints(load(values + i) * factor);
      store(out + i, __builtin_convertvector(rounded, Lanes<Input>));
      total += to_floats(rounded);
    }
    return {largest / 127, round_to_ints(splat(sum_of(total)))[0] * Dot::kOffset};
  }

  static void prepare(const Matrix& matrix, const float* row, Byte* prepared) {
    Input* out = reinterpret_cast<Input*>(prepared);
    Byte* headers = prepared + input_bytes(matrix.inputs);
    Floats shift{};
    for (Index begin = 0; begin < matrix.inputs; begin += kGroup) {
      const Index count = min(kGroup, round_up(matrix.inputs - begin, kBlock));
      alignas(kLineBytes) float group[kQuantized ? kGroup : 1];
      for (Index i = begin; i < begin + count; i += kLanes) {
        const Index left = matrix.inputs - i;
        Floats x = load_some(row + i, left);
        if (matrix.center) {
          shift = fma(x, load_some(matrix.center + i, left), shift);
          x *= load_some(matrix.spread + i, left);
        }
        if constexpr (kQuantized) store(group + i - begin, x);
        else store_inputs(out + i, x);
      }
      if constexpr (kQuantized) {
        store(headers + sizeof(RowHeader) + begin / kGroup * sizeof(GroupHeader),
              quantize(group, count, out + begin));
      }
    }
    store(headers, RowHeader{sum_of(shift)});
  }

  template <int kRows>
  static NOINLINE void multiply(const Linear& linear, Index row, const Byte* panel,
                                Prefetcher& shared, Floats (*products)[kPanelVectors]) {
    const Index stride = linear.input_stride, all_steps = steps(linear.matrix.inputs);
    const Byte* inputs = linear.input + row * stride;
    const Byte* header = inputs + input_bytes(linear.matrix.inputs) + sizeof(RowHeader);
    const Index group_steps = kQuantized ? kGroup / Dot::kWeights : all_steps;
    Prefetcher prefetcher = shared;
    for (Index begin = 0; begin < all_steps; begin += group_steps, header += sizeof(GroupHeader)) {
      Tile<Dot, kRows> tile;
      for (Index step = begin, end = min(begin + group_steps, all_steps); step < end; ++step) {
        prefetcher.step();
        tile.add_step(inputs, stride, panel, step);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          if constexpr (kQuantized) {
            const auto group = load<GroupHeader>(header + r * stride);
            auto sum = tile.sums[r][v];
            if constexpr (Dot::kOffset != 0) sum -= group.excess;
            products[r][v] =
                fma(to_floats(sum), splat(group.scale), begin ? products[r][v] : Floats{});
          } else {
            products[r][v] = tile.sums[r][v];
          }
        }
      }
    }
    shared = prefetcher;
  }

  // Turns the products of some rows and one panel into outputs.
  static INLINE void finish(const Linear& linear, Range rows, Index panel_index, const Byte* panel,
                            const Floats (*products)[kPanelVectors]) {
    const Byte* scales = panel + steps(linear.matrix.inputs) * kStepBytes;
    const Byte* headers = linear.input + input_bytes(linear.matrix.inputs);
    const int vectors = linear.gated ? kPanelVectors / 2 : kPanelVectors;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const float shift = load<RowHeader>(headers + row * linear.input_stride).shift;
      const auto affine = [&](int v) {
        const Byte* scale = scales + v * sizeof(Floats);
        return fma(products[row - rows.begin][v], load(scale), load(scale + kStepBytes) + shift);
      };
      for (int v = 0; v < vectors; ++v) {
        const Index column = (panel_index * vectors + v) * kLanes;
        Floats y = activate(linear.activation, affine(v));
        if (linear.gated) y *= affine(vectors + v);
        if (linear.residual.data)
          y += load(linear.residual.data + row * linear.residual.stride + column);
        store(linear.output.data + row * linear.output.stride + column, y);
      }
    }
  }

  static void linear(const Linear& linear, Range rows, Index panel_index, const Byte* upcoming) {
    const Byte* panel = linear.matrix.data + panel_index * linear.matrix.panel_bytes;
    // A lone tile streams its panel from memory. Several tiles find theirs in the cache, and share
    // the work of fetching the next.
    const Index tiles = ceil_div(rows.end - rows.begin, kTileRows);
    Prefetcher prefetcher{tiles == 1 ? panel + kLookahead : upcoming, ceil_div(kStepBytes, tiles)};
    for_each_tile(rows, [&](Index row, auto height) {
      Floats products[height][kPanelVectors];
      multiply<height>(linear, row, panel, prefetcher, products);
      finish(linear, {row, row + height}, panel_index, panel, products);
    });
  }
};
