// A row of the block that fitted trees are applied to.
//
// The variant sets `Feature`, which is float or double, and IS_SPARSE. A dense block is [row][feature]. A sparse one is
// CSR: `block` has the entries' values, `entry_features` their features, which rise within a row, and `row_starts` each
// row's first entry and then the end of the last row.

struct FeatureRow {
  const Feature* values;
  const int* features;  // These two are of a sparse row.
  int n_entries;

  __device__ __forceinline__ Feature operator()(int feature) const {
    if (!IS_SPARSE) return values[feature];
    int first = 0;
    int stop = n_entries;
    while (first < stop) {
      const int middle = (first + stop) / 2;
      if (features[middle] < feature) {
        first = middle + 1;
      } else {
        stop = middle;
      }
    }
    const bool is_stored = first < n_entries && features[first] == feature;
    return is_stored ? values[first] : 0;
  }
};

__device__ __forceinline__ FeatureRow find_row(const Feature* block, const int* entry_features, const int* row_starts,
                                               int n_features, i64 row) {
  if (!IS_SPARSE) return {block + row * n_features, nullptr, 0};
  const int start = row_starts[row];
  return {block + start, entry_features + start, row_starts[row + 1] - start};
}
