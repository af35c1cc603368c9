// QueryAnswer writes the JSON with which the indexer answers a query, in Dynamo's format.
//
// An instance has a listener for each of its event streams, and each listener is a worker in the
// index. `dp` has a figure for each rank, and every other figure is the highest among the ranks.
// Instances without a match are left out.
#pragma once

#include <charconv>
#include <stdexcept>
#include <string>
#include <string_view>

#include "fleet_hits.hpp"

namespace kvatlas {

class QueryAnswer {
 public:
  // `more_fields` is JSON text that ends the instance's entry, such as `,"pod_name":"a"`.
  void add_listener(u64 instance, size_t worker, std::string more_fields) {
    const auto last = std::find_if(listeners_.rbegin(), listeners_.rend(),
                                   [&](const Listener& one) { return one.instance == instance; });
    listeners_.insert(
        last == listeners_.rend() ? listeners_.end() : last.base(),
        {instance, worker, '"' + std::to_string(instance) + "\":", std::move(more_fields)});
  }

  void remove_listener(size_t worker) {
    const auto found = std::find_if(listeners_.begin(), listeners_.end(),
                                    [&](const Listener& one) { return one.worker == worker; });
    if (found == listeners_.end()) throw std::out_of_range("no such listener");
    listeners_.erase(found);
  }

  // Returns the answer in two pieces, which are valid until the next call.
  std::pair<std::string_view, std::string_view> write(const FleetHits& fleet) {
    scores_.clear();
    instances_.clear();
    scores_ << R"({"scores":{)";
    instances_ << R"(},"frequencies":[],"instances":{)";
    for (size_t i = 0; i < listeners_.size();) {
      const Listener* first_with_hit = nullptr;
      entry_.best = {};
      entry_.dp.clear();
      for (const u64 instance = listeners_[i].instance;
           i < listeners_.size() && listeners_[i].instance == instance; ++i) {
        for (const FleetHits::Rank& rank : fleet.worker(listeners_[i].worker).ranks) {
          if (fleet.hit(rank).is_miss()) continue;
          if (first_with_hit == nullptr) first_with_hit = &listeners_[i];
          entry_.add(rank.number, fleet.hit(rank));
        }
      }
      if (first_with_hit != nullptr) write_instance(*first_with_hit);
    }
    scores_.drop_comma();
    instances_.drop_comma();
    instances_ << "}}";
    return {scores_.view(), instances_.view()};
  }

 private:
  struct Listener {
    u64 instance;
    size_t worker;
    std::string key, more_fields;
  };

  // This buffer keeps its memory, and its appends are inlined, unlike those of std::string.
  class Text {
   public:
    std::string_view view() const { return {chars_.data(), size_}; }
    void clear() { size_ = 0; }
    void drop_comma() { size_ -= chars_[size_ - 1] == ','; }

    Text& operator<<(std::string_view text) {
      std::copy(text.begin(), text.end(), room(text.size()));
      size_ += text.size();
      return *this;
    }

    template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
    Text& operator<<(Integer number) {
      constexpr size_t kMaxDigits = 20;
      char* start = room(kMaxDigits);
      size_ += static_cast<size_t>(std::to_chars(start, start + kMaxDigits, number).ptr - start);
      return *this;
    }

   private:
    char* room(size_t more) {
      if (size_ + more > chars_.size()) chars_.resize(2 * (size_ + more));
      return chars_.data() + size_;
    }

    std::vector<char> chars_;
    size_t size_ = 0;
  };

  // These are the figures of one instance.
  struct Entry {
    void add(std::int64_t rank, const Hit& hit) {
      best.cached_tokens = std::max(best.cached_tokens, hit.cached_tokens);
      best.device = std::max(best.device, hit.device);
      best.host = std::max(best.host, hit.host);
      best.disk = std::max(best.disk, hit.disk);
      if (hit.device == 0) return;
      for (auto& [number, tokens] : dp) {
        if (number != rank) continue;
        tokens = std::max(tokens, hit.device);
        return;
      }
      dp.emplace_back(rank, hit.device);
    }

    Hit best{};
    std::vector<std::pair<std::int64_t, size_t>> dp;
  };

  void write_instance(const Listener& listener) {
    // In a large fleet most instances have the figures of the instance before them.
    if (!(entry_.best == formatted_.best && entry_.dp == formatted_.dp)) format_entry();
    if (!entry_.dp.empty()) scores_ << listener.key << dp_text_.view() << ",";
    instances_ << listener.key << entry_text_.view() << listener.more_fields << "},";
  }

  void format_entry() {
    formatted_ = entry_;
    dp_text_.clear();
    dp_text_ << "{";
    for (const auto& [rank, tokens] : entry_.dp) dp_text_ << "\"" << rank << "\":" << tokens << ",";
    dp_text_.drop_comma();
    dp_text_ << "}";
    const Hit& best = entry_.best;
    entry_text_.clear();
    entry_text_ << R"({"longest_matched":)" << best.disk << R"(,"gpu":)" << best.device
                << R"(,"dp":)" << dp_text_.view() << R"(,"cpu":)" << best.host << R"(,"disk":)"
                << best.disk << R"(,"cached_tokens":)" << best.cached_tokens;
  }

  // The listeners of one instance are next to each other.
  std::vector<Listener> listeners_;
  // `dp_text_` and `entry_text_` have the figures of `formatted_`.
  Entry entry_, formatted_;
  Text scores_, instances_, dp_text_, entry_text_;
};

}  // namespace kvatlas
