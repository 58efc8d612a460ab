// Preparing a row of inputs for a linear layer.
//
// A prepared row holds the inputs as a dot takes them, then a RowHeader, then a header for each run
// of inputs that was rounded to one scale. A format chooses a "rounding", which gives those:
//
//   Input, Header   their types
//   kCount          how many inputs a header is for
//   round           converts read(0) to read(count), and fills in their header
#pragma once

struct RowHeader {
  float shift;  // input . center, which every output gets back
};

INLINE float inverse_scale(float largest) { return largest > 1e-30f ? 127 / largest : 0; }

// For a dot of 16 or 32 bits.
template <class Dot>
struct WideInputs {
  using Input = typename Dot::Input;
  static constexpr Index kCount = kGroup;
  struct Header {
    float scale;
  };

  template <class Read>
  static INLINE void round(Read read, Index count, Input* out, Header& header) {
    header.scale = to_inputs(read, count, out);
  }
};

// For Int8Dot, after one of the transforms in hadamard.h.
struct ByteHeader {
  float scale;
  std::uint32_t starts[kGroup / 4 / Int8Dot::kRunSteps];
};
template <class Transform>
struct ByteInputs {
  using Input = Int8Dot::Input;
  using Header = ByteHeader;
  static constexpr Index kCount = kGroup;

  template <class Read>
  static INLINE void round(Read read, Index count, Input* out, Header& header) {
    alignas(kLineBytes) float flat[kGroup];
    const float largest =
        Int8Dot::full_scale<true>(flat, count, Transform::transform(read, count, flat));
    const float factor = inverse_scale(largest);
    for (Index i = 0; i < count; i += kLanes) {
      store(out + i, convert<Input>(round_to_ints(load(flat + i) * factor)));
    }
    header.scale = largest / 127;
    constexpr Index kRun = 4 * Int8Dot::kRunSteps;
    for (Index i = 0; i < count; i += kRun) {
      header.starts[i / kRun] = Int8Dot::start(out + i, min(kRun, count - i));
    }
  }
};

// Some consecutive prepared rows.
template <class Rounding>
struct Prepared {
  using Input = typename Rounding::Input;
  using Header = typename Rounding::Header;

  const Byte* inputs;
  const Byte* headers;
  Index stride;

  Prepared(const Linear& linear, Index row)
      : inputs(linear.input + row * linear.input_stride),
        headers(inputs + input_bytes(linear.matrix.inputs) + sizeof(RowHeader)),
        stride(linear.input_stride) {}

  // The same rows from another input on, which begins a header's run.
  INLINE Prepared from_input(Index input) const {
    Prepared rest = *this;
    rest.inputs += input * sizeof(Input);
    rest.headers += std::size_t(input) / Rounding::kCount * sizeof(Header);
    return rest;
  }
  INLINE Prepared from_row(Index row) const {
    Prepared rest = *this;
    rest.inputs += row * stride, rest.headers += row * stride;
    return rest;
  }
  INLINE const Header& header(Index row, Index run = 0) const {
    return reinterpret_cast<const Header*>(headers + row * stride)[run];
  }

  static Index input_bytes(Index inputs) { return round_up(inputs, kBlock) * sizeof(Input); }

  static Index row_bytes(Index inputs) {
    const Index runs = ceil_div(round_up(inputs, kBlock), Rounding::kCount);
    const Index bytes = input_bytes(inputs) + sizeof(RowHeader) + runs * sizeof(Header);
    // An odd number of lines keeps the rows of a tile in different sets of the cache.
    return (ceil_div(bytes, kLineBytes) | 1) * kLineBytes;
  }

  static void prepare(const Matrix& matrix, const float* row, Byte* prepared) {
    const Index inputs = matrix.inputs, all = round_up(inputs, kBlock);
    Byte* row_header = prepared + input_bytes(inputs);
    const auto round = [&](auto read) {
      Header* header = reinterpret_cast<Header*>(row_header + sizeof(RowHeader));
      for (Index begin = 0; begin < all; begin += Rounding::kCount) {
        Rounding::round([&](Index i) { return read(begin + i); },
                        min(Rounding::kCount, all - begin),
                        reinterpret_cast<Input*>(prepared) + begin, *header++);
      }
    };
    const auto padded = [&](Index i) { return load_some(row + i, inputs - i); };
    // The matrix's own vectors are padded with zeros.
    if (const std::int32_t* order = matrix.order) {
      round([&](Index i) {
        Floats x{};
        for (Index j = 0; j < min<Index>(kLanes, inputs - i); ++j) x[j] = row[order[i + j]];
        return x;
      });
    } else if (const float* spread = matrix.spread) {
      round([&](Index i) { return padded(i) * load(spread + i); });
    } else if (inputs % kBlock) {
      round(padded);
    } else {
      round([&](Index i) { return load(row + i); });
    }
    Floats shift{};
    for (Index i = 0; matrix.center && i < inputs; i += kLanes) {
      shift = fma(padded(i), load(matrix.center + i), shift);
    }
    store(row_header, RowHeader{sum_of(shift)});
  }
};

// The sums of a tile over one group of ByteInputs, taken in runs as long as Int8Dot allows.
template <class Transform, int kRows>
class GroupSums {
 public:
  INLINE explicit GroupSums(const Prepared<ByteInputs<Transform>>& rows) : rows_(rows) {
    if (!kShortRuns) start_run(0);
  }

  // Adds the step `first + offset`. `first` begins a run, and `offset` is known when compiling.
  template <class Lanes>
  INLINE void add(Index first, int offset, Lanes lanes) {
    if (kShortRuns && offset % kRunSteps == 0) start_run(std::size_t(first + offset) / kRunSteps);
    tile_.add_lanes(rows_.inputs, rows_.stride, first + offset, lanes);
    if (kShortRuns && offset % kRunSteps == kRunSteps - 1) {
      for_each_sum<kRows>([&](int r, int v) { totals_[r][v] += Int8Dot::widen(tile_.sums[r][v]); });
    }
  }

  INLINE Floats operator()(int r, int v) const {
    return to_floats(kShortRuns ? totals_[r][v] : Int8Dot::widen(tile_.sums[r][v]));
  }

 private:
  using Sum = Int8Dot::Sum;
  static constexpr int kRunSteps = Int8Dot::kRunSteps;
  static constexpr bool kShortRuns = kRunSteps < kGroup / 4;

  INLINE void start_run(Index run) {
    for_each_sum<kRows>(
        [&](int r, int v) { tile_.sums[r][v] = Sum(Bits{} + rows_.header(r).starts[run]); });
  }

  const Prepared<ByteInputs<Transform>> rows_;
  Tile<Int8Dot, kRows> tile_;
  decltype(Int8Dot::widen(Sum{})) totals_[kRows][kPanelVectors] = {};
};
