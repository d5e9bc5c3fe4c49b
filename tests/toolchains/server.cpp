// Runs kernels under qemu-user, on the memory of the Python process that started it.
// A page is copied to the same address when a kernel first touches it, and what has changed is
// copied back after the call. Pointers thus keep their meaning, however deep they lie.
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {

constexpr size_t kPageBytes = 4096, kPageWords = kPageBytes / 8, kMaxPages = 1 << 18;

struct Page {
  uint64_t* words;
  uint64_t before[kPageWords];
};

struct Request {
  const void* arguments;
  void* fault;
  char library[1024];
};

int client_memory;
Page* pages;
volatile size_t page_count;

[[noreturn]] void fail(const char* what, const void* address) {
  fprintf(stderr, "%s at %p\n", what, address);
  _exit(1);
}

void borrow_page(int, siginfo_t* fault, void*) {
  if (page_count == kMaxPages) fail("too much memory for one call", fault->si_addr);
  Page& page = pages[page_count];
  page.words = reinterpret_cast<uint64_t*>(uintptr_t(fault->si_addr) & -kPageBytes);
  if (pread(client_memory, page.before, kPageBytes, off_t(page.words)) != kPageBytes ||
      mmap(page.words, kPageBytes, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) != page.words) {
    fail("segmentation fault", fault->si_addr);
  }
  memcpy(page.words, page.before, kPageBytes);
  page_count = page_count + 1;
}

// Only the words that changed: Python may have written to others since.
void return_page(const Page& page) {
  for (size_t begin = 0, end; begin < kPageWords; begin = end + 1) {
    for (end = begin; end < kPageWords && page.words[end] != page.before[end];) ++end;
    const ssize_t bytes = 8 * (end - begin);
    const uint64_t* run = page.words + begin;
    if (bytes && pwrite(client_memory, run, bytes, off_t(run)) != bytes) fail("bad write", run);
  }
  munmap(page.words, kPageBytes);
}

// In the place of torch's. Work is divided as for several threads, and done by one.
int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*task)(int64_t, int64_t, void*),
                     void* job) {
  for (int64_t i = begin; i < end; ++i) task(i, i + 1, job);
  return 0;
}

void reply(int64_t word) {
  fwrite(&word, sizeof word, 1, stdout);
  fflush(stdout);
}

}  // namespace

int main(int, char** arguments) {
  client_memory = atoi(arguments[1]);
  pages = static_cast<Page*>(malloc(kMaxPages * sizeof(Page)));
  struct sigaction action = {};
  action.sa_sigaction = borrow_page;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);

  reply(int64_t(&parallel_for));
  for (Request request; fread(&request, sizeof request, 1, stdin);) {
    void* library = dlopen(request.library, RTLD_NOW);
    if (!library) fail(dlerror(), nullptr);
    const auto run = reinterpret_cast<int (*)(const void*, void*)>(dlsym(library, "fj_run"));
    const int status = run(request.arguments, request.fault);
    for (size_t i = 0; i < page_count; ++i) return_page(pages[i]);
    page_count = 0;
    reply(status);
  }
}
