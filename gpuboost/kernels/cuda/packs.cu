// Binning the dense features of a dense block into their packs.

// The feature that comes so many places after a pack's first, or null if the pack has fewer.
__device__ inline const PackMember* find_member(const PackMember* members, const int* member_starts, int n_packs,
                                                int pack, int rank) {
  if (pack >= n_packs) return nullptr;
  const int member = member_starts[pack] + rank;
  return member < member_starts[pack + 1] ? members + member : nullptr;
}

// The grid has any number of blocks, and each takes one patch of TILE rows by TILE packs at a time. It goes through the
// packs' first features, then their second ones, and so on. A warp reads a row of the patch into shared memory, and
// then bins a feature of it. So reads and writes are both contiguous, and a warp searches one feature's edges. Patches
// are numbered down the rows first, so that a block keeps to the same edges while it can.
extern "C" __global__ void pack_block(
    const Feature* __restrict__ block,       // [row][feature]
    int n_rows,
    int n_features,
    const Feature* __restrict__ edges,       // [edge]
    const int* __restrict__ edge_starts,     // [feature and one more]
    const PackMember* __restrict__ members,  // [dense feature], by pack
    const int* __restrict__ member_starts,   // [pack and one more]
    int n_packs,
    int most_members,                        // of any pack
    i64 first_row,                           // where these rows begin in `by_column`
    i64 column_length,
    u8* __restrict__ by_column               // [pack][column_length]
) {
  __shared__ Feature patch[TILE][TILE + 1];  // [row][pack]. The padding spreads a pack over all banks.
  __shared__ u8 bytes[TILE][TILE];           // [pack][row]. Each belongs to one thread.
  const int lane = lane_in_warp();
  const i64 patches_down = divide_rounding_up(n_rows, TILE);
  const i64 n_patches = patches_down * divide_rounding_up(n_packs, TILE);
  for (i64 index = blockIdx.x; index < n_patches; index += gridDim.x) {
    const int top = index % patches_down * TILE;
    const int left = index / patches_down * TILE;
    for (int rank = 0; rank < most_members; ++rank) {
      const PackMember* read = find_member(members, member_starts, n_packs, left + lane, rank);
      __syncthreads();  // The previous values may still be in use.
#pragma unroll 1
      for (int down = warp_in_block(); read && down < TILE && top + down < n_rows; down += warps_in_block()) {
        patch[down][lane] = block[(i64)(top + down) * n_features + read->feature];
      }
      __syncthreads();
#pragma unroll 1
      for (int across = warp_in_block(); across < TILE && top + lane < n_rows; across += warps_in_block()) {
        const PackMember* member = find_member(members, member_starts, n_packs, left + across, rank);
        if (!member) continue;
        u8& byte = bytes[across][lane];
        const int lower_digits = rank == 0 ? 0 : byte;
        byte = lower_digits + member->stride * find_bin({edges, edge_starts}, member->feature, patch[lane][across]);
        const bool is_last_digit = member->stride * member->radix == member->pack_size;
        if (is_last_digit) by_column[(left + across) * column_length + first_row + top + lane] = byte;
      }
    }
  }
}
