// Pool tracks the device and host pages of one layer group in the engine-side cache.
//
// A page is free, pinned or idle. An idle page has no pins, but is kept because it has an owner.
// Idle pages wait in one queue for each tier and rank, with the longest idle first. A rank here is
// what the Python code calls an eviction class; it has nothing to do with parallelism.
//
// Python chooses the ranks and the owners, and decides what becomes of an evicted page. It reads
// the records in place (kvatlas/cache/pool.py).
#pragma once

#include <algorithm>
#include <array>
#include <stdexcept>

#include "bytes.hpp"

namespace kvatlas {

struct PageRecord {
  // This is 0 if the page has no owner.
  std::int64_t owner;
  // The page holds the tokens of its block up to this position.
  std::int32_t end;
  u32 pins;
  // This counts how often the page has been freed.
  u32 epoch;
  u32 previous, next;
  u8 rank;
  // Every `pin` sets this flag, and Python clears it.
  u8 pinned_since;
};
static_assert(sizeof(PageRecord) == 32);

// PageList is a view of page numbers. A negative number stands for no page, and is skipped.
struct PageList {
  std::int64_t* data;
  size_t size;
};

class Pool {
 public:
  // A run is a series of idle pages that have one owner and one rank, and hold consecutive blocks.
  // The page `last` holds the last of those blocks.
  struct Run {
    u32 last;
    size_t count;
  };

  // `records` must be zeroed. Host pages are numbered after the device's.
  Pool(PageRecord* records, u32 device_size, u32 host_size)
      : records_(records), tiers_{Tier(0, device_size), Tier(device_size, host_size)} {}

  size_t free(bool host) const { return tiers_[host].free; }
  size_t idle(bool host) const { return tiers_[host].idle; }

  // Returns how many of the device's idle pages have a lower rank.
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

  // Unpins pages, and raises their rank to at least `rank`. The last page will be evicted first.
  void release(PageList pages, u8 rank) {
    backwards(pages, [&](u32 page, PageRecord& record) {
      record.rank = std::max(record.rank, rank);
      if (--record.pins == 0) record.owner ? enqueue(page) : set_free(page);
    });
  }

  // Gives an owner to pinned pages that hold consecutive blocks of `block` tokens. The last page
  // ends at position `end`, and each other page at the end of its block.
  void assign(PageList pages, std::int64_t owner, std::int32_t block, std::int32_t end) {
    backwards(pages, [&](u32, PageRecord& record) {
      record.owner = owner;
      record.end = end;
      end = end % block ? end - end % block : end - block;
    });
  }

  // Takes the owner from pages that have one. Each page is freed now, or else when its last pin
  // goes.
  void disown(PageList pages) {
    backwards(pages, [&](u32 page, PageRecord& record) {
      record.owner = 0;
      if (record.pins == 0) {
        dequeue(page);
        set_free(page);
      }
    });
  }

  // Returns the next run to evict, of at most `limit` pages and with a rank up to `highest`. The
  // call changes nothing.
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
    // The pages from `unused` on have never been touched. `freed` starts the list of freed pages.
    u32 end, unused, freed = kNone;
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
