// Who holds which keys.
//
// A holder is a set of blocks, numbered by the table; the index makes one for each tier of each
// rank. Holders are taken 64 at a time, and each such shard maps a key to one word with a bit per
// holder. One probe thus answers for a whole shard, however many of its holders share a block.
//
// A key names its whole prefix, so a block does not depend on its parent being present: removing
// one cuts the match short, and storing it again restores the rest. Engines seldom leave such gaps,
// and while a holder has none, one key vouches for all before it and a query can stride.
//
// Invariant: a holder's bit is set under a key exactly while it has a block with that key.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "blocks.hpp"
#include "chain.hpp"
#include "snapshot.hpp"

namespace kvatlas {

// What the blocks after a block take from it.
struct Lineage {
  u64 key;
  u64 seed;  // a term of the hash seed that only the first event of a sequence states
};

struct Description {
  std::optional<u64> parent;
  u64 hash, key, seed, tag;
};

class Table {
 public:
  Table() = default;
  Table(const Table&) = delete;

  size_t add_holder();
  void drop_holder(size_t holder);
  void clear(size_t holder);

  // Adds a copy of each block, for as many as there are both u64 `labels` and links in `chain`.
  // A label that named another key until now starts again from one copy.
  size_t store(size_t holder, Bytes labels, std::optional<u64> parent, Chain& chain, u64 seed);
  // Adds a copy of each block that one of `sources` has under one of the labels, and returns how
  // many.
  size_t store_from(size_t holder, const std::vector<size_t>& sources, Bytes labels);
  // Each of the labels has just been stored once, and stands for as many as the u32 `copies` says.
  void multiply(size_t holder, Bytes labels, Bytes copies);
  // Marks those of the labels that are held, until they go. `store_from` passes a tag on.
  void tag(size_t holder, Bytes labels, u64 tag);
  // The label of each copy with that tag. It looks at every block.
  std::vector<u64> tagged(size_t holder, u64 tag) const;
  // Takes one copy of each block away, and returns how many of the labels were known.
  size_t remove(size_t holder, Bytes labels);

  // The labels of the blocks with a key of the chain from `start` up to `end`, and with at least
  // `copies`. It looks at every block.
  std::vector<u64> labels_of(size_t holder, Chain& chain, size_t start, size_t end,
                             u32 copies) const;
  std::optional<Description> describe(size_t holder, u64 label) const;
  std::optional<Lineage> lineage(size_t holder, u64 label) const;
  // For every holder, how many of the chain's first blocks it has.
  std::vector<size_t> leading(Chain& chain) const;
  // The first block from `start` on that the holder lacks.
  size_t reach(size_t holder, Chain& chain, size_t start) const;
  // For each of the chain's blocks before `end`, or each label: 1 if any of `holders` has it.
  std::string has_keys(const std::vector<size_t>& holders, Chain& chain, size_t end) const;
  std::string has_labels(const std::vector<size_t>& holders, Bytes labels) const;

  void snapshot(size_t holder, u64 root, Snapshot& into) const {
    into.take(at(holder).blocks, at(holder).seeds, at(holder).tags, root);
  }
  size_t places(size_t holder) const { return at(holder).blocks.places(); }
  // See FlatTable::anticipate.
  void anticipate(size_t holder, bool growing) {
    at(holder).blocks.anticipate(growing);
    at(holder).shard.anticipate(growing);
  }
  size_t size(size_t holder) const { return at(holder).blocks.size(); }
  size_t bytes() const;

 private:
  struct Holder {
    Holder(WordMap& shard_of_holder, u64 bit_in_shard)
        : shard(shard_of_holder), bit(bit_in_shard) {}

    Place add(u64 label, Place parent, u64 hash, Lineage lineage);
    void mark(u64 key);
    void unmark(u64 key);

    WordMap& shard;
    const u64 bit;
    Blocks blocks;
    WordMap twins;  // key -> further labels with that key, as after an adapter was reloaded
    WordMap seeds;  // label -> inherited seed
    WordMap tags;   // label -> tag
  };

  Holder& at(size_t holder) const;
  void walk(size_t shard, Chain& chain, std::vector<size_t>& runs) const;

  std::vector<std::unique_ptr<WordMap>> shards_;
  std::vector<std::unique_ptr<Holder>> holders_;  // null where one was dropped
};

}  // namespace kvatlas
