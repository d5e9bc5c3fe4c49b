// Reads what an exported library holds. export/contents.py writes it.
#pragma once

#include <stdint.h>
#include <string.h>

#include <string_view>

namespace fj::host {

// Some bytes, or a run of entries: the sizes of a key and of its value, and then those two, each
// padded to whole words. A list's keys are empty.
struct Record {
  std::string_view bytes;

  struct Entry {
    const char* at;

    int64_t size(int part) const { return reinterpret_cast<const int64_t*>(at)[part]; }
    const char* value() const { return at + 16 + (size(0) + 7) / 8 * 8; }
    std::string_view key() const { return {at + 16, size_t(size(0))}; }
    Record operator*() const { return {{value(), size_t(size(1))}}; }
    void operator++() { at = value() + (size(1) + 7) / 8 * 8; }
    bool operator!=(Entry other) const { return at != other.at; }
  };

  Entry begin() const { return {bytes.data()}; }
  Entry end() const { return {bytes.data() + bytes.size()}; }

  // Empty if there is no such key, or no such position.
  Record operator[](std::string_view key) const {
    for (Entry entry = begin(); entry != end(); ++entry) {
      if (entry.key() == key) return *entry;
    }
    return {};
  }

  Record at(int64_t position) const {
    for (Record item : *this) {
      if (!position--) return item;
    }
    return {};
  }

  const int64_t* words() const { return reinterpret_cast<const int64_t*>(bytes.data()); }
  int64_t integer() const { return bytes.empty() ? 0 : *words(); }
};

}  // namespace fj::host
