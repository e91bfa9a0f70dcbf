// SHAP values, by one walk over all edges of the trees in depth-first order. explain/shapley.py has the method.
//
// The variant sets what feature_rows.cu and path.cu need, and the `Branch` of that precision from records.py.

// Adds the credits of one walk to `values`.
//
// The grid has a thread for each row. All threads take the same edge at the same time, so they read their paths, which
// lie in local memory, in step.
extern "C" __global__ void add_credits(
    const Feature* __restrict__ block,    // These three are as in feature_rows.cu.
    const int* __restrict__ entry_features,
    const int* __restrict__ row_starts,
    int n_rows,
    int n_features,
    const Branch* __restrict__ branches,  // [node]
    const u32* __restrict__ sets,         // [category set][word]
    const Edge* __restrict__ edges,       // [edge]
    int first_edge,
    int stop_edge,
    const double* __restrict__ factors,   // [edge][case][point]
    const double* __restrict__ credits,   // [edge][case][point]
    i64 first_row,                        // where these rows begin in `values`
    i64 all_rows,
    double* __restrict__ values           // [column and output][all_rows]
) {
  const i64 row = thread_in_grid();
  if (row >= n_rows) return;
  const FeatureRow value_of = find_row(block, entry_features, row_starts, n_features, row);
  Path path;
  start_path(path);
  for (int edge_number = first_edge; edge_number < stop_edge; ++edge_number) {
    const Edge edge = edges[edge_number];
    const Branch branch = branches[edge.parent];
    const bool goes_right = !value_goes_left(branch, sets, value_of(branch.feature));
    open_edge(path, edge, edge_number, /* row_takes_edge */ goes_right == edge.right, factors);
    for (int depth = edge.depth; depth > edge.depth - edge.n_closed; --depth) {
      const int credited = edges[path.edges[depth]].credited;
      double credit[N_POINTS];
      close_edge(path, depth, credits, credit);
      values[credited * all_rows + first_row + row] += sum_points(credit);
    }
  }
}
