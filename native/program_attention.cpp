// A program's layers of attention: their places in the cache, and their tasks.
#include <algorithm>
#include <numeric>

#include "program.h"

namespace inferry {

namespace {

// Whether two feeds in a row are parts of one sequence, as a picture's tile and the next text are.
bool continues(const Feed& first, const Feed& second) {
  return first.position + Index(first.tokens.size()) == second.position &&
         first.pages == second.pages && first.window_pages == second.window_pages;
}

// A span with the other parts of its sequence. `write_kv` clears the slots after a span's last
// token, which would race with the thread that writes the next part there.
Span whole_span(const std::vector<Feed>& feeds, const std::vector<Span>& spans, std::size_t index) {
  std::size_t first = index, last = index;
  while (first > 0 && continues(feeds[first - 1], feeds[first])) --first;
  while (last + 1 < feeds.size() && continues(feeds[last], feeds[last + 1])) ++last;
  Span whole = spans[first];
  whole.tokens = spans[last].row + spans[last].tokens - whole.row;
  return whole;
}

}  // namespace

Attention& Program::new_attention(Index width, Index kv_width, const Scoring& scoring) {
  const auto& [head_width, scale, bias, cap, sinks] = scoring;
  require_unfinished();
  require(!selected_, "attention can't follow the selection");
  require(head_width >= 1 && kv_width % head_width == 0 && width % kv_width == 0,
          "attention's widths don't divide into heads");
  require(scale > 0, "attention's scale isn't positive");
  Attention layer{};
  layer.heads = width / head_width, layer.kv_heads = kv_width / head_width;
  layer.head_width = head_width, layer.scale = scale, layer.cap = cap;
  require(sinks.empty() || Index(sinks.size()) == layer.heads, "each head needs one sink");
  layer.sinks = keep(sinks);
  if (!bias.empty()) {
    require(bias.size() % (2 * layer.heads) == std::size_t(layer.heads),
            "attention's bias has the wrong shape");
    std::vector<float> unscaled = bias;
    for (float& value : unscaled) value /= scale;
    layer.bias = keep(unscaled), layer.reach = bias.size() / layer.heads / 2;
  }
  return attentions_.emplace_back(layer);
}

Attention& Program::new_self_attention(View out, View queries, View keys, View values,
                                       const Scoring& scoring) {
  const Rows output = rows_of(out), q = rows_of(queries), k = rows_of(keys), v = rows_of(values);
  require(output.width == q.width && k.width == v.width, "attention's widths differ");
  Attention& layer = new_attention(q.width, k.width, scoring);
  layer.output = output, layer.queries = q, layer.keys = k, layer.values = v;
  return layer;
}

void Program::place_in_page(Attention& layer, Group group, Index& page_bytes) {
  layer.head_bytes = caching_.cached_head_bytes(layer.head_width);
  places_.push_back({&layer, group, page_bytes});
  page_bytes += layer.kv_heads * layer.head_bytes;
}

Index Program::add_causal_attention(View out, View queries, View keys, View values,
                                    const Scoring& scoring, Index window) {
  require(window >= 0, "attention's window is negative");
  Attention* layer = &new_self_attention(out, queries, keys, values, scoring);
  layer->window = window > 0 ? std::min(window, limits_.context) : limits_.context;
  const Group group = layer->window < limits_.context ? Group::window : Group::full;
  if (group == Group::window) widest_window_ = std::max(widest_window_, window);
  place_in_page(*layer, group, own_bytes_[group]);
  const std::vector<Span>* spans = group == Group::window ? &window_spans_ : &spans_;
  add_by_row([=](Index row) {
    const Span span = whole_span(*feeds_, *spans, tokens_[row].span);
    caching_.write_kv(*layer, span, row - span.row);
  });
  add_together([=](Team& team) { attend(*layer, *spans, team); });
  return places_.size() - 1;
}

void Program::add_shared_attention(View out, View queries, const Scoring& scoring, Index earlier) {
  const Rows output = rows_of(out), q = rows_of(queries);
  require(earlier >= 0 && earlier < Index(places_.size()) && places_[earlier].layer->window,
          "no such layer of causal attention");
  const auto [owner, group, offset] = places_[earlier];
  require(output.width == q.width && scoring.head_width == owner->head_width,
          "attention's widths differ");
  Attention* layer = &new_attention(q.width, owner->kv_heads * owner->head_width, scoring);
  layer->output = output, layer->queries = q;
  layer->window = owner->window, layer->head_bytes = owner->head_bytes;
  places_.push_back({layer, group, offset});
  const std::vector<Span>* spans = group == Group::window ? &window_spans_ : &spans_;
  add_together([=](Team& team) { attend(*layer, *spans, team); });
}

void Program::add_full_attention(View out, View queries, View keys, View values,
                                 const Scoring& scoring, Index window, Index ahead,
                                 const std::optional<RelativeScores>& relative) {
  require(window >= 0 && ahead >= 0, "attention's window is negative");
  Attention* layer = &new_self_attention(out, queries, keys, values, scoring);
  if (relative) {
    const auto& [by_query, by_key, buckets] = *relative;
    const auto fits = [columns = by_query.width / layer->heads](Index bucket) {
      return bucket >= 0 && bucket < columns;
    };
    require(by_query.width == by_key.width && buckets.size() % 2 && !layer->bias &&
                std::all_of(buckets.begin(), buckets.end(), fits),
            "attention's relative scores have the wrong shape");
    layer->by_query = rows_of(by_query), layer->by_key = rows_of(by_key);
    layer->buckets = keep(buckets), layer->reach = buckets.size() / 2;
  }
  layer->window = std::min(window, limits_.context),
  layer->ahead = std::min(ahead, limits_.context);
  layer->page_bytes = uncached_.cached_head_bytes(layer->head_width);
  add_together([=](Team& team) { attend_fully(*layer, team); });
  needs_whole_sequences_ = true;
}

void Program::add_write_kv(View keys, View values, Index head_width) {
  const Rows k = rows_of(keys), v = rows_of(values);
  require(k.width == v.width, "attention's widths differ");
  Attention* layer = &new_attention(k.width, k.width, {head_width, 1});
  layer->keys = k, layer->values = v;
  place_in_page(*layer, Group::full, own_bytes_[Group::full]);
  add_together([=](Team& team) {
    team.for_each(spans_.size() * layer->heads, [&](Index task, Index) {
      caching_.write_all_kv(*layer, spans_[task / layer->heads], task % layer->heads);
    });
  });
  needs_whole_sequences_ = true;
}

void Program::add_cross_attention(View out, View queries, Index head_width, float scale) {
  const Rows output = rows_of(out), q = rows_of(queries);
  require(output.width == q.width, "attention's widths differ");
  Attention* layer = &new_attention(q.width, q.width, {head_width, scale});
  layer->output = output, layer->queries = q;
  place_in_page(*layer, Group::full, source_bytes_);
  add_together([=](Team& team) { attend(*layer, source_spans_, team); });
}

void Program::finish_attention(const Caches& caches) {
  consecutive_pages_.resize(ceil_div(std::min(limits_.context, limits_.step_tokens), kPageTokens));
  std::iota(consecutive_pages_.begin(), consecutive_pages_.end(), 0);
  Index private_page_bytes = 0;  // so far, only the layers with full attention have a page size
  for (const Attention& layer : attentions_) {
    const CacheKernels& own = layer.page_bytes ? uncached_ : caching_;
    const Index bytes = own.attention_scratch_bytes(layer.head_width, limits_.context);
    scores_bytes_ = std::max(scores_bytes_, round_up(bytes, 128));
    private_page_bytes = std::max(private_page_bytes, layer.page_bytes);
  }
  thread_scratch_bytes_ = scores_bytes_ + consecutive_pages_.size() * private_page_bytes;
  thread_scratch_ = scratch_.allocate(limits_.threads * thread_scratch_bytes_);

  for (const auto& [layer, group, offset] : places_) {
    layer->cache = caches[group]->data() + offset, layer->page_bytes = caches[group]->page_bytes;
  }
}

// Some of a span's tokens, few enough for one call of the kernel.
Span Program::piece_of(const Attention& layer, const Span& span, Index first) const {
  const Index most = std::max<Index>(1, caching_.attention_rows * layer.kv_heads / layer.heads);
  const Index tokens = std::min(most, span.tokens - first), position = span.position + first;
  const Index reach = position + tokens + layer.ahead + span.ahead;
  const Index keys = layer.window ? std::min(span.keys, reach) : span.keys;
  return {span.row + first, tokens, position, span.pages, keys, span.ahead};
}

void Program::attend(const Attention& layer, const std::vector<Span>& spans, Team& team) {
  pieces_.clear();
  for (const Span& span : spans) {
    for (Index i = 0; i < span.tokens; i += pieces_.back().tokens) {
      pieces_.push_back(piece_of(layer, span, i));
    }
  }
  // While prefilling, a thread stays with one head, whose keys it has in its cache. While decoding,
  // it stays with one sequence, whose heads lie side by side.
  const Index pieces = pieces_.size();
  const bool by_head = pieces_.size() > spans.size();
  team.for_each(pieces * layer.kv_heads, [&](Index task, Index thread) {
    const Index piece = by_head ? task % pieces : task / layer.kv_heads;
    const Index head = by_head ? task / pieces : task % layer.kv_heads;
    caching_.attend(layer, pieces_[piece], head, thread_scratch_ + thread * thread_scratch_bytes_);
  });
}

// A task lays out one head's keys and values in its thread's scratch, and uses them while they are
// in the core's cache. When heads are too few to go round, several tasks do so for the same one.
void Program::attend_fully(const Attention& layer, Team& team) const {
  const Index heads = spans_.size() * layer.kv_heads, shares = ceil_div(team.size(), heads);
  team.for_each(heads * shares, [&](Index task, Index thread) {
    const Index share = task % shares, head = task / shares % layer.kv_heads;
    Byte* scratch = thread_scratch_ + thread * thread_scratch_bytes_;
    Attention own = layer;
    own.cache = scratch + scores_bytes_;
    Span span = spans_[task / shares / layer.kv_heads];
    span.pages = consecutive_pages_.data();
    uncached_.write_all_kv(own, span, head);
    for (Index i = 0, turn = 0; i < span.tokens; ++turn) {
      const Span piece = piece_of(layer, span, i);
      if (turn % shares == share) uncached_.attend(own, piece, head, scratch);
      i += piece.tokens;
    }
  });
}

}  // namespace inferry
