// Attention over paged keys and values (see pages.h). Both products run on the tile that linear
// layers use, and a query reads every key, its own too, as the cache rounded it.
//
// In fixed point, a key's weight takes on the unit of its value. Weights are then converted a group
// at a time, so that one heavy key can't round a long tail of light ones away. Groups begin at
// multiples of kGroup in the sequence, wherever a step or a window begins.
#pragma once

template <class Dot>
class AttentionKernel {
  using Input = typename Dot::Input;
  using P = Pages<Dot>;

 public:
  static Index scratch_bytes(Index head_width, Index context) {
    const Index row = P::padded(head_width) + stride_for(context) + groups_for(context);
    return (kTileRows * row + stride_for(context)) * sizeof(float);
  }

  // Attends for the span's tokens with all the heads that share `kv_head`. A row is one such head
  // of one token.
  static void attend(const Attention& layer, const Span& span, Index kv_head, Byte* scratch) {
    const AttentionKernel kernel(layer, span, kv_head, reinterpret_cast<float*>(scratch));
    for_each_tile({0, span.tokens * kernel.heads_}, [&](Index first, auto height) {
      float totals[height];
      kernel.score<height>(first);
      if constexpr (kFixedPoint<Dot>) {
        if (first == 0) kernel.gather_value_units();
      }
      for (int r = 0; r < height; ++r) totals[r] = kernel.weigh(first + r, r);
      kernel.mix<height>(first, totals);
    });
  }

 private:
  static Index stride_for(Index keys) { return round_up(keys, kPageTokens) + 16; }
  static Index groups_for(Index keys) { return keys / kGroup + 2; }

  AttentionKernel(const Attention& layer, const Span& span, Index kv_head, float* scratch)
      : layer_(layer),
        span_(span),
        kv_head_(kv_head),
        heads_(layer.heads / layer.kv_heads),
        first_page_(seen_by(0).begin / kPageTokens),
        first_key_(first_page_ * kPageTokens),
        keys_(span.keys - first_key_),
        pages_(ceil_div(keys_, kPageTokens)),
        stride_(stride_for(keys_)),
        queries_(scratch),
        scores_(queries_ + kTileRows * P::padded(layer.head_width)),
        value_units_(scores_ + kTileRows * stride_),
        weight_units_(value_units_ + stride_) {}

  // In the sequence. All else counts keys from the start of the first page that the span sees.
  Range seen_by(Index row) const {
    if (layer_.window == 0) return {0, span_.keys};
    const Index end = span_.position + row / heads_ + 1;
    return {max<Index>(0, end - layer_.window), end};
  }

  typename P::Head page(Index i) const { return {layer_, span_, first_page_ + i, kv_head_}; }
  Index head_of(Index row) const { return kv_head_ * heads_ + row % heads_; }
  float* part_of(const Rows& array, Index row) const {
    return array.data + (span_.row + row / heads_) * array.stride +
           head_of(row) * layer_.head_width;
  }

  // Calls body(group, keys). A floating-point dot needs only one group.
  template <class Body>
  INLINE void for_each_group(Body body) const {
    for (Index group = 0, begin = 0, end; begin < keys_; ++group, begin = end) {
      end = kFixedPoint<Dot> ? min(keys_, begin + kGroup - (first_key_ + begin) % kGroup) : keys_;
      body(group, Range{begin, end});
    }
  }

  template <int kRows>
  NOINLINE void score(Index first) const {
    const Index width = layer_.head_width, padded = P::padded(width);
    float units[kRows];
    for (int r = 0; r < kRows; ++r) {
      const auto read = [query = part_of(layer_.queries, first + r), width](Index i) {
        return load_some(query + i, width - i);
      };
      units[r] = to_inputs(read, padded, reinterpret_cast<Input*>(queries_) + r * padded);
    }
    // A low tile leaves registers for others, and memory is read faster from several places at
    // once.
    constexpr int kAtOnce = kStreams * kRows <= kTileRows ? kStreams : 1;
    Index i = 0;
    for (; i + kAtOnce <= pages_; i += kAtOnce) score_pages<kRows, kAtOnce>(i, units);
    for (; i < pages_; ++i) score_pages<kRows, 1>(i, units);
  }

  template <int kRows, int kPages>
  INLINE void score_pages(Index first, const float* units) const {
    const Index width = layer_.head_width, steps = P::key_steps(width), stride = stride_;
    const Byte* queries = reinterpret_cast<const Byte*>(queries_);
    const Byte* panels[kPages];
    const float* key_units[kPages];
    Prefetcher prefetchers[kPages];
    for (int p = 0; p < kPages; ++p) {
      const Index next = first + p + kPages;
      panels[p] = page(first + p).keys, key_units[p] = page(first + p).key_units();
      prefetchers[p] = {next < pages_ ? page(next).keys : page(next - pages_).values(), kStepBytes};
    }
    float* scores = scores_ + first * kPageTokens;
    for (Index key = 0; key < kPageTokens; key += kPanelWidth) {
      Tile<Dot, kRows> tiles[kPages];
      for (Index step = 0; step < steps; ++step) {
        UNROLL for (int p = 0; p < kPages; ++p) {
          prefetchers[p].step();
          tiles[p].add_step(queries, P::padded(width) * sizeof(Input), step, panels[p]);
          panels[p] += kStepBytes;
        }
      }
      UNROLL for (int p = 0; p < kPages; ++p) {
        for_each_sum<kRows>([&](int r, int v) {
          Floats score = to_floats(tiles[p].sums[r][v]);
          if constexpr (kFixedPoint<Dot>) {
            score = score * units[r] * load(key_units[p] + key + v * kLanes);
          }
          store(scores + r * stride + p * kPageTokens + key + v * kLanes, score);
        });
      }
    }
    for (Prefetcher& prefetcher : prefetchers) {
      for (Index unit = 0; unit < P::kUnitBytes; unit += kStepBytes) prefetcher.step();
    }
  }

  void gather_value_units() const {
    for (Index i = 0; i < pages_; ++i) {
      __builtin_memcpy(value_units_ + i * kPageTokens, page(i).value_units(), P::kUnitBytes / 2);
    }
    for (Index i = keys_; i % kLanes; ++i) value_units_[i] = 0;  // an earlier owner's
  }

  INLINE void add_bias(Index row, float* __restrict scores, Range seen) const {
    const Index reach = layer_.reach, own = span_.position + row / heads_ - first_key_;
    const float* bias = layer_.bias + head_of(row) * (2 * reach + 1);
    Index i = seen.begin;
    for (const Index end = min(seen.end, own - reach); i < end; ++i) scores[i] += bias[0];
    for (const Index end = min(seen.end, own + reach); i < end; ++i) {
      scores[i] += bias[reach + i - own];
    }
    for (; i < seen.end; ++i) scores[i] += bias[2 * reach];
  }

  // Turns the scores of a row, the tile's r-th, into unnormalised probabilities, in place and as
  // inputs. Returns their sum.
  NOINLINE float weigh(Index row, int r) const {
    float* scores = scores_ + r * stride_;
    const Index count = round_up(keys_, kLanes);
    Range seen = seen_by(row);
    seen.begin -= first_key_, seen.end -= first_key_;
    if (layer_.bias) add_bias(row, scores, seen);
    for (Index i = 0; i < seen.begin; ++i) scores[i] = -kInfinity;
    for (Index i = seen.end; i < count; ++i) scores[i] = -kInfinity;

    Floats largest = splat(-kInfinity), total{};
    for (Index i = 0; i < count; i += kLanes) largest = max(largest, load(scores + i));
    const float top = max_of(largest), scale = layer_.scale * kLog2E;
    const auto weight_of = [&](Index i) {
      const Floats weight = exp2((load(scores + i) - top) * scale);
      total += weight;
      return weight;
    };
    Input* weights = reinterpret_cast<Input*>(scores);
    if constexpr (kFixedPoint<Dot>) {
      for_each_group([&](Index group, Range keys) {
        const Index first = keys.begin;
        const float* value_units = value_units_ + first;
        const auto weigh = [&](Index i) {
          const Floats weight = weight_of(first + i) * load(value_units + i);
          store(scores + first + i, weight);
          return weight;
        };
        const float unit = unit_by_norm(weigh, keys.end - first);
        store_in_units([&](Index i) { return load(scores + first + i); }, keys.end - first, unit,
                       weights + first);
        weight_units_[group * kTileRows + r] = unit;
      });
    } else {
      to_inputs(weight_of, count, weights);
    }
    return sum_of(total);
  }

  template <int kRows>
  NOINLINE void mix(Index first, const float* totals) const {
    const Index width = layer_.head_width, stride = stride_ * sizeof(float);
    const Byte* weights = reinterpret_cast<const Byte*>(scores_);
    float* outputs[kRows];
    for (int r = 0; r < kRows; ++r) outputs[r] = part_of(layer_.output, first + r);
    for (Index column = 0; column < width; column += kPanelWidth) {
      const Index offset = column / kPanelWidth * P::kValuePanelBytes;
      Floats sums[kRows][kPanelVectors] = {};
      for_each_group([&](Index group, Range keys) {
        Tile<Dot, kRows> tile;
        for (Index key = keys.begin; key < keys.end; key += kPageTokens) {
          const Index i = key / kPageTokens;
          const Byte* panel = page(i).values() + offset;
          // After the last page comes the first page's next panel, or else the next head's keys.
          const Byte* next =
              i + 1 < pages_ ? page(i + 1).values() : page(0).values() + P::kValuePanelBytes;
          Prefetcher prefetcher{next + offset, kStepBytes};
          const Index steps = ceil_div(min(kPageTokens, keys.end - key), Dot::kWeights);
          for (Index step = 0; step < steps; ++step) {
            prefetcher.step();
            tile.add_step(weights + key * sizeof(Input), stride, step, panel + step * kStepBytes);
          }
        }
        for_each_sum<kRows>([&](int r, int v) {
          Floats sum = to_floats(tile.sums[r][v]);
          if constexpr (kFixedPoint<Dot>) {
            const float unit = weight_units_[group * kTileRows + r];
            sum = fma(sum, splat(unit), sums[r][v]);
          }
          sums[r][v] = sum;
        });
      });
      for_each_sum<kRows>([&](int r, int v) {
        const Index i = column + v * kLanes;
        store_some(outputs[r] + i, width - i, sums[r][v] * (1 / totals[r]));
      });
    }
  }

  const Attention& layer_;
  const Span& span_;
  const Index kv_head_, heads_;  // and how many heads share it
  const Index first_page_, first_key_, keys_, pages_, stride_;
  float *const queries_, *const scores_, *const value_units_, *const weight_units_;
};
