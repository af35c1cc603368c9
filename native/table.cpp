#include "table.hpp"

namespace kvatlas {
namespace {

// Nearly every probe would miss the CPU's caches, so each is prefetched this many blocks ahead.
constexpr size_t kAhead = 16;
constexpr size_t kStride = 32;

// Each changed block pays for sweeping this many retired places, so sweeping outruns storing.
constexpr size_t kSweptPerChange = 4;
// Freeing a part of an array takes about as long as sweeping this many places.
constexpr size_t kSweptPerPart = 4096;

template <class Visit>
void for_each_bit(u64 bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(static_cast<size_t>(__builtin_ctzll(bits)));
}

}  // namespace

void Table::Holder::mark(u64 key) {
  if (!shard.add(key, where.bit)) twins.increment(key);
}

void Table::Holder::unmark(u64 key) {
  if (!twins.decrement(key)) shard.remove(key, where.bit);
}

Place Table::Holder::add(u64 label, Place parent, u64 hash, Lineage lineage) {
  const Place place = blocks->find_or_add(label);
  const Block& block = (*blocks)[place];
  if (block.copies != 0 && block.key == lineage.key) {
    blocks->add_copies(place, 1);
    return place;
  }
  if (block.copies != 0) unmark(block.key);
  blocks->hold(place, parent, hash, lineage.key);
  mark(lineage.key);
  BlockArray& array = blocks->array();
  if (lineage.seed != 0 || array.has_extras()) {
    array.set_extras(place, {lineage.seed, array.extras(place).tag});
  }
  return place;
}

void Table::Holder::set_tag(Place place, u64 tag) {
  blocks->array().set_extras(place, {blocks->array().extras(place).seed, tag});
}

void Table::Holder::reserve(size_t more) {
  blocks->reserve(more);
  shard.tidy(more, more);
}

bool Table::Holder::tidy(size_t changes) {
  bool busy = blocks->tidy(changes);
  busy |= twins.tidy(changes);
  busy |= shard.tidy(changes);
  return busy;
}

Table::Holder& Table::at(size_t holder) const {
  if (holder >= holders_.size() || !holders_[holder]) throw std::out_of_range("no such holder");
  return *holders_[holder];
}

size_t Table::add_holder() {
  size_t holder = 0;
  while (holder < holders_.size() && holders_[holder]) ++holder;
  if (holder == holders_.size()) holders_.emplace_back();
  holders_[holder] = make_holder(holder);
  return holder;
}

// Returns an empty holder, which has the first free bit.
std::unique_ptr<Table::Holder> Table::make_holder(size_t number) {
  size_t shard = 0;
  while (shard < shards_.size() && !shards_[shard]->has_free_bit()) ++shard;
  if (shard == shards_.size()) {
    holder_of_bit_.resize(shard + 1);
    shards_.push_back(std::make_unique<Shard>());
  }
  const size_t bit = shards_[shard]->take_bit();
  holder_of_bit_[shard][bit] = number;
  return std::make_unique<Holder>(*shards_[shard], ShardBit{shard, bit});
}

void Table::drop_holder(size_t holder) {
  Holder& h = at(holder);
  const size_t unswept = h.blocks->size() == 0 ? 0 : h.blocks->array().extent().size();
  h.shard.retire_bit(h.where.bit);
  if (unswept == 0) h.shard.free_bit(h.where.bit);
  retired_.push_back({std::move(holders_[holder]), unswept});
  // This frees an empty holder at once, so that clears without stores cannot pile up.
  reclaim(kStride);
}

void Table::clear(size_t holder) {
  drop_holder(holder);
  holders_[holder] = make_holder(holder);
}

// Sweeps and frees retired holders, and returns whether there was anything to do. The newest come
// first, so that small holders do not keep their bits while a large one is swept.
[[gnu::noinline]] bool Table::reclaim(size_t changes) {
  const size_t allowed = changes * kSweptPerChange;
  size_t done = 0;
  for (size_t end = retired_.size(); end != 0 && done < allowed;) {
    Retired& retired = retired_[end - 1];
    Holder& h = *retired.holder;
    if (retired.unswept != 0) {
      const size_t count = std::min(retired.unswept, allowed - done);
      sweep(retired, count);
      done += count;
    } else if (h.blocks->array().has_views()) {
      --end;
    } else {
      const bool more = release_parts(*h.blocks, h.twins);
      if (!more) retired_.erase(retired_.begin() + static_cast<std::ptrdiff_t>(--end));
      done += kSweptPerPart;
    }
  }
  return done != 0;
}

// Takes a retired holder's bit from the keys of `count` more places, and frees it after the last.
void Table::sweep(Retired& retired, size_t count) {
  Holder& h = *retired.holder;
  const BlockArray& array = h.blocks->array();
  for (const size_t stop = retired.unswept - count; retired.unswept != stop;) {
    u64 keys[kStride];
    size_t found = 0;
    while (found < kStride && retired.unswept != stop) {
      const Block& block = array[array.extent()[--retired.unswept]];
      if (block.copies != 0) h.shard.prefetch(keys[found++] = block.key);
    }
    for (size_t i = 0; i < found; ++i) h.shard.prefetch_overflow(keys[i]);
    for (size_t i = 0; i < found; ++i) h.shard.remove(keys[i], h.where.bit);
  }
  if (retired.unswept == 0) h.shard.free_bit(h.where.bit);
  h.shard.tidy(count);
}

bool Table::tidy(size_t changes) {
  if (reclaim(changes)) return true;
  for (const auto& shard : shards_) {
    if (shard->tidy(changes)) return true;
  }
  for (const auto& h : holders_) {
    if (h && h->tidy(changes)) return true;
  }
  return false;
}

[[gnu::flatten]] size_t Table::store(size_t holder, Bytes labels, std::optional<u64> parent,
                                     Chain& chain, u64 seed) {
  Holder& h = at(holder);
  Blocks& blocks = *h.blocks;
  const size_t count = std::min(labels.count<u64>(), chain.size());
  reclaim(count + 1);
  h.reserve(count + 1);
  for (size_t i = 0; i < std::min(kAhead, count); ++i) blocks.prefetch(labels.at<u64>(i));
  chain.compute(kAhead);
  for (size_t i = 0; i < std::min(kAhead, count); ++i) h.shard.prefetch(chain.key(i));
  const Place first_parent = parent ? blocks.find_or_add(*parent) : 0;
  blocks.pin(first_parent);
  Place last = first_parent;
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      chain.compute(i + 2 * kAhead - i % kAhead);
      blocks.prefetch(labels.at<u64>(i + kAhead));
      h.shard.prefetch(chain.key(i + kAhead));
    }
    if (i + kAhead / 2 < count) {
      blocks.prefetch_overflow(labels.at<u64>(i + kAhead / 2));
      h.shard.prefetch_overflow(chain.key(i + kAhead / 2));
    }
    last = h.add(labels.at<u64>(i), last, chain.hash(i), {chain.key(i), seed});
  }
  blocks.unpin(first_parent);
  return count;
}

size_t Table::store_from(size_t holder, const std::vector<size_t>& sources, Bytes labels) {
  Holder& h = at(holder);
  reclaim(labels.count<u64>());
  size_t known = 0;
  for (size_t i = 0; i < labels.count<u64>(); ++i) {
    for (const size_t source : sources) {
      const auto block = describe(source, labels.at<u64>(i));
      if (!block) continue;
      h.reserve(2);
      const Place parent = block->parent ? h.blocks->find_or_add(*block->parent) : 0;
      h.blocks->pin(parent);
      const Place place = h.add(labels.at<u64>(i), parent, block->hash, {block->key, block->seed});
      h.blocks->unpin(parent);
      if (block->tag != 0) h.set_tag(place, block->tag);
      ++known;
      break;
    }
  }
  return known;
}

void Table::multiply(size_t holder, Bytes labels, Bytes copies) {
  Blocks& blocks = *at(holder).blocks;
  for (size_t i = 0; i < std::min(labels.count<u64>(), copies.count<u32>()); ++i) {
    const Place place = blocks.find(labels.at<u64>(i));
    if (place != 0 && copies.at<u32>(i) > 1) blocks.add_copies(place, copies.at<u32>(i) - 1);
  }
}

void Table::tag(size_t holder, Bytes labels, u64 tag) {
  Holder& h = at(holder);
  for (size_t i = 0; i < labels.count<u64>(); ++i) {
    if (const Place place = h.blocks->find(labels.at<u64>(i))) h.set_tag(place, tag);
  }
}

std::vector<u64> Table::tagged(size_t holder, u64 tag) const {
  const BlockArray& array = at(holder).blocks->array();
  std::vector<u64> labels;
  if (!array.has_extras()) return labels;
  for (size_t number = 0; number < array.extent().size(); ++number) {
    const Place place = array.extent()[number];
    if (array.extras(place).tag != tag) continue;
    // A dump may claim any number of copies, but no engine has more than this.
    const size_t copies = std::min(u32{array[place].copies}, u32{1} << 12);
    labels.insert(labels.end(), copies, array[place].label);
  }
  return labels;
}

[[gnu::flatten]] size_t Table::remove(size_t holder, Bytes labels) {
  Holder& h = at(holder);
  Blocks& blocks = *h.blocks;
  const size_t count = labels.count<u64>();
  size_t known = 0;
  for (size_t start = 0; start < count; start += kStride) {
    const size_t end = std::min(start + kStride, count);
    Place likely[kStride];
    u64 gone[kStride];
    size_t gone_count = 0;
    for (size_t i = start; i < end; ++i) blocks.prefetch(labels.at<u64>(i));
    for (size_t i = start; i < end; ++i) blocks.prefetch_overflow(labels.at<u64>(i));
    for (size_t i = start; i < end; ++i)
      likely[i - start] = blocks.prefetch_block(labels.at<u64>(i));
    for (size_t i = start; i < end; ++i) {
      const Place place = blocks.find(labels.at<u64>(i), likely[i - start]);
      if (place == 0) continue;
      ++known;
      const u64 key = blocks[place].key;
      if (blocks.remove_copy(place)) h.shard.prefetch(gone[gone_count++] = key);
    }
    for (size_t i = 0; i < gone_count; ++i) h.shard.prefetch_overflow(gone[i]);
    for (size_t i = 0; i < gone_count; ++i) h.unmark(gone[i]);
  }
  h.tidy(count);
  reclaim(count);
  return known;
}

std::optional<Lineage> Table::lineage(size_t holder, u64 label) const {
  const Blocks& blocks = *at(holder).blocks;
  const Place place = blocks.find(label);
  if (place == 0) return std::nullopt;
  return Lineage{blocks[place].key, blocks.array().extras(place).seed};
}

std::vector<size_t> Table::leading(Chain& chain) const {
  std::vector<size_t> runs(holders_.size());
  if (chain.size() == 0) return runs;
  chain.compute(1);
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    if (shards_[shard]->has_live_bit()) walk(shard, chain, runs);
  }
  return runs;
}

void Table::walk(size_t shard, Chain& chain, std::vector<size_t>& runs) const {
  const Shard& holders = *shards_[shard];
  const auto& holder_of = holder_of_bit_[shard];
  const size_t size = chain.size();
  u64 matching = holders.get(chain.key(0)), gapped = 0;
  for_each_bit(matching, [&](size_t bit) {
    gapped |= u64{!holders_[holder_of[bit]]->blocks->gapless()} << bit;
  });
  for (size_t start = 1; matching != 0 && start < size; start += kStride) {
    const size_t end = std::min(start + kStride, size), next_end = std::min(end + kStride, size);
    chain.compute(next_end);
    holders.prefetch(chain.key(next_end - 1));
    if ((matching & gapped) == 0 && (matching & ~holders.get(chain.key(end - 1))) == 0) continue;
    for (size_t i = start; i < end; ++i) holders.prefetch(chain.key(i));
    for (size_t i = start; matching != 0 && i < end; ++i) {
      const u64 bits = holders.get(chain.key(i));
      for_each_bit(matching & ~bits, [&](size_t bit) { runs[holder_of[bit]] = i; });
      matching &= bits;
    }
  }
  for_each_bit(matching, [&](size_t bit) { runs[holder_of[bit]] = size; });
}

size_t Table::reach(size_t holder, Chain& chain, size_t start) const {
  const Holder& h = at(holder);
  for (; start < chain.size(); ++start) {
    chain.compute(start + 1);
    if (!h.shard.has(chain.key(start), h.where.bit)) break;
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
      held[i] |= h.shard.has(chain.key(i), h.where.bit);
    }
  }
  return held;
}

std::string Table::has_labels(const std::vector<size_t>& holders, Bytes labels) const {
  std::string held(labels.count<u64>(), 0);
  for (const size_t holder : holders) {
    const Blocks& blocks = *at(holder).blocks;
    for (size_t i = 0; i < held.size(); ++i) held[i] |= blocks.find(labels.at<u64>(i)) != 0;
  }
  return held;
}

ShardBit Table::shard_bit(size_t holder) const { return at(holder).where; }

void Table::read_words(size_t shard, Chain& chain, size_t start, size_t end, u64* words) const {
  const Shard& holders = *shards_.at(shard);
  chain.compute(end);
  for (size_t i = start; i < end; ++i) holders.prefetch(chain.key(i));
  for (size_t i = start; i < end; ++i) words[i - start] = holders.get(chain.key(i));
}

std::vector<u64> Table::labels_of(size_t holder, Chain& chain, size_t start, size_t end,
                                  u32 copies) const {
  const Holder& h = at(holder);
  chain.compute(end);
  WordMap wanted;
  // This has a byte for the high bits of each wanted key, which rules out most blocks cheaply.
  std::vector<u8> filter(1 << 16);
  for (size_t i = start; i < std::min(end, chain.size()); ++i) {
    if (!h.shard.has(chain.key(i), h.where.bit)) continue;
    wanted.update(chain.key(i), [&](u64) { return 1 + h.twins.get(chain.key(i)); });
    filter[chain.key(i) >> 48] = 1;
  }
  std::vector<u64> labels;
  if (wanted.empty()) return labels;
  h.blocks->scan([&](Place place) {
    const Block& block = (*h.blocks)[place];
    if (!filter[block.key >> 48] || !wanted.decrement(block.key)) return true;
    if (block.copies >= copies) labels.push_back(block.label);
    return !wanted.empty();
  });
  return labels;
}

std::optional<Description> Table::describe(size_t holder, u64 label) const {
  const Blocks& blocks = *at(holder).blocks;
  const Place place = blocks.find(label);
  if (place == 0) return std::nullopt;
  const Block& block = blocks[place];
  const Extras extras = blocks.array().extras(place);
  Description found{std::nullopt, block.hash, block.key, extras.seed, extras.tag};
  if (block.parent != 0) found.parent = blocks[parent_of(blocks, block)].label;
  return found;
}

size_t Table::bytes() const {
  size_t total = 0;
  for (const auto& shard : shards_) total += shard->bytes();
  for (const auto& h : holders_) total += h ? h->bytes() : 0;
  for (const Retired& retired : retired_) total += retired.holder->bytes();
  return total;
}

}  // namespace kvatlas
