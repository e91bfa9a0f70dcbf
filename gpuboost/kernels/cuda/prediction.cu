// A thread walks all trees for one row. `Feature` is float or double, and `Branch` matches it.

__device__ inline bool goes_right(const Branch& branch, const u32* sets, Feature value) {
  if (value != value) return !(branch.rule & MISSING_LEFT);
  if (branch.rule >> 1) return !has_member(sets + (i64)(branch.rule >> 1) * SET_WORDS, (u8)(int)value);
  return value > branch.threshold;
}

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

// SHAP; explain/shapley.py has the method. All threads take the same edge at the same time, so their stacks,
// which have room for MAX_DEPTH edges, are read in step. `values` is [column and output][row].
extern "C" __global__ void add_credits(const Feature* __restrict__ block, int n_rows, int n_features,
                                       const Branch* __restrict__ branches, const u32* __restrict__ sets,
                                       const Edge* __restrict__ edges, int n_edges, const double* __restrict__ factors,
                                       const double* __restrict__ credits, i64 first_row, i64 all_rows,
                                       double* __restrict__ values) {
  const i64 row = thread_in_grid();
  if (row >= n_rows) return;
  int numbers[MAX_DEPTH + 1], cases[MAX_DEPTH + 1] = {2};
  double products[MAX_DEPTH + 1][N_POINTS], totals[MAX_DEPTH + 1][N_POINTS];
  for (int point = 0; point < N_POINTS; ++point) products[0][point] = totals[0][point] = 1;
  for (int number = 0; number < n_edges; ++number) {
    const Edge edge = edges[number];
    const Branch branch = branches[edge.parent];
    const bool follows = goes_right(branch, sets, block[row * n_features + branch.feature]) == edge.right;
    int depth = edge.depth;
    numbers[depth] = number;
    cases[depth] = cases[edge.earlier] == 2 ? 1 + follows : 0;
    const double* factor = factors + ((i64)number * 3 + cases[depth]) * N_POINTS;
    for (int point = 0; point < N_POINTS; ++point) {
      products[depth][point] = products[depth - 1][point] * factor[point];
      totals[depth][point] = products[depth][point] * edge.value;
    }
    for (; depth > edge.depth - edge.n_closed; --depth) {
      const double *own = credits + ((i64)numbers[depth] * 3 + cases[depth]) * N_POINTS, *total = totals[depth];
      values[edges[numbers[depth]].credited * all_rows + first_row + row] +=
          (own[0] * total[0] + own[1] * total[1]) + (own[2] * total[2] + own[3] * total[3]);
      for (int point = 0; point < N_POINTS; ++point) totals[depth - 1][point] += total[point];
    }
  }
}
