// The features that a round draws, their cells in its histograms, and the packs that those are summed from.

// Gives each drawn dense feature its cells, as kernels/cells.py lays them out. Every thread of the block must call it.
__device__ inline void lay_out_dense_cells(const Settings& settings, const Sizes& sizes, u32 round_key,
                                           const int* dense_features, const int* places, SearchedFeature* searched) {
  int n_cells = sizes.n_sparse_cells;
  for (int first = 0; first < sizes.n_dense; first += blockDim.x) {
    const int index = first + threadIdx.x;
    SearchedFeature* own = index < sizes.n_dense ? searched + places[dense_features[index]] : nullptr;
    if (own) own->draw_position = find_draw_position(settings, round_key, own->feature);
    const bool has_cells = own && is_drawn(settings, *own);
    const Scan scan = scan_block(has_cells ? own->last_bin + 1 : 0);
    if (own) own->first_cell = has_cells ? n_cells + scan.before : NO_CELL;
    n_cells += scan.total;
  }
}

// Tells a pack's members their cells, and says whether any has some.
__device__ inline bool place_members(const RoundPack& pack, const int* places, const SearchedFeature* searched,
                                     PackMember* members) {
  bool has_cells = false;
#pragma unroll 1
  for (int member = pack.first_member; member < pack.stop_member; ++member) {
    members[member].first_cell = searched[places[members[member].feature]].first_cell;
    has_cells |= members[member].first_cell != NO_CELL;
  }
  return has_cells;
}

// Lists the packs that have a drawn feature, and returns their number. The tiles are filled up with copies of pack 0
// that have no members. Every thread of the block must call it.
__device__ inline int list_packs(const Sizes& sizes, const int* member_starts, const int* places,
                                 const SearchedFeature* searched, PackMember* members, RoundPack* round_packs) {
  int n_listed = 0;
  for (int first = 0; first < sizes.n_packs; first += blockDim.x) {
    const int pack = first + threadIdx.x;
    RoundPack own = {pack, 0, 0, NO_CELL};
    if (pack < sizes.n_packs) own = {pack, member_starts[pack], member_starts[pack + 1], NO_CELL};
    const bool is_listed = place_members(own, places, searched, members);
    if (own.stop_member - own.first_member == 1) own.first_cell = members[own.first_member].first_cell;
    const Scan scan = scan_block(is_listed);
    if (is_listed) round_packs[n_listed + scan.before] = own;
    n_listed += scan.total;
  }
#pragma unroll 1
  for (int position = n_listed + threadIdx.x; position < sizes.n_tiles * TILE; position += blockDim.x) {
    round_packs[position] = {0, 0, 0, NO_CELL};
  }
  return n_listed;
}

// At the start of a round, draws its features.
//
// The grid has any number of blocks. They share out the sparse features, and the first one takes all dense ones.
extern "C" __global__ void draw_features(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const int* dense_features,  // [n_dense], rising
    const int* places,          // [feature]: where it stands in `searched`
    const int* member_starts,   // [pack and one more]
    SearchedFeature* searched,  // [place]
    PackMember* members,        // [dense feature], by pack
    RoundPack* round_packs,     // [position]
    int* n_round_packs
) {
  if (!loop_state->new_round) return;
  const u32 round_key = feature_key(settings, loop_state);
  const int n_searched = sizes.n_narrow + sizes.n_wide + sizes.n_categorical;
  for (i64 place = thread_in_grid(); place < n_searched; place += threads_in_grid()) {
    SearchedFeature& own = searched[place];
    if (own.is_sparse) own.draw_position = find_draw_position(settings, round_key, own.feature);
  }
  if (blockIdx.x != 0) return;

  lay_out_dense_cells(settings, sizes, round_key, dense_features, places, searched);
  __syncthreads();
  const int n_listed = list_packs(sizes, member_starts, places, searched, members, round_packs);
  if (threadIdx.x == 0) *n_round_packs = max(n_listed, 1);  // The totals are summed from the first position.
}

// Copies a row's bytes of a tile's `packs` to `target`, in two stores.
__device__ __forceinline__ void copy_tile_of_row(const Settings& settings, const u8* by_column, const int* packs,
                                                 i64 row, uint4* target) {
  u32 words[TILE / 4] = {};
#pragma unroll
  for (int place = 0; place < TILE; ++place) {
    const u32 byte = by_column[(i64)packs[place] * settings.n_rows + row];
    words[place / 4] |= byte << (8 * (place % 4));
  }
  target[0] = make_uint4(words[0], words[1], words[2], words[3]);
  target[1] = make_uint4(words[4], words[5], words[6], words[7]);
}

// After that, copies the round's packs to where the histogram kernel reads them by row.
//
// The grid is (any number of blocks, tiles). Tiles count from `first_tile`, since there may be more of them than a
// grid can be high. A thread takes one row at a time.
extern "C" __global__ void copy_packs(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    int first_tile,
    const RoundPack* round_packs,      // [position]
    const int* n_round_packs,
    const u8* __restrict__ by_column,  // [pack][row]
    uint4* __restrict__ by_row         // [training row][position], with BINS_PER_LOAD bytes in each element
) {
  __shared__ int packs[TILE];
  const int tile = first_tile + blockIdx.y;
  if (!loop_state->new_round || tile * TILE >= *n_round_packs) return;
  if (threadIdx.x < TILE) packs[threadIdx.x] = round_packs[tile * TILE + threadIdx.x].pack;
  __syncthreads();
  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    copy_tile_of_row(settings, by_column, packs, row, by_row + (row * sizes.n_tiles + tile) * LOADS_PER_TILE);
  }
}
