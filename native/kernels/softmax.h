// What attention does apart from its two products: which keys a query sees, and the softmax. A row
// is one query head of one token, and kRows of them are taken at a time.
//
// In fixed point, a key's weight takes on the unit of its value. Weights are then converted a group
// at a time, so that one heavy key can't round a long tail of light ones away. Groups begin at
// multiples of kGroup in the sequence, wherever a step or a window begins.
#pragma once

template <class Dot, Index kRows>
class AttentionRows {
 public:
  static Index scratch_bytes(Index head_width, Index context) {
    const Index row = P::padded(head_width) + stride_for(context) + groups_for(context);
    return (kRows * row + stride_for(context)) * sizeof(float);
  }

 protected:
  using Input = typename Dot::Input;
  using P = Pages<Dot>;

  static Index stride_for(Index keys) { return round_up(keys, kPageTokens) + 16; }
  static Index groups_for(Index keys) { return keys / kGroup + 2; }

  AttentionRows(const Attention& layer, const Span& span, Index kv_head, Byte* scratch)
      : layer_(layer),
        span_(span),
        kv_head_(kv_head),
        heads_(layer.heads / layer.kv_heads),
        first_page_(seen_by(0).begin / kPageTokens),
        first_key_(first_page_ * kPageTokens),
        keys_(span.keys - first_key_),
        pages_(ceil_div(keys_, kPageTokens)),
        stride_(stride_for(keys_)),
        queries_(reinterpret_cast<float*>(scratch)),
        scores_(queries_ + kRows * P::padded(layer.head_width)),
        value_units_(scores_ + kRows * stride_),
        weight_units_(value_units_ + stride_) {}

  // In the sequence. All else counts keys from the start of the first page that the span sees.
  Range seen_by(Index row) const {
    if (layer_.window == 0) return {0, span_.keys};
    const Index end = span_.position + row / heads_ + 1;
    const Index ahead = layer_.ahead + span_.ahead;
    return {max<Index>(0, end - layer_.window), min(span_.keys, end + ahead)};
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

  // Converts the query of a row, the tile's r-th, and returns its unit.
  INLINE float admit_query(Index row, Index r) const {
    const Index width = layer_.head_width, padded = P::padded(width);
    const typename P::Spread query(part_of(layer_.queries, row), width);
    const auto read = [&](Index i) { return query(i); };
    return to_inputs(read, padded, reinterpret_cast<Input*>(queries_) + r * padded);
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

  INLINE void add_relative_scores(Index row, float* __restrict scores, Range seen) const {
    const Index reach = layer_.reach, own = span_.position + row / heads_ - first_key_;
    const Index first_row = span_.row - span_.position + first_key_;  // the sequence is all there
    const Rows &queries = layer_.by_query, &keys = layer_.by_key;
    const Index column = head_of(row) * (queries.width / layer_.heads);
    const float* by_query = queries.data + (first_row + own) * queries.stride + column;
    const float* by_key = keys.data + first_row * keys.stride + column;
    for (Index i = seen.begin; i < seen.end; ++i) {
      const Index bucket = layer_.buckets[reach + min(reach, max(-reach, i - own))];
      scores[i] += by_query[bucket] + by_key[i * keys.stride + bucket];
    }
  }

  // Turns the scores of a row, the tile's r-th, into unnormalised probabilities, in place and as
  // inputs. Returns their sum.
  NOINLINE float weigh(Index row, Index r) const {
    float* scores = scores_ + r * stride_;
    const Index count = round_up(keys_, kOnAmx<Dot> ? kPageTokens : kLanes);
    Range seen = seen_by(row);
    seen.begin -= first_key_, seen.end -= first_key_;
    if (layer_.bias) add_bias(row, scores, seen);
    if (layer_.buckets) add_relative_scores(row, scores, seen);
    if (layer_.cap) soft_cap(layer_.cap / layer_.scale, count, scores);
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
        weight_units_[group * kRows + r] = unit;
      });
    } else {
      to_inputs(weight_of, count, weights);
    }
    if (!layer_.sinks) return sum_of(total);
    return sum_of(total) + exp2(splat(layer_.sinks[head_of(row)] * kLog2E - top * scale))[0];
  }

  const Attention& layer_;
  const Span& span_;
  const Index kv_head_, heads_;  // and how many heads share it
  const Index first_page_, first_key_, keys_, pages_, stride_;
  float *const queries_, *const scores_, *const value_units_, *const weight_units_;
};
