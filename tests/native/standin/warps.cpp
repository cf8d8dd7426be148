// A warp's lanes are coroutines. Each runs in turn, until it ends, shuffles or votes.
#include <sys/mman.h>
#include <ucontext.h>

#include <array>

#include "machine.h"

// The sanitizers do not know the lanes' stacks, so they must not see the jumps between them.
#define UNSEEN __attribute__((noipa, no_sanitize("address", "thread", "undefined")))

namespace {

constexpr unsigned kLanes = 32;
constexpr size_t kStackBytes = 4 << 20;  // translated PTX keeps all its registers there

using Context = void* [5];

struct {
  Context scheduler, lanes[kLanes];
  const Operation* thread;
  std::array<unsigned, kLanes> offered, exchanged;
  unsigned waiting;
} warp;

UNSEEN void jump(Context to) { __builtin_longjmp(to, 1); }

// Not swapcontext, which makes a system call each time.
UNSEEN void switch_context(Context from, Context to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

UNSEEN void serve(unsigned lane) {
  for (;;) {
    switch_context(warp.lanes[lane], warp.scheduler);
    (*warp.thread)();
  }
}

UNSEEN void start(unsigned lane) {
  ucontext_t context;
  getcontext(&context);
  void* stack =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (stack == MAP_FAILED) die("no memory for a lane's stack");
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, reinterpret_cast<void (*)()>(serve), 1, lane);
  if (__builtin_setjmp(warp.scheduler) == 0) setcontext(&context);
}

}  // namespace

const unsigned* standin_exchange(unsigned mask, unsigned word) {
  if (mask != 0xffffffffu) die("an exchange within part of a warp");
  const unsigned lane = threadIdx.x % kLanes;
  warp.offered[lane] = word;
  ++warp.waiting;
  switch_context(warp.lanes[lane], warp.scheduler);
  return warp.exchanged.data();
}

void run_block(const Operation& thread) {
  for (static unsigned started = 0; started < kLanes; ++started) start(started);
  warp.thread = &thread;
  for (unsigned first = 0; first < blockDim.x; first += kLanes) {
    do {
      warp.waiting = 0;
      for (unsigned lane = 0; lane < kLanes && first + lane < blockDim.x; ++lane) {
        threadIdx.x = first + lane;
        switch_context(warp.scheduler, warp.lanes[lane]);
      }
      if (warp.waiting % kLanes != 0) die("only some lanes of a warp reached a shuffle or a vote");
      warp.exchanged = warp.offered;
    } while (warp.waiting != 0);
  }
}
