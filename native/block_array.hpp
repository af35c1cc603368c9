// BlockArray is the memory of one holder's blocks, which it knows by their places.
//
// A freed place is used again for the next block. Once most places are free, a compaction gives
// their memory back. The array has two halves for that purpose, and uses one of them at a time.
// The compaction has three passes, each of which runs in steps:
//   1. It moves each block to the other half, and leaves the new place behind in the old one.
//   2. It points each block at the new place of its parent.
//   3. It frees the old half.
//
// A `View` shows the array as it was at one moment. Before a block changes, every open view saves
// a copy of it.
//
// Invariants:
//   - A place is in use exactly while its block has copies or children. So if a block's parent has
//     no children, that parent has been moved.
//   - New blocks go to the current half, and only that half has a list of free places.
//   - While a view is open, no block is moved and no memory is freed.
#pragma once

#include <deque>
#include <memory>
#include <stdexcept>
#include <vector>

#include "flat.hpp"

namespace kvatlas {

// The lowest bit of a place chooses the half, and the other bits are an index that starts from 1.
// Place 0 means no block.
using Place = u32;

struct alignas(32) Block {
  static constexpr u32 kMostCopies = (1 << 20) - 1, kMostChildren = (1 << 12) - 1;

  bool in_use() const { return copies != 0 || children != 0; }
  void set_copies(u64 count) { copies = std::min<u64>(count, kMostCopies) & kMostCopies; }

  u64 label, hash, key;
  // In a free place, this is the next free place. Where a block was moved, it is the new place.
  Place parent;
  u32 copies : 20;
  u32 children : 12;
};

// Most blocks have neither of these, so they are kept apart and take memory only where they are
// set.
struct Extras {
  u64 seed, tag;
};

// An extent numbers the places that have been handed out, from 0 up to its size.
struct Extent {
  size_t size() const { return size_t{used[0]} + used[1]; }
  Place operator[](size_t number) const {
    return static_cast<Place>(number < used[0] ? 2 * number + 2 : 2 * (number - used[0]) + 3);
  }
  bool contains(Place place) const { return place / 2 <= used[place % 2]; }

  u32 used[2];
};

// Returns the place of a block's parent in an array or a view, or 0 if it has no parent.
template <class Array>
Place parent_of(const Array& array, const Block& block) {
  const bool moved = block.parent != 0 && array[block.parent].children == 0;
  return moved ? array[block.parent].parent : block.parent;
}

class BlockArray {
 public:
  class View;

  const Block& operator[](Place place) const { return halves_[place % 2].blocks[index(place)]; }
  Block& edit(Place place) {
    if (!views_.empty()) save(place);
    return halves_[place % 2].blocks[index(place)];
  }

  bool has_extras() const { return halves_[0].extras.size() + halves_[1].extras.size() != 0; }
  Extras extras(Place place) const {
    const Zeroed<Extras>& all = halves_[place % 2].extras;
    return index(place) < all.size() ? all[index(place)] : Extras{};
  }
  [[gnu::noinline]] void set_extras(Place place, Extras wanted) {
    const Extras present = extras(place);
    if (wanted.seed == present.seed && wanted.tag == present.tag) return;
    edit(place);
    Half& half = halves_[place % 2];
    if (index(place) >= half.extras.size()) half.extras.grow(half.blocks.size());
    half.extras[index(place)] = wanted;
  }

  const Extent& extent() const { return extent_; }
  bool has_views() const { return !views_.empty(); }

  size_t bytes() const {
    size_t total = 0;
    for (const size_t half : {0u, 1u}) {
      const size_t used = extent_.used[half];
      total += used * sizeof(Block) + std::min(used, halves_[half].extras.size()) * sizeof(Extras);
    }
    return total;
  }

  // Makes room for `more` calls of `allocate`.
  void reserve(size_t more) {
    Zeroed<Block>& blocks = halves_[current_].blocks;
    const size_t needed = in_use_ + more;
    if (needed > INT32_MAX) throw std::length_error("too many blocks for one holder");
    // The extra room takes no memory until it is touched.
    if (needed > blocks.size()) blocks.grow(2 * needed);
  }

  // Returns a place that is not in use. The caller must write a whole block to it.
  Place allocate() {
    ++in_use_;
    if (free_ != 0) return std::exchange(free_, (*this)[free_].parent);
    const u32 used = ++extent_.used[current_];
    halves_[current_].blocks.commit_before(used);
    return 2 * used + current_;
  }

  // Takes back the place of a block that has no copies, children or extras left.
  void free(Place place) {
    if (place % 2 != current_) return;
    --in_use_;
    edit(place).parent = std::exchange(free_, place);
  }

  // Starts or continues a compaction, if the array needs one, and returns whether it did. The work
  // is in proportion to `changes`. `moved(from, to)` is called for each block that is moved.
  template <class Moved>
  bool tidy(size_t changes, Moved moved) {
    if (has_views() || (pass_ == Pass::kNone && !sparse())) return false;
    compact(changes, moved);
    return true;
  }

  // Frees the next part of an array that is no longer needed, and returns whether more is left.
  bool release_part() { return release_parts(halves_[0], halves_[1]); }

 private:
  // An array with this many places is not compacted, so that short-lived blocks cause no moves.
  static constexpr size_t kSmall = 256;
  // Each changed block pays for visiting this many places.
  static constexpr size_t kPlacesPerChange = 32;
  // Moving a block, and freeing a part of a half, take about as long as visiting this many places.
  static constexpr size_t kPlacesPerMove = 12, kPlacesPerPart = 16384;

  enum class Pass { kNone, kMove, kRepoint, kRelease };

  struct Half {
    bool release_part() { return release_parts(blocks, extras); }

    Zeroed<Block> blocks;
    Zeroed<Extras> extras;
  };

  static size_t index(Place place) { return place / 2 - 1; }

  bool sparse() const { return extent_.size() > kSmall && in_use_ * 4 <= extent_.size(); }

  template <class Moved>
  [[gnu::noinline]] void compact(size_t changes, Moved moved) {
    if (pass_ == Pass::kNone) start_compaction();
    for (size_t work = changes * kPlacesPerChange; work != 0 && pass_ != Pass::kNone;) {
      if (pass_ == Pass::kMove) {
        work -= std::min(work, move_next(moved) ? kPlacesPerMove : 1);
      } else if (pass_ == Pass::kRepoint) {
        repoint_next();
        --work;
      } else {
        if (!halves_[1 - current_].release_part()) pass_ = Pass::kNone;
        work -= std::min(work, kPlacesPerPart);
      }
    }
  }

  void start_compaction() {
    current_ = 1 - current_;
    free_ = 0;
    in_use_ = 0;
    start(Pass::kMove);
  }

  void start(Pass pass) {
    pass_ = pass;
    visited_ = 0;
  }

  // Visits the next place of the old half, and returns whether it had a block to move.
  template <class Moved>
  bool move_next(Moved moved) {
    const u32 old = 1 - current_;
    if (visited_ == extent_.used[old]) {
      start(Pass::kRepoint);
      return false;
    }
    const Place from = 2 * (visited_ + 1) + old;
    const bool in_use = (*this)[from].in_use();
    if (in_use) {
      reserve(1);
      const Place to = allocate();
      set_extras(to, extras(from));
      edit(to) = std::exchange(edit(from), Block{0, 0, 0, to, 0, 0});
      moved(from, to);
    }
    ++visited_;
    return in_use;
  }

  void repoint_next() {
    if (visited_ == extent_.used[current_]) {
      extent_.used[1 - current_] = 0;
      return start(Pass::kRelease);
    }
    Block& block = edit(2 * ++visited_ + current_);
    if (block.in_use()) block.parent = parent_of(*this, block);
  }

  void save(Place place);

  Half halves_[2];
  Extent extent_{};
  u32 current_ = 0;
  // This counts the places of the current half that are in use.
  size_t in_use_ = 0;
  // This is the place that was freed last.
  Place free_ = 0;
  Pass pass_ = Pass::kNone;
  // The pass has visited this many places.
  u32 visited_ = 0;
  std::vector<View*> views_;
};

class BlockArray::View {
 public:
  explicit View(std::shared_ptr<BlockArray> array)
      : array_(std::move(array)), extent_(array_->extent_) {
    array_->views_.push_back(this);
  }
  View(const View&) = delete;
  ~View() {
    std::vector<View*>& views = array_->views_;
    views.erase(std::find(views.begin(), views.end(), this));
  }

  const Extent& extent() const { return extent_; }
  const Block& operator[](Place place) const {
    const Saved* saved = find(place);
    return saved ? saved->block : (*array_)[place];
  }
  Extras extras(Place place) const {
    const Saved* saved = find(place);
    return saved ? saved->extras : array_->extras(place);
  }

 private:
  friend BlockArray;

  struct Saved {
    Block block;
    Extras extras;
  };

  const Saved* find(Place place) const {
    const u64 number = numbers_.empty() ? 0 : numbers_.get(place);
    return number == 0 ? nullptr : &saved_[number - 1];
  }

  void save(Place place) {
    if (!extent_.contains(place) || find(place)) return;
    saved_.push_back({(*array_)[place], array_->extras(place)});
    numbers_.update(place, [this](u64) { return saved_.size(); });
  }

  const std::shared_ptr<BlockArray> array_;
  const Extent extent_;
  std::deque<Saved> saved_;
  // This maps a place to its position in `saved_`, counted from 1.
  WordMap numbers_;
};

[[gnu::noinline]] inline void BlockArray::save(Place place) {
  for (View* view : views_) view->save(place);
}

}  // namespace kvatlas
