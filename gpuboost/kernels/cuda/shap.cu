// SHAP values, by one walk over all edges of the trees in depth-first order. explain/shapley.py has the method.
//
// The variant sets what prediction.cu needs, and MAX_DEPTH, the most edges on a path.

// A row's case at an edge: how it fares with the path's conditions on that edge's column.
constexpr int STRAYED_EARLIER = 0;
constexpr int STRAYS_HERE = 1;
constexpr int FOLLOWS = 2;
constexpr int N_CASES = 3;

// The edges from the root to where the walk is, by depth. Depth 0 stands for the empty path. The alignment lets one
// load take two points.
struct alignas(16) Path {
  double products[MAX_DEPTH + 1][N_POINTS];   // of the factors of the edges down to this one
  double leaf_sums[MAX_DEPTH + 1][N_POINTS];  // of product times value, over the leaves seen so far below the edge
  int edges[MAX_DEPTH + 1];
  int cases[MAX_DEPTH + 1];
};

__device__ __forceinline__ void start_path(Path& path) {
  path.cases[0] = FOLLOWS;
  for (int point = 0; point < N_POINTS; ++point) {
    path.products[0][point] = 1;
    path.leaf_sums[0][point] = 1;
  }
}

// An edge's entry in `factors` or `credits`, for the row's case.
__device__ __forceinline__ const double* entry_of(const double* table, int edge_number, int row_case) {
  return table + ((i64)edge_number * N_CASES + row_case) * N_POINTS;
}

// Goes down an edge. `row_takes_edge` says whether the row itself goes that way at the edge's split.
__device__ __forceinline__ void open_edge(Path& path, const Edge& edge, int edge_number, bool row_takes_edge,
                                          const double* factors) {
  const int depth = edge.depth;
  const int case_here = row_takes_edge ? FOLLOWS : STRAYS_HERE;
  const int row_case = path.cases[edge.earlier] == FOLLOWS ? case_here : STRAYED_EARLIER;
  path.edges[depth] = edge_number;
  path.cases[depth] = row_case;
  const double* factor = entry_of(factors, edge_number, row_case);
  for (int point = 0; point < N_POINTS; ++point) {
    path.products[depth][point] = path.products[depth - 1][point] * factor[point];
    path.leaf_sums[depth][point] = path.products[depth][point] * edge.value;
  }
}

// Goes back up the edge at that depth, all of whose leaves have been seen, and returns its column's credit.
__device__ __forceinline__ double close_edge(Path& path, int depth, const double* credits) {
  static_assert(N_POINTS == 4, "The sum is written out, in the order that all kernel sets use.");
  const double* credit = entry_of(credits, path.edges[depth], path.cases[depth]);
  const double* sums = path.leaf_sums[depth];
  const double total = (credit[0] * sums[0] + credit[1] * sums[1]) + (credit[2] * sums[2] + credit[3] * sums[3]);
  for (int point = 0; point < N_POINTS; ++point) {
    path.leaf_sums[depth - 1][point] += sums[point];
  }
  return total;
}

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
    int n_edges,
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
  for (int edge_number = 0; edge_number < n_edges; ++edge_number) {
    const Edge edge = edges[edge_number];
    const Branch branch = branches[edge.parent];
    const bool goes_right = !value_goes_left(branch, sets, value_of(branch.feature));
    open_edge(path, edge, edge_number, /* row_takes_edge */ goes_right == edge.right, factors);
    for (int depth = edge.depth; depth > edge.depth - edge.n_closed; --depth) {
      const int credited = edges[path.edges[depth]].credited;
      values[credited * all_rows + first_row + row] += close_edge(path, depth, credits);
    }
  }
}
