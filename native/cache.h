// The pages that keys and values are kept in.
#pragma once

#include <algorithm>

#include "arena.h"
#include "require.h"

namespace inferry {

// A page holds all layers, so that the memory in use grows with the pages in use.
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

}  // namespace inferry
