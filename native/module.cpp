// The extension module kvatlas._native._core. src/kvatlas/_native/_core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "batch.hpp"
#include "json.hpp"
#include "python.hpp"
#include "table.hpp"

using namespace kvatlas;

namespace {

nb::bytes pack_batch(nb::handle payload) {
  static BatchPacker packer;  // guarded by the GIL; it keeps its buffer warm between batches
  const Bytes packed = packer.pack(Borrowed(payload).bytes());
  return nb::bytes(packed.data, packed.size);
}

template <class T>
std::pair<nb::bytes, size_t> from_json(nb::handle raw) {
  const Borrowed input(raw);
  JsonArray<T> array(input.bytes());
  const std::unique_ptr<T[]> values(new T[array.capacity()]);
  const size_t count = array.read(values.get());
  return {nb::bytes(values.get(), count * sizeof(T)), array.consumed()};
}

// A chain with the bytes that it reads from.
struct OwningChain : Chain {
  OwningChain(nb::bytes tokens, size_t block_size, bool bigram, u64 seed, std::vector<Extra> extras,
              u64 parent_key)
      : Chain(contents(tokens), block_size, bigram, seed, std::move(extras), parent_key),
        owner(std::move(tokens)) {}
  OwningChain(const nb::bytes& hashes, u64 parent_key) : Chain(contents(hashes), parent_key) {}

  template <bool kKeys>
  nb::bytes column() {
    compute(size());
    Packed<u64> out(size());
    for (size_t i = 0; i < size(); ++i) out.data[i] = kKeys ? key(i) : hash(i);
    return out.object;
  }

  nb::object owner;
};

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // an index may well live until the process ends

  m.def("xxh3", [](const nb::bytes& data, u64 seed) {
    return xxh3(contents(data).data, data.size(), seed);
  });
  m.def("pack_tokens", &pack_tokens, nb::arg("tokens").none());
  m.def("pack_batch", &pack_batch);
  m.def("tokens_from_json", &from_json<u32>);
  m.def("hashes_from_json", &from_json<u64>);

  nb::class_<OwningChain>(m, "Chain")
      .def(nb::init<nb::bytes, size_t, bool, u64, std::vector<Chain::Extra>, u64>())
      .def_static("from_hashes", [](const nb::bytes& hashes,
                                    u64 parent_key) { return OwningChain(hashes, parent_key); })
      .def("__len__", [](const OwningChain& chain) { return chain.size(); })
      .def("hashes", &OwningChain::column<false>)
      .def("keys", &OwningChain::column<true>);

  nb::class_<Table>(m, "Table")
      .def(nb::init<>())
      .def("add_holder", &Table::add_holder)
      .def("drop_holder", &Table::drop_holder)
      .def("clear", &Table::clear)
      .def(
          "store",
          [](Table& table, size_t holder, const nb::bytes& labels, std::optional<u64> parent,
             OwningChain& chain,
             u64 seed) { return table.store(holder, contents(labels), parent, chain, seed); },
          nb::arg("holder"), nb::arg("labels"), nb::arg("parent").none(), nb::arg("chain"),
          nb::arg("seed"))
      .def("store_from",
           [](Table& table, size_t holder, size_t source, const nb::bytes& labels) {
             return table.store_from(holder, source, contents(labels));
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
      .def("snapshot",
           [](const Table& table, size_t holder) {
             const auto records = table.snapshot(holder);
             return nb::bytes(records.data(), records.size() * sizeof(Record));
           })
      .def("size", &Table::size)
      .def("bytes_used", &Table::bytes);
}
