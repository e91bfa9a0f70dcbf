// Runs a kernel's threads on one core, a block at a time.
//
// Each thread of a block is a fiber that runs until it must wait. Blocks and threads go in a shuffled order, and shared
// memory starts as garbage, so a kernel that leans on either tends to give a wrong result.
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checker.h"
#include "fibers.h"
#include "kernel.h"

enum {
  WARP = 32,
  MAX_THREADS = 1024,
  MAX_SHARED_BYTES = 256 * 1024,
  GARBAGE = 0xA5,
  // The odd part keeps the tops of the stacks from competing for one set of the cache.
  STACK_BYTES = 256 * 1024 + 320,
};

typedef struct {
  u32 waiting;  // A bit for each lane that has come to a shuffle.
  u32 offered[WARP];
  u32 exchanged[WARP];  // What was offered at the last shuffle that all lanes came to.
} Warp;

typedef struct {
  u32 n_waiting;
  u32 waiting[MAX_THREADS];
  u32 n_votes;
  u32 last_votes;  // The count at the last barrier that opened.
  const char* site;
} Barrier;

Launch launch;
Position position;
u32 block_index[3];
u32 shared_bytes;
_Alignas(256) u8 shared_memory[MAX_SHARED_BYTES];

static Kernel kernel;
static u32 n_threads;
static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / WARP];
static Barrier barrier;

static _Alignas(64) u8 stacks[MAX_THREADS][STACK_BYTES];
static Fiber fibers[MAX_THREADS];
static Fiber scheduler;
static u32 n_fibers;
static u32 runnable[MAX_THREADS];
static u32 n_runnable;
static u32 n_finished;

static jmp_buf on_fault;
static char fault[512];

// Ends the launch with a message.
void fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(fault, sizeof fault, format, values);
  va_end(values);
  _longjmp(on_fault, 1);
}

int is_on_a_stack(u64 address) { return address - (u64)stacks < sizeof stacks; }

static void shuffle_order(u32* items, u32 n_items) {
  static u64 random_state = 1;
  for (u32 n_left = n_items; n_left > 1; --n_left) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    const u32 picked = (random_state >> 32) * n_left >> 32;
    const u32 last = items[n_left - 1];
    items[n_left - 1] = items[picked];
    items[picked] = last;
  }
}

// Threads

// Goes on with the next thread that can run, or with the scheduler if there is none.
static void switch_from(Fiber* current) {
  Fiber* next = &scheduler;
  if (n_runnable) {
    position.thread = runnable[--n_runnable];
    next = &fibers[position.thread];
  }
  switch_fibers(current, next);
}

static void pause_thread(void) { switch_from(&fibers[position.thread]); }

// A fiber lives on from block to block, and from launch to launch.
static void run_fiber(void) {
  for (;;) {
    kernel(&threads[position.thread], launch.parameters);
    ++n_finished;
    pause_thread();
  }
}

// Waiting

// Returns the number of threads whose vote is not zero.
u32 wait_for_block(u32 vote, const char* site) {
  barrier.waiting[barrier.n_waiting++] = position.thread;
  barrier.n_votes += vote != 0;
  barrier.site = site;
  pause_thread();
  return barrier.last_votes;
}

static void open_barrier(void) {
  // The hardware does not wait for threads that have ended, and CuPy's kernels rely on that. CUDA C++ forbids it.
  if (n_finished && launch.is_checked) fail("not all threads reach the barrier at %s", barrier.site);
  memcpy(runnable, barrier.waiting, barrier.n_waiting * sizeof(u32));
  n_runnable = barrier.n_waiting;
  barrier.last_votes = barrier.n_votes;
  barrier.n_waiting = 0;
  barrier.n_votes = 0;
  ++position.epoch;
}

// Waits until all lanes of `mask` have offered a value, and returns the values by lane.
static const u32* exchange(u32 value, u32 mask) {
  const u32 first_thread = position.thread / WARP * WARP;
  const u32 own_lane = position.thread % WARP;
  Warp* warp = &warps[position.thread / WARP];
  warp->offered[own_lane] = value;
  warp->waiting |= 1u << own_lane;
  if ((warp->waiting & mask) == mask) {
    warp->waiting &= ~mask;
    for (u32 lane = 0; lane < WARP; ++lane) {
      if (!(mask >> lane & 1)) continue;
      warp->exchanged[lane] = warp->offered[lane];
      runnable[n_runnable++] = first_thread + lane;
    }
  }
  pause_thread();
  return warp->exchanged;
}

void wait_for_warp(u32 mask) { exchange(0, mask); }

// `bounds` packs a mask of the lane bits that number a segment of the warp, above the segment's limiting lane.
Shuffled shuffle(ShuffleMode mode, u32 value, u32 lane_operand, u32 bounds, u32 mask) {
  const int lane = position.thread % WARP;
  const int operand = lane_operand % WARP;
  const int segment_bits = (bounds >> 8) % WARP;
  const int segment_start = lane & segment_bits;
  const int limit = segment_start | (bounds % WARP & ~segment_bits);
  int source = segment_start | (operand & ~segment_bits);
  if (mode == SHUFFLE_UP) source = lane - operand;
  if (mode == SHUFFLE_DOWN) source = lane + operand;
  if (mode == SHUFFLE_BFLY) source = lane ^ operand;
  const int is_in_range = mode == SHUFFLE_UP ? source >= limit : source <= limit;
  const u32* values = exchange(value, mask);
  return (Shuffled){values[is_in_range ? source : lane], is_in_range};
}

// Blocks and grids

static void run_block_in_fibers(void) {
  for (; n_fibers < n_threads; ++n_fibers) fibers[n_fibers] = create_fiber(stacks[n_fibers] + STACK_BYTES, run_fiber);
  for (n_runnable = 0; n_runnable < n_threads; ++n_runnable) runnable[n_runnable] = n_runnable;
  n_finished = 0;
  for (;;) {
    shuffle_order(runnable, n_runnable);
    switch_from(&scheduler);
    if (n_finished == n_threads) return;
    if (n_finished + barrier.n_waiting < n_threads) fail("some lanes of a warp never reach a shuffle");
    open_barrier();
  }
}

static void split_number(u32 number, const u32* lengths, u32* index) {
  index[0] = number % lengths[0];
  index[1] = number / lengths[0] % lengths[1];
  index[2] = number / lengths[0] / lengths[1];
}

static void run_block(u32 number) {
  split_number(number, launch.grid, block_index);
  position.block = 1 + number;
  memset(shared_memory, GARBAGE, shared_bytes);
  // The checker knows a thread's private memory by its being on a fiber's stack.
  if (launch.threads_wait || launch.is_checked) {
    run_block_in_fibers();
    return;
  }
  for (u32 thread = n_threads; thread-- > 0;) kernel(&threads[thread], launch.parameters);
}

// A fault leaves the fibers in the middle of the kernel.
static void forget_threads(void) {
  n_fibers = 0;
  n_runnable = 0;
  memset(&barrier, 0, sizeof barrier);
  memset(warps, 0, sizeof warps);
}

// Returns null, or what went wrong.
const char* run_grid(Kernel given_kernel, const Launch* given_launch) {
  kernel = given_kernel;
  launch = *given_launch;
  shared_bytes = launch.static_shared_bytes;
  if (launch.dynamic_shared_bytes) shared_bytes = dynamic_shared_start() + launch.dynamic_shared_bytes;
  n_threads = launch.block[0] * launch.block[1] * launch.block[2];
  for (u32 thread = 0; thread < n_threads; ++thread) {
    split_number(thread, launch.block, threads[thread].index);
    threads[thread].lane = thread % WARP;
  }
  const u32 n_blocks = launch.grid[0] * launch.grid[1] * launch.grid[2];
  u32* const order = malloc(n_blocks * sizeof(u32));
  for (u32 block = 0; block < n_blocks; ++block) order[block] = block;
  shuffle_order(order, n_blocks);

  fault[0] = 0;
  if (launch.is_checked) begin_checking();
  if (_setjmp(on_fault)) {
    forget_threads();
  } else {
    for (u32 block = 0; block < n_blocks; ++block) run_block(order[block]);
  }
  if (launch.is_checked) end_checking();
  free(order);
  return fault[0] ? fault : NULL;
}
