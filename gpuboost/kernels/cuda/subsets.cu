// The search for each new node's best subset of a categorical feature. portable/search.py has the definition.
//
// The categories that the node has are put in order by `category_order_key`, and each cut of that order is scored.
// A category is a listed bin, and "missing" is a category like any other. Its rank is its place in the order. A node
// with random splits takes one drawn cut in place of the best.

constexpr int ABSENT = -1;  // the rank of a category that the node does not have

// What a block's threads tell each other about one feature of one node.
struct Categories {
  StagedBins sums;  // [category]
  union {
    i64 keys[N_BINS];       // [category], until the ranks are known
    double scores[N_BINS];  // [rank], after that: the score of the cut after this rank
  };
  int best_rank;  // that of the last category to go left
  int missing_rank;
};

// The cut just after one category.
struct Cut {
  int rank;
  Sums left;
};

// An integer that compares as the number does, which is faster where float64 is slow. Both zeros give 0.
__device__ inline i64 as_ordered_integer(double number) {
  const i64 magnitude = __double_as_longlong(fabs(number));
  return number < 0 ? -magnitude : magnitude;
}

// The order needs no sort: a category's place in it, and the sums up to there, follow from those that come no later.
__device__ inline Cut cut_after(const Categories& categories, int n_listed, int category) {
  const i64 key = categories.keys[category];
  Cut cut = {ABSENT, {0, 0, 0}};
#pragma unroll 1
  for (int other = 0; other < n_listed; ++other) {
    const Sums sums = categories.sums[other];
    if (sums.n_rows == 0) continue;
    const i64 other_key = categories.keys[other];
    const bool comes_no_later = other_key < key || (other_key == key && other <= category);
    if (comes_no_later) cut = {cut.rank + 1, cut.left + sums};
  }
  return cut;
}

// The first of the best cuts, which only lane 0 gets. All lanes of one warp must call it.
__device__ inline int find_best_rank(const Categories& categories, int n_categories) {
  const int run_length = divide_rounding_up(n_categories, WARP_SIZE);
  const int first = lane_in_warp() * run_length;
  Contender best = {categories.scores[0], NO_FEATURE, 0};
#pragma unroll 1
  for (int rank = first; rank < min(first + run_length, n_categories); ++rank) {
    best = better_of(best, {categories.scores[rank], NO_FEATURE, rank});
  }
  return best_of_lanes(best, WARP_SIZE).index;
}

// Scores the staged categories' cuts and sets `best_rank`. Returns the cut after this thread's category, which has the
// given code. Every thread of the block must call it.
__device__ inline Cut rank_categories(const Settings& settings, const TreeState& tree_state, const Node& node,
                                      const SearchedFeature& feature, int code, const Sums& total,
                                      Categories& categories) {
  const int category = threadIdx.x;
  const bool is_present = category <= feature.last_bin && categories.sums[category].n_rows != 0;
  if (is_present) {
    categories.keys[category] = as_ordered_integer(category_order_key(categories.sums[category], total, settings));
  }
  if (threadIdx.x == 0) categories.missing_rank = ABSENT;
  __syncthreads();

  Cut cut = {ABSENT, {0, 0, 0}};
  if (is_present) cut = cut_after(categories, feature.last_bin + 1, category);
  const int n_categories = __syncthreads_count(is_present);

  if (is_present) {
    const SplitRules rules = read_rules(settings, tree_state, node);
    const double penalty = category_penalty<CONSTRAINED>(n_categories, total, rules, settings, tree_state);
    const double score = split_score<CONSTRAINED>(cut.left, total, rules, 0, /* parts_off_missing */ false);
    const bool is_allowed = groups_are_large_enough(n_categories, cut.left, total, settings);
    categories.scores[cut.rank] = is_allowed ? score - penalty : NO_SPLIT;
    if (code == MISSING_BIN) categories.missing_rank = cut.rank;
  }
  __syncthreads();

  if (warp_in_block() == 0) {
    const bool is_random = has_random_splits(settings, node);
    const int rank =
        is_random ? draw_cut(node, feature.feature, n_categories - 1) : find_best_rank(categories, n_categories);
    if (threadIdx.x == 0) categories.best_rank = rank;
  }
  __syncthreads();
  return cut;
}

// A split that sends every code where missing values go, which is the way of categories that the node does not have.
__device__ inline Split start_split(const Categories& categories, const Cut& cut, const Sums& total, int feature) {
  Split split = {};
  split.split_score = categories.scores[cut.rank];
  split.left_count = cut.left.n_rows;
  split.left_gradient = cut.left.gradient;
  split.left_hessian = cut.left.hessian;
  split.feature = feature;
  split.categorical = true;
  if (categories.missing_rank == ABSENT) {
    split.missing_left = missing_goes_left(cut.left.n_rows, total.n_rows);
  } else {
    split.missing_left = categories.missing_rank <= cut.rank;
  }
#pragma unroll
  for (int word = 0; word < SET_WORDS; ++word) {
    split.left_bins[word] = split.missing_left ? ~0u : 0;
  }
  return split;
}

// Writes the best cut, given each thread's own. Every thread of the block must call it.
__device__ inline void write_subset(const Categories& categories, const Cut& cut, int code, const Sums& total,
                                    int feature, Split& split) {
  if (cut.rank == categories.best_rank) split = start_split(categories, cut, total, feature);
  __syncthreads();
  const bool goes_left = cut.rank <= categories.best_rank;
  if (cut.rank == ABSENT || goes_left == (bool)split.missing_left) return;
  const u32 bit = 1u << (code % 32);
  atomicAdd(&split.left_bins[code / 32], goes_left ? bit : -bit);
}

// Writes a candidate for each group of categorical features of each new node that needs a search.
//
// The grid is (any number of blocks, tree slots). A block takes one item at a time, which is one group of one node, and
// has a thread for each listed bin of the widest feature. With n groups, each has every n-th feature.
extern "C" __global__ void __launch_bounds__(N_BINS, 2) search_subsets(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const TreeState* tree_states,     // [tree slot]
    const SearchedFeature* searched,  // [place]
    const u8* sparse_codes,           // [sparse cell]
    const u32* interaction_sets,      // [feature][word]
    const Node* nodes,                // [logged tree][node]
    const Split* splits,              // [logged tree][node]
    i64* pool,                        // the histograms, as in layout.cu
    Split* candidates                 // [tree slot][slot_candidates], where they are [new node][group]
) {
  __shared__ Categories categories;
  const int tree_slot = blockIdx.y;
  const TreeState& tree_state = tree_states[tree_slot];
  if (tree_state.n_tasks == 0) return;
  const int n_new_nodes = tree_state.n_nodes - tree_state.first_new;
  const Groups groups = count_groups(sizes, n_new_nodes);
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  candidates += candidate_offset(sizes, tree_slot) + groups.numeric();
  searched += sizes.n_narrow + sizes.n_wide;

  for (int item = blockIdx.x; item < n_new_nodes * groups.categorical; item += gridDim.x) {
    const int new_node = item / groups.categorical;
    const int node = tree_state.first_new + new_node;
    const int group = item % groups.categorical;
    if (!nodes[node].needs_search) continue;
    const NodeCells cells = locate_cells(settings, sizes, tree_state, tree_slot, nodes, node, pool);
    const Sums total = cells.load(TOTAL_CELL);
    Split& candidate = candidates[new_node * groups.all() + group];
    if (threadIdx.x == 0) candidate = {NO_SPLIT};
    if (total.hessian == 0) continue;  // The categories' keys would divide by it.

    const int first_feature = first_in_ties(settings, nodes[node]);
    Contender best = {0, NO_FEATURE};  // Only a score above 0 replaces this.
    for (int place = group; place < sizes.n_categorical; place += groups.categorical) {
      const SearchedFeature feature = searched[place];
      const bool may_split = may_split_on(settings, nodes, splits, interaction_sets, node, feature);
      if (!needs_staging(settings, cells, feature, may_split)) continue;
      __syncthreads();  // The previous feature's categories may still be in use.
      if (warp_in_block() == 0) stage_bins(cells, feature, total, categories.sums);
      __syncthreads();
      if (!may_split) continue;
      const int code = code_of(feature, sparse_codes, min(threadIdx.x, feature.last_bin));
      const Cut cut = rank_categories(settings, tree_state, nodes[node], feature, code, total, categories);
      const Contender own = {categories.scores[categories.best_rank], tie_rank(feature.feature, first_feature)};
      if (!is_better_split(own.split_score, own.rank, best.split_score, best.rank)) continue;
      best = own;
      write_subset(categories, cut, code, total, feature.feature, candidate);
    }
  }
}
