#pragma once

#include <functional>

namespace gradcoord::emulation {

[[noreturn]] void Fault(const char* problem);

// Runs `thread` for each thread of each block, as coroutines of the caller. One call at a time.
void RunGrid(const std::function<void()>& thread, unsigned blocks, unsigned block_threads);

}  // namespace gradcoord::emulation
