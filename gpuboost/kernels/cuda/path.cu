// A row's depth-first walk over the edges of the trees, for SHAP. explain/shapley.py has the method.
//
// The variant sets MAX_DEPTH, the most edges on a path.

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

// Goes back up the edge at that depth, all of whose leaves have been seen, and writes its credit at each point.
__device__ __forceinline__ void close_edge(Path& path, int depth, const double* credits, double* credit) {
  const double* entry = entry_of(credits, path.edges[depth], path.cases[depth]);
  for (int point = 0; point < N_POINTS; ++point) {
    const double leaf_sum = path.leaf_sums[depth][point];
    credit[point] = entry[point] * leaf_sum;
    path.leaf_sums[depth - 1][point] += leaf_sum;
  }
}

__device__ __forceinline__ double sum_points(const double* terms) {
  static_assert(N_POINTS == 4, "The sum is written out, in the order that all kernel sets use.");
  return (terms[0] + terms[1]) + (terms[2] + terms[3]);
}
