// The binning that only sparse features or sparse input need.
//
// A sparse block is in CSR form: `block` and `columns` are [stored value], and `row_starts` is [row and one more].

// Bins the dense features of a sparse block into their packs.
//
// The grid has any number of blocks. A thread takes one pack of one row at a time.
extern "C" __global__ void pack_sparse_block(
    const Feature* __restrict__ block,
    const int* __restrict__ columns,
    const int* __restrict__ row_starts,
    int n_rows,
    const Feature* __restrict__ edges,       // [edge]
    const int* __restrict__ edge_starts,     // [feature and one more]
    const PackMember* __restrict__ members,  // [dense feature], by pack
    const int* __restrict__ member_starts,   // [pack and one more]
    int n_packs,
    i64 first_row,                           // where these rows begin in `by_column`
    i64 column_length,
    u8* __restrict__ by_column               // [pack][column_length]
) {
  for (i64 index = thread_in_grid(); index < (i64)n_packs * n_rows; index += threads_in_grid()) {
    const int pack = index / n_rows;
    const int row = index % n_rows;
    const i64 stop = row_starts[row + 1];
    int byte = 0;
#pragma unroll 1
    for (int member = member_starts[pack]; member < member_starts[pack + 1]; ++member) {
      const int feature = members[member].feature;
      const i64 found = find_first_at_least(columns, row_starts[row], stop, feature);
      const bool is_stored = found < stop && columns[found] == feature;
      byte += members[member].stride * find_bin({edges, edge_starts}, feature, is_stored ? block[found] : 0);
    }
    by_column[pack * column_length + first_row + row] = byte;
  }
}

constexpr int NO_ENTRY = -1;

__device__ inline int entry_for(const Edges& edges, const Locator* locators, int feature, Feature value) {
  const Locator locator = locators[feature];
  if (!is_sparse(locator)) return NO_ENTRY;
  const int bin = find_bin(edges, feature, value);
  return bin == locator.common_bin ? NO_ENTRY : locator.start + bin;
}

// Counts the entries of each row of a block, or writes them once `entry_starts` follows from those counts. A dense
// block has null for `columns` and `row_starts`, and its `block` are [row][feature].
//
// The grid has any number of blocks. A warp takes one row at a time.
extern "C" __global__ void list_entries(
    const Feature* __restrict__ block,
    const int* __restrict__ columns,
    const int* __restrict__ row_starts,
    int n_rows,
    int n_features,
    const Feature* __restrict__ edges,     // [edge]
    const int* __restrict__ edge_starts,   // [feature and one more]
    const Locator* __restrict__ locators,  // [feature]
    int* __restrict__ row_lengths,         // [row]
    const i64* __restrict__ entry_starts,  // [row], or null to count
    int* __restrict__ entries              // [entry of the block]
) {
  for (i64 row = warp_in_grid(); row < n_rows; row += warps_in_grid()) {
    const i64 start = row_starts ? row_starts[row] : row * n_features;
    const int length = row_starts ? row_starts[row + 1] - start : n_features;
    int n_entries = 0;
#pragma unroll 1
    for (int first = 0; first < length; first += WARP_SIZE) {
      const int index = first + lane_in_warp();
      int entry = NO_ENTRY;
      if (index < length) {
        const int feature = row_starts ? columns[start + index] : index;
        entry = entry_for({edges, edge_starts}, locators, feature, block[start + index]);
      }
      const int n_up_to_own = sum_up_to_lane<int>(entry != NO_ENTRY);
      if (entry_starts && entry != NO_ENTRY) entries[entry_starts[row] + n_entries + n_up_to_own - 1] = entry;
      n_entries += __shfl_sync(ALL_LANES, n_up_to_own, WARP_SIZE - 1);
    }
    if (lane_in_warp() == 0) row_lengths[row] = n_entries;
  }
}
