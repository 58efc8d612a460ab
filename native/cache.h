// The pages that keys, values and recurrent states are kept in.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "arena.h"
#include "require.h"

namespace inferry {

// Layers keep their pages for different times: for the whole sequence, while they are within a
// sliding window, or as one state that each token replaces.
enum class Group { full, window, state };
template <class T>
struct ByGroup : std::array<T, 3> {
  T& operator[](Group group) { return this->at(int(group)); }
  const T& operator[](Group group) const { return this->at(int(group)); }
};

// A page holds all the layers of one group, so that the memory in use grows with the pages in use.
class Cache {
 public:
  Cache(Index pages, Index page_bytes) : pages(pages), page_bytes(page_bytes) {
    require(pages >= 0 && pages <= 1 << 24, "the cache holds at most 2^24 pages");
    require(page_bytes >= 0 && page_bytes <= Index(1) << 36, "a page holds at most 2^36 bytes");
    data_ = arena_.allocate(pages * page_bytes);
  }

  Byte* data() const { return data_; }

  void check(Index page) const {
    require(page >= 0 && page < pages, "a page is outside the cache");
  }

  void copy(Index from, Index to) {
    check(from), check(to);
    std::copy_n(data_ + from * page_bytes, page_bytes, data_ + to * page_bytes);
  }

  const Index pages, page_bytes;

 private:
  Arena arena_;
  Byte* data_;
};

using Caches = ByGroup<std::shared_ptr<Cache>>;

}  // namespace inferry
