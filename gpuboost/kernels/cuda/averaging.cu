// What only the trees of a forest need: a second search, and the out-of-bag sums.
//
// The variant sets what descent.cu needs.

// After a search, prepares a second one, in which the nodes that have found no split may use all features.
// kernels/tree_builder.py has the definition.
//
// The grid is (any number of blocks, tree slots). A thread takes one new node at a time.
extern "C" __global__ void widen_draws(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const TreeState* tree_states,          // [tree slot]
    const int* candidates_per_node,        // [tree slot]
    const Split* __restrict__ candidates,  // [tree slot][slot_candidates]
    Node* __restrict__ nodes               // [logged tree][node]
) {
  const int tree_slot = blockIdx.y;
  const TreeState& tree_state = tree_states[tree_slot];
  if (tree_state.n_tasks == 0) return;
  const int per_node = candidates_per_node[tree_slot];
  nodes += log_offset(settings, loop_state, tree_slot) + tree_state.first_new;
  candidates += candidate_offset(sizes, tree_slot);

  const int n_new_nodes = tree_state.n_nodes - tree_state.first_new;
  for (i64 new_node = thread_in_grid(); new_node < n_new_nodes; new_node += threads_in_grid()) {
    Node& node = nodes[new_node];
    if (!node.needs_search) continue;
    bool has_split = false;
#pragma unroll 4
    for (int group = 0; group < per_node; ++group) {
      has_split |= candidates[new_node * per_node + group].split_score > 0;
    }
    if (has_split) {
      node.needs_search = false;
      node.is_searched = true;
    } else {
      node.n_passed_over = settings.tree_features - settings.node_features;
    }
  }
}

// A forest's form of `update_scores`: adds each grown tree for the rows that it has left out, and counts those.
//
// The grid is (any number of blocks, tree slots). A thread takes one row at a time.
extern "C" __global__ void add_out_of_bag(
    const Settings settings,
    const LoopState* loop_state,
    i64 n_forest_trees,                      // Any trees after these only fill the last round.
    const TreeState* tree_states,            // [tree slot]
    const Route* __restrict__ routes,        // [tree slot][node]
    const Node* __restrict__ nodes,          // [logged tree][node]
    const Split* __restrict__ splits,        // [logged tree][node]
    const u8* __restrict__ by_column,        // [pack][row]
    const int* __restrict__ entries,         // [entry]
    const i64* __restrict__ entry_starts,    // [row and one more]
    const NodeId* __restrict__ node_of_row,  // [tree slot][row]
    const u8* __restrict__ draws,            // [sample][training row], or null without row sampling
    double* __restrict__ scores,             // [output][row]
    int* __restrict__ times_left_out         // [output][row]
) {
  const int tree_slot = blockIdx.y;
  if (tree_states[tree_slot].status != GROWN || loop_state->tree + tree_slot >= n_forest_trees) return;
  nodes += log_offset(settings, loop_state, tree_slot);
  if (nodes[ROOT].count == 0) return;
  splits += log_offset(settings, loop_state, tree_slot);
  routes += node_offset(settings, tree_slot);
  node_of_row += (i64)tree_slot * settings.n_rows;
  const int output = output_of(settings, loop_state, tree_slot);
  draws += draw_offset(settings, output);
  scores += (i64)output * settings.n_rows;
  times_left_out += (i64)output * settings.n_rows;
  const BinnedRows binned = {by_column, (u32)settings.n_rows, entries, entry_starts};

  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    if (count_draws(settings, draws, row) != 0) continue;
    const double value = nodes[last_node(routes, splits, binned, node_of_row, row)].value;
    scores[row] += rint(value * settings.out_of_bag_scale);
    times_left_out[row] += 1;
  }
}
