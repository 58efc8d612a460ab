// Running a step: checking what it is fed, and cutting each operation into tasks. Tasks split
// outputs, never sums, so the cut has no effect on the result.
#include <algorithm>

#include "program.h"
#include "require.h"

namespace inferry {

constexpr Index kRowsPerTask = 4;
// Prepared inputs are taken in blocks of about this size, which stay in a core's own cache while
// the panels pass by.
constexpr Index kInputBlockBytes = 448 << 10;
// With this many rows, fetching a panel takes far less time than using it.
constexpr Index kBlockRows = 64;

void Program::begin_step(const std::vector<Feed>& feeds) {
  require(output_.data, "the program is not finished");
  tokens_.clear(), spans_.clear(), wanted_.clear();
  for (const Feed& feed : feeds) {
    const Index row = tokens_.size(), count = feed.tokens.size();
    require(count >= 1 && row + count <= limits_.step_tokens, "a step has too many or no tokens");
    require(feed.position >= 0 && feed.position <= limits_.context - count,
            "a position is outside the context");
    require(Index(feed.pages.size()) * kPageTokens >= feed.position + count, "too few pages");
    require(feed.wanted >= 0 && feed.wanted <= count, "more outputs are wanted than tokens fed");
    for (Index page : feed.pages)
      require(page >= 0 && page < pages_, "a page is outside the cache");
    for (Index i = 0; i < count; ++i) {
      require(feed.tokens[i] >= 0 && feed.tokens[i] < vocabulary_,
              "a token is outside the vocabulary");
      tokens_.push_back({feed.tokens[i], std::int32_t(feed.position + i), Index(spans_.size())});
      if (i >= count - feed.wanted) wanted_.push_back(row + i);
    }
    spans_.push_back({row, count, feed.position, feed.pages.data()});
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
  const Index tasks = blocks * layer.panels, row_tasks = ceil_div(rows_, kRowsPerTask);
  const auto first_row = [&](Index block) {
    return std::min(rows_, ceil_div(row_tasks * block, blocks) * kRowsPerTask);
  };
  const auto weights_of = [](const Layer& of, Index task) {
    return of.linear.matrix.data + task % of.panels * of.linear.matrix.panel_bytes;
  };
  team.for_each(tasks, [&](Index task, Index thread) {
    const Index block = task / layer.panels;
    const Layer& next = *layer.next;
    const Byte* upcoming = task + 1 < team.first_task(tasks, thread + 1)
                               ? weights_of(layer, task + 1)
                               : weights_of(next, team.first_task(blocks * next.panels, thread));
    precise_.linear(layer.linear, {first_row(block), first_row(block + 1)}, task % layer.panels,
                    upcoming);
  });
}

void Program::attend(const Attention& layer, Team& team) {
  const Index piece_tokens = std::max<Index>(1, kAttentionRows * layer.kv_heads / layer.heads);
  pieces_.clear();
  for (const Span& span : spans_) {
    for (Index i = 0; i < span.tokens; i += piece_tokens) {
      pieces_.push_back(
          {span.row + i, std::min(piece_tokens, span.tokens - i), span.position + i, span.pages});
    }
  }
  // While prefilling, a thread stays with one head, whose keys it has in its cache. While decoding,
  // it stays with one sequence, whose heads lie side by side.
  const Index pieces = pieces_.size();
  const bool by_head = pieces_.size() > spans_.size();
  team.for_each(pieces * layer.kv_heads, [&](Index task, Index thread) {
    const Index piece = by_head ? task % pieces : task / layer.kv_heads;
    const Index head = by_head ? task / pieces : task % layer.kv_heads;
    precise_.attend(layer, pieces_[piece], head, thread_scratch_ + thread * thread_scratch_bytes_);
  });
}

}  // namespace inferry
