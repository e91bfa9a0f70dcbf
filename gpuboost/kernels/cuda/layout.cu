// Where things are in a fit's buffers, which workspace.py allocates. The kernels' comments give shapes in these words:
//
//   tree slot    One of the trees that grow side by side. They are those of consecutive outputs.
//   sample       The rows that a round draws, either for all of its trees or for one output's.
//   logged tree  One of the trees since the host last read the log. A tree grows in its place in that log.
//   new node     A node that the last wave made, counted from TreeState.first_new.
//   task         A new node whose histogram is summed from its rows.
//   position     A pack's place among those that have a feature of the round.
//   tile         TILE consecutive positions.
//   place        Where a feature that may split stands among the searched ones: narrow, wide, and then categorical.
//   channel      What a histogram sums: the count, the gradient, and the hessian unless that is constant.
//   candidate    A node's best split within one group of features.
//
// The pool of histograms is [tree slot][histogram slot][channel][cell], with the cells of kernels/cells.py.

constexpr int ROOT = 0;
constexpr int NO_PARENT = -1;
constexpr int NO_TASK = -1;

constexpr int COUNT_CHANNEL = 0;
constexpr int GRADIENT_CHANNEL = 1;
constexpr int HESSIAN_CHANNEL = 2;

// All channels of a bin, or of several bins together. The gradient and the hessian are scaled and rounded.
struct Sums {
  int n_rows;
  i64 gradient;
  i64 hessian;
};

__device__ inline Sums operator+(const Sums& first, const Sums& second) {
  return {first.n_rows + second.n_rows, first.gradient + second.gradient, first.hessian + second.hessian};
}

__device__ inline Sums operator-(const Sums& first, const Sums& second) {
  return {first.n_rows - second.n_rows, first.gradient - second.gradient, first.hessian - second.hessian};
}

__device__ inline Sums sum_up_to_lane(const Sums& own) {
  return {sum_up_to_lane(own.n_rows), sum_up_to_lane(own.gradient), sum_up_to_lane(own.hessian)};
}

// Children are made in pairs after the root, so left ones have odd numbers. Counted from node 1, two siblings differ
// in the lowest bit alone.
__device__ inline int sibling(int node) { return ((node - 1) ^ 1) + 1; }

// Makes a node a leaf that needs no work.
__device__ inline void start_node(Node& node, Route& route, int parent, int depth, u32 path_hash) {
  node.parent = parent;
  node.depth = depth;
  node.path_hash = path_hash;
  node.gain = 0;
  node.left = 0;
  node.weaker_ancestor = NO_PARENT;
  node.n_passed_over = 0;
  node.histogram_source = NO_HISTOGRAM;
  node.needs_search = false;
  node.is_searched = false;
  node.moves_rows = false;
  node.is_split = false;
  route = {};
}

// Whether pruning has cut a node off, by undoing its parent's split.
__device__ inline bool is_pruned(const Node* nodes, int node) {
  return node != ROOT && !nodes[nodes[node].parent].is_split;
}

// The node itself, or if it is pruned then the leaf above it.
__device__ inline int surviving_node(const Node* nodes, int node) {
  while (is_pruned(nodes, node)) {
    node = nodes[node].parent;
  }
  return node;
}

__device__ inline bool is_leaf_with_rows(const Node* nodes, int node) {
  return !nodes[node].is_split && nodes[node].count != 0 && !is_pruned(nodes, node);
}

// A tree that never got past planting has a derivative that is not finite, and keeps its NaN.
__device__ inline bool needs_refit(const TreeState& tree_state) {
  return tree_state.status == GROWN && tree_state.first_new != ROOT;
}

__device__ inline int count_channels(const Settings& settings) { return settings.constant_hessian ? 2 : 3; }

__device__ inline bool is_drawn(const Settings& settings, const SearchedFeature& feature) {
  return feature.draw_position < settings.tree_features;
}

__device__ inline bool draws_rows(const Settings& settings) { return settings.n_draw_limits != 0; }

__device__ inline int sample_of(const Settings& settings, int output) { return settings.n_samples > 1 ? output : 0; }

// Where an output's sample begins in `draws`. Without row sampling that is 0, and `draws` is null.
__device__ inline i64 draw_offset(const Settings& settings, int output) {
  return (i64)sample_of(settings, output) * settings.n_train;
}

// How often a sample, whose `draws` these are, has a training row.
__device__ inline int count_draws(const Settings& settings, const u8* draws, i64 row) {
  return draws_rows(settings) ? draws[row] : 1;
}

__device__ inline i64 current_round(const Settings& settings, const LoopState* loop_state) {
  return loop_state->tree / settings.n_outputs;
}

// The output whose tree grows in a slot. It is n_outputs or more for a slot that the round has no tree left for.
__device__ inline int output_of(const Settings& settings, const LoopState* loop_state, int tree_slot) {
  return (int)(loop_state->tree % settings.n_outputs) + tree_slot;
}

// Where a tree's directions begin in `monotone`, which is [bound or free output][feature]. Its second row is zero.
__device__ inline int monotone_offset(const Settings& settings, const LoopState* loop_state, int tree_slot) {
  if (settings.n_free_outputs == 0) return 0;
  const bool is_free = output_of(settings, loop_state, tree_slot) >= settings.n_outputs - settings.n_free_outputs;
  return is_free ? settings.n_features : 0;
}

// Where an output begins in `target`, whose rows the outputs take in turn.
__device__ inline i64 target_offset(const Settings& settings, int output) {
  return (i64)((u32)output % settings.n_targets) * settings.n_rows;
}

// Where a slot's tree begins in a buffer that is [logged tree][node].
__device__ inline i64 log_offset(const Settings& settings, const LoopState* loop_state, int tree_slot) {
  const i64 logged_tree = loop_state->tree + tree_slot - loop_state->first_tree;
  return logged_tree * settings.node_capacity;
}

// Where a slot begins in a buffer that is [tree slot][node].
__device__ inline i64 node_offset(const Settings& settings, int tree_slot) {
  return (i64)tree_slot * settings.node_capacity;
}

// Where a slot begins in a buffer that is [tree slot][new node] or [tree slot][task].
__device__ inline int wave_offset(const Settings& settings, int tree_slot) {
  return tree_slot * 2 * settings.wave_width;
}

// Where a slot begins in `candidates`.
__device__ inline i64 candidate_offset(const Sizes& sizes, int tree_slot) {
  return (i64)tree_slot * sizes.slot_candidates;
}

// One histogram of the pool. Kernels that add to it see its words as unsigned, because atomics take only those.
template <class Word>
struct Histogram {
  Word* cells;  // [channel][cell]
  int channel_length;

  __device__ Word* at(int channel, int cell) const { return cells + (i64)channel * channel_length + cell; }
};

// A tree's histogram slots are a ring.
template <class Word>
__device__ inline Histogram<Word> find_histogram(const Settings& settings, const Sizes& sizes, Word* pool,
                                                 int tree_slot, int node) {
  const u32 histogram = tree_slot * settings.n_histogram_slots + (u32)node % settings.n_histogram_slots;
  return {pool + (u64)(histogram * count_channels(settings)) * (u32)sizes.channel_length, sizes.channel_length};
}

// `by_row` is read and written as uint4, which holds a byte for each of 16 packs.
constexpr int BINS_PER_LOAD = 16;
constexpr int LOADS_PER_TILE = TILE / BINS_PER_LOAD;
