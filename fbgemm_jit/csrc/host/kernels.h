// Finds the best build of a kernel among all libraries of the process, and runs it.
#pragma once

#include <stdlib.h>

#include <atomic>

#include "common/operator.h"
#include "cpu/team.h"
#include "host/contents.h"
#include "host/embedded.h"
#include "host/gpu.h"

namespace fj::host {

// Only grows, so any number of threads may read it while a library is being opened.
template <class T>
class GrowingList {
 public:
  template <class... Arguments>
  void add(Arguments... arguments) {
    Node* node = new Node{T{arguments...}, first_};
    while (!first_.compare_exchange_weak(node->next, node)) continue;
  }

  // Calls `visit` on each item, from the latest, until it gives true. Gives that item, or null.
  template <class Visit>
  T* find(const Visit& visit) const {
    Node* node = first_;
    while (node && !visit(node->item)) node = node->next;
    return node ? &node->item : nullptr;
  }

 private:
  struct Node {
    T item;
    Node* next;
  };
  std::atomic<Node*> first_{};
};

// Something that each device needs once. Threads that race both make it, and one of them stays.
template <class T>
class ForEachDevice {
 public:
  template <class Make>
  T* on(Device device, const Make& make) {
    require(device.index + 1 < kCount, "the library cannot serve {}", device);
    std::atomic<T*>& made = made_[device.index + 1];
    if (!made) made = make();
    return made;
  }

 private:
  static constexpr int64_t kCount = 1 + 32;
  std::atomic<T*> made_[kCount]{};
};

struct Build {
  Record record;
  std::atomic<int (*)(const void*, void*)> entry{};
  // Whether a GPU's runtime comes with scratch words, and how many.
  int64_t scratch_words = record["scratch_words"].integer();
};

inline GrowingList<Build> builds;

// Higher for a faster build, and 0 for one that the device cannot run.
inline int fitness(Text target, Device device) {
  if (gpu::serves(device) != (target.substr(0, 3) == "sm_")) return 0;
  if (gpu::serves(device)) {
    const int own = gpu::capability(device), sm = atoi(std::string(target.substr(3)).c_str());
    return sm / 10 == own / 10 && sm <= own ? sm : 0;
  }
  const char* pinned = getenv("FBGEMM_JIT_ISA");
  return pinned && *pinned && target != pinned ? 0 : rank_on_this_cpu(target);
}

class Kernel {
 public:
  explicit Kernel(Text name = {}) : name(name) {}

  const Build& on(Device device) {
    return *chosen_.on(device, [&] { return choose(device); });
  }

  Text name;

 private:
  Build* choose(Device device) const {
    Build* best = nullptr;
    std::string targets, cause;
    int highest = 0;
    builds.find([&](Build& build) {
      if (build.record["name"].bytes != name) return false;
      const Text target = build.record["target"].bytes;
      if (const int found = fitness(target, device); found > highest) {
        best = &build, highest = found;
      }
      return (targets += " ") += target, false;
    });
    require(!targets.empty(),
            "the library lacks the kernel {}, which its model did not call; give export_library "
            "the model that you serve, or example_inputs that make this call",
            name);
    require(best,
            "the library has the kernel {} for{}, and none of those runs on this {}; add its kind "
            "to the targets of export_library, and check FBGEMM_JIT_ISA if you set it",
            name, targets, device);
    if (best->entry) return best;
    const std::string label = spelled(best->record["target"].bytes) + " " + spelled(name);
    void* entry = open_embedded(label, best->record["code"].bytes, cause);
    require(entry, "the kernel {} does not open: {}", label, cause);
    return best->entry = reinterpret_cast<int (*)(const void*, void*)>(entry), best;
  }

  ForEachDevice<Build> chosen_;
};

inline cpu::Team thread_team() {
  return {ask<uint32_t>(torch_get_num_threads), torch_parallel_for, nullptr};
}

// Calls `launch` with the current stream, and waits, so that a bad request gets its own exception.
// Gives the status, and fills in the six words of the fault.
template <class Launch>
int64_t run_on_gpu(Device device, void* fault, const Launch& launch) {
  const gpu::MadeCurrent current(device);
  void* stream = gpu::current_stream(device);
  // A `Report` of csrc/cuda/launcher.h, and then whether a thread has taken it.
  const Tensor mailbox = gpu::host_visible(8);
  int64_t* report = static_cast<int64_t*>(memset(mailbox.data(), 0, mailbox.bytes()));
  cuda::Stream words{};
  words.handle = int64_t(stream), words.device = gpu::ordinal(device), words.sender = 1;
  words.mailbox = int64_t(report), words.report_is_taken = int64_t(report + 7);
  const int status = launch(words);
  gpu::wait(device, stream);
  if (status == kDeviceError) fail("a CUDA kernel did not start: {}", *static_cast<char**>(fault));
  if (!status) memcpy(fault, report + 1, sizeof(Problem));
  return status ? status : report[0] % 256;
}

// Working memory on a device. A small call on the CPU allocates none.
class Scratch {
 public:
  Scratch(int64_t count, Device device) {
    if (count > kFew || device != kCpu) owner_ = Tensor::empty({count}, kInt64, device);
    words = owner_ ? owner_.data<int64_t>() : few_;
  }
  Scratch(const Scratch&) = delete;

  // The host waits for it.
  int64_t read(int64_t i) const {
    if (!owner_ || owner_.device() == kCpu) return words[i];
    return *owner_.narrow(0, i, 1).to(kCpu).data<int64_t>();
  }

  int64_t* words;

 private:
  static constexpr int64_t kFew = 1024;
  Tensor owner_;
  int64_t few_[kFew];
};

struct Outcome {
  const Build& build;
  Problem problem;
};

// Runs a struct of csrc/ops with the kernel of this name.
template <class Operation>
Outcome attempt(Text name, Device device, const Operation& operation) {
  static Kernel kernel(name);
  const Build& build = kernel.on(device);
  Problem problem{};
  const auto call_with = [&](auto runtime) {
    const Request<decltype(runtime), Operation> request{runtime, operation};
    return build.entry.load()(&request, &problem);
  };
  int64_t status;
  if (gpu::serves(device)) {
    const Tensor scratch = Tensor::empty({build.scratch_words}, kInt64, device);
    status = run_on_gpu(device, &problem, [&](cuda::Stream stream) {
      return build.scratch_words ? call_with(std::pair{stream, scratch.data()}) : call_with(stream);
    });
  } else {
    status = call_with(thread_team());
  }
  return {build, status ? problem : Problem{}};
}

// Does as `run` of ops/launch.py. `names` fill in the operation's messages.
template <class Operation>
void run(Text name, Device device, const Operation& operation, Names names = {}) {
  const Outcome outcome = attempt(name, device, operation);
  const Problem& problem = outcome.problem;
  if (!problem.check) return;
  const auto value = [&](int i) { return spelled(problem.values[i]); };
  throw std::runtime_error(format(outcome.build.record["messages"].at(problem.check - 1).bytes,
                                  {value(0), value(1), value(2), value(3), value(4)}, names));
}

}  // namespace fj::host
