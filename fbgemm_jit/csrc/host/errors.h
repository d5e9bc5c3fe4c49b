// Exceptions, from messages in the form of Python's format strings.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

// torch's libstdc++ cannot catch an exception of libc++, so a bad request would end the process.
#ifdef _LIBCPP_VERSION
#error "a library must use libstdc++, as libtorch does; export it without -stdlib=libc++"
#endif

namespace fj::host {

using Text = std::string_view;
using Shape = std::vector<int64_t>;
// What stands for {name} in a message.
struct Name {
  Text key, text;
};
using Names = std::initializer_list<Name>;

inline std::string spelled(Text text) { return std::string(text); }
inline std::string spelled(int64_t number) { return std::to_string(number); }

inline std::string spelled(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + spelled(size);
  return "[" + text + "]";
}

// Fills in {}, {0} and {name}.
inline std::string format(Text message, std::initializer_list<std::string> values, Names names) {
  std::string text;
  for (size_t next = 0, open; (open = message.find('{')) != Text::npos;) {
    const Text key = message.substr(open + 1, message.find('}', open) - open - 1);
    const size_t position = key.empty() ? next++ : size_t(key[0] - '0');
    text += message.substr(0, open);
    if (position < values.size()) text += values.begin()[position];
    for (const Name& name : names) text += name.key == key ? name.text : "";
    message.remove_prefix(open + key.size() + 2);
  }
  return text += message;
}

template <class... Values>
[[noreturn]] __attribute__((noinline, cold)) void fail(Text message, Values... values) {
  throw std::runtime_error(format(message, {spelled(values)...}, {}));
}

template <class... Values>
void require(bool condition, Text message, const Values&... values) {
  if (!condition) fail(message, values...);
}

}  // namespace fj::host
