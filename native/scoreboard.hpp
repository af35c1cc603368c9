// These are the router's loops over workers. They hold no policy: a policy is a Python function of
// the scoreboard's rows, and this file only fills the rows and sorts by the costs that it returns.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <tuple>
#include <vector>

namespace kvatlas {

// Span is a contiguous array that belongs to a Python object.
template <class T>
struct Span {
  T* data;
  size_t size;

  T& operator[](size_t i) const {
    if (i >= size) throw std::out_of_range("a position lies beyond its array");
    return data[i];
  }
};

// A scoreboard has a column for each target. src/kvatlas/routing/scoreboard.py describes its rows,
// and lists them in the same order.
class Scoreboard {
 public:
  enum Row : size_t {
    kPredicted,
    kLongestMatched,
    kView,
    kCached,
    kInFlight,
    kEffective,
    kUncertain,
    kClosed,
    kRequests,  // The rest are the fields of a target's load.
    kQueuedTokens,
    kLastChosen,
    kRows = kRequests + 9
  };
  static constexpr size_t kLoadFields = kRows - kRequests;

  explicit Scoreboard(Span<double> cells) : cells_(cells.data), size_(cells.size / kRows) {
    if (cells.size % kRows != 0) throw std::invalid_argument("the scoreboard has other rows");
  }

  double& at(size_t row, size_t column) const { return cells_[row * size_ + column]; }

  // Fills in the hints and the loads. An empty `cached` means the predicted tokens, and an empty
  // `in_flight` or `uncertain` means zeros. `loads` has the fields of each slot, one after another.
  void fill(Span<double> cached, Span<double> in_flight, Span<double> uncertain, Span<double> loads,
            Span<std::int64_t> slots, double last_token, double max_requests) const {
    for (size_t i = 0; i < size_; ++i) {
      for (size_t field = 0; field < kLoadFields; ++field) {
        at(kRequests + field, i) = loads[static_cast<size_t>(slots[i]) * kLoadFields + field];
      }
      at(kCached, i) = cached.size ? cached[i] : at(kPredicted, i);
      at(kInFlight, i) = in_flight.size ? in_flight[i] : 0;
      at(kUncertain, i) = uncertain.size ? uncertain[i] : 0;
      at(kEffective, i) = std::min(std::max(at(kCached, i), at(kInFlight, i)), last_token);
      at(kClosed, i) = at(kRequests, i) >= max_requests;
    }
  }

  // Returns the number of closed targets, and of the open ones the least and the most effective
  // cached tokens and the sum of the requests.
  std::tuple<size_t, double, double, double> summarize() const {
    size_t closed = 0;
    double least = INFINITY, most = 0, requests = 0;
    for (size_t i = 0; i < size_; ++i) {
      if (at(kClosed, i) != 0) {
        ++closed;
        continue;
      }
      least = std::min(least, at(kEffective, i));
      most = std::max(most, at(kEffective, i));
      requests += at(kRequests, i);
    }
    return {closed, least, most, requests};
  }

  // Returns the columns of the `count` cheapest targets, the cheapest first. Ties go to the fewest
  // requests, and then to the target that was chosen longest ago. If the target with the longest
  // predicted hit is not among them, it takes the last place.
  std::vector<size_t> rank(Span<double> costs, size_t count) const {
    if (size_ == 0 || count < 2) throw std::invalid_argument("there is nothing to rank");
    for (size_t i = 0; i < size_; ++i) {
      if (std::isnan(costs[i])) throw std::invalid_argument("a policy gave a cost that is NaN");
    }
    std::vector<size_t> order(size_);
    std::iota(order.begin(), order.end(), size_t{0});
    const auto key = [&](size_t i) {
      return std::tuple(costs.data[i], at(kRequests, i), at(kLastChosen, i), i);
    };
    const auto kept = static_cast<std::ptrdiff_t>(std::min(count, size_));
    std::partial_sort(order.begin(), order.begin() + kept, order.end(),
                      [&](size_t a, size_t b) { return key(a) < key(b); });
    order.resize(static_cast<size_t>(kept));
    const size_t warmest = greatest(kPredicted);
    if (std::find(order.begin(), order.end(), warmest) == order.end()) order.back() = warmest;
    return order;
  }

  // Returns the first column that has the greatest value of a row.
  size_t greatest(Row row) const {
    const double* values = &at(row, 0);
    return static_cast<size_t>(std::max_element(values, values + size_) - values);
  }

 private:
  double* cells_;
  size_t size_;
};

}  // namespace kvatlas
