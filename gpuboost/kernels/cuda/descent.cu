// Steps down a growing tree. Each row holds the number of its node as a `NodeId`, of 16 or 32 bits.

__device__ inline int child_of(const Route& route, const Split& split, int bin) {
  if (route.categorical) return route.left + !has_member(split.left_bins, bin);
  return route.left + (bin == MISSING_BIN ? !route.missing_left : bin > route.bin);
}

// A row's node in a finished tree: the last step is left until then, since no histogram needs it.
__device__ inline int last_node(const Settings& settings, const Route* routes, const Split* splits, const u8* by_column,
                                const NodeId* node_of_row, i64 row) {
  const int node = routes[0].moves ? node_of_row[row] : 0;
  const Route route = routes[node];
  return route.left ? child_of(route, splits[node], by_column[(i64)route.feature * settings.n_rows + row]) : node;
}
