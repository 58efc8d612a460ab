// Attention over paged keys and values.
//
// A page keeps each head's keys, then its values, already laid out as panels (see tile.h): keys
// with the tokens as outputs, values with the tokens as inputs. So both products run on the tile
// that linear layers use, and a query reads every key, its own too, as the cache rounded it.
#pragma once

template <class Dot>
struct AttentionKernels {
  using Input = typename Dot::Input;
  static constexpr Index kValuePanelBytes = kPageTokens / Dot::kWeights * kStepBytes;

  static Index padded(Index head_width) { return round_up(head_width, kPanelWidth); }
  static Index key_steps(Index head_width) { return padded(head_width) / Dot::kWeights; }
  static Index half_bytes(Index head_width) {
    return padded(head_width) * kPageTokens * sizeof(Weight<Dot>);
  }
  static Index cached_head_bytes(Index head_width) { return 2 * half_bytes(head_width); }

  static Index score_stride(Index keys) { return round_up(keys, kPageTokens) + 16; }
  static Index scratch_bytes(Index rows, Index head_width, Index context) {
    return rows * (padded(head_width) + score_stride(context) + 1) * sizeof(float);
  }

  static Byte* cached(const Attention& layer, const Span& span, Index page, Index kv_head) {
    return layer.cache + span.pages[page] * layer.page_bytes + kv_head * layer.head_bytes;
  }
  static Index key_offset(Index slot, Index head_width) {
    return slot / kPanelWidth * key_steps(head_width) * kStepBytes + slot % kPanelWidth * 4;
  }
  static Index value_offset(Index slot, Index column, Index head_width) {
    return half_bytes(head_width) + slot / Dot::kWeights * kStepBytes +
           column / kPanelWidth * kValuePanelBytes + column % kPanelWidth * 4;
  }

  // Writes one token's keys and values into its page.
  static void remember(const Attention& layer, const Span& span, Index token) {
    const Index width = layer.head_width, row = span.row + token;
    const Index page = (span.position + token) / kPageTokens;
    const Index slot = (span.position + token) % kPageTokens;
    // Two bfloat16 values share a lane. The last token clears the half that no one has written,
    // where a page's earlier owner may have left a NaN: even a weight of zero wouldn't hide that.
    const bool whole_lane = slot % Dot::kWeights == 0 && token + 1 == span.tokens;
    for (Index head = 0; head < layer.kv_heads; ++head) {
      Byte* to = cached(layer, span, page, head);
      store_column<Dot>(to + key_offset(slot, width),
                        layer.keys.data + row * layer.keys.stride + head * width, width);

      const float* value = layer.values.data + row * layer.values.stride + head * width;
      for (Index i = 0; i < width; i += kLanes) {
        Byte* lanes = to + value_offset(slot, i, width);
        const Floats x = load_some(value + i, width - i);
        if constexpr (Dot::kWeights == 1) {
          store(lanes, x);
        } else if (const auto halves = to_bfloat16(x); whole_lane) {
          store(lanes, __builtin_convertvector(halves, Bits));
        } else {
          UNROLL for (int j = 0; j < kLanes; ++j) {
            store<std::uint16_t>(lanes + 4 * j + 2 * (slot % 2), halves[j]);
          }
        }
      }
    }
  }

  // The same for one head of a whole sequence, a vector of tokens at a time.
  static void remember_all(const Attention& layer, const Span& span, Index kv_head) {
    const Index width = layer.head_width;
    for (Index first = 0; first < span.tokens; first += kLanes) {
      Byte* to = cached(layer, span, first / kPageTokens, kv_head);
      const Index slot = first % kPageTokens, count = span.tokens - first;
      const auto read = [&](const Rows& array, Index token, Index column) {
        if (token >= count) return Floats{};
        const float* row = array.data + (span.row + first + token) * array.stride;
        return load_some(row + kv_head * width + column, width - column);
      };
      for (Index step = 0; step < key_steps(width); step += kLanes) {
        Bits lanes[kLanes];
        for (int token = 0; token < kLanes; ++token) {
          Weight<Dot> key[Dot::kWeights][kLanes];
          UNROLL for (int i = 0; i < Dot::kWeights; ++i) {
            store_inputs(key[i], read(layer.keys, token, step * Dot::kWeights + i * kLanes));
          }
          lanes[token] = load<Bits>(key);
        }
        transpose(lanes);
        UNROLL for (int i = 0; i < kLanes; ++i) {
          store(to + key_offset(slot, width) + (step + i) * kStepBytes, lanes[i]);
        }
      }
      for (Index token = 0; token < kLanes; token += Dot::kWeights) {
        for (Index i = 0; i < width; i += kLanes) {
          Bits lanes = Bits(read(layer.values, token, i));
          if constexpr (Dot::kWeights == 2) {
            const Floats next = read(layer.values, token + 1, i);
            lanes = __builtin_convertvector(to_bfloat16(Floats(lanes)), Bits) |
                    __builtin_convertvector(to_bfloat16(next), Bits) << 16;
          }
          store(to + value_offset(slot + token, i, width), lanes);
        }
      }
    }
  }

  // Adds one head's bias to the `seen` scores of a query, whose own key is at `own`.
  static INLINE void add_bias(float* __restrict scores, Range seen, Index own, const float* bias,
                              Index reach) {
    Index i = seen.begin;
    for (const Index end = min(seen.end, own - reach); i < end; ++i) scores[i] += bias[0];
    for (const Index end = min(seen.end, own + reach); i < end; ++i) {
      scores[i] += bias[reach + i - own];
    }
    for (; i < seen.end; ++i) scores[i] += bias[2 * reach];
  }

  // Turns the `seen` scores among `count` into unnormalised probabilities, in place and as inputs,
  // and the others into zeros. Returns their sum.
  static INLINE float softmax(float* scores, Index count, Range seen, float scale) {
    for (Index i = 0; i < seen.begin; ++i) scores[i] = -kInfinity;
    for (Index i = seen.end; i < count; ++i) scores[i] = -kInfinity;
    Floats largest = splat(-kInfinity), total{};
    for (Index i = 0; i < count; i += kLanes) largest = max(largest, load(scores + i));
    const float top = max_of(largest);
    for (Index i = 0; i < count; i += kLanes) {
      const Floats weight = exp2((load(scores + i) - top) * scale);
      total += weight;
      store_inputs(reinterpret_cast<Input*>(scores) + i, weight);
    }
    return sum_of(total);
  }

  // Attends for the span's tokens with all the heads that share `kv_head`. A row is one such head
  // of one token.
  static void attend(const Attention& layer, const Span& span, Index kv_head, Byte* scratch) {
    const Index width = layer.head_width, group = layer.heads / layer.kv_heads;
    const Index rows = span.tokens * group;
    const auto seen_from = [&](Index position) {
      if (layer.window == 0) return Range{0, span.keys};
      return Range{max<Index>(0, position + 1 - layer.window), position + 1};
    };
    const Index first_page = seen_from(span.position).begin / kPageTokens;
    const Index first_key = first_page * kPageTokens, keys = span.keys - first_key;
    const Index pages = ceil_div(keys, kPageTokens);

    const Index query_stride = padded(width) * sizeof(Input), stride = score_stride(keys);
    Byte* queries = scratch;
    float* scores = reinterpret_cast<float*>(scratch) + rows * padded(width);
    float* totals = scores + rows * stride;
    const auto head_of = [&](const Rows& array, Index row) {
      return array.data + (span.row + row / group) * array.stride +
             (kv_head * group + row % group) * width;
    };
    const auto keys_of = [&](Index page) {
      return cached(layer, span, first_page + page, kv_head);
    };
    const auto values_of = [&](Index page) { return keys_of(page) + half_bytes(width); };

    for (Index row = 0; row < rows; ++row) {
      const float* query = head_of(layer.queries, row);
      for (Index i = 0; i < padded(width); i += kLanes) {
        store_inputs(reinterpret_cast<Input*>(queries + row * query_stride) + i,
                     load_some(query + i, width - i));
      }
    }

    for_each_tile({0, rows}, [&](Index row, auto height) {
      constexpr int kRows = height;
      const Index steps = key_steps(width);
      for (Index page = 0; page < pages; ++page) {
        const Byte* panel = keys_of(page);
        Prefetcher prefetcher{page + 1 < pages ? keys_of(page + 1) : values_of(0), kStepBytes};
        for (Index key = 0; key < kPageTokens; key += kPanelWidth, panel += steps * kStepBytes) {
          Tile<Dot, kRows> tile;
          for (Index step = 0; step < steps; ++step) {
            prefetcher.step();
            tile.add_step(queries + row * query_stride, query_stride, panel, step);
          }
          UNROLL for (int r = 0; r < kRows; ++r) {
            UNROLL for (int v = 0; v < kPanelVectors; ++v) {
              store(scores + (row + r) * stride + page * kPageTokens + key + v * kLanes,
                    tile.sums[r][v]);
            }
          }
        }
      }
    });

    for (Index row = 0; row < rows; ++row) {
      const Index position = span.position + row / group;
      Range seen = seen_from(position);
      seen.begin -= first_key, seen.end -= first_key;
      if (layer.bias) {
        const float* bias = layer.bias + (kv_head * group + row % group) * (2 * layer.reach + 1);
        add_bias(scores + row * stride, seen, position - first_key, bias, layer.reach);
      }
      totals[row] =
          softmax(scores + row * stride, round_up(keys, kLanes), seen, layer.scale * kLog2E);
    }

    for_each_tile({0, rows}, [&](Index row, auto height) {
      constexpr int kRows = height;
      const Byte* weights = reinterpret_cast<const Byte*>(scores + row * stride);
      for (Index column = 0; column < width; column += kPanelWidth) {
        const Index offset = column / kPanelWidth * kValuePanelBytes;
        Tile<Dot, kRows> tile;
        for (Index page = 0; page < pages; ++page) {
          const Byte* panel = values_of(page) + offset;
          // After the last page comes the first page's next panel, or else the next head's keys.
          Prefetcher prefetcher{
              (page + 1 < pages ? values_of(page + 1) : values_of(0) + kValuePanelBytes) + offset,
              kStepBytes};
          const Index steps = ceil_div(min(kPageTokens, keys - page * kPageTokens), Dot::kWeights);
          for (Index step = 0; step < steps; ++step) {
            prefetcher.step();
            tile.add_step(weights + page * kPageTokens * sizeof(Input), stride * sizeof(float),
                          panel, step);
          }
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          float* out = head_of(layer.output, row + r);
          const float factor = 1 / totals[row + r];
          UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const Index i = column + v * kLanes;
            store_some(out + i, width - i, tile.sums[r][v] * factor);
          }
        }
      }
    });
  }
};
