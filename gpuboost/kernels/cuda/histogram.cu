// Histograms of all tasks of all lanes in one launch.
//
// A block sums SPAN features (a tile, or half of one where shared memory is small) into 32-bit cells laid out
// [channel][bin][feature]. What a cell cannot hold goes straight to the 64-bit histogram, which is rare by the
// choice of scale. CHANNELS is 2 when the count serves as the hessian.

constexpr int SHARED_PLANE = N_BINS * SPAN;
constexpr int THREADS_PER_ROW = SPAN / 16;
constexpr u32 MIDDLE = 0x80000000u;  // gradient cells start here, so that sums of either sign rarely wrap

__device__ inline u32 empty_cell(int channel) { return channel == 1 ? MIDDLE : 0; }

__device__ inline int global_cell(int cell) { return cell / SPAN * TILE + cell % SPAN; }

// Adds a row to 16 features. Every thread starts at another feature, so with a whole tile a warp's 32 atomics
// fall in 32 different banks, whatever the data.
__device__ __forceinline__ void add_row(u32* cells, u64* histogram, uint4 bins, float gradient, float hessian) {
  const int half = threadIdx.x % THREADS_PER_ROW, turn = threadIdx.x / THREADS_PER_ROW;
  const int word_turn = turn & 3, byte_turn = turn >> 2 & 3;
  if (word_turn & 1) bins = make_uint4(bins.y, bins.x, bins.w, bins.z);
  if (word_turn & 2) bins = make_uint4(bins.z, bins.w, bins.x, bins.y);
  const u32 words[4] = {bins.x, bins.y, bins.z, bins.w};
  // Conversions to 64 bits are slow on workstation cards, so only the rare path makes them.
  const int narrow_gradient = __float2int_rn(gradient), narrow_hessian = __float2int_rn(hessian);
  const bool outlier = fabsf(gradient) >= 0x1p31f || hessian >= 0x1p31f;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    int cell[4];
    u32 old_gradient[4], old_hessian[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int byte = k ^ byte_turn;
      cell[k] = __byte_perm(words[word], 0, 0x4440 | byte) * SPAN + half * 16 + (word ^ word_turn) * 4 + byte;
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
      const i64 lost_gradient = old_gradient[k] + __float2ll_rn(gradient) - (u32)(old_gradient[k] + narrow_gradient);
      const i64 lost_hessian = old_hessian[k] + __float2ll_rn(hessian) - (u32)(old_hessian[k] + narrow_hessian);
      if (lost_gradient) atomicAdd(histogram + PLANE + global_cell(cell[k]), (u64)lost_gradient);
      if (CHANNELS == 3 && lost_hessian) atomicAdd(histogram + 2 * PLANE + global_cell(cell[k]), (u64)lost_hessian);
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

// The lanes' lists are laid end to end and cut evenly among the blocks of a span, at least `min_share` each.
extern "C" __global__ void __launch_bounds__(1024)
build_histograms(const Settings settings, const Progress* progress, const Growth* growth, const Task* tasks,
                 const uint4* __restrict__ by_row, const float2* __restrict__ derivatives,
                 const int* __restrict__ root_rows, const int* __restrict__ row_lists, i64 list_length,
                 int min_share, u64* pool) {
  extern __shared__ u64 shared_memory[];
  u32* cells = (u32*)shared_memory;
  const int n_spans = (settings.tree_features + SPAN - 1) / SPAN, n_parts = gridDim.x / n_spans;
  const int first_feature = blockIdx.x % n_spans * SPAN;
  i64 total = 0;
  for (int lane = 0; lane < settings.n_lanes; ++lane) total += growth[lane].n_listed;
  const i64 share = max((total + n_parts - 1) / n_parts, (i64)min_share);
  i64 skip = blockIdx.x / n_spans * share, remaining = min(share, total - skip);
  if (remaining <= 0) return;
  for (int cell = threadIdx.x; cell < CHANNELS * SHARED_PLANE; cell += blockDim.x)
    cells[cell] = empty_cell(cell / SHARED_PLANE);

  for (int lane = 0; remaining > 0; ++lane) {
    const int n_listed = growth[lane].n_listed, n_tasks = growth[lane].n_tasks;
    if (skip >= n_listed) {
      skip -= n_listed;
      continue;
    }
    const Task* own_tasks = tasks + lane * 2 * settings.wave_width;
    const int* list = growth[lane].first_new ? row_lists + lane * list_length : settings.n_draw_limits ? root_rows : nullptr;
    const float2* own_derivatives = derivatives + (i64)output_of(settings, progress, lane) * settings.n_train;
    const float2 scale = make_float2(growth[lane].gradient_scale, growth[lane].hessian_scale);
    int start = skip, task = 0;
    const int lane_stop = min(start + remaining, (i64)n_listed);
    remaining -= lane_stop - start;
    skip = 0;
    for (int step = MAX_WAVE_WIDTH; step; step /= 2)
      if (task + step < n_tasks && own_tasks[task + step].start <= start) task += step;
    for (; start < lane_stop; ++task) {
      const int stop = task + 1 < n_tasks ? min(lane_stop, own_tasks[task + 1].start) : lane_stop;
      u64* histogram =
          pool + histogram_offset(settings, lane, own_tasks[task].node, first_feature / TILE) + first_feature % TILE;
      __syncthreads();
      add_rows(cells, histogram, list, start, stop, by_row + first_feature / 16 + threadIdx.x % THREADS_PER_ROW,
               2 * count_tiles(settings), own_derivatives, scale);
      __syncthreads();
      flush_cells(cells, histogram);
      start = stop;
    }
  }
}
