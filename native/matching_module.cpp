// This file defines the part of the extension module that matches a prompt against a fleet.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "owning_chain.hpp"
#include "query_answer.hpp"
#include "rank_set.hpp"

namespace kvatlas {
namespace {

using namespace nb::literals;

using HitFields = std::tuple<size_t, size_t, size_t, size_t, std::array<size_t, 3>>;

nb::object as_object(const Hit& hit, nb::handle hit_type) {
  if (!hit.needs_load()) return hit_type(hit.cached_tokens, hit.device, hit.host, hit.disk);
  return hit_type(hit.cached_tokens, hit.device, hit.host, hit.disk,
                  nb::make_tuple(hit.loaded[0], hit.loaded[1], hit.loaded[2]));
}

void init_rank_set(RankSet* self, std::shared_ptr<const Table> table,
                   std::shared_ptr<FleetHits> fleet,
                   const std::vector<std::tuple<bool, bool, size_t, size_t, size_t>>& groups,
                   const std::vector<std::tuple<std::optional<size_t>, size_t, bool>>& roles,
                   size_t block_size, size_t hit_step, size_t chunk_blocks, bool hybrid,
                   bool is_predictable, bool has_key_group, bool has_label_only,
                   bool loads_after_device, bool kept_through_clear) {
  if (block_size == 0 || hit_step == 0 || chunk_blocks > SIZE_MAX / block_size) {
    throw nb::value_error("the shape has impossible sizes");
  }
  RankShape shape{{},
                  {},
                  {true},
                  block_size,
                  hit_step,
                  chunk_blocks,
                  hybrid,
                  is_predictable,
                  has_key_group,
                  has_label_only,
                  loads_after_device,
                  kept_through_clear};
  for (const auto& [is_full_attention, is_mamba, size, window, sinks] : groups) {
    if (size == 0) throw nb::value_error("a layer group has blocks without tokens");
    shape.groups.push_back({is_full_attention, is_mamba, size, window, sinks});
  }
  for (const auto& [group, tier, of_key_group] : roles) {
    if (group && *group >= groups.size()) throw nb::index_error("no such layer group");
    shape.has_tier.at(tier) = true;
    shape.roles.push_back({group, tier, of_key_group});
  }
  new (self) RankSet(std::move(table), std::move(fleet), std::make_shared<RankShape>(shape));
}

struct FiguresHash {
  size_t operator()(const std::vector<size_t>& figures) const {
    return xxh3(reinterpret_cast<const u8*>(figures.data()), figures.size() * sizeof(size_t), 0);
  }
};

// MatchMaker turns hits into Python's `Match` objects. Workers with equal hits share one object.
class MatchMaker {
 public:
  MatchMaker(const FleetHits& fleet, nb::handle match_type, nb::handle hit_type, nb::tuple views)
      : fleet_(fleet), match_type_(match_type), hit_type_(hit_type), views_(std::move(views)) {}

  nb::handle match_of(const FleetHits::Worker& worker) {
    const View view = fleet_.view_of_match(worker);
    figures_.assign(1, view);
    for (const FleetHits::Rank& rank : worker.ranks) {
      if (fleet_.hit(rank).is_miss()) continue;
      const auto& [cached, device, host, disk, loaded] = fleet_.hit(rank);
      figures_.insert(figures_.end(), {static_cast<size_t>(rank.number), cached, device, host, disk,
                                       loaded[0], loaded[1], loaded[2]});
    }
    if (latest_ == nullptr || latest_->first != figures_) {
      latest_ = &*made_.try_emplace(figures_).first;
      if (!latest_->second.is_valid()) latest_->second = make(worker, view);
    }
    return latest_->second;
  }

 private:
  nb::object make(const FleetHits::Worker& worker, View view) const {
    nb::dict hits;
    size_t cached = 0, longest = 0;
    for (const FleetHits::Rank& rank : worker.ranks) {
      const Hit hit = fleet_.hit(rank);
      if (hit.is_miss()) continue;
      hits[nb::int_(rank.number)] = as_object(hit, hit_type_);
      cached = std::max(cached, hit.cached_tokens);
      longest = std::max(longest, hit.disk);
    }
    return match_type_(cached, longest, views_[static_cast<size_t>(view)], hits);
  }

  const FleetHits& fleet_;
  nb::handle match_type_, hit_type_;
  nb::tuple views_;
  std::vector<size_t> figures_;
  std::unordered_map<std::vector<size_t>, nb::object, FiguresHash> made_;
  decltype(made_)::value_type* latest_ = nullptr;
};

void fill_matches(const FleetHits& fleet, const nb::dict& workers, const nb::dict& matches,
                  nb::handle match_type, nb::handle hit_type, nb::tuple views) {
  MatchMaker maker(fleet, match_type, hit_type, std::move(views));
  for (const auto [name, id] : workers) {
    matches[name] = maker.match_of(fleet.worker(nb::cast<size_t>(id)));
  }
}

// Columns borrows the i64 ids of some workers, and an array with `rows` doubles for each of them. A
// negative id stands for a worker whose cache is unknown.
class Columns {
 public:
  Columns(const FleetHits& fleet, const nb::bytes& ids, nb::handle cells, size_t rows = 3)
      : fleet_(fleet), ids_(contents(ids)), cells_(cells, PyBUF_WRITABLE) {
    const bool has_doubles = cells_.view().itemsize == sizeof(double);
    if (!has_doubles || cells_.bytes().count<double>() != rows * size()) {
      throw nb::value_error("the array has the wrong number of doubles for each worker");
    }
  }

  size_t size() const { return ids_.count<std::int64_t>(); }
  void set(size_t cell, size_t value) const {
    static_cast<double*>(cells_.view().buf)[cell] = static_cast<double>(value);
  }

  const FleetHits::Worker& worker(size_t column) const {
    const auto id = ids_.at<std::int64_t>(column);
    return id < 0 ? unknown_ : fleet_.worker(static_cast<size_t>(id));
  }

 private:
  const FleetHits& fleet_;
  const FleetHits::Worker unknown_;
  Bytes ids_;
  Borrowed cells_;
};

std::pair<bool, bool> write_hits(const FleetHits& fleet, const nb::bytes& ids, nb::handle cells) {
  const Columns columns(fleet, ids, cells);
  const size_t size = columns.size();
  bool all_exact = true, any_loaded = false;
  for (size_t i = 0; i < size; ++i) {
    const auto [hit, view] = fleet.hit_on_any_rank(columns.worker(i));
    columns.set(i, hit.cached_tokens);
    columns.set(size + i, hit.disk);
    columns.set(2 * size + i, view);
    all_exact &= view == kExact;
    any_loaded |= hit.needs_load();
  }
  return {all_exact, any_loaded};
}

void write_views(const FleetHits& fleet, const nb::bytes& ids, nb::handle cells) {
  const Columns columns(fleet, ids, cells);
  const size_t size = columns.size();
  for (size_t i = 0; i < size; ++i) {
    columns.set(i, 0);
    columns.set(size + i, 0);
    columns.set(2 * size + i, columns.worker(i).view);
  }
}

void write_loaded(const FleetHits& fleet, const nb::bytes& ids, nb::handle cells) {
  const Columns columns(fleet, ids, cells);
  for (size_t i = 0; i < columns.size(); ++i) {
    const Hit& hit = fleet.hit_on_any_rank(columns.worker(i)).first;
    for (size_t tier = 0; tier < 3; ++tier) columns.set(3 * i + tier, hit.loaded[tier]);
  }
}

void write_host_tier_hits(const FleetHits& fleet, const nb::bytes& ids, nb::handle cells) {
  const Columns columns(fleet, ids, cells, 1);
  for (size_t i = 0; i < columns.size(); ++i) {
    columns.set(i, fleet.host_tier_hit(columns.worker(i)));
  }
}

void define_fleet_hits(nb::module_& m) {
  nb::class_<FleetHits>(m, "FleetHits")
      .def(nb::init<>())
      .def("set_worker",
           [](FleetHits& fleet, size_t id, size_t view, size_t rank_count,
              const std::vector<std::pair<std::int64_t, size_t>>& ranks) {
             if (view >= kViews) throw nb::index_error("no such view");
             FleetHits::Worker worker{static_cast<View>(view), rank_count, {}};
             for (const auto& [number, rank] : ranks) worker.ranks.push_back({number, rank});
             fleet.set_worker(id, std::move(worker));
           })
      .def("fill_matches", &fill_matches)
      .def("write_hits", &write_hits)
      .def("write_views", &write_views)
      .def("write_loaded", &write_loaded)
      .def("write_host_tier_hits", &write_host_tier_hits)
      .def_rw("wants_host_tier_hits", &FleetHits::wants_host_tier_hits);

  nb::class_<QueryAnswer>(m, "QueryAnswer")
      .def(nb::init<>())
      .def("add_listener", &QueryAnswer::add_listener)
      .def("remove_listener", &QueryAnswer::remove_listener)
      .def("write", [](QueryAnswer& answer, const FleetHits& fleet) {
        const auto [start, rest] = answer.write(fleet);
        Packed<char> whole(start.size() + rest.size());
        std::copy(rest.begin(), rest.end(), std::copy(start.begin(), start.end(), whole.data));
        return whole.object;
      });
}

void define_rank_set(nb::module_& m) {
  nb::class_<Query>(m, "Query")
      .def(
          "__init__",
          [](Query* self, const Table& table, OwningChain& chain, size_t limit, bool knows_length) {
            new (self) Query{{table, chain}, limit, knows_length};
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());

  nb::class_<RankSet>(m, "RankSet")
      .def("__init__", &init_rank_set, "table"_a, "hits"_a, nb::kw_only(), "groups"_a, "roles"_a,
           "block_size"_a, "hit_step"_a, "chunk_blocks"_a, "hybrid"_a, "is_predictable"_a,
           "has_key_group"_a, "has_label_only"_a, "loads_after_device"_a, "kept_through_clear"_a)
      .def("__len__", [](const RankSet& ranks) { return ranks.ids().size(); })
      .def("ids", &RankSet::ids)
      .def("empty_copy", &RankSet::empty_copy)
      .def("add", &RankSet::add)
      .def("remove", &RankSet::remove)
      .def("predict",
           [](const RankSet& ranks, Query& query) { ranks.predict(query, std::nullopt); })
      .def("predict_by_labels",
           [](const RankSet& ranks, Query& query, const nb::bytes& labels) {
             ranks.predict(query, contents(labels));
           })
      .def("add_label_only_blocks",
           [](const RankSet& ranks, Query& query, const nb::bytes& labels, size_t unit,
              size_t first_block) {
             ranks.add_label_only_blocks(query, contents(labels), unit, first_block);
           })
      .def("set_certain", &RankSet::set_certain)
      .def("set_hit",
           [](const RankSet& ranks, const HitFields& fields, bool only_if_longer) {
             const auto& [cached, device, host, disk, loaded] = fields;
             ranks.set_hit({cached, device, host, disk, loaded}, only_if_longer);
           })
      .def("split_by_prediction",
           [](const RankSet& ranks, nb::handle hit_type) {
             nb::list parts;
             for (auto& [prediction, part] : ranks.split_by_prediction()) {
               parts.append(nb::make_tuple(as_object(prediction.hit, hit_type),
                                           prediction.max_blocks, std::move(part)));
             }
             return parts;
           })
      .def("split_by_keys",
           [](const RankSet& ranks, const std::vector<RankSet::Roles>& selections,
              OwningChain& chain) {
             nb::list parts;
             for (auto& [masks, part] : ranks.split_by_keys(selections, chain)) {
               nb::list held;
               for (const std::string& mask : masks)
                 held.append(nb::bytes(mask.data(), mask.size()));
               parts.append(nb::make_tuple(held, std::move(part)));
             }
             return parts;
           })
      .def("split_by_labels",
           [](const RankSet& ranks, const RankSet::Roles& roles, const nb::bytes& labels) {
             return ranks.split_by_labels(roles, contents(labels));
           })
      .def("split_by_blocks", &RankSet::split_by_blocks);
}

}  // namespace

void define_matching(nb::module_& m) {
  m.def("short_block_keys", [](const OwningChain& chain) {
    const std::vector<u64> keys = chain.short_block_keys();
    return nb::bytes(keys.data(), keys.size() * sizeof(u64));
  });
  define_fleet_hits(m);
  define_rank_set(m);
}

}  // namespace kvatlas
