// The histograms of all tasks of all tree slots, in one launch.
//
// A block sums a span of features into 32-bit cells in shared memory, laid out [channel][bin][feature of the span], and
// flushes those to the 64-bit histogram in the pool. What a cell cannot hold goes straight to the pool, which the
// choice of scales makes rare.
//
// The variant sets CHANNELS, which is 2 when the count serves as the hessian and otherwise 3, and SPAN, which is a
// tile, or half of one on a card with little shared memory. The cells may take all the shared memory that a block can
// have, so nothing in this file may declare any more.

constexpr int SHARED_PLANE_CELLS = N_BINS * SPAN;
constexpr int THREADS_PER_ROW = SPAN / BINS_PER_LOAD;

// Cells are unsigned, so those of gradients start in the middle of their range, where sums of either sign seldom wrap.
__device__ inline u32 empty_cell(int channel) { return channel == GRADIENT_CHANNEL ? 0x80000000u : 0; }

// From a cell's index in a shared plane, its index in a plane of the pool, counted from the span's first feature.
__device__ inline u32 pool_cell(u32 cell) {
  const u32 bin = cell / SPAN;
  return bin * TILE + cell % SPAN;
}

// Adds to the pool what a cell that held `old` could not take of `value`. It is out of line to spare registers.
__device__ __noinline__ void add_overflow(u64* histogram, int plane_start, u32 cell, u32 old, float value) {
  const i64 true_sum = old + __float2ll_rn(value);
  const u32 stored_sum = old + __float2int_rn(value);
  const i64 lost = true_sum - stored_sum;
  if (lost != 0) atomicAdd(histogram + plane_start + pool_cell(cell), (u64)lost);
}

// Whether a sum wrapped around: it must fall exactly if the addend is negative.
__device__ __forceinline__ bool signed_sum_wraps(u32 old, int addend) { return (old + addend < old) != (addend < 0); }

__device__ __forceinline__ bool unsigned_sum_wraps(u32 old, u32 addend) { return old + addend < old; }

// Word i of the result is word i ^ flip of `words`, for a flip from 0 to 3. Unlike indexing, this stays in registers.
__device__ __forceinline__ uint4 flip_words(uint4 words, int flip) {
  if (flip & 1) words = make_uint4(words.y, words.x, words.w, words.z);
  if (flip & 2) words = make_uint4(words.z, words.w, words.x, words.y);
  return words;
}

// Byte i of the result is byte i ^ flip of `word`. Each hexadecimal digit of the selector names one byte's source.
__device__ __forceinline__ u32 flip_bytes(u32 word, int flip) { return __byte_perm(word, 0, 0x3210 ^ (0x1111 * flip)); }

__device__ __forceinline__ u32 byte_of(u32 word, int index) { return (word >> (8 * index)) & 0xff; }

// A row's scaled derivatives, also rounded to 32 bits. Conversions to 64 bits are slow on workstation cards, so only
// `add_overflow` makes them.
struct Addends {
  float gradient;
  float hessian;
  int narrow_gradient;
  int narrow_hessian;
  bool is_too_large;  // for 32 bits
};

__device__ __forceinline__ Addends make_addends(float gradient, float hessian) {
  const int narrow_gradient = __float2int_rn(gradient);
  const int narrow_hessian = __float2int_rn(hessian);
  const bool is_too_large = fabsf(gradient) >= 0x1p31f || hessian >= 0x1p31f;
  return {gradient, hessian, narrow_gradient, narrow_hessian, is_too_large};
}

// Adds a row to one cell of each of four features. One test for overflow serves all four, so that no atomic waits for
// the one before.
__device__ __forceinline__ void add_to_four_cells(u32* cells, u64* histogram, const u32* targets, const Addends& row) {
  u32* gradient_cells = cells + GRADIENT_CHANNEL * SHARED_PLANE_CELLS;
  u32* hessian_cells = cells + HESSIAN_CHANNEL * SHARED_PLANE_CELLS;
  u32 old_gradients[4];
  u32 old_hessians[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    atomicAdd(cells + targets[index], 1u);
    old_gradients[index] = atomicAdd(gradient_cells + targets[index], (u32)row.narrow_gradient);
    old_hessians[index] = CHANNELS == 3 ? atomicAdd(hessian_cells + targets[index], (u32)row.narrow_hessian) : 0;
  }
  bool may_overflow = row.is_too_large;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    may_overflow |= signed_sum_wraps(old_gradients[index], row.narrow_gradient);
    may_overflow |= unsigned_sum_wraps(old_hessians[index], row.narrow_hessian);
  }
  if (!may_overflow) return;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    add_overflow(histogram, GRADIENT_CHANNEL * PLANE_CELLS, targets[index], old_gradients[index], row.gradient);
    if (CHANNELS == 3) {
      add_overflow(histogram, HESSIAN_CHANNEL * PLANE_CELLS, targets[index], old_hessians[index], row.hessian);
    }
  }
}

// Adds a row to the 16 features whose bins are the bytes of `bins`.
//
// With a whole tile, a feature's cells all lie in one bank of shared memory, and a warp has 16 rows. If all took their
// features in the same order, they would queue at the same banks. So at step s a thread takes feature s ^ flip, with
// another flip for each of the rows, and the warp's 32 atomics fall in 32 banks whatever the data.
__device__ __forceinline__ void add_row(u32* cells, u64* histogram, uint4 bins, float gradient, float hessian) {
  const int part_of_row = threadIdx.x % THREADS_PER_ROW;
  const u32 row_in_block = threadIdx.x / THREADS_PER_ROW;
  const int word_flip = row_in_block % 4;
  const int byte_flip = row_in_block / 4 % 4;
  const int first_feature = part_of_row * BINS_PER_LOAD + word_flip * 4 + byte_flip;  // the one of step 0
  const uint4 flipped = flip_words(bins, word_flip);
  const u32 words[4] = {flipped.x, flipped.y, flipped.z, flipped.w};
  const Addends addends = make_addends(gradient, hessian);
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const u32 four_bins = flip_bytes(words[word], byte_flip);
    u32 targets[4];
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const int step = word * 4 + byte;
      // The step is below SPAN, so it changes the cell's feature and leaves its bin.
      targets[byte] = (byte_of(four_bins, byte) * SPAN + first_feature) ^ step;
    }
    add_to_four_cells(cells, histogram, targets, addends);
  }
}

// Adds the rows that `list` has from `start` up to `stop`. A null list stands for 0, 1, 2 and so on. This thread's bins
// of a row are at `bins[row * row_pitch]`.
//
// To hide the wait for memory, a row's number is fetched two turns ahead, and its bins and derivatives one turn ahead.
__device__ __forceinline__ void add_rows(u32* cells, u64* histogram, const int* __restrict__ list, int start, int stop,
                                         const uint4* __restrict__ bins, int row_pitch,
                                         const float2* __restrict__ derivatives, float2 scales) {
  const u32 rows_per_turn = blockDim.x / THREADS_PER_ROW;
  auto row_at = [&](u32 index) {
    index = min(index, (u32)stop - 1);  // Fetching ahead must stay within the list.
    return list ? list[index] : (int)index;
  };
  u32 index = start + threadIdx.x / THREADS_PER_ROW;
  int next_row = row_at(index);
  uint4 next_bins = bins[(i64)next_row * row_pitch];
  float2 next_derivatives = derivatives[next_row];
  next_row = row_at(index + rows_per_turn);
  for (; index < stop; index += rows_per_turn) {
    const uint4 row_bins = next_bins;
    const float2 row_derivatives = next_derivatives;
    next_bins = bins[(i64)next_row * row_pitch];
    next_derivatives = derivatives[next_row];
    next_row = row_at(index + 2 * rows_per_turn);
    const float gradient = row_derivatives.x * scales.x;
    const float hessian = CHANNELS == 3 ? row_derivatives.y * scales.y : 0.f;
    add_row(cells, histogram, row_bins, gradient, hessian);
  }
}

__device__ __forceinline__ void clear_cells(u32* cells) {
#pragma unroll 1
  for (int cell = threadIdx.x; cell < CHANNELS * SHARED_PLANE_CELLS; cell += blockDim.x) {
    cells[cell] = empty_cell(cell / SHARED_PLANE_CELLS);
  }
}

// Adds the cells to the pool, and leaves them empty for the next task.
__device__ __forceinline__ void flush_cells(u32* cells, u64* histogram) {
  for (int cell = threadIdx.x; cell < SHARED_PLANE_CELLS; cell += blockDim.x) {
    const bool has_rows = cells[COUNT_CHANNEL * SHARED_PLANE_CELLS + cell] != 0;
    if (!has_rows) continue;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
      u32& stored = cells[channel * SHARED_PLANE_CELLS + cell];
      const i64 sum = (i64)stored - empty_cell(channel);
      atomicAdd(histogram + channel * PLANE_CELLS + pool_cell(cell), (u64)sum);
      stored = empty_cell(channel);
    }
  }
}

// The rows that one block sums: a part of one tree slot's list.
struct Share {
  u32 tree_slot;  // n_tree_slots if no rows are left for the block
  u32 part;
  u32 part_length;
};

// Cuts all slots' lists into at most `n_parts` parts of one length, at least `min_share`, and finds the given one.
__device__ __forceinline__ Share find_share(const Settings& settings, const TreeState* tree_states, u32 part,
                                            u32 n_parts, int min_share) {
  constexpr i64 LONGEST_LIST = 0x7fffffff;
  const int n_full_parts = n_parts - settings.n_tree_slots + 1;  // Each list's last part may be nearly empty.
  i64 n_listed = 0;
#pragma unroll 1
  for (int tree_slot = 0; tree_slot < settings.n_tree_slots; ++tree_slot) {
    n_listed += tree_states[tree_slot].n_listed;
  }
  const u32 part_length = min(max(divide_rounding_up(n_listed, n_full_parts), (i64)min_share), LONGEST_LIST);
  u32 tree_slot = 0;
  for (; tree_slot < settings.n_tree_slots; ++tree_slot) {
    const u32 n_parts_of_slot = divide_rounding_up(tree_states[tree_slot].n_listed, part_length);
    if (part < n_parts_of_slot) break;
    part -= n_parts_of_slot;
  }
  return {tree_slot, part, part_length};
}

// The last task whose rows begin at or before that place in the list, by binary search.
__device__ __forceinline__ int find_task(const HistogramTask* tasks, int n_tasks, int place) {
  int task = 0;
  for (int step = MAX_WAVE_WIDTH; step > 0; step /= 2) {
    if (task + step < n_tasks && tasks[task + step].start <= place) task += step;
  }
  return task;
}

// Adds each task's rows to its histogram, which `route_rows` has cleared.
//
// The grid has one axis, which is [part][span], with at least one part for each tree slot. A block sums one span of
// features for one part of a slot's list of rows, which may reach over several tasks. THREADS_PER_ROW neighbouring
// threads share a row. The launch gives the block shared memory for its cells.
extern "C" __global__ void __launch_bounds__(1024, 1) build_histograms(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,            // [tree slot]
    const HistogramTask* tasks,                       // [tree slot][task]
    const uint4* __restrict__ by_row,        // [training row][position], with BINS_PER_LOAD bins in each element
    const float2* __restrict__ derivatives,  // [output][training row]: the gradient and the hessian
    const int* __restrict__ root_rows,       // the drawn rows, or null without row sampling
    const int* __restrict__ row_lists,       // [tree slot][list_length]: the rows of each task in turn
    i64 list_length,
    int min_share,                           // the fewest rows that are worth a block
    u64* pool                                // the histograms, as in layout.cu
) {
  extern __shared__ u64 shared_memory[];
  u32* cells = (u32*)shared_memory;
  const int n_spans = divide_rounding_up(settings.tree_features, SPAN);
  const int first_position = blockIdx.x % n_spans * SPAN;
  const Share share = find_share(settings, tree_states, blockIdx.x / n_spans, gridDim.x / n_spans, min_share);
  if (share.tree_slot == settings.n_tree_slots) return;

  const TreeState& tree_state = tree_states[share.tree_slot];
  const int* root_list = draws_rows(settings) ? root_rows : nullptr;
  const int* list = tree_state.first_new == ROOT ? root_list : row_lists + share.tree_slot * list_length;
  const float2 scales = make_float2(tree_state.gradient_scale, tree_state.hessian_scale);
  const int row_pitch = LOADS_PER_TILE * count_tiles(settings);
  derivatives += (i64)output_of(settings, loop_state, share.tree_slot) * settings.n_train;
  by_row += first_position / BINS_PER_LOAD + threadIdx.x % THREADS_PER_ROW;
  tasks += wave_offset(settings, share.tree_slot);

  int start = share.part * share.part_length;
  const int share_stop = min((share.part + 1) * share.part_length, (u32)tree_state.n_listed);
  int task = find_task(tasks, tree_state.n_tasks, start);
  clear_cells(cells);
  for (; start < share_stop; ++task) {
    const bool is_last_task = task + 1 >= tree_state.n_tasks;
    const int stop = is_last_task ? share_stop : min(share_stop, tasks[task + 1].start);
    if (stop == start) continue;  // In a distributed fit, a worker may have none of a node's rows.
    u64* histogram = pool + histogram_offset(settings, share.tree_slot, tasks[task].node, first_position / TILE);
    histogram += first_position % TILE;
    __syncthreads();
    add_rows(cells, histogram, list, start, stop, by_row, row_pitch, derivatives, scales);
    __syncthreads();
    flush_cells(cells, histogram);
    start = stop;
  }
}
