// Copying, counting and renumbering the entries of a binned matrix. Each grid has any number of blocks.

// Copies some rows' entries. A warp takes one row of the target at a time.
extern "C" __global__ void gather_entries(
    const int* __restrict__ source,         // [entry]
    const i64* __restrict__ source_starts,  // [source's row]
    const int* __restrict__ rows,           // [n_rows]: the source's rows to copy
    i64 n_rows,
    const i64* __restrict__ target_starts,  // [n_rows + 1]
    int* __restrict__ target                // [entry]
) {
  for (i64 row = warp_in_grid(); row < n_rows; row += warps_in_grid()) {
    const i64 source_less_target = source_starts[rows[row]] - target_starts[row];
#pragma unroll 1
    for (i64 entry = target_starts[row] + lane_in_warp(); entry < target_starts[row + 1]; entry += WARP_SIZE) {
      target[entry] = source[entry + source_less_target];
    }
  }
}

extern "C" __global__ void count_entries(
    const int* __restrict__ entries,  // [n_entries]
    i64 n_entries,
    u32* counts                       // [bin]
) {
#pragma unroll 1
  for (i64 entry = thread_in_grid(); entry < n_entries; entry += threads_in_grid()) {
    atomicAdd(counts + entries[entry], 1u);
  }
}

// Gives each entry the target of its bin, which entry_histogram.cu explains.
extern "C" __global__ void aim_entries(
    const int* __restrict__ entries,        // [n_entries]
    i64 n_entries,
    const int* __restrict__ target_of_bin,  // [bin]
    int* __restrict__ entry_targets         // [n_entries]
) {
#pragma unroll 1
  for (i64 entry = thread_in_grid(); entry < n_entries; entry += threads_in_grid()) {
    entry_targets[entry] = target_of_bin[entries[entry]];
  }
}
