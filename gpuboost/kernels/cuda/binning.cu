// What finding the edges needs: a feature's distinct values, its values in order, and the rows in each of its bins.
//
// The variant sets `Feature`, which is float or double. A parameter called `block` is a part of the matrix of features.

constexpr u64 NO_VALUE = ~0ull;  // in a free slot of a hash table. These are the bits of a NaN, which is never stored.

// Other blocks may be updating the cell, and CUDA's memory model lets only a volatile load overlap with their atomics.
template <class Cell>
__device__ inline Cell load_during_atomics(const Cell* cell) {
  return *(const volatile Cell*)cell;
}

// The twin of `flush` in kernels/arrays.py: a negative zero and a float32 subnormal become zero.
__device__ inline Feature flush(Feature value) {
  constexpr bool IS_FLOAT32 = sizeof(Feature) == sizeof(float);
  constexpr float SMALLEST_NORMAL = 0x1p-126f;
  const bool is_zero = IS_FLOAT32 ? fabsf(value) < SMALLEST_NORMAL : value == 0;
  return is_zero ? 0 : value;
}

// Puts a key into a hash table of DISTINCT_SLOTS, by linear probing, and counts it if it is new.
__device__ inline void insert_key(u64* table, int* count, u64 key) {
  const u32 high_half = key >> 32;
  const u32 low_half = key;
  const u32 home = combine(high_half, low_half);
#pragma unroll 1
  for (int probe = 0; probe < DISTINCT_SLOTS; ++probe) {
    u64* slot = table + (home + probe) % DISTINCT_SLOTS;
    u64 found = load_during_atomics(slot);  // A slot never changes once set, so at worst this is a stale NO_VALUE.
    if (found == NO_VALUE) found = atomicCAS(slot, NO_VALUE, key);
    const bool is_new = found == NO_VALUE;
    if (is_new) atomicAdd(count, 1);
    if (is_new || found == key) break;
  }
}

// Collects the distinct values of each listed feature, besides NaN. A feature is left alone once it has more than
// `limit`.
//
// The grid has any number of blocks. A thread takes one listed feature of one row at a time.
extern "C" __global__ void collect_distinct(
    const Feature* block,  // [row][feature]
    int n_rows,
    int n_features,
    const int* listed,     // [n_listed]: the features to look at
    int n_listed,
    int limit,
    u64* tables,           // [n_listed][DISTINCT_SLOTS]: the values, as the bits of doubles
    int* counts            // [n_listed]
) {
  for (i64 cell = thread_in_grid(); cell < (i64)n_rows * n_listed; cell += threads_in_grid()) {
    const int index = cell % n_listed;
    if (load_during_atomics(counts + index) > limit) continue;
    const i64 row = cell / n_listed;
    const Feature value = block[row * n_features + listed[index]];
    if (is_nan(value)) continue;
    insert_key(tables + (i64)index * DISTINCT_SLOTS, counts + index, __double_as_longlong(flush(value)));
  }
}

// Readies columns for sorting, in place: a missing value is counted, and becomes infinity so that it comes last.
//
// The grid has any number of blocks. A thread takes one value at a time.
extern "C" __global__ void prepare_sort(
    Feature* columns,  // [column][row]
    int n_columns,
    int n_rows,
    int* n_missing     // [column]
) {
  for (i64 cell = thread_in_grid(); cell < (i64)n_columns * n_rows; cell += threads_in_grid()) {
    const Feature value = columns[cell];
    const bool is_missing = is_nan(value);
    if (is_missing) atomicAdd(n_missing + cell / n_rows, 1);
    columns[cell] = is_missing ? infinity() : flush(value);
  }
}

// The twin of `is_smooth` in kernels/portable/columns.py. A column's count stays 0 if it is smooth.
//
// The grid has any number of blocks. A thread takes one value at a time, with the gaps above it.
extern "C" __global__ void find_flaws(
    const Feature* columns,   // [column][row], rising
    int n_columns,
    int n_rows,
    const int* n_present,     // [column]
    const int* longest_runs,  // [column]
    int n_neighbours,
    double wide_factor,
    int* n_flaws              // [column]. A column is left alone once it has one.
) {
  for (i64 cell = thread_in_grid(); cell < (i64)n_columns * n_rows; cell += threads_in_grid()) {
    const int column = cell / n_rows;
    const int n_above = n_present[column] - 1 - cell % n_rows;
    if (n_above < 0 || load_during_atomics(n_flaws + column) > 0) continue;
    const Feature* values = columns + cell;
    const int longest_run = longest_runs[column];
    bool is_flaw = values[0] == 0 || (n_above >= longest_run && values[longest_run] == values[0]);
    if (n_above > n_neighbours) {
      // Of these n_neighbours + 1 gaps, the first and the last are each compared with all the others.
      const double lowest = values[0];
      const double inner_low = values[1];
      const double inner_high = values[n_neighbours];
      const double highest = values[n_neighbours + 1];
      is_flaw |= inner_low - lowest >= wide_factor * (highest - inner_low);
      is_flaw |= highest - inner_high >= wide_factor * (inner_high - lowest);
    }
    if (is_flaw) atomicAdd(n_flaws + column, 1);
  }
}

// The twin of `values_beside_quantiles` in kernels/portable/columns.py.
//
// The grid has any number of blocks. A thread takes one edge at a time.
extern "C" __global__ void read_quantiles(
    const Feature* __restrict__ columns,  // [column][row], rising
    int n_rows,
    const int* __restrict__ listed,       // [n_listed]: the columns to look at
    int n_listed,
    const int* __restrict__ n_present,    // [n_listed]
    const int* __restrict__ edge_starts,  // [n_listed and one more]
    int most_edges,                       // of any column
    Feature* __restrict__ below,          // [edge]
    Feature* __restrict__ above           // [edge]
) {
  for (i64 item = thread_in_grid(); item < (i64)n_listed * most_edges; item += threads_in_grid()) {
    const int index = item / most_edges;
    const int bins_below = item % most_edges + 1;
    const int n_bins = edge_starts[index + 1] - edge_starts[index] + 1;
    if (bins_below >= n_bins) continue;
    const Feature* values = columns + (i64)listed[index] * n_rows;
    int row = (i64)n_present[index] * bins_below / n_bins;
    const Feature upper = values[row];
#pragma unroll 1
    while (row > 0 && values[row] == upper) --row;
    const int edge = edge_starts[index] + bins_below - 1;
    below[edge] = values[row];
    above[edge] = upper;
  }
}

// Adds a block's rows to the counts of their bins.
//
// The grid has any number of blocks. A thread takes one value at a time.
extern "C" __global__ void count_by_bin(
    const Feature* __restrict__ block,    // [row][feature]
    int n_rows,
    int n_features,
    const Feature* __restrict__ edges,    // [edge]
    const int* __restrict__ edge_starts,  // [feature and one more]
    int* counts                           // [bin of any feature]
) {
  constexpr int BINS_BEYOND_EDGES = 2;  // the one above a feature's last edge, and the one for missing values
  for (i64 cell = thread_in_grid(); cell < (i64)n_rows * n_features; cell += threads_in_grid()) {
    const int feature = cell % n_features;
    const int first_bin = edge_starts[feature] + BINS_BEYOND_EDGES * feature;
    atomicAdd(counts + first_bin + find_bin({edges, edge_starts}, feature, block[cell]), 1);
  }
}
