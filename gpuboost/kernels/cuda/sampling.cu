// The rows and the features that a round draws.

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

// The feature at a position of the round's draw. The last tile is filled up with copies of the last drawn feature,
// which no search looks at.
__device__ inline int drawn_feature(const Settings& settings, const LoopState* loop_state, int position) {
  position = min(position, settings.tree_features - 1);
  if (settings.tree_features == settings.n_features) return position;
  const u32 key = derive_key(settings.seed, TREE_FEATURES, current_round(settings, loop_state));
  return shuffle(key, position, settings.n_features);
}

// Copies a row's bins of a tile's `features` to `target`, as TILE bytes in two stores.
__device__ __forceinline__ void copy_tile_of_row(const Settings& settings, const u8* by_column, const int* features,
                                                 i64 row, uint4* target) {
  u32 words[TILE / 4] = {};
#pragma unroll
  for (int place = 0; place < TILE; ++place) {
    const u32 bin = by_column[(i64)features[place] * settings.n_rows + row];
    const int byte = place % 4;
    words[place / 4] |= bin << (8 * byte);
  }
  target[0] = make_uint4(words[0], words[1], words[2], words[3]);
  target[1] = make_uint4(words[4], words[5], words[6], words[7]);
}

// At the start of a round, draws its features, and copies their bins to where the histogram kernel reads them by row.
//
// The grid is (any number of blocks, tiles). Tiles count from `first_tile`, since there may be more of them than a
// grid can be high. A thread takes one row at a time.
extern "C" __global__ void draw_features(
    const Settings settings,
    const LoopState* loop_state,
    int first_tile,
    const u8* __restrict__ by_column,  // [feature][row]
    int* drawn_features,               // [position]
    uint4* __restrict__ by_row         // [training row][position], with BINS_PER_LOAD bins in each element
) {
  __shared__ int features[TILE];
  if (!loop_state->new_round) return;
  const int tile = first_tile + blockIdx.y;
  if (threadIdx.x < TILE) {
    const int position = tile * TILE + threadIdx.x;
    features[threadIdx.x] = drawn_feature(settings, loop_state, position);
    if (blockIdx.x == 0) drawn_features[position] = features[threadIdx.x];
  }
  __syncthreads();
  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    uint4* target = by_row + (row * count_tiles(settings) + tile) * LOADS_PER_TILE;
    copy_tile_of_row(settings, by_column, features, row, target);
  }
}
