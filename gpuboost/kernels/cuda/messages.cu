// The messages that a worker of a distributed fit sums with its peers. kernels/distributed.py lists them.
//
// Such a fit has one tree slot. A message is made of lines, each of which is the first words of a line of a larger
// buffer: one channel of a histogram in the pool, or one node's `digit_sums`.

// The counts of the tree that is about to be planted, or null if there is no such tree.
__device__ inline u32* find_due_counts(const Settings& settings, const LoopState* loop_state, u32* exponent_counts) {
  if (!loop_state->may_plant || loop_state->tree >= loop_state->stop_tree) return nullptr;
  return exponent_counts + output_of(settings, loop_state, /* tree_slot */ 0) * 2 * N_EXPONENTS;
}

// The grid of both has a thread for each count.
extern "C" __global__ void pack_exponent_counts(
    const Settings settings,
    const LoopState* loop_state,
    u32* exponent_counts,  // [output][gradient or hessian][exponent field]
    i64* message           // [gradient or hessian][exponent field]
) {
  const u32* counts = find_due_counts(settings, loop_state, exponent_counts);
  message[thread_in_grid()] = counts ? counts[thread_in_grid()] : 0;
}

extern "C" __global__ void unpack_exponent_counts(
    const Settings settings,
    const LoopState* loop_state,
    u32* exponent_counts,  // [output][gradient or hessian][exponent field]
    const i64* message     // [gradient or hessian][exponent field]
) {
  u32* counts = find_due_counts(settings, loop_state, exponent_counts);
  if (counts) counts[thread_in_grid()] = message[thread_in_grid()];
}

// The cells of the round's histograms. Every thread of the block must call it.
__device__ inline int count_cells(const Sizes& sizes, const int* dense_features, const int* places,
                                  const SearchedFeature* searched) {
  int n_cells = 0;
#pragma unroll 1
  for (int index = threadIdx.x; index < sizes.n_dense; index += blockDim.x) {
    const SearchedFeature& feature = searched[places[dense_features[index]]];
    if (feature.first_cell != NO_CELL) n_cells += feature.last_bin + 1;
  }
  return sizes.n_sparse_cells + scan_block(n_cells).total;
}

// The tasks come with all workers' counts of rows. This lays them out for the worker's own, which a run of
// `route_rows` has counted by moving the cursors on. It also lists the lines of the wave's message.
//
// The grid is one block. A thread takes one task at a time.
extern "C" __global__ void lay_out_own_tasks(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const int* dense_features,        // [n_dense]
    const int* places,                // [feature]: where it stands in `searched`
    const SearchedFeature* searched,  // [place]
    const int* n_drawn,               // [sample]
    TreeState* tree_states,           // [one]
    HistogramTask* tasks,             // [task]
    int* cursors,                     // [task]
    int* lines,                       // [task][channel]: among the pool's
    Outline* outline
) {
  const int n_tasks = tree_states->n_tasks;
  const int n_channels = count_channels(settings);
  const bool is_root = tree_states->first_new == ROOT;
  const int sample = sample_of(settings, output_of(settings, loop_state, /* tree_slot */ 0));
  const int n_root_rows = draws_rows(settings) ? n_drawn[sample] : settings.n_train;
  int n_listed = 0;
  for (int first = 0; first < n_tasks; first += blockDim.x) {
    const int task = first + threadIdx.x;
    const bool exists = task < n_tasks;
    int n_rows = 0;
    if (exists) n_rows = is_root ? n_root_rows : cursors[task] - tasks[task].start;
    const Scan scan = scan_block(n_rows);
    if (exists) {
      const int node = tasks[task].node;
      tasks[task] = {node, n_listed + scan.before, n_rows};
      cursors[task] = tasks[task].start;
#pragma unroll 1
      for (int channel = 0; channel < n_channels; ++channel) {
        lines[task * n_channels + channel] = node % settings.n_histogram_slots * n_channels + channel;
      }
    }
    n_listed += scan.total;
  }
  const int n_cells = count_cells(sizes, dense_features, places, searched);
  if (threadIdx.x != 0) return;
  tree_states->n_listed = n_listed;
  *outline = {n_tasks * n_channels, n_cells, tree_states->status};
}

// Lists the leaves that a refit gives new steps, as the lines of its messages.
//
// The grid is one block. A thread takes one node at a time.
extern "C" __global__ void list_leaves_to_refit(
    const Settings settings,
    const LoopState* loop_state,
    const TreeState* tree_states,  // [one]
    const Node* nodes,             // [logged tree][node]
    int* lines,                    // [leaf]: its node
    Outline* outline
) {
  const int n_nodes = needs_refit(*tree_states) ? tree_states->n_nodes : 0;
  nodes += log_offset(settings, loop_state, /* tree_slot */ 0);
  int n_leaves = 0;
  for (int first = 0; first < n_nodes; first += blockDim.x) {
    const int node = first + threadIdx.x;
    const bool is_listed = node < n_nodes && is_leaf_with_rows(nodes, node);
    const Scan scan = scan_block(is_listed);
    if (is_listed) lines[n_leaves + scan.before] = node;
    n_leaves += scan.total;
  }
  if (threadIdx.x == 0) *outline = {n_leaves, DIGIT_VALUES, tree_states->status};
}

// Calls `visit` with each word's place in the message and in the buffer, whose lines are `pitch` words apart.
//
// The grid has any number of blocks on both axes. The first axis shares out a line's words, and the second the lines.
template <class Visit>
__device__ inline void for_each_word(const int* lines, int n_lines, int line_length, int pitch, Visit visit) {
  for (int line = blockIdx.y; line < n_lines; line += gridDim.y) {
    const i64 in_message = (i64)line * line_length;
    const i64 in_buffer = (i64)lines[line] * pitch;
    for (i64 word = thread_in_grid(); word < line_length; word += threads_in_grid()) {
      visit(in_message + word, in_buffer + word);
    }
  }
}

extern "C" __global__ void pack_lines(
    const int* __restrict__ lines,   // [line of the message]: its line in the buffer
    int n_lines,
    int line_length,
    int pitch,
    const i64* __restrict__ buffer,  // [line][pitch]
    i64* __restrict__ message        // [n_lines][line_length]
) {
  for_each_word(lines, n_lines, line_length, pitch,
                [&](i64 in_message, i64 in_buffer) { message[in_message] = buffer[in_buffer]; });
}

extern "C" __global__ void unpack_lines(
    const int* __restrict__ lines,   // [line of the message]: its line in the buffer
    int n_lines,
    int line_length,
    int pitch,
    i64* __restrict__ buffer,        // [line][pitch]
    const i64* __restrict__ message  // [n_lines][line_length]
) {
  for_each_word(lines, n_lines, line_length, pitch,
                [&](i64 in_message, i64 in_buffer) { buffer[in_buffer] = message[in_message]; });
}
