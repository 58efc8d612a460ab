// How keys and values lie in a page, and writing them there.
//
// A page keeps each head's keys, then its values, already laid out as panels (see tile.h): keys
// with the tokens as outputs, values with the tokens as inputs. In fixed point, the units of the
// tokens' keys and then of their values lie between the two.
#pragma once

// Fixed point, with keys and values kept as bytes and widened on their way to the multiply. Every
// lane and step is then half as large. Queries and the softmax's weights keep their 16 bits.
struct ByteCacheDot : Int16Dot {};

template <class Dot>
struct Pages {
  static constexpr bool kInBytes = std::is_same_v<Dot, ByteCacheDot>;
  static constexpr Index kLaneBytes = kInBytes ? 2 : 4, kStoredStepBytes = kLaneBytes * kPanelWidth;
  static constexpr Index kValuePanelBytes = kPageTokens / Dot::kWeights * kStoredStepBytes;
  static constexpr Index kUnitBytes = kFixedPoint<Dot> ? 2 * kPageTokens * sizeof(float) : 0;

  static Index padded(Index head_width) { return round_up(head_width, kPanelWidth); }
  static Index key_steps(Index head_width) { return padded(head_width) / Dot::kWeights; }
  static Index key_bytes(Index head_width) {
    return key_steps(head_width) * kPageTokens * kLaneBytes;
  }
  static Index head_bytes(Index head_width) { return 2 * key_bytes(head_width) + kUnitBytes; }

  // One head's part of one page.
  struct Head {
    Byte* keys;
    Index width;

    Head(const Attention& layer, const Span& span, Index page, Index kv_head)
        : keys(layer.cache + span.pages[page] * layer.page_bytes + kv_head * layer.head_bytes),
          width(layer.head_width) {}

    float* key_units() const { return reinterpret_cast<float*>(keys + key_bytes(width)); }
    float* value_units() const { return key_units() + kPageTokens; }
    Byte* values() const { return keys + key_bytes(width) + kUnitBytes; }

    Byte* key(Index slot) const {
      return keys + slot / kPanelWidth * key_steps(width) * kStoredStepBytes +
             slot % kPanelWidth * kLaneBytes;
    }
    Byte* value(Index slot, Index column) const {
      return values() + slot / Dot::kWeights * kStoredStepBytes +
             column / kPanelWidth * kValuePanelBytes + column % kPanelWidth * kLaneBytes;
    }
    void clear_values(Index first) const {
      for (Index column = 0; column < width; column += kPanelWidth) {
        __builtin_memset(value(first, column), 0,
                         (kPageTokens - first) / Dot::kWeights * kStepBytes);
      }
    }
  };

  // One step's lanes, as a tile takes them.
  static INLINE auto lanes(const Byte* step) {
    return [step](int v) {
      const Byte* from = step + v * kLanes * kLaneBytes;
      return kInBytes ? load_byte_pairs(from) : load<Bits>(from);
    };
  }

  // Keys have a few large columns, which would leave the others few of a byte's levels. So they are
  // spread out, if the width allows, and queries likewise: see hadamard.h.
  class Spread {
   public:
    INLINE Spread(const float* head, Index width) : data_(head), width_(width) {
      if (!kInBytes || width % kBlock || width > kWidest) return;
      static_assert(kBlock == 8 * 8);
      WithinBlocks::transform([&](Index i) { return load(head + i) * 0.125f; }, width, spread_);
      data_ = spread_;
    }
    INLINE Floats operator()(Index i) const { return load_some(data_ + i, width_ - i); }

   private:
    static constexpr Index kWidest = kInBytes ? 512 : 1;
    const float* data_;
    const Index width_;
    float spread_[kWidest];
  };

  // Reads a token's key or value as it is to be stored, with zeros after its end.
  struct Reader {
    const float* data = nullptr;
    Index width = 0;
    float factor = 1;

    INLINE Floats operator()(Index i) const {
      const Floats x = load_some(data + i, width - i);
      return kFixedPoint<Dot> ? x * factor : x;
    }
  };
  struct Token {
    Reader key, value;
  };

  // Notes the units of a row's key and value in their page.
  static INLINE Token admit(const Attention& layer, Index row, Index kv_head, const Head& to,
                            Index slot) {
    const auto reader = [&](const Rows& array) {
      return Reader{array.data + row * array.stride + kv_head * to.width, to.width};
    };
    Token token{reader(layer.keys), reader(layer.values)};
    if constexpr (kFixedPoint<Dot>) {
      token.key.factor = 1 / (to.key_units()[slot] = unit_by_norm(token.key, to.width));
      token.value.factor = 1 / (to.value_units()[slot] = unit_by_largest(token.value, to.width));
    }
    return token;
  }

  // Each value in the low half of its lane.
  static INLINE Bits to_halves(Floats x) {
    if constexpr (kFixedPoint<Dot>) return Bits(round_to_ints(x)) & 0xffff;
    else return __builtin_convertvector(to_bfloat16(x), Bits);
  }

  static void write_kv_bytes(const Attention& layer, const Span& span, Index token, Index kv_head) {
    const Index width = layer.head_width, slot = (span.position + token) % kPageTokens;
    const Head to(layer, span, (span.position + token) / kPageTokens, kv_head);
    const auto head_of = [&](const Rows& array) {
      return array.data + (span.row + token) * array.stride + kv_head * width;
    };
    const Spread key(head_of(layer.keys), width);
    const Reader value{head_of(layer.values), width};
    const auto rounding = [&](const auto& read, float& unit) {
      unit = largest_of([&](Index i) { return read(i); }, width) / 127;
      return [&read, factor = 1 / unit](Index i) {
        return convert<std::int8_t>(round_to_ints(read(i) * factor));
      };
    };
    const auto key_bytes = rounding(key, to.key_units()[slot]);
    const auto value_bytes = rounding(value, to.value_units()[slot]);
    for (Index i = 0; i < width; i += kLanes) {
      const auto keys = key_bytes(i), values = value_bytes(i);
      Byte *column = to.key(slot) + i / 2 * kStoredStepBytes, *row = to.value(slot, i) + slot % 2;
      UNROLL for (int j = 0; j < kLanes; j += 2) {
        store(column + j / 2 * kStoredStepBytes, load<std::uint16_t>((const Byte*)&keys + j));
      }
      UNROLL for (int j = 0; j < kLanes; ++j) row[2 * j] = values[j];
    }
  }

  // Writes one token's keys and values into its page.
  static void write_kv(const Attention& layer, const Span& span, Index token) {
    if constexpr (kInBytes) {
      for (Index head = 0; head < layer.kv_heads; ++head) write_kv_bytes(layer, span, token, head);
      return;
    }
    const Index width = layer.head_width;
    const Index page = (span.position + token) / kPageTokens;
    const Index slot = (span.position + token) % kPageTokens;
    // Two 16-bit values share a lane. The last token clears the half that no one has written,
    // where a page's earlier owner may have left a NaN: even a weight of zero wouldn't hide that.
    const bool whole_lane = slot % Dot::kWeights == 0 && token + 1 == span.tokens;
    // AMX multiplies whole pages, so there it clears the rest of a page that the span has begun.
    const bool clears = kOnAmx<Dot> && token + 1 == span.tokens && slot <= token;
    for (Index head = 0; head < layer.kv_heads; ++head) {
      const Head to(layer, span, page, head);
      if (clears) to.clear_values(round_up(slot + 1, Dot::kWeights));
      const auto [key, value] = admit(layer, span.row + token, head, to, slot);
      store_column<Dot>(key, width, [&](Index step) { return to.key(slot) + step * kStepBytes; });
      for (Index i = 0; i < width; i += kLanes) {
        Byte* lanes = to.value(slot, i);
        if constexpr (Dot::kWeights == 1) {
          store(lanes, value(i));
        } else if (const Bits halves = to_halves(value(i)); whole_lane) {
          store(lanes, halves);
        } else {
          UNROLL for (int j = 0; j < kLanes; ++j) {
            store<std::uint16_t>(lanes + 4 * j + 2 * (slot % 2), halves[j]);
          }
        }
      }
    }
  }

  // The same for one head of a whole sequence, a vector of tokens at a time.
  static void write_all_kv(const Attention& layer, const Span& span, Index kv_head) {
    if constexpr (kInBytes) {
      for (Index i = 0; i < span.tokens; ++i) write_kv_bytes(layer, span, i, kv_head);
      return;
    }
    const Index width = layer.head_width;
    for (Index first = 0; first < span.tokens; first += kLanes) {
      const Head to(layer, span, first / kPageTokens, kv_head);
      const Index slot = first % kPageTokens;
      Token tokens[kLanes];
      for (Index t = 0; t < kLanes; ++t) {
        if (first + t < span.tokens) {
          tokens[t] = admit(layer, span.row + first + t, kv_head, to, slot + t);
        } else {
          tokens[t].key = tokens[t].value = Reader{layer.keys.data};  // of no width, so zeros
        }
      }
      for (Index step = 0; step < key_steps(width); step += kLanes) {
        Bits lanes[kLanes];
        for (int t = 0; t < kLanes; ++t) {
          Weight<Dot> key[Dot::kWeights][kLanes];
          UNROLL for (int i = 0; i < Dot::kWeights; ++i) {
            store_inputs(key[i], tokens[t].key(step * Dot::kWeights + i * kLanes));
          }
          lanes[t] = load<Bits>(key);
        }
        transpose(lanes);
        UNROLL for (int i = 0; i < kLanes; ++i) {
          store(to.key(slot) + (step + i) * kStepBytes, lanes[i]);
        }
      }
      for (Index t = 0; t < kLanes; t += Dot::kWeights) {
        for (Index i = 0; i < width; i += kLanes) {
          Bits lanes = Bits(tokens[t].value(i));
          if constexpr (Dot::kWeights == 2) {
            lanes = to_halves(Floats(lanes)) | to_halves(tokens[t + 1].value(i)) << 16;
          }
          store(to.value(slot + t, i), lanes);
        }
      }
      if (kOnAmx<Dot> && first + kLanes >= span.tokens) to.clear_values(slot + kLanes);
    }
  }
};
