// The search for each new node's best subset of a categorical feature. portable/search.py has the definition.
//
// The categories that the node has are put in order by `category_order_key`, and each cut of that order is scored.
// A category is a bin, and "missing" is a category like any other. Its rank is its place in the order. A node
// with random splits takes one drawn cut in place of the best.

constexpr int ABSENT = -1;  // the rank of a category that the node does not have

// What a block's threads tell each other about one feature of one node.
struct Categories {
  Sums sums[N_BINS];  // [category]
  union {
    double keys[N_BINS];    // [category], until the ranks are known
    double scores[N_BINS];  // [rank], after that: the score of the cut after this rank
  };
  int best_rank;   // that of the last category to go left
  int drawn_rank;  // what that must be at a node with random splits, or else ABSENT
  int missing_rank;
};

// The cut just after one category.
struct Cut {
  int rank;
  Sums left;
};

// The feature's position among the round's features, or `tree_features` if it is not drawn. Every thread of the block
// must call it.
__device__ inline int find_position(const Settings& settings, const int* drawn_features, int feature) {
  __shared__ int found;
  const bool draws_features = settings.tree_features < settings.n_features;
  if (threadIdx.x == 0) found = draws_features ? settings.tree_features : feature;
  if (draws_features) {
    __syncthreads();
#pragma unroll 1
    for (int position = threadIdx.x; position < settings.tree_features; position += N_BINS) {
      if (drawn_features[position] == feature) found = position;
    }
  }
  __syncthreads();
  return found;
}

// The order needs no sort: a category's place in it, and the sums up to there, follow from those that come no later.
__device__ inline Cut cut_after(const Categories& categories, int category, double key) {
  Cut cut = {ABSENT, {0, 0, 0}};
#pragma unroll 1
  for (int other = 0; other < N_BINS; ++other) {
    if (categories.sums[other].n_rows == 0) continue;
    const double other_key = categories.keys[other];
    const bool comes_no_later = other_key < key || (other_key == key && other <= category);
    if (comes_no_later) {
      cut.left = cut.left + categories.sums[other];
      ++cut.rank;
    }
  }
  return cut;
}

__device__ inline void find_best_rank(Categories& categories, int n_categories) {
  if (categories.drawn_rank != ABSENT) {
    categories.best_rank = categories.drawn_rank;
    return;
  }
  categories.best_rank = 0;
  for (int rank = 1; rank < n_categories; ++rank) {
    if (categories.scores[rank] > categories.scores[categories.best_rank]) categories.best_rank = rank;
  }
}

// A split with all but its set of bins, which is still empty.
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
  return split;
}

// Writes a feature's best subset to `best`, given the sums of each thread's `own` category. Every thread of the block
// must call it.
__device__ inline void search_categories(const Settings& settings, const TreeState& tree_state, const Node& node,
                                         int feature, const Sums& own, Split& best) {
  __shared__ Categories categories;
  const int category = threadIdx.x;
  const bool is_present = own.n_rows != 0;
  const Sums total = {(int)node.count, node.gradient, node.hessian};
  const double key = category_order_key(own, total, settings);
  categories.sums[category] = own;
  categories.keys[category] = key;
  __syncthreads();

  Cut cut = {ABSENT, {0, 0, 0}};
  if (is_present) cut = cut_after(categories, category, key);
  const int n_categories = __syncthreads_count(is_present);

  // The draw comes before the rules are read, because together they would need too many registers.
  if (threadIdx.x == 0) {
    categories.drawn_rank = has_random_splits(settings, node) ? draw_cut(node, feature, n_categories - 1) : ABSENT;
  }
  const SplitRules rules = read_rules(settings, tree_state, node, /* monotone */ 0);
  const double penalty = category_penalty<CONSTRAINED>(n_categories, total, rules, settings, tree_state);
  if (is_present) {
    const double score = split_score<CONSTRAINED>(cut.left, total, rules, 0, /* parts_off_missing */ false);
    categories.scores[cut.rank] = score - penalty;
  }
  if (category == MISSING_BIN) categories.missing_rank = cut.rank;
  __syncthreads();
  if (threadIdx.x == 0) find_best_rank(categories, n_categories);
  __syncthreads();
  if (cut.rank == categories.best_rank) best = start_split(categories, cut, total, feature);
  __syncthreads();

  // A category that training never brought to the node goes where missing values go.
  const bool goes_left = is_present ? cut.rank <= categories.best_rank : best.missing_left;
  if (goes_left) add_member(best.left_bins, category);
}

// Writes a candidate for each categorical feature of each new node that needs a search. It runs after `search_splits`,
// which completes the histograms and the root's sums.
//
// The grid is (any number of blocks, tree slots). A block takes one item at a time, which is one feature of one node,
// and has a thread for each category. The items go through the categorical features, or through the round's if those
// are fewer.
extern "C" __global__ void __launch_bounds__(N_BINS) search_subsets(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,     // [tree slot]
    const int* drawn_features,        // [position]
    const bool* categorical,          // [feature]
    const int* categorical_features,  // [n_categorical]
    const u32* interaction_sets,      // [feature][word]
    const Node* nodes,                // [logged tree][node]
    const Split* splits,              // [logged tree][node]
    const i64* pool,                  // the histograms, as in layout.cu
    Split* candidates                 // [tree slot][new node][candidate]
) {
  const int tree_slot = blockIdx.y;
  const TreeState& tree_state = tree_states[tree_slot];
  const int first_new = tree_state.first_new;
  if (tree_state.n_tasks == 0) return;
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  candidates += candidate_offset(settings, tree_slot) + count_tiles(settings);  // The tiles' candidates come first.

  const int n_features = count_subset_candidates(settings);
  const int* features = n_features < settings.n_categorical ? drawn_features : categorical_features;
  const i64 n_items = (i64)(tree_state.n_nodes - first_new) * n_features;
  for (i64 item = blockIdx.x; item < n_items; item += gridDim.x) {
    const int new_node = item / n_features;
    const int node = first_new + new_node;
    if (!nodes[node].needs_search) continue;
    const i64 index = item % n_features;
    const int feature = features[index];
    Split& best = candidates[(i64)new_node * count_candidates(settings) + index];

    __syncthreads();  // The block's previous item may still be reading shared memory.
    if (threadIdx.x == 0) best = {NO_SPLIT};
    if (!categorical[feature]) continue;
    const int position = find_position(settings, drawn_features, feature);
    if (nodes[node].hessian == 0) continue;  // The categories' keys would divide by it.
    if (!is_within_draw(settings, nodes[node], position)) continue;
    if (!may_interact(settings, nodes, splits, interaction_sets, node, feature)) continue;

    const i64* tile = pool + histogram_offset(settings, tree_slot, node, position / TILE);
    const Sums own = load_cell(tile + threadIdx.x * TILE + position % TILE);
    search_categories(settings, tree_state, nodes[node], feature, own, best);
  }
}
