#pragma once

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <functional>
#include <sstream>
#include <string>

namespace gradcoord::kernels::cpu {

// The OpenMP threads of a process that has loaded PyTorch. They spin for some milliseconds after
// each of its operations, so threads of our own would have to share their cores with them.
class TorchTeam {
 public:
  TorchTeam() {
    void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (torch != nullptr && !IsForked()) {
      size_ = reinterpret_cast<decltype(size_)>(dlsym(torch, "omp_get_max_threads"));
      number_ = reinterpret_cast<decltype(number_)>(dlsym(torch, "omp_get_thread_num"));
      run_ = reinterpret_cast<decltype(run_)>(dlsym(torch, "GOMP_parallel"));
    }
    dlerror();
  }

  // Zero where there is none to use: any thread but the main one would start a team of its own.
  int size() const {
    return size_ && number_ && run_ && syscall(SYS_gettid) == kLoadedBy ? size_() : 0;
  }

  // Calls work(lane) on the whole team, since OpenMP ends the threads that it leaves out. They are
  // spread evenly over so many lanes, in their order.
  void Run(int lanes, const std::function<void(int)>& work) const {
    const auto each = [&, team = size_()] { work(number_() * lanes / team); };
    run_([](const void* call) { (*static_cast<decltype(&each)>(call))(); }, &each, 0, 0);
  }

 private:
  // After a fork, OpenMP waits for ever for the parent's threads. kLoadedBy shows a fork that came
  // after this code was loaded, and the kernel's PF_FORKNOEXEC one that came before.
  static bool IsForked() {
    constexpr unsigned kForkedWithoutExec = 0x40;
    std::ifstream file("/proc/self/stat");
    std::string line;
    std::getline(file, line);
    // pid (name) state parent group session terminal foreground flags
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    std::string skipped;
    for (int i = 0; i < 6; ++i) fields >> skipped;
    unsigned flags = 0;
    return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
  }

  static inline const pid_t kLoadedBy = getpid();

  int (*size_)() = nullptr;
  int (*number_)() = nullptr;
  void (*run_)(void (*)(const void*), const void*, unsigned threads, unsigned flags) = nullptr;
};

}  // namespace gradcoord::kernels::cpu
