// A snapshot is a copy of one holder's blocks, which can be read while the table goes on changing.
//
// Taking the snapshot is one pass of memcpy. The slow part is to put parents before children, and
// that is done one run at a time.
#pragma once

#include <vector>

#include "blocks.hpp"
#include "chain.hpp"

namespace kvatlas {

class Snapshot {
 public:
  // Reserves memory for `room` blocks. `warm` can commit that memory before the snapshot is taken.
  explicit Snapshot(size_t room) : blocks_(room + 1) {}

  bool warm() { return blocks_.warm(); }

  void take(const Blocks& blocks, const WordMap& seeds, const WordMap& tags, u64 root) {
    size_ = blocks.places();
    if (blocks_.size() < size_) blocks_.grow(size_);
    std::copy_n(blocks.begin(), size_, blocks_.begin());
    seeds_ = seeds.copy();
    tags_ = tags.copy();
    seen_.assign(size_ + 1, false);
    root_ = root;
  }

  const Block& operator[](Place place) const { return blocks_[place - 1]; }
  u64 seed(Place place) const { return seeds_.get((*this)[place].label); }
  u64 tag(Place place) const { return tags_.get((*this)[place].label); }

  // Returns up to `limit` blocks, each of which is the parent of the next, or no blocks at the end.
  // If the first block's parent is held, an earlier run has included that parent.
  std::vector<Place> next_run(size_t limit) {
    // The second pass is for labels that a faulty engine chained in a circle, which have no leaf.
    while (path_.empty() && looked_ < 2 * size_) {
      const bool leaves_only = looked_ < size_;
      Place place = static_cast<Place>(looked_++ % size_ + 1);
      if (leaves_only && (*this)[place].children != 0) continue;
      for (; place != 0 && (*this)[place].copies != 0 && !seen_[place];
           place = (*this)[place].parent) {
        seen_[place] = true;
        path_.push_back(place);
      }
    }
    std::vector<Place> run;
    for (; !path_.empty() && run.size() < limit; path_.pop_back()) {
      const Block& block = (*this)[path_.back()];
      // A parent's label may have been reused for other content since its child was stored.
      if (!run.empty() && !follows((*this)[run.back()], block)) break;
      if (!run.empty() && tag(run.back()) != tag(path_.back())) break;
      run.push_back(path_.back());
    }
    return run;
  }

 private:
  bool follows(const Block& parent, const Block& child) const {
    return (link(parent.key ^ root_, child.hash) ^ root_) == child.key;
  }

  Zeroed<Block> blocks_;
  WordMap seeds_, tags_;
  std::vector<bool> seen_;
  // This is the root of the holder's keys; see Chain.
  u64 root_ = 0;
  // These blocks, from a leaf upwards, have yet to be returned.
  std::vector<Place> path_;
  size_t size_ = 0, looked_ = 0;
};

}  // namespace kvatlas
