// Plain operations, written so that they take the fewest instructions in the loops that visit every row.
// benchmarks/counts/machine_code.py counts those loops.

// The same pointer into global memory, kept whole in registers. Otherwise the compiler takes it apart, and adds its
// offset to each index anew, in 64 bits. That costs four instructions for each access, in place of one.
template <class Element>
__device__ __forceinline__ Element* pin_address(Element* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// The same value, kept in a register. Otherwise the compiler derives it from the thread's number again in each turn of
// a loop. Every lane of the warp must call it.
__device__ __forceinline__ u32 pin_value(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

// In a loop, the compiler would widen a constant factor once, and then multiply in 64 bits.
__device__ __forceinline__ u64 multiply_wide(u32 first, u32 second) {
  u64 product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(first), "r"(second));
  return product;
}

__device__ __forceinline__ u32 byte_of(u32 word, int index) { return (word >> (8 * index)) & 0xff; }

// A byte of a word times a factor below 256, plus a term. A dot product of bytes does that in one instruction.
__device__ __forceinline__ u32 scale_byte(u32 word, int index, u32 factor, u32 term) {
#if __CUDA_ARCH__ >= 610
  return __dp4a(word, factor << (8 * index), term);
#else
  return byte_of(word, index) * factor + term;
#endif
}
