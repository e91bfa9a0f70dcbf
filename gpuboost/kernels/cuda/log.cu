// Emptying the log while trees are growing in it, so that the host need not know how far the rounds have come.
//
// A turn is the trees that grow side by side: one in each tree slot, or as many as are left of their round.

// The first tree after so many turns, of which the first begins with `tree`.
__device__ inline i64 tree_after_turns(const Settings& settings, i64 tree, int n_turns) {
  const int turns_per_round = divide_rounding_up(settings.n_outputs, settings.n_tree_slots);
  const int turn_in_round = (int)(tree % settings.n_outputs) / settings.n_tree_slots + n_turns;
  const i64 round_number = tree / settings.n_outputs + turn_in_round / turns_per_round;
  return round_number * settings.n_outputs + turn_in_round % turns_per_round * settings.n_tree_slots;
}

// The block copies records word by word, so that neighbouring threads touch neighbouring memory.
template <class Record>
__device__ inline void copy_records(Record* target, const Record* source, int n_records) {
  const i64 n_words = n_records * (i64)(sizeof(Record) / sizeof(u64));
#pragma unroll 1
  for (i64 word = threadIdx.x; word < n_words; word += blockDim.x) {
    ((u64*)target)[word] = ((const u64*)source)[word];
  }
}

// Drops the finished turns from the log, moves the present one to its front, and allows `n_turns` turns from there on,
// but no tree from `stop_tree` on.
//
// The grid is one block.
extern "C" __global__ void restart_log(
    const Settings settings,
    LoopState* loop_state,
    const TreeState* tree_states,  // [tree slot]
    Node* nodes,                   // [logged tree][node]
    Split* splits,                 // [logged tree][node]
    int n_turns,
    i64 stop_tree
) {
  const bool is_turn_under_way = !loop_state->may_plant;  // Some of its trees may be finished, and they move too.
#pragma unroll 1
  for (int tree_slot = 0; tree_slot < settings.n_tree_slots; ++tree_slot) {
    const i64 source = log_offset(settings, loop_state, tree_slot);
    const i64 target = node_offset(settings, tree_slot);
    const bool has_tree = output_of(settings, loop_state, tree_slot) < settings.n_outputs;
    if (is_turn_under_way && has_tree && source != target) {
      copy_records(nodes + target, nodes + source, tree_states[tree_slot].n_nodes);
      copy_records(splits + target, splits + source, tree_states[tree_slot].n_nodes);
    }
    __syncthreads();  // A later slot may move to where this one was.
  }
  if (threadIdx.x != 0) return;
  loop_state->first_tree = loop_state->tree;
  loop_state->stop_tree = min(tree_after_turns(settings, loop_state->tree, n_turns), stop_tree);
}
