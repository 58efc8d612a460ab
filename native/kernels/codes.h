// Weights of fewer bits than a dot takes: how their codes lie in memory, and the loop that turns
// them into bytes on their way to it. The formats that use this say what the bytes are worth.
//
//   a matrix:  kStreams planes, then the factors (scales and the like) of each panel in turn
//   a plane:   every kStreams-th block of the matrix, for the reason in formats/plain.h
//   a block:   a panel's codes for kCodeBlock inputs
#pragma once

constexpr int kCodeSteps = 8;
constexpr Index kCodeBlock = 4 * kCodeSteps, kGroupBlocks = kGroup / kCodeBlock;
// How far ahead weights are fetched: in bytes of each plane for a lone tile, in groups for more.
constexpr Index kLoneLookahead = 4096 / kStreams, kGroupsAhead = 2;

// The 17 lines keep the planes in different sets of the cache.
INLINE Index padded_plane(Index bytes) { return round_up(bytes, 4096) + 17 * kLineBytes; }

// A block is as large as kBits steps of bytes. Each of the first four holds the low nibbles of two
// steps, and the others hold the higher bits, so that shifts and masks alone make a step of bytes.
template <int kBits>
struct Codes {
  static constexpr Index kBlockBytes = kBits * kStepBytes;
  static constexpr int kHighBits = kBits - 4;
  static constexpr std::uint32_t kHighMask = 0x10101010u * ((1 << kHighBits) - 1);

  static INLINE Bits read(const Byte* block, int step, int v) {
    const auto packed = [&](int i) {
      return load<Bits>(block + i * kStepBytes + v * sizeof(Bits));
    };
    if constexpr (kBits == 8) return packed(step);
    const Bits low = packed(step / 2) >> step % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kBits == 4) return low;
    const Bits high = packed(4 + step * kHighBits / 8);
    const int shift = step * kHighBits % 8 - 4;
    return low | ((shift < 0 ? high << -shift : high >> shift) & kHighMask);
  }

  static INLINE void write(Byte* block, Index lane, const std::uint8_t* codes) {
    std::uint32_t packed[kBits] = {};
    UNROLL for (int step = 0; step < kCodeSteps; ++step) {
      const auto four = load<std::uint32_t>(codes + 4 * step);
      if constexpr (kBits == 8) {
        packed[step] = four;
      } else {
        packed[step / 2] |= (four & 0x0f0f0f0f) << step % 2 * 4;
        if constexpr (kBits > 4) {
          packed[4 + step * kHighBits / 8] |= (four & kHighMask) >> 4 << step * kHighBits % 8;
        }
      }
    }
    UNROLL for (int i = 0; i < kBits; ++i) store(block + i * kStepBytes + 4 * lane, packed[i]);
  }
};

// The blocks of the group that a thread will come to soon. Each tile that works on the present
// group takes a share in fetching them, so that the wait for memory overlaps all of that work.
struct Lookahead {
  const Byte* blocks[kGroupBlocks];
  Index steps, apart;  // how many a block takes up, and the bytes from one to the next
  Index begin = 0, end = 0, share = 0;

  INLINE void divide(Index tiles) { share = ceil_div(steps, tiles); }
  INLINE void next_share() { begin = end, end = min(end + share, steps); }
  INLINE void fetch(Index block) const {
    const Byte* step = blocks[block] + begin * apart;
    for (Index i = begin; i < end; ++i, step += apart) Prefetcher{step, 0}.fetch<2>(0);
  }
};

template <int kBits>
struct CodedPanel {
  static constexpr Index kBlockBytes = Codes<kBits>::kBlockBytes;

  Index count, first, plane_bytes;
  Byte* data;

  CodedPanel(const Matrix& matrix, Index panel)
      : count(round_up(matrix.inputs, kBlock) / kCodeBlock),
        first(panel * count),
        plane_bytes(padded_plane(ceil_div(matrix.panels * count, kStreams) * kBlockBytes)),
        data(matrix.data) {}

  INLINE Byte* block(Index i) const {
    const std::size_t number = first + i;
    return data + number % kStreams * plane_bytes + number / kStreams * kBlockBytes;
  }
  // Fetches a block's worth of what lies further on. Taking a part from each plane, and not one
  // whole block, keeps all the streams moving, and reads a tenth to a third faster.
  INLINE void prefetch_beyond(Index i) const {
    constexpr Index kPartBytes = kBlockBytes / kStreams;
    const Byte* part = data + (first + i) * kPartBytes + kLoneLookahead;
    UNROLL for (int plane = 0; plane < kStreams; ++plane, part += plane_bytes) {
      UNROLL for (Index j = 0; j < kPartBytes; j += kLineBytes) __builtin_prefetch(part + j);
    }
  }
  Byte* all_factors() const { return data + kStreams * plane_bytes; }
};

// Where a tile gets its weights: source(block) readies a block of the group, and gives a function
// from (step, vector) to its bytes. This one has them in the cache, laid out as plain steps.
struct ExpandedGroup {
  const Byte* bytes;
  const Lookahead& ahead;

  INLINE auto operator()(Index block) const {
    ahead.fetch(block);
    return [steps = bytes + block * kCodeSteps * kStepBytes](int step, int v) {
      return load<Bits>(steps + step * kStepBytes + v * sizeof(Bits));
    };
  }
};

// Calls add(rows, inputs, products) for each group of inputs, and makes outputs of the products.
// Taking a group with all the rows, and not a tile with all the groups, keeps its weights in L1.
template <class Rounding, class Add>
INLINE void by_groups(const Linear& linear, Range rows, Index panel, Add add) {
  constexpr Index kMostRows = 128;
  const Index all = round_up(linear.matrix.inputs, kBlock);
  Products products[kMostRows];
  configure_amx_for<(Rounding::kCount < 4 * kAmxSteps ? Rounding::kCount : 4 * kAmxSteps)>(
      rows.end - rows.begin);
  for (Index first = rows.begin; first < rows.end; first += kMostRows) {
    const Range some{first, min(first + kMostRows, rows.end)};
    __builtin_memset(products, 0, (some.end - first) * sizeof(Products));
    for (Index begin = 0; begin < all; begin += kGroup) {
      add(some, Range{begin, min(begin + kGroup, all)}, products);
    }
    finish<true, Rounding>(linear, some, panel, products);
  }
}

// The `linear` of a format, which is an object made for one panel. It has
//
//   kBits, Rounding   and `to_bytes`, which maps codes to what its dot takes
//   factors(inputs)   whatever else it needs to know about a group's weights
//   add<kRows>        adds a tile's products with a group
//   add_expanded      the same for any number of rows
template <class Format>
void multiply_coded(const Linear& linear, Range rows, Index index, Panel) {
  using Rounding = typename Format::Rounding;
  using Code = Codes<Format::kBits>;
  constexpr int kLoneRows = kOnAmx<Int8Dot> ? kLeastAmxRows - 1 : kTileRows;
  const Format format(linear.matrix, index);
  const CodedPanel<Format::kBits> panel(linear.matrix, index);
  prefetch_scales(linear.matrix, index);
  const auto decoded = [&](const Byte* block) {
    return
        [&format, block](int step, int v) { return format.to_bytes(Code::read(block, step, v)); };
  };

  by_groups<Rounding>(linear, rows, index, [&](Range some, Range inputs, Products* products) {
    const auto prepared = Prepared<Rounding>(linear, some.begin).from_input(inputs.begin);
    const Index first = inputs.begin / kCodeBlock, blocks = inputs.end / kCodeBlock - first;
    const Index height = some.end - some.begin;
    const auto factors = format.factors(inputs);
    // A lone tile decodes the weights in registers. Several, or AMX, take them from the cache.
    if (height <= kLoneRows) {
      const auto source = [&](Index b) {
        panel.prefetch_beyond(first + b);
        return decoded(panel.block(first + b));
      };
      return with_height<kLoneRows>(height, [&](auto tile_rows) {
        Format::template add<tile_rows>(prepared, blocks, source, factors, products);
      });
    }
    Lookahead ahead{{}, Format::kBits, kStepBytes};
    alignas(kLineBytes) Byte expanded[kGroup * kPanelWidth];
    for (Index b = 0; b < blocks; ++b) {
      ahead.blocks[b] =
          panel.block(first + b) + kGroupBlocks / kStreams * Code::kBlockBytes * kGroupsAhead;
      const auto bytes = decoded(panel.block(first + b));
      UNROLL for (int step = 0; step < kCodeSteps; ++step) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          store(expanded + (b * kCodeSteps + step) * kStepBytes + v * sizeof(Bits), bytes(step, v));
        }
      }
    }
    Format::add_expanded(prepared, height, blocks, expanded, ahead, factors, products);
  });
}

// An `add_expanded` that calls `Sums::add` for each tile of vectors.
template <class Sums, class Inputs, class Factors>
NOINLINE void add_by_tiles(const Inputs& inputs, Index rows, Index blocks, const Byte* expanded,
                           Lookahead& ahead, const Factors& factors, Products* products) {
  ahead.divide(ceil_div(rows, kTileRows));
  for_each_tile({0, rows}, [&](Index row, auto height) {
    ahead.next_share();
    Sums::template add<height>(inputs.from_row(row), blocks, ExpandedGroup{expanded, ahead},
                               factors, products + row);
  });
}

// One output's bytes for some inputs, less `offset`.
template <class Format, int kBits>
INLINE void read_levels(const Format& format, const CodedPanel<kBits>& panel, Index lane,
                        Range inputs, int offset, std::int8_t* levels) {
  for (Index i = inputs.begin; i < inputs.end; i += kCodeBlock) {
    UNROLL for (int step = 0; step < kCodeSteps; ++step) {
      const Bits codes = Codes<kBits>::read(panel.block(i / kCodeBlock), step, lane / kLanes);
      const Bits bytes = Bits(Bytes(format.to_bytes(codes)) - std::uint8_t(offset));
      store<std::uint32_t>(levels + i - inputs.begin + 4 * step, bytes[lane % kLanes]);
    }
  }
}
