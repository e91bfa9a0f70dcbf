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
