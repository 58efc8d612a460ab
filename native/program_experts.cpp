// A program's layers of experts. A step's rows are grouped by expert, so that each expert's weights
// are read once, and only if some row has chosen it.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "program.h"

namespace inferry {

constexpr Index kMostChosen = 64, kSlotsPerTask = 8;

void Program::add_experts(View out, View in, const Routing& routing,
                          std::shared_ptr<const PackedMatrix> up, Activation activation,
                          std::shared_ptr<const PackedMatrix> down, std::optional<View> residual) {
  const Rows output = rows_of(out), input = rows_of(in), scores = rows_of(routing.scores);
  const Rows summand = residual ? rows_of(*residual) : Rows{};
  const Index experts = scores.width, count = routing.count;
  require_unfinished();
  require(&up->kernels == &kernels_ && &down->kernels == &kernels_,
          "weights were packed for another instruction set");
  require(up->shape.experts == experts && down->shape.experts == experts &&
              (routing.scales.empty() || Index(routing.scales.size()) == experts),
          "each expert needs a score, and weights");
  require(count >= 1 && count <= std::min(experts, kMostChosen), "a token has 1 to 64 experts");
  require(up->shape.inputs == in.width && up->shape.outputs == down->shape.inputs &&
              down->shape.outputs == out.width && (!residual || residual->width == out.width),
          "the experts' widths differ");

  const Index up_bytes = up->format.prepared_bytes(in.width);
  const Index down_bytes = down->format.prepared_bytes(down->shape.inputs);
  Mixture* const m = &mixture_;
  m->most_chosen = std::max(m->most_chosen, count);
  m->prepared_bytes = std::max({m->prepared_bytes, up_bytes, down_bytes});
  m->inner.width = std::max(m->inner.width, up->shape.outputs);
  m->outer.width = std::max(m->outer.width, out.width);
  prepared_bytes_ = std::max(prepared_bytes_, up_bytes);

  add_by_row([=](Index row) {
    route(routing, row_of(scores, row), &m->choices[row * count]);
    up->format.prepare(up->matrix(), row_of(input, row), prepared_ + row * up_bytes);
  });
  add_together([=](Team& team) {
    const auto for_each_slot = [&, slots = rows_ * count](const auto& body) {
      team.for_each(ceil_div(slots, kSlotsPerTask), [&](Index task, Index) {
        const Index end = std::min(slots, (task + 1) * kSlotsPerTask);
        for (Index i = task * kSlotsPerTask; i < end; ++i) body(i);
      });
    };
    assign_slots(experts, count);
    for_each_slot([&](Index i) {
      std::copy_n(prepared_ + i / count * up_bytes, up_bytes,
                  m->prepared + m->choices[i].slot * up_bytes);
    });
    multiply_slots(*up, m->inner, activation, team);
    for_each_slot([&](Index slot) {
      down->format.prepare(down->matrix(), row_of(m->inner, slot), m->prepared + slot * down_bytes);
    });
    multiply_slots(*down, m->outer, Activation::none, team);
    team.for_each(rows_, [&](Index row, Index) {
      float* sum = row_of(output, row);
      if (summand.data) std::copy_n(row_of(summand, row), output.width, sum);
      else std::fill_n(sum, output.width, 0.f);
      for (Index i = row * count; i < (row + 1) * count; ++i) {
        const Mixture::Choice& choice = m->choices[i];
        kernels_.add_scaled(row_of(m->outer, choice.slot), choice.weight, output.width, sum);
      }
    });
  });
}

void Program::finish_experts() {
  Mixture& m = mixture_;
  const Index slots = limits_.step_tokens * m.most_chosen;
  m.inner = new_rows(slots, m.inner.width), m.outer = new_rows(slots, m.outer.width);
  m.prepared = scratch_.allocate((slots + kMostTileRows) * m.prepared_bytes);
  m.choices.resize(slots);
}

// Of equal scores the first wins. A NaN chooses some experts, and spoils their weights.
void Program::route(const Routing& routing, const float* scores, Mixture::Choice* choices) const {
  const Index experts = routing.scores.width, count = routing.count;
  for (Index expert = 0; expert < experts; ++expert) {
    Index place = std::min(expert, count);
    for (; place > 0 && scores[expert] > choices[place - 1].weight; --place) {
      if (place < count) choices[place] = choices[place - 1];
    }
    if (place < count) choices[place] = {expert, 0, scores[expert]};
  }
  const float top = choices[0].weight;
  float total = 0;
  for (Index i = 0; i < (routing.normalized ? count : experts); ++i) {
    total += std::exp((routing.normalized ? choices[i].weight : scores[i]) - top);
  }
  for (Mixture::Choice* choice = choices; choice < choices + count; ++choice) {
    const float scale = routing.scales.empty() ? 1 : routing.scales[choice->expert];
    choice->weight = std::exp(choice->weight - top) / total * scale;
  }
}

// A counting sort.
void Program::assign_slots(Index experts, Index count) {
  Mixture& m = mixture_;
  const auto first = m.choices.begin(), last = first + rows_ * count;
  m.slots.assign(experts, {0, 0}), m.active.clear();
  std::for_each(first, last, [&](const auto& choice) { ++m.slots[choice.expert].end; });
  for (Index expert = 0, begin = 0; expert < experts; ++expert) {
    const Index size = m.slots[expert].end;
    if (size > 0) m.active.push_back(expert);
    m.slots[expert] = {begin, begin}, begin += size;
  }
  std::for_each(first, last, [&](auto& choice) { choice.slot = m.slots[choice.expert].end++; });
}

// A task is one expert's slots times one of its panels.
void Program::multiply_slots(const PackedMatrix& weights, Rows output, Activation activation,
                             Team& team) const {
  const Mixture& m = mixture_;
  const Index panels = weights.expert_panels(), tasks = m.active.size() * panels;
  const Index stride = weights.format.prepared_bytes(weights.shape.inputs);
  const auto panel_of = [&](Index task) {
    return m.active[task / panels] * panels + task % panels;
  };
  team.for_each(tasks, [&](Index task, Index) {
    const Index expert = m.active[task / panels];
    const Linear linear{weights.matrix(), m.prepared,          stride,         output, {},
                        activation,       weights.shape.gated, expert * panels};
    weights.format.linear(linear, m.slots[expert], panel_of(task),
                          {linear.matrix, panel_of((task + 1) % tasks)});
  });
}

}  // namespace inferry
