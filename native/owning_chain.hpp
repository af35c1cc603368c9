// OwningChain is the class that Python knows as `Chain`.
#pragma once

#include "chain.hpp"
#include "python.hpp"

namespace kvatlas {

// This chain keeps alive the bytes object that it reads from.
struct OwningChain : Chain {
  OwningChain(nb::bytes tokens, size_t block_size, bool bigram, u64 seed, std::vector<Extra> extras,
              u64 parent_key, u64 root)
      : Chain(contents(tokens), block_size, bigram, seed, std::move(extras), parent_key, root),
        owner(std::move(tokens)) {}
  OwningChain(const nb::bytes& hashes, u64 key, u64 root, bool anchored)
      : Chain(contents(hashes), key, root, anchored) {}
  explicit OwningChain(const nb::bytes& keys) : Chain(contents(keys)) {}

  template <bool kKeys>
  nb::bytes column() {
    compute(size());
    Packed<u64> out(size());
    for (size_t i = 0; i < size(); ++i) out.data[i] = kKeys ? key(i) : hash(i);
    return out.object;
  }

  nb::object owner;
};

}  // namespace kvatlas
