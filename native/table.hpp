// Table records which holders have which keys.
//
// A holder is a set of blocks, and the table gives it a number. The index makes one holder for each
// layer group and tier of each rank. Holders are grouped in shards of 64, and each shard maps a key
// to one word with a bit for each holder. So one probe answers for a whole shard, however many of
// its holders share a block.
//
// A key identifies its whole prefix, so a block does not depend on its parent being present.
// Removing a block cuts the match short, and storing it again restores the rest. Engines seldom
// leave such gaps. While a holder has none, finding one key proves that it has all earlier keys, so
// a query can skip ahead.
//
// Clearing a holder takes no time. The holder gets a new bit and an empty set of blocks, and its
// former contents are retired. Later calls sweep the retired bit out of the shard, and then free
// the memory. Every store and removal does a share of that work, and of any rebuilding, in
// proportion to its own size. `tidy` does the rest when nothing changes.
//
// Invariants:
//   - A holder's bit is set under a key exactly while it has a block with that key.
//   - A retired bit is set only under the keys of retired blocks that have not been swept yet.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "blocks.hpp"
#include "chain.hpp"
#include "shard.hpp"
#include "snapshot.hpp"

namespace kvatlas {

// A lineage is what a block's children inherit from it.
struct Lineage {
  u64 key;
  // Only the first event of a sequence states this term of the hash seed.
  u64 seed;
};

struct Description {
  std::optional<u64> parent;
  u64 hash, key, seed, tag;
};

// This says where a holder is recorded: in which shard, and by which bit of that shard's words.
struct ShardBit {
  size_t shard, bit;
};

class Table {
 public:
  Table() = default;
  Table(const Table&) = delete;

  size_t add_holder();
  void drop_holder(size_t holder);
  void clear(size_t holder);
  // Does as much of the pending work as a removal of `changes` blocks would. Returns false if there
  // was nothing to do.
  bool tidy(size_t changes);

  // Adds one copy of each block that has both a u64 in `labels` and a link in `chain`, and returns
  // their number. A label that had another key until now starts again from one copy.
  size_t store(size_t holder, Bytes labels, std::optional<u64> parent, Chain& chain, u64 seed);
  // Adds one copy of each labelled block that any of the holders in `sources` has, and returns
  // their number.
  size_t store_from(size_t holder, const std::vector<size_t>& sources, Bytes labels);
  // Raises the copy counts of blocks that have just been stored once, so that each of those stores
  // counts as the matching u32 in `copies`.
  void multiply(size_t holder, Bytes labels, Bytes copies);
  // Tags the labelled blocks that are held, until they are removed. `store_from` copies the tag
  // too.
  void tag(size_t holder, Bytes labels, u64 tag);
  // Returns the label of every block with this tag, once for each copy. This scans the
  // holder, unless it has never had tags.
  std::vector<u64> tagged(size_t holder, u64 tag) const;
  // Removes one copy of each block, and returns how many of the labels were known.
  size_t remove(size_t holder, Bytes labels);

  // Returns the labels of the blocks that have at least `copies` copies, and whose key is in the
  // chain from `start` up to `end`. This scans the holder until it has found those keys.
  std::vector<u64> labels_of(size_t holder, Chain& chain, size_t start, size_t end,
                             u32 copies) const;
  std::optional<Description> describe(size_t holder, u64 label) const;
  std::optional<Lineage> lineage(size_t holder, u64 label) const;
  // Returns, for every holder, how many of the chain's leading blocks it has.
  std::vector<size_t> leading(Chain& chain) const;
  // Returns the index of the chain's first block from `start` on that the holder lacks.
  size_t reach(size_t holder, Chain& chain, size_t start) const;
  // These two return a byte for each of the chain's blocks before `end`, or for each label. The
  // byte is 1 if any of `holders` has the block.
  std::string has_keys(const std::vector<size_t>& holders, Chain& chain, size_t end) const;
  std::string has_labels(const std::vector<size_t>& holders, Bytes labels) const;
  bool has_label(size_t holder, u64 label) const { return at(holder).blocks->find(label) != 0; }
  // The result is valid until the table is next changed.
  ShardBit shard_bit(size_t holder) const;
  // Writes a shard's word for each of the chain's blocks from `start` up to `end`.
  void read_words(size_t shard, Chain& chain, size_t start, size_t end, u64* words) const;

  std::unique_ptr<Snapshot> snapshot(size_t holder, u64 root) const {
    return std::make_unique<Snapshot>(at(holder).blocks, root);
  }
  size_t size(size_t holder) const { return at(holder).blocks->size(); }
  size_t bytes() const;

 private:
  struct Holder {
    Holder(Shard& shard_of_holder, ShardBit shard_bit) : shard(shard_of_holder), where(shard_bit) {}

    Place add(u64 label, Place parent, u64 hash, Lineage lineage);
    void set_tag(Place place, u64 tag);
    void mark(u64 key);
    void unmark(u64 key);
    void reserve(size_t more);
    bool tidy(size_t changes);
    size_t bytes() const { return blocks->bytes() + twins.bytes(); }

    Shard& shard;
    const ShardBit where;
    // Snapshots share the blocks, and may outlive the table.
    const std::shared_ptr<Blocks> blocks = std::make_shared<Blocks>();
    // For each key, this counts the further labels that have it, as after an adapter was reloaded.
    WordMap twins;
  };

  // This is what a holder had when it was cleared or dropped.
  struct Retired {
    std::unique_ptr<Holder> holder;
    // The keys of this many leading places may still have the holder's bit.
    size_t unswept;
  };

  Holder& at(size_t holder) const;
  std::unique_ptr<Holder> make_holder(size_t number);
  bool reclaim(size_t changes);
  static void sweep(Retired& retired, size_t count);
  void walk(size_t shard, Chain& chain, std::vector<size_t>& runs) const;

  std::vector<std::unique_ptr<Shard>> shards_;
  // This has the number of the holder for each live bit of each shard.
  std::vector<std::array<size_t, Shard::kBits>> holder_of_bit_;
  // An entry is null if its holder was dropped.
  std::vector<std::unique_ptr<Holder>> holders_;
  std::vector<Retired> retired_;
};

}  // namespace kvatlas
