// The inner loop of AMX: up to 32 rows of inputs times one panel. Sixteen steps of a panel (see
// tile.h) are two of AMX's registers side by side, so nothing is laid out specially for it.
//
// A register always has 16 rows. Those beyond the wanted ones are read from whatever follows, and
// their sums are dropped: no row affects another.
#pragma once

constexpr Index kAmxRows = 32, kAmxSteps = 16;
// Fewer rows of bytes are quicker on vectors. In bfloat16 those would round differently.
constexpr Index kLeastAmxRows = 5;

// Registers 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
template <class Dot, bool kTall>
struct AmxTile {
  using Unit = TileUnit<Dot>;
  static constexpr Index kRows = kTall ? kAmxRows : kAmxRows / 2;
  static_assert(!kOnAmx<Dot> || (kPanelWidth == 32 && kRows <= kMostTileRows));

  INLINE AmxTile() {
    Unit::template zero<0>(), Unit::template zero<1>();
    if (kTall) Unit::template zero<2>(), Unit::template zero<3>();
  }

  // Adds as many steps as AMX is configured for. They lie `apart` bytes from each other.
  // kAgain says that the rest of the inputs' lines is wanted next.
  template <bool kAgain = false>
  INLINE void add(const Byte* inputs, Index stride, const Byte* lanes, Index apart = kStepBytes) {
    load_inputs<4, kAgain>(inputs, stride);
    Unit::template load<6>(lanes, apart);
    Unit::template add<Dot, 0, 4, 6>();
    Unit::template load<7>(lanes + kStepBytes / 2, apart);
    Unit::template add<Dot, 1, 4, 7>();
    if (!kTall) return;
    load_inputs<5, kAgain>(inputs + 16 * stride, stride);
    Unit::template add<Dot, 2, 5, 6>();
    Unit::template add<Dot, 3, 5, 7>();
  }

  // Writes kRows rows of 32 sums.
  INLINE void store(void* to, Index stride = kStepBytes) {
    Byte* top = static_cast<Byte*>(to);
    Unit::template store<0>(top, stride), Unit::template store<1>(top + kStepBytes / 2, stride);
    if (!kTall) return;
    Byte* bottom = top + 16 * stride;
    Unit::template store<2>(bottom, stride),
        Unit::template store<3>(bottom + kStepBytes / 2, stride);
  }

 private:
  template <int kTile, bool kAgain>
  static INLINE void load_inputs(const Byte* inputs, Index stride) {
    if constexpr (kAgain) Unit::template load<kTile>(inputs, stride);
    else Unit::template stream<kTile>(inputs, stride);
  }
};

// Calls body(first_row, rows, tall) for each tile, with `tall` as a compile-time constant.
template <class Body>
INLINE void for_each_amx_tile(Range rows, Body&& body) {
  for (Index row = rows.begin; row < rows.end; row += kAmxRows) {
    const Index height = min(kAmxRows, rows.end - row);
    if (height > kAmxRows / 2) body(row, height, std::true_type{});
    else body(row, height, std::false_type{});
  }
}

template <Index kDepth, class Dot = Int8Dot>
INLINE void configure_amx_for([[maybe_unused]] Index rows) {
  if constexpr (kOnAmx<Dot>) {
    if (rows >= kLeastAmxRows) TileUnit<Dot>::template configure<kDepth>();
  }
}
