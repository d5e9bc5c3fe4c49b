// Times operators and TorchScript modules from C++, for benchmarks/library.py:
//
//   library RACES THREADS ROUNDS BURST_SECONDS LIBRARY...
//
// RACES is a pickled list of lists of sides: a name, an operator or a module's path, and its calls.
// Each race is run on one thread, and then on THREADS.
// Each line of the output has a side's name, a kind of figure, and those figures.
#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <thread>

using c10::IValue;
using Stack = std::vector<IValue>;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Side {
  std::string name;
  std::function<void(Stack&)> function;
  std::vector<Stack> calls;
  size_t next = 0;

  Stack call(size_t number) const {
    Stack stack = calls[number % calls.size()];
    for (IValue& argument : stack) {  // torch's stable ABI takes the tensors out of a list
      if (argument.isTensorList()) argument = argument.toList().copy();
    }
    return function(stack), stack;
  }

  double seconds_per_call(int64_t count) {
    const double start = now();
    for (int64_t i = 0; i < count; ++i) call(next++);
    return (now() - start) / count;
  }
};

Side read_side(const c10::ivalue::TupleElements& fields) {
  Side side{fields[0].toStringRef()};
  for (const IValue& call : fields[2].toListRef()) side.calls.push_back(call.toListRef().vec());
  const std::string target = fields[1].toStringRef();
  if (target.ends_with(".pt")) {
    static std::map<std::string, torch::jit::Module> loaded;
    if (!loaded.count(target)) loaded.emplace(target, torch::jit::load(target));
    side.function = [method = loaded.at(target).get_method("forward")](Stack& stack) {
      stack = {method(std::move(stack))};
    };
    return side;
  }
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(target.c_str(), "");
  side.function = [op](Stack& stack) { op.callBoxed(stack); };
  // A pickled list has lost the type of its items.
  for (Stack& call : side.calls) {
    for (size_t i = 0; i < call.size(); ++i) {
      if (!call[i].isList()) continue;
      c10::TypePtr type = op.schema().arguments()[i].type();
      while (type->containedTypeSize()) type = type->containedType(0);
      call[i].toList().unsafeSetElementType(type);
    }
  }
  return side;
}

// The sum of the magnitudes of its tensors, with which Python checks that the sides agree.
double checksum(const IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    return value.toTensor().to(at::kDouble).abs().sum().item<double>();
  }
  double sum = 0;
  for (const IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef<IValue>()) {
    sum += checksum(item);
  }
  return sum;
}

// Each thread makes one request after another, and notes how long each took.
std::vector<double> latencies(const Side& side, int threads, int64_t count) {
  std::vector<double> seconds(threads * count);
  std::vector<std::jthread> running;
  for (int thread = 0; thread < threads; ++thread) {
    running.emplace_back([&, thread] {
      const c10::InferenceMode inference;
      at::init_num_threads();
      side.call(thread);
      for (int64_t i = thread * count; i < (thread + 1) * count; ++i) {
        const double start = now();
        side.call(i);
        seconds[i] = now() - start;
      }
    });
  }
  running.clear();
  return seconds;
}

// A module's latencies are those of requests that each have one thread.
void race(std::vector<Side> sides, int threads, int rounds, double burst) {
  std::vector<int64_t> counts;
  for (Side& side : sides) {
    double sum = 0;
    for (const IValue& result : side.call(0)) sum += checksum(result);
    std::cout << side.name << "\tchecksum\t" << sum << '\n';
    side.seconds_per_call(4);  // TorchScript optimizes a method in its first calls
    counts.push_back(1 + burst / side.seconds_per_call(4));
  }
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < sides.size(); ++i) {
      Side& side = sides[i];
      std::cout << side.name << '\t' << threads << '\t' << side.seconds_per_call(counts[i]) << '\n';
      if (threads > 1 || !side.name.ends_with("module")) continue;
      std::cout << side.name << "\tlatency";
      for (const double each : latencies(side, 2, counts[i] + 5)) std::cout << '\t' << each;
      std::cout << '\n';
    }
  }
}

int main(int count, char** arguments) {
  for (int i = 5; i < count; ++i) TORCH_CHECK(dlopen(arguments[i], RTLD_NOW), dlerror());
  const c10::InferenceMode inference;
  std::ifstream file(arguments[1], std::ios::binary);
  const IValue races = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  std::cout.precision(12);
  for (const int threads : std::set{1, std::stoi(arguments[2])}) {
    at::set_num_threads(threads);
    for (const IValue& each : races.toListRef()) {
      std::vector<Side> sides;
      for (const IValue& side : each.toListRef()) {
        sides.push_back(read_side(side.toTupleRef().elements()));
      }
      race(sides, threads, std::stoi(arguments[3]), std::stod(arguments[4]));
    }
  }
}
