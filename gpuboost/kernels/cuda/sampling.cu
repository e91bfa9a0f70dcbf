// The rows that a round draws.

// The number by which one of the present round's samples draws its rows. In boosting it is the round's own.
__device__ inline i64 draw_number(const Settings& settings, const LoopState* loop_state, int sample) {
  return (current_round(settings, loop_state) * settings.n_outputs + sample) / settings.trees_per_draw;
}

// A row is drawn once for each of the rising limits that its hash reaches.
__device__ inline int count_reached_limits(const Settings& settings, const u32* draw_limits, u32 hash) {
  int count = 0;
  while (count < settings.n_draw_limits && hash >= draw_limits[count]) {
    ++count;
  }
  return count;
}

// At the start of a round, counts each training row's draws in each sample, and lists the row that often for the root,
// in any order.
//
// The grid is (any number of blocks, samples). A block takes ROWS_PER_THREAD rows for each thread at a time, and takes
// room in the list for all of them with one atomic.
extern "C" __global__ void draw_rows(
    const Settings settings,
    const LoopState* loop_state,
    const u32* draw_limits,  // [n_draw_limits]
    const u32* row_numbers,  // [training row]: its number among all workers' rows, or null with one worker
    const double* target,    // [target][row]
    u8* draws,               // [sample][training row]
    int* n_drawn,            // [sample]: the length of its list so far
    int* root_rows,          // [sample][root_list_length]
    i64 root_list_length
) {
  __shared__ int block_start;
  if (!loop_state->new_round) return;
  const int sample = blockIdx.y;
  const u32 key = derive_key(settings.seed, ROW_SAMPLE, draw_number(settings, loop_state, sample));
  target += target_offset(settings, sample);
  draws += draw_offset(settings, sample);
  root_rows += sample * root_list_length;
  const i64 block_rows = blockDim.x * ROWS_PER_THREAD;
  for (i64 first = blockIdx.x * block_rows; first < settings.n_train; first += gridDim.x * block_rows) {
    const i64 stop = min(first + block_rows, (i64)settings.n_train);
    int thread_draws = 0;
    for (i64 row = first + threadIdx.x; row < stop; row += blockDim.x) {
      const u32 row_number = row_numbers ? row_numbers[row] : row;
      const bool is_missing = settings.has_missing_targets && target[row] != target[row];
      const int n_draws = is_missing ? 0 : count_reached_limits(settings, draw_limits, combine(key, row_number));
      draws[row] = n_draws;
      thread_draws += n_draws;
    }

    const Scan scan = scan_block(thread_draws);
    if (threadIdx.x == 0) block_start = atomicAdd(&n_drawn[sample], scan.total);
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
