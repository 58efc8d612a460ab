// Attention on AMX. A page's keys are one panel, and its values are kAmxSteps steps of others.
#pragma once

template <class Dot>
class AmxAttention : public AttentionRows<Dot, kAmxRows> {
  using Base = AttentionRows<Dot, kAmxRows>;
  using Base::Base, Base::page, Base::part_of;
  using Base::layer_, Base::pages_, Base::stride_, Base::queries_, Base::scores_;
  using typename Base::Input;
  using typename Base::P;

 public:
  static constexpr Index kRowsPerCall = kAmxRows;

  static void attend(const Attention& layer, const Span& span, Index kv_head, Byte* scratch) {
    TileUnit<Dot>::configure();
    const AmxAttention kernel(layer, span, kv_head, scratch);
    for_each_amx_tile({0, span.tokens * kernel.heads_}, [&](Index first, Index height, auto tall) {
      float totals[kAmxRows];
      for (Index r = 0; r < height; ++r) kernel.admit_query(first + r, r);
      kernel.template score<tall>();
      for (Index r = 0; r < height; ++r) totals[r] = kernel.weigh(first + r, r);
      kernel.template mix<tall>(first, height, totals);
    });
  }

 private:
  static constexpr Index kBytes = kAmxSteps * kStepBytes;

  // A tall tile is part of a prompt, whose keys and values are in the cache already.
  template <bool kTall>
  static INLINE void prefetch(const Byte* steps) {
    for (Index i = 0; !kTall && i < kBytes; i += kLineBytes) __builtin_prefetch(steps + i);
  }

  template <bool kTall>
  NOINLINE void score() const {
    const Index query_bytes = P::padded(layer_.head_width) * sizeof(Input);
    const Byte* queries = reinterpret_cast<const Byte*>(queries_);
    for (Index i = 0; i < pages_; ++i) {
      const Byte *keys = page(i).keys, *next = i + 1 < pages_ ? page(i + 1).keys : page(0).values();
      AmxTile<Dot, kTall> tile;
      for (Index byte = 0; byte < query_bytes; byte += 4 * kAmxSteps) {
        prefetch<kTall>(next + byte * kPanelWidth);
        tile.add(queries + byte, query_bytes, keys + byte * kPanelWidth);
      }
      tile.store(scores_ + i * kPageTokens, stride_ * sizeof(float));
    }
  }

  template <bool kTall>
  NOINLINE void mix(Index first, Index height, const float* totals) const {
    static_assert(P::kValuePanelBytes == kBytes);
    const Index width = layer_.head_width;
    const Input* weights = reinterpret_cast<const Input*>(scores_);
    float* outputs[kAmxRows];
    for (Index r = 0; r < height; ++r) outputs[r] = part_of(layer_.output, first + r);
    for (Index column = 0; column < width; column += kPanelWidth) {
      const Index offset = column / kPanelWidth * kBytes;
      AmxTile<Dot, kTall> tile;
      for (Index i = 0; i < pages_; ++i) {
        // After the last page comes the first page's next panel, or else the next head's keys.
        prefetch<kTall>(offset +
                        (i + 1 < pages_ ? page(i + 1).values() : page(0).values() + kBytes));
        tile.add(reinterpret_cast<const Byte*>(weights + i * kPageTokens), stride_ * sizeof(float),
                 page(i).values() + offset);
      }
      alignas(kLineBytes) Products sums[kAmxRows];
      tile.store(sums);
      for (Index r = 0; r < height; ++r) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Index i = column + v * kLanes;
          store_some(outputs[r] + i, width - i, sums[r][v] * (1 / totals[r]));
        }
      }
    }
  }
};
