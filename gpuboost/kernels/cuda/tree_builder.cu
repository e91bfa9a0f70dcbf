// A growing tree's bookkeeping, one block for each lane. tree_builder.py explains the queue and is the definition.

// One lane's share of the buffers.
struct Tree {
  Node* nodes;
  Split* splits;
  Route* routes;
  Entry* queue;
  Entry* arrivals;  // new nodes with a worthwhile split
  int* chosen;
  const int* monotone;
};

__device__ inline double power_of_two(int exponent) { return __longlong_as_double((i64)(1023 + exponent) << 52); }

__device__ inline void start_node(Node& node, Route& route, int parent, int depth, u32 path) {
  node.parent = parent;
  node.depth = depth;
  node.path = path;
  node.gain = 0;
  node.left = 0;
  node.histogram_source = NO_HISTOGRAM;
  node.needs_search = node.moves_rows = node.is_split = 0;
  route = {};
}

// exact/sums.py's choose_shift, as a scale. Each of 256 threads tries one shift, and clears one count.
// `moment` gets the rough sum of the values to the given power.
__device__ double choose_scale(u32* exponents, int power, double& moment, int& n_rows, bool& finite) {
  __shared__ u32 counts[256];
  __shared__ int fields[256];
  const u32 own = exponents[threadIdx.x];
  exponents[threadIdx.x] = 0;
  int n_fields;
  block_scan(own, n_rows);
  const int place = block_scan(own > 0, n_fields);
  if (own) {
    counts[place] = own;
    fields[place] = threadIdx.x;
  }
  if (__syncthreads_count(own && threadIdx.x == NON_FINITE)) finite = false;
  const int shift = LOWEST_SHIFT + (int)threadIdx.x;
  double total = 0, carried = 0;
  moment = 0;
#pragma unroll 1
  for (int index = 0; index < n_fields; ++index) {
    if (fields[index] >= 126 - HIGHEST_SHIFT) moment += counts[index] * power_of_two(power * (fields[index] - 127));
    const int bits = fields[index] - 126 + shift;
    if (bits < 0) continue;
    total += counts[index] * power_of_two(bits);
    carried += counts[index] * power_of_two(min(bits, 32));
  }
  const bool fits = shift <= HIGHEST_SHIFT && total < 0x1p53 && carried < (256 + n_rows / 512) * 0x1p32;
  return power_of_two(LOWEST_SHIFT + max(__syncthreads_count(fits) - 1, 0));
}

extern "C" __global__ void __launch_bounds__(256, 1)
plant_roots(const Settings settings, const LoopState* loop_state, u32* exponents, TreeState* tree_state, Node* nodes,
            Route* routes, Task* tasks) {
  const int lane = blockIdx.x, output = output_of(settings, loop_state, lane);
  if (!loop_state->may_plant || loop_state->tree >= loop_state->stop_tree || output >= settings.n_outputs) return;
  int n_rows;
  bool finite = true;
  double squares, hessians;
  const double gradient_scale = choose_scale(exponents + output * 2 * 256, 2, squares, n_rows, finite);
  hessians = n_rows;
  const double hessian_scale =
      settings.constant_hessian ? 1 : choose_scale(exponents + (output * 2 + 1) * 256, 1, hessians, n_rows, finite);
  if (threadIdx.x) return;
  Node& root = nodes[log_offset(settings, loop_state, lane)];
  const u32 path = derive_key(settings.seed, NODE_COLUMNS, loop_state->tree + lane);
  start_node(root, routes[(i64)lane * settings.node_capacity], -1, 0, path);
  root.count = n_rows;
  root.value = __longlong_as_double(0x7ff8000000000000ll);  // stays if a gradient is not finite
  root.lower = -settings.max_step;
  root.upper = settings.max_step;
  root.histogram_source = FROM_ROWS;
  root.needs_search = 1;
  TreeState& own = tree_state[lane];
  own.gradient_scale = gradient_scale;
  own.hessian_scale = hessian_scale;
  own.noise = hessians > 0 ? 1.5 * squares / hessians : 0;
  if (!settings.constrained) own.noise = own.noise * gradient_scale * gradient_scale;
  own.min_hessian = fmin(fmax(ceil(settings.min_child_weight * hessian_scale), 1.0), 0x1p62);
  own.status = finite ? GROWING : GROWN;
  own.n_nodes = 1;
  own.first_new = own.n_queued = 0;
  own.n_tasks = finite;
  own.n_listed = finite ? n_rows : 0;
  tasks[lane * 2 * settings.wave_width] = {0, 0, n_rows};
}

__device__ inline void set_step(Node& node, const Node& parent, const Settings& settings, const TreeState& tree_state) {
  node.sum_hessians = node.hessian / tree_state.hessian_scale;
  const double step = newton_step(node.gradient / tree_state.gradient_scale, node.sum_hessians + settings.l2, settings.l1);
  node.value = clip(node.hessian > 0 ? step : 0, parent);
}

// Gives a node its best candidate. Returns the gain if it is worthwhile, else 0.
__device__ double accept_split(const Tree& tree, int index, const Split* candidates, const Settings& settings,
                               const TreeState& tree_state) {
  Node& node = tree.nodes[index];
  if (index == 0) {
    set_step(node, node, settings, tree_state);
    node.value *= settings.learning_rate;
  }
  if (!node.needs_search) return 0;
  int best = 0, feature = candidates[0].feature;
  double rank = candidates[0].split_score;
  for (int other = 1; other < count_candidates(settings); ++other) {
    const Split& split = candidates[other];
    if (beats(split.split_score, split.feature, rank, feature)) {
      best = other;
      rank = split.split_score;
      feature = split.feature;
    }
  }
  if (rank <= 0) return 0;
  const double gradient = node.gradient, l2 = settings.l2, scale = tree_state.gradient_scale;
  const double penalty = gradient * gradient * l2 / (node.sum_hessians + l2);
  const double gain = settings.constrained ? rank : (rank - penalty) / (node.sum_hessians + 2 * l2) / (scale * scale);
  if (!(gain > settings.min_gain)) return 0;
  tree.splits[index] = candidates[best];
  return node.gain = gain;
}

__device__ inline bool precedes(const Node* nodes, const Entry& a, const Entry& b) {
  if (a.gain != b.gain) return a.gain > b.gain;
  int first = a.node, second = b.node;
  if (nodes[first].depth != nodes[second].depth) return nodes[first].depth < nodes[second].depth;
  while (nodes[first].parent != nodes[second].parent) {
    first = nodes[first].parent;
    second = nodes[second].parent;
  }
  return first < second;
}

// Inserts all arrivals into the best-first order at once, and returns the queue's new length. Arrivals have no
// children, so each finds its gap among the old entries alone, and those of one gap go by `precedes`.
__device__ int merge_arrivals(const Tree& tree, int n_queued, int n_arrivals, int max_splits) {
  for (int index = threadIdx.x; index < n_arrivals; index += blockDim.x) {
    const Entry arrival = tree.arrivals[index];
    int gap = arrival.node ? tree.nodes[tree.nodes[arrival.node].parent].position + 1 : 0;
    while (gap < n_queued && precedes(tree.nodes, tree.queue[gap], arrival)) ++gap;
    tree.arrivals[index].gap = gap;
  }
  __syncthreads();
  Entry* merged = tree.queue + max_splits;
  for (int index = threadIdx.x; index < n_queued + n_arrivals; index += blockDim.x) {
    const bool is_old = index < n_queued;
    const Entry entry = is_old ? tree.queue[index] : tree.arrivals[index - n_queued];
    const int gap = is_old ? index : entry.gap;
    int position = gap;
    for (int other = 0; other < n_arrivals; ++other) {
      const Entry arrival = tree.arrivals[other];
      position += arrival.gap < gap || (arrival.gap == gap && (is_old || precedes(tree.nodes, arrival, entry)));
    }
    tree.nodes[entry.node].position = position;
    if (position < max_splits) merged[position] = entry;
  }
  __syncthreads();
  n_queued = min(n_queued + n_arrivals, max_splits);
#pragma unroll 1
  for (int index = threadIdx.x; index < n_queued; index += blockDim.x) tree.queue[index] = merged[index];
  __syncthreads();
  return n_queued;
}

// Fills `chosen` with the first `allowed` queued nodes that are not yet expanded, and returns how many wait.
__device__ int list_waiting(const Tree& tree, int n_queued, int allowed) {
  int n_waiting = 0;
  for (int first = 0; first < n_queued; first += blockDim.x) {
    const int position = first + threadIdx.x;
    const bool waits = position < n_queued && !tree.nodes[tree.queue[position].node].left;
    int total;
    const int place = n_waiting + block_scan(waits, total);
    if (waits && place < allowed) tree.chosen[place] = tree.queue[position].node;
    n_waiting += total;
  }
  return n_waiting;
}

__device__ void expand(const Tree& tree, int index, int left, int n_nodes, const Settings& settings,
                       const TreeState& tree_state) {
  Node& parent = tree.nodes[index];
  const Split& split = tree.splits[index];
  const bool may_split =
      parent.depth + 1 < settings.max_depth && (!settings.max_splits || parent.position + 1 != settings.max_splits);
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    Node& child = tree.nodes[left + side];
    start_node(child, tree.routes[left + side], index, parent.depth + 1, combine(parent.path, side));
    child.count = side ? parent.count - split.left_count : split.left_count;
    child.gradient = side ? parent.gradient - split.left_gradient : split.left_gradient;
    child.hessian = side ? parent.hessian - split.left_hessian : split.left_hessian;
    set_step(child, parent, settings, tree_state);
    if (may_split && child.count / 2 >= settings.min_samples_leaf) {
      child.needs_search = parent.moves_rows = 1;
      child.histogram_source = FROM_ROWS;
    }
  }
  bound_children(parent, tree.nodes[left], tree.nodes[left + 1], tree.monotone[split.feature]);
  tree.nodes[left].value *= settings.learning_rate;
  tree.nodes[left + 1].value *= settings.learning_rate;
  if (parent.moves_rows && n_nodes - index <= settings.n_histogram_slots) {  // its slot is not yet reused
    const int smaller = left + (tree.nodes[left + 1].count < tree.nodes[left].count);
    tree.nodes[smaller].histogram_source = FROM_ROWS;
    tree.nodes[sibling(smaller)].histogram_source = BY_SUBTRACTION;
  }
  parent.left = left;
  parent.is_split = 1;
  Route& route = tree.routes[index];
  route.feature = split.feature;
  route.left = left;
  route.bin = split.bin;
  route.missing_left = split.missing_left;
  route.categorical = split.categorical;
  route.moves = parent.moves_rows;
}

// Numbers the histograms to build, and gives each its range of the row list.
__device__ void list_tasks(const Tree& tree, TreeState& tree_state, Task* tasks, int* cursors) {
  tree_state.n_tasks = tree_state.n_listed = 0;
  for (int first = tree_state.first_new; first < tree_state.n_nodes; first += blockDim.x) {
    const int node = first + threadIdx.x;
    const bool built = node < tree_state.n_nodes && tree.nodes[node].histogram_source == FROM_ROWS;
    int n_tasks, n_listed;
    const int task = tree_state.n_tasks + block_scan(built, n_tasks);
    const int start = tree_state.n_listed + block_scan(built ? tree.nodes[node].count : 0, n_listed);
    if (node < tree_state.n_nodes) tree.routes[node].task = built ? task : -1;
    if (built) {
      tasks[task] = {node, start, (int)tree.nodes[node].count};
      cursors[task] = start;
    }
    tree_state.n_tasks += n_tasks;
    tree_state.n_listed += n_listed;
  }
}

__device__ void prune(Node* nodes, int n_nodes, int max_splits) {
#pragma unroll 1
  for (int node = threadIdx.x; node < n_nodes; node += blockDim.x)
    if (nodes[node].is_split && nodes[node].position >= max_splits) nodes[node].is_split = 0;
  __syncthreads();
  for (int node = threadIdx.x; node < n_nodes; node += blockDim.x) {
    int leaf = node;
    while (leaf && !nodes[nodes[leaf].parent].is_split) leaf = nodes[leaf].parent;
    if (leaf != node) nodes[node].value = nodes[leaf].value;
  }
}

extern "C" __global__ void __launch_bounds__(256, 1)
choose_splits(const Settings settings, const LoopState* loop_state, const Split* candidates, TreeState* tree_state, Node* nodes,
              Split* splits, Route* routes, Entry* queue, Entry* arrivals, int* chosen, Task* tasks, int* cursors,
              const int* monotone) {
  const int lane = blockIdx.x, lane_start = lane * 2 * settings.wave_width;
  TreeState own = tree_state[lane];  // every thread keeps the same copy
  if (own.status != GROWING) return;
  const i64 logged = log_offset(settings, loop_state, lane), lane_nodes = (i64)lane * settings.node_capacity;
  const Tree tree = {nodes + logged,     splits + logged,       routes + lane_nodes,
                     queue + lane_nodes, arrivals + lane_start, chosen + lane_start, monotone};

  Entry* arriving = settings.max_splits ? tree.arrivals : tree.queue + own.n_queued;
  int n_arrivals = 0;
  for (int first = own.first_new; first < own.n_nodes; first += blockDim.x) {
    const int node = first + threadIdx.x;
    const Split* own_candidates = candidates + (i64)(lane_start + node - own.first_new) * count_candidates(settings);
    const double gain = node < own.n_nodes ? accept_split(tree, node, own_candidates, settings, own) : 0;
    int total;
    const int place = n_arrivals + block_scan(gain > 0, total);
    if (gain > 0) arriving[place] = {gain, node, 0};
    n_arrivals += total;
  }
  __syncthreads();

  int n_waiting, n_chosen;
  if (settings.max_splits) {
    own.n_queued = merge_arrivals(tree, own.n_queued, n_arrivals, settings.max_splits);
    const int spare = (settings.node_capacity - own.n_nodes) / 2 - settings.max_splits;
    const int allowed = min(max(spare, 1), settings.wave_width);
    n_waiting = list_waiting(tree, own.n_queued, allowed);
    n_chosen = min(n_waiting, allowed);
  } else {
    n_waiting = own.n_queued + n_arrivals;
    n_chosen = min(n_waiting, settings.wave_width);
    own.n_queued = n_waiting - n_chosen;
#pragma unroll 1
    for (int index = threadIdx.x; index < n_chosen; index += blockDim.x)
      tree.chosen[index] = tree.queue[own.n_queued + index].node;
  }
  __syncthreads();

  own.first_new = own.n_nodes;
  own.n_nodes += 2 * n_chosen;
  for (int index = threadIdx.x; index < n_chosen; index += blockDim.x)
    expand(tree, tree.chosen[index], own.first_new + 2 * index, own.n_nodes, settings, own);
  __syncthreads();
  list_tasks(tree, own, tasks + lane_start, cursors + lane_start);
  if (own.n_tasks == 0 && n_waiting == n_chosen) {
    own.status = GROWN;
    if (settings.max_splits) prune(tree.nodes, own.n_nodes, settings.max_splits);
  }
  if (threadIdx.x == 0) tree_state[lane] = own;
}

// One warp, a thread for each lane.
extern "C" __global__ void close_trees(const Settings settings, LoopState* loop_state, TreeState* tree_state) {
  const int status = threadIdx.x < settings.n_tree_slots ? tree_state[threadIdx.x].status : IDLE;
  if (status == GROWN) tree_state[threadIdx.x].status = IDLE;
  const int n_growing = __syncthreads_count(status == GROWING), n_grown = __syncthreads_count(status == GROWN);
  if (threadIdx.x) return;
  loop_state->may_plant = n_growing == 0;
  loop_state->new_round = 0;
  if (n_growing || !n_grown) return;
  loop_state->tree += min(settings.n_tree_slots, settings.n_outputs - output_of(settings, loop_state, 0));
  loop_state->new_round = output_of(settings, loop_state, 0) == 0;
  if (loop_state->new_round) loop_state->n_drawn = 0;
}
