// Threads, bits and a scan: what any kernel may use. source.py puts this file before every other, and before it the
// constants and structs of declarations.py.
//
// All of these files keep to three rules:
// - A block is a whole number of warps. A lane is a thread of a warp.
// - They hold only ASCII, because CuPy writes them to disk in the locale's encoding.
// - Loops that are short or seldom run have `#pragma unroll 1`, because unrolling them would add to the wait before a
//   user's first fit.

constexpr int WARP_SIZE = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

__device__ inline int lane_in_warp() { return threadIdx.x % WARP_SIZE; }

__device__ inline int warp_in_block() { return threadIdx.x / WARP_SIZE; }

__device__ inline int warps_in_block() { return blockDim.x / WARP_SIZE; }

// These four count along the grid's first axis only.
__device__ inline i64 thread_in_grid() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline i64 threads_in_grid() { return (i64)gridDim.x * blockDim.x; }

__device__ inline i64 warp_in_grid() { return thread_in_grid() / WARP_SIZE; }

__device__ inline i64 warps_in_grid() { return threads_in_grid() / WARP_SIZE; }

template <class Dividend, class Divisor>
__device__ inline auto divide_rounding_up(Dividend dividend, Divisor divisor) {
  return (dividend + divisor - 1) / divisor;
}

// A set of bins has a bit for each bin, in SET_WORDS words.
__device__ inline bool has_member(const u32* set, int member) { return (set[member / 32] >> (member % 32)) & 1; }

// The layout of IEEE 754 floats.
constexpr int FLOAT_FRACTION_BITS = 23;
constexpr int FLOAT_BIAS = 127;
constexpr int DOUBLE_FRACTION_BITS = 52;
constexpr int DOUBLE_BIAS = 1023;

template <class Float>
__device__ inline bool is_nan(Float value) {
  return value != value;
}

__device__ inline double quiet_nan() { return __longlong_as_double(0x7ff8000000000000ll); }

__device__ inline float infinity() { return __int_as_float(0x7f800000); }

// A normal value's magnitude is at least 2^(field - FLOAT_BIAS), and less than twice that.
__device__ inline u32 exponent_field(float value) {
  return (__float_as_uint(value) >> FLOAT_FRACTION_BITS) % N_EXPONENTS;
}

__device__ inline double power_of_two(int exponent) {
  return __longlong_as_double((i64)(DOUBLE_BIAS + exponent) << DOUBLE_FRACTION_BITS);
}

// The sum of the values of this lane and all lower ones. Every lane of the warp must call it.
template <class Number>
__device__ inline Number sum_up_to_lane(Number value) {
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const Number from_below = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_in_warp() >= distance) value += from_below;
  }
  return value;
}

// Every lane of the warp must call it, and each gets the result.
template <class Number>
__device__ inline Number max_of_warp(Number value) {
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    value = max(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Adds to a sum in shared memory. There, a 64-bit `atomicAdd` compiles to a loop of compare-and-swap, which retries
// whenever threads collide. Two 32-bit ones with a carry never retry, and the sum is whole once all threads have added.
__device__ inline void add_to_shared_sum(u64* sum, u64 amount) {
  u32* halves = (u32*)sum;
  const u32 low = amount;
  const u32 old_low = atomicAdd(halves, low);
  const u32 carry = old_low + low < low ? 1 : 0;
  const u32 high = (amount >> 32) + carry;
  if (high != 0) atomicAdd(halves + 1, high);
}

struct Scan {
  int before;  // the sum over the block's lower threads
  int total;   // the sum over all of its threads
};

// Sums a value over the block. With a value of 0 or 1, `before` numbers the threads that have a 1, which is how
// kernels pack items into a list in order. Every thread of the block must call it.
__device__ inline Scan scan_block(int value) {
  __shared__ int warp_totals[WARP_SIZE];
  const int lane = lane_in_warp();
  const int warp = warp_in_block();
  int running = sum_up_to_lane(value);
  __syncthreads();  // The previous call may still be reading `warp_totals`.
  if (lane == WARP_SIZE - 1) warp_totals[warp] = running;
  __syncthreads();
  int total = 0;
#pragma unroll 1
  for (int other = 0; other < warps_in_block(); ++other) {
    if (other == warp) running += total;
    total += warp_totals[other];
  }
  return {running - value, total};
}
