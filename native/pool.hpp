// The pages of one layer group in the engine-side cache, on the device and on the host.
//
// A page is free, or pinned, or idle: unpinned, and kept because it has an owner. Idle pages wait
// in one queue for each tier and rank, the longest idle first. Python decides on ranks and owners,
// and on what becomes of a victim. It reads the records in place (kvatlas/cache/pool.py).
#pragma once

#include <algorithm>
#include <array>
#include <stdexcept>

#include "bytes.hpp"

namespace kvatlas {

struct PageRecord {
  std::int64_t owner;  // 0 for none
  std::int32_t end;    // the position up to which it holds its block
  u32 pins;
  u32 epoch;  // how often it has been freed
  u32 previous, next;
  u8 rank;
  u8 pinned_since;  // set by each pin; Python clears it
};
static_assert(sizeof(PageRecord) == 32);

// Page numbers. A negative one stands for no page, and is skipped.
struct PageList {
  std::int64_t* data;
  size_t size;
};

class Pool {
 public:
  // Idle pages with one owner and rank that hold consecutive blocks, of which `last` has the last.
  struct Run {
    u32 last;
    size_t count;
  };

  // `records` are zeroed. Host pages are numbered after the device's.
  Pool(PageRecord* records, u32 device_size, u32 host_size)
      : records_(records), tiers_{Tier(0, device_size), Tier(device_size, host_size)} {}

  size_t free(bool host) const { return tiers_[host].free; }
  size_t idle(bool host) const { return tiers_[host].idle; }

  // The device's idle pages of a lower rank.
  size_t idle_below(u8 rank) const {
    size_t count = 0;
    for (size_t lower = 0; lower < rank; ++lower) count += tiers_[0].queues[lower].size;
    return count;
  }

  // Fills `out` with free pages, and pins them.
  void take(bool host, PageList out) {
    Tier& tier = tiers_[host];
    if (out.size > tier.free) throw std::out_of_range("there are not as many free pages");
    tier.free -= out.size;
    for (size_t i = 0; i < out.size; ++i) {
      const bool unused = tier.freed == kNone;
      const u32 page = unused ? tier.unused++ : tier.freed;
      if (!unused) tier.freed = records_[page].next;
      records_[page].pins = 1;
      records_[page].rank = 0;
      out.data[i] = page;
    }
  }

  void pin(PageList pages) {
    backwards(pages, [&](u32 page, PageRecord& record) {
      if (record.pins++ == 0) dequeue(page);
      record.pinned_since = 1;
    });
  }

  // Unpins pages, and raises them to `rank`. The last of them will be the first victim.
  void release(PageList pages, u8 rank) {
    backwards(pages, [&](u32 page, PageRecord& record) {
      record.rank = std::max(record.rank, rank);
      if (--record.pins == 0) record.owner ? enqueue(page) : set_free(page);
    });
  }

  // Gives pinned pages an owner. Each ends `block` tokens after the one before, the last at `end`.
  void assign(PageList pages, std::int64_t owner, std::int32_t block, std::int32_t end) {
    backwards(pages, [&](u32, PageRecord& record) {
      record.owner = owner;
      record.end = end;
      end = end % block ? end - end % block : end - block;
    });
  }

  // Owned pages are freed now, or else when their last pin goes.
  void disown(PageList pages) {
    backwards(pages, [&](u32 page, PageRecord& record) {
      record.owner = 0;
      if (record.pins == 0) {
        dequeue(page);
        set_free(page);
      }
    });
  }

  // The next victims of a rank up to `highest`, and at most `limit`. Changes nothing.
  Run victims(bool host, size_t limit, u8 highest, std::int32_t block) const {
    for (size_t rank = 0; rank <= highest; ++rank) {
      const u32 last = tiers_[host].queues[rank].first;
      if (last == kNone) continue;
      const PageRecord& head = records_[last];
      std::int32_t start = (head.end - 1) / block * block;
      size_t count = 1;
      for (u32 page = head.next; count < limit && head.owner > 0 && page != kNone; ++count) {
        const PageRecord& record = records_[page];
        if (record.owner != head.owner || record.end != start) break;
        start -= block;
        page = record.next;
      }
      return {last, count};
    }
    return {0, 0};
  }

 private:
  static constexpr u32 kNone = ~u32{0};

  struct Queue {
    u32 first = kNone, last = kNone, size = 0;
  };

  struct Tier {
    Tier(u32 first, u32 size) : end(first + size), unused(first), free(size) {}
    u32 end, unused, freed = kNone;  // pages from `unused` on have never been touched
    size_t free, idle = 0;
    std::array<Queue, 256> queues;
  };

  template <class Visit>
  void backwards(PageList pages, Visit visit) {
    for (size_t i = pages.size; i-- > 0;) {
      const std::int64_t page = pages.data[i];
      if (page >= tiers_[1].end) throw std::out_of_range("there is no such page");
      if (page >= 0) visit(static_cast<u32>(page), records_[page]);
    }
  }

  Tier& tier_of(u32 page) { return tiers_[page >= tiers_[0].end]; }

  void set_free(u32 page) {
    Tier& tier = tier_of(page);
    ++records_[page].epoch;
    records_[page].next = tier.freed;
    tier.freed = page;
    ++tier.free;
  }

  void enqueue(u32 page) {
    Tier& tier = tier_of(page);
    PageRecord& record = records_[page];
    Queue& queue = tier.queues[record.rank];
    record.previous = queue.last;
    record.next = kNone;
    (queue.last == kNone ? queue.first : records_[queue.last].next) = page;
    queue.last = page;
    ++queue.size;
    ++tier.idle;
  }

  void dequeue(u32 page) {
    Tier& tier = tier_of(page);
    const PageRecord& record = records_[page];
    Queue& queue = tier.queues[record.rank];
    (record.previous == kNone ? queue.first : records_[record.previous].next) = record.next;
    (record.next == kNone ? queue.last : records_[record.next].previous) = record.previous;
    --queue.size;
    --tier.idle;
  }

  PageRecord* records_;
  std::array<Tier, 2> tiers_;
};

}  // namespace kvatlas
