// A program's recurrent layers. Each has parts that don't affect each other, and a task takes one
// part through one sequence's tokens in order, so no cut of a step changes a result.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace inferry {

constexpr Index kChannelsPerPart = 4 * kStateColumns;
constexpr Index kMostTaps = 64, kMostHeadWidth = 1024;

void Program::check_states(const Feed& feed) const {
  const Cache& cache = *caches_[Group::state];
  if (feed.position > 0) cache.check(feed.state);
  Index previous = 0;
  for (const auto& [tokens, page] : feed.saves) {
    require(tokens > previous && tokens <= Index(feed.tokens.size()), "saves are out of order");
    cache.check(page), previous = tokens;
  }
}

void Program::add_recurrence(Index parts, Index part_floats, Transition transition) {
  require(!selected_, "a recurrent layer can't follow the selection");
  const Index offset = own_bytes_[Group::state];
  add_together([=](Team& team) {
    const Cache& cache = *caches_[Group::state];
    team.for_each(spans_.size() * parts, [&](Index task, Index thread) {
      const Index part = task % parts;
      const Span& span = spans_[task / parts];
      const Feed& feed = (*feeds_)[task / parts];
      const auto in_page = [&](Index page) {
        return reinterpret_cast<float*>(cache.data() + page * cache.page_bytes + offset) +
               part * part_floats;
      };
      const float* before = feed.position > 0 ? in_page(feed.state) : zero_state_;
      auto save = feed.saves.begin();
      for (Index i = 0; i < span.tokens; ++i) {
        const bool saves = save != feed.saves.end() && save->tokens == i + 1;
        float* after = saves ? in_page(save++->page) : thread_states_ + thread * part_floats_;
        transition(span.row + i, part, before, after);
        before = after;
      }
    });
  });
  own_bytes_[Group::state] += parts * part_floats * sizeof(float);
  part_floats_ = std::max(part_floats_, part_floats);
}

void Program::add_convolution(View out, View in, const std::vector<float>& weights,
                              std::vector<float> bias, Activation activation) {
  const Rows output = rows_of(out), input = rows_of(in);
  const Index channels = in.width, taps = weights.size() / channels;
  require(taps >= 2 && taps <= kMostTaps, "a convolution has 2 to 64 taps");
  require(out.width == channels && weights.size() % channels == 0 &&
              (bias.empty() || Index(bias.size()) == channels),
          "a convolution's widths differ");
  const Index stride = round_up(channels, kStateColumns);
  std::vector<float> by_tap(taps * stride);
  for (Index i = 0; i < taps * channels; ++i) by_tap[i % taps * stride + i / taps] = weights[i];
  bias.resize(stride);
  const Convolution whole{keep(by_tap), keep(bias), taps, stride, activation};
  add_recurrence(ceil_div(channels, kChannelsPerPart), (taps - 1) * kChannelsPerPart,
                 [=](Index row, Index part, const float* before, float* after) {
                   const Index first = part * kChannelsPerPart;
                   Convolution own = whole;
                   own.weights += first, own.bias += first;
                   kernels_.convolve(own, row_of(input, row) + first,
                                     std::min(kChannelsPerPart, channels - first), before, after,
                                     row_of(output, row) + first);
                 });
}

void Program::add_delta_rule(View out, View queries, View keys, View values, Index key_width,
                             View decays, View rates, const std::vector<float>& speeds) {
  const Rows output = rows_of(out), q = rows_of(queries), k = rows_of(keys), v = rows_of(values);
  const Rows a = rows_of(decays), b = rows_of(rates);
  const Index heads = speeds.size();
  require(a.width == heads && b.width == heads && v.width % heads == 0 && out.width == v.width &&
              key_width >= 1 && q.width == k.width && k.width % key_width == 0 &&
              heads % (k.width / key_width) == 0,
          "the delta rule's widths don't divide into heads");
  const Index value_width = v.width / heads, sharing = heads / (k.width / key_width);
  require(std::max(key_width, value_width) <= kMostHeadWidth, "a head is at most 1024 wide");
  add_recurrence(heads, key_width * round_up(value_width, kStateColumns),
                 [=](Index row, Index head, const float* before, float* after) {
                   const Index key = head / sharing * key_width, value = head * value_width;
                   const float x = row_of(a, row)[head];
                   const float softplus = std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x)));
                   const DeltaRule token{row_of(q, row) + key,
                                         row_of(k, row) + key,
                                         row_of(v, row) + value,
                                         key_width,
                                         value_width,
                                         std::exp(-speeds[head] * softplus),
                                         1 / (1 + std::exp(-row_of(b, row)[head]))};
                   kernels_.delta_rule(token, before, after, row_of(output, row) + value);
                 });
}

}  // namespace inferry
