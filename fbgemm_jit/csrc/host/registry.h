// Adds a library's kernels and tables to those of the process, and its operators to torch.
#pragma once

#include <set>

#include "host/drop_in.h"
#include "host/merge.h"
#include "host/segments.h"
#include "host/sums.h"

namespace fj::host {

struct Served {
  Text name;
  void (*function)(StableIValue*, uint64_t, uint64_t);
};

// An operator that the library does not serve is only defined. TorchScript needs that much of those
// in methods that are never called, and torch names one that is.
inline void define(const std::string& space, Record schemas, std::initializer_list<Served> served) {
  static auto& defined = *new std::set<std::string>;
  const auto library_for = [&](const char* key) {
    return ask<TorchLibraryHandle>(aoti_torch_library_init_impl, space.c_str(), key, __FILE__, 0u);
  };
  const auto library =
      ask<TorchLibraryHandle>(aoti_torch_library_init_fragment, space.c_str(), __FILE__, 0u);
  const TorchLibraryHandle devices[] = {library_for("CPU"), library_for("CUDA")};
  for (const Record record : schemas) {
    const std::string schema(record.bytes), name = schema.substr(0, schema.find('('));
    if (defined.count(space + "::" + name)) continue;
    if (aoti_torch_library_def(library, schema.c_str())) {
      // The first is one that the Python package, or FBGEMM's own library, is sure to have.
      if (record.bytes.data() != schemas.at(0).bytes.data()) continue;
      require(space == "fbgemm",
              "fbgemm_jit is imported in this process, so the package serves the model in the "
              "library's place; for FBGEMM's operators, call fbgemm_jit.install()");
      return;
    }
    defined.insert(space + "::" + name);
    for (const Served& each : served) {
      for (const TorchLibraryHandle device : devices) {
        if (each.name != name) continue;
        succeed(torch_library_impl(device, name.c_str(), each.function, TORCH_ABI_VERSION));
      }
    }
  }
}

// The system opens one library at a time, so no two of these calls overlap.
inline void add_library(Record contents, Text release, std::initializer_list<Served> served) {
  require(contents["release"].bytes == release,
          "the process has already opened a library from another release of fbgemm_jit; export "
          "both with the same one");
  define("fbgemm_jit", contents["schemas"]["fbgemm_jit"], served);
  define("fbgemm", contents["schemas"]["fbgemm"], served);
  for (const Record build : contents["builds"]) builds.add(build);
  for (const Record tables : contents["tables"]) all_tables.add(tables);
}

}  // namespace fj::host
