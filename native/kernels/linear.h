// Linear layers: preparing inputs, and their product with packed weights (see weights.h).
//
// A prepared row holds the inputs, then a RowHeader, then a GroupHeader for each kGroup inputs.
#pragma once

// How far ahead a lone tile prefetches in each plane.
constexpr Index kLookahead = kStreams > 1 ? 512 : 4096;

struct RowHeader {
  float shift;  // input . center, which every output gets back
};
template <class Dot, bool = kSumsRuns<Dot>>
struct GroupHeaderOf {
  float scale;
  std::int32_t excess;  // what the dot's kOffset adds to each sum
};
template <class Dot>
struct GroupHeaderOf<Dot, true> {
  float scale;
  std::uint32_t starts[kGroup / 4 / Dot::kRunSteps];
};

template <class Dot>
struct LinearKernels {
  using Input = typename Dot::Input;
  using GroupHeader = GroupHeaderOf<Dot>;
  using Packed = PackedPanel<Dot>;
  static constexpr bool kGrouped = kQuantized<Dot> || kFixedPoint<Dot>;

  static Index input_bytes(Index inputs) { return round_up(inputs, kBlock) * sizeof(Input); }

  static Index prepared_bytes(Index inputs) {
    const Index headers = sizeof(RowHeader) + ceil_div(inputs, kGroup) * sizeof(GroupHeader);
    // An odd number of lines keeps the rows of a tile in different sets of the cache.
    return (ceil_div(input_bytes(inputs) + headers, kLineBytes) | 1) * kLineBytes;
  }

  // Converts read(0) to read(inputs), which is padded with zeros.
  template <class Read>
  static INLINE void convert_row(Read read, Index inputs, Input* out, Byte* headers) {
    const Index padded = round_up(inputs, kBlock);
    for (Index begin = 0; begin < padded; begin += kGroup, headers += sizeof(GroupHeader)) {
      const Index count = min(kGroup, padded - begin);
      const auto read_group = [&](Index i) { return read(begin + i); };
      GroupHeader& header = *reinterpret_cast<GroupHeader*>(headers);
      if constexpr (!kQuantized<Dot>) {
        header.scale = to_inputs(read_group, count, out + begin);
      } else {
        alignas(kLineBytes) float flat[kGroup];
        float largest = flatten_outliers(read_group, count, flat);
        if constexpr (kSumsRuns<Dot>)
          largest = Dot::template full_scale<true>(flat, count, largest);
        const float factor = inverse_scale(largest);
        Bits total{};
        for (Index i = 0; i < count; i += kLanes) {
          const Ints rounded = round_to_ints(load(flat + i) * factor);
          store(out + begin + i, convert<Input>(rounded));
          total += Bits(rounded);
        }
        header.scale = largest / 127;
        if constexpr (kSumsRuns<Dot>) {
          for (Index run = 0; run < count / 4 / Dot::kRunSteps; ++run) {
            header.starts[run] = Dot::start(out + begin + run * 4 * Dot::kRunSteps);
          }
        } else {
          header.excess =
              Bits(round_to_ints(splat(sum_of(to_floats(Ints(total))))))[0] * Dot::kOffset;
        }
      }
    }
  }

  static void prepare(const Matrix& matrix, const float* row, Byte* prepared) {
    const Index inputs = matrix.inputs;
    Byte* header = prepared + input_bytes(inputs);
    const auto convert = [&](auto read) {
      convert_row(read, inputs, reinterpret_cast<Input*>(prepared), header + sizeof(RowHeader));
    };
    const auto padded = [&](const float* values, Index i) {
      return load_some(values + i, inputs - i);
    };
    Floats shift{};
    if (matrix.center) {
      for (Index i = 0; i < inputs; i += kLanes) {
        shift = fma(padded(row, i), padded(matrix.center, i), shift);
      }
      convert([&](Index i) { return padded(row, i) * padded(matrix.spread, i); });
    } else if (inputs % kBlock) {
      convert([&](Index i) { return padded(row, i); });
    } else {
      convert([&](Index i) { return load(row + i); });
    }
    store(header, RowHeader{sum_of(shift)});
  }

  static INLINE const GroupHeader& group_at(const Byte* header) {
    return *reinterpret_cast<const GroupHeader*>(header);
  }

  // A tile's way through its panel, and through what it prefetches.
  struct Walk {
    const Byte* lanes;
    Index plane_bytes;
    Prefetcher prefetcher;
    Index prefetched_plane_bytes;

    // Adds the next step of each plane.
    template <class Tile>
    INLINE void add_to(Tile& tile, const Byte* inputs, Index stride, Index step) {
      UNROLL for (int plane = 0; plane < kStreams; ++plane) {
        prefetcher.fetch(plane * prefetched_plane_bytes);
        tile.add_step(inputs, stride, step + plane, lanes + plane * plane_bytes);
      }
      lanes += kStepBytes, prefetcher.next += prefetcher.bytes_per_step;
    }
  };

  // Calls take(row, vector, sum) for each sum of a tile over one group's steps.
  template <int kRows, class Take>
  static INLINE void sum_group(const Byte* inputs, const Byte* header, Index stride, Range steps,
                               Walk& walk, Take take) {
    if constexpr (kSumsRuns<Dot>) {
      Ints totals[kRows][kPanelVectors];
      for_each_sum<kRows>([&](int r, int v) { totals[r][v] = Ints{}; });
      for (Index step = steps.begin, run = 0; step < steps.end; step += Dot::kRunSteps, ++run) {
        Tile<Dot, kRows> tile;
        for_each_sum<kRows>(
            [&](int r, int v) { tile.sums[r][v] += group_at(header + r * stride).starts[run]; });
        static_assert(Dot::kRunSteps == kStreams);
        walk.add_to(tile, inputs + 4 * step, stride, 0);
        for_each_sum<kRows>([&](int r, int v) { totals[r][v] += Dot::widen(tile.sums[r][v]); });
      }
      for_each_sum<kRows>([&](int r, int v) { take(r, v, to_floats(totals[r][v])); });
    } else {
      Tile<Dot, kRows> tile;
      for (Index step = steps.begin; step < steps.end; step += kStreams) {
        walk.add_to(tile, inputs, stride, step);
      }
      for_each_sum<kRows>([&](int r, int v) {
        auto sum = tile.sums[r][v];
        if constexpr (kQuantized<Dot>) {
          if constexpr (Dot::kOffset != 0) sum -= group_at(header + r * stride).excess;
        }
        take(r, v, to_floats(sum));
      });
    }
  }

  template <int kRows>
  static NOINLINE void multiply(const Linear& linear, Index row, const Walk& start,
                                Floats (*products)[kPanelVectors]) {
    const Index stride = linear.input_stride, all_steps = Packed::steps(linear.matrix.inputs);
    const Byte* inputs = linear.input + row * stride;
    const Byte* header = inputs + input_bytes(linear.matrix.inputs) + sizeof(RowHeader);
    const Index group_steps = kGrouped ? kGroup / Dot::kWeights : all_steps;
    Walk walk = start;
    for (Index begin = 0; begin < all_steps; begin += group_steps, header += sizeof(GroupHeader)) {
      const Range group{begin, min(begin + group_steps, all_steps)};
      sum_group<kRows>(inputs, header, stride, group, walk, [&](int r, int v, Floats sum) {
        if constexpr (kGrouped) {
          const float scale = group_at(header + r * stride).scale;
          sum = fma(sum, splat(scale), begin ? products[r][v] : Floats{});
        }
        products[r][v] = sum;
      });
    }
  }

  // Turns the products of some rows and one panel into outputs.
  static NOINLINE void finish(const Linear& linear, Range rows, Index panel_index,
                              const Packed& panel, const Floats (*products)[kPanelVectors]) {
    constexpr int kHalf = kPanelVectors / 2;
    Floats scales[kPanelVectors], biases[kPanelVectors];
    __builtin_memcpy(scales, panel.scales, kStepBytes);
    __builtin_memcpy(biases, panel.biases(), kStepBytes);
    const Byte* headers = linear.input + input_bytes(linear.matrix.inputs);
    const Index input_stride = linear.input_stride;
    const Rows output = linear.output, residual = linear.residual;
    const bool gated = linear.gated;
    const Index column = panel_index * (gated ? kPanelWidth / 2 : kPanelWidth);

    with_activation<kQuantized<Dot>>(linear.activation, [&](auto activate) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float shift = load<RowHeader>(headers + row * input_stride).shift;
        const auto affine = [&](int v) {
          return fma(products[row - rows.begin][v], scales[v], biases[v] + shift);
        };
        const auto emit = [&](int v, Floats y) {
          if (residual.data) y += load(residual.data + row * residual.stride + column + v * kLanes);
          store(output.data + row * output.stride + column + v * kLanes, y);
        };
        if (gated) {
          UNROLL for (int v = 0; v < kHalf; ++v) emit(v, activate(affine(v)) * affine(kHalf + v));
        } else {
          UNROLL for (int v = 0; v < kPanelVectors; ++v) emit(v, activate(affine(v)));
        }
      }
    });
  }

  static void linear(const Linear& linear, Range rows, Index panel_index, Panel upcoming) {
    const Packed panel(linear.matrix, panel_index), next(upcoming.matrix, upcoming.index);
    const Prefetcher scales{next.scales, 0};
    scales.fetch(0), scales.fetch(kStepBytes);
    // A lone tile streams its panel from memory. Several tiles find theirs in the cache, and share
    // the work of fetching the next.
    const Index tiles = ceil_div(rows.end - rows.begin, kTileRows);
    const Packed& ahead = tiles == 1 ? panel : next;
    const Prefetcher share{ahead.start + (tiles == 1 ? kLookahead : 0),
                           ceil_div(kStepBytes, tiles)};
    const Index share_bytes = Packed::steps(linear.matrix.inputs) / kStreams * share.bytes_per_step;
    Walk walk{panel.start, panel.plane_bytes, share, ahead.plane_bytes};
    for_each_tile(rows, [&](Index row, auto height) {
      Floats products[height][kPanelVectors];
      multiply<height>(linear, row, walk, products);
      finish(linear, {row, row + height}, panel_index, panel, products);
      walk.prefetcher.next += share_bytes;
    });
  }
};
