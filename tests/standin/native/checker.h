// What the scheduler tells the checker.
#pragma once

#include "kernel.h"

// Who is running.
typedef struct {
  u32 block;   // The block's number in the launch, counted from 1.
  u32 epoch;   // It rises whenever the block passes a barrier.
  u32 thread;  // The thread's number in its block.
} Position;

extern Position position;

int is_on_a_stack(u64 address);
void begin_checking(void);
void end_checking(void);
