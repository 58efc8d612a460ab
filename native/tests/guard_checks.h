// Builds and runs random programs, with arguments that are often a little out of range. Each call
// must either work or be refused. A sanitizer sees that those which work stay inside their buffers.
#pragma once

class RandomProgram {
 public:
  // One thread, since random feeds write to the same pages.
  explicit RandomProgram(Target target)
      : target_(target),
        limits_{1, 1 + below(70), 1 + below(70)},
        program_(target.program(limits_)) {}

  // Returns how many steps ran.
  int run() {
    attempt([&] { embed(); });
    for (int i = 0; i < 12; ++i) attempt([&] { add_operation(); });
    const Index pages = 3;
    attempt([&] { program_.finish(used(), caches_for(program_, pages, near(0))); });
    int steps = 0;
    for (int i = 0; i < 4; ++i) {
      steps += attempt([&] {
        std::vector<Feed> feeds(1 + below(2));
        for (Feed& feed : feeds) feed = random_feed(pages);
        program_.run(feeds);
      });
    }
    return steps;
  }

 private:
  static constexpr Index kVocabulary = 5;

  static Index below(Index bound) { return generator() % bound; }
  // Usually the right value, but else one off, or nothing like it.
  static Index near(Index right, Index odds = 12) {
    const Index wrong[] = {right - 1, right + 1, 0, -1, 2 * right};
    return below(odds) ? right : wrong[below(5)];
  }
  static Index size_near(Index right) { return std::max<Index>(0, near(right)); }

  template <class Body>
  static bool attempt(const Body& body) {
    try {
      return body(), true;
    } catch (const std::invalid_argument&) {
      return false;
    }
  }

  Source table(Index rows, Index columns) {
    return tables_.emplace_back(random_table(size_near(rows), size_near(columns))).source();
  }
  View made(Index width) { return views_.emplace_back(fresh(program_, near(width))); }
  View used() {
    const View view = views_.empty() ? View{} : views_[below(views_.size())];
    return {near(view.buffer, 40), near(view.offset, 40), near(view.width, 40)};
  }

  void embed() {
    const Index width = 1 + below(100);
    const auto by = Lookup(below(3));
    const Source rows = table(by == Lookup::position ? limits_.context : kVocabulary, width);
    program_.add_embed(made(width), rows, by, below(4) ? std::nullopt : std::optional(used()));
  }

  void linear(View in) {
    const Index outputs = 1 + below(100), rows = outputs * (1 + below(2));
    const auto numbers = [&] { return random_vector(size_near(in.width)); };
    PackedMatrix::Adjustments adjustments;
    if (below(2)) adjustments.center = numbers();
    if (below(2)) adjustments.spread = numbers();
    const auto matrix =
        target_.matrix({near(outputs), near(in.width), rows > outputs}, adjustments);
    matrix->pack(near(0), table(rows / 2, in.width), 1);
    matrix->pack(near(rows / 2), table(rows - rows / 2, in.width), 1);
    if (below(2)) matrix->set_bias(near(0), random_vector(size_near(rows)));
    if (!below(4)) return program_.add_embed(made(in.width), matrix, Lookup::token, std::nullopt);
    const auto residual = below(2) ? std::optional(made(outputs)) : std::nullopt;
    const View out = made(outputs + below(2) * below(40));
    std::vector<Update> updates(below(3));
    for (Update& update : updates) {
      const Index rank = 1 + below(20), first = below(rows);
      update = {near(1 + below(2)), near(first), table(rank, in.width), table(rank, rows - first)};
    }
    program_.add_linear({out.buffer, out.width - outputs, outputs}, in, matrix,
                        Activation(below(8)), residual, updates);
  }

  void experts(View in) {
    const Index count = 1 + below(9), inner = 1 + below(40);
    const auto up = target_.matrix({near(inner), near(in.width), bool(below(4)), near(count)});
    const auto down = target_.matrix({near(in.width), near(inner), false, near(count)});
    up->pack(near(0), table(count * inner, in.width), 1);
    const Routing routing{made(count), near(1 + below(count)), bool(below(2)),
                          random_vector(size_near(below(2) * count))};
    program_.add_experts(made(in.width), in, routing, up, Activation(below(8)), down,
                         below(2) ? std::optional(in) : std::nullopt);
  }

  void add_operation() {
    const View in = used();
    Index part = 1 + below(std::max<Index>(1, in.width));  // becomes a divisor of the width
    while (in.width % part) --part;
    const View shared{in.buffer, near(in.offset), below(2) ? in.width : near(part)};
    const Index heads = in.width / part;
    const auto maybe = [](Index size) { return random_vector(size_near(below(2) * size)); };
    const Scoring scoring{near(part), 1, maybe(heads * (1 + 2 * below(9))), float(below(2)),
                          maybe(heads)};
    const auto out = [&] { return below(4) ? made(in.width) : used(); };
    switch (below(20)) {
      case 0: return embed();
      case 1:
        return program_.add_norm(out(), in, random_vector(size_near(part)),
                                 random_vector(size_near(below(2) * part)), 0.01f, below(2));
      case 2: return program_.add_angles(made(2 * part), random_vector(size_near(part)), 1);
      case 3: return program_.add_rotary(out(), in, shared, near(part), below(2));
      case 4:
        program_.add_causal_attention(out(), in, shared, shared, scoring, near(below(40)));
        return program_.add_shared_attention(out(), in, scoring, near(0));
      case 5: return program_.add_full_attention(out(), in, shared, shared, scoring);
      case 6: return program_.add_write_kv(in, in, near(part));
      case 7: return program_.add_cross_attention(out(), in, near(part), 1);
      case 8:
        return below(2) ? program_.add_select(out(), in)
                        : program_.add_pool(out(), in, Pooling(below(6)));
      case 9: {
        const std::vector<std::int32_t> buckets(size_near(3), near(part - 1));
        const RelativeScores relative{in, below(2) ? in : used(), buckets};
        return program_.add_full_attention(out(), in, shared, shared, {part, 1}, 0, 0, relative);
      }
      case 10: return program_.add_product(out(), shared, in, Activation(below(8)));
      case 11: return program_.add_unfold(made(3 * in.width), in);
      case 12:
        return program_.add_convolution(out(), in, random_vector(size_near(3 * in.width)),
                                        maybe(in.width), Activation(below(8)));
      case 13: {
        const View gates{in.buffer, in.offset, near(heads)};
        return program_.add_delta_rule(out(), shared, shared, in, near(part), gates, gates,
                                       random_vector(size_near(heads)));
      }
      case 14: return experts(in);
      case 15:
        return program_.add_input(made(input_width_ = in.width),
                                  below(2) ? std::optional(in) : std::nullopt);
      default: return linear(in);
    }
  }

  Feed random_feed(Index pages) {
    const auto numbers = [](Index count, Index bound) {
      std::vector<std::int32_t> values(size_near(count));
      for (auto& value : values) value = near(below(bound), 400);
      return values;
    };
    const Index count = 1 + below(std::min(limits_.step_tokens, limits_.context));
    const Index position = near(below(3) ? 0 : limits_.context - count);
    const Index source_tokens = near(1 + below(limits_.context));
    const auto& inputs = inputs_.emplace_back(random_vector(size_near(count * input_width_)));
    return {numbers(count, kVocabulary),
            position,
            numbers(ceil_div(position + count, kPageTokens), pages),
            near(below(count + 1)),
            numbers(below(2) * count, kVocabulary),
            numbers(ceil_div(source_tokens, kPageTokens), pages),
            source_tokens,
            numbers(ceil_div(position + count, kPageTokens), pages),
            near(below(pages)),
            {{near(1 + below(count)), near(below(pages))}},
            below(2) ? inputs.data() : nullptr,
            Index(inputs.size()),
            bool(below(4)),
            near(below(3))};
  }

  const Target target_;
  const Program::Limits limits_;
  Program program_;
  std::deque<Table> tables_;
  std::vector<View> views_;
  Index input_width_ = 0;
  std::deque<std::vector<float>> inputs_;
};

void check_guards(Target target, int programs) {
  int steps = 0;
  for (int i = 0; i < programs; ++i) steps += RandomProgram(target).run();
  check(steps > programs / 4 && steps < 4 * programs, "the random steps were all alike in fate");
}
