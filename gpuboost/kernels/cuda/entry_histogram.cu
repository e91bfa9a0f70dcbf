// The sparse features' part of the histograms, summed from the listed rows' entries.
//
// The hot cells are those with the most entries. Atomics would queue at them in the pool, so a block sums them in 32
// bits in shared memory, laid out [channel][hot cell]. All other entries go straight to the pool. An entry's target
// says which: it is NO_CELL, or below `n_hot` a hot cell's number, or else `n_hot` plus its cell.
//
// The variant sets CHANNELS. As in histogram.cu, the cells may take all of a block's shared memory.

constexpr int ENTRIES_PER_LOAD = 4;  // that a thread loads before it waits for any

// Where a block adds one task's entries.
struct EntrySink {
  u32* shared_cells;     // [channel][hot cell]
  const int* hot_cells;  // [hot cell]: its cell in the pool
  int n_hot;
  Histogram<u64> histogram;
};

// Adds to the pool what the shared cell cannot hold, which the choice of scales makes rare.
__device__ __forceinline__ void add_to_hot_cell(const EntrySink& sink, int channel, int hot, i64 addend) {
  const u32 old = atomicAdd(sink.shared_cells + channel * sink.n_hot + hot, (u32)addend);
  const u32 stored_sum = old + (u32)addend;
  const i64 lost = old + addend - stored_sum;
  if (lost != 0) atomicAdd(sink.histogram.at(channel, sink.hot_cells[hot]), (u64)lost);
}

__device__ __forceinline__ void add_entry(const EntrySink& sink, int target, const Sums& row) {
  if (target >= sink.n_hot) {
    add_to_pool(sink.histogram, target - sink.n_hot, row);
  } else if (target != NO_CELL) {
    atomicAdd(sink.shared_cells + COUNT_CHANNEL * sink.n_hot + target, 1u);
    add_to_hot_cell(sink, GRADIENT_CHANNEL, target, row.gradient);
    if (CHANNELS == 3) add_to_hot_cell(sink, HESSIAN_CHANNEL, target, row.hessian);
  }
}

// Adds this thread's share of one row's entries, which are the `n_targets` from `targets` on.
__device__ __forceinline__ void add_entries(const EntrySink& sink, const int* __restrict__ targets, int n_targets,
                                            int threads_per_row, const Sums& row) {
  const int place_in_row = threadIdx.x & (threads_per_row - 1);
#pragma unroll 1
  for (int first = place_in_row; first < n_targets; first += ENTRIES_PER_LOAD * threads_per_row) {
    int loaded[ENTRIES_PER_LOAD];
#pragma unroll
    for (int index = 0; index < ENTRIES_PER_LOAD; ++index) {
      const int entry = first + index * threads_per_row;
      loaded[index] = entry < n_targets ? targets[entry] : NO_CELL;
    }
#pragma unroll
    for (int index = 0; index < ENTRIES_PER_LOAD; ++index) {
      add_entry(sink, loaded[index], row);
    }
  }
}

__device__ __forceinline__ void flush_hot_cells(const EntrySink& sink) {
#pragma unroll 1
  for (int hot = threadIdx.x; hot < sink.n_hot; hot += blockDim.x) {
    const Sums sums = read_shared_cell(sink.shared_cells + hot, sink.n_hot);
    if (sums.n_rows != 0) add_to_pool(sink.histogram, sink.hot_cells[hot], sums);
  }
}

// Adds the entries of each task's rows to its histogram, which `route_rows` has cleared. In a fit without packs it also
// sums the totals.
//
// The grid has a block for each part of the lists, and at least one for each tree slot. `threads_per_row` neighbouring
// threads share a row. The launch gives the block shared memory for its cells.
extern "C" __global__ void __launch_bounds__(1024, 1) build_entry_histograms(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const TreeState* tree_states,            // [tree slot]
    const HistogramTask* tasks,              // [tree slot][task]
    const int* __restrict__ entry_targets,   // [entry]
    const i64* __restrict__ entry_starts,    // [row and one more]
    const int* __restrict__ hot_cells,       // [n_hot]
    int n_hot,
    int threads_per_row,                     // a power of two, and at most a warp
    const float2* __restrict__ derivatives,  // [output][training row]: the gradient and the hessian
    const int* __restrict__ root_rows,       // [sample][root_list_length], or null without row sampling
    i64 root_list_length,
    const int* __restrict__ row_lists,       // [tree slot][list_length]: the rows of each task in turn
    i64 list_length,
    int min_share,                           // the fewest rows that are worth a block
    u64* pool                                // the histograms, as in layout.cu
) {
  u32* cells = (u32*)shared_memory;
  const Share share = find_share(settings, tree_states, blockIdx.x, gridDim.x, min_share);
  if (share.tree_slot == settings.n_tree_slots) return;

  const TreeState& tree_state = tree_states[share.tree_slot];
  const int output = output_of(settings, loop_state, share.tree_slot);
  root_rows += sample_of(settings, output) * root_list_length;
  const int* list = find_list(settings, tree_state, root_rows, row_lists + share.tree_slot * list_length);
  const float2 scales = make_float2(tree_state.gradient_scale, tree_state.hessian_scale);
  const bool leads_row = (threadIdx.x & (threads_per_row - 1)) == 0;
  derivatives += (i64)output * settings.n_train;

  for_each_task(settings, share, tree_state, tasks, [&](int node, int start, int stop) {
    const EntrySink sink = {cells, hot_cells, n_hot, find_histogram(settings, sizes, pool, share.tree_slot, node)};
    clear_shared_cells(cells, n_hot);
    Sums totals = {0, 0, 0};
#pragma unroll 1
    for (u32 index = start + threadIdx.x / threads_per_row; index < stop; index += blockDim.x / threads_per_row) {
      const int row = list ? list[index] : index;
      const i64 first_entry = entry_starts[row];
      const int n_entries = entry_starts[row + 1] - first_entry;
      const float2 own = derivatives[row];
      const Sums addends = {1, __float2ll_rn(own.x * scales.x), CHANNELS == 3 ? __float2ll_rn(own.y * scales.y) : 0};
      add_entries(sink, entry_targets + first_entry, n_entries, threads_per_row, addends);
      if (leads_row) totals = totals + addends;
    }
    if (sizes.n_packs == 0) add_totals_of_warp(sink.histogram, totals);
    __syncthreads();
    flush_hot_cells(sink);
  });
}
