#include "table.hpp"

namespace kvatlas {
namespace {

constexpr size_t kShard = 64;

// Nearly every probe would miss the CPU's caches, so each is prefetched this many blocks ahead.
constexpr size_t kAhead = 16;
constexpr size_t kStride = 32;

template <class Visit>
void for_each_bit(u64 bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(static_cast<size_t>(__builtin_ctzll(bits)));
}

}  // namespace

void Table::Holder::mark(u64 key) {
  const u64 before = shard.update(key, [this](u64 bits) { return bits | bit; });
  if (before & bit) twins.update(key, [](u64 n) { return n + 1; });
}

void Table::Holder::unmark(u64 key) {
  if (!twins.empty() && twins.update(key, [](u64 n) { return n ? n - 1 : 0; }) != 0) return;
  shard.update(key, [this](u64 bits) { return bits & ~bit; });
}

Place Table::Holder::add(u64 label, Place parent, u64 hash, Lineage lineage) {
  const Place place = blocks.find_or_add(label);
  Block& block = blocks[place];
  if (block.copies != 0 && block.key == lineage.key) {
    block.copies += block.copies < UINT32_MAX;
    return place;
  }
  if (block.copies != 0) unmark(block.key);
  blocks.hold(place, parent, hash, lineage.key);
  mark(lineage.key);
  if (lineage.seed != 0 || !seeds.empty()) seeds.update(label, [&](u64) { return lineage.seed; });
  return place;
}

Table::Holder& Table::at(size_t holder) const {
  if (holder >= holders_.size() || !holders_[holder]) throw std::out_of_range("no such holder");
  return *holders_[holder];
}

size_t Table::add_holder() {
  size_t holder = 0;
  while (holder < holders_.size() && holders_[holder]) ++holder;
  if (holder / kShard == shards_.size()) shards_.push_back(std::make_unique<WordMap>());
  if (holder == holders_.size()) holders_.emplace_back();
  holders_[holder] = std::make_unique<Holder>(*shards_[holder / kShard], u64{1} << holder % kShard);
  return holder;
}

void Table::drop_holder(size_t holder) {
  clear(holder);
  holders_[holder].reset();
}

void Table::clear(size_t holder) {
  Holder& h = at(holder);
  if (h.blocks.size() * 2 > h.shard.size()) {
    h.shard.clear_bits(h.bit);
  } else {
    u64 waiting[kAhead];
    size_t count = 0;
    h.blocks.for_each([&](Place place) {
      u64& key = waiting[count % kAhead];
      if (count++ >= kAhead) h.unmark(key);
      h.shard.prefetch(key = h.blocks[place].key);
    });
    for (size_t i = 0; i < std::min(count, kAhead); ++i) h.unmark(waiting[i]);
    h.shard.trim();
  }
  holders_[holder] = std::make_unique<Holder>(h.shard, h.bit);
}

size_t Table::store(size_t holder, Bytes labels, std::optional<u64> parent, Chain& chain,
                    u64 seed) {
  Holder& h = at(holder);
  const size_t count = std::min(labels.count<u64>(), chain.size());
  h.blocks.reserve(count + 1);
  for (size_t i = 0; i < std::min(kAhead, count); ++i) h.blocks.prefetch(labels.at<u64>(i));
  chain.compute(kAhead);
  for (size_t i = 0; i < std::min(kAhead, count); ++i) h.shard.prefetch(chain.key(i));
  const Place first_parent = parent ? h.blocks.find_or_add(*parent) : 0;
  h.blocks.pin(first_parent);
  Place last = first_parent;
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      chain.compute(i + 2 * kAhead - i % kAhead);
      h.blocks.prefetch(labels.at<u64>(i + kAhead));
      h.shard.prefetch(chain.key(i + kAhead));
    }
    last = h.add(labels.at<u64>(i), last, chain.hash(i), {chain.key(i), seed});
  }
  h.blocks.unpin(first_parent);
  return count;
}

size_t Table::store_from(size_t holder, const std::vector<size_t>& sources, Bytes labels) {
  Holder& h = at(holder);
  size_t known = 0;
  for (size_t i = 0; i < labels.count<u64>(); ++i) {
    for (const size_t source : sources) {
      const auto block = describe(source, labels.at<u64>(i));
      if (!block) continue;
      h.blocks.reserve(2);
      const Place parent = block->parent ? h.blocks.find_or_add(*block->parent) : 0;
      h.blocks.pin(parent);
      h.add(labels.at<u64>(i), parent, block->hash, {block->key, block->seed});
      h.blocks.unpin(parent);
      if (block->tag != 0) h.tags.update(labels.at<u64>(i), [&](u64) { return block->tag; });
      ++known;
      break;
    }
  }
  return known;
}

void Table::multiply(size_t holder, Bytes labels, Bytes copies) {
  Holder& h = at(holder);
  for (size_t i = 0; i < std::min(labels.count<u64>(), copies.count<u32>()); ++i) {
    const Place place = h.blocks.find(labels.at<u64>(i));
    if (place == 0 || copies.at<u32>(i) < 2) continue;
    const u64 total = u64{h.blocks[place].copies} + copies.at<u32>(i) - 1;
    h.blocks[place].copies = static_cast<u32>(std::min<u64>(total, UINT32_MAX));
  }
}

void Table::tag(size_t holder, Bytes labels, u64 tag) {
  Holder& h = at(holder);
  for (size_t i = 0; i < labels.count<u64>(); ++i) {
    if (h.blocks.find(labels.at<u64>(i)))
      h.tags.update(labels.at<u64>(i), [&](u64) { return tag; });
  }
}

std::vector<u64> Table::tagged(size_t holder, u64 tag) const {
  const Holder& h = at(holder);
  std::vector<u64> labels;
  h.blocks.for_each([&](Place place) {
    const Block block = h.blocks[place];
    // A dump may claim any number of copies, but no engine has more than this.
    const size_t copies = std::min(u32{block.copies}, u32{1} << 12);
    if (h.tags.get(block.label) == tag) labels.insert(labels.end(), copies, u64{block.label});
  });
  return labels;
}

size_t Table::remove(size_t holder, Bytes labels) {
  Holder& h = at(holder);
  const size_t count = labels.count<u64>();
  size_t known = 0;
  for (size_t start = 0; start < count; start += kStride) {
    const size_t end = std::min(start + kStride, count);
    u64 gone[kStride];
    size_t gone_count = 0;
    for (size_t i = start; i < end; ++i) h.blocks.prefetch(labels.at<u64>(i));
    for (size_t i = start; i < end; ++i) h.blocks.prefetch_block(labels.at<u64>(i));
    for (size_t i = start; i < end; ++i) {
      const Place place = h.blocks.find(labels.at<u64>(i));
      if (place == 0) continue;
      ++known;
      Block& block = h.blocks[place];
      if (--block.copies != 0) continue;
      h.shard.prefetch(gone[gone_count++] = block.key);
      if (!h.seeds.empty()) h.seeds.update(block.label, [](u64) { return u64{0}; });
      if (!h.tags.empty()) h.tags.update(block.label, [](u64) { return u64{0}; });
      h.blocks.release(place);
    }
    for (size_t i = 0; i < gone_count; ++i) h.unmark(gone[i]);
  }
  h.blocks.trim();
  for (WordMap* map : {&h.shard, &h.twins, &h.seeds, &h.tags}) map->trim();
  return known;
}

std::optional<Lineage> Table::lineage(size_t holder, u64 label) const {
  const Holder& h = at(holder);
  const Place place = h.blocks.find(label);
  if (place == 0) return std::nullopt;
  return Lineage{h.blocks[place].key, h.seeds.get(label)};
}

std::vector<size_t> Table::leading(Chain& chain) const {
  std::vector<size_t> runs(holders_.size());
  if (chain.size() == 0) return runs;
  chain.compute(1);
  for (size_t shard = 0; shard < shards_.size(); ++shard) walk(shard, chain, runs);
  return runs;
}

void Table::walk(size_t shard, Chain& chain, std::vector<size_t>& runs) const {
  const WordMap& holders = *shards_[shard];
  const size_t first = shard * kShard, size = chain.size();
  u64 matching = holders.get(chain.key(0)), gapped = 0;
  for_each_bit(matching,
               [&](size_t bit) { gapped |= u64{!holders_[first + bit]->blocks.gapless()} << bit; });
  for (size_t start = 1; matching != 0 && start < size; start += kStride) {
    const size_t end = std::min(start + kStride, size), next_end = std::min(end + kStride, size);
    chain.compute(next_end);
    holders.prefetch(chain.key(next_end - 1));
    if ((matching & gapped) == 0 && (matching & ~holders.get(chain.key(end - 1))) == 0) continue;
    for (size_t i = start; i < end; ++i) holders.prefetch(chain.key(i));
    for (size_t i = start; matching != 0 && i < end; ++i) {
      const u64 bits = holders.get(chain.key(i));
      for_each_bit(matching & ~bits, [&](size_t bit) { runs[first + bit] = i; });
      matching &= bits;
    }
  }
  for_each_bit(matching, [&](size_t bit) { runs[first + bit] = size; });
}

size_t Table::reach(size_t holder, Chain& chain, size_t start) const {
  const Holder& h = at(holder);
  for (; start < chain.size(); ++start) {
    chain.compute(start + 1);
    if (!(h.shard.get(chain.key(start)) & h.bit)) break;
  }
  return start;
}

std::string Table::has_keys(const std::vector<size_t>& holders, Chain& chain, size_t end) const {
  std::string held(std::min(end, chain.size()), 0);
  chain.compute(end);
  for (const size_t holder : holders) {
    const Holder& h = at(holder);
    for (size_t i = 0; i < held.size(); ++i) {
      if (i + kAhead < held.size()) h.shard.prefetch(chain.key(i + kAhead));
      held[i] |= (h.shard.get(chain.key(i)) & h.bit) != 0;
    }
  }
  return held;
}

std::string Table::has_labels(const std::vector<size_t>& holders, Bytes labels) const {
  std::string held(labels.count<u64>(), 0);
  for (const size_t holder : holders) {
    const Blocks& blocks = at(holder).blocks;
    for (size_t i = 0; i < held.size(); ++i) held[i] |= blocks.find(labels.at<u64>(i)) != 0;
  }
  return held;
}

ShardBit Table::shard_bit(size_t holder) const {
  return {holder / kShard, static_cast<size_t>(__builtin_ctzll(at(holder).bit))};
}

void Table::read_words(size_t shard, Chain& chain, size_t start, size_t end, u64* words) const {
  const WordMap& holders = *shards_.at(shard);
  chain.compute(end);
  for (size_t i = start; i < end; ++i) holders.prefetch(chain.key(i));
  for (size_t i = start; i < end; ++i) words[i - start] = holders.get(chain.key(i));
}

std::vector<u64> Table::labels_of(size_t holder, Chain& chain, size_t start, size_t end,
                                  u32 copies) const {
  const Holder& h = at(holder);
  chain.compute(end);
  WordMap wanted;
  for (size_t i = start; i < std::min(end, chain.size()); ++i) {
    wanted.update(chain.key(i), [](u64) { return u64{1}; });
  }
  std::vector<u64> labels;
  h.blocks.for_each([&](Place place) {
    const Block block = h.blocks[place];
    if (block.copies >= copies && wanted.get(block.key)) labels.push_back(u64{block.label});
  });
  return labels;
}

std::optional<Description> Table::describe(size_t holder, u64 label) const {
  const Holder& h = at(holder);
  const Place place = h.blocks.find(label);
  if (place == 0) return std::nullopt;
  const Block block = h.blocks[place];
  Description found{std::nullopt, block.hash, block.key, h.seeds.get(label), h.tags.get(label)};
  if (block.parent != 0) found.parent = u64{h.blocks[block.parent].label};
  return found;
}

size_t Table::bytes() const {
  size_t total = 0;
  for (const auto& shard : shards_) total += shard->bytes();
  for (const auto& h : holders_) {
    if (h) total += h->blocks.bytes() + h->twins.bytes() + h->seeds.bytes() + h->tags.bytes();
  }
  return total;
}

}  // namespace kvatlas
