// Prediction from fitted trees.
//
// The variant sets what feature_rows.cu needs, and the `Branch` of that precision from records.py.

// Copies the block's rows to `stage`, which is [feature][thread] with `pitch` entries for each feature. Global memory
// is then read once and contiguously, and not once for each node.
__device__ __forceinline__ void stage_rows(const Feature* rows, int n_rows, int n_features, int pitch, Feature* stage) {
  for (int cell = threadIdx.x; cell < n_rows * n_features; cell += blockDim.x) {
    const int row = cell / n_features;
    const int feature = cell % n_features;
    stage[feature * pitch + row] = rows[cell];
  }
}

// The leaf that a row reaches from `node`. `value_of` gives the row's value of a feature.
template <class Reader>
__device__ __forceinline__ int find_leaf(const Branch* branches, const u32* sets, int node, Reader value_of) {
  Branch branch = branches[node];
  while (branch.left != node) {  // A leaf is its own left child.
    const int side = value_goes_left(branch, sets, value_of(branch.feature)) ? 0 : 1;
    node = branch.left + side;
    branch = branches[node];
  }
  return node;
}

// Adds the trees to the scores, in their order. Tree t adds to output t % n_outputs.
//
// The grid has a thread for each row, which walks all the trees. If `staged`, the launch gives a block shared memory
// for n_features * (blockDim.x + 1) values. Only dense rows can be staged.
extern "C" __global__ void add_trees(
    const Feature* __restrict__ block,    // These three are as in feature_rows.cu.
    const int* __restrict__ entry_features,
    const int* __restrict__ row_starts,
    int n_rows,
    int n_features,
    int staged,
    const Branch* __restrict__ branches,  // [node]
    const double* __restrict__ values,    // [node]
    const int* __restrict__ roots,        // [tree]
    int n_trees,
    int n_outputs,
    const u32* __restrict__ sets,         // [category set][word]
    double* __restrict__ scores           // [row][output]
) {
  extern __shared__ u64 shared_memory[];
  Feature* stage = (Feature*)shared_memory;
  const int pitch = blockDim.x + 1;  // The padding spreads a row over all banks.
  const i64 first_row = (i64)blockIdx.x * blockDim.x;
  const i64 row = first_row + threadIdx.x;
  if (staged) {
    const int n_own_rows = min((i64)blockDim.x, n_rows - first_row);
    stage_rows(block + first_row * n_features, n_own_rows, n_features, pitch, stage);
    __syncthreads();
  }
  if (row >= n_rows) return;

  const FeatureRow own_row = find_row(block, entry_features, row_starts, n_features, row);
  auto value_of = [&](int feature) { return staged ? stage[feature * pitch + threadIdx.x] : own_row(feature); };
  for (int output = 0; output < n_outputs; ++output) {
    double score = scores[row * n_outputs + output];
    for (int tree = output; tree < n_trees; tree += n_outputs) {
      score += values[find_leaf(branches, sets, roots[tree], value_of)];
    }
    scores[row * n_outputs + output] = score;
  }
}
