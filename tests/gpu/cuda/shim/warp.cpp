// Compiled without instrumentation, since the lanes share this state freely. The sanitizers' hooks
// are weak symbols, and so are null in a program that has no sanitizer.
#include "warp.h"

#include <ucontext.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <mutex>

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace shim {
namespace {

constexpr std::size_t kStackBytes = 1 << 16;
constexpr unsigned kSwitchOrdersNothing = 1;

enum class Call { kExit, kBarrier, kVote, kExchange };

struct Fiber {
  ucontext_t context;
  void* sanitizer_state;
};

struct Lane {
  Fiber fiber;
  Call call;
  std::uint64_t offered, published;
  alignas(16) char stack[kStackBytes];
};

Lane lanes[kLanes];
Fiber scheduler;
const std::function<void()>* current_thread;
unsigned current_block, current_lane, current_round;
// A lane can reach its next barrier before another has left the last, so two take turns.
char block_start, block_end, barriers[2];

[[noreturn]] void fail(const char* message) {
  std::fprintf(stderr, "block %u: %s\n", current_block, message);
  std::abort();
}

void release(char& event) {
  if (__tsan_release) __tsan_release(&event);
}

void acquire(char& event) {
  if (__tsan_acquire) __tsan_acquire(&event);
}

void switch_fiber(Fiber& from, Fiber& to) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer_state, kSwitchOrdersNothing);
  swapcontext(&from.context, &to.context);
}

void wait_for_all(Call call, std::uint64_t offered = 0, unsigned mask = ~0u) {
  if (mask != ~0u) fail("only calls by the whole warp are simulated");
  Lane& self = lanes[current_lane];
  self.call = call;
  self.offered = offered;
  switch_fiber(self.fiber, scheduler);
}

void live() {
  for (;;) {
    acquire(block_start);
    (*current_thread)();
    release(block_end);
    wait_for_all(Call::kExit);
  }
}

void create_fibers() {
  for (Lane& lane : lanes) {
    getcontext(&lane.fiber.context);
    lane.fiber.context.uc_stack = {lane.stack, 0, kStackBytes};
    makecontext(&lane.fiber.context, live, 0);
    if (__tsan_create_fiber) lane.fiber.sanitizer_state = __tsan_create_fiber(0);
  }
}

// Runs each lane up to its next call, and returns that call.
Call run_round() {
  for (current_lane = 0; current_lane < kLanes; ++current_lane) {
    switch_fiber(scheduler, lanes[current_lane].fiber);
  }
  for (Lane& lane : lanes) {
    if (lane.call != lanes[0].call) fail("the lanes of a warp wait in different calls");
    lane.published = lane.offered;
  }
  ++current_round;
  return lanes[0].call;
}

}  // namespace

void run(unsigned blocks, const std::function<void()>& thread) {
  static std::mutex device;
  const std::lock_guard lock(device);
  if (current_thread == nullptr) create_fibers();
  if (__tsan_get_current_fiber) scheduler.sanitizer_state = __tsan_get_current_fiber();
  current_thread = &thread;
  for (current_block = 0; current_block < blocks; ++current_block) {
    release(block_start);
    while (run_round() != Call::kExit) continue;
    acquire(block_end);
  }
}

unsigned block() { return current_block; }
unsigned lane() { return current_lane; }

void barrier() {
  char& event = barriers[current_round % 2];
  release(event);
  wait_for_all(Call::kBarrier);
  acquire(event);
}

bool vote(unsigned mask, bool holds) {
  wait_for_all(Call::kVote, holds, mask);
  for (const Lane& lane : lanes) holds |= lane.published != 0;
  return holds;
}

std::uint64_t exchange(unsigned mask, std::uint64_t value, int source) {
  wait_for_all(Call::kExchange, value, mask);
  return lanes[source].published;
}

}  // namespace shim
