// The rows and columns that a round draws.

constexpr int ROWS_PER_THREAD = 8;

// Counts each training row's draws, and lists the row that often for the root, in any order.
extern "C" __global__ void draw_rows(const Settings settings, LoopState* loop_state, const u32* draw_limits,
                                     const u32* row_numbers, u8* draws, int* root_rows) {
  __shared__ int block_start;
  if (!loop_state->new_round) return;
  const u32 key = derive_key(settings.seed, ROW_SAMPLE, loop_state->tree / settings.n_outputs);
  const i64 block_rows = blockDim.x * ROWS_PER_THREAD;
  for (i64 first = blockIdx.x * block_rows; first < settings.n_train; first += gridDim.x * block_rows) {
    const i64 stop = min(first + block_rows, (i64)settings.n_train);
    int own_total = 0, block_total;
    for (i64 row = first + threadIdx.x; row < stop; row += blockDim.x) {
      const u32 hash = combine(key, row_numbers ? row_numbers[row] : row);
      int count = 0;
      while (count < settings.n_draw_limits && hash >= draw_limits[count]) ++count;
      draws[row] = count;
      own_total += count;
    }
    int place = block_scan(own_total, block_total);
    if (threadIdx.x == 0) block_start = atomicAdd(&loop_state->n_drawn, block_total);
    __syncthreads();
    place += block_start;
    for (i64 row = first + threadIdx.x; row < stop; row += blockDim.x)
#pragma unroll 1
      for (int copy = draws[row]; copy; --copy) root_rows[place++] = row;
  }
}

// The feature at a position of the round's draw. The last tile is filled up with copies of the last column, which no
// search looks at.
__device__ inline int drawn_feature(const Settings& settings, const LoopState* loop_state, int position) {
  position = min(position, settings.tree_features - 1);
  if (settings.tree_features == settings.n_features) return position;
  const u32 key = derive_key(settings.seed, TREE_COLUMNS, loop_state->tree / settings.n_outputs);
  return shuffle(key, position, settings.n_features);
}

// Gathers the drawn columns' training rows into `by_row`, which is [row][tile][feature of the tile].
// The grid's second axis is the tile, counted from `first_tile`, since there may be more tiles than it can be long.
extern "C" __global__ void draw_columns(const Settings settings, const LoopState* loop_state, int first_tile,
                                        const u8* __restrict__ by_column, int* columns, uint4* __restrict__ by_row) {
  __shared__ int features[TILE];
  if (!loop_state->new_round) return;
  const int tile = first_tile + blockIdx.y;
  if (threadIdx.x < TILE) {
    const int position = tile * TILE + threadIdx.x;
    features[threadIdx.x] = drawn_feature(settings, loop_state, position);
    if (blockIdx.x == 0) columns[position] = features[threadIdx.x];
  }
  __syncthreads();
  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    u32 words[TILE / 4] = {};
#pragma unroll
    for (int place = 0; place < TILE; ++place)
      words[place / 4] |= (u32)by_column[(i64)features[place] * settings.n_rows + row] << 8 * (place % 4);
    uint4* halves = by_row + (row * count_tiles(settings) + tile) * 2;
    halves[0] = make_uint4(words[0], words[1], words[2], words[3]);
    halves[1] = make_uint4(words[4], words[5], words[6], words[7]);
  }
}
