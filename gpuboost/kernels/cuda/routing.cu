// Sending rows down a growing tree, and adding a finished tree to their scores.
//
// Rows never move in memory. Routing changes the node number that each holds, and lists those that a histogram needs.

static_assert(ROUTING_THREADS == N_EXPONENTS, "A block of routing must be able to plant a tree.");

// This and NO_TASK are told by their sign, which takes fewer instructions than a comparison with each.
constexpr int STAYS = -1;  // in place of what a row has stored, if it does not move

// The rows that a thread routes together. Each stage of routing is a loop over them without branches, so the thread has
// all of a stage's loads under way at once. The rows lie a constant apart, so one address serves all in each buffer.
struct RowBatch {
  u32 first_row;
  int node[ROWS_PER_THREAD];
  Route route[ROWS_PER_THREAD];
  int stored[ROWS_PER_THREAD];  // for the feature of the node's split, as `load_stored` gives it
  int task[ROWS_PER_THREAD];    // that of the child
  int place[ROWS_PER_THREAD];   // among the block's rows of that task
  int n_draws[ROWS_PER_THREAD];

  __device__ i64 row(int index) const { return (i64)first_row + index * ROUTING_THREADS; }

  __device__ bool is_before(int index, int stop_row) const {
    return index * ROUTING_THREADS < (int)(stop_row - first_row);
  }
};

// The histogram kernels only add, and routing comes before them in every wave. A block clears a stretch at a time.
template <class NodeOfTask>
__device__ void clear_histograms(const Settings& settings, const Sizes& sizes, int tree_slot, int n_tasks,
                                 NodeOfTask node_of_task, u64* pool) {
  const i64 n_words = (i64)count_channels(settings) * sizes.channel_length;
  const int n_stretches = divide_rounding_up(n_words, CLEARED_WORDS);
#pragma unroll 1
  for (int index = blockIdx.x; index < n_tasks * n_stretches; index += gridDim.x) {
    u64* words = find_histogram(settings, sizes, pool, tree_slot, node_of_task(index / n_stretches)).cells;
    const i64 first = (i64)(index % n_stretches) * CLEARED_WORDS;
    const int length = min(n_words - first, (i64)CLEARED_WORDS);
#pragma unroll 1
    for (int word = threadIdx.x; word < length; word += blockDim.x) {
      words[first + word] = 0;
    }
  }
}

// While rows are `at_root`, `node_of_row` still holds the nodes of an earlier tree. Rows past the last get the root.
__device__ __forceinline__ void load_nodes(RowBatch& batch, const Settings& settings, const NodeId* node_of_row,
                                           bool at_root) {
  const int n_with_nodes = at_root ? 0 : settings.n_rows;
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    batch.node[index] = batch.is_before(index, n_with_nodes) ? node_of_row[batch.row(index)] : ROOT;
  }
}

__device__ __forceinline__ void load_bins(RowBatch& batch, const Route* routes, const BinnedRows& binned) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const Route route = load_route(routes, batch.node[index]);
    const bool moves = batch.is_before(index, binned.n_rows) && route.moves_rows;
    batch.route[index] = route;
    batch.stored[index] = moves ? load_stored<HAS_ENTRIES>(binned, route.locator, batch.row(index)) : STAYS;
  }
}

// Moves the rows to their children, and finds the tasks of the training rows.
__device__ __forceinline__ void move_to_children(RowBatch& batch, const Settings& settings, const Split* splits,
                                                 const int* task_of_node, bool only_count, NodeId* node_of_row) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const Route& route = batch.route[index];
    const u8 code = decode<HAS_ENTRIES>(route.locator, batch.stored[index]);
    const u32 child = child_of(route, splits[batch.node[index]], code);
    batch.node[index] = child;
  }
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const bool moves = batch.stored[index] >= 0;
    const u32 child = batch.node[index];
    if (moves && !only_count) node_of_row[batch.row(index)] = child;
    batch.task[index] = moves && batch.is_before(index, settings.n_train) ? task_of_node[child] : NO_TASK;
  }
}

// A row that has a task takes a place in `block_counts` for each draw.
__device__ __forceinline__ void take_places(RowBatch& batch, const Settings& settings, const u8* draws,
                                            int* block_counts) {
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    batch.n_draws[index] = batch.task[index] >= 0 ? count_draws(settings, draws, batch.row(index)) : 0;
  }
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    const int n_draws = batch.n_draws[index];
    if (n_draws != 0) batch.place[index] = atomicAdd(&block_counts[batch.task[index]], n_draws);
  }
}

// Takes room in the list for the block's rows of each task. Each count is replaced by where that room starts.
__device__ __forceinline__ void reserve_room(int* block_counts, int n_tasks, int* cursors) {
#pragma unroll 1
  for (int task = threadIdx.x; task < n_tasks; task += blockDim.x) {
    if (block_counts[task] != 0) block_counts[task] = atomicAdd(cursors + task, block_counts[task]);
  }
}

// Each turn lists one more copy of the rows that were drawn so often. Only a bootstrap needs more than one.
__device__ __forceinline__ void list_rows(const RowBatch& batch, const int* block_starts, int* row_list) {
  int most_draws = 0;
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD; ++index) {
    most_draws = max(most_draws, batch.n_draws[index]);
  }
#pragma unroll 1
  for (int copy = 0; copy < most_draws; ++copy) {
#pragma unroll
    for (int index = 0; index < ROWS_PER_THREAD; ++index) {
      if (copy >= batch.n_draws[index]) continue;
      row_list[(u32)(block_starts[batch.task[index]] + batch.place[index] + copy)] = batch.row(index);
    }
  }
}

// Clears the tasks' histograms, moves the rows of the expanded nodes one level down, and lists each task's rows, once
// for each draw. Integer sums do not depend on the order of a list, so atomics do the work of a stable partition.
//
// The grid is (any number of blocks, tree slots). A block takes ROWS_PER_THREAD rows for each thread at a time.
// A worker of a distributed fit first runs it with `only_count`, to learn from the cursors how many rows it has itself.
//
// A root has no rows to move. So with `plants`, once no tree is growing, the first block of each slot plants the next
// tree while all clear its histogram. With `only_plant` as well, planting is all that happens.
extern "C" __global__ void __launch_bounds__(ROUTING_THREADS, 3) route_rows(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    int plants,
    int only_plant,
    u32* exponent_counts,                  // [output][gradient or hessian][exponent field]
    TreeState* tree_states,                // [tree slot]
    HistogramTask* tasks,                  // [tree slot][task]
    Node* nodes,                           // [logged tree][node]
    const int* __restrict__ task_of_node,  // [tree slot][node]
    Route* routes,                         // [tree slot][node]
    const Split* __restrict__ splits,      // [logged tree][node]
    const u8* __restrict__ by_column,      // [pack][row]
    const int* __restrict__ entries,       // [entry]
    const i64* __restrict__ entry_starts,  // [row and one more]
    const u8* __restrict__ draws,          // [sample][training row], or null without row sampling
    NodeId* __restrict__ node_of_row,      // [tree slot][row]
    int* cursors,                          // [tree slot][task]: where the task's next row goes in the list
    int* __restrict__ row_lists,           // [tree slot][list_length]
    i64 list_length,
    int only_count,
    u64* pool                              // the histograms, as in layout.cu
) {
  __shared__ int block_counts[2 * MAX_WAVE_WIDTH];  // [task]
  const int tree_slot = blockIdx.y;
  if (plants && loop_state->may_plant) {
    if (!gets_next_tree(settings, loop_state, tree_slot)) return;
    const bool leads = blockIdx.x == 0;
    if (leads) plant_tree(settings, loop_state, tree_slot, exponent_counts, tree_states, nodes, routes, tasks);
    if (!only_plant) clear_histograms(settings, sizes, tree_slot, /* n_tasks */ 1, [](int) { return ROOT; }, pool);
    return;
  }
  const TreeState& tree_state = tree_states[tree_slot];
  const int n_tasks = tree_state.n_tasks;
  if (only_plant || n_tasks == 0) return;
  tasks += wave_offset(settings, tree_slot);
  auto node_of_task = [&](int task) { return tasks[task].node; };
  if (!only_count) clear_histograms(settings, sizes, tree_slot, n_tasks, node_of_task, pool);
  if (tree_state.first_new == ROOT) return;  // The root has all drawn rows.

  const bool at_root = tree_state.first_new == ROOT + 1;
  routes = pin_address(routes + node_offset(settings, tree_slot));
  task_of_node = pin_address(task_of_node + node_offset(settings, tree_slot));
  node_of_row += (i64)tree_slot * settings.n_rows;
  splits = pin_address(splits + log_offset(settings, loop_state, tree_slot));
  cursors += wave_offset(settings, tree_slot);
  draws += draw_offset(settings, output_of(settings, loop_state, tree_slot));
  row_lists = pin_address(row_lists + tree_slot * list_length);

  const u32 block_rows = ROUTING_THREADS * ROWS_PER_THREAD;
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
    if (!only_count) list_rows(batch, block_counts, row_lists);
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
  const BinnedRows binned = {by_column, (u32)settings.n_rows, entries, entry_starts};
  const i64 in_log = log_offset(settings, loop_state, tree_slot);
  const GrownTree tree = {routes + node_offset(settings, tree_slot), nodes + in_log, splits + in_log,
                          node_of_row + (i64)tree_slot * settings.n_rows};
  scores += (i64)output_of(settings, loop_state, tree_slot) * settings.n_rows;
#pragma unroll 4
  for (i64 row = thread_in_grid(); row < settings.n_rows; row += threads_in_grid()) {
    scores[row] = add_leaf(scores[row], tree, binned, row);
  }
}
