// Prediction. A thread walks all trees for one row.

// With `staged`, the block first copies its rows to shared memory as [feature][thread], padded by one.
extern "C" __global__ void add_trees(const Feature* __restrict__ block, int n_rows, int n_features, int staged,
                                     const Branch* __restrict__ branches, const double* __restrict__ values,
                                     const int* __restrict__ roots, int n_trees, int n_outputs,
                                     const u32* __restrict__ sets, double* __restrict__ scores) {
  extern __shared__ u64 shared_memory[];
  Feature* stage = (Feature*)shared_memory;
  const i64 first_row = (i64)blockIdx.x * blockDim.x, row = first_row + threadIdx.x;
  const int pitch = blockDim.x + 1;
  if (staged) {
    const int n_cells = (int)min((i64)blockDim.x, n_rows - first_row) * n_features;
    for (int cell = threadIdx.x; cell < n_cells; cell += blockDim.x)
      stage[cell % n_features * pitch + cell / n_features] = block[first_row * n_features + cell];
    __syncthreads();
  }
  if (row >= n_rows) return;
  for (int output = 0; output < n_outputs; ++output) {
    double score = scores[row * n_outputs + output];
    for (int tree = output; tree < n_trees; tree += n_outputs) {
      int node = roots[tree];
      for (Branch branch = branches[node]; branch.left != node; branch = branches[node]) {
        const Feature value =
            staged ? stage[branch.feature * pitch + threadIdx.x] : block[row * n_features + branch.feature];
        node = branch.left + goes_right(branch, sets, value);
      }
      score += values[node];
    }
    scores[row * n_outputs + output] = score;
  }
}
