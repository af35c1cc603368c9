// A snapshot has one holder's blocks at one moment, and can be read while the table goes on
// changing.
//
// Taking a snapshot copies nothing, since it is a `BlockArray::View`. The slow part is to put
// parents before children, and that is done one run at a time.
#pragma once

#include <vector>

#include "blocks.hpp"
#include "chain.hpp"

namespace kvatlas {

class Snapshot : public BlockArray::View {
 public:
  // `root` is the root of the holder's keys; see Chain.
  Snapshot(const std::shared_ptr<Blocks>& blocks, u64 root)
      : View({blocks, &blocks->array()}),
        root_(root),
        unseen_(blocks->size()),
        seen_(extent().size() / 4 + 1) {}

  // Returns up to `limit` blocks, each of which is the parent of the next, or no blocks at the end.
  // If the first block's parent is held, an earlier run has included that parent.
  std::vector<Place> next_run(size_t limit) {
    while (path_.empty() && unseen_ != 0) look_at_next_place();
    std::vector<Place> run;
    for (; !path_.empty() && run.size() < limit; path_.pop_back()) {
      if (!run.empty() && !continues(run.back(), path_.back())) break;
      run.push_back(path_.back());
    }
    return run;
  }

 private:
  // If the next place has a leaf, this puts the leaf and its unseen ancestors on the path.
  void look_at_next_place() {
    // The second pass is for labels that a faulty engine chained in a circle, which have no leaf.
    const bool leaves_only = looked_ < extent().size();
    Place place = extent()[leaves_only ? looked_ : looked_ - extent().size()];
    ++looked_;
    if (leaves_only && (*this)[place].children != 0) return;
    while (place != 0 && (*this)[place].copies != 0 && see(place)) {
      path_.push_back(place);
      place = parent_of(*this, (*this)[place]);
    }
  }

  // Marks a place as seen, and returns whether it was unseen.
  bool see(Place place) {
    const auto bit = static_cast<u8>(1 << place % 8);
    if (seen_[place / 8] & bit) return false;
    seen_[place / 8] |= bit;
    --unseen_;
    return true;
  }

  // A parent's label may have been reused for other content since its child was stored.
  bool continues(Place parent, Place child) const {
    const Block& block = (*this)[child];
    const u64 expected = link((*this)[parent].key ^ root_, block.hash) ^ root_;
    return block.key == expected && extras(parent).tag == extras(child).tag;
  }

  const u64 root_;
  // This counts the held blocks that have not been put on the path yet.
  size_t unseen_;
  // This has a bit for each place.
  Zeroed<u8> seen_;
  // These blocks, from a leaf upwards, have yet to be returned.
  std::vector<Place> path_;
  size_t looked_ = 0;
};

}  // namespace kvatlas
