// Sums over the binned rows that reach each leaf. `BinnedTrees` in protocol.py describes the trees.

// Adds each row's amount to the sum of its leaf in each tree.
//
// The grid has a thread for each row from `first_row` to before `stop_row`, which walks all the trees. Each block
// begins at another tree, so that few add to the same sums at once.
extern "C" __global__ void add_to_leaves(
    const u8* __restrict__ by_column,      // [pack][column_length]
    u32 column_length,
    const int* __restrict__ entries,       // [entry]
    const i64* __restrict__ entry_starts,  // [row and one more]
    i64 first_row,
    i64 stop_row,
    const i64* __restrict__ amounts,       // [row]
    const Locator* __restrict__ locators,  // [node]: that of its feature
    const int* __restrict__ left,          // [node]
    const u32* __restrict__ right_codes,   // [node][word]
    const int* __restrict__ roots,         // [tree]
    int n_trees,
    u64* sums                              // [node]
) {
  const i64 row = first_row + thread_in_grid();
  if (row >= stop_row) return;
  const BinnedRows binned = {by_column, column_length, entries, entry_starts};
  const u64 amount = amounts[row];
#pragma unroll 1
  for (int turn = 0; turn < n_trees; ++turn) {
    int node = roots[(blockIdx.x + turn) % n_trees];
    while (left[node] != node) {
      const int code = read_code</* MAY_BE_SPARSE */ true>(binned, locators[node], row);
      const int side = has_member(right_codes + (i64)node * SET_WORDS, code) ? 1 : 0;
      node = left[node] + side;
    }
    atomicAdd(sums + node, amount);
  }
}
