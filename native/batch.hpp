// BatchPacker does the per-token and per-block work of decoding a batch of KV events.
//
// The result is the same msgpack, `[timestamp, events, ...]`, with four changes:
//   - An event's block hashes become one binary of u64.
//   - Its token ids become one binary of u32. If they were written as overlapping pairs, that
//     binary is wrapped in an array of one element.
//   - Its `extra_keys` become nil if they are nil for every block.
//   - Neighbouring removals that differ only in their hashes become one event.
// The hashes or the token ids become nil if their field holds anything else. The codec in Python
// decides what an event means, and whether it is valid.
#pragma once

#include <memory>

#include "msgpack.hpp"

namespace kvatlas {

class BatchPacker {
 public:
  // Returns the packed batch, which is valid until the next call.
  Bytes pack(Bytes payload) {
    if (capacity_ > kKeptCapacity) *this = BatchPacker();
    in_ = Msgpack(payload);
    size_ = 0;
    if (in_.array().value_or(0) < 2) throw std::invalid_argument("the payload is not a batch");
    in_.skip();
    append(in_.since(payload.data));
    auto left = in_.array();
    if (!left) throw std::invalid_argument("the batch has no array of events");
    const size_t header = open(0xdd);
    size_t events = 0;
    for (; *left != 0; ++events) *left -= pack_event(*left);
    close(header, events);
    append(in_.rest());
    return {out_.get(), size_};
  }

 private:
  static constexpr size_t kKeptCapacity = 1 << 20;
  static constexpr size_t kHeader = 5;

  enum class Field { kType, kHashes, kTokens, kExtraKeys, kOther };

  // A pattern has an event's input bytes before and after its hashes, and the offset of those
  // hashes in the output.
  struct Pattern {
    Bytes before, after;
    size_t header;
  };

  // Packs the next event, and any removals that can be merged into it. Returns how many of the
  // `left` events it consumed.
  size_t pack_event(size_t left) {
    const u8* const start = in_.position();
    const auto pairs = in_.map();
    const auto fields = pairs ? pairs : in_.array();
    if (!fields) throw std::invalid_argument("an event is neither a map nor an array");
    // The input before this point is already in the output.
    const u8* copied = start;
    std::optional<Pattern> pattern;
    bool removal = false;
    for (size_t i = 0; i < *fields; ++i) {
      const Field field = pairs ? named_field() : numbered_field(i, removal);
      if (field == Field::kHashes || field == Field::kTokens) {
        const Bytes before = in_.since(start);
        append(in_.since(copied));
        const size_t header = size_;
        pack_field(field);
        pattern = Pattern{before, {}, header};
        if (field == Field::kTokens || out_[header] != 0xc6) pattern.reset();
        copied = in_.position();
      } else if (const u8* keys = in_.position(); field == Field::kExtraKeys && in_.nils()) {
        append({copied, static_cast<size_t>(keys - copied)});
        *extend(1) = 0xc0;
        pattern.reset();
        copied = in_.position();
      } else if (const auto type = field == Field::kType ? in_.text() : std::nullopt) {
        removal = *type == "BlockRemoved";
      } else {
        in_.skip();
      }
    }
    const Bytes after = in_.since(copied);
    size_t taken = 1;
    if (removal && pattern) {
      pattern->after = after;
      while (taken < left && merge(*pattern)) ++taken;
    }
    append(after);
    return taken;
  }

  Field named_field() {
    const auto name = in_.text();
    if (!name) in_.skip();
    if (name == "type") return Field::kType;
    if (name == "block_hashes") return Field::kHashes;
    if (name == "extra_keys") return Field::kExtraKeys;
    return name == "token_ids" ? Field::kTokens : Field::kOther;
  }

  static Field numbered_field(size_t i, bool removal) {
    if (i < 2) return i == 0 ? Field::kType : Field::kHashes;
    if (i == 8 && !removal) return Field::kExtraKeys;
    return i == 3 && !removal ? Field::kTokens : Field::kOther;
  }

  void pack_field(Field field) {
    const Msgpack value = in_;
    const size_t start = size_;
    if (field == Field::kHashes ? pack_hashes() : pack_tokens()) return;
    in_ = value;
    in_.skip();
    size_ = start;
    *extend(1) = 0xc0;
  }

  bool pack_hashes() {
    const size_t header = open(0xc6);
    return append_hashes() && close_binary(header);
  }

  bool append_hashes() {
    const auto count = in_.array();
    if (!count) return false;
    u8* out = extend(*count * sizeof(u64));
    for (size_t i = 0; i < *count; ++i) {
      const auto label = in_.label();
      if (!label) return false;
      put(out + i * sizeof(u64), *label);
    }
    return true;
  }

  bool pack_tokens() {
    const auto count = in_.array();
    if (!count) return false;
    const bool pairs = *count != 0 && in_.peek() == 0x92;
    if (pairs) *extend(1) = 0x91;
    const size_t header = open(0xc6);
    u8* out = extend((*count + pairs) * sizeof(u32));
    if (!pairs) return in_.tokens(*count, out) && close_binary(header);
    // The pairs must overlap, as in (a, b), (b, c), and so on.
    for (size_t i = 0; i < *count; ++i, out += sizeof(u32)) {
      const u32 shared = i == 0 ? 0 : load<u32>(out);
      if (in_.array() != size_t{2} || !in_.tokens(2, out)) return false;
      if (i != 0 && load<u32>(out) != shared) return false;
    }
    return close_binary(header);
  }

  // Appends the next event's hashes to the last hashes written, if that event matches the pattern.
  bool merge(const Pattern& pattern) {
    const Msgpack event = in_;
    const size_t start = size_;
    if (in_.accept(pattern.before) && append_hashes() && in_.accept(pattern.after)) {
      return close_binary(pattern.header);
    }
    in_ = event;
    size_ = start;
    return false;
  }

  // Starts an array or binary whose 32-bit size `close` fills in.
  size_t open(u8 type) {
    *extend(kHeader) = type;
    return size_ - kHeader;
  }

  void close(size_t header, size_t size) {
    if (size > UINT32_MAX) throw std::invalid_argument("the batch is too large");
    put(&out_[header + 1], __builtin_bswap32(static_cast<u32>(size)));
  }

  bool close_binary(size_t header) {
    close(header, size_ - header - kHeader);
    return true;
  }

  void append(Bytes bytes) { std::copy_n(bytes.data, bytes.size, extend(bytes.size)); }

  u8* extend(size_t more) {
    if (size_ + more > capacity_) {
      std::unique_ptr<u8[]> larger(new u8[2 * (size_ + more)]);
      std::copy_n(out_.get(), size_, larger.get());
      out_ = std::move(larger);
      capacity_ = 2 * (size_ + more);
    }
    size_ += more;
    return out_.get() + size_ - more;
  }

  Msgpack in_{Bytes{}};
  std::unique_ptr<u8[]> out_;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace kvatlas
