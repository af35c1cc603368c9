// This file defines the extension module kvatlas._native._core, which src/kvatlas/_native/_core.pyi
// describes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "batch.hpp"
#include "json.hpp"
#include "owning_chain.hpp"
#include "pool.hpp"
#include "python.hpp"
#include "table.hpp"

using namespace kvatlas;

namespace kvatlas {
void define_matching(nb::module_& m);  // matching_module.cpp has the definition.
void define_routing(nb::module_& m);   // routing_module.cpp has the definition.
}  // namespace kvatlas

namespace {

nb::bytes pack_batch(nb::handle payload) {
  // The GIL guards the packer, which keeps its buffer from one batch to the next.
  static BatchPacker packer;
  const Bytes packed = packer.pack(Borrowed(payload).bytes());
  return nb::bytes(packed.data, packed.size);
}

// Returns how many consecutive tokens, up to `count`, are equal from a position in each sequence.
size_t equal_tokens(nb::handle one, size_t in_one, nb::handle other, size_t in_other,
                    size_t count) {
  const Borrowed first(one), second(other);
  if (4 * (in_one + count) > first.bytes().size || 4 * (in_other + count) > second.bytes().size) {
    throw nb::index_error("there are not as many tokens");
  }
  const u8 *a = first.bytes().data + 4 * in_one, *b = second.bytes().data + 4 * in_other;
  size_t done = 0;
  while (done + 64 <= count && std::memcmp(a + 4 * done, b + 4 * done, 4 * 64) == 0) done += 64;
  while (done < count && load<u32>(a + 4 * done) == load<u32>(b + 4 * done)) ++done;
  return done;
}

template <class T>
std::pair<nb::bytes, size_t> from_json(nb::handle raw) {
  const Borrowed input(raw);
  JsonArray<T> array(input.bytes());
  const std::unique_ptr<T[]> values(new T[array.capacity()]);
  const size_t count = array.read(values.get());
  return {nb::bytes(values.get(), count * sizeof(T)), array.consumed()};
}

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
nb::bytes as_bytes(const std::vector<u64>& words) {
  return nb::bytes(words.data(), words.size() * sizeof(u64));
}

// Returns the next run as a tuple: the labels, the hashes, the parent's label, the first block's
// key, seed and tag, and the u32 copy counts. The counts are empty unless some block has several
// copies.
nb::object next_run(Snapshot& snapshot, size_t limit) {
  const std::vector<Place> run = snapshot.next_run(limit);
  if (run.empty()) return nb::none();
  Packed<u64> labels(run.size()), hashes(run.size());
  Packed<u32> copies(run.size());
  bool several = false;
  for (size_t i = 0; i < run.size(); ++i) {
    const Block& block = snapshot[run[i]];
    labels.data[i] = block.label;
    hashes.data[i] = block.hash;
    several |= (copies.data[i] = block.copies) > 1;
  }
  const Block& first = snapshot[run[0]];
  const Extras extras = snapshot.extras(run[0]);
  std::optional<u64> parent;
  if (first.parent != 0) parent = snapshot[parent_of(snapshot, first)].label;
  return nb::make_tuple(labels.object, hashes.object, parent, first.key, extras.seed, extras.tag,
                        several ? copies.object : nb::bytes("", 0));
}

// Borrows a contiguous array of 64-bit page numbers.
struct BorrowedPages : Borrowed {
  explicit BorrowedPages(nb::handle array, int flags = PyBUF_SIMPLE) : Borrowed(array, flags) {}
  operator PageList() const { return {static_cast<std::int64_t*>(view().buf), bytes().size / 8}; }
};

// This pool keeps alive the array that has its records.
struct OwningPool : Borrowed, Pool {
  OwningPool(nb::handle records, u32 size, u32 host_size)
      : Borrowed(records, PyBUF_WRITABLE),
        Pool(static_cast<PageRecord*>(view().buf), size, host_size) {
    if (bytes().size < (size_t{size} + host_size) * sizeof(PageRecord)) {
      throw nb::value_error("there are too few records");
    }
  }
};

}  // namespace

NB_MODULE(_core, m) {
  // An index often lives until the process ends.
  nb::set_leak_warnings(false);
  define_matching(m);
  define_routing(m);

  m.def("xxh3", [](const nb::bytes& data, u64 seed) {
    return xxh3(contents(data).data, data.size(), seed);
  });
  m.def("pack_tokens", &pack_tokens, nb::arg("tokens").none());
  m.def("equal_tokens", &equal_tokens);
  m.def("pack_batch", &pack_batch);
  m.def("tokens_from_json", &from_json<u32>);
  m.def("hashes_from_json", &from_json<u64>);
  m.def("json_end",
        [](nb::handle text, size_t start) { return json_end(Borrowed(text).bytes(), start); });
  m.def("json_shape", [](const nb::bytes& text) {
    const Bytes bytes = contents(text);
    std::optional<nb::gil_scoped_release> others_may_run;
    if (bytes.size > 1 << 20) others_may_run.emplace();
    return json_shape(bytes);
  });

  nb::class_<OwningChain>(m, "Chain")
      .def(nb::init<nb::bytes, size_t, bool, u64, std::vector<Chain::Extra>, u64, u64>())
      .def_static("from_hashes",
                  [](const nb::bytes& hashes, u64 key, u64 root, bool anchored) {
                    return OwningChain(hashes, key, root, anchored);
                  })
      .def_static("from_keys", [](const nb::bytes& keys) { return OwningChain(keys); })
      .def("__len__", [](const OwningChain& chain) { return chain.size(); })
      .def("hashes", &OwningChain::column<false>)
      .def("keys", &OwningChain::column<true>);

  nb::class_<OwningPool>(m, "PagePool")
      .def(nb::init<nb::handle, u32, u32>())
      .def("free", &Pool::free)
      .def("idle", &Pool::idle)
      .def("idle_below", &Pool::idle_below)
      .def("available", [](const OwningPool& pool) { return pool.free(false) + pool.idle(false); })
      .def("take", [](OwningPool& pool, bool host,
                      nb::handle out) { pool.take(host, BorrowedPages(out, PyBUF_WRITABLE)); })
      .def("pin", [](OwningPool& pool, nb::handle pages) { pool.pin(BorrowedPages(pages)); })
      .def("release", [](OwningPool& pool, nb::handle pages,
                         u8 rank) { pool.release(BorrowedPages(pages), rank); })
      .def("assign", [](OwningPool& pool, nb::handle pages, std::int64_t owner, std::int32_t block,
                        std::int32_t end) { pool.assign(BorrowedPages(pages), owner, block, end); })
      .def("disown", [](OwningPool& pool, nb::handle pages) { pool.disown(BorrowedPages(pages)); })
      .def("victims",
           [](const OwningPool& pool, bool host, size_t limit, u8 highest, std::int32_t block) {
             const Pool::Run run = pool.victims(host, limit, highest, block);
             return std::pair(run.last, run.count);
           });

  nb::class_<Snapshot>(m, "Snapshot").def("next_run", &next_run);

  nb::class_<Table>(m, "Table")
      .def(nb::init<>())
      .def("add_holder", &Table::add_holder)
      .def("drop_holder", &Table::drop_holder)
      .def("clear", &Table::clear)
      .def("tidy", &Table::tidy)
      .def(
          "store",
          [](Table& table, size_t holder, const nb::bytes& labels, std::optional<u64> parent,
             OwningChain& chain,
             u64 seed) { return table.store(holder, contents(labels), parent, chain, seed); },
          nb::arg("holder"), nb::arg("labels"), nb::arg("parent").none(), nb::arg("chain"),
          nb::arg("seed"))
      .def("store_from",
           [](Table& table, size_t holder, const std::vector<size_t>& sources,
              const nb::bytes& labels) {
             return table.store_from(holder, sources, contents(labels));
           })
      .def("multiply",
           [](Table& table, size_t holder, const nb::bytes& labels, const nb::bytes& copies) {
             table.multiply(holder, contents(labels), contents(copies));
           })
      .def("labels_of",
           [](const Table& table, size_t holder, OwningChain& chain, size_t start, size_t end,
              u32 copies) { return as_bytes(table.labels_of(holder, chain, start, end, copies)); })
      .def("tag", [](Table& table, size_t holder, const nb::bytes& labels,
                     u64 tag) { table.tag(holder, contents(labels), tag); })
      .def("tagged", [](const Table& table, size_t holder,
                        u64 tag) { return as_bytes(table.tagged(holder, tag)); })
      .def("has_keys",
           [](const Table& table, const std::vector<size_t>& holders, OwningChain& chain,
              size_t end) { return as_bytes(table.has_keys(holders, chain, end)); })
      .def("has_labels",
           [](const Table& table, const std::vector<size_t>& holders, const nb::bytes& labels) {
             return as_bytes(table.has_labels(holders, contents(labels)));
           })
      .def("describe",
           [](const Table& table, size_t holder, u64 label) -> nb::object {
             const auto found = table.describe(holder, label);
             if (!found) return nb::none();
             return nb::make_tuple(found->parent, found->hash, found->key, found->seed, found->tag);
           })
      .def("remove", [](Table& table, size_t holder,
                        const nb::bytes& labels) { return table.remove(holder, contents(labels)); })
      .def("lineage",
           [](const Table& table, size_t holder, u64 label) -> nb::object {
             const auto found = table.lineage(holder, label);
             if (!found) return nb::none();
             return nb::make_tuple(found->key, found->seed);
           })
      .def("leading", [](const Table& table, OwningChain& chain) { return table.leading(chain); })
      .def("reach", [](const Table& table, size_t holder, OwningChain& chain,
                       size_t start) { return table.reach(holder, chain, start); })
      .def("snapshot", &Table::snapshot)
      .def("size", &Table::size)
      .def("bytes_used", &Table::bytes);
}
