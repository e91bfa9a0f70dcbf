// What a translated kernel needs: types, the state of the launch, and the instructions that are more than a formula.
// It includes no system header, since hundreds of small kernels are compiled against it.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))

// modules.py has the same struct.
typedef struct {
  u32 grid[3];
  u32 block[3];
  u32 static_shared_bytes;
  u32 dynamic_shared_bytes;
  u32 threads_wait;  // The kernel has a barrier or a shuffle.
  u32 is_checked;
  u32 n_ranges;
  const u64* ranges;  // The start and the end of each allocation that an argument points into.
  void** parameters;
} Launch;

typedef struct {
  u32 index[3];
  u32 lane;
} Thread;

typedef void (*Kernel)(const Thread* thread, void** parameters);

typedef enum { LOAD, READ_ONLY_LOAD, STORE, ATOMIC_LOAD, ATOMIC_STORE, N_ACCESS_KINDS } Access;
typedef enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX } ShuffleMode;
typedef struct {
  u32 value;
  u32 is_in_range;
} Shuffled;

// These are defined in scheduler.c. A `site` is the file and line of the CUDA source.
extern Launch launch;
extern u32 block_index[3];
extern u8 shared_memory[];
extern u32 shared_bytes;
__attribute__((noreturn)) void fail(const char* format, ...);
u32 wait_for_block(u32 vote, const char* site);
void wait_for_warp(u32 mask);
Shuffled shuffle(ShuffleMode mode, u32 value, u32 lane_operand, u32 bounds, u32 mask);

// This is defined in checker.c.
void check_access(u64 address, u32 n_bytes, Access kind, const char* site);

// Memory

INLINE u32 dynamic_shared_start(void) { return (launch.static_shared_bytes + 15) / 16 * 16; }

INLINE void* generic_pointer(u64 address, u32 n_bytes, Access kind, const char* site) {
#ifdef CHECKED
  check_access(address, n_bytes, kind, site);
#endif
  return (void*)address;
}

INLINE void* shared_pointer(u32 offset, u32 n_bytes, Access kind, const char* site) {
  return generic_pointer((u64)shared_memory + offset, n_bytes, kind, site);
}

// Floats

#define DEFINE_BIT_CASTS(Float, Bits)                                                                  \
  INLINE Float as_##Float(Bits bits) { return ((union { Bits bits; Float value; }){.bits = bits}).value; } \
  INLINE Bits bits_of_##Float(Float value) { return ((union { Bits bits; Float value; }){.value = value}).bits; }
DEFINE_BIT_CASTS(f16, u16)
DEFINE_BIT_CASTS(f32, u32)
DEFINE_BIT_CASTS(f64, u64)

// A subnormal becomes a zero of its sign.
INLINE f32 flush(f32 value) {
  const u32 bits = bits_of_f32(value);
  return as_f32(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

// A number wins over NaN, and -0 is below +0.
static f64 float_minimum(f64 a, f64 b) {
  if (a == b) return __builtin_signbit(a) ? a : b;
  return a < b || b != b ? a : b;
}

static f64 float_maximum(f64 a, f64 b) { return -float_minimum(-a, -b); }

// A whole number as an integer of `width` bits. One that does not fit becomes the nearest that does.
static u64 saturate_signed(f64 value, u32 width, u64 of_nan) {
  const u64 magnitude_limit = 1ull << (width - 1);
  if (value != value) return of_nan;
  if (value >= (f64)magnitude_limit) return magnitude_limit - 1;
  if (value <= -(f64)magnitude_limit) return -magnitude_limit;
  return (s64)value;
}

static u64 saturate_unsigned(f64 value, u32 width, u64 of_nan) {
  const u64 largest = ~0ull >> (64 - width);
  if (value != value) return of_nan;
  if (value >= (f64)largest) return largest;
  return value <= 0 ? 0 : (u64)value;
}

// Bits

INLINE u64 low_bits(u32 length) { return length < 64 ? (1ull << length) - 1 : ~0ull; }

INLINE u64 insert_bits(u64 field, u64 base, u32 position, u32 length) {
  const u64 mask = low_bits(length) << position;
  return (base & ~mask) | (field << position & mask);
}

INLINE u64 extract_bits(u64 value, u32 position, u32 length, int is_signed) {
  const u64 field = value >> position & low_bits(length);
  const int is_negative = is_signed && length && field >> (length - 1);
  return is_negative ? field | ~low_bits(length) : field;
}

// Each of the selector's four low digits picks one of eight bytes. A digit's top bit asks for that byte's sign alone.
static u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (int place = 0; place < 4; ++place) {
    const u32 digit = selector >> 4 * place;
    const s8 picked = bytes >> 8 * (digit & 7);
    const u8 byte = digit & 8 ? picked >> 7 : picked;
    result |= (u32)byte << 8 * place;
  }
  return result;
}
