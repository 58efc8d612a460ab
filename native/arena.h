// Memory for weights, scratch and the cache.
#pragma once

#include <vector>

#include "kernels.h"

namespace inferry {

// Hands out zeroed, cache-line-aligned memory from huge pages, in order, and frees it all at once.
// Memory that is never touched costs nothing, so buffers can be sized for the worst case.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  template <class T = Byte>
  T* allocate(Index count) {
    return reinterpret_cast<T*>(allocate_bytes(count * sizeof(T)));
  }
  Index used_bytes() const { return used_bytes_; }

 private:
  struct Mapping {
    void* address;
    Index bytes;
  };
  Byte* allocate_bytes(Index bytes);

  std::vector<Mapping> mappings_;
  Byte* next_ = nullptr;
  Index free_bytes_ = 0, used_bytes_ = 0;
};

}  // namespace inferry
