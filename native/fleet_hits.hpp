// FleetHits has every rank's hit for the latest query, and knows which ranks make up each worker.
//
// A rank is known by the number of its device holder, and a worker by that of its first rank.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <tuple>
#include <vector>

#include "bytes.hpp"

namespace kvatlas {

// These are the positions in kvatlas.index.answers.VIEWS.
enum View : size_t { kExact, kPartial, kRecovering, kViews };

// The fields are those of kvatlas.index.Hit. A rank that holds nothing of a prompt has all zeros.
struct Hit {
  size_t cached_tokens, device, host, disk;
  std::array<size_t, 3> loaded;

  bool is_miss() const { return cached_tokens == 0 && disk == 0; }
  bool needs_load() const { return (loaded[0] | loaded[1] | loaded[2]) != 0; }
  bool operator==(const Hit& other) const { return std::memcmp(this, &other, sizeof(Hit)) == 0; }
};

struct Prediction {
  Hit hit;
  // No hit can be longer than this many whole blocks and a partial block.
  size_t max_blocks;
  bool is_certain;
  // See `HitRule::host_tier_hit`. It is worked out only while `wants_host_tier_hits` is set.
  size_t host_tier_hit = 0;
};

class FleetHits {
 public:
  struct Rank {
    // This is the data-parallel rank, as the engine numbers it.
    std::int64_t number;
    size_t id;
  };

  struct Worker {
    View view = kPartial;
    // This also counts the ranks that are left out of `ranks` while they recover.
    size_t rank_count = 0;
    std::vector<Rank> ranks;
  };

  bool wants_host_tier_hits = false;

  void set_worker(size_t id, Worker worker) {
    for (const Rank& rank : worker.ranks) {
      if (rank.id >= predictions_.size()) predictions_.resize(rank.id + 1);
    }
    if (id >= workers_.size()) workers_.resize(id + 1);
    workers_[id] = std::move(worker);
  }

  const Worker& worker(size_t id) const { return workers_.at(id); }
  Prediction& of_rank(size_t id) { return predictions_.at(id); }
  const Hit& hit(const Rank& rank) const { return predictions_[rank.id].hit; }

  // Returns the worker's view, or `kPartial` if only this query is uncertain.
  View view_of_match(const Worker& worker) const {
    for (const Rank& rank : worker.ranks) {
      if (!predictions_[rank.id].is_certain) return std::max(worker.view, kPartial);
    }
    return worker.view;
  }

  // Returns the hit that a request gets whichever rank the engine chooses, and the view of it.
  std::pair<const Hit&, View> hit_on_any_rank(const Worker& worker) const {
    static constexpr Hit kMiss{};
    const View view = worker.rank_count == 1 ? view_of_match(worker) : kPartial;
    if (worker.ranks.empty() || worker.ranks.size() < worker.rank_count) return {kMiss, view};
    const Hit* least = &hit(worker.ranks[0]);
    for (const Rank& rank : worker.ranks) {
      if (hit(rank).is_miss()) return {kMiss, view};
      if (hit(rank).cached_tokens < least->cached_tokens) least = &hit(rank);
    }
    return {*least, view};
  }

  // Returns the host tier's hit of a worker that has one rank. A peer cannot choose among several.
  size_t host_tier_hit(const Worker& worker) const {
    const bool has_one_rank = worker.rank_count == 1 && worker.ranks.size() == 1;
    return has_one_rank ? predictions_[worker.ranks[0].id].host_tier_hit : 0;
  }

 private:
  std::vector<Worker> workers_;
  std::vector<Prediction> predictions_;
};

}  // namespace kvatlas
