// Features to bins. `Feature` is float or double; blocks of features are row-major.

constexpr u64 NO_VALUE = ~0ull;  // a NaN, which is never stored

// Other blocks may be updating the cell, and CUDA's memory model lets only a volatile load overlap with their atomics.
template <class Cell>
__device__ inline Cell load_during_atomics(const Cell* cell) {
  return *(const volatile Cell*)cell;
}

// arrays.py's `flush`: a negative zero and a float32 subnormal become zero.
__device__ inline Feature flush(Feature value) {
  const bool is_zero = sizeof(Feature) == 4 ? fabsf(value) < 0x1p-126f : value == 0;
  return is_zero ? 0 : value;
}

// Collects each listed column's values, as the bits of doubles, in a hash table of DISTINCT_SLOTS.
// A column is left alone once it has more than `limit`.
extern "C" __global__ void collect_distinct(const Feature* block, int n_rows, int n_features, const int* listed,
                                            int n_listed, int limit, u64* tables, int* counts) {
  for (i64 cell = thread_in_grid(); cell < (i64)n_rows * n_listed; cell += threads_in_grid()) {
    const int column = cell % n_listed;
    if (load_during_atomics(counts + column) > limit) continue;
    const Feature value = block[cell / n_listed * n_features + listed[column]];
    if (value != value) continue;
    const u64 key = __double_as_longlong(flush(value));
    u64* table = tables + (i64)column * DISTINCT_SLOTS;
    const u32 home = combine(key >> 32, key);
#pragma unroll 1
    for (int probe = 0; probe < DISTINCT_SLOTS; ++probe) {
      u64* slot = table + (home + probe) % DISTINCT_SLOTS;
      u64 found = load_during_atomics(slot);  // A slot never changes once set, so at worst this is a stale NO_VALUE.
      if (found == NO_VALUE) found = atomicCAS(slot, NO_VALUE, key);
      if (found == NO_VALUE) atomicAdd(counts + column, 1);
      if (found == NO_VALUE || found == key) break;
    }
  }
}

// Readies `columns`, which is [column][row], for sorting: a missing value is counted, and becomes infinity.
extern "C" __global__ void prepare_sort(Feature* columns, int n_columns, int n_rows, int* n_missing) {
  for (i64 cell = thread_in_grid(); cell < (i64)n_columns * n_rows; cell += threads_in_grid()) {
    const Feature value = columns[cell];
    const bool is_missing = value != value;
    if (is_missing) atomicAdd(n_missing + cell / n_rows, 1);
    columns[cell] = is_missing ? __int_as_float(0x7f800000) : flush(value);
  }
}

// Patches of TILE rows by TILE features turn in shared memory, so that reads and writes are both contiguous
// and a warp searches one feature's edges. A block keeps to a strip of features while it can.
extern "C" __global__ void bin_block(const Feature* __restrict__ block, int n_rows, int n_features,
                                     const Feature* __restrict__ edges, i64 first_row, i64 column_length,
                                     u8* __restrict__ by_column) {
  __shared__ Feature patch[TILE][TILE + 1];
  const int place = threadIdx.x % WARP, warp = threadIdx.x / WARP, n_warps = blockDim.x / WARP;
  const i64 patches_down = (n_rows + TILE - 1) / TILE, n_patches = patches_down * ((n_features + TILE - 1) / TILE);
  for (i64 index = blockIdx.x; index < n_patches; index += gridDim.x) {
    const int top = index % patches_down * TILE, left = index / patches_down * TILE;
    __syncthreads();
#pragma unroll 1
    for (int row = warp; row < TILE && top + row < n_rows; row += n_warps)
      if (left + place < n_features) patch[row][place] = block[(i64)(top + row) * n_features + left + place];
    __syncthreads();
    if (top + place >= n_rows) continue;
    for (int column = warp; column < TILE && left + column < n_features; column += n_warps) {
      const Feature value = patch[place][column];
      const Feature* own_edges = edges + (i64)(left + column) * N_BINS;
      int below = 0;
      for (int step = N_BINS / 2; step; step /= 2) below += own_edges[below + step - 1] < value ? step : 0;
      by_column[(left + column) * column_length + first_row + top + place] = value != value ? MISSING_BIN : below;
    }
  }
}
