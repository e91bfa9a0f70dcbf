// The features that a node draws where interaction constraints bar some. portable/sampling.py has the definition.

// Goes through a node's shuffle of the round's features until it has met enough that the node may use, and counts the
// others. Every thread of the block must call it.
__device__ inline int count_passed_over(const Settings& settings, const Node* nodes, const Split* splits,
                                        const u32* interaction_sets, u32 round_key, int node) {
  int n_allowed = 0;
  int n_passed_over = 0;
  for (int first = 0; first < settings.tree_features && n_allowed < settings.node_features; first += blockDim.x) {
    const int place = first + threadIdx.x;
    const bool exists = place < settings.tree_features;
    bool is_allowed = false;
    if (exists) {
      const int draw_position = unshuffle(nodes[node].path_hash, place, settings.tree_features);
      const int feature = find_drawn_feature(settings, round_key, draw_position);
      is_allowed = may_interact(settings, nodes, splits, interaction_sets, node, feature);
    }
    const Scan scan = scan_block(is_allowed);
    const bool is_reached = exists && n_allowed + scan.before < settings.node_features;
    n_passed_over += __syncthreads_count(is_reached && !is_allowed);
    n_allowed += scan.total;
  }
  return n_passed_over;
}

// Sets `n_passed_over` for each new node that needs a search.
//
// The grid is (any number of blocks, tree slots). A block takes one node at a time, with a thread for each feature.
extern "C" __global__ void draw_node_features(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,  // [tree slot]
    const u32* interaction_sets,   // [feature][word]
    const Split* splits,           // [logged tree][node]
    Node* nodes                    // [logged tree][node]
) {
  const int tree_slot = blockIdx.y;
  const TreeState& tree_state = tree_states[tree_slot];
  if (tree_state.n_tasks == 0) return;
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  const u32 round_key = feature_key(settings, loop_state);

  for (int node = tree_state.first_new + blockIdx.x; node < tree_state.n_nodes; node += gridDim.x) {
    if (!nodes[node].needs_search) continue;
    const int n_passed_over = count_passed_over(settings, nodes, splits, interaction_sets, round_key, node);
    if (threadIdx.x == 0) nodes[node].n_passed_over = n_passed_over;
  }
}
