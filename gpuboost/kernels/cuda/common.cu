// Put before every other file, after the constants and structs that source.py generates from records.py.
// Blocks are whole warps. Where a grid has a second axis, it is the lane (tree) or the output.
//
// These files hold only ASCII, because CuPy writes them to disk in the locale's encoding. Loops that are short or
// seldom run have `#pragma unroll 1`, because unrolling them would add to the wait before a user's first fit.

constexpr int WARP = 32;
constexpr u32 ALL_THREADS = 0xffffffffu;

// A node's histogram is [tile][channel][bin][feature of the tile]. Channels: count, gradient, hessian.
constexpr int PLANE = N_BINS * TILE;

__device__ inline int count_tiles(const Settings& settings) { return (settings.tree_features + TILE - 1) / TILE; }

__device__ inline int count_channels(const Settings& settings) { return settings.constant_hessian ? 2 : 3; }

// A node gets a candidate split from each tile and from each categorical feature.
__device__ inline int count_candidates(const Settings& settings) {
  return count_tiles(settings) + settings.n_categorical;
}

__device__ inline bool beats(double rank, int feature, double other_rank, int other_feature) {
  return rank > other_rank || (rank == other_rank && feature < other_feature);
}

__device__ inline bool has_member(const u32* set, int member) { return set[member / 32] >> member % 32 & 1; }

__device__ inline i64 histogram_offset(const Settings& settings, int lane, int node, int tile) {
  const i64 slot = (i64)lane * settings.n_histogram_slots + node % settings.n_histogram_slots;
  return (slot * count_tiles(settings) + tile) * count_channels(settings) * PLANE;
}

// Where a lane's tree begins in the logs of nodes and splits.
__device__ inline i64 log_offset(const Settings& settings, const LoopState* loop_state, int lane) {
  return (loop_state->tree + lane - loop_state->first_tree) * settings.node_capacity;
}

__device__ inline int output_of(const Settings& settings, const LoopState* loop_state, int lane) {
  return (int)(loop_state->tree % settings.n_outputs) + lane;
}

__device__ inline i64 target_offset(const Settings& settings, int output) {
  return settings.n_targets > 1 ? (i64)output * settings.n_rows : 0;
}

__device__ inline i64 thread_in_grid() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline i64 threads_in_grid() { return (i64)gridDim.x * blockDim.x; }

__device__ inline int sibling(int node) { return ((node - 1) ^ 1) + 1; }

// tree_builder.py

__device__ inline double newton_step(double gradient, double weight, double l1) {
  return (0.0 - (gradient - fmin(fmax(gradient, -l1), l1))) / weight;
}

__device__ inline double clip(double step, const Node& node) {
  const double raised = node.lower > step ? node.lower : step;  // fmax could turn 0 into -0
  return node.upper < raised ? node.upper : raised;
}

__device__ inline void bound_children(const Node& parent, Node& left, Node& right, int direction) {
  const double middle = 0.5 * clip(left.value, parent) + 0.5 * clip(right.value, parent);
  left.lower = direction < 0 ? middle : parent.lower;
  right.lower = direction > 0 ? middle : parent.lower;
  left.upper = direction > 0 ? middle : parent.upper;
  right.upper = direction < 0 ? middle : parent.upper;
}

// The sum of `value` over the block's lower threads; `total` gets the sum over all. Every thread must call it.
__device__ inline int block_scan(int value, int& total) {
  __shared__ int warp_totals[WARP];
  const int place = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int running = value;
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int lower = __shfl_up_sync(ALL_THREADS, running, distance);
    if (place >= distance) running += lower;
  }
  __syncthreads();  // the previous call may still be reading
  if (place == WARP - 1) warp_totals[warp] = running;
  __syncthreads();
  total = 0;
#pragma unroll 1
  for (int other = 0; other < blockDim.x / WARP; ++other) {
    if (other == warp) running += total;
    total += warp_totals[other];
  }
  return running - value;
}

// exact/hashing.py

__device__ inline u32 mix(u32 x) {
  x = (x ^ (x >> 16)) * 0x21f0aaadu;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

__device__ inline u32 combine(u32 key, u32 value) { return mix(mix(value + 0x9e3779b9u) ^ key); }

__device__ inline u32 derive_key(u32 seed, u32 purpose, u32 number) {
  return combine(combine(mix(seed), purpose), number);
}

__device__ inline u32 shuffle(u32 key, u32 index, u32 size) {
#pragma unroll 1
  for (int step = 0; step < SHUFFLE_STEPS; ++step) {
    const u32 step_key = combine(key, step), partner = (step_key % size + size - index) % size;
    if (combine(step_key, 2 * max(index, partner)) & 1) index = partner;
  }
  return (index + key % size) % size;
}
