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

// These two count along the grid's first axis only.
__device__ inline i64 thread_in_grid() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline i64 threads_in_grid() { return (i64)gridDim.x * blockDim.x; }

template <class Dividend, class Divisor>
__device__ inline auto divide_rounding_up(Dividend dividend, Divisor divisor) {
  return (dividend + divisor - 1) / divisor;
}

// A set of bins has a bit for each bin, in SET_WORDS words.
__device__ inline bool has_member(const u32* set, int member) { return (set[member / 32] >> (member % 32)) & 1; }

// Several threads may add to a set at once, as long as each adds another member.
__device__ inline void add_member(u32* set, int member) { atomicAdd(&set[member / 32], 1u << (member % 32)); }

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
  int running = value;
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const int from_below = __shfl_up_sync(ALL_LANES, running, distance);
    if (lane >= distance) running += from_below;
  }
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
