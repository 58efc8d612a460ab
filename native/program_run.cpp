// Running a step: checking what it is fed, and cutting each operation into tasks. Tasks split
// outputs, never sums, so the cut has no effect on the result.
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "program.h"

namespace inferry {

// With this many rows, fetching a panel takes far less time than using it.
constexpr Index kBlockRows = 64;

static Index own_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 1 << 20;
}

// Prepared inputs are taken in blocks of about this size, which stay in a core's own cache while
// the panels pass by.
const Index kInputBlockBytes = own_cache_bytes() * 7 / 16;

void Program::check_pages(Group group, const std::vector<std::int32_t>& pages, Range tokens) const {
  const Index first = std::max<Index>(0, tokens.begin) / kPageTokens;
  require(Index(pages.size()) * kPageTokens >= tokens.end, "too few pages");
  const Cache& cache = *caches_[group];
  std::for_each(pages.begin() + first, pages.end(), [&](Index page) { cache.check(page); });
}

// Neighbours with one source, such as beams, become one span, and read its keys once between them.
void Program::add_source(const Feed& feed, const Feed* previous, Index row) {
  const Index count = feed.tokens.size(), keys = feed.source_tokens;
  require(keys >= 1 && keys <= limits_.context, "a source is empty or longer than the context");
  check_pages(Group::full, feed.source_pages, {0, keys});
  if (previous && previous->source_tokens == keys && previous->source_pages == feed.source_pages) {
    source_spans_.back().tokens += count;
  } else {
    source_spans_.push_back({row, count, 0, feed.source_pages.data(), keys});
  }
}

void Program::begin_step(const std::vector<Feed>& feeds) {
  require(finished_, "the program is not finished");
  feeds_ = &feeds;
  tokens_.clear(), spans_.clear(), window_spans_.clear(), source_spans_.clear(), wanted_.clear();
  row_adapters_.clear();
  for (const Feed& feed : feeds) {
    const Index row = tokens_.size(), count = feed.tokens.size();
    require(count >= 1 && row + count <= limits_.step_tokens, "a step has too many or no tokens");
    require(feed.position >= 0 && feed.position <= limits_.context - count,
            "a position is outside the context");
    require(feed.position == 0 || !needs_whole_sequences_, "a sequence must be fed at once");
    require(feed.wanted >= 0 && feed.wanted <= count, "more outputs are wanted than tokens fed");
    require(feed.types.empty() || Index(feed.types.size()) == count, "types and tokens differ");
    require(!feed.inputs || feed.num_inputs == count * input_width_, "inputs and tokens differ");
    const Index end = feed.position + count, ahead = feed.is_causal ? 0 : count;
    if (own_bytes_[Group::full]) check_pages(Group::full, feed.pages, {0, end});
    if (own_bytes_[Group::window]) {
      check_pages(Group::window, feed.window_pages, {feed.position + 1 - widest_window_, end});
      window_spans_.push_back({row, count, feed.position, feed.window_pages.data(), end, ahead});
    }
    if (own_bytes_[Group::state]) check_states(feed);
    if (source_bytes_ > 0) add_source(feed, row > 0 ? &feed - 1 : nullptr, row);
    for (Index i = 0; i < count; ++i) {
      const std::int32_t id = feed.tokens[i], type = feed.types.empty() ? 0 : feed.types[i];
      require(id >= 0 && id < vocabulary_, "a token is outside the vocabulary");
      require(type >= 0 && type < types_, "a token's type is unknown");
      tokens_.push_back({id, std::int32_t(feed.position + i), type, Index(spans_.size())});
      if (i >= count - feed.wanted) wanted_.push_back(row + i);
    }
    spans_.push_back({row, count, feed.position, feed.pages.data(), end, ahead});
    row_adapters_.resize(row + count, feed.adapter);
  }
  rows_ = tokens_.size();
}

std::pair<Rows, Index> Program::run(const std::vector<Feed>& feeds) {
  begin_step(feeds);
  Team team(limits_.threads);
  for (const Stage& stage : stages_) {
    if (!stage.by_row.empty()) {
      team.for_each(ceil_div(rows_, kRowsPerTask), [&](Index task, Index) {
        const Index begin = task * kRowsPerTask, end = std::min(rows_, begin + kRowsPerTask);
        for (const RowOperation& operation : stage.by_row) {
          for (Index row = begin; row < end; ++row) operation(row);
        }
      });
    }
    if (stage.together && rows_ > 0) stage.together(team);
  }
  return {output_, rows_};
}

void Program::multiply(const Layer& layer, Team& team) const {
  // A task is a block of rows times a panel. With rows enough, each thread gets blocks of its own:
  // the ones that it has just prepared, so that they need not cross between cores.
  const Index most_rows = std::max(kBlockRows, kInputBlockBytes / layer.linear.input_stride);
  Index blocks = ceil_div(rows_, most_rows);
  if (rows_ >= team.size() * kBlockRows) blocks = round_up(blocks, team.size());
  const Index panels = layer.linear.matrix.panels;
  const Index tasks = blocks * panels, row_tasks = ceil_div(rows_, kRowsPerTask);
  const auto first_row = [&](Index block) {
    return std::min(rows_, ceil_div(row_tasks * block, blocks) * kRowsPerTask);
  };
  team.for_each(tasks, [&](Index task, Index thread) {
    const Index block = task / panels;
    const Matrix& next = *layer.next;
    const Panel upcoming =
        task + 1 < team.first_task(tasks, thread + 1)
            ? Panel{layer.linear.matrix, (task + 1) % panels}
            : Panel{next, team.first_task(blocks * next.panels, thread) % next.panels};
    layer.weights->format.linear(layer.linear, {first_row(block), first_row(block + 1)},
                                 task % panels, upcoming);
  });
}

void Program::pool(const Rows& output, const Rows& input, Pooling pooling, Team& team) {
  rows_ = spans_.size();
  team.for_each(rows_, [&](Index sequence, Index) {
    const Index count = spans_[sequence].tokens, width = input.width;
    row_adapters_[sequence] = (*feeds_)[sequence].adapter;
    const auto row = [&](Index i) { return row_of(input, spans_[sequence].row + i); };
    float* to = row_of(output, sequence);
    std::copy_n(row(pooling == Pooling::last ? count - 1 : 0), width, to);
    if (pooling == Pooling::first || pooling == Pooling::last) return;
    float total = 1;
    for (Index i = 1; i < count; ++i) {
      const float weight = pooling == Pooling::weighted_mean ? i + 1 : 1;
      std::transform(to, to + width, row(i), to, [&](float so_far, float x) {
        return pooling == Pooling::max ? std::max(so_far, x) : so_far + weight * x;
      });
      total += weight;
    }
    if (pooling == Pooling::max) return;
    if (pooling == Pooling::sum_over_root) total = std::sqrt(total);
    for (Index i = 0; i < width; ++i) to[i] /= total;
  });
}

}  // namespace inferry
