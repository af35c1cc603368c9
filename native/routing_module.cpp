// This file defines the part of the extension module that the router uses.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "history.hpp"
#include "parts.hpp"
#include "python.hpp"
#include "scoreboard.hpp"
#include "table.hpp"

namespace kvatlas {
namespace {

// Borrows a contiguous array whose elements have the size of T.
template <class T>
class Array {
 public:
  explicit Array(nb::handle object, int flags = PyBUF_SIMPLE) : buffer_(object, flags) {
    if (buffer_.view().len != 0 && buffer_.view().itemsize != sizeof(T)) {
      throw nb::type_error("the array's elements have another size");
    }
  }

  operator Span<T>() const {
    return {static_cast<T*>(buffer_.view().buf), buffer_.bytes().size / sizeof(T)};
  }

 private:
  Borrowed buffer_;
};

using Floats = Array<double>;
using Integers = Array<std::int64_t>;

bool count_leading_keys(const Table& table, const nb::bytes& keys, nb::handle slots,
                        nb::handle counts) {
  const Integers borrowed_slots(slots);
  const Floats borrowed_counts(counts, PyBUF_WRITABLE);
  const Span<std::int64_t> slot = borrowed_slots;
  const Span<double> count = borrowed_counts;
  Chain chain(contents(keys));
  const std::vector<size_t> leading = table.leading(chain);
  bool any = false;
  for (size_t i = 0; i < slot.size; ++i) {
    const auto holder = static_cast<size_t>(slot[i]);
    count[i] = holder < leading.size() ? static_cast<double>(leading[holder]) : 0;
    any |= count[i] != 0;
  }
  return any;
}

nb::tuple rank_targets(nb::handle cells, nb::handle costs, size_t count, const nb::list& names,
                       const nb::tuple& views, nb::handle new_score) {
  const Floats borrowed_cells(cells), borrowed_costs(costs);
  const Scoreboard board(borrowed_cells);
  const Span<double> cost = borrowed_costs;
  std::vector<size_t> columns = board.rank(cost, count);
  const size_t winner = columns[0];
  std::sort(columns.begin(), columns.end());
  const auto whole = [&](Scoreboard::Row row, size_t column) {
    return static_cast<std::int64_t>(board.at(row, column));
  };
  nb::list scores;
  for (const size_t i : columns) {
    const nb::object shown = board.at(Scoreboard::kClosed, i) != 0 ? nb::none() : nb::cast(cost[i]);
    const auto view = static_cast<size_t>(whole(Scoreboard::kView, i));
    if (i >= names.size() || view >= views.size()) throw nb::index_error("a name is missing");
    scores.append(new_score(names[i], shown, whole(Scoreboard::kPredicted, i),
                            whole(Scoreboard::kEffective, i), whole(Scoreboard::kRequests, i),
                            whole(Scoreboard::kQueuedTokens, i), views[view]));
  }
  return nb::make_tuple(
      winner, whole(Scoreboard::kPredicted, winner), whole(Scoreboard::kEffective, winner),
      board.at(Scoreboard::kUncertain, winner) == 0,
      whole(Scoreboard::kPredicted, board.greatest(Scoreboard::kPredicted)),
      whole(Scoreboard::kLongestMatched, board.greatest(Scoreboard::kLongestMatched)), scores);
}

nb::bytes as_bytes(const std::vector<u64>& words) {
  return nb::bytes(words.empty() ? "" : reinterpret_cast<const char*>(words.data()),
                   words.size() * sizeof(u64));
}

}  // namespace

void define_routing(nb::module_& m) {
  m.def("fill_scoreboard",
        [](nb::handle cells, nb::handle cached, nb::handle in_flight, nb::handle uncertain,
           nb::handle loads, nb::handle slots, double last_token, double max_requests) {
          const Floats borrowed(cells, PyBUF_WRITABLE);
          Scoreboard(borrowed).fill(Floats(cached), Floats(in_flight), Floats(uncertain),
                                    Floats(loads), Integers(slots), last_token, max_requests);
        });
  m.def("summarize_scoreboard", [](nb::handle cells) {
    const Floats borrowed(cells);
    return Scoreboard(borrowed).summarize();
  });
  m.def("count_leading_keys", &count_leading_keys);
  m.def("rank_targets", &rank_targets);

  nb::class_<SampledPrefixes>(m, "SampledPrefixes")
      .def("__init__",
           [](SampledPrefixes* self, const nb::bytes& tokens, u64 scope,
              const std::vector<SampledPrefixes::MediaHash>& media) {
             new (self) SampledPrefixes(static_cast<const u8*>(tokens.data()),
                                        tokens.size() / sizeof(u32), scope, media);
           })
      .def_prop_ro("longest", &SampledPrefixes::longest);
  nb::class_<PrefixHistory>(m, "PrefixHistory")
      .def(nb::init<>())
      .def("find", &PrefixHistory::find)
      .def("record", &PrefixHistory::record);

  nb::class_<PartHasher>(m, "PartHasher")
      .def(nb::init<std::vector<std::pair<std::string, int>>, std::vector<std::string>,
                    std::string, std::vector<std::string>>())
      .def("hash", [](const PartHasher& hasher, const nb::bytes& text, u64 seed) {
        const auto parts = hasher.hash({text.c_str(), text.size()}, seed);
        const nb::bytes traits(parts.traits.data(), parts.traits.size() * sizeof(PartHasher::Traits));
        return nb::make_tuple(as_bytes(parts.keys), as_bytes(parts.ends), as_bytes(parts.hashes), traits);
      });
}

}  // namespace kvatlas
