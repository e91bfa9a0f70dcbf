// From a feature's value to its bin.
//
// The variant sets `Feature`, which is float or double.

struct Edges {
  const Feature* values;  // those of all features, end to end
  const int* starts;      // [feature and one more]
};

// The number of the feature's edges that are below the value, by binary search. Missing values have the last bin.
__device__ inline int find_bin(const Edges& edges, int feature, Feature value) {
  const Feature* own_edges = edges.values + edges.starts[feature];
  const int n_edges = edges.starts[feature + 1] - edges.starts[feature];
  if (is_nan(value)) return n_edges + 1;
  int n_below = 0;
#pragma unroll 1
  for (int n_open = n_edges; n_open > 0; n_open /= 2) {
    if (own_edges[n_below + (n_open - 1) / 2] < value) n_below += (n_open + 1) / 2;
  }
  return n_below;
}
