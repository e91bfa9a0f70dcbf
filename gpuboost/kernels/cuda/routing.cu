// Sending rows down a growing tree, and adding a finished tree to their scores.
//
// Rows never move in memory. Routing changes the node number that each holds, and lists those that a histogram needs.

// These and NO_TASK are told by their sign, which takes fewer instructions than a comparison with each.
constexpr int NO_NODE = -1;  // of a row past the last
constexpr int STAYS = -1;    // in place of what a row has stored, if it does not move

// The rows that a thread routes together. Each stage of routing is a loop over them whose loads are independent, so
// the thread has all of those under way at once.
struct RowBatch {
  u32 first_row;
  int node[ROWS_PER_THREAD];
  Route route[ROWS_PER_THREAD];
  int stored[ROWS_PER_THREAD];  // for the feature of the node's split, as `load_stored` gives it
  int task[ROWS_PER_THREAD];    // that of the child
  int place[ROWS_PER_THREAD];   // among the block's rows of that task

  __device__ u32 row(int index) const { return first_row + index * blockDim.x; }
};

// The histogram kernels only add, and routing comes before them in every wave. A block clears a stretch at a time.
__device__ void clear_histograms(const Settings& settings, const Sizes& sizes, int tree_slot,
                                 const HistogramTask* tasks, int n_tasks, u64* pool) {
  const i64 n_words = (i64)count_channels(settings) * sizes.channel_length;
  const int n_stretches = divide_rounding_up(n_words, CLEARED_WORDS);
#pragma unroll 1
  for (int index = blockIdx.x; index < n_tasks * n_stretches; index += gridDim.x) {
    u64* words = find_histogram(settings, sizes, pool, tree_slot, tasks[index / n_stretches].node).cells;
    const i64 first = (i64)(index % n_stretches) * CLEARED_WORDS;
    const int length = min(n_words - first, (i64)CLEARED_WORDS);
#pragma unroll 1
    for (int word = threadIdx.x; word < length; word += blockDim.x) {
      words[first + word] = 0;
    }
  }
}

// While rows are `at_root`, `node_of_row` still holds the nodes of an earlier tree.
__device__ __forceinline__ void load_nodes(RowBatch& batch, const Settings& settings, const NodeId* node_of_row,
                                           bool at_root) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const u32 row = batch.row(index);
    if (row >= settings.n_rows) {
      batch.node[index] = NO_NODE;
    } else {
      batch.node[index] = at_root ? ROOT : node_of_row[row];
    }
  }
}

__device__ __forceinline__ void load_bins(RowBatch& batch, const Route* routes, const BinnedRows& binned) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const int node = batch.node[index];
    const Route route = load_route(routes, max(node, ROOT));
    const bool moves = node >= 0 && route.moves_rows;
    batch.route[index] = route;
    batch.stored[index] = moves ? load_stored<HAS_ENTRIES>(binned, route.locator, batch.row(index)) : STAYS;
  }
}

// Moves the rows to their children, and finds the tasks of the training rows.
__device__ __forceinline__ void move_to_children(RowBatch& batch, const Settings& settings, const Split* splits,
                                                 const int* task_of_node, bool only_count, NodeId* node_of_row) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const u32 row = batch.row(index);
    const Route& route = batch.route[index];
    batch.task[index] = NO_TASK;
    const bool stays = batch.stored[index] < 0;
    if (stays) continue;
    const int code = decode<HAS_ENTRIES>(route.locator, batch.stored[index]);
    const u32 child = child_of(route, splits[batch.node[index]], code);
    if (!only_count) node_of_row[row] = child;
    if (row < settings.n_train) batch.task[index] = task_of_node[child];
  }
}

// A row that has a task takes a place in `block_counts` for each draw.
__device__ __forceinline__ void take_places(RowBatch& batch, const Settings& settings, const u8* draws,
                                            int* block_counts) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const int task = batch.task[index];
    if (task >= 0) batch.place[index] = atomicAdd(&block_counts[task], count_draws(settings, draws, batch.row(index)));
  }
}

// Takes room in the list for the block's rows of each task. Each count is replaced by where that room starts.
__device__ __forceinline__ void reserve_room(int* block_counts, int n_tasks, int* cursors) {
#pragma unroll 1
  for (int task = threadIdx.x; task < n_tasks; task += blockDim.x) {
    if (block_counts[task] != 0) block_counts[task] = atomicAdd(cursors + task, block_counts[task]);
  }
}

__device__ __forceinline__ void list_rows(const RowBatch& batch, const Settings& settings, const u8* draws,
                                          const int* block_starts, int* row_list) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const int task = batch.task[index];
    if (task < 0) continue;
    const u32 row = batch.row(index);
#pragma unroll 1
    for (int copy = count_draws(settings, draws, row); copy != 0; --copy) {
      row_list[block_starts[task] + batch.place[index] + copy - 1] = row;
    }
  }
}

// Clears the tasks' histograms, moves the rows of the expanded nodes one level down, and lists each task's rows, once
// for each draw. Integer sums do not depend on the order of a list, so atomics do the work of a stable partition.
//
// The grid is (any number of blocks, tree slots). A block takes ROWS_PER_THREAD rows for each thread at a time.
// A worker of a distributed fit first runs it with `only_count`, to learn from the cursors how many rows it has itself.
extern "C" __global__ void __launch_bounds__(256, 3) route_rows(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const TreeState* tree_states,          // [tree slot]
    const HistogramTask* tasks,            // [tree slot][task]
    const int* __restrict__ task_of_node,  // [tree slot][node]
    const Route* __restrict__ routes,      // [tree slot][node]
    const Split* __restrict__ splits,      // [logged tree][node]
    const u8* __restrict__ by_column,      // [pack][row]
    const int* __restrict__ entries,       // [entry]
    const i64* __restrict__ entry_starts,  // [row and one more]
    const u8* __restrict__ draws,          // [training row], or null without row sampling
    NodeId* __restrict__ node_of_row,      // [tree slot][row]
    int* cursors,                          // [tree slot][task]: where the task's next row goes in the list
    int* __restrict__ row_lists,           // [tree slot][list_length]
    i64 list_length,
    int only_count,
    u64* pool                              // the histograms, as in layout.cu
) {
  __shared__ int block_counts[2 * MAX_WAVE_WIDTH];  // [task]
  const int tree_slot = blockIdx.y;
  const TreeState& tree_state = tree_states[tree_slot];
  const int n_tasks = tree_state.n_tasks;
  if (n_tasks == 0) return;
  clear_histograms(settings, sizes, tree_slot, tasks + wave_offset(settings, tree_slot), n_tasks, pool);
  if (tree_state.first_new == ROOT) return;  // The root has all drawn rows.

  const bool at_root = tree_state.first_new == ROOT + 1;
  routes += node_offset(settings, tree_slot);
  task_of_node += node_offset(settings, tree_slot);
  node_of_row += (i64)tree_slot * settings.n_rows;
  splits += log_offset(settings, loop_state, tree_slot);
  cursors += wave_offset(settings, tree_slot);
  row_lists += tree_slot * list_length;

  const u32 block_rows = blockDim.x * ROWS_PER_THREAD;
  for (u32 first = blockIdx.x * block_rows; first < settings.n_rows; first += gridDim.x * block_rows) {
    __syncthreads();  // The previous turn may still be reading `block_counts`.
#pragma unroll 1
    for (int task = threadIdx.x; task < n_tasks; task += blockDim.x) {
      block_counts[task] = 0;
    }
    __syncthreads();
    RowBatch batch;
    batch.first_row = first + threadIdx.x;
    load_nodes(batch, settings, node_of_row, at_root);
    load_bins(batch, routes, {by_column, (u32)settings.n_rows, entries, entry_starts});
    move_to_children(batch, settings, splits, task_of_node, only_count, node_of_row);
    take_places(batch, settings, draws, block_counts);
    __syncthreads();
    reserve_room(block_counts, n_tasks, cursors);
    __syncthreads();
    if (!only_count) list_rows(batch, settings, draws, block_counts, row_lists);
  }
}

// Adds the leaves of each grown tree to their rows' scores.
//
// The grid is (any number of blocks, tree slots). A thread takes one row at a time.
extern "C" __global__ void update_scores(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,            // [tree slot]
    const Route* __restrict__ routes,        // [tree slot][node]
    const Node* __restrict__ nodes,          // [logged tree][node]
    const Split* __restrict__ splits,        // [logged tree][node]
    const u8* __restrict__ by_column,        // [pack][row]
    const int* __restrict__ entries,         // [entry]
    const i64* __restrict__ entry_starts,    // [row and one more]
    const NodeId* __restrict__ node_of_row,  // [tree slot][row]
    double* __restrict__ scores              // [output][row]
) {
  const int tree_slot = blockIdx.y;
  if (tree_states[tree_slot].status != GROWN) return;
  routes += node_offset(settings, tree_slot);
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  node_of_row += (i64)tree_slot * settings.n_rows;
  scores += (i64)output_of(settings, loop_state, tree_slot) * settings.n_rows;
  const BinnedRows binned = {by_column, (u32)settings.n_rows, entries, entry_starts};
#pragma unroll 4
  for (i64 row = thread_in_grid(); row < settings.n_rows; row += threads_in_grid()) {
    const int node = last_node(routes, splits, binned, node_of_row, row);
    scores[row] += nodes[node].value;
  }
}
