// A RankSet has ranks of one shape. It predicts all their hits in one call, and writes them into
// FleetHits.
//
// Some predictions need an engine's own hashes, which Python computes. For those, a set can be
// split into parts whose ranks hold the same of a prompt, so that Python works once for each part.
#pragma once

#include <memory>

#include "fleet_hits.hpp"
#include "held_keys.hpp"
#include "hit_rule.hpp"

namespace kvatlas {

// A query is a prompt that has been cut into blocks of one size.
struct Query {
  HeldKeys keys;
  // An engine may take at most this many tokens from its cache.
  size_t limit;
  // This is false for a query by hash.
  bool knows_length;
};

class RankSet {
 public:
  // These are positions in `RankShape::roles`.
  using Roles = std::vector<size_t>;
  // Each part of a set comes with the answer that its ranks share.
  template <class Answer>
  using Parts = std::vector<std::pair<Answer, RankSet>>;

  RankSet(std::shared_ptr<const Table> table, std::shared_ptr<FleetHits> fleet,
          std::shared_ptr<const RankShape> shape)
      : table_(std::move(table)), fleet_(std::move(fleet)), shape_(std::move(shape)) {}

  const std::vector<size_t>& ids() const { return ids_; }
  RankSet empty_copy() const { return {table_, fleet_, shape_}; }

  // `holders` has the rank's holder for each role.
  void add(size_t id, const std::vector<size_t>& holders);
  void remove(size_t id);

  // Predicts each rank's hit from its keyed blocks. With `labels`, which has a u64 for each of the
  // query's blocks, a block counts only if it is held under that label.
  void predict(Query& query, std::optional<Bytes> labels) const;
  // Lengthens the predicted hits by label-only blocks. `labels` has a u64 for each `unit` tokens
  // from the block `first_block` on.
  void add_label_only_blocks(Query& query, Bytes labels, size_t unit, size_t first_block) const;
  void set_certain(bool is_certain) const;
  // Replaces the predicted hits. With `only_if_longer`, a hit that is at least as long is kept.
  void set_hit(const Hit& hit, bool only_if_longer) const;

  // Splits the set by the predicted hits and their bounds.
  Parts<Prediction> split_by_prediction() const;
  // Splits the set by which of a chain's keys are held. The answer has a text for each entry of
  // `selections`, whose byte for a key is 1 if a holder with any of those roles has the key.
  Parts<std::vector<std::string>> split_by_keys(const std::vector<Roles>& selections,
                                                Chain& chain) const;
  // These two return the ranks in which a holder with any of the roles has any of the u64 labels,
  // or has any block at all, and then the other ranks.
  std::pair<RankSet, RankSet> split_by_labels(const Roles& roles, Bytes labels) const;
  std::pair<RankSet, RankSet> split_by_blocks(const Roles& roles) const;

 private:
  size_t width() const { return shape_->roles.size(); }
  const size_t* holders_of(size_t position) const { return &holders_[position * width()]; }
  void copy_rank(size_t position, RankSet& into) const;
  void check(const Roles& roles) const;

  void predict_plain(Query& query) const;
  Prediction leading_tokens(const std::vector<ShardBit>& holders, HeldKeys& keys) const;
  size_t bound_by_labels(const size_t* holders, Bytes labels) const;
  void conclude(const TierHits& hits, Prediction& prediction) const;

  template <class Test>
  std::pair<RankSet, RankSet> split_in_two(const Roles& roles, Test passes) const;

  std::shared_ptr<const Table> table_;
  std::shared_ptr<FleetHits> fleet_;
  std::shared_ptr<const RankShape> shape_;
  std::vector<size_t> ids_;
  // Each rank has `width()` consecutive entries.
  std::vector<size_t> holders_;
};

}  // namespace kvatlas
