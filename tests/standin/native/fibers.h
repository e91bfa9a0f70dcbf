// Fibers: stacks that take turns on one core.
//
// Switching between them is most of the stand-in's work. These few instructions are several times as fast as the C
// library's jumps, because they keep calls and returns paired, and so the processor predicts the returns.
#pragma once

#ifndef __x86_64__
#error "The stand-in driver's fibers are written for x86-64."
#endif

// A paused fiber's stack holds the registers that a call must preserve, and above them the address to go on from.
enum { N_SAVED_REGISTERS = 6 };

typedef struct {
  void** stack_pointer;
} Fiber;

// Pauses the running code as `current`, and goes on with `next`, which may be the same.
__attribute__((visibility("hidden"))) void switch_fibers(Fiber* current, const Fiber* next);
asm(".text\n"
    "switch_fibers:\n"
    "  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi)\n"
    "  mov (%rsi), %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
    "  ret\n");

// A paused fiber that begins with `body`, which must never return. The stack's end must be aligned to 16 bytes.
static inline Fiber create_fiber(void* stack_end, void (*body)(void)) {
  // The spare word is where a call would have put its return address, so that `body` finds the stack aligned as usual.
  void** entry = (void**)stack_end - 2;
  *entry = body;
  return (Fiber){entry - N_SAVED_REGISTERS};
}
