// A growing tree's bookkeeping: which nodes wait, which expand, and what they are worth. One block keeps each tree.
//
// This is the twin of kernels/tree_builder.py, which is the definition and explains the queue. Some of its functions
// stand elsewhere: `sibling` and `start_node` in layout.cu, those that start a tree in planting.cu, `widen_draws` in
// averaging.cu, and `settle_values` in refit.cu. Only some fits compile the last two.

// One tree slot's share of the buffers.
struct Tree {
  Node* nodes;              // [node]
  Split* splits;            // [node]
  Route* routes;            // [node]
  int* queue;               // [position]: a stack, or under a leaf budget a sorted list
  int* arrivals;            // [2][new node]: the two buffers of `Arrivals`
  int* chosen;              // the nodes that this wave expands
  int* task_of_node;        // [node]: NO_TASK unless its histogram is summed from its rows
  const int* monotone;      // [feature]
  const Locator* locators;  // [feature]
};

__device__ inline bool has_leaf_budget(const Settings& settings) { return settings.max_splits != 0; }

// From a node's sums, its `sum_hessians`, and as its value the step before the learning rate.
__device__ inline void set_step(Node& node, const Node& parent, const Settings& settings, const TreeState& tree_state) {
  node.sum_hessians = node.hessian / tree_state.hessian_scale;
  node.value = leaf_step(node, parent, settings, tree_state);
}

// What the searches have left for one tree.
struct Candidates {
  const Split* splits;  // [new node][candidate]
  int per_node;
};

// The best of a node's candidates, which `n_lanes` neighbours look through together, and the first of them gets. All
// lanes of the warp must call it, with no candidates if they have no node to look at.
__device__ inline int best_candidate(const Split* candidates, int n_candidates, int n_lanes, int first_feature) {
  Contender best = {NO_SPLIT, NO_FEATURE, 0};
#pragma unroll 4
  for (int index = threadIdx.x & (n_lanes - 1); index < n_candidates; index += n_lanes) {
    best = better_of(best, {candidates[index].split_score, tie_rank(candidates[index].feature, first_feature), index});
  }
  return best_of_lanes(best, n_lanes).index;
}

__device__ inline bool has_candidates(const Node& node) { return node.needs_search || node.is_searched; }

// Gives a new node the best of its candidates if that one's gain is worthwhile, and says whether it was.
__device__ bool accept_split(const Tree& tree, int index, const Split& best, const Settings& settings,
                             const TreeState& tree_state) {
  Node& node = tree.nodes[index];
  if (index == ROOT) {  // Its sums were unknown until its search.
    set_step(node, node, settings, tree_state);
    node.value *= settings.learning_rate;
  }
  if (!has_candidates(node)) return false;
  if (best.split_score <= 0) return false;
  const double gain = split_gain(best.split_score, node, settings, tree_state);
  const double noise = settings.noise_share * node.value * node.value * node.sum_hessians;
  const bool is_worthwhile = gain > settings.min_gain && gain > noise;
  if (!is_worthwhile) return false;
  tree.splits[index] = best;
  node.gain = gain;
  if (has_leaf_budget(settings)) link_weaker_ancestor(tree.nodes, index);
  return true;
}

// Lists the new nodes that get a split in `accepted`, by rising number, and returns how many they are. A wave with few
// nodes has many candidates for each, and so gives each several lanes.
__device__ inline int accept_splits(const Tree& tree, const Candidates& candidates, const Settings& settings,
                                    const TreeState& tree_state, int* accepted) {
  int n_lanes = WARP_SIZE;
  while (n_lanes > 1 && n_lanes * (tree_state.n_nodes - tree_state.first_new) > blockDim.x) {
    n_lanes /= 2;
  }
  int n_accepted = 0;
  for (int first = tree_state.first_new; first < tree_state.n_nodes; first += blockDim.x / n_lanes) {
    const int node = first + threadIdx.x / n_lanes;
    const bool exists = node < tree_state.n_nodes;
    const int n_candidates = exists && has_candidates(tree.nodes[node]) ? candidates.per_node : 0;
    const Split* own_candidates = candidates.splits + (node - tree_state.first_new) * n_candidates;
    const int first_feature = exists ? first_in_ties(settings, tree.nodes[node]) : 0;
    const Split& best = own_candidates[best_candidate(own_candidates, n_candidates, n_lanes, first_feature)];
    const bool leads = exists && threadIdx.x % n_lanes == 0;
    const bool is_accepted = leads && accept_split(tree, node, best, settings, tree_state);
    const Scan scan = scan_block(is_accepted);
    if (is_accepted) accepted[n_accepted + scan.before] = node;
    n_accepted += scan.total;
  }
  return n_accepted;
}

// The outcome of filling `chosen`.
struct Choice {
  int n_chosen;
  bool some_wait;  // There are queued nodes that are neither expanded nor chosen.
};

// Under a leaf budget, a wave takes the first queued nodes that are not yet expanded.
__device__ inline Choice pick_best_nodes(const Tree& tree, int n_arrivals, const Settings& settings,
                                         TreeState& tree_state) {
  const Arrivals arrivals = {tree.arrivals, tree.arrivals + 2 * settings.wave_width, n_arrivals};
  tree_state.n_queued = merge_arrivals(tree.nodes, tree.queue, tree_state.n_queued, settings.max_splits, arrivals);
  // Only the first waiting node is sure to be kept. The others may use a part of the room that sure ones never need.
  const int spare_expansions = (settings.node_capacity - tree_state.n_nodes) / 2 - settings.max_splits;
  const int most_chosen = min(max(spare_expansions, 0) / SPECULATION_PARTS + 1, settings.wave_width);
  int n_unexpanded = 0;
  for (int first = tree_state.n_settled; first < tree_state.n_queued; first += blockDim.x) {
    const int position = first + threadIdx.x;
    const bool waits = position < tree_state.n_queued && tree.nodes[tree.queue[position]].left == 0;
    const Scan scan = scan_block(waits);
    const int place = n_unexpanded + scan.before;
    if (waits && place < most_chosen) tree.chosen[place] = tree.queue[position];
    n_unexpanded += scan.total;
    if (n_unexpanded > most_chosen) break;
    // A later arrival comes after its parent, so none can get ahead of the first node that waits now.
    if (n_unexpanded == 0) tree_state.n_settled = min(first + (int)blockDim.x, tree_state.n_queued);
  }
  return {min(n_unexpanded, most_chosen), n_unexpanded > most_chosen};
}

// Without a budget the queue is a stack, with the arrivals already on top. A wave takes the newest nodes, while their
// histograms are still in the pool.
__device__ inline Choice pick_newest_nodes(const Tree& tree, int n_arrivals, const Settings& settings,
                                           TreeState& tree_state) {
  const int n_unexpanded = tree_state.n_queued + n_arrivals;
  const int n_chosen = min(n_unexpanded, settings.wave_width);
  tree_state.n_queued = n_unexpanded - n_chosen;
#pragma unroll 1
  for (int index = threadIdx.x; index < n_chosen; index += blockDim.x) {
    tree.chosen[index] = tree.queue[tree_state.n_queued + index];
  }
  return {n_chosen, tree_state.n_queued > 0};
}

// Whether a node is the last in a full leaf budget, so that there will never be room for its children's splits.
__device__ inline bool spends_last_leaf(const Tree& tree, int node, const Settings& settings,
                                        const TreeState& tree_state) {
  const bool is_full = has_leaf_budget(settings) && tree_state.n_queued == settings.max_splits;
  return is_full && tree.queue[settings.max_splits - 1] == node;
}

__device__ inline bool can_split(const Node& child, const Settings& settings, const TreeState& tree_state) {
  const bool is_at_max_depth = child.depth >= tree_state.max_depth;
  const bool has_too_few_rows = child.count / 2 < settings.min_samples_leaf;
  const bool is_pure = child.value <= settings.lowest_step || child.value >= settings.highest_step;
  return !(is_at_max_depth || has_too_few_rows || is_pure);
}

__device__ inline void set_sums(Node& left, Node& right, const Node& parent, const Split& split) {
  left.count = split.left_count;
  left.gradient = split.left_gradient;
  left.hessian = split.left_hessian;
  right.count = parent.count - split.left_count;
  right.gradient = parent.gradient - split.left_gradient;
  right.hessian = parent.hessian - split.left_hessian;
}

// Copies what the row kernels need of an expanded node to where one load gets it all.
__device__ inline void set_route(Route& route, const Node& node, const Split& split, const Locator& locator) {
  route.locator = locator;
  route.left = node.left;
  route.bin = split.bin;
  route.missing_left = split.missing_left;
  route.categorical = split.categorical;
  route.moves_rows = node.moves_rows;
}

// Makes a node's children, `left` and `left + 1`, and decides which of them need a histogram and how they get it.
// `tree_state.n_nodes` already counts all of this wave's children.
__device__ void expand(const Tree& tree, int index, int left, const Settings& settings, const TreeState& tree_state) {
  Node& parent = tree.nodes[index];
  const Split& split = tree.splits[index];
  const int right = left + 1;
  set_sums(tree.nodes[left], tree.nodes[right], parent, split);
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    Node& child = tree.nodes[left + side];
    start_node(child, tree.routes[left + side], index, parent.depth + 1, combine(parent.path_hash, side));
    set_step(child, parent, settings, tree_state);
    if (can_split(child, settings, tree_state) && !spends_last_leaf(tree, index, settings, tree_state)) {
      child.needs_search = true;
      child.histogram_source = FROM_ROWS;
      parent.moves_rows = true;
    }
  }
  bound_children(parent, tree.nodes[left], tree.nodes[right], split, tree.monotone[split.feature]);
  tree.nodes[left].value *= settings.learning_rate;
  tree.nodes[right].value *= settings.learning_rate;

  // The ring of histogram slots holds those of the newest nodes.
  const bool parent_keeps_histogram = tree_state.n_nodes - index <= settings.n_histogram_slots;
  if (parent.moves_rows && parent_keeps_histogram) {
    const int smaller = tree.nodes[right].count < tree.nodes[left].count ? right : left;
    tree.nodes[smaller].histogram_source = FROM_ROWS;
    tree.nodes[sibling(smaller)].histogram_source = BY_SUBTRACTION;
  }
  parent.left = left;
  parent.is_split = true;
  set_route(tree.routes[index], parent, split, tree.locators[split.feature]);
}

// Numbers the histograms to sum from rows, and gives each its range of the row list. A task's cursor is where routing
// is to write its next row.
__device__ void list_tasks(const Tree& tree, TreeState& tree_state, HistogramTask* tasks, int* cursors) {
  tree_state.n_tasks = 0;
  tree_state.n_listed = 0;
  for (int first = tree_state.first_new; first < tree_state.n_nodes; first += blockDim.x) {
    const int node = first + threadIdx.x;
    const bool exists = node < tree_state.n_nodes;
    const bool is_task = exists && tree.nodes[node].histogram_source == FROM_ROWS;
    const Scan task_scan = scan_block(is_task);
    const int n_rows = is_task ? tree.nodes[node].count : 0;
    const Scan row_scan = scan_block(n_rows);
    const int task = tree_state.n_tasks + task_scan.before;
    const int start = tree_state.n_listed + row_scan.before;
    if (exists) tree.task_of_node[node] = is_task ? task : NO_TASK;
    if (is_task) {
      tasks[task] = {node, start, n_rows};
      cursors[task] = start;
    }
    tree_state.n_tasks += task_scan.total;
    tree_state.n_listed += row_scan.total;
  }
}

// Rows may have moved on to surplus nodes, so those get the value of the leaf that survives above them.
__device__ void prune(Node* nodes, int n_nodes) {
  for (int node = threadIdx.x; node < n_nodes; node += blockDim.x) {
    const int survivor = surviving_node(nodes, node);
    if (survivor != node) nodes[node].value = nodes[survivor].value;
  }
}

// One wave's decisions for one tree. Every thread of the block must call it, and each keeps its own copy of
// `tree_state` up to date.
__device__ inline void grow_one_wave(const Tree& tree, const Candidates& candidates, const Settings& settings,
                                     TreeState& tree_state, HistogramTask* tasks, int* cursors) {
  int* accepted = has_leaf_budget(settings) ? tree.arrivals : tree.queue + tree_state.n_queued;
  const int n_arrivals = accept_splits(tree, candidates, settings, tree_state, accepted);
  __syncthreads();

  const Choice choice = has_leaf_budget(settings) ? pick_best_nodes(tree, n_arrivals, settings, tree_state)
                                                  : pick_newest_nodes(tree, n_arrivals, settings, tree_state);
  __syncthreads();

  tree_state.first_new = tree_state.n_nodes;
  tree_state.n_nodes += 2 * choice.n_chosen;
  for (int index = threadIdx.x; index < choice.n_chosen; index += blockDim.x) {
    expand(tree, tree.chosen[index], tree_state.first_new + 2 * index, settings, tree_state);
  }
  __syncthreads();

  list_tasks(tree, tree_state, tasks, cursors);
  const bool is_finished = tree_state.n_tasks == 0 && !choice.some_wait;
  if (is_finished) {
    tree_state.status = GROWN;
    if (has_leaf_budget(settings)) prune(tree.nodes, tree_state.n_nodes);
  }
}

// Frees the slots of grown trees, and moves on to the next trees once no slot is growing. Every thread of the launch's
// only block must call it, and the first ones take a tree slot each.
__device__ inline void close_grown_trees(const Settings& settings, LoopState* loop_state, TreeState* tree_states,
                                         int* n_drawn) {
  const u32 tree_slot = threadIdx.x;
  const int status = tree_slot < settings.n_tree_slots ? tree_states[tree_slot].status : IDLE;
  const int n_growing = __syncthreads_count(status == GROWING);
  const int n_grown = __syncthreads_count(status == GROWN);
  if (status == GROWN) tree_states[tree_slot].status = IDLE;
  if (threadIdx.x != 0) return;

  loop_state->may_plant = n_growing == 0;
  loop_state->new_round = false;
  const bool last_tree_has_just_finished = n_growing == 0 && n_grown != 0;
  if (!last_tree_has_just_finished) return;
  const int trees_left_in_round = settings.n_outputs - output_of(settings, loop_state, /* tree_slot */ 0);
  loop_state->tree += min(settings.n_tree_slots, trees_left_in_round);
  loop_state->new_round = output_of(settings, loop_state, /* tree_slot */ 0) == 0;
  if (!loop_state->new_round) return;
#pragma unroll 1
  for (int sample = 0; sample < settings.n_samples; ++sample) {
    n_drawn[sample] = 0;
  }
}

// Queues the new nodes, expands the next ones, and finishes the trees that have none left. With one tree slot it may
// also do the work of `close_trees`.
//
// The grid has a block for each tree slot. Its threads share out the nodes of each stage.
extern "C" __global__ void __launch_bounds__(256, 1) choose_splits(
    const Settings settings,
    const Sizes sizes,
    LoopState* loop_state,
    int closes,
    const Split* candidates,         // [tree slot][slot_candidates]
    const int* candidates_per_node,  // [tree slot]
    TreeState* tree_states,          // [tree slot]
    Node* nodes,                     // [logged tree][node]
    Split* splits,                   // [logged tree][node]
    Route* routes,                   // [tree slot][node]
    int* queue,                      // [tree slot][node]
    int* arrivals,                   // [tree slot][2][new node]
    int* chosen,                     // [tree slot][new node]
    HistogramTask* tasks,            // [tree slot][task]
    int* cursors,                    // [tree slot][task]
    int* task_of_node,               // [tree slot][node]
    int* n_drawn,                    // [sample]
    const int* monotone,             // [bound or free output][feature]
    const Locator* locators          // [feature]
) {
  const int tree_slot = blockIdx.x;
  TreeState tree_state = tree_states[tree_slot];

  Tree tree;
  tree.nodes = nodes + log_offset(settings, loop_state, tree_slot);
  tree.splits = splits + log_offset(settings, loop_state, tree_slot);
  tree.routes = routes + node_offset(settings, tree_slot);
  tree.queue = queue + node_offset(settings, tree_slot);
  tree.arrivals = arrivals + 2 * wave_offset(settings, tree_slot);
  tree.chosen = chosen + wave_offset(settings, tree_slot);
  tree.task_of_node = task_of_node + node_offset(settings, tree_slot);
  tree.monotone = monotone + monotone_offset(settings, loop_state, tree_slot);
  tree.locators = locators;
  candidates += candidate_offset(sizes, tree_slot);
  tasks += wave_offset(settings, tree_slot);
  cursors += wave_offset(settings, tree_slot);

  if (tree_state.status == GROWING) {
    grow_one_wave(tree, {candidates, candidates_per_node[tree_slot]}, settings, tree_state, tasks, cursors);
    if (threadIdx.x == 0) tree_states[tree_slot] = tree_state;
  }
  if (closes) close_grown_trees(settings, loop_state, tree_states, n_drawn);
}

// The grid is one warp.
extern "C" __global__ void close_trees(
    const Settings settings,
    LoopState* loop_state,
    TreeState* tree_states,  // [tree slot]
    int* n_drawn             // [sample]
) {
  close_grown_trees(settings, loop_state, tree_states, n_drawn);
}
