// What the searches for thresholds and for subsets share: the groups of features, a node's rules, and the reading of a
// feature's bins, which also does the subtraction that gives a node its histogram from its parent's and its sibling's.
//
// A feature's listed bins are those that have cells, and a sparse feature's common bin, by rising code. All others are
// empty in every node. A bin's index is its place in that list.
//
// The variant sets CHANNELS, which is 2 when the count serves as the hessian and otherwise 3, and CONSTRAINED, which
// is Settings.constrained.

// Into how many groups a wave cuts each kind of feature. A block searches one group of one node, and leaves one
// candidate. The fewer nodes a wave has, the more groups it makes, so that even a root fills the card.
//
// If there is a block for each numeric feature, the narrow ones count as wide. A warp loads all of a feature's bins at
// once, where a thread would wait for one after another.
struct Groups {
  int narrow;
  int wide;
  int categorical;

  __device__ int numeric() const { return narrow + wide; }
  __device__ int all() const { return narrow + wide + categorical; }
};

__device__ inline Groups count_groups(const Sizes& sizes, int n_new_nodes) {
  const int most = max(sizes.wave_groups / n_new_nodes, 1);
  const int categorical = min(sizes.n_categorical, most);
  const int n_numeric = sizes.n_narrow + sizes.n_wide;
  const bool has_block_for_each = 0 < n_numeric && n_numeric <= most;
  if (has_block_for_each) return {/* narrow */ 0, /* wide */ n_numeric, categorical};
  return {min(sizes.most_narrow_groups, most), min(sizes.n_wide, most), categorical};
}

__device__ inline SplitRules read_rules(const Settings& settings, const TreeState& tree_state, const Node& node) {
  SplitRules rules;
  rules.hessian_unit = 1 / tree_state.hessian_scale;
  rules.l2 = settings.l2;
  rules.min_hessian = tree_state.min_hessian;
  rules.min_samples_leaf = settings.min_samples_leaf;
  rules.first_feature = first_in_ties(settings, node);
  rules.centres_thresholds = settings.is_forest;
  rules.gradient_unit = 1 / tree_state.gradient_scale;
  rules.l1 = settings.l1;
  rules.lower = node.lower;
  rules.upper = node.upper;
  rules.monotone = 0;
  return rules;
}

// Whether the node's draw and the interaction constraints leave it the feature. This takes hundreds of instructions.
__device__ inline bool may_split_on(const Settings& settings, const Node* nodes, const Split* splits,
                                    const u32* interaction_sets, int node, const SearchedFeature& feature) {
  return is_within_draw(settings, nodes[node], feature.draw_position) &&
         may_interact(settings, nodes, splits, interaction_sets, node, feature.feature);
}

// A new node's histogram, which may still have to be found by subtraction. Each pointer is to a first cell.
struct NodeCells {
  i64* own;
  const i64* source;   // `own`, or the parent's
  const i64* sibling;  // what is subtracted from the parent's
  int channel_length;
  bool subtracts;
  bool keeps;          // The difference is stored, because a child's subtraction may read it.

  __device__ Sums load_from(const i64* cell) const {
    const int count = cell[COUNT_CHANNEL * (i64)channel_length];
    const i64 hessian = CHANNELS == 3 ? cell[HESSIAN_CHANNEL * (i64)channel_length] : count;
    return {count, cell[GRADIENT_CHANNEL * (i64)channel_length], hessian};
  }

  __device__ Sums load(int cell) const {
    const Sums sums = load_from(source + cell);
    return subtracts ? sums - load_from(sibling + cell) : sums;
  }

  __device__ void keep(int cell, const Sums& sums) const {
    if (!keeps) return;
    own[COUNT_CHANNEL * (i64)channel_length + cell] = sums.n_rows;
    own[GRADIENT_CHANNEL * (i64)channel_length + cell] = sums.gradient;
    if (CHANNELS == 3) own[HESSIAN_CHANNEL * (i64)channel_length + cell] = sums.hessian;
  }
};

__device__ inline NodeCells locate_cells(const Settings& settings, const Sizes& sizes, const TreeState& tree_state,
                                         int tree_slot, const Node* nodes, int node, i64* pool) {
  auto cells_of = [&](int owner) { return find_histogram(settings, sizes, pool, tree_slot, owner).cells; };
  const bool subtracts = nodes[node].histogram_source == BY_SUBTRACTION;
  const bool children_may_split = nodes[node].depth + 1 < tree_state.max_depth;
  const i64* source = cells_of(subtracts ? nodes[node].parent : node);
  const i64* of_sibling = cells_of(subtracts ? sibling(node) : node);
  return {cells_of(node), source, of_sibling, sizes.channel_length, subtracts, subtracts && children_may_split};
}

__device__ inline bool is_common_bin(const SearchedFeature& feature, int index) {
  return feature.is_sparse && index == feature.common_index;
}

// The cell of a listed bin other than the common one.
__device__ inline int cell_of(const SearchedFeature& feature, int index) {
  const bool follows_common_bin = feature.is_sparse && index > feature.common_index;
  return feature.first_cell + index - follows_common_bin;
}

__device__ inline int last_cell_of(const SearchedFeature& feature) {
  return feature.first_cell + feature.last_bin - feature.is_sparse;
}

__device__ inline int code_of(const SearchedFeature& feature, const u8* sparse_codes, int index) {
  if (!feature.is_sparse) return index == feature.last_bin ? MISSING_BIN : index;
  return index == feature.common_index ? feature.common_code : sparse_codes[cell_of(feature, index)];
}

// One feature's listed bins in shared memory. With an array for each channel, neighbouring bins share no bank.
struct StagedBins {
  i64 gradients[N_BINS];
  i64 hessians[CHANNELS == 3 ? N_BINS : 1];
  int counts[N_BINS];

  __device__ Sums operator[](int index) const {
    return {counts[index], gradients[index], CHANNELS == 3 ? hessians[index] : counts[index]};
  }

  __device__ void set(int index, const Sums& sums) {
    counts[index] = sums.n_rows;
    gradients[index] = sums.gradient;
    if (CHANNELS == 3) hessians[index] = sums.hessian;
  }
};

// A node that may not split on a feature still subtracts its cells, since the node's children may.
__device__ inline bool needs_staging(const Settings& settings, const NodeCells& cells, const SearchedFeature& feature,
                                     bool may_split) {
  return is_drawn(settings, feature) && (may_split || cells.keeps);
}

// Brings a feature's bins to shared memory, and keeps those that come by subtraction. All lanes of one warp must call
// it, between two barriers.
__device__ __forceinline__ void stage_bins(const NodeCells& cells, const SearchedFeature& feature, const Sums& total,
                                           StagedBins& staged) {
  constexpr int BINS_PER_BATCH = 4;  // that a lane loads before it waits for any
  Sums in_cells = {0, 0, 0};
#pragma unroll 1
  for (int first = lane_in_warp(); first <= feature.last_bin; first += BINS_PER_BATCH * WARP_SIZE) {
    Sums batch[BINS_PER_BATCH];
    // Loads beyond the feature repeat its last cell, so that none needs a branch.
    auto cell_at = [&](int step) { return min(cell_of(feature, first + step * WARP_SIZE), last_cell_of(feature)); };
#pragma unroll
    for (int step = 0; step < BINS_PER_BATCH; ++step) {
      batch[step] = cells.load_from(cells.source + cell_at(step));
    }
#pragma unroll
    for (int step = 0; cells.subtracts && step < BINS_PER_BATCH; ++step) {
      batch[step] = batch[step] - cells.load_from(cells.sibling + cell_at(step));
    }
#pragma unroll
    for (int step = 0; step < BINS_PER_BATCH; ++step) {
      const int index = first + step * WARP_SIZE;
      if (index > feature.last_bin || is_common_bin(feature, index)) continue;
      cells.keep(cell_at(step), batch[step]);
      staged.set(index, batch[step]);
      in_cells = in_cells + batch[step];
    }
  }
  if (!feature.is_sparse) return;
  in_cells = sum_up_to_lane(in_cells);
  if (lane_in_warp() == WARP_SIZE - 1) staged.set(feature.common_index, total - in_cells);
}
