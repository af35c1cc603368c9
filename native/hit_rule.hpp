// The engines' hit is the longest prefix from which every layer group can resume.
//
// A sliding window or a Mamba state that can resume at some length may be unable to resume at a
// shorter length. So each group lowers the candidate length in turn, until no group lowers it.
//
// The rule reads masks with one bit for every `grid` tokens of a prompt. A bit is set if a block or
// a state that ends with those tokens is held. All lengths count tokens.
#pragma once

#include <array>
#include <numeric>
#include <optional>

#include "mask.hpp"

namespace kvatlas {

// These are the values of kvatlas.events.model.Tier.
enum Tier : size_t { kDevice, kHost, kDisk, kExternal, kTiers };

// Each tier has the hit that a rank would have without any slower tier.
using TierHits = std::array<size_t, kTiers>;

struct LayerGroup {
  bool is_full_attention, is_mamba;
  size_t block_size;
  // This is 0 if the group does not state its window, and must then hold the whole prefix.
  size_t window;
  size_t sinks;
};

// A role says which blocks one of a rank's holders has.
struct HolderRole {
  // This is a position in `RankShape::groups`. It is empty if the blocks do not count for a hit.
  std::optional<size_t> group;
  size_t tier;
  // The holder has the keyed blocks of the key group.
  bool has_key_group;
};

// A shape is all that decides a rank's hit, apart from its blocks. The fields have the meaning of
// those of `RankShape` in src/kvatlas/index/rank_shape.py.
struct RankShape {
  std::vector<LayerGroup> groups;
  std::vector<HolderRole> roles;
  std::array<bool, kTiers> has_tier;
  size_t block_size, hit_step, chunk_blocks;
  bool hybrid, is_predictable, has_key_group, has_label_only, loads_after_device,
      kept_through_clear;
};

class HitRule {
 public:
  // `limit` is the most that the engine may take from its cache. `knows_length` says that the
  // prompt has exactly one token more.
  HitRule(const RankShape& shape, size_t grid, size_t limit, bool knows_length)
      : shape_(shape),
        grid_(grid),
        limit_(limit),
        // vLLM reports even the last token as cached after a load, though it computes that again.
        limit_of_load_(limit + (knows_length && !shape.hybrid)),
        step_(common_multiple(shape.hit_step, grid)),
        step_of_load_(shape.chunk_blocks > 1
                          ? common_multiple(step_, shape.chunk_blocks * shape.block_size)
                          : step_),
        groups_(shape.groups.size()) {}

  // `held` has a mask of `size` bits for each role that has a group. Ranks with the same holdings
  // usually share one result.
  const TierHits& hits(const std::vector<Mask>& held, size_t size) {
    Result& recent = recent_[size % recent_.size()];
    if (recent.size != size || recent.held != held) {
      recent.size = size;
      recent.held = held;
      recent.hits = hits_by_tier(held, size);
    }
    return recent.hits;
  }

  // Returns the hit that a peer gets by pulling whole blocks from a rank's host tier alone.
  size_t host_tier_hit(const std::vector<Mask>& held, size_t size) {
    merge_tiers(held, size, kHost, kHost);
    return longest_hit(limit_of_load_, common_multiple(step_of_load_, shape_.block_size));
  }

  static size_t round_down(size_t length, size_t step) { return length - length % step; }

 private:
  struct Result {
    std::optional<size_t> size;
    std::vector<Mask> held;
    TierHits hits;
  };

  TierHits hits_by_tier(const std::vector<Mask>& held, size_t size) {
    TierHits hits{};
    merge_tiers(held, size, kDevice, kDevice);
    hits[kDevice] = longest_hit(limit_, step_);
    for (size_t tier = kHost; tier < kTiers; ++tier) {
      hits[tier] = hits[tier - 1];
      if (!shape_.has_tier[tier]) continue;
      if (shape_.loads_after_device) {
        // The device supplies its whole blocks, and only slower tiers may continue them.
        const size_t on_device = round_down(hits[kDevice], shape_.block_size) / grid_;
        merge_tiers(held, size, kHost, tier);
        for (Mask& mask : groups_) mask.set_first(on_device);
        hits[tier] = std::max(hits[tier], longest_hit(limit_of_load_, step_of_load_));
      } else {
        merge_tiers(held, size, kDevice, tier);
        hits[tier] = std::max(hits[tier], longest_hit(limit_, step_));
      }
    }
    return hits;
  }

  // Events may state any sizes, so the result stops at a length that no prompt reaches.
  static size_t common_multiple(size_t a, size_t b) {
    return static_cast<size_t>(std::min<u128>(u128{a / std::gcd(a, b)} * b, SIZE_MAX));
  }

  // Makes `groups_` say what each layer group holds on a range of tiers.
  void merge_tiers(const std::vector<Mask>& held, size_t size, size_t fastest, size_t slowest) {
    for (Mask& mask : groups_) mask.clear(size);
    for (size_t i = 0; i < shape_.roles.size(); ++i) {
      const HolderRole& role = shape_.roles[i];
      if (role.group && fastest <= role.tier && role.tier <= slowest) {
        groups_[*role.group].merge(held[i]);
      }
    }
  }

  size_t longest_hit(size_t limit, size_t step) {
    size_t length = limit;
    // Full attention can resume anywhere before its longest hit, so it is checked once.
    for (size_t i = 0; i < groups_.size(); ++i) {
      if (shape_.groups[i].is_full_attention) length = std::min(length, resumable(i, limit));
    }
    length = round_down(length, step);
    for (size_t previous = 0; length != 0 && length != previous;) {
      previous = length;
      for (size_t i = 0; i < groups_.size(); ++i) {
        if (!shape_.groups[i].is_full_attention) length = round_down(resumable(i, length), step);
      }
    }
    return length;
  }

  // Returns the greatest length, up to `length`, from which one layer group can resume.
  size_t resumable(size_t number, size_t length) {
    const LayerGroup& group = shape_.groups[number];
    const Mask& mask = groups_[number];
    const size_t end = std::min(length / grid_, mask.size());
    if (group.is_mamba) return mask.after_last(true, end) * grid_;
    if (group.block_size % grid_ != 0) return 0;
    const size_t stride = group.block_size / grid_, count = end / stride;
    const Mask& blocks = stride == 1 ? mask : whole_blocks(mask, stride, count);
    const size_t leading = std::min(blocks.leading(), count);
    if (group.is_full_attention) {
      // A partial block may continue the leading whole blocks.
      const size_t start = leading * stride;
      return std::max(start, mask.after_last(true, std::min(start + stride - 1, end))) * grid_;
    }
    if (group.window != 0 && leading * group.block_size >= group.sinks) {
      // A sliding window needs consecutive blocks that cover its last `window - 1` tokens.
      const size_t needed = (group.window + group.block_size - 2) / group.block_size;
      for (size_t run_end = count; run_end > leading;) {
        const size_t run_start = blocks.after_last(false, run_end);
        if (run_end - run_start >= needed) return run_end * group.block_size;
        run_end = blocks.after_last(true, run_start);
      }
    }
    return leading * group.block_size;
  }

  // Returns a mask of the first `count` blocks, each of which spans `stride` bits of `mask`.
  const Mask& whole_blocks(const Mask& mask, size_t stride, size_t count) {
    blocks_.clear(count);
    for (size_t i = 0; i < count; ++i) blocks_.set(i, mask[(i + 1) * stride - 1]);
    return blocks_;
  }

  const RankShape& shape_;
  const size_t grid_, limit_, limit_of_load_, step_, step_of_load_;
  // Lengths are often multiples of a power of two, so the number of entries is a prime.
  std::array<Result, 7> recent_;
  // These masks are kept so that their memory serves one rank after another.
  std::vector<Mask> groups_;
  Mask blocks_;
};

}  // namespace kvatlas
