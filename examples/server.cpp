// Serves a model on several threads, with libtorch and no Python:
//
//   server LIBRARY MODEL THREADS
//
// LIBRARY is from fbgemm_jit.export_library. MODEL is TorchScript, or an AOTInductor package if
// its name ends with .pt2. Each line of the input is a request, with the model's arguments as in
//
//   int64 3: 7 9 4; float32 2 1: 0.5 1.5
//
// Each line of the output has the number of a request, and then its scores or an error.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <mutex>
#include <sstream>
#include <thread>

using Tensors = std::vector<at::Tensor>;
using Model = std::function<at::Tensor(const Tensors&)>;

void open_library(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  const auto error =
      reinterpret_cast<const char* (*)()>(dlsym(library, "fbgemm_jit_library_error"));
  if (!error || error()) throw std::runtime_error(error ? error() : dlerror());
}

// As in "int64 any; float32 any 13": the dtypes, and the sizes after the first.
std::string describe(const Tensors& inputs) {
  std::ostringstream text;
  for (const at::Tensor& each : inputs) {
    text << (&each == &inputs[0] ? "" : "; ") << c10::getDtypeNames(each.scalar_type()).first;
    for (int64_t d = 0; d < each.dim(); ++d)
      text << ' ' << (d ? std::to_string(each.size(d)) : "any");
  }
  return text.str();
}

Model load_model(const std::string& path, int threads) {
  if (path.ends_with(".pt2")) {
    using Package = torch::inductor::AOTIModelPackageLoader;
    auto package = std::make_shared<Package>(path, "model", false, threads);
    // A package checks nothing, and would read out of bounds.
    const std::string wanted = package->get_metadata()["inputs"];
    if (wanted.empty())
      throw std::runtime_error("save the package as deploy.py's save_package does");
    return [=](const Tensors& inputs) {
      if (describe(inputs) != wanted) throw std::runtime_error("this model takes " + wanted);
      return package->run(inputs).at(0);
    };
  }
  auto script = std::make_shared<torch::jit::Module>(torch::jit::load(path));
  return [=](const Tensors& inputs) {
    return script->forward({inputs.begin(), inputs.end()}).toTensor();
  };
}

template <class Number>
std::vector<Number> read_numbers(std::istream&& text) {
  std::vector<Number> numbers;
  for (Number number; text >> number;) numbers.push_back(number);
  if (!text.eof()) throw std::runtime_error("the request has something that is not a number");
  return numbers;
}

Tensors read_request(std::istream&& line) {
  Tensors inputs;
  for (std::string dtype, sizes, values; line >> dtype;) {
    std::getline(line, sizes, ':'), std::getline(line, values, ';');
    using Text = std::istringstream;
    const at::Tensor flat = dtype == "float32" ? at::tensor(read_numbers<float>(Text(values)))
                            : dtype == "int32" ? at::tensor(read_numbers<int32_t>(Text(values)))
                                               : at::tensor(read_numbers<int64_t>(Text(values)));
    inputs.push_back(flat.view(read_numbers<int64_t>(Text(sizes))));
  }
  return inputs;
}

std::string answer(const Model& model, const std::string& request) {
  std::ostringstream reply;
  try {
    const c10::InferenceMode inference;
    const at::Tensor output = model(read_request(std::istringstream(request)));
    const at::Tensor scores = output.to(at::kFloat).contiguous();
    reply.precision(9);
    for (int64_t i = 0; i < scores.numel(); ++i) reply << ' ' << scores.data_ptr<float>()[i];
  } catch (const std::exception& error) {
    reply << " error: ";
    for (const char* c = error.what(); *c; ++c) reply << (*c == '\n' ? ' ' : *c);
  }
  return reply.str();
}

int main(int count, char** arguments) try {
  if (count != 4) throw std::runtime_error("usage: server LIBRARY MODEL THREADS");
  open_library(arguments[1]);
  std::vector<std::thread> threads(std::max(std::stoi(arguments[3]), 1));
  const Model model = load_model(arguments[2], threads.size());
  std::mutex reading, writing;
  int64_t requests = 0;
  const auto serve = [&] {
    for (std::string request;;) {
      std::unique_lock turn(reading);
      if (!std::getline(std::cin, request)) return;
      const int64_t number = requests++;
      turn.unlock();
      const std::string reply = answer(model, request);
      const std::lock_guard lock(writing);
      std::cout << number << reply << std::endl;
    }
  };
  for (std::thread& thread : threads) thread = std::thread(serve);
  for (std::thread& thread : threads) thread.join();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
