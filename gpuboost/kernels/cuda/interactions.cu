// SHAP interaction values: the walk of shap.cu, in which each split also credits its partners. explain/pair_walks.py
// has the method.
//
// The variant sets what feature_rows.cu and path.cu need, and the `Branch` of that precision from records.py.

constexpr int PARTNERS_AT_ONCE = 4;

// What the walk keeps by depth beside its `Path`.
struct alignas(16) PairPath {
  double ratios[MAX_DEPTH + 1][N_POINTS];        // of the open edge's column
  double left_credits[MAX_DEPTH + 1][N_POINTS];  // of the closed left edge, while its sibling is open
};

// The lists of a `PairWalk`.
struct Partners {
  const i64* starts;  // [edge + 1]
  const int* depths;  // [partner]
  const int* slots;   // [partner]
};

// One row's values, which lie `stride` apart.
struct RowValues {
  double* first;
  i64 stride;

  __device__ __forceinline__ double& operator[](int slot) const { return first[slot * stride]; }
};

__device__ __forceinline__ void copy_points(const double* source, double* target) {
  for (int point = 0; point < N_POINTS; ++point) target[point] = source[point];
}

__device__ __forceinline__ double sum_products(const double* credit, const double* ratio) {
  double terms[N_POINTS];
  for (int point = 0; point < N_POINTS; ++point) terms[point] = credit[point] * ratio[point];
  return sum_points(terms);
}

// Credits a split's pair with each partner's column. `credit` is of both of the split's edges.
//
// Each partner has another slot. So a thread reads several values before it writes any, and waits for memory once.
__device__ __forceinline__ void credit_partners(const PairPath& pair_path, const double* credit, int right_edge,
                                                const Partners& partners, const RowValues& values) {
  const i64 stop = partners.starts[right_edge + 1];
  for (i64 first = partners.starts[right_edge]; first < stop; first += PARTNERS_AT_ONCE) {
    double old_values[PARTNERS_AT_ONCE];
    for (int index = 0; index < PARTNERS_AT_ONCE; ++index) {
      if (first + index < stop) old_values[index] = values[partners.slots[first + index]];
    }
    for (int index = 0; index < PARTNERS_AT_ONCE; ++index) {
      const i64 partner = first + index;
      if (partner < stop) {
        const double* ratio = pair_path.ratios[partners.depths[partner]];
        values[partners.slots[partner]] = old_values[index] + sum_products(credit, ratio);
      }
    }
  }
}

// Adds the credits of one walk to `values`.
//
// The grid has a thread for each row. All threads take the same edge and partner at the same time, so they read their
// paths in step, and a warp adds to neighbouring values.
extern "C" __global__ void add_interactions(
    const Feature* __restrict__ block,       // These three are as in feature_rows.cu.
    const int* __restrict__ entry_features,
    const int* __restrict__ row_starts,
    int n_rows,
    int n_features,
    const Branch* __restrict__ branches,     // [node]
    const u32* __restrict__ sets,            // [category set][word]
    const Edge* __restrict__ edges,          // [edge]
    int first_edge,
    int stop_edge,
    const double* __restrict__ factors,      // These three are [edge][case][point].
    const double* __restrict__ credits,
    const double* __restrict__ ratios,
    const i64* __restrict__ partner_starts,  // [edge + 1]
    const int* __restrict__ partner_depths,  // [partner]
    const int* __restrict__ partner_slots,   // [partner]
    i64 first_row,                           // where these rows begin in `values`
    i64 all_rows,
    double* __restrict__ values              // [slot][all_rows]
) {
  const i64 row = thread_in_grid();
  if (row >= n_rows) return;
  const FeatureRow value_of = find_row(block, entry_features, row_starts, n_features, row);
  const Partners partners = {partner_starts, partner_depths, partner_slots};
  const RowValues row_values = {values + first_row + row, all_rows};
  Path path;
  PairPath pair_path;
  start_path(path);
  for (int edge_number = first_edge; edge_number < stop_edge; ++edge_number) {
    const Edge edge = edges[edge_number];
    const Branch branch = branches[edge.parent];
    const bool goes_right = !value_goes_left(branch, sets, value_of(branch.feature));
    open_edge(path, edge, edge_number, /* row_takes_edge */ goes_right == edge.right, factors);
    if (edge.n_closed == 0) {  // An edge into a leaf is no split's partner.
      copy_points(entry_of(ratios, edge_number, path.cases[edge.depth]), pair_path.ratios[edge.depth]);
    }

    for (int depth = edge.depth; depth > edge.depth - edge.n_closed; --depth) {
      const int closed = path.edges[depth];
      double credit[N_POINTS];
      close_edge(path, depth, credits, credit);
      if (edges[closed].right) {
        for (int point = 0; point < N_POINTS; ++point) credit[point] += pair_path.left_credits[depth][point];
        row_values[edges[closed].credited] += sum_points(credit);
        credit_partners(pair_path, credit, closed, partners, row_values);
      } else {
        copy_points(credit, pair_path.left_credits[depth]);
      }
    }
  }
}
