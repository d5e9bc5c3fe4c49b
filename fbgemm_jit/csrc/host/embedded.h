// Opens a shared library that lies in memory.
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>

namespace fj::host {

// Gives its `fj_run`, or null and the cause. Profilers show it under `name`.
inline void* open_embedded(const std::string& name, std::string_view code, std::string& cause) {
  const int file = memfd_create(("fbgemm_jit " + name).substr(0, 200).c_str(), MFD_CLOEXEC);
  for (ssize_t count = 0; file >= 0 && !code.empty(); code.remove_prefix(count > 0 ? count : 0)) {
    if ((count = write(file, code.data(), code.size())) < 0 && errno != EINTR) break;
  }
  void* entry = nullptr;
  if (code.empty()) {
    // The loader knows a library by its path, and an earlier one may have had this descriptor.
    std::string path = "/proc/self/fd/" + std::to_string(file);
    while (dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) path.insert(5, "/");
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library || !(entry = dlsym(library, "fj_run"))) cause = dlerror();
  } else {
    cause = std::string("memfd_create or write: ") + strerror(errno);
  }
  if (file >= 0) close(file);
  return entry;
}

}  // namespace fj::host
