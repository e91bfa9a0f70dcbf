// The rows that a round draws.

// A row is drawn once for each of the rising limits that its hash reaches.
__device__ inline int count_reached_limits(const Settings& settings, const u32* draw_limits, u32 hash) {
  int count = 0;
  while (count < settings.n_draw_limits && hash >= draw_limits[count]) {
    ++count;
  }
  return count;
}

// At the start of a round, counts each training row's draws, and lists the row that often for the root, in any order.
//
// The grid has any number of blocks. A block takes ROWS_PER_THREAD rows for each thread at a time, and takes room in
// the list for all of them with one atomic.
extern "C" __global__ void draw_rows(
    const Settings settings,
    LoopState* loop_state,
    const u32* draw_limits,  // [n_draw_limits]
    const u32* row_numbers,  // [training row]: its number among all workers' rows, or null with one worker
    u8* draws,               // [training row]
    int* root_rows           // [draw]
) {
  __shared__ int block_start;
  if (!loop_state->new_round) return;
  const u32 key = derive_key(settings.seed, ROW_SAMPLE, current_round(settings, loop_state));
  const i64 block_rows = blockDim.x * ROWS_PER_THREAD;
  for (i64 first = blockIdx.x * block_rows; first < settings.n_train; first += gridDim.x * block_rows) {
    const i64 stop = min(first + block_rows, (i64)settings.n_train);
    int thread_draws = 0;
    for (i64 row = first + threadIdx.x; row < stop; row += blockDim.x) {
      const u32 row_number = row_numbers ? row_numbers[row] : row;
      const int n_draws = count_reached_limits(settings, draw_limits, combine(key, row_number));
      draws[row] = n_draws;
      thread_draws += n_draws;
    }

    const Scan scan = scan_block(thread_draws);
    if (threadIdx.x == 0) block_start = atomicAdd(&loop_state->n_drawn, scan.total);
    __syncthreads();

    int place = block_start + scan.before;
    for (i64 row = first + threadIdx.x; row < stop; row += blockDim.x) {
#pragma unroll 1
      for (int copies_left = draws[row]; copies_left != 0; --copies_left) {
        root_rows[place] = row;
        ++place;
      }
    }
  }
}
