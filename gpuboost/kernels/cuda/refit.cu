// Each leaf's exact quantile of residuals, by radix selection. portable/refit.py has the definition.
//
// A residual's bits become a key that sorts alike, and whose bytes are its digits. Each pass finds one more digit of
// every leaf's quantile: `sum_digits` sums the weights, by their next digit, of the keys that match the leaf's prefix
// so far, and `pick_digits` picks the digit at which the wanted weight is reached. For the Huber loss one more pass,
// HUBER_PASS, sums the clipped deviations from that quantile.

constexpr u64 SIGN_BIT = 1ull << 63;

// Setting the sign bit puts the positive numbers last, and inverting the negative ones reverses their order.
__device__ inline u64 key_of(double residual) {
  const u64 bits = __double_as_longlong(residual + 0.0);  // Adding 0 turns -0 into 0.
  const bool is_negative = bits & SIGN_BIT;
  return is_negative ? ~bits : bits | SIGN_BIT;
}

__device__ inline double residual_of(u64 key) {
  const bool is_negative = !(key & SIGN_BIT);
  return __longlong_as_double(is_negative ? ~key : key ^ SIGN_BIT);
}

// The number of a key's bits below the digit of that pass. Pass 0 has the highest digit.
__device__ inline int digit_shift(int pass) { return 8 * (KEY_DIGITS - 1 - pass); }

__device__ inline u64 digit_of(u64 key, int pass) { return (key >> digit_shift(pass)) % DIGIT_VALUES; }

// Whether a key has the digits that the earlier passes have picked.
__device__ inline bool matches_prefix(u64 key, u64 prefix, int pass) {
  return pass == 0 || (key ^ prefix) >> digit_shift(pass - 1) == 0;
}

// Finds each training row's leaf and key, and resets the nodes' selections.
//
// The grid is (any number of blocks, tree slots). A thread takes one node at a time, and then one row at a time.
extern "C" __global__ void locate_rows(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,  // [tree slot]
    const Route* routes,           // [tree slot][node]
    const Node* nodes,             // [logged tree][node]
    const Split* splits,           // [logged tree][node]
    const u8* by_column,           // [pack][row]
    const int* entries,            // [entry]
    const i64* entry_starts,       // [row and one more]
    const NodeId* node_of_row,     // [tree slot][row]
    const double* scores,          // [output][row]
    const double* target,          // [output][row], or [row]
    NodeId* leaf_of_row,           // [tree slot][training row]
    u64* keys,                     // [tree slot][training row]
    Selection* selections          // [tree slot][node]
) {
  const int tree_slot = blockIdx.y;
  const int output = output_of(settings, loop_state, tree_slot);
  if (!needs_refit(tree_states[tree_slot])) return;
  routes += node_offset(settings, tree_slot);
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  node_of_row += (i64)tree_slot * settings.n_rows;
  scores += (i64)output * settings.n_rows;
  target += target_offset(settings, output);
  leaf_of_row += (i64)tree_slot * settings.n_train;
  keys += (i64)tree_slot * settings.n_train;
  selections += node_offset(settings, tree_slot);
  const BinnedRows binned = {by_column, (u32)settings.n_rows, entries, entry_starts};

  for (i64 node = thread_in_grid(); node < tree_states[tree_slot].n_nodes; node += threads_in_grid()) {
    selections[node] = {};
  }
  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    const int node = last_node(routes, splits, binned, node_of_row, row);
    leaf_of_row[row] = surviving_node(nodes, node);
    keys[row] = key_of(target[row] - scores[row]);
  }
}

// In the first passes all rows add to a few of the `digit_sums`, where their atomics would queue. So a block gathers
// in a cache in shared memory. Each entry goes to the first sum that asks for it, and other sums bypass the cache.
constexpr int CACHE_ENTRIES = 2048;
constexpr u64 NO_OWNER = 0;

struct SumCache {
  u64 sums[CACHE_ENTRIES];
  u64 owners[CACHE_ENTRIES];  // one more than the index in `digit_sums`
};

__device__ inline void clear_cache(SumCache& cache) {
  for (int entry = threadIdx.x; entry < CACHE_ENTRIES; entry += blockDim.x) {
    cache.owners[entry] = NO_OWNER;
    cache.sums[entry] = 0;
  }
}

__device__ inline void add_through_cache(SumCache& cache, u64* digit_sums, u64 index, u64 amount) {
  const int entry = mix(index) % CACHE_ENTRIES;
  const u64 claim = index + 1;
  const u64 owner = atomicCAS(&cache.owners[entry], NO_OWNER, claim);
  if (owner == NO_OWNER || owner == claim) {
    add_to_shared_sum(&cache.sums[entry], amount);
  } else {
    atomicAdd(&digit_sums[index], amount);
  }
}

__device__ inline void flush_cache(const SumCache& cache, u64* digit_sums) {
  for (int entry = threadIdx.x; entry < CACHE_ENTRIES; entry += blockDim.x) {
    if (cache.owners[entry] != NO_OWNER) atomicAdd(&digit_sums[cache.owners[entry] - 1], cache.sums[entry]);
  }
}

// A row's deviation from its leaf's median, in units of `delta` and clipped at 1, times its weight.
__device__ inline i64 clipped_deviation(u64 key, u64 median_key, double delta, i64 weight) {
  const double deviation = (residual_of(key) - residual_of(median_key)) / delta;
  return (i64)rint(fmin(fmax(deviation, -1.0), 1.0) * weight);
}

// Sums the weights of the rows that are still in question, by leaf and by this pass's digit. HUBER_PASS sums all rows'
// clipped deviations instead, at digit 0.
//
// The grid is (any number of blocks, tree slots). A thread takes one row at a time.
extern "C" __global__ void sum_digits(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,  // [tree slot]
    int pass,
    const NodeId* leaf_of_row,     // [tree slot][training row]
    const u64* keys,               // [tree slot][training row]
    const i64* integer_weights,    // [training row]
    const u8* draws,               // [sample][training row], or null without row sampling
    const double* parameters,      // [output]: the quantile's level, or Huber's delta
    const Selection* selections,   // [tree slot][node]
    u64* digit_sums                // [tree slot][node][digit]
) {
  __shared__ SumCache cache;
  const int tree_slot = blockIdx.y;
  if (!needs_refit(tree_states[tree_slot])) return;
  leaf_of_row += (i64)tree_slot * settings.n_train;
  keys += (i64)tree_slot * settings.n_train;
  selections += node_offset(settings, tree_slot);
  digit_sums += node_offset(settings, tree_slot) * DIGIT_VALUES;
  draws += draw_offset(settings, output_of(settings, loop_state, tree_slot));
  clear_cache(cache);
  __syncthreads();

  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    const int leaf = leaf_of_row[row];
    const int n_draws = count_draws(settings, draws, row);
    const u64 key = keys[row];
    const u64 prefix = selections[leaf].prefix;
    if (n_draws == 0) continue;
    if (pass != HUBER_PASS && !matches_prefix(key, prefix, pass)) continue;
    u64 index = (u64)leaf * DIGIT_VALUES;
    u64 amount = integer_weights[row];
    if (pass == HUBER_PASS) {
      const double delta = parameters[output_of(settings, loop_state, tree_slot)];
      amount = clipped_deviation(key, prefix, delta, integer_weights[row]);
    } else {
      index += digit_of(key, pass);
    }
    add_through_cache(cache, digit_sums, index, amount * n_draws);
  }
  __syncthreads();
  flush_cache(cache, digit_sums);
}

// Before the first digit is picked, a leaf's `sums` hold all of its weight.
__device__ inline void start_selection(Selection& selection, const i64* sums, double level) {
  for (int digit = 0; digit < DIGIT_VALUES; ++digit) {
    selection.total_weight += sums[digit];
  }
  selection.wanted_weight = ceil(level * selection.total_weight);
}

// Adds to the prefix the first digit at which the running weight reaches the wanted one, and clears the sums.
__device__ inline void pick_digit(Selection& selection, i64* sums, int pass) {
  i64 running_weight = 0;
  i64 skipped_weight = 0;
  u64 picked = 0;
#pragma unroll 8
  for (int digit = 0; digit < DIGIT_VALUES; ++digit) {
    running_weight += sums[digit];
    sums[digit] = 0;
    if (running_weight < selection.wanted_weight) {
      skipped_weight = running_weight;
      picked = digit + 1;
    }
  }
  selection.wanted_weight -= skipped_weight;
  selection.prefix |= picked << digit_shift(pass);
}

// Picks each leaf's next digit, so that after the last one its value is its quantile. HUBER_PASS adds the mean clipped
// deviation to that. The sums are left zero for the next pass.
//
// The grid is (any number of blocks, tree slots). A thread takes one node at a time.
extern "C" __global__ void pick_digits(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,  // [tree slot]
    int pass,
    const double* parameters,      // [output]: the quantile's level, or Huber's delta
    Selection* selections,         // [tree slot][node]
    i64* digit_sums,               // [tree slot][node][digit]
    Node* nodes                    // [logged tree][node]
) {
  const int tree_slot = blockIdx.y;
  if (!needs_refit(tree_states[tree_slot])) return;
  nodes += log_offset(settings, loop_state, tree_slot);
  selections += node_offset(settings, tree_slot);
  digit_sums += node_offset(settings, tree_slot) * DIGIT_VALUES;
  const double parameter = parameters[output_of(settings, loop_state, tree_slot)];
  const double level = settings.refit == HUBER_REFIT ? 0.5 : parameter;

  for (i64 node = thread_in_grid(); node < tree_states[tree_slot].n_nodes; node += threads_in_grid()) {
    if (!is_leaf_with_rows(nodes, node)) continue;
    Selection& selection = selections[node];
    i64* sums = digit_sums + node * DIGIT_VALUES;
    if (pass == HUBER_PASS) {
      nodes[node].value += (double)sums[0] / selection.total_weight * parameter;
      sums[0] = 0;
      continue;
    }
    if (pass == 0) start_selection(selection, sums, level);
    pick_digit(selection, sums, pass);
    nodes[node].value = residual_of(selection.prefix);
  }
}

// From the refitted steps in the leaves, finds all nodes' values, as its twin in tree_builder.py does.
//
// The grid has a block for each tree slot, of which only thread 0 works. Children come after their parents, so one
// loop goes up the tree and one goes down.
extern "C" __global__ void settle_values(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,  // [tree slot]
    const Split* splits,           // [logged tree][node]
    const int* monotone,           // [bound or free output][feature]
    Node* nodes                    // [logged tree][node]
) {
  const int tree_slot = blockIdx.x;
  const TreeState& tree_state = tree_states[tree_slot];
  if (threadIdx.x != 0 || !needs_refit(tree_state)) return;
  nodes += log_offset(settings, loop_state, tree_slot);
  splits += log_offset(settings, loop_state, tree_slot);
  monotone += monotone_offset(settings, loop_state, tree_slot);

  // An inner node's step is the mean of its children's.
  for (int index = tree_state.n_nodes - 1; index >= ROOT; --index) {
    Node& node = nodes[index];
    if (!node.is_split) continue;
    const Node& left = nodes[node.left];
    const Node& right = nodes[node.left + 1];
    node.value = (left.value * left.count + right.value * right.count) / node.count;
  }
  // The steps have changed, so the monotone bounds between them are found anew.
  for (int index = ROOT; index < tree_state.n_nodes; ++index) {
    Node& node = nodes[index];
    const Split& split = splits[index];
    if (node.is_split) bound_children(node, nodes[node.left], nodes[node.left + 1], split, monotone[split.feature]);
    if (is_pruned(nodes, index)) {
      node.value = nodes[node.parent].value;
    } else {
      node.value = clip_step(node.value, node.lower, node.upper) * settings.learning_rate;
    }
  }
}
