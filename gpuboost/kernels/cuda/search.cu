// The search for each new node's best threshold, and on the way the subtraction that gives a node its histogram from
// its parent's and its sibling's. portable/search.py has the definition.
//
// A feature's bins are cut into runs, and a thread has one run of one feature. It reads the run twice: first to sum
// it, so that each thread learns what lies left of its run, and then to score a threshold after each bin. At a node
// with random splits it reads the counts once more in between, and scores only the threshold that is drawn from them.

constexpr int RUN_BINS = 16;
constexpr int N_RUNS = N_BINS / RUN_BINS;
static_assert(N_RUNS * WARP_SIZE == SEARCH_THREADS, "Each run has one warp.");
// The bins that are loaded at once. Registers cannot hold a whole run, so the second reading is from the cache.
constexpr int BATCH_BINS = CONSTRAINED ? 4 : 8;
constexpr int EVERY_BIN = -1;  // in place of a drawn bin, at a node that takes its best split

// A thread's run in the pool. Each pointer is to the run's first cell in one histogram.
struct Run {
  i64* own;
  const i64* source;      // the node's own histogram, or its parent's
  const i64* subtracted;  // null, or the sibling's
};

// The fields of a Split that a threshold needs. A whole Split would cost registers.
struct Threshold {
  double split_score;
  Sums left;
  int feature;
  u8 bin;
  u8 missing_left;
};

__device__ __forceinline__ Run locate_run(const Settings& settings, int tree_slot, const Node* nodes, int node,
                                          int tile, i64* pool) {
  const int first_cell = warp_in_block() * RUN_BINS * TILE + lane_in_warp();
  Run run;
  run.own = pool + histogram_offset(settings, tree_slot, node, tile) + first_cell;
  run.source = run.own;
  run.subtracted = nullptr;
  if (nodes[node].histogram_source == BY_SUBTRACTION) {
    run.source = pool + histogram_offset(settings, tree_slot, nodes[node].parent, tile) + first_cell;
    run.subtracted = pool + histogram_offset(settings, tree_slot, sibling(node), tile) + first_cell;
  }
  return run;
}

// Fills `batch` with the node's sums in BATCH_BINS bins, from the run's bin `first` on.
__device__ __forceinline__ void load_batch(const Run& run, int first, Sums* batch) {
#pragma unroll
  for (int index = 0; index < BATCH_BINS; ++index) {
    batch[index] = load_cell(run.source + (first + index) * TILE);
  }
  if (!run.subtracted) return;
#pragma unroll
  for (int index = 0; index < BATCH_BINS; ++index) {
    batch[index] = batch[index] - load_cell(run.subtracted + (first + index) * TILE);
  }
}

// The first reading. `last_bin` receives the sums of the run's last bin, and a histogram that comes by subtraction is
// written to the pool if it `is_read_later`.
__device__ __forceinline__ Sums sum_run(const Run& run, bool is_read_later, Sums& last_bin) {
  Sums batch[BATCH_BINS];
  Sums total = {0, 0, 0};
#pragma unroll 1
  for (int first = 0; first < RUN_BINS; first += BATCH_BINS) {
    load_batch(run, first, batch);
#pragma unroll
    for (int index = 0; index < BATCH_BINS; ++index) {
      total = total + batch[index];
      if (run.subtracted && is_read_later) store_cell(run.own + (first + index) * TILE, batch[index]);
    }
  }
  last_bin = batch[BATCH_BINS - 1];
  return total;
}

// What a thread knows of its feature after the first reading.
struct FeatureSums {
  Sums before_run;
  Sums total;
  const Sums& missing;  // It stays in shared memory, to spare registers.
};

// Sums all runs of the tile, and shares the sums among the warps. Every thread of the block must call it.
__device__ __forceinline__ FeatureSums sum_feature(const Run& run, bool is_read_later) {
  __shared__ Sums run_sums[N_RUNS][TILE];
  __shared__ Sums missing_sums[TILE];
  const int lane = lane_in_warp();
  const int warp = warp_in_block();
  Sums last_bin;
  const Sums run_sum = sum_run(run, is_read_later, last_bin);
  __syncthreads();  // The block's previous item may still be reading the shared sums.
  run_sums[warp][lane] = run_sum;
  if (warp == MISSING_BIN / RUN_BINS) missing_sums[lane] = last_bin;
  __syncthreads();
  Sums before_run = run_sum;
  Sums total = {0, 0, 0};
  for (int other = 0; other < N_RUNS; ++other) {
    if (other == warp) before_run = total;
    total = total + run_sums[other][lane];
  }
  return {before_run, total, missing_sums[lane]};
}

// The bin of the feature's random split, or MISSING_BIN if it has no values. Every thread of the block must call it,
// after `sum_feature`, whose barriers keep the block's previous item from still reading the shared ranges.
__device__ __forceinline__ int find_drawn_bin(const Run& run, const Node& node, int feature, bool has_missing) {
  __shared__ u8 first_of_run[N_RUNS][TILE];
  __shared__ u8 last_of_run[N_RUNS][TILE];
  const int lane = lane_in_warp();
  const int warp = warp_in_block();
  int first_bin = MISSING_BIN;
  int last_bin = 0;
#pragma unroll 4
  for (int index = 0; index < RUN_BINS; ++index) {
    const int bin = warp * RUN_BINS + index;
    int n_rows = load_cell(run.source + index * TILE).n_rows;
    if (run.subtracted) n_rows -= load_cell(run.subtracted + index * TILE).n_rows;
    if (n_rows == 0 || bin == MISSING_BIN) continue;
    first_bin = min(first_bin, bin);
    last_bin = bin;
  }
  first_of_run[warp][lane] = first_bin;
  last_of_run[warp][lane] = last_bin;
  __syncthreads();
#pragma unroll 1
  for (int other = 0; other < N_RUNS; ++other) {
    first_bin = min(first_bin, (int)first_of_run[other][lane]);
    last_bin = max(last_bin, (int)last_of_run[other][lane]);
  }
  return draw_threshold(node, feature, first_bin, last_bin, has_missing);
}

// The second reading, which improves `best`. Only a higher score replaces it, so of equal ones the lowest bin wins, and
// then missing values on the right.
__device__ __forceinline__ void search_run(const Run& run, const FeatureSums& sums, const SplitRules& rules,
                                           int drawn_bin, Threshold& best) {
  Sums batch[BATCH_BINS];
  Sums up_to_bin = sums.before_run;
#pragma unroll 1
  for (int first = 0; first < RUN_BINS; first += BATCH_BINS) {
    load_batch(run, first, batch);
#pragma unroll
    for (int index = 0; index < BATCH_BINS; ++index) {
      const int bin = warp_in_block() * RUN_BINS + first + index;
      const bool is_offered = drawn_bin == EVERY_BIN ? batch[index].n_rows != 0 : bin == drawn_bin;
      up_to_bin = up_to_bin + batch[index];
      if (!is_offered || bin == MISSING_BIN) continue;
      const int n_sides_for_missing = sums.missing.n_rows > 0 ? 2 : 1;
#pragma unroll 1
      for (int missing_left = 0; missing_left < n_sides_for_missing; ++missing_left) {
        const Sums left = missing_left ? up_to_bin + sums.missing : up_to_bin;
        const bool parts_off_missing = !missing_left && left.n_rows + sums.missing.n_rows == sums.total.n_rows;
        const double score = split_score<CONSTRAINED>(left, sums.total, rules, best.split_score, parts_off_missing);
        if (score > best.split_score) best = {score, left, best.feature, (u8)bin, (u8)missing_left};
      }
    }
  }
}

// Decides the way of values that training never brought to the node.
__device__ __forceinline__ void place_unseen_values(const FeatureSums& sums, Threshold& best) {
  const bool only_missing_go_right = !best.missing_left && best.left.n_rows + sums.missing.n_rows == sums.total.n_rows;
  if (only_missing_go_right) best.bin = LAST_VALUE_BIN;  // A larger value stays with the other values.
  if (sums.missing.n_rows == 0) best.missing_left = missing_goes_left(best.left.n_rows, sums.total.n_rows);
}

// The number of the warp's thread that has its best threshold.
__device__ inline int winner_of_warp(const Threshold& own) {
  double score = own.split_score;
  int feature = own.feature;
  int winner = threadIdx.x;
  for (int distance = WARP_SIZE / 2; distance > 0; distance /= 2) {
    const double other_score = __shfl_down_sync(ALL_LANES, score, distance);
    const int other_feature = __shfl_down_sync(ALL_LANES, feature, distance);
    const int other_winner = __shfl_down_sync(ALL_LANES, winner, distance);
    if (is_better_split(other_score, other_feature, score, feature)) {
      score = other_score;
      feature = other_feature;
      winner = other_winner;
    }
  }
  return __shfl_sync(ALL_LANES, winner, 0);
}

// The best of all threads' thresholds, which only thread 0 gets. Warps have rising bins, so the lower one wins a tie.
__device__ inline Threshold best_of_block(const Threshold& own) {
  __shared__ Threshold best_of_warp[N_RUNS];
  if (threadIdx.x == winner_of_warp(own)) best_of_warp[warp_in_block()] = own;
  __syncthreads();
  int best_warp = 0;
  if (threadIdx.x == 0) {
#pragma unroll 1
    for (int warp = 1; warp < N_RUNS; ++warp) {
      const Threshold& other = best_of_warp[warp];
      const Threshold& best = best_of_warp[best_warp];
      if (is_better_split(other.split_score, other.feature, best.split_score, best.feature)) best_warp = warp;
    }
  }
  return best_of_warp[best_warp];
}

__device__ inline Split as_split(const Threshold& threshold) {
  Split split = {};
  split.split_score = threshold.split_score;
  split.left_count = threshold.left.n_rows;
  split.left_gradient = threshold.left.gradient;
  split.left_hessian = threshold.left.hessian;
  split.feature = threshold.feature;
  split.bin = threshold.bin;
  split.missing_left = threshold.missing_left;
  return split;
}

// Writes a candidate for each tile of each new node that needs a search.
//
// The grid is (any number of blocks, tree slots). A block takes one item at a time, which is one tile of one node.
// Its warps are the runs, and a warp's lanes are the tile's features.
extern "C" __global__ void __launch_bounds__(SEARCH_THREADS, 1) search_splits(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,  // [tree slot]
    const int* drawn_features,     // [position]
    const bool* categorical,       // [feature]
    const int* monotone,           // [feature]
    const u32* interaction_sets,   // [feature][word]
    const Split* splits,           // [logged tree][node]
    Node* nodes,                   // [logged tree][node]
    i64* pool,                     // the histograms, as in layout.cu
    Split* candidates              // [tree slot][new node][candidate]
) {
  const int tree_slot = blockIdx.y;
  const TreeState& tree_state = tree_states[tree_slot];
  const int first_new = tree_state.first_new;
  const int n_tiles = count_tiles(settings);
  if (tree_state.n_tasks == 0) return;
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  candidates += candidate_offset(settings, tree_slot);

  for (int item = blockIdx.x; item < (tree_state.n_nodes - first_new) * n_tiles; item += gridDim.x) {
    const int new_node = item / n_tiles;
    const int node = first_new + new_node;
    const int tile = item % n_tiles;
    if (!nodes[node].needs_search) continue;

    const Run run = locate_run(settings, tree_slot, nodes, node, tile, pool);
    // The histogram is read again by the subtraction for a child, and by the search for subsets.
    const bool is_read_later = nodes[node].depth + 1 < tree_state.max_depth || settings.n_categorical != 0;
    const FeatureSums sums = sum_feature(run, is_read_later);
    // Other nodes have their sums from their parent's split.
    if (item == 0 && node == ROOT && threadIdx.x == 0) {
      nodes[ROOT].gradient = sums.total.gradient;
      nodes[ROOT].hessian = sums.total.hessian;
    }

    const int position = tile * TILE + lane_in_warp();
    const int feature = drawn_features[position];
    int drawn_bin = EVERY_BIN;
    if (has_random_splits(settings, nodes[node])) {
      drawn_bin = find_drawn_bin(run, nodes[node], feature, sums.missing.n_rows > 0);
    }
    Threshold best = {NO_SPLIT, {0, 0, 0}, feature, 0, 0};
    const bool is_drawn_number = !categorical[feature] && is_within_draw(settings, nodes[node], position);
    if (is_drawn_number && may_interact(settings, nodes, splits, interaction_sets, node, feature)) {
      search_run(run, sums, read_rules(settings, tree_state, nodes[node], monotone[feature]), drawn_bin, best);
    }
    place_unseen_values(sums, best);
    best = best_of_block(best);
    if (threadIdx.x == 0) candidates[(i64)new_node * count_candidates(settings) + tile] = as_split(best);
  }
}
