// An array of zero-filled plain values.
//
// Large ones are mapped directly. malloc would keep the memory of every outgrown table, and the
// process would stay at its high-water mark after the blocks had gone.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <type_traits>
#include <utility>

#include "bytes.hpp"

namespace kvatlas {

template <class T>
class Zeroed {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  Zeroed() = default;
  explicit Zeroed(size_t size) : size_(size) {
    void* memory = mapped() ? mmap(nullptr, bytes(), PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                            : std::calloc(size, sizeof(T));
    if (memory == nullptr || memory == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<T*>(memory);
  }
  Zeroed(Zeroed&& other) noexcept { *this = std::move(other); }
  Zeroed& operator=(Zeroed&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Zeroed() {
    if (mapped()) {
      munmap(data_, bytes());
    } else {
      std::free(data_);
    }
  }

  // Keeps the values. A mapping is moved, not copied, where the system can do that.
  void grow(size_t size) {
#ifdef MREMAP_MAYMOVE
    if (mapped()) {
      void* memory = mremap(data_, bytes(), size * sizeof(T), MREMAP_MAYMOVE);
      if (memory == MAP_FAILED) throw std::bad_alloc();
      data_ = static_cast<T*>(memory);
      size_ = size;
      return;
    }
#endif
    Zeroed larger(size);
    std::copy_n(data_, size_, larger.data_);
    *this = std::move(larger);
  }

  Zeroed copy(size_t size) const {
    if (size == 0) return {};
    Zeroed same(size);
    same.commit();
    std::copy_n(data_, size, same.data_);
    return same;
  }

  // For an array that will be touched all over: huge pages, and all at once instead of by faults.
  void commit() {
#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_WRITE)
    if (!mapped()) return;
    madvise(data_, bytes(), MADV_HUGEPAGE);
    madvise(data_, bytes(), MADV_POPULATE_WRITE);
#endif
  }

  size_t size() const { return size_; }
  size_t bytes() const { return size_ * sizeof(T); }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](size_t i) const { return data_[i]; }

 private:
  bool mapped() const { return bytes() >= 64 * 1024; }

  T* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace kvatlas
