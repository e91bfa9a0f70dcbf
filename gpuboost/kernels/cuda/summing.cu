// What the histograms of packs and of entries share: 32-bit cells in shared memory, and sharing out the listed rows.
//
// The variant sets CHANNELS, which is 2 when the count serves as the hessian and otherwise 3.

extern __shared__ u64 shared_memory[];

// Shared cells are unsigned, so those of gradients start in the middle of their range, where sums of either sign seldom
// wrap.
__device__ inline u32 empty_cell(int channel) { return channel == GRADIENT_CHANNEL ? 0x80000000u : 0; }

// `cells` is [channel][n_cells]. Every thread of the block must call it.
__device__ __forceinline__ void clear_shared_cells(u32* cells, int n_cells) {
  __syncthreads();  // The previous task's cells may still be on their way to the pool.
#pragma unroll 1
  for (int cell = threadIdx.x; cell < n_cells; cell += blockDim.x) {
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
      cells[channel * n_cells + cell] = empty_cell(channel);
    }
  }
  __syncthreads();
}

// `cell` points into the first channel.
__device__ __forceinline__ Sums read_shared_cell(const u32* cell, int n_cells) {
  const i64 gradient = (i64)cell[GRADIENT_CHANNEL * n_cells] - empty_cell(GRADIENT_CHANNEL);
  return {(int)cell[COUNT_CHANNEL * n_cells], gradient, CHANNELS == 3 ? cell[HESSIAN_CHANNEL * n_cells] : 0};
}

__device__ __forceinline__ void add_to_pool(const Histogram<u64>& histogram, int cell, const Sums& sums) {
  atomicAdd(histogram.at(COUNT_CHANNEL, cell), (u64)sums.n_rows);
  atomicAdd(histogram.at(GRADIENT_CHANNEL, cell), (u64)sums.gradient);
  if (CHANNELS == 3) atomicAdd(histogram.at(HESSIAN_CHANNEL, cell), (u64)sums.hessian);
}

// Every lane of the warp must call it.
__device__ __forceinline__ void add_totals_of_warp(const Histogram<u64>& histogram, const Sums& own) {
  const Sums sums = sum_up_to_lane(own);
  if (lane_in_warp() == WARP_SIZE - 1 && sums.n_rows != 0) add_to_pool(histogram, TOTAL_CELL, sums);
}

// The rows of a tree's tasks, of which a wave after the root's has `own_list`. Null stands for 0, 1, 2 and so on.
__device__ __forceinline__ const int* find_list(const Settings& settings, const TreeState& tree_state,
                                                const int* root_rows, const int* own_list) {
  if (tree_state.first_new != ROOT) return own_list;
  return draws_rows(settings) ? root_rows : nullptr;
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

// Calls `sum(node, start, stop)` for each task that has rows in the share. `tasks` is [tree slot][task].
template <class Sum>
__device__ __forceinline__ void for_each_task(const Settings& settings, const Share& share, const TreeState& tree_state,
                                              const HistogramTask* tasks, Sum sum) {
  tasks += wave_offset(settings, share.tree_slot);
  int start = share.part * share.part_length;
  const int share_stop = min((share.part + 1) * share.part_length, (u32)tree_state.n_listed);
  for (tasks += find_task(tasks, tree_state.n_tasks, start); start < share_stop; ++tasks) {
    const int stop = min(share_stop, tasks->start + tasks->count);
    if (stop == start) continue;  // In a distributed fit, a worker may have none of a node's rows.
    sum(tasks->node, start, stop);
    start = stop;
  }
}
