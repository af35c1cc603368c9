// Zeroed is an array of plain values that starts out filled with zeros.
//
// Large arrays are mapped directly. malloc would keep the memory of every outgrown table, and the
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
    std::swap(committed_, other.committed_);
    return *this;
  }
  ~Zeroed() {
    if (mapped()) {
      munmap(data_, bytes());
    } else {
      std::free(data_);
    }
  }

  // Enlarges the array and keeps its values. Where the system allows, a mapping is moved rather
  // than copied.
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

  // Commits the memory of an array that will be touched all over. This asks for huge pages, and
  // takes one system call instead of many page faults. Fresh memory can cost over a millisecond per
  // megabyte, so a caller may commit it in parts.
  void commit(size_t up_to_byte = SIZE_MAX) {
    const size_t end = std::min(up_to_byte / kHuge * kHuge, bytes());
    if (!mapped() || end <= committed_) return;
#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_WRITE)
    if (committed_ == 0) madvise(data_, bytes(), MADV_HUGEPAGE);
    madvise(reinterpret_cast<u8*>(data_) + committed_, end - committed_, MADV_POPULATE_WRITE);
#endif
    committed_ = end;
  }

  // Commits the next part, and returns whether there was one.
  bool warm() {
    const size_t before = committed_;
    commit(committed_ + kHuge);
    return committed_ != before;
  }

  size_t size() const { return size_; }
  size_t bytes() const { return size_ * sizeof(T); }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](size_t i) const { return data_[i]; }

 private:
  static constexpr size_t kHuge = 2 << 20;

  bool mapped() const { return bytes() >= 64 * 1024; }

  T* data_ = nullptr;
  size_t size_ = 0, committed_ = 0;
};

}  // namespace kvatlas
