// Attention over paged keys and values (see pages.h). Both products run on the tile that linear
// layers use, and a query reads every key, its own too, as the cache rounded it.
#pragma once

template <class Dot>
class VectorAttention : public AttentionRows<Dot, kTileRows> {
  using Base = AttentionRows<Dot, kTileRows>;
  using Base::Base, Base::page, Base::part_of, Base::for_each_group;
  using Base::layer_, Base::pages_, Base::stride_, Base::queries_, Base::scores_,
      Base::weight_units_;
  using typename Base::Input;
  using typename Base::P;

 public:
  static constexpr Index kRowsPerCall = 40;

  // Attends for the span's tokens with all the heads that share `kv_head`.
  static void attend(const Attention& layer, const Span& span, Index kv_head, Byte* scratch) {
    const VectorAttention kernel(layer, span, kv_head, scratch);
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
  static constexpr Index kStep = P::kStoredStepBytes;

  template <int kRows>
  NOINLINE void score(Index first) const {
    float units[kRows];
    for (int r = 0; r < kRows; ++r) units[r] = this->admit_query(first + r, r);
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
      prefetchers[p] = {next < pages_ ? page(next).keys : page(next - pages_).values(), kStep};
    }
    float* scores = scores_ + first * kPageTokens;
    for (Index key = 0; key < kPageTokens; key += kPanelWidth) {
      Tile<Dot, kRows> tiles[kPages];
      for (Index step = 0; step < steps; ++step) {
        UNROLL for (int p = 0; p < kPages; ++p) {
          prefetchers[p].step();
          tiles[p].add_lanes(queries, P::padded(width) * sizeof(Input), step, P::lanes(panels[p]));
          panels[p] += kStep;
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
      for (Index unit = 0; unit < P::kUnitBytes; unit += kStep) prefetcher.step();
    }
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
          Prefetcher prefetcher{next + offset, kStep};
          const Index steps = ceil_div(min(kPageTokens, keys.end - key), Dot::kWeights);
          for (Index step = 0; step < steps; ++step) {
            prefetcher.step();
            tile.add_lanes(weights + key * sizeof(Input), stride, step,
                           P::lanes(panel + step * kStep));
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
};
