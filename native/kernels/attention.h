// Causal attention over the paged cache.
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
    return layer.cache + span.pages[page] * layer.page_bytes +
           kv_head * cached_head_bytes(layer.head_width);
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
      Byte* keys = cached(layer, span, page, head);
      store_column<Dot>(
          keys + slot / kPanelWidth * key_steps(width) * kStepBytes + slot % kPanelWidth * 4,
          layer.keys.data + row * layer.keys.stride + head * width, width);

      const float* value = layer.values.data + row * layer.values.stride + head * width;
      Byte* step = keys + half_bytes(width) + slot / Dot::kWeights * kStepBytes;
      for (Index i = 0; i < width; i += kLanes) {
        Byte* lanes = step + i / kPanelWidth * kValuePanelBytes + i % kPanelWidth * 4;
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
    const Index first_page = max<Index>(0, span.position + 1 - layer.window) / kPageTokens;
    const Index first_key = first_page * kPageTokens;
    const Index keys = span.position + span.tokens - first_key;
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
      const Index end = span.position + row / group + 1 - first_key;
      totals[row] = softmax(scores + row * stride, round_up(keys, kLanes),
                            {max<Index>(0, end - layer.window), end}, layer.scale * kLog2E);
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
