// Rows never move: routing changes their node numbers, and lists those that a histogram needs.

constexpr int ROWS_PER_THREAD = 8;

// The histogram kernel only adds, and this launch comes before it in every wave.
__device__ void clear_histograms(const Settings& settings, int lane, const Task* tasks, int n_tasks, u64* pool) {
  const int n_planes = count_tiles(settings) * count_channels(settings);
#pragma unroll 1
  for (i64 index = blockIdx.x; index < (i64)n_tasks * n_planes; index += gridDim.x) {
    u64* plane = pool + histogram_offset(settings, lane, tasks[index / n_planes].node, 0) + index % n_planes * PLANE;
#pragma unroll 1
    for (int cell = threadIdx.x; cell < PLANE; cell += blockDim.x) plane[cell] = 0;
  }
}

// Moves rows one level down and lists each task's rows, once for each draw. Integer sums do not depend on
// the order of a list, so one pass of atomics does the work of a stable partition.
// A shard first runs it with `only_count`, to learn from the cursors how long its own lists are.
extern "C" __global__ void __launch_bounds__(256, 3)
route_rows(const Settings settings, const LoopState* loop_state, const TreeState* tree_state, const Task* tasks,
           const Route* __restrict__ routes, const Split* __restrict__ splits,
           const u8* __restrict__ by_column, const u8* __restrict__ draws, NodeId* __restrict__ node_of_row,
           int* cursors, int* __restrict__ row_lists, i64 list_length, int only_count, u64* pool) {
  __shared__ int taken[2 * MAX_WAVE_WIDTH];
  const int lane = blockIdx.y, n_tasks = tree_state[lane].n_tasks;
  if (n_tasks == 0) return;
  clear_histograms(settings, lane, tasks + lane * 2 * settings.wave_width, n_tasks, pool);
  if (tree_state[lane].first_new == 0) return;
  const bool from_root = tree_state[lane].first_new == 1;
  routes += (i64)lane * settings.node_capacity;
  node_of_row += (i64)lane * settings.n_rows;
  splits += log_offset(settings, loop_state, lane);
  cursors += lane * 2 * settings.wave_width;
  row_lists += lane * list_length;

  const u32 block_rows = blockDim.x * ROWS_PER_THREAD;
  for (u32 first = blockIdx.x * block_rows; first < settings.n_rows; first += gridDim.x * block_rows) {
    __syncthreads();
#pragma unroll 1
    for (int task = threadIdx.x; task < n_tasks; task += blockDim.x) taken[task] = 0;
    __syncthreads();
    // Each loop's loads are independent, so a thread has all of them under way at once.
    int node[ROWS_PER_THREAD], bin[ROWS_PER_THREAD], task[ROWS_PER_THREAD], place[ROWS_PER_THREAD];
    const u32 own_first = first + threadIdx.x;
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      const u32 row = own_first + k * blockDim.x;
      node[k] = row >= settings.n_rows ? -1 : from_root ? 0 : node_of_row[row];
    }
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      const bool moves = node[k] >= 0 && routes[node[k]].moves;
      bin[k] = moves ? by_column[(i64)routes[node[k]].feature * settings.n_rows + (own_first + k * blockDim.x)] : -1;
    }
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      const u32 row = own_first + k * blockDim.x;
      task[k] = -1;
      if (bin[k] < 0) continue;
      const int child = child_of(routes[node[k]], splits[node[k]], bin[k]);
      if (!only_count) node_of_row[row] = child;
      if (row >= settings.n_train) continue;
      task[k] = routes[child].task;
      if (task[k] >= 0) place[k] = atomicAdd(&taken[task[k]], settings.n_draw_limits ? draws[row] : 1);
    }
    __syncthreads();
#pragma unroll 1
    for (int index = threadIdx.x; index < n_tasks; index += blockDim.x)
      if (taken[index]) taken[index] = atomicAdd(cursors + index, taken[index]);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; ++k) {
      if (task[k] < 0 || only_count) continue;
      const u32 row = own_first + k * blockDim.x;
#pragma unroll 1
      for (int copy = settings.n_draw_limits ? draws[row] : 1; copy--;)
        row_lists[taken[task[k]] + place[k] + copy] = row;
    }
  }
}

extern "C" __global__ void update_scores(const Settings settings, const LoopState* loop_state, const TreeState* tree_state,
                                         const Route* __restrict__ routes, const Node* __restrict__ nodes,
                                         const Split* __restrict__ splits, const u8* __restrict__ by_column,
                                         const NodeId* __restrict__ node_of_row, double* __restrict__ scores) {
  const int lane = blockIdx.y;
  if (tree_state[lane].status != GROWN) return;
  routes += (i64)lane * settings.node_capacity;
  nodes += log_offset(settings, loop_state, lane);
  splits += log_offset(settings, loop_state, lane);
  node_of_row += (i64)lane * settings.n_rows;
  scores += (i64)output_of(settings, loop_state, lane) * settings.n_rows;
#pragma unroll 4
  for (i64 row = thread_in_grid(); row < settings.n_rows; row += threads_in_grid())
    scores[row] += nodes[last_node(settings, routes, splits, by_column, node_of_row, row)].value;
}
