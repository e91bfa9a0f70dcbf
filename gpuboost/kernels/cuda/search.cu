// Sibling subtraction and the search for thresholds; portable/search.py has the definition.
// A block takes one tile of one node. A warp's threads are the features, and each warp owns RUN bins.

constexpr int RUN = 16;
// Bins loaded at once. Registers cannot hold a run, so the search reloads it from cache.
constexpr int BATCH = CONSTRAINED ? 4 : 8;
constexpr int N_RUNS = N_BINS / RUN;
static_assert(N_RUNS * WARP == SEARCH_THREADS, "one warp for each run of bins");

__device__ inline void store_cell(i64* cell, const Sums& sums) {
  cell[0] = sums.count;
  cell[PLANE] = sums.gradient;
  if (CHANNELS == 3) cell[2 * PLANE] = sums.hessian;
}

// BATCH bins of `whole`, less those of `built` unless that is null.
__device__ __forceinline__ void load_batch(const i64* whole, const i64* built, int first, Sums* cells) {
#pragma unroll
  for (int k = 0; k < BATCH; ++k) cells[k] = load_cell(whole + (first + k) * TILE);
  if (!built) return;
#pragma unroll
  for (int k = 0; k < BATCH; ++k) cells[k] = cells[k] - load_cell(built + (first + k) * TILE);
}

// A Split's fields that a threshold needs, to spare registers.
struct Cut {
  double split_score;
  Sums left;
  int feature;
  u8 bin, missing_left;
};

// The best of all threads' splits, in thread 0. Warps own rising bins, so the lower warp wins a tie.
__device__ inline Cut best_of_block(const Cut& own) {
  __shared__ Cut of_warp[N_RUNS];
  double rank = own.split_score;
  int feature = own.feature, winner = threadIdx.x;
  for (int distance = WARP / 2; distance; distance /= 2) {
    const double other_rank = __shfl_down_sync(ALL_THREADS, rank, distance);
    const int other_feature = __shfl_down_sync(ALL_THREADS, feature, distance);
    const int other_winner = __shfl_down_sync(ALL_THREADS, winner, distance);
    if (beats(other_rank, other_feature, rank, feature)) {
      rank = other_rank;
      feature = other_feature;
      winner = other_winner;
    }
  }
  if (threadIdx.x == __shfl_sync(ALL_THREADS, winner, 0)) of_warp[threadIdx.x / WARP] = own;
  __syncthreads();
  int best = 0;
  if (threadIdx.x == 0)
#pragma unroll 1
    for (int warp = 1; warp < N_RUNS; ++warp)
      if (beats(of_warp[warp].split_score, of_warp[warp].feature, of_warp[best].split_score, of_warp[best].feature)) best = warp;
  return of_warp[best];
}

extern "C" __global__ void __launch_bounds__(SEARCH_THREADS, 1)
search_splits(const Settings settings, const LoopState* loop_state, const TreeState* tree_state, const int* columns,
              const bool* categorical, const int* monotone, const u32* interaction_sets, const Split* splits, Node* nodes,
              i64* pool, Split* candidates) {
  __shared__ Sums run_sums[N_RUNS][TILE];
  __shared__ Sums missing_sums[TILE];
  const int lane = blockIdx.y, n_tiles = count_tiles(settings), first_new = tree_state[lane].first_new;
  if (tree_state[lane].n_tasks == 0) return;
  nodes += log_offset(settings, loop_state, lane);
  candidates += (i64)lane * 2 * settings.wave_width * count_candidates(settings);
  splits += log_offset(settings, loop_state, lane);
  const int place = threadIdx.x % WARP, run = threadIdx.x / WARP, first_cell = run * RUN * TILE + place;

  for (int item = blockIdx.x; item < (tree_state[lane].n_nodes - first_new) * n_tiles; item += gridDim.x) {
    const int node = first_new + item / n_tiles, tile = item % n_tiles, position = tile * TILE + place;
    if (!nodes[node].needs_search) continue;
    i64* own = pool + histogram_offset(settings, lane, node, tile) + first_cell;
    const i64 *whole = own, *built = nullptr;
    if (nodes[node].histogram_source == BY_SUBTRACTION) {
      whole = pool + histogram_offset(settings, lane, nodes[node].parent, tile) + first_cell;
      built = pool + histogram_offset(settings, lane, sibling(node), tile) + first_cell;
    }
    const bool is_needed = nodes[node].depth + 1 < settings.max_depth || settings.n_categorical;  // after this launch
    Sums cells[BATCH], left = {0, 0, 0}, total = {0, 0, 0};
#pragma unroll 1
    for (int first = 0; first < RUN; first += BATCH) {
      load_batch(whole, built, first, cells);
#pragma unroll
      for (int k = 0; k < BATCH; ++k) {
        left = left + cells[k];
        if (built && is_needed) store_cell(own + (first + k) * TILE, cells[k]);
      }
    }
    __syncthreads();  // the previous item may still be reading
    run_sums[run][place] = left;
    if (run == N_RUNS - 1) missing_sums[place] = cells[BATCH - 1];
    __syncthreads();
    for (int other = 0; other < N_RUNS; ++other) {
      if (other == run) left = total;
      total = total + run_sums[other][place];
    }
    if (item == 0 && node == 0 && threadIdx.x == 0) {
      nodes[0].gradient = total.gradient;
      nodes[0].hessian = total.hessian;
    }

    Cut best = {-1.0, {0, 0, 0}, columns[position], 0, 0};
    const Sums& missing = missing_sums[place];
    if (!categorical[best.feature] && may_use(settings, nodes, splits, interaction_sets, node, position, best.feature)) {
      const Rules rules = read_rules(settings, tree_state[lane], nodes[node], monotone[best.feature]);
#pragma unroll 1
      for (int first = 0; first < RUN; first += BATCH) {
        load_batch(whole, built, first, cells);
#pragma unroll
        for (int k = 0; k < BATCH; ++k) {
          const int bin = run * RUN + first + k;
          if (!cells[k].count || bin == MISSING_BIN) continue;
          left = left + cells[k];
#pragma unroll 1
          for (int missing_left = 0; missing_left <= (missing.count > 0); ++missing_left) {
            const Sums sums = missing_left ? left + missing : left;
            const double rank = rank_split(sums, total, rules, best.split_score);
            if (rank > best.split_score) best = {rank, sums, best.feature, (u8)bin, (u8)missing_left};
          }
        }
      }
    }
    if (!best.missing_left && best.left.count + missing.count == total.count) best.bin = LAST_VALUE_BIN;
    if (!missing.count) best.missing_left = 2ll * best.left.count >= total.count;
    best = best_of_block(best);
    if (threadIdx.x == 0)
      candidates[(i64)(node - first_new) * count_candidates(settings) + tile] = {
          best.split_score, best.left.count, best.left.gradient, best.left.hessian, best.feature, best.bin, best.missing_left};
  }
}
