// Zeroed is an array of plain values that starts out filled with zeros.
//
// Large arrays are mapped directly. malloc would keep the memory of every outgrown table, and the
// process would stay at its high-water mark after the blocks had gone. A mapped array takes memory
// only where it has been written, and can give that memory back from the front, a part at a time.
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
    if (mapped()) {
      data_ = checked(
          mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    } else {
      data_ = new T[size]();
    }
  }
  Zeroed(Zeroed&& other) noexcept { *this = std::move(other); }
  Zeroed& operator=(Zeroed&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(committed_, other.committed_);
    std::swap(released_, other.released_);
    return *this;
  }
  ~Zeroed() {
    if (mapped()) {
      munmap(data_, bytes());
    } else {
      delete[] data_;
    }
  }

  // Enlarges the array and keeps its values. Where the system allows, a mapping is moved rather
  // than copied.
  [[gnu::noinline]] void grow(size_t size) {
#ifdef MREMAP_MAYMOVE
    if (mapped()) {
      data_ = checked(mremap(data_, bytes(), size * sizeof(T), MREMAP_MAYMOVE));
      size_ = size;
      return;
    }
#endif
    Zeroed larger(size);
    std::copy_n(data_, size_, larger.data_);
    *this = std::move(larger);
  }

  // Asks for huge pages, which speed up an array that is read all over.
  void use_huge_pages() {
#ifdef MADV_HUGEPAGE
    if (bytes() >= kHugePage) madvise(data_, bytes(), MADV_HUGEPAGE);
#endif
  }

  // Commits the memory of the values before `end`, which are about to be written. One system call
  // costs less than the page faults that it saves.
  void commit_before(size_t end) {
    if (end * sizeof(T) <= committed_ || !mapped()) return;
    const size_t stop = std::min(end * sizeof(T) / kCommit * kCommit + kCommit, bytes());
#ifdef MADV_POPULATE_WRITE
    const size_t start = committed_ / kCommit * kCommit;
    madvise(address(start), stop - start, MADV_POPULATE_WRITE);
#endif
    committed_ = stop;
  }

  // Gives back the memory of the values before `end`, as far as it fills whole huge pages. Those
  // values must not be read again.
  void release_before(size_t end) {
    const size_t offset = reinterpret_cast<std::uintptr_t>(data_) % kHugePage;
    const size_t stop = (offset + end * sizeof(T)) / kHugePage * kHugePage;
    if (!mapped() || stop <= offset + released_) return;
    madvise(address(released_), stop - offset - released_, MADV_DONTNEED);
    released_ = stop - offset;
  }

  // Frees the next part of an array that is no longer needed, and returns whether more is left.
  bool release_part() {
    if (bytes() - released_ <= 2 * kHugePage) {
      *this = Zeroed();
    } else {
      release_before((released_ + kHugePage) / sizeof(T) + 1);
    }
    return size_ != 0;
  }

  size_t size() const { return size_; }
  size_t bytes() const { return size_ * sizeof(T); }
  T& operator[](size_t i) const { return data_[i]; }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  // Memory is committed in multiples of this, which is a multiple of every usual page size.
  static constexpr size_t kCommit = 64 << 10;

  static T* checked(void* memory) {
    if (memory == MAP_FAILED) throw std::bad_alloc();
    return static_cast<T*>(memory);
  }

  bool mapped() const { return bytes() >= 64 << 10; }
  u8* address(size_t offset) const { return reinterpret_cast<u8*>(data_) + offset; }

  T* data_ = nullptr;
  size_t size_ = 0;
  // These count the leading bytes that have been committed, and that have been given back.
  size_t committed_ = 0, released_ = 0;
};

// Calls `release_part` on each argument, and returns whether any of them has more left.
template <class... Owners>
bool release_parts(Owners&... owners) {
  return (0 + ... + owners.release_part()) != 0;
}

}  // namespace kvatlas
