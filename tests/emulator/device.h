// Enough of CUDA to run the kernels on a CPU. Each thread of a block is a fiber that runs until it must wait.
// Blocks and fibers go in shuffled order, a warp runs as far ahead as it may, and shared memory starts as
// garbage, so a missing barrier gives a wrong answer.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("gpu_shared")))

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
static uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
static float2 make_float2(float x, float y) { return {x, y}; }

constexpr int SHARED_WORDS = 1 << 14;
alignas(16) unsigned long long shared_memory[SHARED_WORDS];
__shared__ char some_shared_memory __attribute__((used));
extern char __start_gpu_shared[] __attribute__((visibility("hidden")));
extern char __stop_gpu_shared[] __attribute__((visibility("hidden")));

template <class T> static T min(T a, T b) { return b < a ? b : a; }
template <class T> static T max(T a, T b) { return a < b ? b : a; }
template <class To, class From> static To bits(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
static float __int_as_float(int v) { return bits<float>(v); }
static unsigned __float_as_uint(float v) { return bits<unsigned>(v); }
static double __longlong_as_double(long long v) { return bits<double>(v); }
static long long __double_as_longlong(double v) { return bits<long long>(v); }
static long long __float2ll_rn(float v) { return llrintf(v); }
static int __double2int_rn(double v) { return v != v ? 0 : (int)rint(fmin(fmax(v, -0x1p31), 0x1p31 - 1)); }
static int __float2int_rn(float v) { return __double2int_rn(v); }
static unsigned __byte_perm(unsigned a, unsigned b, unsigned pick) {
  const unsigned long long all = (unsigned long long)b << 32 | a;
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) out |= (all >> 8 * (pick >> 4 * i & 7) & 255) << 8 * i;
  return out;
}
template <class T, class V> static T atomicAdd(T* p, V v) { const T old = *p; *p += v; return old; }
template <class T> static T atomicCAS(T* p, T expected, T v) {
  const T old = *p;
  if (old == expected) *p = v;
  return old;
}

namespace fibers {
enum Outcome { FINE, DEADLOCK, SHARED_OVERRUN, WRONG_ARGUMENTS };
constexpr int MOST = 1024, STACK_BYTES = 1 << 16;
struct Barrier { int n_waiting, waiting[MOST]; };
static Barrier block, warps[32];
static jmp_buf scheduler, fiber[MOST];
static int runnable[MOST], n_runnable, n_created, n_finished;
static void (*body)(void**);
static void** arguments;
static unsigned long long random_state = 1;

static void shuffle(int* items, int n) {
  for (; n > 1; --n) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    std::swap(items[n - 1], items[(random_state >> 32) * n >> 32]);
  }
}

static void __attribute__((noinline)) pause() { if (!_setjmp(fiber[threadIdx.x])) _longjmp(scheduler, 1); }

static void meet(Barrier& barrier, int n_threads) {
  barrier.waiting[barrier.n_waiting++] = threadIdx.x;
  if (barrier.n_waiting == n_threads) {
    shuffle(barrier.waiting, n_threads);
    while (barrier.n_waiting) runnable[n_runnable++] = barrier.waiting[--barrier.n_waiting];
  }
  pause();
}

static void __attribute__((noinline)) create_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK_BYTES);
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, [] { for (;; ++n_finished) { pause(); body(arguments); } }, 0);
  threadIdx.x = n_created++;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void __attribute__((noinline)) resume() { if (!_setjmp(scheduler)) _longjmp(fiber[threadIdx.x], 1); }

static Outcome run_block(int shared_bytes) {
  char* dynamic = (char*)shared_memory;
  for (volatile char* byte = __start_gpu_shared; byte != __stop_gpu_shared; ++byte) *byte = 0x5a;
  memset(dynamic, 0x5a, shared_bytes + 256);
  for (n_finished = n_runnable = 0; n_runnable < (int)blockDim.x; ++n_runnable) runnable[n_runnable] = n_runnable;
  shuffle(runnable, n_runnable);
  while (n_runnable) {
    threadIdx.x = runnable[--n_runnable];
    resume();
  }
  if (n_finished < (int)blockDim.x) {  // some thread left while others wait for it
    n_created = block.n_waiting = 0;
    for (Barrier& warp : warps) warp.n_waiting = 0;
    return DEADLOCK;
  }
  for (int byte = 0; byte < 256; ++byte) if (dynamic[shared_bytes + byte] != 0x5a) return SHARED_OVERRUN;
  return FINE;
}

template <class T> static T read(void* address) { T value; memcpy(&value, address, sizeof value); return value; }

template <class... A, size_t... I> static void call(void (*kernel)(A...), void** values, std::index_sequence<I...>) {
  kernel(read<A>(values[I])...);
}

// `shape` is the grid's two lengths, the threads, the shared bytes, and then each argument's size and a zero.
template <auto kernel, class... A> static int launch(void (*)(A...), const int* shape, void** values) {
  const int sizes[] = {(int)sizeof(A)..., 0};
  for (size_t k = 0; k <= sizeof...(A); ++k) if (sizes[k] != shape[4 + k]) return WRONG_ARGUMENTS;
  gridDim = {(unsigned)shape[0], (unsigned)shape[1]};
  blockDim = {(unsigned)shape[2], 1};
  body = [](void** values) { call(kernel, values, std::index_sequence_for<A...>{}); };
  arguments = values;
  while (n_created < shape[2]) create_fiber();
  const int n_blocks = shape[0] * shape[1];
  int* order = (int*)malloc(n_blocks * sizeof(int));
  for (int k = 0; k < n_blocks; ++k) order[k] = k;
  shuffle(order, n_blocks);
  Outcome outcome = FINE;
  for (int k = 0; k < n_blocks && outcome == FINE; ++k) {
    blockIdx = {order[k] % gridDim.x, order[k] / gridDim.x};
    outcome = run_block(shape[3]);
  }
  free(order);
  return outcome;
}
}  // namespace fibers

static void __syncthreads() { fibers::meet(fibers::block, blockDim.x); }

static int __syncthreads_count(bool vote) {
  static int votes;
  votes += vote;
  __syncthreads();
  const int count = votes;
  __syncthreads();
  votes = 0;
  __syncthreads();
  return count;
}

template <class T> static T __shfl_sync(unsigned, T value, int source) {
  static T values[fibers::MOST];
  values[threadIdx.x] = value;
  fibers::meet(fibers::warps[threadIdx.x / 32], 32);
  if (source >= 0 && source < 32) value = values[threadIdx.x / 32 * 32 + source];
  fibers::meet(fibers::warps[threadIdx.x / 32], 32);
  return value;
}
template <class T> static T __shfl_up_sync(unsigned mask, T v, int by) {
  return __shfl_sync(mask, v, threadIdx.x % 32 - by);
}
template <class T> static T __shfl_down_sync(unsigned mask, T v, int by) {
  return __shfl_sync(mask, v, threadIdx.x % 32 + by);
}
