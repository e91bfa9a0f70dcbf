// The start of a tree: its scales, its depth limit and its root. kernels/tree_builder.py has the definition.

// About the gain of one split on pure noise: the sum of squared gradients over the sum of hessians. The factor makes up
// for their magnitudes having been rounded down to powers of two.
__device__ inline double estimate_noise(double sum_squared_gradients, double sum_hessians) {
  return sum_hessians > 0 ? 1.5 * sum_squared_gradients / sum_hessians : 0;
}

// The depth limit of a round's trees.
__device__ inline int draw_depth(const Settings& settings, u32 round_number) {
  const int levels_off = derive_key(settings.seed, TREE_DEPTH, round_number) % ((u32)settings.depth_spread + 1);
  return min(max(settings.given_depth - levels_off, 1), settings.max_depth);
}

// Starts a tree, whose first task is the root's histogram. If a derivative is not finite the tree is at once grown, as
// one leaf of NaN, which the engine reports.
__device__ inline void plant_root(const Settings& settings, const Magnitudes& gradients, const Magnitudes& hessians,
                                  u32 path_hash, Node& root, Route& route, TreeState& tree_state, HistogramTask& task) {
  const int n_rows = gradients.n_values;
  const bool is_finite = gradients.are_finite && hessians.are_finite;
  start_node(root, route, NO_PARENT, /* depth */ 0, path_hash);
  root.count = n_rows;
  root.value = quiet_nan();
  root.lower = -settings.max_step;
  root.upper = settings.max_step;
  root.histogram_source = FROM_ROWS;
  root.needs_search = true;

  const double noise = estimate_noise(gradients.sum_of_powers, hessians.sum_of_powers);
  const double min_hessian = ceil(settings.min_child_weight * hessians.scale);
  tree_state.gradient_scale = gradients.scale;
  tree_state.hessian_scale = hessians.scale;
  tree_state.noise = settings.constrained ? noise : noise * gradients.scale * gradients.scale;
  tree_state.min_hessian = fmin(fmax(min_hessian, 1.0), 0x1p62);  // It must be positive, and fit in 64 bits.
  tree_state.status = is_finite ? GROWING : GROWN;
  tree_state.n_nodes = 1;
  tree_state.first_new = ROOT;
  tree_state.n_queued = 0;
  tree_state.n_settled = 0;
  tree_state.n_tasks = is_finite ? 1 : 0;
  tree_state.n_listed = is_finite ? n_rows : 0;
  task = {ROOT, /* start */ 0, n_rows};
}

// Whether a slot gets a tree once none is growing. The round may have fewer trees left than there are slots.
__device__ inline bool gets_next_tree(const Settings& settings, const LoopState* loop_state, int tree_slot) {
  return loop_state->tree < loop_state->stop_tree && output_of(settings, loop_state, tree_slot) < settings.n_outputs;
}

// Every thread of a block of N_EXPONENTS must call it. They choose the scales together, and thread 0 plants.
__device__ inline void plant_tree(const Settings& settings, const LoopState* loop_state, int tree_slot,
                                  u32* exponent_counts, TreeState* tree_states, Node* nodes, Route* routes,
                                  HistogramTask* tasks) {
  exponent_counts += output_of(settings, loop_state, tree_slot) * 2 * N_EXPONENTS;
  const Magnitudes gradients = measure_magnitudes(exponent_counts, /* power */ 2);
  Magnitudes hessians = {/* scale */ 1, (double)gradients.n_values, gradients.n_values, /* are_finite */ true};
  if (!settings.constant_hessian) hessians = measure_magnitudes(exponent_counts + N_EXPONENTS, /* power */ 1);
  if (threadIdx.x != 0) return;

  const u32 path_hash = derive_key(settings.seed, NODE_FEATURES, loop_state->tree + tree_slot);
  Node& root = nodes[log_offset(settings, loop_state, tree_slot)];
  Route& route = routes[node_offset(settings, tree_slot)];
  HistogramTask& task = tasks[wave_offset(settings, tree_slot)];
  plant_root(settings, gradients, hessians, path_hash, root, route, tree_states[tree_slot], task);
  tree_states[tree_slot].max_depth = draw_depth(settings, current_round(settings, loop_state));
}
