// PartHasher fingerprints the parts of a JSON request, such as its tools and each of its messages.
//
// A part's hash covers its strings, numbers and booleans in order, and not its member names or its
// structure. So a text hashes alike whether it is a string or the only block in a list. The caller
// says which members make up the parts, and which to ignore. The hasher checks no syntax: it stays
// within the text whatever that holds, and its result means something only for valid JSON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "json.hpp"
#include "xxh3.hpp"

namespace kvatlas {

class PartHasher {
 public:
  // A member's value is one part, or a part for each element, or for each piece of a string.
  enum Split : int { kWhole, kElements, kPieces };
  static constexpr size_t kPieceBytes = 512;
  // An image takes about as many tokens as this much text, however large its encoding is.
  static constexpr size_t kMediaBytes = 4096;

  // What tells how one part differs from another. Python reads this as the struct "<QIHH".
  struct Traits {
    u64 unordered_hash = 0;  // This hash stays the same if the part's values change places.
    u32 element = 0;         // This is the part's position in its member's list.
    std::uint16_t member = 0;
    std::uint16_t is_marked = 0;  // One of the markers is a name or a type, or starts a text.
  };
  static_assert(sizeof(Traits) == 16);

  struct Parts {
    std::vector<u64> keys;    // Each key covers its part and all parts before it.
    std::vector<u64> ends;    // These are the bytes of text up to each part's end.
    std::vector<u64> hashes;  // Each hash covers only its own part.
    std::vector<Traits> traits;
  };

  PartHasher(std::vector<std::pair<std::string, int>> members, std::vector<std::string> ignored,
             std::string ignored_prefix, std::vector<std::string> markers)
      : members_(std::move(members)),
        ignored_(std::move(ignored)),
        ignored_prefix_(std::move(ignored_prefix)),
        markers_(std::move(markers)) {}

  // Returns the parts in the order of the members that the hasher was given, whatever their order
  // in the text.
  Parts hash(std::string_view text, u64 seed) const {
    std::vector<std::string_view> values(members_.size());
    for (size_t at = skip_gap(text, text.find('{'), 1); at < text.size() && text[at] == '"';) {
      const size_t name_end = string_end(text, at), start = skip_gap(text, name_end);
      const size_t end = value_end(text, start);
      for (size_t i = 0; i < members_.size(); ++i) {
        if (inside(text, at, name_end) == members_[i].first) values[i] = text.substr(start, end - start);
      }
      at = skip_gap(text, end);
    }
    Parts parts;
    for (size_t i = 0; i < members_.size(); ++i) {
      const std::string_view value = values[i];
      if (value.empty()) continue;
      Traits traits;
      traits.member = static_cast<std::uint16_t>(i);
      if (members_[i].second == kElements && value[0] == '[') {
        for (size_t at = skip_gap(value, 1); at < value.size() && value[at] != ']';) {
          const size_t end = value_end(value, at);
          add_part(value.substr(at, end - at), seed, traits, parts);
          ++traits.element;
          at = skip_gap(value, end);
        }
      } else if (members_[i].second == kPieces && value[0] == '"') {
        const std::string_view content = inside(value, 0, value.size());
        for (size_t at = 0; at < content.size(); at += kPieceBytes) {
          const std::string_view piece = content.substr(at, kPieceBytes);
          push(mix(seed, piece), piece.size(), seed, traits, parts);
        }
      } else {
        add_part(value, seed, traits, parts);
      }
    }
    return parts;
  }

 private:
  static bool is_gap(char c) { return c == ',' || c == ':' || static_cast<u8>(c) <= ' '; }
  static bool is_bracket(char c) { return c == '{' || c == '}' || c == '[' || c == ']'; }

  static size_t skip_gap(std::string_view text, size_t at, size_t also = 0) {
    if (at >= text.size()) return text.size();
    for (at += also; at < text.size() && is_gap(text[at]);) ++at;
    return at;
  }

  // Returns the position after the closing quote of the string that starts at `start`.
  static size_t string_end(std::string_view text, size_t start) {
    const Bytes bytes{reinterpret_cast<const u8*>(text.data()), text.size()};
    return std::min(closing_quote(bytes, start) + 1, text.size());
  }

  // Returns the position after a string, a bracket, or a run of other characters.
  static size_t token_end(std::string_view text, size_t at) {
    if (text[at] == '"') return string_end(text, at);
    if (is_bracket(text[at])) return at + 1;
    for (++at; at < text.size() && !is_gap(text[at]) && !is_bracket(text[at]);) ++at;
    return at;
  }

  static size_t value_end(std::string_view text, size_t at) {
    for (std::ptrdiff_t depth = 0; at < text.size();) {
      if (is_bracket(text[at])) depth += text[at] == '{' || text[at] == '[' ? 1 : -1;
      at = token_end(text, at);
      if (depth <= 0) break;
      at = skip_gap(text, at);
    }
    return at;
  }

  // Returns a string's content, without its quotes.
  static std::string_view inside(std::string_view text, size_t start, size_t end) {
    return text.substr(start + 1, end - start < 2 ? 0 : end - start - 2);
  }

  static u64 mix(u64 key, std::string_view data) {
    return xxh3(reinterpret_cast<const u8*>(data.data()), data.size(), key);
  }

  static u64 mix(u64 key, u64 hash) {
    return xxh3(reinterpret_cast<const u8*>(&hash), sizeof hash, key);
  }

  static void push(u64 hash, size_t bytes, u64 seed, const Traits& traits, Parts& parts) {
    parts.keys.push_back(mix(parts.keys.empty() ? seed : parts.keys.back(), hash));
    parts.hashes.push_back(hash);
    parts.traits.push_back(traits);
    parts.ends.push_back((parts.ends.empty() ? 0 : parts.ends.back()) + bytes);
  }

  // The backslash is there because JSON may escape a slash or a line break.
  static bool is_base64(char c) {
    const bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
    return is_letter || (c >= '0' && c <= '9') || c == '+' || c == '/' || c == '\\';
  }

  // Returns a token's size, or kMediaBytes if it is a long data URL or starts like base64.
  static size_t text_bytes(std::string_view token) {
    if (token.size() <= kMediaBytes) return token.size();
    const std::string_view start = token.substr(0, kPieceBytes);
    const bool is_data_url = start.substr(0, 5) == "data:" && start.find(";base64,") != start.npos;
    // Text without spaces, such as Chinese, looks like base64 if its characters are escaped.
    const bool is_encoded =
        std::all_of(start.begin(), start.end(), is_base64) && start.find("\\u") == start.npos;
    return is_data_url || is_encoded ? kMediaBytes : token.size();
  }

  static bool has(const std::vector<std::string>& words, std::string_view word) {
    return std::find(words.begin(), words.end(), word) != words.end();
  }

  // Adds a value as one part, unless it holds nothing.
  void add_part(std::string_view value, u64 seed, Traits traits, Parts& parts) const {
    u64 hash = seed;
    size_t bytes = 0;
    bool follows_marker = false;
    for (size_t at = 0; at < value.size();) {
      const size_t end = token_end(value, at);
      const bool is_string = value[at] == '"';
      const std::string_view token = is_string ? inside(value, at, end) : value.substr(at, end - at);
      const bool is_empty = is_string ? token.empty() : is_bracket(value[at]) || token == "null";
      at = skip_gap(value, end);
      const bool is_name = value.substr(end, at - end).find(':') != value.npos;
      if (is_name && has(ignored_, token)) {
        const size_t ignored_end = value_end(value, at);
        if (at < ignored_end && has(markers_, inside(value, at, ignored_end))) traits.is_marked = 1;
        at = skip_gap(value, ignored_end);
      } else if (!is_name && !is_empty && token.substr(0, ignored_prefix_.size()) != ignored_prefix_) {
        const u64 token_hash = mix(seed, token);
        hash = mix(hash, token_hash);
        traits.unordered_hash += token_hash;
        bytes += text_bytes(token);
        const bool has_tag = token[0] == '<' && has(markers_, token.substr(0, token.find('>') + 1));
        if (follows_marker || has_tag) traits.is_marked = 1;
      }
      follows_marker = is_name && has(markers_, token);
    }
    if (bytes != 0) push(hash, bytes, seed, traits, parts);
  }

  std::vector<std::pair<std::string, int>> members_;
  std::vector<std::string> ignored_;
  std::string ignored_prefix_;
  std::vector<std::string> markers_;
};

}  // namespace kvatlas
