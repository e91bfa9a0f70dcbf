// Checks each load and store of a launch against CUDA's rules.
//
// Two accesses to a byte race if one of them writes, they are not both atomic, and nothing orders them: they come from
// different blocks, or from different threads with no barrier between them. Only a barrier of the whole block counts.
// The verdict therefore does not depend on the order in which threads happen to run.
//
// An access must also be aligned to its size, and lie in the block's shared memory or in an allocation that one of the
// launch's arguments points into. What a launch loads through the read-only cache, it may not write at all.
#include <stdlib.h>

#include "checker.h"
#include "kernel.h"

enum { MAX_RANGES = 64 };

// A summary of the accesses of one kind to one byte. Blocks run one after another, so the last access and two flags
// tell whether any earlier one is unordered with a new one.
typedef struct {
  const char* site;  // Null until there is an access.
  u32 block;
  u32 epoch;
  u16 thread;
  u8 from_several_threads;  // In that block and epoch.
  u8 from_several_blocks;
} History;

// Memory that the launch may use. A history is allocated for each kind of access when it first occurs.
typedef struct {
  u64 start;
  u64 end;
  History* histories[N_ACCESS_KINDS];
} Range;

static Range ranges[1 + MAX_RANGES];  // Shared memory is the first.
static u32 n_ranges;

static const char* const ACCESS_NAMES[] = {"load", "read-only load", "store", "atomic load", "atomic update"};

static int writes(Access kind) { return kind == STORE || kind == ATOMIC_STORE; }

static int is_atomic(Access kind) { return kind == ATOMIC_LOAD || kind == ATOMIC_STORE; }

static int conflict(Access first, Access second) {
  return (writes(first) || writes(second)) && !(is_atomic(first) && is_atomic(second));
}

void begin_checking(void) {
  if (launch.n_ranges > MAX_RANGES) abort();
  ranges[0] = (Range){(u64)shared_memory, (u64)shared_memory + shared_bytes};
  for (u32 index = 0; index < launch.n_ranges; ++index)
    ranges[1 + index] = (Range){launch.ranges[2 * index], launch.ranges[2 * index + 1]};
  n_ranges = 1 + launch.n_ranges;
}

void end_checking(void) {
  for (u32 index = 0; index < n_ranges; ++index)
    for (Access kind = 0; kind < N_ACCESS_KINDS; ++kind) free(ranges[index].histories[kind]);
}

static Range* find_range(u64 address, u32 n_bytes) {
  for (u32 index = 0; index < n_ranges; ++index)
    if (address >= ranges[index].start && address + n_bytes <= ranges[index].end) return &ranges[index];
  return NULL;
}

static int is_other_thread_of_epoch(const History* history) {
  const int is_same_epoch = history->block == position.block && history->epoch == position.epoch;
  return is_same_epoch && (history->thread != position.thread || history->from_several_threads);
}

static int is_other_block(const History* history) {
  return history->block != position.block || history->from_several_blocks;
}

static void check_against(const History* history, Access earlier, Access kind, int is_shared, const char* site) {
  if (!history->site) return;
  const char* reason = NULL;
  if (is_other_thread_of_epoch(history)) {
    reason = "by another thread, with no barrier between them";
  } else if (!is_shared && is_other_block(history)) {  // Each block has shared memory of its own.
    reason = "by another block";
  } else if (earlier == READ_ONLY_LOAD || kind == READ_ONLY_LOAD) {
    reason = "in the same launch";
  }
  if (!reason) return;
  fail("the %s at %s races with the %s at %s %s", ACCESS_NAMES[kind], site, ACCESS_NAMES[earlier], history->site,
       reason);
}

static void remember(History* history, const char* site) {
  if (history->site) {
    history->from_several_threads = is_other_thread_of_epoch(history);
    history->from_several_blocks = is_other_block(history);
  }
  history->site = site;
  history->block = position.block;
  history->epoch = position.epoch;
  history->thread = position.thread;
}

void check_access(u64 address, u32 n_bytes, Access kind, const char* site) {
  if (address % n_bytes) fail("the %s of %u bytes at %s is misaligned", ACCESS_NAMES[kind], n_bytes, site);
  if (is_on_a_stack(address)) return;
  Range* range = find_range(address, n_bytes);
  if (!range) fail("the %s at %s is out of bounds", ACCESS_NAMES[kind], site);
  const int is_shared = range == &ranges[0];
  const u64 first = address - range->start;

  for (Access earlier = 0; earlier < N_ACCESS_KINDS; ++earlier) {
    if (!range->histories[earlier] || !conflict(earlier, kind)) continue;
    for (u64 byte = first; byte < first + n_bytes; ++byte)
      check_against(&range->histories[earlier][byte], earlier, kind, is_shared, site);
  }
  if (!range->histories[kind]) range->histories[kind] = calloc(range->end - range->start, sizeof(History));
  for (u64 byte = first; byte < first + n_bytes; ++byte) remember(&range->histories[kind][byte], site);
}
