// fp32, bf16 and int8: weights that a dot multiplies just as they are stored.
//
// A matrix is kPlanes planes, each with every kPlanes-th step (see tile.h) of each panel. So a
// tile reads from several places in turn, and goes on from each of them in the next panel. Memory's
// latency limits one such stream, and a core fetches several side by side.
//
// In int8, weights and inputs first pass through a Hadamard transform. Integer weights are scaled
// per output, and inputs per group of kGroup.
#pragma once

template <class Dot>
struct Plain {
  static constexpr bool kBytes = Dot::kWeights == 4;
  using Rounding = std::conditional_t<kBytes, ByteInputs<WithinBlocks>, WideInputs<Dot>>;
  using Inputs = Prepared<Rounding>;

  // One of AMX's registers then takes a step from each plane.
  static constexpr int kPlanes = kOnAmx<Dot> ? kAmxSteps : kStreams;
  // How far ahead a lone tile prefetches in each plane.
  static constexpr Index kLookahead = kPlanes > 1 ? 512 : 4096;

  struct Steps {
    Index count, plane_bytes;
    Byte* start;

    Steps(const Matrix& matrix, Index panel)
        : count(round_up(matrix.inputs, kBlock) / Dot::kWeights),
          plane_bytes(padded_plane(matrix.panels * count / kPlanes * kStepBytes)),
          start(matrix.data + panel * count / kPlanes * kStepBytes) {}

    Byte* operator[](Index i) const {
      return start + i % kPlanes * plane_bytes + i / kPlanes * kStepBytes;
    }
  };

  static Index matrix_bytes(const Matrix& matrix) { return kPlanes * Steps(matrix, 0).plane_bytes; }

  static void pack(const Matrix& matrix, Index slot, float* row) {
    const Index padded = round_up(matrix.inputs, kBlock), lane = slot % kPanelWidth * 4;
    const Steps steps(matrix, slot / kPanelWidth);
    const auto read = [&](Index i) { return load(row + i); };
    float scale = 1;
    if constexpr (kBytes) {
      const float largest =
          Dot::template full_scale<false>(row, padded, WithinBlocks::transform(read, padded, row));
      const float factor = inverse_scale(largest);
      scale = largest / (127 * kBlock);
      for (Index i = 0; i < padded; i += kLanes) {
        const auto bytes = convert<std::int8_t>(round_to_ints(read(i) * factor));
        UNROLL for (int j = 0; j < kLanes; j += 4) {
          store(steps[(i + j) / 4] + lane,
                load<std::uint32_t>((const Byte*)&bytes + j) ^ Dot::kOffset * 0x01010101u);
        }
      }
    } else {
      if constexpr (kFixedPoint<Dot>) {
        scale = 0;
        for (Index begin = 0; begin < padded; begin += kGroup) {
          const float unit =
              unit_by_norm([&](Index i) { return read(begin + i); }, min(kGroup, padded - begin));
          if (unit > scale || unit != unit) scale = unit;
        }
      }
      const float factor = 1 / scale;
      store_column<Dot>([&](Index i) { return read(i) * factor; }, padded,
                        [&](Index step) { return steps[step] + lane; });
    }
    matrix.scales[slot] = scale;
  }

  static void unpack(const Matrix& matrix, Index slot, Index begin, float* group) {
    using Stored = std::conditional_t<kBytes, std::int8_t, Weight<Dot>>;
    const Index count = min(kGroup, round_up(matrix.inputs, kBlock) - begin);
    const Steps steps(matrix, slot / kPanelWidth);
    Stored weights[kGroup];
    for (Index i = 0; i < count; i += Dot::kWeights) {
      auto lane = load<std::uint32_t>(steps[(begin + i) / Dot::kWeights] + slot % kPanelWidth * 4);
      if constexpr (kBytes) lane ^= Dot::kOffset * 0x01010101u;
      store(weights + i, lane);
    }
    const auto read = [&](Index i) {
      const auto lanes = load<Lanes<Stored>>(weights + i);
      if constexpr (std::is_same_v<Stored, std::uint16_t>) return from_bfloat16(lanes);
      else return __builtin_convertvector(lanes, Floats);
    };
    if constexpr (kBytes) WithinBlocks::transform(read, count, group);
    else
      for (Index i = 0; i < count; i += kLanes) store(group + i, read(i));
  }

  // A tile's way through its panel, and through what it prefetches.
  struct Walk {
    const Byte* lanes;
    Index plane_bytes;
    Prefetcher prefetcher;
    Index prefetched_plane_bytes;

    // Calls add(first, plane, lanes) for each of the next steps, which is `first + plane`.
    template <class Add>
    INLINE void take(Index steps, Add add) {
      for (Index first = 0; first < steps; first += kPlanes) {
        UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          prefetcher.fetch(plane * prefetched_plane_bytes);
          add(first, plane, [step = lanes + plane * plane_bytes](int v) {
            return load<Bits>(step + v * sizeof(Bits));
          });
        }
        lanes += kStepBytes, prefetcher.next += prefetcher.bytes_per_step;
      }
    }
  };

  template <int kRows>
  static NOINLINE void multiply(const Linear& linear, Index row, const Walk& start,
                                Products* products) {
    constexpr bool kScaled = kBytes || kFixedPoint<Dot>;
    const Index all = round_up(linear.matrix.inputs, kBlock), run = kScaled ? kGroup : all;
    const Inputs whole(linear, row);
    Walk walk = start;
    for (Index begin = 0; begin < all; begin += run) {
      const Inputs rows = whole.from_input(begin);
      const Index steps = min(run, all - begin) / Dot::kWeights;
      const auto take = [&](auto sum_of) {
        for_each_sum<kRows>([&](int r, int v) {
          Floats sum = sum_of(r, v);
          if (kScaled)
            sum = fma(sum, splat(rows.header(r).scale), begin ? products[r][v] : Floats{});
          products[r][v] = sum;
        });
      };
      if constexpr (kBytes) {
        static_assert(Dot::kRunSteps == kPlanes || Dot::kRunSteps == kGroup / 4);
        GroupSums<WithinBlocks, kRows> sums(rows);
        walk.take(steps,
                  [&](Index first, int plane, auto lanes) { sums.add(first, plane, lanes); });
        take([&](int r, int v) { return sums(r, v); });
      } else {
        Tile<Dot, kRows> tile;
        walk.take(steps, [&](Index first, int plane, auto lanes) {
          tile.add_lanes(rows.inputs, rows.stride, first + plane, lanes);
        });
        take([&](int r, int v) { return to_floats(tile.sums[r][v]); });
      }
    }
  }

  static void multiply_on_vectors(const Linear& linear, Range rows, Index panel, Panel upcoming) {
    const Steps steps(linear.matrix, panel), next(upcoming.matrix, upcoming.index);
    // A lone tile streams its panel from memory. Several tiles find theirs in the cache, and share
    // the work of fetching the next.
    const Index tiles = ceil_div(rows.end - rows.begin, kTileRows);
    const Steps& ahead = tiles == 1 ? steps : next;
    const Prefetcher share{ahead.start + (tiles == 1 ? kLookahead : 0),
                           ceil_div(kStepBytes, tiles)};
    Walk walk{steps.start, steps.plane_bytes, share, ahead.plane_bytes};
    for_each_tile(rows, [&](Index row, auto height) {
      Products products[height];
      multiply<height>(linear, row, walk, products);
      finish<kBytes, Rounding>(linear, {row, row + height}, panel, products);
      walk.prefetcher.next += steps.count / kPlanes * share.bytes_per_step;
    });
  }

  static void linear(const Linear& linear, Range rows, Index panel, Panel upcoming) {
    prefetch_scales(upcoming.matrix, upcoming.index);
    if constexpr (!kOnAmx<Dot>) {
      multiply_on_vectors(linear, rows, panel, upcoming);
    } else if constexpr (!kBytes) {
      const Steps steps(linear.matrix, panel);
      multiply_bf16_on_amx<Dot>(linear, rows, panel, {steps.start, steps.plane_bytes, kStepBytes});
    } else if (rows.end - rows.begin < kLeastAmxRows) {
      multiply_on_vectors(linear, rows, panel, upcoming);
    } else {
      const Steps steps(linear.matrix, panel);
      by_groups<Rounding>(linear, rows, panel, [&](Range some, Range inputs, Products* products) {
        const Byte* group = steps[inputs.begin / 4];
        Lookahead ahead{{}, kCodeSteps, steps.plane_bytes};
        UNROLL for (int b = 0; b < kGroupBlocks; ++b) {
          ahead.blocks[b] =
              group + (steps[kGroupsAhead * kGroup / 4 + b * kCodeSteps] - steps.start);
        }
        add_group_on_amx<Dot, false>(Inputs(linear, some.begin).from_input(inputs.begin),
                                     some.end - some.begin, inputs.end - inputs.begin,
                                     {group, steps.plane_bytes, kStepBytes}, nullptr, ahead,
                                     products);
      });
    }
  }

  static constexpr FormatKernels kKernels{0,       matrix_bytes, Inputs::row_bytes, pack,
                                          nullptr, unpack,       Inputs::prepare,   linear};
};
