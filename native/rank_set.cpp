#include "rank_set.hpp"

#include <map>

namespace kvatlas {
namespace {

TierHits tier_hits_of(const Hit& hit) {
  TierHits hits;
  hits[kExternal] = hit.cached_tokens;
  for (size_t tier = kExternal; tier > kDevice; --tier) {
    hits[tier - 1] = hits[tier] - hit.loaded[tier - 1];
  }
  return hits;
}

}  // namespace

void RankSet::add(size_t id, const std::vector<size_t>& holders) {
  if (holders.size() != width()) throw std::invalid_argument("a rank needs a holder for each role");
  ids_.push_back(id);
  holders_.insert(holders_.end(), holders.begin(), holders.end());
}

void RankSet::remove(size_t id) {
  const auto found = std::find(ids_.begin(), ids_.end(), id);
  if (found == ids_.end()) throw std::out_of_range("no such rank");
  const auto position = static_cast<size_t>(found - ids_.begin()), last = ids_.size() - 1;
  ids_[position] = ids_[last];
  for (size_t i = 0; i < width(); ++i) holders_[position * width() + i] = holders_of(last)[i];
  ids_.pop_back();
  holders_.resize(last * width());
}

void RankSet::copy_rank(size_t position, RankSet& into) const {
  into.ids_.push_back(ids_[position]);
  into.holders_.insert(into.holders_.end(), holders_of(position), holders_of(position) + width());
}

void RankSet::check(const Roles& roles) const {
  for (const size_t role : roles) {
    if (role >= width()) throw std::out_of_range("no such role");
  }
}

void RankSet::predict(Query& query, std::optional<Bytes> labels) const {
  const RankShape& shape = *shape_;
  const bool has_one_tier = std::count(shape.has_tier.begin(), shape.has_tier.end(), true) == 1;
  if (!shape.hybrid && has_one_tier && !labels) return predict_plain(query);

  HitRule rule(shape, shape.block_size, query.limit, query.knows_length);
  std::vector<Mask> held(width());
  std::vector<ShardBit> bits(width());
  for (size_t position = 0; position < ids_.size(); ++position) {
    const size_t* holders = holders_of(position);
    Prediction& prediction = fleet_->of_rank(ids_[position]);
    for (size_t role = 0; role < width(); ++role) bits[role] = table_->shard_bit(holders[role]);
    prediction = leading_tokens(bits, query.keys);
    if (labels) {
      prediction.max_blocks = std::min(bound_by_labels(holders, *labels), query.keys.size());
    }
    if (!shape.is_predictable || (prediction.max_blocks == 0 && !labels && !shape.has_label_only)) {
      continue;
    }
    for (size_t role = 0; role < width(); ++role) {
      if (!shape.roles[role].group) continue;
      if (!labels) {
        query.keys.read(bits[role], prediction.max_blocks, held[role]);
        continue;
      }
      held[role].clear(prediction.max_blocks);
      for (size_t i = 0; i < prediction.max_blocks; ++i) {
        held[role].set(i, table_->has_label(holders[role], labels->at<u64>(i)));
      }
    }
    conclude(rule.hits(held, prediction.max_blocks), prediction);
    if (fleet_->wants_host_tier_hits && shape.has_tier[kHost]) {
      prediction.host_tier_hit = rule.host_tier_hit(held, prediction.max_blocks);
    }
  }
}

// With one group of full attention on one tier, the hit is the leading whole blocks.
void RankSet::predict_plain(Query& query) const {
  const size_t size = shape_->block_size, limit = HitRule::round_down(query.limit, size);
  for (const size_t id : ids_) {
    // `leading` walks every shard, which does not pay for a single rank.
    const size_t blocks =
        ids_.size() == 1 ? query.keys.reach(table_->shard_bit(id), 0) : query.keys.leading(id);
    const size_t tokens = blocks * size;
    fleet_->of_rank(id) = {{std::min(tokens, limit), tokens, tokens, tokens, {}}, blocks, true};
  }
}

// Returns a prediction without cached tokens, which has the key group's prefix on each tier.
Prediction RankSet::leading_tokens(const std::vector<ShardBit>& holders, HeldKeys& keys) const {
  const RankShape& shape = *shape_;
  if (!shape.has_key_group) return {{}, keys.size(), true};
  size_t device = 0, host = 0, disk = 0, tiers = 0;
  for (size_t role = 0; role < width(); ++role) {
    if (!shape.roles[role].has_key_group) continue;
    ++tiers;
    disk = keys.reach(holders[role], disk);
    if (shape.roles[role].tier <= kDevice) device = disk;
    if (shape.roles[role].tier <= kHost) host = disk;
  }
  // A prefix may go back and forth between the tiers.
  size_t max_blocks = disk;
  for (size_t previous = device; tiers > 1 && max_blocks > previous;) {
    previous = max_blocks;
    for (size_t role = 0; role < width(); ++role) {
      if (shape.roles[role].has_key_group) max_blocks = keys.reach(holders[role], max_blocks);
    }
  }
  const size_t size = shape.block_size;
  return {{0, device * size, host * size, disk * size, {}}, max_blocks, true};
}

// Returns the position of the first label that a group of full attention lacks on every tier.
size_t RankSet::bound_by_labels(const size_t* holders, Bytes labels) const {
  const RankShape& shape = *shape_;
  const auto bounding = std::find_if(shape.groups.begin(), shape.groups.end(), [&](auto& group) {
    return group.is_full_attention && group.block_size == shape.block_size;
  });
  if (bounding == shape.groups.end()) return labels.count<u64>();
  const auto group = static_cast<size_t>(bounding - shape.groups.begin());
  const auto is_held = [&](u64 label) {
    for (size_t role = 0; role < width(); ++role) {
      if (shape.roles[role].group == group && table_->has_label(holders[role], label)) return true;
    }
    return false;
  };
  size_t count = 0;
  while (count < labels.count<u64>() && is_held(labels.at<u64>(count))) ++count;
  return count;
}

void RankSet::conclude(const TierHits& hits, Prediction& prediction) const {
  Hit& hit = prediction.hit;
  hit.cached_tokens = hits[kExternal];
  for (size_t tier = kHost; tier < kTiers; ++tier)
    hit.loaded[tier - 1] = hits[tier] - hits[tier - 1];
  if (!shape_->has_key_group) {
    hit.device = HitRule::round_down(hits[kDevice], shape_->block_size);
    hit.host = HitRule::round_down(hits[kHost], shape_->block_size);
    hit.disk = HitRule::round_down(hits[kExternal], shape_->block_size);
  }
  prediction.is_certain = !(shape_->kept_through_clear && hit.needs_load());
}

void RankSet::add_label_only_blocks(Query& query, Bytes labels, size_t unit,
                                    size_t first_block) const {
  const RankShape& shape = *shape_;
  if (unit == 0 || shape.block_size % unit != 0 || first_block > query.keys.size()) {
    throw std::invalid_argument("the labels do not fit the query's blocks");
  }
  const size_t stride = shape.block_size / unit, first = first_block * stride;
  HitRule rule(shape, unit, query.limit, query.knows_length);
  std::vector<Mask> held(width());
  Mask blocks;
  for (size_t position = 0; position < ids_.size(); ++position) {
    const size_t* holders = holders_of(position);
    Prediction& prediction = fleet_->of_rank(ids_[position]);
    const size_t size = std::max(prediction.max_blocks * stride, first + labels.count<u64>());
    for (size_t role = 0; role < width(); ++role) {
      if (!shape.roles[role].group) continue;
      query.keys.read(table_->shard_bit(holders[role]), prediction.max_blocks, blocks);
      held[role].clear(size);
      for (size_t i = 0; i < blocks.size(); ++i) held[role].set((i + 1) * stride - 1, blocks[i]);
      const size_t count = table_->size(holders[role]) == 0 ? 0 : labels.count<u64>();
      for (size_t i = 0; i < count; ++i) {
        held[role].set(first + i, table_->has_label(holders[role], labels.at<u64>(i)));
      }
    }
    TierHits hits = rule.hits(held, size);
    const TierHits keyed = tier_hits_of(prediction.hit);
    for (size_t tier = kDevice; tier < kTiers; ++tier)
      hits[tier] = std::max(hits[tier], keyed[tier]);
    conclude(hits, prediction);
  }
}

void RankSet::set_certain(bool is_certain) const {
  for (const size_t id : ids_) fleet_->of_rank(id).is_certain = is_certain;
}

void RankSet::set_hit(const Hit& hit, bool only_if_longer) const {
  for (const size_t id : ids_) {
    Hit& old = fleet_->of_rank(id).hit;
    const bool is_longer =
        std::tie(hit.cached_tokens, hit.disk) > std::tie(old.cached_tokens, old.disk);
    if (is_longer || !only_if_longer) old = hit;
  }
}

RankSet::Parts<Prediction> RankSet::split_by_prediction() const {
  Parts<Prediction> parts;
  std::map<std::array<size_t, 8>, size_t> part_of;
  for (size_t position = 0; position < ids_.size(); ++position) {
    const Prediction& prediction = fleet_->of_rank(ids_[position]);
    const auto& [cached, device, host, disk, loaded] = prediction.hit;
    const auto [entry, is_new] = part_of.try_emplace(
        {cached, device, host, disk, loaded[0], loaded[1], loaded[2], prediction.max_blocks},
        parts.size());
    if (is_new) parts.emplace_back(prediction, empty_copy());
    copy_rank(position, parts[entry->second].second);
  }
  return parts;
}

RankSet::Parts<std::vector<std::string>> RankSet::split_by_keys(
    const std::vector<Roles>& selections, Chain& chain) const {
  for (const Roles& roles : selections) check(roles);
  HeldKeys keys(*table_, chain);
  Parts<std::vector<std::string>> parts;
  std::map<std::vector<Mask>, size_t> part_of;
  std::vector<Mask> masks(selections.size());
  Mask of_holder;
  for (size_t position = 0; position < ids_.size(); ++position) {
    for (size_t i = 0; i < selections.size(); ++i) {
      masks[i].clear(keys.size());
      for (const size_t role : selections[i]) {
        keys.read(table_->shard_bit(holders_of(position)[role]), keys.size(), of_holder);
        masks[i].merge(of_holder);
      }
    }
    const auto [entry, is_new] = part_of.try_emplace(masks, parts.size());
    if (is_new) {
      parts.emplace_back(std::vector<std::string>(), empty_copy());
      for (const Mask& mask : masks) parts.back().first.push_back(mask.as_bytes());
    }
    copy_rank(position, parts[entry->second].second);
  }
  return parts;
}

template <class Test>
std::pair<RankSet, RankSet> RankSet::split_in_two(const Roles& roles, Test passes) const {
  check(roles);
  std::pair parts(empty_copy(), empty_copy());
  for (size_t position = 0; position < ids_.size(); ++position) {
    const auto role_passes = [&](size_t role) { return passes(holders_of(position)[role]); };
    copy_rank(position,
              std::any_of(roles.begin(), roles.end(), role_passes) ? parts.first : parts.second);
  }
  return parts;
}

std::pair<RankSet, RankSet> RankSet::split_by_labels(const Roles& roles, Bytes labels) const {
  return split_in_two(roles, [&](size_t holder) {
    for (size_t i = 0; i < labels.count<u64>(); ++i) {
      if (table_->has_label(holder, labels.at<u64>(i))) return true;
    }
    return false;
  });
}

std::pair<RankSet, RankSet> RankSet::split_by_blocks(const Roles& roles) const {
  return split_in_two(roles, [&](size_t holder) { return table_->size(holder) != 0; });
}

}  // namespace kvatlas
