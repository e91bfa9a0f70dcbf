// The search for each new node's best threshold. portable/search.py has the definition.
//
// A block is one warp. It takes a wide feature whole, with a run of bins for each lane, or else a narrow feature with
// each lane. Each lane keeps the best threshold that it has met, and the warp compares those at the end of its group.

constexpr int EVERY_BIN = -1;  // in place of a drawn bin, at a node that takes its best split

// The fields of a Split that a threshold needs. A whole Split would cost registers.
struct Threshold {
  double split_score;
  Sums left;
  int feature;
  u8 bin;
  u8 missing_left;
};

// One lane's search of one group of a node's features.
struct Search {
  const Node& node;
  bool is_random;
  const u8* sparse_codes;  // [sparse cell]
  const int* monotone;     // [feature]
  NodeCells cells;
  Sums total;
  SplitRules rules;
  HessianShares shares;
  float sure_score;        // Some split that the node may take scores at least this.
  Threshold best;
};

// The thresholds of one feature that one lane scores: those after the listed bins from `first` up to `stop`.
struct Run {
  SearchedFeature feature;
  int first;
  int stop;
  Sums before;      // the sums of the bins before the run
  Sums missing;
  int drawn_index;  // the last listed bin that the random split sends left, or EVERY_BIN
  int drawn_code;
};

// A narrow feature's listed bins, read from the pool.
struct PooledBins {
  const NodeCells& cells;
  const SearchedFeature& feature;
  Sums common;

  __device__ Sums operator[](int index) const {
    return is_common_bin(feature, index) ? common : cells.load(cell_of(feature, index));
  }
};

// A run of all the feature's value bins.
template <class Bins>
__device__ __forceinline__ Run start_run(Search& search, const SearchedFeature& feature, const Bins& bins) {
  if (CONSTRAINED) search.rules.monotone = search.monotone[feature.feature];
  const bool lists_missing = code_of(feature, search.sparse_codes, feature.last_bin) == MISSING_BIN;
  Run run = {feature};
  run.stop = lists_missing ? feature.last_bin : feature.last_bin + 1;
  if (lists_missing) run.missing = bins[feature.last_bin];
  run.drawn_index = EVERY_BIN;
  return run;
}

// The indices of the outermost value bins that have rows. Without any, `first` is beyond `last`.
struct Occupied {
  int first;
  int last;
};

template <class Bins>
__device__ __forceinline__ Occupied find_occupied(const Run& run, const Bins& bins) {
  Occupied occupied = {N_BINS, 0};
#pragma unroll 1
  for (int index = run.first; index < run.stop; ++index) {
    if (bins[index].n_rows != 0) occupied = {min(occupied.first, index), index};
  }
  return occupied;
}

// Leaves a run only the feature's random split. That may lie after a bin that is not listed.
__device__ __forceinline__ void draw_for_run(const Search& search, Occupied occupied, Run& run) {
  run.drawn_index = occupied.first;
  if (occupied.first > occupied.last) return;
  auto code_at = [&](int index) { return code_of(run.feature, search.sparse_codes, index); };
  const int first_code = code_at(occupied.first);
  const int last_code = code_at(occupied.last);
  run.drawn_code = draw_threshold(search.node, run.feature.feature, first_code, last_code, run.missing.n_rows > 0);
#pragma unroll 1
  for (int step = N_BINS / 2; step > 0; step /= 2) {
    const int index = run.drawn_index + step;
    if (index <= occupied.last && code_at(index) <= run.drawn_code) run.drawn_index = index;
  }
}

// Calls `visit(left, index, missing_left)` by rising bin, with missing values first on the right and then on the left.
template <class Bins, class Visit>
__device__ __forceinline__ void for_each_threshold(const Run& run, const Bins& bins, Visit visit) {
  const int n_sides_for_missing = run.missing.n_rows > 0 ? 2 : 1;
  Sums up_to_bin = run.before;
#pragma unroll 1
  for (int index = run.first; index < run.stop; ++index) {
    const Sums own = bins[index];
    up_to_bin = up_to_bin + own;
    const bool is_offered = run.drawn_index == EVERY_BIN ? own.n_rows != 0 : index == run.drawn_index;
    if (!is_offered) continue;
    Sums left = up_to_bin;
#pragma unroll 1
    for (int missing_left = 0; missing_left < n_sides_for_missing; ++missing_left) {
      visit(left, index, missing_left);
      left = left + run.missing;
    }
  }
}

// The code of the first bin after this listed one that has rows. Some later value bin must have any.
template <class Bins>
__device__ __forceinline__ int next_occupied_code(const Search& search, const SearchedFeature& feature,
                                                  const Bins& bins, int index) {
  int next = index + 1;
#pragma unroll 1
  while (bins[next].n_rows == 0) {
    ++next;
  }
  return code_of(feature, search.sparse_codes, next);
}

// Improves `search.best`. Within a feature only a higher score replaces it, so the first of equal ones wins.
// `may_split()` is asked only about a threshold that would win.
template <class Bins, class MaySplit>
__device__ __forceinline__ void score_run(Search& search, const Run& run, const Bins& bins, MaySplit may_split) {
  Threshold& best = search.best;
  const int feature = run.feature.feature;
  bool is_barred = false;
  for_each_threshold(run, bins, [&](const Sums& left, int index, bool missing_left) {
    ScoreBounds bounds = {0, infinity()};
    if (!CONSTRAINED) bounds = bound_score(left, search.total, search.rules, search.shares);
    if (bounds.upper < search.sure_score || is_barred) return;
    const bool parts_off_missing = !missing_left && left.n_rows + run.missing.n_rows == search.total.n_rows;
    const double score =
        split_score<CONSTRAINED>(left, search.total, search.rules, best.split_score, parts_off_missing);
    if (score <= 0) return;
    const int first_feature = search.rules.first_feature;
    const int best_rank = tie_rank(best.feature, first_feature);
    if (!is_better_split(score, tie_rank(feature, first_feature), best.split_score, best_rank)) return;
    is_barred = best.feature != feature && !may_split();
    if (is_barred) return;

    search.sure_score = fmaxf(search.sure_score, bounds.lower);
    const int code = run.drawn_index == EVERY_BIN ? code_of(run.feature, search.sparse_codes, index) : run.drawn_code;
    best = {score, left, feature, (u8)code, missing_left};
    const bool is_centred = search.rules.centres_thresholds && run.drawn_index == EVERY_BIN && !parts_off_missing;
    if (is_centred) best.bin = centre_threshold(code, next_occupied_code(search, run.feature, bins, index));
    // These two decide the way of values that training never brought to the node: larger ones, and missing ones.
    if (parts_off_missing) best.bin = LAST_VALUE_BIN;
    if (run.missing.n_rows == 0) best.missing_left = missing_goes_left(left.n_rows, search.total.n_rows);
  });
}

template <class MaySplit>
__device__ __forceinline__ void search_narrow_feature(Search& search, const SearchedFeature& feature,
                                                      MaySplit may_split) {
  PooledBins bins = {search.cells, feature, search.total};
#pragma unroll 1
  for (int cell = feature.first_cell; cell <= last_cell_of(feature); ++cell) {
    const Sums own = search.cells.load(cell);
    search.cells.keep(cell, own);
    bins.common = bins.common - own;
  }
  const int n_rare_rows = search.total.n_rows - bins.common.n_rows;
  if (n_rare_rows < search.rules.min_samples_leaf) return;  // One child of any split has only such rows.
  Run run = start_run(search, feature, bins);
  if (search.is_random) draw_for_run(search, find_occupied(run, bins), run);
  score_run(search, run, bins, may_split);
}

// Every lane must call it.
__device__ __forceinline__ void search_wide_feature(Search& search, const SearchedFeature& feature,
                                                    const StagedBins& bins) {
  Run run = start_run(search, feature, bins);
  const int run_length = divide_rounding_up(run.stop, WARP_SIZE) | 1;  // If it is odd, the lanes share no bank.
  run.first = lane_in_warp() * run_length;
  run.stop = min(run.first + run_length, run.stop);
  Sums in_run = {0, 0, 0};
#pragma unroll 3
  for (int index = run.first; index < run.stop; ++index) {
    in_run = in_run + bins[index];
  }
  run.before = sum_up_to_lane(in_run) - in_run;
  if (search.is_random) {
    const Occupied own = find_occupied(run, bins);
    draw_for_run(search, {-max_of_warp(-own.first), max_of_warp(own.last)}, run);
  }

  // A first pass in float32 finds what the feature is sure to score. Few lanes can then still win, and often none.
  if (!CONSTRAINED) {
    ScoreBounds highest = {search.sure_score, -1};
    for_each_threshold(run, bins, [&](const Sums& left, int, bool) {
      const ScoreBounds bounds = bound_score(left, search.total, search.rules, search.shares);
      highest = {fmaxf(highest.lower, bounds.lower), fmaxf(highest.upper, bounds.upper)};
    });
    search.sure_score = max_of_warp(highest.lower);
    if (highest.upper < search.sure_score) return;
  }
  score_run(search, run, bins, [] { return true; });
}

// A group's features are some of a list: with n groups, every n-th one, or every n-th warp's worth of narrow ones.
struct Group {
  const SearchedFeature* features;
  int n_features;
  int number;
  int n_groups;
};

template <class MaySplitOn>
__device__ __forceinline__ void search_narrow_group(const Settings& settings, Search& search, const Group& group,
                                                    MaySplitOn may_split_on) {
  for (int first = group.number * WARP_SIZE; first < group.n_features; first += group.n_groups * WARP_SIZE) {
    if (first + lane_in_warp() < group.n_features) {
      const SearchedFeature feature = group.features[first + lane_in_warp()];
      if (is_drawn(settings, feature)) search_narrow_feature(search, feature, [&] { return may_split_on(feature); });
    }
    search.sure_score = max_of_warp(search.sure_score);
  }
}

template <class MaySplitOn>
__device__ __forceinline__ void search_wide_group(const Settings& settings, Search& search, const Group& group,
                                                  MaySplitOn may_split_on) {
  __shared__ StagedBins bins;
  bool lane_may_split = false;
  int turn = 0;
  for (int place = group.number; place < group.n_features; place += group.n_groups, turn = (turn + 1) % WARP_SIZE) {
    if (turn == 0) {  // Each lane asks for one of the coming features.
      const int own_place = place + lane_in_warp() * group.n_groups;
      lane_may_split = own_place < group.n_features && may_split_on(group.features[own_place]);
    }
    const bool may_split = __shfl_sync(ALL_LANES, lane_may_split, turn);
    const SearchedFeature feature = group.features[place];
    if (!needs_staging(settings, search.cells, feature, may_split)) continue;
    __syncthreads();  // The previous feature's bins may still be in use.
    stage_bins(search.cells, feature, search.total, bins);
    __syncthreads();
    if (may_split) search_wide_feature(search, feature, bins);
  }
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

// Writes the best of the lanes' thresholds. Within a feature the lanes have rising bins, so the lower one wins a tie.
__device__ inline void write_best_of_warp(const Threshold& own, int first_feature, Split& candidate) {
  const int rank = tie_rank(own.feature, first_feature);
  const Contender winner = best_of_lanes({own.split_score, rank, lane_in_warp()}, WARP_SIZE);
  if (lane_in_warp() == __shfl_sync(ALL_LANES, winner.index, 0)) candidate = as_split(own);
}

// Every node but the root has its sums from its parent's split already.
__device__ inline void keep_totals(const NodeCells& cells, const Sums& total, int node, Node* nodes) {
  cells.keep(TOTAL_CELL, total);
  if (node != ROOT) return;
  nodes[ROOT].gradient = total.gradient;
  nodes[ROOT].hessian = total.hessian;
}

// Writes a candidate for each group of numeric features of each new node that needs a search.
//
// The grid is (any number of blocks, tree slots). A block takes one item at a time, which is one group of one node.
// Constrained scores need more registers, so fewer such blocks share a processor.
extern "C" __global__ void __launch_bounds__(WARP_SIZE, CONSTRAINED ? 12 : 16) search_splits(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const TreeState* tree_states,     // [tree slot]
    const SearchedFeature* searched,  // [place]
    const u8* sparse_codes,           // [sparse cell]
    const int* monotone,              // [bound or free output][feature]
    const u32* interaction_sets,      // [feature][word]
    const Split* splits,              // [logged tree][node]
    Node* nodes,                      // [logged tree][node]
    i64* pool,                        // the histograms, as in layout.cu
    int* candidates_per_node,         // [tree slot]
    Split* candidates                 // [tree slot][slot_candidates], where they are [new node][group]
) {
  const int tree_slot = blockIdx.y;
  const TreeState& tree_state = tree_states[tree_slot];
  if (tree_state.n_tasks == 0) return;
  const int n_new_nodes = tree_state.n_nodes - tree_state.first_new;
  const Groups groups = count_groups(sizes, n_new_nodes);
  if (blockIdx.x == 0 && threadIdx.x == 0) candidates_per_node[tree_slot] = groups.all();
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  candidates += candidate_offset(sizes, tree_slot);
  if (CONSTRAINED) monotone += monotone_offset(settings, loop_state, tree_slot);

  for (int item = blockIdx.x; item < n_new_nodes * groups.numeric(); item += gridDim.x) {
    const int new_node = item / groups.numeric();
    const int node = tree_state.first_new + new_node;
    const int group = item % groups.numeric();
    if (!nodes[node].needs_search) continue;

    const NodeCells cells = locate_cells(settings, sizes, tree_state, tree_slot, nodes, node, pool);
    const Sums total = cells.load(TOTAL_CELL);
    if (group == 0 && threadIdx.x == 0) keep_totals(cells, total, node, nodes);
    const SplitRules rules = read_rules(settings, tree_state, nodes[node]);
    const bool is_random = has_random_splits(settings, nodes[node]);
    Search search = {nodes[node], is_random, sparse_codes, monotone, cells, total, rules, share_hessians(total, rules)};
    search.best = {NO_SPLIT, {0, 0, 0}, NO_FEATURE};
    auto may_use = [&](const SearchedFeature& feature) {
      return may_split_on(settings, nodes, splits, interaction_sets, node, feature);
    };
    if (group < groups.wide) {
      const int first_wide = groups.narrow == 0 ? 0 : sizes.n_narrow;
      const int n_wide = sizes.n_narrow + sizes.n_wide - first_wide;
      search_wide_group(settings, search, {searched + first_wide, n_wide, group, groups.wide}, may_use);
    } else {
      search_narrow_group(settings, search, {searched, sizes.n_narrow, group - groups.wide, groups.narrow}, may_use);
    }
    write_best_of_warp(search.best, rules.first_feature, candidates[new_node * groups.all() + group]);
  }
}
