// A warp on the host. Each lane is a fiber, which runs until it needs the others.
//
// The process ends with a message if the lanes do not all make the same call. To the thread
// sanitizer they are threads that only `barrier` orders, for on a GPU a shuffle orders no memory.
#pragma once

#include <cstdint>
#include <functional>

namespace shim {

constexpr int kLanes = 32;

// Runs `thread` on each lane of each block.
void run(unsigned blocks, const std::function<void()>& thread);

unsigned block();
unsigned lane();

void barrier();
bool vote(unsigned mask, bool holds);
std::uint64_t exchange(unsigned mask, std::uint64_t value, int source);

}  // namespace shim
