// Each leaf's exact quantile of residuals, by radix selection; portable/refit.py has the definition.
//
// A residual's bits become a key that sorts alike. Each pass sums the weights by the next byte of the keys
// that match a leaf's prefix so far, and then picks the byte in which the wanted weight is reached.

constexpr int DIGITS = 256;
constexpr int CACHED_SUMS = 2048;
constexpr u64 SIGN = 1ull << 63;

__device__ inline u64 key_of(double residual) {
  const u64 bits = __double_as_longlong(residual + 0.0);
  return bits & SIGN ? ~bits : bits | SIGN;
}

__device__ inline double residual_of(u64 key) { return __longlong_as_double(key & SIGN ? key ^ SIGN : ~key); }

__device__ inline bool needs_refit(const TreeState& tree_state) { return tree_state.status == GROWN && tree_state.first_new; }

// Finds each row's leaf and key, and resets the leaves' selections.
extern "C" __global__ void locate_rows(const Settings settings, const LoopState* loop_state, const TreeState* tree_state,
                                       const Route* routes, const Node* nodes, const Split* splits,
                                       const u8* by_column, const NodeId* node_of_row, const double* scores,
                                       const double* target, NodeId* leaf_of_row, u64* keys, Selection* selections) {
  const int lane = blockIdx.y, output = output_of(settings, loop_state, lane);
  if (!needs_refit(tree_state[lane])) return;
  routes += (i64)lane * settings.node_capacity;
  nodes += log_offset(settings, loop_state, lane);
  splits += log_offset(settings, loop_state, lane);
  for (i64 node = thread_in_grid(); node < tree_state[lane].n_nodes; node += threads_in_grid())
    selections[(i64)lane * settings.node_capacity + node] = {};
  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    int node = last_node(settings, routes, splits, by_column, node_of_row + (i64)lane * settings.n_rows, row);
    while (node && !nodes[nodes[node].parent].is_split) node = nodes[node].parent;
    leaf_of_row[(i64)lane * settings.n_train + row] = node;
    keys[(i64)lane * settings.n_train + row] =
        key_of(target[target_offset(settings, output) + row] - scores[(i64)output * settings.n_rows + row]);
  }
}

// Passes 0 to 7 take a byte each. Pass 8 sums the clipped deviations for the Huber loss.
// At first all rows share a few sums, so each block gathers in a cache of whichever sums come first.
extern "C" __global__ void sum_digits(const Settings settings, const LoopState* loop_state, const TreeState* tree_state, int pass,
                                      const NodeId* leaf_of_row, const u64* keys, const i64* integer_weights,
                                      const u8* draws, const double* parameters, const Selection* selections,
                                      u64* digit_sums) {
  __shared__ u64 cached[CACHED_SUMS], owner[CACHED_SUMS];
  const int lane = blockIdx.y;
  if (!needs_refit(tree_state[lane])) return;
  selections += (i64)lane * settings.node_capacity;
  digit_sums += (i64)lane * settings.node_capacity * DIGITS;
  for (int slot = threadIdx.x; slot < CACHED_SUMS; slot += blockDim.x) cached[slot] = owner[slot] = 0;
  __syncthreads();
  for (i64 row = thread_in_grid(); row < settings.n_train; row += threads_in_grid()) {
    const int leaf = leaf_of_row[(i64)lane * settings.n_train + row], copies = settings.n_draw_limits ? draws[row] : 1;
    const u64 key = keys[(i64)lane * settings.n_train + row], prefix = selections[leaf].prefix;
    if (!copies || (pass && pass < 8 && (key ^ prefix) >> (64 - 8 * pass))) continue;
    u64 place = (u64)leaf * DIGITS, amount = integer_weights[row];
    if (pass < 8) {
      place += key >> (56 - 8 * pass) & 255;
    } else {
      const double share = (residual_of(key) - residual_of(prefix)) / parameters[output_of(settings, loop_state, lane)];
      amount = (i64)rint(fmin(fmax(share, -1.0), 1.0) * integer_weights[row]);
    }
    const int slot = mix(place) % CACHED_SUMS;
    const u64 found = atomicCAS(&owner[slot], 0ull, place + 1);
    if (found == 0 || found == place + 1) atomicAdd(&cached[slot], amount * copies);
    else atomicAdd(&digit_sums[place], amount * copies);
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < CACHED_SUMS; slot += blockDim.x)
    if (owner[slot]) atomicAdd(&digit_sums[owner[slot] - 1], cached[slot]);
}

// A thread for each leaf. It leaves the sums zero for the next pass.
extern "C" __global__ void pick_digits(const Settings settings, const LoopState* loop_state, const TreeState* tree_state,
                                       int pass, const double* parameters, Selection* selections, i64* digit_sums,
                                       Node* nodes) {
  const int lane = blockIdx.y;
  if (!needs_refit(tree_state[lane])) return;
  nodes += log_offset(settings, loop_state, lane);
  const double parameter = parameters[output_of(settings, loop_state, lane)];
  for (i64 node = thread_in_grid(); node < tree_state[lane].n_nodes; node += threads_in_grid()) {
    if (nodes[node].is_split || !nodes[node].count || (node && !nodes[nodes[node].parent].is_split)) continue;
    Selection& own = selections[(i64)lane * settings.node_capacity + node];
    i64* sums = digit_sums + ((i64)lane * settings.node_capacity + node) * DIGITS;
    if (pass == 8) {
      nodes[node].value += (double)sums[0] / own.total * parameter;
      sums[0] = 0;
      continue;
    }
    if (pass == 0) {
      for (int digit = 0; digit < DIGITS; ++digit) own.total += sums[digit];
      own.wanted = ceil((settings.refit == HUBER_REFIT ? 0.5 : parameter) * own.total);
    }
    i64 running = 0, skipped = 0;
    u64 picked = 0;
#pragma unroll 8
    for (int digit = 0; digit < DIGITS; ++digit) {
      running += sums[digit];
      sums[digit] = 0;
      if (running < own.wanted) {
        skipped = running;
        picked = digit + 1;
      }
    }
    own.wanted -= skipped;
    own.prefix |= picked << (56 - 8 * pass);
    nodes[node].value = residual_of(own.prefix);
  }
}

// tree_builder.py's settle_values, by one thread for each lane.
extern "C" __global__ void settle_values(const Settings settings, const LoopState* loop_state, const TreeState* tree_state,
                                         const Split* splits, const int* monotone, Node* nodes) {
  const int lane = blockIdx.x;
  if (threadIdx.x || !needs_refit(tree_state[lane])) return;
  nodes += log_offset(settings, loop_state, lane);
  splits += log_offset(settings, loop_state, lane);
  for (int index = tree_state[lane].n_nodes - 1; index >= 0; --index) {
    Node& node = nodes[index];
    const Node &left = nodes[node.left], &right = nodes[node.is_split ? node.left + 1 : 0];
    if (node.is_split) node.value = (left.value * left.count + right.value * right.count) / node.count;
  }
  for (int index = 0; index < tree_state[lane].n_nodes; ++index) {
    Node& node = nodes[index];
    if (node.is_split) bound_children(node, nodes[node.left], nodes[node.left + 1], monotone[splits[index].feature]);
    const bool is_surplus = index && !nodes[node.parent].is_split;
    node.value = is_surplus ? nodes[node.parent].value : clip(node.value, node) * settings.learning_rate;
  }
}
