// Histograms of all tasks of all lanes in one launch.
//
// A block sums SPAN features (a tile, or half of one where shared memory is small) into 32-bit cells laid out
// [channel][bin][feature]. What a cell cannot hold goes straight to the 64-bit histogram, which is rare by the
// choice of scale. CHANNELS is 2 when the count serves as the hessian.

constexpr int SHARED_PLANE = N_BINS * SPAN;
constexpr int THREADS_PER_ROW = SPAN / 16;
constexpr u32 MIDDLE = 0x80000000u;  // gradient cells start here, so that sums of either sign rarely wrap

__device__ inline u32 empty_cell(int channel) { return channel == 1 ? MIDDLE : 0; }

__device__ inline u32 global_cell(u32 cell) { return cell / SPAN * TILE + cell % SPAN; }

// Adds to the histogram what a cell that held `old` could not take of `value`. Out of line, to spare registers.
__device__ __noinline__ void add_lost(u64* histogram, int plane, u32 cell, u32 old, float value) {
  const i64 lost = old + __float2ll_rn(value) - (u32)(old + __float2int_rn(value));
  if (lost) atomicAdd(histogram + plane + global_cell(cell), (u64)lost);
}

// Adds a row to 16 features. Every thread starts at another feature, so with a whole tile a warp's 32 atomics
// fall in 32 different banks, whatever the data.
__device__ __forceinline__ void add_row(u32* cells, u64* histogram, uint4 bins, float gradient, float hessian) {
  const int half = threadIdx.x % THREADS_PER_ROW, turn = threadIdx.x / THREADS_PER_ROW;
  const int word_turn = turn & 3, byte_turn = turn >> 2 & 3, first_feature = half * 16 + word_turn * 4 + byte_turn;
  if (word_turn & 1) bins = make_uint4(bins.y, bins.x, bins.w, bins.z);
  if (word_turn & 2) bins = make_uint4(bins.z, bins.w, bins.x, bins.y);
  const u32 words[4] = {bins.x, bins.y, bins.z, bins.w};
  // Conversions to 64 bits are slow on workstation cards, so only the rare path makes them.
  const int narrow_gradient = __float2int_rn(gradient), narrow_hessian = __float2int_rn(hessian);
  const bool outlier = fabsf(gradient) >= 0x1p31f || hessian >= 0x1p31f;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    u32 cell[4], old_gradient[4], old_hessian[4];
    const u32 turned = __byte_perm(words[word], 0, 0x3210 ^ 0x1111 * byte_turn);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      cell[k] = ((turned >> 8 * k & 255) * SPAN + first_feature) ^ (word * 4 + k);
      atomicAdd(cells + cell[k], 1u);
      old_gradient[k] = atomicAdd(cells + SHARED_PLANE + cell[k], (u32)narrow_gradient);
      old_hessian[k] = CHANNELS == 3 ? atomicAdd(cells + 2 * SHARED_PLANE + cell[k], (u32)narrow_hessian) : 0;
    }
    bool carries = outlier;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      carries |= (old_gradient[k] + narrow_gradient < old_gradient[k]) != (narrow_gradient < 0);
      carries |= old_hessian[k] + narrow_hessian < old_hessian[k];
    }
    if (!carries) continue;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      add_lost(histogram, PLANE, cell[k], old_gradient[k], gradient);
      if (CHANNELS == 3) add_lost(histogram, 2 * PLANE, cell[k], old_hessian[k], hessian);
    }
  }
}

// Adds the rows list[start:stop]; a null list stands for 0, 1, 2 and so on.
// Row numbers are fetched two steps ahead, and their bins and gradients one step ahead.
__device__ __forceinline__ void add_rows(u32* cells, u64* histogram, const int* __restrict__ list, int start, int stop,
                                         const uint4* __restrict__ bins, int row_pitch,
                                         const float2* __restrict__ derivatives, float2 scale) {
  const u32 stride = blockDim.x / THREADS_PER_ROW;
  auto row_at = [&](u32 index) {
    index = min(index, (u32)stop - 1);
    return list ? list[index] : (int)index;
  };
  u32 index = start + threadIdx.x / THREADS_PER_ROW;
  int next_row = row_at(index);
  uint4 next_bins = bins[(i64)next_row * row_pitch];
  float2 next_values = derivatives[next_row];
  for (next_row = row_at(index + stride); index < stop; index += stride) {
    const uint4 row_bins = next_bins;
    const float2 values = next_values;
    next_bins = bins[(i64)next_row * row_pitch];
    next_values = derivatives[next_row];
    next_row = row_at(index + 2 * stride);
    add_row(cells, histogram, row_bins, values.x * scale.x, CHANNELS == 3 ? values.y * scale.y : 0.f);
  }
}

__device__ __forceinline__ void flush_cells(u32* cells, u64* histogram) {
  for (int cell = threadIdx.x; cell < SHARED_PLANE; cell += blockDim.x) {
    if (!cells[cell]) continue;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
      u32& sum = cells[channel * SHARED_PLANE + cell];
      atomicAdd(histogram + channel * PLANE + global_cell(cell), (u64)((i64)sum - empty_cell(channel)));
      sum = empty_cell(channel);
    }
  }
}

// The grid has the same number of blocks for each span, at least one for each lane. They are dealt to the
// lanes by the lengths of their lists, and each takes an equal share of a list, of at least `min_share` rows.
extern "C" __global__ void __launch_bounds__(1024, 1)
build_histograms(const Settings settings, const LoopState* loop_state, const TreeState* tree_state, const Task* tasks,
                 const uint4* __restrict__ by_row, const float2* __restrict__ derivatives,
                 const int* __restrict__ root_rows, const int* __restrict__ row_lists, i64 list_length,
                 int min_share, u64* pool) {
  extern __shared__ u64 shared_memory[];
  u32* cells = (u32*)shared_memory;
  const int n_spans = (settings.tree_features + SPAN - 1) / SPAN, first_feature = blockIdx.x % n_spans * SPAN;
  const int sure_parts = gridDim.x / n_spans - settings.n_tree_slots + 1;  // a lane's last block may be part empty
  i64 total = 0;
#pragma unroll 1
  for (int lane = 0; lane < settings.n_tree_slots; ++lane) total += tree_state[lane].n_listed;
  const u32 share = min(max((total + sure_parts - 1) / sure_parts, (i64)min_share), (i64)0x7fffffff);
  u32 part = blockIdx.x / n_spans, lane = 0;
  for (; lane < settings.n_tree_slots; ++lane) {
    const u32 n_parts = (tree_state[lane].n_listed + share - 1) / share;
    if (part < n_parts) break;
    part -= n_parts;
  }
  if (lane == settings.n_tree_slots) return;

  const TreeState& own = tree_state[lane];
  const int* list = own.first_new ? row_lists + lane * list_length : settings.n_draw_limits ? root_rows : nullptr;
  const float2 scale = make_float2(own.gradient_scale, own.hessian_scale);
  const int block_stop = min((part + 1) * share, (u32)own.n_listed);
  derivatives += (i64)output_of(settings, loop_state, lane) * settings.n_train;
  by_row += first_feature / 16 + threadIdx.x % THREADS_PER_ROW;
  tasks += lane * 2 * settings.wave_width;
  int start = part * share, task = 0;
  for (int step = MAX_WAVE_WIDTH; step; step /= 2)
    if (task + step < own.n_tasks && tasks[task + step].start <= start) task += step;

#pragma unroll 1
  for (int cell = threadIdx.x; cell < CHANNELS * SHARED_PLANE; cell += blockDim.x)
    cells[cell] = empty_cell(cell / SHARED_PLANE);
  for (; start < block_stop; ++task) {
    const int stop = task + 1 < own.n_tasks ? min(block_stop, tasks[task + 1].start) : block_stop;
    if (stop == start) continue;  // a shard may have none of a node's rows
    u64* histogram = pool + histogram_offset(settings, lane, tasks[task].node, first_feature / TILE);
    histogram += first_feature % TILE;
    __syncthreads();
    add_rows(cells, histogram, list, start, stop, by_row, 2 * count_tiles(settings), derivatives, scale);
    __syncthreads();
    flush_cells(cells, histogram);
    start = stop;
  }
}
