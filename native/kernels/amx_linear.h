// Linear layers on AMX.
#pragma once

// Where some steps lie: the bytes from one to the next, and from one kAmxSteps of them to the next.
struct AmxWeights {
  const Byte* start;
  Index apart, onward;
};

// Adds the products of some rows with one group's bytes, which have `scales` if kScaled. The sums
// are those of Int8Dot, and are scaled just as its tiles' are, so the two give the same bits.
template <class Dot, bool kScaled, class Inputs>
NOINLINE void add_group_on_amx(const Inputs& inputs, Index rows, Index count, AmxWeights weights,
                               const Floats* scales, Lookahead& ahead, Products* products) {
  Products factors{};
  if (kScaled) __builtin_memcpy(factors, scales, sizeof factors);
  // While AMX multiplies a tile, the vector units scale the sums of the one before.
  alignas(kLineBytes) Ints sums[kAmxRows][kPanelVectors];
  Range unscaled{0, 0};
  const auto scale_rows = [&](Index most) {
    const Index end = min(unscaled.end, unscaled.begin + most);
    for (Index& row = unscaled.begin; row < end; ++row) {
      const Floats scale = splat(inputs.header(row).scale);
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats sum = to_floats(sums[std::size_t(row) % kAmxRows][v]);
        products[row][v] = fma(kScaled ? sum * factors[v] : sum, scale, products[row][v]);
      }
    }
  };

  ahead.divide(ceil_div(rows, kAmxRows));
  for_each_amx_tile({0, rows}, [&](Index row, Index height, auto tall) {
    AmxTile<Dot, tall> tile;
    ahead.next_share();
    for (Index i = 0; i < count; i += 4 * kAmxSteps) {
      tile.add(inputs.inputs + row * inputs.stride + i, inputs.stride,
               weights.start + i / (4 * kAmxSteps) * weights.onward, weights.apart);
      ahead.fetch(i / kCodeBlock), ahead.fetch(i / kCodeBlock + 1);
      scale_rows(kAmxRows * 4 * kAmxSteps / kGroup);
    }
    scale_rows(kAmxRows);
    tile.store(sums);
    unscaled = {row, row + height};
  });
  scale_rows(kAmxRows);
}

// Floating-point sums need no scaling on the way, so they stay in AMX's registers to the end.
template <class Dot>
void multiply_bf16_on_amx(const Linear& linear, Range rows, Index panel, AmxWeights weights) {
  using Inputs = Prepared<WideInputs<Dot>>;
  constexpr Index kTurnsAhead = 4;
  const Index turns = Inputs::input_bytes(linear.matrix.inputs) / (4 * kAmxSteps);
  TileUnit<Dot>::configure();
  // A lone tile streams its panel from memory. Several share the planes of the next between them.
  const Index tiles = ceil_div(rows.end - rows.begin, kAmxRows), share = ceil_div(kAmxSteps, tiles);
  const Index lead = (tiles == 1 ? kTurnsAhead : turns) * weights.onward;
  for_each_amx_tile(rows, [&](Index row, Index height, auto tall) {
    const Inputs inputs(linear, row);
    const Index first = (row - rows.begin) / kAmxRows * share, end = min(first + share, kAmxSteps);
    AmxTile<Dot, tall> tile;
    for (Index turn = 0; turn < turns; ++turn) {
      const Byte* lanes = weights.start + turn * weights.onward;
      for (Index i = first; i < end; ++i) Prefetcher{lanes + lead, 0}.fetch<2>(i * weights.apart);
      tile.add(inputs.inputs + turn * 4 * kAmxSteps, inputs.stride, lanes, weights.apart);
    }
    alignas(kLineBytes) Products products[kAmxRows];
    tile.store(products);
    finish<false, WideInputs<Dot>>(linear, {row, row + height}, panel, products);
  });
}
