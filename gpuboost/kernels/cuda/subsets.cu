// The search for categorical splits; portable/search.py has the definition.
// A block takes one feature of one node, and has a thread for each level.

extern "C" __global__ void __launch_bounds__(N_BINS)
search_subsets(const Settings settings, const LoopState* loop_state, const TreeState* tree_state, const int* columns,
               const int* categorical_features, const u32* interaction_sets, const Node* nodes, const Split* splits,
               const i64* pool, Split* candidates) {
  __shared__ Sums sums[N_BINS];
  __shared__ double keys[N_BINS];  // first the ratios, by level; then the ranks, by place in their order
  __shared__ int position, last_left, missing_place;
  const int lane = blockIdx.y, level = threadIdx.x, first_new = tree_state[lane].first_new;
  if (tree_state[lane].n_tasks == 0) return;
  nodes += log_offset(settings, loop_state, lane);
  candidates += (i64)lane * 2 * settings.wave_width * count_candidates(settings) + count_tiles(settings);
  splits += log_offset(settings, loop_state, lane);

  const i64 n_items = (i64)(tree_state[lane].n_nodes - first_new) * settings.n_categorical;
  for (i64 item = blockIdx.x; item < n_items; item += gridDim.x) {
    const int index = first_new + item / settings.n_categorical;
    const Node& node = nodes[index];
    if (!node.needs_search) continue;
    const int feature = categorical_features[item % settings.n_categorical];
    Split& best = candidates[(i64)(index - first_new) * count_candidates(settings) + item % settings.n_categorical];
    __syncthreads();  // the previous item may still be reading
    if (level == 0) {
      best = {-1.0};
      position = feature;
    }
    if (settings.tree_features < settings.n_features) {
      if (level == 0) position = settings.tree_features;
      __syncthreads();
#pragma unroll 1
      for (int place = level; place < settings.tree_features; place += N_BINS)
        if (columns[place] == feature) position = place;
    }
    __syncthreads();
    if (node.hessian == 0 || !may_use(settings, nodes, splits, interaction_sets, index, position, feature)) continue;
    const Rules rules = read_rules(settings, tree_state[lane], node, 0);

    const Sums total = {(int)node.count, node.gradient, node.hessian};
    const Sums own =
        load_cell(pool + histogram_offset(settings, lane, index, position / TILE) + level * TILE + position % TILE);
    const double centred = own.gradient - own.hessian * ((double)total.gradient / total.hessian);
    const double prior = (double)total.hessian / total.count * settings.category_smoothing + 1;
    const double ratio = centred / (own.hessian + prior);
    sums[level] = own;
    keys[level] = ratio;
    __syncthreads();
    // A level's place in the order, and the sums up to it, are those of the levels that come no later.
    Sums left = {0, 0, 0};
    int place = -1;
    for (int other = 0; own.count && other < N_BINS; ++other)
      if (sums[other].count && (keys[other] < ratio || (keys[other] == ratio && other <= level))) {
        left = left + sums[other];
        ++place;
      }
    const int n_levels = __syncthreads_count(own.count);
    const double noise = tree_state[lane].noise * (CONSTRAINED ? 1 : total.hessian * rules.hessian_unit + 2 * rules.l2);
    const double penalty = max(n_levels - 2, 0) * settings.category_penalty * noise;
    if (own.count) keys[place] = rank_split(left, total, rules, 0) - penalty;
    if (level == MISSING_BIN) missing_place = place;
    __syncthreads();
    if (level == 0) {
      last_left = 0;
      for (int other = 1; other < n_levels; ++other)
        if (keys[other] > keys[last_left]) last_left = other;
    }
    __syncthreads();
    if (place == last_left) {
      const bool missing_left = missing_place < 0 ? 2ll * left.count >= total.count : missing_place <= last_left;
      best = {keys[place], left.count, left.gradient, left.hessian, feature, 0, missing_left, true};
    }
    __syncthreads();
    if (own.count ? place <= last_left : best.missing_left) atomicAdd(&best.left_bins[level / 32], 1u << level % 32);
  }
}
